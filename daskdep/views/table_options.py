"""Resolves the input options for tables, which may have one value for each view."""

from collections.abc import Collection, Sequence

from daskdep.errors import InputError
from daskdep.views.options import InputOptions, ViewSpec

PER_VIEW_OPTIONS = ("index", "decimal", "encoding", "delimiter")


def resolve_table_options(
    options: InputOptions, specs: Sequence[ViewSpec], fitted_names: Collection[str] | None
) -> InputOptions:
    """Replace each list of values by a mapping, and check the names of the views.

    A list may omit the keyword inputs. For new data it follows the views of the fit.
    """
    names = [spec.name for spec in specs] if fitted_names is None else list(fitted_names)
    min_count = 2 if fitted_names else sum(not spec.is_keyword_only for spec in specs)
    mappings = {}
    for option in ("transpose", *PER_VIEW_OPTIONS):
        value = getattr(options, option)
        if isinstance(value, list) and option != "transpose":
            order = [spec.name for spec in specs] if len(value) == len(specs) == 1 else names
            if not (min_count <= len(value) <= len(names) or len(value) == len(specs)):
                raise InputError(
                    f"{option} needs one value, or one for each of {', '.join(names)}; got {value}."
                )
            mappings[option] = dict(zip(order, value, strict=False))
        elif isinstance(value, list | dict) and set(value) - set(names):
            raise InputError(f"{option} takes names of views ({', '.join(names)}); got {value}.")
    return options.model_copy(update=mappings)


def get_view_option(options: InputOptions, option: str, name: str) -> str | None:
    """Return the value of one of the `PER_VIEW_OPTIONS` for the view `name`."""
    value = getattr(options, option)
    return value.get(name) if isinstance(value, dict) else value
