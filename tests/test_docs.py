"""The code in the README and the manual runs, and its assertions hold."""

import re
import runpy
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

ROOT = Path(__file__).parents[1]
CODE = {
    page.name: "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run_page(page):
        monkeypatch.chdir(tmp_path)
        script = tmp_path / "example.py"  # a file, because `adapt` reads the source
        script.write_text(CODE[page], encoding="utf-8")
        return runpy.run_path(str(script))

    return run_page


@pytest.mark.parametrize("page", [page for page, code in CODE.items() if code and page not in ("nn.md", "files.md")])
def test_examples(page, run):
    run(page)


def test_the_model_on_the_nn_page_learns(run):
    names = run("nn.md")
    assert names["loss"](names["model"]) < 0.1


def test_the_files_page_loads_what_it_saved(run):
    names = run("files.md")
    assert_array_equal(names["flat"]["model.w"], names["run"]["model"].w)
