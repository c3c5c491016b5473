"""`adapt` reaches the Python that runs where the source shows no call. Each case needs it, for `math` or a write."""

import contextlib
import dataclasses
import functools
import math
import operator

import attrs
import numpy as np
import pytest
import xxhash
from numpy.testing import assert_allclose, assert_array_equal

import funcgrad as fg

X = np.array([0.7, 1.3])


class Vector:
    def __init__(self, a, b):
        self.entries = np.array([a, b])

    def __add__(self, other):
        return Vector(*(self.entries + other.entries)) if isinstance(other, Vector) else NotImplemented

    def __radd__(self, zero):
        return Vector(*(self.entries + zero))

    def __mul__(self, scale):
        return Vector(*(self.entries * scale))

    __rmul__ = __mul__

    def __itruediv__(self, scale):
        self.entries = np.array([x / scale for x in self.entries])
        return self

    def __neg__(self):
        return self * -1

    def __abs__(self):
        return math.hypot(*self.entries)

    def __float__(self):
        return float(self.entries[0])

    def __lt__(self, other):
        return float(self) < float(other)

    def __getitem__(self, i):
        return math.exp(self.entries[i])

    def __setitem__(self, i, value):
        self.entries[i] = math.log(value)

    def __iter__(self):
        yield from (math.sin(x) for x in self.entries)


class Turned(Vector):
    def __radd__(self, other):
        return Vector(*self.entries[::-1]) * math.exp(other.entries[0])


class Logarithm:
    def __get__(self, instance, owner):
        return math.exp(instance.stored)

    def __set__(self, instance, value):
        instance.stored = math.log(value)


class Disc:
    positive = Logarithm()

    def __init__(self, radius):
        self.radius = radius

    @property
    def area(self):
        return math.pi * math.pow(self.radius, 2)

    @area.setter
    def area(self, value):
        self.radius = math.sqrt(value / math.pi)

    @functools.cached_property
    def corner(self):
        return np.array([self.radius, math.exp(self.radius)])

    @functools.cache  # noqa: B019
    def moment(self, n):
        return math.pow(self.radius, n)

    def __getattr__(self, name):
        return getattr(math, name)(self.radius)


class Ring(Disc):
    @property
    def area(self):
        return super().area - math.log(self.radius)


class Checked:
    def __setattr__(self, name, value):
        object.__setattr__(self, name, float(value))


class Pair(tuple):
    __slots__ = ()

    def __new__(cls, x):
        return super().__new__(cls, (math.sin(x), math.cos(x)))


class Squaring(type):
    def __call__(cls, x):
        return super().__call__(math.pow(x, 2))


class Growth(metaclass=Squaring):
    def __init__(self, rate):
        self.factor = math.exp(rate)


@dataclasses.dataclass
class Spring:
    stiffness: float
    mass: dataclasses.InitVar[float] = 2.0
    path: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2))

    def __post_init__(self, mass):
        self.path[1] = math.sqrt(self.stiffness / mass)


@dataclasses.dataclass(frozen=True, slots=True)
class Angle:
    radians: float

    def __post_init__(self):
        object.__setattr__(self, "radians", math.atan(self.radians))


@attrs.define
class Rate:
    value: float

    def __attrs_post_init__(self):
        self.value = math.exp(self.value)


@functools.cache
def chebyshev(n, x):
    return math.pow(x, n) if n < 2 else 2 * x * chebyshev(n - 1, x) - chebyshev(n - 2, x)


@functools.singledispatch
def dispatched(x):
    return math.sin(x)


@np.errstate(all="ignore")
def quiet(x):
    return math.cos(x)


@contextlib.contextmanager
def nothing():
    yield


@nothing()
def in_context(x):
    return math.tan(x)


@fg.jit
def jitted(x):
    return math.exp(x)


batched = fg.vmap(lambda x: math.log(x))


def updates(x):
    v, disc, checked = Vector(x[0], 2.0), Disc(1.0), Checked()
    v /= x[1]
    v[1] = x[0]
    disc.area = x[1]
    disc.area += x[0]
    disc.positive = x[0]
    disc.where = v
    disc.where += v
    checked.value = x[1]
    return disc.where[0] * v[1] + disc.radius * disc.positive * checked.value


def in_a_loop(x):
    disc, total = Disc(x[0]), 0.0
    for _ in range(20):
        disc.area = disc.area * 0.9 + x[1]
        total += abs(Vector(disc.radius, 1.0) * x[0])
    return total


