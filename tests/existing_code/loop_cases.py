"""Small functions with Python's control flow. They are not in a test module, whose asserts pytest would rewrite."""

import collections
import dataclasses
import functools
import itertools
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import scipy.integrate

import funcgrad as fg

COMPILED, UNROLLED = [], {}
TABLE = [0.5, -1.5, 2.5, 0.25, 1.25, -0.75, 3.0, 1.0]


def compiled(f):
    COMPILED.append(f)
    return f


def unrolled(reason):
    return lambda f: UNROLLED.setdefault(f, reason) and f


@compiled
def ranges(x):
    s = 0
    for i in range(len(x) - 1, 0, -1):
        for j in range(i % 3, i, 2):
            s += x[i] * np.sin(x[j] + s)
    for i in range(1, 8, 1 + int(abs(x[0]) > 0.5)):
        s -= 0.1 * x[-i] * i
    return s + i


@compiled
def iterables(x):
    s = 0.0
    for k, (a, b, c) in enumerate(zip(x, reversed(x[1:]), TABLE, strict=False), start=2):
        s = 0.5 * s + k * a * b * c + TABLE[k - 1]
    for i, j in itertools.product(range(3), range(2, 5)):
        s += x[i] * x[j] ** 2
    for i, j in np.ndindex(2, 3):
        s += math.cos(x[i + j]) * j
    return s


@compiled
def exits(x):
    s = 0.0
    for i in range(8):
        if x[i] < -0.5:
            continue
        for j in range(8):
            if x[j] > x[i] + 0.4:
                break
            if s > 3:
                return s * x[j]
            s += x[i] * x[j]
        else:
            s += np.exp(x[i])
    return -s


@compiled
def newton(x):
    a, root = 2 + np.sum(x**2), 1.0
    while abs(step := (root * root - a) / (2 * root)) > 1e-13:
        root -= step
    return root


@compiled
def short_circuits(x):
    s, i = 0.0, 0
    while i < len(x) and (x[i] < 0.8 or not s):
        s += x[i] ** 2 if -0.5 < x[i] <= 0.5 else (x[i] > 0 and x[i]) or np.sin(x[i])
        i += 1
    return s


@compiled
def numbers(x):
    s = 0.0
    for v in x:
        k = int(3 * v) + math.floor(2 * v) - math.ceil(v) + round(v)
        s += min(v, 0.3, s + 1) * max([v, -0.2]) + abs(v) * k + x[k % 8] * bool(k)
    return s + max(x) - min(x) + sum(x)


@compiled
def generators(x):
    s = sum(a * b for a in x if a > 0 for b in x if b < a) + math.prod(1 + 0.1 * v for v in x)
    return s + max(v * v for v in x if v < 2) * any(v > 0.7 for v in x) + all(v < 0.7 for v in x) * x[0]


@compiled
def insertion_sort(x):
    a = x.copy()
    for i in range(1, len(a)):
        j = i
        while j > 0 and a[j - 1] > a[j]:
            a[j - 1], a[j] = a[j], a[j - 1]
            j -= 1
    return a @ np.arange(8) ** 2


@compiled
def views(x):
    m = np.outer(x, x[::-1])
    alias, column, flat = m, m[:, 1], m.ravel()
    for i in range(1, 8):
        row = m[i]
        for j in range(1, 8):
            row[j] += 0.1 * np.sin(alias[i - 1][j] + column[j] + m.T[j, i - 1])
        m[:, i] *= np.cos(m[i, 0])
        m[i, 1:3] = flat[i * 7] * m[i - 1, 2:4]
    return np.sum(alias**2) + column @ x


@compiled
def double_buffers(x):
    old, new = x.copy(), np.zeros(8)
    for _ in range(7):
        for i in range(8):
            new[i] = np.tanh(old[i - 1] + old[i] * x[i])
        old, new = new, old
    new[0] = 5.0
    return old @ x + new @ x


@compiled
def copies(x):
    best, now = x.copy(), x.copy()
    for i in range(8):
        before = now.copy()
        now[i] = now[i - 1] * before[i] + 0.3
        if now[i] > before[i]:
            best = now.copy()
        now[i - 2] += before[i]
    return best @ now


