"""What is special about each distribution: formulas of ours, whole shapes, seams, or no way to follow it."""

import functools
from collections.abc import Sequence
from typing import Any

import scipy.stats

from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.ops.domains import in_domain
from funcgrad.scipy.replacements import Function
from funcgrad.scipy.stats import densities
from funcgrad.scipy.stats.standard import overrides
from funcgrad.transforms.custom import custom_jvp


def _class_of(name: str) -> type:
    """A distribution that this release of SciPy lacks gets a class that nothing has."""
    return type(getattr(scipy.stats, name)) if hasattr(scipy.stats, name) else type(name, (), {})


def define(name: str, **formulas: Function) -> None:
    """Each formula has the arguments of the method that it replaces, without `self`."""
    if "_logpdf" in formulas:
        formulas.setdefault("_pdf", lambda *args: densities.exponential(formulas["_logpdf"](*args)))
    if "_logpmf" in formulas:
        formulas.setdefault("_pmf", lambda *args: densities.exponential(formulas["_logpmf"](*args)))
    for method, formula in formulas.items():
        overrides(_class_of(name), method)(lambda _, *args, formula=formula, **kwargs: formula(*args, **kwargs))


def derive(names: str, **methods: Function) -> None:
    """Give some distributions methods that work from their other ones."""
    for name in names.split():
        for method, traceable in methods.items():
            overrides(_class_of(name), method)(traceable)


UNFOLLOWED = {
    *map(
        _class_of,
        [
            "irwinhall",
            "ksone",
            "kstwo",
            "kstwobign",
            "landau",
            "levy_stable",
            "studentized_range",
            "nchypergeom_wallenius",
        ],
    )
}
# The positions of the shapes that must be whole numbers.
COUNTS = {
    _class_of(name): positions
    for names, positions in (
        ("binom betabinom betanbinom irwinhall", (0,)),
        ("boltzmann zipfian", (1,)),
        ("randint", (0, 1)),
        ("hypergeom nhypergeom nchypergeom_fisher", (0, 1, 2)),
    )
    for name in names.split()
}
_MOMENTS = "stats", "moment", "entropy"
# The shapes near which some methods switch to a limit that has lost its slope: position, value, width, methods.
_SEAMS: dict[type, list[tuple[int, float, float, Sequence[str] | None]]] = {
    _class_of("pearson3"): [(0, 0, 1e-3, ("pdf", "logpdf", "cdf", "logcdf", "sf", "logsf", "ppf", "isf", "expect"))],
    _class_of("genextreme"): [(0, 0, 1e-4, _MOMENTS[:2])],
    _class_of("genpareto"): [(0, 0, 0, _MOMENTS[1:2])],
    _class_of("ncx2"): [(1, 0, 0, None)],
    _class_of("truncpareto"): [(0, order, 0, _MOMENTS[:2]) for order in range(1, 9)],
    _class_of("ncf"): [(2, 0, 0, None)],
}


def away_from_seams(dist: Any, method: str, shapes: list[Array]) -> list[Array]:
    """The shapes, which raise if they are differentiated at a seam."""
    for position, value, width, methods in _SEAMS.get(type(dist), ()):
        if is_traced(shapes[position]) and method in (methods or [method]):
            message = (
                f"funcgrad has no derivative of {dist.name}.{method} in {dist.shapes.split(', ')[position]} at "
                f"{value}, where SciPy switches to a limiting formula. Move it by {max(2 * width, 1e-4)} or more."
            )
            shapes[position] = _differentiable_unless(value, width, message)(shapes[position])
    return shapes


@functools.cache
def _differentiable_unless(value: float, width: float, message: str) -> Function:
    identity = custom_jvp(lambda x: +x)
    identity.defjvp(lambda xs, ts: (in_domain(xs[0], ~(abs(xs[0] - value) <= width), message), ts[0]))
    return identity
