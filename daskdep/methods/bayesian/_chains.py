"""Runs Markov chains in parallel, in checkpointed segments, and extends them until convergence."""

import copy
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from daskdep.methods.bayesian._draws import ChainDraws, DrawRecorder, concatenate_draws
from daskdep.methods.bayesian._posterior import ChainDiagnostics, compute_diagnostics
from daskdep_workers.kernels.bayesian.latent_products import ViewParameters
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import map_tasks, run_iterations
from daskdep_workers.patterns.replicate import SEGMENT_SECONDS

MIN_SEGMENT_SWEEPS = 50
"""Sending the cross products of views with many features to a task costs several sweeps."""
MAX_GIL_BOUND_SWEEP_SECONDS = 1e-3
"""Shorter sweeps run mostly in the interpreter, where concurrent threads only add contention."""
MIN_THINNED_DRAWS = 500

MIN_CHAIN_SECONDS = 2.1
"""The default budget of a chain, in estimated seconds, up to `SMALL_SAMPLE_SIZE` samples."""
MAX_CHAIN_SECONDS = 10.0
SMALL_SAMPLE_SIZE = 200
MIN_SWEEPS_PER_SECOND = 200
"""Slower samplers still get this many sweeps per second of the budget."""
MAX_DEFAULT_SWEEPS = 16_000

_gil_bound_lock = threading.Lock()


class GibbsSampler[State](Protocol):
    @property
    def sweep_seconds(self) -> float: ...

    def draw_initial_state(self, rng: np.random.Generator) -> State: ...

    def run_sweep(self, state: State, rng: np.random.Generator) -> State: ...

    def extract_parameters(self, state: State) -> list[ViewParameters]: ...


class MarkovChain[State](NamedTuple):
    state: State | None
    """None before the first sweep."""
    rng: np.random.Generator


class SamplingSchedule(NamedTuple):
    """The sweeps to run, and the draws to record from them."""

    n_components: int
    sweeps: range
    """Warmup sweeps have negative indices."""
    thinning: int = 1
    """The number of sweeps per draw."""
    weight_stride: int = 1
    """The number of draws per draw of the weights."""
    min_thinned_draws: int = MIN_THINNED_DRAWS
    """An extended chain is thinned to no fewer draws than this, or than it had initially."""


class SamplingResult(NamedTuple):
    chains: list[ChainDraws]
    correlation: np.ndarray
    """Shape (chains, draws, components)."""
    diagnostics: ChainDiagnostics
    converged: bool
    n_sweeps: int


class _SamplingProgress[State](NamedTuple):
    segment_index: int
    chains: list[MarkovChain[State]]
    draws: list[ChainDraws | None]


def choose_max_sweeps(sweep_seconds: float, n_samples: int) -> int:
    """Return the default `max_iter`, from a time budget that grows with `n_samples`."""
    seconds = MIN_CHAIN_SECONDS * n_samples / SMALL_SAMPLE_SIZE
    seconds = min(max(seconds, MIN_CHAIN_SECONDS), MAX_CHAIN_SECONDS)
    return min(int(seconds * max(1 / sweep_seconds, MIN_SWEEPS_PER_SECOND)), MAX_DEFAULT_SWEEPS)


def sample_until_converged[State](
    sampler: GibbsSampler[State],
    schedule: SamplingSchedule,
    *,
    n_chains: int,
    max_sweeps: int,
    threshold: float,
    seed: int,
) -> SamplingResult:
    """Run `schedule`, then double the chains' length until they converge or reach `max_sweeps`.

    The correlations above `threshold` must meet the stricter convergence criteria.
    """
    chains = [
        MarkovChain[State](None, make_generator(seed, "chain", index)) for index in range(n_chains)
    ]
    n_warmup = -schedule.sweeps.start
    min_draws = max(schedule.sweeps.stop, schedule.min_thinned_draws)
    draws: list[ChainDraws] = []
    while True:
        chains, draws = _extend_chains(sampler, schedule, chains, draws)
        correlation = np.array([chain_draws.correlation for chain_draws in draws])
        diagnostics = compute_diagnostics(correlation)
        converged = diagnostics.is_converged(np.median(correlation, axis=(0, 1)) > threshold)
        length = schedule.sweeps.stop
        if converged or n_warmup + length >= max_sweeps:
            return SamplingResult(draws, correlation, diagnostics, converged, n_warmup + length)
        schedule = schedule._replace(sweeps=range(length, min(2 * length, max_sweeps - n_warmup)))
        if schedule.sweeps.stop >= 2 * schedule.thinning * min_draws:
            schedule = schedule._replace(thinning=2 * schedule.thinning)
            draws = [chain_draws.drop_odd_draws() for chain_draws in draws]


def _extend_chains[State](
    sampler: GibbsSampler[State],
    schedule: SamplingSchedule,
    chains: list[MarkovChain[State]],
    earlier_draws: Sequence[ChainDraws],
) -> tuple[list[MarkovChain[State]], list[ChainDraws]]:
    """Run the sweeps of `schedule`. The draws stay on the driver, so tasks receive only states."""
    length = max(round(SEGMENT_SECONDS / sampler.sweep_seconds), MIN_SEGMENT_SWEEPS)
    sweeps = schedule.sweeps
    segments = [sweeps[start : start + length] for start in range(0, len(sweeps), length)]

    def advance_chains(progress: _SamplingProgress[State]) -> _SamplingProgress[State]:
        segment = schedule._replace(sweeps=segments[progress.segment_index])
        run_segment = partial(_run_segment, sampler, segment)
        results = map_tasks(run_segment, progress.chains, name="chain", checkpoint=False)
        # Merge after every segment, because each one holds a features × features matrix.
        draws = list(map(_append_draws, progress.draws, (new for _, new in results)))
        return _SamplingProgress(progress.segment_index + 1, [chain for chain, _ in results], draws)

    initial = _SamplingProgress(0, chains, [None] * len(chains))
    final = run_iterations(advance_chains, initial, name="sample", max_iter=len(segments)).state
    merged = map(_append_draws, earlier_draws, final.draws) if earlier_draws else final.draws
    return final.chains, [draws for draws in merged if draws is not None]


def _append_draws(earlier: ChainDraws | None, later: ChainDraws | None) -> ChainDraws | None:
    return concatenate_draws([earlier, later]) if earlier and later else earlier or later


def _run_segment[State](
    sampler: GibbsSampler[State], schedule: SamplingSchedule, chain: MarkovChain[State]
) -> tuple[MarkovChain[State], ChainDraws | None]:
    rng = copy.deepcopy(chain.rng)  # Dask may run a task twice.
    recorder = DrawRecorder(schedule.n_components)
    is_gil_bound = sampler.sweep_seconds < MAX_GIL_BOUND_SWEEP_SECONDS
    with _gil_bound_lock if is_gil_bound else nullcontext():
        state = sampler.draw_initial_state(rng) if chain.state is None else chain.state
        for index in schedule.sweeps:
            state = sampler.run_sweep(state, rng)
            if index >= 0 and index % schedule.thinning == 0:
                keep_weights = index % (schedule.thinning * schedule.weight_stride) == 0
                recorder.record_draw(sampler.extract_parameters(state), keep_weights=keep_weights)
    return MarkovChain(state, rng), recorder.compute_draws() if len(recorder) else None
