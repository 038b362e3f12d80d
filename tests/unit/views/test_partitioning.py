"""Row and column blocks of a stored array that takes many reads."""

import numpy as np
import pytest

from daskdep.views import InputOptions
from daskdep.views.column_blocks import partition_columns
from daskdep.views.opening import open_view
from daskdep.views.rechunking import rechunk_to_scratch
from daskdep.views.sources import ArraySource
from daskdep_storage.paths import StoragePath
from daskdep_workers.collection import BlockCollection
from tests.helpers import write_zarr

GRID = np.random.default_rng(0).normal(size=(3, 60, 4))
MATRIX = np.moveaxis(GRID, 1, 0).reshape(60, 12)
BLOCK_OFFSETS = [0, 20, 41, 55]


@pytest.fixture(params=[(2, 60, 1), (3, 10, 4), (1, 7, 3)], ids=str)
def source(request, tmp_path):
    """A grid whose samples are on axis 1, in chunks of the given shape."""
    location = write_zarr(tmp_path / "x.zarr", GRID, request.param)
    return ArraySource(open_view("x", location, InputOptions()).array, 1, max_read_bytes=1000)


@pytest.fixture(params=["range", "shuffled"])
def rows(request):
    return (
        range(3, 58) if request.param == "range" else np.random.default_rng(1).permutation(60)[5:]
    )


def compute_values(blocks):
    return [block.values for block in BlockCollection(blocks).compute(name="read")]


def test_row_blocks_hold_selected_rows(source, rows):
    blocks = compute_values(source.make_blocks(rows, BLOCK_OFFSETS))
    np.testing.assert_array_equal(np.vstack(blocks), MATRIX[rows])


def test_scratch_copy_holds_selected_rows(source, rows, tmp_path):
    directory = StoragePath(str(tmp_path / "scratch"))
    blocks = compute_values(rechunk_to_scratch(source, rows, BLOCK_OFFSETS, directory))
    assert list(map(len, blocks)) == [20, 21, 14]
    np.testing.assert_array_equal(np.vstack(blocks), MATRIX[rows])


def test_column_blocks_hold_selected_rows(source, rows):
    features, blocks = zip(*partition_columns(source, rows), strict=True)
    order = np.argsort(np.concatenate(features))
    np.testing.assert_array_equal(np.hstack(compute_values(blocks))[:, order], MATRIX[rows])
