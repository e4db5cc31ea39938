"""Virtual time, and generators that wait in it."""

import heapq
import itertools
import math
from collections.abc import Callable, Generator
from typing import TypeVar

from pdmesh.errors import Timeout

T = TypeVar("T")
Waits = Generator[None, None, T]


class Clock:
    """An event queue in virtual time. Ties run in the order of scheduling, so a plan is repeatable."""

    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()

    def at(self, when: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._due, (when, next(self._order), action))

    def run(self, until: float = math.inf) -> None:
        due = self._due
        while due and due[0][0] <= until:
            self.now, _, action = heapq.heappop(due)
            action()
        self.now = until


class Task:
    """A generator that yields whenever it waits. It may be woken for no reason, and then looks again."""

    def __init__(self, clock: Clock, work: Callable[["Task"], Waits[None]]) -> None:
        self._clock = clock
        self._work = work(self)

    def resume(self) -> None:
        next(self._work, None)

    def wake(self) -> None:
        self._clock.at(self._clock.now, self.resume)

    def until(self, condition: Callable[[], object], deadline: float = math.inf) -> Waits[None]:
        """Wait for the condition, or raise Timeout. Whoever makes it true must wake the task."""
        if deadline < math.inf and not condition():
            self._clock.at(deadline, self.resume)
        while not condition():
            if self._clock.now >= deadline:
                raise Timeout("the time budget ran out")
            yield

    def sleep(self, until: float) -> Waits[None]:
        if self._clock.now < until:
            self._clock.at(until, self.resume)
        while self._clock.now < until:
            yield
