"""Operations on device arrays against NumPy's values, and against the derivatives that the host's tests verify."""

import numpy as np
import pytest
import scipy.special
from hypothesis import HealthCheck, Phase, given, settings

import funcgrad as fg
from funcgrad.numpy.arrays.operands import operand
from tests.samples import SAMPLES

# CuPy has only some of SciPy's functions, and no `spacing` or `bitwise_count`. The last three compute on the host.
LEFT_OUT = "special_", "spacing", "bitwise_count", "sinc_derivative", "modified_bessel", "random."
ON_DEVICE = [
    sample
    for sample in SAMPLES
    if ((p := fg.registry[sample.name]).pointwise or p.nests or p.on_device) and not sample.name.startswith(LEFT_OUT)
]


def derivatives(f, *args):
    """The value, a pullback, a pushforward and a batch of `f`, in its float arguments."""
    floats = {i: x for i, x in enumerate(args) if x.dtype.kind in "fc"}

    def of_floats(floats):
        return f(*(floats[i] if i in floats else operand(x) for i, x in enumerate(args)))

    out, pullback = fg.vjp(of_floats, floats)
    batch = fg.vmap(f)(*(np.stack([x, x]) for x in args))
    return out, pullback(out), fg.jvp(of_floats, (floats,), (floats,)), batch


@pytest.mark.parametrize("sample", ON_DEVICE, ids=lambda sample: sample.name)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_primitive(device, sample, dtype):
    @settings(max_examples=2, phases=[Phase.generate], suppress_health_check=[HealthCheck.function_scoped_fixture])
    @given(sample.arguments(dtype))
    def check(args):
        args = [*map(np.asarray, args)]
        value = fg.tree.leaves(fg.jit(sample.function)(*device.put(args)))
        device.assert_matches(value, fg.tree.leaves(sample.reference(*args)))
        if any(x.dtype.kind == "f" for x in args) and all(x.dtype.kind == "f" for x in value):
            device.assert_same_as_host(lambda *args: derivatives(sample.function, *args), *args)

    with np.errstate(all="ignore"):
        check()


def filled_in_a_loop(x):
    out = np.zeros_like(x, shape=(600, 4))
    for i in range(3):
        out[i] = x[i] * out[i - 1] + 1
        out[i, 1:] += x[i, :-1]
    return out


def repeated_writes(x):
    x[[0, 2, 0]] = x**2
    np.add.at(x, ([1, 1], [0, 0]), x[2, :2])
    return x


