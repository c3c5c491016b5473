"""The compiled gradient through `solve_ivp`, beside Diffrax's, at equal measured accuracy.

odes.py [NAME ...] [--jax-python PYTHON] [--cpu-time]

Each library runs in a process of its own, and tries its methods, and Diffrax both of its modes, on a ladder of
tolerances. For each accuracy of the gradient, its time is that of the fastest setting that reaches it, and not by luck:
the next tolerance must too. The reference is funcgrad's gradient at rtol=1e-12, which Diffrax must meet as well.
A ratio is Diffrax's time over funcgrad's.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import time
from typing import Any, NamedTuple

import numpy as np

ACCURACIES = 1e-4, 1e-7  # the largest error, over the gradient's largest entry
LADDER = 10.0 ** -np.arange(2.5, 11.1, 0.5)


class System(NamedTuple):
    slope: Any  # of (numpy, y, p)
    y0: list
    p: Any
    times: np.ndarray
    stiff: bool = False
    atol: float = 1e-3  # in units of rtol


def lotka_volterra(xp, y, p):
    return [p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]]


def seir(xp, y, p):
    infections = p[0] * y[0] * y[2]
    return [-infections, infections - p[1] * y[1], p[1] * y[1] - p[2] * y[2], p[2] * y[2]]


def robertson(xp, y, p):
    a, b, c = 0.04 * p[0] * y[0], 1e4 * p[1] * y[1] * y[2], 3e7 * p[2] * y[1] ** 2
    return [b - a, a - b - c, c]


def neural(xp, y, p):
    return p[128:].reshape(4, 32) @ xp.tanh(p[:128].reshape(32, 4) @ y)


SYSTEMS = {
    "lotka_volterra": System(lotka_volterra, [1.0, 1.0], [1.5, 1.0, 1.0, 3.0], np.linspace(0, 10, 21)),
    "seir": System(seir, [0.999, 0.0, 0.001, 0.0], [0.6, 0.2, 0.15], np.linspace(0, 120, 61)),
    "robertson": System(robertson, [1.0, 0.0, 0.0], [1.0, 1.0, 1.0], np.logspace(-2, 4, 13), True, 1e-5),
    "neural": System(neural, [1.0] * 4, 0.3 * np.random.default_rng(0).normal(size=256), np.linspace(0, 5, 11)),
}


def funcgrad_gradients(system):
    from scipy.integrate import solve_ivp

    import funcgrad as fg

    def gradient(method):
        def loss(p, rtol):
            options = {"t_eval": system.times, "rtol": rtol, "atol": system.atol * rtol}
            span = 0, system.times[-1]
            return np.sum(solve_ivp(lambda t, y: system.slope(np, y, p), span, system.y0, method, **options).y ** 2)

        return fg.jit(fg.grad(fg.adapt(loss)))

    return {method: gradient(method) for method in (["Radau"] if system.stiff else ["DOP853", "RK45"])}


def diffrax_gradients(system):
    import diffrax
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

    def gradient(solver, mode):
        def loss(p, rtol):
            solution = diffrax.diffeqsolve(
                diffrax.ODETerm(lambda t, y, p: jnp.asarray(system.slope(jnp, y, p))),
                getattr(diffrax, solver)(),
                *(0.0, system.times[-1], None, jnp.array(system.y0), p),
                saveat=diffrax.SaveAt(ts=system.times),
                stepsize_controller=diffrax.PIDController(rtol, system.atol * rtol),
                adjoint=diffrax.ForwardMode() if mode == "forward" else diffrax.RecursiveCheckpointAdjoint(),
                throw=False,
            )
            return jnp.sum(solution.ys**2)

        compiled = jax.jit((jax.jacfwd if mode == "forward" else jax.grad)(loss))
        return lambda p, rtol: compiled(p, rtol).block_until_ready()

    settings = itertools.product(["Kvaerno5"] if system.stiff else ["Dopri8", "Tsit5"], ["reverse", "forward"])
    return {" ".join(setting): gradient(*setting) for setting in settings}


def seconds(call, clock):
    times = []
    while len(times) < 5 or sum(times) < 0.1:
        start = clock()
        call()
        times.append(clock() - start)
    return statistics.median(times)


def work(library, name, reference, clock):
    """For each accuracy, the time of the fastest setting that reaches it, and that setting."""
    system = SYSTEMS[name]
    p, gradients = np.array(system.p), (funcgrad_gradients if library == "funcgrad" else diffrax_gradients)(system)
    reference = np.array(reference or next(iter(gradients.values()))(p, np.float64(1e-12)))
    best = [(np.inf, "none")] * len(ACCURACIES)
    for label, gradient in gradients.items():
        errors = np.array([abs(gradient(p, rtol) - reference).max() for rtol in LADDER]) / abs(reference).max()
        for i, accuracy in enumerate(ACCURACIES):
            for rtol in LADDER[:-1][np.maximum(errors[:-1], errors[1:]) <= accuracy][:1]:
                took = seconds(lambda gradient=gradient, rtol=rtol: gradient(p, rtol), clock)
                best[i] = min(best[i], (took, f"{label}, rtol {rtol:.0e}"))
    return {"reference": reference.tolist(), "best": best}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[*SYSTEMS])
    parser.add_argument("--jax-python", default=sys.executable, help="a Python that has jax and diffrax")
    parser.add_argument("--cpu-time", action="store_true", help="a rough guide on a busy machine")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        clock = time.process_time if options.cpu_time else time.perf_counter
        return print(json.dumps(work(options.worker, *options.names, json.load(sys.stdin), clock)))

    def ask(python, library, name, reference):
        command = [python, __file__, name, "--worker", library, *["--cpu-time"] * options.cpu_time]
        return json.loads(subprocess.check_output(command, input=json.dumps(reference), text=True))

    ratios = []
    for name in options.names:
        ours = ask(sys.executable, "funcgrad", name, None)
        theirs = ask(options.jax_python, "diffrax", name, ours["reference"])
        for accuracy, (mine, how), (other, their_how) in zip(ACCURACIES, ours["best"], theirs["best"], strict=True):
            ratios.append(other / mine)
            cells = f"funcgrad {mine * 1e3:7.3f} ms ({how})  diffrax {other * 1e3:7.3f} ms ({their_how})"
            print(f"{name:15} {accuracy:.0e} x{ratios[-1]:<6.1f} {cells}", flush=True)
    print(json.dumps({"median": round(statistics.median(ratios), 2), "worst": round(min(ratios), 2)}))


if __name__ == "__main__":
    main()
