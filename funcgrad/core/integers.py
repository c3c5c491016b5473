"""Overflow checks for traced Python integers. They have 64 bits, and must raise where NumPy's would wrap around."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

TOO_LONG = "a traced Python integer grew past 64 bits. Make it a float, or a static argument of jit."


class BeyondIntegers(OverflowError):
    """An operation on Python's integers has a result that an int64 cannot hold. An unrolled loop may still get it."""


# Each primitive's exact result, by its name. Exponents and shifts are capped, so that the check is quick.
_EXACT: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "absolute": abs,
    "square": lambda x: x * x,
    "floor_divide": lambda x, y: y and x // y,
    "power": lambda x, y: x ** min(max(y, 0), 65),
    "left_shift": lambda x, y: x << min(max(y, 0), 65),
}


def check_growth(name: str, operands: Sequence[Any]) -> None:
    exact = _EXACT.get(name)
    if exact and all(type(x) in (int, bool) for x in operands) and not -(2**63) <= exact(*operands) < 2**63:
        raise BeyondIntegers(TOO_LONG)
