import numpy as np
import pytest

from daskdep_workers.kernels.metric.class_mixture import ClassMixture
from daskdep_workers.kernels.metric.line_metric import LineMetric
from tests.unit.methods.metric import reference


def make_rows(row_count, std=1.0):
    return std * np.random.default_rng(row_count).normal(size=(row_count, 4))


@pytest.mark.parametrize("n_steps", [1, 2, 10])
@pytest.mark.parametrize("std", [1, 30, 3000])
def test_distances_match_t_point_formula_at_any_scale(n_steps, std):
    mixture = reference.make_random_mixture(np.random.default_rng(0))
    starts, ends = make_rows(6, std), np.vstack([make_rows(4, std), make_rows(3)])
    expected = reference.compute_symmetric_distances(mixture, starts, ends, n_steps)
    metric = LineMetric(mixture.class_proportions, n_steps)
    float32_metric = metric._replace(allows_float32=True)
    logits = mixture.compute_logits(starts), mixture.compute_logits(ends)
    candidates = np.tile(np.arange(len(ends)), (len(starts), 1))
    np.testing.assert_allclose(metric.compute_cross_distances(*logits), expected, atol=1e-9)
    np.testing.assert_allclose(float32_metric.compute_cross_distances(*logits), expected, atol=3e-5)
    np.testing.assert_allclose(
        metric.compute_candidate_distances(*logits, candidates), expected, atol=1e-9
    )
    np.testing.assert_allclose(
        metric.compute_candidate_distances(*logits, candidates, directed=True),
        reference.compute_directed_distances(mixture, starts, ends, n_steps),
        atol=1e-9,
    )


@pytest.mark.parametrize("allows_float32", [False, True])
def test_boundary_between_distant_points_does_not_underflow(allows_float32):
    mixture = ClassMixture(np.array([[1.0], [-1.0]]), np.zeros(2), 0.1 + 0.8 * np.eye(2))
    x = np.array([[-2000.0], [2000.0], *np.linspace(-1, 1, 5)[:, None]])
    metric = LineMetric(mixture.class_proportions, 2, allows_float32)
    distances = metric.compute_pairwise_distances(mixture.compute_logits(x))
    assert distances[0, 1] > 1000
    expected = reference.compute_symmetric_distances(mixture, x, x, 2)
    np.testing.assert_allclose(distances, expected, atol=1e-5)


def test_pairwise_distances_over_several_panels_are_exactly_symmetric():
    # With 200 kernels and 30 steps, a panel holds 128 columns.
    mixture, x = reference.make_random_mixture(np.random.default_rng(0), 200), make_rows(150)
    metric = LineMetric(mixture.class_proportions, 30)
    distances = metric.compute_pairwise_distances(mixture.compute_logits(x))
    rows = [0, 63, 64, 127, 128, 149]
    expected = reference.compute_symmetric_distances(mixture, x[rows], x[rows], 30)
    np.testing.assert_allclose(distances[np.ix_(rows, rows)], expected, atol=1e-12)
    assert (distances == distances.T).all()
    assert not distances.diagonal().any()
