"""An end-to-end job on real data: CCA of the left and right halves of handwritten digits."""

import os
import tempfile

import click

from daskdep.cli.display import open_status_display, print_text
from daskdep.cli.jobs import print_dashboard_links
from daskdep.cli.show import print_summary

USAGE_EXAMPLES = """
The result is a Zarr store that xarray opens without daskdep:

    import xarray
    result = xarray.open_datatree({out!r}, engine="zarr")
    result["correlation"]
    result["x/weights"].sel(component=0)     # on the image's own rows and columns

or from the shell:

    daskdep show {out} x/loadings --sel component=0 --top 5"""


@click.command("demo")
@click.argument("directory", required=False, type=click.Path(file_okay=False))
def run_demo(directory: str | None) -> None:
    """Run CCA of the halves of handwritten digits, on a cluster.

    The data and the result are written to DIRECTORY, by default a new temporary directory.
    """
    from daskdep.jobs.cluster import start_local_cluster
    from daskdep.jobs.job import submit

    directory = os.path.abspath(directory or tempfile.mkdtemp(prefix="daskdep-demo-"))  # noqa: PTH100
    store, out = f"{directory}/digits.zarr", f"{directory}/cca.zarr"
    if not os.path.lexists(store):
        _write_digits(store)
    with start_local_cluster(workers=2) as cluster:
        print_dashboard_links(cluster)
        job = submit(
            "cca", f"{store}/left", f"{store}/right", out=out, scheduler=cluster, n_components=5
        )
        with open_status_display() as display_status:
            job.wait(observe=display_status)
    print_summary(job.result(), out)
    print_text(USAGE_EXAMPLES.format(out=out))


def _write_digits(store: str) -> None:
    """Store the UCI digits of Alpaydin and Kaynak, which scikit-learn bundles."""
    import xarray as xr
    from sklearn.datasets import load_digits

    digits = load_digits()
    halves = {
        "left": (("sample", "row", "left_column"), digits.images[:, :, :4]),
        "right": (("sample", "row", "right_column"), digits.images[:, :, 4:]),
    }
    coords = {"digit": ("sample", digits.target), "row": range(8)}
    coords |= {"left_column": range(4), "right_column": range(4, 8)}
    xr.Dataset(halves, coords).to_zarr(store, mode="w-", consolidated=False)
