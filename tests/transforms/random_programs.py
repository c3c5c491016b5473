"""Random functions from three numbers to three, each of which runs with funcgrad's constructs or with plain Python.

A program is a nested tuple `(name, *operands)`. Every construct passes new variables to its body, which
can also read all the enclosing ones, so bodies close over values of every level.
"""

import numpy as np
from hypothesis import strategies as st

import funcgrad as fg

MATRIX = np.array([[0.3, -0.5, 0.2], [0.7, 0.1, -0.4], [-0.2, 0.6, 0.5]])
WEIGHTS = np.array([0.8, -0.6, 0.4])


@fg.primitive
def opaque_product(a, b):
    return np.array([np.sin(float(u)) * float(v) for u, v in zip(a, b, strict=True)])


opaque_product.defvjp(lambda g, out, a, b: g * np.cos(a) * b, lambda g, out, a, b: g * np.sin(a))


def overwritten(a, b, key):
    out = a + 0 * b  # traced if either is
    out[key] = b[key] * out[1]
    return out


def updated_through_a_view(a, b):
    out = a + 0 * b
    view = out[::-1][:2]
    view *= b[1:]
    return out


def root_where_positive(a):
    return np.where(a > 0.31, np.sqrt(np.where(a > 0.31, a, 1.0)), -a)


UNARY = {
    "sin": np.sin,
    "tanh": np.tanh,
    "matmul": lambda a: MATRIX @ a,
    "reverse": lambda a: a[::-1],
    "gather": lambda a: a[[2, 0, 0]],
    "center": lambda a: a - 0.7 * np.mean(a),
    "max": lambda a: np.max(a + WEIGHTS) * WEIGHTS,
    "join": lambda a: np.concatenate([a[1:], a[:1] ** 2]),
    "root": root_where_positive,
}
BINARY = {
    "add": np.add,
    "multiply": np.multiply,
    "divide": lambda a, b: a / (2 + b * b),
    "dot": lambda a, b: np.tanh(a @ b) * a,
    "where": lambda a, b: np.where(a > 0.123, b, a * 0.9),
    "set one": lambda a, b: overwritten(a, b, 0),
    "set many": lambda a, b: overwritten(a, b, [2, 0, 2]),
    "view": updated_through_a_view,
    "primitive": opaque_product,
}


def slope(f, x, direction, step=1e-3):
    """A fourth-order central difference."""
    at = [f(x + k * step * direction) for k in (-2, -1, 1, 2)]
    return (at[0] - 8 * at[1] + 8 * at[2] - at[3]) / (12 * step)


class Plain:
    """What each construct means, in Python loops and finite differences."""

    @staticmethod
    def scan(f, carry, xs, reverse=False, checkpoint=False):
        ys = [None] * len(xs)
        for t in range(len(xs))[:: -1 if reverse else 1]:
            carry, ys[t] = f(carry, xs[t])
        return carry, np.stack(ys)

    @staticmethod
    def cond(p, if_true, if_false, operand):
        return if_true(operand) if p else if_false(operand)

    @staticmethod
    def fori_loop(lo, hi, body, carry):
        for i in range(lo, hi):
            carry = body(i, carry)
        return carry

    @staticmethod
    def while_loop(test, body, carry, max_steps):
        while test(carry):
            carry = body(carry)
        return carry

    @staticmethod
    def fixed_point(f, x, tol):
        for _ in range(40):
            x = f(x)
        return x

    @staticmethod
    def vmap(f):
        return lambda xs: np.stack([f(x) for x in xs])

    @staticmethod
    def grad(f):
        return lambda x: np.array([slope(f, x, unit, 1e-4) for unit in np.eye(3)])

    @staticmethod
    def jvp(f, primals, tangents):
        return f(*primals), slope(f, *primals, *tangents, 1e-4)

    @staticmethod
    def checkpoint(f):
        return f

    jit = checkpoint


