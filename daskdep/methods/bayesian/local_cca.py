"""Local CCA: a Dirichlet-process mixture of Bayesian CCAs (Klami 2008, section 5.4.1)."""

from functools import partial
from typing import Any

import numpy as np
import scipy.linalg

from daskdep.contract import (
    FEATURES,
    Example,
    Fit,
    FittedResult,
    MemoryEstimate,
    Output,
    PositiveFloat,
    PositiveInt,
    method,
)
from daskdep.errors import InputError
from daskdep.methods.bayesian._assignment import (
    MAX_TILE_ROWS,
    AssignmentPass,
    cache_blocks,
    project_augmented_rows,
)
from daskdep.methods.bayesian._cluster_cca import CcaMixtureSampler, separate_small_clusters
from daskdep.methods.bayesian._cluster_count import (
    ClusterCountPosterior,
    compute_joint_whitening,
    compute_min_cluster_size,
    sample_cluster_count,
    search_initial_state,
)
from daskdep.methods.bayesian._cluster_outputs import (
    compute_memberships,
    estimate_within_cluster_design_effect,
    summarize_cluster_count,
    summarize_clusters,
    summarize_mixture,
)
from daskdep.methods.bayesian._dirichlet_process import DirichletProcessSampler
from daskdep.methods.bayesian._gaussian import Probability, resolve_component_count
from daskdep.methods.bayesian._posterior import DrawCount
from daskdep.methods.bayesian._shared_count import bound_shared_functions
from daskdep.methods.bayesian._statistics import JointStatistics, compute_statistics, count_features
from daskdep.stats.design_inputs import DESIGN_INPUTS, select_main_views
from daskdep.stats.subsample_design import format_cluster_limit_note
from daskdep.views import AlignedViews, BlockDataset, ViewSpec
from daskdep_workers.kernels.seeding import make_generator

MAX_FEATURES = 256
SUBSAMPLE_SIZE = 5000
MIN_CLUSTER_SIZES_TO_SPLIT = 3
"""With fewer samples than this many minimum cluster sizes, even a single Gaussian is split into
two clusters with nearly singular covariances."""

_BY_COMPONENT = "cluster", "component"
_BY_FEATURE = "cluster", FEATURES, "component"
OUTPUTS = {
    "labels": Output(("sample",), "Most probable cluster under the predictive mixture"),
    "probability": Output(("sample", "cluster"), "Probability of membership in the cluster"),
    "n_clusters": Output((), "Posterior mode of the number of clusters"),
    "n_clusters_probability": Output(("count",), "Posterior of the number of clusters"),
    "posterior/n_clusters": Output(("chain", "draw"), "Number of clusters"),
    "posterior/log_likelihood": Output(("chain", "draw"), "Log-likelihood of the whitened data"),
    "converged": Output((), "Whether the split R-hat of the log-likelihood is at most 1.1"),
    "proportion": Output(("cluster",), "Fraction of the samples in the cluster"),
    "correlation": Output(_BY_COMPONENT, "Posterior mean of the canonical correlation"),
    "correlation_lower": Output(_BY_COMPONENT, "Lower credible bound of the correlation"),
    "correlation_upper": Output(_BY_COMPONENT, "Upper credible bound of the correlation"),
    "n_shared": Output(("cluster",), "Posterior mode of the number of shared components"),
    "covariance": Output(
        ("cluster", "axis_row", "axis_column"), "Covariance of the coordinates of x, then of y"
    ),
    "{view}/basis": Output((FEATURES, "axis"), "Map from centered features to coordinates"),
    "{view}/centre": Output(
        ("cluster", FEATURES), "Mean of the cluster", constant="mean", has_input_units=True
    ),
    "{view}/weights": Output(_BY_FEATURE, "Canonical weight of the centered feature"),
    "{view}/loadings": Output(_BY_FEATURE, "Correlation of the feature with the score"),
}


