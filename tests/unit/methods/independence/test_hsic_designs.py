"""The aggregated p-value of `hsic`, and its side inputs."""

import numpy as np
import pytest

import daskdep
from daskdep.methods.independence._aggregation import (
    _center_family,
    _compute_null_means,
    _weight_segment,
)
from daskdep.methods.independence._kernel_families import make_rank_family
from daskdep.stats.exchangeable import ExchangeableSample, center_strata, orthonormalize
from tests.designs import make_study
from tests.helpers import assert_same_values


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_null_means_match_permutations_within_strata(rng):
    strata = np.repeat([0, 1, 2], [3, 4, 5])
    families = [make_rank_family(values) for values in rng.random((2, 12, 1))]
    x, y = (_center_family(strata, family.features, family) for family in families)
    x_gram, y_gram = (view.features * view.weights[1] @ view.features.T for view in (x, y))
    assert np.vdot(x_gram, x_gram) == pytest.approx(12, rel=1e-5)
    sample = ExchangeableSample("within_groups", [], strata, False, np.empty((12, 0)))
    orders = sample.draw_permutations(rng, 20_000)
    mean_gram = y_gram[orders[:, :, None], orders[:, None]].mean(axis=0)
    expected = np.sum(x_gram * mean_gram * (1 - np.eye(12)))
    assert _compute_null_means(x, y, strata)[1, 1] == pytest.approx(expected, rel=0.05)


def test_segment_weights_of_single_rows_are_those_of_hc2(rng):
    strata, regressors = np.repeat([0, 1], 6), rng.standard_normal((12, 2))
    nuisance = orthonormalize(center_strata(regressors, strata))
    sample = ExchangeableSample("within_groups", [], strata, False, nuisance)
    design = np.column_stack([regressors, np.eye(2)[strata]])
    leverages = np.diag(design @ np.linalg.pinv(design))
    weights = np.concatenate([_weight_segment(sample, row) for row in np.arange(12)[:, None]])
    np.testing.assert_allclose(weights, (1 - leverages) ** -0.5, rtol=1e-6)
    np.testing.assert_allclose(_weight_segment(sample, np.arange(12)), 1, rtol=1e-6)


@pytest.mark.parametrize("n_samples", [300, 1000])
@pytest.mark.parametrize(
    "options", [{"kernel": "gaussian"}, {"bandwidth": "median"}, {"null": "spectral"}]
)
def test_explicit_option_tests_one_kernel_with_same_statistic(options, n_samples, rng):
    x = rng.uniform(0, 1, n_samples)
    y = np.cos(24 * np.pi * x) + rng.standard_normal(n_samples)
    aggregated = daskdep.hsic(x, y)
    single = daskdep.hsic(x, y, **options)
    assert aggregated["statistic"] == single["statistic"]
    assert aggregated["p_value"] < 0.005 < single["p_value"]
    assert aggregated.attrs["chosen"]["n_kernel_pairs"] > 1
    assert single.attrs["chosen"]["n_kernel_pairs"] == 1


@pytest.mark.parametrize("design", ["confounder", "donors", "undated_ar"])
def test_p_value_matches_transform_and_is_invariant_to_blocks(design, rng, configure):
    x, y, keywords = make_study(design, rng, n=120, feature_counts=(2, 2))
    expected = daskdep.hsic(x, y, **keywords)
    assert expected["statistic"] == pytest.approx(float(daskdep.hsic(x, y)["statistic"]))
    transformed = daskdep.transform(expected, x=x, y=y, **keywords)
    assert transformed["p_value"] == pytest.approx(float(expected["p_value"]))
    configure({"max-block-rows": 50})
    assert_same_values(daskdep.hsic(x, y, **keywords), expected, 1e-6)


@pytest.mark.parametrize("options", [{}, {"kernel": "laplace"}, {"null": "permutation"}])
@pytest.mark.parametrize("n_samples", [300, 4200])
def test_covariates_remove_only_confounded_dependence(n_samples, options, rng):
    covariate, *noise = rng.standard_normal((3, n_samples))
    x, y = covariate**2 + np.array(noise)
    assert daskdep.hsic(x, y, covariates=covariate, **options)["p_value"] > 0.01
    assert daskdep.hsic(x, y + noise[0], covariates=covariate, **options)["p_value"] < 0.005


def test_joint_conditional_test_detects_pairwise_independent_views(rng):
    x, y, covariate = rng.standard_normal((3, 400))
    z = np.sign(x * y) + covariate
    assert daskdep.hsic(x, y, z, covariates=covariate)["p_value"] < 0.005


def test_dependence_between_groups_is_detected_given_group_covariate(rng):
    groups = np.repeat(np.arange(30), 10)
    effect, age = rng.standard_normal((2, 30))[:, groups]
    x, y = effect + age + rng.standard_normal((2, 300))
    assert daskdep.hsic(x, y, groups=groups, covariates=age)["p_value"] < 0.01
    assert daskdep.hsic(x, effect > 0, groups=groups)["p_value"] < 0.01


def test_untestable_design_gives_nan_with_note(rng):
    groups = np.arange(60) // 20
    result = daskdep.hsic(rng.random(60), groups == 0, groups=groups)
    assert np.isnan(result["p_value"])
    assert "p_value is NaN" in result.attrs["notes"][-1]


def test_asymptotic_null_with_side_input_raises(rng):
    x, y, covariate = rng.random((3, 50))
    with pytest.raises(daskdep.InputError, match="groups or covariates"):
        daskdep.hsic(x, y, covariates=covariate, null="gamma")
