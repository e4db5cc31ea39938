"""vLLM's connector interface. vLLM makes one in its scheduler, and one in each worker."""

import functools
import logging
import os
from dataclasses import dataclass
from typing import Any, Self

import torch
import vllm
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request, RequestStatus

from pdmesh import KVLayout
from pdmesh.address import Address
from pdmesh.control.keys import Keys
from pdmesh.integrations.identity import release_of
from pdmesh.integrations.metrics import Observations
from pdmesh.integrations.options import AdapterOptions
from pdmesh.integrations.vllm import supported
from pdmesh.integrations.vllm.decode import DecodeScheduler
from pdmesh.integrations.vllm.identity import drafter_id, kv_facts, model_id
from pdmesh.integrations.vllm.metrics import AdapterMetrics, AdapterStats
from pdmesh.integrations.vllm.options import EXTRA_CONFIG
from pdmesh.integrations.vllm.plan import DecodePlan, PrefillPlan
from pdmesh.integrations.vllm.pools import CacheLayer, RankCache
from pdmesh.integrations.vllm.prefill import PrefillScheduler, cut_prompt
from pdmesh.integrations.vllm.rooms.card import ROOM
from pdmesh.integrations.vllm.rooms.offers import RoomScheduler
from pdmesh.integrations.vllm.rooms.report import RankResult
from pdmesh.integrations.vllm.tables import NULL_BLOCK, TableRule, can_rewind
from pdmesh.integrations.vllm.ticket import FIELD, parameter
from pdmesh.integrations.vllm.worker import AdapterWorker

log = logging.getLogger(__name__)

COMPLETED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
DESCRIBE = "pdmesh_describe"  # of kv_transfer_params


@dataclass
class StepMetadata(KVConnectorMetadata):  # type: ignore[misc]
    """The scheduler's message to the workers for one step."""

    prefill: PrefillPlan
    decode: DecodePlan
    idle: bool  # no forward pass


