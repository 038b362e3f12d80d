import operator
import pickle
import sys

import numpy as np
import pytest

from daskdep_workers.collection import BlockCollection
from daskdep_workers.context import Resources, use_context
from daskdep_workers.execution import Deferred
from daskdep_workers.mmap_cache import MAX_OPEN_FILES, MemoryMappedValue


def test_operations_agree_in_memory_and_in_blocks():
    values = np.arange(12.0)
    lazy = BlockCollection([Deferred(np.copy, block) for block in np.split(values, 4)])
    for blocks in lazy, BlockCollection.from_block(values):
        squares = blocks.map(np.square)
        assert squares.reduce(np.sum, name="sum") == 506
        np.testing.assert_array_equal(np.concatenate(squares.compute(name="load")), values**2)
    assert lazy.map(operator.mul, [1, 0, 0, 2]).reduce(np.sum, name="sum") == 63
    assert lazy.reduce_pairs(lambda a, b: 1, operator.add, name="pairs") == 10


@pytest.mark.parametrize(
    ("memory", "cache_bytes", "expected_reads"), [(100, 0, 6), (10**9, 0, 3), (10**9, 10**6, 3)]
)
def test_persist_reads_blocks_once_if_they_fit(memory, cache_bytes, expected_reads, configure):
    configure({"in-memory-cache-bytes": cache_bytes})
    reads = []

    def read_block(index):
        reads.append(index)
        return np.full(100, index)

    with use_context(assumed_resources=Resources(1, 1, memory)):
        blocks = BlockCollection(range(3)).map(read_block).persist(2400)
    assert [blocks.reduce(np.sum, name="sum") for _ in range(2)] == [300, 300]
    assert len(reads) == expected_reads


def test_memory_mapped_values_round_trip_beyond_the_file_limit():
    arrays = {"a": np.arange(7, dtype=np.int8), "b": np.eye(30)[::2].T, "empty": np.empty((0, 3))}
    values = [MemoryMappedValue(arrays) for _ in range(MAX_OPEN_FILES + 1)]
    for value in values[0], values[-1]:
        assert sys.getsizeof(value) > arrays["b"].nbytes
        np.testing.assert_equal(value.load(), arrays)
        np.testing.assert_equal(pickle.loads(pickle.dumps(value)).load(), arrays)
