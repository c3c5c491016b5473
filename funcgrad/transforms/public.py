"""What every public function does on its way out: it hands device arrays back, and shortens tracebacks."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from traceback import walk_stack
from typing import Any, TypeVar, cast

import numpy as np

from funcgrad.core import devices, tree
from funcgrad.core.scopes import running
from funcgrad.core.tracebacks import shorten
from funcgrad.ops.device import is_held, released

F = TypeVar("F", bound=Callable[..., Any])


def public(f: F) -> F:
    """Mark a function that users call with arrays."""

    @functools.wraps(f)
    def call(*args: Any, **kwargs: Any) -> Any:
        if devices.device_types:
            _forget_copies()  # those of a function that is not marked
        try:
            try:
                out = f(*args, **kwargs)
            except Exception:
                _refuse_mixing(f, args, kwargs)
                raise
            return _delivered(out, f, args, kwargs) if devices.device_types else out
        except Exception as error:
            shorten(error)
            raise  # unlike `raise error`, this adds no frame
        finally:
            if devices.device_types:
                _forget_copies()

    return cast(F, call)


def _delivered(out: Any, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _refuse_mixing(f, args, kwargs)
    return tree.map(released, out) if any(map(is_held, tree.leaves(out))) else out


def _forget_copies() -> None:
    """Unless another call surrounds this one. No trace is running while a pullback calls a user's rule."""
    if devices.device_copies.get() is not None and not running.get():
        call = sys._getframe(1)
        if sum(frame.f_code is call.f_code for frame, _ in walk_stack(call)) == 1:
            devices.device_copies.set(None)


def _refuse_mixing(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """It runs after the call, so that a program with no device array never pays for it."""
    found: dict[bool, tuple[Any, tree.TreeDef, int]] = {}  # the first array on the device, and on the host
    for key, value in (*enumerate(args), *kwargs.items()):
        with contextlib.suppress(Exception):  # an argument that is no tree has an error of its own
            leaves, treedef = tree.flatten(value)
            for i, x in enumerate(leaves):
                if (on_device := devices.is_device_array(x)) or (issubclass(type(x), np.ndarray) and x.ndim):
                    found.setdefault(on_device, (key, treedef, i))
    if len(found) == 2:
        host, device = (treedef.name(i, _argument(f, key)) for key, treedef, i in (found[False], found[True]))
        raise devices.mixing_error(host, f"{device} is") from None


def _argument(f: Callable[..., Any], key: int | str) -> str:
    if isinstance(key, int):
        try:
            names = [name for name, p in inspect.signature(f).parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        except ValueError:  # a built-in may have no signature
            names = []
        key = names[key] if key < len(names) else key - names.count("self")
    return "the layer" if key == "self" else f"argument {key}"
