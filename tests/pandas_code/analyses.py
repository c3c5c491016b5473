"""What analysts write with pandas, as functions of three parameters and a frame. Plain pandas gives their values."""

import numpy as np
import pandas as pd
from scipy import special, stats

import funcgrad as fg

XS = ["x1", "x2", "x3"]
P = np.array([0.3, -0.7, 1.1])


def survey(rows=24):
    """Its index is shuffled, so that going by position in place of label shows."""
    rng = np.random.default_rng(0)
    d = pd.DataFrame(rng.normal(size=(rows, 4)), columns=[*XS, "y"], index=rng.permutation(rows) + 100)
    d["gappy"] = np.where(rng.random(rows) < 0.25, np.nan, rng.normal(size=rows))
    d["w"], d["count"], d["event"] = rng.uniform(0.5, 2, rows), rng.poisson(3, rows), rng.random(rows) < 0.6
    d["g"] = rng.permutation(np.resize(list("abc"), rows))
    d["k"], d["h"] = rng.permutation(np.arange(rows) % 3), rng.permutation(np.arange(rows) % 2)
    d["cat"] = pd.Categorical(d["g"], list("cbad"))
    d["date"] = pd.Timestamp("2020-01-20") + pd.to_timedelta(np.cumsum(rng.integers(1, 6, rows)), "D")
    return d


def residuals(p, d):
    return d.y - p[0] * d.x1 - p[1] * d.x2 - p[2]


def with_gaps(p, d):
    return d.gappy - p[0] * d.x1 - p[1] * d.x2 * p[2]


def weighted(p, d):
    return d[XS] * p


def weighted_with_gaps(p, d):
    return d[["x1", "gappy", "y"]] * p


def writes(p, d):
    r = residuals(p, d)
    alias, copy = r, r.copy()
    r[r < 0] = 0
    r.iloc[0] = p[1]
    alias.loc[d.h == 1] *= 2
    return r.var() + copy.var()


def new_columns(p, d):
    d = d.copy()
    d["r"] = residuals(p, d)
    d["square"] = d["r"] ** 2
    return d.groupby("g")["square"].mean().sum() + d.loc[:, d.dtypes == "float64"].var().sum()


def recursion(p, d):
    variance = pd.Series(1.0, index=d.index)
    for t in range(1, 6):
        variance.iloc[t] = p[0] + 0.5 * variance.iloc[t - 1] + p[2] * d.y.iloc[t - 1] ** 2
    return np.log(variance).std()


def array_as_column(p, d):
    d = d.copy()
    d["r"] = d[XS].values @ p
    d.loc[d.event, "y"] = p[0] * d.x1
    return (d.r - d.y).var() + d.groupby("g").r.mean().var()


