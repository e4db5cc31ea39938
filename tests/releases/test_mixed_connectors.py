"""A release's connector and today's, each as the owner and as the reader."""

import contextlib

import numpy as np
import pytest

from tests.relay import RELAY_HOST, Relay, free_port
from tests.releases.conftest import RemoteError

pytestmark = pytest.mark.system

LAYOUT = {"layers": 3, "kv_heads": 4, "head_dim": 64, "block_size": 16, "dtype": "float32"}
SHAPE = (3, 24, 4, 2, 16, 64)
KV = np.arange(1, np.prod(SHAPE) + 1, dtype=np.float32).reshape(SHAPE)  # no two values are equal
EMPTY = np.zeros_like(KV)
OFFERED = [7, 3, 9, 10, 11, 0, 23, 15, 14, 20, 1, 5, 18, 17, 2, 21]
INTO = [22, 4, 5, 6, 0, 13, 12, 19, 2, 8, 9, 17, 1, 23, 15]  # for all but the first
STAGED = {"force_staging": True, "staging_mib": 16}
RING = {"force_staging": True, "staging_mib": 1}  # less than is offered
SECRET = "a secret that both ends have"


@pytest.fixture(params=["old to new", "new to old"])
def ends(request, versions):
    """The owner's puppet, and the reader's."""
    return [versions[name] for name in request.param.split(" to ")]


def check_load(reader, target, transport, heads=slice(None)):
    expected = EMPTY[:, :, heads].copy()
    expected[:, INTO] = KV[:, OFFERED[1:], heads]
    assert reader.finish_load(target) == (transport, expected[:, INTO].nbytes)
    assert np.array_equal(reader.contents(target), expected)


@pytest.mark.parametrize("transport", ["tcp", "shm"])
@pytest.mark.parametrize("named", ["by manifest", "by key"])
@pytest.mark.parametrize("secret", [None, SECRET], ids=["open", "secret"])
@pytest.mark.parametrize(
    ("owner_staging", "reader_staging"),
    [({}, {}), (STAGED, {}), ({}, STAGED), (RING, STAGED)],
    ids=["direct", "owner staged", "reader staged", "both staged, in a ring"],
)
def test_blocks_arrive_as_their_layers_are_written(
    ends, transport, named, secret, owner_staging, reader_staging
):
    owner, reader = ends
    options = {"transport": transport, "secret": secret, "model_id": "a model"}
    source = owner.connector(LAYOUT, EMPTY, **options, **owner_staging)
    target = reader.connector(LAYOUT, EMPTY, **options, **reader_staging)
    if named == "by key":
        reader.start_load(target, [{"address": source, "key": "a key"}], INTO, skip=1)
        owner.offer(source, OFFERED, ready=False, key="a key")
    else:
        reader.start_load(target, [owner.offer(source, OFFERED, ready=False)], INTO, skip=1)
    for layer, pages in enumerate(KV):
        owner.write(source, layer, pages)
        owner.lease(source, "mark_ready", layers=layer + 1)
    check_load(reader, target, transport)
    assert owner.lease(source, "wait_sync") == "released"


@pytest.mark.parametrize("transport", ["tcp", "shm"])
@pytest.mark.parametrize("length", [1, 5, 16])
def test_more_offers_than_staging_holds_arrive_in_turn(ends, transport, length):
    owner, reader = ends
    source = owner.connector(LAYOUT, KV, **RING)
    target = reader.connector(LAYOUT, EMPTY, transport=transport)
    offers = [[(block + shift) % 24 for block in OFFERED[:length]] for shift in range(20)]
    for blocks, ticket in [(blocks, owner.offer(source, blocks)) for blocks in offers]:
        reader.start_load(target, [ticket], range(length))
        reader.finish_load(target)
        assert np.array_equal(reader.contents(target)[:, :length], KV[:, blocks])


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_released_reader_follows_chunks_through_windows_of_many_sizes(versions, transport):
    owner, reader = versions["new"], versions["old"]
    source = owner.connector(LAYOUT, KV, **RING)
    target = reader.connector(LAYOUT, EMPTY, transport=transport)
    reader.start_load(target, [owner.offer(source, OFFERED, ready=False)], INTO, skip=1)
    for blocks in (2, 3, 7, 16):
        for layers in (1, 2, 3):
            owner.lease(source, "mark_ready", layers=layers, blocks=blocks)
    check_load(reader, target, transport)


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_lease_that_awaits_its_second_released_reader_stops_no_other(versions, transport):
    owner, reader = versions["new"], versions["old"]
    source = owner.connector(LAYOUT, KV, **RING)
    first, other, second = [reader.connector(LAYOUT, EMPTY, transport=transport) for _ in range(3)]
    shared = owner.offer(source, OFFERED, readers=2)
    reader.start_load(first, [shared], INTO, skip=1)
    reader.start_load(other, [owner.offer(source, OFFERED)], INTO, skip=1)
    check_load(reader, other, transport)
    check_load(reader, first, transport)
    reader.start_load(second, [shared], INTO, skip=1)
    check_load(reader, second, transport)


@contextlib.contextmanager
def relayed(owner, **options):
    """An owner whose data port is behind a relay, for the readers of its own manifests."""
    control, data = free_port(), free_port()
    with Relay(control), Relay(data) as relay:
        listen = {"listen": f"127.0.0.1:{control}", "advertise": RELAY_HOST, "data_port": data}
        yield owner.connector(LAYOUT, KV, **listen, **options), relay


