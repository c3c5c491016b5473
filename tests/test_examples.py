"""Each example runs, and prints what it should."""

import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp

import funcgrad as fg
from examples import char_lstm, convnet, fit_ode, learn_rate, nuts, own_cell, sunspots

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


def test_calibration_finds_the_true_parameters(capsys):
    output = printed("calibrate_runoff", capsys)
    for name in "melt rate", "soil capacity", "shape", "drainage":
        assert_allclose(*numbers(name, output), rtol=0.03)


def test_nuts_finds_the_posterior_of_the_eight_schools(capsys):
    """The reference integrates over a grid of the mean and the spread, given which an effect is normal."""
    mean, spread = np.meshgrid(np.linspace(-20, 30, 101), np.arange(0.05, 80, 0.1))
    variances = nuts.ERRORS**2 + spread[..., None] ** 2
    misfit = np.sum((nuts.EFFECTS - mean[..., None]) ** 2 / variances + np.log(variances), -1) + mean**2 / 25
    weights, share = np.exp(-misfit / 2) / (25 + spread**2), spread**2 / variances[..., 0]
    first = mean + share * (nuts.EFFECTS[0] - mean), share * nuts.ERRORS[0] ** 2
    output = printed("nuts", capsys)
    for name, (x, variance) in {"mean": (mean, 0), "spread": (spread, 0), "first school": first}.items():
        centre = np.average(x, weights=weights)
        deviation = np.sqrt(np.average((x - centre) ** 2 + variance, weights=weights))
        *moments, r_hat = numbers(name, output)
        assert_allclose(moments, [centre, deviation], atol=0.07 * deviation)
        assert r_hat < 1.01


def test_wrapped_solver(capsys):
    output = printed("wrapped_solver", capsys)
    angles = numbers("E", output)
    assert_allclose(angles - np.sin(angles) / 2, np.linspace(0, np.pi, 4), atol=1e-3)
    assert_allclose(numbers("dE/dM", output), 1 / (1 - np.cos(angles) / 2), atol=1e-3)
    assert_allclose(numbers("d2E/dM2", output), -np.sin(angles) / 2 / (1 - np.cos(angles) / 2) ** 3, atol=1e-3)
    assert output.endswith("the rule agrees with finite differences\n")


@pytest.fixture
def quick(capsys, tmp_path):
    """Run an example in quick mode, and return the decimal numbers on each line that it prints."""

    def run(example):
        example.main(["--quick", "--plot", str(tmp_path / "plot.png")])
        assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
        return [[*map(float, re.findall(r"\d+\.\d+", line))] for line in capsys.readouterr().out.splitlines()[:-1]]

    return run


def test_sunspot_forecasts_beat_repeating_last_year(quick):
    years, counts = np.loadtxt(ROOT / "examples" / "sunspots.csv", delimiter=",", skiprows=1, unpack=True)
    (gru,), (linear,) = quick(sunspots)
    assert max(gru, linear) < np.sqrt(np.mean(np.diff(counts[years >= 1920]) ** 2))


def test_the_convnet_tells_shapes_apart(quick):
    ((accuracy,),) = quick(convnet)
    assert accuracy > 0.9


def test_own_cell_learns(quick):
    (baseline,), (accuracy,) = quick(own_cell)
    assert accuracy > baseline + 0.2


def test_own_cell_never_sees_padding():
    rng = np.random.default_rng(0)
    tagger, (ids, live, _) = own_cell.init_tagger(rng, depth=2), own_cell.draw_batch(rng)
    other = np.where(live, ids, (ids + 1) % own_cell.SYMBOLS)
    assert_array_equal(own_cell.scores(tagger, ids, live)[live], own_cell.scores(tagger, other, live)[live])


def test_the_fitted_rates_lie_within_their_error_bars(quick):
    rates, errors, truths = np.transpose(quick(fit_ode))
    assert np.all(np.abs(rates - truths) < 3 * errors) and np.all(errors < 0.1 * truths)
    exact = solve_ivp(lambda _, y: fit_ode.lotka_volterra(y, truths), (0, 6), fit_ode.START, rtol=1e-9).y[:, -1]
    assert_allclose(fit_ode.solve(truths, 120)[-1], exact, rtol=1e-4)


def test_the_learnt_rate_is_as_good_as_a_grid_search(quick):
    (_, first), (_, learnt), (_, best) = quick(learn_rate)
    assert learnt < best + 0.02 < first - 1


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


def test_a_resumed_run_has_the_bits_of_one_that_never_stopped(capsys, tmp_path, monkeypatch):
    def train(name, *options):
        output, _ = demo(capsys, tmp_path / "loss.png", "--quick", "--checkpoint", str(tmp_path / name), *options)
        return output

    def save_then_stop(path, run, save=fg.save):
        save(path, run)
        if run.done:
            raise KeyboardInterrupt

    monkeypatch.setattr(char_lstm, "SAVE_EVERY", 4)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fg, "save", save_then_stop)
        train("resumed.safetensors")
    shutil.copy(tmp_path / "resumed.safetensors", tmp_path / "whole.safetensors")
    assert "trained for 5 steps" in train("resumed.safetensors", "--resume")
    assert "trained for 9 steps" in train("whole.safetensors")  # afresh, though a checkpoint is there
    resumed, whole = fg.load(tmp_path / "resumed.safetensors"), fg.load(tmp_path / "whole.safetensors")
    assert resumed.pop("rng").random() == whole.pop("rng").random()
    assert fg.tree.map(np.ndarray.tobytes, resumed) == fg.tree.map(np.ndarray.tobytes, whole)


def test_the_training_step_is_traced_once():
    run, windows = char_lstm.Run.init(symbols=5, steps=40), np.zeros((3, 2), int)
    optimizer, traces = char_lstm.make_optimizer(40), []

    def update(*args):
        traces.append(None)
        return optimizer.update(*args)

    step = char_lstm.make_step(optimizer._replace(update=update))
    for _ in range(4):
        run.model, run.optimizer_state, _ = step(run.model, run.optimizer_state, windows)
    assert len(traces) == 1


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
        (b"a" * 999, ["--resume"], "needs the --checkpoint"),
        (b"a" * 999, ["--resume", "--checkpoint", "absent.json"], "No such file.*absent.json"),
        (b"a" * 999, ["--checkpoint", "run.pt"], "must end in"),
    ],
    ids=["missing", "empty", "short", "not UTF-8", "unknown encoding", "no folder", "resume", "absent", "suffix"],
)
def test_demo_explains_what_it_cannot_use(tmp_path, content, options, message):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        char_lstm.main([str(path), *options])
