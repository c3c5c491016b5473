"""How many digits of NIST's certified standard deviations the Jacobians give.

    nist.py FOLDER

FOLDER holds the .dat files of NIST's Statistical Reference Datasets for nonlinear regression.
"""

import re
import sys
from pathlib import Path

import numpy as np

import funcgrad as fg


def rise(b, x):
    return b[0] * (1 - np.exp(-b[1] * x))


def chwirut(b, x):
    return np.exp(-b[0] * x) / (b[1] + b[2] * x)


def decays(b, x):
    return sum(b[i] * np.exp(-b[i + 1] * x) for i in (0, 2, 4))


def peaks(b, x):
    return b[0] * np.exp(-b[1] * x) + sum(b[i] * np.exp(-((x - b[i + 1]) ** 2) / b[i + 2] ** 2) for i in (2, 5))


def rational(b, x):
    degree = len(b) // 2
    return sum(b[i] * x**i for i in range(degree + 1)) / (1 + sum(b[degree + i] * x**i for i in range(1, degree + 1)))


def enso(b, x):
    waves = ((12, b[1], b[2]), b[3:6], b[6:9])
    return b[0] + sum(c * np.cos(2 * np.pi * x / period) + s * np.sin(2 * np.pi * x / period) for period, c, s in waves)


MODELS = {
    **dict.fromkeys(["BoxBOD", "Misra1a"], rise),
    **dict.fromkeys(["Chwirut1", "Chwirut2"], chwirut),
    **dict.fromkeys(["Lanczos1", "Lanczos2", "Lanczos3"], decays),
    **dict.fromkeys(["Gauss1", "Gauss2", "Gauss3"], peaks),
    **dict.fromkeys(["Hahn1", "Kirby2", "Thurber"], rational),
    "ENSO": enso,
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "Eckerle4": lambda b, x: b[0] / b[1] * np.exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * np.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * np.exp(-x * b[3]) + b[2] * np.exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x, z: b[0] - b[1] * x * np.exp(-b[2] * z),
    "Rat42": lambda b, x: b[0] / (1 + np.exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + np.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - np.arctan(b[2] / (x - b[3])) / np.pi,
}


def digits(path, jacobian):
    text = path.read_text()
    certified, deviations = np.array(re.findall(r"b\d+ *= *\S+ +\S+ +(\S+) +(\S+)", text), float).T
    spread = float(re.search(r"Residual Standard Deviation: *(\S+)", text)[1])
    _, *predictors = np.loadtxt(text.splitlines()[60:]).T
    triangle = np.linalg.qr(jacobian(MODELS[path.stem])(certified, *predictors), "r")
    found = spread * np.linalg.norm(np.linalg.inv(triangle), axis=1)
    return -np.log10(np.abs(found / deviations - 1).max())


if __name__ == "__main__":
    for jacobian in (fg.jacfwd, fg.jacrev):
        worst, name = min((digits(Path(sys.argv[1], f"{name}.dat"), jacobian), name) for name in MODELS)
        print(f"{jacobian.__name__}: at least {worst:.2f} digits on all {len(MODELS)} problems; the worst is {name}")
