"""Checking derivative rules against finite differences, at one point or over Hypothesis strategies."""

from funcgrad.testing.derivatives import check_grads
from funcgrad.testing.properties import check_primitive, check_vjp
from funcgrad.testing.strategies import arrays, broadcastable, positive_definite

__all__ = ["arrays", "broadcastable", "check_grads", "check_primitive", "check_vjp", "positive_definite"]
