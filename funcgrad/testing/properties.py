"""`check_vjp` and `check_primitive`: checks at many points, which Hypothesis draws and shrinks."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from funcgrad.core.errors import ArgumentError, FuncgradError, user_source
from funcgrad.core.types import Tree
from funcgrad.testing import agreement
from funcgrad.testing.derivatives import DerivativeCheck, require_count, require_floats
from funcgrad.testing.strategies import Arguments, load_hypothesis

_SCAN_EXAMPLES = 3  # each new shape is compiled


def _takes(f: Callable[..., Any], count: int) -> bool:
    if isinstance(f, np.ufunc):
        return count == f.nin  # any more would be taken for `out`
    try:
        inspect.signature(f).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # it has no signature, so the call itself will tell
        pass
    return True


def _arguments(name: str, f: Callable[..., Any], drawn: Sequence[Any]) -> tuple[Tree, ...]:
    """One argument per strategy. A tuple from `broadcastable` is spread, and any other if `f` needs that."""
    for spread in (Arguments, (), tuple):
        args = [item for x in drawn for item in (x if isinstance(x, spread) else [x])]
        if _takes(f, len(args)):
            return tuple(tuple(x) if isinstance(x, Arguments) else x for x in args)
    raise ArgumentError(
        f"{name}: the strategies give {len(args)} argument(s), which {getattr(f, '__name__', 'the function')} does "
        "not take. Pass one strategy per argument."
    )


def _for_all(
    name: str,
    check: Callable[[Any, Sequence[Tree]], bool | None],
    f: Callable[..., Tree],
    strategies: Sequence[Any],
    max_examples: int,
    seed: int | None,
) -> None:
    """Run `check(f, args)` on drawn arguments. It returns False for a point that it had to skip."""
    hypothesis = load_hypothesis()
    require_count("max_examples", max_examples)
    if not strategies or not all(isinstance(s, hypothesis.strategies.SearchStrategy) for s in strategies):
        raise ArgumentError(
            f"{name} needs one Hypothesis strategy per argument, as in {name}(f, arrays()). For a fixed value use "
            "hypothesis.strategies.just(value), and for one point use check_grads."
        )
    outcomes = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=max_examples,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(hypothesis.strategies.tuples(*strategies))
    def rules_hold(drawn: Sequence[Any]) -> None:
        args = _arguments(name, f, drawn)
        try:
            outcomes.append(check(f, args))
        except AssertionError as error:
            raise AssertionError(f"{error}\n  counterexample: {args!r}") from None

    try:
        rules_hold()
    except FuncgradError as error:
        if error.source and error.source.file == __file__:  # Hypothesis's generated wrapper passes for a user's code
            error.source = user_source()
        raise
    if (skipped := outcomes.count(False)) > len(outcomes) / 2:
        raise AssertionError(
            f"{name} had to skip {skipped} of {len(outcomes)} points, which were at a kink, outside the domain, or "
            "where rounding hides the slope. Narrow the strategies, as in arrays(low=0.1)."
        )


def _require_function(name: str, f: Any) -> None:
    if not callable(f):
        raise ArgumentError(f"{name} needs a function first, but got {type(f).__name__}. Write {name}(f, arrays()).")


def check_vjp(
    f: Callable[..., Tree],
    *strategies: Any,
    order: int = 1,
    max_examples: int = 100,
    modes: Sequence[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    eps: float | None = None,
    seed: int | None = 0,
) -> None:
    """`check_grads` over Hypothesis strategies, one per argument. A failure reports a shrunk counterexample.

    Points that finite differences cannot judge are skipped, and skipping most of them fails. By default
    it checks reverse mode, and forward mode where `f` has one. `seed=None` draws new points on each run.
    """
    _require_function("check_vjp", f)
    derivatives = DerivativeCheck(order, modes, rtol, atol, eps)

    def check(f: Callable[..., Tree], args: Sequence[Tree]) -> bool:
        require_floats("check_vjp", args)
        return derivatives(f, args)

    _for_all("check_vjp", check, f, strategies, max_examples, seed)


def check_primitive(
    p: Callable[..., Tree],
    *strategies: Any,
    keywords: Mapping[str, Any] | None = None,
    order: int = 1,
    max_examples: int = 100,
    modes: Sequence[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    eps: float | None = None,
    seed: int | None = 0,
) -> None:
    """`check_vjp`, and the other rules too: shapes against the real result, `vmap` and `scan` against a loop.

    `keywords` are the primitive's static arguments.
    """
    _require_function("check_primitive", p)
    derivatives = DerivativeCheck(order, modes, rtol, atol, eps)

    def check(f: Callable[..., Tree], args: Sequence[Tree]) -> bool:
        agreement.check_shape_rule(f, args)
        agreement.check_batch_rule(f, args)
        return derivatives(f, args)

    f = functools.partial(p, **keywords) if keywords else p
    _for_all("check_primitive", check, f, strategies, max_examples, seed)
    _for_all("check_primitive", agreement.check_in_scan, f, strategies, min(max_examples, _SCAN_EXAMPLES), seed)
