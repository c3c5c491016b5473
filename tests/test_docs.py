"""The code in the README and the manual runs, and does what the pages say. docs/contributing.md has the conventions."""

import re
import statistics
import sys
import tomllib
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
        shown, output = (block["shown"] or "").strip(), capsys.readouterr().out + message
        assert re.search(".+".join(map(re.escape, shown.split("..."))), output), f"{shown}\n\nis not in\n\n{output}"


def test_no_python_block_is_passed_over():
    assert not [page for page, text in PAGES.items() if len(re.findall("``` ?py", text)) > len(BLOCK.findall(text))]


def test_quoted_source_is_current():
    quotes = re.findall(r"^\+\+\+ (.*)\n((?:\+.*\n)+)", "".join(PAGES.values()), re.MULTILINE)
    assert quotes
    for file, lines in quotes:
        assert re.sub(r"(?m)^\+", "", lines) in (ROOT / file).read_text("utf-8")


@pytest.mark.parametrize("page", ["architecture.md", "contributing.md"])
def test_named_files_exist(page):
    paths = re.findall(r"`(\w[\w/]*(?:\.py|/))`", PAGES[page])
    folders = ROOT, ROOT / "funcgrad", ROOT / "funcgrad/compiler", ROOT / "tests/compiler"
    assert paths
    assert not [path for path in paths if not any((folder / path).exists() for folder in folders)]


def test_the_layers_are_those_that_import_linter_holds():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["importlinter"]["contracts"]
    section = PAGES["architecture.md"].split("\n## Layers\n")[1].split("\n## ")[0]
    tables = [re.findall(r"(?m)^\| (`.*?`) \|", table) for table in section.split("|---|---|")[1:]]
    shown = [[row.replace("`", "").replace(",", " |") for row in reversed(table)] for table in tables]
    held = [[layer for layer in c["layers"] if "(" not in layer] for c in contracts if c["type"] == "layers"]
    assert sorted(shown) == sorted(held)  # a layer in brackets is optional


def test_each_median_is_that_of_its_table():
    summaries = re.findall(r"(?m)((?:^\|.*\n)+)\nThe median is \*\*(.*?)\*\*", PAGES["performance.md"])
    assert len(summaries) == PAGES["performance.md"].count("| ratio |")
    for table, median in summaries:
        heading, _, *rows = (line.split("|") for line in table.splitlines())
        ratios = [float(row[heading.index(" ratio ")]) for row in rows]
        assert float(median) == pytest.approx(statistics.median(ratios), abs=0.0051)
    headlines = re.findall(r"\| \*\*(.*?)\*\* \|", PAGES["README.md"])
    assert headlines and {*headlines} <= {median for _, median in summaries}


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
