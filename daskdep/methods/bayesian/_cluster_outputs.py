"""Computes the outputs of `local_cca` from its posterior draws."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from daskdep.methods.bayesian._cluster_cca import ClusterPosterior, compute_predictive_mixture
from daskdep.methods.bayesian._cluster_count import ClusterCountPosterior
from daskdep.methods.bayesian._draws import ChainDraws
from daskdep.methods.bayesian._models import compute_analytic_threshold
from daskdep.methods.bayesian._posterior import (
    compute_count_probabilities,
    compute_interval_outputs,
    compute_predictive_gaussian,
)
from daskdep.methods.bayesian._priors import MIN_NOISE_VARIANCE
from daskdep.methods.bayesian._scores import ModelOutputs
from daskdep.methods.bayesian._statistics import VIEW_NAMES, JointStatistics
from daskdep.stats.design_effect import estimate_design_effect
from daskdep.views import BlockDataset, RowBlock, RowOutput
from daskdep_workers.kernels.gaussian_mixture import GaussianMixture, add_intercept


def summarize_cluster_count(posterior: ClusterCountPosterior, n_clusters: int) -> dict[str, object]:
    counts = posterior.counts
    return {
        "n_clusters": n_clusters,
        "n_clusters_probability": compute_count_probabilities(counts, counts.max()),
        "posterior/n_clusters": counts[None],
        "posterior/log_likelihood": posterior.log_likelihoods[None],
        "converged": posterior.converged,
    }


def summarize_mixture(
    statistics: JointStatistics, posterior: ClusterPosterior
) -> dict[str, np.ndarray]:
    """Return the outputs that define the predictive mixture."""
    proportions, means, covariances = compute_predictive_mixture(posterior, statistics.ranks)
    outputs = {"proportion": proportions, "covariance": covariances}
    view_means = np.split(means, [statistics.ranks[0]], axis=1)
    for name, axes, mean in zip(VIEW_NAMES, statistics.axes, view_means, strict=True):
        view = statistics.data.views[name]
        outputs[f"{name}/basis"] = axes.basis / view.scale[:, None]
        outputs[f"{name}/centre"] = view.mean + mean @ axes.dual_basis.T * view.scale
    return outputs


def summarize_clusters(
    statistics: JointStatistics,
    posterior: ClusterPosterior,
    interval: float,
    max_shared: int,
    design_effect: float,
) -> dict[str, np.ndarray]:
    """Return the outputs of each cluster's CCA, stacked along the first axis."""
    clusters = [
        _summarize_cluster(statistics, draws, size, interval, max_shared, design_effect)
        for draws, size in zip(posterior.draws, posterior.mean_sizes, strict=True)
    ]
    return {path: np.array([outputs[path] for outputs in clusters]) for path in clusters[0]}


def _summarize_cluster(
    statistics: JointStatistics,
    draws: ChainDraws,
    size: float,
    interval: float,
    max_shared: int,
    design_effect: float,
) -> dict[str, np.ndarray]:
    n_components = draws.correlation.shape[1]
    is_shared = draws.correlation > compute_analytic_threshold(
        size / design_effect, statistics.ranks
    )
    probabilities = compute_count_probabilities(is_shared.sum(axis=1), n_components)
    outputs = compute_interval_outputs("correlation", draws.correlation, interval, design_effect)
    outputs["correlation"] = draws.correlation.mean(axis=0)
    outputs["n_shared"] = np.minimum(probabilities.argmax(), max_shared)
    model = compute_predictive_gaussian(statistics.axes, [draws])
    _, weights = model.compute_canonical_pairs(n_components)
    for view, name in enumerate(VIEW_NAMES):
        scale = statistics.data.views[name].scale[:, None]
        outputs[f"{name}/weights"] = model.axes[view].basis @ weights[view] / scale
        outputs[f"{name}/loadings"] = model.compute_loadings(view, weights[view])
    return outputs


class ClusterClassifier(NamedTuple):
    """The predictive mixture of the views of a dataset, for its preprocessed blocks."""

    bases: dict[str, np.ndarray]
    means: np.ndarray
    mixture: GaussianMixture

    @classmethod
    def from_outputs(cls, data: BlockDataset, model: ModelOutputs) -> ClusterClassifier:
        views, bases = data.views.items(), {name: model[f"{name}/basis"] for name in data.views}
        means = np.hstack([(model[f"{n}/centre"] - view.mean) @ bases[n] for n, view in views])
        dimension = means.shape[1]
        observed = slice(dimension) if "x" in bases else slice(-dimension, None)
        jitter = MIN_NOISE_VARIANCE * np.eye(dimension)
        covariances = model["covariance"][:, observed, observed] + jitter
        mixture = GaussianMixture.from_covariances(model["proportion"], means, covariances)
        block_bases = {name: bases[name] * view.scale[:, None] for name, view in views}
        return cls(block_bases, means, mixture)

    def classify_rows(self, rows: RowBlock) -> dict[str, np.ndarray]:
        responsibilities, _ = self.mixture.compute_responsibilities(self._project_rows(rows))
        return {"labels": responsibilities.argmax(axis=0), "probability": responsibilities.T}

    def compute_residuals(self, rows: RowBlock) -> list[np.ndarray]:
        """Return the coordinates of x and of y, minus the expected mean of each row's cluster."""
        augmented = self._project_rows(rows)
        responsibilities, _ = self.mixture.compute_responsibilities(augmented)
        residuals = augmented[:, 1:] - responsibilities.T @ self.means
        return np.split(residuals, [self.bases["x"].shape[1]], axis=1)

    def _project_rows(self, rows: RowBlock) -> np.ndarray:
        return add_intercept(*(rows[name] @ basis for name, basis in self.bases.items()))


def compute_memberships(data: BlockDataset, model: ModelOutputs) -> Mapping[str, object]:
    """Return each sample's label and cluster probabilities, given the views that `data` has."""
    classifier = ClusterClassifier.from_outputs(data, model)
    outputs = {
        "labels": RowOutput((), np.int64),
        "probability": RowOutput((len(classifier.means),)),
    }
    return data.map_rows(classifier.classify_rows, outputs, name="labels")


def estimate_within_cluster_design_effect(
    statistics: JointStatistics, model: ModelOutputs
) -> float:
    project = ClusterClassifier.from_outputs(statistics.data, model).compute_residuals
    return estimate_design_effect(statistics.scheme, statistics.data_with_design_inputs, project)
