"""A sequence of blocks, in memory or computed in tasks, with the operations of a pass."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

from daskdep_workers.context import get_resources
from daskdep_workers.execution import Deferred, identity, persist_blocks
from daskdep_workers.mmap_cache import MemoryMappedValue
from daskdep_workers.patterns import add_summaries, map_tasks, reduce_pairs, tree_reduce
from daskdep_workers.settings import get_setting


@dataclass(frozen=True)
class BlockCollection[T](Sequence[Any]):
    """Blocks of type T, whose number and boundaries depend on the data alone.

    An item is a block, or a `Deferred` or `TaskRef` that gives one in a task, so a collection can
    be passed to any pattern. Data that is in memory, such as a subsample, is the one-block case
    `from_block`: its operations are plain function calls, and it can be sent to a task.
    """

    items: Sequence[Any]
    is_in_memory: bool = False

    @classmethod
    def from_block(cls, block: T) -> BlockCollection[T]:
        return cls([block], is_in_memory=True)

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> BlockCollection[T]: ...
    def __getitem__(self, index: int | slice) -> Any:
        return BlockCollection(self.items[index]) if isinstance(index, slice) else self.items[index]

    def select_blocks(self, indices: Iterable[int]) -> BlockCollection[T]:
        return BlockCollection([self.items[index] for index in indices])

    def map[U](self, function: Callable[..., U], *arguments: Iterable[Any]) -> BlockCollection[U]:
        """Apply `function(block, *arguments)` lazily; each of `arguments` has one item per block.

        The function runs in every later pass, unless the collection is in memory or persisted.
        """
        calls = zip(self.items, *arguments, strict=True)
        if self.is_in_memory:
            return BlockCollection.from_block(function(*next(calls)))
        return BlockCollection([Deferred(function, *call) for call in calls])

    def reduce[S](
        self, summarize: Callable[[T], S], merge: Callable[[S, S], S] = add_summaries, *, name: str
    ) -> S:
        """Make one pass: summarize each block and merge the summaries, by default as sums."""
        if self.is_in_memory:
            return summarize(self.items[0])
        return tree_reduce(summarize, merge, self.items, name=name)

    def reduce_pairs[S](
        self, summarize: Callable[[T, T], S], merge: Callable[[S, S], S], *, name: str
    ) -> S:
        """Merge the summaries of each block paired with itself and with each later block."""
        return reduce_pairs(summarize, merge, self.items, name=name)

    def compute(self, *, name: str, checkpoint: bool = False) -> list[T]:
        """Return all blocks in this process."""
        if self.is_in_memory:
            return list(self.items)
        return map_tasks(identity, self.items, name=name, checkpoint=checkpoint)

    def persist(self, nbytes: float, *, allow_mmap: bool = True) -> BlockCollection[T]:
        """Cache the blocks for repeated passes, if their total `nbytes` fit in the workers' memory.

        Past `daskdep.in-memory-cache-bytes` per process they are cached in memory-mapped files.
        """
        if self.is_in_memory:
            return self
        resources = get_resources()
        if nbytes > get_setting("cache-fraction") * resources.total_memory:
            return self
        if allow_mmap and nbytes > get_setting("in-memory-cache-bytes") * resources.processes:
            files = persist_blocks(self.map(MemoryMappedValue).items, "load")
            return BlockCollection(files).map(MemoryMappedValue.load)
        return BlockCollection(persist_blocks(self.items, "load"))
