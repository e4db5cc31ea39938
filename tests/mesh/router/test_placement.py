"""The choice of nodes, and the index of their caches."""

import random
import sys
import typing
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdmesh.cache.events import POOL
from pdmesh.config.schema import RoutingConfig
from pdmesh.mesh.protocol.membership import NodeLoad
from pdmesh.mesh.router.placement import POLICIES, Placement, Policy
from pdmesh.mesh.router.prefix_index import PROBES, PrefixIndex

B = 16
HASHES = list(range(100))
TOKENS = 100 * B + 1


def placement_of(policy="cache_aware", *, seed=0, min_split_tokens=0, **roles):
    placement = Placement(RoutingConfig(policy=policy, min_split_tokens=min_split_tokens), B, seed=seed)
    for node, role in roles.items():
        placement.add(node, role)
    return placement


def peek(placement, now=0, **options):
    """The choice for the long prompt, which then ends."""
    if choice := placement.place(TOKENS, HASHES, now, **options):
        placement.finish(choice)
    return choice


def test_infinite_costs_still_choose_a_node_of_the_right_role(monkeypatch):
    endless = Policy(lambda table, missing: (np.full(len(table), np.inf),) * 2, uses_caches=False)
    monkeypatch.setitem(POLICIES, "least_load", endless)
    placement = placement_of("least_load", d="decode", p="prefill", gone="decode")
    placement.remove("gone")
    assert {(choice.decode, choice.prefill) for choice in (peek(placement) for _ in range(4))} == {("d", "p")}


@pytest.mark.parametrize("policy", ["cache_aware", "least_load", "round_robin"])
def test_idle_nodes_take_turns(policy):
    placement = placement_of(policy, a="decode", b="decode", p="prefill", q="prefill")
    choices = [peek(placement) for _ in range(4)]
    assert Counter(choice.decode for choice in choices) == {"a": 2, "b": 2}
    assert Counter((choice.prefill, choice.spare_prefill) for choice in choices) == {
        ("p", "q"): 2,
        ("q", "p"): 2,
    }


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("cache_aware", "warm"), ("least_load", "idle"), ("round_robin", "busy idle warm")],
)
def test_each_policy_heeds_what_it_names(policy, expected):
    placement = placement_of(policy, warm="both", idle="both", busy="both")
    for node, load in (("warm", NodeLoad(running=1)), ("busy", NodeLoad(prompt_tokens=10**6))):
        placement.stored(node, "device", HASHES)
        placement.report(node, load)
    assert {peek(placement).decode for _ in range(6)} == set(expected.split())


def test_a_queue_outweighs_a_prefix_which_the_busy_node_then_lends():
    placement = placement_of(warm="both", cold="both")
    placement.stored("warm", "device", HASHES[:50])
    placement.report("warm", NodeLoad(prompt_tokens=4 * 50 * B - 1))
    assert (peek(placement).decode, peek(placement).peer) == ("warm", None)
    placement.report("warm", NodeLoad(prompt_tokens=4 * 50 * B + 1))
    choice = peek(placement)
    assert (choice.decode, choice.peer, choice.cached_tokens) == ("cold", "warm", 50 * B)


@pytest.mark.parametrize(
    ("medium", "blocks", "role", "capabilities", "peer"),
    [
        ("device", 18, "both", None, "lender"),
        ("device", 17, "both", None, None),
        ("disk", 100, "both", None, None),
        ("device", 100, None, None, None),
        ("device", 100, "both", "other", None),
    ],
)
def test_a_peer_lends_a_usefully_longer_prefix_from_its_pool(medium, blocks, role, capabilities, peer):
    placement = placement_of(node="both")
    placement.stored("node", "host", HASHES[:10])
    placement.add("lender", "both", capabilities=capabilities)
    placement.set_role("lender", role)
    placement.stored("lender", medium, HASHES[:blocks])
    placement.report("lender", NodeLoad(prompt_tokens=10**6))
    assert (peek(placement).decode, peek(placement).peer) == ("node", peer)


def test_prefill_follows_the_prefix_and_decode_the_load():
    placement = placement_of(a="decode", b="decode", p="prefill", q="prefill")
    for node in "aq":
        placement.stored(node, "device", HASHES[:50])
        placement.report(node, NodeLoad(running=2))
    assert (peek(placement).decode, peek(placement).prefill) == ("b", "q")


