"""The worker on the lazy GPU, with steps queued ahead of it as vLLM's asynchronous scheduling has them."""

import contextlib

import pytest
import torch

from pdmesh.data.device import record_event
from pdmesh.integrations.metrics import Observations
from pdmesh.integrations.vllm.plan import DecodePlan, OfferGrowth, PrefillPlan, RequestBlocks, RoomPlan
from pdmesh.integrations.vllm.tables import TableSlice
from pdmesh.integrations.vllm.ticket import SealedTicket
from pdmesh.integrations.vllm.worker import AdapterWorker
from tests.integrations.vllm.test_worker import reported, wrapped

KV, STALE = 1.0, 2.0


class Rank:
    """A worker, driven as vLLM's model runner drives it. Layer 0 is the model's and layer 1 a drafter's."""

    def __init__(self, gpu, stack, device):
        pools, self.cache = wrapped(device=device)
        options = {"transport": "tcp", "staging_mib": 1}
        self.worker = stack.enter_context(contextlib.closing(AdapterWorker(pools, Observations(), **options)))
        self._gpu = gpu

    def step(self, prefill=None, decode=None, *, writes=None):
        """Queue a step. Returns the event of its output, and a probe that is set once it has begun."""
        prefill = prefill or PrefillPlan()
        self.worker.before_forward(prefill, decode or DecodePlan())
        begun = self._gpu.probe()
        if writes:
            self.cache[0].fill_(writes)
        self.worker.forward_queued()
        output = record_event(self._gpu.device)
        if writes:
            self.cache[1].fill_(writes)
        self.worker.after_forward(prefill)
        return output, begun

    def idle_step(self, prefill=None, decode=None):
        self.worker.before_forward(prefill or PrefillPlan(), decode or DecodePlan())
        self.worker.after_forward(PrefillPlan())

    def has_kv(self):
        return torch.equal(self.cache[:, 2:4].cpu(), torch.full((2, 2, 4, 4, 8), KV))


@pytest.fixture
def rank_on(gpu):
    with contextlib.ExitStack() as stack:
        yield lambda device: Rank(gpu, stack, device)


def request_of(prefill):
    ticket = SealedTicket(addresses=(prefill.worker.address,), nonce="1", prompt="2", tokens=8)
    return RequestBlocks("a", ticket, [TableSlice([1])], 8)


@pytest.mark.parametrize("early", [True, False], ids=["early", "late"])
def test_an_offer_follows_its_own_steps_drafter_and_forces_no_later_step(gpu, rank_on, early):
    prefill, decode = rank_on(gpu.device), rank_on("cpu")
    request = request_of(prefill)
    output, _ = prefill.step(PrefillPlan(early_offers=[request] if early else []), writes=KV)
    _, next_step = prefill.step()
    output.synchronize()  # the scheduler learns that the request has ended
    prefill.step(PrefillPlan(offers=[] if early else [request], held=["a"]))
    decode.idle_step(decode=DecodePlan(loads=[request]))
    assert reported(decode.worker) == (set(), {"a"}, set())
    assert decode.has_kv()
    assert not next_step.is_set()


def test_each_growth_of_a_room_follows_its_own_steps_drafter(gpu, rank_on):
    prefill, decode = rank_on(gpu.device), rank_on("cpu")
    request = request_of(prefill)
    nothing = request._replace(slices=[TableSlice([])])
    for more, first, last, writes in [(nothing, True, False, STALE), (request, False, False, KV)]:
        prefill.step(PrefillPlan(rooms=RoomPlan(growth=[OfferGrowth(more, first, last)])), writes=writes)
    prefill.step(PrefillPlan(rooms=RoomPlan(growth=[OfferGrowth(nothing, False, True)])))
    _, next_step = prefill.step()
    decode.idle_step(decode=DecodePlan(loads=[request]))
    assert reported(decode.worker) == (set(), {"a"}, set())
    assert decode.has_kv()
    assert not next_step.is_set()


@pytest.mark.parametrize("last_writer", ["a drafter", "an idle step", "start-up"])
def test_a_load_follows_its_blocks_last_writer_and_forces_no_later_step(gpu, rank_on, last_writer):
    prefill, decode = rank_on("cpu"), rank_on(gpu.device)
    request = request_of(prefill)
    prefill.cache.fill_(KV)
    prefill.idle_step(PrefillPlan(offers=[request]))
    if last_writer == "start-up":
        decode.worker.close()
        decode.cache.fill_(STALE)
        decode.worker.open()
    else:
        output, _ = decode.step(writes=STALE)
        output.synchronize()  # the scheduler frees the blocks
    if last_writer == "an idle step":
        decode.cache.zero_()
        decode.idle_step()
    _, running = decode.step()
    decode.step(decode=DecodePlan(loads=[request]))
    assert reported(decode.worker) == (set(), {"a"}, set())
    assert not running.is_set()
    assert decode.has_kv()


def test_a_load_into_blocks_that_vllm_has_yet_to_zero_follows_that(gpu, rank_on):
    prefill, decode = rank_on("cpu"), rank_on(gpu.device)
    request = request_of(prefill)
    prefill.cache.fill_(KV)
    prefill.idle_step(PrefillPlan(offers=[request]))
    decode.step()
    decode.cache.zero_()
    _, own_step = decode.step(decode=DecodePlan(loads=[request], overwritten={"a"}))
    assert reported(decode.worker) == (set(), {"a"}, set())
    assert not own_step.is_set()
    assert decode.has_kv()
