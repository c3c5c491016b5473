import numpy as np
import pytest
import scipy.sparse

import funcgrad as fg

DENSE = np.array([[1.0, 0, 2], [0, 0, 3]])


def products(x, matrix):
    return np.sum(matrix @ x) + np.sum(x[:2] @ matrix)


def old_style(x, matrix):
    return np.sum(matrix * x) + np.sum(x[:2] * matrix)


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit])
@pytest.mark.parametrize(("f", "kind"), [(products, scipy.sparse.csr_array), (old_style, scipy.sparse.csc_matrix)])
def test_adapted_operators(f, kind, transform):
    matrix = kind(DENSE)
    gradient = transform(fg.grad(fg.adapt(lambda x: f(x, matrix))))(np.ones(3))
    np.testing.assert_array_equal(gradient, DENSE.sum(0) + np.append(DENSE.sum(1), 0))


def test_without_adapt_the_refusal_names_it():
    with pytest.raises(fg.errors.ConversionError, match="adapt"):
        fg.grad(products)(np.ones(3), scipy.sparse.csr_array(DENSE))
