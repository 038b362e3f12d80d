"""Common tests for every method in the registry."""

import doctest
import inspect
import json
import pickle
from functools import cache

import dask.array as da
import docstring_parser
import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import daskdep
from daskdep.contract.outputs import FEATURES, VIEW, get_declaration
from daskdep.contract.parameters import MAX_PARAMETER_VALUES
from daskdep.registry import load_all_methods
from daskdep.results.plots.figure import draw_panels, make_panels
from daskdep.results.plots.plot_data import PlotData
from daskdep.results.query import list_arrays
from tests.helpers import assert_same_values, make_labeled_array, run_cli, write_zarr

METHODS = load_all_methods()
METHODS_WITH_TRANSFORM = {name: method for name, method in METHODS.items() if method.transform}
every_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


def make_example(method):
    return method.example(np.random.default_rng(0))


def run_example(method, convert=lambda name, values: values, **overrides):
    """Run the method's example, with `convert` applied to each view."""
    views, parameters, _ = make_example(method)
    converted = {name: convert(name, values) for name, values in views.items()}
    return method(**method.group_by_input(converted), **{**parameters, **overrides})


@cache
def get_baseline(method):
    return run_example(method)


def make_zarr_converter(directory, x_chunk_rows=None, other_chunk_rows=None):
    def store_view(name, values):
        chunk_rows = x_chunk_rows if name == "x" else other_chunk_rows
        chunks = chunk_rows and (chunk_rows, *values.shape[1:])
        return write_zarr(directory / f"{name}.zarr", values, chunks)

    return store_view


def make_transform_views(method):
    views = make_example(method).views
    return {name: views[name] for name in views if not method.get_view_spec(name).is_keyword_only}


@every_method
def test_outputs_match_declarations(method):
    result = get_baseline(method)
    views, arrays = result.attrs["inputs"], list_arrays(result)
    for path, array in arrays.items():
        dims = [dim for dim in get_declaration(method.outputs, path, views).dims if dim != FEATURES]
        assert [dim for dim in array.dims if dim in dims] == dims, path
    for path, output in method.outputs.items():
        assert output.optional or any(path.replace(VIEW, view) in arrays for view in views), path
    attrs = json.loads(json.dumps(result.attrs))
    assert attrs["method"] == method.name
    assert {"parameters", "versions", "format_version"} <= attrs.keys()


@every_method
def test_docstring_documents_parameters_and_passes_doctest(method):
    documented = {item.arg_name for item in docstring_parser.parse(method.__doc__).params}
    assert set(method.own_parameters) <= documented <= set(inspect.signature(method).parameters)
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(method), {}, method.name, None, 0)
    results = doctest.DocTestRunner().run(test)
    assert results.attempted
    assert not results.failed


@every_method
def test_method_pickles_by_reference(method):
    assert pickle.loads(pickle.dumps(method)) is method


@every_method
def test_result_is_deterministic_with_read_only_inputs(method):
    def make_read_only(name, values):
        values.flags.writeable = False
        return values

    xr.testing.assert_identical(run_example(method, make_read_only), get_baseline(method))


@every_method
def test_xarray_input_matches_numpy_and_keeps_labels(method):
    def add_labels(name, values):
        return make_labeled_array(values, [f"s{row}" for row in range(len(values))])

    result = run_example(method, add_labels)
    assert_same_values(result, get_baseline(method), 1e-12)
    for array in list_arrays(result).values():
        assert "sample" not in array.dims or array["sample"][1] == "s1"


@every_method
def test_zarr_input_with_misaligned_chunks_matches_numpy(method, tmp_path, small_blocks, configure):
    configure({"in-memory-cache-bytes": 0})
    result = run_example(method, make_zarr_converter(tmp_path, 17, 50))
    assert_same_values(result, get_baseline(method), 1e-6)


@every_method
def test_dask_input_with_column_chunks_matches_numpy(method, small_blocks):
    def to_dask(name, values):
        return da.from_array(values, chunks=(64, 2)[: values.ndim])

    assert_same_values(run_example(method, to_dask), get_baseline(method), 1e-6)


@every_method
def test_cluster_result_matches_local_result(method, tmp_path, small_blocks, request, configure):
    configure({"in-memory-cache-bytes": 0})
    expected = get_baseline(method)
    request.getfixturevalue("client")
    assert_same_values(run_example(method, make_zarr_converter(tmp_path, 70, 70)), expected, 1e-6)


@every_method
def test_invalid_parameter_error_names_the_parameter(method):
    names = set(method.model.model_fields)
    invalid_arguments = [
        *((name, object()) for name in [*names, "no_such_parameter"]),
        *((name, -1) for name in names & {"n_components", "n_clusters", "max_iter", "seed"}),
        *((name, 10**7 + 1) for name in names & MAX_PARAMETER_VALUES.keys()),
    ]
    for name, value in invalid_arguments:
        with pytest.raises(daskdep.InputError, match=name):
            run_example(method, **{name: value})


@every_method
def test_non_finite_value_error_names_sample_and_feature(method):
    first_view = next(iter(make_example(method).views))

    def insert_infinity(name, values):
        if name == first_view:
            values = values.astype(float)
            values.reshape(len(values), -1)[7, 0] = np.inf
        return values

    with pytest.raises(daskdep.InputError, match=f"{first_view} has .* sample 7, feature 0"):
        run_example(method, insert_infinity, missing="error")


@pytest.mark.parametrize("method", METHODS_WITH_TRANSFORM.values(), ids=METHODS_WITH_TRANSFORM)
def test_transform_of_training_data_matches_fit(method):
    result, tolerance = get_baseline(method), make_example(method).transform_tolerance
    transformed = list_arrays(daskdep.transform(result, **make_transform_views(method)))
    fitted = list_arrays(result)
    assert transformed.keys() & fitted.keys()
    for path in transformed.keys() & fitted.keys():
        magnitude = np.nanmax(np.abs(fitted[path]))
        np.testing.assert_allclose(
            transformed[path], fitted[path], atol=tolerance * magnitude, err_msg=path
        )


@every_method
def test_cli_result_matches_python_result(method, tmp_path):
    views, parameters, _ = make_example(method)
    store_view, out = make_zarr_converter(tmp_path), tmp_path / "out.zarr"
    inputs = [f"{name}={store_view(name, values)}" for name, values in views.items()]
    flags = [
        f"--{name.replace('_', '-')}={json.dumps(value)}" for name, value in parameters.items()
    ]
    summary = run_cli("run", method.name.replace("_", "-"), *inputs, *flags, "--out", out)
    assert method.name in summary
    stored, expected = xr.open_datatree(out), get_baseline(method)
    assert_same_values(stored, expected, 1e-9)
    for key in ("parameters", "notes", "format_version"):
        assert stored.attrs[key] == expected.attrs[key]
    if method.transform:
        new_views = make_transform_views(method)
        assert_same_values(
            daskdep.transform(out, **new_views), daskdep.transform(expected, **new_views), 1e-9
        )


@every_method
def test_default_plot_has_titles_and_axis_labels(method):
    figure = draw_panels(make_panels(PlotData(get_baseline(method))), Figure())
    panels = [axes for axes in figure.axes if axes.get_title()]
    assert panels
    assert all(axes.get_xlabel() and axes.get_ylabel() for axes in panels)
