"""The attributes that record how a result was computed."""

import logging
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version

import xarray as xr

from daskdep.contract.outputs import Fit
from daskdep.contract.parameters import to_json_value
from daskdep.views import AlignedViews
from daskdep_storage.format import FORMAT_VERSION

RECORDED_PACKAGES = ("daskdep", "dask", "numpy", "scipy", "xarray", "zarr")

logger = logging.getLogger("daskdep")


@cache
def get_versions() -> dict[str, str]:
    """Return the versions of daskdep and of the libraries that its results depend on."""
    return {package: version(package) for package in RECORDED_PACKAGES}


def make_result_attributes(
    method_name: str, parameters: Mapping[str, object], inputs: AlignedViews, fit: Fit
) -> dict[str, object]:
    """Return the `attrs` of a result's root group."""
    views = inputs.views | (inputs.unpaired.views if inputs.unpaired else {})
    return {
        "method": method_name,
        "parameters": dict(parameters),
        "chosen": to_json_value(fit.chosen),
        "inputs": {name: view.provenance for name, view in views.items()},
        "n_samples": fit.data.n_samples,
        "time_series": fit.data.is_time_series,
        "notes": [note for dataset in fit.datasets for note in dataset.notes] + fit.notes,
        "versions": dict(get_versions()),
        "format_version": FORMAT_VERSION,
    }


def log_notes(result: xr.DataTree) -> None:
    """Log each note as a warning, so that a direct call never excludes data silently."""
    for note in result.attrs["notes"]:
        logger.warning(note)
