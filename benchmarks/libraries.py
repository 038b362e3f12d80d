"""Whole calls with daskdep's numerical routines, and with library routines substituted for them.

Each call runs in a fresh process with one thread. Its time is that process's CPU time, so it
includes the imports, as a command-line call does.
"""

import json
import logging
import os
import subprocess
import sys
import time
import warnings
from typing import NamedTuple

import numpy as np

import daskdep
from daskdep.results.query import list_arrays
from daskdep_workers.kernels import kmeans, neighbors, pca
from tests.problems import PROBLEMS, make_values

REPEAT_COUNT = 3
SINGLE_THREADED = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Comparison(NamedTuple):
    call: str
    library_routine: str
    ours: str
    library: str
    time_ratio: str
    max_relative_difference: str


def initialize_with_sklearn(x, n_clusters, rng):
    from sklearn.cluster import kmeans_plusplus

    return kmeans_plusplus(x, n_clusters, random_state=np.random.RandomState(rng.bit_generator))[0]


def refine_with_sklearn(x, centers):
    from sklearn.cluster import KMeans

    model = KMeans(len(centers), init=centers, max_iter=kmeans.MAX_LLOYD_ITERATIONS, tol=0)
    return model.fit(x).cluster_centers_


def refine_with_scipy(x, centers):
    from scipy.cluster.vq import kmeans2

    return kmeans2(x, centers, kmeans.MAX_LLOYD_ITERATIONS, minit="matrix", check_finite=False)[0]


def search_with_sklearn(points, n_neighbors, queries):
    from sklearn.neighbors import NearestNeighbors

    index = NearestNeighbors(n_neighbors=n_neighbors, algorithm="brute").fit(points)
    return index.kneighbors(queries, return_distance=False)


def search_with_scipy(points, n_neighbors, queries):
    from scipy.spatial import KDTree

    return KDTree(points).query(queries, n_neighbors)[1].reshape(len(queries), n_neighbors)


def compute_axes_with_sklearn(x, n_components, rng):
    from sklearn.utils.extmath import randomized_svd

    _, singular_values, directions = randomized_svd(
        x - x.mean(axis=0),
        min(n_components, x.shape[1]),
        n_oversamples=pca.OVERSAMPLE_COUNT,
        n_iter=pca.POWER_ITERATION_COUNT,
        random_state=np.random.RandomState(rng.bit_generator),
    )
    return pca.PrincipalAxes(directions.T, singular_values**2 / len(x))


SUBSTITUTIONS = {
    "sklearn kmeans_plusplus": (kmeans.initialize_centers, initialize_with_sklearn),
    "sklearn KMeans": (kmeans.refine_centers, refine_with_sklearn),
    "scipy kmeans2": (kmeans.refine_centers, refine_with_scipy),
    "sklearn NearestNeighbors": (neighbors.search_brute_force, search_with_sklearn),
    "scipy KDTree": (neighbors.search_brute_force, search_with_scipy),
    "sklearn randomized_svd": (pca.compute_principal_axes, compute_axes_with_sklearn),
}


def substitute_function(original, replacement):
    """Rebind `original` in every loaded module of daskdep, and return a log of its calls."""
    calls = []

    def call_replacement(*arguments):
        calls.append(replacement.__name__)
        return replacement(*arguments)

    for name, module in list(sys.modules.items()):
        if name.startswith("daskdep") and vars(module).get(original.__name__) is original:
            setattr(module, original.__name__, call_replacement)
    return calls


def make_views(method, n_samples, variant):
    """`variant` is "plain", "wide" (4 times the features) or "integer" (3 rounded features)."""
    feature_factor = 4 if variant == "wide" else 1
    first, *others = (
        make_values(name, n_samples, float, feature_factor) for name in PROBLEMS[method].views
    )
    return [np.rint(first[:, :3] / 2) if variant == "integer" else first, *others]


def run_call(output_path, routine, method, n_samples, variant):
    """Call `method` in this process, and save its numeric outputs and the CPU time so far."""
    logging.getLogger("daskdep").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    function = getattr(daskdep, method)
    calls = substitute_function(*SUBSTITUTIONS[routine]) if routine else None
    result = function(*make_views(method, n_samples, variant))
    seconds = time.process_time()
    assert calls != [], f"{method} does not call the routine that {routine} replaces."
    arrays = [array for array in list_arrays(result).values() if array.dtype.kind in "fiub"]
    np.savez(output_path, *(np.asarray(array, float) for array in arrays), seconds=seconds)


def measure_call(directory, *arguments):
    """Return the CPU time and the outputs of `run_call` in a fresh process."""
    path = str(directory / "outputs.npz")
    command = [sys.executable, "-m", "benchmarks.libraries", json.dumps([path, *arguments])]
    subprocess.run(command, check=True, env=os.environ | SINGLE_THREADED)
    with np.load(path) as saved:
        outputs = dict(saved)
    return float(outputs.pop("seconds")), list(outputs.values())


def compute_relative_difference(actual, expected):
    if actual.shape != expected.shape:
        return np.inf
    actual, expected = (np.nan_to_num(array, posinf=0, neginf=0) for array in (actual, expected))
    return np.abs(actual - expected).max(initial=0) / (np.abs(expected).max(initial=0) or 1)


def compare_routines(directory, routines, method, n_samples, variant="plain"):
    """Yield a row for each library routine. The variants alternate, and the best time counts."""
    seconds, outputs = dict.fromkeys([None, *routines], np.inf), {}
    for routine in [*seconds] * REPEAT_COUNT:
        elapsed, outputs[routine] = measure_call(directory, routine, method, n_samples, variant)
        seconds[routine] = min(seconds[routine], elapsed)
    n_features = make_views(method, n_samples, variant)[0].shape[1]
    for routine in routines:
        difference = max(map(compute_relative_difference, outputs[routine], outputs[None]))
        yield Comparison(
            f"{method}, {n_samples:,} × {n_features}, {variant}",
            routine,
            f"{seconds[None]:.2f} s",
            f"{seconds[routine]:.2f} s",
            f"{seconds[routine] / seconds[None]:.2f}",
            f"{difference:.0e}",
        )


def case_kmeans(directory):
    """Integer features give tied distances, which SciPy resolves differently."""
    routines = ["sklearn kmeans_plusplus", "sklearn KMeans", "scipy kmeans2"]
    yield from compare_routines(directory, routines, "discriminative_clustering", 2000)
    yield from compare_routines(directory, routines[2:], "associative_clustering", 2000, "integer")


def case_neighbors(directory):
    routines = ["sklearn NearestNeighbors", "scipy KDTree"]
    for n_samples in (500, 2000):
        yield from compare_routines(directory, routines, "kernel_sort", n_samples)


def case_pca(directory):
    method = "informative_components"
    yield from compare_routines(directory, ["sklearn randomized_svd"], method, 2000, "wide")


if __name__ == "__main__":
    run_call(*json.loads(sys.argv[1]))
