import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from daskdep_workers.kernels.bayesian.split_merge import ClusterAssignment, SplitMergeProposal
from daskdep_workers.kernels.gaussian_mixture import (
    GaussianMixture,
    add_intercept,
    extract_cluster_moments,
)
from daskdep_workers.patterns import add_summaries


def draw_mixture_parameters(rng):
    means, cholesky_factors = rng.standard_normal((2, 3)), rng.standard_normal((2, 3, 5))
    return np.array([0.2, 0.8]), means, cholesky_factors @ cholesky_factors.mT


def test_assignment_matches_scipy_densities():
    rng = np.random.default_rng(6)
    rows, indices = rng.standard_normal((30_000, 3)), np.arange(30_000)
    weights, means, covariances = draw_mixture_parameters(rng)
    log_joint = np.log(weights)[:, None] + [
        multivariate_normal(mean, covariance).logpdf(rows)
        for mean, covariance in zip(means, covariances, strict=True)
    ]
    expected_densities = logsumexp(log_joint, axis=0)
    expected_responsibilities = np.exp(log_joint - expected_densities)

    points = add_intercept(rows)
    mixture = GaussianMixture.from_covariances(weights, means, covariances)
    responsibilities, log_densities = mixture.compute_responsibilities(points)
    np.testing.assert_allclose(log_densities, expected_densities)
    np.testing.assert_allclose(responsibilities, expected_responsibilities, atol=1e-12)

    assignment = ClusterAssignment(mixture, seed=0)
    summary = assignment.summarize_rows(points, indices)
    members = rows[assignment.compute_labels(points, indices) == 1]
    with_empty_cluster = np.concatenate([summary.products, np.zeros((1, 4, 4))])
    counts, cluster_means, scatters = extract_cluster_moments(with_empty_cluster)
    np.testing.assert_allclose(summary.log_likelihood, expected_densities.sum())
    np.testing.assert_allclose(counts, [*expected_responsibilities.sum(axis=1), 0], rtol=0.03)
    np.testing.assert_allclose(cluster_means[1], members.mean(axis=0))
    np.testing.assert_allclose(scatters[1] / counts[1], np.cov(members.T, bias=True))


@given(seed=st.integers(0, 1000), boundary=st.integers(1, 39))
def test_merged_summaries_equal_summary_of_all_samples(seed, boundary):
    rng = np.random.default_rng(seed)
    points, indices = add_intercept(rng.standard_normal((40, 3))), np.arange(40)
    mixture, subclusters = (
        GaussianMixture.from_covariances(*draw_mixture_parameters(rng)) for _ in range(2)
    )
    anchors = rng.choice(40, 2, replace=False)
    labels = ClusterAssignment(mixture, seed).compute_labels(points, indices)
    proposal = SplitMergeProposal(anchors, labels[anchors], subclusters)
    assignment = ClusterAssignment(mixture, seed, proposal)
    merged = add_summaries(
        assignment.summarize_rows(points[:boundary], indices[:boundary]),
        assignment.summarize_rows(points[boundary:], indices[boundary:]),
    )
    for actual, expected in zip(merged, assignment.summarize_rows(points, indices), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-10)
