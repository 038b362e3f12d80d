"""The pass and the updates agree with their formulas, and each increases the bound."""

from typing import NamedTuple

import numpy as np
import pytest

from daskdep.methods.bayesian._gfa.batches import BatchBuilder, compress_batches
from daskdep.methods.bayesian._gfa.inference import BoundOptimizer, FitState, transform_factors
from daskdep.methods.bayesian._gfa.initialization import (
    compute_joint_loadings,
    initialize_view,
    make_constants,
)
from daskdep.methods.bayesian._gfa.loadings import update_view
from daskdep.methods.bayesian._gfa.sparsity import enable_sparsity, fit_gaussian_loadings
from daskdep.methods.bayesian._gfa.subspaces import find_principal_components, regress_views
from daskdep.views import RowBlock
from daskdep_workers.collection import BlockCollection
from daskdep_workers.kernels.bayesian.gfa_factors import infer_factors
from tests.unit.methods.bayesian.gfa import reference
from tests.unit.methods.bayesian.gfa.synthetic import draw_planted_data

N_SAMPLES = 60
GAUSSIAN = dict.fromkeys("abc", "gaussian")
MIXED = {"a": "gaussian", "b": "bernoulli", "c": "negative_binomial"}
CASES = {
    "complete": (GAUSSIAN, {}),
    "missing_views": (GAUSSIAN, {"missing_views": 0.2}),
    "missing_values": (GAUSSIAN, {"missing_views": 0.2, "missing_values": 0.1}),
    "mixed": (MIXED, {"missing_views": 0.1, "missing_values": 0.1}),
}


class Problem(NamedTuple):
    values: list[np.ndarray]
    optimizer: BoundOptimizer
    state: FitState

    @property
    def batch(self):
        return self.optimizer.batches[0][0]


def make_problem(case):
    """Return a start with two factors, two groups, a covariate and unequal weights."""
    likelihoods, options = CASES[case]
    data = draw_planted_data(
        N_SAMPLES,
        (8, 9, 7),
        activity=np.ones((3, 2), bool),
        density=1,
        signal=2,
        likelihoods=likelihoods,
        **options,
    )
    design = {
        "groups": np.arange(N_SAMPLES) % 2,
        "covariates": np.linspace(-1, 1, N_SAMPLES)[:, None],
    }
    rows = RowBlock(np.arange(N_SAMPLES), data.views | design)
    batches = BlockCollection.from_block(BatchBuilder(likelihoods, np.ones(2), 1)(rows))
    regressions = regress_views(batches, list(likelihoods.values()), 2)
    loadings = compute_joint_loadings(
        find_principal_components(batches, regressions, 2, 0), regressions, 2
    )
    views = []
    for regression, view_loadings, weight in zip(
        regressions, loadings, (0.8, 1.0, 0.9), strict=True
    ):
        view = initialize_view(regression, view_loadings, 2)
        views.append(view._replace(parameters=view.parameters._replace(weight=weight)))
    optimizer = BoundOptimizer(batches, [make_constants(item, 2) for item in regressions], 1e-9)
    return Problem(list(data.views.values()), optimizer, optimizer.run_pass(views))


@pytest.fixture(scope="module", params=CASES)
def problem(request):
    start = make_problem(request.param)
    state = enable_sparsity(start.optimizer, fit_gaussian_loadings(start.optimizer, start.state))
    return start._replace(state=start.optimizer.run_pass(state.views))


def get_samples(views, batch):
    posterior = infer_factors([view.parameters for view in views], batch)
    covariances = posterior.covariances[posterior.patterns]
    return list(map(reference.get_regressor_moments, posterior.mean, covariances, batch.design))


def test_factors_match_the_reference(problem):
    views = [view.parameters for view in problem.state.views]
    posterior, is_logistic = infer_factors(views, problem.batch), views[1].is_logistic
    for row in range(12):
        rows = [values[row] for values in problem.values]
        mean, covariance = reference.infer_sample(
            views, rows, problem.batch.design[row], 40 if is_logistic else 1
        )
        tolerance = 0.03 if is_logistic else 1e-10
        np.testing.assert_allclose(posterior.mean[row], mean, atol=tolerance)
        np.testing.assert_allclose(
            posterior.covariances[posterior.patterns[row]], covariance, atol=tolerance
        )


