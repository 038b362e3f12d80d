"""Drawing primitives. Each reads a bounded part of a result, whatever its size."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

MAX_POINTS = 4000
MAX_CHUNKS_READ = 8
MAX_BARS = 15
MAX_TEXT_TICKS = 25
MAX_NUMERIC_TICKS = 10
MAX_HEATMAP_SIZE = 400
MAX_LEGEND_CLASSES = 20
"""The number of colors in matplotlib's largest qualitative colormap, tab20."""
MAX_LABEL_LENGTH = 22


class Panel(NamedTuple):
    """One subplot of a figure."""

    title: str
    draw: Callable[[Axes], None]


def format_plot_label(label: object) -> str:
    """Truncate a label, and escape it so that matplotlib does not parse it as mathtext."""
    text = f"{label:.5g}" if isinstance(label, float | np.floating) else str(label)
    if len(text) > MAX_LABEL_LENGTH:
        text = text[: MAX_LABEL_LENGTH - 1] + "…"
    return text.replace("$", r"\$")


def choose_sample_indices(array: xr.DataArray) -> np.ndarray:
    """Return up to `MAX_POINTS` evenly spaced sample indices, from `MAX_CHUNKS_READ` chunks."""
    n_samples, axis = array.sizes["sample"], array.get_axis_num("sample")
    chunks = array.chunks[axis] if array.chunks else array.encoding.get("chunks", array.shape)[axis]
    chunk_rows = int(np.max(chunks))
    if n_samples <= chunk_rows * MAX_CHUNKS_READ:
        return _make_evenly_spaced_indices(n_samples, MAX_POINTS)
    chunk_starts = (
        _make_evenly_spaced_indices(n_samples // chunk_rows, MAX_CHUNKS_READ) * chunk_rows
    )
    offsets = _make_evenly_spaced_indices(chunk_rows, MAX_POINTS // MAX_CHUNKS_READ)
    return (chunk_starts[:, None] + offsets).ravel()


def _make_evenly_spaced_indices(size: int, max_count: int) -> np.ndarray:
    return np.unique(np.linspace(0, size - 1, max_count).astype(int))


def set_integer_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def draw_scatter(
    axes: Axes, x: ArrayLike, y: ArrayLike, labels: tuple[str, str], color: np.ndarray | None
) -> None:
    """Draw points, colored by class if `color` has few distinct values and by value otherwise."""
    x, y = np.asarray(x), np.asarray(y)
    scatter = partial(axes.scatter, s=14 if len(y) < 500 else 5, alpha=0.7, linewidths=0)
    axes.set(xlabel=labels[0], ylabel=labels[1])
    if color is None:
        scatter(x, y)
        return
    codes, classes = pd.factorize(color, sort=True)
    if len(classes) > MAX_LEGEND_CLASSES:
        axes.figure.colorbar(scatter(x, y, c=color if color.dtype.kind in "iuf" else codes))
        return
    palette = colormaps["tab10" if len(classes) <= 10 else "tab20"]
    scatter(x[codes < 0], y[codes < 0], color="lightgray")
    handles = [
        scatter(x[codes == code], y[codes == code], color=palette(code))
        for code in range(len(classes))
    ]
    axes.legend(
        handles,
        map(format_plot_label, classes),
        fontsize="x-small",
        markerscale=2,
        loc="upper left",
        bbox_to_anchor=(1, 1),
    )


def draw_bars(
    axes: Axes, values: ArrayLike, names: Iterable[object], xlabel: str, ylabel: str
) -> None:
    """Draw horizontal bars, with the first at the top."""
    lengths = np.asarray(values)
    axes.barh(range(len(lengths)), lengths, color=np.where(lengths < 0, "C3", "C0"))
    axes.set_yticks(range(len(lengths)), list(map(format_plot_label, names)), fontsize="small")
    axes.invert_yaxis()
    axes.set(xlabel=xlabel, ylabel=format_plot_label(ylabel))


def draw_heatmap(axes: Axes, array: xr.DataArray, label: str) -> None:
    """Draw a two-dimensional array: on its coordinates if it is geographic, else as a matrix."""
    is_latitude = [str(dim).lower().startswith("lat") for dim in array.dims]
    if is_latitude[1]:
        array = array.T
    array = array.thin(
        {dim: math.ceil(size / MAX_HEATMAP_SIZE) for dim, size in array.sizes.items()}
    )
    values = array.to_numpy().astype(float)
    limit = np.abs(values[np.isfinite(values)]).max(initial=0)
    style: dict[str, Any] = (
        {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit} if (values < 0).any() else {}
    )
    rows, columns = (array.get_index(dim) for dim in array.dims)
    image: ScalarMappable
    if any(is_latitude) and _is_monotonic_numeric(rows) and _is_monotonic_numeric(columns):
        image = axes.pcolormesh(columns, rows, values, **style)
    else:
        image = axes.imshow(values, aspect="auto", interpolation="nearest", **style)
        _set_index_ticks(axes.yaxis, rows, text_rotation=0)
        _set_index_ticks(axes.xaxis, columns, text_rotation=90)
    axes.set_facecolor("0.85")
    axes.set(ylabel=format_plot_label(array.dims[0]), xlabel=format_plot_label(array.dims[1]))
    axes.figure.colorbar(image, label=label)


def _is_monotonic_numeric(index: pd.Index) -> bool:
    is_monotonic = index.is_monotonic_increasing or index.is_monotonic_decreasing
    return index.dtype.kind in "iuf" and is_monotonic


def _set_index_ticks(axis: Axis, index: pd.Index, text_rotation: int) -> None:
    is_text = index.dtype.kind not in "iuf"
    step = math.ceil(len(index) / (MAX_TEXT_TICKS if is_text else MAX_NUMERIC_TICKS))
    ticks = range(0, len(index), step)
    labels = [format_plot_label(index[tick]) for tick in ticks]
    axis.set_ticks(ticks, labels, fontsize="small", rotation=text_rotation if is_text else 0)


def draw_feature_values(axes: Axes, array: xr.DataArray, label: str) -> None:
    """Draw one value per feature: a heatmap for a grid, or else bars for the largest values."""
    array = array.squeeze(drop=True) if array.ndim > 2 else array
    if array.ndim == 2 and min(array.shape) > 1:
        draw_heatmap(axes, array, label)
        return
    series = (array if array.ndim else array.expand_dims("feature")).to_series().dropna()
    largest = series.iloc[np.argsort(-series.abs().to_numpy(float), kind="stable")[:MAX_BARS]]
    ylabel = ", ".join(map(str, series.index.names))
    if len(largest) < len(series):
        ylabel += f" (top {len(largest)})"
    draw_bars(axes, largest, largest.index, label, ylabel)
