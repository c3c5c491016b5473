"""Branches, masks, sizes and conversions that depend on data: `jit` against plain NumPy and uncompiled derivatives."""

import functools
import math
import os
import pickle
import random
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special
import scipy.stats

import funcgrad as fg
from funcgrad.control import backend
from funcgrad.errors import CompileWarning, ConversionError, StateWarning, TracingError

X = np.array([0.5, -1.5, 2.0, 3.5, -0.25])
INPUTS = [X, -X, X[::-1] * 1.5, abs(X), X + 0.125, -abs(X), X]


def same(found, expected):
    for a, b in zip(fg.tree.leaves(found), fg.tree.leaves(expected), strict=True):
        assert isinstance(a, np.ndarray | np.generic)
        np.testing.assert_allclose(a, b, rtol=1e-11, atol=1e-12, strict=True)


def counted(f):
    """`jit(f)`, and a function that tells how many traces it has made."""
    compiled, traces = fg.jit(f), []
    trace = compiled._trace
    compiled._trace = lambda *args: traces.append(None) or trace(*args)
    return compiled, traces.__len__


def branch(x):
    return np.sum(x**2) if x[0] > 0 else np.sum(np.sin(x))


def early_return(x):
    if np.all(x < 0):
        return 0.0 * x[0]
    if not np.isfinite(x).all() or x.max() > 4 and x.min() < 0:  # noqa: RUF021
        return np.sum(x) / 2
    return np.sum(np.exp(x))


def halving(x):
    while np.linalg.norm(x) > 1:
        x = x / 2
    return np.sum(x**3)


def masked_update(x):
    y = x.copy()
    y[y > 0] *= x[x > 0]
    y[y < 0] = np.exp(y[y < 0])
    return np.sum(y * x)


def masked_matrix(x):
    m = np.outer(x, x[:3])
    rows, columns = np.nonzero(m > 1)
    return np.sum(m[m > 0] ** 2) + np.sum(m[x > 0][:, x[:3] < 1]) + np.sum(x[rows] * columns) + np.argwhere(m < 0).sum()


def groups(x):
    values, first, inverse, counts = np.unique(np.floor(x / 2), True, True, True)
    return np.sum(np.bincount(inverse, x**2) / counts * values) + np.sum(x[first])


PROGRAMS = {
    **{f.__name__: f for f in (branch, early_return, halving, masked_update, masked_matrix, groups)},
    "builtins": lambda x: max(x) * min(x[0], x[1]) + sorted(x)[1] ** 2,
    "slice": lambda x: np.sum(x[: np.argmax(x) + 1] ** 2),
    "range": lambda x: sum(x[i] ** 2 for i in range(int(abs(x[1]) / 2 + 1))),
    "roundings": lambda x: x[0] * math.floor(x[1]) + x[1] * math.ceil(x[2]) + x[2] * round(x[3]),
    "size": lambda x: np.sum(np.ones(np.sum(x > 0) + 1) * x[0]),
    "where": lambda x: np.sum(x[np.where(x > 0)[0]] ** 3) + len(np.flatnonzero(x < 1)),
    "compress": lambda x: np.sum(np.compress(x > 0, x) ** 2) + np.sum(np.extract(x < 0, x)),
    "piecewise": lambda x: np.sum(np.piecewise(x, [x < 0], [np.cos, lambda v: v * np.sum(v)])),
    "repeat": lambda x: np.sum(np.repeat(x, (x > 0) + 1) ** 2),
    "setdiff": lambda x: np.sum(np.setdiff1d(x, [2.0, 0.5]) ** 2),
    "contains": lambda x: x[0] ** 2 if 2.0 in x else x[1] ** 2,
    "list": lambda x: [np.sin, np.cos, np.exp][np.argmin(x) % 3](x[0]),
}


@pytest.mark.parametrize("f", PROGRAMS.values(), ids=PROGRAMS)
def test_values_and_derivatives_follow_the_data(f):
    compiled, gradient = fg.jit(f), fg.jit(fg.grad(f))
    for x in X, -abs(X), X[::-1] * 1.5, X:
        same(compiled(x), f(x))
        same(gradient(x), expected := fg.grad(f)(x))
        same(fg.grad(compiled)(x), expected)
        same(fg.jvp(compiled, (x,), (X,))[1], expected @ X)


