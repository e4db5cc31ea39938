"""What the mesh is suffering, which decides whether a request may be refused or lost."""

from collections import Counter
from contextlib import ExitStack, contextmanager


class Spells:
    """The times during which something holds. They may overlap."""

    def __init__(self):
        self._begun = self._ended = 0

    def __bool__(self):
        return self._begun > self._ended

    @contextmanager
    def spell(self):
        self._begun += 1
        try:
            yield
        finally:
            self._ended += 1

    def watch(self):
        """A function that tells whether it has held at any time since this call."""
        ended = self._ended
        return lambda: self._begun > ended


class Strain:
    """A request may be lost during its router's `outages`, and get 429 only during an `overload`."""

    def __init__(self, daemons):
        self.outages = {daemon: Spells() for daemon in daemons}
        self.overload = Spells()
        self._harms = Counter()
        self._shortage = ExitStack()

    @contextmanager
    def harming(self, victim):
        self._count_harm(victim, 1)
        try:
            yield
        finally:
            self._count_harm(victim, -1)

    def _count_harm(self, victim, change):
        """A role that has at most one sound node left is short of nodes, which counts as overload."""
        self._harms[victim] += change
        sound = Counter(each.role for each in self.outages if not self._harms[each])
        self._shortage.close()
        if min(sound["prefill"], sound["decode"]) <= 1:
            self._shortage.enter_context(self.overload.spell())
