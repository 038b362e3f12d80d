"""A fitted Gaussian model of two views, and the outputs that describe it.

With canonical correlations P and weights U, the factor loadings are W = ΣU√P and the noise
covariance is Ψ = Σ - WWᵀ (Bach and Jordan 2005, with M = √P for both views).
"""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from daskdep.contract import FEATURES, Output
from daskdep.methods.bayesian._statistics import VIEW_NAMES, PrincipalAxes
from daskdep.stats.linear import compute_leading_svd, compute_signs
from daskdep.views import BlockDataset
from daskdep_workers.kernels.bayesian.latent_products import BOTH_VIEWS
from daskdep_workers.kernels.wishart import (
    compute_log_determinant,
    compute_qr_factor,
    compute_whitener,
)

Probability = Annotated[float, Field(gt=0, lt=1)]

MAX_DEFAULT_COMPONENTS = 10
MAX_SPECIFIC_FACTORS = 10
MAX_CORRELATION = 1 - 1e-12

_BY_SAMPLE = "sample", "component"
_BY_FEATURE = FEATURES, "component"
_declare_prediction = partial(
    Output, ("sample", FEATURES), optional=True, constant="mean", has_input_units=True
)

MODEL_OUTPUTS = {
    "model_correlation": Output(("component",), "Correlation of the scores under the model"),
    "latent": Output(_BY_SAMPLE, "Mean of z given the observed views", optional=True),
    "latent_variance": Output(("component",), "Variance of z given both views"),
    "log_density": Output(("sample",), "Log density of the observed views", optional=True),
    "{view}/centre": Output(
        (FEATURES,), "Mean under the model", constant="mean", has_input_units=True
    ),
    "{view}/variance": Output((FEATURES,), "Variance under the model"),
    "{view}/weights": Output(_BY_FEATURE, "Canonical weight of the centered feature"),
    "{view}/loadings": Output(_BY_FEATURE, "Correlation of the feature with the score"),
    "{view}/factor_loadings": Output(_BY_FEATURE, "W, the regression coefficient on z"),
    "{view}/specific_weights": Output((FEATURES, "factor"), "Weight of the residual given z"),
    "{view}/whitening": Output((FEATURES, "axis"), "Map to coordinates with identity covariance"),
    "{view}/outside_variance": Output((), "Variance outside the span of the training samples"),
    "{view}/log_peak": Output((), "Log density at the mean"),
    "{view}/latent_variance": Output(("component",), "Variance of z given this view"),
    "{view}/scores": Output(_BY_SAMPLE, "Canonical score", optional=True),
    "{view}/latent": Output(_BY_SAMPLE, "Mean of z given this view", optional=True),
    "{view}/specific_scores": Output(("sample", "factor"), "View-specific score", optional=True),
    "{view}/predicted": _declare_prediction("Mean given the other view"),
    "{view}/predicted_lower": _declare_prediction("Lower bound of the prediction interval"),
    "{view}/predicted_upper": _declare_prediction("Upper bound of the prediction interval"),
}


