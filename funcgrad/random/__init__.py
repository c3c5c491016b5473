"""Random numbers as pure functions of a key, so that they work under every transform and in every loop."""

from funcgrad.random.continuous import (
    beta,
    dirichlet,
    exponential,
    gamma,
    multivariate_normal,
    normal,
    t,
    truncated_normal,
    uniform,
)
from funcgrad.random.discrete import bernoulli, categorical, choice, permutation, poisson, randint
from funcgrad.random.keys import bits, fold_in, key, split

__all__ = [
    "bernoulli", "beta", "bits", "categorical", "choice", "dirichlet", "exponential", "fold_in", "gamma", "key",
    "multivariate_normal", "normal", "permutation", "poisson", "randint", "split", "t", "truncated_normal", "uniform",
]  # fmt: skip
