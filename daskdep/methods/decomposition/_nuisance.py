"""Finds the directions of a feature space that covary with a nuisance variable."""

import numpy as np

from daskdep.errors import InputError
from daskdep.stats.kernel_pca import FeatureMoments
from daskdep.views import BlockDataset
from daskdep_workers.blas import select_blas_threads
from daskdep_workers.kernels.nystrom import NystromMap

SIGNIFICANCE_RATIO = 5.0
"""A squared covariance is significant above this multiple of its mean under independence."""
MAX_LINEAR_FEATURES = 2048
"""With more features, the nuisance is removed only in the kernel's feature space."""


def find_linear_nuisance_directions(
    data: BlockDataset, nuisance_map: NystromMap
) -> np.ndarray | None:
    """Return the directions in which the mean of x depends on the nuisance, as orthonormal rows.

    If kept, they would modulate nonlinear features, which zero covariance does not prevent.
    Return None if there are none, or if they hold all the variance of x.
    """
    feature_count = data.views["x"].feature_count
    if feature_count > MAX_LINEAR_FEATURES:
        return None
    moments = FeatureMoments(data, {"x": None, "nuisance": nuisance_map})
    with select_blas_threads(feature_count):
        dependent, independent = _split_feature_space(moments)
        scatter = moments.compute_scatter("x", "x")
        remaining_scatter = np.einsum("ij,ij->", independent, scatter @ independent)
    return dependent.T if dependent.size and remaining_scatter > 1e-9 * np.trace(scatter) else None


def find_nuisance_free_basis(moments: FeatureMoments) -> np.ndarray:
    """Return orthonormal columns for the features of x that do not covary with the nuisance."""
    independent = _split_feature_space(moments)[1]
    if not independent.size:
        raise InputError(
            "Every feature of x depends on the nuisance, so none can be extracted. Use "
            'kernel="gaussian" for x, or kernel="linear" for the nuisance.'
        )
    return independent


def _split_feature_space(moments: FeatureMoments) -> tuple[np.ndarray, np.ndarray]:
    """Return orthonormal bases with and without significant covariance with the nuisance.

    Insignificant covariances are not removed: they lie in the directions of largest variance, so
    removing them would remove the signal.
    """
    scatter = moments.compute_scatter("x", "x")
    nuisance_trace = np.trace(moments.compute_scatter("nuisance", "nuisance"))
    basis, singular_values, _ = np.linalg.svd(moments.compute_scatter("x", "nuisance"))
    rank = np.count_nonzero(singular_values > 1e-8 * singular_values[0])
    remaining_scatter = np.einsum("ij,ij->j", basis, scatter @ basis)[::-1].cumsum()[::-1]
    remaining_dependence = (singular_values**2)[::-1].cumsum()[::-1]
    null_means = remaining_scatter[:rank] * nuisance_trace / moments.n_samples
    is_insignificant = remaining_dependence[:rank] <= SIGNIFICANCE_RATIO * null_means
    dependent_count = int(np.append(is_insignificant, True).argmax())
    return basis[:, :dependent_count], basis[:, dependent_count:]