def test_a_released_reader_that_stalls_in_a_read_stops_no_other_and_then_gets_the_right_bytes(versions):
    owner, reader = versions["new"], versions["old"]
    with relayed(owner, **RING) as (source, relay):
        stalled, other = [reader.connector(LAYOUT, EMPTY, transport=name) for name in ("tcp", "shm")]
        relay.hold(after=1000)
        reader.start_load(stalled, [owner.offer(source, OFFERED)], INTO, skip=1)
        assert relay.holding.wait(30)
        reader.start_load(other, [owner.offer(source, OFFERED[::-1])], range(16))
        reader.finish_load(other)
        assert np.array_equal(reader.contents(other)[:, :16], KV[:, OFFERED[::-1]])
        relay.resume()
        check_load(reader, stalled, "tcp")


def test_stalled_links_to_released_owners_stop_no_other_staged_load(versions):
    owner, reader = versions["old"], versions["new"]
    target = reader.connector(LAYOUT, EMPTY, transport="tcp", silence_seconds=60, **RING)
    with contextlib.ExitStack() as stack:
        for _ in range(9):
            source, relay = stack.enter_context(relayed(owner))
            relay.hold(after=1000)
            reader.start_load(target, [owner.offer(source, [0, 1])], [3, 7])
            assert relay.holding.wait(30)
        source = owner.connector(LAYOUT, KV, **RING)
        reader.start_load(target, [owner.offer(source, OFFERED)], INTO, skip=1, timeout=20)
        reader.finish_load(target)
        assert np.array_equal(reader.contents(target)[:, INTO], KV[:, OFFERED[1:]])


@pytest.mark.parametrize(("transport", "used"), [("tcp", "tcp"), ("auto", "shm")])
def test_a_ready_offer_arrives_and_the_checksums_agree(ends, transport, used):
    owner, reader = ends
    source = owner.connector(LAYOUT, KV)
    target = reader.connector(LAYOUT, EMPTY, transport=transport, verify=True)
    reader.start_load(target, [owner.offer(source, OFFERED)], INTO, skip=1)
    check_load(reader, target, used)


@pytest.mark.parametrize(("owners", "readers"), [(2, 1), (1, 2)])
def test_ranks_of_unequal_engines_get_their_heads(ends, owners, readers):
    def ranks(puppet, contents, size):
        for rank in range(size):
            heads = slice(rank * 4 // size, (rank + 1) * 4 // size)
            layout = LAYOUT | {"tp_size": size, "tp_rank": rank}
            yield puppet.connector(layout, contents[:, :, heads], transport="tcp"), heads

    owner, reader = ends
    sources = [source for source, _ in ranks(owner, KV, owners)]
    tickets = [owner.offer(source, OFFERED, readers=None) for source in sources]
    for target, heads in ranks(reader, EMPTY, readers):
        reader.start_load(target, tickets, INTO, skip=1)
        check_load(reader, target, "tcp", heads)
    assert [owner.lease(source, "wait_sync") for source in sources] == ["released"] * owners


def test_a_waiting_reader_keeps_the_lease_past_its_term(ends):
    owner, reader = ends
    source = owner.connector(LAYOUT, KV, lease_seconds=3)
    target = reader.connector(LAYOUT, EMPTY, transport="tcp")
    reader.start_load(target, [owner.offer(source, OFFERED, ready=False)], INTO, skip=1)
    with pytest.raises(RemoteError, match=r"^Timeout: the lease is still open"):
        owner.lease(source, "wait_sync", timeout=4)
    owner.lease(source, "mark_ready")
    check_load(reader, target, "tcp")


def test_a_declined_offer_is_released_and_then_spent(ends):
    owner, reader = ends
    source, target = owner.connector(LAYOUT, KV), reader.connector(LAYOUT, EMPTY)
    reader.release(target, ticket := owner.offer(source, OFFERED))
    assert owner.lease(source, "wait_sync") == "released"
    reader.start_load(target, [ticket], INTO)
    with pytest.raises(RemoteError, match=r"^LeaseLost"):
        reader.finish_load(target)


@pytest.mark.parametrize(
    ("layout", "options", "error"),
    [
        ({"dtype": "float16"}, {}, "^Mismatch.*dtype"),
        ({}, {"model_id": "another"}, "^Mismatch.*model_id"),
        ({}, {"secret": "a secret that only the reader has"}, "^Unauthorized"),
    ],
)
def test_an_unlike_reader_is_refused_by_name(ends, layout, options, error):
    owner, reader = ends
    source = owner.connector(LAYOUT, KV, secret=SECRET)
    target = reader.connector(LAYOUT | layout, EMPTY, **{"secret": SECRET} | options)
    reader.start_load(target, [owner.offer(source, OFFERED)], INTO)
    with pytest.raises(RemoteError, match=error):
        reader.finish_load(target)
    assert not reader.contents(target).any()


@pytest.mark.parametrize("newer", [{"total_layers": 64}, {"sharing": "opaque"}], ids=["stage", "sharing"])
@pytest.mark.parametrize("way", ["old to new", "new to old"])
def test_a_layout_that_only_looks_like_a_released_one_is_refused_by_name(versions, way, newer):
    (owner, theirs), (reader, ours) = (
        (versions[name], LAYOUT | newer if name == "new" else LAYOUT) for name in way.split(" to ")
    )
    source, target = owner.connector(theirs, KV), reader.connector(ours, EMPTY)
    reader.start_load(target, [owner.offer(source, OFFERED)], INTO)
    with pytest.raises(RemoteError, match=rf"^Mismatch.*(protocol|{next(iter(newer))} differs)"):
        reader.finish_load(target)
    assert not reader.contents(target).any()
