"""`solve_ivp` and `odeint`. A derivative solves an equation of its own, with its own control of the error.

`interface` turns a call into a `System` and a `Problem`, in which time runs forward and the state is a real vector.
`derivatives` has the rules. The other modules are staged into native programs, which nothing differentiates.
"""

from funcgrad.scipy.odes.interface import odeint, solve_ivp

__all__ = ["odeint", "solve_ivp"]
