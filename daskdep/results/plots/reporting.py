"""Writes a self-contained HTML report of a result."""

import base64
import io
import os
from importlib.resources import files

import jinja2
from matplotlib.figure import Figure

from daskdep.results.export import write_atomically
from daskdep.results.plots.drawing import Panel
from daskdep.results.plots.figure import draw_panels, make_panels
from daskdep.results.plots.plot_data import PlotData
from daskdep.results.query import format_value, list_arrays, load_component_table, load_scalars
from daskdep.results.transform import ResultLike, resolve_result

MAX_TABLE_ROWS = 50


def report(result: ResultLike, file: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write an HTML page with the inputs, notes, plots, diagnostics and parameters of a result.

    Parameters
    ----------
    result
        A result, or the location of a stored one.
    file
        The output path, which is written atomically.
    overwrite
        Whether to replace an existing file.
    """
    tree = resolve_result(result)
    with write_atomically(file, overwrite=overwrite) as temporary_path:
        panels = make_panels(PlotData(tree))
        template = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
        page = jinja2.Template(template, autoescape=True).render(
            attrs=tree.attrs,
            scalars=load_scalars(tree),
            component_table=load_component_table(tree).head(MAX_TABLE_ROWS),
            arrays=list_arrays(tree),
            png=_render_base64_png(panels) if panels else None,
            titles=[panel.title for panel in panels],
            format_value=format_value,
        )
        temporary_path.write_text(page, encoding="utf-8")


def _render_base64_png(panels: list[Panel]) -> str:
    buffer = io.BytesIO()
    draw_panels(panels, Figure()).savefig(buffer, format="png", dpi=130)
    return base64.b64encode(buffer.getvalue()).decode()
