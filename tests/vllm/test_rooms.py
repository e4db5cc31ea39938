"""What a pdmesh node asks of the adapter, under vLLM's real scheduler: cards, rooms, reports and prefixes."""

import dataclasses
import itertools
import random
import secrets

import pytest

from pdmesh import InvalidRequest
from tests.vllm.servers import until
from tests.vllm.test_families import FAMILIES, recomputed

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]

PROMPT = list(range(1, 201))  # five steps of 48 tokens, in blocks of 32
LASTING = {"lease_seconds": 600, "timeout_seconds": 600}  # so that no test passes by a time-out
HYBRID = ("state", "window", "full")
LOCAL = {
    "outcome": "local",
    "transport": None,
    "nbytes": 0,
    "seconds": 0.0,
    "wait_seconds": 0.0,
    "staged": False,
    "error": None,
}


def describe(server):
    request = server.add([1], {"pdmesh_describe": True}, max_tokens=1)
    server.run(request)
    server.computed -= 1
    return server.outputs[request.request_id].kv_transfer_params["pdmesh_server"]


class Room:
    """The two legs of one request, as a node sends them."""

    def __init__(self, prefill, decode, prompt=PROMPT, wait=600):
        self.prefill, self.decode, self.prompt = prefill, decode, prompt
        self.card = describe(prefill)["card"]
        self.shared = {"pdmesh_room": secrets.token_hex(16), "pdmesh_wait": wait}

    def first(self, params=None, **options):
        params = {**(params or {}), "do_remote_decode": True, **self.shared}
        return self.prefill.add(self.prompt, params, **{"max_tokens": 1, **options})

    def second(self, params=None, **options):
        params = {"do_remote_prefill": True, "pdmesh_card": self.card, **self.shared, **(params or {})}
        return self.decode.add(self.prompt, params, **{"max_tokens": 1, **options})

    def run(self, *requests):
        """Step both servers until these have ended. Returns the last one's report."""

        def ended():
            self.prefill.step()
            self.decode.step()
            return all(request.is_finished() for request in requests)

        until(ended, "both legs", pause=0.001)
        return report(self.decode, requests[-1])

    def wait_for_bytes(self, nbytes):
        """Step decode alone, until it has read so much."""
        connectors = [each.connector._worker._rank.connector for each in self.decode.workers]

        def read():
            self.decode.step()
            return sum(sum(each.bytes_read.values()) for each in connectors)

        until(lambda: read() >= nbytes, "the chunks so far", pause=0.001)
        assert read() == nbytes


def report(server, request):
    return server.outputs[request.request_id].kv_transfer_params["pdmesh_load"]


def fate(load):
    return load["outcome"], load["error"]


def block_bytes(server, layer=None):
    tensors = [each for worker in server.workers for each in worker.tensors.items()]
    return sum(tensor[0].nbytes for name, tensor in tensors if layer in (None, name))


def spoil_free_blocks(server):
    """What vLLM may do to any block that has no reference, before a worker hears from the scheduler."""
    blocks = server.scheduler.kv_cache_manager.block_pool.blocks
    free = [block.block_id for block in blocks if not block.ref_cnt and not block.is_null]
    for tensor in (tensor for worker in server.workers for tensor in worker.blocks()):
        tensor[free] = 0


def only_lease(worker):
    (lease,) = worker.connector._worker._rooms._leases.values()
    return lease


def preempt(server, request):
    server.scheduler.running.remove(request)
    server.scheduler._preempt_request(request, 0, drop_stale_output=True)


@pytest.fixture
def scheduling_ahead(rig, monkeypatch):
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler

    monkeypatch.setattr(rig, "Scheduler", AsyncScheduler)


# Describing


