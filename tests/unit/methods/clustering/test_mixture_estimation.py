import numpy as np
import pytest
from scipy.special import gammaln, multigammaln

from daskdep.methods.clustering._mixture_estimation import EmState, take_em_step
from daskdep.methods.clustering._mixture_search import MixtureSearch
from daskdep.methods.clustering._preparation import Subsample
from daskdep.views import RowBlock
from daskdep_workers.kernels.clustering.view_mixture import MixtureStatistics
from daskdep_workers.kernels.gaussian_mixture import add_intercept
from tests.unit.methods.clustering.datasets import make_paired_blobs


def make_subsample(x, y):
    rows = RowBlock(np.arange(len(x)), {"x": x, "y": y})
    return Subsample(rows, [add_intercept(x), add_intercept(y)])


def compute_literal_log_evidence(clusters, prior_strength=0.1):
    """Return the Normal-Wishart log p(rows | labels) of clusters that share a covariance."""
    n, d = sum(map(len, clusters)), clusters[0].shape[1]
    scatter, value = np.eye(d), -n * d / 2 * np.log(np.pi)
    for rows in clusters:
        strength = len(rows) + prior_strength
        scatter += rows.T @ rows - np.outer(rows.sum(0), rows.sum(0)) / strength
        value += d / 2 * np.log(prior_strength / strength)
    value += multigammaln((n + d + 2) / 2, d) - multigammaln((d + 2) / 2, d)
    return value - (n + d + 2) / 2 * np.linalg.slogdet(scatter)[1]


@pytest.mark.parametrize("shares_covariance", [True, False])
@pytest.mark.parametrize("n_subclusters", [None, [5, 5]])
@pytest.mark.parametrize("algorithm", ["variational", "em"])
def test_objective_is_monotonic_from_random_labels(algorithm, n_subclusters, shares_covariance):
    rng = np.random.default_rng(0)
    subsample = make_subsample(*make_paired_blobs(rng, 200, n_features=2, center_std=1.0)[:2])
    search = MixtureSearch(
        subsample, seed=0, shares_covariance=shares_covariance, n_subclusters=n_subclusters
    )
    states = [EmState(search.initialize_statistics(rng.integers(3, size=200), 3))]
    for _ in range(60):
        states.append(take_em_step(subsample.augmented_blocks, algorithm, states[-1]))
    gains = np.diff([state.objective for state in states[1:]])
    assert gains.min() > -1e-8
    assert gains.sum() > 1


@pytest.mark.parametrize("shares_covariance", [True, False])
def test_elbo_equals_log_evidence_for_separated_clusters(shares_covariance):
    x, y, truth = make_paired_blobs(np.random.default_rng(2), 300, 3, n_features=3, center_std=10.0)
    expected = gammaln(3) - gammaln(303) + gammaln(np.bincount(truth) + 1).sum()
    for view in x, y:
        clusters = [view[truth == label] for label in range(3)]
        groups = [clusters] if shares_covariance else [[rows] for rows in clusters]
        expected += sum(map(compute_literal_log_evidence, groups))
    subsample = make_subsample(x, y)
    start = EmState(
        MixtureStatistics.from_labels(subsample.augmented_views, truth, 3, shares_covariance)
    )
    state = take_em_step(subsample.augmented_blocks, "variational", start)
    assert state.objective == pytest.approx(expected, abs=1e-6)
