"""Exponential backoff, for everything that retries."""


class Backoff:
    """The delays between retries: `first` seconds, doubling after each failure up to `longest`.

    It reads no clock and never sleeps. Its caller does, with what `next` returns.
    """

    def __init__(self, first: float, longest: float) -> None:
        self._first = first
        self._longest = longest
        self._delay = 0.0

    def next(self, at_least: float = 0.0) -> float:
        """Count a failure, and return the seconds to wait before trying again."""
        self._delay = min(max(2 * self._delay, self._first, at_least), self._longest)
        return self._delay

    def reset(self) -> None:
        """Count a success: the next failure waits `first` seconds again."""
        self._delay = 0.0
