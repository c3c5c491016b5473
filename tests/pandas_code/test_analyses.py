"""Values against plain pandas, and derivatives against its finite differences."""

import functools

import numpy as np
import pytest

import funcgrad as fg
from tests.pandas_code.analyses import ADAPTED, COMPILED, EAGER, P, survey

pytestmark = pytest.mark.filterwarnings("error::funcgrad.errors.FuncgradWarning")


def check(result, f, d):
    slopes = [(f(P + step, d) - f(P - step, d)) / 2e-6 for step in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(result[0], f(P, d), rtol=1e-9, equal_nan=False)
    np.testing.assert_allclose(result[1], slopes, rtol=1e-5, atol=1e-6, equal_nan=False)


@pytest.mark.parametrize("name", [*COMPILED, *EAGER])
def test_under_grad(name):
    f, d = (COMPILED | EAGER)[name], survey()
    check(fg.value_and_grad(f)(P, d), f, d)


@pytest.mark.parametrize("name", COMPILED)
def test_under_jit(name):
    f, d = COMPILED[name], survey()
    check(fg.jit(fg.value_and_grad(lambda p: f(p, d)))(P), f, d)


@pytest.mark.parametrize("name", ADAPTED)
def test_under_adapt(name):
    if name == "apply to plain rows":
        pytest.importorskip("pandas", "3", reason="pandas 2 converts each result to an array, which is refused")
    f, d = ADAPTED[name], survey()
    check(fg.jit(fg.value_and_grad(fg.adapt(f)))(P, d), f, d)


@pytest.mark.parametrize("name", EAGER)
def test_what_depends_on_the_values_is_guarded(name):
    f, d = EAGER[name], survey()
    compiled = fg.jit(fg.value_and_grad(f))
    check(compiled(P, d), f, d)
    np.testing.assert_allclose(compiled(P[::-1].copy(), d)[0], f(P[::-1], d), rtol=1e-9)


@pytest.mark.parametrize("given", ["closed over", "mixed argument", "numeric argument"])
@pytest.mark.parametrize("name", ["alignment", "fillna, ffill and dropna", "panel lags"])
def test_jit_follows_changes_to_the_frame(name, given):
    f, d = COMPILED[name], survey()
    d = d.select_dtypes("number").copy() if given == "numeric argument" else d
    if given == "closed over":
        run = functools.partial(fg.jit(fg.value_and_grad(lambda p: f(p, d))), P)
    else:
        run = functools.partial(fg.jit(fg.value_and_grad(f)), P, d)
    check(run(), f, d)
    d.loc[103, ["y", "gappy", "k"]] = 5.0, np.nan, 0
    d.loc[d.gappy.isna().idxmax(), "gappy"] = 1.0
    check(run(), f, d)
    d.index = d.index[::-1]
    d["x1"] = d["x3"]
    check(run(), f, d)


def test_second_derivatives_skip_nans():
    d = survey()
    hessian = fg.hessian(lambda p: ((d.gappy - p[0] * d.x1 - p[1]) ** 2).mean())(P[:2])
    design = np.column_stack([d.x1, np.ones(len(d))])[d.gappy.notna()]
    np.testing.assert_allclose(hessian, 2 * design.T @ design / len(design))
