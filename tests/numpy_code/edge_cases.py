"""Small functions of the kinds that users of other libraries found wrong, each with its right gradient."""

import numpy as np
import scipy.special

import funcgrad as fg

CASES = {}


def case(x, gradient):
    def keep(f):
        CASES[f.__name__] = f, x, gradient
        return f

    return keep


@case(np.array([0.0, 1.0]), [0.0, 2.0])
def square_by_float_power_at_zero(x):
    """Exact zero: a power rule that divides by the base gives NaN."""
    return np.sum(x**2.0)


@case(np.array([1.5, 3.0]), [0.0, 5.54517744448])
def exponent_over_zero_base(x):
    """Exact zero: the rule for the exponent takes log(0)."""
    return np.sum(np.array([0.0, 2.0]) ** x)


@case(
    np.array([[2.0, 3.0, 4.0], [2.0, 0.0, 5.0], [0.0, 7.0, 0.0]]), [[12.0, 8.0, 6.0], [0.0, 10.0, 0.0], [0.0, 0.0, 0.0]]
)
def prod_rows_with_zeros(x):
    """Exact zero: prod over rows holding no, one and two zeros."""
    return np.sum(np.prod(x, axis=1))


@case(np.array([0.0, 0.0, 0.0]), [1.0, 2.0, 3.0])
def squared_norm_at_origin(x):
    """Norm at zero: the square is smooth but the chain rule meets 0/0."""
    return np.linalg.norm(x) ** 2 + np.sum(x * np.array([1.0, 2.0, 3.0]))


@case(np.array([-4.0, 9.0]), [0.5, 0.166666666667])
def where_untaken_sqrt_of_negative(x):
    """Masked NaN: the branch not taken is NaN."""
    return np.sum(np.where(x > 0, np.sqrt(x), 0.5 * x))


@case(np.array([3.0, 5.0, 7.0]), [0.25, 0.0, 0.5])
def inf_overwritten_by_mask(x):
    """Masked inf: a division by zero is repaired by assignment."""
    count = np.array([4.0, 0.0, 2.0])
    rate = x / count
    rate[count == 0] = 0.0
    return np.sum(rate)


@case(np.array([2.0, 0.0, 4.0]), [0.5, 0.0, 0.25])
def inf_dropped_by_indexing(x):
    """Masked inf: the bad entry is never selected."""
    return np.sum(np.log(x)[::2])


@case(
    np.array([[3.0, 1.0, 3.0, 3.0], [0.0, 2.0, -1.0, 2.0]]),
    [[0.333333333333, 0.0, 0.333333333333, 0.333333333333], [0.0, 0.5, 0.0, 0.5]],
)
def tie_in_max_is_shared(x):
    """Tie (convention of JAX and torch.amax): equal maxima share the gradient equally."""
    return np.sum(np.max(x, axis=-1))


@case(np.array([-1.0, 0.0, 2.0]), [0.0, 0.5, 1.0])
def tie_in_maximum_is_halved(x):
    """Tie (convention of JAX and torch.maximum): each side gets one half."""
    return np.sum(np.maximum(x, 0.0))


@case(0.0, 0.5)
def logaddexp_of_equal_arguments(x):
    """Hidden kink: a smooth function built from max and abs."""
    return np.logaddexp(x, 0.0)


@case(np.array([1000.0, -1000.0, 2.0]), [0.73105857863, 0.26894142137, 1.0])
def logaddexp_huge_and_minus_inf(x):
    """Overflow: huge arguments, and log(0) as the other argument."""
    return np.sum(np.logaddexp(x, np.array([999.0, -999.0, -np.inf])))


@case(np.array([0.0, 1e-08, 0.5]), [0.0, -3.2898681337e-08, -1.27323954474])
def sinc_at_and_near_zero(x):
    """Removable singularity: NaN at 0, lost digits next to it."""
    return np.sum(np.sinc(x))


@case(np.array([0.5, 0.0, 2.0]), [0.809219350383, 2.19968625538, 0.297695162404])
def logsumexp_with_zero_weight(x):
    """Special-case branch: a weight of exactly 0 silently gets no gradient."""
    return fg.adapt(lambda b: scipy.special.logsumexp(np.array([0.0, 1.0, -1.0]), b=b))(x)


