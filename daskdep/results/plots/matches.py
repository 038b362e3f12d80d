"""Panels for `kernel_sort`: the matched pairs, or images arranged on the grid."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from daskdep.errors import InputError
from daskdep.results.plots.drawing import Panel, choose_sample_indices
from daskdep.results.plots.plot_data import PlotData


def make_match_panels(data: PlotData) -> Iterator[Panel]:
    if "match" not in data:
        return
    if data.images is None:
        yield Panel("Matched pairs", partial(_draw_pairs, data))
    elif "position" in data and data["position"].sizes["axis"] == 2:
        positions = data["position"].to_numpy().astype(int)
        yield Panel("Mosaic", partial(_draw_mosaic, positions, np.asarray(data.images)))
    else:
        raise InputError("images requires a result of kernel_sort with a two-dimensional grid.")


def _draw_pairs(data: PlotData, axes: Axes) -> None:
    indices = choose_sample_indices(data["match"])
    indices = indices[data["match"][indices].to_numpy() >= 0]
    matches, confidence = data["match"][indices], data["confidence"][indices]
    points = axes.scatter(indices, matches, s=10, c=confidence, vmin=0, vmax=1)
    axes.figure.colorbar(points, label="confidence")
    axes.set(xlabel=f"row of {data.views[0]}", ylabel="index of its match")


def _draw_mosaic(positions: np.ndarray, images: np.ndarray, axes: Axes) -> None:
    if len(images) != len(positions) or images.ndim < 3:
        raise InputError(f"images must hold {len(positions):,} images; got shape {images.shape}.")
    is_matched = (positions >= 0).all(axis=1)
    row_count, column_count = positions.max(axis=0) + 1
    tiles = np.zeros((row_count, column_count, *images.shape[1:]))
    normalized = (images[is_matched] - images.min()) / (np.ptp(images) or 1)
    tiles[tuple(positions[is_matched].T)] = normalized
    mosaic = tiles.swapaxes(1, 2).reshape(row_count * images.shape[1], -1, *images.shape[3:])
    axes.imshow(mosaic, cmap="gray", extent=(-0.5, column_count - 0.5, row_count - 0.5, -0.5))
    axes.set(xlabel="column", ylabel="row")
