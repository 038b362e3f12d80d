"""One of the two sets of `kernel_sort`, represented by its kernel principal components."""

from dataclasses import dataclass

import numpy as np

from daskdep.errors import InputError
from daskdep.stats.kernel_approximation import Bandwidth, KernelOrMatrix, scan_and_fit_kernels
from daskdep.stats.kernel_pca import choose_scan_landmarks, compute_embedding, fit_kernel_pca
from daskdep.views import AlignedViews, BlockDataset
from daskdep_workers.kernels.gram import Kernel

MAX_EXACT_ROWS = 1024
MAX_LARGE_SET_COMPONENTS = 128
MAX_FLOAT64_COMPONENTS = 16
"""A large set with more components is stored in single precision."""
MIN_EIGENVALUE_FRACTION = 1e-6
"""Of the largest eigenvalue; smaller components are dropped."""


@dataclass
class EmbeddedSet:
    name: str
    data: BlockDataset
    kernel: Kernel
    input_indices: np.ndarray
    """The index in the input of each row that was not dropped."""
    eigenvalues: np.ndarray
    features: np.ndarray
    feature_scales: np.ndarray
    """The factors by which `features` differ from the kernel principal components."""

    @property
    def n_samples(self) -> int:
        return self.data.n_samples

    @property
    def input_feature_count(self) -> int:
        return self.data.views[self.name].feature_count

    def normalize_features(self, n_pairs: int, *, flatten: bool) -> None:
        """Scale to a mean squared norm of 1, in place, optionally after flattening the spectrum."""
        spectrum = self.eigenvalues / self.eigenvalues.sum()
        if flatten:
            spectrum = np.log1p(spectrum * n_pairs)
        self.feature_scales = np.sqrt(spectrum / spectrum.sum() * self.n_samples / self.eigenvalues)
        self.features *= self.feature_scales

    def locate_anchors(self, anchor_indices: np.ndarray) -> np.ndarray:
        """Validate indices into the input, and convert them to indices into `features`."""
        if len(missing := np.setdiff1d(anchor_indices, self.input_indices)):
            raise InputError(
                f"anchors contains row {missing[0]} of {self.name}, which is out of range or was "
                "dropped."
            )
        indices, counts = np.unique(anchor_indices, return_counts=True)
        if (counts > 1).any():
            raise InputError(
                f"anchors contains row {indices[counts.argmax()]} of {self.name} more than once."
            )
        return np.searchsorted(self.input_indices, anchor_indices)


def embed_set(
    inputs: AlignedViews,
    name: str,
    kernel_name: KernelOrMatrix,
    bandwidth: Bandwidth,
    degree: int,
    n_landmarks: int | None,
    *,
    is_large: bool,
) -> EmbeddedSet:
    scan_landmarks = choose_scan_landmarks(inputs, n_landmarks)
    data, kernels = scan_and_fit_kernels(
        inputs, kernel_name, bandwidth, degree, n_landmarks=scan_landmarks
    )
    is_complete = data.n_samples == inputs.n_samples
    indices = np.arange(data.n_samples) if is_complete else inputs.labels.get_indexer(data.labels)
    n_components = MAX_LARGE_SET_COMPONENTS if is_large else data.n_samples
    expansion, eigenvalues = fit_kernel_pca(
        data, name, kernels[name], n_components, n_landmarks, MAX_EXACT_ROWS
    )
    eigenvalues = eigenvalues[eigenvalues > MIN_EIGENVALUE_FRACTION * eigenvalues[0]]
    rank = len(eigenvalues)
    expansion = expansion._replace(
        coefficients=expansion.coefficients[:, :rank], offset=expansion.offset[:rank]
    )
    dtype = np.float32 if is_large and rank > MAX_FLOAT64_COMPONENTS else np.float64
    features = compute_embedding(data, name, expansion, dtype)
    return EmbeddedSet(name, data, kernels[name], indices, eigenvalues, features, np.ones(rank))
