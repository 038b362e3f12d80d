"""The `daskdep` command. Its modules import the library on first use, to keep `--help` fast."""

import click

from daskdep.cli import cluster, demo, files, jobs, methods, show, submission
from daskdep.cli.display import escape_control_characters
from daskdep.errors import InputError, JobError


class _JobFailure(click.ClickException):
    exit_code = 1


class _InputFailure(click.ClickException):
    exit_code = 2


class _ErrorReportingGroup(click.Group):
    """Reports expected errors without a traceback: exit code 1 for a job, and 2 for input."""

    def invoke(self, context: click.Context) -> object:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise
        except JobError as error:
            raise _JobFailure(escape_control_characters(error)) from None
        except (InputError, OSError) as error:
            raise _InputFailure(escape_control_characters(error)) from None


@click.group(
    cls=_ErrorReportingGroup,
    commands=[
        submission.run,
        submission.submit,
        submission.transform,
        submission.predict,
        jobs.show_status,
        jobs.wait_for_job,
        jobs.cancel_job,
        jobs.resume_job,
        jobs.list_jobs,
        show.show_result,
        files.ingest_file,
        files.export_result,
        files.write_report,
        methods.list_methods,
        cluster.run_cluster,
        demo.run_demo,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="daskdep")
def main() -> None:
    """Find what paired data sets share. Start with `daskdep demo`."""
