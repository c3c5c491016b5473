"""`adapt` itself."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from funcgrad.adaptation import advice, hooks, targets
from funcgrad.core.errors import TracingError, dropped_by_scipy
from funcgrad.core.scopes import Setting, running
from funcgrad.pickling.sources import Sources
from funcgrad.transforms.wrappers import Wrapper

P = ParamSpec("P")
T = TypeVar("T")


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
            if targets.scope.get() in (traces := running.get()) or not traces:
                return hooks.resolve(self._function)(*args, **kwargs)
            with Setting(targets.scope, traces[-1] if targets.is_of_a_call(traces[-1]) else None):
                return hooks.resolve(self._function)(*args, **kwargs)
        except Exception as error:
            dropped = dropped_by_scipy(refusal for trace in running.get() for refusal in trace.refusals)
            refusal = dropped or (error if isinstance(error, TracingError) else error.__cause__)
            if isinstance(refusal, TracingError):
                advice.reword(refusal, error, self._function)
            raise


def adapt(f: Callable[P, T]) -> Callable[P, T]:
    """`f`, with the calls that NumPy's protocols cannot see made traceable. Write `fg.grad(fg.adapt(f))`.

    It follows writes into `np.zeros(n)`, `np.array([a, b])`, `np.asarray`, `A.dot(x)`, `table[i]`, `float`, `math`
    and SciPy, in `f` and in the Python functions that it calls. A function without source runs as it is.
    """
    return Adapted(f, "adapt")
