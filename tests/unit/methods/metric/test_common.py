"""Properties of all five methods."""

import numpy as np
import pytest

import daskdep
from tests.helpers import assert_same_values, write_zarr
from tests.unit.methods.metric.reference import FIXED_DENSITY, LARGE_ROW_COUNT, make_xor_data

PARAMETERS = {
    "learning_metric": FIXED_DENSITY | {"n_neighbors": 3},
    "sammon": FIXED_DENSITY | {"n_landmarks": 40, "n_restarts": 1},
    "som": FIXED_DENSITY | {"shape": (3, 3)},
    "discriminative_clustering": {"bandwidth": 0.5, "mixture_variance": 50, "n_restarts": 1},
    "informative_components": FIXED_DENSITY,
}
pytestmark = pytest.mark.parametrize("name", PARAMETERS)


def fit_method(name, x, y, **parameters):
    return getattr(daskdep, name)(x, y, **PARAMETERS[name], **parameters)


def test_fit_on_more_rows_than_subsample_is_independent_of_chunking(name, tmp_path, configure):
    x, y = make_xor_data(np.random.default_rng(0), LARGE_ROW_COUNT, 3)
    y = np.where(np.arange(len(y)) < 60, np.nan, y)
    parameters = {"n_steps": 2} if name in ("learning_metric", "sammon", "som") else {}
    expected = fit_method(name, x, y, **parameters)
    configure({"max-block-rows": 4000})
    result = fit_method(name, write_zarr(tmp_path / "x.zarr", x, (4000, 3)), y, **parameters)
    assert_same_values(result, expected, 1e-6)


def test_result_is_invariant_to_feature_scale_and_offset(name):
    x, y = make_xor_data(np.random.default_rng(0), 100, 3)
    expected, result = fit_method(name, x, y), fit_method(name, x * [1e4, 1e-9, 1] + [0, 0, 1e3], y)
    paths = ("neighbor_distance", "embedding", "unit", "labels")
    path = next(path for path in paths if path in expected)
    np.testing.assert_allclose(result[path], expected[path], atol=1e-4)


def test_transform_marks_missing_rows_and_requires_x(name):
    x, y = make_xor_data(np.random.default_rng(0), 100, 3)
    result, new_x = fit_method(name, x, y), x[:4].copy()
    new_x[2] = np.nan
    for array in daskdep.transform(result, x=new_x).data_vars.values():
        is_missing = (array.isnull() | (array == -1)).values.reshape(4, -1)
        assert (is_missing == (np.arange(4) == 2)[:, None]).all()
    with pytest.raises(daskdep.InputError, match="rows of x"):
        daskdep.transform(result, y=y)


def test_defaults_give_finite_outputs_on_duplicated_and_wide_inputs(name):
    for x in np.repeat([0.0, 1.0], 3), np.random.default_rng(0).normal(size=(6, 300)):
        result = getattr(daskdep, name)(x, np.array(list("aaabbc")))
        for path, array in result.data_vars.items():
            assert np.isfinite(array).all(), path


@pytest.mark.parametrize(
    ("y", "parameters", "message"),
    [
        (np.zeros(30, int), {}, "at least 2 classes; got 1"),
        (np.zeros(30), {}, "at least 2 classes; got 1"),
        (np.ones((30, 2)), {}, "one column"),
        (np.r_[0.0, 1.0, np.full(28, np.nan)], {}, "5 labeled samples are required; got 2"),
        (np.arange(30.0), {"n_bins": 1}, "n_bins"),
    ],
)
def test_invalid_y_raises(name, y, parameters, message):
    with pytest.raises(daskdep.InputError, match=message):
        getattr(daskdep, name)(np.random.default_rng(0).normal(size=(30, 2)), y, **parameters)
