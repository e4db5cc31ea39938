"""The adapter's figures, in vLLM's log and its /metrics."""

from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from pdmesh.integrations.metrics import TransferMetrics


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
        staged = self.data.get("loaded staged", [])
        if loaded := self.data.get("loaded", []) + staged:
            _, sizes, seconds = zip(*loaded, strict=True)
            figures["loads"] = len(loaded)
            figures["mean load (ms)"] = round(sum(seconds) / len(loaded) * 1e3, 2)
            figures["GB/s"] = round(sum(sizes) / sum(seconds) / 1e9, 2)
        counts = {
            "staged RDMA loads": len(staged),
            "failed loads": len(self.data.get("failed", ())),
            "refused tickets": len(self.data.get("refused", ())),
            "expired leases": self.data.get("ended", []).count("expired"),
        }
        return figures | {name: count for name, count in counts.items() if count}


class AdapterMetrics(KVConnectorPromMetrics):  # type: ignore[misc]
    """The adapter's Prometheus metrics, served in vLLM's /metrics."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._metrics = TransferMetrics(
            "vllm",
            self._labelnames,
            counter=self._counter_cls,
            gauge=self._gauge_cls,
            histogram=self._histogram_cls,
        )
        self._metrics.count("refused", "refused_tickets", "Tickets that were not used.", "reason")
        for labels in self.per_engine_labelvalues.values():
            self._metrics.observe({"leases": [0]}, labels)

    def observe(self, transfer_stats_data: dict[str, list[Any]], engine_idx: int = 0) -> None:
        self._metrics.observe(transfer_stats_data, self.per_engine_labelvalues[engine_idx])
