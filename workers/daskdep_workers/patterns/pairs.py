"""Reduces over pairs of blocks, without forming an n × n array."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from daskdep_workers.execution import Deferred, identity
from daskdep_workers.patterns.reduce import tree_reduce


class _PairCalls(Sequence[Deferred]):
    """The calls for all pairs, created on demand because their number is quadratic."""

    def __init__(
        self,
        function: Callable[..., object],
        row_blocks: Sequence[object],
        column_blocks: Sequence[object] | None,
    ) -> None:
        self.function, self.row_blocks, self.column_blocks = function, row_blocks, column_blocks

    def __len__(self) -> int:
        row_count = len(self.row_blocks)
        if self.column_blocks is None:
            return row_count * (row_count + 1) // 2
        return row_count * len(self.column_blocks)

    def __getitem__(self, index: Any) -> Any:
        if self.column_blocks is not None:
            row, column = divmod(index, len(self.column_blocks))
            return Deferred(self.function, self.row_blocks[row], self.column_blocks[column])
        column = (math.isqrt(8 * index + 1) - 1) // 2
        row = index - column * (column + 1) // 2
        return Deferred(self.function, self.row_blocks[row], self.row_blocks[column])


def reduce_pairs[Summary](
    summarize: Callable[[Any, Any], Summary],
    merge: Callable[[Summary, Summary], Summary],
    row_blocks: Sequence[object],
    column_blocks: Sequence[object] | None = None,
    *,
    name: str,
) -> Summary:
    """Merge `summarize(row_block, column_block)` over all pairs of blocks.

    Without `column_blocks` the matrix is symmetric, and only its upper triangle is visited.
    """
    return tree_reduce(identity, merge, _PairCalls(summarize, row_blocks, column_blocks), name=name)
