"""SGLang's four classes for a transfer back end, and the hooks that give them what its interface does not."""

import functools
import logging
import os
import pkgutil
from types import SimpleNamespace
from typing import Any, NoReturn

import sglang
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.disaggregation.base import conn as base
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.environ import envs
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_device, get_parallel, get_server_args

from pdmesh.address import Address
from pdmesh.errors import ConfigError
from pdmesh.integrations.identity import describe_model, release_of
from pdmesh.integrations.metrics import Observations, TransferMetrics
from pdmesh.integrations.rank import IDLE_WAIT_SECONDS, RankConnector
from pdmesh.integrations.sglang import supported
from pdmesh.integrations.sglang.bootstrap import (
    BootstrapClient,
    BootstrapService,
    RankEntry,
    RankPlace,
    ServerShape,
)
from pdmesh.integrations.sglang.decode import DecodeRank, DecodeTransfer
from pdmesh.integrations.sglang.options import PREFIX, BackendOptions
from pdmesh.integrations.sglang.pools import RankBuffers
from pdmesh.integrations.sglang.prefill import PrefillRank, PrefillTransfer
from pdmesh.integrations.sglang.room import MetadataRows

log = logging.getLogger(__name__)

ANOTHER_RANK = "the transfer failed on another rank"
WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class PdmeshBootstrapServer(base.BaseKVBootstrapServer):  # type: ignore[misc]
    """The bootstrap service, in prefill's main process."""

    def __init__(self, host: str, port: int) -> None:
        options = _checked_options(resolved_view(get_server_args())).adapter
        self.service = BootstrapService(Address(options.listen.host, port), options.secrets)
        if not options.secrets and not Address(host, port).is_loopback:
            log.warning("pdmesh serves only decode servers on this host: for others, set PDMESH_SECRET")


class _AnyPrefill:
    """SGLang's table of prefill servers. With an entry for every address, SGLang dials none itself."""

    def get(self, address: str) -> SimpleNamespace:
        return SimpleNamespace(dp_size=1)


class PdmeshManager(base.BaseKVManager):  # type: ignore[misc]
    """One rank's connector over SGLang's buffers."""

    # The scheduler reads these, though the base class lacks them.
    deferred_bootstrap = None
    kv_shard_size = 1
    prefill_info_table = _AnyPrefill()

    def __init__(
        self, args: Any, disaggregation_mode: Any, server_args: Any, is_mla_backend: bool = False
    ) -> None:
        self.kv_args = args
        settings, parallel = resolved_view(server_args), get_parallel()
        options = _checked_options(settings)
        supported.check_pool(args.storage.view(args.storage.owner))
        self._place = place = _place(args, settings)
        model = ModelConfig.from_server_args(server_args)
        buffers = RankBuffers(
            args,
            args.storage,
            args.draft_pool,
            kv_heads=model.get_total_num_kv_heads(),
            device="cpu" if get_device().device == "cpu" else f"cuda:{args.gpu_id}",
            tp_size=place.shape.tp,
            tp_rank=place.tp,
        )
        pools = buffers.pools(_from_stages(buffers.kinds), place.pp)
        rows = MetadataRows(args.aux_data_ptrs, args.aux_data_lens, args.aux_item_lens)
        identity = describe_model(
            getattr(model, "model_weights", None) or model.model_path,
            model.revision,
            options.adapter.model_id,
            sglang="{}.{}".format(*release_of(sglang.__version__)),
            dtype=str(model.dtype).removeprefix("torch."),
            kv_cache_dtype=args.kv_cache_dtype_str,
            kv_layout=args.kv_layout,
            quantization=model.quantization,
            overrides=model.model_override_args,
            window=pools.window,
            drafter=_drafter(settings, options.adapter.model_id),
            metadata="+".join(map(str, rows.widths)),
        )
        self._connector = connector = RankConnector(
            pools.pools, Observations(), model_id=identity, **options.adapter.keywords(place.number)
        )
        self._metrics = _metrics() if settings.enable_metrics else None
        self._labels = [settings.served_model_name, disaggregation_mode.value, place.dp]
        bootstrap = BootstrapClient(options.adapter.secrets)
        self.rank: Any
        if disaggregation_mode.value == "decode":
            self.rank = DecodeRank(connector, pools, rows, bootstrap, options)
            return
        host = WILDCARDS.get(options.adapter.listen.host, options.adapter.listen.host)
        if settings.node_rank:
            host = Address.parse(parallel.dist_init_addr).host
        self.rank = PrefillRank(
            connector,
            pools,
            rows,
            bootstrap,
            Address(host, settings.disaggregation_bootstrap_port),
            place,
            first_stage=_from_stages(connector.address)[0],
            lease_seconds=options.adapter.transfer.lease_seconds,
            timeout_seconds=options.adapter.transfer.timeout_seconds,
            patience_seconds=envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get(),
        )
        self.register_to_bootstrap()

    def register_to_bootstrap(self) -> None:
        self.rank.bootstrap.register(self.rank.service, RankEntry(self._place, self._connector.address))
        log.info("pdmesh: rank %d offers KV at %s", self._place.number, self._connector.address)

    def deregister_buffer_to_engine(self) -> None:
        self._connector.close()

    def register_buffer_to_engine(self) -> None:
        self._connector.open()

    def submit_prefill_recompute(self, kv_receiver: Any, payload: object) -> None:
        kv_receiver.fail("pdmesh cannot have prefill compute a retracted request again")

    def report(self) -> None:
        seen = self._connector.observations.take()
        if self._metrics:
            self._metrics.observe(seen, self._labels)


