"""Applies a fitted model to samples: their factors, and predictions of all their values."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from daskdep.contract import Fit, FittedResult
from daskdep.errors import InputError
from daskdep.methods.bayesian._gfa.batches import BatchBuilder, restore_discrete_views
from daskdep.methods.bayesian._gfa.outputs import Units
from daskdep.methods.bayesian._gfa.ridge import RidgePredictor
from daskdep.stats.folds import COVARIATES, GROUPS, list_main_views
from daskdep.views import BlockDataset, RowBlock, RowOutput, ViewMetadata
from daskdep_workers.kernels.bayesian.gfa_factors import (
    Batch,
    compute_predictor_moments,
    infer_factors,
)
from daskdep_workers.kernels.bayesian.gfa_likelihoods import (
    Likelihood,
    ViewParameters,
    compute_predictions,
)

PREDICTION_NAMES = ("predicted", "predicted_lower", "predicted_upper")

type ModelOutputs = Mapping[str, np.ndarray] | FittedResult


class FittedModel(NamedTuple):
    """The model in the units of the blocks, rebuilt from its outputs."""

    views: dict[str, ViewParameters]
    units: dict[str, Units]
    builder: BatchBuilder

    @classmethod
    def from_outputs(
        cls,
        outputs: ModelOutputs,
        views: Mapping[str, ViewMetadata],
        likelihoods: Mapping[str, Likelihood],
    ) -> FittedModel:
        covariate_count = views[COVARIATES].feature_count if COVARIATES in views else 0
        group_count = len(outputs["term_mean"]) - covariate_count
        units = {name: Units.from_view(views[name], likelihoods[name]) for name in likelihoods}
        parameters = {
            name: _load_parameters(outputs, name, likelihood, units[name], group_count)
            for name, likelihood in likelihoods.items()
        }
        group_fractions = outputs["term_mean"][:group_count]
        builder = BatchBuilder(likelihoods, group_fractions, covariate_count)
        return cls(parameters, units, builder)

    @property
    def factor_count(self) -> int:
        term_count = len(self.builder.group_fractions) + self.builder.covariate_count
        return len(next(iter(self.views.values())).mean) - term_count


def _load_parameters(
    outputs: ModelOutputs, name: str, likelihood: Likelihood, units: Units, group_count: int
) -> ViewParameters:
    coefficients = outputs[f"{name}/coefficients"].T.copy()
    coefficients[:group_count] -= units.center
    mean = np.vstack([outputs[f"{name}/loadings"].T, coefficients]) / units.scale
    stds = np.vstack([outputs[f"{name}/{key}_std"].T for key in ("loadings", "coefficients")])
    ones, weight = np.ones(len(units.scale)), float(outputs[f"{name}/weight"])
    view = ViewParameters(likelihood, mean, (stds / units.scale) ** 2, ones, ones, weight)
    if likelihood == "negative_binomial":
        return view._replace(dispersion=outputs[f"{name}/dispersion"])
    if likelihood == "bernoulli":
        return view
    return view._replace(noise_precision=units.scale**2 / outputs[f"{name}/noise_variance"])


def compute_factors(data: BlockDataset, model: FittedModel) -> Mapping[str, Any]:
    outputs = dict.fromkeys(("factors", "factors_std"), RowOutput((model.factor_count,)))
    return _map_batches(data, model, _infer_batch, outputs, name="factors")


def _infer_batch(model: FittedModel, batch: Batch) -> dict[str, np.ndarray]:
    posterior = infer_factors([model.views[name] for name in model.builder.likelihoods], batch)
    stds = np.sqrt(posterior.covariances.diagonal(axis1=1, axis2=2))
    return {"factors": posterior.mean, "factors_std": stds[posterior.patterns]}


def _predict_batch(
    interval: float, ridge: RidgePredictor | None, model: FittedModel, batch: Batch
) -> dict[str, np.ndarray]:
    posterior = infer_factors([model.views[name] for name in model.builder.likelihoods], batch)
    outputs = {}
    for name, view in model.views.items():
        mean, variance = compute_predictor_moments(view, posterior, batch.design)
        if ridge and not view.is_logistic:
            # Each has errors that the other lacks: the factors are sparse, the regression is not.
            rows, regressed = ridge.predict_missing_rows(
                name, list(model.builder.likelihoods), batch
            )
            mean[rows] = (mean[rows] + regressed) / 2
        predictions, (center, scale) = (
            compute_predictions(view, mean, variance, interval),
            model.units[name],
        )
        for key, values in zip(PREDICTION_NAMES, predictions, strict=True):
            outputs[f"{name}/{key}"] = center + scale * values
    return outputs


type BatchFunction = Callable[[FittedModel, Batch], dict[str, np.ndarray]]


def _map_batches(
    data: BlockDataset,
    model: FittedModel,
    function: BatchFunction,
    outputs: Mapping[str, RowOutput],
    *,
    name: str,
) -> Mapping[str, Any]:
    """Apply `function` to the batches of those of the model's views that `data` has."""
    given = {view: kind for view, kind in model.builder.likelihoods.items() if view in data.views}
    model = model._replace(builder=replace(model.builder, likelihoods=given))
    map_block = partial(_map_block, function, model)
    return restore_discrete_views(data, given).map_rows(map_block, outputs, name=name)


def _map_block(
    function: BatchFunction, model: FittedModel, rows: RowBlock
) -> dict[str, np.ndarray]:
    values = [function(model, batch) for batch in model.builder(rows)]
    return {key: np.concatenate([batch[key] for batch in values]) for key in values[0]}


def _load_model(fitted: FittedResult, data: BlockDataset) -> tuple[FittedModel, list[str]]:
    if not list_main_views(data.views):
        raise InputError(f"At least one view is required; got only {', '.join(data.views)}.")
    notes = [
        f"The fit had {name}; without them, each sample is taken to have their mean effect."
        for name in (COVARIATES, GROUPS)
        if name in fitted.views and name not in data.views
    ]
    return FittedModel.from_outputs(fitted, fitted.views, fitted.chosen["likelihood"]), notes


def transform_samples(fitted: FittedResult, data: BlockDataset) -> Fit:
    model, notes = _load_model(fitted, data)
    return Fit(data, compute_factors(data, model), notes=notes)


def predict_views(fitted: FittedResult, data: BlockDataset) -> Fit:
    """Predict every value of every view from each sample's observed values."""
    model, notes = _load_model(fitted, data)
    outputs = {
        f"{name}/{key}": RowOutput(view.noise_precision.shape)
        for name, view in model.views.items()
        for key in PREDICTION_NAMES
    }
    ridge = RidgePredictor.from_result(fitted) if fitted.chosen["correlated_noise"] else None
    predict = partial(_predict_batch, fitted.parameters["interval"], ridge)
    return Fit(data, _map_batches(data, model, predict, outputs, name="predict"), notes=notes)
