"""Archives a small result of each family in the current format: `python -m tests.formats.make`.

Run it once for each new format version. The archives of released versions never change.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np

import daskdep
from daskdep.jobs.writing import write_result
from daskdep.registry import load_method
from daskdep.results.query import list_arrays
from daskdep_storage.format import FORMAT_VERSION
from daskdep_storage.paths import StoragePath
from tests.helpers import make_labeled_array

ARCHIVED_METHODS = [
    "cca",
    "bayesian_cca",
    "select_features",
    "ica",
    "extract_features",
    "som",
    "dependency_clustering",
]


def add_labels(values):
    features = [f"f{column}" for column in range(values.shape[1])] if values.ndim > 1 else None
    return make_labeled_array(values, [f"s{row}" for row in range(len(values))], features)


def write_archive_files(method_name, directory):
    """Write the result, its numeric arrays, new rows of x, and their transform."""
    method = load_method(method_name)
    views, parameters, _ = method.example(np.random.default_rng(0))
    views = {name: add_labels(values) for name, values in views.items()}
    result = method(**method.group_by_input(views), **parameters)
    write_result(result, StoragePath(f"{directory}/result.zarr"))
    new_x = method.example(np.random.default_rng(1)).views["x"][:12]
    np.save(f"{directory}/new_x.npy", new_x)
    transformed = daskdep.transform(result, x=add_labels(new_x))
    for stem, tree in {"result": result, "transformed": transformed}.items():
        numeric_arrays = {
            path: array for path, array in list_arrays(tree).items() if array.dtype.kind in "biuf"
        }
        np.savez(f"{directory}/{stem}.npz", **numeric_arrays)


if __name__ == "__main__":
    for name in ARCHIVED_METHODS:
        archive = Path(__file__).parent / f"{FORMAT_VERSION}-{name}"
        if not archive.with_suffix(".zip").exists():
            with tempfile.TemporaryDirectory() as scratch_directory:
                write_archive_files(name, scratch_directory)
                shutil.make_archive(str(archive), "zip", scratch_directory)
