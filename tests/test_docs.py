"""The code in the README and the manual runs, and does what the pages say. docs/contributing.md has the conventions."""

import re
import sys
from pathlib import Path

import pytest

import funcgrad as fg
from tests.devices import strict

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCK = re.compile(r"^```python\n(?P<code>.*?)^```\n(?:\n```text\n(?P<shown>.*?)^```)?", re.DOTALL | re.MULTILINE)


def run_block(code, script, names):
    """The message of the error that the block announces, if it does."""
    script.write_text(code, encoding="utf-8")  # a file, because `adapt` reads the source
    compiled = compile(code, str(script), "exec")
    announced = re.search(r"# raises (\w+)\n\Z", code)
    if not announced:
        exec(compiled, names)
        return ""
    with pytest.raises(Exception) as caught:
        exec(compiled, names)
    assert caught.type.__name__ == announced[1], caught.value
    return str(caught.value)


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if BLOCK.search(text)])
def test_code_blocks(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "cupy", strict)
    names = {"__name__": "__main__"}
    for i, block in enumerate(BLOCK.finditer(PAGES[page])):
        message = run_block(block["code"], tmp_path / f"block_{i}.py", names)
        assert (block["shown"] or "").strip() in capsys.readouterr().out + message


def test_no_python_block_is_passed_over():
    assert not [page for page, text in PAGES.items() if len(re.findall("``` ?py", text)) > len(BLOCK.findall(text))]


def test_quoted_source_is_current():
    quotes = re.findall(r"^\+\+\+ (.*)\n((?:\+.*\n)+)", "".join(PAGES.values()), re.MULTILINE)
    assert quotes
    for file, lines in quotes:
        assert re.sub(r"(?m)^\+", "", lines) in (ROOT / file).read_text("utf-8")


WARNINGS = {name for name in fg.errors.__all__ if issubclass(getattr(fg.errors, name), Warning)}


def test_each_warning_is_explained():
    assert not [name for name in WARNINGS if f"`{name}`" not in PAGES["errors.md"].split("\n## Warnings\n")[1]]


@pytest.mark.parametrize("name", sorted({*fg.errors.__all__} - {"FuncgradError"} - WARNINGS))
def test_each_error_is_shown_with_its_repair(name):
    section = PAGES["errors.md"].split(f"\n## {name}\n")[1].split("\n## ")[0]
    mistake, repair, *_ = (block["code"] for block in BLOCK.finditer(section))
    assert mistake.endswith(f"# raises {name}\n")
    assert "# raises" not in repair


def test_the_readme_lists_every_page():
    assert {*re.findall(r"\]\(docs/(\w+\.md)\)", PAGES["README.md"])} == PAGES.keys() - {"README.md"}
