"""Sparse matrices with traced entries, against SciPy's values and finite differences."""

import copy
import gc
import weakref
from functools import partial
from types import MethodType

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from numpy.testing import assert_allclose

import funcgrad as fg
import funcgrad.scipy.sparse
from examples import topology
from funcgrad.control import backend
from funcgrad.errors import ConvergenceError, ShapeError, TracingError, TracingWarning
from funcgrad.scipy.replacements import replacement_for
from tests.test_examples import numbers

P = np.array([1.3, 0.7, 2.1, 1.6])
ROWS, COLUMNS = np.array([0, 1, 2, 3, 0, 3, 1, 0, 2]), np.array([0, 1, 2, 3, 2, 1, 0, 2, 2])
WHICH, SCALES = np.array([0, 1, 2, 3, 1, 2, 3, 0, 1]), np.array([4, 5, 3, 4, -1, 0.5, 0.7, 0.3, 1])
DENSE = np.array([[3.0, 0, 1, 0], [0, 2, 0, 0], [0.5, 0, 4, -1], [0, 0, 1, 5]])
B, FREE = np.array([1.0, -2, 0.5, 3]), np.array([3, 0, 2])
KINDS = [f"{format}_{kind}" for format in ("csr", "csc", "coo") for kind in ("array", "matrix")]

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning", "ignore::scipy.sparse.SparseWarning")


@pytest.fixture(autouse=True)
def interpreted(request):
    """Only the tests that say so compile, which takes most of the time."""
    with backend.overriding(None) if "native" in request.node.name else backend.interpreting():
        yield


def general(sp, p, kind="csr_array"):
    """It is not symmetric, and some positions repeat."""
    return getattr(sp, kind)((p[WHICH] * SCALES, (ROWS, COLUMNS)), shape=(4, 4))


def symmetric(sp, p):
    return sp.diags([-p[1:] / 4, 2 + p, -p[1:] / 4], [-1, 0, 1], format="csc")


def described(x):
    """The class and shape of a result, and its numbers."""
    kind = x.__class__.__name__ if scipy.sparse.issparse(x) or isinstance(x, np.matrix) else "array"
    numbers = x.toarray() if scipy.sparse.issparse(x) else x.A if isinstance(x, np.matrix) else x
    return (kind, np.shape(numbers)), np.ravel(numbers)


def differences(f, x, h=1e-5):
    return np.stack([(f(x + step) - f(x - step)) / (2 * h) for step in h * np.eye(len(x))], -1)


def check(case, thorough=False, tolerance=1e-6):
    """`case(sp, p)` returns a result or a list of them, with SciPy under `adapt` and with ours without it."""

    def flat(case, sp, p, note=len):
        results = case(sp, p)
        found, numbers = zip(*map(described, results if type(results) is list else [results]), strict=True)
        note(found)
        return np.concatenate(numbers)

    def plain(p):
        return flat(case, scipy.sparse, p)

    kinds = []
    jacobian, value = differences(plain, P), flat(case, scipy.sparse, P, kinds.append)
    weights, close = np.cos(np.arange(value.size)), {"rtol": tolerance, "atol": tolerance}
    adapted, own = partial(flat, fg.adapt(case), scipy.sparse), partial(flat, case, funcgrad.scipy.sparse)
    for f in (adapted, own):
        out, pullback = fg.vjp(partial(f, note=kinds.append), P)
        assert kinds[-1] == kinds[0]
        assert_allclose(out, value, **close)
        assert_allclose(pullback(weights)[0], weights @ jacobian, **close)
    assert_allclose(fg.jvp(adapted, (P,), (B,))[1], jacobian @ B, **close)
    assert_allclose(fg.vmap(own)(np.stack([P, 1.1 * P])), [value, plain(1.1 * P)], **close)
    gradient = fg.grad(lambda p: weights @ adapted(p))
    compiled = fg.jit(fg.grad(lambda p: weights @ fg.adapt(flat)(case, scipy.sparse, p)))
    for p in (P, 1.1 * P):
        assert_allclose(compiled(p), weights @ differences(plain, p), **close)
    if thorough:
        hessian = differences(gradient, P)
        for second in (fg.jacfwd(gradient), fg.jacrev(gradient), fg.jacrev(fg.jacfwd(lambda p: weights @ own(p)))):
            assert_allclose(second(P), hessian, rtol=10 * tolerance, atol=10 * tolerance)
        assert_allclose(
            fg.grad(lambda ps: np.sum(fg.vmap(own)(ps) @ weights))(np.stack([P, P]))[1], gradient(P), **close
        )


