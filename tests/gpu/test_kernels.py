"""The engine's attention in the types and sizes that reach a GPU's fused kernels, and its graphs."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from pdmesh import KVLayout, KVPool
from pdmesh.engine.torch.attention import PagedStep, paged_attention
from pdmesh.engine.torch.decode import allocate_gather_buffer
from pdmesh.engine.torch.inputs import InputBuilder
from tests.engine.torch.test_steps import LENGTHS, Batch
from tests.gpu.real import REAL_GPU

pytestmark = pytest.mark.system

HEADS, KV_HEADS, DIM, LONGEST = 8, 2, 128, 640
# Each sequence's tokens before the step and in it: decodes, a whole prompt, and later chunks.
SPANS = [(0, 1), (63, 1), (330, 1), (0, 70), (100, 1), (37, 530)]
DECODES = 3


def plain_attention(query, key, value, window, softcap):
    """Of a context's last tokens, in float32 on the host. Tensors are [head, token, head_dim]."""
    key, value = (each.float().repeat_interleave(HEADS // KV_HEADS, 0) for each in (key, value))
    scores = query.float() @ key.mT * DIM**-0.5
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    positions = torch.arange(key.shape[1])
    ages = positions[-query.shape[1] :, None] - positions
    return scores.masked_fill((ages < 0) | (ages >= (window or LONGEST)), -torch.inf).softmax(-1) @ value


@pytest.mark.parametrize(("window", "softcap"), [(None, None), (90, None), (None, 3.0)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float16", 1e-2), ("bfloat16", 6e-2)])
def test_attention_over_pages_equals_plain_attention(gpu, dtype, tolerance, window, softcap):
    layout, width = KVLayout(layers=1, kv_heads=KV_HEADS, head_dim=DIM, dtype=dtype), LONGEST // 16
    generator, blocks = torch.Generator().manual_seed(0), len(SPANS) * width
    query, key, value = (
        torch.randn(len(SPANS), heads, LONGEST, DIM, generator=generator).to(getattr(torch, dtype))
        for heads in (HEADS, KV_HEADS, KV_HEADS)
    )
    pages = torch.stack([key, value], 2)
    for row, (start, _) in enumerate(SPANS):
        pages[row, :, :, start:] = torch.nan
    pool = KVPool(layout, blocks + 1, gpu.device)
    pool.layer(0)[:blocks].copy_(pages.unflatten(3, (width, 16)).permute(0, 3, 1, 2, 4, 5).flatten(0, 1))
    tables, tokens = torch.arange(blocks).view(-1, width).tolist(), torch.arange(LONGEST).numpy()
    sequences = [
        SimpleNamespace(row=row, tokens=tokens, computed=start, uploaded=0, blocks=table)
        for row, ((start, _), table) in enumerate(zip(SPANS, tables, strict=True))
    ]
    builder = InputBuilder(layout, blocks, len(SPANS), LONGEST, 1024, gpu.device)
    counts = [count for _, count in SPANS]
    inputs = builder.build(SimpleNamespace(sequences=sequences, decodes=DECODES, counts=counts))
    buffer = allocate_gather_buffer(layout, len(SPANS), LONGEST, gpu.device)[:3]  # so there are three groups

    def of_the_step(tensor):
        """As transformers hands them over: by head, but lying by token."""
        parts = [tensor[row, :, start : start + count] for row, (start, count) in enumerate(SPANS)]
        return torch.cat(parts, 1).transpose(0, 1).contiguous().to(gpu.device).transpose(0, 1)[None]

    out, _ = paged_attention(
        SimpleNamespace(layer_idx=0),
        *map(of_the_step, (query, key, value)),
        None,
        paged=PagedStep(pool, builder.table.mirror, inputs, buffer, lambda layers: None),
        sliding_window=window,
        softcap=softcap,
    )
    expected = [
        plain_attention(query[row, :, start:end], key[row, :, :end], value[row, :, :end], window, softcap)
        for row, (start, end) in enumerate((start, start + count) for start, count in SPANS)
    ]
    found = out[0].cpu().float().transpose(0, 1)
    torch.testing.assert_close(found, torch.cat(expected, 1), atol=tolerance, rtol=0)


@contextlib.contextmanager
def without_waiting(gpu):
    """torch can refuse a wait itself. On the lazy GPU, one would run the probe."""
    earlier = gpu.probe()
    with contextlib.ExitStack() as stack:
        if REAL_GPU:
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield
    assert not earlier.is_set()


def test_a_decode_step_is_replayed_without_waiting_and_equals_the_eager_one(gpu, llama):
    batch = Batch(llama, LENGTHS, device=str(gpu.device), max_running=5, max_length=300)
    with torch.inference_mode():  # as on the model's thread
        batch.advance(batch.scheduler.schedule())
        step, runner = batch.scheduler.schedule(), batch.runner
        assert torch.from_numpy(runner.builder.table.host).is_pinned() or not REAL_GPU
        with without_waiting(gpu):
            replayed = runner.forward(step, lambda layers: None)
        assert replayed.data_ptr() == runner._graphs._logits.data_ptr()
        found = replayed.cpu()  # before the next step's inputs replace this one's
        torch.testing.assert_close(found, runner.compute(runner.builder.build(step)).cpu())
