"""The penalized matrix decomposition: maximize uᵀCv over sparse unit vectors, by alternation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskdep.methods.canonical._cross_covariance import CrossCovariance
from daskdep_workers.kernels.canonical.thresholding import SparsityConstraint

type SparseFit = list[tuple[np.ndarray, np.ndarray]]
"""The weights of x and y for each component."""
type ConstraintPair = Sequence[SparsityConstraint]
"""The constraints on x and y, with equally many levels."""


class StoppingRule(NamedTuple):
    max_iter: int
    tol: float


COARSE_STOPPING_RULE = StoppingRule(3, 1e-2)
WARM_START_STOPPING_RULE = StoppingRule(1, 1e-2)


def fit_sparse_components(
    covariance: CrossCovariance,
    constraints: Sequence[ConstraintPair],
    stopping_rule: StoppingRule,
    seed: int,
    warm_starts: Sequence[SparseFit] = (),
) -> tuple[SparseFit, bool]:
    """Fit one component per constraint pair, with deflation; also return whether all converged."""
    fit, all_converged = [], True
    covariance = covariance if warm_starts else covariance.add_sketch(seed, len(constraints))
    for component, constraint_pair in enumerate(constraints):
        y_starts = [start[component][1][:, None] for start in warm_starts]
        u, v, converged = fit_sparse_pair(
            covariance, constraint_pair, stopping_rule, seed, y_starts
        )
        fit.append((u[:, 0], v[:, 0]))
        covariance, all_converged = covariance.deflate_pair(*fit[-1]), all_converged and converged
    return fit, all_converged


def fit_sparse_pair(
    covariance: CrossCovariance,
    constraints: ConstraintPair,
    stopping_rule: StoppingRule,
    seed: int,
    y_starts: Sequence[np.ndarray] = (),
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return u and v with one column per level, and whether all levels converged.

    Each of `y_starts` also has one column per level. Without them, the starts come from the matrix.
    """
    x_constraint, y_constraint = constraints
    u, v = _choose_best_start(covariance, constraints, seed, y_starts)
    active = np.arange(u.shape[1])
    for _ in range(stopping_rule.max_iter):
        previous = v[:, active]
        u[:, active] = x_constraint.select_levels(active).project(covariance.matmat(previous))
        v[:, active] = y_constraint.select_levels(active).project(covariance.rmatmat(u[:, active]))
        active = active[np.linalg.norm(v[:, active] - previous, axis=0) > stopping_rule.tol]
        if not len(active):
            break
    return u, v, not len(active)


def _choose_best_start(
    covariance: CrossCovariance,
    constraints: ConstraintPair,
    seed: int,
    y_starts: Sequence[np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Alternate once from warm starts or else twice, and keep the best start at each level."""
    level_count = len(constraints[0].levels)
    if y_starts:
        x_targets = covariance.matmat(np.hstack(y_starts))
    else:
        initial_weights = covariance.make_initial_weights(seed)
        x_targets = covariance.matmat(initial_weights).repeat(level_count, axis=1)
        if any(constraint.nonnegative for constraint in constraints):
            x_targets = np.hstack([x_targets, -x_targets])
    levels = np.arange(x_targets.shape[1]) % level_count
    project_x, project_y = (constraint.select_levels(levels).project for constraint in constraints)
    u = project_x(x_targets)
    if not y_starts:
        u = project_x(covariance.matmat(project_y(covariance.rmatmat(u))))
    y_targets = covariance.rmatmat(u)
    v = project_y(y_targets)
    objectives = np.einsum("ij,ij->j", v, y_targets)
    relative = np.round(objectives / (objectives.max() or 1), 9).reshape(-1, level_count)
    columns = relative.argmax(axis=0) * level_count + np.arange(level_count)
    return u[:, columns], v[:, columns]


def stack_weights(fit: SparseFit) -> list[np.ndarray]:
    """Return each view's weights as a matrix, features by components."""
    return [np.column_stack(columns) for columns in zip(*fit, strict=True)]


def compute_cosine_similarity(first: SparseFit, second: SparseFit) -> np.ndarray:
    """Return the similarity of each component of `first` with each component of `second`."""
    return np.vstack(stack_weights(first)).T @ np.vstack(stack_weights(second)) / 2
