"""`dependence` and `select_features` with time, groups and covariates."""

from functools import partial
from itertools import permutations, product

import numpy as np
import pytest
from scipy import stats

import daskdep
from daskdep.methods.independence._design_rows import NullVariance, compute_design_p_values
from daskdep.methods.independence._pairwise.design_test import compute_pair_p_values
from daskdep.methods.independence._pairwise.evaluation import PairwiseEvaluator
from daskdep.methods.independence._selection.stability import _Half
from daskdep.methods.independence.dependence import make_measure
from daskdep.stats.exchangeable import ExchangeableSample, center_strata
from daskdep.stats.folds import COVARIATES, GROUPS_INPUT
from daskdep.stats.resampling import SERIAL_NOTE, ResamplingScheme
from daskdep.views import InputOptions, RowBlock, ViewSpec, open_views
from tests.helpers import assert_same_values, write_zarr
from tests.unit.methods.independence.problems import make_interaction, select_indices

MEASURES = ["pearson", "spearman", "kendall", "mutual_information", "bayes_factor", "hsic"]


def make_donor_study(rng, donor_count=20, feature_count=30):
    """Five samples per donor. The class is a property of the donor, and the features are noise."""
    groups = np.arange(donor_count).repeat(5)
    effects = rng.standard_normal((donor_count, feature_count))
    return 2 * effects[groups] + rng.standard_normal(effects[groups].shape), groups % 2, groups


def test_null_variance_is_exact_stratified_permutation_variance():
    strata = np.array([0, 0, 0, 1, 1, 1, 1])
    values = np.random.default_rng(0).standard_normal((7, 2)) * (1 + 9 * strata[:, None])
    x, y = center_strata(values, strata).T
    orders = product(permutations(range(3)), permutations(range(3, 7)))
    expected = np.var([x @ y[[*first, *second]] for first, second in orders])
    sample = ExchangeableSample("within_groups", [], strata, False, np.empty((7, 0)))
    x_variance, y_variance = (NullVariance.from_residuals(sample, v[None, None]) for v in (x, y))
    inflation = x_variance.compute_inflation(y_variance).item()
    assert inflation * (x @ x) * (y @ y) / sample.residual_dof == pytest.approx(expected)


def test_pearson_test_given_binary_covariate_matches_partial_correlation():
    rng = np.random.default_rng(0)
    covariate = np.arange(60) % 2.0
    x, y = rng.standard_normal((2, 60))
    residuals = [v - np.polyval(np.polyfit(covariate, v, 1), covariate) for v in (x, y)]
    correlation = np.corrcoef(residuals)[0, 1]
    expected = 2 * stats.t.sf(abs(correlation) * np.sqrt(57 / (1 - correlation**2)), 57)
    x, y = x + 3 * covariate, y + 3 * covariate
    result = daskdep.dependence(x, y, covariates=covariate)
    assert result["p_value"].values.item() == pytest.approx(expected, rel=0.05)
    assert result["statistic"].values.item() == pytest.approx(np.corrcoef(x, y)[0, 1])


@pytest.mark.parametrize("measure", MEASURES)
def test_dependence_tests_class_of_donor_between_groups(measure):
    x, y, groups = make_donor_study(np.random.default_rng(0), donor_count=40)
    x[:, 3] += 10 * y
    result = daskdep.dependence(x, np.array(["a", "b"])[y], groups=groups, measure=measure)
    assert set(np.argwhere(result["q_value"].values < 0.05)[:, 0]) == {3}


def test_dimensions_of_side_inputs_do_not_conflict_with_result():
    x, y, covariates = np.split(np.random.default_rng(0).standard_normal((50, 6)), [3, 4], axis=1)
    assert daskdep.dependence(x, y[:, 0], covariates=covariates)["p_value"].shape == (3,)


def test_segments_are_combined_and_group_means_come_from_one_subsample():
    rng = np.random.default_rng(0)
    groups = rng.integers(30, size=6000)
    x, y = rng.standard_normal((2, 6000, 20))
    y[:, 0] += 0.15 * x[:, 0]
    x_effects, y_effects = rng.standard_normal((2, 30, 20))
    y_effects[:, 1] += 3 * x_effects[:, 1]
    views = {ViewSpec("x"): x + x_effects[groups], ViewSpec("y"): y + y_effects[groups]}
    data = open_views(views | {GROUPS_INPUT: groups}, InputOptions()).scan()
    evaluator = PairwiseEvaluator(data, make_measure("pearson", 6000, 3, 1, is_streamed=False))
    test_rows = partial(compute_pair_p_values, evaluator)
    scheme = ResamplingScheme.from_dataset(data)
    p_values = compute_design_p_values(data, scheme, test_rows, 1000, is_signed=True)
    assert np.argwhere(p_values < 1e-6).tolist() == [[0, 0], [1, 1]]
    assert 0.02 < (p_values < 0.05).mean() < 0.08


def test_segments_of_a_correlation_have_the_power_of_one_test():
    covariate, x, noise = np.random.default_rng(0).standard_normal((3, 6000))
    views = {ViewSpec("x"): x, ViewSpec("y"): 0.07 * x + noise, ViewSpec(COVARIATES): covariate}
    data = open_views(views, InputOptions()).scan()
    evaluator = PairwiseEvaluator(data, make_measure("pearson", 6000, 3, 1, is_streamed=False))
    arguments = data, ResamplingScheme.from_dataset(data), partial(compute_pair_p_values, evaluator)
    whole, split = (compute_design_p_values(*arguments, n, is_signed=True) for n in (6000, 500))
    assert np.log(split) == pytest.approx(np.log(whole), rel=0.2)


