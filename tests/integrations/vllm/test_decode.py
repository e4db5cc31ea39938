"""Decode's bookkeeping in vLLM's scheduler."""

import msgspec
import pytest

from pdmesh.integrations.metrics import Observations
from pdmesh.integrations.vllm.decode import DecodeScheduler
from pdmesh.integrations.vllm.plan import DecodePlan, RequestBlocks
from pdmesh.integrations.vllm.tables import TableSlice
from pdmesh.integrations.vllm.ticket import prompt_hash
from tests.integrations.vllm.fakes import FULL, KEYS, STATE, TICKET, request

OURS = msgspec.structs.replace(TICKET, prompt=prompt_hash(request()))


@pytest.fixture
def scheduler():
    return DecodeScheduler(KEYS, [FULL], Observations())


@pytest.fixture
def ticket():
    return OURS.seal(KEYS)


def test_a_request_loads_what_it_lacks_and_only_once(scheduler, ticket):
    scheduler.on_new_request(decode_request := request(ticket=ticket))
    assert [scheduler.loadable_tokens(decode_request, cached) for cached in (0, 8, 4)] == [9, 1, 5]
    scheduler.on_allocated(decode_request, [[0, 2, 3]], 5)
    assert scheduler.take_plan() == DecodePlan(
        loads=[RequestBlocks("a", OURS, [TableSlice([2, 3], skip=1)], 9)]
    )
    scheduler.on_received(["a"])
    assert scheduler.loadable_tokens(decode_request, 0) == 0  # as after a failed load or a preemption
    scheduler.on_allocated(decode_request, [], 0)
    scheduler.on_finished(decode_request)
    assert scheduler.take_plan() == DecodePlan()


@pytest.mark.parametrize(
    ("written", "overwritten"), [([[3], [], [9]], set()), ([[], [3], []], {"a"}), ([[], [], [2]], {"a"})]
)
def test_a_load_is_marked_if_a_step_in_flight_zeroes_or_copies_to_its_blocks(ticket, written, overwritten):
    scheduler = DecodeScheduler(KEYS, [FULL], Observations(), steps_in_flight=2)
    for blocks in written[:-1]:
        scheduler.take_plan(blocks)
    scheduler.on_new_request(decode_request := request(ticket=ticket))
    scheduler.on_allocated(decode_request, [[1, 2, 3]], 9)
    assert scheduler.take_plan(written[-1]).overwritten == overwritten


def test_a_load_that_vllm_shortens_starts_after_the_cached_tokens(scheduler, ticket):
    scheduler.on_new_request(decode_request := request(ticket=ticket))
    assert scheduler.loadable_tokens(decode_request, 4) == 5
    scheduler.on_allocated(decode_request, [[0, 2]], 4)
    assert scheduler.take_plan().loads == [RequestBlocks("a", OURS, [TableSlice([2], skip=1)], 8)]


def test_samples_wait_for_the_one_that_loads_and_an_abort_cancels_it(scheduler, ticket):
    first, second = request("0_a", ticket=ticket), request("1_a", ticket=ticket)
    scheduler.on_new_request(first)
    scheduler.on_new_request(second)
    scheduler.on_allocated(first, [[1, 2, 3]], 9)
    scheduler.on_finished(first)
    assert (scheduler.take_plan().cancels, scheduler.loadable_tokens(second, 0)) == (["0_a"], None)
    scheduler.on_received(["0_a"])
    assert scheduler.loadable_tokens(second, 0) == 0


def test_a_ticket_is_released_once_no_request_can_use_it(scheduler, ticket):
    owner, other = request("first prompt", ticket=ticket), request("second prompt", 11, ticket)
    scheduler.on_new_request(owner)
    scheduler.on_new_request(other)
    assert scheduler.loadable_tokens(other, 0) == 0
    scheduler.on_allocated(other, [], 0)
    assert scheduler.take_plan() == DecodePlan(holds=[OURS])
    scheduler.on_finished(owner)
    scheduler.on_finished(other)
    assert scheduler.take_plan() == DecodePlan(releases=[OURS])


def test_a_ticket_that_must_queue_is_held_from_its_arrival(scheduler, ticket):
    scheduler.on_new_request(request("another prompt", 11, ticket))
    assert scheduler.take_plan() == DecodePlan()
    scheduler.on_new_request(request(ticket=ticket))
    assert [scheduler.take_plan().holds for _ in range(2)] == [[OURS], []]


def test_a_state_is_not_loaded_past_the_tokens_that_decode_must_compute(ticket):
    scheduler = DecodeScheduler(KEYS, [FULL, STATE], Observations(), recomputed=2)
    scheduler.on_new_request(decode_request := request(ticket=ticket))
    assert scheduler.loadable_tokens(decode_request, 0) == 0


@pytest.mark.parametrize(
    ("tokens", "states"), [(8, [0, 5]), (9, [0, 4, 5])], ids=["shortened", "a checkpoint"]
)
def test_a_load_that_would_leave_a_wrong_state_fails(ticket, tokens, states):
    scheduler = DecodeScheduler(KEYS, [FULL, STATE], Observations())
    scheduler.on_new_request(decode_request := request(ticket=ticket))
    assert scheduler.loadable_tokens(decode_request, 0) == 9
    scheduler.on_allocated(decode_request, [[1, 2, 3], states], tokens)
    assert scheduler.take_plan() == DecodePlan(releases=[OURS], failures=["a"])
