"""Fits each view's kernel and Nyström approximation from a method's parameters.

A method calls `scan_and_fit_kernels`, and for large data `fit_nystrom`. `make_kernel_outputs`
returns the values of `KERNEL_OUTPUTS`, which `load_kernel` and `load_nystrom` read in `transform`.
"""

from collections.abc import Collection, Mapping
from typing import Any, Literal

import numpy as np

from daskdep.contract import FEATURES, FittedResult, Output, PerView, PositiveFloat, expand_per_view
from daskdep.errors import InputError
from daskdep.stats.precomputed_kernel import use_precomputed_kernel
from daskdep.views import AlignedViews, BlockDataset, RowBlock
from daskdep.views.rows import RawBlock
from daskdep_workers.kernels.gram import KERNELS_WITH_BANDWIDTH, Kernel, compute_median_distance
from daskdep_workers.kernels.nystrom import NystromMap, select_landmarks
from daskdep_workers.kernels.seeding import draw_subsample, make_generator

type KernelName = Literal[
    "auto", "gaussian", "laplace", "linear", "polynomial", "distance", "delta"
]
"""The value "auto" selects delta for class labels and Gaussian for numbers."""
type KernelOrMatrix = Literal[KernelName, "precomputed"]
"""For methods that convert every block with `get_kernel_points`."""
type Bandwidth = PositiveFloat | Literal["median"]
type Approximation = Literal["auto", "exact", "nystrom"]

MAX_SUBSAMPLE_ROWS = 4096
"""The size of the subsample, if it fits in `MAX_SUBSAMPLE_BYTES`."""
MAX_SUBSAMPLE_BYTES = 32 * 2**20
MIN_SUBSAMPLE_ROWS = 256
NYSTROM_TOLERANCE = 0.01
MAX_LANDMARKS = 512

KERNEL_OUTPUTS = {
    "{view}/bandwidth": Output((), "Kernel bandwidth, after standardization", optional=True),
    "{view}/landmarks": Output(
        ("landmark", FEATURES), "Nyström landmarks, after standardization", optional=True
    ),
    "{view}/whitening": Output(
        ("landmark", "basis"),
        "Maps kernel values at the landmarks to Nyström features",
        optional=True,
    ),
    "{view}/kernel_error": Output(
        (), "Nyström error, as a fraction of the centered Gram matrix's trace", optional=True
    ),
}


def choose_subsample_size(
    inputs: AlignedViews, n_landmarks: int | None = None, min_rows: int = MIN_SUBSAMPLE_ROWS
) -> int:
    """Return the size of the subsample for bandwidths and landmarks, at least `min_rows`."""
    max_rows = MAX_SUBSAMPLE_BYTES // (8 * sum(inputs.feature_counts.values()))
    return max(min(MAX_SUBSAMPLE_ROWS, max_rows), min_rows, 2 * (n_landmarks or 0))


def scan_and_fit_kernels(
    inputs: AlignedViews,
    kernel: PerView[Any] = "auto",
    bandwidth: PerView[Bandwidth] = "median",
    degree: int = 2,
    *,
    views: Collection[str] | None = None,
    n_landmarks: int | None = None,
) -> tuple[BlockDataset, dict[str, Kernel]]:
    """Scan the inputs in one pass, and fit the kernels of `views`, by default of all views."""
    kernel_names: dict[str, str] = expand_per_view("kernel", kernel, views or inputs.views)
    bandwidths: dict[str, Bandwidth] = expand_per_view("bandwidth", bandwidth, kernel_names)
    precomputed = [view for view, name in kernel_names.items() if name == "precomputed"]
    data = inputs.skip_screening(precomputed).scan(choose_subsample_size(inputs, n_landmarks))
    for view in precomputed:
        data = use_precomputed_kernel(data, inputs, view)
    return data, {
        view: fit_kernel(data, view, name, bandwidths[view], degree)
        for view, name in kernel_names.items()
    }


