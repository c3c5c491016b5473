"""The examples on the pages about existing code run, and their assertions hold."""

import re
import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["existing_code.md", "from_jax.md"])
def test_examples(page, tmp_path):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    code = "".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    assert "assert" in code
    script = tmp_path / "example.py"  # a file, because `adapt` reads the source
    script.write_text(code, encoding="utf-8")
    runpy.run_path(str(script))
