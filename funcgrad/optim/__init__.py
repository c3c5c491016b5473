"""Optimisers, as pairs of pure functions that every transform can follow."""

from funcgrad.optim.adaptive import adam
from funcgrad.optim.updates import Optimizer, apply_updates

__all__ = ["Optimizer", "adam", "apply_updates"]
