"""Writes `funcgrad/ops/approximations/tables.py`. Run it as `python -m tests.scipy_code.fit_tables`.

Each function is interpolated at Chebyshev's nodes, and its series is cut where the rest is lost in rounding.
"""

import textwrap
from pathlib import Path

import mpmath as mp
import numpy as np

NODES = 56
PATH = Path(__file__).parents[2] / "funcgrad/ops/approximations/tables.py"
HEADER = '''"""Polynomials, each as its interval and its coefficients in a variable that runs from -1 to 1 over that.

`tests/scipy_code/fit_tables.py` writes this file, and defines the function that each one fits.
"""

# fmt: off
'''


def fit(f, low, high, bits):
    angles = [mp.pi * (k + 0.5) / NODES for k in range(NODES)]
    values = [f(low + (high - low) * (1 + mp.cos(a)) / 2) for a in angles]
    series = [mp.fdot(values, [mp.cos(n * a) for a in angles]) * (2 if n else 1) / NODES for n in range(NODES)]
    kept = next(n for n in range(NODES - 4) if mp.fsum(series[n:], absolute=True) < min(map(abs, values)) / 2**bits)
    return [float(c) for c in np.polynomial.chebyshev.cheb2poly(np.array(series[:kept], object))]


def stirling(z):
    x = z**-0.5
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


def erfcx(r):
    x = 1 / r - 4
    return mp.exp(x * x) * mp.erfc(x) / r


def erfinv(w):
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def hankel(order, r):
    """The slowly varying factor P + iQ of Hankel's function at 1 / r."""
    x = 1 / r
    return mp.hankel1(order, x) * mp.sqrt(mp.pi * x / 2) * mp.expj(mp.pi * (2 * order + 1) / 4 - x)


def bessel(n):
    def k_less_logarithm(z):
        x = mp.sqrt(z)
        return (mp.besselk(n, x) + (-1) ** n * mp.log(x) * mp.besseli(n, x)) * x**n

    return {
        f"I{n}_FAR": (lambda r: mp.besseli(n, 1 / r) * mp.exp(-1 / r) / mp.sqrt(r), 0, 1 / 8),
        f"K{n}_NEAR": (k_less_logarithm, 0, 1),
        f"K{n}_FAR": (lambda r: mp.besselk(n, 1 / r) * mp.exp(1 / r) / mp.sqrt(r), 0, 1),
        f"J{n}_NEAR": (lambda z: mp.besselj(n, mp.sqrt(z)) / mp.sqrt(z) ** n, 0, 25),
        f"J{n}_IN_PHASE": (lambda z: hankel(n, mp.sqrt(z)).real, 0, 1 / 25),
        f"J{n}_QUADRATURE": (lambda z: hankel(n, mp.sqrt(z)).imag / mp.sqrt(z), 0, 1 / 25),
    }


def listed(numbers):
    text = " ".join(f"{float(number)}," for number in numbers)
    return f"(\n{textwrap.indent(textwrap.fill(text, 116), '    ')}\n)\n"


def tables():
    root = mp.findroot(mp.digamma, 1.46)
    erfs = {"ERF": (lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z), 0, 1), "ERFCX": (erfcx, 0, 1 / 4)}
    doubles = {
        "GAMMALN": (lambda t: mp.loggamma(1 + t) / (t * (t - 1)), 0, 1),
        "STIRLING": (stirling, 0, 1 / 64),
        "PSI": (lambda t: mp.digamma(1 + t) / (1 + t - root), 0, 1),
        "PSI_FAR": (lambda z: (-mp.log(z) / 2 - mp.sqrt(z) / 2 - mp.digamma(z**-0.5)) / z, 0, 1 / 64),
        **erfs,
        "ERFINV": (erfinv, 0, 6.25),
        "ERFINV_TAIL": (lambda v: erfinv(v * v), 2.5, 6.5),
        **bessel(0),
        **bessel(1),
    }
    for suffix, bits, group in ("", 54, doubles), ("_SINGLE", 25, erfs):
        for name, (f, low, high) in group.items():
            yield f"{name}{suffix} = {low}, {high}, {listed(fit(f, low, high, bits))}"
    yield f"PSI_ROOT = {float(root - 1)}, {float(root - 1 - float(root - 1))}  # less 1, as a sum\n"
    yield "# B(n) / n! for n = 2, 4, ...\n"
    yield f"BERNOULLI = {listed(mp.bernoulli(n) / mp.factorial(n) for n in range(2, 26, 2))}"


if __name__ == "__main__":
    with mp.workdps(50):
        PATH.write_text(HEADER + "".join(tables()) + "# fmt: on\n")