@pytest.mark.parametrize(
    ("theirs", "ours", "differing"),
    [
        ({"ranks": 4, "stages": (1, 1), "order": "BLNHC", "blocks": 50}, {}, set()),
        ({"block_size": 64, "kernel_block_size": 32}, {}, set()),
        ({"layers": ("window", "full"), "ranks": 2, "stages": (1, 1)}, {"layers": ("window", "full")}, set()),
        ({"model_id": "other"}, {}, {"weights"}),
        ({"backend": "OTHER"}, {}, {"page_format"}),
        ({"block_size": 64}, {}, {"block_size", "heads"}),
        ({"layers": ["full"] * 3}, {}, {"layers"}),
        ({"layers": HYBRID, "ranks": 2}, {"layers": HYBRID}, {"tp_size", "heads", "page_format"}),
    ],
)
def test_the_facts_of_two_servers_are_equal_exactly_if_they_exchange_kv(engine, theirs, ours, differing):
    room = Room(engine(lease_seconds=1 if differing else 600, **theirs), engine(**ours))
    facts, our_facts = (describe(server)["kv"] for server in (room.prefill, room.decode))
    assert {name for name in facts if facts[name] != our_facts[name]} == differing
    assert all(len(fact) <= 120 for fact in facts.values())
    load = room.run(room.first(), room.second())
    assert fate(load) == (("recomputed", "Mismatch") if differing else ("split", None))


def test_a_description_holds_nothing_and_only_a_producer_has_a_card(engine):
    consumer, producer = engine(role="kv_consumer"), engine(role="kv_producer")
    assert describe(consumer)["card"] is None
    request = producer.add(PROMPT, {"pdmesh_describe": True, "do_remote_decode": True}, max_tokens=1)
    producer.run(request)
    assert producer.scheduler.kv_cache_manager.usage == 0
    room = Room(producer, producer)
    assert fate(room.run(room.second())) == ("recomputed", "ConfigError")


def test_only_a_producer_with_nothing_but_full_attention_lends(engine):
    servers = [engine(), engine(role="kv_consumer"), engine(layers=("window", "full")), engine(layers=HYBRID)]
    assert [describe(server)["lends"] for server in servers] == [True, False, False, False]


