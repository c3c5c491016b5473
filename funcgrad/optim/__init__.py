"""Optimisers, as pairs of pure functions that every transform can follow."""

from funcgrad.optim.adaptive import adam, adamw
from funcgrad.optim.clipping import clip_by_global_norm
from funcgrad.optim.descent import sgd
from funcgrad.optim.schedules import cosine_decay, warmup
from funcgrad.optim.updates import Optimizer, apply_updates, chain

__all__ = [
    "Optimizer", "adam", "adamw", "apply_updates", "chain", "clip_by_global_norm", "cosine_decay", "sgd", "warmup",
]  # fmt: skip