def _make_example(rng: np.random.Generator) -> Example:
    x, noise = rng.standard_normal((2, 240, 2))
    y = x * np.where(np.arange(240) < 90, -1, 1)[:, None] + 0.3 * noise
    parameters = {"n_components": 1, "n_restarts": 2, "n_warmup": 10, "n_draws": 10}
    return Example({"x": x, "y": y}, parameters)


def _estimate_memory(inputs: AlignedViews, parameters: Any) -> MemoryEstimate:
    feature_count, max_clusters = count_features(inputs), parameters.max_clusters
    if feature_count > MAX_FEATURES:
        raise InputError(
            f"local_cca supports up to {MAX_FEATURES} features in x and y together, because every "
            f"cluster has a full covariance; got {feature_count:,}. Reduce the number of features."
        )
    draw_values = parameters.n_draws * 4 * max_clusters * feature_count**2
    subsample_values = 6 * min(inputs.n_samples, SUBSAMPLE_SIZE) * feature_count
    tile_values = min(inputs.n_samples, MAX_TILE_ROWS) * (3 * feature_count + 2 * max_clusters)
    return MemoryEstimate(
        8 * (draw_values + subsample_values),
        8 * tile_values,
        "Use fewer features or a smaller n_draws",
    )


def _transform_samples(fitted: FittedResult, data: BlockDataset) -> Fit:
    return Fit(data, compute_memberships(select_main_views(data), fitted))


@method(
    inputs=(ViewSpec("x"), ViewSpec("y"), *DESIGN_INPUTS),
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
    transform=_transform_samples,
)
def local_cca(
    inputs: AlignedViews,
    *,
    n_components: PositiveInt | None = None,
    concentration: PositiveFloat = 1.0,
    max_clusters: PositiveInt = 30,
    n_restarts: PositiveInt = 4,
    n_warmup: PositiveInt = 60,
    n_draws: DrawCount = 200,
    interval: Probability = 0.9,
) -> Fit:
    """Clusters that each have their own dependency between two views, and their number.

    A Dirichlet-process mixture of Bayesian CCAs (Klami 2008, section 5.4.1). Several runs on a
    subsample start from one cluster and apply split-merge moves. The best run continues as a chain
    on all samples, which gives the posterior of the number of clusters. A second chain then draws
    each cluster's CCA together with the labels. Each sweep is one pass over the data.

    Parameters
    ----------
    covariates
        Variables whose effects do not count toward `n_clusters` and `n_shared`.
    groups
        Labels of dependent samples, such as donors. The tests and intervals allow for them.
    n_components
        The maximum number of components per cluster, at most the smaller rank. By default that
        rank, up to 10.
    concentration
        The concentration α of the Dirichlet process. A larger value favors more clusters.
    max_clusters
        The maximum number of clusters.
    n_restarts
        The number of initial runs on the subsample, which run in parallel.
    n_warmup
        The number of sweeps of each initial run. The first chain warms up for a quarter as many,
        and the second for half as many.
    n_draws
        The number of draws of each chain. If the first chain has not converged, its draws are
        discarded and repeated, up to twice.
    interval
        The probability of the credible intervals.

    Examples
    --------
    >>> import daskdep, numpy as np
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=400)
    >>> y = x * rng.choice([-1, 1], 400) + 0.2 * rng.normal(size=400)
    >>> result = daskdep.local_cca(x, y, n_restarts=1, n_draws=50)
    >>> int(result["n_clusters"]), bool((result["correlation"] > 0.95).all())
    (2, True)
    """
    statistics = compute_statistics(inputs, SUBSAMPLE_SIZE)
    data, ranks, seed = statistics.data, statistics.ranks, inputs.options.seed
    min_size = compute_min_cluster_size(data.n_samples, ranks)
    max_clusters, size_notes = _resolve_max_clusters(statistics, max_clusters, min_size)
    n_components, notes = resolve_component_count(n_components, ranks)
    max_shared, test_notes = bound_shared_functions(statistics, max(max_clusters, n_components))
    supported_count = max_clusters
    if statistics.is_test_conditional:
        supported_count = min(max_clusters, max_shared + 1)
    subsample = data.subsample or data.load_rows()
    make_pass = partial(AssignmentPass, cache_blocks(data, subsample))

    # Initialize on the subsample.
    whitening = compute_joint_whitening(statistics)
    augmented = project_augmented_rows(subsample, whitening.from_features)
    sampler = DirichletProcessSampler(
        augmented, subsample.indices, whitening.view_projections, concentration, supported_count
    )
    subspace, initial_state = search_initial_state(
        sampler,
        compute_min_cluster_size(len(subsample), ranks),
        n_restarts=n_restarts,
        n_sweeps=n_warmup,
        seed=seed,
    )

    # Sample the number of clusters.
    count_posterior = sample_cluster_count(
        subspace.sampler,
        make_pass(whitening.from_features @ subspace.basis),
        initial_state,
        min_size=min_size,
        n_warmup=n_warmup // 4,
        n_draws=n_draws,
        seed=seed,
    )
    best_state = count_posterior.best_state
    products = subspace.compute_full_products(best_state, make_pass(whitening.from_features), seed)
    products, outlier_clusters = separate_small_clusters(
        statistics, products, sampler.make_prior(best_state.scale), whitening.to_axes, min_size
    )

    # Sample each cluster's CCA, given the most probable number of clusters.
    run_pass = make_pass(scipy.linalg.block_diag(1, *statistics.bases))
    posterior = CcaMixtureSampler(run_pass, ranks, n_components, outlier_clusters).sample_posterior(
        products, n_warmup // 2, n_draws, make_generator(seed, "clusters")
    )

    mixture, n_clusters = summarize_mixture(statistics, posterior), len(products)
    design_effect = estimate_within_cluster_design_effect(statistics, mixture)
    values = {
        **mixture,
        **summarize_clusters(statistics, posterior, interval, max_shared, design_effect),
        **compute_memberships(data, mixture),
        **summarize_cluster_count(count_posterior, n_clusters),
    }
    chosen = {
        "n_components": n_components,
        "n_clusters": n_clusters,
        "counted_dimensions": subspace.dimension,
    }
    notes += size_notes + test_notes + _collect_warnings(count_posterior, max_clusters)
    if n_clusters == supported_count < max_clusters:
        notes.append(format_cluster_limit_note(n_clusters))
    coords = _make_coordinates(count_posterior, n_clusters)
    return Fit(statistics.data_with_design_inputs, values, chosen, notes, coords)


