"""NumPy's whole namespace, for `import funcgrad.numpy as np`.

Outside a transform it is NumPy. Inside one, traced values can be written into the arrays that it makes, and its
functions take lists of traced values. Its `routines` are the traceable forms of NumPy's functions,
which plain `import numpy as np` code reaches through NumPy's protocols.
"""

from typing import Any

import numpy as _numpy

from funcgrad.numpy import catalogue, namespace  # noqa: F401
from funcgrad.numpy.methods.install import install as _install

_install()


def __getattr__(name: str) -> Any:
    found = globals()[name] = namespace.mirrored("numpy", name)
    return found


def __dir__() -> list[str]:
    return list(_numpy.__all__)