@compiled
def one_branch_rebinds_and_the_other_writes(x):
    y = 2 * x
    for i in range(8):
        if x[i] > 0:
            y = np.sin(y)
        else:
            y[i] *= x[i]
    return y @ x


class Tank:
    __slots__ = ("__level", "history")

    def __init__(self, level):
        self.__level, self.history = level, np.zeros(8)

    def fill(self, i, amount):
        self.__level += amount
        if self.__level > 0.5:
            self.__level *= 0.3
        self.history[i] = self.__level


class LeakyTank(Tank):
    def fill(self, i, amount):
        if amount > 0:
            super().fill(i, 0.9 * amount)
        else:
            super().fill(i, amount**2)


@compiled
def attributes(x):
    tank = LeakyTank(x[0])
    for i, v in enumerate(x):
        tank.fill(i, v)
    return tank.history @ x


class Point(NamedTuple):
    x: float
    y: float


@dataclasses.dataclass
class State:
    at: Point
    time: float = 0.0


@compiled
def containers(x):
    state, sums, pair = State(Point(0.0, 1.0)), {"a": 0.0, "n": 0}, [1.0, 0.0]
    for v in x:
        terms = [v]
        terms.append(state.at.y * v)
        state = State(Point(state.at.x + sum(terms), np.cos(state.at.x)), state.time + 1)
        if v > 0:
            sums["a"] += v * pair[0]
            sums["n"] += 1
            pair[0], pair[1] = pair[1], pair[0] * v
    return state.at.x * state.time + sums["a"] / (1 + sums["n"]) + pair[1]


@compiled
def closures(x):
    total, calls = 0.0, 0

    def add(v):
        nonlocal total, calls
        calls += 1
        total += v * calls

    for v in x:
        if v > 0:
            add(v * v)
    return total


@compiled
def first_step_sets_the_type(x):
    total, previous = 0, None
    for v in x:
        total = total + v * x
        if previous is not None:
            total += previous
        previous = np.sin(total)
    return np.sum(total)


@compiled
def set_in_one_branch(x):
    s = 0.0
    for i in range(8):
        if i > 0:
            s += last * x[i]  # noqa: F821
        if x[i] > 0:
            root = np.sqrt(x[i])
        last = x[i]  # noqa: F841
        if x[i] > 0:
            s += root
    return s


@compiled
def untaken_code_raises_nothing(x):
    s, n = 0.0, int(x[0] > 5)
    for _ in range(n):
        s += x[n + 100] + np.linalg.cholesky(-np.eye(2) * (1 + x[1] ** 2))[0, 0]
    for v in x:
        if v > 5:
            s += x[100] + 1 / 0
        s += v * v
    return s


@compiled
def unused_infinite_slopes(x):
    s = 0.0
    for i in range(8):
        for j in range(8):
            r = np.sqrt((x[i] - x[j]) ** 2)
            if i != j:
                s += r
    return s


@compiled
def flags(x):
    found, s = False, 0.0
    for v in x:
        if v > 0.6:
            found = True
        if found is True:
            s += v
    return s * (found + found)


@compiled
def plain_writes_in_a_branch(x):
    counts = np.zeros(2, int)
    for v in x:
        if v > 0:
            counts[0] += 1
        else:
            counts[1] = 7
    return counts @ x[:2]


@compiled
def only_within_a_handler_of_other_errors(x):
    try:
        s = 0.0
        for v in x:
            s += v * s + 1 if v > 0 else v
        return s
    except np.linalg.LinAlgError:
        return 0.0


@compiled
def membership(x):
    s, chosen = 0.0, np.array([1, 6])
    for i in range(8):
        if i in (0, 3) or i in chosen:
            s += x[i] ** 2
        if i not in range(1, 7, 2):
            s += (-1) ** i * x[i] * s / 2**i
    return s


def series(x):
    s, factorial = 0.0, 1
    for k in range(1, 30):
        factorial *= k
        s += x[k % 8] ** k / factorial
    return s


