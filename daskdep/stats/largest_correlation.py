"""The null distribution and the bias of the largest sample canonical correlation."""

import numpy as np
from scipy.special import expit, gammaincc, logit

MIN_SQUARED_CORRELATION = 1e-12
TRACY_WIDOM_GAMMA = 46.446, 0.186054, 9.84801
"""The shape, scale and shift of a gamma approximation of the Tracy-Widom law (Chiani 2014)."""
TRACY_WIDOM_QUANTILE = 0.9793
"""The 95% quantile."""


def compute_tracy_widom_tail(scores: np.ndarray) -> np.ndarray:
    shape, scale, shift = TRACY_WIDOM_GAMMA
    return gammaincc(shape, np.maximum(scores + shift, 0) / scale)


def compute_joint_kurtosis(x: np.ndarray, y: np.ndarray, step_count: int) -> np.ndarray:
    """Return E[|x|²|y|²] over its Gaussian value, without the first k canonical pairs, from k = 0.

    `x` and `y` are whitened. It is the factor by which a per-sample scale that they share inflates
    the null variance of their correlations (Muirhead and Waternaux 1980).
    """
    left, singular_values, right = np.linalg.svd(x.T @ y / len(x), full_matrices=False)
    x_norms = _compute_remaining_norms(x, left[:, :step_count])
    y_norms = _compute_remaining_norms(y, right[:step_count].T)
    gaussian = x_norms.mean(axis=1) * y_norms.mean(axis=1)
    gaussian += 2 * np.cumsum(singular_values[::-1] ** 2)[::-1][:step_count]
    observed = np.einsum("kn,kn->k", x_norms, y_norms) / len(x)
    return observed / np.maximum(gaussian, MIN_SQUARED_CORRELATION)


def _compute_remaining_norms(view: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Return the rows' squared norms without the first k orthonormal `axes`, for each k from 0."""
    earlier = np.tri(axes.shape[1], k=-1) @ (axes.T @ view.T) ** 2
    return np.einsum("ij,ij->i", view, view) - earlier


def standardize_correlation(
    correlation: np.ndarray,
    x_rank: np.ndarray | int,
    y_rank: np.ndarray | int,
    dof: np.ndarray | int,
) -> np.ndarray:
    """Return the Tracy-Widom score of the largest canonical correlation."""
    mean, scale = _compute_logit_moments(x_rank, y_rank, dof)
    squared = np.clip(correlation**2, MIN_SQUARED_CORRELATION, 1 - MIN_SQUARED_CORRELATION)
    return (logit(squared) - mean) / scale


def _compute_logit_moments(
    x_rank: np.ndarray | int, y_rank: np.ndarray | int, dof: np.ndarray | int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centering and scaling of logit(r²), from theorem 1 of Johnstone (2008)."""
    gamma, phi = (2 * np.arcsin(np.sqrt((rank - 0.5) / (dof - 1))) for rank in (x_rank, y_rank))
    cubed_scale = 16 / ((dof - 1.0) ** 2 * np.sin(phi + gamma) ** 2 * np.sin(phi) * np.sin(gamma))
    return 2 * np.log(np.tan((phi + gamma) / 2)), np.cbrt(cubed_scale)


def convert_critical_value(dof: int, axis_counts: tuple[int, int], critical_value: float) -> float:
    """Return the population correlation whose estimate would have the score `critical_value`."""
    mean, scale = _compute_logit_moments(*axis_counts, dof)
    correlation = np.sqrt(expit(mean + scale * critical_value))
    return debias_correlation(correlation, axis_counts[0] / dof, axis_counts[1] / dof)


def debias_correlation(sample_correlation: float, x_ratio: float, y_ratio: float) -> float:
    """Return the population canonical correlation ρ that gives `sample_correlation`, or else 0.

    With a = `x_ratio` and b = `y_ratio` features per sample and r = ρ², the squared sample
    correlation tends to (r + a - ar)(r + b - br) / r. This is a quadratic equation in r.
    """
    a, b = x_ratio, y_ratio
    quadratic, linear = (1 - a) * (1 - b), sample_correlation**2 - a - b + 2 * a * b
    discriminant = linear**2 - 4 * quadratic * a * b
    if linear < 0 or discriminant < 0:
        return 0.0
    return float(np.sqrt((linear + np.sqrt(discriminant)) / (2 * quadratic)))
