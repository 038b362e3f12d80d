"""Writes a result, or one of its arrays, as CSV, TSV, Parquet, NetCDF, AnnData or WAV."""

import itertools
import json
import math
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import xarray as xr

from daskdep.errors import InputError
from daskdep.results.annotation import convert_to_anndata
from daskdep.results.query import find_array, load_component_table, load_scalars, to_table
from daskdep.results.transform import ResultLike, resolve_result
from daskdep_storage.optional import import_optional
from daskdep_storage.readers.sound import write_sound

MAX_BATCH_VALUES = 2**20
MAX_TABLE_COLUMNS = 1000
"""An array whose last dimension is longer is exported in long format."""
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def export(
    result: ResultLike,
    file: str | os.PathLike[str],
    variable: str | None = None,
    *,
    overwrite: bool = False,
    rate: int | None = None,
) -> None:
    """Write to a file whose suffix selects the format: .csv, .tsv, .parquet, .nc, .h5ad or .wav.

    Parameters
    ----------
    result
        A result, or the location of a stored one.
    file
        The output path, which is written atomically. If the name of a WAV file contains {}, each
        component is written to its own file, with its index in that position.
    variable
        The path of an array, such as "x/scores". By default NetCDF and AnnData get the whole
        result, a table gets the per-component statistics, and WAV gets the sources.
    overwrite
        Whether to replace an existing file.
    rate
        The sampling rate of a WAV file, in Hz. By default it is inferred from the sample labels.
    """
    tree, suffix = resolve_result(result), Path(file).suffix.lower()
    if suffix == ".wav":
        _export_wav(find_array(tree, variable or "sources"), os.fspath(file), overwrite, rate)
        return
    if suffix not in _WRITERS:
        raise InputError(f"Cannot export to {file}. The formats are {', '.join(_WRITERS)}, .wav.")
    with write_atomically(file, overwrite=overwrite) as temporary_path:
        _WRITERS[suffix](tree, variable, temporary_path)


def _export_wav(signals: xr.DataArray, file: str, overwrite: bool, rate: int | None) -> None:
    signals_by_file = {file: signals}
    if "{}" in file and "component" in signals.dims:
        signals_by_file = {
            file.replace("{}", str(index)): signals.isel(component=index)
            for index in range(signals.sizes["component"])
        }
    for name, channels in signals_by_file.items():
        with write_atomically(name, overwrite=overwrite) as temporary_path:
            write_sound(channels, temporary_path, rate)


@contextmanager
def write_atomically(file: str | os.PathLike[str], *, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `file` if the block succeeds."""
    path = Path(file).expanduser()
    if path.exists() and not overwrite:
        raise InputError(
            f"{path} exists. Choose another name, or pass --overwrite (overwrite=True)."
        )
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        temporary_path.touch()
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def _iter_table_batches(result: xr.DataTree, variable: str | None) -> Iterator[pd.DataFrame]:
    """Yield the array `variable` in row batches, with its labels as columns."""
    if variable is None:
        yield _make_summary_table(result)
        return
    array = find_array(result, variable)
    if not array.ndim:
        yield pd.DataFrame({array.name: [array.to_numpy().item()]})
        return
    row_dim = array.dims[0]
    batch_size = max(MAX_BATCH_VALUES // max(math.prod(array.shape[1:]), 1), 1)
    for start in range(0, max(len(array), 1), batch_size):
        rows = slice(start, start + batch_size)
        batch = array[rows].assign_coords({row_dim: array.get_index(row_dim)[rows]})
        table = to_table(batch, MAX_TABLE_COLUMNS)
        if array.ndim > 1 and table.columns.name == "component":
            table = table.add_prefix("component_")
        yield table.rename(columns=str).rename_axis(columns=None).reset_index(allow_duplicates=True)


def _make_summary_table(result: xr.DataTree) -> pd.DataFrame:
    """Return the per-component statistics or, if there are none, the scalars as one row."""
    table = load_component_table(result)
    if not table.empty:
        return table.rename_axis(index="component", columns=None).reset_index()
    if scalars := load_scalars(result):
        return pd.DataFrame([scalars])
    raise InputError("Name the array to export; `daskdep show` lists them.")


def _escape_formula(cell: object) -> object:
    """Prefix text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_PREFIXES)
    return f"'{cell}" if is_formula else cell


def _write_delimited(result: xr.DataTree, variable: str | None, path: Path) -> None:
    separator = "\t" if path.suffix.lower() == ".tsv" else ","
    with path.open("w", encoding="utf-8", newline="") as stream:
        for index, table in enumerate(_iter_table_batches(result, variable)):
            escaped = table.apply(
                lambda column: column.map(_escape_formula) if column.dtype.kind == "O" else column
            ).rename(columns=_escape_formula)
            escaped.to_csv(stream, sep=separator, index=False, header=index == 0)


def _write_parquet(result: xr.DataTree, variable: str | None, path: Path) -> None:
    arrow = import_optional("pyarrow", "pyarrow", "Writing Parquet")
    parquet = import_optional("pyarrow.parquet", "pyarrow", "Writing Parquet")
    batches = (
        arrow.Table.from_pandas(table, preserve_index=False)
        for table in _iter_table_batches(result, variable)
    )
    first_batch = next(batches)
    with parquet.ParquetWriter(path, first_batch.schema) as writer:
        for batch in itertools.chain([first_batch], batches):
            writer.write_table(batch)


def _write_netcdf(result: xr.DataTree, variable: str | None, path: Path) -> None:
    """NetCDF attributes cannot be nested, so those that are not scalars are encoded as JSON."""
    if variable is not None:
        result = xr.DataTree(find_array(result, variable).to_dataset().assign_attrs(result.attrs))
    datasets = {}
    for node in result.subtree:
        dataset = node.to_dataset(inherit=False).drop_encoding()
        dataset.attrs = {
            key: value if type(value) in (str, int, float) else json.dumps(value)
            for key, value in node.attrs.items()
        }
        chunked_arrays = {
            name: array.chunk("auto")
            for name, array in dataset.data_vars.items()
            if array.size > MAX_BATCH_VALUES
        }
        datasets[node.path] = dataset.assign(chunked_arrays)
    xr.DataTree.from_dict(datasets).to_netcdf(path, engine="netcdf4")


def _write_anndata(result: xr.DataTree, variable: str | None, path: Path) -> None:
    if variable is not None:
        raise InputError(f"An .h5ad file holds the whole result; got variable={variable!r}.")
    convert_to_anndata(result).write_h5ad(path)


_WRITERS: dict[str, Callable[[xr.DataTree, str | None, Path], None]] = {
    ".csv": _write_delimited,
    ".tsv": _write_delimited,
    ".parquet": _write_parquet,
    ".nc": _write_netcdf,
    ".h5ad": _write_anndata,
}