def test_second_derivatives_of_a_compiled_function():
    compiled = fg.jit(lambda x: np.sum(x[x > 0] ** 3))
    for x in INPUTS:
        same(fg.hessian(compiled)(x), np.diag(np.where(x > 0, 6 * x, 0)))


@pytest.mark.parametrize(
    ("f", "alike", "other"),
    [
        (branch, X * 3, -X),
        (lambda x: x * 2 if x[1] else x, X * 3, X * 0),
        (lambda x: x[x > 0], X[::-1].copy(), -X),
        (lambda x: np.zeros(int(x[3])) + x[0], X * 1.1, X * 2),
        (np.unique, X[::-1] * 2, X * 0),
        (lambda x: x * math.exp(x[0]), np.append(X[0], -X[1:]), -X),
    ],
)
def test_only_what_python_needs_is_guarded(f, alike, other):
    compiled, traces = counted(f)
    for x, count in (X, 1), (alike, 1), (other, 2), (X, 2), (other, 2):
        same(compiled(x), f(x))
        assert traces() == count


def test_unique_keeps_numpys_nans():
    x = np.array([[np.nan, 1.0, 0.0], [1.0, np.nan, 3.0]])
    for equal_nan in True, False:
        f = functools.partial(np.unique, return_inverse=True, return_counts=True, equal_nan=equal_nan)
        same(fg.jit(f)(x), f(x))


def test_python_numbers_as_sizes_axes_and_keys():
    table = {1: 2.0, 2: 5.0}

    def f(x, n, rate):
        return np.zeros(n + 1) + np.outer(x, x[:2]).sum(axis=n - 1)[0] * table[n] + math.log(rate)

    compiled = fg.jit(f)
    for n, rate in (1, 0.5), (2, 0.5), (1, 0.7), (1, 0.5):
        same(compiled(X, n, rate), f(X, n, rate))


def test_zeros_signs_nans_and_huge_numbers_are_told_apart():
    compiled, traces = counted(lambda x: math.copysign(1, x[0]) + math.isnan(x[0]))
    assert [compiled(np.array([v])) for v in (0.0, -0.0, np.nan, np.nan, 0.0)] == [1, -1, 2, 2, 1]
    assert traces() == 3
    digits = fg.jit(lambda x: len(str(int(x))))
    assert [digits(v) for v in (-0.5, 12.5, 2e30, 2e40)] == [1, 2, 31, 41]
    with pytest.raises(ValueError, match="NaN"):
        digits(np.nan)


def test_an_array_has_no_truth_and_is_no_index():
    with pytest.raises(ValueError, match="ambiguous"):
        fg.jit(lambda x: 1.0 if x > 0 else 2.0)(X)
    with pytest.raises(TypeError, match="integer"):
        fg.jit(lambda x: [1.0, 2.0][x[0]])(X)


def checked(x, i):
    if i >= len(x):
        raise KeyError("no such entry")
    return x[i]


def test_a_guard_comes_before_what_it_protects():
    compiled, safe = fg.jit(checked), fg.jit(lambda x, i: x[i] if i < len(x) else -x[0])
    for _ in range(2):
        assert (compiled(X, 2), safe(X, 2), safe(X, 9)) == (2.0, 2.0, -0.5)
        with pytest.raises(KeyError, match="no such entry"):
            compiled(X, 9)


def test_an_error_on_the_way_to_a_test_is_the_functions_own():
    def f(x, i):
        return 1.0 if x[i] > 0 else 2.0

    def careful(x, i):
        try:
            return f(x, i)
        except IndexError:
            return 3.0

    with pytest.raises(IndexError, match="out of bounds"):
        fg.jit(f)(X, 9)
    compiled = fg.jit(careful)
    with pytest.warns(CompileWarning, match="catches"):
        assert compiled(X, 9) == 3
    assert [compiled(X, i) for i in (0, 1, 9, 0)] == [1, 2, 3, 1]


