from typing import Literal

import click
import pytest
from pydantic import BaseModel

from daskdep.cli.parameters import make_field_options, parse_field_values
from daskdep.contract import NonNegativeFloat, PerView

type Ridge = PerView[NonNegativeFloat | Literal["auto"]]
type OptionalFlag = bool | None


class AliasedParameters(BaseModel):
    ridge: Ridge = "auto"
    sparse: OptionalFlag = None
    grid: tuple[int, int] | None = None
    index: str | None = None


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--ridge 0.1", {"ridge": 0.1}),
        ("--ridge 0.1,auto", {"ridge": [0.1, "auto"]}),
        ("--ridge x=1,y=auto", {"ridge": {"x": 1, "y": "auto"}}),
        ("--sparse", {"sparse": True}),
        ("--sparse false", {"sparse": False}),
        ("--no-sparse", {"sparse": False}),
        ("--grid 3,4", {"grid": [3, 4]}),
        ("--grid none", {"grid": None}),
        ("--index 2020", {"index": "2020"}),
    ],
)
def test_flags_parse_through_type_aliases(arguments, expected):
    fields = AliasedParameters.model_fields
    command = click.Command("test", params=make_field_options(fields, {}))
    context = command.make_context("test", arguments.split())
    assert parse_field_values(fields, context.params) == expected
