"""The estimate of p(y | x) that defines the learning metric."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.contract import FEATURES, Fit, FittedResult, Output
from daskdep.errors import InputError
from daskdep.methods.metric._mixture_fitting import LIKELIHOODS, Likelihood, MixtureFit
from daskdep.methods.metric._model_selection import select_model
from daskdep.methods.metric._supervision import (
    SUPERVISION_OUTPUTS,
    SupervisedData,
    choose_subsample_size,
    load_supervised_data,
)
from daskdep.views import AlignedViews, BlockDataset, RowBlock
from daskdep_workers.kernels.memberships import iter_row_batches
from daskdep_workers.kernels.metric.class_mixture import ClassMixture
from daskdep_workers.kernels.metric.fisher import (
    compute_class_probabilities,
    sum_fisher_information,
)
from daskdep_workers.kernels.metric.line_metric import LineMetric
from daskdep_workers.kernels.seeding import draw_subsample

MAX_SUBSAMPLE_ITER = 300
MAX_FULL_DATA_ITER = 30
STEP_COUNTS = (10, 20, 40)
"""The candidates for `n_steps`."""
STEP_TEST_ROWS = 200
MAX_INTEGRATION_ERROR = 0.08
"""How far 99.9% of straight-path lengths may fall below their bounds, over the largest bound."""

DENSITY_OUTPUTS = SUPERVISION_OUTPUTS | {
    "x/slopes": Output(("kernel", FEATURES), "Coefficient of the kernel's logit", optional=True),
    "offsets": Output(("kernel",), "The kernel's logit at the mean of x", optional=True),
    "y/kernel_shares": Output(("kernel", "class"), "Class proportions of a kernel", optional=True),
    "heldout_information": Output(
        (),
        "Held-out log-likelihood gain over the class frequencies or covariates, in nats",
        optional=True,
    ),
}


class ConditionalDensity(NamedTuple):
    """A fitted p(y | x)."""

    supervised: SupervisedData
    mixture: ClassMixture
    """In the coordinates of `supervised`, even if it was fitted in whitened ones."""
    converged: bool
    heldout_information: float | None
    chosen: dict[str, object]

    def choose_step_count(self, path: str, n_steps: int | None, *, uses_all_pairs: bool) -> int:
        """Return `n_steps` or, by default, enough steps to resolve the class boundaries.

        If its steps skip a boundary, a straight path is shorter than the bound on any path: twice
        the angle between √p(y | x) at its endpoints. This matters if all pairs are used, because
        shortest paths prefer such edges.
        """
        if path == "local":
            return 1
        if n_steps or not uses_all_pairs:
            return n_steps or STEP_COUNTS[0]
        return self._find_sufficient_step_count()

    def _find_sufficient_step_count(self) -> int:
        supervised, proportions = self.supervised, self.mixture.class_proportions
        rows = draw_subsample(len(supervised.subsample), STEP_TEST_ROWS, supervised.seed, "steps")
        logits = self.mixture.compute_logits(supervised.subsample.x[rows])
        sqrt_probabilities = np.sqrt(compute_class_probabilities(logits, proportions))
        lower_bounds = 2 * np.arccos(np.minimum(sqrt_probabilities @ sqrt_probabilities.T, 1))
        for count in STEP_COUNTS[:-1]:
            errors = lower_bounds - LineMetric(proportions, count).compute_pairwise_distances(
                logits
            )
            if np.quantile(errors, 0.999) <= MAX_INTEGRATION_ERROR * lower_bounds.max():
                return count
        return STEP_COUNTS[-1]

    def make_fit(
        self, values: Mapping[str, object], chosen: Mapping[str, object], notes: list[str]
    ) -> Fit:
        """Combine a method's own results with those of the density."""
        supervised = self.supervised
        density_values = supervised.to_outputs() | {
            "x/slopes": self.mixture.coefficients / supervised.data.views["x"].scale,
            "offsets": self.mixture.offsets,
            "y/kernel_shares": self.mixture.class_proportions,
            "heldout_information": self.heldout_information,
        }
        return Fit(
            supervised.data,
            {**density_values, **values},
            {**self.chosen, **chosen},
            supervised.make_notes(self.heldout_information) + notes,
            supervised.make_coords(),
        )


