"""A release's connector and today's, each as the owner and as the reader."""

import numpy as np
import pytest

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
