"""Notes for the person at the terminal. They go to standard error, and nothing in them is markup."""

import re
import time

from rich.console import Console
from rich.text import Text

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Without the characters that would drive a terminal."""
    return _CONTROL.sub("", text)


class Notes:
    def __init__(self) -> None:
        self._console = Console(stderr=True, soft_wrap=True)
        self._began = time.monotonic()
        self._last: dict[str, str] = {}

    def say(self, text: str, style: str = "") -> None:
        self._console.print(Text(printable(text), style=style))

    def progress(self, node: str, line: str) -> None:
        """Lines, not a spinner: a download draws its own bar between them."""
        if self._last.get(node) != line:
            self._last[node] = line
            self.say(f"{time.monotonic() - self._began:5.1f} s  {node:<10} {line}", "dim")


def size(nbytes: float) -> str:
    for unit in ("KiB", "MiB"):
        nbytes /= 1024
        if nbytes < 1024:
            return f"{nbytes:.1f} {unit}"
    return f"{nbytes / 1024:.2f} GiB"


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"
