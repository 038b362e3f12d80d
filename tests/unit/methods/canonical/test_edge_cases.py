"""Degenerate and badly scaled inputs, for every method and solver of the family."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import daskdep
from tests.unit.methods.canonical.synthetic import make_factor_views

METHODS = {
    "wide": partial(daskdep.cca, solver="wide"),
    "randomised": partial(daskdep.cca, solver="randomised"),
    "series": partial(daskdep.cca, time_series=True),
    "gcca": daskdep.gcca,
    "fuse": daskdep.fuse,
    "kernel_cca": daskdep.kernel_cca,
    "sparse_cca": daskdep.sparse_cca,
    "deca": partial(daskdep.deca, n_restarts=2),
}
pytestmark = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


@pytest.fixture
def views():
    return make_factor_views(np.random.default_rng(0), 80, (4, 3), (2, 1))[:2]


def expect_input_error_if(condition):
    return pytest.raises(daskdep.InputError, match="groups") if condition else nullcontext()


def assert_valid_result(result):
    for name in "xy":
        assert np.isfinite(result[f"{name}/scores"]).all()
    assert (np.abs(result["correlation"]) <= 1).all()


def test_results_are_invariant_to_units_and_offsets(method, views):
    x, y = views
    rescaled = method(x * [1e4, 1, 1, 1] + [0, 1e9, 0, 0], y * 1e-9, n_components=2)
    np.testing.assert_allclose(
        rescaled["correlation"], method(x, y, n_components=2)["correlation"], atol=1e-5
    )


def test_identical_views_have_correlation_one(method, views):
    result = method(views[0][:30], views[0][:30], n_components=1)
    assert_valid_result(result)
    assert result["correlation"] > 0.999


def test_duplicate_constant_and_nearly_constant_features(method, views):
    x, y = views
    x = np.column_stack([x[:, :2], x[:, :2], np.ones(80), np.arange(80) == 3])
    result = method(x, y[:, [0, 0, 1]], n_components=3)
    assert_valid_result(result)
    assert np.isfinite(result["heldout_correlation"]).all()


def test_single_features_and_classes(method, views):
    x, y = views
    assert_valid_result(method(x[:, 0], y[:, 0], n_components=2))
    assert_valid_result(method(x, np.where(y[:, 0] > 0, "high", "low")))
    assert_valid_result(method(np.arange(80) == 3, y))


@pytest.mark.parametrize("n_samples", [3, 4, 7, 10, 13])
def test_very_few_samples(method, views, n_samples):
    with expect_input_error_if(method is METHODS["randomised"] and n_samples < 10):
        assert_valid_result(method(*(view[:n_samples] for view in views), n_components=2))


@pytest.mark.parametrize("n_groups", [1, 2, 3, 40])
def test_any_group_count_with_an_excluded_sample(method, views, n_groups):
    x, y = views
    x[5] = np.nan
    with expect_input_error_if(n_groups < (3 if method is METHODS["randomised"] else 2)):
        assert_valid_result(method(x, y, groups=np.arange(80) % n_groups, n_components=2))
