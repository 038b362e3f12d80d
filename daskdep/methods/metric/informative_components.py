"""Informative components, with a mixture estimate of the class density (Klami 2008, 6.2.2)."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from daskdep.contract import (
    FEATURES,
    Example,
    Fit,
    FittedResult,
    MemoryEstimate,
    NonNegativeFloat,
    Output,
    PositiveFloat,
    PositiveInt,
    method,
)
from daskdep.methods.metric._density import (
    MAX_FULL_DATA_ITER,
    compute_mean_fisher,
    estimate_density_bytes,
)
from daskdep.methods.metric._examples import make_overlapping_classes
from daskdep.methods.metric._mixture_fitting import (
    DEFAULT_TOLERANCE,
    ConditionalLikelihood,
    MixtureFit,
    reduce_mixture_statistics,
)
from daskdep.methods.metric._model_selection import (
    MAX_CANDIDATE_ITER,
    MAX_CANDIDATE_KERNELS,
    SelectedModel,
    select_kernels,
    select_model,
)
from daskdep.methods.metric._supervision import (
    SUPERVISED_INPUTS,
    SUPERVISION_OUTPUTS,
    SupervisedData,
    load_supervised_data,
    select_x,
)
from daskdep.stats.lbfgs import CurvatureHistory, LbfgsState, minimize_lbfgs
from daskdep.stats.linear import compute_signs, compute_whitening, project_view
from daskdep.views import AlignedViews, BlockDataset, RowBlock
from daskdep_workers.blas import select_blas_threads
from daskdep_workers.collection import BlockCollection
from daskdep_workers.kernels.metric.class_mixture import ClassMixture, LabeledRows
from daskdep_workers.kernels.metric.fisher import sum_fisher_information
from daskdep_workers.kernels.pca import compute_principal_axes
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import IterationResult

OUTPUTS = SUPERVISION_OUTPUTS | {
    "embedding": Output(("sample", "component"), "The projection of the sample"),
    "x/weights": Output((FEATURES, "component"), "Weight of the centered feature"),
    "x/loadings": Output((FEATURES, "component"), "Correlation of the feature with the component"),
    "information_share": Output(("component",), "Fraction of the mean Fisher information's trace"),
    "objective": Output((), "Mean of log p(y | projection)"),
    "converged": Output((), "Whether the maximization of the likelihood converged"),
}


@dataclass(frozen=True)
class ProjectionObjective:
    """The conditional likelihood, as a function of a projection W and a mixture over x W.

    A mixture over x W with coefficients U is a mixture over x with coefficients U Wᵀ. The parameter
    vector is Wᵀ, followed by the flattened mixture with coefficients U.
    """

    likelihood: ConditionalLikelihood
    n_components: int
    kernel_count: int

    def flatten_parameters(self, projection: np.ndarray, mixture: ClassMixture) -> np.ndarray:
        return np.r_[projection.T.ravel(), self.likelihood.flatten_mixture(mixture)]

    def unflatten_parameters(self, point: np.ndarray) -> tuple[np.ndarray, ClassMixture]:
        components, flat_mixture = self._split_vector(point)
        return components.T, self.likelihood.unflatten_mixture(flat_mixture, self.kernel_count)

    def compute_loss(
        self, blocks: BlockCollection[LabeledRows], point: np.ndarray
    ) -> tuple[float, np.ndarray]:
        projection, mixture = self.unflatten_parameters(point)
        loss, gradient = self.likelihood.compute_loss(blocks, _compose_mixture(projection, mixture))
        projection_gradient = (
            self.likelihood.scales.std * mixture.coefficients.T @ gradient.coefficients
        )
        mixture_gradient = np.column_stack(
            gradient._replace(coefficients=gradient.coefficients @ projection)
        )
        return loss, np.r_[projection_gradient.ravel(), mixture_gradient.ravel()]

    def minimize_loss(
        self,
        blocks: BlockCollection[LabeledRows],
        max_iter: int,
        tol: float,
        start: np.ndarray,
        history: CurvatureHistory = (),
    ) -> IterationResult[LbfgsState]:
        loss, name = partial(self.compute_loss, blocks), "informative_components"
        return minimize_lbfgs(
            loss, self._precondition, start, history, name=name, max_iter=max_iter, tol=tol
        )

    def _precondition(self, gradient: np.ndarray) -> np.ndarray:
        """A change of W affects every kernel, so W takes shorter steps than the mixture."""
        components, flat_mixture = self._split_vector(gradient)
        components = self.likelihood.scales.precondition(components)
        return np.r_[components.ravel(), 10 * self.kernel_count * flat_mixture]

    def _split_vector(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size = self.n_components * self.likelihood.scales.feature_count
        return vector[:size].reshape(self.n_components, -1), vector[size:]


def _make_example(rng: np.random.Generator) -> Example:
    return Example(make_overlapping_classes(rng), {"n_kernels": 4, "bandwidth": 1.0})


def _estimate_memory(inputs: AlignedViews, parameters: Any) -> MemoryEstimate:
    peak_bytes = estimate_density_bytes(inputs, parameters.n_kernels)
    return MemoryEstimate(peak_bytes, peak_bytes)


def _disable_clipping(data: BlockDataset) -> BlockDataset:
    """The embedding is linear in x, also for outliers."""
    preprocessor = data.preprocessors["x"]
    if preprocessor.outlier_bounds is None or preprocessor.outlier_bounds.is_masked:
        return data
    return data.with_preprocessor("x", replace(preprocessor, outlier_bounds=None))


def _transform(fitted: FittedResult, data: BlockDataset) -> Fit:
    data, weights = select_x(data), fitted["x/weights"] * fitted.views["x"].scale[:, None]
    return Fit(
        data, {"embedding": project_view(_disable_clipping(data), "x", weights, name="embedding")}
    )


@method(
    inputs=SUPERVISED_INPUTS,
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
    transform=_transform,
)
@select_blas_threads(MAX_CANDIDATE_KERNELS)
def informative_components(
    inputs: AlignedViews,
    *,
    n_components: PositiveInt = 2,
    n_kernels: PositiveInt | None = None,
    bandwidth: PositiveFloat | None = None,
    max_iter: PositiveInt = 300,
    tol: NonNegativeFloat = DEFAULT_TOLERANCE,
    n_bins: PositiveInt | None = None,
) -> Fit:
    """Informative components: the linear projection of x that is most informative about y.

    It maximizes Σ log p(y | Wᵀx) jointly over W and a mixture estimate of p (Klami 2008, section
    6.2.2). Unlike linear discriminant analysis, it requires neither Gaussian classes nor different
    class means. The components are uncorrelated, have unit variance, and are sorted by decreasing
    Fisher information.

    Parameters
    ----------
    covariates
        Variables whose own prediction of y is the baseline for the held-out gain.
    groups
        Labels of dependent samples, such as donors. Validation folds keep them together.
    n_components
        The dimension of the projection, at most the rank of x.
    n_kernels
        The number of Gaussians in the mixture. By default it is selected on held-out samples.
    bandwidth
        Their standard deviation, after scaling. By default it is selected on held-out samples.
    max_iter
        The maximum number of iterations.
    tol
        Stop when an iteration gains less than this fraction of the entropy of y per sample.
    n_bins
        The number of quantile bins for a numeric y. By default 6, or fewer below 180 samples.

    Examples
    --------
    >>> import daskdep
    >>> import numpy as np
    >>> x = np.random.default_rng(0).standard_normal((400, 5))
    >>> is_inside = np.abs(x[:, 3]) < 0.7
    >>> result = daskdep.informative_components(x, is_inside, n_components=1, n_kernels=6)
    >>> int(result["x/weights"][:, 0].argmax("feature"))
    3
    """
    model = select_model(load_supervised_data(inputs, n_bins), "conditional", n_kernels, bandwidth)
    supervised = model.supervised
    projection = _initialize_projection(supervised, _fit_initial_mixture(model), n_components)
    mixture = _fit_projected_mixture(model, projection, n_kernels)

    component_count = projection.shape[1]
    likelihood = ConditionalLikelihood(supervised.scales, model.bandwidth)
    objective = ProjectionObjective(likelihood, component_count, mixture.kernel_count)
    start = objective.flatten_parameters(projection, mixture)
    result = objective.minimize_loss(supervised.subsample_blocks, max_iter, tol, start)
    if supervised.is_subsampled:
        max_iter, state = min(max_iter, MAX_FULL_DATA_ITER), result.state
        blocks = supervised.labeled_blocks
        result = objective.minimize_loss(blocks, max_iter, tol, state.point, state.history)

    values = _describe_components(supervised, *objective.unflatten_parameters(result.state.point))
    values |= supervised.to_outputs() | {"converged": result.converged}
    chosen = model.describe_choices(mixture.kernel_count) | {"n_components": component_count}
    notes = supervised.make_notes(model.estimate_heldout_information())
    if component_count < n_components:
        notes.append(f"n_components={n_components} is capped at {component_count}, the rank of x.")
    return Fit(supervised.data, values, chosen, notes, supervised.make_coords())


def _compose_mixture(projection: np.ndarray, mixture: ClassMixture) -> ClassMixture:
    """Express a mixture over `x @ projection` as a mixture over x."""
    return mixture._replace(coefficients=mixture.coefficients @ projection.T)


def _fit_initial_mixture(model: SelectedModel) -> ClassMixture:
    likelihood = ConditionalLikelihood(model.supervised.scales, model.bandwidth)
    start = MixtureFit(model.initial_mixture)
    return likelihood.fit(model.supervised.subsample_blocks, start, MAX_CANDIDATE_ITER).mixture


def _initialize_projection(
    supervised: SupervisedData, mixture: ClassMixture, n_components: int
) -> np.ndarray:
    """Return an orthonormal basis of the directions with most Fisher information per variance.

    J lies in the span of the coefficients. Principal axes extend the span in case it is too small.
    """
    x, rng = supervised.subsample.x, make_generator(supervised.seed, "filling")
    axes = compute_principal_axes(x, n_components, rng).directions
    span = np.linalg.qr(np.hstack([mixture.coefficients.T, axes]))[0]
    variances, rotation = np.linalg.eigh(np.atleast_2d(np.cov(x @ span, rowvar=False)))
    has_variance = variances > 1e-10 * variances[-1]
    span, stds = span @ rotation[:, has_variance], np.sqrt(variances[has_variance])
    coefficients = mixture.coefficients @ span * stds
    logit_fisher = sum_fisher_information(mixture.compute_logits(x), mixture.class_proportions)
    leading = np.linalg.eigh(coefficients.T @ logit_fisher @ coefficients)[1][:, ::-1][
        :, :n_components
    ]
    return np.linalg.qr(span / stds @ leading)[0]


def _fit_projected_mixture(
    model: SelectedModel, projection: np.ndarray, n_kernels: int | None
) -> ClassMixture:
    """Select and fit a new mixture, because the projection may need more kernels than x did."""
    supervised = model.supervised
    rows = LabeledRows(supervised.subsample.x @ projection, supervised.subsample.codes)
    projected = replace(supervised, subsample=rows)
    # This bandwidth gives the same ridge penalty on the coefficients.
    bandwidth = model.bandwidth * np.sqrt(projected.scales.std / supervised.scales.std)
    return _fit_initial_mixture(select_kernels(projected, "conditional", n_kernels, bandwidth))


def _describe_components(
    supervised: SupervisedData, projection: np.ndarray, mixture: ClassMixture
) -> dict[str, object]:
    """Return the outputs of the projection, whitened and rotated to diagonalize the mean J."""
    data, view = supervised.data.select_views("x"), supervised.data.views["x"]
    statistics = reduce_mixture_statistics(
        supervised.labeled_blocks, _compose_mixture(projection, mixture), conditional=True
    )
    projection = supervised.whiten(projection.T).T
    products, squares = data.reduce(partial(_sum_products, projection), name="covariance")
    covariances, variances = products / (data.n_samples - 1), squares / (data.n_samples - 1)
    basis = compute_whitening(projection.T @ covariances, data.n_samples).basis

    coefficients = mixture.coefficients @ np.linalg.pinv(basis).T
    logit_fisher = compute_mean_fisher(data, _compose_mixture(projection, mixture))
    information, rotation = np.linalg.eigh(coefficients.T @ logit_fisher @ coefficients)
    information = np.maximum(information[::-1], np.finfo(float).tiny)
    basis = basis @ rotation[:, ::-1]

    loadings = covariances @ basis / np.sqrt(variances)[:, None]
    signs = compute_signs(loadings)
    weights = projection @ basis * signs
    return {
        "embedding": project_view(_disable_clipping(data), "x", weights, name="embedding"),
        "x/weights": weights / view.scale[:, None],
        "x/loadings": loadings * signs,
        "information_share": information / information.sum(),
        "objective": statistics.log_likelihood / statistics.row_count,
    }


def _sum_products(projection: np.ndarray, rows: RowBlock) -> tuple[np.ndarray, np.ndarray]:
    """Return the products of the features with the components, and the features' squares."""
    x = rows["x"]
    return x.T @ (x @ projection), np.einsum("np,np->p", x, x)
