"""Estimates the probability that each matched pair is correct, by comparison with a null match.

The optimization aligns even unrelated sets, so a model of the matched pairs alone is biased. The
null match is the best one that shares no pair with the solution; it shows the fit due to chance.
"""

from typing import NamedTuple

import numpy as np

from daskdep.stats.neighbors import find_approximate_neighbors, find_unique_rows
from daskdep_workers.kernels.manifold.match_margins import (
    MatchPredictions,
    compute_excess_log_errors,
    compute_swap_margins,
    predict_matched_rows,
)
from daskdep_workers.kernels.manifold.matching_problem import MatchingProblem
from daskdep_workers.kernels.seeding import draw_subsample, make_generator

LOGISTIC_COEFFICIENTS = np.array([-2.15, 1.8, 2.39, -1.11, 0.71, 1.57, -2.0])
"""Of `compute_predictors`, fitted to simulations by the benchmark `manifold.confidence`."""
ALTERNATIVE_COUNT = 10
MAX_NULL_MATCH_ROWS = 2048
DUPLICATE_CHECK_FEATURES = 8


class MatchResult(NamedTuple):
    match: np.ndarray
    null_match: np.ndarray
    converged: bool
    agreement: np.ndarray | None = None
    """For each row, the fraction of the near-optimal restarts that give it the same match."""


def estimate_confidence(problem: MatchingProblem, result: MatchResult, seed: int) -> np.ndarray:
    """Return a probability for each row of `problem.x`. Duplicate rows divide it equally."""
    log_odds = compute_predictors(problem, result, seed) @ LOGISTIC_COEFFICIENTS
    counts = np.maximum(_count_duplicates(problem.x), _count_duplicates(problem.y)[result.match])
    confidence = (1 + np.tanh(log_odds / 2)) / 2 / counts
    confidence[problem.anchors[:, 0]] = 1
    return confidence


def compute_predictors(problem: MatchingProblem, result: MatchResult, seed: int) -> np.ndarray:
    """Return the design matrix of the logistic model, with one row for each pair.

    The columns are: 1; the pair's margin minus the mean null margin; the mean of that column;
    the excess log error, which is more informative where margins are large; the improvement of the
    alignment over the null match; the log agreement of the restarts; and whether that is missing.
    """
    match, null_match, _, agreement = result
    subsample = draw_subsample(len(match), MAX_NULL_MATCH_ROWS, seed, "decoy")
    null_margin = _compute_margins(
        predict_matched_rows(problem, null_match), match, subsample, seed
    )
    predictions = predict_matched_rows(problem, match)
    margins = _compute_margins(predictions, match, np.arange(len(match)), seed) - null_margin.mean()
    excess_errors = compute_excess_log_errors(predictions) * max(margins.mean(), 0)
    loss, null_loss = (1 + 1e-9 - problem.compute_alignment(pairs) for pairs in (match, null_match))
    improvement = np.arcsinh(10 * np.log(null_loss / loss))
    agreement_terms = (0, 1) if agreement is None else (np.log(agreement), 0)
    columns = 1, margins, margins.mean(), excess_errors, improvement, *agreement_terms
    return np.column_stack(np.broadcast_arrays(*columns))


def _compute_margins(
    predictions: MatchPredictions, forbidden: np.ndarray, x_indices: np.ndarray, seed: int
) -> np.ndarray:
    """Return the margins of `x_indices` over their nearest alternatives other than `forbidden`."""
    _, predicted, targets = predictions
    queries = predicted if len(x_indices) == len(predicted) else predicted[x_indices]
    count, rng = min(ALTERNATIVE_COUNT + 2, len(targets)), make_generator(seed, "rivals")
    candidates = find_approximate_neighbors(targets, queries, count, rng)
    return compute_swap_margins(predictions, x_indices, candidates, forbidden)


def _count_duplicates(features: np.ndarray) -> np.ndarray:
    """Return the number of rows that equal each row, whose matches are interchangeable."""
    unique_indices = find_unique_rows(features[:, :DUPLICATE_CHECK_FEATURES])[1]
    return np.bincount(unique_indices)[unique_indices]
