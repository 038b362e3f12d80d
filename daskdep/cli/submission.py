"""The commands that start jobs: run, submit, transform and predict."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from daskdep.cli.display import print_text
from daskdep.cli.jobs import run_and_print_summary
from daskdep.cli.options import make_output_options, make_scheduler_options
from daskdep.cli.parameters import (
    InputOptionsCommand,
    make_field_options,
    parse_field_values,
    parse_method_inputs,
    split_inputs,
    to_kebab_case,
)
from daskdep.cli.view_flags import apply_view_flags, make_view_options

if TYPE_CHECKING:
    from daskdep.contract import Method
    from daskdep.jobs.output_lock import JobRequest

TRANSFORM_HELP = {
    "transform": "Apply a stored result to new samples.",
    "predict": "Predict the other view of new samples.",
}


def _make_job_options(*, in_foreground: bool) -> list[click.Parameter]:
    options = [*make_view_options(), *make_output_options(), *make_scheduler_options()]
    if in_foreground:
        help_text = (
            "Without a scheduler, start a local cluster or use threads. By default a cluster for "
            "inputs of 1 GiB or more."
        )
        options.append(click.Option(["--cluster/--no-cluster"], default=None, help=help_text))
    return options


def _start_job(
    method_name: str,
    inputs: Sequence[str],
    keywords: Mapping[str, object],
    option_values: Mapping[str, Any],
    *,
    in_foreground: bool,
) -> None:
    from daskdep.jobs.job import make_request
    from daskdep.jobs.spec import JobSpec
    from daskdep.stats.folds import AUXILIARY_INPUTS

    spec = JobSpec.from_call(method_name, *inputs, **keywords)
    side_inputs = [side_input.name for side_input in AUXILIARY_INPUTS]
    spec = apply_view_flags(spec, side_inputs, option_values["sel"], option_values["steps"])
    request = make_request(
        spec, option_values["out"], option_values["name"], overwrite=option_values["overwrite"]
    )
    scheduler = option_values["scheduler"]
    if in_foreground:
        run_and_print_summary(request, scheduler, use_cluster=option_values["cluster"])
    else:
        _enqueue_and_print([request], scheduler)


def _enqueue_and_print(requests: list[JobRequest], scheduler: str | None) -> None:
    from daskdep.jobs.submission import enqueue_jobs

    url = enqueue_jobs(requests, scheduler)
    for request in requests:
        print_text(request.out)
    print_text(f"Monitor with `daskdep status OUT`, `daskdep wait OUT`, or at {url}", err=True)


def _make_method_command(method: Method, *, in_foreground: bool) -> click.Command:
    import docstring_parser

    fields, docstring = method.model.model_fields, docstring_parser.parse(method.__doc__ or "")
    descriptions = {item.arg_name: item.description or "" for item in docstring.params}
    keyword_inputs = [name for name, spec in method.inputs.items() if spec.is_keyword_only]

    def start_method_job(inputs: tuple[str, ...], **option_values: Any) -> None:
        positional, keywords = parse_method_inputs(method, inputs)
        keywords |= {
            name: option_values[name] for name in keyword_inputs if option_values[name] is not None
        }
        keywords |= parse_field_values(fields, option_values)
        _start_job(method.name, positional, keywords, option_values, in_foreground=in_foreground)

    keyword_input_options = (
        click.Option([f"--{to_kebab_case(name)}"], metavar="LOCATION", help=descriptions.get(name))
        for name in keyword_inputs
    )
    return click.Command(
        to_kebab_case(method.name),
        callback=start_method_job,
        params=[
            click.Argument(["inputs"], nargs=-1, metavar=" ".join(_iter_input_metavars(method))),
            *make_field_options(fields, descriptions),
            *keyword_input_options,
            *_make_job_options(in_foreground=in_foreground),
        ],
        help=f"{docstring.short_description}\n\n{docstring.long_description or ''}",
    )


def _iter_input_metavars(method: Method) -> Iterator[str]:
    for name, spec in method.inputs.items():
        if not spec.is_keyword_only:
            metavar = "INPUT..." if spec.is_variadic else name.upper()
            yield f"[{metavar}]" if spec.is_optional else metavar


def _make_transform_command(operation: str, *, in_foreground: bool) -> click.Command:
    """The view names depend on the result, so unknown options are passed on as arguments."""
    arguments = click.Argument(["arguments"], nargs=-1, required=True, metavar="RESULT INPUT...")
    return InputOptionsCommand(
        operation,
        option_names="daskdep.results.transform:TRANSFORM_OPTIONS",
        callback=partial(_start_transform_job, operation, in_foreground=in_foreground),
        params=[arguments, *_make_job_options(in_foreground=in_foreground)],
        help=f"{TRANSFORM_HELP[operation]}\n\nPass each view as NAME=LOCATION or --NAME LOCATION, "
        "such as x=new.zarr/genes, or pass locations in the order of the fit's views.",
        context_settings={"ignore_unknown_options": True},
    )


def _start_transform_job(
    operation: str,
    *,
    in_foreground: bool,
    arguments: tuple[str, ...],
    input_options: dict[str, object],
    **option_values: Any,
) -> None:
    from daskdep.results.transform import resolve_result

    positional, named = split_inputs(list(_normalize_view_flags(arguments)))
    if not positional:
        raise click.UsageError("The first argument must be the result.")
    result, *locations = positional
    unbound_names = [name for name in resolve_result(result).attrs["inputs"] if name not in named]
    if len(locations) > len(unbound_names):
        raise click.UsageError(f"The result has no remaining view for {locations[-1]}.")
    keywords = {**named, **dict(zip(unbound_names, locations, strict=False)), **input_options}
    _start_job(operation, [result], keywords, option_values, in_foreground=in_foreground)


def _normalize_view_flags(arguments: Sequence[str]) -> Iterator[str]:
    """Rewrite `--NAME LOCATION` and `--NAME=LOCATION` as `NAME=LOCATION`."""
    tokens = iter(arguments)
    for token in tokens:
        takes_next_token = token.startswith("--") and "=" not in token
        yield f"{token[2:]}={next(tokens, '')}" if takes_next_token else token.removeprefix("--")


def _make_job_file_command(file: str) -> click.Command:
    def submit_job_file(scheduler: str | None, overwrite: bool) -> None:
        from daskdep.jobs.job_file import read_requests

        _enqueue_and_print(read_requests(file, overwrite=overwrite), scheduler)

    overwrite = click.Option(["--overwrite"], is_flag=True, help="Replace daskdep results.")
    return click.Command(
        file, callback=submit_job_file, params=[overwrite, *make_scheduler_options()]
    )


class _MethodGroup(click.Group):
    """A group with a subcommand for each method, built from its signature on first use."""

    def __init__(self, name: str, help_text: str, *, in_foreground: bool) -> None:
        metavar = "METHOD INPUT... --out OUT [OPTIONS]"
        super().__init__(name, help=help_text, subcommand_metavar=metavar)
        self.in_foreground = in_foreground

    def list_commands(self, context: click.Context) -> list[str]:
        from daskdep.registry import METHOD_MODULES

        return sorted(map(to_kebab_case, METHOD_MODULES))

    def get_command(self, context: click.Context, name: str) -> click.Command:
        from daskdep.registry import load_method

        if name in TRANSFORM_HELP:
            return _make_transform_command(name, in_foreground=self.in_foreground)
        if name.endswith(".toml") and not self.in_foreground:
            return _make_job_file_command(name)
        return _make_method_command(load_method(name), in_foreground=self.in_foreground)


run = _MethodGroup(
    "run",
    "Run a method now and store its result.\n\n`daskdep run METHOD --help` lists its parameters.",
    in_foreground=True,
)
submit = _MethodGroup(
    "submit",
    "Queue a job on a cluster, and return.\n\n`daskdep submit FILE.toml` queues a file of jobs.",
    in_foreground=False,
)
transform = _make_transform_command("transform", in_foreground=True)
predict = _make_transform_command("predict", in_foreground=True)
