"""The commands that convert files to Zarr, and results to files."""

from pathlib import PurePath
from typing import Any

import click

from daskdep.cli.display import print_text
from daskdep.cli.parameters import InputOptionsCommand

overwrite_option = click.option("--overwrite", is_flag=True, help="Replace an existing file.")


@click.command("ingest", cls=InputOptionsCommand, option_names="daskdep.ingestion:INGEST_OPTIONS")
@click.argument("file")
@click.argument("target", metavar="STORE/NAME")
@click.option(
    "--classes", multiple=True, metavar="COLUMN", help="Store this column as a separate input."
)
def ingest_file(
    file: str, target: str, classes: tuple[str, ...], input_options: dict[str, Any]
) -> None:
    """Copy a table or an array into Zarr, in chunks of the recommended size.

    Each text column of a table becomes a separate input, at STORE/NAME/COLUMN. Quote a glob
    pattern for several NetCDF files: 'sst_*.nc/sst'.
    """
    from daskdep.ingestion import ingest

    print_text(ingest(file, target, classes=classes, **input_options))


@click.command("export")
@click.argument("out")
@click.argument("variable", required=False)
@click.option(
    "--out",
    "-o",
    "file",
    required=True,
    metavar="FILE",
    help="The output file. Its suffix selects the format.",
)
@click.option(
    "--rate",
    type=int,
    metavar="HZ",
    help="The sampling rate of a WAV file. By default it is inferred from the sample labels.",
)
@overwrite_option
def export_result(
    out: str, variable: str | None, file: str, rate: int | None, overwrite: bool
) -> None:
    """Write a result or one VARIABLE as CSV, TSV, Parquet, NetCDF or WAV."""
    from daskdep.results.export import export

    export(out, file, variable, overwrite=overwrite, rate=rate)


@click.command("report")
@click.argument("out")
@click.option(
    "--out", "-o", "file", metavar="FILE", help="The output file. By default OUT's name with .html."
)
@overwrite_option
def write_report(out: str, file: str | None, overwrite: bool) -> None:
    """Write a self-contained HTML report of a result."""
    from daskdep.results.plots.reporting import report

    local_path = PurePath(PurePath(out).name if "://" in out else out)
    file = file or f"{str(local_path).removesuffix('.zarr')}.html"
    report(out, file, overwrite=overwrite)
    print_text(file)
