"""Messages for the person at the terminal. They go to standard error, and nothing in them is markup."""

import logging
import re
import time

from rich.console import Console
from rich.text import Text

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Remove the characters that would drive a terminal."""
    return _CONTROL.sub("", text)


class Reporter:
    """A printer of status and progress lines on standard error.

    With `logged` they become log records, whatever the log's level, so that every line can be JSON.
    """

    def __init__(self, *, logged: bool = False) -> None:
        self._log = logging.getLogger("pdmesh.notes") if logged else None
        if self._log:
            self._log.setLevel(logging.INFO)
        self._console = Console(stderr=True, soft_wrap=True)
        self._began = time.monotonic()
        self._last: dict[str, str] = {}

    def say(self, text: str, style: str = "") -> None:
        if self._log:
            self._log.info("%s", text)
        else:
            self._console.print(Text(printable(text), style=style))

    def progress(self, node: str, line: str) -> None:
        """Print a node's progress, unless it repeats. Lines, unlike a spinner, leave room for a download's
        bar.
        """
        if self._last.get(node) == line:
            return
        self._last[node] = line
        if self._log:
            self._log.info("%s", line, extra={"node": node})
        else:
            self.say(f"{time.monotonic() - self._began:5.1f} s  {node:<10} {line}", "dim")


def size(nbytes: float) -> str:
    for unit in ("KiB", "MiB"):
        nbytes /= 1024
        if nbytes < 1024:
            return f"{nbytes:.1f} {unit}"
    return f"{nbytes / 1024:.2f} GiB"


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"
