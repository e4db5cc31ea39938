"""The rules of leases. It does no I/O, and takes the time as an argument."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Literal, get_args

from pdmesh.connector.owner.departures import Departure, all_have_left
from pdmesh.connector.ranks import Layouts
from pdmesh.errors import InvalidRequest, LeaseLost, Overloaded

Outcome = Literal["released", "expired", "cancelled"]
MAX_LEASES = 1 << 17  # also bounds what is remembered of keys, and of leases that have ended
MAX_CONFIRMED = 4096


@dataclass(eq=False)
class LeaseRecord:
    """One lease. It is open until it has an outcome, and never opens again."""

    id: str
    key: str | None
    readers: int | None  # None: the ranks that will come to it
    deadline: float
    # Readers go by their epochs.
    departures: dict[str, Departure] = field(default_factory=dict)
    arrived: set[str] = field(default_factory=set)
    confirmed: set[str] = field(default_factory=set)
    declined: set[str] = field(default_factory=set)
    outcome: Outcome | None = None
    cause: str = ""  # of a revocation, if the owner did not ask for it


@dataclass
class _KeyNote:
    """The memory of a key that has no open lease: it is spent, or was released before its offer."""

    until: float
    spent: str = ""  # why its lease ended
    departures: dict[str, Departure] = field(default_factory=dict)


class LeaseTable:
    """The open leases of one owner, by id and by key, and the keys that were lately spent or declined."""

    def __init__(self, seconds: float, layouts: Layouts) -> None:
        self.seconds = seconds
        self._layouts = layouts
        self.open: dict[str, LeaseRecord] = {}
        self.ended: dict[str, int] = dict.fromkeys(get_args(Outcome), 0)
        self._by_key: dict[str, LeaseRecord] = {}
        self._notes: OrderedDict[str, _KeyNote] = OrderedDict()  # oldest first
        self._lost: OrderedDict[str, tuple[float, str]] = OrderedDict()  # by id: until when, and why
        self._confirmed: OrderedDict[tuple[str, str, str], None] = OrderedDict()  # the latest loads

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
            for reader, departure in note.departures.items():
                self.release(record, reader, departure, now)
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

    def release(self, record: LeaseRecord, reader: str, departure: Departure, now: float) -> None:
        """Count a reader's release. A reader that has read is not one that declined, whatever else it did."""
        if departure.reason == "read":
            record.confirmed.add(reader)
            record.declined.discard(reader)
        if departure.reason in ("read", "unneeded"):
            record.arrived.add(reader)
        elif reader not in record.departures:
            record.declined.add(reader)
        record.departures[reader] = departure
        if record.readers is None:
            over = all_have_left(self._layouts, record.departures.values())
        else:
            over = len(record.departures) >= record.readers
        if over:
            self.end(record, "released", now)

    def note_confirmed(self, lease: str, reader: str, load: str) -> None:
        """Remember a load that was confirmed. If the answer is lost it asks again, and reads nothing more."""
        self._confirmed[lease, reader, load] = None
        if len(self._confirmed) > MAX_CONFIRMED:
            self._confirmed.popitem(last=False)

    def was_confirmed(self, lease: str, reader: str, load: str) -> bool:
        return (lease, reader, load) in self._confirmed

    def release_early(self, key: str, reader: str, departure: Departure, now: float) -> None:
        """Record a release that came before its offer. It counts if that comes within a lease's time."""
        self._prune_notes(now)
        self._notes.setdefault(key, _KeyNote(now + self.seconds)).departures.setdefault(reader, departure)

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
