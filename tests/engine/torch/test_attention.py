"""The bound on a decode step's memory, and the forms of attention that only a large step or a GPU takes."""

import asyncio
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pdmesh import KVLayout
from pdmesh.config.sources import override
from pdmesh.engine.torch import attention, cuda_graphs, decode
from pdmesh.engine.torch import runner as runner_module
from pdmesh.engine.torch.inputs import TILE, InputBuilder, bucket
from pdmesh.engine.torch.runner import TorchRunner
from tests.engine.harness import answer, greedily, prompt_of, serving, settings
from tests.engine.torch.test_models import assert_as_reference
from tests.engine.torch.test_steps import LENGTHS, Batch
from tests.models import reference_model, tiny_model

META = torch.device("meta")
MIB = 2**20
LLAMA_8B = KVLayout(layers=32, kv_heads=8, head_dim=128, dtype="bfloat16")


class PeakBytes(TorchDispatchMode):
    """The most bytes that tensors made inside the block held at once."""

    def __init__(self):
        super().__init__()
        self.live = self.peak = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        def storages(tree):
            return {each.untyped_storage() for each in tree_leaves(tree) if isinstance(each, torch.Tensor)}

        result = operation(*arguments, **keywords or {})
        for storage in storages(result) - storages((arguments, keywords)):
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes):
        self.live += nbytes
        self.peak = max(self.peak, self.live)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    for module in attention, decode:
        monkeypatch.setattr(module, "is_gpu", lambda device: True)


def scratch_bytes(shared_tokens, batch=256):
    """What attention holds for Llama-3-8B, when each sequence has one block after a shared prefix."""
    prefix, max_length = list(range(shared_tokens // 16)), 2**17
    blocks = len(prefix) + batch
    tokens = range(shared_tokens + 1)
    sequences = [
        SimpleNamespace(row=row, tokens=tokens, computed=shared_tokens, uploaded=0, blocks=[*prefix, own])
        for row, own in enumerate(range(len(prefix), blocks))
    ]
    builder = InputBuilder(LLAMA_8B, blocks, batch, max_length, 2048, META)
    inputs = builder.build(SimpleNamespace(sequences=sequences, decodes=batch, counts=[1] * batch))
    assert len(inputs.tile_owners) * TILE > batch * shared_tokens
    pages = torch.empty(blocks + 1, 8, 2, 16, 128, dtype=torch.bfloat16, device=META)
    pool = SimpleNamespace(layout=LLAMA_8B, layer=lambda layer: pages)
    query, key = pages.new_empty(1, 32, batch, 128), pages.new_empty(1, 8, batch, 128)
    with PeakBytes() as counted:
        buffer = decode.allocate_gather_buffer(LLAMA_8B, batch, max_length, META)
        step = attention.PagedStep(pool, builder.table.mirror, inputs, buffer, lambda layers: None)
        out, _ = attention.paged_attention(SimpleNamespace(layer_idx=0), query, key, key, None, paged=step)
    assert out.shape == (1, batch, 32, 128)
    return counted.peak


def test_decode_scratch_is_bounded_for_256_sequences_that_share_12k_tokens(as_on_a_gpu):
    """Their contexts add up to 12 GiB a layer."""
    scratch = scratch_bytes(12 * 1024)
    assert 512 * MIB < scratch < 680 * MIB
    assert scratch == scratch_bytes(2 * 1024)


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "gemma2"]
)  # plain, with a window, and with a soft cap
async def test_in_groups_and_without_masks_answers_equal_eager_attention(
    family, tmp_path, monkeypatch, as_on_a_gpu
):
    monkeypatch.setattr(attention, "MAX_QUERIES", 32)
    allocate = decode.allocate_gather_buffer
    monkeypatch.setattr(runner_module, "allocate_gather_buffer", lambda *each: allocate(*each)[:2])
    name, sampling = tiny_model(tmp_path, family), greedily(4, logprobs=0)
    prompts = [prompt_of(length, salt=length) for length in (260, 1, 63, 130)]
    async with serving(name, token_budget=100) as engine:
        batched = await asyncio.gather(*(answer(engine, prompt, sampling) for prompt in prompts))
        alone = await answer(engine, prompts[2], sampling)
    reference = reference_model(name)
    for prompt, tokens in zip([*prompts, prompts[2]], [*batched, alone], strict=True):
        assert_as_reference(reference, prompt, tokens)


