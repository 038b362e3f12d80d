"""Scores, and the outputs that follow from their covariances with the features."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from operator import iadd, matmul
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from daskdep.contract import FEATURES, Fit, FittedResult, Output
from daskdep.errors import InputError
from daskdep.stats.folds import COVARIATES, list_main_views
from daskdep.stats.linear import MIN_DIVISOR
from daskdep.views import BlockDataset, RowBlock, RowOutput

if TYPE_CHECKING:
    import dask.array as da

type SampleArray = np.ndarray | da.Array
"""An output with one row per sample, which is lazy if the input is."""
type OutputValues = dict[str, SampleArray | float | None]
"""Outputs by path. None omits an optional output."""
type MatrixChains = Mapping[str, Sequence[np.ndarray]]
"""For each view, the matrices by which its rows are multiplied, from left to right."""

CORRELATION_OUTPUTS = {
    "correlation": Output(("component",), "Correlation of the scores on the training samples"),
    "heldout_correlation": Output(("component",), "Correlation of the scores on held-out samples"),
}
LINEAR_OUTPUTS = {
    "{view}/weights": Output((FEATURES, "component"), "Coefficient of the centered feature"),
    "{view}/loadings": Output((FEATURES, "component"), "Correlation of the feature with the score"),
    "{view}/variance_explained": Output(("component",), "Fraction of the view's variance"),
    "{view}/scores": Output(("sample", "component"), "Canonical score", optional=True),
} | CORRELATION_OUTPUTS


class Projection(NamedTuple):
    """The map from one view's preprocessed features to its scores."""

    weights: np.ndarray
    covariate_slopes: np.ndarray
    """Features by covariates."""


class ScoreCovariances(NamedTuple):
    """How one view's features covary with the scores. Each array has one row per feature."""

    weights: np.ndarray
    covariate_slopes: np.ndarray
    variances: np.ndarray
    within: np.ndarray
    """The covariances with this view's scores."""
    between: np.ndarray
    """The covariances with the sum of the other views' scores."""

    @property
    def projection(self) -> Projection:
        return Projection(self.weights, self.covariate_slopes)

    @property
    def score_std(self) -> np.ndarray:
        return np.sqrt(np.maximum(np.einsum("ij,ij->j", self.weights, self.within), MIN_DIVISOR))

    @property
    def loadings(self) -> np.ndarray:
        return self.to_correlations(self.within / self.score_std)

    def to_correlations(self, covariances: np.ndarray) -> np.ndarray:
        """Convert covariances with unit-variance scores. A constant feature gets 0."""
        is_varying = self.variances > 1e-24 * np.abs(self.variances).max()
        inverse_std = np.where(is_varying, 1 / np.sqrt(np.maximum(self.variances, MIN_DIVISOR)), 0)
        return np.clip(covariances * inverse_std[:, None], -1, 1)

    def scale_scores(self, factors: np.ndarray) -> ScoreCovariances:
        """Multiply each component's scores, in all views, by its factor."""
        return self._replace(
            weights=self.weights * factors,
            within=self.within * factors,
            between=self.between * factors,
        )

    def regress_on_scores(self, covariances: np.ndarray) -> np.ndarray:
        """Return the slopes on this view's scores of features that have `covariances` with them."""
        return covariances @ np.linalg.pinv(self.weights.T @ self.within, 1e-12, hermitian=True)

    def compute_variance_fraction(
        self, explained: np.ndarray, feature_weights: np.ndarray | None
    ) -> np.ndarray:
        """Convert each feature's `explained` variance to a fraction of the weighted total."""
        squares = np.ones(len(explained)) if feature_weights is None else feature_weights**2
        return squares @ explained / (squares @ self.variances)


def compute_score_correlation(products: np.ndarray) -> np.ndarray:
    """Return correlations from score products with shape (..., views, views).

    For more than two views it is the mean over pairs, weighted by their standard deviations.
    """
    first, second = np.triu_indices(products.shape[-1], 1)
    std = np.sqrt(np.maximum(products.diagonal(axis1=-2, axis2=-1), 0))
    norm = (std[..., first] * std[..., second]).sum(axis=-1)
    covariance = np.asarray(products[..., first, second].sum(axis=-1))
    correlation = np.divide(covariance, norm, out=np.zeros_like(covariance), where=norm != 0)
    return np.clip(correlation, -1, 1)


