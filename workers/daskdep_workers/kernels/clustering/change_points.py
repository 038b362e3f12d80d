"""Optimal kernel change-point detection by dynamic programming."""

import numpy as np

PENALTY_FACTOR = 3.0
"""The penalty per change point, as a multiple of the mean gain of the last, spurious ones."""


def find_change_points(
    sums: np.ndarray, boundaries: np.ndarray, n_segments: int, selects_count: bool = False
) -> np.ndarray:
    """Return the indices of the `n_segments + 1` boundaries that maximize Σ |sum|² / length.

    `sums[i]` is the sum of the features of rows `boundaries[i]:boundaries[i + 1]`. With
    `selects_count`, `n_segments` is an upper bound that must be well above the true number.
    """
    scores = _compute_segment_scores(sums, boundaries)
    best_scores, backpointers, objectives = scores[:, 0].copy(), [], [scores[-1, 0]]
    for _ in range(n_segments - 1):
        totals = scores + best_scores
        backpointers.append(totals.argmax(axis=1))
        best_scores = totals[np.arange(len(boundaries)), backpointers[-1]]
        objectives.append(best_scores[-1])
    if selects_count:
        del backpointers[_select_change_point_count(np.array(objectives)) :]
    indices = [len(boundaries) - 1]
    for starts in reversed(backpointers):
        indices.append(int(starts[indices[-1]]))
    return np.array([0, *reversed(indices)])


def _compute_segment_scores(sums: np.ndarray, boundaries: np.ndarray) -> np.ndarray:
    """Return |sum|² / length for each segment, indexed by [stop, start]; -inf if it is empty."""
    cumulative = np.vstack([np.zeros(sums.shape[1]), sums.cumsum(axis=0)])
    scores = cumulative @ cumulative.T
    norms = scores.diagonal().copy()
    for stop, row in enumerate(scores):
        lengths = boundaries[stop] - boundaries[:stop]
        row[:stop] = (norms[stop] + norms[:stop] - 2 * row[:stop]) / lengths
        row[stop:] = -np.inf
    return scores


def _select_change_point_count(objectives: np.ndarray) -> int:
    """Select at least 1 by the slope heuristic, from the optimum for each count from 0."""
    tail = max(len(objectives) // 3, 1)
    penalty = PENALTY_FACTOR * (objectives[-1] - objectives[-1 - tail]) / tail
    penalty += 1e-9 * objectives[-1]
    return 1 + int((objectives - penalty * np.arange(len(objectives)))[1:].argmax())
