"""A scheduler here and workers as SLURM jobs, over TLS. See docs/deployment.md.

The certificates, the Python environment, inputs and outputs must lie on a shared file system.
"""

import signal
from pathlib import Path

import click
from dask_jobqueue import SLURMCluster
from distributed import Security


@click.command()
@click.argument(
    "tls", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
)
@click.option("--jobs", default=2, help="SLURM jobs to ask for.")
@click.option("--cores", default=16, help="Of each job; each core gets a worker.")
@click.option("--memory", default="64GB", help="Of each job.")
@click.option("--walltime", default="04:00:00")
@click.option("--queue")
@click.option("--host", help="The scheduler's address, as the compute nodes reach it.")
def main(tls, jobs, host, **job):
    """Run a cluster until interrupted. TLS is the directory from make-certificates.sh."""
    files = {
        f"tls_{role}_{part}": str(tls / f"{part}.pem")
        for role in ("scheduler", "worker", "client")
        for part in ("cert", "key")
    }
    with SLURMCluster(
        n_workers=0,
        processes=job["cores"],
        security=Security(require_encryption=True, tls_ca_file=str(tls / "ca.pem"), **files),
        scheduler_options={"host": host, "dashboard_address": "127.0.0.1:8787"},
        worker_extra_args=["--no-dashboard"],
        **job,
    ) as cluster:
        cluster.scale(jobs=jobs)
        print(f"Scheduler: {cluster.scheduler_address}", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