@case(np.array([1.0, 2.0, 3.0, 4.0]), [21.0, 0.0, 0.0, 10.0])
def read_with_repeated_indices(x):
    """Repeated index: reads of one entry (also as -1 and 3) must add up."""
    return np.sum(x[np.array([0, 3, 0, -1, 0])] * np.array([1.0, 2.0, 4.0, 8.0, 16.0]))


@case(np.arange(12.0).reshape(2, 3, 2), [[[0.0, 4.0], [0.0, 0.0], [0.0, 3.0]], [[8.0, 0.0], [0.0, 0.0], [6.0, 0.0]]])
def fancy_indices_around_reversed_slice(x):
    """Indexing: index arrays on both sides of a slice with a negative step."""
    y = x[np.array([1, 0, 1]), ::-2, np.array([0, 1, 0])]
    return np.sum(y * np.arange(1.0, 7.0).reshape(3, 2))


@case(np.arange(6.0).reshape(2, 3), [[796.0, 1124.0, 1452.0], [2848.0, 3968.0, 5088.0]])
def tensordot_with_negative_axes(x):
    """Negative axis: contracted axes given from the end."""
    return np.sum(np.tensordot(x, np.arange(12.0).reshape(2, 3, 2), axes=([-1], [-2])) ** 2)


@case(np.arange(6.0).reshape(2, 3), [[1.0, 5.0, 4.0], [3.0, 2.0, 6.0]])
def reshape_in_fortran_order(x):
    """Layout: order='F' must be used on the way back too."""
    return np.sum(np.reshape(x, (3, 2), order="F") * np.arange(1.0, 7.0).reshape(3, 2))


