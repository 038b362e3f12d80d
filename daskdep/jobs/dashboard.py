"""The read-only Jobs page of the Dask dashboard."""

import math
import time
from collections.abc import Sequence
from importlib.resources import files
from typing import Any
from urllib.parse import urljoin

from distributed import Scheduler, SchedulerPlugin
from tornado.template import Template
from tornado.web import RequestHandler

from daskdep.jobs.driver_task import EVENT_TOPIC
from daskdep.jobs.status import JobStatus, get_heartbeat_timeout

PAGE_NAME = "jobs"
MAX_LISTED_JOBS = 1000
TRACE_WIDTH = 140
TRACE_HEIGHT = 28


class JobsPage(SchedulerPlugin):
    """Keeps the latest status event of each job. It needs no access to the stores."""

    name = "daskdep-jobs"
    idempotent = True

    def __init__(self) -> None:
        self.jobs: dict[str, tuple[JobStatus, float]] = {}

    async def start(self, scheduler: Scheduler) -> None:
        route = f".*/{PAGE_NAME}"  # The dashboard may be served under a prefix.
        scheduler.http_application.add_handlers(".*", [(route, _JobsPageHandler, {"page": self})])

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == EVENT_TOPIC:
            status = JobStatus(**{key: msg[key] for key in JobStatus.__dataclass_fields__})
            self.jobs[status.out] = status, time.monotonic()
            if len(self.jobs) > MAX_LISTED_JOBS:
                del self.jobs[min(self.jobs, key=lambda out: self.jobs[out][1])]

    def render_html(self) -> bytes:
        """Render the page, with the newest job first. The template escapes all text."""
        template = Template(files(__package__).joinpath("jobs.html").read_text(encoding="utf-8"))
        rows = [
            (_get_state(status, event_time), status)
            for status, event_time in reversed(self.jobs.values())
        ]
        return template.generate(
            rows=rows, points=_format_svg_points, width=TRACE_WIDTH, height=TRACE_HEIGHT
        )


def get_jobs_page_url(dashboard_link: str) -> str:
    return urljoin(dashboard_link, PAGE_NAME)


class _JobsPageHandler(RequestHandler):
    def initialize(self, page: JobsPage) -> None:
        self.page = page

    def get(self) -> None:
        self.set_header("Content-Security-Policy", "default-src 'none'; style-src 'unsafe-inline'")
        self.write(self.page.render_html())


def _get_state(status: JobStatus, event_time: float) -> str:
    timeout = get_heartbeat_timeout(has_driver=bool(status.stage))
    return "lost" if status.is_active and time.monotonic() - event_time > timeout else status.state


def _format_svg_points(trace: Sequence[float]) -> str:
    """Format a trace as the points of an SVG polyline."""
    values = [value for value in trace if math.isfinite(value)]
    if len(values) < 2:
        return ""
    step, value_range = TRACE_WIDTH / (len(values) - 1), (max(values) - min(values)) or 1
    heights = (1 + (TRACE_HEIGHT - 2) * (max(values) - value) / value_range for value in values)
    return " ".join(f"{index * step:.1f},{height:.1f}" for index, height in enumerate(heights))
