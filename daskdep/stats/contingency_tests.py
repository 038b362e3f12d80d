"""Tests of independence in a contingency table, for independent or dependent samples."""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_ndtr, ndtri, ndtri_exp, xlogy

from daskdep.stats.exchangeable import ExchangeableSample
from daskdep.stats.subsample_design import SubsampleDesign
from daskdep_workers.kernels.contingency import compute_log_evidence

SIGNIFICANCE_LEVEL = 0.05
MIN_NULL_VARIANCE = 1e-12


def compute_multinomial_log_evidence(table: np.ndarray, prior: float) -> tuple[float, np.ndarray]:
    """Return the Dirichlet-multinomial log evidence of the rows, and its gradient in the counts.

    It includes the normalizing constant, so that tables of different shapes are comparable.
    """
    value, gradient = compute_log_evidence(table, prior)
    return value - compute_log_evidence(np.zeros(table.shape), prior)[0], gradient


def compute_log_bayes_factor(table: np.ndarray, prior: float) -> tuple[float, np.ndarray]:
    """Return the log Bayes factor for dependence against independent margins, and its gradient.

    It is the log of Π Γ(n_ij + prior) / Π Γ(n_i· + prior) Π Γ(n_·j + prior), plus terms that depend
    only on the shape and the total of the table.
    """
    (joint, joint_gradient), (rows, row_gradient), (columns, column_gradient) = (
        compute_multinomial_log_evidence(counts.reshape(1, -1), prior)
        for counts in (table, table.sum(axis=1), table.sum(axis=0))
    )
    gradient = joint_gradient.reshape(table.shape) - row_gradient.T - column_gradient
    return joint - rows - columns, gradient


def compute_expected_counts(table: np.ndarray) -> np.ndarray:
    """Return the expected table under independence."""
    return np.outer(table.sum(axis=1), table.sum(axis=0)) / max(table.sum(), 1)


def compute_deviance_residuals(table: np.ndarray) -> np.ndarray:
    """Return the signed root deviance of each cell's 2 × 2 table: N(0, 1) under independence."""
    total, rows, columns = table.sum(), table.sum(axis=1, keepdims=True), table.sum(axis=0)
    cells = table, rows - table, columns - table, total - rows - columns + table
    margins = rows, total - rows, columns, total - columns
    cell_terms = sum(xlogy(counts, counts) for counts in cells)
    margin_terms = sum(xlogy(counts, counts) for counts in margins)
    deviance = 2 * (cell_terms - margin_terms + xlogy(total, total))
    return np.sign(table - compute_expected_counts(table)) * np.sqrt(np.maximum(deviance, 0))


def find_significant_cells(residuals: np.ndarray, heldout_residuals: np.ndarray) -> np.ndarray:
    """Return 1 for cells significantly above their expected count, -1 for those below, else 0.

    A table whose categories were fitted overstates the dependence. A cell must therefore pass a
    two-sided, Bonferroni-corrected test on `residuals`, and a one-sided test in the same direction
    on the mean of `heldout_residuals`, which has one table per replicate.
    """
    signs = np.sign(residuals)
    is_significant = np.abs(residuals) > -ndtri(SIGNIFICANCE_LEVEL / 2 / residuals.size)
    is_confirmed = (signs * heldout_residuals).mean(axis=0) > -ndtri(SIGNIFICANCE_LEVEL)
    return (signs * is_significant * is_confirmed).astype(np.int64)


def compute_conditional_residuals(
    design: SubsampleDesign,
    labels: Sequence[np.ndarray],
    shape: Sequence[int],
    permutation_count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return a z-score of each cell that allows for `design`; 0 if the cell cannot be tested.

    It is that of the design's most significant level, with Bonferroni's correction.
    """
    indicators = [np.eye(size)[values] for size, values in zip(shape, labels, strict=True)]
    samples = design.prepare_test(indicators, per_feature=True) if len(labels[0]) > 1 else []
    if not samples:
        return np.zeros(shape)
    z_scores = np.array([_compute_z_scores(sample, permutation_count, rng) for sample in samples])
    largest = np.take_along_axis(z_scores, np.abs(z_scores).argmax(axis=0)[None], axis=0)[0]
    log_tails = log_ndtr(-np.abs(largest)) + np.log(len(samples))
    return -np.sign(largest) * ndtri_exp(np.minimum(log_tails, np.log(0.5)))


def _compute_z_scores(
    sample: ExchangeableSample, permutation_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Divide the cross products of two views by their standard deviations under permutations."""
    (x, y), orders = sample.views, sample.draw_permutations(rng, permutation_count)
    variances = np.mean([(x.T @ y.take(order, axis=0)) ** 2 for order in orders], axis=0)
    return x.T @ y / np.sqrt(np.maximum(variances, MIN_NULL_VARIANCE))


def shrink_to_residuals(table: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Shrink `table` toward independence until its residuals are no larger than `residuals`.

    This is a first-order correction by the mean design effect (Rao and Scott 1981).
    """
    expected = compute_expected_counts(table)
    norm, target_norm = np.linalg.norm(compute_deviance_residuals(table)), np.linalg.norm(residuals)
    return table if norm <= target_norm else expected + (table - expected) * target_norm / norm
