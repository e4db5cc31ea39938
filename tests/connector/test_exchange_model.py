"""Every order of a load's steps and its owner's, on the real Owner, slots and Link.

The reader's steps are those of a link: take each page, look for the token, release. The owner's side may
revoke the lease, let it lapse, hear another reader's release, close, or die and be replaced. Its engine
writes to the blocks the moment that they are free. A reader in another process does not wait for the owner's
handlers to return, so it may take any number of steps before each of their writes to shared memory.
"""

import contextlib
import itertools
import sys
import types
from dataclasses import dataclass, field

import numpy as np
import pytest

from pdmesh import KVPool, LeaseLost, Manifest
from pdmesh.connector import protocol
from pdmesh.connector.block_list import as_array
from pdmesh.connector.owner.listing import Listing
from pdmesh.connector.owner.offer import OwnerContext
from pdmesh.connector.owner.service import Owner
from pdmesh.control.endpoint import Endpoint
from pdmesh.data import slots
from pdmesh.data.transport import Confirmation, Link, Verdict
from tests.pools import LAYOUT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the slots are for Linux's transports")

BLOCKS, KEY = [2, 1], "request"
ENDINGS = ["revoke", "lapse", "released by another", "close", "die"]
SEQUELS = ["offer the same blocks and key", "restart"]


@dataclass
class World:
    """An owner whose pages each hold the id of the lease that they were written for."""

    server: object
    pool: KVPool
    between: object = lambda: None  # called before each change that a reader could see
    pages: dict = field(default_factory=dict)

    def start(self):
        """A new life at the same pid, port and addresses."""
        self.slots = slots.LeaseSlots()
        for name in ("withdraw", "withdraw_entry", "publish", "publish_entry"):
            setattr(self.slots, name, self.visible(getattr(self.slots, name)))
        context = OwnerContext({"": self.pool}, None, [], None, lambda: False, False, lambda: None)
        self.owner = Owner(self.server, context, self.slots, "owner:1", 600)

    def visible(self, change):
        return lambda *arguments: (self.between(), change(*arguments))

    def write(self, contents):
        for block in BLOCKS:
            self.visible(self.pages.__setitem__)(block, contents)

    def offer(self):
        self.offered, self.lease = self.owner.offer(
            {"": np.array(BLOCKS)}, readers=1, key=KEY, growing=False, attachment=None
        )
        self.write(self.offered.record.id)
        self.offered.mark_ready(after=None)
        self.offered.freed._waiters.add(lambda: self.write("another request"))

    def release(self, reader, release):
        hello = types.SimpleNamespace(epoch=reader, layouts={"": LAYOUT})
        session = types.SimpleNamespace(hello=hello, version=2)
        return self.owner._release(session, release)

    def happen(self, event):
        record = self.offered.record
        match event:
            case "revoke":
                self.lease.cancel()
            case "lapse":
                record.deadline = 0
                self.offered.timer.cancel()
                self.owner._expire_when_due(self.offered)
            case "released by another":
                self.release("another", protocol.Release(record.id, reason="declined"))
            case "close":
                self.owner.close()
            case "die" | "restart":  # its memory is gone at once, and no handler runs
                self.offered.timer.cancel()
                self.start()
                self.write("another process")
                self.offer()
            case _ if record.outcome:
                self.offer()


@dataclass
class Reader(Link):
    """A load, which pauses after each thing that it sees of the owner. `Link` itself orders the steps."""

    world: World
    way: str  # "one-sided", or "spliced": the owner checks the lease, and the kernel takes the pages later
    by_key: bool
    lease: str = ""
    trusted: bool = False
    seen: list = field(default_factory=list)
    abort = close = None

    async def read(self, blocks):
        if self.way == "spliced":
            blocks = self.world.owner.leased(self.lease, 0, range(1), range(2), staged=False).tolist()
            await pause()
        for block in blocks:
            self.seen.append(self.world.pages[block])
            await pause()

    async def read_slots(self, offset, nbytes):
        return self.world.slots._memory[offset : offset + nbytes]

    async def load(self, manifest):
        if self.by_key:
            if not (entry := await self.find(slots.key_hash(KEY))):
                return
            manifest = Manifest.from_bytes(entry[slots.LEASE_BYTES :])
            await pause()
        self.lease, digest = manifest.lease, protocol.digest({"": as_array(manifest.blocks)})
        confirmation = Confirmation(slots.lease_token(self.lease, digest), b"")
        with contextlib.suppress(LeaseLost):
            self.trusted = await self.read_and_confirm(manifest.blocks, confirmation) is Verdict.INTACT
            self.release = protocol.Release(self.lease, load="load", digest=digest, reason="read")


