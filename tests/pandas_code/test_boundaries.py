"""pandas objects as arguments and results, what is refused, and arrays with arithmetic of their own."""

import numpy as np
import pandas as pd
import pytest

import funcgrad as fg
from funcgrad.errors import ArgumentError, ShapeError, TracingError, TracingWarning
from tests.pandas_code.analyses import XS, P, residuals, survey

WEIGHTS = pd.Series([1.0, 2.0, 3.0], XS[::-1], name="weight")


def test_results_keep_their_labels():
    d = survey()
    pd.testing.assert_series_equal(fg.jit(residuals)(P, d), residuals(P, d))
    pd.testing.assert_frame_equal(fg.jit(lambda x: x - x.mean())(d[XS]), d[XS] - d[XS].mean())
    _, aux = fg.grad(lambda p: (p.sum(), d.assign(r=residuals(p, d))), has_aux=True)(P)
    pd.testing.assert_frame_equal(aux, d.assign(r=residuals(P, d)))


def test_a_gradient_is_in_the_order_of_its_series():
    x = survey()[XS]
    np.testing.assert_allclose(fg.grad(lambda w: (x @ w).sum())(WEIGHTS), x.sum()[WEIGHTS.index])


def test_tangents_are_matched_by_label():
    assert fg.jvp(lambda w: w["x1"], (WEIGHTS,), (10 * WEIGHTS.sort_index(),)) == (3, 30)
    with pytest.raises(ShapeError, match="other labels"):
        fg.jvp(lambda w: w["x1"], (WEIGHTS,), (WEIGHTS.reset_index(drop=True),))


def test_new_entries_reuse_a_trace_and_new_labels_do_not():
    traces = []
    f = fg.jit(lambda s: (traces.append(None), s["x1"] * s.std())[1])
    assert f(WEIGHTS) == 3
    count = len(traces)
    assert (f(2 * WEIGHTS), len(traces)) == (12, count)
    assert f(WEIGHTS.set_axis(XS)) == 1


def test_long_integers_beside_floats_are_not_rounded():
    frame = pd.DataFrame({"nanoseconds": [2**60 + 1, 2**60 + 3], "y": [1.0, 1.0]})
    assert fg.jit(lambda d: d.nanoseconds % 10 * d.y)(frame).tolist() == [7, 9]


def test_the_callers_series_never_changes():
    def overwrite(p, s):
        s.iloc[0] = 9.0
        return p * s.sum()

    s = WEIGHTS.copy()
    assert fg.grad(overwrite)(1.0, s) == fg.jit(overwrite)(1.0, s) == 14
    assert s.equals(WEIGHTS)


def test_a_change_to_a_long_column_of_text_is_noticed():
    d = pd.DataFrame({"group": pd.Series(["a", "b"] * 10_000, dtype=object), "y": 1.0})
    f = fg.jit(lambda p: (p * d.y).groupby(d.group).sum()["a"])
    assert f(1.0) == 10_000
    d.loc[1, "group"] = "a"
    assert f(1.0) == 10_001


def test_nans_that_move_in_a_compiled_function_trace_again_and_in_a_loop_raise():
    def first(p):
        return np.sqrt(WEIGHTS - p).dropna().iloc[0]

    f = fg.jit(first)
    with np.errstate(invalid="ignore"):
        assert [f(0.0), f(1.5), f(0.0)] == [1, first(1.5), 1]
        with pytest.raises(TracingError, match="which entries are NaN"):
            fg.scan(lambda _, p: (None, first(p)), None, np.array([0.0, 1.5]))


def test_a_refusal_names_the_method_and_a_repair():
    d = survey()
    with pytest.raises(TracingError, match=r"pandas' dot .* np\.dot\(table, w\).* fg\.adapt"):
        fg.jit(fg.grad(lambda p: d[XS].dot(p).sum()))(P)
    np.testing.assert_allclose(fg.grad(lambda p: np.dot(d[XS], p).sum())(P), d[XS].sum())
    with pytest.raises(TracingError, match=r"rolling\(\)\.apply"):
        fg.grad(lambda p: residuals(p, d).rolling(2).apply(np.sum).sum())(P)


def test_a_refusal_under_adapt_does_not_advise_it():
    d = survey()
    with pytest.raises(TracingError, match="quantile") as caught:
        fg.grad(fg.adapt(lambda p: residuals(p, d).groupby(d.k).quantile(0.3).sum()))(P)
    assert "fg.adapt" not in caught.value.args[0]


def test_a_rate_of_decay_is_checked():
    with pytest.raises(ValueError, match="alpha"):
        fg.grad(lambda p: (p * WEIGHTS).ewm(alpha=1.5).mean().sum())(1.0)


def test_missing_values_that_change_their_meaning_warn():
    with pytest.warns(TracingWarning, match="as objects"):
        assert fg.grad(lambda p: WEIGHTS.apply(lambda v: v * p).sum())(1.0) == 6
    with pytest.warns(TracingWarning, match="pd.NA"):
        assert fg.grad(lambda p: (pd.Series([1, None, 3], dtype="Int64") * p).mean())(1.0) == 2


class Degrees(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        bare = [np.asarray(x) if type(x) is Degrees else x for x in inputs]
        return np.sin(np.radians(*bare)) if ufunc is np.sin else getattr(ufunc, method)(*bare, **options)


class Named(np.ndarray):
    """Like a column of one of astropy's tables, it only adds to what an ndarray does."""

    def __eq__(self, other):
        return other == "name" if isinstance(other, str) else np.asarray(self) == other


OWN_ARITHMETIC = [P.view(Degrees), np.ma.array(P, mask=[0, 1, 0]), P.reshape(1, 3).view(np.matrix)]


@pytest.mark.parametrize("a", OWN_ARITHMETIC, ids=lambda a: type(a).__name__)
@pytest.mark.parametrize("transform", [fg.grad, lambda f: fg.jit(fg.grad(f))], ids=["grad", "jit"])
def test_a_subclass_with_its_own_arithmetic_raises_only_when_it_meets_a_traced_value(a, transform):
    for meet in (lambda x: x * a, lambda x: a + x, lambda x: np.multiply(a, x), lambda x: np.dot(a, x)):
        with pytest.raises((ArgumentError, TracingError)):
            transform(lambda x, meet=meet: meet(x).sum())(P)
    assert transform(lambda x: x * np.asarray(a).sum())(1.0) == pytest.approx(P.sum())


def test_any_other_subclass_is_data():
    named = P.view(Named)
    np.testing.assert_allclose(fg.jit(fg.grad(lambda x: np.sum(named * x + x * named)))(P), 2 * P)


def test_pandas_cannot_miss_a_traced_nan():
    def f(x):
        return 0.0 * x[1] if pd.isna(x[0]) else x[0] * x[1]

    assert fg.grad(fg.adapt(f))(np.array([2.0, 3.0])).tolist() == [3, 2]
    with pytest.raises(fg.errors.TracingError, match="isna"):
        fg.grad(f)(np.array([np.nan, 3.0]))