def _resolve_max_clusters(
    statistics: JointStatistics, requested: int, min_size: float
) -> tuple[int, list[str]]:
    """Return `requested`, or 1 and a note if there are too few samples to test a split."""
    n_samples, (x_rank, y_rank) = statistics.data.n_samples, statistics.ranks
    if n_samples < 2 * min_size:
        raise InputError(
            f"At least {2 * min_size:,.0f} samples are required for two clusters with x of rank "
            f"{x_rank:,} and y of rank {y_rank:,}; got n_samples={n_samples:,}. Reduce the number "
            "of features, or use bayesian_cca."
        )
    if n_samples < (required := MIN_CLUSTER_SIZES_TO_SPLIT * min_size):
        return 1, [
            f"Fitted one cluster: at least {required:,.0f} samples are required to test for more; "
            f"got n_samples={n_samples:,}."
        ]
    return requested, []


def _collect_warnings(posterior: ClusterCountPosterior, max_clusters: int) -> list[str]:
    notes = []
    if not posterior.converged:
        notes.append("The chain has not converged. Increase n_warmup and n_draws.")
    if posterior.max_nonempty_count >= max_clusters > 1:
        notes.append(f"The chain reached max_clusters={max_clusters}; the data may have more.")
    return notes


def _make_coordinates(posterior: ClusterCountPosterior, n_clusters: int) -> dict[str, np.ndarray]:
    return {
        "chain": np.arange(1),
        "draw": np.arange(len(posterior.counts)),
        "cluster": np.arange(n_clusters),
        "count": np.arange(posterior.counts.max() + 1),
    }
