"""The rules of leases. It does no I/O, and takes the time as an argument."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Literal, get_args

from pdmesh.errors import InvalidRequest, LeaseLost, Overloaded

Outcome = Literal["released", "expired", "cancelled"]
MAX_LEASES = 1 << 17  # also bounds what is remembered of keys, and of leases that have ended


@dataclass(eq=False)
class LeaseRecord:
    """One lease. It is open until it has an outcome, and never opens again."""

    id: str
    key: str | None
    readers: int | None  # None: every rank of the engine that reads it
    deadline: float
    released_by: set[str] = field(default_factory=set)
    outcome: Outcome | None = None
    cause: str = ""  # of a revocation, if the owner did not ask for it


@dataclass
class _KeyNote:
    """The memory of a key that has no open lease: it is spent, or was declined before its offer."""

    until: float
    spent: str = ""  # why its lease ended
    declined_by: dict[str, int] = field(default_factory=dict)  # each reader, and its engine's ranks


class LeaseTable:
    """The open leases of one owner, by id and by key, and the keys that were lately spent or declined."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.open: dict[str, LeaseRecord] = {}
        self.ended: dict[str, int] = dict.fromkeys(get_args(Outcome), 0)
        self._by_key: dict[str, LeaseRecord] = {}
        self._notes: OrderedDict[str, _KeyNote] = OrderedDict()  # oldest first
        self._lost: OrderedDict[str, tuple[float, str]] = OrderedDict()  # by id: until when, and why

    def grant(self, lease: str, *, key: str | None, readers: int | None, now: float) -> LeaseRecord:
        """Open a lease. If its readers have all declined its key already, it ends at once."""
        if key in self._by_key:
            raise InvalidRequest("that key is already on offer")
        if len(self.open) >= MAX_LEASES:
            raise Overloaded(f"{MAX_LEASES} leases are already open")
        record = self.open[lease] = LeaseRecord(lease, key, readers, now + self.seconds)
        if key is not None:
            self._by_key[key] = record
            self._prune_notes(now)
            note = self._notes.pop(key, _KeyNote(now))
            for reader, ranks in note.declined_by.items():
                self.release(record, reader, now, ranks)
        return record

    def find(self, key: str, now: float) -> LeaseRecord | None:
        """The open lease with this key, or None if one may yet come."""
        self._prune_notes(now)
        if key in self._notes and self._notes[key].spent:
            raise LeaseLost(f"the lease with that key has ended: it {self._notes[key].spent}")
        return self._by_key.get(key)

    def why_not_open(self, lease: str) -> LeaseLost:
        """The error for a call on a lease that is not open. Any thread may ask."""
        _, why = self._lost.get(lease, (0, "has lapsed, or was revoked or released"))
        return LeaseLost(f"the lease {why}")

    def renew(self, record: LeaseRecord, budget: float, now: float) -> None:
        """Extend a lease, but not past the end of its reader's time budget."""
        record.deadline = max(record.deadline, now + min(self.seconds, budget))

    def release(self, record: LeaseRecord, reader: str, now: float, ranks: int = 1) -> None:
        record.released_by.add(reader)
        if len(record.released_by) >= (record.readers or ranks):
            self.end(record, "released", now)

    def decline(self, key: str, reader: str, now: float, ranks: int = 1) -> None:
        """Record a release that came before its offer. It counts if that comes within a lease's time."""
        self._prune_notes(now)
        self._notes.setdefault(key, _KeyNote(now + self.seconds)).declined_by[reader] = ranks

    def expire(self, record: LeaseRecord, now: float) -> None:
        if now >= record.deadline:
            self.end(record, "expired", now)

    def end(self, record: LeaseRecord, outcome: Outcome, now: float) -> None:
        if record.outcome:
            return
        record.outcome = outcome
        self.ended[outcome] += 1
        del self.open[record.id]
        why = {"released": "was released", "expired": "has lapsed", "cancelled": "was revoked"}[outcome]
        if record.cause:
            why += f": {record.cause}"
        if outcome != "released":
            self._lost[record.id] = (now + self.seconds, why)
        while self._lost and (len(self._lost) > MAX_LEASES or next(iter(self._lost.values()))[0] <= now):
            self._lost.popitem(last=False)
        if record.key is not None:
            del self._by_key[record.key]
            self._notes[record.key] = _KeyNote(now + self.seconds, spent=why)

    def _prune_notes(self, now: float) -> None:
        while self._notes and (
            len(self._notes) > MAX_LEASES or next(iter(self._notes.values())).until <= now
        ):
            self._notes.popitem(last=False)
