"""`scipy.integrate`."""

from types import MethodType
from typing import Any

import scipy.integrate

from funcgrad.core.errors import TracingError
from funcgrad.core.scopes import running
from funcgrad.scipy.odes import odeint, solve_ivp  # noqa: F401
from funcgrad.scipy.quad import *  # noqa: F403
from funcgrad.scipy.replacements import Function, for_methods, rest_of, stand_in


def _for_stepper(method: MethodType) -> Function | None:
    """The compiled steppers of `ode` go on after a refusal in the callback, and then fail in ways that hide it."""
    if not isinstance(method.__self__, scipy.integrate.ode) or method.__name__ != "integrate":
        return None

    def integrate(*args: Any, **kwargs: Any) -> Any:
        before = [len(trace.refusals) for trace in running.get()]
        try:
            return method(*args, **kwargs)
        except Exception:
            if before == [len(trace.refusals) for trace in running.get()]:
                raise
        raise TracingError("funcgrad cannot follow the compiled steppers of scipy.integrate.ode. Use solve_ivp.")

    return stand_in(method, integrate, solver=True)


for_methods.append(_for_stepper)

__getattr__, __dir__ = rest_of(scipy.integrate)