CASES = {}


def case(f):
    CASES[f.__name__] = f
    return f


@case
def constructors(sp, p):
    return [
        sp.csr_matrix((p, [2, 0, 1, 1], [0, 2, 2, 4]), shape=(3, 3)),
        sp.csc_array((p, np.array([0, 1, 2, 0]), np.array([0, 1, 3, 4]))),
        sp.coo_array(([p[0], 2.0, p[1] * p[2]], ([0, 1, 0], [1, 1, 1]))),
        sp.csr_array(np.outer(p, p) * DENSE),
        sp.csc_matrix([[p[0], 0], [1, p[1]]]),
        sp.csc_matrix(general(sp, p), copy=True),
        sp.dia_matrix((np.stack([p, p**2]), [0, -1]), shape=(4, 4)),
        sp.bsr_array((p.reshape(1, 2, 2), [1], [0, 0, 1]), shape=(4, 4)),
        sp.lil_array(general(sp, p)),
        sp.coo_array(p),
        sp.csr_matrix(p),
    ]


@case
def diagonals(sp, p):
    return [
        sp.diags(p),
        sp.diags(p, 1, format="csr"),
        sp.diags([p[0], -2, p[1]], [-1, 0, 1], shape=(5, 5)),
        sp.diags_array([p, np.ones(3)], offsets=[0, 1], format="csc", dtype=float),
        sp.spdiags(np.stack([p, 2 * p]), [1, -1], 4, 4),
        sp.spdiags(p, 0, m=3, n=4, format="csr"),
    ]


@case
def blocks(sp, p):
    A, C, eye = general(sp, p), general(sp, p**2, "coo_matrix"), sp.eye(2)
    grid = np.full((2, 2), None)
    grid[0, 1], grid[1, 0] = C, eye
    return [
        sp.bmat(grid),
        sp.bmat([[C, None], [sp.csr_matrix(DENSE), C.T]], format="csr"),
        sp.block_array([[A, p[:, None]], [p[None], None]]),
        sp.block_diag([A, eye, np.diag(p)], "csc"),
        sp.hstack([A, A]),
        sp.vstack((C, DENSE)),
        sp.kron(eye, A, format="csr"),
        sp.kron(C, C, "bsr"),
        sp.kron(np.outer(p, p), eye, "coo"),
        sp.kronsum(C, eye, "csc"),
        sp.tril(A, -1),
        sp.triu(C, k=0, format="csr"),
    ]


def arithmetic(kind):
    def results(sp, p):
        A, K, X = general(sp, p, kind), getattr(sp, kind)(DENSE), np.outer(p, B)
        return [
            *(A + A.T, A - K, K - A, K + A, -A, abs(A), sum([A, K, A]), A + X, X - A, K + X, DENSE + A),
            *(2 * A, A * p[0], p[1] * K, K * p[1], np.float64(2) * A, A / p[2], K / p[2], A.dot(p[0])),
            *(A * A, A * K, K * A, A * p, p * A, K * p, B * A, A * X, A**2, abs(A).power(p[0]).sqrt()),
            *(A @ A, A @ K, K @ A, A @ p, p @ A, K @ p, p @ K, A @ X, X @ A, DENSE @ A, A.dot(B), A @ [1, 2, 3, 4]),
            *(A.multiply(K), K.multiply(A), A.multiply(p[:, None]), K.multiply(p), A / (1 + X**2), A.maximum(K)),
            *(A.sum(), A.sum(0), A.sum(axis=-1), A.mean(), A.mean(1), A.max(), A.min(), A.trace(), np.sum(A)),
            *(A.diagonal(), A.diagonal(-1), A.toarray(), A.todense(), A.tanh(), A.conj().T, A.reshape(2, 8)),
            *(A.tocsr(), A.tocsc(), A.tocoo(), A.tolil(), A.todok(), A.todia(), A.asformat("csc"), A.minimum(0)),
        ]

    return results


