"""Record every method's outputs, and compare a later version with the recording.

    python -m tests.recorded_outputs record DIRECTORY [METHOD...]
    python -m tests.recorded_outputs compare DIRECTORY [METHOD...]

The cases lie on both sides of each solver switch. Iterative methods amplify rounding differences
between BLAS kernels, so a recording is valid only on the machine that made it.
"""

import json
import logging
import sys
import time
from pathlib import Path
from typing import NamedTuple

import dask.array as da
import numpy as np

import daskdep
from tests.problems import PROBLEMS, make_values

RELATIVE_TOLERANCE = 1e-6
MAX_RECORDED_VALUES = 20_000
BLOCK_ROWS = 30_000


class Case(NamedTuple):
    """`variant` is "plain", "lazy", "series", "groups", "outliers", "skewed" or "x_only"."""

    row_count: int
    parameters: dict | None = None
    variant: str = "plain"
    width_factor: int = 1


SERIES = Case(400, variant="series")
LONG_SERIES = Case(6000, variant="series")
GROUPS = Case(300, variant="groups")
OUTLIERS = Case(300, variant="outliers")
SKEWED = Case(700, variant="skewed")
WIDE = Case(120, width_factor=12)
LARGE = Case(110_000, variant="lazy")

CASES = {
    "cca": [
        *(SERIES, LONG_SERIES, GROUPS, SKEWED, WIDE, LARGE, OUTLIERS),
        Case(300, {"n_bootstrap": 30, "maps": True, "n_components": 3}),
        Case(300, {"n_bootstrap": 30, "maps": True, "n_components": 3}, "series"),
        Case(2000, {"solver": "randomised", "n_components": 3}, width_factor=8),
        Case(300, {"n_pcs": 5, "solver": "wide"}),
    ],
    "gcca": [WIDE, LARGE, GROUPS, Case(1000, {"solver": "randomised", "n_components": 2})],
    "fuse": [WIDE, LARGE, SERIES, SKEWED, GROUPS],
    "sparse_cca": [WIDE, LARGE, GROUPS, Case(300, {"n_subsamples": 10, "n_features": 5})],
    "kernel_cca": [Case(3000), LARGE, SERIES, GROUPS, OUTLIERS],
    "deca": [Case(6000), WIDE, OUTLIERS, LARGE, Case(300, {"deflation": "orthogonal"})],
    "probabilistic_cca": [WIDE, LARGE, SERIES, SKEWED],
    "bayesian_cca": [
        Case(rows, {"n_draws": 40, "n_warmup": 40, "n_chains": 2, "max_iter": 80}, variant, width)
        for rows, variant, width in [(80, "plain", 5), (110_000, "lazy", 1), (400, "series", 1)]
    ],
    "local_cca": [Case(25_000, {"n_draws": 10, "n_warmup": 10, "n_restarts": 1}, "lazy")],
    "hsic": [
        *(Case(1500), Case(6000), LARGE, SERIES, LONG_SERIES, SKEWED, OUTLIERS, WIDE),
        Case(2500, {"null": "permutation", "n_permutations": 50}),
        Case(300, {"null": "gamma", "kernel": "distance"}),
    ],
    "dependence": [
        *(SERIES, LONG_SERIES, SKEWED, WIDE, LARGE),
        *(
            Case(rows, {"measure": measure}, variant)
            for measure in ("spearman", "hsic", "mutual_information")
            for rows, variant in [(300, "series"), (40_000, "lazy")]
        ),
    ],
    "select_features": [
        *(Case(3000), LARGE, SERIES, WIDE, OUTLIERS),
        Case(300, {"direction": "forward", "n_features": 4, "n_subsamples": 3}),
        Case(3000, {"kernel": "linear", "n_features": 4}),
    ],
    "ica": [
        *(Case(5000), LARGE, OUTLIERS),
        Case(2000, {"lags": 1}, "series"),
        Case(70_000, {"lags": 1, "n_components": 3}, "lazy"),
        Case(600, {"kernel": "laplace", "n_components": 3}),
    ],
    "kernel_sort": [Case(1200), Case(5000, variant="lazy")],
    "hsic_clustering": [
        *(Case(6000), LARGE),
        Case(6000, {"structure": "segments", "n_clusters": 4}),
        Case(400, {"structure": "ring", "n_clusters": 5}),
        Case(400, {"spectral": True, "n_clusters": 5}),
    ],
    "extract_features": [
        *(Case(6000), LARGE, OUTLIERS),
        Case(500, {"n_components": 3}, "x_only"),
        Case(6000, {"n_components": 3, "lags": 2}, "x_only"),
    ],
    "unfold": [Case(1500), Case(12_000, variant="lazy")],
    "learning_metric": [
        OUTLIERS,
        Case(300, {"path": "graph"}),
        Case(12_000, {"n_neighbors": 5}, "lazy"),
    ],
    "sammon": [Case(300, variant="x_only"), Case(12_000, variant="lazy"), OUTLIERS],
    "som": [Case(300, variant="x_only"), Case(30_000, {"max_iter": 3}, "lazy"), OUTLIERS],
    "discriminative_clustering": [Case(30_000, variant="lazy"), OUTLIERS, WIDE],
    "informative_components": [Case(30_000, variant="lazy"), OUTLIERS, WIDE],
    "dependency_clustering": [
        *(LARGE, WIDE, OUTLIERS, SERIES),
        Case(600, {"algorithm": "em", "n_clusters": 4}),
    ],
    "associative_clustering": [LARGE, SERIES, Case(12_000, variant="series"), OUTLIERS],
    "information_bottleneck": [LARGE, Case(600, {"n_clusters": 4, "n_feature_clusters": 3})],
    "gaussian_bottleneck": [WIDE, LARGE],
    "constrained_clustering": [
        *(LARGE, OUTLIERS),
        Case(300, {"must_link": [[0, 1], [5, 9]], "cannot_link": [[2, 3]]}),
    ],
}