def negative_powers(x):
    s = 0.0
    for k in range(8):
        s += x[k] ** 2 * 10**-k
    return s


def partial_functions(x, n):
    s = 0.0
    for i in range(8):
        s += math.log(x[i]) + math.exp(x[i]) + 1 / (n - i)
    return s


def numpy_divides_by_zero(x):
    s, t = 1.0, 0.0
    for v in x:
        t += 1 / s
        s = v
    return t


@unrolled("item 0 of a list|item 1 of a list")
def growing_list(x):
    ys = []
    for v in x:
        ys.append(v * v if v > 0 else v)
    return np.array(ys) @ x


@unrolled("runs over a list")
def list_of_layers(x):
    for layer in [np.sin, np.cos, np.tanh, np.exp, np.sin, np.cos]:
        x = layer(x)
        if x[0] > 1.5:
            break
    return np.sum(x)


@unrolled("text")
def keys_from_the_index(x):
    weights, s = {f"w{i}": i for i in range(0, 8, 2)}, 0.0
    for i in range(8):
        s += weights.get(f"w{i}", -1) * x[i] ** 2
    return s


@unrolled("`y` is float64")
def growing_array(x):
    y = x[:1]
    for v in x:
        y = np.append(y, v * y[-1])
    return np.sum(y)


@unrolled("iterator")
def iterators(x):
    numbers, s = itertools.count(1), 0.0
    for v in x:
        s += v * v * next(numbers)
    return s


@unrolled("`try`")
def handler_of_bad_indices(x):
    s = 0.0
    try:
        for i in range(20):
            s += x[i] ** 2
    except IndexError:
        s *= 2
    return s


@unrolled("another name|same as one")
def alias_that_depends_on_the_step(x):
    a = np.sin(x)
    b = x * 1
    for i in range(8):
        a[i] += b[i - 1]
        b[i] *= 0.5 + a[i]
        b = a
    return a @ b


WORKSPACE = np.zeros(8)


@unrolled("plain array")
def plain_workspace(x):
    s = 0.0
    WORKSPACE[:] = 0
    for v in x:
        WORKSPACE[0] += 1
        s += WORKSPACE[0] * v * v
    return s


@unrolled("compiled")
def result_needed_as_a_key(x):
    s, n = 0.0, 0
    for v in x:
        s, n = s + v * v, n + 1
    return s * {"8": 2.0}[str(n)]


class Negative(Exception):
    pass


def checked(x):
    s = 0.0
    for i, v in enumerate(x):
        assert v < 10, f"entry {i} is {v:.1f}"
        if v < -10:
            raise Negative(i, v)
        s += v * v
    return s


def unused_bad_index(x, n):
    s = 0.0
    for i in range(n):
        _ = x[i]
        s += x[0]
    return s


def unset(x):
    for v in x:
        if v > 0:
            positive = v
    return positive


def changing_shape(x):
    y = x
    while y[0] < 100:
        y = np.concatenate([2 * y, y])
    return y[0]


def endless(x):
    s = 0.0
    while x[0] > 0:
        s = np.sin(s) * x[0] + 1
    return s


def long_unrolling(x):
    ys = []
    for i in range(200_000):
        ys.append(np.sin(x[i % 8]))
    return sum(ys)


def relaxation(u, sweeps):
    u = u.copy()
    for _ in range(sweeps):
        for i in range(1, len(u) - 1):
            if u[i] > 0:
                u[i] = 0.5 * np.sin(u[i - 1] + u[i + 1])
    return np.sum(u**2)


class Gauge:
    """Changes its state in methods that Python calls by itself."""

    def __init__(self):
        self.readings, self.parts, self.cells = 0, {"level": 0.0}, np.zeros(8)

    @property
    def level(self):
        self.readings += 1
        return self.parts["level"]

    @level.setter
    def level(self, value):
        self.parts["level"] = value

    @functools.cached_property
    def scale(self):
        return 0.5

    def __getitem__(self, i):
        return self.cells[i]

    def __setitem__(self, i, value):
        self.cells[i] = value