CASES.update({f"arithmetic_{kind}": arithmetic(kind) for kind in KINDS})


def indexing(kind):
    def results(sp, p):
        A = general(sp, p, "coo_" + kind[4:]).asformat(kind[:3])
        return [
            *(A[FREE][:, FREE], A[FREE, :], A[:, B > 0], A[np.ix_(FREE, FREE)], A[1:-1, 1:-1], A[::-1], A[0, 2]),
            *(A[0, 1], A[FREE, FREE], A[[0, 1], [3, 0]], A[2], A[:, 1], A[FREE[:, None], FREE], A[:0], A[0] @ p),
        ]

    return results


CASES.update({f"indexing_{kind}": indexing(kind) for kind in (*KINDS[:4], "lil_matrix")})


def assignments(kind):
    def results(sp, p):
        K = alias = getattr(sp, kind)((4, 4))
        K[3, 3] = 1.0
        for e in range(3):
            K[np.ix_([e, e + 1], [e, e + 1])] += p[e] * np.array([[1.0, -1], [-1, 1]])
            K[e, e] += p[e + 1] ** 2
        K[0, :] = 0
        K[0, 0] = 1
        K[1:3, 2:] = general(sp, p)[:2, :2]
        K[[3, 2], [0, 0]] = p[:2]
        K.setdiag(p[3], k=1)
        K *= p[0]
        return [alias, K.tocsr() @ p, K[2, 0]]

    return results


CASES.update({f"assignments_{kind}": assignments(kind) for kind in ("lil_matrix", "lil_array", "dok_array")})


@case
def data(sp, p):
    A, C = general(sp, p), general(sp, p, "coo_matrix")
    view, own, same = A.T, A.copy(), copy.deepcopy(A)
    A.data[::2] *= p[0]
    own.data = np.exp(own.data)
    own.setdiag(own.diagonal() + p)
    K = sp.csr_array(DENSE)
    K.data = K.data * p[K.indices]
    numbers = [A.data, A.indices, A.indptr, C.data, C.row, C.col, np.array(C.nnz)]
    return [*numbers, view, own, same, K @ p, K.T, K + A, sp.linalg.spsolve(K, B)]


@case
def matrix_results(sp, p):
    A = general(sp, p, "csr_matrix")
    M, sums = A.todense(), A.sum(axis=1)
    return [
        M * M,
        M * sums,
        sums.T * A,
        M**2,
        M[0],
        M.sum(0),
        sums.A1,
        sums.ravel(),
        np.sqrt(abs(sums)),
        1 / sums,
        np.linalg.inv(M) * sums,
        M.I,
        p[0] * M - p,
    ]


@case
def norms(sp, p):
    A = general(sp, p)
    return [
        sp.linalg.norm(A),
        sp.linalg.norm(A, 1),
        sp.linalg.norm(A, np.inf),
        sp.linalg.norm(A, axis=0),
        sp.linalg.matrix_power(A, 3),
    ]


@pytest.mark.parametrize("name", CASES)
def test_matrices(name):
    check(CASES[name])


SOLVES = {}


def solves(f):
    SOLVES[f.__name__] = f
    return f