@pytest.mark.parametrize(("least", "prefill"), [(0, "p"), (B + 1, "p"), (B + 2, None)])
def test_few_missing_tokens_are_computed_locally(least, prefill):
    placement = placement_of(min_split_tokens=least, d="decode", p="prefill")
    placement.stored("d", "device", HASHES[:99])
    assert peek(placement).prefill == prefill


def test_only_a_decode_node_is_paired_and_only_with_its_kind():
    placement = placement_of("round_robin", both="both", old="decode", old_prefill="prefill")
    placement.add("new", "decode", capabilities=2)
    placement.add("newer_prefill", "prefill", capabilities=3)
    choices = [peek(placement) for _ in range(6)]
    assert {(choice.decode, choice.prefill, choice.spare_prefill) for choice in choices} == {
        ("both", None, None),
        ("old", "old_prefill", None),
        ("new", None, None),
    }


def test_silent_draining_and_avoided_nodes_get_nothing():
    placement = placement_of(d="decode", p="prefill")
    placement.report("p", NodeLoad(), until=1)
    placement.report("d", NodeLoad(), until=2)
    assert (peek(placement, 0.9).prefill, peek(placement, 1).prefill, peek(placement, 2)) == ("p", None, None)
    assert peek(placement, avoid={"d", "gone"}) is placement.mean_load(0, {"d"}) is None
    placement.set_role("d", None)
    assert peek(placement) is None
    placement.set_role("p", "both")
    assert peek(placement).decode == "p"


def test_a_node_that_has_room_and_length_for_the_prompt_comes_first():
    placement = placement_of("least_load", full="both", busy="both")
    placement.add("short", "both", max_length=TOKENS)
    placement.report("full", NodeLoad(free_blocks=10))
    placement.report("busy", NodeLoad(running=5, free_blocks=101))
    assert peek(placement).decode == "busy"
    assert peek(placement, avoid={"full", "busy"}).decode == "short"


def test_a_node_with_a_queue_has_no_room():
    placement = placement_of("least_load", blocked="decode", busy="decode")
    placement.report("blocked", NodeLoad(waiting=1, free_blocks=1000))
    placement.report("busy", NodeLoad(running=5, free_blocks=1000))
    assert peek(placement).decode == "busy"


def test_a_burst_between_heartbeats_uses_up_the_room():
    placement = placement_of(p="prefill", roomy="decode", full="decode")
    placement.report("roomy", NodeLoad(free_blocks=101))
    placement.report("full", NodeLoad(free_blocks=0))
    chosen = [placement.place(TOKENS, HASHES, 0).decode for _ in range(11)]
    assert (chosen[0], chosen.count("roomy")) == ("roomy", 6)


def test_own_work_counts_at_once_and_only_once():
    placement = placement_of(d="decode", p="prefill")
    choice = placement.place(TOKENS, HASHES, 0)
    assert placement.mean_load(0) == 256
    for load in (NodeLoad(), NodeLoad(running=1)):  # from before the request arrived, and from after
        placement.report("d", load)
        assert placement.mean_load(0) == 256
    placement.set_role("d", None)
    placement.set_role("p", "both")
    assert placement.mean_load(0) == 256 + TOKENS
    for end in (placement.first_token, placement.first_token, placement.finish):
        end(choice)
        assert placement.mean_load(0) == 0


def test_a_new_node_inherits_nothing_from_the_one_whose_row_it_takes():
    placement = placement_of(old="both")
    placement.stored("old", "device", HASHES)
    choice = placement.place(TOKENS, HASHES, 0)
    placement.remove("old")
    placement.add("new", "both")
    placement.report("new", NodeLoad(running=4))
    placement.finish(choice)
    assert (placement.mean_load(0), peek(placement).cached_tokens) == (4 * 256, 0)


def test_routers_do_not_all_fill_the_one_idle_node():
    nodes, loads = {f"n{number}": "both" for number in range(8)}, Counter()
    loads.update(dict.fromkeys(list(nodes)[1:], 20))
    routers = [placement_of(seed=seed, **nodes) for seed in range(4)]
    for router in routers:
        for node in nodes:
            router.report(node, NodeLoad(running=loads[node]), routers=len(routers))
    firsts = []
    for router in routers:
        choices = [router.place(0, [], 0).decode for _ in range(21)]
        loads.update(choices)
        firsts.append(next(node for node in choices if node != "n0"))
    assert set(loads.values()) == {28}
    assert len(set(firsts)) > 1


