"""The fitted score functions, and the mergeable summaries of the passes of `ica`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskdep_workers.kernels.decomposition.pairwise_hsic import (
    PairwiseHsic,
    compute_gradient_sum,
    compute_kernel_sums,
    compute_kernel_tile,
    make_grid_map,
)
from daskdep_workers.kernels.decomposition.score_fitting import (
    fit_score_functions,
    make_kernel_bases,
)
from daskdep_workers.kernels.decomposition.source_scores import (
    AsinhGrid,
    ScoreFunctions,
    compute_histograms,
    compute_likelihood_sums,
)
from daskdep_workers.kernels.gram import Kernel
from daskdep_workers.patterns import add_summaries


@pytest.mark.parametrize("kernel", ["gaussian", "laplace"])
def test_fitted_scores_match_analytic_scores_with_adaptive_bandwidth(kernel):
    rng, size = np.random.default_rng(0), 50_000
    bimodal = rng.choice([-1, 1], size) + 0.4 * rng.standard_normal(size)
    normal, student = rng.standard_normal(size), rng.standard_t(5, size)
    sources = np.column_stack([normal, student, bimodal, rng.random(size)])
    grid = AsinhGrid.from_sample(sources)
    histograms = compute_histograms(grid, np.ones((1, 4)), [sources[None]])
    functions = fit_score_functions(grid, histograms, make_kernel_bases(kernel))
    analytic = normal, 6 * student / (5 + student**2), (bimodal - np.tanh(bimodal / 0.16)) / 0.16
    standardized, positions = grid.locate_values(sources)
    for index, expected in enumerate(analytic):
        derivatives = functions.derivatives[index]
        actual = np.interp(positions[:, index], np.arange(len(derivatives)), derivatives)
        actual /= grid.scale[index] * np.hypot(1, standardized[:, index])
        assert np.mean((actual - expected) ** 2) < 0.01 * np.mean(actual**2)
    np.testing.assert_allclose(functions.fisher_information[:2], [1, 1.25], rtol=0.03)
    assert functions.bandwidths[0] > functions.bandwidths[2] > functions.bandwidths[3]


@given(seed=st.integers(0, 1000), n_lags=st.integers(1, 3), split=st.integers(0, 40))
def test_merged_summaries_of_parts_equal_summary_of_whole(seed, n_lags, split):
    rng = np.random.default_rng(seed)
    sources, filters = rng.laplace(size=(n_lags, 40, 3)), rng.standard_normal((n_lags, 3))
    grid, maps = AsinhGrid.from_sample(sources[0]), [make_grid_map(Kernel("gaussian", 0.5), 2, 0.5)]
    derivatives = rng.standard_normal(compute_histograms(grid, filters, []).shape)
    functions = ScoreFunctions(grid, derivatives, np.ones(3), np.ones(3))
    hsic = PairwiseHsic(maps, compute_kernel_sums(maps, compute_kernel_tile(maps, sources)))

    def summarize(part):
        tile = compute_kernel_tile(maps, part)
        return (
            compute_histograms(grid, filters, [part]),
            *compute_likelihood_sums(functions, filters, [part]),
            *compute_kernel_sums(maps, tile),
            compute_gradient_sum(maps, hsic.compute_gradient_weights(), tile),
        )

    merged = add_summaries(summarize(sources[:, :split]), summarize(sources[:, split:]))
    for actual, expected in zip(merged, summarize(sources), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)
