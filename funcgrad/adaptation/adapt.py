"""`adapt` itself."""

import traceback
from collections.abc import Callable
from typing import Any

from funcgrad.adaptation import hooks, rewriting
from funcgrad.core.errors import ConversionError
from funcgrad.core.origins import is_library
from funcgrad.transforms.sources import Sources
from funcgrad.transforms.wrappers import Wrapper


class Adapted(Wrapper):
    """What `adapt` returns. The function is looked at on each call, so later changes to it count."""

    _sources: Sources | None = None  # that came with a pickle

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_sources": self._sources or Sources(self._function)}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if sources := self._sources:  # not while unpickling, when a function that refers back is still empty
            sources.restore(self._function)
            self._sources = None
        try:
            return hooks.resolve(self._function)(*args, **kwargs)
        except (ConversionError, ValueError) as error:
            refusal = error if isinstance(error, ConversionError) else error.__cause__
            if isinstance(refusal, ConversionError) and not hasattr(refusal, "__notes__"):
                refusal.add_note(_why_not_followed(error))
            raise


def _why_not_followed(error: Exception) -> str:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    codes = [frame.f_code for frame in frames if not is_library(frame.f_globals)]
    if not codes or rewriting.is_rewritten(codes[-1], hooks.HOOKS):
        return (
            "fg.adapt is in use here, but has no traceable form of this call, or the line writes into a plain array "
            "that something else refers to. Write into a .copy() of such an array."
        )
    return (
        f"fg.adapt ran {codes[-1].co_qualname} as it is. Either its source is missing or differs from the code that "
        "runs (an edited file, or asserts that pytest rewrote), or a library, a property or an operator called it. In "
        "the second case, decorate it with @fg.adapt."
    )


def adapt(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, with the calls that NumPy's protocols cannot see made traceable. Write `fg.grad(fg.adapt(f))`.

    It follows writes into `np.zeros(n)`, `np.array([a, b])`, `np.asarray`, `A.dot(x)`, `table[i]`, `float`, `math`
    and SciPy, in `f` and in the Python functions that it calls. A function without source runs as it is.
    """
    return Adapted(f, "adapt")
