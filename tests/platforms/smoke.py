"""What must not abort on any platform: many compiles while the heap spans more than 2 GB, and the C library's maths.

It is a script, and no part of the suite, since it reserves 6 GB of memory.
"""

import warnings

import numpy as np

import funcgrad as fg

warnings.simplefilter("error", fg.errors.CompileWarning)

kept = [fg.jit(np.tanh)]
kept[0](np.ones(3))
untouched = [np.empty(1 << 20, np.uint8) for _ in range(6000)]
for n in range(20, 120):
    x = np.linspace(-1, 1, n)
    kept.append(fg.jit(lambda x: np.tanh(x)))
    np.testing.assert_allclose(kept[-1](x), np.tanh(x), rtol=1e-14)
for x in np.float32([0.3, 0.9]), np.float64([0.3, 0.9]):
    for f in np.hypot, np.arctan2, np.fmod, np.logaddexp:
        np.testing.assert_allclose(fg.jit(f)(x, x[::-1]), f(x, x[::-1]), rtol=1e-6)
lstm = fg.nn.LSTM.init(np.random.default_rng(0), 8, 16)
assert fg.grad(lambda lstm: np.sum(lstm(np.ones((20, 4, 8), np.float32))[0] ** 2))(lstm).w_hh.any()
print("The smoke test passed.")
