"""Ordinary slips of people who come from NumPy, JAX or PyTorch. Each error teaches the repair."""

import numpy as np
import pytest

import funcgrad as fg
from funcgrad import nn, optim

X, RNG = np.ones((2, 3)), np.random.default_rng(0)
LINEAR, LSTM = nn.Linear.init(RNG, 3, 2), nn.LSTM.init(RNG, 3, 3)


class Model:
    w = X


@fg.primitive
def doubled(x):
    return 2 * x


doubled.defvjp(lambda g, x: 2 * g)

MISTAKES = {
    r"grad\(f\)\(x\)": lambda: fg.grad(np.sum, X),
    r"jacrev\(f\)\(x\)": lambda: fg.jacrev(np.sum, 1.0),
    r"opt\.init\(params\)": lambda: optim.adam(LINEAR, 1e-3),
    r"sgd\(1e-3\)": lambda: optim.sgd(X),
    "fg.cond": lambda: fg.vmap(lambda x: x if x[0] else -x)(X),
    "dataclass": lambda: fg.grad(lambda model: model.w.sum())(Model()),
    "Draw the noise outside": lambda: fg.jit(lambda rng: rng.normal())(RNG),
    "It follows a, axis": lambda: fg.grad(lambda x: x.sum(dim=0))(X),
    r"y\[i\] = value": lambda: fg.grad(lambda x: x.at[0].set(1))(X),
    "stop_gradient": lambda: fg.grad(lambda x: x.detach())(X),
    "lambda g, out, x": lambda: fg.grad(doubled)(1.0),
    r"\.init\(rng": lambda: nn.Linear(3, 2),
    "pass ys alone": lambda: LINEAR(LSTM(X)),
    "returns one array": lambda: fg.scan(lambda total, x: total + x, 0.0, X[0]),
    "np.array of a list": lambda: fg.scan(lambda total, x: (total + x, None), 0.0, [1.0, 2.0]),
}


@pytest.mark.parametrize("repair", MISTAKES)
def test_the_error_names_the_repair(repair):
    with pytest.raises((fg.errors.FuncgradError, AttributeError), match=repair):
        MISTAKES[repair]()


def test_jit_with_options_alone_is_a_decorator():
    @fg.jit(static_argnums=1)
    def total(x, axis):
        return x.sum(axis)

    assert total(X, 0).tolist() == [2, 2, 2]
    assert "total" in repr(total)
