"""The `kalman` workload beside the C code that CasADi generates for it. Needs casadi and gcc."""

import subprocess
import tempfile
from pathlib import Path

import casadi
import numpy as np
from bounds import ROUNDS, seconds
from workloads import WORKLOADS

import funcgrad as fg


def generated(steps, folder):
    """One step as scalar expressions, looped and differentiated by CasADi, and compiled for this processor."""
    a, c, mean, cov, y = (casadi.SX.sym("x", *shape) for shape in ((4, 4), (2, 4), (4, 1), (4, 4), (2, 1)))
    ahead, spread = a @ mean, a @ cov @ a.T + 0.1 * np.eye(4)
    s, error = c @ spread @ c.T + np.eye(2), y - c @ ahead
    gain = casadi.solve(s, c @ spread).T
    cost = error.T @ casadi.solve(s, error) + casadi.log(casadi.det(s))
    results = [ahead + gain @ error, spread - gain @ c @ spread, cost]
    loop = casadi.Function("step", [mean, cov, y, a, c], results, {"cse": True}).mapaccum("loop", steps, 2)

    a, c, observed = (casadi.MX.sym("x", *shape) for shape in ((4, 4), (2, 4), (2, steps)))
    loss = casadi.sum2(loop(np.zeros(4), np.eye(4), observed, a, c)[2])
    kalman = casadi.Function("kalman", [a, c, observed], [loss, casadi.gradient(loss, a), casadi.gradient(loss, c)])
    code = casadi.CodeGenerator("kalman.c")
    code.add(kalman)
    library = Path(folder, "kalman.so")
    subprocess.run(
        ["gcc", "-O3", "-march=native", "-shared", "-fPIC", code.generate(f"{folder}/"), "-o", library], check=True
    )
    return casadi.external("kalman", str(library))


def main():
    function, (model, observed) = WORKLOADS["kalman"](np, fg)
    ours = fg.jit(function)
    with tempfile.TemporaryDirectory() as folder:
        theirs, arguments = generated(len(observed), folder), [*map(casadi.DM, (*model, observed.T))]
        for found, expected in zip(fg.tree.leaves(ours(model, observed)), theirs(*arguments), strict=True):
            np.testing.assert_allclose(found, expected.full().squeeze(), rtol=1e-8)
        calls = (lambda: ours(model, observed)), (lambda: theirs(*arguments))
        mine, peer = map(min, zip(*([*map(seconds, calls)] for _ in range(ROUNDS)), strict=True))
    print(
        f"kalman: {mine * 1e3:.3f} ms, CasADi {casadi.__version__} {peer * 1e3:.3f} ms, {mine / peer:.2f} of its time"
    )


if __name__ == "__main__":
    main()
