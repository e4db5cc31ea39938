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
from pdmesh.data.transport import SLICE_BYTES, Confirmation, Read, Verdict
from pdmesh.errors import Error, LeaseLost, ProtocolError, TransferError, Unavailable
from pdmesh.tasks import Tasks

log = logging.getLogger(__name__)

_NO_BLOCKS = np.empty(0, dtype=np.int64)


class ShortLoad:
    """The one slice that a load takes from its one owner."""

    def __init__(
        self, context: ReaderContext, rank: RankLoad, peer: Peer, link: PooledLink, group: str, read: Read
    ) -> None:
        self._context = context
        self._rank = rank
        self._peer = peer
        self._link = link
        self._group = group
        self._read = read  # until `_prepare`, it names no lease and no blocks of the owner's
        self._digest = 0
        self._confirmation: Confirmation | None = None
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
        shape = link.shapes.get((name, shares[name]))
        if not shape:
            shape = link.shapes[name, shares[name]] = _shape(context, peer, name, shares[name])
        blocks, skip = spec.into[name], spec.skip[name]
        geometry, layers, _, heads = shape.into
        read = Read(
            "",
            shape.layers,
            range(skip, skip + len(blocks)),
            _NO_BLOCKS,
            shape.heads,
            Pages(geometry, layers, blocks, heads),
            shape.group,
        )
        if not 0 < read.into.nbytes <= min(link.slice_bytes, SLICE_BYTES):
            return None
        return cls(context, rank, peer, link, name, read)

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
        context, rank, link = self._context, self._rank, self._link
        health, nbytes = context.owners.health(self._peer.address), self._read.into.nbytes
        key = key_hash(rank.manifest.key or "") if rank.keyed else None
        if key and link.read_by_key:
            try:
                verdict = await link.read_by_key(self._read, key, self._on_entry)
            except ProtocolError:  # the lease is too short, which a LeasePump says better
                return False
            if not self._read.lease:
                return False
        elif (key and not rank.adopt(await link.link.find(key))) or not self._prepare():
            return False
        else:
            with health.rate.reading(nbytes):
                if self._confirmation:
                    verdict = await link.read_and_confirm(self._read, self._confirmation)
                else:
                    await link.read(self._read)
                    verdict = Verdict.UNKNOWN
        context.bytes_read[link.name] += nbytes
        if link.through_host:
            context.owners.links.bytes_staged[link.name] += nbytes
        health.load_succeeded()
        rank.transport, rank.staged = link.name, link.through_host
        if not await rank.conclude(self._peer, self._confirmation, verdict, self._digest):
            raise LeaseLost("the owner did not confirm the read")
        return True

    def _on_entry(self, entry: bytes) -> Confirmation | None:
        """Runs on the link's thread, while the load waits for it."""
        return self._confirmation if self._rank.adopt(entry) and self._prepare() else None

    def _prepare(self) -> bool:
        """Complete the read and its confirmation from the whole manifest. Says whether that allows them."""
        rank, manifest = self._rank, self._rank.manifest
        if not manifest.ready or manifest.epoch != self._peer.hello.epoch:
            return False
        named = {name: as_array(blocks) for name, _, blocks in groups_of(manifest)}
        _, layers, positions, _, heads, into, group = self._read
        blocks = named[self._group][positions.start : positions.stop]
        read = Read(manifest.lease, layers, positions, blocks, heads, into, group)
        if len(blocks) < len(positions) or self._link.should_gather([read]):
            return False
        self._read, self._digest = read, protocol.digest(named)
        rank.short_load_id = str(next(self._context.short_loads))
        self._confirmation = rank.confirmation(self._peer, self._link, self._digest)
        return True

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


def _shape(context: ReaderContext, peer: Peer, group: str, share: OwnerShare) -> Read:
    """A read of this share, but of no block."""
    pool, theirs = context.pools[group], peer.hello.layouts[group]
    ours = pool.layout
    our_layers, our_heads = shifted(share.layers, ours.first_layer), shifted(share.heads, ours.heads.start)
    layers, heads = shifted(share.layers, theirs.first_layer), shifted(share.heads, theirs.heads.start)
    into = Pages(memory_of(pool).geometry, our_layers, _NO_BLOCKS, our_heads)
    return Read("", layers, range(0), _NO_BLOCKS, heads, into, list(peer.hello.layouts).index(group))
