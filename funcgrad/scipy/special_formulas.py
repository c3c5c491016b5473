"""The ufuncs of `scipy.special` that are short formulas in others, and so need no rules of their own."""

import math
from collections.abc import Callable

import numpy as np
import scipy.special as sp

from funcgrad.core.types import Array
from funcgrad.ops.arithmetic import patched
from funcgrad.ops.special.rules import doubles


def _valid(ok: Array, value: Array) -> Array:
    return patched(value, ~ok, lambda: np.nan * value)


def _share(part: Array, other: Array) -> Array:
    """`part / (part + other)`, where either may be infinite."""
    with np.errstate(invalid="ignore"):
        return patched(part / (part + other), np.isinf(part) | np.isinf(other), lambda: 1.0 * (part > other))


def _f_tail(df: Array, other_df: Array, share: Array) -> Array:
    return _valid((df > 0) & (other_df > 0), sp.betainc(df / 2, other_df / 2, share))


def _fdtri(dfn: Array, dfd: Array, p: Array) -> Array:
    with np.errstate(divide="ignore"):
        return dfd * sp.betaincinv(dfn / 2, dfd / 2, p) / (dfn * sp.betainccinv(dfd / 2, dfn / 2, p))


def _binomial_tail(k: Array, n: Array, p: Array, upper: bool) -> Array:
    k, n = np.floor(k), np.trunc(n)
    tail = (sp.betainc if upper else sp.betaincc)(k + 1, np.maximum(n - k, 1), p)
    tail = np.where(k < 0, 1 if upper else np.nan, np.where(k == n, 0 if upper else 1, tail))
    return _valid((k <= n) & (p >= 0) & (p <= 1), tail)


def _huber(delta: Array, r: Array) -> Array:
    return np.where(delta < 0, np.inf, np.where(abs(r) <= delta, 0.5 * r * r, delta * (abs(r) - 0.5 * delta)))


@np.errstate(divide="ignore", invalid="ignore")
def _pseudo_huber(delta: Array, r: Array) -> Array:
    """This form does not cancel at a small `r`."""
    value = patched(r * (r / (1 + np.hypot(1, r / delta))), (delta == 0) | np.isinf(r), lambda: delta * abs(r))
    return np.where(delta < 0, np.inf, value)


@np.errstate(divide="ignore", invalid="ignore")
def _voigt_profile(x: Array, sigma: Array, gamma: Array) -> Array:
    x, sigma, gamma = doubles(x, sigma, gamma)
    width, z = math.sqrt(2) * sigma, x + 1j * gamma

    def lorentzian() -> Array:
        """With the first term in `sigma`, which gives the curvature there."""
        return np.where(z == 0, np.inf, -np.imag(1 / z + sigma * sigma / z**3) / math.pi)

    value = patched(np.real(sp.wofz(z / width)) / (width * math.sqrt(math.pi)), sigma == 0, lorentzian)
    return patched(value, np.isinf(x) | np.isinf(gamma), lambda: 0)


FORMULAS: dict[np.ufunc, Callable[..., Array]] = {
    sp.chdtr: lambda df, x: sp.gammainc(df / 2, x / 2),
    sp.chdtrc: lambda df, x: sp.gammaincc(df / 2, x / 2),
    sp.chdtri: lambda df, p: 2 * sp.gammainccinv(df / 2, p),
    sp.gdtr: lambda rate, shape, x: _valid(x >= 0, sp.gammainc(shape, rate * x)),
    sp.gdtrc: lambda rate, shape, x: _valid(x >= 0, sp.gammaincc(shape, rate * x)),
    sp.gdtrix: lambda rate, shape, p: sp.gammaincinv(shape, p) / rate,
    sp.pdtr: lambda k, mean: _valid(k >= 0, sp.gammaincc(np.floor(k) + 1, mean)),
    sp.pdtrc: lambda k, mean: _valid(k >= 0, sp.gammainc(np.floor(k) + 1, mean)),
    sp.pdtri: lambda k, p: _valid((k > -1) & (p < 1), sp.gammainccinv(np.trunc(k) + 1, p)),
    sp.fdtr: lambda dfn, dfd, x: _valid(x >= 0, _f_tail(dfn, dfd, _share(dfn * x, dfd))),
    sp.fdtrc: lambda dfn, dfd, x: _valid(x >= 0, _f_tail(dfd, dfn, _share(dfd, dfn * x))),
    sp.fdtri: _fdtri,
    sp.bdtr: lambda k, n, p: _binomial_tail(k, n, p, upper=False),
    sp.bdtrc: lambda k, n, p: _binomial_tail(k, n, p, upper=True),
    sp.nbdtr: lambda k, n, p: _valid((k > -1) & (n >= 1), sp.betainc(np.trunc(n), np.trunc(k) + 1, p)),
    sp.nbdtrc: lambda k, n, p: _valid((k > -1) & (n >= 1), sp.betaincc(np.trunc(n), np.trunc(k) + 1, p)),
    sp.huber: _huber,
    sp.pseudo_huber: _pseudo_huber,
    sp.voigt_profile: _voigt_profile,
    sp.radian: lambda degrees, minutes, seconds: np.radians(degrees + minutes / 60 + seconds / 3600),
    sp.eval_chebyc: lambda n, x: 2 * sp.eval_chebyt(n, x / 2),
    sp.eval_chebys: lambda n, x: sp.eval_chebyu(n, x / 2),
    sp.eval_sh_chebyt: lambda n, x: sp.eval_chebyt(n, 2 * x - 1),
    sp.eval_sh_chebyu: lambda n, x: sp.eval_chebyu(n, 2 * x - 1),
    sp.eval_sh_legendre: lambda n, x: sp.eval_legendre(n, 2 * x - 1),
    sp.eval_sh_jacobi: lambda n, p, q, x: sp.eval_jacobi(n, p - q, q - 1, 2 * x - 1) / sp.binom(2 * n + p - 1, n),
}
