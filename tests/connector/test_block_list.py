"""Long block lists: they mean what short ones do, and cost no Python for each block."""

import pickle
import sys

import msgspec
import numpy as np
import pytest
import torch

from pdmesh import Connector, InvalidRequest, KVLayout, KVPool, Manifest, ProtocolError
from pdmesh.connector.arguments import block_list, snapshots
from pdmesh.connector.block_list import SHORT, BlockList, pack, unpack
from pdmesh.connector.protocol import FIND
from pdmesh.control.messages import LayoutMessage, decode

MANY = 65_536
TINY = KVLayout(layers=1, kv_heads=1, head_dim=4, block_size=1, dtype="float16")
FORMS = {
    "list": lambda blocks: blocks.tolist(),
    "int64": lambda blocks: blocks,
    "int32": lambda blocks: blocks.astype(np.int32),
    "big-endian": lambda blocks: blocks.astype(">u4"),
    "strided": lambda blocks: np.repeat(blocks, 2)[::2],
    "tensor": lambda blocks: torch.tensor(blocks, dtype=torch.int32),
}


def shuffled(count, seed=0):
    return np.random.default_rng(seed).permutation(MANY)[:count]


@pytest.mark.parametrize("count", [0, 1, SHORT, SHORT + 1, 5000])
def test_a_packed_list_is_plain_msgpack_and_plain_msgpack_unpacks(count):
    blocks = np.random.default_rng(count).integers(2**31, size=count) >> np.arange(count) % 31
    assert msgspec.msgpack.decode(pack(blocks)) == blocks.tolist()
    for raw in (pack(blocks), msgspec.Raw(msgspec.msgpack.encode(blocks.tolist()))):
        assert unpack(raw).tolist() == blocks.tolist()


@pytest.mark.parametrize("bad", [2**31, -(2**20), "four", None])
def test_a_long_list_with_one_bad_number_is_refused(bad):
    with pytest.raises(ProtocolError, match="not a manifest"):
        Manifest.from_bytes(msgspec.msgpack.encode({"address": "a:1", "blocks": [2**20] * 70_000 + [bad]}))


def test_a_reply_with_a_bad_list_in_a_group_fails_to_decode():
    group = {"name": "", "layout": LayoutMessage.of(TINY), "blocks": [-1]}
    with pytest.raises(ProtocolError, match="malformed"):
        decode(FIND.response, msgspec.msgpack.encode({"address": "a:1", "groups": [group]}))


def test_a_list_that_grows_leaves_its_earlier_views_alone():
    named = BlockList(np.arange(0))
    views = []
    for start in range(0, 900, 9):
        named.extend(np.arange(start, start + 9))
        views.append(named.blocks)
    assert [view.tolist() for view in views] == [list(range(stop)) for stop in range(9, 901, 9)]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("count", [0, 3, 5000])
def test_any_form_of_list_is_copied(form, count):
    given = form(shuffled(count))
    copies = [block_list("into", given, MANY, distinct=True), snapshots(given)]
    if count:
        given[0] = MANY
    assert [list(copy) for copy in copies] == [shuffled(count).tolist()] * 2


@pytest.mark.parametrize("count", [3, 5000])
@pytest.mark.parametrize(
    ("last", "complaint"), [(-1, "block -1 .* outside"), (MANY, "outside"), (1, "block 1 .* twice")]
)
def test_one_bad_block_is_named(count, last, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        block_list("into", np.array([*range(count), last], dtype=np.int32), MANY, distinct=True)


@pytest.mark.parametrize(
    "given", [np.zeros((2, 2), int), np.zeros(2), torch.zeros(2), [2**63], np.array([2**63], np.uint64), "12"]
)
def test_what_is_no_flat_list_of_integers_is_refused(given):
    with pytest.raises(InvalidRequest, match="flat list"):
        block_list("into", given, MANY)


class Job(msgspec.Struct):
    """A user's own message."""

    manifest: Manifest


@pytest.mark.parametrize("count", [0, 3, 5000])
@pytest.mark.parametrize("group", ["", "full"])
async def test_a_manifest_that_a_user_gets_is_a_plain_struct(count, group):
    numbers = tuple(shuffled(count).tolist())
    async with Connector({group: KVPool(TINY, MANY)}) as owner:
        manifest = (await owner.offer({group: shuffled(count)})).manifest
    for each in (manifest, Manifest.from_bytes(manifest.to_bytes()), pickle.loads(pickle.dumps(manifest))):
        fields = msgspec.structs.asdict(each)
        blocks = fields["groups"][0].blocks if group else fields["blocks"]
        assert (type(blocks), blocks, each, hash(each)) == (tuple, numbers, manifest, hash(manifest))
        for codec in (msgspec.msgpack, msgspec.json):
            assert codec.decode(codec.encode(Job(each)), type=Job).manifest == manifest


async def by_manifest(owner, reader, blocks, into):
    lease = await owner.offer(blocks)
    await reader.load(Manifest.from_bytes(lease.manifest.to_bytes()), into)


async def by_key(owner, reader, blocks, into):
    key = str(blocks[:9])
    await owner.offer(blocks, key=key)
    await reader.load(Manifest(address=owner.address, key=key), into)


async def growing(owner, reader, blocks, into):
    lease = await owner.offer(blocks[:9], ready=False, growing=True)
    manifest = Manifest.from_bytes(lease.manifest.to_bytes())
    lease.extend(blocks[9:])
    lease.seal()
    await reader.load(manifest, into)


@pytest.mark.parametrize("hand_off", [by_manifest, by_key, growing])
async def test_a_hand_off_makes_no_call_and_no_object_for_each_block(hand_off):
    async def cost(count, seed):
        """The calls on this thread, and the most objects that were alive as one of the connector's ended."""
        blocks, into = shuffled(count, seed).astype(np.int32), torch.from_numpy(shuffled(count, seed + 1))
        calls, before, most = 0, sys.getallocatedblocks(), 0

        def on_event(frame, event, argument):
            nonlocal calls, most
            calls += event.endswith("call")
            if event == "return" and "pdmesh/connector" in frame.f_code.co_filename:
                most = max(most, sys.getallocatedblocks())

        sys.setprofile(on_event)
        try:
            await hand_off(owner, reader, blocks, into)
        finally:
            sys.setprofile(None)
        assert torch.equal(theirs[blocks], ours[into])
        return calls, most - before

    theirs, ours = torch.randn(MANY, 2, 1, 1, 4).half(), torch.zeros(MANY, 2, 1, 1, 4).half()
    pools = [KVPool.wrap(TINY, [tensor], dims="block kv token head dim") for tensor in (theirs, ours)]
    async with Connector(pools[0], transport="tcp") as owner, Connector(pools[1]) as reader:
        await cost(1024, 0)  # this one connects
        (few_calls, _), (calls, objects) = await cost(4096, 2), await cost(MANY, 4)
    assert calls - few_calls < MANY // 32
    assert objects < MANY // 16 or hand_off is by_manifest  # which has a tuple
