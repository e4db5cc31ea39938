"""The adapter's figures, in vLLM's log and its /metrics."""

from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

SECONDS = [0.001 * 2**power for power in range(16)]


class AdapterStats(KVConnectorStats):  # type: ignore[misc]
    """The adapter's figures for vLLM's log. `data` is what `Observations.take` returned."""

    def reset(self) -> None:
        self.data: dict[str, list[Any]] = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> Self:
        for kind, values in other.data.items():
            self.data.setdefault(kind, []).extend(values)
        return self

    def reduce(self) -> dict[str, int | float]:
        figures: dict[str, int | float] = {}
        if loaded := self.data.get("loaded"):
            _, sizes, seconds = zip(*loaded, strict=True)
            figures["loads"] = len(loaded)
            figures["mean load (ms)"] = round(sum(seconds) / len(loaded) * 1e3, 2)
            figures["GB/s"] = round(sum(sizes) / sum(seconds) / 1e9, 2)
        counts = {
            "failed loads": len(self.data.get("failed", ())),
            "refused tickets": len(self.data.get("refused", ())),
            "expired leases": self.data.get("ended", []).count("expired"),
        }
        return figures | {name: count for name, count in counts.items() if count}


class AdapterMetrics(KVConnectorPromMetrics):  # type: ignore[misc]
    """The adapter's Prometheus metrics, served in vLLM's /metrics."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)

        def metric(kind: Any, name: str, meaning: str, *labels: str, **options: Any) -> Any:
            names = [*self._labelnames, *labels]
            return kind(name=f"vllm:pdmesh_{name}", documentation=meaning, labelnames=names, **options)

        counter, gauge, histogram = self._counter_cls, self._gauge_cls, self._histogram_cls
        self._seconds = metric(histogram, "load_seconds", "A rank's loads.", "transport", buckets=SECONDS)
        self._bytes = metric(counter, "loaded_bytes", "Bytes of KV that arrived.", "transport")
        self._leases = metric(gauge, "leases", "Prompts held for decode.", multiprocess_mode="mostrecent")
        self._counters = {
            "failed": metric(counter, "failed_loads", "A rank's loads that failed.", "error"),
            "refused": metric(counter, "refused_tickets", "Tickets that were not used.", "reason"),
            "ended": metric(counter, "leases_ended", "A rank's leases that ended.", "outcome"),
        }
        for labels in self.per_engine_labelvalues.values():
            self._leases.labels(*labels).set(0)

    def observe(self, transfer_stats_data: dict[str, list[Any]], engine_idx: int = 0) -> None:
        seen, labels = transfer_stats_data, self.per_engine_labelvalues[engine_idx]
        for transport, nbytes, seconds in seen.get("loaded", ()):
            self._seconds.labels(*labels, transport).observe(seconds)
            self._bytes.labels(*labels, transport).inc(nbytes)
        for kind, counter in self._counters.items():
            for label in seen.get(kind, ()):
                counter.labels(*labels, label).inc()
        if leases := seen.get("leases"):
            self._leases.labels(*labels).set(leases[-1])
