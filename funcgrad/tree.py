"""Trees of arrays: tuples, lists, dicts, named tuples, None, attrs classes and dataclasses."""

from funcgrad.core.tree import flatten, leaves, map, ravel, register, unflatten

__all__ = ["flatten", "leaves", "map", "ravel", "register", "unflatten"]
