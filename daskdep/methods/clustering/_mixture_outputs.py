"""The outputs that store a fitted mixture, and the prediction of labels from them."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.contract import FEATURES, Fit, FittedResult, Output
from daskdep.methods.clustering._preparation import (
    PreparedViews,
    order_clusters_by_size,
    split_batches,
    whiten_rows,
)
from daskdep.stats.design_inputs import select_main_views
from daskdep.views import BlockDataset, RowBlock, RowOutput
from daskdep_workers.kernels.clustering.view_mixture import ViewComponents, ViewMixture

MIN_CLUSTER_SIZE = 1.5
"""A cluster with a smaller expected number of samples is reported as empty."""

MIXTURE_OUTPUTS = {
    "labels": Output(("sample",), "Most probable cluster"),
    "probability": Output(("sample", "cluster"), "Posterior probability of the cluster"),
    "n_clusters": Output((), "Number of clusters"),
    "proportion": Output(("cluster",), "Mixture weight"),
    "objective": Output(("iteration",), "Evidence lower bound or log-likelihood of all samples"),
    "converged": Output((), "Whether the change of the objective fell below tol"),
    "{view}/centre": Output(
        ("cluster", FEATURES), "Cluster mean", constant="mean", has_input_units=True
    ),
    "{view}/basis": Output((FEATURES, "axis"), "Whitening matrix for the centered features"),
    "{view}/location": Output(("gaussian", "axis"), "Whitened mean of a cluster or subcluster"),
    "{view}/covariance": Output(
        ("matrix", "axis", "axis_2"), "Whitened covariance, shared or per Gaussian"
    ),
    "{view}/link": Output(
        ("cluster", "gaussian"), "Probability of the subcluster given the cluster", optional=True
    ),
}


class FixedLabels(NamedTuple):
    """Labels that replace the mixture's prediction for the samples with sorted `indices`."""

    indices: np.ndarray
    labels: np.ndarray


def make_mixture_outputs(
    prepared: PreparedViews, mixture: ViewMixture
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the parameters with clusters sorted by size, and the indices that sort them."""
    views = dict(zip(prepared.whitenings, mixture.views, strict=True))
    centers = {
        name: (
            components.means
            if components.subcluster_weights is None
            else components.subcluster_weights @ components.means
        )
        @ prepared.whitenings[name].loadings.T
        for name, components in views.items()
    }
    weights = np.exp(mixture.log_weights)
    order = order_clusters_by_size(weights, next(iter(centers.values())))
    outputs = {"n_clusters": np.array(len(order)), "proportion": weights[order]}
    for name, (means, covariances, subcluster_weights, *_) in views.items():
        view = prepared.data.views[name]
        component_order = order if subcluster_weights is None else slice(None)
        outputs |= {
            f"{name}/centre": view.mean + centers[name][order] * view.scale,
            f"{name}/basis": prepared.bases[name] / view.scale[:, None],
            f"{name}/location": means[component_order],
            f"{name}/covariance": covariances[component_order if len(covariances) > 1 else ...],
        }
        if subcluster_weights is not None:
            outputs[f"{name}/link"] = subcluster_weights[order]
    return outputs, order


def collect_mixture_notes(proportions: np.ndarray, n_samples: int, converged: bool) -> list[str]:
    notes = [] if converged else ["The fit did not converge. Increase max_iter."]
    if empty_count := int((n_samples * proportions < MIN_CLUSTER_SIZE).sum()):
        notes.append(f"{empty_count} of the {len(proportions)} clusters are empty or nearly empty.")
    return notes


def compute_log_jacobian(prepared: PreparedViews) -> float:
    """Return the term that converts the log density of all whitened samples to input units."""
    data = prepared.data
    bases = (basis / data.views[name].scale[:, None] for name, basis in prepared.bases.items())
    return data.n_samples * sum(map(_compute_log_determinant, bases))


def _compute_log_determinant(basis: np.ndarray) -> float:
    """Return the sum of the log singular values."""
    if basis.shape[0] == basis.shape[1]:
        return np.linalg.slogdet(basis)[1]
    return np.log(np.linalg.svd(basis, compute_uv=False)).sum()


def transform_mixture(fitted: FittedResult, data: BlockDataset) -> Fit:
    has_subclusters = fitted.parameters.get("n_subclusters") is not None
    outputs = predict_clusters(select_main_views(data), fitted, has_subclusters=has_subclusters)
    return Fit(data, outputs, coords={"cluster": np.arange(len(fitted["proportion"]))})


def predict_clusters(
    data: BlockDataset,
    parameters: Mapping[str, np.ndarray] | FittedResult,
    *,
    has_subclusters: bool = False,
    fixed_labels: FixedLabels | None = None,
) -> Mapping[str, object]:
    """Return the outputs `labels` and `probability`, from the views that `data` has."""
    views = tuple(
        ViewComponents.from_parameters(
            parameters[f"{name}/location"],
            parameters[f"{name}/covariance"],
            parameters[f"{name}/link"] if has_subclusters else None,
        )
        for name in data.views
    )
    mixture = ViewMixture(np.log(parameters["proportion"]), views)
    bases = {
        name: parameters[f"{name}/basis"] * view.scale[:, None] for name, view in data.views.items()
    }
    outputs = {
        "labels": RowOutput((), np.int64),
        "probability": RowOutput(mixture.log_weights.shape),
    }
    predict_block = partial(_predict_block, mixture, bases, fixed_labels)
    return data.map_rows(predict_block, outputs, name="labels")


def _predict_block(
    mixture: ViewMixture,
    bases: dict[str, np.ndarray],
    fixed_labels: FixedLabels | None,
    rows: RowBlock,
) -> dict[str, np.ndarray]:
    probability = np.empty((len(rows), len(mixture.log_weights)))
    for batch in split_batches(len(rows)):
        augmented = whiten_rows(bases, rows.take(batch))
        probability[batch] = mixture.compute_responsibilities(augmented).T
    if fixed_labels is not None:
        _, row_indices, label_indices = np.intersect1d(
            rows.indices, fixed_labels.indices, assume_unique=True, return_indices=True
        )
        probability[row_indices] = np.eye(probability.shape[1])[fixed_labels.labels[label_indices]]
    return {"labels": probability.argmax(axis=1), "probability": probability}
