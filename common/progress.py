"""Progress bars go to standard error, which leaves standard output to results."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

Report = Callable[[float, float], None]
"""Takes the work done so far and the work in all."""

_QUIET_SECONDS = 0.5
console = Console(stderr=True, markup=False, highlight=False)


@contextmanager
def progress(description: str, *, only_if_slow: bool = False) -> Iterator[Report]:
    """Show a bar, which pulses until the first report. A log file gets only its last state."""
    bar = Progress(
        TextColumn("{task.description:<24}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=console,
        auto_refresh=console.is_terminal,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not logging.getLogger(__name__).isEnabledFor(logging.INFO),
    )
    task = bar.add_task(description, total=None)
    started = time.monotonic()

    def report(done: float, total: float) -> None:
        bar.update(task, completed=done, total=total)
        if time.monotonic() - started > _QUIET_SECONDS:
            bar.start()

    if not only_if_slow:
        bar.start()
    try:
        yield report
        bar.update(task, completed=1, total=1)
    finally:
        if bar.live.is_started:
            bar.stop()
