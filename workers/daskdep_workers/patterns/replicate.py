"""Runs independent, seeded replicates or iterations in parallel."""

import copy
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.monitor import open_stage
from daskdep_workers.patterns.iterate import IterationLoop, IterationResult
from daskdep_workers.patterns.reduce import map_tasks

SEGMENT_SECONDS = 1.0
"""A task cannot be interrupted, so this bounds the latency of cancellation."""


def run_replicates[Value](
    function: Callable[[np.random.Generator], Value],
    count: int,
    *,
    name: str,
    seed: int,
    flops_per_replicate: float | None = None,
) -> list[Value]:
    """Call `function` `count` times, with generators that depend on `seed`, `name` and the index.

    Use `run_parallel_iterations` if one call takes more than a few seconds.
    """
    run_replicate = partial(_run_replicate, function, name, seed)
    return map_tasks(run_replicate, range(count), name=name, flops_per_item=flops_per_replicate)


def _run_replicate[Value](
    function: Callable[[np.random.Generator], Value], name: str, seed: int, index: int
) -> Value:
    return function(make_generator(seed, name, index))


def run_parallel_iterations[State](
    step: Callable[[State], State],
    states: Sequence[State],
    *,
    name: str,
    max_iter: int,
    objective: Callable[[State], float] | None = None,
    tol: float | None = None,
    until: Callable[[State], bool] | None = None,
) -> list[IterationResult[State]]:
    """Run `run_iterations` from each of `states` on the workers, as for chains or restarts.

    Each task takes the steps that fit in `SEGMENT_SECONDS`. Because `step` is pure, the segment
    boundaries do not affect the result.
    """
    loop = IterationLoop(step, max_iter, objective, tol, until)
    with open_stage(name, max_iter) as stage:
        results: list[IterationResult[State]] = stage.load_checkpoint() or [
            IterationResult(state) for state in states
        ]
        while active := [i for i, result in enumerate(results) if not loop.is_finished(result)]:
            stage.trace = results[active[0]].trace
            stage.advance_to(min(results[index].n_iter for index in active))
            unfinished = [results[index] for index in active]
            advanced = map_tasks(
                partial(_run_segment, loop), unfinished, name=name, checkpoint=False
            )
            for index, result in zip(active, advanced, strict=True):
                results[index] = result
            stage.save_checkpoint(results, is_final=all(map(loop.is_finished, results)))
    return results


def _run_segment[State](
    loop: IterationLoop[State], result: IterationResult[State]
) -> IterationResult[State]:
    result = copy.deepcopy(result)  # Dask may run a task twice, and a step advances generators.
    deadline = time.monotonic() + SEGMENT_SECONDS
    while not loop.is_finished(result) and time.monotonic() < deadline:
        loop.take_step(result)
    return result
