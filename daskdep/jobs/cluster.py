"""Starts a scheduler and workers on this machine."""

import ipaddress
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import dask
from distributed import LocalCluster, Security
from distributed.comm import CommClosedError

from daskdep.errors import InputError
from daskdep.jobs.dashboard import JobsPage
from daskdep_workers.allocator import ALLOCATOR_ENVIRONMENT
from daskdep_workers.context import get_local_resources

LOOPBACK = "127.0.0.1"
DASHBOARD_PORT = 8787


_BLAS_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@contextmanager
def start_local_cluster(
    *,
    workers: int | None = None,
    threads: int = 1,
    memory_limit: str | None = None,
    host: str = LOOPBACK,
    port: int = 0,
    dashboard_port: int | None = None,
) -> Iterator[LocalCluster]:
    """Start a cluster, by default of one single-threaded worker for each core.

    It uses TLS if Dask is configured for it. The dashboard has no TLS and no login, so it stays
    on loopback wherever the scheduler listens.
    """
    security: Any = Security()
    has_tls = bool(security.tls_ca_file and security.tls_scheduler_cert)
    if not (has_tls or _is_loopback(host)):
        raise InputError(
            "Anyone who can connect to a Dask scheduler can run code on it, so listening on "
            f"{host} needs TLS: pass --tls-ca-file, --tls-cert and --tls-key."
        )
    resources = get_local_resources()
    workers = workers or max(resources.threads // threads, 1)
    blas = dict.fromkeys(_BLAS_VARIABLES, max(resources.threads // (workers * threads), 1))
    environment = (
        dask.config.get("distributed.nanny.pre-spawn-environ") | ALLOCATOR_ENVIRONMENT | blas
    )
    if dashboard_port is None:
        dashboard_port = DASHBOARD_PORT if _is_port_free(DASHBOARD_PORT) else 0
    with dask.config.set({"distributed.nanny.pre-spawn-environ": environment}):
        try:
            cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=threads,
                memory_limit=memory_limit or resources.memory // workers,
                host=host,
                scheduler_port=port,
                dashboard_address=f"{LOOPBACK}:{dashboard_port}",
                worker_dashboard_address=None if _is_loopback(host) else f"{LOOPBACK}:0",
                protocol="tls://" if has_tls else "tcp://",
                security=security,
                scheduler_kwargs={"plugins": [JobsPage()]},
                silence_logs=logging.ERROR,
            )
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(f"Cannot start a cluster on {host}:{port}: {error}") from error
        try:
            yield cluster
        finally:
            # With TLS, Dask's `retire_workers` call can fail on a closed connection at shutdown.
            with suppress(CommClosedError):
                cluster.close()


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _is_port_free(port: int) -> bool:
    with suppress(OSError), socket.create_server((LOOPBACK, port)):
        return True
    return False
