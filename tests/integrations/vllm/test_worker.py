"""Hand-offs between workers, across layouts and ranks."""

import contextlib
import time

import pytest
import torch

from pdmesh.integrations.metrics import Observations
from pdmesh.integrations.vllm.plan import DecodePlan, OfferGrowth, PrefillPlan, RequestBlocks, RoomPlan
from pdmesh.integrations.vllm.tables import TableSlice
from pdmesh.integrations.vllm.ticket import SealedTicket
from pdmesh.integrations.vllm.worker import AdapterWorker
from tests.integrations.vllm.fakes import AttentionSpec, MLAAttentionSpec, group, rank_cache

ORDERS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]


def wrapped(order="LBHNC", size=1, rank=0, tokens=4, spec=None, kv_heads=4, device="cpu"):
    """Two layers of 32 slots as vLLM makes them: views of one allocation, in any physical order."""
    spec = spec or AttentionSpec()
    heads = 1 if isinstance(spec, MLAAttentionSpec) else spec.num_head_slots or max(1, kv_heads // size)
    sizes = {"L": 2, "B": 32 // tokens, "H": heads, "N": tokens, "C": 8}
    whole = torch.zeros([sizes[axis] for axis in order], device=device).permute(
        [order.index(axis) for axis in "LBHNC"]
    )
    tensors = dict(zip("ab", whole, strict=True))
    cache = rank_cache(tensors, group({"a": spec, "b": spec}), kv_heads=kv_heads, tp_size=size, tp_rank=rank)
    return cache.pools([cache.layers]), whole


def hand_over(owners, readers, *, start=0):
    """Tokens from `start` to 19 move between tables of 8-token blocks. Returns what each reader reports."""
    with contextlib.ExitStack() as stack:
        seen = Observations()
        prefill = [stack.enter_context(contextlib.closing(AdapterWorker(each, seen))) for each in owners]
        decode = [
            stack.enter_context(contextlib.closing(AdapterWorker(each, Observations()))) for each in readers
        ]
        ticket = SealedTicket(
            addresses=tuple(each.address for each in prefill), nonce="1", prompt="2", tokens=19
        )
        for worker in prefill:
            offer = RequestBlocks("p", ticket, [TableSlice([3, 0, 2])], 19)
            worker.before_forward(PrefillPlan(offers=[offer], held=["p"]), DecodePlan())
        reports = []
        for worker in decode:  # in turn, so that a lease that ended with its first reader would show
            load = RequestBlocks("d", ticket, [TableSlice([1, 2, 0][start // 8 :], start // 8)], 19)
            worker.before_forward(PrefillPlan(), DecodePlan(loads=[load]))
            reports.append(reported(worker))
        assert [reported(worker).sent for worker in prefill] == [{"p"}] * len(prefill)
        assert seen.take() == {"ended": ["released"] * len(prefill)}
        return reports


def reported(worker):
    while not any(ended := worker.take_finished()):
        time.sleep(0.002)
    return ended


@pytest.mark.parametrize(
    ("orders", "sizes", "spec"),
    [
        *(((order, ORDERS[number - 1]), (1, 1), None) for number, order in enumerate(ORDERS)),
        (("LBHNC", "LBNHC"), (1, 2), None),
        (("BLNHC", "LBHNC"), (4, 2), None),
        (("LBHNC", "LBHNC"), (2, 8), None),
        (("LBHNC", "LBNHC"), (2, 4), MLAAttentionSpec()),
    ],
)
def test_each_rank_gets_its_heads_of_the_tokens_that_it_lacks(orders, sizes, spec):
    model = torch.rand(2, 8, 4, 4, 8)
    owners, readers = (
        [wrapped(order, size, rank, spec=spec) for rank in range(size)]
        for order, size in zip(orders, sizes, strict=True)
    )

    def heads(rank, size):
        first = 0 if spec else rank * 4 // size
        return model[:, :, first : first + (1 if spec else max(1, 4 // size))]

    for rank, (_, tensor) in enumerate(owners):
        tensor.copy_(heads(rank, sizes[0]))
    reports = hand_over([pool for pool, _ in owners], [pool for pool, _ in readers], start=8)
    assert reports == [(set(), {"d"}, set())] * sizes[1]
    for rank, (_, tensor) in enumerate(readers):
        expected = torch.zeros_like(tensor)
        expected[:, [4, 5, 0]] = heads(rank, sizes[1])[:, [0, 1, 4]]  # the kernel's blocks are half of vLLM's
        assert torch.equal(tensor, expected)


@pytest.mark.parametrize(
    ("theirs", "fits"),
    [({}, True), ({"size": 2}, False), ({"order": "LBNHC"}, False), ({"tokens": 8}, False)],
)
def test_a_packed_page_fits_only_its_like_and_a_failed_load_counts_as_received(theirs, fits):
    spec = AttentionSpec(num_head_slots=2)
    owners = [wrapped(spec=spec, rank=rank, **theirs)[0] for rank in range(theirs.get("size", 1))]
    assert hand_over(owners, [wrapped(spec=spec)[0]]) == [(set(), {"d"}, set() if fits else {"d"})]


def test_a_rooms_lease_is_counted_before_the_scheduler_hears_of_its_end():
    with contextlib.closing(AdapterWorker(wrapped()[0], seen := Observations())) as worker:
        ticket = SealedTicket(addresses=(worker.address,), nonce="1", prompt="2", tokens=8)
        growth = OfferGrowth(RequestBlocks("a", ticket, [TableSlice([1])], 8), first=True, last=False)
        worker.after_forward(PrefillPlan(rooms=RoomPlan(growth=[growth])))
        worker.close()
        worker.take_finished()
        assert seen.take() == {"ended": ["cancelled"]}
        assert [worker.take_news() for _ in range(2)] == [([], [ticket.key]), ([], [])]


@pytest.mark.parametrize("held", [True, False], ids=["held", "withdrawn"])
def test_vllm_hears_of_an_early_offers_end_only_if_it_holds_the_blocks(held):
    with contextlib.ExitStack() as stack:
        prefill, decode = (
            stack.enter_context(contextlib.closing(AdapterWorker(wrapped()[0], Observations()))) for _ in "pd"
        )
        ticket = SealedTicket(addresses=(prefill.address,), nonce="1", prompt="2", tokens=8)
        blocks = RequestBlocks("a", ticket, [TableSlice([1])], 8)
        prefill.after_forward(PrefillPlan(early_offers=[blocks]))
        prefill.before_forward(PrefillPlan(withdrawals=[] if held else ["a"]), DecodePlan())
        decode.before_forward(PrefillPlan(), DecodePlan(loads=[blocks]))
        assert reported(decode).failed == (set() if held else {"a"})
        assert not any(prefill.take_finished())
        if held:
            prefill.before_forward(PrefillPlan(held=["a"]), DecodePlan())
            assert reported(prefill).sent == {"a"}
