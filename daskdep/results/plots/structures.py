"""Panels for independence tests, feature selection, matrices and clusters."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from daskdep.results.plots.drawing import (
    MAX_BARS,
    MAX_HEATMAP_SIZE,
    Panel,
    choose_sample_indices,
    draw_bars,
    draw_feature_values,
    draw_heatmap,
    set_integer_ticks,
)
from daskdep.results.plots.plot_data import PlotData

MAX_STATISTIC_SIZE = 2000
"""The number of entries that are read along each dimension of a pairwise statistic."""

MATRIX_OUTPUT_LABELS = {
    "u_matrix": ("U-matrix", "distance to the neighboring units"),
    "hits": ("Hits", "samples"),
    "contingency": ("Contingency table", "samples"),
    "y/contingency": ("Clusters by class", "samples"),
    "dependence": ("Residual dependence", "normalized HSIC"),
    "distance": ("Distances among the first samples", "distance"),
}
"""The title and the color bar's label, by output path."""


def make_matrix_panels(data: PlotData) -> Iterator[Panel]:
    for path, (title, label) in MATRIX_OUTPUT_LABELS.items():
        if path in data and data[path].ndim == 2:
            array = data[path][:MAX_HEATMAP_SIZE, :MAX_HEATMAP_SIZE]
            if "class" in array.dims and "y/classes" in data and "class" not in array.coords:
                classes = data["y/classes"].to_numpy()[:MAX_HEATMAP_SIZE]
                array = array.assign_coords({"class": classes})
            yield Panel(title, partial(draw_heatmap, array=array, label=label))


def make_statistic_panels(data: PlotData) -> Iterator[Panel]:
    if "statistic" not in data:
        return
    statistic = data["statistic"]
    if statistic.ndim > 1:
        statistic = statistic.head(MAX_STATISTIC_SIZE)
    if statistic.ndim:
        measure = str(data.result.attrs["parameters"].get("measure", "statistic"))
        draw = partial(draw_feature_values, array=statistic, label=measure)
        yield Panel("Dependence between features", draw)
        return
    names = [name for name in ("statistic", "unbiased", "normalised") if name in data]
    values = [float(data[name]) for name in names]
    draw = partial(draw_bars, values=values, names=names, xlabel="HSIC", ylabel="estimator")
    yield Panel(f"p-value {float(data['p_value']):.3g}", draw)


def make_selection_panels(data: PlotData) -> Iterator[Panel]:
    if "x/rank" in data:
        selected_count = int(data["x/selected"].sum())
        yield Panel("Selection path", partial(_draw_selection_path, data["hsic"], selected_count))
        yield Panel("Top-ranked features", partial(_draw_ranking, data))


def _draw_selection_path(hsic: xr.DataArray, selected_count: int, axes: Axes) -> None:
    axes.semilogx(hsic["size"], hsic, ".-")
    axes.axvline(selected_count, color="C1", ls="--", label=f"{selected_count} selected")
    axes.set(xlabel="number of features", ylabel="HSIC with the target")
    axes.legend(fontsize="small")


def _draw_ranking(data: PlotData, axes: Axes) -> None:
    rank = data["x/rank"]
    table = (rank if rank.ndim else rank.expand_dims("feature")).to_series().reset_index()
    ranks = table.iloc[:, -1].to_numpy()
    top_indices = np.argsort(np.where(ranks < 0, np.inf, ranks), kind="stable")[:MAX_BARS]
    names = [", ".join(map(str, labels)) for labels in table.iloc[top_indices, :-1].to_numpy()]
    output = next((name for name in ("frequency", "score") if f"x/{name}" in data), None)
    values = ranks + 1 if output is None else data[f"x/{output}"].to_numpy().ravel()
    draw_bars(axes, values[top_indices], names, output or "rank", "feature")


def make_cluster_size_panels(data: PlotData) -> Iterator[Panel]:
    path = next((path for path in ("labels", "x/labels") if path in data), None)
    if path is not None:
        yield Panel("Cluster sizes", partial(_draw_cluster_sizes, data[path]))


def _draw_cluster_sizes(labels: xr.DataArray, axes: Axes) -> None:
    subsample = labels[choose_sample_indices(labels)].to_numpy()
    counts = np.bincount(subsample[subsample >= 0])
    axes.bar(range(len(counts)), counts / len(subsample))
    suffix = " (estimated)" if len(subsample) < len(labels) else ""
    axes.set(xlabel="cluster", ylabel=f"fraction of the samples{suffix}")
    set_integer_ticks(axes.xaxis)


def make_dendrogram_panels(data: PlotData) -> Iterator[Panel]:
    if "tree/parent" in data:
        parents, lengths = (data[f"tree/{name}"].to_numpy() for name in ("parent", "length"))
        yield Panel("Dendrogram of the clusters", partial(_draw_dendrogram, parents, lengths))


def _draw_dendrogram(parents: np.ndarray, lengths: np.ndarray, axes: Axes) -> None:
    leaves: list[int] = []

    def draw_subtree(node: int, start: float) -> float:
        """Draw the branch of `node` and its descendants, and return the branch's height."""
        end = start + lengths[node]
        heights = [draw_subtree(int(child), end) for child in np.flatnonzero(parents == node)]
        if not heights:
            heights = [len(leaves)]
            leaves.append(node)
        axes.vlines(end, min(heights), max(heights))
        axes.hlines(height := float(np.mean(heights)), start, end)
        return height

    draw_subtree(int(parents.argmin()), 0)
    axes.set_yticks(range(len(leaves)), list(map(str, leaves)), fontsize="small")
    axes.set(xlabel="distance from the root", ylabel="cluster")
