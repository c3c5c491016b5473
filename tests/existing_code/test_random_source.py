"""Random Python source under `adapt`, compiled and not, against plain Python and finite differences.

For a long run, set FUNCGRAD_EXAMPLES. FUNCGRAD_SEED picks other programs, and FUNCGRAD_INTERPRET=1 runs
loops in the NumPy interpreter in place of native code. To list the failures in a range of seeds:

    python -m tests.existing_code.test_random_source 0 500 [--checks NAME ...] [--without FEATURE ...] [--shrink]
"""

import argparse
import ast
import faulthandler
import itertools
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext

import numpy as np
import pytest

import funcgrad as fg
from funcgrad.compiler import program
from funcgrad.compiler.ir import verifier as plan_verifier
from funcgrad.control import backend
from funcgrad.core import graph, verifier
from tests.existing_code.random_source import FEATURES, N, load, random_arguments, random_source
from tests.soundness import guard_pages

FIRST = 1_000_000 * int(os.environ.get("FUNCGRAD_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("FUNCGRAD_EXAMPLES", "30")))
DIRECTION = np.array([0.5, 0.9, -0.7, 0.3])
# What the programs raise on purpose.
ERRORS = AssertionError, ValueError, OverflowError, RuntimeError, IndexError, UnboundLocalError


class Point:
    """Some arguments, and what plain Python makes of them: an `error`, or a `value` and perhaps its `slopes`."""

    def __init__(self, f, arguments):
        self.arguments, self.error, self.slopes = arguments, None, None
        x, *rest = arguments
        try:
            self.value = f(x.copy(), *rest)
        except ERRORS as error:
            self.error = type(error)
            return
        assert np.isfinite(self.value)
        slopes = [self.difference(f, unit) for unit in np.eye(N)]
        self.slopes = None if any(slope is None for slope in slopes) else np.array(slopes)

    def difference(self, f, direction):
        """A central difference, or None if it depends on the step, as it does across a jump or in chaos."""
        x, *rest = self.arguments
        try:
            long, short = ((f(x + h * direction, *rest) - f(x - h * direction, *rest)) / (2 * h) for h in (1e-5, 1e-6))
        except ERRORS:
            return None
        return short if np.max(abs(long - short)) < 1e-6 * (1 + np.max(abs(short))) else None

    def assert_close(self, actual, expected, tolerance, what):
        # A steep program magnifies rounding errors too.
        steepness = 1e3 if self.slopes is None else np.max(abs(self.slopes))
        allowed = tolerance * (1 + np.max(np.abs(expected))) + 1e-12 * steepness
        if np.shape(actual) != np.shape(expected) or not np.all(abs(actual - expected) <= allowed):
            raise AssertionError(f"{what}: {np.asarray(actual).tolist()} for {np.asarray(expected).tolist()}")

    def assert_value(self, value):
        self.assert_close(value, self.value, 1e-9, "the value differs from Python's")

    def assert_gradient(self, gradient):
        if self.slopes is not None:
            self.assert_close(gradient, self.slopes, 1e-5, "the gradient differs from finite differences")


def assert_raises(errors, function, arguments):
    try:
        function(*arguments)
    except Exception as error:
        if type(error) not in errors:
            raise
    else:
        raise AssertionError(f"nothing was raised: Python raises {errors[0].__name__}")


def results(function, points):
    """Call one function at every point. Yields each point where Python raises nothing, with the result there."""
    for point in points:
        arguments = [x.copy() for x in point.arguments]
        if point.error:
            assert_raises([point.error], function, arguments)
        else:
            yield point, function(*arguments)
        assert all(map(np.array_equal, arguments, point.arguments)), "an argument was changed"


def along(function):
    return lambda x, data, picks: fg.jvp(lambda x: function(x, data, picks), (x,), (DIRECTION,))


def check_uncompiled(f, points):
    for point, (value, gradient) in results(fg.value_and_grad(f), points):
        point.assert_value(value)
        point.assert_gradient(gradient)


def check_value(f, points):
    for point, value in results(fg.jit(f), points):
        point.assert_value(value)


def check_grad(f, points):
    for point, gradient in results(fg.jit(fg.grad(f)), points):
        point.assert_gradient(gradient)
        point.assert_close(gradient, fg.grad(f)(*point.arguments), 1e-8, "the gradient differs from the uncompiled")


def check_jvp(f, points, compiled=fg.jit):
    for point, (value, slope) in results(compiled(along(f)), points):
        point.assert_value(value)
        point.assert_close(slope, fg.grad(f)(*point.arguments) @ DIRECTION, 1e-8, "the slope differs from grad's")


def check_hvp(f, points, compiled=fg.jit):
    def forward_over_reverse(*arguments):
        return along(fg.grad(f))(*arguments)[1]

    reverse_over_reverse = fg.grad(lambda *arguments: fg.grad(f)(*arguments) @ DIRECTION)
    for hvp in forward_over_reverse, reverse_over_reverse:
        for point, product in results(compiled(hvp), points):
            if (expected := point.difference(fg.grad(f), DIRECTION)) is not None:
                point.assert_close(product, expected, 1e-5, "the Hessian's product differs from finite differences")


def check_uncompiled_higher(f, points):
    check_jvp(f, points, compiled=lambda f: f)
    check_hvp(f, points, compiled=lambda f: f)


def check_vmap(f, points):
    def stacked(points):
        return [np.stack(column) for column in zip(*(point.arguments for point in points), strict=True)]

    mapped = fg.jit(fg.vmap(fg.value_and_grad(f)))
    if errors := [point.error for point in points if point.error]:
        assert_raises(errors, mapped, stacked(points))
    if returning := [point for point in points if not point.error]:
        for point, value, gradient in zip(returning, *mapped(*stacked(returning)), strict=True):
            point.assert_value(value)
            point.assert_gradient(gradient)


# Each check, and the seeds that it takes: those with this remainder by this number.
CHECKS = {
    "uncompiled": (check_uncompiled, 0, 1),
    "uncompiled_higher": (check_uncompiled_higher, 3, 4),
    "value": (check_value, 0, 1),
    "grad": (check_grad, 0, 1),
    "jvp": (check_jvp, 0, 4),
    "hvp": (check_hvp, 1, 4),
    "vmap": (check_vmap, 2, 4),
}


def checks_of(seed):
    return [name for name, (_, remainder, divisor) in CHECKS.items() if seed % divisor == remainder]


def points_of(f, seed):
    rng = np.random.default_rng(seed)
    return [Point(f, random_arguments(rng)) for _ in range(3)]


def run(source, seed, check):
    f = load(source)
    points = points_of(f, seed)
    with backend.interpreting() if os.environ.get("FUNCGRAD_INTERPRET") else nullcontext(), warnings.catch_warnings():
        # Running uncompiled gives right answers too, and would hide a fault.
        warnings.simplefilter("error", fg.errors.FuncgradWarning)
        CHECKS[check][0](fg.adapt(f), points)


def numbered(source):
    return "\n".join(f"{number:3}  {line}" for number, line in enumerate(source.splitlines(), 1))


@pytest.mark.parametrize(("seed", "check"), [(seed, check) for seed in SEEDS for check in checks_of(seed)])
def test_a_random_program_agrees_with_python_and_finite_differences(seed, check):
    source = random_source(seed)
    print(numbered(source))  # pytest shows it after a failure
    run(source, seed, check)


def test_most_programs_have_slopes_to_compare():
    points = [point for seed in range(60) for point in points_of(load(random_source(seed)), seed)]
    assert np.mean([point.slopes is not None and point.slopes.any() for point in points]) > 0.7
    assert any(point.error for point in points)


@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_can_be_switched_off(feature):
    others = set(FEATURES) - {feature}
    assert any(random_source(seed) != random_source(seed, others) for seed in range(100))


def turn_on_verifiers(guarded):
    if guarded:
        guard_pages.pytest_configure()
    graph.on_graph.append(verifier.verify)
    program.after_pass.append(plan_verifier.verify)


def describe_failure(source, seed, check, timeout):
    faulthandler.enable()
    faulthandler.dump_traceback_later(timeout, exit=True)
    try:
        run(source, seed, check)
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
    finally:
        faulthandler.cancel_dump_traceback_later()
    return None


class Worker:
    """Runs checks in another process, so that a crash or an endless loop is one failure among others."""

    def __init__(self, timeout, guarded):
        self.timeout, self.guarded, self.pool = timeout, guarded, None

    def failure(self, source, seed, check):
        if self.guarded and self.pool:  # a process may have only so many mappings
            self.pool = self.pool.shutdown()
        self.pool = self.pool or ProcessPoolExecutor(1, initializer=turn_on_verifiers, initargs=[self.guarded])
        try:
            return self.pool.submit(describe_failure, source, seed, check, self.timeout).result()
        except BrokenProcessPool:
            self.pool = None
            return f"the process crashed, or was not done in {self.timeout:g} s"


def without_statement(source, position):
    """`source` without its statement at this position, or None if there are fewer. Every `while` still ends."""
    tree, places = ast.parse(source), []
    for node in ast.walk(tree):
        if isinstance(node, ast.While):
            needed = node.body[: 2 if isinstance(node.test, ast.Constant) else 1]
            for part in itertools.chain(*map(ast.walk, needed)):
                part.needed = True
        for block in (getattr(node, name, None) for name in ("body", "orelse")):
            if type(block) is list:
                places += [(block, x) for x in block if not hasattr(x, "needed") and not isinstance(x, ast.Pass)]
    if position >= len(places):
        return None
    block, statement = places[position]
    block.remove(statement)
    block += [] if block else [ast.Pass()]
    return ast.unparse(tree) + "\n"


def shrunk(worker, source, seed, check, failure):
    """Remove statements for as long as the program is sound in plain Python, and fails in the same words."""

    def errors(source):
        try:
            return [point.error for point in points_of(load(source), seed)]
        except Exception:
            return None

    def kind(failure):
        return [part[:30] for part in (failure or "").split(":")[:2]]

    position, original = 0, errors(source)
    while (shorter := without_statement(source, position)) is not None:
        if errors(shorter) == original and kind(worker.failure(shorter, seed, check)) == kind(failure):
            source = shorter
        else:
            position += 1
    return source


def main():
    parser = argparse.ArgumentParser(description="Print a line for each failure, and then the shortest failing source.")
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int, nargs="?", help="by default only the first seed runs")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, help="run these on every seed")
    parser.add_argument("--only", nargs="+", choices=FEATURES, default=FEATURES, metavar="FEATURE")
    parser.add_argument(
        "--without", nargs="+", choices=FEATURES, default=(), metavar="FEATURE", help=", ".join(FEATURES)
    )
    parser.add_argument("--shrink", action="store_true", help="remove what the shortest failure does not need")
    parser.add_argument("--guard-pages", action="store_true", help="as tests/soundness/guard_pages.py describes")
    parser.add_argument("--timeout", type=float, default=60, help="in seconds, for each check")
    options = parser.parse_args()
    os.environ["FUNCGRAD_CACHE_DIR"] = ""

    seeds = range(options.start, options.start + 1 if options.stop is None else options.stop)
    worker, failures = Worker(options.timeout, options.guard_pages), []
    for seed in seeds:
        source = random_source(seed, set(options.only) - set(options.without))
        for check in options.checks or checks_of(seed):
            if failure := worker.failure(source, seed, check):
                print(f"seed {seed}, {check}: {failure[:200]}", flush=True)
                failures.append((source, seed, check, failure))
                break
    print(f"{len(failures)} of {len(seeds)} programs failed")
    if failures:
        source, seed, check, failure = min(failures, key=lambda failure: len(failure[0]))
        source = shrunk(worker, source, seed, check, failure) if options.shrink else source
        print(f"\nseed {seed}, {check}: {worker.failure(source, seed, check)}\n{numbered(source)}")
        for point in points_of(load(source), seed):
            print("x, data, picks =", ", ".join(f"np.array({x.tolist()})" for x in point.arguments))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
