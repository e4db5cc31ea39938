"""The bookkeeping in vLLM's scheduler."""

import pytest

from pdmesh.integrations.vllm.plan import StepPlan, TokenSpan
from pdmesh.integrations.vllm.scheduler import AdapterScheduler
from pdmesh.integrations.vllm.ticket import SealedTicket
from tests.integrations.vllm.fakes import KEYS, request


@pytest.fixture
def scheduler():
    made = AdapterScheduler(KEYS, 4)
    made.addresses = ("127.0.0.1:9",)
    return made


@pytest.fixture
def ticket(scheduler):
    _, sealed = scheduler.offer(request("prefill"), [5, 6, 7])
    scheduler.take_plan()
    return sealed


def test_a_request_loads_what_it_lacks_and_only_once(scheduler, ticket):
    scheduler.on_new_request(decode_request := request(ticket=ticket))
    assert [scheduler.loadable_tokens(decode_request, cached) for cached in (0, 8, 4)] == [9, 1, 5]
    scheduler.on_allocated(decode_request, [1, 2, 3], 5)
    assert scheduler.take_plan() == StepPlan(
        loads=[TokenSpan("a", SealedTicket.unseal(ticket, KEYS), [1, 2, 3], range(4, 9))]
    )
    scheduler.on_received(["a"])
    assert scheduler.loadable_tokens(decode_request, 0) == 0  # as after a failed load or a preemption
    scheduler.on_allocated(decode_request, [], 0)
    scheduler.on_finished(decode_request)
    assert scheduler.take_plan() == StepPlan()


def test_a_load_that_vllm_shortens_starts_after_the_cached_tokens(scheduler, ticket):
    scheduler.on_new_request(decode_request := request(ticket=ticket))
    assert scheduler.loadable_tokens(decode_request, 4) == 5
    scheduler.on_allocated(decode_request, [1, 2], 4)
    assert [span.tokens for span in scheduler.take_plan().loads] == [range(4, 8)]


def test_samples_wait_for_the_one_that_loads_and_an_abort_cancels_it(scheduler, ticket):
    first, second = request("0_a", ticket=ticket), request("1_a", ticket=ticket)
    scheduler.on_new_request(first)
    scheduler.on_new_request(second)
    scheduler.on_allocated(first, [1, 2, 3], 9)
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
    assert scheduler.take_plan() == StepPlan()
    scheduler.on_finished(owner)
    scheduler.on_finished(other)
    assert scheduler.take_plan() == StepPlan(releases=[SealedTicket.unseal(ticket, KEYS)])


def test_prefill_holds_one_copy_for_all_the_samples_of_a_request(scheduler):
    offers = [scheduler.offer(request(name), [1, 2, 3]) for name in ("0_a", "1_a", "0_b")]
    assert [held for held, _ in offers] == [True, False, True]
    assert offers[0][1] == offers[1][1] != offers[2][1]
    scheduler.on_sent(["0_a", "another connector's"])
    assert scheduler.offer(request("2_a"), [1, 2, 3])[0]
    assert scheduler.observations.take() == {"leases": [1, 2, 1, 2]}
