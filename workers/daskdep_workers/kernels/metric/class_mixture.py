"""The Gaussian mixture p(y = c, x) = Σ_k π_k ψ_kc N(x | μ_k, σ²I), as a model of p(y | x).

Its components are called kernels, as in the parameter `n_kernels`. Given x, kernel k has the logit
x·μ_k / σ² - |μ_k|² / 2σ² + log π_k, which is linear in x.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.contingency import compute_soft_counts
from daskdep_workers.kernels.memberships import apply_softmax, iter_row_batches


@dataclass(frozen=True)
class LabeledRows:
    """Rows of x, each with the integer code of its class."""

    x: np.ndarray
    codes: np.ndarray

    def __len__(self) -> int:
        return len(self.codes)

    def take(self, selection: slice | np.ndarray) -> LabeledRows:
        return LabeledRows(self.x[selection], self.codes[selection])


class ClassMixture(NamedTuple):
    """p(y | x) = softmax(coefficients @ x + offsets) @ class_proportions."""

    coefficients: np.ndarray
    """μ / σ², kernels by features."""
    offsets: np.ndarray
    class_proportions: np.ndarray
    """ψ, kernels by classes. Each row sums to 1."""

    @classmethod
    def from_centers(
        cls,
        centers: np.ndarray,
        bandwidth: float,
        weights: np.ndarray,
        class_proportions: np.ndarray,
    ) -> ClassMixture:
        offsets = np.log(weights) - 0.5 * (centers**2).sum(axis=1) / bandwidth**2
        return cls(centers / bandwidth**2, offsets, class_proportions)

    @property
    def kernel_count(self) -> int:
        return len(self.offsets)

    def compute_logits(self, x: np.ndarray) -> np.ndarray:
        """Return rows by kernels, with a row maximum of 0. Distances depend on x only via these."""
        logits = x @ self.coefficients.T + self.offsets
        logits -= logits.max(axis=1, keepdims=True)
        return logits


class MixtureStatistics(NamedTuple):
    """Additive statistics of rows that are weighted by the kernels' posterior given x and y."""

    row_count: int
    log_likelihood: float
    class_counts: np.ndarray
    """Kernels by classes."""
    weighted_sums: np.ndarray
    """Kernels by features."""
    weights: np.ndarray


def compute_mixture_statistics(
    mixture: ClassMixture, rows: LabeledRows, *, conditional: bool
) -> MixtureStatistics:
    """Run the E-step of the joint likelihood, without its term in |x|².

    With `conditional`, the weights are the posterior minus the membership given x alone, so
    `weighted_sums` and `weights` are the gradient of Σ log p(y | x) in coefficients and offsets.
    """
    kernel_count, class_count = mixture.class_proportions.shape
    log_likelihood, class_counts = 0.0, np.zeros((kernel_count, class_count))
    weighted_sums, weights = np.zeros(mixture.coefficients.shape), np.zeros(kernel_count)
    for batch in iter_row_batches(len(rows), 2 * kernel_count):
        x, codes = rows.x[batch], rows.codes[batch]
        memberships, log_normalizers = _compute_memberships(mixture, x)
        posterior = mixture.class_proportions.take(codes, axis=1)
        posterior *= memberships
        likelihoods = posterior.sum(axis=0)
        posterior *= 1 / likelihoods
        log_likelihood += np.log(likelihoods).sum()
        class_counts += compute_soft_counts(posterior, codes, class_count)
        if conditional:
            posterior -= memberships
        else:
            log_likelihood += log_normalizers.sum()
        weighted_sums += posterior @ x
        weights += posterior.sum(axis=1)
    return MixtureStatistics(len(rows), log_likelihood, class_counts, weighted_sums, weights)


def compute_log_likelihoods(mixture: ClassMixture, rows: LabeledRows) -> np.ndarray:
    """Return log p(y | x) of each row."""
    memberships, _ = _compute_memberships(mixture, rows.x)
    proportions = mixture.class_proportions.take(rows.codes, axis=1)
    return np.log(np.einsum("kn,kn->n", memberships, proportions))


def _compute_memberships(mixture: ClassMixture, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return p(kernel | x), kernels by rows, and the log-sum-exp of each row's logits."""
    logits = mixture.coefficients @ x.T
    logits += mixture.offsets[:, None]
    return logits, apply_softmax(logits)
