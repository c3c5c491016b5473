"""Each distribution in SciPy's own list is right against finite differences, or raises. The manual's table says which.

`python -m tests.scipy_code.test_distribution_table` writes the table again.
"""

import functools
import warnings
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from scipy.stats._distr_params import distcont, distdiscrete

import funcgrad as fg
from funcgrad.errors import TracingError
from funcgrad.scipy import stats
from funcgrad.scipy.stats.catalogue import COUNTS

PAGE = Path(__file__).parents[2] / "docs" / "distributions.md"
HEADING = "## Univariate distributions\n\n"
SHAPES = {name: shapes for name, shapes in reversed(distcont + distdiscrete) if isinstance(name, str)}
SHAPES["poisson_binom"] = ([0.1, 0.6, 0.7],)
COLUMNS = {"density": ("logpdf", "pdf"), "tails": ("cdf", "logsf"), "quantiles": ("ppf",), "mean": ("mean",)}
LEVELS, STEP = np.array([0.23, 0.81]), 1e-6


def is_followed(name, method):
    """Whether the method has a derivative in all of its parameters. If so, it is checked along a random direction."""
    theirs = getattr(scipy.stats, name)
    is_discrete = isinstance(theirs, scipy.stats.rv_discrete)
    method = method.replace("pdf", "pmf") if is_discrete else method
    given = [np.array(x, float) for x in (*SHAPES[name], *(() if is_discrete else (0.3, 1.2)))]
    free = [i for i in range(len(given)) if i not in COUNTS.get(type(theirs), ())]
    rng = np.random.default_rng(0)
    directions = [rng.uniform(0.5, 1, x.shape) for x in given]

    def call(dist, point, t):
        return getattr(dist, method)(*point, *(x + t * directions[i] if i in free else x for i, x in enumerate(given)))

    def ours(point):
        if not free:  # there is nothing to differentiate in, so `loc` is batched
            return fg.vmap(lambda loc: getattr(getattr(stats, name), method)(*point, *given, loc))(np.zeros(1))[0], 0
        return fg.jvp(functools.partial(call, getattr(stats, name), point), (0.0,), (1.0,))

    point = () if method == "mean" else (LEVELS,) if method == "ppf" else (points(name),)
    try:
        value, slope = ours(point)
    except TracingError:
        return False
    with warnings.catch_warnings(action="ignore"):
        expected, ahead, behind = (call(theirs, point, t) for t in (0, STEP, -STEP))
    np.testing.assert_allclose(value, expected, 1e-6, 1e-9, err_msg=f"{name}.{method}")
    if np.all(np.isfinite(ahead)):
        np.testing.assert_allclose(slope, (ahead - behind) / (2 * STEP), 1e-3, 1e-4, err_msg=f"{name}.{method}")
    return True


@functools.cache
def points(name):
    dist = getattr(scipy.stats, name)
    if name in ("levy_stable", "studentized_range"):  # their quantiles take seconds
        return np.array([1.0])
    standard = dist.ppf(LEVELS, *SHAPES[name])
    return standard if isinstance(dist, scipy.stats.rv_discrete) else 0.3 + 1.2 * standard


@functools.cache
def refused(name):
    return tuple(column for column, methods in COLUMNS.items() if not all(is_followed(name, m) for m in methods))


def table():
    groups = {}
    for name in sorted(SHAPES):
        kind = "discrete" if isinstance(getattr(scipy.stats, name), scipy.stats.rv_discrete) else "continuous"
        groups.setdefault((refused(name), kind), []).append(f"`{name}`")
    text = (
        f"This table is written by `python -m tests.scipy_code.test_distribution_table`, from the {len(SHAPES)} "
        f"distributions that SciPy {release()} lists.\nA *yes* was checked against finite differences in all the "
        "parameters but counts, and a *no* raises `TracingError`.\n\n"
        f"| kind | distributions | {' | '.join(COLUMNS)} |\n|---|---|{'---|' * len(COLUMNS)}\n"
    )
    for (missing, kind), names in sorted(groups.items()):
        cells = ("no" if column in missing else "yes" for column in COLUMNS)
        text += f"| {kind} | {', '.join(names)} | {' | '.join(cells)} |\n"
    return text


def release():
    return ".".join(scipy.__version__.split(".")[:2])


@pytest.mark.parametrize("name", sorted(SHAPES))
def test_a_distribution_is_right_or_raises(name):
    listed = PAGE.read_text().partition(HEADING)[2]
    missing = refused(name)
    if f"SciPy {release()} " in listed:
        (row,) = (line for line in listed.splitlines() if f"`{name}`" in line)
        expected = " | ".join("no" if column in missing else "yes" for column in COLUMNS)
        assert row.endswith(f"| {expected} |"), "Run python -m tests.scipy_code.test_distribution_table"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(HEADING)[0] + HEADING + table())
