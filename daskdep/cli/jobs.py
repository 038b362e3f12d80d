"""The commands that manage existing jobs: status, wait, cancel, resume and jobs."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from daskdep.cli.display import (
    format_duration,
    format_stage,
    open_status_display,
    print_json,
    print_table,
    print_text,
)
from daskdep.cli.options import json_option, make_scheduler_options
from daskdep.cli.show import print_summary
from daskdep.errors import InputError, JobError

if TYPE_CHECKING:
    from distributed import Client, LocalCluster

    from daskdep.jobs.job import Job
    from daskdep.jobs.output_lock import JobRequest
    from daskdep.jobs.status import JobStatus

CANCEL_TIMEOUT_SECONDS = 30
MAX_FOREGROUND_RUNS = 2
"""A job whose driver was killed appears to be running until it is declared lost."""


def _open_job(out: str) -> Job:
    from daskdep.jobs.job import Job

    return Job(out)


def run_and_print_summary(
    request: JobRequest, scheduler: str | None, *, use_cluster: bool | None
) -> None:
    """Run a job in the foreground, or wait for it if it is running, and print its summary."""
    from daskdep.jobs.submission import run_in_foreground

    job = _open_job(request.out)
    with open_status_display() as display_status:
        for _ in range(MAX_FOREGROUND_RUNS):
            run_in_foreground(
                request,
                scheduler,
                use_cluster=use_cluster,
                on_status=display_status,
                on_cluster=print_dashboard_links,
            )
            if (status := job.wait(observe=display_status)).state != "lost":
                break
    if job.has_input_error():
        raise InputError(status.error)
    print_summary(job.result(), job.out)


def print_dashboard_links(cluster: Client | LocalCluster) -> None:
    from daskdep.jobs.dashboard import get_jobs_page_url

    link = cluster.dashboard_link
    print_text(f"Dashboard: {link}  Jobs: {get_jobs_page_url(link)}", err=True)


def _print_status(status: JobStatus) -> None:
    fields = {
        "state": status.state,
        "job": f"{status.name} ({status.method})",
        "output": status.out,
        "stage": format_stage(status),
        "time": format_duration(status.seconds),
        "cause": status.error,
    }
    print_table((name, value) for name, value in fields.items() if value)


@click.command("status")
@click.argument("out")
@json_option
@click.option("--log", is_flag=True, help="Print the job's log instead.")
def show_status(out: str, as_json: bool, log: bool) -> None:
    """Show a job's state, progress and cause of failure."""
    job = _open_job(out)
    status = job.status()
    if log:
        print_text(job.log().rstrip())
    elif as_json:
        print_json(asdict(status))
    else:
        _print_status(status)


@click.command("wait")
@click.argument("out")
@click.option("--timeout", type=click.FloatRange(min=0), help="The maximum wait, in seconds.")
def wait_for_job(out: str, timeout: float | None) -> None:
    """Wait for a job; the exit code is 0 only if it is done."""
    with open_status_display() as display_status:
        try:
            status = _open_job(out).wait(timeout, display_status)
        except TimeoutError as error:
            raise JobError(str(error)) from None
    status.require_done()
    _print_status(status)


@click.command("cancel")
@click.argument("out")
def cancel_job(out: str) -> None:
    """Stop a job. It keeps its checkpoints for `resume`."""
    job = _open_job(out)
    job.cancel()
    try:
        _print_status(job.wait(CANCEL_TIMEOUT_SECONDS))
    except TimeoutError:
        print_text("The job will stop when its current step ends.")


@click.command("resume", params=make_scheduler_options())
@click.argument("out")
def resume_job(out: str, scheduler: str | None) -> None:
    """Resume a failed, cancelled or lost job.

    It is queued on the scheduler if one is given, and otherwise runs in the foreground.
    """
    job = _open_job(out)
    if scheduler:
        _print_status(job.resume(scheduler).status())
    else:
        run_and_print_summary(job.make_resume_request(), None, use_cluster=None)


@click.command("jobs")
@click.argument("directory", default=".")
@json_option
def list_jobs(directory: str, as_json: bool) -> None:
    """List the jobs in a directory."""
    from daskdep.jobs.job import find_jobs

    statuses = []
    for job in find_jobs(directory):
        try:
            statuses.append(job.status())
        except InputError as error:
            print_text(error, err=True)
    if as_json:
        print_json([asdict(status) for status in statuses])
    else:
        header = ("job", "method", "state", "stage", "time", "output")
        print_table([header, *map(_format_job_row, statuses)])


def _format_job_row(status: JobStatus) -> tuple[object, ...]:
    duration = format_duration(status.seconds)
    return status.name, status.method, status.state, format_stage(status), duration, status.out
