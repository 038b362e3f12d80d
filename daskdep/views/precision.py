"""The rank of a view at the precision of its input: rounding noise is no component.

A direction is noise if rounding the features could give it all of its variance. This is the rule
of `numpy.linalg.matrix_rank`, for centered features with different magnitudes.
"""

import numpy as np

MEAN_ULPS = 2
"""One rounding has a standard deviation of at most 0.29 units in the last place (ULP). The margin
covers a sum over features, as in re-referencing or normalizing a row."""
STD_ULPS = 8
"""The variation may be what remains of larger values, such as after subtracting a common signal."""
MAX_NOISE_FRACTION = 0.01
"""Of a feature's variance, so that a coarsely rounded feature keeps its own component."""


def compute_rounding_variances(dtype: np.dtype, means: np.ndarray, stds: np.ndarray) -> np.ndarray:
    """Return a bound of the variance of each feature's rounding error, in the input's units."""
    epsilon = float(np.finfo(dtype if dtype.kind == "f" else np.float64).eps)
    bounds = (epsilon * MEAN_ULPS * means) ** 2 + (epsilon * STD_ULPS * stds) ** 2
    return np.minimum(bounds, MAX_NOISE_FRACTION * stds**2)


def exceeds_rounding(
    basis: np.ndarray, rounding_variances: np.ndarray | None, n_samples: int
) -> np.ndarray:
    """Return which columns of `basis` are not noise. Each gives scores of unit variance.

    With more features than samples, the noise of all features falls into fewer directions.
    """
    if rounding_variances is None:
        return np.ones(basis.shape[1], bool)
    noise_variances = np.einsum("i,ij,ij->j", rounding_variances, basis, basis)
    return noise_variances * max(len(basis) / n_samples, 1) < 1


def sum_rounding_variances(
    rounding_variances: np.ndarray | None, weights: np.ndarray | None = None
) -> float:
    """Return the eigenvalue of a wide view's Gram matrix at which `exceeds_rounding` is false."""
    if rounding_variances is None:
        return 0
    return float(np.sum(rounding_variances * (1 if weights is None else weights**2)))