# Both legs at once


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        ({"ranks": 2, "stages": (1, 1)}, {"transport": "tcp"}),
        ({"force_staging": True, "staging_mib": 1}, {"ranks": 2, "force_staging": True, "staging_mib": 1}),
        ({"layers": HYBRID}, {"layers": HYBRID}),
    ],
    ids=["alike", "ranks and stages", "staged", "hybrid"],
)
def test_decode_reads_each_chunk_before_prefill_computes_the_next(engine, rig, theirs, ours):
    room = Room(engine(**theirs, **LASTING), engine(**ours, **LASTING))
    block = block_bytes(room.decode, "layers.2.attn" if "layers" in ours else None)
    second, first = room.second(), room.first()
    for _ in range(4):
        room.prefill.step()
        room.wait_for_bytes(first.num_computed_tokens // 32 * block)
        assert (first.status.name, second.status.name) == ("RUNNING", "WAITING_FOR_REMOTE_KVS")
    while first.num_computed_tokens < first.num_prompt_tokens:
        room.prefill.step()
    room.decode.run(second)  # with no further step of prefill's
    load = report(room.decode, second)
    transport = room.decode.seen["loaded"][0][0]
    assert (fate(load), load["transport"], load["nbytes"]) == (("split", None), transport, room.decode.loaded)
    assert (load["staged"], load["seconds"] > 0) == ("force_staging" in ours, True)
    assert (room.decode.computed, room.prefill.outputs[first.request_id].kv_transfer_params) == (1, None)
    rig.settle(room.prefill, room.decode)
    assert room.prefill.seen["ended"] == ["released"] * len(room.prefill.workers)
    assert room.prefill.seen["leases"] == [1, 0]


def test_what_a_drafter_may_compute_again_is_not_offered_yet(engine):
    room = Room(engine(drafts=2), engine())
    second, first = room.second(), room.first()
    room.prefill.step()
    room.prefill.step()
    room.wait_for_bytes(2 * block_bytes(room.decode))  # of 96 tokens
    assert (fate(room.run(first, second)), room.decode.computed) == (("split", None), 2)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_with_hits_at_either_end_and_legs_in_either_order(engine, family):
    prefill, decode = (engine(**{"blocks": 400, **FAMILIES[family], **LASTING}) for _ in range(2))
    cases = [
        (5, None, 0),
        (97, None, 0),
        (200, None, 0),
        (150, prefill, 70),
        (140, decode, 70),
    ]
    for number, (length, warm, cached) in enumerate(cases):
        room = Room(prefill, decode, [length, *PROMPT][:length])
        if warm:
            warm.decode(room.prompt[:cached], None, max_tokens=1)
        before, legs = decode.computed, [room.first()]
        if number in (1, 2):
            prefill.run(*legs)
        assert fate(room.run(*legs, room.second(max_tokens=2))) == ("split", None), length
        assert decode.computed - before - 1 == recomputed(family), length


def test_blocks_that_the_kernel_splits(engine):
    large, small = engine(block_size=64, kernel_block_size=32), engine()
    for room in (Room(large, small), Room(small, large, PROMPT[::-1])):
        assert fate(room.run(room.first(), room.second())) == ("split", None)


@pytest.mark.parametrize("layers", [("full", "full"), HYBRID])
def test_samples_and_the_prompts_of_a_list_share_a_room(engine, rig, layers):
    room = Room(engine(layers=layers, **LASTING), engine(layers=layers, **LASTING))
    firsts, seconds = [], []
    for number, room.prompt in enumerate([PROMPT, PROMPT[::-1], PROMPT]):
        firsts += [room.first(name=f"{index}_list-{number}") for index in range(2)]
        seconds += [room.second(name=f"{index}_list-{number}") for index in range(2)]
    room.run(*firsts, *seconds)
    assert {fate(report(room.decode, leg)) for leg in seconds} == {("split", None)}
    rig.settle(room.prefill, room.decode)
    room.prefill.run(room.first(name="2_list-0"))  # a sample that comes late must not offer again
    rig.settle(room.prefill)
    assert (room.prefill.seen["ended"], len(room.decode.seen["loaded"])) == (["released"] * 2, 2)


@pytest.mark.parametrize("steps", [0, 2, 5], ids=["before", "during", "after"])
@pytest.mark.parametrize("case", ["a full hit", "an abort in the queue", "an abort in mid-load"])
def test_an_offer_that_decode_does_not_want_holds_nothing(engine, rig, case, steps):
    room = Room(engine(ranks=2, **LASTING), engine(**LASTING), PROMPT[:193])
    if case == "a full hit":
        room.decode.decode(room.prompt, None)
    room.first()
    for _ in range(steps):
        room.prefill.step()
    second = room.second()
    if case == "a full hit":
        room.decode.run(second)
        assert report(room.decode, second) == LOCAL
    else:
        if case == "an abort in mid-load":
            room.decode.step()
        room.decode.abort(second)
    rig.settle(room.decode)
    rig.settle(room.prefill)
    assert room.prefill.seen["ended"] == ["released"] * 2


@pytest.mark.parametrize("steps", [0, 2], ids=["queued", "growing"])
@pytest.mark.parametrize("layers", [("full", "full"), HYBRID])
def test_decode_hears_at_once_that_prefills_leg_was_aborted(engine, layers, steps):
    room = Room(engine(layers=layers, **LASTING), engine(layers=layers, **LASTING))
    first, second = room.first(), room.second()
    for _ in range(steps):
        room.prefill.step()
    room.decode.step()
    room.prefill.abort(first)
    assert room.prefill.scheduler.kv_cache_manager.usage == 0
    assert (fate(room.run(second)), room.decode.computed) == (("recomputed", "LeaseLost"), len(PROMPT))


def test_a_growing_offer_is_never_sealed_after_a_preemption(engine):
    room = Room(engine(caching=False, **LASTING), engine(**LASTING))
    first = room.first()
    room.prefill.step()
    room.prefill.step()
    preempt(room.prefill, first)
    spoil_free_blocks(room.prefill)
    second = room.second()
    room.wait_for_bytes(3 * block_bytes(room.decode))  # of blocks that are no longer the request's
    assert fate(room.run(first, second)) == ("recomputed", "LeaseLost")


@pytest.mark.parametrize("layers", [("full", "full"), HYBRID])
@pytest.mark.parametrize("loss", ["preempted", "aborted"])
def test_a_sealed_offer_keeps_the_blocks_that_its_request_loses(engine, scheduling_ahead, layers, loss):
    options = {"layers": layers, "caching": False, **LASTING}
    room = Room(engine(**options), engine(**options), PROMPT[:70])
    first = room.first()
    room.prefill.step()
    in_flight = room.prefill.launch()
    (preempt if loss == "preempted" else type(room.prefill).abort)(room.prefill, first)
    spoil_free_blocks(room.prefill)
    room.decode.run(second := room.second())
    assert fate(report(room.decode, second)) == ("split", None)
    room.prefill.collect(*in_flight)


def test_a_sealed_offer_stays_as_it_is_while_its_request_runs_again(engine, scheduling_ahead):
    room = Room(engine(caching=False, **LASTING), engine(**LASTING), PROMPT[:70])
    first = room.first()
    room.prefill.step()
    in_flight = room.prefill.launch()
    preempt(room.prefill, first)
    room.prefill.collect(*in_flight)
    room.prefill.run(first)
    assert (room.prefill.computed, fate(room.run(room.second()))) == (140, ("split", None))


def test_a_paused_engine_steps_until_a_sealed_offer_has_freed_its_blocks(engine, scheduling_ahead):
    from vllm.v1.core.sched.interface import PauseState

    room = Room(engine(**LASTING), engine(), PROMPT[:20])
    scheduler, first = room.prefill.scheduler, room.first()
    in_flight = room.prefill.launch()
    preempt(room.prefill, first)
    room.prefill.collect(*in_flight)
    scheduler.set_pause_state(PauseState.PAUSED_ALL)
    room.decode.run(room.second())
    until(lambda: room.prefill.step() or not scheduler.has_requests(), "the pause", pause=0.001)
    assert scheduler.reset_prefix_cache(reset_running_requests=True)  # as sleep does
    scheduler.set_pause_state(PauseState.UNPAUSED)


@pytest.mark.parametrize("doubt", ["another connector's load", "drafts as padding"])
def test_a_step_whose_kv_may_not_stand_seals_nothing(engine, monkeypatch, doubt):
    room = Room(engine(**LASTING), engine(**LASTING), PROMPT[:40])
    connector, first = room.prefill.scheduler.connector, room.first()
    build, change = connector.build_connector_meta, {"has_sync_kv_loads": True}
    if doubt == "drafts as padding":
        change = {"num_scheduled_tokens": {first.request_id: 42}}
    with monkeypatch.context() as patch:
        patch.setattr(
            connector, "build_connector_meta", lambda step: build(dataclasses.replace(step, **change))
        )
        in_flight = room.prefill.launch()
    lease = only_lease(room.prefill.workers[0])
    assert (lease.manifest.ready, len(lease.manifest.blocks)) == (False, 0)
    room.prefill.collect(*in_flight)
    assert fate(room.run(room.second())) == ("split", None)


def test_each_step_renews_an_offer_that_has_no_reader_yet(engine):
    room = Room(engine(**LASTING), engine())
    first = room.first()
    room.prefill.step()
    record = only_lease(room.prefill.workers[0])._offer.record
    deadline = record.deadline
    room.prefill.step()
    until(lambda: record.deadline > deadline, "the renewal", pause=0.001)
    room.prefill.abort(first)


def test_a_growth_that_fails_leaves_no_gap(engine, monkeypatch):
    def fail(blocks):
        raise InvalidRequest("no")

    room = Room(engine(**LASTING), engine(**LASTING), PROMPT[:140])
    first = room.first()
    room.prefill.step()
    lease = only_lease(room.prefill.workers[0])
    with monkeypatch.context() as patch:
        patch.setattr(lease, "extend", fail)
        room.prefill.step()
    assert lease.outcome == "cancelled"
    assert fate(room.run(first, room.second())) == ("recomputed", "LeaseLost")


def test_a_leg_that_begins_while_the_cache_sleeps_holds_nothing(engine, rig):
    room = Room(engine(**LASTING), engine(), PROMPT[:20])
    room.prefill.workers[0].connector.unregister_kv_caches()
    room.prefill.run(room.first())
    rig.settle(room.prefill)
    assert room.prefill.seen["leases"][-1] == 0


def test_an_abort_in_the_last_step_ends_the_lease(engine, rig, scheduling_ahead):
    room = Room(engine(**LASTING), engine(), PROMPT[:20])
    first = room.first()
    in_flight = room.prefill.launch()
    room.prefill.abort(first)
    room.prefill.collect(*in_flight)
    rig.settle(room.prefill)
    assert room.prefill.seen["ended"] == ["cancelled"]


def test_blocks_are_kept_until_every_ranks_lease_has_ended(engine):
    room = Room(engine(ranks=2, **LASTING), engine())
    room.prefill.run(room.first())
    usage = []
    for worker in room.prefill.workers:
        lease = only_lease(worker)
        lease.cancel()
        lease.wait_sync(20)
        room.prefill.step()
        usage.append(bool(room.prefill.scheduler.kv_cache_manager.usage))
    assert usage == [True, False]


def test_a_leg_that_never_comes(engine, rig):
    room = Room(engine(lease_seconds=0.2), engine(**LASTING), wait=0.1)
    assert fate(room.run(room.second())) == ("recomputed", "LeaseLost")
    room = Room(room.prefill, room.decode, PROMPT[:40])
    room.first()
    rig.settle(room.prefill)
    assert room.prefill.seen["ended"] == ["expired"]


def test_a_room_is_good_for_one_prompt_and_one_salt(engine, rig):
    room = Room(engine(**LASTING), engine(**LASTING))
    first = room.first(cache_salt="a")
    stranger = room.second({"pdmesh_wait": 0.1}, cache_salt="b")
    assert fate(room.run(first, stranger)) == ("recomputed", "LeaseLost")
    assert fate(room.run(room.second(cache_salt="a"))) == ("split", None)


@pytest.mark.parametrize(
    ("params", "error"),
    [
        ({"pdmesh_card": "forged.00"}, "Unauthorized"),
        *(({"pdmesh_card": card}, "ProtocolError") for card in (None, 7, "é")),
        *(({"pdmesh_room": name}, "ProtocolError") for name in ("", "ab", "g" * 32, [1])),
        *(({"pdmesh_wait": wait}, "ProtocolError") for wait in (None, "1", -1, True, float("nan"))),
    ],
)
def test_bad_parameters_are_reported(engine, params, error):
    server = engine()
    room = Room(server, server)
    if "pdmesh_room" in params:
        room.shared |= params
        server.run(room.first(cache_salt="a"))
    assert room.run(room.second(params)) == {**LOCAL, "outcome": "recomputed", "error": error}


def test_a_ticket_is_no_card(engine):
    prefill, decode = engine(), engine()
    room, params = Room(prefill, decode), prefill.prefill(PROMPT)
    assert fate(room.run(room.second({"pdmesh_card": params["pdmesh_ticket"]})))[1] == "Unauthorized"
    assert decode.decode(PROMPT, params) == 1


def test_a_leg_with_a_card_is_decodes_whatever_else_it_says(engine):
    room = Room(engine(layers=HYBRID), engine(layers=HYBRID))
    second = room.second({"do_remote_decode": True})
    assert (fate(room.run(room.first(), second)), second.num_prompt_tokens) == (("split", None), len(PROMPT))


def test_a_prompt_of_one_token_needs_no_load(engine):
    room = Room(engine(**LASTING), engine(), [7])
    second = room.second()
    assert not room.decode.scheduler.connector.may_load_async(second)
    assert room.run(room.first(), second) == LOCAL


def test_decode_does_not_wait_for_a_prompt_that_cannot_be_cut(engine):
    room = Room(engine(layers=HYBRID, **LASTING), engine(layers=HYBRID, **LASTING))
    first = room.first(sampling={"prompt_logprobs": 1})
    assert fate(room.run(first, room.second())) == ("recomputed", "LeaseLost")


@pytest.mark.parametrize("layers", [("full", "full"), HYBRID])
def test_a_first_leg_of_several_tokens_is_offered_at_its_end(engine, layers):
    room = Room(engine(layers=layers, **LASTING), engine(layers=layers, **LASTING))
    first, second = room.first(max_tokens=5), room.second()
    room.prefill.step()
    preempt(room.prefill, first)  # which costs nothing, for no block is on offer
    assert fate(room.run(first, second)) == ("split", None)


def test_sleep_ends_a_growing_offer(engine):
    room = Room(engine(**LASTING), engine(**LASTING))
    first = room.first()
    room.prefill.step()
    room.prefill.workers[0].connector.unregister_kv_caches()
    room.prefill.workers[0].connector.restore_kv_caches()
    room.prefill.run(first)
    assert fate(room.run(room.second({"pdmesh_wait": 0.1}))) == ("recomputed", "LeaseLost")


@pytest.mark.parametrize("seed", [0, 3])
def test_crowded_pools_with_aborts_and_preemptions(engine, seed):
    """The model checks every byte that it reads, and the fixture that nothing stays held."""
    chance, layers = random.Random(seed), HYBRID if seed % 2 else ("full", "full")
    options = {"layers": layers, "blocks": 40, "caching": seed < 2, "lease_seconds": 2}
    prefill, decode = engine(ranks=2, **options), engine(ranks=2, **options)
    rooms = [Room(prefill, decode, [seed] * 40 + chance.choices(PROMPT, k=3 * n), 2) for n in range(1, 40, 2)]
    legs = [leg for room in rooms for leg in chance.sample([room.first, room.second], 2)]
    for leg in itertools.chain(*((leg, None) for leg in legs)):
        server = chance.choice([prefill, decode])
        if leg:
            leg()
        elif server.scheduler.running and chance.random() < 0.5:
            chance.choice([preempt, type(server).abort])(server, chance.choice(server.scheduler.running))
        for server in (prefill, decode):
            if not options["caching"]:
                spoil_free_blocks(server)
            server.step()
    until(lambda: prefill.step() or decode.step() or decode.idle, "every answer", pause=0.001)
    loads = [each.kv_transfer_params for each in decode.outputs.values() if each.kv_transfer_params]
    assert any(each["pdmesh_load"]["outcome"] == "split" for each in loads)


# Lending a prefix


def lend(server, prefix, **options):
    request = server.add(
        [*prefix, 0], {"do_remote_decode": True, "pdmesh_prefix": True}, max_tokens=1, **options
    )
    server.run(request)
    return server.outputs[request.request_id].kv_transfer_params


@pytest.mark.parametrize(
    "family", ["DeepSeek V3.2", "MLA, a GQA drafter", "Gemma 3", "states, a drafter", "DeepSeek V4.1"]
)
def test_prefill_loads_a_prefix_and_offers_the_whole(engine, family):
    prefill, decode = (engine(**{"blocks": 400, **FAMILIES[family], **LASTING}) for _ in range(2))
    for length in (64, 77):
        room, before = Room(prefill, decode, [length, *PROMPT]), prefill.computed
        first = room.first(lend(decode, room.prompt[:length]))
        assert fate(room.run(first, room.second())) == fate(report(prefill, first)) == ("split", None)
        lent = length + 1 - recomputed(family)
        assert prefill.computed - before == first.num_prompt_tokens - lent


def test_a_server_that_answers_loads_a_prefix(engine):
    lender, server = engine(**LASTING), engine()
    assert server.decode(PROMPT, lend(lender, PROMPT[:96])) == len(PROMPT) - 96
    assert server.decode(PROMPT[:-65:-1], lend(lender, PROMPT[:-65:-1])) == 1  # the prefix is all of it


@pytest.mark.parametrize("case", ["other tokens", "another salt", "a shorter prompt", "a whole prompt's"])
def test_a_ticket_that_is_not_for_a_prefix_is_refused_and_released(engine, case):
    room = Room(engine(), engine(**LASTING), PROMPT[:60] if case == "a shorter prompt" else PROMPT)
    params = {
        "other tokens": lambda: lend(room.decode, [*PROMPT[:63], 7]),
        "another salt": lambda: lend(room.decode, PROMPT[:64], cache_salt="a"),
        "a shorter prompt": lambda: lend(room.decode, PROMPT[:64]),
        "a whole prompt's": lambda: room.decode.prefill(PROMPT[:65]),
    }[case]()
    first = room.first(params)
    room.run(first, room.second())
    assert fate(report(room.prefill, first)) == ("recomputed", "Mismatch")


def test_a_prefixs_hash_is_no_whole_prompts(engine):
    from pdmesh.integrations.vllm.ticket import prompt_hash

    request = engine().add(PROMPT[:20])
    assert prompt_hash(request, 20) != prompt_hash(request)


def test_a_prefix_that_is_lost_is_computed_and_still_offered(engine, rig):
    room = Room(engine(**LASTING), engine(**LASTING))
    params = lend(room.decode, PROMPT[:64])
    room.prefill.abort(room.prefill.add([0], params, abort_immediately=True))
    rig.settle(room.prefill, room.decode)
    first = room.first(params)
    assert fate(room.run(first, room.second())) == ("split", None)
    assert fate(report(room.prefill, first)) == ("recomputed", "LeaseLost")