@solves
def spsolve(sp, p):
    A, solve = general(sp, p), sp.linalg.spsolve
    return [
        solve(A, p**2),
        solve(A.tocsc(), np.outer(B, p), "NATURAL"),
        solve(sp.csr_matrix(DENSE), p[:, None]),
        solve(A, sp.csr_array(DENSE)),
        sp.linalg.inv(A.tocsc()),
    ]


@solves
def factors(sp, p):
    lu, solve = sp.linalg.splu(general(sp, p, "csc_matrix")), sp.linalg.factorized(sp.csc_array(DENSE))
    return [lu.solve(lu.solve(B)), lu.solve(np.outer(p, B), trans="T"), solve(p**2), solve(B)]


@solves
def triangular(sp, p):
    A, solve = general(sp, p, "csr_matrix"), sp.linalg.spsolve_triangular
    return [solve(sp.tril(A, format="csr"), p), solve(sp.triu(A, format="csc"), B, lower=False, unit_diagonal=True)]


@solves
def complex_entries(sp, p):
    A = general(sp, p * (1 + 0.5j), "csc_array") + sp.eye(4)
    x, y = sp.linalg.spsolve(A, B), sp.linalg.splu(A).solve(p, "H")
    return [x.real, abs(y), sp.linalg.gmres(A, p + 0j, rtol=1e-12)[0].imag]


@solves
def preconditioned(sp, p):
    A, S, linalg = general(sp, p, "csc_array"), symmetric(sp, p), sp.linalg
    ilu = linalg.LinearOperator(A.shape, linalg.spilu(A).solve)
    return [
        linalg.cg(S, p, x0=p, M=sp.diags(1 / S.diagonal()), rtol=1e-12)[0],
        linalg.gmres(A, B, rtol=0, atol=1e-12, M=ilu, restart=4)[0],
    ]


@solves
def operators(sp, p):
    S, linalg = symmetric(sp, p), sp.linalg
    hidden = linalg.LinearOperator((4, 4), matvec=lambda v: DENSE @ v + p * np.roll(v, 1) / 4)
    return [
        linalg.bicgstab(hidden, B, rtol=1e-12)[0],
        linalg.cg(linalg.aslinearoperator(S) * 2, B, rtol=1e-12)[0],
        linalg.gmres(DENSE + np.diag(p), p, rtol=1e-12)[0],
    ]


@pytest.mark.parametrize("name", SOLVES)
def test_solves(name):
    check(SOLVES[name], thorough=True)


@pytest.mark.parametrize("name", funcgrad.scipy.sparse.iterative.METHODS)
def test_krylov_methods(name):
    build = symmetric if name in ("cg", "minres") else general
    options = {"shift": 0.3} if name == "minres" else {}
    check(lambda sp, p: getattr(sp.linalg, name)(build(sp, p), p**2, rtol=1e-12, **options)[0])


def compliance(p, solve=scipy.sparse.linalg.spsolve):
    return B @ solve(general(scipy.sparse, p, "coo_matrix").tocsc()[FREE][:, FREE], B[FREE] * p[0])[[0, 1, 2, 0]]


def stepped(p):
    """Several solves with one factorisation, in a loop that `jit` compiles."""
    lu, u = (
        scipy.sparse.linalg.splu(scipy.sparse.eye(4, format="csc") + 0.1 * general(scipy.sparse, p, "csc_matrix")),
        B,
    )
    for _ in range(20):
        u = lu.solve(u + 0.1 * np.sin(u))
    return u @ u


def nonlinear(p):
    """Another matrix at each step."""

    def step(u, _):
        return fg.adapt(lambda u: scipy.sparse.linalg.spsolve(symmetric(scipy.sparse, p + u**2), B))(u), None

    return np.sum(fg.scan(step, np.zeros(4), None, length=3)[0])


@pytest.fixture
def factorisations(monkeypatch):
    calls, factorise = [], funcgrad.scipy.sparse.direct.Direct.factorise
    monkeypatch.setattr(funcgrad.scipy.sparse.direct.Direct, "factorise", lambda *a: calls.append(1) or factorise(*a))
    return calls


