"""The command that lists and describes the methods."""

import click

from daskdep.cli.display import print_table, print_text
from daskdep.cli.parameters import to_kebab_case


@click.command("methods")
@click.argument("method", required=False)
@click.option("--reference", is_flag=True, help="Print every parameter and output, as Markdown.")
def list_methods(method: str | None, reference: bool) -> None:
    """List the methods, or describe one."""
    from daskdep.cli.reference import render_method_section, render_reference
    from daskdep.registry import load_all_methods, load_method

    if method:
        print_text(render_method_section(load_method(method)))
    elif reference:
        print_text(render_reference())
    else:
        print_table(
            (to_kebab_case(name), (loaded.__doc__ or "").partition("\n")[0])
            for name, loaded in load_all_methods().items()
        )
