"""What the rules of SciPy's special functions share."""

from typing import NoReturn

import numpy as np
from scipy import special as sp

from funcgrad.core.errors import RuleError
from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.types import Array, type_of
from funcgrad.ops.approximations import bessel, erf, gamma, logarithms
from funcgrad.ops.approximations.parts import by_scipy
from funcgrad.ops.casts import cast
from funcgrad.ops.families import elementwise, ufunc_dtypes

BY_UFUNC: dict[np.ufunc, Primitive] = {}
IN_PARTS: dict[np.ufunc, Primitive] = {}  # those with several results, of which the parameter `part` picks one
_IN_VECTORS = bessel.RULES | {
    rule.__name__: rule
    for rules in (
        (gamma.gamma, gamma.gammaln, gamma.loggamma, gamma.psi, gamma.betaln),
        (erf.erf, erf.erfc, erf.erfcx, erf.erfinv, erf.erfcinv, erf.ndtr, erf.log_ndtr, erf.ndtri),
        (logarithms.xlogy, logarithms.xlog1py, logarithms.entr, logarithms.rel_entr),
        (logarithms.logit, logarithms.log_expit),
    )
    for rule in rules
}


def define(ufunc: np.ufunc, *partials: Rule) -> None:
    name = ufunc.__name__
    lower = _IN_VECTORS.get(name) or (lambda m, *entries: by_scipy(m, name, *entries))
    BY_UFUNC[ufunc] = elementwise(ufunc, *partials, name=f"special_{name}", lower=lower)


def define_parts(ufunc: np.ufunc, *partials: Rule) -> None:
    """SciPy's C functions return these through pointers, so native code calls Python."""
    resolve = ufunc_dtypes(sp.erf if ufunc.nin == 1 else sp.beta)
    IN_PARTS[ufunc] = elementwise(
        lambda *args, part: ufunc(*args)[part],
        *partials,
        name=f"special_{ufunc.__name__}",
        dtypes=lambda *types, part: resolve(*types),
    )


def no_slope(what: str) -> Rule:
    def refuse(g: Array) -> NoReturn:
        raise RuleError(f"funcgrad has no derivative in {what}. Pass it a constant, or fg.stop_gradient of it.")

    return refuse


def real_only(x: Array, name: str) -> Array:
    if type_of(x).dtype.kind == "c":
        raise RuleError(f"funcgrad has no derivative of {name} at complex numbers. Give it one with @fg.primitive.")
    return x


def doubles(*args: Array) -> list[Array]:
    """A slope whose terms cancel is computed in double precision, and the engine rounds it."""
    return [cast(x, np.promote_types(type_of(x).dtype, float)) for x in args]


def with_doubles(ufunc: np.ufunc, out: Array, *args: Array) -> list[Array]:
    """The result and the arguments in double precision."""
    wide = doubles(*args)
    return [out if np.finfo(out.dtype).bits >= 64 else ufunc(*wide), *wide]
