"""The public way to move KV: offer blocks of one pool, and load them into another."""

import contextlib
from collections.abc import AsyncIterator
from typing import Self, Unpack

from pdmesh.address import Address
from pdmesh.config.sources import as_config
from pdmesh.connector.arguments import BlockLists, Pools, Skips, as_groups
from pdmesh.connector.core import ConnectorCore, endpoint_for
from pdmesh.connector.future import LoopFuture, check_may_block
from pdmesh.connector.options import TransferOptions
from pdmesh.connector.owner.lease import Lease
from pdmesh.connector.reader.load import Loaded
from pdmesh.connector.reader.roster import Manifests
from pdmesh.control.keys import Secrets
from pdmesh.data.device import After
from pdmesh.data.pool import KVPool
from pdmesh.errors import ConfigError, InvalidRequest
from pdmesh.tasks import Tasks


class Connector:
    """One end of KV transfers: it offers its pool's blocks to peers, and loads theirs into it.

    Give it one pool, or a mapping from names to the pools of several groups. With groups, each list of
    blocks is a mapping from those names too, which may leave some out.

    It is open inside `async with`. Leaving that revokes its leases and ends its loads.

    `listen` is the control address to bind, and `advertise` the host, or host and port, that peers dial.
    Peers with another `model_id` are refused, and so are those without the `secret`, which may be two during
    a rotation. Further keywords are the keys of `[transfer]`, such as `transport` and `lease_seconds`.
    """

    def __init__(
        self,
        pool: Pools,
        *,
        listen: str = "127.0.0.1:0",
        advertise: str | None = None,
        data_port: int = 0,
        secret: Secrets = None,
        insecure: bool = False,
        model_id: str = "",
        **transfer: Unpack[TransferOptions],
    ) -> None:
        self.pools = as_groups(pool)  # a lone pool's name is ""
        if not isinstance(model_id, str):
            raise ConfigError(f"model_id must be a string, not {model_id!r}")
        if not isinstance(data_port, int) or data_port not in range(65536):
            raise ConfigError(f"data_port must be a port from 0 to 65535, not {data_port!r}")
        config = as_config({"transfer": transfer}).transfer
        control = Address.parse(listen, default_port=0)
        self._endpoint = endpoint_for(self.pools, config, secret=secret, model_id=model_id)
        self._core = ConnectorCore(
            self.pools,
            self._endpoint,
            config,
            listen=control,
            advertise=advertise,
            data_port=data_port,
            insecure=insecure,
        )
        self.address = ""  # what peers dial, once it is open
        self.bytes_read = self._core.bytes_read

    async def __aenter__(self) -> Self:
        if self._core.address:
            raise InvalidRequest("a connector opens only once: make a new one")
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self._endpoint)
            await stack.enter_async_context(self._core)
            self._exit = stack.pop_all()
        self.address = self._core.address
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._exit.aclose()

    @property
    def pool(self) -> KVPool:
        """Its lone pool. A connector that has groups has only `pools`."""
        return self._core.pool

    @property
    def leases(self) -> int:
        """The number of open leases."""
        return self._core.leases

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
        """Lease `blocks` until `readers` distinct connectors have released them, or none renews in time.

        With `ready=False`, readers wait for `lease.mark_ready`. With a `key`, they may name the lease by it.
        `readers=None` means those ranks of the reading engine that will come to this owner. A `growing` lease
        takes more blocks until `lease.seal`. An `attachment`, of up to 1 MiB, reaches readers with the KV.
        `after` is as in `Lease.mark_ready`.
        """
        return await self._core.offer(
            blocks, ready=ready, readers=readers, key=key, growing=growing, attachment=attachment, after=after
        )

    def flush(self) -> None:
        """Call on the model's thread after a batch. With `staging="non_blocking"` it awaits the copies."""
        self._core.flush()

    async def load(
        self,
        manifest: Manifests,
        into: BlockLists,
        *,
        skip: Skips = 0,
        timeout: float | None = None,
        offer_timeout: float | None = None,
        after: After = "stream",
    ) -> Loaded:
        """Fill `into` with the manifest's blocks after the first `skip`, reading each layer once it is ready.

        Give a list when the owner has several ranks or stages. Every manifest is released, read or not.
        If this raises, `into` holds nothing of use. Whether it returns, raises or is cancelled, nothing
        writes to `into` afterwards. A manifest that has only a key waits `offer_timeout` for its offer.

        On a GPU it writes nothing before the kernels that the calling thread's stream has queued have ended.
        Give `after` an event to follow that instead, or None if no kernel still uses `into`.
        """
        return await self._core.load(
            manifest, into, skip=skip, timeout=timeout, offer_timeout=offer_timeout, after=after
        )

    def load_sync(
        self,
        manifest: Manifests,
        into: BlockLists,
        *,
        skip: Skips = 0,
        timeout: float | None = None,
        offer_timeout: float | None = None,
        after: After = "stream",
    ) -> Loaded:
        """`load`, from any thread but the connector's."""
        self._core.check_open()
        check_may_block(self._core.loop, "load_sync")
        load = self._core.load(
            manifest, into, skip=skip, timeout=timeout, offer_timeout=offer_timeout, after=after
        )
        return LoopFuture(self._core.loop, load).result_or_cancel()

    @contextlib.asynccontextmanager
    async def hold(self, manifest: Manifests) -> AsyncIterator[None]:
        """Inside the block, renew leases whose load has yet to begin. Leaving does not release them.

        A manifest may have only a key, and its offer may come later. If a lease is lost, its load says why.
        """
        holding = Tasks()
        holding.spawn(self._core.hold(manifest))
        try:
            yield
        finally:
            await holding.close()

    async def release(self, manifest: Manifests) -> None:
        """Decline an offer, so that its blocks are free at once. If its lease has ended, nothing happens."""
        await self._core.release(manifest)