def make_view_outputs(
    data: BlockDataset,
    name: str,
    covariances: ScoreCovariances,
    feature_weights: np.ndarray | None = None,
) -> OutputValues:
    """Return one view's weights, loadings, explained variance and slopes, in the input's units."""
    scale = data.views[name].scale[:, None]
    explained = (covariances.within / covariances.score_std) ** 2
    outputs: OutputValues = {
        f"{name}/weights": covariances.weights / scale,
        f"{name}/loadings": covariances.loadings,
        f"{name}/variance_explained": covariances.compute_variance_fraction(
            explained, feature_weights
        ),
    }
    if COVARIATES in data.views:
        slopes = covariances.covariate_slopes * scale / data.views[COVARIATES].scale
        outputs[f"{name}/covariate_slopes"] = slopes
    return outputs


def make_component_cap_notes(
    requested: int | None, n_components: int, names: Sequence[str], ranks: Sequence[int]
) -> list[str]:
    if not requested or n_components >= requested:
        return []
    views = " and ".join(f"{name} has rank {rank}" for name, rank in zip(names, ranks, strict=True))
    return [f"n_components={requested} is capped at {n_components}: {views}."]


def project_views(
    data: BlockDataset, projections: Mapping[str, Projection]
) -> dict[str, SampleArray]:
    """Return each view's scores by output path, with the covariates regressed out."""
    if not any(projection.weights.size for projection in projections.values()):
        return {f"{name}/scores": np.empty((data.n_samples, 0)) for name in projections}
    scores = {}
    for name, (weights, slopes) in projections.items():
        chains = {name: [weights]}
        if COVARIATES in data.views:
            chains[COVARIATES] = [-slopes.T, weights]
        scores[f"{name}/scores"] = sum_matrix_chains(data, chains, name="scores")
    return scores


def sum_matrix_chains(
    data: BlockDataset, chains: MatrixChains, offset: np.ndarray | None = None, *, name: str
) -> SampleArray:
    """Return `offset` plus the product of each view's rows with its chain of matrices."""
    outputs = {"sum": RowOutput(next(iter(chains.values()))[-1].shape[1:])}
    function = partial(_sum_block_chains, chains, offset)
    return data.select_views(*chains).map_rows(function, outputs, name=name)["sum"]


def _sum_block_chains(
    chains: MatrixChains, offset: np.ndarray | None, rows: RowBlock
) -> dict[str, np.ndarray]:
    terms = (reduce(matmul, matrices, rows[view]) for view, matrices in chains.items())
    total = reduce(iadd, terms)
    return {"sum": total if offset is None else iadd(total, offset)}


def load_projections(fitted: FittedResult, data: BlockDataset) -> dict[str, Projection]:
    """Return the stored projections of the views that the new `data` contains."""
    names = list_main_views(data.views)
    if not names or (COVARIATES in fitted.views and COVARIATES not in data.views):
        suffix = ", and the covariates of the new samples" if COVARIATES in fitted.views else ""
        views = ", ".join(list_main_views(fitted.views))
        raise InputError(f"Applying this result requires at least one of {views}{suffix}.")
    return {
        name: Projection(
            fitted[f"{name}/weights"] * data.views[name].scale[:, None],
            load_covariate_slopes(fitted, name),
        )
        for name in names
    }


def load_covariate_slopes(fitted: FittedResult, name: str) -> np.ndarray:
    """Return the stored slopes of one view, in preprocessed units."""
    view = fitted.views[name]
    if COVARIATES not in fitted.views:
        return np.empty((view.feature_count, 0))
    return fitted[f"{name}/covariate_slopes"] / view.scale[:, None] * fitted.views[COVARIATES].scale


def transform_linear(fitted: FittedResult, data: BlockDataset) -> Fit:
    return Fit(data, project_views(data, load_projections(fitted, data)))