def test_a_shared_first_block_does_not_send_everything_to_one_node():
    placement, draw = placement_of(**{f"n{number}": "both" for number in range(8)}), random.Random(0)
    running, requests, hits = [], Counter(), 0
    for _ in range(800):
        talk = draw.randrange(80)
        hashes = ["system", *((talk, block) for block in range(40))]
        running.append(choice := placement.place(len(hashes) * B + 1, hashes, 0))
        placement.stored(choice.decode, "device", hashes)
        placement.first_token(choice)
        requests[choice.decode] += 1
        hits += choice.cached_tokens > B and not choice.peer
        if len(running) > 8:
            placement.finish(running.pop(0))
    assert hits == 720
    assert max(requests.values()) < 140


def lines_run(work):
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    former = sys.gettrace()
    sys.settrace(count)
    try:
        work()
    finally:
        sys.settrace(former)
    return lines


def test_the_python_that_a_choice_runs_does_not_grow_with_nodes_or_blocks():
    placement, hashes = placement_of(), list(range(8192))
    for node in range(1000):
        placement.add(node, "prefill" if node % 2 else "decode")
        placement.stored(node, "device", hashes[: 1 + node // 8])
    placement.stored(7, "device", hashes[:8000])
    assert lines_run(lambda: placement.place(len(hashes) * B, hashes, 0)) < 1000


change = st.tuples(
    st.sampled_from([0, 7, 8, 70]), st.sampled_from(["device", "host", None]), st.integers(0, 100)
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(change, max_size=20))
def test_the_index_agrees_with_a_plain_count(changes):
    index, held = PrefixIndex(), {"device": [0] * 71, "host": [0] * 71}
    for node, medium, depth in changes:
        if medium:
            index.store(node, medium, HASHES[:depth])
            index.evict(node, medium, HASHES[depth:])
            held[medium][node] = depth
        else:
            index.forget(node)
            held["device"][node] = held["host"][node] = 0
    depths, pool = np.maximum(*held.values()), np.array(held["device"])
    assert [index.depth(node, HASHES) for node in range(71)] == list(depths)
    assert all(0 <= short <= depths.max() / PROBES for short in depths - index.depths(71, HASHES))
    among = np.arange(71) != 7
    depth, lenders = index.lenders(among, HASHES)
    assert depth == pool[among].max()
    assert list(lenders) == list(among & (pool == depth) & (depth > 0))
    assert len(index) == depths.max()


def test_the_config_allows_exactly_the_policies_that_exist():
    assert set(typing.get_args(typing.get_type_hints(RoutingConfig)["policy"])) == set(POLICIES)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_pair_whose_link_is_down_is_not_chosen_until_it_is_up_again(policy):
    placement = placement_of(policy, d="decode", p="prefill", q="prefill")

    def chosen():
        choices = [peek(placement) for _ in range(4)]
        return {(choice.prefill, choice.spare_prefill, choice.links_down) for choice in choices}

    placement.set_links_down("d", ["p", "a stranger"])
    assert chosen() == {("q", None, False)}
    placement.set_links_down("d", ["p", "q"])
    assert chosen() == {(None, None, True)}
    placement.remove("p")
    placement.add("new", "prefill")  # in the same row
    assert chosen() == {("new", None, False)}
    placement.set_links_down("d", [])
    assert chosen() == {("new", "q", False), ("q", "new", False)}


def test_a_node_that_can_split_is_preferred_to_one_that_is_cut_off():
    placement = placement_of(cut="decode", whole="decode", p="prefill")
    placement.set_links_down("cut", ["p"])
    assert {peek(placement).decode for _ in range(4)} == {"whole"}


def test_no_peer_is_named_that_the_worker_cannot_read_from():
    placement = placement_of(d="both", lender="prefill")
    placement.stored("lender", POOL, HASHES)
    assert peek(placement).peer == "lender"
    placement.set_links_down("d", ["lender"])
    assert peek(placement).peer is None
