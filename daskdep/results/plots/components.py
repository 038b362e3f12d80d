"""Panels for components: correlations, scores, loadings, sources and MCMC traces."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from daskdep.results.plots.drawing import (
    MAX_POINTS,
    Panel,
    choose_sample_indices,
    draw_feature_values,
    draw_heatmap,
    draw_scatter,
    set_integer_ticks,
)
from daskdep.results.plots.plot_data import PlotData

MAX_VIEWS = 4
MAX_SOURCES = 12
MAX_CHAINS = 10
"""The length of matplotlib's default color cycle."""
MAX_TRACES_PER_CHAIN = 5
MAX_TRACE_POINTS = 1000

EMBEDDING_TITLES = {"embedding": "Embedding", "fused": "Fused scores", "factors": "Factors"}
FEATURE_OUTPUT_LABELS = {
    "loadings": "loading",
    "mixing": "mixing coefficient",
    "relevance": "fraction of the metric",
    "weights": "weight",
}
"""Axis labels by output name. The first output that a view has is drawn."""


def make_dependence_panels(data: PlotData) -> Iterator[Panel]:
    for name in ("correlation", "mutual_information"):
        if name in data and data[name].dims == ("component",):
            title = f"{name.replace('_', ' ').capitalize()} by component"
            yield Panel(title, partial(_draw_by_component, data, name))
        elif name in data and data[name].ndim == 2:
            draw = partial(draw_heatmap, array=data[name], label=name)
            yield Panel("Correlation in each cluster", draw)


def _draw_by_component(data: PlotData, name: str, axes: Axes) -> None:
    components = np.arange(len(data[name]))
    axes.plot(
        components, data[name], "o-", label="posterior mean" if "r_hat" in data else "training"
    )
    if f"heldout_{name}" in data:
        axes.plot(components, data[f"heldout_{name}"], "s--", label="held out")
    draw_intervals = partial(axes.vlines, components, lw=5, alpha=0.3, label="interval")
    if f"{name}_interval" in data:
        draw_intervals(*data[f"{name}_interval"].to_numpy().T)
    if f"{name}_lower" in data:
        draw_intervals(data[f"{name}_lower"], data[f"{name}_upper"])
    axes.axhline(0, color="gray", lw=0.5)
    axes.set(xlabel="component", ylabel=name.replace("_", " "))
    set_integer_ticks(axes.xaxis)
    axes.legend(fontsize="small")


def make_score_panels(data: PlotData) -> Iterator[Panel]:
    views = [view for view in data.views if data.has_component(f"{view}/scores")][:2]
    if len(views) == 2:
        indices = choose_sample_indices(data[f"{views[0]}/scores"])
        x, y = (data[f"{view}/scores"][indices, data.component] for view in views)
        labels = (f"score of {views[0]}", f"score of {views[1]}")
        color = data.get_color_values(x, indices)
        draw = partial(draw_scatter, x=x, y=y, labels=labels, color=color)
        yield Panel(f"Scores of component {data.component}", draw)


def make_embedding_panels(data: PlotData) -> Iterator[Panel]:
    """Plot the selected component against the next, or against the sample index if it is last."""
    for path in filter(data.has_component, EMBEDDING_TITLES):
        indices = choose_sample_indices(data[path])
        points = data[path][indices, data.component : data.component + 2]
        columns = list(points.to_numpy().T)
        names = [f"component {component}" for component in points["component"].to_numpy()]
        x, y = [indices, *columns][-2:]
        xlabel, ylabel = ["sample", *names][-2:]
        color = data.get_color_values(points, indices)
        draw = partial(draw_scatter, x=x, y=y, labels=(xlabel, ylabel), color=color)
        yield Panel(EMBEDDING_TITLES[path], draw)


def make_feature_panels(data: PlotData) -> Iterator[Panel]:
    for view in data.views[:MAX_VIEWS]:
        name = next((name for name in FEATURE_OUTPUT_LABELS if f"{view}/{name}" in data), None)
        if name is None or not (array := data[f"{view}/{name}"]).size:
            continue
        indexers = {
            dim: index
            for dim, index in (("component", data.component), ("cluster", 0))
            if dim in array.dims
        }
        selection = "".join(f", {dim} {index}" for dim, index in indexers.items())
        draw = partial(
            draw_feature_values, array=array.isel(indexers), label=FEATURE_OUTPUT_LABELS[name]
        )
        yield Panel(f"{name.capitalize()} of {view}{selection}", draw)


def make_source_panels(data: PlotData) -> Iterator[Panel]:
    if "sources" in data:
        sources = data["sources"][:MAX_POINTS, :MAX_SOURCES].to_numpy()
        yield Panel("Sources", partial(_draw_sources, sources))


def _draw_sources(sources: np.ndarray, axes: Axes) -> None:
    """Stack the signals one unit apart, scaled so that they do not overlap."""
    baselines = np.arange(sources.shape[1])
    axes.plot(baselines - sources / (2.1 * np.nanmax(np.abs(sources), axis=0)), lw=0.6)
    axes.set(xlabel="sample", ylabel="source", yticks=baselines)
    axes.invert_yaxis()


def make_trace_panels(data: PlotData) -> Iterator[Panel]:
    for name, label in (("correlation", "correlation"), ("n_clusters", "number of clusters")):
        if f"posterior/{name}" in data:
            draws = data[f"posterior/{name}"].to_numpy()
            yield Panel("Chains", partial(_draw_traces, draws, label))


def _draw_traces(draws: np.ndarray, label: str, axes: Axes) -> None:
    indices = np.arange(0, draws.shape[1], 1 + draws.shape[1] // MAX_TRACE_POINTS)
    for chain_index, chain in enumerate(draws[:MAX_CHAINS]):
        traces = chain[indices].reshape(len(indices), -1)[:, :MAX_TRACES_PER_CHAIN]
        lines = axes.plot(indices, traces, f"C{chain_index}", lw=0.5, alpha=0.7)
        lines[0].set_label(f"chain {chain_index}")
    axes.set(xlabel="draw", ylabel=label)
    axes.legend(fontsize="x-small", loc="upper left", bbox_to_anchor=(1, 1))