@pytest.mark.parametrize(("f", "count"), [(compliance, 1), (stepped, 1), (nonlinear, 3)])
def test_native_and_eager_derivatives_reuse_the_factorisation(f, count, factorisations):
    adapted = fg.adapt(f)
    transforms = fg.grad(adapted), fg.jit(fg.grad(adapted)), fg.jacfwd(adapted), fg.grad(fg.jit(adapted))
    for i, gradient in enumerate(transforms):
        for p in (P + 0.01 * i, 1.1 * P + 0.01 * i):
            expected = differences(f, p)
            factorisations.clear()
            assert_allclose(gradient(p), expected, rtol=1e-6, atol=1e-9)
            assert len(factorisations) == count
    factorisations.clear()
    fg.vmap(fg.grad(adapted))(np.stack([2 * P, 3 * P]))
    assert len(factorisations) == 2 * count


def test_native_iterative_solve_in_single_precision():
    def f(p):
        S = symmetric(funcgrad.scipy.sparse, p)
        return np.sum(funcgrad.scipy.sparse.linalg.cg(S, p)[0] + funcgrad.scipy.sparse.linalg.spsolve(S, p))

    value, gradient = fg.jit(fg.value_and_grad(f))(P.astype(np.float32))
    assert value.dtype == gradient.dtype == np.float32
    assert_allclose(gradient, fg.grad(f)(P), rtol=1e-4)


def test_a_matrix_is_a_result_and_a_carry():
    assemble = fg.jit(partial(general, funcgrad.scipy.sparse, kind="csc_matrix"))
    assert type(assemble(P)) is scipy.sparse.csc_matrix
    assert_allclose(assemble(2 * P).toarray(), general(scipy.sparse, 2 * P).toarray())

    def f(p):
        return fg.fori_loop(0, 3, lambda i, A: A * p[0], assemble(p)).sum()

    assert_allclose(fg.grad(f)(P), differences(lambda p: p[0] ** 3 * general(scipy.sparse, p).sum(), P), rtol=1e-7)
    with pytest.raises(ShapeError, match="cannot be stacked"):
        fg.vmap(assemble)(np.stack([P, P]))


def test_indices_may_be_arguments_of_jit():
    f = fg.jit(fg.adapt(lambda p, rows: scipy.sparse.coo_array((p, (rows, [0, 1, 2, 3])), shape=(4, 4)) @ B))
    for rows in (np.array([0, 0, 1, 3]), np.array([2, 1, 1, 0])):
        assert_allclose(f(P, rows), np.bincount(rows, P * B, 4))


def test_a_compiled_function_sees_each_matrix_that_it_closes_over():
    holder = []
    total = fg.jit(lambda x: np.sum(holder[-1] @ x))

    def f(p):
        holder.append(general(funcgrad.scipy.sparse, p))
        first = total(B)
        holder.append(funcgrad.scipy.sparse.csr_array(DENSE))
        second = total(p)
        holder[-1].data[:] = 1
        return first + second * total(p)

    for p in (P, 2 * P):
        expected = differences(
            lambda p: np.sum(general(scipy.sparse, p) @ B) + np.sum(DENSE @ p) * np.sum((DENSE != 0) @ p), p
        )
        assert_allclose(fg.grad(f)(p), expected, rtol=1e-7)


@pytest.mark.parametrize("kind", ["csr_array", "csc_matrix", "coo_array", "dia_matrix", "lil_matrix", "dok_array"])
def test_scipys_own_operators_yield_without_adapt(kind):
    K = getattr(scipy.sparse, kind)(DENSE)

    def f(p):
        A = general(funcgrad.scipy.sparse, p)
        return sum(B @ (X @ B) for X in (K + A, K - A, K @ A, K * A))

    assert_allclose(fg.grad(f)(P), differences(f, P), rtol=1e-7)


