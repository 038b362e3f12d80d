"""The declaration of a method's inputs, and the input options that every method accepts."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, Field, NonNegativeInt

DecimalMark = Literal[".", ","]
Delimiter = Annotated[str, Field(pattern=r"^(.|\\t|tab|space)$")]


@dataclass(frozen=True)
class ViewSpec:
    """One input of a method.

    `kind` selects the encoding of class labels. "numbers" one-hot encodes them. "target" gives
    integer codes, also for a column with few distinct integers. "labels" always gives codes,
    and reads several columns as nested labels, outermost first.
    """

    name: str
    kind: Literal["numbers", "target", "labels"] = "numbers"
    is_optional: bool = False
    is_keyword_only: bool = False
    """For side information such as groups. On the command line it is a flag."""
    is_variadic: bool = False
    """Whether the input is a mapping or list of two or more views."""
    allows_missing_samples: bool = False
    """Whether samples that are missing from this view are kept, as rows of NaN or the code -1."""
    is_paired: bool = True
    """If False, the view has its own samples and is passed as `AlignedViews.unpaired`."""
    is_standardized: bool = True
    """If False, the method gets the raw values and constant features too, as for counts."""
    allows_class_columns: bool = False
    """Whether a table may mix numbers and classes, which become indicator features."""
    allows_missing_values: bool = False
    """Whether the method supports `missing="pairwise"`, with which blocks keep their NaN."""


class InputOptions(BaseModel, frozen=True):
    """How inputs are read. The descriptions appear in the reference and the command-line help."""

    scale: bool = Field(True, description="Standardize each feature to unit variance.")
    sample_dim: int | str | list[int | str | list[str]] | None = Field(
        None,
        description="The name or index of the sample dimension: one, or one per view. By default "
        "a dimension that is named sample or time or holds dates, else the first. A nested list, "
        'such as [["member", "time"]], stacks several dimensions.',
    )
    join: Literal["inner", "position", "outer"] = Field(
        "inner",
        description="Pair samples by label and keep those in every view (inner) or in any view "
        "(outer, if the method supports it), or pair them by position.",
    )
    lag: int = Field(0, description="Pair x at time t with y at time t + lag, in time steps.")
    missing: Literal["error", "drop", "drop_features", "mean", "pairwise"] = Field(
        "error",
        description="How to handle a missing or infinite value: raise an error, drop its sample, "
        "drop its feature, impute the feature's mean, or use the complete samples of each pair of "
        "features (pairwise, if the method supports it).",
    )
    outliers: Literal["clip", "keep", "missing", "error"] = Field(
        "clip",
        description="How to handle gross outliers and missing-value codes such as -999: clip them "
        "to the range of the inliers (codes to their mean), keep them, read them as missing "
        "values, or raise an error.",
    )
    absent_chunks: Literal["error", "fill"] = Field(
        "error",
        description="How to handle absent chunks of a Zarr array: raise an error, or read them as "
        "the fill value.",
    )
    time_series: bool | None = Field(
        None,
        description="Whether the samples may be autocorrelated, so that folds are contiguous and "
        "tests correct for it. By default true for dates and for a dimension named time.",
    )
    target: Literal["auto", "classes", "numbers"] = Field(
        "auto",
        description="Whether a target holds class labels or numbers. By default, integers with at "
        "most 20 distinct values are class labels.",
    )
    index: str | list[str | None] | dict[str, str | None] | None = Field(
        None,
        description="The column of a table that holds the sample labels, several joined by +, or "
        '"none": one value, or one per view. By default it is inferred.',
    )
    transpose: bool | list[str] = Field(
        False,
        description="Read the columns of table files as samples: in all views, or the named ones.",
    )
    decimal: DecimalMark | list[DecimalMark | None] | dict[str, DecimalMark] | None = Field(
        None,
        description="The decimal separator of table files: one, or one per view. By default it is "
        "inferred.",
    )
    encoding: str | list[str] | dict[str, str] = Field(
        "utf-8",
        description="The text encoding of table files that have no byte-order mark: one, or one "
        "per view.",
    )
    delimiter: Delimiter | list[Delimiter | None] | dict[str, Delimiter] | None = Field(
        None,
        description='The delimiter of text files, which is a character, "tab" or "space": one, or '
        "one per view. By default it is inferred.",
    )
    seed: NonNegativeInt = Field(0, description="The seed of all random number generators.")
