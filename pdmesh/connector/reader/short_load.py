"""The short way through a load: one read of a ready lease over a link that is already open.

It has no schedule and starts no task. It never retries either: a load that it cannot finish is read again
by a LeasePump, which also finds out what to say if that fails too.
"""

import asyncio
import logging
from collections.abc import Mapping

import numpy as np

from pdmesh.connector import protocol
from pdmesh.connector.block_list import as_array
from pdmesh.connector.manifest import groups_of
from pdmesh.connector.reader.context import LoadSpec, ReaderContext
from pdmesh.connector.reader.lease_pump import first_renewal_seconds, keep_alive
from pdmesh.connector.reader.links import PooledLink
from pdmesh.connector.reader.rank_load import RankLoad
from pdmesh.connector.reader.shares import OwnerShare, shifted
from pdmesh.control.peer import Peer
from pdmesh.data.plan import Pages
from pdmesh.data.pool import memory_of
from pdmesh.data.slots import key_hash
from pdmesh.data.transport import SLICE_BYTES, Read, Verdict
from pdmesh.errors import Error, LeaseLost, ProtocolError, TransferError, Unavailable
from pdmesh.tasks import Tasks

log = logging.getLogger(__name__)

_NO_BLOCKS = np.empty(0, dtype=np.int64)


class ShortLoad:
    """The one slice that a load takes from its one owner."""

    def __init__(
        self, context: ReaderContext, rank: RankLoad, peer: Peer, link: PooledLink, read: Read
    ) -> None:
        self._context = context
        self._rank = rank
        self._peer = peer
        self._link = link
        self._read = read  # all but the lease and its blocks
        self._renewals: Tasks | None = None

    @classmethod
    def plan(
        cls, context: ReaderContext, rank: RankLoad, shares: Mapping[str, OwnerShare], spec: LoadSpec
    ) -> "ShortLoad | None":
        """Returns None unless the load is one slice, and nothing needs to be connected or followed first."""
        taken = [name for name in shares if len(spec.into[name]) or spec.skip[name]]
        route = rank.open_route() if len(taken) == 1 and not context.config.verify else None
        if not route or route[1].staged:
            return None
        peer, link = route
        (name,) = taken
        layers, heads = shares[name]
        pool, theirs = context.pools[name], rank.layouts[name]
        into = Pages(
            memory_of(pool).geometry,
            shifted(layers, pool.layout.first_layer),
            spec.into[name],
            shifted(heads, pool.layout.heads.start),
        )
        if not 0 < into.nbytes <= min(link.slice_bytes, SLICE_BYTES):
            return None
        read = Read(
            "",
            shifted(layers, theirs.first_layer),
            range(spec.skip[name], spec.skip[name] + len(into.blocks)),
            _NO_BLOCKS,
            shifted(heads, theirs.heads.start),
            into,
            list(peer.hello.layouts).index(name),
        )
        return cls(context, rank, peer, link, read)

    async def run(self, deadline: float) -> bool:
        """Returns True once the owner has confirmed the read, or False to leave the load to a LeasePump."""
        rank, peer, link = self._rank, self._peer, self._link
        rank.stage = "read"
        renewal = asyncio.get_running_loop().call_later(
            first_renewal_seconds(rank.manifest), self._start_renewing, deadline
        )
        try:
            return await self._run()
        except (Unavailable, TransferError) as error:
            if rank.stage == "release":  # whose call has been tried often enough
                raise
            self._context.owners.raise_if_silent(peer)
            if not peer.failure:
                rank.note_failed_read(peer, link, error)
            return False
        except LeaseLost as error:
            raise error if error.peer else await rank.ask_why(peer, error) from None
        finally:
            renewal.cancel()
            if self._renewals is not None:
                await self._renewals.close()

    async def _run(self) -> bool:
        rank, peer, link = self._rank, self._peer, self._link
        arrived = rank.keyed and await self._find()
        manifest = rank.manifest
        if not manifest.ready or manifest.epoch != peer.hello.epoch:
            return False
        named = {name: as_array(blocks) for name, _, blocks in groups_of(manifest)}
        positions = self._read.positions
        blocks = named[list(peer.hello.layouts)[self._read.group]][positions.start : positions.stop]
        if len(blocks) < len(positions):
            return False
        read = Read(manifest.lease, self._read.layers, positions, blocks, *self._read[4:])
        if link.should_gather([read]):
            return False
        digest = protocol.digest(named)
        rank.short_load_id = str(next(self._context.short_loads))
        confirmation = rank.confirmation(peer, link, digest)
        health, nbytes = self._context.owners.health(peer.address), read.into.nbytes
        verdict = None
        if not arrived:
            with health.rate.reading(nbytes):
                if confirmation:
                    verdict = await link.read_and_confirm(read, confirmation)
                else:
                    await link.read(read)
        self._context.bytes_read[link.name] += nbytes
        if link.through_host:
            self._context.owners.links.bytes_staged[link.name] += nbytes
        health.load_succeeded()
        rank.transport, rank.staged = link.name, link.through_host
        if verdict is None:
            verdict = await link.confirm(confirmation) if confirmation else Verdict.UNKNOWN
        if not await rank.conclude(peer, confirmation, verdict, digest):
            raise LeaseLost("the owner did not confirm the read")
        return True

    async def _find(self) -> bool:
        """Look the key up in the owner's slots. Returns whether the pages came with the answer."""
        rank, link = self._rank, self._link
        key = key_hash(rank.manifest.key or "")
        try:
            entry = await (link.read_by_key(self._read, key) if link.read_by_key else link.link.find(key))
        except ProtocolError:  # the lease is too short, which a LeasePump says better
            return False
        return rank.adopt(entry) and link.read_by_key is not None

    def _start_renewing(self, deadline: float) -> None:
        async def renew() -> None:
            manifest = self._rank.manifest
            try:
                if not manifest.lease:
                    manifest = (await self._peer.call(protocol.FIND, manifest.key or "")).to_manifest()
                await keep_alive(self._peer, manifest, deadline)
            except Error as error:  # the confirmation will tell
                log.debug("cannot renew a lease: %s", error)

        self._renewals = Tasks()
        self._renewals.spawn(renew())