def test_a_sequence_whose_kv_is_not_finite_spoils_no_other_in_its_group_or_the_next(llama):
    batch = Batch(llama, LENGTHS)
    step, runner = batch.scheduler.schedule(), batch.runner
    expected = runner.compute(runner.builder.build(step))[:5]
    runner.gather_buffer = runner.gather_buffer[:3]
    batch.layers[0][step.sequences[3].blocks[0]] = float("nan")
    expected[3] = float("nan")
    torch.testing.assert_close(runner.compute(runner.builder.build(step))[:5], expected, equal_nan=True)


def test_large_values_do_not_overflow_float16():
    layout, cpu = KVLayout(layers=1, kv_heads=1, head_dim=8, dtype="float16"), torch.device("cpu")
    builder = InputBuilder(layout, 16, 2, 256, 8, cpu)
    sequences = [
        SimpleNamespace(row=row, tokens=range(128), computed=127, uploaded=0, blocks=list(range(8)))
        for row in range(2)
    ]
    inputs = builder.build(SimpleNamespace(sequences=sequences, decodes=2, counts=[1, 1]))
    buffer = decode.allocate_gather_buffer(layout, 2, 256, cpu)
    step = decode.DecodeAttention(attention.VectorIndex(layout, builder.table.mirror), inputs, buffer)
    memory = torch.full((17 * 2 * 16, 8), 60000, dtype=torch.float16)
    out = step.attend(memory, memory.new_zeros(1, 2, 8), 1.0, None, None)
    torch.testing.assert_close(out, memory[:2, None])


def test_the_steps_captured_at_start_up_come_largest_first_and_cover_common_batches():
    builder = InputBuilder(LLAMA_8B, 2**15, 256, 8192, 2048, META)
    buckets = cuda_graphs.common_buckets(builder, group_tiles=2048)
    assert buckets[0] == (256, max(tiles for _, tiles in buckets))
    assert len(buckets) < 150
    for batch in range(1, 257):
        assert {(bucket(batch), bucket(batch * tiles)) for tiles in (6, 17, 64)} <= set(buckets)
    few = InputBuilder(LLAMA_8B, 2**15, 4, 2**17, 2048, META)
    assert cuda_graphs.common_buckets(few, group_tiles=2048)[0] == (4, 4096)
    short = InputBuilder(LLAMA_8B, 2**15, 2, 100, 2048, META)
    assert cuda_graphs.common_buckets(short, group_tiles=4) == [(2, 4), (1, 2)]


@pytest.mark.parametrize(
    ("role", "expected"), [("decode", [(2, 12), (2, 8), (1, 6), (1, 4)]), ("prefill", [(2, 12)])]
)
def test_start_up_allocates_the_buffer_then_the_pool_and_then_captures(llama, monkeypatch, role, expected):
    events = []

    def noting(name):
        function = getattr(runner_module, name)
        monkeypatch.setattr(runner_module, name, lambda *each: events.append(name) or function(*each))

    noting("allocate_gather_buffer")
    noting("allocate_pool")
    monkeypatch.setattr(runner_module, "is_gpu", lambda device: True)
    monkeypatch.setattr(cuda_graphs, "GraphPool", lambda device: SimpleNamespace(capture=lambda work: work()))
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", events.append)
    compute = TorchRunner.compute

    def noted_compute(self, inputs):
        events.append((len(inputs.rows), len(inputs.tile_owners)))
        return compute(self, inputs)

    monkeypatch.setattr(TorchRunner, "compute", noted_compute)
    config = override(settings(llama, max_running=2, max_length=6 * TILE), {"node.role": role})
    TorchRunner(config, lambda line: None)
    assert events == ["allocate_gather_buffer", "allocate_pool", False, *expected]
