"""Progress on standard error, drawn only when it moves, so that it takes no time from a measurement."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

BAR_SECONDS = 0.2
LINE_SECONDS = 30.0


@contextlib.contextmanager
def progress_bar(label: str, total: int | None) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, and a line now and then in a log."""
    console = Console(stderr=True)
    last_drawn = time.monotonic()
    done = 0
    live = console.is_terminal
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, auto_refresh=False, transient=True, disable=not live) as bar:
        task = bar.add_task(label, total=total)

        def advance() -> None:
            nonlocal last_drawn, done
            done += 1
            if time.monotonic() - last_drawn < (BAR_SECONDS if live else LINE_SECONDS):
                return
            last_drawn = time.monotonic()
            if live:
                bar.update(task, completed=done, refresh=True)
            else:
                console.out(f"{label}: {done:,}" + (f" of {total:,}" if total else ""))

        yield advance
