"""vLLM's real scheduler, cache planning and tensors around the adapter, in this process.

The model is a stand-in. It writes a fingerprint of each token's context as its KV, and before every step it
checks all the KV that the step would attend to.
"""

import contextlib
import itertools
import json
import pickle
import zlib
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, get_kv_cache_configs
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from tests.vllm.servers import pdmesh_config, until

HEADS = 2  # the tiny model's
ABORTED = RequestStatus.FINISHED_ABORTED
init_none_hash(sha256)


def layer_config(kind, block_size, heads):
    shape = {"block_size": block_size, "head_size": 4, "dtype": torch.float32}
    if kind == "mla":
        return FullAttentionManager.layer_config(MLAAttentionSpec(num_kv_heads=1, **shape))
    spec = AttentionSpec(num_kv_heads=heads, **shape)
    if kind == "window":
        return SlidingWindowManager.layer_config(spec, sliding_window=40)
    return FullAttentionManager.layer_config(spec)


class Engine(contextlib.AbstractContextManager):
    def __init__(
        self,
        model,
        *,
        layers=("full", "full"),
        order="LBHNC",
        ranks=1,
        blocks=64,
        block_size=32,
        kernel_block_size=None,
        backend="TEST",
        policy="recompute",
        flags=None,
        **options,
    ):
        transfer = KVTransferConfig(**{**pdmesh_config(**options), "kv_load_failure_policy": policy})
        config = EngineArgs(
            model=model,
            dtype="float32",
            enforce_eager=True,
            skip_tokenizer_init=True,
            max_model_len=256,
            max_num_batched_tokens=48,  # so that prompts are computed in chunks
            max_num_seqs=8,
            enable_chunked_prefill=True,
            async_scheduling=False,
            block_size=block_size,
            num_gpu_blocks_override=blocks,
            tensor_parallel_size=ranks,
            kv_transfer_config=transfer,
            **flags or {},
        ).create_engine_config()
        config.cache_config.kv_cache_layout, config.cache_config.num_gpu_blocks = order, blocks
        specs = {
            f"layers.{number}.attn": layer_config(kind, block_size, max(1, HEADS // ranks))
            for number, kind in enumerate(layers)
        }
        attention = SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: backend))
        config.compilation_config.static_forward_context.update(dict.fromkeys(specs, attention))
        (cache,) = get_kv_cache_configs(
            config, [specs], [1 << 30], get_global_kv_cache_groups(config, [specs])
        )
        self.scheduler = Scheduler(
            config, cache, StructuredOutputManager(config), block_size, collect_stats=True
        )
        self.block_size, self.latent = block_size, "mla" in layers
        self.workers, self.tensors = [], []
        for rank in range(ranks):
            self.workers.append(KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache))
            tensors = allocate_kv_cache(
                cache, torch.device("cpu"), KVCacheLayout[order], [kernel_block_size or block_size]
            )
            self.tensors.append(tensors)
            with mock.patch(
                "pdmesh.integrations.vllm.adapter.get_tensor_model_parallel_rank", lambda r=rank: r
            ):
                self.workers[rank].register_kv_caches(tensors)
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {(0, rank): worker.get_handshake_metadata() for rank, worker in enumerate(self.workers)}
        )
        self.aggregator = KVOutputAggregator(ranks)
        self.names = (f"request-{number}" for number in itertools.count())
        self.computed = 0  # tokens that the model has run
        self.seen = {}  # the connector's statistics
        self.outputs = {}  # each request's last

    def __exit__(self, *exc_info):
        for worker in self.workers:
            worker.shutdown()

    def add(self, prompt, params=None, *, name=None, max_tokens=3, sampling=None, **options):
        extra = {"kv_transfer_params": json.loads(json.dumps(params))}
        sampling = SamplingParams(max_tokens=max_tokens, extra_args=extra, **sampling or {})
        hasher = get_request_block_hasher(self.block_size, sha256)
        request = Request(name or next(self.names), prompt, sampling, None, block_hasher=hasher, **options)
        self.scheduler.add_request(request)
        return request

    def run(self, *requests):
        until(
            lambda: self.step() or all(request.is_finished() for request in requests), "answers", pause=0.001
        )

    def prefill(self, prompt, **options):
        """The first leg. Returns the parameters for the second."""
        request = self.add(prompt, {"do_remote_decode": True}, max_tokens=1, **options)
        self.run(request)
        self.step()  # which makes the offer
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
    def idle(self):
        """Nothing is held, by vLLM or by the adapter."""
        state = vars(self.scheduler.connector._scheduler)
        kept = [value for value in state.values() if isinstance(value, dict) and value]
        return not (kept or self.scheduler.has_requests() or self.scheduler.kv_cache_manager.usage)

    def step(self):
        if not self.scheduler.has_requests():
            return
        scheduled = self.scheduler.schedule()
        outputs = [self._execute(rank, scheduled) for rank in range(len(self.workers))]
        self.computed += scheduled.total_num_scheduled_tokens
        for client in self.scheduler.update_from_output(
            scheduled, self.aggregator.aggregate(outputs)
        ).values():
            self.outputs |= {output.request_id: output for output in client.outputs}
            for kind, values in (client.scheduler_stats.kv_connector_stats or {}).items():
                self.seen.setdefault(kind, []).extend(values)

    def _execute(self, rank, scheduled):
        worker, names = self.workers[rank], list(scheduled.num_scheduled_tokens)
        worker.bind_connector_metadata(pickle.loads(pickle.dumps(scheduled.kv_connector_metadata)))
        sampled = [self._forward(rank, name, scheduled.num_scheduled_tokens[name]) for name in names]
        worker.start_load_kv(None)
        ended = worker.get_transfer_results(scheduled.finished_req_ids)
        output = KVConnectorOutput(
            finished_sending=ended.finished_sending,
            finished_recving=ended.finished_recving,
            failed_recving=ended.failed_recving,
            kv_connector_stats=worker.get_kv_connector_stats(),
        )
        worker.clear_connector_metadata()
        return ModelRunnerOutput(
            req_ids=names,
            sampled_token_ids=sampled,
            kv_connector_output=output,
        )

    def _forward(self, rank, name, count):
        request = self.scheduler.requests[name]
        stop, marks = request.num_computed_tokens, []
        mark = zlib.crc32(
            repr((request.cache_salt, request.lora_request and request.lora_request.name)).encode()
        )
        for token in request.all_token_ids[:stop]:
            marks.append((mark := zlib.crc32(token.to_bytes(4), mark)) % 10007)
        table = torch.tensor(self.scheduler.kv_cache_manager.get_block_ids(name)[0])
        positions = torch.arange(stop)
        slots = table[positions // self.block_size] * self.block_size + positions % self.block_size
        for layer, tensor in enumerate(self.tensors[rank].values()):
            _, heads, tokens, width = tensor.shape
            first = 0 if self.latent else rank * HEADS // len(self.workers)
            place = (layer * HEADS + torch.arange(first, first + heads)[:, None]) * width + torch.arange(
                width
            )
            right = (torch.tensor(marks)[:, None, None] * 100 + place).float()
            old, new = slots[: stop - count], slots[stop - count :]
            assert torch.equal(tensor[old // tokens, :, old % tokens], right[: stop - count]), "wrong KV"
            tensor[new // tokens, :, new % tokens] = right[stop - count :]
        return [1 + mark % 300] if stop == request.num_tokens else []


def settle(*engines):
    def idle():
        for engine in engines:
            engine.step()
        return all(engine.idle for engine in engines)

    until(idle, "blocks to be freed", 20, pause=0.001)