PROGRAMS = {
    "weak scalars": lambda x: 2.0 * x / 3 - 1 + x**2 + 2**x,
    "reductions": lambda x: np.mean(x, 0) + np.var(x) + np.std(x, 1)[0] + x.max(0) + np.min(x) + np.prod(x, 0),
    "norms": lambda x: np.linalg.norm(x, axis=1) / np.linalg.norm(x),
    "products": lambda x: np.einsum("ij,kj->ik", x, x) @ x @ x[0] + np.dot(x[0], x[1]) + np.outer(x[0], x[1]).trace(),
    "shapes": lambda x: np.concatenate([x.T.ravel(), np.tile(x, 2)[0], np.roll(x, 1)[0], np.stack([x, x])[1, ::-1, 0]]),
    "gathers": lambda x: x[[0, 0, 2], 1:] * x[np.argmax(x[:, 0]), :3] + np.take_along_axis(x, np.argsort(x), 1)[:, 1:],
    "a mask": lambda x: x[x > 0] ** 2,
    "a guarded root": lambda x: np.where(x > 0, np.sqrt(x), 0) + np.clip(x, -0.5, 0.5) + np.maximum(x, 0),
    "a branch": lambda x: np.sin(x) if x.sum() > 0 else np.cos(x),
    "complex": lambda x: np.abs((x * (1 + 2j))[[0, 0, 1]] + 1j),
    "sorting": lambda x: np.cumsum(np.sort(x), 1),
    "built-in tables": lambda x: (
        np.diag(x[0]) + np.linspace(x[1], x[2], 4) + np.cumulative_sum(x, axis=0, include_initial=True)
    ),
    "filling": filled_in_a_loop,
    "repeated writes": repeated_writes,
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_program(device, draw, program):
    x = draw(3, 4)
    gradient = fg.grad(lambda x: np.sum(np.sin(program(x))))
    with np.errstate(invalid="ignore"):
        device.assert_matches(fg.vjp(program, device.put(x))[0], program(x.copy()))
        device.assert_same_as_host(gradient, x)
        device.assert_same_as_host(lambda x: fg.jvp(gradient, (x,), (x,)), x)


@pytest.mark.parametrize("columns", [3, 400])
def test_indices_on_several_axes_may_repeat_and_be_negative(device, columns):
    rows, places, values = np.array([[-2], [1], [-1]]), np.array([0, -1, columns - 1]), np.arange(9.0).reshape(3, 3)

    def f(x, values):
        x, y = x.T + 1, x.T + 1
        np.add.at(x, (rows, places), values)
        y[rows, places] = values
        return x, y

    args = np.zeros((columns, 2)), values
    device.assert_matches(fg.vjp(f, *device.put(args))[0], f(*args))


@pytest.mark.parametrize("position", [3, -4])
@pytest.mark.parametrize("transform", [fg.grad, fg.jit])
def test_an_index_out_of_range_raises(device, transform, position):
    def write(x, i):
        x[i] = 0
        return x.sum()

    for f in (lambda x, i: x[i].sum(), write):
        with pytest.raises(IndexError, match=f"index {position} is out of bounds for axis 0 with size 3"):
            transform(f)(*device.put((np.ones(3), np.array([0, position]))))


def test_floored_division_is_numpys(device, draw):
    numbers = np.array([1, -1, 0.1, -0.1, 0.3, 6, 0, np.inf, -np.inf, np.nan], draw().dtype)
    with np.errstate(all="ignore"):
        device.assert_matches(
            fg.jit(np.divmod)(*device.put((numbers[:, None], numbers))), np.divmod(numbers[:, None], numbers)
        )


def test_a_reduction_acts_as_a_scalar(device):
    def f(x):
        total = alias = x.sum()
        total += 1
        return total * alias

    device.assert_matches(fg.value_and_grad(f)(device.put(np.ones(2))), (6.0, np.full(2, 5.0)))


def test_an_operation_that_has_no_device_rule_is_refused(device):
    with pytest.raises(fg.errors.TracingError, match="cholesky does not run on device arrays"):
        fg.grad(lambda a: np.linalg.cholesky(a).sum())(device.put(np.eye(2)))


def test_slopes_that_take_another_formula_on_the_device(device):
    def f(x):
        s = scipy.special
        gammas = s.betaln(x, 2) + s.beta(x, x) + s.poch(x, 1.5) + s.rgamma(x) + s.gammainc(2, x) + s.betainc(2, 3, x)
        return np.sum(gammas + s.i0e(x) + 1e3 * s.k0e(1000 * x) + s.k1e(x) + s.erfcx(x) + s.xlogy(x, x))

    device.assert_same_as_host(fg.grad(f), np.array([0.2, 0.7]))


def test_a_special_function_that_the_device_has(device, draw):
    x = draw(4)
    gradient = fg.grad(lambda x: scipy.special.erf(x).sum())(device.put(x))
    device.assert_matches(gradient, 2 / np.pi**0.5 * np.exp(-x * x))


LACKING = {
    "jv": lambda x: scipy.special.jv(2, x),
    "kve": lambda x: scipy.special.kve(0.5, x),
    "erf": lambda x: scipy.special.erf(1j * x).imag,
    "zeta": scipy.special.psi,  # for its slope
    "spacing": np.spacing,
}


@pytest.mark.parametrize("name", LACKING)
def test_a_function_that_the_device_lacks_is_named(device, name):
    with pytest.raises(fg.errors.TracingError, match=f"^{name} does not run on device arrays.*to the host"):
        fg.grad(lambda x: LACKING[name](x).sum())(device.put(np.ones(2)))


def test_only_float32_subnormals_count_as_zero(device):
    for dtype, expected in (np.float32, 0), (np.float64, 1):
        x = np.array([np.finfo(dtype).smallest_normal / 4], dtype)
        device.assert_matches(fg.jit(np.sign)(device.put(x)), np.array([expected], dtype))
