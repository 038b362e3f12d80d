"""The scale, order and sign conventions of the sources, and the notes of a result."""

from typing import NamedTuple

import numpy as np

from daskdep.methods.decomposition._ica.newton import UnmixingEstimate
from daskdep.stats.linear import compute_signs
from daskdep.views import BlockDataset

MIN_SAMPLES_PER_PARAMETER = 3


class IndependentComponents(NamedTuple):
    """The matrices apply to preprocessed channels. `unmixing` has an intercept of 0."""

    unmixing: np.ndarray
    mixing: np.ndarray
    variance_explained: np.ndarray
    score_bandwidths: np.ndarray | None


def standardize_components(
    estimate: UnmixingEstimate, covariance: np.ndarray
) -> IndependentComponents:
    """Scale the sources to unit variance, sort them by explained variance, and fix their signs."""
    unmixing, bandwidths = estimate.unmixing[:, :-1], estimate.score_bandwidths
    cross_covariance = unmixing @ covariance
    scales = np.sqrt(np.einsum("ij,ij->i", cross_covariance, unmixing))[:, None]
    unmixing, cross_covariance = unmixing / scales, cross_covariance / scales
    mixing = np.linalg.solve(cross_covariance @ unmixing.T, cross_covariance).T
    variance_explained = (mixing**2).sum(axis=0) / covariance.trace()
    order = np.argsort(-variance_explained, kind="stable")
    signs = compute_signs(mixing / np.sqrt(covariance.diagonal())[:, None])
    return IndependentComponents(
        np.column_stack([(unmixing * signs[:, None])[order], np.zeros(len(order))]),
        (mixing * signs)[:, order],
        variance_explained[order],
        None if bandwidths is None else bandwidths[order],
    )


def collect_size_notes(n_sources: int, n_components: int | None, data: BlockDataset) -> list[str]:
    notes = []
    if n_sources < (n_components or data.views["x"].feature_count):
        notes.append(f"n_components is capped at {n_sources}, the rank of x.")
    if n_sources > 1 and data.n_samples < MIN_SAMPLES_PER_PARAMETER * n_sources**2:
        notes.append(
            f"n_samples={data.n_samples:,} is small for {n_sources} sources, so the fit may "
            "overfit. Consider a smaller n_components."
        )
    return notes


def format_outlier_note(excluded_fraction: float) -> str:
    return (
        f"x: excluded about {excluded_fraction:.2%} of the samples from the fit as outliers. "
        "Their sources are still computed."
    )


def collect_estimate_notes(estimate: UnmixingEstimate, *, has_lags: bool) -> list[str]:
    notes = []
    if estimate.n_unidentified:
        notes.append(
            f"{estimate.n_unidentified} sources are too close to Gaussian to be separated at this "
            "sample size." + ("" if has_lags else " If x is a time series, pass lags.")
        )
    if not estimate.converged:
        notes.append("ica has not converged. Increase max_iter, or decrease n_components.")
    return notes
