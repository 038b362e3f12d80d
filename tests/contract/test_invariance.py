"""Every method is invariant to units, feature order and sample order.

Each method runs with its defaults on its synthetic problem. `test_contract.py` covers chunking.
"""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.spatial.distance import pdist
from sklearn.metrics import adjusted_rand_score

from daskdep.registry import METHOD_MODULES, load_method
from daskdep.results.query import list_arrays
from tests.helpers import make_labeled_array
from tests.problems import PROBLEMS, make_values

N_SAMPLES = 200
every_method = pytest.mark.parametrize("name", PROBLEMS)

PARTITION_OUTPUTS = {"labels", "unit"}
EMBEDDING_OUTPUTS = {"scores", "fused", "factors", "sources", "embedding"}
STATISTIC_OUTPUTS = {"correlation", "statistic", "distance", "selected", "n_shared", "n_clusters"}
STATISTIC_OUTPUTS |= {"information", "quantization_error"}
MAIN_OUTPUTS = PARTITION_OUTPUTS | EMBEDDING_OUTPUTS | STATISTIC_OUTPUTS
UNIDENTIFIABLE_OUTPUTS = {
    "som": "unit",
    "information_bottleneck": "labels",
    "sparse_cca": "selected",
}
"""Other folds or initializations give an equally good solution: another subdivision of a class,
or another subset of equally informative features."""


def make_views(name):
    samples = [f"s{row:03}" for row in range(N_SAMPLES)]
    arrays = (make_values(view, N_SAMPLES, np.float64) for view in PROBLEMS[name].views)
    return [
        make_labeled_array(array, samples, range(array.shape[1]) if array.ndim > 1 else None)
        for array in arrays
    ]


def compute_main_outputs(name, views):
    """Return the method's main outputs, with samples and features sorted by label."""
    outputs = {}
    for path, array in list_arrays(load_method(name)(*views)).items():
        if path == "match":
            matched_labels = views[1]["sample"].to_numpy()[array]
            outputs[path] = xr.DataArray(matched_labels, array.coords).sortby("sample").to_numpy()
        elif path.split("/")[-1] in MAIN_OUTPUTS and "draw" not in array.dims:
            labeled_dims = [dim for dim in array.dims if dim in array.coords]
            outputs[path] = array.sortby(labeled_dims).to_numpy()
    assert outputs
    return outputs


@cache
def get_baseline(name):
    return compute_main_outputs(name, make_views(name))


def compute_discrepancy(output, actual, expected):
    """Return a value from 0 to about 1 that ignores cluster numbering and rigid motions."""
    if output in PARTITION_OUTPUTS:
        return 1 - adjusted_rand_score(actual, expected)
    if output in EMBEDDING_OUTPUTS:
        return 1 - np.corrcoef(pdist(actual), pdist(expected))[0, 1]
    if actual.dtype.kind == "f":
        return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    return np.mean(actual != expected)


def assert_matches_baseline(name, views, tolerance, ignored_output=None):
    actual, expected = compute_main_outputs(name, views), get_baseline(name)
    assert actual.keys() == expected.keys()
    for path in expected:
        if (output := path.split("/")[-1]) != ignored_output:
            assert compute_discrepancy(output, actual[path], expected[path]) <= tolerance, path


def shuffle_dimension(view, dim, rng):
    return view.isel({dim: rng.permutation(view.sizes[dim])}) if dim in view.dims else view


def test_every_method_has_a_synthetic_problem():
    assert PROBLEMS.keys() == METHOD_MODULES.keys()


@every_method
def test_invariance_to_feature_offset_and_scale(name):
    rng = np.random.default_rng(0)

    def change_units(view):
        shape = view.shape[1:]
        return (view + rng.uniform(-1e3, 1e3, shape)) * 10 ** rng.uniform(-9, 9, shape)

    views = [change_units(view) if view.dtype == float else view for view in make_views(name)]
    assert_matches_baseline(name, views, 1e-3)


@every_method
def test_invariance_to_feature_order(name):
    rng = np.random.default_rng(1)
    views = [shuffle_dimension(view, "feature", rng) for view in make_views(name)]
    assert_matches_baseline(name, views, 0.02)


@every_method
def test_invariance_to_sample_order(name):
    """Folds and initializations depend on the row index, so the tolerance is larger."""
    rng = np.random.default_rng(2)
    views = [shuffle_dimension(view, "sample", rng) for view in make_views(name)]
    assert_matches_baseline(name, views, 0.1, ignored_output=UNIDENTIFIABLE_OUTPUTS.get(name))


@pytest.mark.parametrize("name", sorted(PROBLEMS.keys() - {"kernel_sort"}))
def test_shuffled_time_series_matches_sorted_time_series(name):
    method, rng = load_method(name), np.random.default_rng(3)
    views, parameters, _ = method.example(np.random.default_rng(0))
    times = pd.date_range("2000-01-01", periods=len(next(iter(views.values()))))
    if method.option_defaults.get("join") == "outer":  # Which would sort the union of the dates.
        parameters = {**parameters, "join": "inner"}
    if "must_link" in parameters:
        parameters = {**parameters, "must_link": None, "cannot_link": None}
    series = {view: make_labeled_array(values, times) for view, values in views.items()}
    shuffled = {view: shuffle_dimension(values, "sample", rng) for view, values in series.items()}
    shuffled_times = next(iter(shuffled.values()))["sample"]
    expected = method(**method.group_by_input(series), **parameters)
    result = method(**method.group_by_input(shuffled), **parameters)
    for path, array in list_arrays(result).items():
        if path in method.outputs and method.outputs[path].holds_indices:
            array = array.copy(data=times.get_indexer(shuffled_times)[array])
        if "sample" in array.dims:
            np.testing.assert_array_equal(array["sample"], shuffled_times)
        sample_dims = [dim for dim in ("sample", "other") if dim in array.dims]
        xr.testing.assert_allclose(array.sortby(sample_dims), expected[path])