def scan(lib, body, a, **options):
    def step(carry, x):
        new = np.tanh(body(carry[0], x))
        return (new, carry[0]), new[0] * carry[1]

    xs = np.stack([a, a[::-1], WEIGHTS, a * a, -a])
    (last, _), ys = lib.scan(step, (WEIGHTS, a), xs, **options)
    return last + 0.5 * ys[1] - 0.3 * ys[3]


def fori_loop(lib, body, a):
    def step(i, carry):
        carry = carry.copy()
        carry[i] = fg.numpy.take(np.tanh(body(carry)), i - 1) + fg.numpy.take(WEIGHTS, i)
        return carry

    return lib.fori_loop(0, 3, step, a)


def while_loop(lib, body, a):
    def test(carry):
        return carry[0] < np.where(carry[1][0] > 0.123, 3, 1)

    return lib.while_loop(test, lambda carry: (carry[0] + 1, np.tanh(body(carry[1]))), (0, a), max_steps=3)[1]


def fixed_point(lib, body, a):
    shift = body(a)
    return lib.fixed_point(lambda x: 0.3 * np.cos(MATRIX @ x + shift) + a, np.zeros(3), tol=1e-14)


def custom_vjp(lib, body, a):
    scale = body(a)
    f = fg.custom_vjp(lambda x: np.sin(x) * scale)
    f.defvjp(lambda x: (f(x), np.cos(x)), lambda cos, g: (g * cos * scale,))
    return np.sin(a) * scale if lib is Plain else f(a)


def custom_jvp(lib, body, a):
    scale = body(a)
    f = fg.custom_jvp(lambda x: np.sin(x * scale))
    f.defjvp(lambda xs, ts: (f(*xs), np.cos(xs[0] * scale) * scale * ts[0]))
    return np.sin(a * scale) if lib is Plain else f(a)


CONSTRUCTS = {
    "scan": scan,
    "scan back": lambda lib, body, a: scan(lib, body, a, reverse=True),
    "scan in segments": lambda lib, body, a: scan(lib, body, a, checkpoint=True),
    "cond": lambda lib, body, a: lib.cond(a[0] > 0.123, body, lambda x: np.cos(x) * a, a),
    "fori_loop": fori_loop,
    "while_loop": while_loop,
    "fixed_point": fixed_point,
    "checkpoint": lambda lib, body, a: lib.checkpoint(body)(a),
    "jit": lambda lib, body, a: lib.jit(body)(a),
    "custom_vjp": custom_vjp,
    "custom_jvp": custom_jvp,
    "vmap": lambda lib, body, a: WEIGHTS[:2] @ lib.vmap(body)(np.stack([a, -a[::-1]])),
}
DERIVATIVES = {
    "grad": lambda lib, body, a: lib.grad(lambda x: WEIGHTS @ body(x))(a),
    "jvp": lambda lib, body, a: lib.jvp(body, (a,), (np.cos(a),))[1],
}


def run(program, lib, variables):
    """The value of a program, where `lib` is `funcgrad` or `Plain` and the newest variable comes first."""
    name, *operands = program
    if name == "variable":
        return variables[operands[0] % len(variables)]
    if name in UNARY or name in BINARY:
        return (UNARY | BINARY)[name](*(run(operand, lib, variables) for operand in operands))
    body, argument = operands
    construct = (CONSTRUCTS | DERIVATIVES)[name]
    return construct(lib, lambda *new: run(body, lib, (*new, *variables)), run(argument, lib, variables))


@st.composite
def programs(draw, depth=3, constructs=2, derivatives=1):
    """`constructs` and `derivatives` bound how deeply those nest, to limit the time and the reference's error."""
    if not depth:
        return "variable", draw(st.integers(0, 3))
    tables = [*[CONSTRUCTS] * 3 * bool(constructs), *[DERIVATIVES] * derivatives, BINARY, BINARY, UNARY]
    table = draw(st.sampled_from(tables))
    name = draw(st.sampled_from(list(table)))
    first = draw(programs(depth - 1, constructs - (table is CONSTRUCTS), derivatives - (table is DERIVATIVES)))
    if table is UNARY:
        return name, first
    return name, first, draw(programs(draw(st.integers(0, depth - 1)), 0, 0))
