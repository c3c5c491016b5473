"""The examples on the pages about transforms run, and their assertions hold."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["transforms.md", "primitives.md"])
def test_examples(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    code = "".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    assert "assert" in code
    exec(compile(code, page, "exec"), {"__name__": "example"})
