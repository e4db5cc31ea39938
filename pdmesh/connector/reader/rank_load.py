"""One manifest from start to end: reach its owner, read, retry if a link fails, and get the confirmation."""

import contextlib
import logging

import msgspec

from pdmesh.address import Address
from pdmesh.connector import protocol
from pdmesh.connector.manifest import Manifest
from pdmesh.connector.reader.slice_pump import LoadSpec, ReaderContext, SlicePump, keep_alive
from pdmesh.control.peer import Peer
from pdmesh.errors import Error, InvalidRequest, LeaseLost, ProtocolError, Timeout, TransferError, Unavailable
from pdmesh.layout import KVLayout, check_compatible

log = logging.getLogger(__name__)

ATTEMPTS = 3  # in a row with nothing gained


class RankLoad:
    def __init__(self, target: ReaderContext, manifest: Manifest) -> None:
        self.address = manifest.address
        self.stage = "hello"
        self.transport = "none"
        self.released = False
        self._target = target
        self._manifest = manifest
        self._load = ""

    @property
    def keyed(self) -> bool:
        """Whether its offer has yet to be found."""
        return not self._manifest.lease

    async def identify(self, wanted: LoadSpec) -> KVLayout:
        """The owner's layout. A ticket that has only a key waits here for its offer."""
        if self.keyed:
            if self._manifest.key is None:
                raise InvalidRequest("a manifest needs a lease or a key")
            self.stage = "find"
            peer = await self._connect()
            try:
                found = await peer.call(protocol.FIND, self._manifest.key, wanted.offer_timeout)
            except Timeout:
                if peer.failure:
                    raise
                raise LeaseLost("nothing is on offer under this key") from None
            self._manifest, self.stage = (
                msgspec.structs.replace(found.to_manifest(), address=self.address),
                "hello",
            )
        if not self._manifest.layout:
            raise ProtocolError("the manifest has no layout")
        check_compatible(self._target.layout, self._manifest.layout)
        return self._manifest.layout

    async def hold(self, wanted: LoadSpec) -> None:
        """Renew the lease until cancelled. If that fails, so will the read, which says why."""
        with contextlib.suppress(Error):
            await keep_alive(await self._connect(), self._manifest, wanted.deadline)

    async def run(self, theirs: KVLayout, heads: range, wanted: LoadSpec) -> None:
        """Read the model's `heads`, and return only if the owner confirms that the lease held throughout."""
        reading = SlicePump(self._target, self._manifest, theirs, heads, wanted)
        self._load = reading.id
        failures, fell_back, read = 0, "", not reading.positions
        while True:
            peer, route, arrived = None, None, reading.slices_arrived
            try:
                self.stage = "hello"
                peer = await self._connect()
                self._target.endpoint.hello.check_kv(peer.hello)
                if peer.hello.layout != theirs:
                    raise ProtocolError("the manifest's layout is not its owner's")
                if not read:
                    self.stage = "link"
                    route = await self._target.routes.best(peer, fell_back)
                    self.stage, self.transport = "read", route.name
                    await reading.over(peer, route)
                    read = True
                self.stage = "release"
                intact = await self._release(peer, protocol.digest(reading.blocks))
                break
            except (Unavailable, TransferError) as error:
                if peer and isinstance(peer.failure, Timeout):  # another try would only wait as long again
                    raise peer.failure from None
                failures = 1 if reading.slices_arrived > arrived else failures + 1
                if failures == ATTEMPTS or error.stage == "verify":
                    raise
                if self.stage == "read":
                    log.warning(
                        "a read from %s over %s failed: %s", self.address, self.transport, error.message
                    )
                    if peer and route and isinstance(error, TransferError):
                        fell_back = self._target.routes.fall_back(peer, route, error) or fell_back
        if reading.positions and not intact:
            raise LeaseLost("the lease lapsed, or was revoked or released, before the read was confirmed")

    async def decline(self) -> None:
        """Release without reading. The pooled connection may turn out to be stale, so try a fresh one too."""
        address = Address.parse(self.address)
        try:
            await self._release(await self._target.endpoint.connect(address), digest=0)
        except Unavailable:
            await self._release(await self._target.endpoint.connect(address), digest=0)

    async def _release(self, peer: Peer, digest: int) -> bool:
        release = protocol.Release(self._manifest.lease, self._manifest.key, self._load, digest)
        intact = await peer.call(protocol.RELEASE, release)
        self.released = True
        return intact

    async def _connect(self) -> Peer:
        peer = await self._target.endpoint.connect(Address.parse(self.address))
        if self._manifest.epoch not in ("", peer.hello.epoch):
            # Either the manifest or the pooled connection is from before a restart. A call shows which.
            with contextlib.suppress(LeaseLost):
                await peer.call(protocol.RENEW, protocol.Renew("", 0))
            raise LeaseLost("the owner has restarted since it made this offer")
        return peer
