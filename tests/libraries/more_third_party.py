"""Thirty functions from packages that `third_party.py` does not use, in the same form."""

import importlib

import numpy as np

CASES = {}
RNG = np.random.default_rng(0)
CLOUD, IMAGE, SEEN = RNG.normal(size=(6, 2)), RNG.uniform(0.2, 0.8, (8, 8)), RNG.uniform(1, 2, 8)


def case(module, name, start, call):
    """`call(module, x)` is the function."""

    def make():
        imported = importlib.import_module(module)
        return lambda x: call(imported, x), np.array(start, float)

    CASES[f"{module.partition('.')[0]}.{name}"] = make


def spd(p):
    return np.eye(3) + np.outer(p, p)


def laplacian(nx, weights):
    graph = nx.Graph()
    graph.add_weighted_edges_from((i, (i + 1) % 4, w) for i, w in enumerate(weights))
    return np.linalg.eigvalsh(nx.laplacian_matrix(graph).toarray())[1]


def circuit(circuits, p):
    return np.sum(abs(circuits.CustomCircuit("R0-p(R1,C1)", initial_guess=list(p)).predict(SEEN, use_initial=True)))


def orbit(model, p):
    satellite = model.Satrec()
    satellite.sgp4init(1, "i", 5, 18441.785, 2.8e-5, 0.0, 0.0, p[0], 5.79, p[1], 0.337, p[2], 6.09)
    return satellite.sgp4_tsince(30.0)[1][0]


def spline(module, points):
    curve = module.Curve()
    curve.degree, curve.ctrlpts, curve.knotvector = 2, points.tolist(), [0, 0, 0, 0.5, 1, 1, 1]
    return np.prod(curve.evaluate_single(0.3))


def wet_bulb(psychrolib, p):
    if psychrolib.PSYCHROLIB_UNITS is None:  # setting it compiles the whole module again
        psychrolib.SetUnitSystem(psychrolib.SI)
    return psychrolib.GetHumRatioFromTWetBulb(p[0], p[1], 101325.0)


def line(skrf, p):
    medium = skrf.media.DefinedGammaZ0(skrf.Frequency(1, 2, 3, "GHz"))
    return np.sum(abs((medium.resistor(p[0]) ** medium.shunt_capacitor(p[1] * 1e-12)).s[:, 1, 0]))


SCREWS = np.array([[0, 0, 1, 4, 0, 0], [0, 0, 0, 0, 1, 0], [0, 0, -1, -6, 0, -0.1]]).T
UNIFORM = np.full(6, 1 / 6)

case("chemicals", "Antoine", [350, 9.0], lambda m, p: m.Antoine(p[0], p[1], 1200.0, -50.0))
case("chemicals", "flash", [1.7, 0.7, 0.5], lambda m, k: m.flash_inner_loop([0.5, 0.3, 0.2], list(k))[0])
case("ht", "Nu_conv_internal", [1e5, 0.7], lambda m, p: m.Nu_conv_internal(Re=p[0], Pr=p[1]))
case("ht", "effectiveness", [2, 0.6], lambda m, p: m.effectiveness_from_NTU(p[0], p[1], "crossflow"))
case("iapws", "IAPWS97", [3, 400], lambda m, p: m.IAPWS97(P=p[0], T=p[1]).h)
case("iapws", "IAPWS97_from_enthalpy", [3, 500], lambda m, p: m.IAPWS97(P=p[0], h=p[1]).T)
case(
    "pyriemann.utils.distance", "riemann", [0.3, 0.5, -0.4], lambda m, p: m.distance_riemann(spd(p), np.diag(SEEN[:3]))
)
case("transforms3d.euler", "euler2quat", [0.3, 0.5, -0.4], lambda m, p: m.euler2quat(*p) @ SEEN[:4])
case("transforms3d.quaternions", "quat2mat", [0.9, 0.3, 0.5, -0.4], lambda m, q: np.sum(m.quat2mat(q) * IMAGE[:3, :3]))
case(
    "pytransform3d.transformations",
    "exponential",
    SEEN[:6] / 2,
    lambda m, p: m.transform_from_exponential_coordinates(p)[0].sum(),
)
case("sgp4.model", "sgp4", [0.186, 0.598, 0.0472], orbit)
case("skimage.filters", "gaussian", IMAGE[:4, :4], lambda m, x: np.sum(m.gaussian(x, 1.0) ** 2))
case("skimage.metrics", "ssim", IMAGE.T, lambda m, x: m.structural_similarity(x, IMAGE, data_range=1.0))
case("skimage.color", "rgb2lab", IMAGE[:2, :3], lambda m, x: np.sum(m.rgb2lab(x[None]) ** 2))
case("skrf", "cascade", [30, 2], line)
case("SALib.test_functions.Ishigami", "Ishigami", IMAGE[:2, :3], lambda m, x: m.evaluate(x).sum())
case("hydroeval", "kge", SEEN[::-1], lambda m, x: m.evaluator(m.kge, x, SEEN)[0, 0])
case("ambiance", "Atmosphere", [500, 12_000], lambda m, h: m.Atmosphere(h).density.sum())
case("psychrolib", "humidity_ratio", [30, 22], wet_bulb)
case("modern_robotics", "FKinSpace", [1.2, 3, 2], lambda m, p: m.FKinSpace(np.eye(4), SCREWS, p)[:3, 3] @ SEEN[:3])
case("ot", "sinkhorn2", CLOUD + 0.5, lambda m, x: m.sinkhorn2(UNIFORM, UNIFORM, m.dist(x, CLOUD[::-1]), 1.0))
case("ot", "wasserstein_1d", CLOUD[:, 0], lambda m, x: m.wasserstein_1d(x, SEEN, p=2))
case("gstools", "Matern", [1.5, 2], lambda m, p: m.Matern(dim=2, var=p[0], len_scale=p[1]).variogram(SEEN).sum())
case("networkx", "laplacian_matrix", SEEN[:4], laplacian)
case("impedance.models.circuits", "predict", [1, 2, 0.1], circuit)
case("vollib.black_scholes", "black_scholes", [100, 0.2], lambda m, p: m.black_scholes("c", p[0], 95, 0.5, 0.01, p[1]))
case("windpowerlib.wind_speed", "profile", [0.15, 100], lambda m, p: m.logarithmic_profile(SEEN, 10, p[1], p[0]).sum())
case(
    "pyriemann.utils.mean",
    "logeuclid",
    [0.3, 0.5, -0.4],
    lambda m, p: m.mean_logeuclid(np.stack([spd(p), spd(p**2)])).sum(),
)
case("geomdl.BSpline", "Curve", CLOUD[:4], spline)
case("tmm", "coh_tmm", [2.2, 100], lambda m, p: m.coh_tmm("s", [1, p[0], 1.5], [np.inf, p[1], np.inf], 0.2, 700)["R"])