@compiled
def properties_and_operators(x):
    gauge, other = Gauge(), Gauge()
    for i in range(8):
        if x[i] > 0:
            gauge.level = gauge.level * other.scale + x[i]
        gauge[i] = gauge[i - 1] * x[i] + gauge.readings
    return gauge[7] * gauge.level


def grad_in_a_step(x):
    def energy(q):
        total = 0.0
        for i in range(7):
            if q[i] > q[i + 1]:
                total += (q[i] - q[i + 1]) ** 4
        return total

    def descend(q):
        return q - 0.01 * fg.grad(energy)(q)

    for _ in range(5):
        x = descend(x)
    return x @ x


@compiled
def tables_of_tuples(x):
    total, fixed = 0.0, {1: "left", 5: "right"}
    for i, j, stiffness in [(0, 1, 2), (1, 2, 0.5), (2, 3, 1), (3, 7, 1.5), (5, 0, 3), (6, 4, 1)]:
        if i not in fixed and x[i] > x[j]:
            total += stiffness * (x[i] - x[j]) ** 2
    return total


@compiled
def counting_until_close(x):
    total = 1.0
    for k in itertools.count(1, 2):
        before, total = total, total + (x[0] / 2) ** k
        if math.isclose(before, total, rel_tol=1e-14):
            break
    return total


@unrolled("item 1 of a list")
def appending_in_both_branches(x):
    parts = []
    for value in x:
        if value > 0:
            parts.append(value)
        else:
            parts.append(-2 * value)
    return np.array(parts) @ x


@unrolled("item 1 of a list")
def appending_through_a_partial(x):
    seen, total = [], 0.0
    note = functools.partial(seen.append, 1.0)
    for value in x:
        note()
        total += len(seen) * value
    return total


@compiled
def counter_updates(x):
    counts, total = collections.Counter(), 0.0
    for value in x:
        counts.update(["steps"])
        total += counts["steps"] * value
    return total


@unrolled("order of a dict")
def rotating_a_dict(x):
    queue, total = collections.OrderedDict(a=1.0, b=2.0, c=4.0), 0.0
    for value in x:
        first, *_ = queue
        queue.move_to_end(first)
        total += value * queue[first]
    return total


@unrolled("iterator `phases`")
def an_iterator_in_an_attribute(x):
    gauge, total = Gauge(), 0.0
    gauge.phases = itertools.cycle([1.0, 2.0, 3.0])
    for value in x:
        a, b = itertools.islice(gauge.phases, 2)
        total += a * value + b
    return total


@unrolled("step`, whose effects")
def a_scipy_stepper(x):
    solver, total = scipy.integrate.RK45(lambda t, y: -y, 0, np.ones(1), 100.0), 0.0
    for value in x:
        solver.step()
        total += value * solver.t
    return total


@unrolled("changes a list")
def swapping_lists(x):
    a, b = [0.0, 1.0], [1.0, 2.0]
    for value in x:
        a[0] += value * b[0]
        a, b = b, a
    return a[0] * b[0]


@unrolled("integer")
def an_index_that_becomes_a_float(x):
    n, total = 7, 0.0
    for i in range(6):
        total += x[n] if i == 0 else n * x[i]
        n = n / 2
    return total


@unrolled("as_integer_ratio")
def a_method_that_only_plain_numbers_have(x):
    t = total = 0.0
    while t < 1:
        t += 0.125
        total += np.sin(x[0] * t)
    return total * Fraction(t).numerator


def checkpointed_steps(x):
    def smooth(u):
        v = u.copy()
        for i in range(1, 7):
            v[i] = u[i] + 0.1 * (u[i - 1] - u[i + 1]) ** 2
        return v

    for _ in range(6):
        x = fg.checkpoint(smooth)(x)
    return x @ x


def the_same_for_every_example(x):
    weights, total = np.ones(3), 0.0
    for value in x:
        weights *= 1.5
        total += value * weights[0]
    return total + weights[1]


def powers(x, exponent):
    total = 0.0
    for i in range(8):
        total += abs((i - 3.0) ** exponent) * x[i]
    return total
