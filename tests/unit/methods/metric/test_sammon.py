import json

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist, squareform

import daskdep
from tests.unit.methods.metric.reference import FIXED_DENSITY, make_two_disks, make_xor_data


def compute_stress(distances, embedding):
    is_positive = distances > 0
    errors = (distances - pdist(embedding))[is_positive]
    return (errors**2 / distances[is_positive]).sum() / distances.sum()


def test_stress_on_lifecyclesavings_is_at_most_that_of_r(shared_data):
    directory = shared_data / "lifecyclesavings"
    table = pd.read_csv(directory / "lifecyclesavings.csv", index_col=0)
    expected = json.loads((directory / "reference.json").read_text())["sammon"]
    result = daskdep.sammon(table)
    stress = compute_stress(pdist(table / table.std()), result["embedding"])
    assert stress <= expected["stress_niter1000_tol1e10"] + 1e-12
    assert result["stress"] == pytest.approx(stress)


@pytest.mark.parametrize("n_landmarks", [None, 30])
def test_fit_and_transform_embed_plane_exactly(n_landmarks):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(150, 2)) @ np.linalg.qr(rng.normal(size=(5, 2)))[0].T
    result = daskdep.sammon(x[:100], scale=False, n_landmarks=n_landmarks, n_restarts=1)
    embedding = np.vstack([result["embedding"], daskdep.transform(result, x=x[100:])["embedding"]])
    assert compute_stress(pdist(x), embedding) < 1e-6


@pytest.mark.parametrize("path", [None, "line", "graph"])
def test_landmarks_approximate_full_embedding_and_report_stress_of_all_pairs(path):
    x, y = make_xor_data(np.random.default_rng(0), 300, 4)
    if path:
        views, parameters = (x, y), FIXED_DENSITY | {"path": path, "n_steps": 30}
        distances = squareform(daskdep.learning_metric(x, y, **parameters)["distance"])
    else:
        views, parameters, distances = (x,), {"scale": False}, pdist(x)
    full, approximate = (daskdep.sammon(*views, n_landmarks=n, **parameters) for n in (300, 150))
    assert full["stress"] == pytest.approx(compute_stress(distances, full["embedding"]), rel=1e-3)
    stress = compute_stress(distances, approximate["embedding"])
    assert stress < full["stress"] + 0.02
    assert approximate["stress"] == pytest.approx(stress, abs=0.01 if path == "graph" else 1e-4)
    for result in full, approximate:
        transformed = daskdep.transform(result, x=x)["embedding"]
        np.testing.assert_allclose(transformed, result["embedding"], atol=1e-6)


@pytest.mark.parametrize("is_supervised", [False, True])
def test_duplicate_rows_have_identical_coordinates(is_supervised):
    x, y = make_xor_data(np.random.default_rng(0), 40, 4)
    y = np.tile(y, 2) if is_supervised else None
    result = daskdep.sammon(np.tile(x, (2, 1)), y, **FIXED_DENSITY)
    assert (result["embedding"].values[:40] == result["embedding"].values[40:]).all()
    assert 0 < result["stress"] < 0.3


@pytest.mark.parametrize("path", ["line", "graph"])
def test_disks_of_figure_6_1_are_embedded_at_opposite_ends(path):
    x, region = make_two_disks(np.random.default_rng(0), 500)
    embedding = daskdep.sammon(x, region > 0, n_components=1, path=path)["embedding"].values[:, 0]
    lower, upper = np.quantile(embedding[region == 0], [0.05, 0.95])
    first, second = sorted((embedding[region == 1], embedding[region == 2]), key=np.mean)
    assert (first < lower).mean() > 0.9
    assert (second > upper).mean() > 0.9


def test_size_limits():
    x = np.random.default_rng(0).normal(size=(4, 6))
    assert "capped at 3" in daskdep.sammon(x, n_components=5).attrs["notes"][-1]
    with pytest.raises(daskdep.InputError, match="n_landmarks"):
        daskdep.sammon(x, n_landmarks=2)
