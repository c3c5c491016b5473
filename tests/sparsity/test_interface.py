"""Sparse derivatives as users call them: arguments, colours, other transforms, SciPy's solvers and bad input."""

import linecache
import pickle
import sys
import tracemalloc
import types

import attrs
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp
from scipy.optimize import NonlinearConstraint, least_squares, minimize, rosen_hess

import funcgrad as fg
from funcgrad.errors import ArgumentError, DensityError, FuncgradWarning, ShapeError, TracingError
from funcgrad.sparsity.colouring import colouring, star_colouring

X = np.linspace(0.5, 1.5, 30)


def chain(x):
    return x[1:] * np.sin(x[:-1])


def chain_jacobian(x):
    n = len(x)
    return np.eye(n - 1, n) * (x[1:] * np.cos(x[:-1]))[:, None] + np.eye(n - 1, n, 1) * np.sin(x[:-1])[:, None]


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_structure_stays_and_the_matrix_is_the_callers(dtype):
    jacobian = fg.sparse_jacobian(chain)
    first = jacobian(np.zeros(30, dtype))
    assert (type(first), first.dtype, first.nnz, jacobian.colors) == (scipy.sparse.csr_array, dtype, 58, 2)
    first.eliminate_zeros()
    assert_allclose(jacobian(X.astype(dtype)).toarray(), chain_jacobian(X), rtol=1e-5)
    assert jacobian.pattern(X).dtype == bool


def test_trees_are_raveled():
    def f(scale, p):
        return {"b": scale * p["x"] ** 2, "a": p["y"] * p["x"][0]}

    point = 2.0, {"y": np.ones((2, 2)), "x": X[:3]}
    vector, unravel = fg.tree.ravel(point)
    expected = fg.jacfwd(lambda v: fg.tree.ravel(f(*unravel(v)))[0])(vector)
    assert_allclose(fg.sparse_jacobian(f, (0, 1))(*point).toarray(), expected)


def test_new_indices_give_a_new_pattern_and_new_floats_do_not():
    closed = np.array([0, 1])
    jacobian = fg.sparse_jacobian(lambda x, n, indices, weights: x.reshape(n, -1)[indices, closed] * weights)
    indices = np.array([1, 0])
    for weights in np.zeros(2), np.ones(2):
        assert_array_equal(jacobian(X[:4], 2, indices, weights=weights).indices, [2, 1])
    indices[:] = 1
    assert_array_equal(jacobian(X[:4], 2, indices, np.ones(2)).indices, [2, 3])
    closed[:] = 0
    assert_array_equal(jacobian(X[:4], 2, indices, np.ones(2)).indices, [2, 2])


class Mesh:
    def __init__(self, nodes):
        self.nodes = nodes


@attrs.define
class Model:
    mesh: Mesh = fg.static()


@pytest.mark.parametrize(
    ("holder", "read"),
    [
        (Mesh, lambda mesh: mesh.nodes),
        (lambda nodes: types.SimpleNamespace(nodes=nodes), lambda mesh: mesh.nodes),
        (lambda nodes: Model(Mesh(nodes)), lambda model: model.mesh.nodes),
        (lambda nodes: lambda: nodes, lambda get: get()),
    ],
)
def test_a_change_inside_an_argument_is_seen(holder, read):
    nodes = np.array([0, 1])
    jacobian, argument = fg.sparse_jacobian(lambda x, argument: x[read(argument)] ** 2), holder(nodes)
    for _ in range(2):
        assert_array_equal(jacobian(X, argument).indices, nodes)
        nodes += 5


def test_an_infinite_slope_spoils_no_other_entry():
    x = np.array([0.0, 1.0, 4.0])
    assert_array_equal(fg.sparse_jacobian(lambda x: np.sqrt(x[:-1]) + x[1:])(x).data, [np.inf, 1, 0.5, 1])
    assert_array_equal(fg.sparse_hessian(lambda x: np.sqrt(x[0]) + x[0] * x[1])(x).data, [-np.inf, 1, 1])
    with pytest.raises(ShapeError, match="misses an entry"):
        fg.sparse_jacobian(lambda x: np.sqrt(x[:-1]) + x[1:], pattern=np.eye(2, 3))(x)


def test_many_copies_of_a_few_unknowns_may_all_meet():
    groups = np.arange(5000) % 2
    jacobian = fg.sparse_jacobian(lambda x: x[groups] / x[groups].sum())
    assert_allclose(jacobian(np.ones(2)).toarray(), (np.eye(2)[groups] - 0.5) / 5000)


def test_a_print_runs_once_and_may_gather(capsys):
    def f(x):
        fg.debug.print("ends: {}", x[[0, -1]])
        return x[[1, 2]] ** 2

    assert_allclose(fg.sparse_jacobian(f)(X).data, 2 * X[1:3])
    assert capsys.readouterr().out.count("ends") == 1


