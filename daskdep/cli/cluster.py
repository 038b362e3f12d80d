"""The command that runs a cluster on this machine."""

import signal
import threading
from typing import Any

import click

from daskdep.cli.display import print_text
from daskdep.cli.jobs import print_dashboard_links
from daskdep.cli.options import make_tls_options

PORT_RANGE = click.IntRange(0, 65535)


@click.command("cluster", params=make_tls_options())
@click.option(
    "--workers", type=click.IntRange(min=1), help="Worker processes. By default one per core."
)
@click.option("--threads", type=click.IntRange(min=1), default=1, help="Threads per worker.")
@click.option(
    "--memory-limit", help="Memory per worker, such as 4GB. By default the total, divided equally."
)
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. Any but loopback requires TLS.",
)
@click.option("--port", type=PORT_RANGE, default=8786, show_default=True, help="Scheduler port.")
@click.option(
    "--dashboard-port",
    type=PORT_RANGE,
    help="Dashboard port, on loopback. By default 8787, if it is free.",
)
def run_cluster(**settings: Any) -> None:
    """Run a scheduler and workers until interrupted."""
    from daskdep.jobs.cluster import start_local_cluster

    stop_requested = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_requested.set())
    with start_local_cluster(**settings) as cluster:
        print_text(f"Scheduler: {cluster.scheduler_address}")
        print_dashboard_links(cluster)
        while not stop_requested.wait(1):
            pass