def halved_below(x, tolerance):
    if tolerance < 0:
        raise ValueError("a negative tolerance")
    while x[0] > tolerance:
        x = x / 2
    return np.sum(x[x > 0.01] ** 2)


def test_a_compiled_raise_comes_before_the_guards_after_it():
    compiled = fg.jit(fg.adapt(halved_below))
    for run, reference in (compiled, halved_below), (fg.grad(compiled), fg.grad(halved_below)):
        for tolerance in -1.0, 0.1, -1.0, 0.01, 0.1:
            if tolerance > 0:
                same(run(X, tolerance), reference(X, tolerance))
            else:
                with pytest.raises(ValueError, match="negative"):
                    run(X, tolerance)


def test_tracing_gives_no_floating_point_warning():
    with warnings.catch_warnings(action="error"):
        assert fg.jit(lambda x: 1.0 if np.log(x[1]) > 0 else 2.0)(X) == 2


def test_prints_happen_once(capsys):
    def f(x):
        fg.debug.print("before {}", x[0])
        total, _ = fg.scan(lambda c, v: (c + v, fg.debug.print("step")), 0.0, x[:1])
        if total > 0:
            fg.debug.print("positive")
        return total

    compiled = fg.jit(f)
    for x in X, -X, X, -X:
        for run in compiled, fg.grad(compiled):
            run(x)
            assert capsys.readouterr().out == f"before {x[0]}\nstep\n" + "positive\n" * int(x[0] > 0)


def test_state_that_only_reaches_a_guard_is_refused():
    limit = [0.0]

    def f(x):
        limit[0] += 0.01
        return x if x[0] > limit[0] else -x

    with pytest.raises(TracingError, match="second run"):
        fg.jit(f)(X)


def test_paths_notice_a_change_of_what_they_read():
    scale = 2.0
    compiled = fg.jit(lambda x: x * scale if x[0] > 0 else x + scale)
    for scale in 2.0, 3.0:
        same(compiled(X), X * scale)
        same(compiled(-X), scale - X)


TABLE = np.linspace(1, 2, 9)


def accumulating(w, data):
    total, counts = np.zeros(5), np.zeros(9)
    total += data
    total[0] = data[1]
    np.add.at(counts, data.astype(int), data)
    return np.sum(w * total) * counts.max()


@functools.cache
def weight(k):
    return k * 2.0 + 1


ON_DATA = {
    "math": lambda w, data: np.sum(w**2) * math.exp(data[0]),
    "rounded": lambda w, data: np.sum(w**2) * float(np.std(np.exp(data))),
    "asarray": lambda w, data: np.sum(w * np.asarray(data)),
    "array": lambda w, data: np.sum(w[:2] * np.array([data[0], data[1] + 1])),
    "table": lambda w, data: np.sum(w * TABLE[data.astype(int)]),
    "key": lambda w, data: w[0] * {True: 2.0, False: 3.0}[data[0] > 0],
    "cache": lambda w, data: w[0] * weight(data[0]) + w[1] * weight(data[0]),
    "lists": lambda w, data: w[0] * sum(data.tolist()) + w[1] * data.item(2),
    "stats": lambda w, data: np.sum(w * scipy.stats.rankdata(data)),
    "special": lambda w, data: np.sum(w * scipy.special.itairy(data)[0]),
    "plain target": accumulating,
}


@pytest.mark.filterwarnings("ignore:the function changes `weight`")
@pytest.mark.parametrize("f", ON_DATA.values(), ids=ON_DATA)
def test_data_may_become_plain(f):
    compiled, traces = counted(fg.grad(f))
    inner = fg.jit(f)
    for w, data in (X, X), (-X, X), (X, -X), (2 * X, X):
        found = compiled(w, data), fg.grad(inner)(w, data)
        same(found, [fg.grad(f)(w, data)] * 2)
    assert traces() == 2


