"""vLLM's real planner, scheduler, tensors and GPU connector hooks around the adapter, in this process.

The model is a stand-in, which fails any step that would read wrong KV.
"""

import contextlib
import copy
import dataclasses
import itertools
import json
import pickle
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, get_kv_cache_configs
from vllm.v1.core.kv_cache_utils import (
    generate_scheduler_kv_cache_config,
    get_request_block_hasher,
    init_none_hash,
    resolve_kv_cache_block_sizes,
)
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

from tests.vllm import stand_in
from tests.vllm.servers import pdmesh_config, until

ABORTED = RequestStatus.FINISHED_ABORTED
init_none_hash(sha256)


class Worker:
    """One rank of one stage: its layers, their tensors, and its connector."""

    def __init__(self, config, cache, layers, stage, rank, kernel_block_size):
        self.config, self.cache, self.layers, self.stage, self.rank = config, cache, layers, stage, rank
        sizes = [
            kernel_block_size
            if kernel_block_size and group.manager_cls.__name__ != "MambaManager"
            else group.block_size
            for group in cache.kv_cache_groups
        ]
        self.tensors = allocate_kv_cache(
            cache,
            torch.device("cpu"),
            KVCacheLayout[config.cache_config.kv_cache_layout],
            sizes,
            allocate=lambda size: torch.full([size], stand_in.JUNK, dtype=torch.uint8),
        )
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)

    def register(self, all_gather):
        stages = self.config.parallel_config.pipeline_parallel_size
        pipeline = SimpleNamespace(world_size=stages, rank_in_group=self.stage, cpu_group=None)
        with (
            mock.patch.multiple(
                "pdmesh.integrations.vllm.adapter",
                get_tensor_model_parallel_rank=lambda: self.rank,
                get_pp_group=lambda: pipeline,
                create=True,
            ),
            mock.patch("torch.distributed.all_gather_object", all_gather),
            mock.patch("vllm.v1.worker.gpu.kv_connector.get_kv_transfer_group", return_value=self.connector),
        ):
            self.hooks = ActiveKVConnector(self.config, self.tensors)

    def blocks(self):
        """Every layer's bytes, by vLLM's blocks."""
        return [
            each.view(torch.uint8).unflatten(0, (self.cache.num_blocks, -1)) for each in self.tensors.values()
        ]

    def execute(self, scheduler, scheduled):
        """One step, in the order of vLLM's GPU model runner."""
        metadata = pickle.loads(pickle.dumps(scheduled.kv_connector_metadata))
        scheduled = dataclasses.replace(scheduled, kv_connector_metadata=metadata)
        if self.hooks.next_poll_time() is not None:
            self.hooks.poll()
        for blocks in self.blocks() if scheduled.new_block_ids_to_zero else ():
            blocks[scheduled.new_block_ids_to_zero] = 0
        for source, target in scheduled.kv_cache_block_copies or ():
            for blocks in self.blocks():
                blocks[target] = blocks[source]
        if not (counts := scheduled.num_scheduled_tokens):
            return copy.copy(self.hooks.no_forward(scheduled))  # it may be a constant, which is then changed
        self.hooks.pre_forward(scheduled)
        sampled = [self._forward(scheduler, name, count) for name, count in counts.items()]
        self.hooks.finish_forward()
        ended = self.hooks.post_forward(scheduled.finished_req_ids)
        output = ModelRunnerOutput(req_ids=list(counts), sampled_token_ids=sampled, kv_connector_output=ended)
        if take_results := self.hooks.transfer_results_taker():
            take_results(output)
        return output

    def _forward(self, scheduler, name, count):
        request = scheduler.requests[name]
        stop = request.num_computed_tokens
        marks = stand_in.marks_of(request, stop)
        tables = scheduler.kv_cache_manager.get_block_ids(name)
        for group, table in zip(self.cache.kv_cache_groups, tables, strict=True):
            for layer, spec in group.kv_cache_specs.items():
                stand_in.forward(
                    self.layers[layer],
                    spec,
                    self.tensors[layer].view(torch.uint8),
                    group,
                    table,
                    marks,
                    stop - count,
                    replay_start=request.replay_start,
                    zeroed=self.cache.needs_kv_cache_zeroing,
                )
        return [1 + int(marks[-1]) % 300] if stop == request.num_tokens else []