@types.coroutine
def pause():
    yield


async def outcomes(way, by_key, events):
    """For each order: whether the reader trusted the pages, and whether they were its lease's."""
    found = set()
    async with Endpoint(layout=LAYOUT) as endpoint:
        pool = KVPool(LAYOUT, 4)

        def run(moments):
            """The reader's nth step comes at `moments[n]`. Returns how many moments there were."""
            world, now = World(endpoint.server, pool), 0
            world.start()
            world.offer()
            reader = Reader(world, way, by_key)
            steps = (step for step in reader.load(world.lease.manifest).__await__())

            def between():
                nonlocal now
                for _ in range(moments.count(now)):
                    next(steps, None)
                now += 1

            world.between = between
            for event in events:
                between()
                world.happen(event)
            world.between = lambda: None
            list(steps)
            # Without the token it asks by the `release` call, which is also how a one-way release arrives.
            confirmed = hasattr(reader, "release") and world.release("reader", reader.release)
            found.add((reader.trusted or confirmed, set(reader.seen) == {reader.lease}))
            world.owner.close()
            return now

        count, steps = run(()), len(BLOCKS) + 1 + by_key + (way == "spliced")
        for moments in itertools.combinations_with_replacement(range(count + 1), steps):
            run(moments)
    return {(bool(trusted), bool(right)) for trusted, right in found}


WRONG_KV = (True, False)


@pytest.mark.parametrize("by_key", [False, True])
@pytest.mark.parametrize("way", ["one-sided", "spliced"])
@pytest.mark.parametrize("ending", ENDINGS)
async def test_no_order_yields_wrong_kv(ending, way, by_key):
    found = await outcomes(way, by_key, [ending])
    assert WRONG_KV not in found
    assert {(True, True), (False, False)} <= found  # some loads succeed, and some do meet reused blocks


@pytest.mark.parametrize("by_key", [False, True])
@pytest.mark.parametrize("sequel", SEQUELS)
async def test_nor_does_any_with_a_new_lease_of_the_same_blocks(sequel, by_key):
    assert WRONG_KV not in await outcomes("one-sided", by_key, ["revoke", sequel])


async def test_the_model_catches_an_owner_that_frees_the_blocks_first(monkeypatch):
    def close_then_withdraw(owner, record):
        if record.outcome and record.id in owner._offers:
            offer, _, listing = owner._offers.pop(record.id)
            offer.close(record.outcome)
            listing.withdraw()
        return record.outcome is not None

    monkeypatch.setattr(Owner, "_close_if_ended", close_then_withdraw)
    assert WRONG_KV in await outcomes("one-sided", False, ["lapse"])


async def test_the_model_catches_an_owner_that_leaves_its_token(monkeypatch):
    monkeypatch.setattr(Listing, "withdraw", lambda listing: None)
    assert WRONG_KV in await outcomes("spliced", False, ["revoke"])


@pytest.mark.parametrize("way", ["one-sided", "spliced"])
async def test_the_model_catches_a_link_that_confirms_before_the_pages_are_taken(monkeypatch, way):
    async def confirm_and_read(link, read, confirmation):
        verdict = await link.confirm(confirmation)
        await link.read(read)
        return verdict

    monkeypatch.setattr(Link, "read_and_confirm", confirm_and_read)
    assert WRONG_KV in await outcomes(way, False, ["revoke"])


async def test_the_model_catches_a_token_that_another_life_of_the_owner_can_have(monkeypatch):
    real = slots.lease_token
    for module in (slots, sys.modules[Listing.__module__]):
        monkeypatch.setattr(module, "lease_token", lambda lease, digest: real("", digest))
    assert WRONG_KV in await outcomes("one-sided", False, ["die"])
