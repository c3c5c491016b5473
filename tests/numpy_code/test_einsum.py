import numpy as np
import pytest

import funcgrad as fg
from tests.numpy_code.harness import check, check_raises, check_values, normal

CASES = [
    ("ij,jk->ik", (2, 3), (3, 4)),
    ("ij, jk", (2, 3), (3, 4)),
    ("ba,aB", (2, 3), (3, 4)),
    ("ji", (2, 3)),
    ("ij->", (2, 3)),
    ("->", ()),
    ("ii", (3, 3)),
    ("ii->i", (3, 3)),
    ("iji->ji", (2, 3, 2)),
    ("iii,ijj->i", (2, 2, 2), (2, 3, 3)),
    ("i,i", (3,), (3,)),
    ("i,j", (2,), (3,)),
    ("ij,ij->ji", (2, 3), (2, 3)),
    ("ij,kl->k", (2, 3), (4, 2)),
    (",i->i", (), (3,)),
    ("bhqd,bhkd->bqhk", (2, 3, 4, 2), (2, 3, 1, 2)),
    ("ij,ij->i", (2, 1), (1, 3)),
    ("...i,...i->...", (2, 1, 3), (4, 3)),
    ("i...j,j...", (2, 4, 3), (3, 5, 1)),
    ("...ii->i...", (2, 3, 3)),
    ("ij,jk", (2, 0), (0, 3)),
    ("ij,ij->i", (2, 0), (2, 1)),
    ("i,ij,j", (2,), (2, 3), (3,)),
    ("ia,ja,ka,a->kij", (2, 3), (4, 3), (2, 3), (3,)),
]


def operands(shapes):
    return [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_einsum(case):
    check(lambda *xs: np.einsum(case[0], *xs), *operands(case[1:]))


def test_subscripts_as_lists():
    check(lambda a, b: np.einsum(a, [..., 1], b, [1, 0], [0, ...], optimize=True), normal(2, 3), normal(3, 4))
    check(lambda a, b: np.einsum(a, [5, 1], b, [1, 0]), normal(2, 3), normal(3, 4))


@pytest.mark.parametrize("dtypes", [("f4", "f4"), ("f4", "i8"), ("i1", "i1"), ("?", "?"), ("c8", "f8")])
def test_dtypes(dtypes):
    a, b = ((3 * normal(2, 3)).astype(dtype) for dtype in dtypes)
    check_values(lambda a, b: (np.einsum("ij,kj", a, b), np.einsum("ij,kl->", a, b), np.einsum("ij->i", a)), a, b)


@pytest.mark.parametrize(
    "case",
    [
        *[("ij,jk", (2, 3), (2, 3)), ("ii", (2, 3)), ("i", (2, 3)), ("ij->k", (2, 3)), ("ij->ii", (2, 2))],
        *[("i,j", (2,)), ("...i->i", (2, 3)), ("i$", (2, 3))],
    ],
    ids=lambda case: case[0],
)
def test_errors(case):
    check_raises(ValueError, lambda *xs: np.einsum(case[0], *xs), *operands(case[1:]))


def test_a_chain_is_contracted_from_its_small_end():
    graph = str(fg.make_graph(lambda a, b, v: np.einsum("ij,jk,k", a, b, v))(normal(5, 6), normal(6, 7), normal(7)))
    assert graph.count("matmul") == 2
    assert "5,7" not in graph.replace(" ", "")
