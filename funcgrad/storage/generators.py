"""A NumPy `Generator` as JSON text: where its stream stands, and the seeds that `spawn` will use."""

import json

import numpy as np

from funcgrad.core.errors import ArgumentError

_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_LARGEST_POOL = 1024  # mixing a pool takes quadratic time; NumPy's default is 4


def to_text(rng: "np.random.Generator") -> str:
    stream, seeds = rng.bit_generator.state, rng.bit_generator.seed_seq
    if stream["bit_generator"] not in _BIT_GENERATORS:
        raise ArgumentError(f"save: a {stream['bit_generator']} cannot be saved. Use one of {_BIT_GENERATORS}.")
    return json.dumps({"stream": stream, "seeds": getattr(seeds, "state", None)}, default=lambda x: x.tolist())


def from_text(text: str) -> "np.random.Generator":
    try:
        saved = json.loads(text)
        stream, seeds = saved["stream"], saved["seeds"] or {"entropy": 0, "pool_size": 4}
        # NumPy would use the two positions as indices without checking them.
        positions_fit = 0 <= stream["state"].get("pos", 0) <= 624 and 0 <= stream.get("buffer_pos", 0) <= 4
        if stream["bit_generator"] not in _BIT_GENERATORS or seeds["pool_size"] > _LARGEST_POOL or not positions_fit:
            raise ValueError("no generator of NumPy's has such a state")
        bits = getattr(np.random, stream["bit_generator"])(np.random.SeedSequence(**seeds))
        bits.state = stream
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise ValueError(f"a Generator's state is damaged ({error!r:.200})") from None
    return np.random.Generator(bits)
