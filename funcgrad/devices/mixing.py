"""Refusing data on the host that meets data on a device, since it would be copied there at every use."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.core import tree
from funcgrad.core.errors import ArgumentError
from funcgrad.core.placement import constants_trusted, is_external


def refuse_host_data(x: np.ndarray, what: str) -> None:
    """Indices, masks and one repeated number, as from `np.zeros`, may be sent."""
    if (
        x.dtype.kind in "fc"
        and x.size > 1
        and any(x.strides)
        and not constants_trusted.get()
        and (x != x.flat[0]).any()
    ):
        raise _mixing_error(f"{what}, of shape {x.shape},", "the values it meets are")


def refuse_mixed_arguments(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """It runs after the call, so that a program with no device array never pays for it."""
    found: dict[bool, tuple[Any, tree.TreeDef, int]] = {}  # the first array on the device, and on the host
    for key, value in (*enumerate(args), *kwargs.items()):
        with contextlib.suppress(Exception):  # an argument that is no tree has an error of its own
            leaves, treedef = tree.flatten(value)
            for i, x in enumerate(leaves):
                if (on_device := is_external(x)) or (issubclass(type(x), np.ndarray) and x.ndim):
                    found.setdefault(on_device, (key, treedef, i))
    if len(found) == 2:
        host, device = (treedef.name(i, _argument(f, key)) for key, treedef, i in (found[False], found[True]))
        raise _mixing_error(host, f"{device} is") from None


def _argument(f: Callable[..., Any], key: int | str) -> str:
    if isinstance(key, int):
        try:
            names = [name for name, p in inspect.signature(f).parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        except ValueError:  # a built-in may have no signature
            names = []
        key = names[key] if key < len(names) else key - names.count("self")
    return "the layer" if key == "self" else f"argument {key}"


def _mixing_error(host: str, device: str) -> ArgumentError:
    return ArgumentError(
        f"{host} is a NumPy array on the host, but {device} on a device. Move it there with cupy.asarray, or make it "
        "from a device array with np.zeros_like."
    )