@dataclass
class StepNews(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """The workers' message to the scheduler, beside vLLM's own sets of finished transfers."""

    results: list[RankResult]
    ended: list[str]  # the keys of rooms' leases, once for each worker

    def aggregate(self, other: Self) -> Self:
        return type(self)(self.results + other.results, self.ended + other.ended)


@dataclass
class RankHandshake(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """A worker's control address and what it holds, which it reports to the scheduler at start-up."""

    address: str
    identity: str
    layouts: dict[str, KVLayout]


class PdmeshConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """pdmesh as a vLLM KV connector. Name it in `--kv-transfer-config`; its methods are for vLLM to call."""

    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_with_vllm()
        transfer = self._kv_transfer_config
        self._options = AdapterOptions.read(EXTRA_CONFIG, transfer.kv_connector_extra_config, os.environ)
        supported.check_supported(vllm_config.parallel_config, kv_cache_config.kv_cache_groups)
        self._rules = [TableRule.of(group) for group in kv_cache_config.kv_cache_groups]
        self._worker: AdapterWorker | None = None
        self._observations = Observations()
        self._handshake: RankHandshake | None = None
        self._kv_facts: dict[str, str] = {}
        self._keys = keys = Keys(self._options.secrets)
        # A drafter's KV for the last few tokens depends on what is sampled after them.
        recomputed = max(1, vllm_config.num_reprefillable_tokens)
        rooms = RoomScheduler(
            self._rules, lambda: self._kv_cache_manager, unsettled=vllm_config.num_reprefillable_tokens
        )
        self._prefill = PrefillScheduler(keys, self._rules, self._observations, rooms, recomputed=recomputed)
        self._decode = DecodeScheduler(
            keys,
            self._rules,
            self._observations,
            recomputed=recomputed,
            steps_in_flight=vllm_config.max_concurrent_batches,
            consumer=transfer.is_kv_consumer,
        )
        if role == KVConnectorRole.SCHEDULER:
            for warning in supported.warnings(vllm_config, vllm.__version__):
                log.warning("%s", warning)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """Only a preference: it keeps each head's tokens together, for peers of another TP size."""
        model = vllm_config.model_config
        return "LBHNC" if model and not model.use_mla else None

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> KVCacheAccess:
        """ipc cannot share vLLM's extensible cache, which LEGACY_IPC forbids outright.

        EXPORTS_FABRIC only turns it off by default, where there is no IMEX channel: a user can still ask.
        """
        extra = kv_transfer_config.kv_connector_extra_config
        transfer = AdapterOptions.read(EXTRA_CONFIG, extra, os.environ).transfer
        if transfer.transport == "ipc":
            return KVCacheAccess.LEGACY_IPC
        if transfer.transport == "auto" and not transfer.force_staging:
            return KVCacheAccess.REGISTERS | KVCacheAccess.EXPORTS_FABRIC
        return KVCacheAccess.REGISTERS

    # In the scheduler

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], RankHandshake]) -> None:
        self._prefill.addresses = tuple(metadata[rank].address for rank in sorted(metadata))
        layouts = {name: layout for rank in metadata.values() for name, layout in rank.layouts.items()}
        self._kv_facts = kv_facts(metadata[min(metadata)].identity, layouts)

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        """A load brings the state, so full attention's hit may be longer than the state's.

        No other hit may be shorter: vLLM would take a block in which it ends for a whole one. Groups of full
        attention have the same hit only if they are alike, for then vLLM looks them up together.
        """
        groups = zip(self._kv_cache_config.kv_cache_groups, self._rules, strict=True)
        lookups = {(group.manager_config, group.block_size) for group, rule in groups if rule.kind == "full"}
        return len(lookups) == 1 and all(rule.kind in ("full", "state", "ring") for rule in self._rules)

    def on_new_request(self, request: Request) -> None:
        if parameter(request, DESCRIBE):
            return
        self._decode.on_new_request(request)  # first, for it must hash the prompt before that is cut
        if self._kv_transfer_config.is_kv_producer:
            cut = functools.partial(
                cut_prompt,
                hash_block_size=self._kv_cache_config.hash_block_size,
                hash_lookahead=self._vllm_config.num_hash_lookahead_tokens,
            )
            self._prefill.on_new_request(request, cut)

    def may_load_async(self, request: Request) -> bool:
        return self._decode.may_load(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._decode.loadable_tokens(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        return tuple(self._kv_cache_config.transfer_group_ids)

    def update_state_after_alloc(self, request: Request, blocks: Any, num_external_tokens: int) -> None:
        # A block with a hash is from the prefix cache, and other requests may be reading it.
        tables = [
            [block.block_id if block.block_hash is None else NULL_BLOCK for block in table]
            for table in (blocks.blocks if num_external_tokens else ())
        ]
        self._decode.on_allocated(request, tables, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> StepMetadata:
        scheduled = scheduler_output.num_scheduled_tokens
        self._prefill.on_scheduled(scheduled, self._kv_cache_manager.get_block_ids)
        self._prefill.rooms.on_scheduled(
            scheduled, scheduler_output.preempted_req_ids or (), doubtful=scheduler_output.has_sync_kv_loads
        )
        copied = [copy.dst_block_id for copy in scheduler_output.kv_cache_block_copies or ()]
        decode = self._decode.take_plan([*(scheduler_output.new_block_ids_to_zero or ()), *copied])
        return StepMetadata(self._prefill.take_plan(), decode, idle=not scheduled)

    def update_connector_output(self, connector_output: Any) -> None:
        news = connector_output.kv_connector_worker_meta or StepNews([], [])
        self._decode.on_received(connector_output.finished_recving or (), news.results)
        self._prefill.on_sent(connector_output.finished_sending or (), news.ended)

    def has_pending_push_work(self) -> bool:
        """A room's lease outlives its request, and only a step brings word of its end."""
        return self._prefill.rooms.awaits_leases

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        """A MultiConnector calls this one if another of its connectors lacks the hybrid manager."""
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        producer = self._kv_transfer_config.is_kv_producer
        if parameter(request, DESCRIBE):
            card = self._prefill.card.seal(self._keys) if producer else None
            # vLLM seldom keeps the windows or the state at a prefix's end, and would compute them again.
            lends = producer and can_rewind(self._rules)
            return False, {"pdmesh_server": {"card": card, "kv": self._kv_facts, "lends": lends}}
        self._decode.on_finished(request)
        completed = request.status in COMPLETED
        held, ticket = self._prefill.on_finished(request, block_ids, completed=completed)
        if parameter(request, ROOM) is not None:
            return False, self._decode.take_report(request)
        if not (completed and producer and parameter(request, "do_remote_decode")):
            return False, None
        host, port = Address.parse(self._prefill.addresses[0])
        return held, {
            "do_remote_prefill": ticket is not None,
            "do_remote_decode": False,
            # Routers expect these four. Decode trusts none of them, for a client can write them.
            "remote_engine_id": self._kv_transfer_config.engine_id,
            "remote_block_ids": block_ids[0],
            "remote_host": host,
            "remote_port": port,
            FIELD: ticket,
        }

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.shutdown()
        config = self._vllm_config
        parallel = config.parallel_config
        cache = RankCache(
            kv_caches,
            self._kv_cache_config.kv_cache_groups,
            modules=config.compilation_config.static_forward_context,
            release="{}.{}".format(*release_of(vllm.__version__)),
            cache_dtype=config.cache_config.cache_dtype,
            kv_heads=config.model_config.get_total_num_kv_heads(),
            tp_size=parallel.tensor_parallel_size,
            tp_rank=get_tensor_model_parallel_rank(),
        )
        stage, stages = _gather_stages(cache.layers)
        pools = cache.pools(stages)
        identity = model_id(config.model_config, self._options.model_id)
        if "" not in pools:  # a uniform model keeps the identity that every release gives it
            identity += drafter_id(config.speculative_config, self._options.model_id)
        rank = stage * cache.tp_size + cache.tp_rank
        offset = parallel.data_parallel_index * len(stages) * cache.tp_size + rank
        self._worker = AdapterWorker(
            pools, self._observations, model_id=identity, **self._options.keywords(offset)
        )
        layouts = {name: each.pool.layout for name, each in pools.items()}
        self._handshake = RankHandshake(self._worker.address, identity, layouts)
        log.info("rank %d offers KV at %s", rank, self._worker.address)

    def get_handshake_metadata(self) -> RankHandshake | None:
        return self._handshake

    def bind_connector_metadata(self, connector_metadata: StepMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._registered().before_forward(connector_metadata.prefill, connector_metadata.decode)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """The loads began before the forward pass, so that they do not wait for its kernels."""
        # Data-parallel ranks step together, so one that waited would hold up all the others' streams.
        if self._get_connector_metadata().idle and self._vllm_config.parallel_config.data_parallel_size == 1:
            self._registered().wait_for_loads()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its whole load has ended."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """Decode reads vLLM's own tensors, so nothing is saved."""

    def finish_forward(self) -> None:
        if not self._get_connector_metadata().idle:
            self._registered().forward_queued()

    def wait_for_save(self) -> None:
        """vLLM calls it behind the step's last kernel, a drafter's included."""
        self._registered().after_forward(self._get_connector_metadata().prefill)

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        ended = self._registered().take_finished()
        return KVConnectorTransferResults(
            finished_sending=ended.sent, finished_recving=ended.received, failed_recving=ended.failed
        )

    def build_connector_worker_meta(self) -> StepNews | None:
        results, ended = self._registered().take_news()
        return StepNews(results, ended) if results or ended else None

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
        seen = self._observations.take()
        return AdapterStats(seen) if seen else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> AdapterStats:
        return AdapterStats({kind: list(values) for kind, values in (data or {}).items()})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: list[str], per_engine_labelvalues: Any
    ) -> AdapterMetrics:
        return AdapterMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)


def _gather_stages(layers: list[CacheLayer]) -> tuple[int, list[list[CacheLayer]]]:
    """This worker's pipeline stage, and every stage's layers. vLLM tells a worker only of its own."""
    pipeline = get_pp_group()
    stages = [layers] * pipeline.world_size
    if pipeline.world_size > 1:
        torch.distributed.all_gather_object(stages, layers, group=pipeline.cpu_group)
    return pipeline.rank_in_group, stages


def _log_with_vllm() -> None:
    """vLLM sets up only its own logger. Unless someone has set up ours, it follows that one."""
    ours, theirs = logging.getLogger("pdmesh"), logging.getLogger("vllm")
    if not ours.hasHandlers():
        ours.handlers = list(theirs.handlers)
        ours.setLevel(theirs.level)
