"""The No-U-Turn Sampler on the eight schools, in plain Python loops. Each chain has a key, and `vmap` runs them all.

The model and its data are from Rubin (1981). The sampler is Hoffman and Gelman's (2014), with multinomial sampling
along the trajectory.
"""

from typing import NamedTuple

import numpy as np

import funcgrad as fg
from funcgrad import random

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
CHAINS, WARMUP, DRAWS, MAX_DEPTH = 4, 500, 2000, 8


def parameters(q):
    """The mean effect, its spread among schools, and each school's effect, from coordinates of about unit scale."""
    mean, spread = 5 * q[0], np.exp(q[1])
    return mean, spread, mean + spread * q[2:]


def log_density(q):
    """The priors are mean ~ Normal(0, 5), spread ~ HalfCauchy(5) and effects ~ Normal(mean, spread)."""
    _, spread, effects = parameters(q)
    prior = -(q[0] ** 2 + np.sum(q[2:] ** 2)) / 2 - np.log1p((spread / 5) ** 2) + q[1]
    return prior - np.sum(((EFFECTS - effects) / ERRORS) ** 2) / 2


density_and_force = fg.value_and_grad(log_density)


class Point(NamedTuple):
    position: np.ndarray
    momentum: np.ndarray
    force: np.ndarray
    energy: float


def leapfrog(point, step):
    momentum = point.momentum + step / 2 * point.force
    position = point.position + step * momentum
    density, force = density_and_force(position)
    momentum = momentum + step / 2 * force
    return Point(position, momentum, force, momentum @ momentum / 2 - density)


def turns_back(first, last, total):
    """Whether a stretch makes a U-turn, given the momenta at its ends and the sum of all of them."""
    return first @ total <= 0 or last @ total <= 0


def extend(key, point, step, depth, energy):
    """Take `2**depth` steps, and pick one of their points. It fails if they diverge, or if any subtree turns back."""
    proposal, weight, total, acceptance = point.position, 0.0, np.zeros(len(point.position)), 0.0
    firsts, sums = np.zeros((2, MAX_DEPTH + 1, len(total)))  # the momentum and its sum where each size of subtree began
    failed, steps = False, 0
    while steps < 2**depth and not failed:
        point = leapfrog(point, step)
        failed = not point.energy - energy < 1000
        share = 0.0 if failed else np.exp(energy - point.energy)
        weight, acceptance = weight + share, acceptance + min(share, 1.0)
        if random.uniform(random.fold_in(key, steps)) * weight < share:
            proposal = point.position
        for level in range(1, depth + 1):
            if steps % 2**level == 0:
                firsts[level], sums[level] = point.momentum, total
            elif (steps + 1) % 2**level == 0:
                failed = failed or turns_back(firsts[level], point.momentum, total + point.momentum - sums[level])
        total, steps = total + point.momentum, steps + 1
    return point, proposal, weight, total, failed, acceptance / steps


def transition(key, position, step):
    """The next position, and the mean chance of acceptance in the last doubling."""
    key, subkey = random.split(key)
    momentum = random.normal(subkey, position.shape)
    density, force = density_and_force(position)
    left = right = start = Point(position, momentum, force, momentum @ momentum / 2 - density)
    weight, total, acceptance = 1.0, momentum, 0.0
    for depth in range(MAX_DEPTH):
        key, direction_key, tree_key, choice_key = random.split(key, 4)
        forward = random.bernoulli(direction_key)
        end, proposal, new_weight, new_total, failed, acceptance = extend(
            tree_key, right if forward else left, step if forward else -step, depth, start.energy
        )
        if failed:
            break
        if random.uniform(choice_key) * weight < new_weight:
            position = proposal
        left, right = (left, end) if forward else (end, right)
        weight, total = weight + new_weight, total + new_total
        if turns_back(left.momentum, right.momentum, total):
            break
    return position, acceptance


def chain(key):
    """Draws of the mean, the spread and the first school's effect. The warm-up tunes the step size."""
    key, subkey = random.split(key)
    position, step, draws = random.uniform(subkey, (10,), minval=-2, maxval=2), 0.1, np.zeros((DRAWS, 3))
    for i in range(WARMUP + DRAWS):
        position, acceptance = transition(random.fold_in(key, i), position, step)
        if i < WARMUP:
            step *= np.exp((acceptance - 0.85) / np.sqrt(i + 1))
        else:
            mean, spread, effects = parameters(position)
            draws[i - WARMUP] = mean, spread, effects[0]
    return draws


def main():
    draws = fg.jit(fg.vmap(fg.adapt(chain)))(random.split(random.key(0), CHAINS))
    r_hats = np.sqrt(1 + draws.mean(1).var(0, ddof=1) / draws.var(1).mean(0))
    for name, x, r_hat in zip(("mean", "spread", "first school"), draws.T, r_hats, strict=True):
        print(f"{name}: {x.mean():.2f} {x.std():.2f} {r_hat:.3f}")
    print(f"(posterior mean, standard deviation and R-hat, from {CHAINS} chains of {DRAWS} draws)")


if __name__ == "__main__":
    main()
