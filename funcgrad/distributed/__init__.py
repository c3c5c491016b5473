"""Gradients of a sum over shards of data, on a Dask cluster."""

from importlib.util import find_spec

if find_spec("distributed") is None:
    raise ModuleNotFoundError(
        "funcgrad.distributed needs Dask. Install funcgrad with its `distributed` extra.", name="distributed"
    )

from funcgrad.distributed.objective import value_and_grad

__all__ = ["value_and_grad"]
