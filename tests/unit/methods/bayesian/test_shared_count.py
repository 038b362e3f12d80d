import numpy as np
import pytest

import daskdep
from tests.designs import make_study
from tests.unit.methods.bayesian.synthetic import SHORT_CHAIN, CanonicalModel, mask_views

METHODS = {"probabilistic_cca": {}, "bayesian_cca": SHORT_CHAIN}


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("design", ["trend", "few_donors", "confounder"])
def test_count_conditions_on_design_and_fit_does_not(name, design):
    x, y, keywords = make_study(design, np.random.default_rng(0), correlation=0.7)
    method, parameters = getattr(daskdep, name), METHODS[name]
    result = method(x, y, **keywords, **parameters)
    assert result["n_shared"] == 1
    assert result["p_value"][0] <= 0.05 < result["p_value"][1]
    assert method(np.array(x), np.array(y), time_series=False, **parameters)["n_shared"] > 1
    if keywords and not (name == "bayesian_cca" and "groups" in keywords):
        expected = method(x, y, **parameters)
        np.testing.assert_allclose(result["correlation"], expected["correlation"], atol=1e-6)
    transformed = daskdep.transform(result, x=x, y=y, **keywords)
    np.testing.assert_allclose(transformed["latent"], result["latent"], atol=1e-9)
    assert daskdep.predict(result, x=x, **keywords)["y/predicted"].shape == y.shape


def test_transform_of_side_inputs_alone_raises():
    x, y, keywords = make_study("confounder", np.random.default_rng(0))
    with pytest.raises(daskdep.InputError, match="At least one view"):
        daskdep.transform(daskdep.probabilistic_cca(x, y, **keywords), **keywords)


def test_large_input_is_tested_on_all_rows():
    x, y = np.random.default_rng(1).exponential(size=(2, 200_000, 2))
    y[:, 0] += 0.012 * x[:, 0]  # A subsample of 20,000 rows could not detect it.
    assert daskdep.probabilistic_cca(x, y, scores=False)["n_shared"] == 1


@pytest.mark.parametrize("n_samples", [300, 60_000])
def test_outer_join_tests_paired_samples(n_samples):
    x, y = CanonicalModel(np.random.default_rng(2), (3, 3), (0.8,)).draw_views(n_samples)
    views = mask_views(x, y, n_samples // 2 - 40)
    result = daskdep.bayesian_cca(*views, join="outer", scores=False, **SHORT_CHAIN)
    expected = daskdep.probabilistic_cca(x[-80:], y[-80:])
    np.testing.assert_allclose(result["p_value"], expected["p_value"], atol=1e-4)
    assert result["n_shared"] == 1


def test_untestable_input_has_nan_p_value_and_note():
    result = daskdep.probabilistic_cca(*np.random.default_rng(3).standard_normal((2, 4, 1)))
    assert np.isnan(result["p_value"]).all()
    assert any("too few independent samples" in note for note in result.attrs["notes"])


@pytest.mark.parametrize("name", METHODS)
def test_dependence_of_log_normal_views_is_found_in_ranks(name):
    x, y, _ = make_study("log_normal", np.random.default_rng(0), correlation=0.4)
    result = getattr(daskdep, name)(x, y, **METHODS[name])
    assert result["n_shared"] == 1
    assert any("only in the ranks" in note for note in result.attrs["notes"])


@pytest.mark.parametrize("shape", [(240, 5), (240, 30), (3000, 10), (100, 200)])
def test_common_scale_is_not_a_shared_component(shape):
    rng, counts = np.random.default_rng(4), []
    for _ in range(3):
        x, y = np.exp(0.5 * rng.standard_normal((shape[0], 1))) * rng.standard_normal((2, *shape))
        counts.append(daskdep.probabilistic_cca(x, y, scores=False)["n_shared"])
    assert sum(counts) <= 1
    y[:, :5] += 3 * x[:, :1]
    x[:, :5] += 3 * x[:, :1]
    assert daskdep.probabilistic_cca(x, y, scores=False)["n_shared"] >= 1