@pytest.mark.parametrize("index", [0, 2])
def test_loadings_and_their_divergence_match_the_reference(problem, index):
    view, constants = problem.state.views[index], problem.optimizer.constants[index]
    # A prior without variance holds the coefficients, which the reference does not update.
    held = constants._replace(
        coefficient_means=view.parameters.mean[2:], coefficient_variances=np.array(1e-16)
    )
    updated = update_view(view, problem.state.statistics.views[index], held, activates=True).view
    prior = updated.prior.probability, np.outer(view.prior.variance, constants.variances)
    samples = get_samples(problem.state.views, problem.batch)
    expected = reference.update_loadings(view.parameters, problem.values[index], samples, *prior)
    inclusion, slab_mean, slab_variance = expected
    assert updated.is_active.all()
    np.testing.assert_allclose(updated.inclusion, inclusion)
    np.testing.assert_allclose(updated.parameters.mean[:2], inclusion * slab_mean)
    variance = inclusion * (slab_variance + (1 - inclusion) * slab_mean**2)
    np.testing.assert_allclose(updated.parameters.variance[:2], variance)
    penalty = np.log(constants.counts.max()) / view.parameters.weight
    divergences = list(map(reference.compute_slab_divergence, *expected, *prior))
    np.testing.assert_allclose(updated.divergences[:2], np.add(divergences, penalty))


def test_bound_matches_the_reference(problem):
    samples, expected = get_samples(problem.state.views, problem.batch), 0.0
    for regressors, moments in samples:
        covariance = (moments - np.outer(regressors, regressors))[:2, :2]
        expected -= (moments[:2, :2].trace() - 2 - np.log(np.linalg.det(covariance))) / 2
    for view, values, constants in zip(
        problem.state.views, problem.values, problem.optimizer.constants, strict=True
    ):
        parameters = view.parameters
        bound = reference.compute_expected_log_likelihood(parameters, values, samples)
        bound -= view.divergences[:2].sum()
        bound -= reference.compute_normal_divergence(
            parameters.mean[2:] - constants.coefficient_means,
            parameters.variance[2:],
            constants.coefficient_variances,
        ).sum()
        if not parameters.is_logistic:
            scaled = view.noise_rate * parameters.noise_precision * constants.variances
            bound += np.sum(np.log(scaled) - scaled)
        expected += parameters.weight * bound
    assert problem.state.bound == pytest.approx(expected, rel=1e-10)


def test_transformed_statistics_are_those_of_the_transformed_factors(problem):
    transformation = np.eye(5)
    transformation[:2] += np.random.default_rng(0).normal(0, 0.3, (2, 5))
    _, statistics = transform_factors(problem.state, transformation)
    samples = get_samples(problem.state.views, problem.batch)
    moments = np.array([transformation @ item @ transformation.T for _, item in samples])
    means = np.array([transformation @ item for item, _ in samples])
    covariances = (moments - means[:, :, None] * means[:, None])[:, :2, :2]
    assert statistics.log_determinant == pytest.approx(np.log(np.linalg.det(covariances)).sum())
    is_observed = ~np.isnan(problem.values[0][:, 0])
    np.testing.assert_allclose(
        statistics.views[0].gram[..., 0], moments[is_observed].sum(axis=0), atol=1e-9
    )


@pytest.mark.parametrize("case", CASES)
def test_every_update_increases_the_bound(case):
    """`take_step` discards an iteration that decreases the bound, so its parts are tested."""
    _, optimizer, state = make_problem(case)
    bounds = []
    for iteration in range(16):
        if iteration == 6:
            state, bounds = enable_sparsity(optimizer, state), []
        bounds += [state.bound, optimizer.sweep_views(state.views, state.statistics)[0].bound]
        state = optimizer.run_pass(optimizer.update_loadings(state))
        assert np.diff([*bounds, state.bound]).min() > (-0.02 if case == "mixed" else -1e-8)


def test_moments_of_complete_views_give_the_same_pass():
    _, optimizer, state = make_problem("complete")
    views = optimizer.update_loadings(state)
    compressed = compress_batches(optimizer.batches, [3, 8, 9, 7])
    assert len(compressed[0][0].design) == 27
    actual, expected = (
        BoundOptimizer(compressed, optimizer.constants, 1).run_pass(views),
        optimizer.run_pass(views),
    )
    assert actual.bound == pytest.approx(expected.bound, rel=1e-10)
    np.testing.assert_allclose(
        actual.statistics.views[1].cross, expected.statistics.views[1].cross, atol=1e-8
    )
