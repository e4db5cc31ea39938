"""What benchmarks/sglang_transfer.py changes in its servers. Each server calls these before SGLang starts."""

import functools
import os
import time

import numpy as np
import torch

INTACT, DAMAGED = 3, 4  # the tokens with which decode answers


def replace_forward_pass() -> None:
    """A CPU's forward pass would be most of the wait. Instead prefill writes KV, and decode checks it."""
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.model_executor.forward_context import get_req_to_token_pool, get_token_to_kv_pool
    from sglang.srt.models.llama import LlamaForCausalLM

    def forward(model, input_ids, positions, forward_batch, **_):
        buffers = _buffers(get_token_to_kv_pool())
        logits = torch.zeros(forward_batch.batch_size, model.config.vocab_size)
        if forward_batch.forward_mode.is_decode():
            rows = get_req_to_token_pool().req_to_token[forward_batch.req_pool_indices]
            for request, (slots, length) in enumerate(zip(rows.numpy(), positions.tolist(), strict=True)):
                logits[request, INTACT if _check_and_erase(buffers, slots[:length]) else DAMAGED] = 1
        else:
            slots, noise = forward_batch.out_cache_loc.numpy(), _noise(buffers[0].shape)[positions.numpy()]
            for number, buffer in enumerate(buffers):
                buffer[slots] = noise + number
            logits[:, INTACT] = 1
        return LogitsProcessorOutput(next_token_logits=logits)

    LlamaForCausalLM.forward = forward


def pause_between_polls() -> None:
    """SGLang polls a transfer in a busy loop, which on few cores slows it. It has no setting for this."""
    from sglang.srt.managers.scheduler import Scheduler

    on_idle, seconds = Scheduler.on_idle, float(os.environ["PAUSE_SECONDS"])

    def pausing(scheduler):
        on_idle(scheduler)
        time.sleep(seconds)

    Scheduler.on_idle = pausing


@functools.cache
def _buffers(pool) -> list[np.ndarray]:
    """Each layer's K, and then each one's V, with a row for each token."""
    return [each.flatten(1).view(torch.int16).numpy() for each in (*pool.k_buffer, *pool.v_buffer)]


@functools.cache
def _noise(shape: tuple[int, int]) -> np.ndarray:
    """A row for each position in a prompt."""
    return np.random.default_rng(0).integers(1, 1 << 14, shape, np.int16)


def _check_and_erase(buffers: list[np.ndarray], slots: np.ndarray) -> bool:
    """Whether a prompt's KV is what prefill wrote. Erased, it cannot pass for the next request's."""
    noise, intact = _noise(buffers[0].shape)[: len(slots)], True
    for number, buffer in enumerate(buffers):
        intact &= np.array_equal(buffer[slots], noise + number)
        buffer[slots] = 0
    return intact