def fit_density(
    supervised: SupervisedData,
    likelihood: Likelihood,
    n_kernels: int | None,
    bandwidth: float | None,
) -> ConditionalDensity:
    """Select a model, fit it on the subsample, and continue the fit on all labeled rows."""
    model = select_model(supervised, likelihood, n_kernels, bandwidth)
    training = model.supervised
    fitter = LIKELIHOODS[likelihood](training.scales, model.bandwidth)
    initial_fit = MixtureFit(model.initial_mixture)
    fit = fitter.fit(training.subsample_blocks, initial_fit, MAX_SUBSAMPLE_ITER)
    if training.is_subsampled:
        fit = fitter.fit(training.labeled_blocks, fit, MAX_FULL_DATA_ITER)
    mixture = fit.mixture._replace(coefficients=training.whiten(fit.mixture.coefficients))
    chosen = model.describe_choices(mixture.kernel_count)
    information = model.estimate_heldout_information()
    return ConditionalDensity(supervised, mixture, fit.converged, information, chosen)


class MetricSpace(NamedTuple):
    """A dataset with the density that defines its metric, which is Euclidean if there is none."""

    data: BlockDataset
    density: ConditionalDensity | None = None

    @property
    def mixture(self) -> ClassMixture | None:
        return None if self.density is None else self.density.mixture

    def draw_rows(self, size: int) -> np.ndarray:
        """Return a seeded subsample of at most `size` rows of x, labeled or not."""
        assert self.data.subsample is not None
        x = self.data.subsample["x"]
        return x[draw_subsample(len(x), size, self.data.options.seed, "sample")]

    def make_fit(
        self, values: Mapping[str, object], chosen: Mapping[str, object], notes: list[str]
    ) -> Fit:
        if self.density is None:
            return Fit(self.data, values, chosen, notes)
        return self.density.make_fit(values, chosen, notes)


def fit_metric_space(
    inputs: AlignedViews,
    subsample_rows: int,
    likelihood: Likelihood,
    n_kernels: int | None,
    bandwidth: float | None,
    n_bins: int | None,
) -> MetricSpace:
    """Scan the inputs, keep `subsample_rows` rows in memory, and fit the density if y is given."""
    if "y" not in inputs.views:
        if design_inputs := sorted(inputs.views.keys() - {"x"}):
            raise InputError(
                f"{design_inputs[0]} apply to the validation of p(y | x), which needs y."
            )
        return MetricSpace(inputs.scan(subsample=subsample_rows))
    supervised = load_supervised_data(inputs, n_bins, subsample_rows)
    return MetricSpace(supervised.data, fit_density(supervised, likelihood, n_kernels, bandwidth))


def load_mixture(fitted: FittedResult) -> ClassMixture:
    coefficients = fitted["x/slopes"] * fitted.views["x"].scale
    return ClassMixture(coefficients, fitted["offsets"], fitted["y/kernel_shares"])


def compute_mean_fisher(data: BlockDataset, mixture: ClassMixture) -> np.ndarray:
    """Return M, kernels by kernels, such that the mean J is BᵀMB for the coefficients B."""
    total = data.select_views("x").reduce(partial(_sum_block_fisher, mixture), name="fisher")
    return total / data.n_samples


def _sum_block_fisher(mixture: ClassMixture, rows: RowBlock) -> np.ndarray:
    total = np.zeros((mixture.kernel_count, mixture.kernel_count))
    for batch in iter_row_batches(len(rows), mixture.kernel_count):
        logits = mixture.compute_logits(rows["x"][batch])
        total += sum_fisher_information(logits, mixture.class_proportions)
    return total


def estimate_density_bytes(inputs: AlignedViews, n_kernels: int | None) -> float:
    """Return the peak memory of a fit: copies of the subsample, and the L-BFGS history."""
    if "y" not in inputs.views:
        return 0
    row_count = min(inputs.n_samples, choose_subsample_size(inputs))
    feature_count = inputs.feature_counts["x"]
    values_per_kernel = 40 * feature_count + 3 * row_count
    return 8 * (7 * row_count * feature_count + (n_kernels or 64) * values_per_kernel)
