"""Selects the mixture's kernel count, bandwidth and coordinates on validation folds."""

from dataclasses import replace
from functools import partial
from itertools import batched, product
from typing import NamedTuple

import numpy as np

from daskdep.errors import InputError
from daskdep.methods.metric._mixture_fitting import (
    LIKELIHOODS,
    Likelihood,
    MixtureFit,
    initialize_mixture,
)
from daskdep.methods.metric._supervision import (
    NEGLIGIBLE_GAIN,
    NormalizationStatistics,
    PartialWhitener,
    SupervisedData,
    quantize_rows,
)
from daskdep_workers.collection import BlockCollection
from daskdep_workers.kernels.metric.class_mixture import (
    ClassMixture,
    LabeledRows,
    compute_log_likelihoods,
)
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import map_tasks

RELATIVE_BANDWIDTHS = 10 ** np.array([0.5, 0.25, 0, -0.25, -0.5])
"""The candidates, in units of `NormalizationStatistics.std`."""
MAX_KERNELS = 1024
MAX_CANDIDATE_KERNELS = 256
MIN_ROWS_PER_KERNEL = 8
MIN_WHITENING_GAIN = 0.04
"""The gain in log-likelihood that justifies whitening, as a fraction of the entropy of y."""
MIN_ENLARGEMENT_GAIN = 0.08
"""The difference between the two largest mixtures that justifies a larger one, likewise."""
MIN_VALIDATION_ROWS = 600
MAX_CANDIDATE_ITER = 80
"""For a fit that is only compared with others, or only initializes another."""
CANDIDATE_TOLERANCE = 3e-4
SOFTMAX_FLOPS = 50
"""A rough cost of the elementwise operations on one logit."""
INTERPRETER_FLOPS = 2e6
"""A rough cost of the Python code in one iteration, during which a thread holds the GIL."""


class SelectedModel(NamedTuple):
    """An initial mixture and its bandwidth, in the coordinates of `supervised`."""

    supervised: SupervisedData
    initial_mixture: ClassMixture
    bandwidth: float
    gains: np.ndarray | None = None
    """Each validation row's log-likelihood minus its log class frequency, if any were held out."""

    def estimate_heldout_information(self) -> float | None:
        return None if self.gains is None else subtract_covariate_gain(self.supervised, self.gains)

    def describe_choices(self, kernel_count: int) -> dict[str, object]:
        """Return the entries of `attrs["chosen"]`."""
        is_whitened = isinstance(self.supervised.whiten, PartialWhitener)
        return {"n_kernels": kernel_count, "bandwidth": self.bandwidth, "whitened": is_whitened}


class CandidateFits(NamedTuple):
    """The mixtures of one size on one training set, with one entry per bandwidth."""

    mixtures: list[ClassMixture]
    log_likelihoods: np.ndarray
    """Bandwidths by validation rows."""


def estimate_fit_flops(rows: LabeledRows, kernel_count: float, iteration_count: int) -> float:
    """Return the cost of a fit that running it in parallel with others can save.

    An iteration is two matrix products and a softmax. Threads gain only what that work exceeds
    the interpreter's by, so fits on small subsamples count as free and run inline.
    """
    array_flops = kernel_count * (4 * rows.x.size + SOFTMAX_FLOPS * len(rows))
    return iteration_count * max(array_flops - INTERPRETER_FLOPS, 0)


def select_model(
    supervised: SupervisedData,
    likelihood: Likelihood,
    n_kernels: int | None,
    bandwidth: float | None,
) -> SelectedModel:
    """Select a mixture of kernels that are spherical in x or, if clearly better, in whitened x.

    Whitening finds classes that differ only along low-variance principal axes.
    """
    original = select_kernels(supervised, likelihood, n_kernels, bandwidth)
    entropy = supervised.scales.entropy
    min_gain = MIN_WHITENING_GAIN * entropy
    if bandwidth or original.gains is None or original.gains.mean() + min_gain > entropy:
        return original
    if (whitened_data := supervised.make_whitened()) is None:
        return original
    whitened = select_kernels(whitened_data, likelihood, n_kernels, None)
    scores = np.array([original.gains, whitened.gains])
    return (original, whitened)[apply_one_standard_error_rule(scores, min_gain)]


