"""Arranges the panels of a result in a figure."""

import math

from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from daskdep.errors import InputError
from daskdep.results.plots import components, matches, structures
from daskdep.results.plots.drawing import Panel
from daskdep.results.plots.plot_data import PlotData
from daskdep.results.transform import ResultLike, resolve_result

PANEL_WIDTH_INCHES = 5.2
PANEL_HEIGHT_INCHES = 3.8
MAX_PANEL_COLUMNS = 2

PANEL_FACTORIES = (
    components.make_dependence_panels,
    components.make_trace_panels,
    components.make_score_panels,
    components.make_embedding_panels,
    components.make_source_panels,
    structures.make_statistic_panels,
    structures.make_selection_panels,
    structures.make_matrix_panels,
    structures.make_dendrogram_panels,
    structures.make_cluster_size_panels,
    matches.make_match_panels,
    components.make_feature_panels,
)


def plot(
    result: ResultLike,
    *,
    component: int = 0,
    color: ArrayLike | None = None,
    images: ArrayLike | None = None,
) -> Figure:
    """Draw the default plots of a result in a matplotlib figure.

    Parameters
    ----------
    result
        A result, or the location of a stored one. At most 4,000 of its samples are drawn.
    component
        The index of the component whose scores and loadings are drawn.
    color
        What colors the samples: one value per sample, a labeled series, or a coordinate's name.
    images
        For `kernel_sort` with `grid`: one image for each row of x, to draw as a mosaic.
    """
    from matplotlib import pyplot

    panels = make_panels(PlotData(resolve_result(result), component, color, images))
    if not panels:
        raise InputError("This result has no default plot; plot its arrays with xarray.")
    return draw_panels(panels, pyplot.figure())


def make_panels(data: PlotData) -> list[Panel]:
    return [panel for factory in PANEL_FACTORIES for panel in factory(data)]


def draw_panels(panels: list[Panel], figure: Figure) -> Figure:
    column_count = min(len(panels), MAX_PANEL_COLUMNS)
    row_count = math.ceil(len(panels) / column_count)
    figure.set_size_inches(PANEL_WIDTH_INCHES * column_count, PANEL_HEIGHT_INCHES * row_count)
    figure.set_layout_engine("constrained")
    for index, panel in enumerate(panels, start=1):
        axes = figure.add_subplot(row_count, column_count, index)
        panel.draw(axes)
        axes.set_title(panel.title, fontsize="medium")
    return figure
