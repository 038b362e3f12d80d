import numpy as np
import pytest

import daskdep
from daskdep.methods.bayesian._chains import SamplingSchedule, sample_until_converged
from daskdep.methods.bayesian._models import build_model
from daskdep.methods.bayesian._statistics import compute_statistics
from daskdep_workers.monitor import use_monitor
from tests.helpers import Interrupted, InterruptingMonitor
from tests.unit.methods.bayesian.synthetic import FactorModel


class SlowSampler:
    """A sampler with a large declared cost, so that its chains run in the shortest segments."""

    sweep_seconds = 1.0

    def __init__(self, sampler):
        self.draw_initial_state = sampler.draw_initial_state
        self.run_sweep = sampler.run_sweep
        self.extract_parameters = sampler.extract_parameters


@pytest.fixture(scope="module", params=["full", "low_rank"])
def sampler(request):
    x, y = FactorModel(np.random.default_rng(10), (4, 3)).draw_views(100)
    statistics = compute_statistics(daskdep.bayesian_cca.bind(x, y).open())
    return build_model(statistics, 2, request.param, None).sampler


def run_chain(sampler, schedule, max_sweeps=1):
    return sample_until_converged(
        sampler, schedule, n_chains=1, max_sweeps=max_sweeps, threshold=0, seed=0
    ).chains[0]


def test_extended_chain_is_thinned_uniformly(sampler):
    unthinned = run_chain(sampler, SamplingSchedule(2, range(-5, 95)))
    extended = run_chain(sampler, SamplingSchedule(2, range(-5, 15), min_thinned_draws=1), 100)
    assert len(extended.correlation) == 24
    np.testing.assert_allclose(extended.correlation, unthinned.correlation[::4])
    np.testing.assert_allclose(extended.weights[0], unthinned.weights[0][::4])


def test_chain_resumed_between_segments_matches_single_segment(sampler, tmp_path):
    # Four segments of 50 sweeps: the first has no draw, and the third has no draw of the weights.
    schedule = SamplingSchedule(2, range(-60, 140), weight_stride=100)
    expected = run_chain(sampler, schedule)
    with pytest.raises(Interrupted), use_monitor(InterruptingMonitor(tmp_path, after=2)):
        run_chain(SlowSampler(sampler), schedule)
    with use_monitor(resumed := InterruptingMonitor(tmp_path)):
        actual = run_chain(SlowSampler(sampler), schedule)
    assert resumed.saves == 2
    np.testing.assert_array_equal(actual.correlation, expected.correlation)
    np.testing.assert_allclose(actual.weights[1], expected.weights[1])
    np.testing.assert_allclose(actual.product_sums, expected.product_sums, atol=1e-9)
    np.testing.assert_allclose(actual.complement_variance_sums, expected.complement_variance_sums)
