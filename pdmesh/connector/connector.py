"""The public way to move KV: offer blocks of one pool, and load them into another."""

import asyncio
import contextlib
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pdmesh.address import Address
from pdmesh.config.sources import as_config
from pdmesh.connector.arguments import block_list, count
from pdmesh.connector.future import LoopFuture, check_may_block, on_loop
from pdmesh.connector.manifest import MAX_KEY
from pdmesh.connector.owner.lease import Lease
from pdmesh.connector.owner.offer import OwnerContext
from pdmesh.connector.owner.service import Owner
from pdmesh.connector.reader.links import LinkPool
from pdmesh.connector.reader.load import Loaded, Manifests, Reader
from pdmesh.connector.reader.slice_pump import ReaderContext
from pdmesh.connector.transports import TRANSPORTS, Transports
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.keys import Secrets
from pdmesh.data.plan import Blocks
from pdmesh.data.pool import KVPool, memory_of
from pdmesh.data.staging.copier import fence
from pdmesh.errors import ConfigError, InvalidRequest
from pdmesh.tasks import uninterruptible


class Connector:
    """Serves one pool inside `async with`. Leaving it revokes its leases and ends its loads.

    `listen` is the control address to bind, and `advertise` the host, or host and port, that peers dial.
    Peers with another `model_id` are refused, and so are those without the `secret`, which may be two during
    a rotation. Further keywords are the keys of `[transfer]`, such as `transport` and `lease_seconds`.
    """

    def __init__(
        self,
        pool: KVPool,
        *,
        listen: str = "127.0.0.1:0",
        advertise: str | None = None,
        data_port: int = 0,
        secret: Secrets = None,
        insecure: bool = False,
        model_id: str = "",
        **transfer: Any,
    ) -> None:
        if not isinstance(pool, KVPool):
            raise ConfigError(f"a connector needs a KVPool, not {type(pool).__name__}: see KVPool.wrap")
        if not isinstance(model_id, str):
            raise ConfigError(f"model_id must be a string, not {model_id!r}")
        if not isinstance(data_port, int) or data_port not in range(65536):
            raise ConfigError(f"data_port must be a port from 0 to 65535, not {data_port!r}")
        self.pool = pool
        self.address = ""  # what peers dial, once it is open
        self.bytes_read = dict.fromkeys(TRANSPORTS, 0)
        self._config = as_config({"transfer": transfer}).transfer
        self._listen = Address.parse(listen, default_port=0)
        self._advertise = advertise
        self._data_port = data_port
        silence = self._config.silence_seconds
        self._endpoint = Endpoint(
            secret=secret, layout=pool.layout, model_id=model_id, silence_seconds=silence
        )
        self._may_expose = insecure or bool(self._endpoint.keys)
        self._transports = Transports(pool, self._config, self._endpoint.server)
        self._routes = LinkPool(self._transports, self._endpoint.hello, self._config)
        self._open = False

    async def __aenter__(self) -> Self:
        if self.address:
            raise InvalidRequest("a connector opens only once: make a new one")
        self._loop = asyncio.get_running_loop()
        config, transports, endpoint = self._config, self._transports, self._endpoint
        layout, memory = self.pool.layout, memory_of(self.pool)
        routes = self._routes
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(transports.close)
            stack.push_async_callback(routes.close)
            stack.push_async_callback(endpoint.close)
            numeric = await self._listen.for_listening(insecure=self._may_expose)
            await transports.open(numeric._replace(port=self._data_port), self._leased)
            bound = self._listen._replace(port=endpoint.server.listen(numeric).port)
            self.address = str(bound.advertised(self._advertise))

            always_staged = transports.staged == set(transports.opened)
            wait = always_staged and config.staging == "sync"
            source = OwnerContext(
                layout, transports.copier, transports.outbox, always_staged, wait_for_copies=wait
            )
            self._owner = Owner(endpoint.server, memory, source, self.address, config.lease_seconds)
            stack.callback(self._owner.close)
            self._reader = Reader(ReaderContext(layout, memory, endpoint, routes, config, self.bytes_read))
            stack.push_async_callback(self._reader.close)
            self._exit = stack.pop_all()
        self._open = True
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._open = False
        await uninterruptible(self._exit.aclose())

    @property
    def leases(self) -> int:
        """How many are open."""
        return len(self._owner.table.open) if self.address else 0

    async def offer(
        self, blocks: Sequence[int], *, ready: bool = True, readers: int | None = 1, key: str | None = None
    ) -> Lease:
        """Lease `blocks` until `readers` distinct connectors have released them, or none renews in time.

        With `ready=False`, readers wait for `lease.mark_ready`. With a `key`, they may name the lease by it.
        `readers=None` means every tensor-parallel rank of the engine that reads it.
        """
        self._check_open()
        readers = None if readers is None else count("readers", readers, least=1)
        if key is not None and not (isinstance(key, str) and len(key) <= MAX_KEY):
            raise InvalidRequest(f"a key must be a string of at most {MAX_KEY} characters")
        offer, lease = self._owner.offer(
            block_list("blocks", blocks, self.pool.blocks), readers=readers, key=key
        )
        copy = offer.mark_ready(self.pool.layout.layers, len(offer.blocks)) if ready else None
        if copy and offer.source.wait_for_copies:
            try:
                await uninterruptible(asyncio.wrap_future(copy))
            except asyncio.CancelledError:
                lease.cancel()
                raise
        return lease

    def flush(self) -> None:
        """Call on the model's thread after a batch. With `staging="non_blocking"` it awaits the copies."""
        copier = self._transports.copier
        if self._open and copier and self._config.staging == "non_blocking" and not on_loop(self._loop):
            copier.submit(lambda: None, after_kernels=False).result()

    async def load(
        self,
        manifest: Manifests,
        into: Sequence[int],
        *,
        skip: int = 0,
        timeout: float | None = None,
        offer_timeout: float | None = None,
    ) -> Loaded:
        """Fill `into` with the manifest's blocks after the first `skip`, reading each layer once it is ready.

        Give a list when the owner has several tensor-parallel ranks. Every manifest is released, read or not.
        If this raises, `into` holds nothing of use. Whether it returns, raises or is cancelled, nothing
        writes to `into` afterwards. A manifest that has only a key waits `offer_timeout` for its offer.
        """
        return await loading(self, manifest, into, skip, timeout, offer_timeout)

    def load_sync(
        self,
        manifest: Manifests,
        into: Sequence[int],
        *,
        skip: int = 0,
        timeout: float | None = None,
        offer_timeout: float | None = None,
    ) -> Loaded:
        """`load`, from any thread but the connector's."""
        self._check_open()
        check_may_block(self._loop, "load_sync")
        return LoopFuture(self._loop, loading(self, manifest, into, skip, timeout, offer_timeout)).outwait()

    async def release(self, manifest: Manifests) -> None:
        """Decline an offer, so that its blocks are free at once. If its lease has ended, nothing happens."""
        self._check_open()
        await self._reader.release(manifest)

    def _leased(self, lease: str, layers: range, positions: range, *, staged: bool) -> Blocks:
        return self._owner.leased(lease, layers, positions, staged=staged)

    def _check_open(self) -> None:
        if not self._open:
            raise InvalidRequest("the connector is not open: use it inside its `with` block")


