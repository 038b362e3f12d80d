from itertools import permutations

import numpy as np
import pandas as pd
import pytest

import daskdep
from tests.unit.methods.manifold.reference import (
    center_gram,
    compute_gaussian_gram,
    make_rotated_copy,
    sort_shuffled_rows,
)


def test_objective_equals_exhaustive_maximum():
    x, y = np.random.default_rng(0).standard_normal((2, 7, 2))
    result = daskdep.kernel_sort(x, y, scale=False)
    x_gram, y_gram = center_gram(compute_gaussian_gram(x)), compute_gaussian_gram(y)
    traces = ((x_gram * y_gram[np.ix_(order, order)]).sum() for order in permutations(range(7)))
    assert float(result["objective"]) == pytest.approx(max(traces) / 49)


def test_linear_kernel_sorts_scalars():
    x, y = np.random.default_rng(0).standard_normal((2, 520))
    match = daskdep.kernel_sort(x, y, kernel="linear", n_restarts=2)["match"].to_numpy()
    differences = np.diff(y[match][np.argsort(x)])
    assert (differences > 0).all() or (differences < 0).all()


@pytest.mark.parametrize(("x_row_count", "y_row_count"), [(300, 300), (240, 300), (300, 240)])
def test_rotated_copy_is_matched(x_row_count, y_row_count):
    rng = np.random.default_rng(0)
    x = rng.exponential(size=(300, 12)) * np.linspace(1, 3, 12)
    y = make_rotated_copy(x, 0.1, rng)
    is_correct, result = sort_shuffled_rows(x[:x_row_count], y[:y_row_count])
    assert is_correct.sum() >= 0.98 * min(x_row_count, y_row_count)
    assert result["confidence"][is_correct].mean() > 0.9
    match, inverse = result["match"].to_numpy(), result["y/match"].to_numpy()
    np.testing.assert_array_equal(inverse[match[match >= 0]], np.flatnonzero(match >= 0))


def test_anchors_are_kept_and_break_symmetry():
    x = np.linspace(0, 1, 300)
    for expected in range(300), range(300)[::-1]:
        anchors = [(0, expected[0]), (299, expected[-1])]
        result = daskdep.kernel_sort(x, x, anchors=anchors, n_restarts=1)
        np.testing.assert_array_equal(result["match"], expected)
    assert daskdep.kernel_sort(x, x, anchors=[(5, 100)], n_restarts=1)["match"][5] == 100


def test_image_halves_are_matched(shared_data):
    images = np.load(shared_data / "ks_images" / "images.npz")["images"]
    is_correct, result = sort_shuffled_rows(images[:, :, :20], images[:, :, 20:])
    confidence = result["confidence"]
    assert is_correct.sum() >= 220
    assert confidence[is_correct].mean() > confidence[~is_correct].mean() + 0.1


def test_pixels_are_matched_with_their_principal_components(shared_data):
    digits = np.load(shared_data / "mfeat" / "mfeat.npz")
    assert sort_shuffled_rows(digits["pix"][:1800:6], digits["kar"][:1800:6])[0].all()


@pytest.mark.slow
def test_large_heavy_tailed_sets_are_matched_despite_distortion():
    rng = np.random.default_rng(0)
    x = rng.standard_t(3, (1200, 10)) / np.arange(1, 11) ** 0.7
    y = make_rotated_copy(x * np.exp(0.3 * rng.standard_normal(10)), 0.1, rng)
    assert sort_shuffled_rows(x, y)[0].mean() > 0.9


@pytest.mark.parametrize("grid", [None, (8, 14), (9, 9)])
def test_grid_layout_preserves_similarities(grid):
    x = np.random.default_rng(0).random((100, 2))
    result = daskdep.kernel_sort(x, grid=grid)
    is_matched = result["match"].to_numpy() >= 0
    cells = result["position"].to_numpy()[is_matched]
    assert len(np.unique(cells, axis=0)) == min(100, np.prod(grid or 100))
    assert (cells.max(axis=0) < (grid or 10)).all()
    pairs = np.tril_indices(len(cells), k=-1)
    similarities = [compute_gaussian_gram(points)[pairs] for points in (x[is_matched], cells)]
    assert np.corrcoef(similarities)[0, 1] > 0.85


def test_indices_refer_to_input_rows_including_dropped_ones():
    x = np.random.default_rng(0).exponential(size=(40, 5))
    y = pd.DataFrame(np.vstack([np.full(5, np.nan), x]), index=[f"r{i}" for i in range(41)])
    result = daskdep.kernel_sort(x, y, anchors=[(3, 4)])
    np.testing.assert_array_equal(result["match"], np.arange(1, 41))
    assert result["y/match"].sel(other="r7") == 6


def test_precomputed_kernels_are_matched():
    gram = compute_gaussian_gram(np.random.default_rng(0).exponential(size=(50, 5)))
    result = daskdep.kernel_sort(gram, gram[::-1, ::-1], kernel="precomputed")
    np.testing.assert_array_equal(result["match"], np.arange(50)[::-1])


def test_invalid_parameters_raise_input_error():
    x = np.random.default_rng(0).standard_normal((20, 2))
    for parameters, message in [
        ({"grid": (4, 5)}, "not both"),
        ({"anchors": [(0, 20)]}, "row 20 of y"),
        ({"anchors": [(1, 2), (1, 3)]}, "row 1 of x more than once"),
    ]:
        with pytest.raises(daskdep.InputError, match=message):
            daskdep.kernel_sort(x, x, **parameters)
    with pytest.raises(daskdep.InputError, match="up to 2,000,000 rows"):
        daskdep.kernel_sort(x, grid=(2000, 2000))
