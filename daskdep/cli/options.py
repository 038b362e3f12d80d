"""Options that several commands share."""

import click

TLS_FILE_DESCRIPTIONS = {
    "ca-file": "The CA certificate",
    "cert": "This process's certificate",
    "key": "The certificate's private key",
}

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _configure_tls(context: click.Context, option: click.Parameter, path: str | None) -> None:
    """Set a TLS file in Dask's configuration, which the client, scheduler and workers all read."""
    if path is None:
        return
    import dask

    # Without distributed's defaults, restoring the configuration would delete its whole section.
    import distributed  # noqa: F401

    key = str(option.name).removeprefix("tls_").replace("_", "-")
    roles = [""] if key == "ca-file" else ["client.", "scheduler.", "worker."]
    settings = {f"distributed.comm.tls.{role}{key}": path for role in roles}
    context.with_resource(dask.config.set(settings | {"distributed.comm.require-encryption": True}))


def make_tls_options() -> list[click.Parameter]:
    return [
        click.Option(
            [f"--tls-{key}"],
            type=click.Path(exists=True, dir_okay=False, resolve_path=True),
            callback=_configure_tls,
            expose_value=False,
            help=f"{description}, for a cluster with TLS.",
        )
        for key, description in TLS_FILE_DESCRIPTIONS.items()
    ]


def make_scheduler_options() -> list[click.Parameter]:
    scheduler = click.Option(
        ["--scheduler"],
        metavar="ADDRESS",
        envvar="DASK_SCHEDULER_ADDRESS",
        show_envvar=True,
        help="The scheduler's address, such as tcp://127.0.0.1:8786.",
    )
    return [scheduler, *make_tls_options()]


def make_output_options() -> list[click.Parameter]:
    return [
        click.Option(["--out"], required=True, metavar="OUT", help="The Zarr store to create."),
        click.Option(["--overwrite"], is_flag=True, help="Replace a daskdep result at OUT."),
        click.Option(["--name"], help="The job's name in listings. By default the name of OUT."),
    ]