class JointGaussian(NamedTuple):
    """The distribution of [x, y] in the coordinates of their principal axes."""

    axes: Sequence[PrincipalAxes]
    mean: np.ndarray
    covariance: np.ndarray
    complement_variances: Sequence[float] = (0, 0)
    """Each view's isotropic variance in the orthogonal complement of its axes."""

    @property
    def columns(self) -> tuple[slice, slice]:
        return slice(self.axes[0].rank), slice(self.axes[0].rank, None)

    def get_view_covariance(self, view: int) -> np.ndarray:
        return self.covariance[self.columns[view], self.columns[view]]

    def get_complement_variance(self, view: int) -> float:
        axes = self.axes[view]
        return self.complement_variances[view] if axes.n_features > axes.rank else 0.0

    def compute_canonical_pairs(self, n_components: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the leading correlations and each view's weights.

        The signs make the largest loading of x positive.
        """
        x_whitener, y_whitener = (
            np.linalg.inv(np.linalg.cholesky(self.get_view_covariance(view))) for view in BOTH_VIEWS
        )
        cross_correlation = x_whitener @ self.covariance[self.columns] @ y_whitener.T
        left, correlation, right = compute_leading_svd(cross_correlation[None], n_components)
        x_weights, y_weights = x_whitener.T @ left[0], y_whitener.T @ right[0]
        signs = compute_signs(self.compute_loadings(0, x_weights))
        return np.minimum(correlation[0], MAX_CORRELATION), [x_weights * signs, y_weights * signs]

    def compute_feature_variances(self, view: int) -> np.ndarray:
        basis, dual_basis, *_ = self.axes[view]
        span_variances = (dual_basis @ self.get_view_covariance(view) * dual_basis).sum(axis=1)
        leverages = (basis * dual_basis).sum(axis=1)
        return span_variances + self.get_complement_variance(view) * np.maximum(1 - leverages, 0)

    def compute_loadings(self, view: int, weights: np.ndarray) -> np.ndarray:
        """Return the correlation of each feature with the scores that `weights` give."""
        covariances = self.axes[view].dual_basis @ (self.get_view_covariance(view) @ weights)
        return covariances / np.sqrt(self.compute_feature_variances(view))[:, None]


def resolve_component_count(requested: int | None, ranks: Sequence[int]) -> tuple[int, list[str]]:
    """Return the number of components, and a note if it is less than `requested`."""
    n_components = min(requested or MAX_DEFAULT_COMPONENTS, *ranks)
    if not requested or n_components == requested:
        return n_components, []
    return n_components, [
        f"n_components={requested} is capped at {n_components}: x has rank {ranks[0]} and y has "
        f"rank {ranks[1]}."
    ]


def compute_model_outputs(
    data: BlockDataset, model: JointGaussian, n_components: int
) -> dict[str, np.ndarray]:
    """Return the `MODEL_OUTPUTS` that have no sample dimension, in the units of the inputs."""
    correlation, weights = model.compute_canonical_pairs(n_components)
    outputs = {
        "model_correlation": correlation,
        "latent_variance": (1 - correlation) / (1 + correlation),
    }
    for view, name in enumerate(VIEW_NAMES):
        scale = data.views[name].scale
        view_outputs = _compute_view_outputs(model, view, weights[view], correlation, scale)
        view_outputs["centre"] += data.views[name].mean
        outputs |= {f"{name}/{key}": value for key, value in view_outputs.items()}
    return outputs


def _compute_view_outputs(
    model: JointGaussian, view: int, weights: np.ndarray, correlation: np.ndarray, scale: np.ndarray
) -> dict[str, np.ndarray]:
    axes, covariance = model.axes[view], model.get_view_covariance(view)
    basis, dual_basis = axes.basis / scale[:, None], axes.dual_basis * scale[:, None]
    factor_loadings = covariance @ weights * np.sqrt(correlation)
    whitener, complement_variance = (
        compute_whitener(covariance),
        model.get_complement_variance(view),
    )
    log_density_at_mean = (
        compute_log_determinant(whitener)
        - compute_log_determinant(compute_qr_factor(axes.dual_basis))
        - np.log(scale).sum()
        - axes.n_features * np.log(2 * np.pi) / 2
        - (axes.n_features - axes.rank) * np.log(complement_variance or 1) / 2
    )
    noise_covariance = covariance - factor_loadings @ factor_loadings.T
    return {
        "centre": dual_basis @ model.mean[model.columns[view]],
        "variance": model.compute_feature_variances(view) * scale**2,
        "weights": basis @ weights,
        "loadings": model.compute_loadings(view, weights),
        "factor_loadings": dual_basis @ factor_loadings,
        "specific_weights": _compute_specific_weights(axes, noise_covariance) / scale[:, None],
        "whitening": basis @ whitener.T,
        "outside_variance": np.asarray(complement_variance, float),
        "log_peak": np.asarray(log_density_at_mean),
        "latent_variance": 1 - correlation,
    }


def _compute_specific_weights(axes: PrincipalAxes, noise_covariance: np.ndarray) -> np.ndarray:
    """Return the weights of the leading principal components of the noise, with unit variance."""
    norms = np.linalg.norm(axes.dual_basis, axis=0)
    eigenvalues, eigenvectors = np.linalg.eigh(noise_covariance * np.outer(norms, norms))
    whitening = eigenvectors / np.sqrt(
        np.maximum(eigenvalues, np.finfo(float).eps * eigenvalues[-1])
    )
    weights = (axes.basis * norms) @ whitening[:, ::-1][:, :MAX_SPECIFIC_FACTORS]
    return weights * compute_signs(weights)
