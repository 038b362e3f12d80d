"""Selects the bandwidth and mixture variance of discriminative clustering on validation folds."""

from dataclasses import replace
from functools import partial
from itertools import product
from typing import Literal

import numpy as np

from daskdep.methods.metric._clustering_objective import ClusteringObjective
from daskdep.methods.metric._model_selection import (
    MAX_CANDIDATE_ITER,
    apply_one_standard_error_rule,
    subtract_covariate_gain,
)
from daskdep.methods.metric._supervision import NEGLIGIBLE_GAIN, RANK_TOLERANCE, SupervisedData
from daskdep_workers.kernels.contingency import compute_row_distributions
from daskdep_workers.kernels.kmeans import fit_kmeans
from daskdep_workers.kernels.memberships import compute_center_scores, find_nearest_centers
from daskdep_workers.kernels.metric.class_mixture import LabeledRows
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import map_tasks

RELATIVE_BANDWIDTHS = (0.3, 0.15)
"""The candidates, in units of the spacing of k-means centers."""
RELATIVE_MIXTURE_VARIANCES = (50.0, 8.0, 1.0)
"""The candidates, in units of the squared spacing."""
MIN_COMMON_FACTOR_RATIO = 10
"""Common factors are strong if the mean variance is this many times the median principal one."""
MIN_VALIDATION_ROWS = 2000
"""More than for a density, because hard clusters give noisier scores."""
CANDIDATE_TOLERANCE = 1e-4


def list_candidates(
    supervised: SupervisedData,
    n_clusters: int,
    prior: float,
    balance: float,
    bandwidth: float | None,
    mixture_variance: float | Literal["auto"] | None,
) -> list[ClusteringObjective]:
    """Return an objective for each combination of the unspecified values, the preferred first."""
    spacing = _compute_center_spacing(supervised.subsample.x, n_clusters, supervised.seed)
    bandwidths = [bandwidth] if bandwidth else [spacing * value for value in RELATIVE_BANDWIDTHS]
    default_variances = [spacing**2 * value for value in RELATIVE_MIXTURE_VARIANCES]
    variances = default_variances if mixture_variance == "auto" else [mixture_variance]
    candidates = [
        ClusteringObjective(supervised.scales, n_clusters, prior, balance, *values)
        for values in product(bandwidths, variances)
    ]
    if not bandwidth and mixture_variance in ("auto", None):
        candidates += _list_residual_candidates(supervised, candidates[0])
    return candidates


def select_objective(
    supervised: SupervisedData, candidates: list[ClusteringObjective]
) -> tuple[ClusteringObjective, float | None]:
    """Return the first candidate that is not clearly worse than the best, and its held-out gain."""
    if len(candidates) == 1:
        return candidates[0], None
    rows, masks = supervised.subsample, supervised.make_validation_masks(MIN_VALIDATION_ROWS)
    scores = map_tasks(
        partial(_score_candidate, rows, supervised.seed),
        list(product(candidates, masks)),
        name="choose_smoothing",
        flops_per_item=candidates[0].estimate_restart_flops(rows, MAX_CANDIDATE_ITER),
    )
    gains = supervised.compute_gains(masks, np.concatenate(scores).reshape(len(candidates), -1))
    index = apply_one_standard_error_rule(gains, 2 * NEGLIGIBLE_GAIN * supervised.scales.entropy)
    return candidates[index], subtract_covariate_gain(supervised, gains[index])


def _compute_center_spacing(x: np.ndarray, n_clusters: int, seed: int) -> float:
    """Return the median distance from a k-means center to the nearest other one."""
    centers = np.unique(fit_kmeans(x, n_clusters, make_generator(seed, "spacing")), axis=0)
    squared_distances = (centers**2).sum(axis=1) - 2 * compute_center_scores(centers, centers)
    np.fill_diagonal(squared_distances, np.inf)
    return float(np.sqrt(np.median(squared_distances.min(axis=1))))


def _list_residual_candidates(
    supervised: SupervisedData, default: ClusteringObjective
) -> list[ClusteringObjective]:
    """Return candidates on the scale of the residual variance, if x has strong common factors.

    The default bandwidths would oversmooth structure on that scale.
    """
    scales, variances = default.scales, default.scales.axes.variances
    variances = variances[variances > RANK_TOLERANCE * scales.std**2]
    residual_std = float(np.sqrt(variances[len(variances) // 2]))
    if MIN_COMMON_FACTOR_RATIO * residual_std**2 > scales.std**2:
        return []
    scales = scales._replace(std=residual_std)
    residual = replace(default, scales=scales, mixture_variance=None, shrinks_common_factors=True)
    x = residual.shrink_common_factors(supervised.subsample.x)
    spacing = _compute_center_spacing(x, default.n_clusters, supervised.seed)
    return [replace(residual, bandwidth=spacing * value) for value in RELATIVE_BANDWIDTHS]


def _score_candidate(
    rows: LabeledRows, seed: int, candidate: tuple[ClusteringObjective, np.ndarray]
) -> np.ndarray:
    """Fit on the training rows, and return log p(class | cluster) of each validation row."""
    objective, is_validation = candidate
    training, validation = rows.take(~is_validation), rows.take(is_validation)
    result = objective.run_restart(training, MAX_CANDIDATE_ITER, CANDIDATE_TOLERANCE, seed, 0)
    table = objective.compute_hard_table(training, result.state.point)
    probabilities = compute_row_distributions(table, objective.scales.class_count)
    labels = find_nearest_centers(validation.x, objective.unflatten_prototypes(result.state.point))
    return np.log(probabilities[labels, validation.codes])
