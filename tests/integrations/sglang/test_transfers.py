"""A request's two legs, called as SGLang's schedulers call them."""

import contextlib
import threading

import pytest
import torch

from pdmesh.data.device import record_event
from pdmesh.integrations.sglang.bootstrap import NO_DECODE
from pdmesh.integrations.sglang.prefill import ABORTED, DECODE_LEFT
from pdmesh.integrations.sglang.room import Poll
from tests.integrations.sglang.fakes import Engine, pages, reach, request, until
from tests.relay import RELAY_HOST, Relay, free_port

SHORT_LEASE = {"PDMESH_TRANSFER_LEASE_SECONDS": "0.4"}
LAPSING = {"PDMESH_TRANSFER_LEASE_SECONDS": "1"}  # with time for the bootstrap service to answer


@pytest.fixture
def engine():
    with contextlib.ExitStack() as stack:
        yield lambda mode, **options: stack.enter_context(Engine(mode, **options))


def load(decode, prefill, asked, into=(1, 2, 3), cached=0):
    receivers = decode.receivers(asked, prefill.service.address)
    reach(Poll.WAITING_FOR_INPUT, *receivers)
    for receiver in receivers:
        receiver.send_metadata(pages(*into), 2, [], decode_prefix_len=cached)
    return receivers


def compute(senders, *chunks):
    reach(Poll.WAITING_FOR_INPUT, *senders)
    for sender in senders:
        sender.init(sum(map(len, chunks)), 1)
        for chunk in chunks:
            sender.send(pages(*chunk))


def whole(engine, tp, pp, chosen):
    """The chosen pages, with every rank's layers and heads joined."""
    stages = [engine.caches[stage * tp : (stage + 1) * tp] for stage in range(pp)]
    return torch.cat([torch.cat([cache.kv[:, :, chosen] for cache in stage], 4) for stage in stages], 1)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [((1, 1), (1, 1)), ((2, 1), (1, 1)), ((1, 1), (2, 1)), ((2, 2), (1, 1)), ((1, 2), (2, 2))],
)
def test_pages_and_the_row_arrive_between_any_ranks_and_stages(engine, ours, theirs):
    prefill, decode = engine("prefill", tp=ours[0], pp=ours[1]), engine("decode", tp=theirs[0], pp=theirs[1])
    senders = prefill.senders(request())
    receivers = load(decode, prefill, request(), into=(5, 1), cached=4)
    compute(senders, [9, 3], [6])
    reach(Poll.SUCCESS, *receivers, *senders)
    assert torch.equal(whole(decode, *theirs, [5, 1]), whole(prefill, *ours, [3, 6]))
    assert decode.caches[-1].row(2) == prefill.caches[-1 if theirs[0] > 1 else -ours[0]].row(1)


def test_a_replica_that_decode_does_not_need_follows_the_others(engine):
    prefill, decode = engine("prefill", tp=2, heads=1), engine("decode", heads=1)
    senders = prefill.senders(request())
    receivers = load(decode, prefill, request())
    until(lambda: not prefill.ranks[1].connector.connector.leases)
    compute(senders, [4, 5, 6])
    reach(Poll.SUCCESS, *receivers, *senders)


def test_the_first_stage_succeeds_only_once_the_last_has_been_read(engine):
    prefill, decode = engine("prefill", pp=3), engine("decode")
    first, middle, last = prefill.senders(request())
    receivers = load(decode, prefill, request())
    compute([first, middle], [4, 5, 6])
    until(lambda: first._lease.outcome == "released" and first._stages.declined)
    assert first.poll_pp_release() == Poll.TRANSFERRING
    compute([last], [4, 5, 6])
    reach(Poll.SUCCESS, first, *receivers)


def test_a_chunk_is_read_before_the_next_is_computed(engine):
    prefill, decode = engine("prefill"), engine("decode")
    (sender,) = prefill.senders(request())
    (receiver,) = load(decode, prefill, request())
    reach(Poll.WAITING_FOR_INPUT, sender)
    sender.init(3, 1)
    sender.send(pages(8, 9))
    until(lambda: torch.equal(decode.caches[0].kv[:, :, 1:3], prefill.caches[0].kv[:, :, 8:10]))
    assert receiver.poll() == Poll.TRANSFERRING
    sender.send(pages(4))
    reach(Poll.SUCCESS, receiver, sender)


@pytest.mark.parametrize("last", [False, True])
def test_on_a_gpu_a_chunk_follows_the_overlap_schedulers_event_and_no_later_kernel(gpu, last):
    options = {"device": gpu.device, "variables": {"PDMESH_TRANSFER_STAGING_MIB": "1"}}
    with Engine("prefill", **options) as prefill, Engine("decode", **options) as decode:
        gpu.finish()
        (sender,) = prefill.senders(request())
        (receiver,) = load(decode, prefill, request())
        reach(Poll.WAITING_FOR_INPUT, sender)
        sender.init(3, 1)
        prefill.caches[0].kv.fill_(7)
        sender._next_send_wait_event = record_event(gpu.device)
        later = gpu.probe()
        for chunk in [[4, 5, 6]] if last else [[4, 5], [6]]:
            sender.send(pages(*chunk))
        reach(Poll.SUCCESS, receiver, sender)
        assert not later.is_set()
        assert (decode.caches[0].kv[:, :, 1:4].cpu() == 7).all()


