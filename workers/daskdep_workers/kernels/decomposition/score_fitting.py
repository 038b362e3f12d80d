"""Fits each source's log density to its histogram, by Poisson regression on a kernel basis.

Bases of several bandwidths are averaged with weights proportional to their marginal likelihood
(evidence). See `source_scores` for the coordinate u.
"""

import math
from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.decomposition.source_scores import (
    NODE_COUNT,
    AsinhGrid,
    ScoreFunctions,
)
from daskdep_workers.kernels.gram import Kernel

LANDMARK_COUNTS = (0, 5, 7, 10, 14, 20, 28, 40, 56, 80)
MIN_BASES_BEFORE_STOPPING = 4
MAX_LOG_EVIDENCE_DEFICIT = 3.0
"""Finer bases are skipped once two consecutive ones are this far below the best log evidence."""
KERNEL_COLUMNS = slice(4, None)
"""The columns of the design matrix that follow its four parametric terms."""
INITIAL_PRIOR_SD = 2.0
"""The prior standard deviation of a kernel's weight, which is a step in the log density."""
MIN_PRIOR_SD = 0.05
MAX_PRIOR_SD = 30.0
PARAMETRIC_PRIOR_PRECISION = 0.01
MAX_NEWTON_STEPS = 30
MAX_LINE_SEARCH_STEPS = 30
SMOOTHING_FILTER = np.array([math.comb(24, k) for k in range(25)]) / 2**24
"""A binomial filter of half the finest bandwidth. Finer detail would create a local optimum at the
current estimate of a discrete source."""


class KernelBasis(NamedTuple):
    """Kernels on the grid's nodes, and their integrals, which are terms of -log p."""

    kernels: np.ndarray
    integrals: np.ndarray
    bandwidth: float
    """In grid steps."""


def make_kernel_bases(kernel_name: str) -> list[KernelBasis]:
    """Return bases from coarse to fine. The integral of each kernel is a step of height about 1."""
    nodes, bases = np.arange(NODE_COUNT, dtype=float)[:, None], []
    for count in LANDMARK_COUNTS:
        bandwidth = (NODE_COUNT - 1) / (count - 1) if count else np.inf
        landmarks = np.linspace(0, NODE_COUNT - 1, count)[:, None]
        kernels = Kernel(kernel_name, bandwidth)(nodes, landmarks) / (2.5 * bandwidth)
        bases.append(KernelBasis(kernels, np.cumsum(kernels, axis=0) - kernels / 2, bandwidth))
    return bases


def fit_score_functions(
    grid: AsinhGrid, histograms: np.ndarray, bases: list[KernelBasis]
) -> ScoreFunctions:
    """Fit the score function of each source to its row of `histograms`."""
    nodes = grid.start[:, None] + grid.spacing[:, None] * np.arange(NODE_COUNT)
    fits = [_fit_derivatives(*source, bases) for source in zip(nodes, histograms, strict=True)]
    derivatives, bandwidths = map(np.array, zip(*fits, strict=True))
    information = _compute_fisher_information(
        derivatives / np.cosh(nodes), np.sinh(nodes), histograms
    )
    # Outside the grid, the density must decay at least as fast as 1 / |y|.
    derivatives[:, 0], derivatives[:, -1] = (
        np.minimum(derivatives[:, 0], -1),
        np.maximum(derivatives[:, -1], 1),
    )
    return ScoreFunctions(grid, derivatives, bandwidths, information)


def _compute_fisher_information(
    scores: np.ndarray, values: np.ndarray, histograms: np.ndarray
) -> np.ndarray:
    """Return E[ψ²] E[y²] / E[ψy]². The denominator is 1 except for the error of the fit."""
    frequencies = histograms / histograms.sum(axis=1, keepdims=True)
    centered = values - (frequencies * values).sum(axis=1, keepdims=True)
    score_variance, variance, covariance = (
        (frequencies * term).sum(axis=1) for term in (scores**2, centered**2, scores * centered)
    )
    return score_variance * variance / (covariance**2 + 1e-300)


