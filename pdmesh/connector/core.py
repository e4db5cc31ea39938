"""A connector's working parts, assembled on a control endpoint that belongs to someone else."""

import asyncio
import contextlib
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, Self

from pdmesh.address import Address
from pdmesh.config.schema import TransferConfig
from pdmesh.connector.arguments import (
    BlockLists,
    Pools,
    Skips,
    as_groups,
    block_lists,
    checked_attachment,
    checked_key,
    count,
)
from pdmesh.connector.future import on_loop
from pdmesh.connector.owner.lease import Lease
from pdmesh.connector.owner.offer import OwnerContext
from pdmesh.connector.owner.service import Owner
from pdmesh.connector.reader.context import ReaderContext, RelayedNotices
from pdmesh.connector.reader.load import Loaded, Reader
from pdmesh.connector.reader.owners import LinkReport, RemoteOwners
from pdmesh.connector.reader.roster import Manifests
from pdmesh.connector.transports import TRANSPORTS, Transports
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.keys import Secrets
from pdmesh.data.device import After, check_after, event_for, is_gpu
from pdmesh.data.plan import Blocks
from pdmesh.data.pool import KVPool
from pdmesh.errors import Error, InvalidRequest
from pdmesh.tasks import uninterruptible

ANY_LOOPBACK_PORT = Address("127.0.0.1", 0)


@dataclass(frozen=True)
class ConnectorStats:
    """A snapshot of a connector's counters, for a node's status."""

    links: dict[str, LinkReport]  # by the owner's address
    fallbacks: int  # loads that went on over TCP when their transport failed
    leases_ended: dict[str, int]  # by outcome
    rejected: dict[str, int]  # strangers and junk, on the "control" and "data" ports
    loads: int  # that are running
    bytes_staged: dict[str, int]  # by transport, the part of `bytes_read` that passed through staging
    gpu_faults: dict[str, str]  # by transport, why its direct path to the GPU has failed