def test_a_branch_cannot_write_into_an_outer_matrix():
    def f(p):
        A = general(funcgrad.scipy.sparse, p)
        fg.cond(p[0] > 9, lambda: A.setdiag(1.0), lambda: None)
        return A.sum()

    with pytest.raises(TracingError):
        fg.jit(f)(P)


def test_a_write_does_not_outlast_the_transform():
    K = scipy.sparse.lil_array(DENSE)

    def f(p):
        K[0, 0] = p[0] ** 2
        return K.sum()

    for _ in range(2):
        assert_allclose(fg.grad(fg.adapt(f))(P), [2 * P[0], 0, 0, 0])
    assert type(K) is scipy.sparse.lil_array
    assert_allclose(K.toarray(), DENSE)


def test_plain_values_give_scipys_own_objects():
    sp = funcgrad.scipy.sparse
    assert type(sp.csr_array(DENSE)) is scipy.sparse.csr_array
    assert type(sp.linalg.splu(sp.csc_array(DENSE))) is scipy.sparse.linalg.SuperLU
    assert isinstance(scipy.sparse.eye(2, format="csr"), sp.csr_matrix)

    def f(p):
        A, K = general(sp, p, "csc_matrix"), sp.csc_array(DENSE)
        assert (
            sp.issparse(A) and sp.isspmatrix_csc(A) and isinstance(A, sp.csc_matrix) and not isinstance(A, sp.sparray)
        )
        assert sp.linalg.cg(K @ K.T, B, maxiter=1)[1] == 1
        return p[0] * sp.linalg.splu(K).U.diagonal().prod() * sp.linalg.eigsh(K + K.T, 1)[0][0]

    assert_allclose(abs(fg.grad(f)(P)[0]), np.linalg.det(DENSE) * np.linalg.eigvalsh(DENSE + DENSE.T)[-1])


def test_factors_that_were_made_outside():
    lu = scipy.sparse.linalg.splu(scipy.sparse.csc_array(DENSE))
    solve = replacement_for(MethodType(type(lu).solve, lu))
    assert_allclose(fg.jit(fg.jacrev(solve))(P), np.linalg.inv(DENSE), atol=1e-14)


def test_zeros_that_scipy_would_drop():
    """They are kept for their derivatives, until code asks what is stored."""
    sp, zero = funcgrad.scipy.sparse, np.array([0.0, 1, 2, 3])
    assert_allclose(fg.grad(lambda p: (sp.csr_array(np.diag(p)) @ B).sum())(zero), B)
    total = lambda p: np.sum(np.exp(sp.csr_array(DENSE * p[1]).data))  # noqa: E731
    for f in (fg.value_and_grad(total), fg.jit(fg.value_and_grad(total))):
        assert_allclose(f(zero)[0], np.exp(DENSE[DENSE != 0]).sum())
    with pytest.warns(TracingWarning, match="may have a derivative"):
        assert_allclose(fg.grad(lambda p: sp.diags(p, format="csr").data.sum())(zero), 1)
    with pytest.raises(ShapeError, match="depends on the data"):
        fg.vmap(total)(zero[None])


def free_chain(sp, p):
    """A chain of springs with no support. Rounding leaves its last pivot near 0."""
    return sp.diags([-p, np.append(p, 0) + np.append(0, p), -p], [-1, 0, 1], format="csc")


