"""pandas objects that hold traced values. Nothing here is public, and it is imported once a pandas object is met.

A traced column is an `ExtensionArray`, so pandas itself aligns, indexes and groups it. What meets a traced value
becomes a subclass of Series or DataFrame, which adds NumPy's protocols and the methods that pandas cannot delegate.
"""

from funcgrad.pandas.adapting import adapted_call, write_target
from funcgrad.pandas.labels import map_values, take_labels
from funcgrad.pandas.operations import apply_function, apply_ufunc, operate, operate_in_place
from funcgrad.pandas.storage import first_tracer, own_copy, promoted, values

__all__ = [
    "adapted_call",
    "apply_function",
    "apply_ufunc",
    "first_tracer",
    "map_values",
    "operate",
    "operate_in_place",
    "own_copy",
    "promoted",
    "take_labels",
    "values",
    "write_target",
]