def fit_kernel(
    data: BlockDataset,
    view: str,
    name: str = "auto",
    bandwidth: Bandwidth = "median",
    degree: int = 2,
) -> Kernel:
    """Return one view's kernel. The median bandwidth is computed on `data.subsample`."""
    if name == "auto":
        name = "gaussian" if data.views[view].classes is None else "delta"
    if data.views[view].holds_class_codes and name != "delta":
        raise InputError(
            f'{view} holds class labels, which require kernel="delta"; got {name!r}. If the values '
            'are numeric, pass target="numbers".'
        )
    if name not in KERNELS_WITH_BANDWIDTH:
        return Kernel(name, degree=degree)
    if bandwidth == "median":
        points = get_subsample(data)[view]
        # If all subsampled rows are equal, the other rows are at least this far from them.
        fallback = 1.0 if data.options.scale else float(np.abs(points).max())
        bandwidth = compute_median_distance(points) or fallback or 1.0
    return Kernel(name, float(bandwidth), degree)


def get_subsample(data: BlockDataset, max_rows: int | None = None) -> RowBlock:
    """Return the subsample that the scan collected, or a seeded subset of `max_rows` of it."""
    subsample = data.subsample
    assert subsample is not None
    if max_rows is None:
        return subsample
    return subsample.take(draw_subsample(len(subsample), max_rows, data.options.seed, "sample_of"))


def get_kernel_points(rows: RowBlock, view: str, kernel: Kernel) -> np.ndarray:
    """Return a block of `view` as the points that `kernel` takes."""
    return kernel.make_points(rows[view], rows.indices)


def fit_nystrom(
    data: BlockDataset,
    view: str,
    kernel: Kernel,
    n_landmarks: int | None = None,
    *,
    tol: float = NYSTROM_TOLERANCE,
    max_landmarks: int = MAX_LANDMARKS,
) -> NystromMap:
    """Select `n_landmarks` subsample rows, or up to `max_landmarks` until the error is `tol`.

    A low-rank kernel gets fewer landmarks than requested. A delta kernel gets one per class.
    """
    classes = data.views[view].classes
    if kernel.name == "delta" and classes is not None:
        return _make_class_nystrom(data, view, kernel, len(classes))
    rng = make_generator(data.options.seed, "landmarks", list(data.views).index(view))
    candidates = get_kernel_points(get_subsample(data), view, kernel)
    return select_landmarks(
        kernel,
        candidates,
        rng,
        tol=0 if n_landmarks else tol,
        max_landmarks=n_landmarks or max_landmarks,
    )


def _make_class_nystrom(
    data: BlockDataset, view: str, kernel: Kernel, n_classes: int
) -> NystromMap:
    codes = np.arange(n_classes)
    raw_values = codes[:, None] if data.views[view].holds_class_codes else np.eye(n_classes)
    points = kernel.make_points(data.preprocessors[view](RawBlock(raw_values, {})), codes)
    landmarks = np.unique(points, axis=0)
    return NystromMap(kernel, landmarks, np.eye(len(landmarks)), 0.0)


def make_kernel_outputs(
    models: Mapping[str, Kernel | NystromMap],
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the output values and the entries of `attrs["chosen"]` for each view's model."""
    values: dict[str, np.ndarray | float] = {}
    chosen: dict[str, dict[str, object]] = {"kernel": {}}
    for view, model in models.items():
        kernel = model.kernel if isinstance(model, NystromMap) else model
        chosen["kernel"][view] = kernel._asdict()
        if kernel.name in KERNELS_WITH_BANDWIDTH:
            values[f"{view}/bandwidth"] = kernel.bandwidth
        if isinstance(model, NystromMap):
            chosen.setdefault("n_landmarks", {})[view] = model.rank
            values[f"{view}/kernel_error"] = model.error
            if kernel.name != "precomputed":
                values[f"{view}/landmarks"] = model.landmarks
                values[f"{view}/whitening"] = model.whitening
    return values, chosen


def load_kernel(fitted: FittedResult, view: str) -> Kernel:
    """Return the kernel that `make_kernel_outputs` stored."""
    kernel = Kernel(**fitted.chosen["kernel"][view])
    if kernel.name == "precomputed":
        raise InputError(
            f"The kernel of {view} was precomputed, so it cannot be evaluated on new samples."
        )
    return kernel


def load_nystrom(fitted: FittedResult, view: str) -> NystromMap:
    """Return the Nyström map that `make_kernel_outputs` stored."""
    kernel = load_kernel(fitted, view)
    landmarks, whitening = fitted[f"{view}/landmarks"], fitted[f"{view}/whitening"]
    return NystromMap(kernel, landmarks, whitening, float(fitted[f"{view}/kernel_error"]))