def test_prefill_waits_for_room_at_decode_for_longer_than_a_lease(engine):
    prefill, decode = engine("prefill", variables=SHORT_LEASE), engine("decode")
    (receiver,) = decode.receivers(request(), prefill.service.address)
    reach(Poll.WAITING_FOR_INPUT, receiver)
    (sender,) = prefill.senders(request())
    for _ in range(2):
        assert prefill.ranks[0].connector.opened().offer({}).wait_sync() == "expired"
    assert sender.poll() == Poll.BOOTSTRAPPING
    receiver.send_metadata(pages(1), 0)
    compute([sender], [2])
    reach(Poll.SUCCESS, receiver, sender)


def test_prefill_does_not_wait_for_ever(engine):
    prefill = engine("prefill", variables=SHORT_LEASE, patience=0.5)
    reach(Poll.WAITING_FOR_INPUT, *engine("decode").receivers(request(), prefill.service.address))
    (sender,) = prefill.senders(request())
    reach(Poll.FAILED, sender)
    assert sender.failure == "decode did not come within 0.5 s"


@pytest.mark.parametrize("fault", ["another secret", "death"])
def test_prefill_does_not_wait_while_no_decode_is_connected(engine, fault):
    prefill = engine("prefill", variables=LAPSING, patience=1000)
    with engine("decode", variables={} if fault == "death" else {"PDMESH_SECRET": fault}) as decode:
        (receiver,) = decode.receivers(request(), prefill.service.address)
        reach(Poll.WAITING_FOR_INPUT if fault == "death" else Poll.FAILED, receiver)
    (sender,) = prefill.senders(request())
    reach(Poll.FAILED, sender)
    assert sender.failure == NO_DECODE


def test_prefill_hears_of_a_decode_that_cannot_reach_its_ranks(engine):
    closed = f"127.0.0.1:{free_port()}"
    prefill = engine("prefill", variables={**LAPSING, "PDMESH_SGLANG_ADVERTISE": closed}, patience=1000)
    reach(Poll.FAILED, *load(engine("decode"), prefill, request()))
    (sender,) = prefill.senders(request())
    reach(Poll.FAILED, sender)
    assert sender.failure.startswith("decode could not load the KV: Unavailable")
    assert closed in sender.failure


@pytest.mark.parametrize("loading", [False, True])
def test_an_abort_at_decode_reaches_prefill(engine, loading):
    prefill, decode = engine("prefill", tp=2), engine("decode")
    senders = prefill.senders(request())
    (receiver,) = (
        load(decode, prefill, request()) if loading else decode.receivers(request(), prefill.service.address)
    )
    receiver.abort()
    reach(Poll.FAILED, receiver, *senders)
    assert [each.failure for each in (receiver, *senders)] == [ABORTED, DECODE_LEFT, DECODE_LEFT]
    assert not any(rank.transfers or rank.connector.connector.leases for rank in prefill.ranks)


def test_an_abort_at_prefill_has_ended_its_lease_when_it_returns(engine):
    prefill, decode = engine("prefill"), engine("decode")
    (sender,) = prefill.senders(request())
    (receiver,) = load(decode, prefill, request())
    reach(Poll.WAITING_FOR_INPUT, sender)
    sender.abort()
    assert sender._lease.outcome == "cancelled"
    reach(Poll.FAILED, receiver)
    assert receiver.failure.startswith("LeaseLost")


def test_nothing_writes_to_pages_once_an_aborted_receiver_is_cleared(engine):
    control, data = free_port(), free_port()
    variables = {"LISTEN": f"127.0.0.1:{control}", "DATA_PORT": str(data), "ADVERTISE": RELAY_HOST}
    prefill = engine(
        "prefill", variables={f"PDMESH_SGLANG_{name}": value for name, value in variables.items()}
    )
    decode = engine("decode")
    with Relay(control), Relay(data) as relay:
        (sender,) = prefill.senders(request())
        (receiver,) = load(decode, prefill, request())
        reach(Poll.WAITING_FOR_INPUT, sender)
        sender.init(3, 1)
        sender.send(pages(4))
        until(lambda: decode.ranks[0].connector.connector.bytes_read["tcp"])
        relay.hold(after=300)
        sender.send(pages(5, 6))
        assert relay.holding.wait(60)
        receiver.abort()
        receiver.clear()
        assert receiver._load.done()
        decode.caches[0].kv.zero_()
        relay.resume()
        reach(Poll.FAILED, receiver, sender)
    assert not decode.caches[0].kv.any()