def test_a_sparse_matrix_may_be_an_argument():
    jacobian = fg.sparse_jacobian(fg.adapt(lambda x, matrix: matrix @ x**2))
    for k in 0, 1:
        assert_allclose(jacobian(X, scipy.sparse.eye_array(30, k=k)).toarray(), np.eye(30, k=k) * 2 * X)


def test_values_work_under_other_transforms():
    values = fg.sparse_jacobian(chain).values
    rows, columns = np.nonzero(chain_jacobian(X))
    assert_allclose(fg.jit(fg.vmap(values))(np.stack([X, -X]))[1], chain_jacobian(-X)[rows, columns])
    fg.testing.check_grads(values, (X[:5],))
    fg.testing.check_grads(lambda a: fg.sparse_hessian(lambda x: rosenbrock(a * x[[0, 2, 1, 2]])).values(X[:3]), (0.5,))
    assert_allclose(pickle.loads(pickle.dumps(fg.sparse_jacobian(chain)))(X).toarray(), chain_jacobian(X))


@pytest.mark.parametrize(
    ("f", "colors"),
    [
        (lambda x: np.append(x[0] * np.exp(x[1:]), x @ x), 3),
        (lambda x: np.exp(x.reshape(4, -1)).sum(1), 1),
        (lambda x: x[0] * np.exp(x[1:]), 2),
        (lambda x: np.sum(np.exp(x[0] * x[1:])), 2),
        (rosenbrock, 3),
    ],
)
def test_few_products_are_taken(f, colors):
    x, v = np.linspace(0, 1, 2000), np.cos(np.arange(2000))
    sparse, slope = (fg.sparse_jacobian(f), f) if np.ndim(f(x)) else (fg.sparse_hessian(f), fg.grad(f))
    assert_allclose(sparse(x) @ v, (slope(x + 1e-6 * v) - slope(x - 1e-6 * v)) / 2e-6, rtol=1e-5, atol=1e-5)
    assert sparse.colors == colors


@pytest.mark.parametrize("seed", range(20))
def test_every_entry_can_be_read_from_the_products(seed):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(40, 40)) * (rng.random((40, 40)) < 0.06)
    matrix[rng.integers(40, size=seed % 3)] = matrix[:, rng.integers(40, size=seed % 2)] = 1.5
    for colour, dense in (colouring, matrix[:30]), (star_colouring, matrix + matrix.T):
        found = colour(scipy.sparse.csr_array(dense != 0))
        ahead, back = (np.arange(c.max() + 1)[:, None] == c for c in (found.columns, found.rows))
        assert_allclose(np.append(ahead @ dense.T, back @ dense)[found.places], dense[dense != 0])


def test_scipys_solvers_take_them():
    residuals = lambda x: np.append(10 * (x[1:] - x[:-1] ** 2), 1 - x)  # noqa: E731
    assert_allclose(least_squares(residuals, X, fg.sparse_jacobian(residuals)).x, 1, atol=1e-6)
    assert_allclose(fg.sparse_hessian(rosenbrock)(X).toarray(), rosen_hess(X))

    def pairs(x):
        return x[::2] * x[1::2]

    fixed = NonlinearConstraint(pairs, 1, 1, fg.sparse_jacobian(pairs), fg.sparse_hessian(lambda x, v: v @ pairs(x)))
    options = {"jac": fg.grad(rosenbrock), "hess": fg.sparse_hessian(rosenbrock), "constraints": fixed}
    assert_allclose(minimize(rosenbrock, X, method="trust-constr", **options).x, 1, atol=1e-5)
    for method in "BDF", "Radau":
        rate = lambda t, y, k: -k * t * y**2  # noqa: E731
        found = solve_ivp(rate, (0, 1), X, method, jac=fg.sparse_jacobian(rate, 1), args=(2.0,), rtol=1e-7)
        assert_allclose(found.y[:, -1], X / (1 + X), rtol=1e-4)


@fg.primitive
def opaque_sine(x):
    return np.sin(x)


opaque_sine.defjvp(lambda t, out, x: times_cosine(t, x))


@fg.primitive
def times_cosine(t, x):
    return t * np.cos(x)


def test_an_operation_without_a_rule_is_dense_and_explained():
    jacobian = fg.sparse_jacobian(lambda x: np.append(opaque_sine(x[:3]), x[3:]))
    assert jacobian(X).nnz == 9 + 27
    (remark,) = fg.explain(jacobian)(X).dense
    assert "times_cosine" in remark.text
    assert remark.source.file == __file__


