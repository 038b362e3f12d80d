"""Repeats a pure step, with a stopping rule, progress, cancellation and checkpoints."""

from collections.abc import Callable
from dataclasses import dataclass, field

from daskdep_workers.monitor import open_stage


@dataclass
class IterationResult[State]:
    """The state after `n_iter` steps. `trace` holds the objective after each step."""

    state: State
    n_iter: int = 0
    converged: bool = False
    trace: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class IterationLoop[State]:
    """A step and its stopping rule; see `run_iterations`."""

    step: Callable[[State], State]
    max_iter: int
    objective: Callable[[State], float] | None = None
    tol: float | None = None
    until: Callable[[State], bool] | None = None

    def is_finished(self, result: IterationResult[State]) -> bool:
        return result.converged or result.n_iter >= self.max_iter

    def take_step(self, result: IterationResult[State]) -> None:
        result.state = self.step(result.state)
        result.n_iter += 1
        if self.objective is not None:
            result.trace.append(float(self.objective(result.state)))
        result.converged = self._is_within_tolerance(result.trace) or bool(
            self.until and self.until(result.state)
        )

    def _is_within_tolerance(self, trace: list[float]) -> bool:
        if self.tol is None or len(trace) < 2:
            return False
        return abs(trace[-1] - trace[-2]) <= self.tol * abs(trace[-2])


def run_iterations[State](
    step: Callable[[State], State],
    state: State,
    *,
    name: str,
    max_iter: int,
    objective: Callable[[State], float] | None = None,
    tol: float | None = None,
    until: Callable[[State], bool] | None = None,
) -> IterationResult[State]:
    """Repeat `step` until the relative change of `objective` is within `tol`, or `until` holds.

    `step` runs in the caller's thread and may call other patterns. Everything that changes between
    steps must be in the state, including any random generator. The state must be serializable as
    a checkpoint: arrays, numbers, strings and generators, and tuples, lists, dicts, named tuples
    and dataclasses of them.
    """
    loop = IterationLoop(step, max_iter, objective, tol, until)
    with open_stage(name, max_iter) as stage:
        result: IterationResult[State] = stage.load_checkpoint() or IterationResult(state)
        stage.trace = result.trace
        stage.advance_to(result.n_iter)
        while not loop.is_finished(result):
            loop.take_step(result)
            stage.save_checkpoint(result, is_final=loop.is_finished(result))
            stage.advance_to(result.n_iter)
    return result
