"""Access to a view's values in their original units."""

from dataclasses import replace

import numpy as np

from daskdep.views import ViewMetadata


def disable_standardization(view: ViewMetadata) -> ViewMetadata:
    """Return metadata whose `make_preprocessor` neither centers nor scales."""
    return replace(view, is_standardized=False, input_scales=np.ones(view.features.size))