@pytest.mark.parametrize("name", ["math", "rounded", "asarray", "array", "lists", "plain target"])
def test_a_conversion_never_loses_a_derivative(name):
    f = ON_DATA[name]
    compiled = fg.jit(f)
    fg.grad(compiled)(X, X)  # a path that is right for derivatives in w
    attempts = [
        fg.grad(compiled, 1),
        fg.jit(fg.grad(f, 1)),
        fg.jit(fg.grad(compiled, 1)),
        fg.grad(fg.jit(compiled), 1),
        lambda w, data: fg.jvp(compiled, (w, data), (w, data)),
        lambda w, data: fg.grad(lambda d: fg.grad(compiled)(w, d).sum())(data),
        lambda w, data: fg.grad(lambda d: fg.jit(lambda w: f(w, d))(w))(data),
        lambda w, data: fg.grad(lambda d: fg.cond(w[0] > 0, lambda: f(w, d), lambda: d[0]))(data),
    ]
    for attempt in attempts:
        with pytest.raises(ConversionError):
            attempt(X, X)


def test_a_value_without_a_derivative_may_become_plain():
    compiled = fg.jit(lambda x: np.sum(x**2) * float(fg.stop_gradient(x[0])))
    for x in X, -X, X:
        same(fg.grad(compiled)(x), 2 * x * x[0])


def writes_the_plain_one(x):
    np.asarray(x)[1:][0] = 7.0
    return x


def writes_the_traced_one(x):
    tail = np.asarray(x)[1:]
    x[1] = 7.0
    return tail * 1


@pytest.mark.parametrize("f", [writes_the_plain_one, writes_the_traced_one])
def test_a_converted_array_loses_no_write(f):
    compiled, x = fg.jit(f), X.copy()
    with pytest.warns(CompileWarning, match="one of the two is then written"):
        same(compiled(x), f(X.copy()))
    same(compiled(x), f(X.copy()))
    same(x, X)


def test_a_write_after_the_plain_array_is_gone_is_compiled():
    def f(i):
        first = TABLE[i]
        i += 1
        return first + TABLE[i]

    same(fg.jit(f)(np.arange(3)), f(np.arange(3)))


def test_converted_values_that_leave_the_function_are_not_lost():
    out, total, history = np.zeros(5), np.zeros(5), []

    def fill(x):
        out[:] = x
        return x

    def add(x):
        total[:] += x
        return x

    compiled = fg.jit(fill)
    with pytest.warns(CompileWarning, match="from outside"):
        compiled(X)
    for x in -X, X:
        compiled(x)
        same(out, x)
    with pytest.raises(ConversionError, match="from outside"):
        fg.jit(add)(X)
    with pytest.warns(StateWarning, match="Return the number"):
        fg.jit(lambda x: history.append(float(x[0])) or x)(X)


def test_too_many_paths_run_uncompiled_with_one_warning():
    def f(x, n):
        x[0] = 9.0
        return {"ones": np.ones(n), "x": x, "again": x, "table": TABLE, "number": 1.5, "0-d": np.array(2.0)}

    compiled, x = fg.jit(f), X.copy()
    first = [compiled(x, n) for n in range(16)][0]  # noqa: RUF015
    with pytest.warns(CompileWarning, match=r"more than 16 paths.*fg.adapt.*static_argnums") as caught:
        results = [compiled(x, n) for n in range(16, 20)]
    assert [w.lineno for w in caught] == [f.__code__.co_firstlineno + 2]
    for n, result in enumerate(results, 16):
        same(result, f(X.copy(), n))
        assert [*map(type, result.values())] == [*map(type, first.values())]
        assert not np.shares_memory(result["x"], result["again"]) and not np.shares_memory(result["table"], TABLE)
    same(x, X)


def test_too_many_guards_run_uncompiled():
    def f(x, work):
        for _ in range(10_000):
            if x[0] > 1e9:
                break
        work[0] = x[0] ** 2
        return np.sum(work)

    compiled, traces = counted(f)
    with pytest.warns(CompileWarning, match="more than 1000") as caught:
        results = [compiled(X, np.ones(2)), compiled(-X, np.ones(2))]
    assert (results, len(caught), traces()) == ([1.25, 1.25], 1, 1)
    same(fg.grad(compiled)(X, np.ones(2)), np.array([1.0, 0, 0, 0, 0]))


