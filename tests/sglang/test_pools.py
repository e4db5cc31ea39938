"""What a CPU cannot compute, on SGLang's own pools: decode gets every byte that it lacks, and no other."""

import contextlib

import numpy as np
import pytest
import torch

from pdmesh import ConfigError
from pdmesh.integrations.sglang.bootstrap import RankPlace, ServerShape
from pdmesh.integrations.sglang.room import Poll
from tests.integrations.sglang.fakes import Engine, request, until
from tests.sglang.servers import fork

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(900)]

# A prompt of five pages, of which a window has the last two. Decode's indices are past its cached prefix.
SOURCE = {"pages": [3, 4, 9, 1, 6], "window": [7, 2], "slot": [5]}
TARGET = {"pages": [8, 2, 3, 11, 5], "window": [4, 10], "slot": [2]}
INDICES = {
    "mamba": "slot",
    "swa": "window",
    "block_scale_swa": "window",
    "dsa": "pages",
    "block_scale": "pages",
}


def _server(stack, mode, kind, page, shape):
    from tests.sglang.real_pools import ranks

    whole = ServerShape(**shape)
    caches = ranks(kind, page, [RankPlace(whole, 0, pp, tp) for pp, tp in np.ndindex(whole.pp, whole.tp)])
    return stack.enter_context(Engine(mode, caches=caches, **shape))


def _states(rank, indices):
    return [np.array(indices[INDICES[each.value]], np.int32) for each in rank.args.state_types]


def _hand_off(kind, page, prefill_shape, decode_shape, cached):
    """Decode's failures, or else the names of the buffers that were compared."""
    from sglang.srt.runtime_context import get_context

    skipped = {"pages": cached, "window": max(0, cached - 3), "slot": 0}
    target = {name: each[skipped[name] :] for name, each in TARGET.items()}
    with get_context().override_server_args(device="cpu"), contextlib.ExitStack() as stack:
        prefill = _server(stack, "prefill", kind, page, prefill_shape)
        decode = _server(stack, "decode", kind, page, decode_shape)
        asked = request(tokens=range(5 * page))
        senders, receivers = prefill.senders(asked), decode.receivers(asked, prefill.service.address)
        for rank, receiver in zip(decode.caches, receivers, strict=True):
            until(lambda receiver=receiver: receiver.poll() == Poll.WAITING_FOR_INPUT)
            receiver.send_metadata(np.array(target["pages"]), 0, _states(rank, target), cached * page)
        for rank, sender in zip(prefill.caches, senders, strict=True):
            for key, (tensor, *_) in rank.buffers.items():
                tensor[SOURCE[key[0]]] = rank.written(key, len(SOURCE[key[0]]))
            sender.init(5, 0)
            sender.send(np.array(SOURCE["pages"][:2]))
            sender.send(np.array(SOURCE["pages"][2:]), _states(rank, SOURCE))
        until(lambda: all(each.poll() in (Poll.SUCCESS, Poll.FAILED) for each in receivers))
        if failures := {each.failure for each in receivers} - {None}:
            return failures
        until(lambda: all(each.poll() == Poll.SUCCESS for each in senders))
    for rank in decode.caches:
        for key, (tensor, *_) in rank.buffers.items():
            expected = torch.zeros_like(tensor)
            expected[target[key[0]]] = rank.written(key, len(TARGET[key[0]]))[skipped[key[0]] :]
            assert torch.equal(tensor, expected), (rank.place, key)
    return {name for rank in decode.caches for _, name, _ in rank.buffers}


@pytest.fixture(scope="module")
def hand_off():
    with fork() as process:
        yield lambda *arguments: process.submit(_hand_off, *arguments).result()


KV = {"k_buffer", "v_buffer"}
SCALED = KV | {"k_scale_buffer", "v_scale_buffer"}
STATE = {"latent", "convolution", "matrices"}


@pytest.mark.parametrize(
    ("kind", "page", "prefill", "decode", "cached", "buffers"),
    [
        ("sparse", 64, {"tp": 2}, {}, 0, {"latent", "index"}),
        ("sparse", 64, {"pp": 2}, {"tp": 2}, 2, {"latent", "index"}),
        ("scaled", 16, {"tp": 2}, {"tp": 2}, 1, SCALED),
        ("scaled", 128, {"pp": 2}, {}, 0, SCALED),
        ("scaled_window", 128, {"tp": 2}, {"tp": 2}, 4, SCALED),
        ("window", 16, {"pp": 2, "tp": 2}, {}, 1, KV),
        ("window", 1, {}, {"pp": 2, "tp": 2}, 4, KV),
        ("window", 16, {"tp": 4}, {"tp": 4}, 0, KV),
        ("kda", 16, {"tp": 4}, {}, 0, STATE),
        ("kda", 1, {"tp": 2, "pp": 2}, {"tp": 4}, 2, STATE),
        ("kda", 16, {"pp": 4}, {"pp": 4}, 0, STATE),
        ("mamba2", 1, {"tp": 2, "pp": 2}, {"tp": 2}, 0, STATE),
    ],
    ids=lambda value: "" if isinstance(value, set) else str(value),
)
def test_a_hand_off(hand_off, kind, page, prefill, decode, cached, buffers):
    assert hand_off(kind, page, prefill, decode, cached) == buffers


@pytest.mark.parametrize(("kind", "group"), [("mamba2", "mamba"), ("scaled", "block_scale")])
def test_what_cannot_be_cut_by_head_is_refused_between_unequal_ranks(hand_off, kind, group):
    [failure] = hand_off(kind, 16, {"tp": 2}, {}, 0)
    assert f"group '{group}': tp_size differs" in failure


def test_another_kind_of_state_is_refused_by_name(hand_off):
    with pytest.raises(ConfigError, match="cannot serve a model with dsa_tail state"):
        hand_off("sparse_with_tail", 128, {}, {}, 0)
