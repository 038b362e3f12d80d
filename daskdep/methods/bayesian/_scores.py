"""Applies a fitted Gaussian model to samples: scores, latent means, densities and predictions."""

from collections.abc import Mapping
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from daskdep.contract import Fit, FittedResult
from daskdep.stats.design_inputs import select_main_views
from daskdep.stats.linear import project_view
from daskdep.views import BlockDataset, RowBlock, RowOutput

type ModelOutputs = Mapping[str, np.ndarray] | FittedResult


class _ViewScorer(NamedTuple):
    """The marginal model of one view, in the units of its preprocessed blocks."""

    mean: np.ndarray
    weights: np.ndarray
    specific_weights: np.ndarray
    specific_loadings: np.ndarray
    """The regression of the projection on `specific_weights` on z."""
    whitening: np.ndarray
    span: np.ndarray | None
    """An orthonormal basis of the training samples, if the model has variance outside it."""
    complement_variance: float
    log_density_at_mean: float

    @classmethod
    def from_outputs(cls, data: BlockDataset, model: ModelOutputs, name: str) -> _ViewScorer:
        view, complement_variance = data.views[name], float(model[f"{name}/outside_variance"])
        weights, specific_weights, whitening = (
            model[f"{name}/{key}"] * view.scale[:, None]
            for key in ("weights", "specific_weights", "whitening")
        )
        return cls(
            (model[f"{name}/centre"] - view.mean) / view.scale,
            weights,
            specific_weights,
            model[f"{name}/factor_loadings"].T @ model[f"{name}/specific_weights"],
            whitening,
            np.linalg.qr(whitening)[0] if complement_variance else None,
            complement_variance,
            float(model[f"{name}/log_peak"]),
        )

    def score_rows(self, rows: np.ndarray) -> _ViewScores:
        centered = rows - self.mean
        squared_distances = _compute_squared_norms(centered @ self.whitening)
        if self.span is not None:
            span_norms = _compute_squared_norms(centered @ self.span)
            complement_norms = _compute_squared_norms(centered) - span_norms
            squared_distances += complement_norms / self.complement_variance
        log_density = self.log_density_at_mean - squared_distances / 2
        return _ViewScores(centered @ self.weights, centered @ self.specific_weights, log_density)


class _ViewScores(NamedTuple):
    """The per-sample values that depend on one view alone; NaN where it is missing."""

    scores: np.ndarray
    specific_projection: np.ndarray
    log_density: np.ndarray


def _compute_squared_norms(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)


def compute_sample_outputs(data: BlockDataset, model: ModelOutputs) -> Mapping[str, object]:
    """Return the per-sample outputs for the views of `data`. A sample may lack one view."""
    scorers = {name: _ViewScorer.from_outputs(data, model, name) for name in data.views}
    correlation = model["model_correlation"]
    outputs = {"latent": RowOutput(correlation.shape), "log_density": RowOutput()}
    for name, scorer in scorers.items():
        outputs[f"{name}/scores"] = outputs[f"{name}/latent"] = outputs["latent"]
        outputs[f"{name}/specific_scores"] = RowOutput(scorer.specific_weights.shape[1:])
    return data.map_rows(partial(_score_block, scorers, correlation), outputs, name="scores")


def _score_block(
    scorers: Mapping[str, _ViewScorer], correlation: np.ndarray, rows: RowBlock
) -> dict[str, np.ndarray]:
    views = {name: scorer.score_rows(rows[name]) for name, scorer in scorers.items()}
    scores = [view.scores for view in views.values()]
    # Given z, the scores of a component are independent noisy observations of it.
    view_counts = np.asarray(sum((~np.isnan(view_scores)).astype(float) for view_scores in scores))
    score_sums = np.where(view_counts > 0, sum(map(np.nan_to_num, scores)), np.nan)
    score_loadings = np.sqrt(correlation)
    latent = score_sums * score_loadings / np.where(view_counts == 2, 1 + correlation, 1)
    log_density = sum(np.nan_to_num(view.log_density) for view in views.values())
    if len(scores) == 2:
        x, y = scores
        log_ratios = compute_log_density_ratio(x * x, x * y, y * y, correlation)
        log_density = log_density + np.nan_to_num(log_ratios.sum(axis=1))
    outputs = {
        "latent": latent,
        "log_density": np.where(view_counts[:, 0] > 0, log_density, np.nan),
    }
    for name, view in views.items():
        shared_projection = latent @ scorers[name].specific_loadings
        outputs[f"{name}/scores"] = view.scores
        outputs[f"{name}/latent"] = view.scores * score_loadings
        outputs[f"{name}/specific_scores"] = view.specific_projection - shared_projection
    return outputs


def compute_log_density_ratio(
    xx: np.ndarray, xy: np.ndarray, yy: np.ndarray, correlation: np.ndarray
) -> np.ndarray:
    """Return log p(x, y) - log p(x) - log p(y) for standard normal scores, given their products."""
    residual_variance = 1 - correlation**2
    quadratic_term = correlation * (2 * xy - correlation * (xx + yy)) / residual_variance
    return (quadratic_term - np.log(residual_variance)) / 2


def transform_samples(fitted: FittedResult, data: BlockDataset) -> Fit:
    return Fit(data, compute_sample_outputs(select_main_views(data), fitted))


def predict_views(fitted: FittedResult, data: BlockDataset) -> Fit:
    """Predict the other view from each given view: μ + W E[z | view], with a normal interval."""
    correlation = fitted["model_correlation"]
    quantile = NormalDist().inv_cdf((1 + fitted.parameters["interval"]) / 2)
    outputs = {}
    for name, view in select_main_views(data).views.items():
        target = "y" if name == "x" else "x"
        loadings = fitted[f"{target}/factor_loadings"]
        to_latent = fitted[f"{name}/weights"] * np.sqrt(correlation)
        offset = (view.mean - fitted[f"{name}/centre"]) @ to_latent
        latent = project_view(data, name, to_latent * view.scale[:, None], offset, name="predict")
        predicted = latent @ loadings.T + fitted[f"{target}/centre"]
        variance = fitted[f"{target}/variance"] - loadings**2 @ correlation
        half_width = quantile * np.sqrt(np.maximum(variance, 0))
        outputs[f"{target}/predicted"] = predicted
        outputs[f"{target}/predicted_lower"] = predicted - half_width
        outputs[f"{target}/predicted_upper"] = predicted + half_width
    return Fit(data, outputs)
