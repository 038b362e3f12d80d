"""A progress bar for interactive use, in a terminal or a notebook."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from daskdep_workers.context import get_context
from daskdep_workers.monitor import Monitor, Stage, use_monitor
from daskdep_workers.settings import get_setting

type ProgressUpdater = Callable[[str, float | None], None]
"""Takes a stage's name and its completed fraction, or None if that is unknown."""

BAR_FORMAT = "{percentage:3.0f}% |{bar:30}| {elapsed} {desc}"


def _is_interactive() -> bool:
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
    return hasattr(get_ipython(), "kernel") or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def open_progress_bar() -> Iterator[ProgressUpdater | None]:
    """Yield a function that updates the bar, or None outside a terminal or a notebook."""
    if not _is_interactive():
        yield None
        return
    from tqdm import tqdm

    with tqdm(
        total=1,
        bar_format=BAR_FORMAT,
        delay=get_setting("progress-delay-seconds"),
        leave=False,
        miniters=0,
    ) as bar:

        def update_bar(name: str, fraction: float | None) -> None:
            bar.set_description_str(name, refresh=False)
            bar.update(0 if fraction is None else fraction - bar.n)

        yield update_bar


class _ProgressBarMonitor(Monitor):
    def __init__(self, update_bar: ProgressUpdater) -> None:
        self.update_bar = update_bar

    def report_progress(self, stage: Stage) -> None:
        self.update_bar(stage.name, min(stage.done / max(stage.total, 1), 1))


@contextmanager
def show_progress() -> Iterator[None]:
    """Show the stages of a direct call, unless a monitor is already installed."""
    if get_context().stage is not None:
        yield
        return
    with (
        open_progress_bar() as update_bar,
        use_monitor(_ProgressBarMonitor(update_bar)) if update_bar else nullcontext(),
    ):
        yield
