from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import daskdep
from daskdep.methods.metric._density import fit_density
from tests.unit.methods.metric.reference import (
    FIXED_DENSITY,
    LARGE_ROW_COUNT,
    compute_accuracy,
    compute_class_probabilities,
    make_supervised_data,
    make_xor_data,
)

fit_metric = partial(daskdep.learning_metric, n_neighbors=1, path="local")


@pytest.mark.parametrize(
    ("density", "feature_count", "min_accuracy"), [("conditional", 10, 0.93), ("joint", 3, 0.88)]
)
def test_selected_density_generalizes_and_finds_relevant_features(
    density, feature_count, min_accuracy
):
    x, y = make_xor_data(np.random.default_rng(0), 1500, feature_count)
    result = fit_metric(x[:1000], y[:1000], density=density)
    assert compute_accuracy(daskdep.transform(result, x=x[1000:]), y[1000:]) > min_accuracy
    assert result["x/relevance"][:2].sum() > 0.85
    assert result["heldout_information"] > 0.35


def make_common_factor_data(row_count):
    """Return x, and the contrast of two of its features whose sign is the class."""
    x = np.random.default_rng(0).normal(size=(row_count, 4))
    return x + 1000 * x[:, 3:], x[:, 0] - x[:, 1]


def fit_with_small_subsample(x, y, subsample_size, n_kernels, bandwidth):
    """Return the density, and its accuracy on all rows."""
    supervised = make_supervised_data(x, y)
    rows = slice(subsample_size)
    subsample, folds = supervised.subsample.take(rows), supervised.folds[rows]
    supervised = replace(supervised, subsample=subsample, folds=folds)
    density = fit_density(supervised, "conditional", n_kernels, bandwidth)
    probabilities = [
        compute_class_probabilities(density.mixture, row) for row in x - x.mean(axis=0)
    ]
    return density, (np.argmax(probabilities, axis=1) == y).mean()


def test_whitening_finds_classes_under_strong_common_factor():
    x, contrast = make_common_factor_data(300)
    density, accuracy = fit_with_small_subsample(x, contrast > 0, 150, 2, None)
    assert density.chosen["whitened"]
    assert accuracy > 0.97


def test_whitening_finds_informative_component_under_strong_common_factor():
    x, contrast = make_common_factor_data(LARGE_ROW_COUNT)
    result = daskdep.informative_components(x, contrast > 0, n_kernels=2, max_iter=20)
    assert result.attrs["chosen"]["whitened"]
    assert abs(np.corrcoef(result["embedding"][:, 0], contrast)[0, 1]) > 0.99


def test_rows_outside_subsample_improve_density():
    x, y = make_xor_data(np.random.default_rng(0), 1000)
    _, accuracy = fit_with_small_subsample(x, y, 60, **FIXED_DENSITY)
    assert accuracy > 0.95


def test_random_labels_produce_note():
    rng = np.random.default_rng(0)
    result = fit_metric(rng.normal(size=(400, 5)), rng.integers(2, size=400), n_kernels=4)
    assert "no better than the class frequencies" in result.attrs["notes"][-1]
    assert result.attrs["chosen"]["bandwidth"] > 1
    clusters = daskdep.discriminative_clustering(rng.normal(size=(200, 5)), np.arange(200) % 2)
    assert "no better than the class frequencies" in clusters.attrs["notes"][-1]
