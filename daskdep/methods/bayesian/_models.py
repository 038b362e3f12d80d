"""The full-noise and low-rank-noise models of Bayesian CCA: sampler, threshold and prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from daskdep.errors import InputError
from daskdep.methods.bayesian import _priors as priors
from daskdep.methods.bayesian import _spectrum as spectrum
from daskdep.methods.bayesian._chains import GibbsSampler
from daskdep.methods.bayesian._draws import ChainDraws
from daskdep.methods.bayesian._gaussian import JointGaussian
from daskdep.methods.bayesian._posterior import compute_predictive_gaussian
from daskdep.methods.bayesian._statistics import JointStatistics, project_views
from daskdep.stats.design_effect import MAX_COMPONENTS, estimate_design_effect
from daskdep_workers.kernels.gaussian_mixture import extract_cluster_moments
from daskdep_workers.kernels.wishart import add_diagonal

MAX_THRESHOLD = 0.95
MAX_UNPAIRED_RATIO = 8
"""The total weight of the samples with one view, relative to the paired samples. Mixing slows in
proportion to it, and a larger weight would add little information about the dependency."""


@dataclass(frozen=True)
class BayesianCcaModel:
    statistics: JointStatistics
    """In the coordinates of the sampler."""
    sampler: GibbsSampler[Any]
    threshold: float
    """The analytic threshold of the correlation of a shared component."""
    chosen: dict[str, str | float]
    noise_anisotropy: float = 0
    variance_inflation: float = 1
    """The part of the design effect that the sampler lacks, because it needs full-rank products."""

    def compute_predictive(self, chains: Sequence[ChainDraws]) -> JointGaussian:
        """Return the Gaussian model behind the weights, scores and predictions."""
        predictive = compute_predictive_gaussian(self.statistics.axes, chains)
        if len(self.statistics.products) == 1:  # All samples are paired, so the mean is exactly 0.
            predictive = predictive._replace(mean=np.zeros(len(predictive.mean)))
        if self.noise_anisotropy:
            return _shrink_covariance(predictive, self.statistics, self.noise_anisotropy)
        return predictive


def compute_analytic_threshold(n_samples: float, dimensions: Sequence[float]) -> float:
    """Return a correlation that exceeds the detection limit (pq)^¼ / √n by 1.5 standard errors."""
    fisher_z = (np.prod(dimensions) ** 0.25 + 1.5) / np.sqrt(n_samples)
    return min(float(np.tanh(fisher_z)), MAX_THRESHOLD)


def build_model(
    statistics: JointStatistics,
    n_components: int,
    noise: Literal["auto", "full", "low_rank"],
    n_factors: int | None,
) -> BayesianCcaModel:
    """Select the noise model, allow for the design effect, and set the priors and the threshold."""
    if noise == "auto":
        noise = "low_rank" if priors.prefers_low_rank_noise(statistics) else "full"
    if noise == "full" and not statistics.has_full_covariance:
        x_rank, y_rank = statistics.ranks
        raise InputError(
            f"Full noise covariances cannot be estimated from {statistics.n_paired:,} paired "
            f"samples, with x of rank {x_rank:,} and y of rank {y_rank:,}. "
            'Use noise="auto" or "low_rank".'
        )
    if n_factors and n_factors < n_components:
        raise InputError(f"n_factors={n_factors} must be at least n_components={n_components}.")

    fraction = 1 / _estimate_design_effect(statistics)
    n_effective = fraction * statistics.n_paired
    statistics = statistics.downweight_samples(fraction, MAX_UNPAIRED_RATIO * n_effective)
    if noise == "low_rank":
        model = _build_low_rank_model(statistics, n_effective, n_components, n_factors)
    else:
        model = _build_full_noise_model(statistics, n_effective, n_components)
    return replace(
        model,
        chosen={"noise": noise, "effective_samples": n_effective, **model.chosen},
        variance_inflation=max(statistics.n_paired / n_effective, 1),
    )


def _estimate_design_effect(statistics: JointStatistics) -> float:
    project = partial(project_views, [basis[:, :MAX_COMPONENTS] for basis in statistics.bases])
    return estimate_design_effect(statistics.scheme, statistics.data_with_design_inputs, project)


def _build_full_noise_model(
    statistics: JointStatistics, n_effective: float, n_components: int
) -> BayesianCcaModel:
    sampler = priors.make_full_noise_sampler(
        statistics.make_sufficient_statistics(),
        n_components,
        priors.compute_noise_ridges(statistics),
    )
    threshold = compute_analytic_threshold(n_effective, statistics.ranks)
    return BayesianCcaModel(statistics, sampler, threshold, chosen={})


def _build_low_rank_model(
    statistics: JointStatistics, n_effective: float, n_components: int, n_factors: int | None
) -> BayesianCcaModel:
    n_paired, view_axes = statistics.n_paired, statistics.axes
    x_count, y_count = (spectrum.count_factors(axes, n_paired) for axes in view_axes)
    n_factors = n_factors or max(x_count + y_count + priors.EXTRA_FACTORS, n_components)
    anisotropy = float(
        np.mean([spectrum.estimate_noise_anisotropy(axes, n_paired) for axes in view_axes])
    )
    # Many features determine the factor scores almost exactly, so the threshold must also exceed
    # the largest null correlation between the factors of x and those of y.
    null_angle = spectrum.compute_null_angle(x_count, y_count, n_effective)
    angle = min(null_angle + 1 / np.sqrt(n_effective), np.arcsin(MAX_THRESHOLD))
    dimensions = [min(axes.n_features, n_factors + axes.n_features**0.5) for axes in view_axes]
    rescaled = priors.rescale_for_isotropic_noise(statistics)
    return BayesianCcaModel(
        rescaled,
        priors.make_low_rank_sampler(rescaled, n_factors),
        threshold=max(compute_analytic_threshold(n_effective, dimensions), float(np.sin(angle))),
        chosen={"n_factors": n_factors, "noise_misfit": anisotropy},
        noise_anisotropy=anisotropy,
    )


def _shrink_covariance(
    model: JointGaussian, statistics: JointStatistics, anisotropy: float
) -> JointGaussian:
    """Shrink the factor model toward ridge regression, in proportion to the noise `anisotropy`.

    Under anisotropic noise the factors miss weak dependencies and their uncertainty is
    underestimated. So the covariance is averaged with the sample covariance, and the
    cross-covariance is shrunk along directions whose variance is at most the largest noise
    eigenvalue. With `anisotropy=0` the model is unchanged.
    """
    count, _, scatter = extract_cluster_moments(statistics.paired_products)
    covariance = (1 - anisotropy / 2) * model.covariance + anisotropy / 2 * scatter / count
    shrinkage_maps = []
    for axes, columns in zip(model.axes, model.columns, strict=True):
        ridge = anisotropy * axes.variances[spectrum.count_factors(axes, statistics.n_paired)]
        view_covariance = covariance[columns, columns]
        regularized = add_diagonal(view_covariance, ridge)
        shrinkage_maps.append(np.linalg.solve(regularized, view_covariance))
    x, y = model.columns
    covariance[x, y] = shrinkage_maps[0] @ covariance[x, y] @ shrinkage_maps[1]
    covariance[y, x] = covariance[x, y].T
    return model._replace(covariance=covariance)