def test_tracing_keeps_few_examples():
    def f(x):
        while x[0] > 0:
            x = x - 1
        return x

    x = np.full(500_000, 100.0)  # the steps make 400 MB in all
    tracemalloc.start()
    try:
        fg.jit(f).trace_for((x,), {})
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


def test_each_operation_is_computed_once_while_tracing():
    calls = []
    double = fg.primitive(lambda x: calls.append(None) or 2 * x)
    double.defshape(lambda x: x)

    def f(x):
        while x < 1e9:
            x = double(x)
        return x

    assert fg.jit(f)(1.0) == 2**30
    assert len(calls) <= 5 * 30  # a few for each step, where starting again at each test would make 465


def test_a_branch_in_a_function_with_custom_rules_runs_uncompiled():
    steep = fg.custom_vjp(lambda x: 2 * x if x > 0 else 3 * x)
    steep.defvjp(lambda x: (steep(x), x > 0), lambda positive, g: (2 * g if positive else 3 * g,))
    compiled = fg.jit(fg.grad(steep))
    with pytest.warns(CompileWarning, match="custom rules"):
        assert [compiled(1.0), compiled(-1.0)] == [2, 3]


def test_jit_inside_jit():
    inner = fg.jit(branch)
    outer = fg.jit(lambda x: inner(x) * inner(-x) + inner(X) + fg.jit(lambda: branch(2 * x))())
    for x in INPUTS:
        same(outer(x), branch(x) * branch(-x) + branch(X) + branch(2 * x))
        same(inner(x), branch(x))


def test_vmap_guards_only_what_is_not_mapped():
    compiled = fg.jit(lambda x, flag: np.sum(x**2) if flag > 0 else np.sum(x))
    batch = np.stack(INPUTS)
    for flag in 1.0, -1.0, 1.0:
        expected = np.sum(batch**2 if flag > 0 else batch, 1)
        same(fg.vmap(compiled, (0, None))(batch, flag), expected)
        same(fg.jit(fg.vmap(compiled, (0, None)))(batch, flag), expected)
    with pytest.raises(TracingError, match="under vmap"):
        fg.vmap(compiled)(batch, batch[:, 0])


def test_a_body_guards_what_it_closes_over():
    inner = fg.jit(lambda c, n: c + 1 if n > 1 else c - 1)

    def f(x, n):
        def step(c, v):
            return inner(c, n) + fg.cond(v > 0, lambda: np.sum(np.ones(n + 1) * v), lambda: np.sum(x[x > n])), None

        return fg.scan(step, 0.0, x)[0]

    compiled = fg.jit(f)
    for x, n in (X, 1), (X, 2), (-X, 1), (X, 1):
        expected = sum((1 if n > 1 else -1) + ((n + 1) * v if v > 0 else np.sum(x[x > n])) for v in x)
        same(compiled(x, n), expected)
        same(f(x, n), expected)


def test_a_carry_cannot_be_guarded():
    for step in (lambda c, v: (c + 1 if c > 0 else c, None)), (lambda c, v: (fg.jit(branch)(c * X), None)):
        with pytest.raises(TracingError, match="under scan"):
            fg.jit(lambda x: fg.scan(step, x[0], x)[0])(X)  # noqa: B023


def test_a_branch_that_is_not_taken_does_not_raise_its_own_error():
    compiled = fg.jit(lambda sizes, i: fg.cond(i < 2, lambda: np.sum(np.ones(sizes[i] + 0) * i), lambda: -1.0))
    assert compiled(np.array([3, 4]), 1) == 4
    with pytest.raises(TracingError):
        compiled(np.array([3, 4]), 5)


def test_the_interpreter_checks_guards_too():
    compiled = fg.jit(lambda z: z * 1j if z[0].real > 0 else z[abs(z) > 1])
    for x in INPUTS:
        same(compiled(x + 0j), x * 1j if x[0] > 0 else x[abs(x) > 1] + 0j)
    compiled = fg.jit(branch)
    with backend.interpreting():
        same([compiled(x) for x in INPUTS], [branch(x) for x in INPUTS])