def _fit_derivatives(
    nodes: np.ndarray, counts: np.ndarray, bases: list[KernelBasis]
) -> tuple[np.ndarray, float]:
    """Return the model average of d(-log p)/du at `nodes`, and the best basis's bandwidth.

    Besides the kernels, -log p has a constant, the two terms of a Gaussian, and a power-law tail.
    """
    spacing, values, jacobian = nodes[1] - nodes[0], np.sinh(nodes), np.cosh(nodes)
    terms = np.column_stack([np.ones(NODE_COUNT), values, values * values / 2, np.log(jacobian)])
    derivatives = np.column_stack(
        [np.zeros(NODE_COUNT), jacobian, values * jacobian, values / jacobian]
    )
    counts = np.convolve(counts, SMOOTHING_FILTER, "same")
    means, prior_sd = counts + 0.01, INITIAL_PRIOR_SD
    log_evidence, fitted_derivatives = [], []
    for basis in bases:
        design = np.hstack([terms, basis.integrals])
        model = _PoissonRegression(design, jacobian, counts, means, prior_sd)
        log_evidence.append(model.fit())
        means, prior_sd = model.compute_loss_and_means(model.weights)[1], model.prior_sd
        fitted_derivatives.append(np.hstack([derivatives, basis.kernels / spacing]) @ model.weights)
        is_declining = max(log_evidence[-2:]) < max(log_evidence) - MAX_LOG_EVIDENCE_DEFICIT
        if is_declining and len(log_evidence) > MIN_BASES_BEFORE_STOPPING:
            break
    weights = np.exp(np.array(log_evidence) - max(log_evidence))
    bandwidth = bases[weights.argmax()].bandwidth * spacing
    return weights @ np.array(fitted_derivatives) / weights.sum(), bandwidth


class _PoissonRegression:
    """Counts with mean `exposure * exp(-design @ weights)`, and a Gaussian prior on the weights."""

    def __init__(
        self,
        design: np.ndarray,
        exposure: np.ndarray,
        counts: np.ndarray,
        initial_means: np.ndarray,
        prior_sd: float,
    ) -> None:
        self.design, self.exposure, self.counts, self.prior_sd = design, exposure, counts, prior_sd
        self.precision = np.full(design.shape[1], PARAMETRIC_PRIOR_PRECISION)
        self.precision[KERNEL_COLUMNS] = prior_sd**-2
        # Start from the weighted least-squares fit to `initial_means`.
        targets, row_weights = -np.log((initial_means + 1e-6) / exposure), initial_means + 0.01
        hessian = self._compute_hessian(row_weights)
        self.weights = np.linalg.solve(hessian, (row_weights * targets) @ design)

    def compute_loss_and_means(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        predictor = self.design @ weights
        means = self.exposure * np.exp(np.minimum(-predictor, 100))
        return means.sum() + self.counts @ predictor + self.precision @ weights**2 / 2, means

    def fit(self) -> float:
        """Run Newton's method to 0.1 nats; return the Laplace approximation of the log evidence."""
        for _ in range(MAX_NEWTON_STEPS):
            loss, means = self.compute_loss_and_means(self.weights)
            hessian = self._compute_hessian(means)
            covariance = np.linalg.inv(hessian)
            gradient = (self.counts - means) @ self.design + self.precision * self.weights
            step = -covariance @ gradient
            decrease, previous_sd = -(gradient @ step) / 2, self.prior_sd
            log_occam_factor = (np.log(self.precision).sum() - np.linalg.slogdet(hessian)[1]) / 2
            if not decrease < 0.01:
                step = self._backtrack_step(step, loss)
            self.weights = self.weights + step
            if decrease < 10 and len(self.weights[KERNEL_COLUMNS]):
                self._update_prior(covariance.diagonal())
            if decrease < 0.1 and abs(np.log(self.prior_sd / previous_sd)) < 0.1:
                break
        return decrease - loss + log_occam_factor

    def _compute_hessian(self, means: np.ndarray) -> np.ndarray:
        return (self.design.T * means) @ self.design + np.diag(self.precision)

    def _backtrack_step(self, step: np.ndarray, loss: float) -> np.ndarray:
        for _ in range(MAX_LINE_SEARCH_STEPS):
            if self.compute_loss_and_means(self.weights + step)[0] <= loss:
                break
            step = step / 3
        return step

    def _update_prior(self, posterior_variances: np.ndarray) -> None:
        """Apply MacKay's update: the sum of squared weights over their effective number."""
        effective_count = (1 - self.precision * posterior_variances)[KERNEL_COLUMNS].sum()
        prior_sd = np.linalg.norm(self.weights[KERNEL_COLUMNS]) / np.sqrt(
            max(effective_count, 1e-9)
        )
        self.prior_sd = float(np.clip(prior_sd, MIN_PRIOR_SD, MAX_PRIOR_SD))
        self.precision[KERNEL_COLUMNS] = self.prior_sd**-2