@pytest.mark.parametrize(
    ("method", "prefix"), [(daskdep.dependence, ""), (daskdep.select_features, "x/")]
)
def test_p_values_are_nan_with_too_few_groups(method, prefix):
    x, y, groups = make_donor_study(np.random.default_rng(0), donor_count=4, feature_count=3)
    result = method(x, y, groups=groups)
    assert np.isnan(result[f"{prefix}p_value"]).all()
    assert np.isnan(result[f"{prefix}q_value"]).all()
    assert any("p-values are NaN" in note for note in result.attrs["notes"])


@pytest.mark.parametrize("criterion", ["hsic", "mean_difference", "regularised"])
def test_selection_prefers_significant_feature_to_confounded_feature(criterion):
    rng = np.random.default_rng(0)
    covariate, x = rng.standard_normal(300), rng.standard_normal((300, 6))
    y = 2 * covariate + x[:, 4] + rng.standard_normal(300) > 0
    x[:, 1] += 5 * covariate
    assert select_indices(x, y, criterion=criterion) == {1, 4}
    assert select_indices(x, y, criterion=criterion, covariates=covariate) == {4}


def test_selection_finds_interaction_within_groups_for_any_chunks(tmp_path, configure):
    x, y = make_interaction(400, 6)
    options = {"groups": np.arange(400) // 40, "n_subsamples": 2}
    expected = daskdep.select_features(x, y, **options)
    np.testing.assert_array_equal(expected["x/position"], [2, 3])
    np.testing.assert_array_equal(daskdep.transform(expected, x=x)["x/columns"], x[:, 2:4])
    configure({"max-block-rows": 40})
    stored = write_zarr(tmp_path / "x", x, (200, 6))
    assert_same_values(daskdep.select_features(stored, y, **options), expected, 1e-3)


def test_selection_tests_wide_data_in_column_blocks(configure):
    x, y, groups = make_donor_study(np.random.default_rng(0))
    x[:, 25] += 10 * y
    expected = daskdep.select_features(x, y, groups=groups, criterion="t")
    configure({"max-selection-values": 700})
    result = daskdep.select_features(x, y, groups=groups, criterion="t")
    np.testing.assert_array_equal(result["x/position"], [25])
    np.testing.assert_allclose(result["x/p_value"], expected["x/p_value"], atol=1e-4)


def test_rows_sorted_by_target_are_not_a_time_series():
    rng = np.random.default_rng(0)
    y = np.sort(rng.standard_normal(200))[:, None] + [0, 1] * rng.standard_normal((200, 2))
    x = rng.standard_normal((200, 5)) + [0, 2, 0, 0, 0] * y[:, :1]
    for target in y, y[:, 0], np.digitize(y[:, 0], [-0.5, 0.5]):
        result = daskdep.select_features(x, target)
        assert result["x/position"].values.tolist() == [1]
        assert SERIAL_NOTE not in result.attrs["notes"]


@pytest.mark.parametrize(
    "options", [{}, {"approximation": "nystrom"}, {"criterion": "t"}, {"criterion": "regularised"}]
)
def test_fdr_selects_by_q_value(options):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((100, 200)), np.arange(100) % 2
    x[:, :60] += 0.7 * y[:, None]
    result = daskdep.select_features(x, y, fdr=0.1, **options)
    np.testing.assert_allclose(
        result["x/q_value"], stats.false_discovery_control(result["x/p_value"])
    )
    np.testing.assert_array_equal(result["x/selected"], result["x/q_value"] <= 0.1)
    assert result["x/selected"][:60].sum() > len(select_indices(x, y, **options))
    assert result["x/selected"][60:].sum() <= 0.2 * result["x/selected"].sum()


def test_fdr_requires_automatic_count():
    with pytest.raises(daskdep.InputError, match='requires n_features="auto"'):
        daskdep.select_features(*make_interaction(), fdr=0.1, n_features=2)


def test_complementary_halves_share_no_row_group_or_period():
    indices = np.arange(100)
    for values, is_time_series in ({}, False), ({"groups": indices // 5}, False), ({}, True):
        rows = RowBlock(indices, values)
        first, second = (_Half(index, 0, 100, is_time_series)(rows) for index in (2, 3))
        assert len(first) == len(second) == 50
        np.testing.assert_array_equal(np.union1d(first.indices, second.indices), indices)
        if values:
            assert not np.isin(first["groups"], second["groups"]).any()
        if is_time_series:
            assert (np.diff(first.indices) > 1).sum() <= 1


def test_frequency_of_donor_noise_stays_below_one():
    x, y, groups = make_donor_study(np.random.default_rng(0), feature_count=100)
    options = {"criterion": "t", "n_features": 3, "n_subsamples": 20}
    assert daskdep.select_features(x, y, **options)["x/frequency"].max() > 0.9
    assert daskdep.select_features(x, y, groups=groups, **options)["x/frequency"].max() < 0.7
    with pytest.raises(daskdep.InputError, match="in each half of the groups"):
        daskdep.select_features(x, y, groups=np.arange(100) > 1, **options)
