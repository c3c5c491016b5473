"""`fg.explain`, the printed plan, and the verifiers."""

import functools
import inspect

import numpy as np
import pytest

import funcgrad as fg
from funcgrad.compiler import program
from funcgrad.compiler.cpu.maths import Maths
from funcgrad.compiler.ir import host, llvm
from funcgrad.compiler.ir import verifier as plan_verifier
from funcgrad.compiler.ir.arrays import Buffer, View
from funcgrad.compiler.ir.plan import Kernel, StopUnless, Store
from funcgrad.compiler.lowering.emitter import Emitter
from funcgrad.core import lowering
from funcgrad.core.graph import Graph, Node, Var
from funcgrad.core.types import ArrayType

X = np.linspace(0, 1, 50)
RATE = 0.5
LARGE = np.ones(100_000)
F64 = np.dtype(float)
opaque = fg.primitive(lambda x: x + 1, name="opaque_step")


def line_of(remark):
    return str(remark.source).split(": ", 1)[1]


def test_a_native_loop():
    def smoothed(xs):
        return fg.scan(lambda level, x: (level + RATE * np.tanh(x - level), None), 0.0, xs)[0]

    report = fg.explain(smoothed)(X)
    assert report.callbacks == report.guards == []
    ((text, _),) = report.loops
    assert text == "compiled: a loop of 50 steps" and "fg.scan" in line_of(report.loops[0])
    assert "RATE" in report.watched and report.watch_seconds > 0
    assert "loop of up to 50 steps" in report.plan and "tanh(" in report.plan
    assert "calls back to Python: none" in str(report) and "<pre>" in report._repr_html_()


def test_callbacks_name_their_line_and_how_often_they_come():
    def f(xs):
        def step(level, x):
            return opaque(level * x), None

        total = fg.scan(step, 0.0, xs)[0]
        return opaque(total)

    inside, outside = fg.explain(f)(X).callbacks
    assert (inside.text, line_of(inside)) == ("opaque_step, at every step of a loop", "return opaque(level * x), None")
    assert (outside.text, line_of(outside)) == ("opaque_step, once a call", "return opaque(total)")


@pytest.mark.parametrize("transform", [lambda f: f, fg.grad])
def test_pythons_loops_are_unrolled(transform):
    def step(x):
        return np.sin(x)

    def f(x):
        for _ in range(7):
            x = step(x)
        return x.sum()

    for _ in range(2):  # a loop around the call is not the function's
        (loop,) = fg.explain(transform(f))(X).loops
    assert loop.text.startswith("unrolled into 7 operations") and line_of(loop) == "for _ in range(7):"


def test_guards():
    (guard,) = fg.explain(lambda x, i: x[i])(X, 3).guards
    assert "out of bounds for an axis with size 50" in guard.text and "x[i]" in line_of(guard)


def test_a_program_that_is_not_native_says_why():
    report = fg.explain(lambda x: fg.fori_loop(0, 3, lambda i, c: c * 2, x.astype(np.float16)))(X)
    assert "float16" in report.callbacks[0].text and report.loops[0].text.startswith("interpreted")


def test_threads_and_memory():
    def f(x):
        return np.tanh(x @ x) @ x

    with host.targeting(threads=4):
        small, large = (fg.explain(f)(np.ones((n, n))) for n in (2, 300))
    assert (small.threads, large.threads) == (1, 4)
    assert small.memory < 1000 and 300 * 300 * 8 <= large.memory <= 5 * 300 * 300 * 8


def test_a_compiled_function_keeps_its_static_arguments_and_does_not_run(capsys):
    class Model:
        @fg.jit(static_argnums=(0, 2))
        def power(self, x, n):
            fg.debug.print("running")
            return np.prod(np.stack([x * k for k in range(n)]), 0)

    model = Model()
    model.power(X, 3)
    capsys.readouterr()
    assert "unrolled into" in str(fg.explain(model.power)(X, 3))
    assert not capsys.readouterr().out


def test_the_passes_are_verified():
    assert plan_verifier.verify in program.after_pass


def view(size, shape, argument=None):
    return View(Buffer(F64, size, 0, argument), shape, (1,) * len(shape))