def loading(
    connector: Connector,
    manifest: Manifests,
    into: Sequence[int],
    skip: int,
    timeout: float | None,
    offer_timeout: float | None,
) -> Coroutine[Any, Any, Loaded]:
    """A load, to be run on the connector's loop. It follows the kernels that this thread has queued."""
    idle = fence(connector.pool.device)
    budget = connector._config.timeout_seconds if timeout is None else timeout

    async def load() -> Loaded:
        connector._check_open()
        return await connector._reader.load(manifest, into, skip, budget, offer_timeout, idle)

    return load()


def endpoint_of(connector: Connector) -> Endpoint:
    """For a node, whose own calls share the connector's control port. It is no part of the public API."""
    return connector._endpoint


@dataclass(frozen=True)
class ConnectorStats:
    links: dict[str, tuple[str, str]]  # by the owner's address: the transport, and why no better one
    fallbacks: int  # loads that went on over TCP when their transport failed
    leases_ended: dict[str, int]  # by outcome
    rejected: dict[str, int]  # strangers and junk, on the "control" and "data" ports
    loads: int  # that are running


def stats_of(connector: Connector) -> ConnectorStats:
    """For a node's status, once the connector has opened."""
    data = sum(transport.rejected for transport in connector._transports.opened.values())
    return ConnectorStats(
        connector._routes.links,
        connector._routes.fallbacks,
        dict(connector._owner.table.ended),
        {"control": connector._endpoint.server.rejected, "data": data},
        connector._reader.running,
    )
