"""Recover cameras and points from simulated photographs, with `least_squares` and a sparse Jacobian.

Each pixel depends on one camera and one point. `sparse_jacobian` finds that from the code and the arrays of indices.
"""

import argparse

import numpy as np
from scipy.optimize import least_squares

import funcgrad as fg

NOISE, VIEWS = 0.5, 4  # in pixels, and for each point


def rotate(points, rotations):
    """By Rodrigues' formula. A rotation is its axis times its angle."""
    angle = np.linalg.norm(rotations, axis=1, keepdims=True)
    axis, cos = rotations / angle, np.cos(angle)
    along = np.sum(axis * points, axis=1, keepdims=True) * axis
    return cos * points + np.sin(angle) * np.cross(axis, points) + (1 - cos) * along


def project(points, cameras):
    """A camera is a rotation, a shift, a focal length and a radial distortion."""
    seen = rotate(points, cameras[:, :3]) + cameras[:, 3:6]
    image = seen[:, :2] / seen[:, 2:]
    focal_length, distortion = cameras[:, 6:7], cameras[:, 7:]
    return focal_length * (1 + distortion * np.sum(image**2, axis=1, keepdims=True)) * image


def residuals(x, camera_count, camera_of, point_of, pixels):
    cameras, points = x[: 8 * camera_count].reshape(-1, 8), x[8 * camera_count :].reshape(-1, 3)
    return (project(points[point_of], cameras[camera_of]) - pixels).ravel()


def simulate(camera_count, point_count, rng):
    """A rough first guess, and the other arguments of `residuals`."""
    cameras = rng.normal([0, 0, 0, 0, 0, 10, 800, 0], [0.5] * 6 + [20, 0.02], (camera_count, 8))
    points = rng.normal(size=(point_count, 3))
    camera_of = rng.random((point_count, camera_count)).argsort()[:, :VIEWS].ravel()
    point_of = np.repeat(np.arange(point_count), VIEWS)
    pixels = rng.normal(project(points[point_of], cameras[camera_of]), NOISE)
    guess = rng.normal(np.concatenate([cameras.ravel(), points.ravel()]), 0.03)
    return guess, (camera_count, camera_of, point_of, pixels)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a small scene")
    sizes = (8, 200) if parser.parse_args(argv).quick else (50, 7500)
    guess, args = simulate(*sizes, np.random.default_rng(0))

    jacobian = fg.sparse_jacobian(residuals)
    fit = least_squares(residuals, guess, jacobian, x_scale="jac", ftol=1e-4, args=args)

    rows, columns = fit.jac.shape
    print(f"residuals and unknowns: {rows} {columns}")
    print(f"entries: {jacobian.pattern(guess, *args).nnz}")
    print(f"colours: {jacobian.colors}")
    print(f"error in pixels, first and last: {residuals(guess, *args).std():.3f} {fit.fun.std():.3f}")
    print(f"noise, estimated and true: {np.sqrt(2 * fit.cost / (rows - columns)):.3f} {NOISE}")


if __name__ == "__main__":
    main()
