"""MkDocs hooks that make pages of the README and the example scripts, which lie outside this folder."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    pages = {"index.md": (ROOT / "README.md").read_text("utf-8").replace("](docs/", "](")}
    for script in ROOT.glob("examples/*.py"):
        pages[f"examples/{script.stem}.md"] = f"# {script.name}\n\n```python\n{script.read_text('utf-8')}```\n"
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown, **_):
    """A link to a script in the repository leads to that script's page, and untested code is shown as any other."""
    markdown = markdown.replace("```python notest\n", "```python\n")
    return re.sub(r"\]\(\.\./(examples/\w+)\.py\)", r"](\1.md)", markdown)
