"""Families of kernels that share their features, so that one matrix product gives every HSIC."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.gram import Kernel
from daskdep_workers.kernels.nystrom import select_landmarks

MAX_KERNEL_ERROR = 1e-4
MAX_CANDIDATE_ROWS = 1024
"""Landmarks are selected among this many rows."""
MIN_RELATIVE_EIGENVALUE = 1e-9
PRODUCT_LANDMARKS = 96
WHITENING_RIDGES = (3e-2, 1e-3)
"""Relative to the largest eigenvalue. A flatter spectrum is that of a narrower bandwidth."""
SPECTRAL_PRIORS = (0.3, 0.4, 0.2, 0.1)
"""Of the squared kernel, the kernel itself, and its whitened versions."""
RANK_FEATURE_BUDGET = 96
MIN_FREQUENCIES, MAX_FREQUENCIES = 2, 40
CUTOFF_FREQUENCIES = (0.7, 2, 5, 12, 30)
"""In half periods over the range of the ranks."""


class KernelFamily(NamedTuple):
    """The kernels k(a, b) = Σ w φ(a) φ(b) for each row w of `weights`, on rows in memory."""

    features: np.ndarray
    """φ, with shape (rows, features)."""
    weights: np.ndarray
    """With shape (kernels, features)."""
    priors: np.ndarray
    """Each kernel's weight in the aggregated statistic."""


def compute_kernel_features(
    kernel: Kernel, points: np.ndarray, max_rank: int, rng: np.random.Generator
) -> np.ndarray:
    """Return uncentered Nyström features. A delta kernel gets indicators of its largest classes."""
    if kernel.name == "delta":
        _, codes, counts = np.unique(points, axis=0, return_inverse=True, return_counts=True)
        return (codes[:, None] == np.argsort(-counts, kind="stable")[:max_rank]).astype(float)
    candidates = rng.choice(points, min(len(points), MAX_CANDIDATE_ROWS), replace=False)
    nystrom = select_landmarks(
        kernel, candidates, rng, tol=MAX_KERNEL_ERROR, max_landmarks=max_rank
    )
    return nystrom.compute_features(points) if nystrom.rank else np.zeros((len(points), 1))


def compute_product_features(views: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Return Nyström features of the product of the kernels whose features are `views`."""
    if len(views) == 1:
        return views[0]
    indices = rng.permutation(len(views[0]))[:PRODUCT_LANDMARKS]
    columns = np.prod([features @ features[indices].T for features in views], axis=0)
    eigenvalues, eigenvectors = _decompose_gram(columns[indices])
    return columns @ (eigenvectors / np.sqrt(eigenvalues))


def make_single_family(features: np.ndarray) -> KernelFamily:
    return KernelFamily(features, np.ones((1, features.shape[1])), np.ones(1))


def make_spectral_family(features: np.ndarray) -> KernelFamily:
    """Return the kernel of `features`, and versions with a steeper and with flatter spectra."""
    centered = features - features.mean(axis=0)
    eigenvalues, eigenvectors = _decompose_gram(centered.T @ centered)
    if len(eigenvalues) < 2:
        return make_single_family(centered)
    relative = eigenvalues / eigenvalues.max()
    whitening = [1 / (relative + ridge) for ridge in WHITENING_RIDGES]
    weights = np.array([relative, np.ones_like(relative), *whitening])
    return KernelFamily(centered @ eigenvectors, weights, np.array(SPECTRAL_PRIORS))


def make_rank_family(values: np.ndarray) -> KernelFamily:
    """Return Gaussian kernels of several bandwidths on the ranks of each column of `values`.

    With reflecting boundaries, the eigenfunctions of all of them are the same cosines.
    """
    column_count = values.shape[1]
    count = int(np.clip(RANK_FEATURE_BUDGET // column_count, MIN_FREQUENCIES, MAX_FREQUENCIES))
    frequencies = np.arange(1, count + 1, dtype=np.float32)
    angles = (np.pi * compute_rank_fractions(values)).astype(np.float32)[:, :, None] * frequencies
    cutoffs = np.array([cutoff for cutoff in CUTOFF_FREQUENCIES if cutoff <= count])
    spectra = np.exp(-np.minimum(((frequencies - 1) / cutoffs[:, None]) ** 2, 20))
    priors = np.tile(1 / np.arange(2, len(cutoffs) + 2), column_count)
    features = np.cos(angles, out=angles).reshape(len(values), -1)
    return KernelFamily(features, np.kron(np.eye(column_count), spectra), priors / priors.sum())


def make_linear_family(values: np.ndarray) -> KernelFamily:
    """Return the linear kernel of each column of `values`."""
    count = values.shape[1]
    features = (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), np.finfo(float).tiny)
    return KernelFamily(features, np.eye(count), np.full(count, 1 / count))


def merge_families(families: Sequence[KernelFamily]) -> KernelFamily:
    """Return the union of `families`, each with the same total prior weight."""
    from scipy.linalg import block_diag

    features, weights, priors = zip(*families, strict=True)
    return KernelFamily(
        np.hstack(features, dtype=np.float32, casting="same_kind"),
        block_diag(*weights),
        np.concatenate(priors) / len(families),
    )


def compute_rank_fractions(values: np.ndarray) -> np.ndarray:
    """Return each column's midranks, between 0 and 1."""
    # Single precision keeps ties that differ only by rounding error.
    columns = values.T.astype(np.float32)
    return np.column_stack([_compute_midranks(column) for column in columns]) / len(values)


def _compute_midranks(values: np.ndarray) -> np.ndarray:
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[codes]


def _decompose_gram(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues that exceed rounding error, and their eigenvectors."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    is_kept = eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
    return eigenvalues[is_kept], eigenvectors[:, is_kept]
