"""What every public function does on its way out: it unwraps external arrays, and shortens tracebacks."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from funcgrad.core import placement, tree
from funcgrad.core.tracebacks import shorten

F = TypeVar("F", bound=Callable[..., Any])


def public(f: F) -> F:
    """Mark a function that users call with arrays."""

    @functools.wraps(f)
    def call(*args: Any, **kwargs: Any) -> Any:
        if placement.external_types:
            placement.handler.forget_call()  # in case a function without @public left some state
        try:
            try:
                out = f(*args, **kwargs)
            except Exception:
                placement.handler.check_arguments(f, args, kwargs)
                raise
            return _unwrapped_result(out, f, args, kwargs) if placement.external_types else out
        except Exception as error:
            shorten(error)
            raise  # unlike `raise error`, this adds no frame
        finally:
            if placement.external_types:
                placement.handler.forget_call()

    return cast(F, call)


def _unwrapped_result(out: Any, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    placement.handler.check_arguments(f, args, kwargs)
    return tree.map(placement.unwrapped, out) if any(map(placement.is_wrapped, tree.leaves(out))) else out