class PdmeshSender(PrefillTransfer, base.BaseKVSender):  # type: ignore[misc]
    """A PrefillTransfer, as SGLang makes it and reads its results."""

    def __init__(
        self,
        mgr: PdmeshManager,
        bootstrap_addr: str,
        bootstrap_room: int,
        req_has_disagg_prefill_dp_rank: bool = False,
    ) -> None:
        super().__init__(mgr.rank)
        self.kv_mgr, self.bootstrap_room = mgr, bootstrap_room

    def start(self, request: Any) -> None:
        super().start(request)
        self.kv_mgr.report()

    def clear(self) -> None:
        super().clear()
        self.kv_mgr.report()

    def failure_exception(self) -> NoReturn:
        self.fail(ANOTHER_RANK)
        raise KVTransferError(self.bootstrap_room, self.failure, self.failure == ANOTHER_RANK)

    def get_transfer_metric(self) -> Any:
        return base.KVTransferMetric(transfer_total_bytes=self.offered_bytes)


class PdmeshReceiver(DecodeTransfer, base.BaseKVReceiver):  # type: ignore[misc]
    """A DecodeTransfer, as SGLang makes it and reads its results."""

    require_staging = abort_notified = False

    def __init__(self, mgr: PdmeshManager, bootstrap_addr: str, bootstrap_room: int | None = None) -> None:
        super().__init__(mgr.rank)
        self.kv_mgr, self.bootstrap_addr, self.bootstrap_room = mgr, bootstrap_addr, bootstrap_room

    def clear(self) -> None:
        super().clear()
        self.kv_mgr.report()

    def failure_exception(self) -> NoReturn:
        self.fail(ANOTHER_RANK)
        self.clear()  # SGLang frees the pages before it calls that
        raise KVTransferError(self.bootstrap_room, self.failure, self.failure == ANOTHER_RANK)


def kv_class(kind: str) -> type:
    """The class for one of SGLang's KVClassTypes. A scheduler asks for "kvargs" first."""
    if kind == "kvargs":
        _hook_scheduler()
    classes = {
        "kvargs": base.KVArgs,
        "manager": PdmeshManager,
        "sender": PdmeshSender,
        "receiver": PdmeshReceiver,
        "bootstrap_server": PdmeshBootstrapServer,
    }
    return classes[kind]  # type: ignore[no-any-return]


