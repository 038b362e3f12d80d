"""A view with a selection and preprocessing steps, and its JSON form."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskdep.errors import InputError
from daskdep.views.steps.arguments import normalize_steps

type Selection = dict[str, Any]
"""By key: a scalar, a list, or a range as a mapping with some of `RANGE_KEYS`."""

RANGE_KEYS = ("start", "stop", "step")


@dataclass(frozen=True, init=False)
class View:
    """A view with a selection and preprocessing steps, which are applied block by block.

    Parameters
    ----------
    source
        Any view or location.
    sel
        The samples and features to keep. A key is a dimension, a coordinate, a date part such as
        "time.month", or a column of `obs`, `var` or a table. A value is a label, a list of labels,
        or a slice of labels that includes both ends.
    steps
        Applied in order: "anomalies", "detrend", "resample", "normalize_total", "log1p", "clr" and
        "rank". A step with arguments is a one-key mapping, such as ``{"resample": "YS"}``. In
        `transform` and `predict`, the default is the fit's steps, and ``[]`` skips them.
    """

    source: Any
    sel: Selection
    steps: list[Any] | None

    def __init__(
        self,
        source: object,
        sel: Mapping[str, object] | None = None,
        steps: Sequence[str | Mapping[str, object]] | str | None = None,
    ) -> None:
        if isinstance(source, View):
            raise InputError("The source of a View cannot be a View. Combine their sel and steps.")
        if not isinstance(sel, Mapping | None):
            raise InputError(
                f'sel must be a mapping, such as {{"lat": slice(30, -30)}}; got {sel!r}.'
            )
        selection = {str(key): _normalize_value(key, value) for key, value in (sel or {}).items()}
        object.__setattr__(self, "source", source)
        object.__setattr__(self, "sel", selection)
        object.__setattr__(self, "steps", None if steps is None else normalize_steps(steps))

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> View:
        """Return the view that `to_json` describes."""
        if "source" not in fields or fields.keys() - {"source", "sel", "steps"}:
            raise InputError(
                f"A view needs source, and may have sel and steps; got {', '.join(fields)}."
            )
        return cls(**fields)

    def to_json(self) -> dict[str, Any]:
        """Return `source`, and `sel` and `steps` if given. A slice has `start` and `stop`."""
        fields = {"source": self.source, "sel": self.sel or None, "steps": self.steps}
        return {name: value for name, value in fields.items() if value is not None}


def as_view(value: object) -> View:
    return value if isinstance(value, View) else View(value)


def get_source(value: object) -> object:
    return value.source if isinstance(value, View) else value


def _normalize_value(key: object, value: object) -> object:
    """Convert a value of `sel` to JSON."""
    if isinstance(value, slice):
        value = {name: getattr(value, name) for name in RANGE_KEYS}
    if isinstance(value, Mapping):
        if value.keys() - set(RANGE_KEYS):
            raise InputError(f"sel[{key!r}]: a range has start, stop and step; got {dict(value)}.")
        return {name: _normalize_label(key, end) for name, end in value.items() if end is not None}
    if isinstance(value, xr.DataArray) and value.ndim == 1 and value.dims[0] in value.coords:
        value = value.to_series()
    if isinstance(value, pd.Series) and value.dtype == bool:
        value = value.index[value]
    if isinstance(value, set | frozenset):
        value = sorted(value)
    if hasattr(value, "__array__") and not isinstance(value, np.generic):
        value = np.asarray(value)[()]
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [_normalize_label(key, label) for label in value]
    return _normalize_label(key, value)


def _normalize_label(key: object, label: Any) -> object:
    if label is pd.NaT or (isinstance(label, np.datetime64) and np.isnat(label)):
        raise InputError(f"sel[{key!r}] has a missing date.")
    if isinstance(label, np.datetime64):
        return str(label)
    if hasattr(label, "isoformat"):
        return label.isoformat()
    label = label.item() if isinstance(label, np.generic) else label
    if not isinstance(label, str | int | float) or label != label:
        raise InputError(f"sel[{key!r}] takes strings, numbers, booleans or dates; got {label!r}.")
    return label
