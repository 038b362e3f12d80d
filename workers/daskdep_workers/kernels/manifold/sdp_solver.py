"""An interior-point solver for max tr(CX) over X ⪰ 0, subject to aᵀXa = b for each row a of A.

Every constraint has rank one, so the Schur complement is (AXAᵀ) ∘ (AZ⁻¹Aᵀ). A rigid graph has no
strictly feasible X, so each constraint is elastic: it may be violated, with an L1 penalty so large
that it rarely is. The dual is min bᵀy, subject to Z = Aᵀdiag(y)A - C ⪰ 0 and |y| ≤ penalty.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array

VIOLATION_PENALTY = 1e4
"""In units of the smallest uniform y that is feasible."""
STEP_TO_BOUNDARY_FRACTION = 0.95
VIOLATION_SIGNS = np.array([[1.0], [-1.0]])


class SdpIterate(NamedTuple):
    gram: np.ndarray
    """X."""
    violations: np.ndarray
    """The positive and the negative part of each aᵀXa - b, with shape (2, constraints)."""
    multipliers: np.ndarray
    """y."""
    error: float = np.inf
    """The maximum of the relative duality gap and the relative residual."""
    has_stalled: bool = False


class RankOneSdp(NamedTuple):
    """The program in a basis with AᵀA = I, scaled so that λ_max(C) and the mean of b are 1."""

    incidence: csr_array
    basis: np.ndarray
    """A is `incidence @ basis`. The sparse factor makes products with A cheap."""
    targets: np.ndarray
    """b."""
    objective_matrix: np.ndarray
    """C."""

    def make_initial_iterate(self) -> SdpIterate:
        n_constraints, order = len(self.targets), len(self.objective_matrix)
        scale = n_constraints / order
        violations = np.full((2, n_constraints), scale / VIOLATION_PENALTY)
        return SdpIterate(scale * np.eye(order), violations, np.full(n_constraints, 2.0))

    def multiply_constraints(self, matrix: np.ndarray) -> np.ndarray:
        """Return A @ matrix."""
        return self.incidence @ (self.basis @ matrix)

    def evaluate_constraints(self, matrix: np.ndarray) -> np.ndarray:
        """Return diag(A @ matrix @ Aᵀ)."""
        return np.einsum("ij,ij->i", self.multiply_constraints(matrix), self.incidence @ self.basis)

    def apply_adjoint(self, weights: np.ndarray) -> np.ndarray:
        """Return Aᵀ diag(weights) A."""
        weighted = (self.incidence @ self.basis) * weights[:, None]
        return self.basis.T @ (self.incidence.T @ weighted)

    def take_step(self, iterate: SdpIterate) -> SdpIterate:
        """Take a Mehrotra predictor-corrector step, or stall if a factorization fails."""
        try:
            system = _NewtonSystem(self, iterate)
            predictor = system.solve_direction(0.0, None)
            gap = system.compute_gap()
            predicted_gap = system.compute_gap(predictor, *system.find_step_lengths(predictor))
            centering = max((predicted_gap / gap) ** 2, 0.01)
            barrier = centering * gap / (len(iterate.gram) + iterate.violations.size)
            corrector = system.solve_direction(barrier, predictor)
            primal_length, dual_length = system.find_step_lengths(corrector)
        except np.linalg.LinAlgError:
            return iterate._replace(has_stalled=True)
        gram = iterate.gram + primal_length * corrector.gram
        violations = iterate.violations + primal_length * corrector.violations
        multipliers = iterate.multipliers + dual_length * corrector.multipliers
        residual = self.targets - self.evaluate_constraints(gram) + violations[0] - violations[1]
        gap = system.compute_gap(corrector, primal_length, dual_length)
        error = max(
            gap / np.vdot(self.objective_matrix, gram),
            float(np.linalg.norm(residual) / np.linalg.norm(self.targets)),
        )
        return SdpIterate(gram, violations, multipliers, error)


class _SearchDirection(NamedTuple):
    gram: np.ndarray
    violations: np.ndarray
    multipliers: np.ndarray
    slack: np.ndarray


class _NewtonSystem:
    """The Newton system at an iterate, for the Helmberg-Kojima-Monteiro (HKM) direction."""

    def __init__(self, program: RankOneSdp, iterate: SdpIterate) -> None:
        from scipy.linalg import cho_factor
        from scipy.linalg.blas import dsyrk

        self.program, self.iterate = program, iterate
        self.slack = program.apply_adjoint(iterate.multipliers) - program.objective_matrix
        self.bound_slack = VIOLATION_PENALTY - VIOLATION_SIGNS * iterate.multipliers
        gram_factor, self.gram_whitening = _factorize_and_invert(iterate.gram)
        self.slack_whitening = _factorize_and_invert(self.slack)[1]
        self.slack_inverse = self.slack_whitening.T @ self.slack_whitening
        schur = dsyrk(1, program.multiply_constraints(gram_factor).T, trans=1)
        schur *= dsyrk(1, program.multiply_constraints(self.slack_whitening.T).T, trans=1)
        diagonal = np.einsum("ii->i", schur)
        diagonal += 1e-13 * diagonal + (iterate.violations / self.bound_slack).sum(axis=0)
        self.schur_factor = cho_factor(schur, overwrite_a=True, check_finite=False)

    def solve_direction(
        self, barrier: float, predictor: _SearchDirection | None
    ) -> _SearchDirection:
        """Aim at the central path at `barrier`, with the second-order term of `predictor`."""
        from scipy.linalg import cho_solve

        program, iterate, bound_slack = self.program, self.iterate, self.bound_slack
        gram, violations = barrier * self.slack_inverse, barrier / bound_slack
        if predictor is not None:
            gram -= predictor.gram @ predictor.slack @ self.slack_inverse
            violations += (
                predictor.violations * VIOLATION_SIGNS * predictor.multipliers / bound_slack
            )
        values = program.evaluate_constraints(gram) - violations[0] + violations[1]
        multipliers = cho_solve(self.schur_factor, values - program.targets, check_finite=False)
        slack = program.apply_adjoint(multipliers)
        gram -= iterate.gram + iterate.gram @ slack @ self.slack_inverse
        violations += iterate.violations * (VIOLATION_SIGNS * multipliers / bound_slack - 1)
        return _SearchDirection((gram + gram.T) / 2, violations, multipliers, slack)

    def find_step_lengths(self, direction: _SearchDirection) -> tuple[float, float]:
        """Return the primal and the dual step lengths that stay in the interior."""
        primal_ratios = direction.violations / self.iterate.violations
        dual_ratios = -VIOLATION_SIGNS * direction.multipliers / self.bound_slack
        return (
            _find_step_length(self.gram_whitening, direction.gram, primal_ratios),
            _find_step_length(self.slack_whitening, direction.slack, dual_ratios),
        )

    def compute_gap(
        self,
        direction: _SearchDirection | None = None,
        primal_length: float = 0,
        dual_length: float = 0,
    ) -> float:
        """Return the duality gap at the iterate, or after a step along `direction`."""
        gram, violations = self.iterate.gram, self.iterate.violations
        slack, bound_slack = self.slack, self.bound_slack
        if direction is not None:
            gram = gram + primal_length * direction.gram
            violations = violations + primal_length * direction.violations
            slack = slack + dual_length * direction.slack
            bound_slack = bound_slack - dual_length * VIOLATION_SIGNS * direction.multipliers
        return float(np.vdot(gram, slack) + np.vdot(violations, bound_slack))


def _factorize_and_invert(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the Cholesky factor and its inverse."""
    from scipy.linalg.lapack import dtrtri

    factor = np.linalg.cholesky(matrix)
    return factor, dtrtri(factor, lower=1)[0]


def _find_step_length(whitening: np.ndarray, change: np.ndarray, ratios: np.ndarray) -> float:
    min_ratio = min(np.linalg.eigvalsh(whitening @ change @ whitening.T)[0], ratios.min())
    return float(STEP_TO_BOUNDARY_FRACTION / max(-min_ratio, STEP_TO_BOUNDARY_FRACTION))
