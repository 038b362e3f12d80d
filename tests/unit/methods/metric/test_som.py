import numpy as np
import pytest
from scipy.spatial.distance import cdist

import daskdep
from tests.helpers import assert_same_values, write_zarr
from tests.unit.methods.metric import reference
from tests.unit.methods.metric.reference import FIXED_DENSITY, make_xor_data


@pytest.mark.parametrize("topology", ["rectangular", "hexagonal"])
def test_codebook_is_fixed_point_and_diagnostics_match_definitions(topology):
    x = 10 + np.random.default_rng(0).normal(size=(300, 4))
    result = daskdep.som(x, shape=(5, 4), topology=topology, scale=False, tol=0, max_iter=200)
    codebook = result["x/codebook"].values.reshape(20, 4)
    lattice_distances = reference.compute_lattice_distances((5, 4), topology)
    best, second_best = np.argsort(cdist(x, codebook), axis=1)[:, :2].T
    weights = np.exp(-0.5 * (lattice_distances[:, best] / 0.8) ** 2)
    np.testing.assert_allclose(codebook, weights @ x / weights.sum(axis=1, keepdims=True))
    is_adjacent = (lattice_distances > 0) & (lattice_distances < 1.5)
    assert (result["unit"] == best).all()
    assert (result["hits"].values.ravel() == np.bincount(best, minlength=20)).all()
    assert result["quantization_error"] == pytest.approx(cdist(x, codebook).min(axis=1).mean())
    assert result["topographic_error"] == pytest.approx(1 - is_adjacent[best, second_best].mean())
    u_matrix = cdist(codebook, codebook).mean(axis=1, where=is_adjacent)
    np.testing.assert_allclose(result["u_matrix"].values.ravel(), u_matrix)


@pytest.mark.parametrize("shape", [(12, 6), (6, 12)])
def test_longer_lattice_side_is_ordered_along_first_principal_axis(shape):
    x = np.random.default_rng(0).random((2000, 2)) * [2, 1]
    result = daskdep.som(x, shape=shape, scale=False)
    assert (np.diff(result["x/codebook"].values[..., 0], axis=int(np.argmax(shape))) > 0).all()
    assert result["topographic_error"] < 0.02


def test_rows_outside_subsample_are_used_with_any_chunking(tmp_path, configure):
    x = np.sort(np.random.default_rng(0).random(24_000))[:, None]  # The subsample has 20,000 rows.
    parameters = {"shape": (1, 4), "radius": 0.1, "tol": 0}
    result = daskdep.som(x, **parameters)
    means = np.bincount(result["unit"], x[:, 0]) / result["hits"].values[0]
    np.testing.assert_allclose(result["x/codebook"].values.ravel(), means, atol=5e-5)
    configure({"max-block-rows": 8000})
    stored = write_zarr(tmp_path / "x.zarr", x, (8000, 1))
    assert_same_values(daskdep.som(stored, **parameters), result)


@pytest.mark.parametrize(("path", "n_steps"), [("local", 1), ("line", 3)])
def test_supervised_best_unit_minimizes_directed_distance(path, n_steps):
    x, y = make_xor_data(np.random.default_rng(0), 60, 3)
    result = daskdep.som(x, y, shape=(3, 3), path=path, n_steps=3, **FIXED_DENSITY)
    mixture, mean = reference.get_mixture(result), x.mean(axis=0)
    codebook, units = result["x/codebook"].values.reshape(9, 3), result["unit"].values
    distances = reference.compute_directed_distances(mixture, x - mean, codebook - mean, n_steps)
    assert (units == distances.argmin(axis=1)).all()
    assert result["quantization_error"] == pytest.approx(distances.min(axis=1).mean())
    proportion = result["y/class_shares"].values.reshape(9, 2)[units[0], 1]
    assert proportion == pytest.approx(y[units == units[0]].mean())


def test_supervised_units_predict_class_despite_noise_features():
    x, y = make_xor_data(np.random.default_rng(0), 1200, 12)

    def compute_accuracy(result):
        majority = np.bincount(result["unit"], 2 * y[:800] - 1, minlength=36) > 0
        return (majority[daskdep.transform(result, x=x[800:])["unit"]] == y[800:]).mean()

    assert compute_accuracy(daskdep.som(x[:800], y[:800], shape=(6, 6), **FIXED_DENSITY)) > 0.9
    assert compute_accuracy(daskdep.som(x[:800], shape=(6, 6))) < 0.75


@pytest.mark.parametrize("shape", [(1, 1), (1000, 1000), (3,), (0, 4)])
def test_invalid_shape_raises(shape):
    with pytest.raises(daskdep.InputError, match="shape"):
        daskdep.som(np.eye(4), shape=shape)