@case(np.arange(6.0).reshape(2, 3), [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
def ravel_in_memory_order(x):
    """Layout: order='A' follows the strides of the input, not of the cotangent."""
    return np.sum(np.ravel(x.T, order="A") * np.arange(1.0, 7.0))


@case(np.array([[2.0], [3.0]]), [[7.0], [4.0]])
def where_broadcasts_its_branches(x):
    """Size 1: the condition is larger than both branches."""
    return np.sum(np.where(np.array([[True, False, True], [False, False, True]]), x * x, -x))


@case(np.array([1.0, -2.0]), [30.0, 36.0])
def broadcast_to_adds_leading_axes(x):
    """Broadcasting: new leading axes must be summed away."""
    return np.sum(np.broadcast_to(x, (2, 3, 2)) * np.arange(12.0).reshape(2, 3, 2))


@case(np.arange(1.0, 10.0).reshape(3, 3), [[7.0, 1.0, 1.0], [5.0, 20.0, 5.0], [9.0, 9.0, 33.0]])
def einsum_repeated_index(x):
    """Einsum: one operand repeats an index (its diagonal)."""
    return np.einsum("ii,ij->", x, x)


@case(np.array([[[1.0, 2.0, 3.0]], [[-1.0, 0.5, 4.0]]]), [[[156.0, 224.0, 292.0]], [[114.0, 169.0, 224.0]]])
def einsum_ellipsis_broadcasts(x):
    """Einsum: the ellipsis covers different ranks and an axis of length 1."""
    return np.sum(np.einsum("...i,...i->...", x, np.arange(6.0).reshape(2, 3)) ** 2)


@case(np.arange(1.0, 9.0).reshape(2, 4), [[0.0, 4.0, 0.0, 0.0], [0.0, 0.0, 14.0, 0.0]])
def diag_of_wide_matrix(x):
    """Shape: an offset diagonal of a matrix that is not square."""
    return np.sum(np.diag(x, k=1) ** 2)


@case(np.arange(6.0).reshape(2, 3), [[1.0, 0.0, 9.0], [11.0, 0.0, 24.0]])
def repeat_with_uneven_counts(x):
    """Repeat: a count per entry, one of them 0, on a negative axis."""
    return np.sum(np.repeat(x, np.array([2, 0, 3]), axis=-1) * np.arange(10.0).reshape(2, 5))


@case(np.array([1.0, 2.0, 3.0]), [110.0, 155.0, 257.0])
def pad_modes_copy_the_input(x):
    """Pad: borders copied from the input, wider than the input, send gradient back."""
    a = np.pad(x, (4, 1), mode="reflect")
    b = np.pad(x, (2, 3), mode="edge")
    c = np.pad(x, (1, 4), mode="wrap")
    return np.sum(a * b * c * np.arange(1.0, 9.0))


@case(
    np.array([0.25, 2.5, 1.0, 3.0, -2.0, 1.5]),
    [3.55555555556, 0.0, 2.22222222222, 0.444444444444, -4.0, -0.592592592593],
)
def interp_in_points_knots_and_values(x):
    """Missing rule: interp in all three arguments, one query beyond the last knot."""
    queries = x[:2] * np.array([1.0, 2.0])
    knots = np.array([0.0, 0.0, 4.0]) + x[5] * np.array([0.0, 1.0, 0.0])
    return np.sum(np.interp(queries, knots, x[2:5]) ** 2)


@case(
    np.array([[[1.0, 2.0], [0.0, 5.0]], [[4.0, 8.0], [-3.0, 1.0]]]),
    [
        [[0.786505735181, 0.617968791928], [0.323453395982, 0.18483051199]],
        [[0.280894905422, -0.39325286759], [0.406627126377, 0.295728819184]],
    ],
)
def std_with_ddof_keepdims_axes(x):
    """Keyword: ddof, keepdims and a tuple of axes together."""
    return np.sum(x / np.std(x, axis=(0, -1), ddof=1, keepdims=True))


@case(np.array([1.0, 2.0, 3.0, 4.0]), [2.0, 0.5, 6.0, 0.5])
def reductions_with_where(x):
    """Keyword: where= changes both the entries used and the divisor."""
    keep = np.array([True, False, True, False])
    return np.sum(x * x, where=keep) + np.mean(x, where=~keep)


@case(np.array([[0.5, 2.0, -1.0], [3.0, 0.25, 1.5]], dtype=np.float32), [[1.0, 4.5, 0.5], [6.5, 0.5, 3.0]])
def float32_stays_float32(x):
    """Dtype: the gradient must be float32 after max, mean, where and Python scalars."""
    return np.mean(np.max(x, axis=1)) + np.sum(np.where(x > 0, x**2, 0.5 * x))


@case(np.array([0.5, -1.25]), [10.2593371963, 3.66526175443])
def complex_intermediates(x):
    """Complex: a missing or extra conjugate flips signs in a real-to-real function."""
    z = (x[0] + 1j * x[1]) * np.exp(1j * x[0])
    return np.imag(z * z) + np.real(np.conj(z) * (2.0 + 3.0j)) + np.abs(z) + np.angle(z)


@case(np.array([1.0, -2.0, 0.5, 3.0]), [0.666666666667, 1.62132034356, 0.207106781187, 0.0])
def fft_with_n_and_norm(x):
    """FFT: n= that pads or crops, with norm= other than the default."""
    long = np.fft.fft(x, n=6, norm="ortho")
    short = np.fft.fft(x, n=3, norm="forward")
    return np.sum(np.imag(long) * np.arange(6.0)) + np.sum(np.real(short) ** 2)


@case(np.array([1.0, -2.0, 0.5, 3.0, 2.0]), [14.1631189606, -23.3368810394, 6.2360679775, 31.3368810394, 16.6008130619])
def rfft_of_odd_length(x):
    """FFT: with an odd length the last bin is not the Nyquist bin."""
    return np.sum(np.abs(np.fft.rfft(x)) ** 2 * np.array([1.0, 2.0, 3.0]))


@case(
    np.array([[[2.0, 6.0], [1.0, 3.0]], [[2.0, 1.0], [1.0, 3.0]]]),
    [[[3.0, -1.0], [-6.0, 2.0]], [[3.0, -1.0], [-1.0, 2.0]]],
)
def det_of_singular_matrix_in_batch(x):
    """Linalg: the gradient of det is the cofactor matrix, also with no inverse."""
    return np.sum(np.linalg.det(x))


@case(
    np.array([[2.0, 0.5], [-1.0, 1.5], [0.25, 3.0]]),
    [[0.0541989230245, -0.466397831501], [0.266091899187, 0.892210087704], [0.790572904754, 0.749176208173]],
)
def svd_of_tall_matrix(x):
    """Linalg: singular vectors of a rectangular matrix (signs cancel)."""
    u, s, vt = np.linalg.svd(x, full_matrices=False)
    return np.sum((u @ vt) * np.arange(6.0).reshape(3, 2)) + s[0]


@case(np.array([[4.0, 99.0], [1.0, 3.0]]), [[0.206344459036, 0.0], [0.349244327711, 0.301511344578]])
def cholesky_reads_lower_triangle(x):
    """Linalg: NumPy never reads the upper entry."""
    return np.sum(np.linalg.cholesky(x))


@case(
    np.array([[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 2.5]]), [[8.0, 0.0, 2.0], [0.0, 8.0, 4.0], [2.0, 4.0, 20.0]]
)
def eigh_with_repeated_eigenvalue(x):
    """Linalg: only the isolated eigenvector is used, yet the rule divides by a zero gap."""
    w, v = np.linalg.eigh(x + x.T)
    return np.sum(w**2) + np.sum(v[:, 2] * np.array([1.0, 2.0, 3.0])) ** 2


@case(np.array([0.5, 2.0, -1.0, 3.0]), [37.0, 9.0, -28.0, 4.0])
def recurrence_filled_in_a_loop(x):
    """Assignment: a result array is filled entry by entry from its own past."""
    h = np.zeros_like(x)
    h[0] = x[0]
    for t in range(1, len(x)):
        h[t] = h[t - 1] * x[t] + 1.0
    return np.sum(h * h)


@case(np.array([1.0, 2.0, 3.0]), [0.0, 5.0, 2.0])
def assignment_with_repeated_indices(x):
    """Repeated index: in NumPy the last write wins, so only it has a gradient."""
    y = np.zeros_like(x)
    y[np.array([1, 1, 0])] = x
    return np.sum(y * np.array([2.0, 5.0, 7.0]))


@case(np.array([1.0, 2.0, 3.0]), [10.0, 11.0, 24.0])
def add_at_versus_fancy_plus_equals(x):
    """Repeated index: add.at accumulates, += on the same indices does not."""
    at = np.array([0, 0, 2])
    a, b = x.copy(), x.copy()
    np.add.at(a, at, x)
    b[at] += x
    return np.sum(a * b)


@case(np.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]), [[52.0, 64.0, 6.0], [40.0, 10.0, 12.0]])
def write_through_a_view(x):
    """View: scaling a reversed row of the transpose changes the base."""
    y = x.copy()
    column = y.T[1, ::-1]
    column *= x[:, 0]
    return np.sum(y * y)


@case(np.array([1.0, -2.0]), [12.0, -12.0])
def plus_equals_seen_through_alias(x):
    """Alias: += changes the array under every name, not just one."""
    y = x.copy()
    same = y
    y += x * x
    return np.sum(same * same)


@case(np.array([0.0, 0.5]), [1.0, 1.35558828563])
def saved_result_overwritten(x):
    """Mutation: an array the backward pass needs is then changed in place."""
    y = np.exp(x)
    y *= x
    y += 1.0
    return np.sum(np.log(y))


@case(np.array([1.0, 2.0]), [7.0, 7.0])
def scratch_buffer_reused(x):
    """Mutation: a buffer of constants is changed after each use."""
    w = np.ones_like(x)
    total = 0.0
    for _ in range(3):
        total = total + np.sum(w * x)
        w *= 2.0
    return total


@case(np.array([3.0, 5.0, 7.0]), [0.25, 10.0, 0.5])
def ufunc_with_out_and_where(x):
    """Keyword: out= keeps its old (traced) entries where the mask is False."""
    count = np.array([4.0, 0.0, 2.0])
    y = x * x
    np.divide(x, count, out=y, where=count != 0)
    return np.sum(y)
