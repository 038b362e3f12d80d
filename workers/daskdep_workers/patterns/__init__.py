"""The four patterns of parallel work that methods are built from."""

from daskdep_workers.patterns.iterate import IterationResult, run_iterations
from daskdep_workers.patterns.pairs import reduce_pairs
from daskdep_workers.patterns.reduce import add_summaries, map_tasks, tree_reduce
from daskdep_workers.patterns.replicate import run_parallel_iterations, run_replicates

__all__ = [
    "IterationResult",
    "add_summaries",
    "map_tasks",
    "reduce_pairs",
    "run_iterations",
    "run_parallel_iterations",
    "run_replicates",
    "tree_reduce",
]
