"""Prefill's bookkeeping in vLLM's scheduler."""

import functools
from types import SimpleNamespace
from unittest import mock

import pytest

from pdmesh.integrations.metrics import Observations
from pdmesh.integrations.vllm.plan import PrefillPlan
from pdmesh.integrations.vllm.prefill import PrefillScheduler, cut_prompt
from pdmesh.integrations.vllm.rooms.offers import RoomScheduler
from pdmesh.integrations.vllm.tables import TableSlice
from pdmesh.integrations.vllm.ticket import SealedTicket, prompt_hash
from tests.integrations.vllm.fakes import FULL, KEYS, STATE, TICKET, request

TABLES = [[1, 2, 3]]


def scheduler(*rules, seen=None):
    rules = rules or [FULL]
    made = PrefillScheduler(KEYS, rules, seen or Observations(), RoomScheduler(rules, mock.Mock()))
    made.addresses = ("127.0.0.1:9",)
    return made


def arrived(prefill, name="a", **fields):
    plain = {"resumable": False, "skip_reading_external_kv": False, "truncate_block_hashes": mock.Mock()}
    leg = request(
        name, kv_transfer_params={"do_remote_decode": True}, num_computed_tokens=0, **plain | fields
    )
    leg._all_token_ids = list(leg.prompt_token_ids)
    prefill.on_new_request(leg, functools.partial(cut_prompt, hash_block_size=4, hash_lookahead=0))
    return leg


def step(prefill, leg, tokens, tables=TABLES):
    prefill.on_scheduled({leg.request_id: tokens, "another's": 1}, lambda _: tables)
    leg.num_computed_tokens += tokens
    return prefill.take_plan()


def test_the_offer_is_made_in_the_step_that_ends_the_prompt():
    prefill = scheduler()
    leg = arrived(prefill)
    assert step(prefill, leg, 6) == PrefillPlan()
    (offer,) = step(prefill, leg, 4).early_offers
    assert (offer.slices, offer.tokens) == ([TableSlice([1, 2, 3])], 9)
    assert prefill.on_finished(leg, TABLES, completed=True) == (True, offer.ticket.seal(KEYS))
    assert prefill.take_plan() == PrefillPlan(held=["a"])


@pytest.mark.parametrize(("tables", "completed"), [(TABLES, False), ([[]], True), ([[4, 5, 6]], True)])
def test_no_ticket_names_an_offer_whose_blocks_were_given_up(tables, completed):
    prefill = scheduler()
    leg = arrived(prefill)
    (early,) = step(prefill, leg, 10).early_offers
    held, ticket = prefill.on_finished(leg, tables, completed=completed)
    plan = prefill.take_plan()
    assert plan.withdrawals == ["a"]
    assert ticket != early.ticket.seal(KEYS)
    assert [offer.slices for offer in plan.offers] == [[TableSlice([4, 5, 6])]] * held


def test_a_preempted_request_is_offered_anew_even_in_the_same_blocks():
    prefill = scheduler()
    leg = arrived(prefill)
    (first,) = step(prefill, leg, 10).early_offers
    leg.num_computed_tokens = 0
    plan = step(prefill, leg, 10)
    assert plan.withdrawals == ["a"]
    assert plan.early_offers[0].ticket.key != first.ticket.key


def test_prefill_holds_one_copy_for_all_the_samples_of_a_request():
    prefill = scheduler(seen=(seen := Observations()))
    legs = [arrived(prefill, name) for name in ("0_a", "1_a", "0_b", "2_a")]
    assert [len(step(prefill, leg, 10).early_offers) for leg in legs] == [1, 0, 1, 0]
    offers = [prefill.on_finished(leg, TABLES, completed=True) for leg in legs[:3]]
    assert [held for held, _ in offers] == [True, False, True]
    assert offers[0][1] == offers[1][1] != offers[2][1]
    prefill.on_sent(["0_a", "another connector's"])
    assert prefill.on_finished(legs[3], TABLES, completed=True)[0]
    assert seen.take() == {"leases": [1, 2, 1, 2]}


@pytest.mark.parametrize(("tokens", "doubtful"), [(10, True), (12, False)], ids=["another's load", "drafts"])
def test_a_room_is_not_sealed_by_a_step_whose_kv_may_not_stand(tokens, doubtful):
    manager = mock.MagicMock(get_block_ids=lambda _: TABLES)
    rooms, leg = RoomScheduler([FULL], lambda: manager), request(num_computed_tokens=0)
    rooms.add(leg, TICKET, late=False)
    rooms.on_scheduled({"a": tokens}, doubtful=doubtful)
    leg.num_computed_tokens = 10
    rooms.on_finished(leg, TABLES, completed=True)
    growth = [(each.more.slices, each.last) for each in rooms.take_plan().growth]
    assert growth == [([TableSlice([])], False), ([TableSlice([1, 2, 3])], True)]


@pytest.mark.parametrize("computed", [9, 10])
def test_a_state_is_offered_only_at_the_cut_and_under_the_whole_prompts_hash(computed):
    prefill, prompt = scheduler(STATE), list(range(10))
    leg = arrived(prefill, prompt_token_ids=prompt, max_tokens=5)
    assert (leg.prompt_token_ids, leg._all_token_ids) == (prompt[:9], prompt[:9])
    assert (leg.num_prompt_tokens, leg.max_tokens, len(prompt)) == (9, 1, 10)
    leg.truncate_block_hashes.assert_called_once_with(4, 0)
    leg.num_computed_tokens = computed
    held, sealed = prefill.on_finished(leg, [[0, 0, 3]], completed=True)
    assert held == (computed == 9)
    if held:
        assert SealedTicket.unseal(sealed, KEYS).prompt == prompt_hash(request())


@pytest.mark.parametrize(
    "fields",
    [
        {"mm_features": [SimpleNamespace(identifier="cat", mm_position=SimpleNamespace(offset=6, length=4))]},
        {"resumable": True},
        {"skip_reading_external_kv": True},
    ],
)
def test_a_prompt_that_cannot_be_cut_is_not_offered(fields):
    prefill = scheduler(STATE)
    leg = arrived(prefill, **fields)
    assert (leg.num_prompt_tokens, step(prefill, leg, 10)) == (10, PrefillPlan())
    assert prefill.on_finished(leg, TABLES, completed=True) == (False, None)