@pytest.mark.parametrize("transform", [fg.grad, lambda f: fg.jit(fg.grad(f)), fg.jacfwd])
@pytest.mark.parametrize(
    ("f", "error", "match"),
    [
        (lambda sp, p: sp.linalg.spsolve(sp.diags(p * [1, 0, 1, 1]), B), ConvergenceError, "spsolve: .* singular"),
        (lambda sp, p: sp.linalg.spsolve(free_chain(sp, p / 3), np.ones(5)), ConvergenceError, "spsolve: .* precision"),
        (lambda sp, p: sp.linalg.splu(sp.diags(p, 1)).solve(np.ones(5)), ConvergenceError, "splu: .* singular"),
        (lambda sp, p: sp.linalg.cg(symmetric(sp, p), B, maxiter=1)[0], ConvergenceError, "cg did not converge"),
        (lambda sp, p: sp.linalg.minres(free_chain(sp, p), np.ones(5))[0], ConvergenceError, "minres did not"),
        (lambda sp, p: sp.linalg.spsolve_triangular(general(sp, p), B), ShapeError, "not lower triangular"),
        (lambda sp, p: sp.linalg.spsolve(general(sp, p)[:3], B), ShapeError, "square"),
        (lambda sp, p: sp.linalg.spsolve(general(sp, p), B[:3]), ShapeError, "does not fit"),
        (lambda sp, p: sp.linalg.cg(general(sp, p), B[:3])[0], ShapeError, "does not fit"),
        (lambda sp, p: sp.linalg.spilu(general(sp, p)).solve(B), TracingError, "spilu.*splu"),
        (lambda sp, p: sp.linalg.splu(general(sp, p)).U.diagonal(), TracingError, r"\.U of splu.*slogdet"),
        (lambda sp, p: sp.linalg.eigsh(symmetric(sp, p), 1)[0], TracingError, "sparse.linalg.eigsh.*toarray"),
        (lambda sp, p: general(sp, p).argmax(), TracingError, "csr_array.argmax"),
        (lambda sp, p: (general(sp, p) > 0).sum(), TracingError, "comparison"),
        (lambda sp, p: sp.diags(p).data, TracingError, "tocsr"),
        (lambda sp, p: (general(sp, p) + 1).sum(), NotImplementedError, "scalar"),
        (lambda sp, p: general(sp, p) @ B[:3], ShapeError, "does not fit"),
        (lambda sp, p: general(sp, p)[4, 0], IndexError, "out of range"),
        (lambda sp, p: sp.coo_array((p, ([0, 1, 2, 9], [0, 1, 2, 3])), (4, 4)).sum(), ValueError, "exceeds"),
    ],
)
def test_bad_input(f, error, match, transform):
    adapted = fg.adapt(f)
    with pytest.raises(error, match=match):
        transform(lambda p: np.sum(adapted(scipy.sparse, p)))(P)


def test_a_callback_sees_the_iterates_of_the_value_only():
    steps, sp = [], funcgrad.scipy.sparse
    f = lambda p: sp.linalg.cg(symmetric(sp, p), B, callback=steps.append)[0][0]  # noqa: E731
    fg.grad(f)(P)
    count = len(steps)
    f(P)
    assert len(steps) == 2 * count > 0
    with pytest.warns(fg.errors.StateWarning, match="callback"):
        fg.vmap(f)(P[None])


def solver_that_saves(save, use, define="defvjp"):
    """A user's primitive for `solve(DENSE + diag(p), B)`, and weak references to what it has saved."""
    made = []

    def forward(p):
        lu = scipy.sparse.linalg.splu(scipy.sparse.csc_array(DENSE + np.diag(p)))
        x, made[len(made) :] = lu.solve(B), [weakref.ref(marker := set())]
        return x, {"x": x, "lu": save(lu), "marker": (lambda: marker)}

    primitive = fg.primitive(forward, name="saving_solve", residuals=True)
    if define == "defvjp":
        primitive.defvjp(lambda g, saved, p: -use(saved["lu"])(g, "T") * saved["x"])
    else:
        primitive.defjvp(lambda t, saved, p: -use(saved["lu"])(t * saved["x"]))
    return primitive, made


def dense_solve(p):
    return np.linalg.solve(DENSE + np.diag(p), B)


