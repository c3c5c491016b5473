"""Checks on the entries of an argument, which hold under every transform."""

from funcgrad.core.errors import FuncgradError
from funcgrad.core.nans import current_source
from funcgrad.core.types import Array
from funcgrad.ops.checks import require


class DomainError(FuncgradError, ValueError):
    """An argument has entries that the function does not take."""


def in_domain(x: Array, ok: Array, message: str) -> Array:
    """`x`, once all of `ok` is known to be true."""
    return require(x, ok, error=DomainError, message=message, source=current_source())