def test_a_tie_that_native_code_rounds_otherwise_still_has_a_value():
    for x in np.random.default_rng(0).normal(size=(6, 1000)):
        assert fg.jit(lambda x, total: 1.0 if np.sum(np.exp(x)) == total else 2.0)(x, np.sum(np.exp(x))) == 1


def test_threads_share_the_paths():
    compiled = fg.jit(early_return)
    with ThreadPoolExecutor(4) as pool:
        same(list(pool.map(compiled, INPUTS * 30)), [*map(early_return, INPUTS * 30)])


def test_a_function_with_paths_pickles():
    compiled = fg.jit(branch)
    compiled(X)
    copied = pickle.loads(pickle.dumps(compiled))
    same([copied(-X), copied(X)], [branch(-X), branch(X)])


def test_explain_lists_each_guard_with_its_line():
    def f(x):
        if x[0] > 0:
            return x[x > 1]
        return x

    first = f.__code__.co_firstlineno
    guards = [remark for remark in fg.explain(f)(X).guards if "another path" in remark.text]
    assert [remark.source.line for remark in guards] == [first + 1, first + 2]
    assert "`if`" in guards[0].text and "mask" in guards[1].text
    assert "the whole function, because" in str(fg.explain(writes_the_plain_one)(X))


def random_source(rng):
    """A function of a vector `x`, plain `data` and an int `n`, with nested tests, masks, sizes and early returns."""

    def number():
        return rng.choice(["s", "x[0]", "x[-1]", "np.sum(x)", "np.max(x)", "data[n]", "np.sum(x[x > s])", "len(x) / 3"])

    def test():
        simple = [f"{number()} > {rng.uniform(-1, 1):.3f}", f"n == {rng.randrange(3)}", "np.any(x > 1.01)"]
        return rng.choice([*simple, f"{simple[0]} {rng.choice(['and', 'or', 'and not'])} {rng.choice(simple[1:])}"])

    def block(depth):
        lines = []
        for _ in range(rng.randint(1, 3)):
            inner = [f"    {line}" for line in block(depth - 1)] if depth else []
            simple = [
                [f"s = np.sin(s + {number()})"],
                [f"x = np.cos(x * 1.1 + {number()}) + x / 2"],
                ["x = np.append(x[x < 0.71], s + 0.3)"],
                ["x[x > 0.13] *= 0.7"],
                ["x = x[: np.argmax(x) + 1] * 0.9"],
                [f"s = s * math.cos(data[n]) + int(3.1 * {number()}) / 7"],
                ["s = max(s, x[0] * 0.93) + TABLE[n]"],
                ["while np.sum(x**2) > 2.03:", "    x = x * 0.6"],
                [f"if {test()}:", "    return s * np.sum(x)"],
            ]
            nested = [[f"if {test()}:", *inner], [f"if {test()}:", "    s = -s", "else:", *inner]]
            lines += rng.choice([*nested, ["for _ in range(n):", *inner]] if depth and rng.random() < 0.5 else simple)
        return lines

    body = ["s = x[1] / 3", *block(2), *block(1), "return s + np.sum(x**2)"]
    return "def f(x, data, n):\n" + "".join(f"    {line}\n" for line in body)


@pytest.mark.parametrize("number", range(int(os.environ.get("FUNCGRAD_TEST_PROGRAMS", 12))))
def test_random_programs(number):
    seed = 10_000 * int(os.environ.get("FUNCGRAD_SEED", 0)) + number
    namespace = {"np": np, "math": math, "TABLE": TABLE}
    exec(source := random_source(random.Random(seed)), namespace)
    print(source)
    f, rng = namespace["f"], np.random.default_rng(seed)
    compiled, gradient = fg.jit(f), fg.jit(fg.grad(f))
    calls = [(rng.normal(size=4), rng.normal(size=3), int(rng.integers(3))) for _ in range(3)]
    for x, data, n in [*calls, *((x + rng.normal(size=4) / 50, data, n) for x, data, n in calls), *calls]:
        same(compiled(x, data, n), f(x.copy(), data, n))
        same(gradient(x, data, n), expected := fg.grad(f)(x, data, n))
        same(fg.grad(compiled)(x, data, n), expected)
