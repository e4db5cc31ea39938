"""vLLM's connector interface. vLLM makes one in its scheduler, and one in each worker."""

import logging
import os
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request, RequestStatus

from pdmesh.address import Address
from pdmesh.control.keys import Keys
from pdmesh.integrations.vllm import cache
from pdmesh.integrations.vllm.identity import model_id
from pdmesh.integrations.vllm.metrics import AdapterMetrics, AdapterStats
from pdmesh.integrations.vllm.options import AdapterOptions
from pdmesh.integrations.vllm.plan import StepPlan
from pdmesh.integrations.vllm.scheduler import FIELD, AdapterScheduler, has_flag
from pdmesh.integrations.vllm.worker import AdapterWorker

log = logging.getLogger(__name__)

COMPLETED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


@dataclass
class StepMetadata(KVConnectorMetadata):  # type: ignore[misc]
    """The scheduler's message to the workers for one step."""

    plan: StepPlan
    idle: bool  # no forward pass


@dataclass
class RankAddress(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """A worker's control address, which it reports to the scheduler at start-up."""

    address: str


class PdmeshConnector(KVConnectorBase_V1):  # type: ignore[misc]
    """pdmesh as a vLLM KV connector. Name it in `--kv-transfer-config`; its methods are for vLLM to call."""

    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_with_vllm()
        transfer = self._kv_transfer_config
        self._options = AdapterOptions.read(transfer.kv_connector_extra_config, os.environ)
        cache.check_supported(vllm_config.parallel_config, kv_cache_config.kv_cache_groups)
        (self._group,) = kv_cache_config.kv_cache_groups
        self._worker: AdapterWorker | None = None
        # A drafter's KV for the last few tokens depends on what is sampled after them.
        recomputed = max(1, vllm_config.num_reprefillable_tokens)
        self._scheduler = AdapterScheduler(
            Keys(self._options.secrets), self._group.block_size, recomputed=recomputed
        )
        decodes = role == KVConnectorRole.SCHEDULER and transfer.is_kv_consumer
        if decodes and transfer.kv_load_failure_policy == "fail":
            log.warning('a failed load will fail its request: set "kv_load_failure_policy": "recompute"')

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """Only a preference: it keeps each head's tokens together, for peers of another TP size."""
        model = vllm_config.model_config
        return "LBHNC" if model and not model.use_mla else None

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> KVCacheAccess:
        return KVCacheAccess.REGISTERS

    # In the scheduler

    def set_xfer_handshake_metadata(self, metadata: dict[int, RankAddress]) -> None:
        self._scheduler.addresses = tuple(metadata[rank].address for rank in sorted(metadata))

    def on_new_request(self, request: Request) -> None:
        if self._kv_transfer_config.is_kv_consumer:
            self._scheduler.on_new_request(request)

    def may_load_async(self, request: Request) -> bool:
        return self._scheduler.may_load(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.loadable_tokens(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Request, blocks: Any, num_external_tokens: int) -> None:
        table = blocks.get_block_ids()[0] if num_external_tokens else []
        self._scheduler.on_allocated(request, table, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> StepMetadata:
        return StepMetadata(self._scheduler.take_plan(), idle=not scheduler_output.total_num_scheduled_tokens)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.on_received(connector_output.finished_recving or ())
        self._scheduler.on_sent(connector_output.finished_sending or ())

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        self._scheduler.on_finished(request)
        prefills = self._kv_transfer_config.is_kv_producer and has_flag(request, "do_remote_decode")
        if not prefills or request.status not in COMPLETED:
            return False, None
        held, ticket = self._scheduler.offer(request, block_ids)
        host, port = Address.parse(self._scheduler.addresses[0])
        return held, {
            "do_remote_prefill": ticket is not None,
            "do_remote_decode": False,
            # Routers expect these four. Decode trusts none of them, for a client can write them.
            "remote_engine_id": self._kv_transfer_config.engine_id,
            "remote_block_ids": block_ids,
            "remote_host": host,
            "remote_port": port,
            FIELD: ticket,
        }

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.shutdown()
        config = self._vllm_config
        rank = get_tensor_model_parallel_rank()
        size = config.parallel_config.tensor_parallel_size
        pool = cache.wrap(
            kv_caches,
            self._group,
            kv_heads=config.model_config.get_total_num_kv_heads(),
            tp_size=size,
            tp_rank=rank,
            kernel=self._kernel(),
        )
        self._worker = AdapterWorker(
            pool,
            self._group.block_size,
            model_id=model_id(config.model_config, self._options.model_id),
            **self._options.keywords(config.parallel_config.data_parallel_index * size + rank),
        )
        log.info("rank %d offers KV at %s", rank, self._worker.address)

    def _kernel(self) -> str:
        """The attention backends, with the instruction set by which the CPU's arranges a page."""
        config = self._vllm_config
        layers = [config.compilation_config.static_forward_context[name] for name in self._group.layer_names]
        names = {layer.get_attn_backend().get_name() for layer in layers}
        names |= {layer.isa for layer in layers if hasattr(layer, "isa")}
        return f"backend={'+'.join(sorted(names))} kv_cache_dtype={config.cache_config.cache_dtype}"

    def get_handshake_metadata(self) -> RankAddress | None:
        return RankAddress(self._worker.address) if self._worker else None

    def bind_connector_metadata(self, connector_metadata: StepMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._registered().before_forward(connector_metadata.plan)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        step = self._get_connector_metadata()
        self._registered().start_loads(step.plan)
        if step.idle:
            self._registered().wait_for_loads()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its whole load has ended."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """Decode reads vLLM's own tensors, so nothing is saved."""

    def wait_for_save(self) -> None:
        """See save_kv_layer."""

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        ended = self._registered().take_finished()
        return KVConnectorTransferResults(ended.sent, ended.received, ended.failed)

    def unregister_kv_caches(self) -> None:
        self.shutdown()

    def restore_kv_caches(self) -> None:
        self._registered().open()

    def shutdown(self) -> None:
        if self._worker:
            self._worker.close()

    def _registered(self) -> AdapterWorker:
        assert self._worker, "vLLM registers its KV cache before the first step"
        return self._worker

    # Metrics

    def get_kv_connector_stats(self) -> AdapterStats | None:
        seen = (self._worker or self._scheduler).observations.take()
        return AdapterStats(seen) if seen else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> AdapterStats:
        return AdapterStats({kind: list(values) for kind, values in (data or {}).items()})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: list[str], per_engine_labelvalues: Any
    ) -> AdapterMetrics:
        return AdapterMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)


def _log_with_vllm() -> None:
    """vLLM sets up only its own logger. Unless someone has set up ours, it follows that one."""
    ours, theirs = logging.getLogger("pdmesh"), logging.getLogger("vllm")
    if not ours.hasHandlers():
        ours.handlers = list(theirs.handlers)
        ours.setLevel(theirs.level)
