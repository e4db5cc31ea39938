"""What the adapters observe, and the Prometheus metrics that their engines serve of it."""

from collections.abc import Mapping, Sequence
from typing import Any

SECONDS = [0.001 * 2**power for power in range(16)]


class Observations:
    """Observations since the last report, by kind. They cross processes, so they are plain values."""

    def __init__(self) -> None:
        self._seen: dict[str, list[Any]] = {}

    def add(self, kind: str, value: object) -> None:
        self._seen.setdefault(kind, []).append(value)

    def take(self) -> dict[str, list[Any]]:
        seen, self._seen = self._seen, {}
        return seen


class TransferMetrics:
    """The metrics `ENGINE:pdmesh_*`, made with the engine's classes and labelled with its labels first."""

    def __init__(
        self, engine: str, labels: Sequence[str], *, counter: Any, gauge: Any, histogram: Any
    ) -> None:
        self._engine = engine
        self._labels = labels
        self._counter = counter
        self._counters: dict[str, Any] = {}
        route = ("transport", "path")
        self._seconds = self._make(histogram, "load_seconds", "A rank's loads.", *route, buckets=SECONDS)
        self._bytes = self._make(counter, "loaded_bytes", "Bytes of KV that arrived.", *route)
        self._leases = self._make(gauge, "leases", "Prompts held for decode.", multiprocess_mode="mostrecent")
        self.count("failed", "failed_loads", "A rank's loads that failed.", "error")
        self.count("ended", "leases_ended", "A rank's leases that ended.", "outcome")

    def count(self, kind: str, name: str, meaning: str, label: str) -> None:
        """Add a counter of one kind of observation, whose values are its `label`."""
        self._counters[kind] = self._make(self._counter, name, meaning, label)

    def observe(self, seen: Mapping[str, Sequence[Any]], labels: Sequence[object]) -> None:
        """Record what `Observations.take` returned."""
        for kind, path in (("loaded", ""), ("loaded staged", "staged")):
            for transport, nbytes, seconds in seen.get(kind, ()):
                self._seconds.labels(*labels, transport, path).observe(seconds)
                self._bytes.labels(*labels, transport, path).inc(nbytes)
        for kind, counter in self._counters.items():
            for label in seen.get(kind, ()):
                counter.labels(*labels, label).inc()
        if leases := seen.get("leases"):
            self._leases.labels(*labels).set(leases[-1])

    def _make(self, kind: Any, name: str, meaning: str, *labels: str, **options: Any) -> Any:
        names = [*self._labels, *labels]
        return kind(name=f"{self._engine}:pdmesh_{name}", documentation=meaning, labelnames=names, **options)
