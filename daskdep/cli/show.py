"""The command that prints a result."""

import math
from typing import TYPE_CHECKING

import click

from daskdep.cli.display import print_json, print_table, print_text
from daskdep.cli.options import json_option

if TYPE_CHECKING:
    import xarray as xr

MAX_PRINTED_ROWS = 20
MAX_PRINTED_COLUMNS = 10
MAX_JSON_SUMMARY_VALUES = 1000
"""The JSON summary gives only the shape of a larger array."""


@click.command("show")
@click.argument("out")
@click.argument("variable", required=False)
@click.option("--sel", multiple=True, metavar="DIM=LABEL", help="Select one label of a dimension.")
@click.option(
    "--top", type=click.IntRange(min=1), metavar="K", help="Select the K largest magnitudes."
)
@json_option
def show_result(
    out: str, variable: str | None, sel: tuple[str, ...], top: int | None, as_json: bool
) -> None:
    """Show a result's summary, or one VARIABLE such as x/weights."""
    from daskdep.results.query import find_array, select_labels, select_largest
    from daskdep.results.transform import resolve_result

    result = resolve_result(out)
    if variable is None:
        if sel or top:
            raise click.UsageError("--sel and --top need a VARIABLE.")
        if as_json:
            print_json(_summarize_as_json(result))
        else:
            print_summary(result, out)
        return
    array = select_labels(find_array(result, variable), dict(map(_parse_selection, sel)))
    array = select_largest(array, top) if top else array
    if as_json:
        coords = {name: _to_json_list(values) for name, values in array.coords.items()}
        print_json({"dims": array.dims, "coords": coords, "values": _to_json_list(array)})
    elif top:
        print_text(array.to_dataframe().to_string(index=False))
    else:
        _print_array(array)


def _parse_selection(text: str) -> tuple[str, str]:
    dim, separator, label = text.partition("=")
    if not separator:
        raise click.UsageError(f"--sel takes DIM=LABEL, not {text!r}.")
    return dim, label


def _to_json_list(array: xr.DataArray) -> object:
    values = array.to_numpy()
    return (values.astype(str) if values.dtype.kind in "Mm" else values).tolist()


def _summarize_as_json(result: xr.DataTree) -> dict[str, object]:
    from daskdep.results.query import list_arrays

    variables: dict[str, dict[str, object]] = {}
    for path, array in list_arrays(result).items():
        variables[path] = {"dims": array.dims, "shape": array.shape}
        if array.size <= MAX_JSON_SUMMARY_VALUES:
            variables[path]["values"] = array.to_numpy().tolist()
    return {str(key): value for key, value in result.attrs.items()} | {"variables": variables}


def _print_array(array: xr.DataArray) -> None:
    """Print the first rows of `array`, without loading the rest."""
    from daskdep.results.query import to_table

    if not array.ndim:
        print_text(array.to_numpy())
        return
    has_column_dim = array.ndim > 1 and array.shape[-1] <= MAX_PRINTED_COLUMNS
    row_dims = array.dims[:-1] if has_column_dim else array.dims
    table = to_table(array.head(dict.fromkeys(row_dims, MAX_PRINTED_ROWS)), MAX_PRINTED_COLUMNS)
    print_text(table.head(MAX_PRINTED_ROWS).to_string())
    omitted_count = math.prod(array.sizes[dim] for dim in row_dims) - MAX_PRINTED_ROWS
    if omitted_count > 0:
        print_text(f"... {omitted_count:,} more rows; select with --sel or --top, or use --json.")


def print_summary(result: xr.DataTree, out: str) -> None:
    """Print the method, inputs, automatic settings, notes, statistics and array shapes."""
    from daskdep.results.query import format_value, list_arrays, load_component_table, load_scalars

    _print_provenance(result, out)
    if scalars := load_scalars(result):
        print_text("")
        print_table((path, format_value(value)) for path, value in scalars.items())
    table = load_component_table(result)
    if len(table.columns):
        print_text("\n" + table.head(MAX_PRINTED_ROWS).to_string(float_format="{:.4g}".format))
    print_text("\nArrays, for `daskdep show OUT VARIABLE`:")
    print_table(
        (f"  {path}", ", ".join(f"{dim}: {size:,}" for dim, size in array.sizes.items()))
        for path, array in list_arrays(result).items()
        if array.ndim and path not in table
    )


def _print_provenance(result: xr.DataTree, out: str) -> None:
    from daskdep.results.query import format_value

    attrs = result.attrs
    print_text(
        f"{attrs.get('applied', attrs['method'])} of {attrs['n_samples']:,} samples in {out}"
    )
    rows = [
        (f"  {name}", f"{view['source']}  {' × '.join(f'{size:,}' for size in view['shape'])}")
        for name, view in attrs["inputs"].items()
    ]
    rows += [
        (f"  {name}", f"{format_value(value)} (chosen)") for name, value in attrs["chosen"].items()
    ]
    print_table(rows)
    for note in attrs["notes"]:
        print_text(f"  {note}")