class ConnectorCore:
    """A connector's owner, reader and transports. `Connector` is its public face, and documents its calls.

    The endpoint is borrowed, so that a node's own calls can share the control port. Its hello must carry the
    pools' layouts. Its server listens only inside this object's `async with`, since the handlers need the
    transports. The lender closes the endpoint afterwards: `async with endpoint, core`.
    """

    loop: asyncio.AbstractEventLoop  # these two exist once it has opened
    owner: Owner

    def __init__(
        self,
        pool: Pools,
        endpoint: Endpoint,
        config: TransferConfig,
        *,
        listen: Address = ANY_LOOPBACK_PORT,
        advertise: str | None = None,
        data_port: int = 0,
        insecure: bool = False,
    ) -> None:
        self.pools = as_groups(pool)
        self.address = ""  # what peers dial, once it is open
        self.bytes_read = dict.fromkeys(TRANSPORTS, 0)
        self.transports = Transports(self.pools, config, endpoint.server)
        self.owners = RemoteOwners(endpoint, self.transports, config)
        self._reader = Reader(
            ReaderContext(self.pools, endpoint.hello.layouts, endpoint, self.owners, config, self.bytes_read)
        )
        self._device = next(iter(self.pools.values())).device
        self._on_gpu = is_gpu(self._device)
        self._server = endpoint.server
        self._config = config
        self._listen = listen
        self._advertise = advertise
        self._data_port = data_port
        self._may_expose = insecure or bool(endpoint.keys)
        self._open = False

    async def __aenter__(self) -> Self:
        self.loop = asyncio.get_running_loop()
        # Closing runs upwards: loads and leases end, then the handlers, and only then what they all use.
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self.transports.close)
            stack.push_async_callback(self.owners.close)
            stack.push_async_callback(self._server.close)
            numeric = await self._listen.for_listening(insecure=self._may_expose)
            await self.transports.open(numeric._replace(port=self._data_port), self._leased)
            bound = self._listen._replace(port=self._server.listen(numeric).port)
            self.address = str(bound.advertised(self._advertise))
            self.owner = self._new_owner()
            stack.callback(self.owner.close)
            stack.push_async_callback(self._reader.close)
            self._exit = stack.pop_all()
        self._open = True
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._open = False
        await uninterruptible(self._exit.aclose())

    @property
    def pool(self) -> KVPool:
        if "" not in self.pools:
            raise AttributeError("this connector has groups, and no lone pool: use `pools`")
        return self.pools[""]

    @property
    def leases(self) -> int:
        """The number of open leases."""
        return len(self.owner.table.open) if self.address else 0

    async def offer(
        self,
        blocks: BlockLists,
        *,
        ready: bool = True,
        readers: int | None = 1,
        key: str | None = None,
        growing: bool = False,
        attachment: bytes | None = None,
        after: After = "stream",
    ) -> Lease:
        self.check_open()
        self.check_offer_after(after, ready=ready)
        offer, lease = self.owner.offer(
            block_lists("blocks", blocks, self.pools),
            readers=None if readers is None else count("readers", readers, least=1),
            key=checked_key(key),
            growing=bool(growing),
            attachment=None if attachment is None else checked_attachment(attachment),
        )
        copy = offer.mark_ready(after=after) if ready else None
        if copy and offer.context.wait_for_copies:
            try:
                await uninterruptible(asyncio.wrap_future(copy))
            except asyncio.CancelledError:
                lease.cancel()
                raise
        return lease

    def check_offer_after(self, after: After, *, ready: bool) -> None:
        check_after(after, self._device)
        if not ready and after not in ("stream", None):
            raise InvalidRequest("an offer with ready=False follows no event: give `after` to mark_ready")

    def flush(self) -> None:
        copier = self.transports.copier
        if self._open and copier and self._config.staging == "non_blocking" and not on_loop(self.loop):
            copier.flush()

    def load(
        self,
        manifest: Manifests,
        into: BlockLists,
        *,
        skip: Skips = 0,
        timeout: float | None = None,
        offer_timeout: float | None = None,
        after: After = "stream",
        notices: RelayedNotices | None = None,
    ) -> Coroutine[Any, Any, Loaded]:
        """Make a load, to be awaited on the connector's loop. Any thread may call this.

        It is no `async def`, because `after` may mean the kernels that the calling thread has queued.
        """
        try:
            check_after(after, self._device)
        except InvalidRequest as error:
            return self._refuse_load(manifest, error)
        kernels_done = event_for(after, self._device) if self._on_gpu else None
        seconds = self._config.timeout_seconds if timeout is None else timeout

        async def run() -> Loaded:
            self.check_open()
            return await self._reader.load(
                manifest, into, skip, seconds, offer_timeout, kernels_done, notices
            )

        return run()

    def hold(self, manifest: Manifests) -> Coroutine[Any, Any, None]:
        """Make a hold, which lasts until it is cancelled. Any thread may call this; the loop awaits it."""
        self.check_open()
        roster = self._reader.roster(manifest)

        async def run() -> None:
            if self._open:
                await self._reader.hold(roster)

        return run()

    async def release(self, manifest: Manifests) -> None:
        self.check_open()
        await self._reader.release(manifest)

    def stats(self) -> ConnectorStats:
        """The counters as they stand. The connector must have opened."""
        rejected_data = sum(transport.rejected for transport in self.transports.opened.values())
        return ConnectorStats(
            links=self.owners.reports(),
            fallbacks=self.owners.links.fallbacks,
            leases_ended=dict(self.owner.table.ended),
            rejected={"control": self._server.rejected, "data": rejected_data},
            loads=self._reader.running,
            bytes_staged=dict(self.owners.links.bytes_staged),
            gpu_faults=self.transports.faults,
        )

    def check_open(self) -> None:
        if not self._open:
            raise InvalidRequest("the connector is not open: use it inside its `with` block")

    async def _refuse_load(self, manifest: Manifests, error: InvalidRequest) -> Loaded:
        """Like any other invalid load, it releases its manifests."""
        with contextlib.suppress(Error):
            await self.release(manifest)
        raise error

    def _new_owner(self) -> Owner:
        transports = self.transports
        context = OwnerContext(
            self.pools,
            transports.copier,
            transports.send_staging,
            transports.gathering,
            lambda: transports.always_staged,
            sync_staging=self._config.staging == "sync",
            collect_releases=transports.collect_releases,
        )
        return Owner(self._server, context, transports.slots, self.address, self._config.lease_seconds)

    def _leased(self, lease: str, group: int, layers: range, positions: range, *, staged: bool) -> Blocks:
        """The transports' lease check. They open before the owner exists, so it is looked up late."""
        return self.owner.leased(lease, group, layers, positions, staged=staged)


def endpoint_for(pool: Pools, config: TransferConfig, *, secret: Secrets, model_id: str) -> Endpoint:
    """A new endpoint whose hello describes `pool`, as a ConnectorCore needs."""
    layouts = {name: each.layout for name, each in as_groups(pool).items()}
    return Endpoint(secret=secret, layouts=layouts, model_id=model_id, silence_seconds=config.silence_seconds)
