"""L-BFGS as a pure step, so that `run_iterations` can stop, checkpoint and resume it."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from daskdep_workers.patterns import IterationResult, run_iterations

type Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""Maps a flat parameter vector to the loss and its gradient."""
type Preconditioner = Callable[[np.ndarray], np.ndarray]
"""Multiplies by an approximate inverse Hessian."""
type CurvatureHistory = tuple[tuple[np.ndarray, np.ndarray], ...]
"""The latest steps, each with its change of the gradient."""

HISTORY_SIZE = 10
CONVERGENCE_WINDOW = 4
"""Convergence is tested over this many steps, because a single step may be short by chance."""
ARMIJO_CONSTANT = 1e-4
MAX_LINE_SEARCH_STEPS = 20


class LbfgsState(NamedTuple):
    point: np.ndarray
    value: float
    gradient: np.ndarray
    history: CurvatureHistory = ()
    decreases: tuple[float, ...] = ()
    """The decrease of the loss in each of the latest steps."""


def minimize_lbfgs(
    objective: Objective,
    precondition: Preconditioner,
    start: np.ndarray,
    history: CurvatureHistory = (),
    *,
    name: str,
    max_iter: int,
    tol: float,
) -> IterationResult[LbfgsState]:
    """Minimize until the mean decrease per step is at most `tol`. `objective` may make a pass."""
    return run_iterations(
        partial(take_lbfgs_step, objective, precondition),
        initialize_lbfgs(objective, start, history),
        name=name,
        max_iter=max_iter,
        objective=attrgetter("value"),
        until=partial(has_converged, tol),
    )


def initialize_lbfgs(
    objective: Objective, point: np.ndarray, history: CurvatureHistory = ()
) -> LbfgsState:
    """Start at `point`, optionally with the curvature history of a similar objective."""
    return LbfgsState(point, *objective(point), history)


def has_converged(tol: float, state: LbfgsState) -> bool:
    decreases = state.decreases
    return len(decreases) == CONVERGENCE_WINDOW and sum(decreases) <= CONVERGENCE_WINDOW * tol


def take_lbfgs_step(
    objective: Objective, precondition: Preconditioner, state: LbfgsState
) -> LbfgsState:
    """Take one step with a backtracking line search. If none succeeds, the state is converged."""
    direction = _compute_direction(state, precondition)
    slope, length = float(direction @ state.gradient), 1.0
    for _ in range(MAX_LINE_SEARCH_STEPS):
        if not -slope * length > 1e-15 * abs(state.value):
            break
        step = length * direction
        value, gradient = objective(state.point + step)
        if value <= state.value + ARMIJO_CONSTANT * length * slope:
            history = _update_history(state.history, step, gradient - state.gradient)
            decreases = (*state.decreases, state.value - value)[-CONVERGENCE_WINDOW:]
            return LbfgsState(state.point + step, value, gradient, history, decreases)
        parabola_minimum = -slope * length / (2 * (value - state.value - slope * length))
        length *= min(parabola_minimum, 0.5) if parabola_minimum > 0.1 else 0.1
    return state._replace(decreases=(0.0,) * CONVERGENCE_WINDOW)


def apply_inverse_hessian(
    vector: np.ndarray, history: CurvatureHistory, initial_inverse: Preconditioner
) -> np.ndarray:
    """Multiply by the L-BFGS update of `initial_inverse`, by the two-loop recursion."""
    weights = []
    for step, change in reversed(history):
        weights.append(np.vdot(step, vector) / np.vdot(step, change))
        vector = vector - weights[-1] * change
    vector = initial_inverse(vector)
    for (step, change), weight in zip(history, reversed(weights), strict=True):
        vector = vector + (weight - np.vdot(change, vector) / np.vdot(step, change)) * step
    return vector


def _update_history(
    history: CurvatureHistory, step: np.ndarray, change: np.ndarray
) -> CurvatureHistory:
    if step @ change > 1e-10 * np.sqrt((step @ step) * (change @ change)):
        return (*history, (step, change))[-HISTORY_SIZE:]
    # The loss is concave here, so the earlier curvature would keep the steps too short.
    return ()


def _compute_direction(state: LbfgsState, precondition: Preconditioner) -> np.ndarray:
    """Without a history, the step has at most unit length."""
    if not state.history:
        direction = -precondition(state.gradient)
        return direction / max(1.0, float(np.linalg.norm(direction)))
    step, change = state.history[-1]
    factor = step @ change / (change @ precondition(change))
    return apply_inverse_hessian(-state.gradient, state.history, lambda v: precondition(v) * factor)