def test_a_room_alone_opens_nothing(engine):
    prefill = engine("prefill")
    decode = engine("decode", variables={"PDMESH_SGLANG_OFFER_SECONDS": "0.5"})
    (sender,) = prefill.senders(request())
    (other,) = load(decode, prefill, request(tokens=range(1, 13)))
    reach(Poll.FAILED, other)
    assert "nothing is on offer" in other.failure
    assert sender.poll() == Poll.BOOTSTRAPPING
    receivers = load(decode, prefill, request())
    compute([sender], [4, 5, 6])
    reach(Poll.SUCCESS, sender, *receivers)


def test_decode_dials_no_host_that_its_operator_has_not_listed(engine, monkeypatch):
    decode, dialled = engine("decode"), []
    monkeypatch.setattr(decode.ranks[0].bootstrap, "owners", lambda *arguments: dialled.append(arguments))
    (receiver,) = decode.receivers(request(), "prefill.invalid:8998")
    assert not dialled
    assert receiver.poll() == Poll.FAILED
    assert "PDMESH_SGLANG_PREFILL_HOSTS" in receiver.failure
    assert decode.ranks[0].connector.observations.take() == {"failed": ["Unauthorized"]}


@pytest.mark.parametrize("secret", ["another secret", ""])
def test_the_secret_guards_the_bootstrap_service(engine, secret):
    prefill, decode = engine("prefill"), engine("decode", variables={"PDMESH_SECRET": secret})
    (receiver,) = decode.receivers(request(), prefill.service.address)
    reach(Poll.FAILED, receiver)
    assert receiver.failure.startswith("Unauthorized")


@pytest.mark.parametrize(("change", "field"), [({"model": "b"}, "model_id"), ({"heads": 4}, "kv_heads")])
def test_unlike_servers_are_refused_by_field(engine, change, field):
    prefill, decode = engine("prefill"), engine("decode", **change)
    (sender,) = prefill.senders(request())
    (receiver,) = load(decode, prefill, request())
    reach(Poll.FAILED, receiver, sender)
    assert f"{field} differs" in receiver.failure


@pytest.mark.parametrize(("by_room", "named", "dp"), [(True, None, 1), (True, 0, 0), (False, None, 0)])
def test_decode_finds_the_dp_rank(engine, by_room, named, dp):
    prefill, decode = engine("prefill", dp=2, dp_by_room=by_room), engine("decode")
    asked = request(room=7, disagg_prefill_dp_rank=named)
    (receiver,) = decode.receivers(asked, prefill.service.address)
    senders = prefill.senders(asked, dp)
    reach(Poll.WAITING_FOR_INPUT, receiver)
    receiver.send_metadata(pages(1), 0)
    compute(senders, [2])
    reach(Poll.SUCCESS, receiver)
    assert torch.equal(decode.caches[0].kv[:, :, 1], prefill.caches[dp].kv[:, :, 2])


def test_a_request_that_decode_would_not_find_fails_at_once(engine):
    prefill = engine("prefill", dp=2)
    (sender,) = prefill.senders(request(room=7), dp=0)
    assert sender.poll() == Poll.FAILED
    assert "FORCE_QUERY_PREFILL_DP_RANK" in sender.failure
    (receiver,) = engine("decode").receivers(request(disagg_prefill_dp_rank=2), prefill.service.address)
    reach(Poll.FAILED, receiver)
    assert "no DP rank 2" in receiver.failure


def test_a_second_request_with_one_key_fails_and_leaves_the_first(engine):
    prefill = engine("prefill")
    (first,), (second,) = prefill.senders(request()), prefill.senders(request())
    assert (first.poll(), second.poll()) == (Poll.BOOTSTRAPPING, Poll.FAILED)


def test_decode_finds_a_prefill_that_has_restarted(engine):
    decode, variables = engine("decode"), {"PORT": str(free_port())}
    for _ in range(2):
        with engine("prefill", variables=variables) as prefill:
            senders = prefill.senders(request())
            receivers = load(decode, prefill, request())
            compute(senders, [4, 5, 6])
            reach(Poll.SUCCESS, *receivers)
        until(lambda: not decode.ranks[0].bootstrap._tables)


def test_an_idle_scheduler_rests_only_until_there_is_news(engine):
    prefill, decode = engine("prefill"), engine("decode")
    (sender,) = prefill.senders(request())
    (receiver,) = load(decode, prefill, request())
    prefill.ranks[0].wait(1000)
    assert sender.poll() == Poll.WAITING_FOR_INPUT
    threading.Thread(target=compute, args=([sender], [4, 5, 6])).start()
    decode.ranks[0].wait(1000)
    assert receiver.poll() == Poll.SUCCESS
    reach(Poll.SUCCESS, sender)
    for rank, transfer in ((prefill.ranks[0], sender), (decode.ranks[0], receiver)):
        transfer.clear()
        rank.wait(1000)
