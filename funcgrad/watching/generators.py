"""Noticing that a random generator has been drawn from."""

import ctypes
import pickle
import random
import sys
from typing import Any

import numpy as np

_MT_BYTES = 4 * 625  # the words of a Mersenne Twister, and its position in them


def is_generator(x: Any) -> bool:
    numpys = np.random.Generator, np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence
    return issubclass(type(x), (random.Random, *numpys))


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    return pickle.dumps(generator)


def numpy_state() -> Any:
    """The state of NumPy's global generator. Reading its memory is twenty times quicker than asking NumPy for it."""
    bits = np.random.mtrand.get_bit_generator()
    return ctypes.string_at(bits.ctypes.state_address, _MT_BYTES) if type(bits) is np.random.MT19937 else _state(bits)


def global_states() -> tuple[Any, ...]:
    """The states of NumPy's and Python's global generators, which library code may draw from unobserved."""
    # Dask draws from Python's at any time, so beside it only code that names that generator is blamed.
    return numpy_state(), None if "dask" in sys.modules else random.getstate()


class Generators(list[tuple[Any, Any]]):
    """Generators, each with the state that it was first seen in."""

    def add(self, generator: Any) -> None:
        self.append((generator, _state(generator)))

    def holds(self, bits: Any) -> bool:
        """Whether this bit generator is one of them, or drives one."""
        return any(x is bits or getattr(x, "_bit_generator", None) is bits for x, _ in self)

    def drawn(self) -> bool:
        return any(_state(generator) != state for generator, state in self)
