import dask.array as da
import numpy as np
import pytest
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA
from sklearn.neighbors import kneighbors_graph

import daskdep
from tests.unit.methods.manifold.reference import (
    center_gram,
    compute_distance_agreement,
    compute_gaussian_gram,
    compute_nearest_neighbor_error,
    compute_violation,
    make_swiss_roll_and_sheet,
    solve_unfolding_with_cvxpy,
)


@pytest.fixture
def teapots(shared_data):
    return np.load(shared_data / "teapots" / "teapots100.npz")["images"].reshape(100, -1)


def compute_solution_gram(result):
    coordinates = result["coordinates"].to_numpy()
    return coordinates @ coordinates.T


@pytest.mark.parametrize("target", [None, "classes", "numbers"])
def test_exact_solver_matches_cvxpy(target):
    x, classes = np.random.default_rng(0).standard_normal((24, 6)), np.arange(24) % 3
    y, kernel = {
        None: (None, np.eye(24)),
        "classes": (classes, 1.0 * (classes == classes[:, None])),
        "numbers": (x[:, :1] ** 2, compute_gaussian_gram(x[:, :1] ** 2)),
    }[target]
    result = daskdep.unfold(x, y, n_neighbors=3, scale=False)
    adjacency = kneighbors_graph(x, 3).toarray()
    edges = np.argwhere(np.triu(adjacency + adjacency.T))
    np.testing.assert_array_equal(result["edges"], edges)
    gram = compute_solution_gram(result)
    expected_gram = solve_unfolding_with_cvxpy(x, edges, kernel, solver="CLARABEL")
    objective = np.vdot(center_gram(kernel), gram)
    assert objective == pytest.approx(np.vdot(center_gram(kernel), expected_gram), rel=1e-4)
    assert float(result["objective"]) == pytest.approx(objective, rel=1e-4)
    assert float(result["violation"]) == pytest.approx(compute_violation(x, edges, gram), abs=1e-6)
    assert result["violation"] < 1e-5
    assert result["converged"]


def test_rotating_teapot_unfolds_to_circle(teapots):
    first, second = daskdep.unfold(teapots, scale=False)["embedding"].to_numpy().T
    angle_steps, radii = np.diff(np.unwrap(np.arctan2(first, second))), np.hypot(first, second)
    assert (angle_steps > 0).all() or (angle_steps < 0).all()
    assert radii.std() < 0.05 * radii.mean()


def test_short_circuits_are_reported(teapots):
    result = daskdep.unfold(teapots, n_neighbors=4, scale=False)
    assert "short circuits" in result.attrs["notes"][-1]


@pytest.mark.parametrize("n_samples", [500, 1500])
def test_swiss_roll_unfolds_isometrically(n_samples):
    x, sheet = make_swiss_roll_and_sheet(n_samples)
    result = daskdep.unfold(x, scale=False)
    assert compute_distance_agreement(sheet, result["embedding"]) > 0.998
    violation = compute_violation(x, result["edges"].to_numpy(), compute_solution_gram(result))
    assert float(result["violation"]) == pytest.approx(violation, abs=1e-5)
    assert violation < 0.06


def test_non_landmark_rows_are_interpolated_lazily():
    x, sheet = make_swiss_roll_and_sheet(4000)
    x = np.vstack([x, x[:500]]) @ np.linalg.qr(np.random.default_rng(0).random((12, 3)))[0].T
    result = daskdep.unfold(da.from_array(x, (1000, 12)), n_landmarks=1000, scale=False)
    assert isinstance(result["embedding"].data, da.Array)
    embedding, coordinates = (result[key].to_numpy() for key in ("embedding", "coordinates"))
    assert compute_distance_agreement(sheet[:1000], embedding[:1000]) > 0.998
    np.testing.assert_allclose(embedding[4000:], embedding[:500], atol=1e-9)
    first, second = result["edges"].to_numpy().T
    expected, actual = (((rows[first] - rows[second]) ** 2).sum(1) for rows in (x, coordinates))
    violation = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert float(result["violation"]) == pytest.approx(violation, abs=1e-5)


def test_supervision_separates_digit_classes(shared_data):
    digits = np.load(shared_data / "usps" / "usps.npz")
    x, y = digits["X_train"][:1000].reshape(1000, -1), digits["y_train"][:1000]
    supervised = daskdep.unfold(x, y, scale=False)
    baselines = daskdep.unfold(x, scale=False)["embedding"], PCA(2, random_state=0).fit_transform(x)
    baseline_error = min(compute_nearest_neighbor_error(points, y) for points in baselines)
    assert compute_nearest_neighbor_error(supervised["embedding"], y) < baseline_error - 0.1
    assert supervised["violation"] < 0.06
    unpenalized = daskdep.unfold(x, y, scale=False, compactness=0)
    assert 0.7 * unpenalized["objective"] < supervised["objective"] < unpenalized["objective"]


@pytest.mark.parametrize("solver", ["exact", "basis"])
def test_components_are_joined_and_duplicates_share_coordinates(solver):
    x = np.random.default_rng(0).standard_normal((60, 5)) + 30 * np.eye(5)[np.arange(60) % 3]
    result = daskdep.unfold(np.vstack([x, x[:10]]), solver=solver, scale=False)
    assert "3 components were joined" in result.attrs["notes"][0]
    np.testing.assert_array_equal(result["embedding"][60:], result["embedding"][:10])
    distances = pdist(result["embedding"][:3])
    assert 25 < distances.min() < distances.max() < 150


def test_rigid_graph_preserves_all_distances():
    x = np.random.default_rng(0).standard_normal((30, 2))
    result = daskdep.unfold(x, n_neighbors=40, n_components=3, scale=False)
    np.testing.assert_allclose(pdist(result["embedding"]), pdist(x), atol=1e-3)


def test_invalid_parameters_raise_input_error():
    x = np.random.default_rng(0).standard_normal((1600, 2))
    with pytest.raises(daskdep.InputError, match="apply to y"):
        daskdep.unfold(x, kernel="linear")
    with pytest.raises(daskdep.InputError, match='solver="basis"'):
        daskdep.unfold(x, solver="exact")