def make_view(name, case):
    values = make_values(name, case.row_count, np.float64, case.width_factor)
    if values.dtype.kind == "f":
        if case.variant == "series":
            values = values + 0.8 * np.roll(values, 1, axis=0) + 0.6 * np.roll(values, 2, axis=0)
        elif case.variant == "skewed":
            values = np.exp(2 * values / values.std(axis=0))
        elif case.variant == "outliers":
            values[[3, 77], [0, 1]] = [1e5, -999]
    if case.variant == "lazy":
        return da.from_array(values, chunks=(BLOCK_ROWS, *values.shape[1:]))
    return values


def run_case(method_name, case):
    """Return the numeric outputs by path, and `attrs["chosen"]` with the number of notes."""
    names = PROBLEMS[method_name].views[: 1 if case.variant == "x_only" else None]
    parameters = dict(case.parameters or {})
    if case.variant == "series":
        parameters["time_series"] = True
    if case.variant == "groups":
        parameters["groups"] = np.arange(case.row_count) // 5
    result = getattr(daskdep, method_name)(*(make_view(name, case) for name in names), **parameters)
    arrays = {}
    for node in result.compute().subtree:
        for name, array in node.dataset.data_vars.items():
            if array.dtype.kind in "biuf":
                values = array.to_numpy().ravel()
                arrays[f"{node.path}/{name}"] = values[:: len(values) // MAX_RECORDED_VALUES + 1]
    return arrays, {"chosen": result.attrs["chosen"], "note_count": len(result.attrs["notes"])}


def find_differences(arrays, attributes, file):
    """Yield a description of each output that differs from the recording in `file`."""
    with np.load(file) as recording:
        expected_arrays = dict(recording)
    expected_attributes = json.loads(expected_arrays.pop("attributes").item())
    if round_floats(attributes) != round_floats(expected_attributes):
        yield f"attributes {attributes}, expected {expected_attributes}"
    for path in sorted(arrays.keys() ^ expected_arrays.keys()):
        yield f"{path} is in only one result"
    for path in sorted(arrays.keys() & expected_arrays.keys()):
        actual, expected = arrays[path].astype(float), expected_arrays[path].astype(float)
        scale = max(np.abs(expected[np.isfinite(expected)]).max(initial=0), 1e-3)
        if actual.shape != expected.shape:
            yield f"{path} has shape {actual.shape}, expected {expected.shape}"
        elif not np.allclose(actual, expected, 0, RELATIVE_TOLERANCE * scale, equal_nan=True):
            yield f"{path} differs by {np.nanmax(np.abs(actual - expected)) / scale:.2g}"


def round_floats(value):
    return json.loads(json.dumps(value), parse_float=lambda text: f"{float(text):.4g}")


def main(action, directory, *method_names):
    logging.getLogger("daskdep").setLevel(logging.ERROR)
    Path(directory).mkdir(parents=True, exist_ok=True)
    failure_count = 0
    for method_name in method_names or CASES:
        for index, case in enumerate([Case(300), *CASES[method_name]]):
            file, start = Path(directory, f"{method_name}-{index}.npz"), time.perf_counter()
            arrays, attributes = run_case(method_name, case)
            differences = []
            if action == "record":
                np.savez(file, attributes=json.dumps(attributes), **arrays)
            else:
                differences = list(find_differences(arrays, attributes, file))
            failure_count += bool(differences)
            status = "; ".join(differences) or "ok"
            print(f"{file.stem} ({time.perf_counter() - start:.1f} s): {status}", flush=True)
    return bool(failure_count)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