def register(workers):
    """The stages' exchange is a collective. Here each stops at it once, so that all have had their say."""
    said = {}

    for worker in workers:

        def say(_, value, group, at=worker):
            said.setdefault(at.rank, []).append(value)
            raise BlockingIOError

        if worker.config.parallel_config.pipeline_parallel_size > 1:
            with contextlib.suppress(BlockingIOError):
                worker.register(say)
    for worker in workers:

        def hear(values, _, group, at=worker):
            values[:] = pickle.loads(pickle.dumps(said[at.rank]))

        worker.register(hear)


class Engine(contextlib.AbstractContextManager):
    """`layers` are kinds of stand_in.layer, and `stages` says how many of them each pipeline stage has."""

    def __init__(
        self,
        model,
        *,
        layers=("full", "full"),
        stages=None,
        names=None,
        order="LBHNC",
        ranks=1,
        blocks=64,
        block_size=32,
        kernel_block_size=None,
        caching=True,
        drafts=0,
        backend="TEST",
        policy="recompute",
        role="kv_both",
        flags=None,
        **options,
    ):
        transfer = KVTransferConfig(
            **pdmesh_config(**options) | {"kv_load_failure_policy": policy, "kv_role": role}
        )
        self.config = config = EngineArgs(
            model=model,
            dtype="float32",
            enforce_eager=True,
            skip_tokenizer_init=True,
            max_model_len=256,
            max_num_batched_tokens=max(48, block_size),  # so that prompts are computed in chunks
            max_num_seqs=8,
            enable_chunked_prefill=True,
            enable_prefix_caching=caching,
            async_scheduling=False,
            block_size=block_size,
            num_gpu_blocks_override=blocks,
            tensor_parallel_size=ranks,
            kv_transfer_config=transfer,
            **flags or {},
        ).create_engine_config()
        stages = stages or [len(layers)]
        config.parallel_config.pipeline_parallel_size = len(stages)
        config.cache_config.kv_cache_layout, config.cache_config.num_gpu_blocks = order, blocks
        names = names or [f"layers.{number}.attn" for number in range(len(layers))]
        attention = SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: backend))
        config.compilation_config.static_forward_context.update(dict.fromkeys(names, attention))
        shape = {"block_size": block_size, "ranks": ranks, "caching": caching, "scratch": drafts}
        places = {
            (stage, rank): {
                names[at]: stand_in.layer(sorted(names).index(names[at]), layers[at], rank=rank, **shape)
                for at in range(*bounds)
            }
            for stage, bounds in enumerate(itertools.pairwise([0, *itertools.accumulate(stages)]))
            for rank in range(ranks)
        }
        # A drafter of several modules, which computes a prompt's last `drafts` tokens again.
        with mock.patch.object(VllmConfig, "num_reprefillable_tokens", drafts):
            caches = self._plan(places.values())
            self.workers = [
                Worker(config, cache, held, *place, kernel_block_size)
                for (place, held), cache in zip(places.items(), caches, strict=True)
            ]
        register(self.workers)
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {(each.stage, each.rank): each.connector.get_handshake_metadata() for each in self.workers}
        )
        self.aggregator = KVOutputAggregator(len(self.workers))
        self.names = (f"request-{number}" for number in itertools.count())
        self.computed = 0  # tokens that the model has run
        self.seen = {}  # the connector's statistics
        self.outputs = {}  # each request's last

    def _plan(self, workers):
        """Make the scheduler as vLLM's engine core does. Returns each worker's cache config."""
        config = self.config
        specs = [{name: layer.config for name, layer in held.items()} for held in workers]
        groups = get_global_kv_cache_groups(config, specs)
        caches = get_kv_cache_configs(config, specs, [1 << 30] * len(specs), groups)
        cache = generate_scheduler_kv_cache_config(caches)
        config.cache_config.block_size = min(group.block_size for group in groups if group.prefix_cacheable)
        block_size, cache.hash_block_size = resolve_kv_cache_block_sizes(cache, config)
        self.hasher = get_request_block_hasher(cache.hash_block_size, sha256)
        self.scheduler = Scheduler(
            config,
            cache,
            StructuredOutputManager(config),
            block_size=block_size,
            hash_block_size=cache.hash_block_size,
            collect_stats=True,
        )
        return caches

    def __exit__(self, *exc_info):
        for worker in self.workers:
            worker.connector.shutdown()

    def add(self, prompt, params=None, *, name=None, max_tokens=3, sampling=None, **options):
        extra = {"kv_transfer_params": json.loads(json.dumps(params))}
        sampling = SamplingParams(max_tokens=max_tokens, extra_args=extra, **sampling or {})
        name = name or next(self.names)
        request = Request(name, prompt, sampling, None, block_hasher=self.hasher, **options)
        self.scheduler.add_request(request)
        return request

    def run(self, *requests):
        until(
            lambda: self.step() or all(request.is_finished() for request in requests), "answers", pause=0.001
        )

    def prefill(self, prompt, **options):
        """The first leg. Returns the parameters for the second."""
        request = self.add(prompt, {"do_remote_decode": True}, **{"max_tokens": 1, **options})
        self.run(request)
        self.step()  # which makes an offer that was not made early
        return self.outputs[request.request_id].kv_transfer_params

    def decode(self, prompt, params, **options):
        """The second leg. Returns how many of the prompt's tokens were computed here."""
        before, request = self.computed, self.add(prompt, params, **options)
        self.run(request)
        assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        return self.computed - before - (request.max_tokens - 1)

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, ABORTED)

    @property
    def loaded(self):
        return sum(nbytes for _, nbytes, _ in self.seen.get("loaded", ()))

    @property
    def idle(self):
        """Nothing is held, by vLLM or by the adapter."""
        parts = [part for each in (self.scheduler, *self.workers) for part in vars(each.connector).values()]
        ours = [part for part in parts if type(part).__name__.endswith(("Scheduler", "AdapterWorker"))]
        ours += [vars(part)[name] for part in ours for name in ("rooms", "_rooms") if name in vars(part)]
        kept = [
            name
            for part in ours
            for name, value in vars(part).items()
            if isinstance(value, dict) and value and name not in ("_pools", "_keywords")
        ]
        return not (kept or self.scheduler.has_requests() or self.scheduler.kv_cache_manager.usage)

    def step(self):
        if self.scheduler.has_requests():
            self.collect(*self.launch())

    def launch(self):
        """Run a step, but keep its output from the scheduler, as asynchronous scheduling does for a while."""
        scheduled = self.scheduler.schedule()
        outputs = [worker.execute(self.scheduler, scheduled) for worker in self.workers]
        self.computed += scheduled.total_num_scheduled_tokens
        return scheduled, self.aggregator.aggregate(outputs)

    def collect(self, scheduled, output):
        for client in self.scheduler.update_from_output(scheduled, output).values():
            self.outputs |= {output.request_id: output for output in client.outputs}
            for kind, values in (client.scheduler_stats.kv_connector_stats or {}).items():
                self.seen.setdefault(kind, []).extend(values)


def settle(*engines):
    def idle():
        for engine in engines:
            engine.step()
        return all(engine.idle for engine in engines)

    until(idle, "blocks to be freed", 20, pause=0.001)
    for worker in (worker for engine in engines for worker in engine.workers):
        assert all((blocks[0] == stand_in.JUNK).all() for blocks in worker.blocks()), "the null block"
