"""Prints text, tables, JSON and progress, with control characters in user data escaped."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from daskdep.jobs.status import JobStatus

CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
"""The C0 and C1 control characters, except newline."""


def escape_control_characters(value: object) -> str:
    """Return `str(value)` with backslash escapes for characters that a terminal would interpret."""
    return CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], str(value))


def print_text(text: object, *, err: bool = False) -> None:
    click.echo(escape_control_characters(text), err=err)


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[escape_control_characters(cell).replace("\n", " ") for cell in row] for row in rows]
    column_widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, column_widths)).rstrip())


def print_json(value: object) -> None:
    """Print strict JSON, with null for NaN and infinity."""
    click.echo(json.dumps(_replace_non_finite(value), default=str))


def _replace_non_finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def format_duration(seconds: float) -> str:
    from dask.utils import format_time

    return format_time(seconds)


def format_stage(status: JobStatus) -> str:
    """Return the stage and its progress, such as "moments 40%, 12.00 s left"."""
    if status.state != "running":
        return status.stage or ""
    remaining = f", {format_duration(status.seconds_left)} left" if status.seconds_left else ""
    return f"{status.stage} {status.progress:.0%}{remaining}"


@contextmanager
def open_status_display() -> Iterator[Callable[[JobStatus], None]]:
    """Yield a callback that shows a job's status as a progress bar, if stderr is a terminal."""
    from daskdep.progress import open_progress_bar

    with open_progress_bar() as update_bar:

        def display_status(status: JobStatus) -> None:
            if update_bar is not None:
                description = escape_control_characters(format_stage(status) or status.state)
                update_bar(description, status.progress or 0)

        yield display_status