@pytest.mark.parametrize("save", [(lambda lu: lu, lambda lu: lu.solve), (lambda lu: lu.solve, lambda solve: solve)])
def test_native_primitive_keeps_any_object_as_a_residual(save):
    solve, made = solver_that_saves(*save)

    def looped(solve):
        return lambda p: np.sum(fg.fori_loop(0, 3, lambda i, u: solve(p + u**2), B))

    for transform, runs in [
        (lambda solve: fg.grad(lambda p: B @ solve(p)), 1),
        (lambda solve: fg.jit(fg.grad(lambda p: B @ solve(p))), 1),
        (lambda solve: fg.grad(fg.jit(lambda p: B @ solve(p))), 1),
        (lambda solve: fg.jit(fg.jacrev(solve)), 1),
        (lambda solve: fg.jacrev(solve), 1),
        (lambda solve: fg.jit(solve), 1),
        (lambda solve: lambda p: fg.vmap(fg.grad(lambda p: B @ solve(p)))(np.stack([p, 2 * p])), 2),
        (lambda solve: fg.jit(fg.grad(looped(solve))), 3),
    ]:
        f = transform(solve)
        f(P)
        before = len(made)
        assert_allclose(f(2 * P), transform(dense_solve)(2 * P), rtol=1e-10, atol=1e-14)
        assert len(made) - before == runs
    gc.collect()
    assert sum(ref() is not None for ref in made) <= 1


def test_a_residual_object_serves_forward_mode_and_refuses_second_derivatives():
    solve = solver_that_saves(lambda lu: lu, lambda lu: lu.solve, "defjvp")[0]
    for f in (fg.jacfwd(solve), fg.jit(fg.jacfwd(solve))):
        assert_allclose(f(P), fg.jacfwd(dense_solve)(P), atol=1e-14)
    solve = solver_that_saves(lambda lu: lu, lambda lu: lu.solve)[0]
    for outer in (fg.jacrev, fg.jacfwd):
        with pytest.raises(fg.errors.RuleError, match="saving_solve"):
            outer(fg.grad(lambda p: B @ solve(p)))(P)


def test_a_residual_object_that_had_to_make_room_is_made_again():
    solve = solver_that_saves(lambda lu: lu, lambda lu: lu.solve)[0]
    ps = P + np.linspace(0, 1, 140)[:, None]
    assert_allclose(*(fg.grad(lambda ps, f=f: np.sum(fg.vmap(f)(ps)))(ps) for f in (solve, dense_solve)))


@pytest.mark.parametrize(
    "transform",
    [
        fg.grad,
        lambda f: fg.jit(fg.grad(f)),
        lambda f: fg.grad(fg.jit(f)),
        lambda f: fg.grad(lambda p: fg.vmap(f)(p[None])[0]),
    ],
)
def test_custom_vjp_keeps_any_object_as_a_residual(transform):
    sp = funcgrad.scipy.sparse

    class Note:
        sign = -1

    def forward(p):
        lu = sp.linalg.splu(sp.csc_array(DENSE) + sp.diags_array(p))
        return (x := lu.solve(B)), (x, lu, Note(), scipy.sparse.eye(4))

    solve = fg.custom_vjp(lambda p: forward(p)[0])
    solve.defvjp(forward, lambda saved, g: (saved[2].sign * saved[1].solve(g, "T") * saved[0],))
    assert_allclose(transform(lambda p: B @ solve(p))(P), fg.grad(lambda p: B @ dense_solve(p))(P))


def test_native_topology_example_stiffens_the_beam(capsys, tmp_path):
    topology.main(["--quick", "--plot", str(tmp_path / "plot.png")])
    output = capsys.readouterr().out
    first, last = numbers("compliance, first and last", output)
    assert last < first / 3
    assert_allclose(numbers("share of material", output), topology.FILL, atol=2e-3)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    beam, shape = topology.Cantilever(2, 2), (2, 2)
    gradient = fg.grad(fg.adapt(beam.compliance))(P.reshape(shape) / 3)
    assert_allclose(gradient.ravel(), differences(lambda x: beam.compliance(x.reshape(shape)), P / 3), rtol=1e-6)