CASES = {
    "operators": lambda x: abs(-(Vector(x[0], 1.0) * x[1] + x[0] * Vector(1.0, x[1]))),
    "a subclass's reflected operator comes first": lambda x: abs(Vector(x[0], 1.0) + Turned(x[1], 2.0)),
    "built-ins": lambda x: float(sum([Vector(*x), Vector(1.0, x[0])])) * abs(sum(Vector(a, a) for a in x)),
    "operator": lambda x: abs(functools.reduce(operator.add, [Vector(*x), Vector(*x)])),
    "comparison": lambda x: x[0] * x[1] if Vector(*x) < Vector(2.0, 0.0) else x[0],
    "key": lambda x: max(x[0], x[1], key=lambda a: math.sin(a)) * sorted([x[0], x[1]], key=math.cos)[0],
    "items": lambda x: Vector(*x)[0] * math.prod([a * 2 for a in Vector(*x)]),
    "properties": lambda x: Ring(x[0]).area * Disc(x[1]).corner[1] * Disc(x[0]).tanh * getattr(Disc(x[1]), "area"),  # noqa: B009
    "updates": updates,
    "in a loop": in_a_loop,
    "constructors": lambda x: Pair(x[0])[1] * Growth(x[1]).factor,
    "records": lambda x: Spring(x[0]).path.sum() * Angle(x[1]).radians * Rate(x[0]).value,
    "caches": lambda x: chebyshev(40, x[0]) + Disc(x[1]).moment(3),
    "wrappers": lambda x: dispatched(x[0]) * quiet(x[1]) * in_context(x[0]),
    "array API": lambda x: (xp := x.__array_namespace__()).sum(xp.asarray([x[0], xp.exp(x[1])])),
}
MODES = [fg.grad, fg.jacfwd, lambda f: fg.jit(fg.grad(f))]


def differences(f, x):
    return [(f(x + step) - f(x - step)) / 2e-6 for step in 1e-6 * np.eye(len(x))]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CASES)
def test_hidden_calls_are_followed(name, mode):
    assert_allclose(mode(fg.adapt(CASES[name]))(X), differences(CASES[name], X), rtol=1e-6)


def test_functions_that_were_transformed_elsewhere_are_followed():
    slope = fg.grad(fg.adapt(lambda x: jitted(x[0]) + batched(x).sum()))(X)
    assert_allclose(slope, 1 / X + [math.exp(X[0]), 0])


def test_pythons_errors_stay():
    with pytest.raises(TypeError, match="unsupported operand"):
        fg.adapt(lambda: Vector(1, 2) + "a")()
    with pytest.raises(AttributeError, match="has no attribute 'missing'"):
        fg.adapt(lambda: Disc(1).missing)()


class Workspace:
    def __init__(self):
        self.state, self.gain, self.tables = np.ones(3), np.eye(2), {"rows": [np.zeros(2)]}

    def loss(self, x):
        self.state[1:] = x**2
        self.state[0] += x[0]
        self.gain *= x[1]
        self.tables["rows"][0][1] = x[0]
        return self.state.prod() + self.gain.sum() * self.tables["rows"][0].sum()


@pytest.mark.parametrize("mode", MODES)
def test_an_older_objects_arrays_take_traced_writes_and_are_left_as_they_were(mode):
    model = Workspace()
    fg.jit(lambda x: model.state * model.gain.sum() * x)(1.0)  # another function watches them
    gradient = mode(fg.adapt(model.loss))
    for x in X, 2 * X:
        assert_allclose(gradient(x), differences(lambda x: Workspace().loss(x), x), rtol=1e-6)
    assert type(model.state) is type(model.gain) is type(model.tables["rows"][0]) is np.ndarray
    assert_array_equal(model.state, 1)
    assert_array_equal(model.gain, np.eye(2))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("share", [lambda x: x, lambda x: x[1:]])
def test_a_write_that_an_alias_would_miss_is_refused(mode, share):
    model = Workspace()
    model.alias = share(model.state)
    with pytest.raises(fg.errors.TracingError, match=r"write into self\.state"):
        mode(fg.adapt(model.loss))(X)


def test_a_loops_body_cannot_write_into_an_older_objects_array():
    model = Workspace()
    with pytest.raises(fg.errors.TracingError):
        fg.scan(fg.adapt(lambda total, x: (total + model.loss(x), None)), 0.0, np.array([X, X]))


def test_jit_sees_a_change_behind_a_property():
    disc = Disc(1.0)
    f = fg.jit(fg.adapt(lambda x: x * disc.area))
    assert f(1.0) == math.pi
    disc.radius = 2.0
    assert f(1.0) == 4 * math.pi


@pytest.mark.parametrize("mode", MODES)
def test_a_write_into_the_result_of_plain_arithmetic(mode):
    def f(x, identity=np.eye(2)):  # noqa: B008
        halves = identity / 2
        halves[0, :] += x
        return np.sum(halves**2)

    assert_allclose(mode(fg.adapt(f))(X), 2 * X + [1, 0])


def test_a_wrapper_without_source_leads_on_to_the_function():
    namespace = {"inner": lambda x: math.sin(x)}
    exec("def outer(x): return inner(x)", namespace)
    assert_allclose(fg.grad(fg.adapt(namespace["outer"]))(0.5), math.cos(0.5))


def test_compiled_code_that_wants_memory_is_named():
    with pytest.raises(fg.errors.TracingError, match=r"xxh32_intdigest is compiled .* fg\.primitive"):
        fg.grad(fg.adapt(lambda x: xxhash.xxh32_intdigest(x) * x.sum()))(X)


def test_a_masked_array_with_nothing_masked_is_data():
    with pytest.warns(fg.errors.FuncgradWarning, match="nothing masked"):
        assert_allclose(
            fg.grad(fg.adapt(lambda x: np.dot(np.ma.array([2.0, 3.0]) - x, np.ma.array([2.0, 3.0]))))(X), [-2, -3]
        )
