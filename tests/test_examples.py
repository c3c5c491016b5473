"""Each example runs, and prints what it should."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from examples import char_lstm

ROOT = Path(__file__).parent.parent


def printed(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    return capsys.readouterr().out


def numbers(label, output):
    (line,) = re.findall(rf"^{label}: (.*)$", output, re.MULTILINE)
    return np.array(line.strip(" []").split(), float)


def test_per_example_gradients_find_the_wrong_labels(capsys):
    output = printed("per_example_gradients", capsys)
    assert "Linear(w=float64[300,3,8], b=float64[300,3])" in output
    assert_allclose(numbers("largest gradients", output), numbers("mislabelled", output))


def test_newton_reaches_the_minimum(capsys):
    assert numbers("distance from the minimum", printed("newton", capsys)) < 1e-8


def test_wrapped_solver(capsys):
    output = printed("wrapped_solver", capsys)
    angles = numbers("E", output)
    assert_allclose(angles - np.sin(angles) / 2, np.linspace(0, np.pi, 4), atol=1e-3)
    assert_allclose(numbers("dE/dM", output), 1 / (1 - np.cos(angles) / 2), atol=1e-3)
    assert_allclose(numbers("d2E/dM2", output), -np.sin(angles) / 2 / (1 - np.cos(angles) / 2) ** 3, atol=1e-3)
    assert output.endswith("the rule agrees with finite differences\n")


def test_the_code_on_the_nn_page_runs():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "nn.md").read_text("utf-8"), re.DOTALL)
    names = {}
    exec("\n".join(blocks), names)
    assert names["loss"](names["model"]) < 0.1


def demo(capsys, plot, *argv):
    """What the demo prints, and the figure on its last line."""
    char_lstm.main([*argv, "--plot", str(plot)])
    output = capsys.readouterr().out
    assert plot.read_bytes().startswith(b"\x89PNG")
    return output, float(re.fullmatch(r"held-out: (\d+\.\d\d) bits per character", output.splitlines()[-1])[1])


def test_quick_demo_beats_a_uniform_guess(capsys, tmp_path):
    output, bits = demo(capsys, tmp_path / "loss.png", "--quick")
    assert bits < np.log2(int(re.search(r"(\d+) distinct", output)[1])) - 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_demo_on_a_windows_file_with_new_characters_at_its_end(capsys, tmp_path, encoding):
    path = tmp_path / "my text.txt"
    path.write_bytes(("café\r\n" * 39 + "xyz😀!").encode(encoding))
    options = ["--encoding", encoding] if encoding == "utf-16" else []
    output, _ = demo(capsys, tmp_path / "loss.png", str(path), *options)
    assert output.startswith("200 characters, 10 distinct; the last 20 are held out")


def test_held_out_loss_covers_every_character_once():
    rng = np.random.default_rng(0)
    model, ids = char_lstm.Model.init(rng, 5), rng.integers(5, size=30)
    odds = np.exp(model(ids[:-1])[0])
    expected = -np.log2(odds[np.arange(29), ids[1:]] / odds.sum(-1)).mean()
    assert_allclose(char_lstm.bits_per_character(model, ids, piece=7), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "Cannot read .*text.txt: No such file"),
        (b"", [], "has 0 characters, and training needs at least 200"),
        (b"a" * 199, [], "has 199 characters"),
        ("café".encode("cp1252") * 99, [], "Cannot decode .*text.txt.*--encoding"),
        (b"a" * 999, ["--encoding", "klingon"], "unknown encoding"),
        (b"a" * 999, ["--plot", "no/such/loss.png"], "there is no folder"),
    ],
    ids=["missing", "empty", "short", "not UTF-8", "unknown encoding", "no folder"],
)
def test_demo_explains_what_it_cannot_use(tmp_path, content, options, message):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        char_lstm.main([str(path), *options])
