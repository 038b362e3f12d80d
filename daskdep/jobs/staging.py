"""Copies the views that are not locations into a job's directory, so that it needs no submitter."""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from itertools import product

import dask
import numpy as np
import pandas as pd

from daskdep.contract import MethodCall
from daskdep.results.transform import TransformCall
from daskdep.views import InputOptions, View, ViewSpec
from daskdep.views.features import make_storable_coordinate
from daskdep.views.indexers import Selector
from daskdep.views.input_arrays import open_arrays
from daskdep.views.opening import is_location
from daskdep.views.rechunking import choose_tile_shape
from daskdep.views.sample_axes import find_sample_axes
from daskdep.views.sources import ArraySource
from daskdep.views.sparse import SparseArray
from daskdep.views.steps.arguments import NormalizeTotal, parse_steps
from daskdep.views.table_options import PER_VIEW_OPTIONS, resolve_table_options
from daskdep.views.view import as_view
from daskdep_storage.arrays import LabeledArray, Region, StoredArray, make_absent_chunk_error
from daskdep_storage.readers.missing_chunks import require_written
from daskdep_storage.staged_inputs import StagedArray, StagedInput
from daskdep_workers.execution import Deferred, get_chunk_refs, identity
from daskdep_workers.patterns import map_tasks


@dataclass(frozen=True)
class InputCopy:
    """An opened view that is to be copied."""

    view: StagedArray
    identifier: str
    """A hash of in-memory values. A lazy view may have changed unseen, so it gets a random one."""
    indices: dict[int, np.ndarray]
    """By axis, the entries that the job reads, if not all."""

    def write(self, target: StagedInput) -> None:
        """Write the chunks in tasks, unless an earlier submission has completed the copy."""
        if target.is_complete:
            return
        array, source = self.view.array, ArraySource(self.view.array, 0)
        chunks = tuple(choose_tile_shape(source))
        if array.dtype.kind in "biuf":
            if source.density is None:
                target.create_values(array.shape, chunks, array.dtype)
            calls = [Deferred(target.write_chunk, *chunk) for chunk in self._iter_chunks(chunks)]
            map_tasks(identity, calls, name="copy_input", checkpoint=False)
        elif source.is_stored:
            self = replace(self, view=replace(self.view, array=_read_all(array)))
        target.write_metadata(self.view, chunks, source.density)

    def _iter_chunks(self, chunks: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], object]]:
        array = self.view.array
        grid = [
            np.unique(self.indices[axis] // size).tolist()
            if axis in self.indices
            else range(-(-length // size))
            for axis, (length, size) in enumerate(zip(array.shape, chunks, strict=True))
        ]
        references = {}
        if dask.is_dask_collection(array):
            references = get_chunk_refs(dask.optimize(array.rechunk(chunks, method="tasks"))[0])
        for index in product(*grid):
            spans = zip(index, chunks, array.shape, strict=True)
            region = tuple(slice(i * size, min((i + 1) * size, end)) for i, size, end in spans)
            if references:
                yield index, Deferred(_fill_masked, references[index])
            elif isinstance(array, np.ndarray | SparseArray):
                yield index, (array if isinstance(array, np.ndarray) else array.matrix)[region]
            else:
                yield index, Deferred(_read_region, array, region)


def _fill_masked(values: np.ndarray) -> np.ndarray:
    return np.ma.filled(values, np.nan) if np.ma.is_masked(values) else np.asarray(values)


def _read_region(array: StoredArray, region: Region) -> object:
    values, absent_chunks = array.read_native(region)
    if absent_chunks:
        raise make_absent_chunk_error(absent_chunks[0].name)
    return values


def _read_all(array: StoredArray) -> object:
    return _read_region(array, tuple(slice(0, size) for size in array.shape))


def plan_copies(call: MethodCall | TransformCall) -> dict[str, InputCopy]:
    """Open the views of `call` that are not locations, as a direct call does; by input name."""
    views = {spec: as_view(value) for spec, value in call.views.items()}
    # The label column of a table without an index is found by comparing it with all other views.
    needs_all = any(
        isinstance(view.source, pd.DataFrame) and isinstance(view.source.index, pd.RangeIndex)
        for view in views.values()
    )
    sources = {
        spec: view.source
        for spec, view in views.items()
        if needs_all or not is_location(view.source)
    }
    options = resolve_table_options(call.options, list(views), call.fitted_views)
    arrays = open_arrays(sources, _restrict_options(options, sources), call.fitted_views)
    return {
        spec.name: _plan_copy(call, spec.name, views[spec], arrays[spec.name])
        for spec, source in sources.items()
        if not is_location(source)
    }


def _restrict_options(options: InputOptions, specs: Iterable[ViewSpec]) -> InputOptions:
    """Remove the entries of other views from the options that are given by view."""
    names = {spec.name for spec in specs}
    update: dict[str, object] = {
        option: {name: value[name] for name in names & value.keys()}
        for option in PER_VIEW_OPTIONS
        if isinstance(value := getattr(options, option), dict)
    }
    if isinstance(options.transpose, list):
        update["transpose"] = list(names.intersection(options.transpose))
    return options.model_copy(update=update)


def _plan_copy(
    call: MethodCall | TransformCall, name: str, view: View, array: LabeledArray
) -> InputCopy:
    axis = find_sample_axes({name: array}, None, None)[name] if view.sel else 0
    selector = Selector(name, array, axis).add_annotation_coordinates(view.sel)
    attributes = {field.name: getattr(selector.array, field.name) for field in fields(LabeledArray)}
    coords = selector.array.coords.items()
    attributes["coords"] = {key: make_storable_coordinate(key, values) for key, values in coords}
    staged = StagedArray(**attributes, source_type=type(view.source).__name__)
    if not ArraySource(array.array, axis).is_lazy:
        values = getattr(array.array, "matrix", array.array)
        return InputCopy(
            staged, dask.tokenize.tokenize(values, staged.dims, staged.coords, staged.attrs), {}
        )
    if call.options.absent_chunks == "error":
        require_written(array.array, axis)
    needs_all = any(isinstance(step, NormalizeTotal) for step in parse_steps(view.steps or []))
    is_restricted = all(array.dims) and not needs_all and call.fitted_views is None
    indices = selector.make_indexers(view.sel).indices if is_restricted else {}
    return InputCopy(staged, uuid.uuid4().hex, indices)
