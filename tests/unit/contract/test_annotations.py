from typing import Annotated, Any, Literal

import pytest
from pydantic import Field

from daskdep.contract import PerView, PositiveInt
from daskdep.contract.signatures import format_annotation, simplify_annotation

type KernelName = Literal["linear", "gaussian"]
type Fraction = Annotated[float, Field(gt=0, le=1)]
type Pair[T] = tuple[T, T]


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (PositiveInt | None, "int | None"),
        (Fraction | Literal["auto"], "float | Literal['auto']"),
        (Literal[KernelName, "precomputed"], "Literal['linear', 'gaussian', 'precomputed']"),
        (PerView[Fraction | None], "float | list[float | None] | dict[str, float | None] | None"),
        (list[Pair[PositiveInt]], "list[tuple[int, int]]"),
    ],
)
def test_aliases_and_constraints_reduce_to_plain_types(annotation, expected):
    assert format_annotation(simplify_annotation(annotation)) == expected


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (PerView[bool], "bool | Sequence[bool] | Mapping[str, bool]"),
        (Pair[int], "Sequence[int]"),
        (list[Any], "Sequence[Any] | SupportsShape"),
    ],
)
def test_abstract_containers(annotation, expected):
    assert format_annotation(simplify_annotation(annotation), abstract_containers=True) == expected