@pytest.mark.parametrize(
    ("statement", "fault"),
    [
        (Kernel((3,), 1, [Store(view(3, (3,)), view(2, (3,), 0))]), "reaches past its buffer"),
        (Kernel((3,), 1, [Store(view(3, (3,)), view(3, (3,)))]), "nothing has written"),
        (Kernel((2,), 1, [Store(view(3, (3,)), view(3, (3,), 0))]), "another shape"),
        (StopUnless(view(1, (), 0)), "not one boolean"),
    ],
)
def test_faulty_plans(statement, fault):
    with pytest.raises(AssertionError, match=f"after a pass, .*{fault}"):
        plan_verifier.verify("a pass", [statement])


def test_faulty_graphs():
    x, y, wide = (Var(ArrayType(shape, F64)) for shape in ((), (), (2,)))
    with pytest.raises(AssertionError, match="has not been made"):
        Graph([], [Node(fg.registry["sin"], (x,), {}, (y,), None)], [y])
    with pytest.raises(AssertionError, match=r"sin of .* gives float64\[\]"):
        Graph([x], [Node(fg.registry["sin"], (x,), {}, (wide,), None)], [wide])


@pytest.mark.parametrize(
    ("protocol", "real"), [(lowering.Emitter, Emitter), (lowering.Maths, Maths), (lowering.Entry, llvm.Value)]
)
def test_the_compiler_has_what_its_protocols_promise(protocol, real):
    methods = {name: f for name, f in vars(protocol).items() if inspect.isfunction(f) and f.__name__ == name}
    for name in methods.keys() - {"__subclasshook__", "__init__"}:
        promised, actual = (list(inspect.signature(f).parameters)[1:] for f in (methods[name], getattr(real, name)))
        assert actual[: len(promised)] == promised, name


def test_a_callback_in_a_branch():
    (call,) = fg.explain(lambda x: fg.cond(x > 0, opaque, np.sin, x))(1.0).callbacks
    assert call.text == "opaque_step, once a call if its branch is taken"


def test_only_the_users_names_are_watched():
    assert fg.explain(lambda x: x.sum() * LARGE)(X).watched == ["LARGE"]


def test_nested_and_reversed_loops_are_told_apart():
    def f(x):
        return fg.fori_loop(0, 5, lambda i, c: fg.fori_loop(0, 3, lambda j, d: np.sin(d), c), x)

    assert [loop.text.removeprefix("compiled: a loop of ") for loop in fg.explain(fg.grad(f))(1.0).loops] == [
        "5 steps",
        "3 steps, inside another loop",
        "5 steps, in reverse",
        "3 steps, in reverse, inside another loop",
    ]


def test_a_loop_of_one_step():
    (loop,) = fg.explain(lambda x: fg.fori_loop(0, 1, lambda i, c: np.sin(c), x))(X).loops
    assert loop.text == "compiled: a loop of 1 step"


@pytest.mark.parametrize(
    ("count", "text"), [(0, "0 bytes"), (2624, "2.62 KB"), (999_600, "1 MB"), (2 * 10**12, "2000 GB")]
)
def test_working_memory_has_no_exponent(count, text):
    report = fg.explain(np.sin)(X)
    report.memory = count
    assert f"working memory: {text}\n" in str(report)


def test_a_callable_object_is_named_by_its_class():
    double = functools.partial(np.multiply, 2)
    assert str(fg.explain(double)(X)).startswith("jit(partial)")
    assert str(fg.make_graph(double)(X)).startswith("partial(")


def test_a_graph_shows_what_a_print_says():
    assert "debug.print['x = {}'](" in str(fg.make_graph(lambda x: fg.debug.print("x = {}", x))(X))


def test_a_backward_pass_has_the_forward_lines():
    def f(xs):
        def step(level, x):
            return np.sort(level * x)[::-1], None

        return fg.scan(step, np.ones(2), xs)[0][0]

    fg.jit(fg.grad(f))(X)
    report = fg.explain(fg.grad(f))(X)
    assert len(report.loops) == 2 and all("fg.scan" in line_of(loop) for loop in report.loops)
    assert report.guards and all("np.sort" in line_of(guard) for guard in report.guards)


def test_an_inner_function_that_was_compiled_before():
    inner = fg.jit(lambda x: sum([np.sin(k * x) for k in range(2, 5)]))
    inner(X)
    assert "unrolled" in str(fg.explain(lambda x: inner(x))(X))


def test_a_guard_gives_its_errors_message():
    (guard,) = fg.explain(lambda x: fg.while_loop(lambda c: c > 1, np.sqrt, x, max_steps=9))(5.0).guards
    assert guard.text == "may raise: while_loop was still running after max_steps=9"
