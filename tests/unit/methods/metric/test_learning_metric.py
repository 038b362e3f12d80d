import dask.array as da
import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsClassifier

import daskdep
from daskdep.methods.metric._distance_matrices import GraphDistances
from daskdep.methods.metric._neighbor_lists import NeighborSearch, compute_lists
from daskdep_workers.kernels.metric.line_metric import LineMetric
from tests.helpers import make_labeled_array
from tests.unit.methods.metric import reference
from tests.unit.methods.metric.reference import FIXED_DENSITY, make_xor_data


def fit_metric(row_count, lazy=False, **parameters):
    x, y = make_xor_data(np.random.default_rng(0), row_count, 3)
    view = da.from_array(x, row_count // 2) if lazy else x
    return x, daskdep.learning_metric(view, y, **FIXED_DENSITY, **parameters)


def get_metric_and_logits(result):
    metric = LineMetric(result["y/kernel_shares"].values, result.attrs["chosen"]["n_steps"])
    return metric, result["logits"].values


def assert_lists_match_matrix(lists, matrix):
    expected = np.sort(matrix, axis=1)[:, :7]
    np.testing.assert_allclose(lists["neighbor_distance"], expected, atol=1e-10)
    selected = np.take_along_axis(matrix, np.asarray(lists["neighbors"]), axis=1)
    np.testing.assert_allclose(selected, expected, atol=1e-10)


@pytest.mark.parametrize(("path", "n_steps"), [("local", 1), ("line", 3), ("graph", 3)])
def test_fit_and_transform_match_reference_formulas(path, n_steps):
    x, result = fit_metric(20, path=path, n_steps=3)
    new_x = np.random.default_rng(1).normal(size=(3, 3))
    mixture, mean = reference.get_mixture(result), x.mean(axis=0)
    expected = reference.compute_symmetric_distances(mixture, x - mean, x - mean, n_steps)
    expected_new = reference.compute_symmetric_distances(mixture, new_x - mean, x - mean, n_steps)
    if path == "graph":
        expected = reference.compute_shortest_paths(expected)
        expected_new = (expected_new[:, :, None] + expected).min(axis=1)
    np.testing.assert_allclose(result["distance"], expected, atol=1e-8)
    transformed = daskdep.transform(result, x=new_x)
    np.testing.assert_allclose(transformed["distance"], expected_new, atol=1e-8)


def test_relevance_is_fisher_diagonal_in_standardized_units():
    x, result = fit_metric(40)
    mixture = reference.get_mixture(result)
    matrices = [reference.compute_fisher_matrix(mixture, row) for row in x - x.mean(axis=0)]
    diagonals = np.diagonal(matrices, axis1=1, axis2=2) * x.var(axis=0, ddof=1)
    np.testing.assert_allclose(result["x/local_relevance"], diagonals, atol=1e-12)
    np.testing.assert_allclose(result["x/relevance"], diagonals.sum(axis=0) / diagonals.sum())


def test_matrices_are_labeled_and_accepted_by_scikit_learn():
    x, y = make_xor_data(np.random.default_rng(0), 400)
    x = make_labeled_array(x, [f"s{row}" for row in range(400)])
    result = daskdep.learning_metric(x[:300], y[:300], **FIXED_DENSITY)
    new_distances = daskdep.transform(result, x=x[300:])["distance"]
    classifier = KNeighborsClassifier(metric="precomputed").fit(result["distance"], y[:300])
    assert classifier.score(new_distances, y[300:]) > 0.9
    assert result["distance"].sel(sample="s7", other="s7") == 0
    assert new_distances.sel(sample="s301", other="s7") == new_distances[1, 7]


@pytest.mark.parametrize("lazy", [False, True])
def test_tiled_float32_matrix_is_symmetric_and_accurate(lazy):
    x, result = fit_metric(1030, lazy, n_steps=10)  # A tile has 1,024 rows.
    assert (result["distance"].chunks is not None) == lazy
    distances, rows = result["distance"].values, [0, 500, 1023, 1024, 1029]
    assert distances.dtype == np.float32
    assert (distances == distances.T).all()
    assert not distances.diagonal().any()
    centered, mixture = x[rows] - x.mean(axis=0), reference.get_mixture(result)
    expected = reference.compute_symmetric_distances(mixture, centered, centered, 10)
    np.testing.assert_allclose(distances[np.ix_(rows, rows)], expected, atol=2e-5)
    np.testing.assert_allclose(daskdep.transform(result, x=x)["distance"], distances, atol=2e-5)


def test_default_step_count_resolves_sharp_boundaries():
    x, y = make_xor_data(np.random.default_rng(0), 500, 3)
    result = daskdep.learning_metric(x, y, path="graph", n_kernels=6, bandwidth=0.4)
    sqrt_probabilities = np.sqrt(result["y/probability"].values)
    lower_bounds = 2 * np.arccos(np.minimum(sqrt_probabilities @ sqrt_probabilities.T, 1))
    assert result.attrs["chosen"]["n_steps"] > 10
    assert (result["distance"] > 0.85 * lower_bounds - 1e-6).all()


def test_sparse_graph_approximates_complete_graph():
    _, result = fit_metric(400, path="graph")
    (metric, logits), exact = get_metric_and_logits(result), result["distance"].values
    graph = GraphDistances(
        metric, max_complete_graph_rows=100, hub_count=150, max_tile_values=60_000
    )
    distances = graph.build_fitted_matrix(logits, seed=0, lazy=False)
    assert (distances == distances.T).all()
    assert (distances >= exact - 1e-9).all()
    assert distances.mean() < 1.06 * exact.mean()
    assert (distances <= distances[:, [5]] + distances[[5]]).all()
    transformed = graph.build_cross_matrix(logits[:9], logits, distances, lazy=False)
    assert ((exact[:9] - 1e-9 <= transformed) & (transformed <= distances[:9] + 1e-9)).all()


@pytest.mark.parametrize("path", ["local", "line", "graph"])
@pytest.mark.parametrize("lazy", [False, True])
def test_neighbor_lists_are_smallest_matrix_entries(path, lazy):
    x, full = fit_metric(150, path=path, n_steps=9)
    _, lists = fit_metric(150, lazy, path=path, n_steps=9, n_neighbors=7)
    assert "distance" not in lists
    off_diagonal = full["distance"].values + np.diag(np.full(150, np.inf))
    assert_lists_match_matrix(lists, off_diagonal)
    new_x = x[:70] + 0.1
    new_distances = daskdep.transform(full, x=new_x)["distance"].values
    assert_lists_match_matrix(daskdep.transform(lists, x=new_x), new_distances)

    metric, logits = get_metric_and_logits(full)
    search = NeighborSearch(metric, batch_size=64)
    batches = search.find_among_fitted(logits, 7, by_path=path == "graph")
    assert_lists_match_matrix(search.make_outputs(batches, 150, 7, lazy=lazy), off_diagonal)


def test_approximate_search_over_several_shards_has_high_recall():
    _, exact = fit_metric(900, n_neighbors=5)
    metric, logits = get_metric_and_logits(exact)
    search = NeighborSearch(
        metric, max_exact_rows=100, max_index_values=12_000, base_candidate_count=20
    )
    indices = compute_lists(search.find_among_fitted(logits, 5)).indices
    assert (indices[:, :, None] == exact["neighbors"].values[:, None]).any(axis=1).mean() > 0.95


def test_duplicates_are_neighbors_and_self_is_excluded():
    x, y = make_xor_data(np.random.default_rng(0), 10, 3)
    x, y = x.repeat(6, axis=0), y.repeat(6)
    indices = daskdep.learning_metric(x, y, n_neighbors=3, **FIXED_DENSITY)["neighbors"].values
    rows = np.arange(60)[:, None]
    assert ((indices // 6 == rows // 6) & (indices != rows)).all()


def test_neighbor_indices_of_unsorted_series_refer_to_input_order():
    rng = np.random.default_rng(0)
    x, y = make_xor_data(rng, 60, 3)
    table = pd.DataFrame(x, pd.date_range("2000", periods=60)[rng.permutation(60)])
    result = daskdep.learning_metric(table, y, n_neighbors=2, **FIXED_DENSITY)
    expected = np.column_stack([np.arange(60), result["neighbors"][:, 0]])
    np.testing.assert_array_equal(daskdep.transform(result, x=table)["neighbors"], expected)


def test_size_limits():
    _, result = fit_metric(10, n_neighbors=50)
    assert result["neighbors"].shape == (10, 9)
    assert "capped at 9" in result.attrs["notes"][-1]
    with pytest.raises(daskdep.InputError, match="Pass n_neighbors"):
        daskdep.learning_metric(da.zeros((300_000, 2)), da.zeros(300_000))
    with pytest.raises(daskdep.InputError, match="n_kernels must be from 2 to 5"):
        fit_metric(5)
