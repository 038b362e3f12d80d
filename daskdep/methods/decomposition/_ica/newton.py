"""Quasi-Newton minimization over unmixing matrices, with one evaluation per iteration.

A step E updates W to about (I + E) W. For independent sources the Hessian couples only E_ij with
E_ji, so it is inverted in 2 × 2 blocks. L-BFGS corrects it for the remaining dependence.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.stats.lbfgs import CurvatureHistory, apply_inverse_hessian
from daskdep_workers.kernels.decomposition.pairwise_hsic import GradientWeights
from daskdep_workers.patterns import IterationResult, run_iterations

HISTORY_SIZE = 7
MAX_STEP_NORM = 0.5
"""The bound on the norm of each row of a step."""


class QuadraticModel(NamedTuple):
    """The second-order expansion of an objective in the step E."""

    loss: float
    gradient: np.ndarray
    curvature: np.ndarray
    """The second derivative with respect to each entry of E."""
    coupling: float
    """The mixed derivative with respect to E_ij and E_ji."""
    noise_decrement: float
    """The Newton decrement gᵀH⁻¹g at one standard error from the minimum."""
    hsic_weights: GradientWeights | None = None
    """Carried to the next evaluation by the single-pass HSIC objective."""

    @classmethod
    def for_rotations(
        cls, loss: float, gradient: np.ndarray, angle_curvature: np.ndarray, noise_decrement: float
    ) -> QuadraticModel:
        """Restrict the steps to skew-symmetric matrices, in which an angle is two entries."""
        return cls(loss, (gradient - gradient.T) / 2, angle_curvature / 2, 0, noise_decrement)

    def solve_hessian(self, matrix: np.ndarray) -> np.ndarray:
        """Multiply by the inverse of the block-diagonal Hessian."""
        determinants = self.curvature * self.curvature.T - self.coupling**2
        return (self.curvature.T * matrix - self.coupling * matrix.T) / determinants


class NewtonState(NamedTuple):
    """The best matrix so far and, once it has been evaluated, its model and the step to try."""

    unmixing: np.ndarray
    model: QuadraticModel | None = None
    step: np.ndarray = np.empty((0, 0))
    history: CurvatureHistory = ()


class UnmixingEstimate(NamedTuple):
    """The result of the final stage."""

    unmixing: np.ndarray
    n_iter: int = 0
    converged: bool = False
    score_bandwidths: np.ndarray | None = None
    n_unidentified: int = 0
    """The number of sources that cannot be separated from some other source."""


type UnmixingObjective = Callable[[np.ndarray, QuadraticModel | None], QuadraticModel]
"""Maps an unmixing matrix, and the model at the last accepted one, to its own model."""


def minimize_newton(
    objective: UnmixingObjective,
    initial_unmixing: np.ndarray,
    *,
    name: str,
    max_iter: int,
    tol: float,
) -> IterationResult[NewtonState]:
    return run_iterations(
        partial(take_newton_step, objective),
        NewtonState(initial_unmixing),
        name=name,
        max_iter=max_iter,
        objective=get_loss,
        until=partial(has_converged, tol),
    )


def take_newton_step(objective: UnmixingObjective, state: NewtonState) -> NewtonState:
    """Evaluate the pending step. Accept it if the loss does not increase, or else shorten it."""
    unmixing, previous, step, history = state
    if previous is not None:
        unmixing = compute_cayley_transform(step) @ unmixing
    model = objective(unmixing, previous)
    if previous is not None:
        slope, increase = np.vdot(previous.gradient, step), model.loss - previous.loss
        if not increase <= 0:
            return state._replace(step=step * max(0.1, -slope / (2 * (increase - slope))))
        gradient_change = model.gradient - previous.gradient
        if np.vdot(step, gradient_change) > 0:
            history = (*history, (step, gradient_change))[-HISTORY_SIZE:]
    step = -apply_inverse_hessian(model.gradient, history, model.solve_hessian)
    norm = float(np.linalg.norm(step, axis=1).max())
    return NewtonState(unmixing, model, step * MAX_STEP_NORM / max(norm, MAX_STEP_NORM), history)


def has_converged(tol: float, state: NewtonState) -> bool:
    """Return whether the next step is at most `tol` standard errors long."""
    if state.model is None:
        return False
    return bool(-np.vdot(state.model.gradient, state.step) <= tol**2 * state.model.noise_decrement)


def get_loss(state: NewtonState) -> float:
    return state.model.loss if state.model else np.inf


def compute_cayley_transform(step: np.ndarray) -> np.ndarray:
    """Approximate exp(step) to second order. It is orthogonal if `step` is skew-symmetric."""
    identity = np.eye(len(step))
    return np.linalg.solve(identity - step / 2, identity + step / 2)


def compute_log_determinant(unmixing: np.ndarray) -> float:
    """Return log |det W| without the intercept, or log det(WWᵀ) / 2 if W is not square."""
    triangle = np.asarray(np.linalg.qr(unmixing[:, :-1].T, mode="r"))
    return float(np.log(np.abs(triangle.diagonal())).sum())
