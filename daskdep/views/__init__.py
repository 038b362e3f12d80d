"""Opening, alignment, validation and preprocessing of the inputs, for all methods.

`open_views` aligns the inputs by their sample labels, without a pass over the values. It returns
`AlignedViews`, whose `scan` makes one pass and returns a `BlockDataset` of preprocessed row blocks.
"""

from daskdep.views.aligned import AlignedViews
from daskdep.views.assembly import open_views
from daskdep.views.dataset import BlockDataset, RowOutput, ViewMetadata
from daskdep.views.options import InputOptions, ViewSpec
from daskdep.views.rows import RowBlock
from daskdep.views.view import View

__all__ = [
    "AlignedViews",
    "BlockDataset",
    "InputOptions",
    "RowBlock",
    "RowOutput",
    "View",
    "ViewMetadata",
    "ViewSpec",
    "open_views",
]
