"""Predicts a missing view from the principal components of the others, by ridge regression.

If the factors leave correlated noise, the views share many components that are each too weak to be
a factor. Together they improve the prediction of a view of which a sample has no value.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.contract import FEATURES, FittedResult, Output
from daskdep.methods.bayesian._gfa.batches import BatchCollection, sum_batches
from daskdep.methods.bayesian._gfa.subspaces import PrincipalComponents, Projection, project_views
from daskdep_workers.kernels.bayesian.gfa_factors import Batch

SURPLUS_RANK = 10
"""The number of each view's components beyond the maximum number of factors."""
RELATIVE_RIDGES = np.logspace(-6, 2, 33)
"""The candidates for generalized cross-validation, relative to the largest eigenvalue."""

_declare = partial(Output, optional=True)
RIDGE_OUTPUTS = {
    "{view}/principal_axes": _declare((FEATURES, "principal_component"), "For ridge regression"),
    "{view}/principal_scale": _declare((FEATURES,), "Divisor of the feature before projection"),
    "{view}/principal_center": _declare((FEATURES, "term"), "Least-squares fit on the design"),
    "{view}/score_scatter": _declare(
        ("score", "other_score"), "Products of all views' scores, over the samples of this view"
    ),
    "{view}/n_observed": _declare((), "Number of samples that have the view"),
}


def fit_ridge_outputs(
    batches: BatchCollection, components: PrincipalComponents, names: list[str], max_count: int
) -> dict[str, np.ndarray]:
    """Compute in one pass what the regression of any view on any others needs."""
    projections = []
    for index, projection in enumerate(components.projections):
        rank, (_, vectors) = max_count + SURPLUS_RANK, components.decompose_view(index)
        axes = projection.axes @ vectors[:, :rank]
        projections.append(
            projection._replace(axes=np.pad(axes, [(0, 0), (0, rank - axes.shape[1])]))
        )
    scatters = sum_batches(batches, partial(_sum_scatters, projections), name="ridge")
    outputs = {}
    for index, (name, projection) in enumerate(zip(names, projections, strict=True)):
        outputs[f"{name}/principal_axes"] = projection.axes
        outputs[f"{name}/principal_scale"] = projection.scales
        outputs[f"{name}/principal_center"] = projection.coefficients.T
        outputs[f"{name}/score_scatter"] = scatters[index]
        outputs[f"{name}/n_observed"] = np.asarray(round(components.overlaps[index, index]))
    return outputs


def _sum_scatters(projections: Sequence[Projection], batch: Batch) -> list[np.ndarray]:
    all_scores, is_present = project_views(projections, batch)
    scores = np.hstack(all_scores)
    return [batch.weight * scores[rows].T @ scores[rows] for rows in is_present.T]


class RidgePredictor(NamedTuple):
    projections: dict[str, Projection]
    scatters: dict[str, np.ndarray]
    sample_counts: dict[str, int]

    @classmethod
    def from_result(cls, fitted: FittedResult) -> RidgePredictor:
        likelihoods = fitted.chosen["likelihood"]
        return cls(
            {
                name: Projection(
                    likelihood,
                    fitted[f"{name}/principal_center"].T,
                    fitted[f"{name}/principal_scale"],
                    fitted[f"{name}/principal_axes"],
                )
                for name, likelihood in likelihoods.items()
            },
            {name: fitted[f"{name}/score_scatter"] for name in likelihoods},
            {name: int(fitted[f"{name}/n_observed"]) for name in likelihoods},
        )

    def predict_missing_rows(
        self, target: str, given: Sequence[str], batch: Batch
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that lack `target`, and their predictions. `batch` holds `given`."""
        all_scores, is_present = project_views([self.projections[name] for name in given], batch)
        is_missing = ~is_present[:, given.index(target)] if target in given else True
        rows, projection = (
            np.flatnonzero(is_missing & is_present.any(axis=1)),
            self.projections[target],
        )
        scores = np.zeros((len(rows), projection.axes.shape[1]))
        patterns, pattern_indices = np.unique(is_present[rows], axis=0, return_inverse=True)
        for index, pattern in enumerate(patterns):
            sources, is_selected = np.flatnonzero(pattern).tolist(), pattern_indices == index
            predictors = np.hstack([all_scores[source][rows[is_selected]] for source in sources])
            scores[is_selected] = predictors @ self._regress(
                target, [given[source] for source in sources]
            )
        deviations = scores @ projection.axes.T * projection.scales
        return rows, batch.design[rows] @ projection.coefficients + deviations

    def _regress(self, target: str, sources: list[str]) -> np.ndarray:
        """Return the map from the scores of `sources`, weighted equally, to those of `target`."""
        names, scatter = list(self.projections), self.scatters[target]
        columns = dict(zip(names, np.split(np.arange(len(scatter)), len(names)), strict=True))
        x, y = np.concatenate([columns[name] for name in sources]), columns[target]
        feature_counts = [len(self.projections[name].scales) for name in sources]
        scales = np.repeat(np.sqrt(feature_counts), len(y))[:, None]
        values, vectors = np.linalg.eigh(scatter[np.ix_(x, x)] / scales / scales.T)
        if values[-1] <= 0:
            return np.zeros((len(x), len(y)))
        cross = vectors.T @ (scatter[np.ix_(x, y)] / scales)
        inverses = 1 / (values + values[-1] * RELATIVE_RIDGES[:, None])
        explained = (inverses * (2 - values * inverses)) @ np.sum(cross**2, axis=1)
        dof = (
            self.sample_counts[target]
            - len(self.projections[target].coefficients)
            - inverses @ values
        )
        errors = np.where(
            dof >= 1, (scatter[y, y].sum() - explained) / np.maximum(dof, 1) ** 2, np.inf
        )
        return vectors @ (inverses[::-1][errors[::-1].argmin(), :, None] * cross) / scales
