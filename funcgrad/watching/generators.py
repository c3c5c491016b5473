"""Noticing that a random generator has been drawn from."""

import pickle
import random
from typing import Any

import numpy as np


def is_generator(x: Any) -> bool:
    return issubclass(type(x), (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator))


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    return pickle.dumps(generator)


def numpy_state() -> list[Any]:
    """That of NumPy's global generator. This is several times quicker than pickling it."""
    state: dict[str, Any] = dict(np.random.get_state(legacy=False))
    return [x.tobytes() if type(x) is np.ndarray else x for x in (*state.pop("state").values(), *state.values())]


def global_states() -> tuple[Any, ...]:
    """Those of NumPy's and Python's global generators, which a library may draw from with no line naming them."""
    return numpy_state(), random.getstate()


class Generators(list[tuple[Any, Any]]):
    """Generators, each with the state that it was first seen in."""

    def add(self, generator: Any) -> None:
        self.append((generator, _state(generator)))

    def drawn(self) -> bool:
        return any(_state(generator) != state for generator, state in self)