def select_kernels(
    supervised: SupervisedData,
    likelihood: Likelihood,
    n_kernels: int | None,
    bandwidth: float | None,
) -> SelectedModel:
    """Select whichever of `n_kernels` and `bandwidth` is None, by validation log-likelihood.

    Among the models that are not clearly worse than the best, the fewest kernels and then the
    largest bandwidth are preferred, because few steps integrate a smooth metric accurately.
    """
    rows, scales, seed = supervised.subsample, supervised.scales, supervised.seed
    max_kernels = min(len(rows), MAX_KERNELS)
    if n_kernels is not None and not 2 <= n_kernels <= max_kernels:
        raise InputError(f"n_kernels must be from 2 to {max_kernels:,}; got n_kernels={n_kernels}.")
    if n_kernels and bandwidth:
        mixture = initialize_mixture(rows, n_kernels, scales, make_generator(seed, "kernels"))
        return SelectedModel(supervised, mixture, bandwidth)

    bandwidths = [bandwidth] if bandwidth else (scales.std * RELATIVE_BANDWIDTHS).tolist()
    masks = supervised.make_validation_masks(MIN_VALIDATION_ROWS)
    fit = partial(_fit_candidates, likelihood, rows, scales, bandwidths, seed)
    mixtures: list[ClassMixture] = []
    scores = np.empty((0, sum(mask.sum() for mask in masks)))
    for counts in [[n_kernels]] if n_kernels else _list_kernel_counts(supervised):
        mean_count = sum(counts) / len(counts)
        flops = estimate_fit_flops(rows, mean_count, len(bandwidths) * MAX_CANDIDATE_ITER)
        candidates = list(product(counts, masks))
        fits = map_tasks(fit, candidates, name="choose_density", flops_per_item=flops)
        for folds in batched(fits, len(masks), strict=True):
            mixtures += folds[0].mixtures
            scores = np.vstack([scores, np.hstack([fold.log_likelihoods for fold in folds])])
        best_by_count = scores.mean(axis=1).reshape(-1, len(bandwidths)).max(axis=1)
        if np.ptp(best_by_count[-2:]) < MIN_ENLARGEMENT_GAIN * scales.entropy:
            break
    index = apply_one_standard_error_rule(scores, NEGLIGIBLE_GAIN * scales.entropy)
    gains = supervised.compute_gains(masks, scores[index])
    return SelectedModel(supervised, mixtures[index], bandwidths[index % len(bandwidths)], gains)


def subtract_covariate_gain(supervised: SupervisedData, gains: np.ndarray) -> float:
    """Return the mean of `gains`, minus that of a mixture on the covariates if there are any.

    I(x; y) - I(covariates; y) is a lower bound on I(x; y | covariates), so it is at most 0 if the
    covariates explain the dependence of x and y.
    """
    covariates = supervised.covariates
    if covariates is None or not np.ptp(covariates, axis=0).any():
        return float(gains.mean())
    rows = LabeledRows(quantize_rows(covariates), supervised.subsample.codes)
    baseline = select_kernels(replace(supervised, subsample=rows), "conditional", None, None)
    assert baseline.gains is not None
    return float(gains.mean() - max(baseline.gains.mean(), 0))


def apply_one_standard_error_rule(scores: np.ndarray, tolerance: float) -> int:
    """Return the first candidate within one paired standard error, or `tolerance`, of the best.

    `scores` is candidates by validation rows.
    """
    differences = scores[scores.mean(axis=1).argmax()] - scores
    standard_errors = differences.std(axis=1) / np.sqrt(scores.shape[1])
    return int(np.argmax(differences.mean(axis=1) <= np.maximum(standard_errors, tolerance)))


def _list_kernel_counts(supervised: SupervisedData) -> list[list[int]]:
    """Return the counts of the first round and, if the rows suffice, of an optional second one."""
    class_count, row_count = supervised.observed_class_count, len(supervised.subsample)
    max_count = max(class_count, min(row_count // MIN_ROWS_PER_KERNEL, MAX_CANDIDATE_KERNELS))
    counts = (class_count, max(2 * class_count, 10), max(3 * class_count, 30))
    first_round = sorted({min(count, max_count) for count in counts})
    larger_count = max(5 * class_count, 72)
    return [first_round, [larger_count]] if larger_count <= max_count else [first_round]


def _fit_candidates(
    likelihood: Likelihood,
    rows: LabeledRows,
    scales: NormalizationStatistics,
    bandwidths: list[float],
    seed: int,
    candidate: tuple[int, np.ndarray],
) -> CandidateFits:
    kernel_count, is_validation = candidate
    training, validation = rows.take(~is_validation), rows.take(is_validation)
    rng, blocks = make_generator(seed, "kernels"), BlockCollection.from_block(training)
    initial_fit = MixtureFit(initialize_mixture(training, kernel_count, scales, rng))
    fitters = [LIKELIHOODS[likelihood](scales, value, CANDIDATE_TOLERANCE) for value in bandwidths]
    mixtures = [fitter.fit(blocks, initial_fit, MAX_CANDIDATE_ITER).mixture for fitter in fitters]
    log_likelihoods = [compute_log_likelihoods(mixture, validation) for mixture in mixtures]
    return CandidateFits(mixtures, np.array(log_likelihoods))