def test_a_given_pattern_is_checked_at_each_call():
    assert_allclose(fg.sparse_jacobian(opaque_sine, pattern=np.eye(30))(X).toarray(), np.diag(np.cos(X)))
    assert_allclose(fg.sparse_hessian(rosenbrock, pattern=rosen_hess(X) != 0)(X).toarray(), rosen_hess(X))
    jacobian = fg.sparse_jacobian(lambda x: np.where(x > 0, x, x[::-1]), pattern=scipy.sparse.eye_array(30))
    assert_allclose(jacobian(X).toarray(), np.eye(30))
    with pytest.raises(ShapeError, match="misses an entry"):
        jacobian(X - 1)
    with pytest.raises(ShapeError, match=r"has shape \(30, 30\), but must have \(29, 30\)"):
        fg.sparse_jacobian(chain, pattern=np.eye(30))(X)


def normalised(x):
    length = np.sqrt(np.sum(x**2))
    return x / length


def running(x):
    y = np.sin(x)
    return np.cumsum(y)


@pytest.mark.parametrize(
    ("derivative", "line"),
    [
        (fg.sparse_jacobian(normalised), "length = "),
        (fg.sparse_jacobian(running), "np.cumsum"),
        (fg.sparse_hessian(lambda x: normalised(x)[0]), "length = "),
    ],
)
def test_a_dense_derivative_says_so_before_it_fills_memory(derivative, line):
    tracemalloc.start()
    with pytest.raises(DensityError, match=line):
        derivative(np.ones(100_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e8
    with pytest.warns(FuncgradWarning, match="this line makes the derivative dense") as caught:
        derivative.pattern(np.ones(100))
    assert line in linecache.getline(caught[0].filename, caught[0].lineno)


def test_bad_input_is_named(monkeypatch):
    with pytest.raises(ShapeError, match=r"returns one float, but got float64\[29\]"):
        fg.sparse_hessian(chain)(X)
    with pytest.raises(ArgumentError, match="real arguments"):
        fg.sparse_jacobian(np.fft.fft)(X)
    with pytest.raises(TracingError, match=r"np\.where"):
        fg.sparse_jacobian(lambda x: x if x[0] > 0 else x[::-1])(X)
    with pytest.raises(TracingError, match=r"\.values"):
        fg.jit(fg.sparse_jacobian(chain))(X)
    monkeypatch.setitem(sys.modules, "scipy.sparse", None)
    with pytest.raises(ImportError, match=r"funcgrad\[scipy\]"):
        fg.sparse_jacobian(chain)


def bratu(u, load):
    return np.diff(u, 2, prepend=0, append=0) * (len(u) + 1) ** 2 + load * np.exp(u)


@pytest.mark.parametrize("transform", [fg.grad, fg.jacfwd, lambda f: fg.jit(fg.grad(f))])
def test_root_solves_a_large_system_without_a_dense_matrix(transform):
    def peak(c):
        """The solution's peak is 2 log cosh c, at this load."""
        return fg.root(lambda u: bratu(u, 8 * (c / np.cosh(c)) ** 2), np.zeros(49_999))[24_999]

    assert_allclose(transform(peak)(0.5), 2 * np.tanh(0.5), rtol=1e-5)


def test_a_large_root_has_second_derivatives_and_keeps_its_checks():
    second = fg.hessian(lambda a: fg.root(lambda u: u**3 - a * np.roll(u, 1) ** 0, np.ones(300))[7])(8.0)
    assert_allclose(second, -2 / 9 * 8 ** (-5 / 3))
    for f in (lambda u: (u - 1) ** 2, lambda u: u**2 + 1, lambda u: u - np.roll(u, 1)):
        with pytest.raises(fg.errors.ConvergenceError, match="root"):
            fg.root(f, np.linspace(2, 3, 300))


@pytest.mark.parametrize("method", ["Radau", "LSODA"])
def test_a_large_stiff_ode_is_solved_with_sparse_factors(method):
    n = 500
    rates, mode = np.full(n, 1.0), np.sin(np.pi * np.arange(1, n + 1) / (n + 1))
    eigenvalue = 2 * (np.cos(np.pi / (n + 1)) - 1) * n**2

    def remaining(k):
        heat = lambda t, u: k * np.diff(u, 2, prepend=0, append=0) * n**2  # noqa: E731
        return solve_ivp(heat, (0, 0.1), mode, method, rtol=1e-7, atol=1e-9).y[:, -1] @ mode / (mode @ mode)

    expected = 0.1 * eigenvalue * np.exp(0.1 * eigenvalue)
    assert_allclose(fg.grad(fg.adapt(remaining))(1.0), expected, rtol=1e-5)
    assert_allclose(fg.grad(fg.adapt(remaining))(rates), expected * mode**2 / (mode @ mode), rtol=1e-4, atol=1e-9)
