from typing import NamedTuple

import numpy as np
import pytest

from daskdep_storage.checkpoints import Checkpoints
from daskdep_storage.paths import StoragePath
from daskdep_workers.kernels.moments import compute_moments


def test_round_trip_keeps_types(tmp_path):
    directory = StoragePath(str(tmp_path))
    state = {(1, "a"): [compute_moments([np.eye(3)]), np.float32(2), None, float("inf")]}
    Checkpoints(directory).save("key.", state)
    loaded = Checkpoints(directory).load("key.")
    np.testing.assert_equal(loaded, state)
    assert list(map(type, loaded[1, "a"])) == list(map(type, state[1, "a"]))


def test_foreign_class_is_rejected(tmp_path):
    class Foreign(NamedTuple):
        value: int

    with pytest.raises(TypeError, match="Foreign"):
        Checkpoints(StoragePath(str(tmp_path))).save("key.", Foreign(1))


def test_truncated_checkpoint_is_ignored(tmp_path):
    directory = StoragePath(str(tmp_path))
    Checkpoints(directory).save("key.", np.eye(3))
    directory.write("key.npz", directory.read("key.npz")[:-40])
    assert Checkpoints(directory).load("key.") is None