# These work under every transform as they are.
COMPILED = {
    "least squares": lambda p, d: (residuals(p, d) ** 2).mean(),
    "an array minus a Series": lambda p, d: ((d.y - d[XS].values @ p) ** 2).var(),
    "portfolio variance": lambda p, d: np.sqrt(np.dot(p.T, np.dot(d[XS].cov() * 252, p))) / np.sum(d[XS].mean() * p),
    "frame times traced Series": lambda p, d: ((d[XS].T @ residuals(p, d)) ** 2).sum(),
    "Sharpe ratio": lambda p, d: weighted(p, d).sum(axis=1).mean() / weighted(p, d).sum(axis=1).std(),
    "mul along rows": lambda p, d: d[XS].mul(residuals(p, d), axis=0).sum().std(),
    "add with fill_value": lambda p, d: (p[0] * d.x1.iloc[:9]).add(p[1] * d.gappy.iloc[5:], fill_value=0).var(),
    "NumPy's reductions skip NaNs": lambda p, d: (
        np.sum(with_gaps(p, d) ** 2) + np.mean(np.abs(with_gaps(p, d))) + np.std(with_gaps(p, d))
    ),
    "NaN in a quotient and an exponent": lambda p, d: (d.gappy / p[0]).std() + (d.w ** (p[1] * d.gappy)).mean(),
    "default axes": lambda p, d: (
        (d[["x1", "gappy", "y"]] * p).std().sum() + (d[["x1", "gappy", "y"]] * p).mean(axis=1).var()
    ),
    "pairwise covariance": lambda p, d: (d[["x1", "gappy", "y"]] * p).cov().sum().sum(),
    "pairwise correlation": lambda p, d: (weighted_with_gaps(p, d) + 1).pow(2).corr().sum().sum(),
    "compounding": lambda p, d: (1 + 0.1 * with_gaps(p, d)).cumprod().mean(),
    "z-scores": lambda p, d: (
        (
            (weighted_with_gaps(p, d) - weighted_with_gaps(p, d).mean()) / weighted_with_gaps(p, d).std()
            + weighted_with_gaps(p, d)
        )
        .pow(2)
        .mean()
        .sum()
    ),
    "extremes and median": lambda p, d: with_gaps(p, d).max() - np.min(with_gaps(p, d)) + with_gaps(p, d).median(),
    "fillna, ffill and dropna": lambda p, d: (
        with_gaps(p, d).fillna(0).var() + with_gaps(p, d).ffill().var() + with_gaps(p, d).dropna().var()
    ),
    "count": lambda p, d: with_gaps(p, d).sum() / with_gaps(p, d).count() + with_gaps(p, d).notna().sum() * p[0],
    "nullable dtypes": lambda p, d: ((d["count"].astype("Int64") * p[0] - d.y.astype("Float64")) ** 2).std(),
    "Poisson likelihood": lambda p, d: (
        d["count"] * residuals(p, d) - np.exp(residuals(p, d)) - special.gammaln(d["count"] + 1)
    ).sum(),
    "logistic likelihood": lambda p, d: (np.logaddexp(0, residuals(p, d)) - d.event * residuals(p, d)).sum(),
    "weighted average": lambda p, d: np.average(residuals(p, d) ** 2, weights=d.w),
    "Huber loss": lambda p, d: np.where(
        residuals(p, d).abs() < 1, residuals(p, d) ** 2 / 2, abs(residuals(p, d)) - 0.5
    ).std(),
    "quantile loss": lambda p, d: np.maximum(0.9 * with_gaps(p, d), -0.1 * with_gaps(p, d)).mean(),
    "alignment": lambda p, d: ((p[0] * d.x1.sort_values() - d.y.iloc[3:]) ** 2).mean(),
    "alignment of frames": lambda p, d: (d[XS].iloc[3:] + weighted(p, d)[["x2", "x1"]]).sum().var(),
    "repeated labels": lambda p, d: ((p[0] * d.y.set_axis(d.k)).iloc[:6] * d.x1.set_axis(d.k).iloc[:4]).sum(),
    "alignment on a level": lambda p, d: (
        residuals(p, d)
        .set_axis(pd.MultiIndex.from_arrays([d.g, d.index]))
        .sub(residuals(p, d).groupby(d.g).mean(), level=0)
        .pow(2)
        .sum()
    ),
    "ufuncs align": lambda p, d: (
        np.arctan2(residuals(p, d), d.y.sort_values()).cumsum().iloc[4] + np.hypot(d.y.iloc[2:], residuals(p, d)).mean()
    ),
    "ddof": lambda p, d: (
        residuals(p, d).std(ddof=0)
        + np.var(residuals(p, d), ddof=2)
        + residuals(p, d).groupby(d.k).var(ddof=0).sum()
        + residuals(p, d).groupby(d.k).sem().sum()
    ),
    "group sums": lambda p, d: (residuals(p, d).groupby(d.g).sum() ** 2).sum(),
    "group means": lambda p, d: (with_gaps(p, d) ** 2).groupby(d.g).mean().std(),
    "within transformation": lambda p, d: (
        (residuals(p, d) - residuals(p, d).groupby(d.g).transform("mean")) ** 2
    ).sum(),
    "transform with a function": lambda p, d: (
        residuals(p, d).groupby(d.g).transform(lambda v: (v - v.mean()) / v.std()).pow(3).sum()
    ),
    "several aggregations": lambda p, d: residuals(p, d).groupby(d.g).agg(["mean", "std"]).prod(axis=1).sum(),
    "two keys": lambda p, d: residuals(p, d).groupby([d.g, d.h]).mean().unstack().var().sum(),
    "an empty category": lambda p, d: residuals(p, d).groupby(d.cat, observed=False).mean().cumsum().std(),
    "a missing key": lambda p, d: (
        residuals(p, d).groupby(d.g.where(d.event)).transform("sum").std()
        + residuals(p, d).groupby(d.g.where(d.event), dropna=False, sort=False).sum().iloc[0]
    ),
    "panel lags": lambda p, d: (
        (residuals(p, d) - p[0] * residuals(p, d).groupby(d.k).shift()).var()
        + residuals(p, d).groupby(d.k).diff().var()
    ),
    "groups of one": lambda p, d: with_gaps(p, d).groupby(np.arange(len(d)) // 2).std().mean(),
    "conditional logit": lambda p, d: (
        -np.log(np.exp(residuals(p, d)) / np.exp(residuals(p, d)).groupby(d.k).transform("sum"))[d.event].sum()
    ),
    "fixed effects": lambda p, d: ((d.y - p[d.k]) ** 2).mean(),
    "map through a Series": lambda p, d: ((d.y - d.g.map(residuals(p, d).groupby(d.g).mean())) ** 2).mean(),
    "pivot table": lambda p, d: d.assign(r=residuals(p, d)).pivot_table(values="r", index="g", columns="h").std().sum(),
    "merge": lambda p, d: d.merge(residuals(p, d).groupby(d.g).mean().rename("m").reset_index(), on="g").pipe(
        lambda q: (q.m * q.y).sum()
    ),
    "concat": lambda p, d: pd.concat([residuals(p, d), with_gaps(p, d), d.y], axis=1).mean(axis=1).var(),
    "autoregression": lambda p, d: ((d.y - p[0] * d.y.shift(1) - p[1] * d.y.shift(2)) ** 2).mean(),
    "returns": lambda p, d: (9 + residuals(p, d)).pct_change().std(),
    "drawdown": lambda p, d: (residuals(p, d).cumsum().cummax() - residuals(p, d).cumsum()).max(),
    "rolling": lambda p, d: (with_gaps(p, d) ** 2).rolling(4, min_periods=2).std().mean(),
    "rolling over time": lambda p, d: residuals(p, d).set_axis(d.date).rolling("7D").mean().var(),
    "options of rolling": lambda p, d: (
        with_gaps(p, d).rolling(3, 1, closed="left").std(0).mean()
        + residuals(p, d).rolling(4, center=True, closed="both").median().var()
    ),
    "expanding": lambda p, d: sum(
        getattr(weighted_with_gaps(p, d).expanding(2), name)().var().sum() for name in ("sum", "mean", "min", "max")
    ),
    "ewm": lambda p, d: with_gaps(p, d).ewm(span=5).mean().var(),
    "options of ewm": lambda p, d: (
        weighted_with_gaps(p, d).ewm(halflife=2, min_periods=3).mean().var().sum()
        + residuals(p, d).ewm(com=2, adjust=False).mean().var()
    ),
    "interpolation": lambda p, d: with_gaps(p, d).interpolate().var(),
    "interpolation over time": lambda p, d: (
        with_gaps(p, d).set_axis(d.date).interpolate("time", limit=1, limit_direction="both").var()
    ),
    "resampling": lambda p, d: residuals(p, d).set_axis(d.date).resample("MS").sum().var(),
    "quantiles": lambda p, d: residuals(p, d).quantile(0.05) + with_gaps(p, d).quantile([0.25, 0.75]).diff().iloc[-1],
    "clip and where": lambda p, d: (
        residuals(p, d).clip(upper=0).std() + residuals(p, d).where(residuals(p, d) > 0).mean()
    ),
    "skew and kurtosis": lambda p, d: with_gaps(p, d).skew() + with_gaps(p, d).kurt(),
    "skew of columns and groups": lambda p, d: (
        (weighted_with_gaps(p, d) + 1).pow(2).skew().sum() + with_gaps(p, d).groupby(d.k).skew().sum()
    ),
    "replacing infinities": lambda p, d: (p[0] / d["count"]).replace([np.inf, -np.inf], np.nan).mean(),
    "Cox likelihood": lambda p, d: (
        -(residuals(p, d.sort_values("w")) - np.log(np.exp(residuals(p, d.sort_values("w")))[::-1].cumsum()[::-1]))[
            d.event
        ].sum()
    ),
    "apply to rows": lambda p, d: weighted(p, d.iloc[:5]).apply(lambda row: row.x1 * row.max(), axis=1).var(),
    "arithmetic on an index": lambda p, d: (d.y - p[0] * d.index / 100).var(),
    "masks": lambda p, d: (
        ((residuals(p, d) > 0) & d.event | (d.x1 < p[0]) & ~(with_gaps(p, d) > 0)) * residuals(p, d)
    ).sum(),
    "selecting by dtype": lambda p, d: (lambda q: q.loc[:, q.dtypes == np.float64].var().sum())(
        d.assign(r=residuals(p, d))
    ),
    "a Series into jit": lambda p, d: fg.jit(lambda r: (r**2).mean())(with_gaps(p, d)),
    "a Series out of jit": lambda p, d: fg.jit(lambda q: with_gaps(q, d) ** 2)(p).mean(),
    "a Series out of cond": lambda p, d: fg.cond(
        p[0] > 0, lambda: with_gaps(p, d) ** 2, lambda: with_gaps(p, d)
    ).mean(),
    "a Series as a carry": lambda p, d: fg.fori_loop(0, 3, lambda i, r: np.tanh(r * p[0]), with_gaps(p, d)).std(),
    "vmap": lambda p, d: fg.vmap(lambda b: (d.y * b).groupby(d.g).std().sum())(p).var(),
    "writes": writes,
    "new columns": new_columns,
}

# The rows or their order depend on traced values, so they cannot be compiled.
EAGER = {
    "expected shortfall": lambda p, d: residuals(p, d)[residuals(p, d) < residuals(p, d).quantile(0.3)].mean(),
    "nlargest": lambda p, d: residuals(p, d).nlargest(3).sum(),
    "sort_values": lambda p, d: residuals(p, d).sort_values().iloc[:5].mean(),
    "ranks": lambda p, d: (residuals(p, d).rank() * residuals(p, d)).sum(),
    "a traced key": lambda p, d: residuals(p, d).groupby(residuals(p, d) > 0).mean().var(),
}

# A plain Series or DataFrame is handed a traced value, which takes `adapt`.
ADAPTED = {
    "frame times vector": lambda p, d: ((d.y - d[XS] @ p) ** 2).sum(),
    "np.matmul": lambda p, d: ((d.y - np.matmul(d[XS], p)) ** 2).sum(),
    "mul with an array": lambda p, d: d[XS].mul(p, axis=1).sum(axis=1).std(),
    "imputation": lambda p, d: (d.gappy.fillna(p[0]) * d.y).var(),
    "scipy.stats": lambda p, d: stats.norm.logpdf(d.y, p[0], p[2]).std(),
    "logsumexp": lambda p, d: special.logsumexp(weighted(p, d), axis=1).var(),
    "a Series of parameters": lambda p, d: ((d.y - d.g.map(pd.Series(p, index=list("cab")))) ** 2).mean(),
    "map through a dict": lambda p, d: (d.gappy - d.g.map({"a": p[0], "b": p[1]})).pow(2).sum(),
    "apply to plain rows": lambda p, d: d.apply(lambda r: (r.gappy - p[0] * r.x1) ** 2, axis=1).sum(),
    "a fitted rate of decay": lambda p, d: (d.y.ewm(alpha=p[0], adjust=False).mean().shift() - d.y).pow(2).mean(),
    "clip at a parameter": lambda p, d: d.y.clip(lower=p[1]).std(),
    "a frame of arrays": lambda p, d: pd.DataFrame({"r": d[XS].values @ p, "g": d.g}).groupby("g").r.var().sum(),
    "notna of numbers": lambda p, d: sum(np.where(pd.notna(v), v, 0) for v in with_gaps(p, d)),
    "a recursion": recursion,
    "an array as a column": array_as_column,
}
