"""The side inputs of a method whose tests allow for the design, and whose fit does not."""

from daskdep.errors import InputError
from daskdep.stats.folds import AUXILIARY_INPUTS, SAMPLE_WEIGHTS, list_main_views
from daskdep.views import AlignedViews, BlockDataset

DESIGN_INPUTS = tuple(spec for spec in AUXILIARY_INPUTS if spec.name != SAMPLE_WEIGHTS)


def get_main_feature_counts(inputs: AlignedViews) -> dict[str, int]:
    return {name: inputs.feature_counts[name] for name in list_main_views(inputs.views)}


def select_main_views(data: BlockDataset) -> BlockDataset:
    """Return `data` without its covariates and groups."""
    if not (names := list_main_views(data.views)):
        raise InputError(f"At least one view is required; got only {', '.join(data.views)}.")
    return data if len(names) == len(data.views) else data.select_views(*names)
