"""The data path of a load from one owner: it renews the lease, learns its blocks, and pumps each group."""

import asyncio
import secrets
from collections.abc import Iterator, Mapping

from pdmesh.connector import protocol
from pdmesh.connector.block_list import BlockList, as_array, unpack
from pdmesh.connector.manifest import Manifest, groups_of
from pdmesh.connector.reader.context import LoadSpec, ReaderContext
from pdmesh.connector.reader.links import PooledLink
from pdmesh.connector.reader.shares import OwnerShare
from pdmesh.connector.reader.slice_pump import Run, SlicePump, Source
from pdmesh.control.peer import Peer
from pdmesh.data.transport import Read
from pdmesh.errors import ProtocolError
from pdmesh.tasks import Tasks, run_all

FIRST_RENEWAL_SECONDS = 0.25  # a manifest may be old, so renew early; but most loads are over by then
MAX_BUDGET_SECONDS = 1e9  # a hold has no deadline


def first_renewal_seconds(manifest: Manifest) -> float:
    return min(FIRST_RENEWAL_SECONDS, manifest.seconds / 16 or FIRST_RENEWAL_SECONDS)  # a key gives none


async def keep_alive(peer: Peer, manifest: Manifest, deadline: float) -> None:
    """Renew the manifest's lease until cancelled, but never past `deadline`."""
    while True:
        budget = min(max(0.0, deadline - asyncio.get_running_loop().time()), MAX_BUDGET_SECONDS)
        await peer.call(protocol.RENEW, protocol.Renew(manifest.lease, budget))
        await asyncio.sleep(max(0.001, manifest.seconds / 4))


class LeasePump:
    """The mover of one manifest's bytes, over the link that it is given. Its groups move side by side.

    It never retries. But its progress outlives a link, so the next `run` goes on from where this one failed.
    """

    def __init__(
        self, context: ReaderContext, manifest: Manifest, shares: Mapping[str, OwnerShare], spec: LoadSpec
    ) -> None:
        self.load_id = secrets.token_hex(8)
        self._context = context
        self._manifest = manifest
        self._deadline = spec.deadline
        self._sealed = manifest.ready or not manifest.growing
        self._named: dict[str, BlockList] = {}  # every group of the lease, read or not
        self._pumps: list[SlicePump] = []
        for name, layout, blocks in groups_of(manifest):
            named = self._named[name] = BlockList(as_array(blocks))
            if name in shares and (len(spec.into[name]) or spec.skip[name]):
                source = Source(manifest.lease, self.load_id, name, layout, named)
                self._pumps.append(SlicePump(context, source, shares[name], spec))
        if self._sealed:
            self._check_lengths()
        self.takes_blocks = not all(pump.finished for pump in self._pumps)
        self.done = self._sealed and not self.takes_blocks

    @property
    def slices_arrived(self) -> int:
        return sum(pump.slices_arrived for pump in self._pumps)

    def whole_reads(self, peer: Peer) -> Iterator[Read]:
        """Each unfinished group's share as one direct read. It names the owner's blocks that are known."""
        return (pump.whole_read(peer) for pump in self._pumps if not pump.finished)

    def digest(self) -> int:
        """Of the block lists as this load knows them, for the owner to confirm."""
        return protocol.digest({name: named.blocks for name, named in self._named.items()})

    async def run(self, peer: Peer, link: PooledLink) -> None:
        """Read what is left. However this ends, nothing writes to the pools afterwards."""
        changed = asyncio.Event()  # set when more is named or ready, and when a task ends
        tasks = Tasks(fail_fast=True, on_done=changed.set)
        run = Run(peer, link, tasks, changed, self._context.owners.health(peer.address).rate)
        first_renewal = asyncio.get_running_loop().call_later(
            first_renewal_seconds(self._manifest),
            lambda: tasks.spawn(keep_alive(peer, self._manifest, self._deadline)),
        )
        try:
            if not self._sealed:
                tasks.spawn(self._follow_growth(run))
            for pump in self._pumps:
                pump.start(run, ready=self._manifest.ready)
            may_wait = self._manifest.growing or len(self._pumps) > 1
            while not (self._sealed and all(pump.finished for pump in self._pumps)):
                if tasks.failure:
                    raise tasks.failure
                for pump in self._pumps:
                    pump.post(run, may_wait=may_wait)
                changed.clear()
                await changed.wait()
            if self._context.config.verify:
                await run_all([pump.verify(peer) for pump in self._pumps])
        finally:
            first_renewal.cancel()
            await tasks.close()
        self.done = True

    async def _follow_growth(self, run: Run) -> None:
        known = {name: len(named.blocks) for name, named in self._named.items()}
        with run.peer.open(protocol.GROWTH, protocol.Growth(self._manifest.lease, known)) as replies:
            async for reply in replies:
                for name, blocks in reply.items():
                    if name not in self._named:
                        raise ProtocolError("the owner names blocks of a group that its manifest lacks")
                    self._named[name].extend(unpack(blocks))
                run.changed.set()
        self._check_lengths()
        self._sealed = True

    def _check_lengths(self) -> None:
        for pump in self._pumps:
            pump.check_length("the sealed lease" if self._manifest.growing else "the manifest")