@functools.cache
def _hook_scheduler() -> None:
    hooks = {
        "disaggregation.utils.setup_state_kv_args": _keep_pools,
        "disaggregation.prefill.PrefillBootstrapQueue.create_sender": _start_sender,
        "disaggregation.decode.DecodePreallocQueue._create_receiver_and_enqueue": _start_receiver,
        "managers.scheduler.Scheduler.on_idle": _rest,
    }
    for name, hook in hooks.items():
        try:
            pkgutil.resolve_name(f"sglang.srt.{name}")  # SGLang would only log a hook that it cannot apply
        except (ImportError, AttributeError):
            raise ConfigError(
                f"pdmesh cannot run in SGLang {sglang.__version__}, which has no {name}"
            ) from None
        HookRegistry.register(f"sglang.srt.{name}", hook, HookType.AFTER)
    HookRegistry.apply_hooks()


def _keep_pools(
    result: None, args: Any, storage: Any, draft_token_to_kv_pool: Any = None, *_: Any, **__: Any
) -> None:
    """KVArgs has addresses and sizes. What is inside a page only the pools know."""
    args.storage, args.draft_pool = storage, draft_token_to_kv_pool


def _start_sender(result: None, queue: Any, req: Any, *_: Any, **__: Any) -> None:
    """SGLang gives a sender only the room, and its key needs the prompt."""
    if isinstance(req.disagg_kv_sender, PdmeshSender):
        req.disagg_kv_sender.start(req)


def _start_receiver(made: Any, *_: Any, **__: Any) -> None:
    if isinstance(made.kv_receiver, PdmeshReceiver):
        made.kv_receiver.start(made.req, made.kv_receiver.bootstrap_addr)


def _rest(result: None, scheduler: Any) -> None:
    """An idle SGLang would poll in a busy loop, and take a core and the GIL from the transfer."""
    if queue := scheduler.disagg_prefill_bootstrap_queue or scheduler.disagg_decode_prealloc_queue:
        queue.kv_manager.rank.wait(IDLE_WAIT_SECONDS)


def _checked_options(settings: Any) -> BackendOptions:
    release, tested = release_of(sglang.__version__), "{}.{}".format(*supported.TESTED)
    if release < supported.TESTED:
        raise ConfigError(f"pdmesh needs SGLang {tested} or newer, and this is SGLang {sglang.__version__}")
    if release > supported.TESTED:
        log.warning(
            "pdmesh was tested with SGLang %s, and this is %s: compare some split answers with unsplit ones",
            tested,
            sglang.__version__,
        )
    supported.check_settings(settings, os.environ)
    timeout = envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get()
    options = BackendOptions.read(os.environ, host=settings.host, timeout=timeout)
    if settings.nnodes > 1 and options.adapter.listen.is_loopback:
        raise ConfigError(f"--nnodes {settings.nnodes} needs PDMESH_SECRET, and --host or {PREFIX}LISTEN")
    return options


def _place(args: Any, settings: Any) -> RankPlace:
    parallel = get_parallel()
    by_room = settings.load_balance_method == "follow_bootstrap_room"
    shape = ServerShape(
        dp=parallel.num_dp_ranks,
        pp=parallel.pp_size,
        tp=parallel.attn_tp_size,
        dp_by_room=by_room and not envs.SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK.get(),
    )
    dp_rank = parallel.attn_dp_rank if parallel.dp_size == 1 else args.system_dp_rank or 0
    return RankPlace(shape, dp_rank, args.pp_rank, parallel.attn_tp_rank)


def _from_stages(ours: object) -> list[Any]:
    """What the same TP rank of each pipeline stage gives, in order."""
    parallel = get_parallel()
    return list(parallel.pp_group.all_gather_object(ours)) if parallel.pp_size > 1 else [ours]


def _drafter(settings: Any, name: str | None) -> str | None:
    """A drafter that has no weights, such as an n-gram table, leaves nothing in the cache."""
    algorithm, path = settings.speculative_algorithm, settings.speculative_draft_model_path
    if algorithm in (None, "NGRAM"):
        return None
    files = path and describe_model(path, settings.speculative_draft_model_revision, name)
    return f"{algorithm}({files or ''})"


def _metrics() -> TransferMetrics:
    import prometheus_client  # not before SGLang has named the folder that its processes share

    return TransferMetrics(
        "sglang",
        ["model_name", "engine_type", "dp_rank"],
        counter=prometheus_client.Counter,
        gauge=prometheus_client.Gauge,
        histogram=prometheus_client.Histogram,
    )
