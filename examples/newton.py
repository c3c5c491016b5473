"""Newton's method through `scipy.optimize`, with Hessian-vector products in place of the Hessian."""

import numpy as np
from scipy.optimize import minimize

import funcgrad as fg


def rosenbrock(x):
    """A curved valley, whose lowest point is all ones."""
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def main():
    result = minimize(
        fg.value_and_grad(rosenbrock),
        np.zeros(20),
        jac=True,
        hessp=lambda x, p: fg.hvp(rosenbrock, (x,), (p,))[0],
        method="trust-ncg",
        options={"gtol": 1e-9},
    )
    print(f"{result.nit} Newton steps, {result.nhev} Hessian-vector products")
    print(f"distance from the minimum: {np.linalg.norm(result.x - 1):.1e}")


if __name__ == "__main__":
    main()
