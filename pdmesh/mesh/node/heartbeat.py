"""A node's side of membership: it finds its routers, sends them heartbeats, and lends them its tokenizer."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Self

from pdmesh.config import Config
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.peer import Peer
from pdmesh.control.server import Session
from pdmesh.errors import Error, InvalidRequest, Unavailable
from pdmesh.mesh.protocol.discovery import DaemonAddress
from pdmesh.mesh.protocol.membership import (
    HEARTBEAT,
    TOKENIZER,
    Heartbeat,
    LentTokenizer,
    NodeReport,
    digest_of,
    fingerprint,
    retry_backoff,
)
from pdmesh.mesh.protocol.messages import Nothing
from pdmesh.tasks import Tasks
from pdmesh.text.tokenizer import Tokenizer
from pdmesh.threads import in_thread

log = logging.getLogger(__name__)

RESOLVE_SECONDS = 2.0


def routers_of(config: Config) -> list[DaemonAddress]:
    return [DaemonAddress(router) for router in config.node.routers]


class HeartbeatSender:
    """The tasks that keep a node joined to its routers.

    Inside `async with`, the node is a member of every router of `node.routers` that it can reach.
    """

    def __init__(
        self, endpoint: Endpoint, config: Config, tokenizer: Tokenizer, describe: Callable[[], NodeReport]
    ) -> None:
        self._endpoint = endpoint
        self._config = config
        self._tokenizer = tokenizer
        self._describe = describe
        self._tokenizer_digest = ""
        self._joined: dict[str, tuple[Peer, asyncio.Event]] = {}  # by the router's epoch
        self._tasks = Tasks()
        endpoint.server.stream(TOKENIZER, self._lend_tokenizer)

    async def __aenter__(self) -> Self:
        routers = routers_of(self._config)
        if routers:
            files = await in_thread(self._tokenizer.files)
            self._tokenizer_digest = digest_of(files).hex() if files else ""
        for router in routers:
            self._tasks.spawn(self._resolve_forever(router))
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._tasks.close()

    def announce(self) -> None:
        """Send a heartbeat now, since the node's state, role or links have changed."""
        for _, changed in self._joined.values():
            changed.set()

    async def _resolve_forever(self, name: DaemonAddress) -> None:
        """Keep a task for each of the name's addresses. A failed look-up leaves the last one in force."""
        listed: set[str] = set()
        tasks: dict[str, asyncio.Task[None]] = {}
        last_error = None
        while True:
            try:
                routers = await name.each()
            except Unavailable as error:
                if last_error != str(error):
                    last_error = str(error)
                    log.warning("cannot find the routers at %s, and will keep trying: %r", name, last_error)
            else:
                last_error = None
                listed.clear()
                listed.update(map(str, routers))
                tasks = {address: task for address, task in tasks.items() if not task.done()}
                for router in routers:
                    if str(router) not in tasks:
                        tasks[str(router)] = self._tasks.spawn(self._stay_joined(router, listed))
            await asyncio.sleep(RESOLVE_SECONDS)

    async def _stay_joined(self, router: DaemonAddress, listed: set[str]) -> None:
        """Join one router, and join it again after each failure, for as long as it is `listed`.

        One that is no longer listed may be finishing its streams, so it is kept until it hangs up.
        """
        backoff = retry_backoff()
        last_error = None
        while str(router) in listed:
            try:
                peer = await router.connect(self._endpoint)
                if peer.hello.epoch in self._joined:  # one router under two names
                    other, _ = self._joined[peer.hello.epoch]
                    await asyncio.wait([other.ended])
                else:
                    await peer.call(HEARTBEAT, self._heartbeat())
                    log.info("joined the router at %s", router)
                    backoff.reset()
                    last_error = None
                    await self._send_heartbeats(peer)
            except Error as error:
                if last_error != str(error):
                    last_error = str(error)
                    log.warning("cannot join the router at %s, and will keep trying: %r", router, last_error)
            await asyncio.sleep(backoff.next())

    async def _send_heartbeats(self, peer: Peer) -> None:
        """Send heartbeats until the connection ends."""
        if peer.hello.epoch in self._joined:
            return
        changed = asyncio.Event()
        self._joined[peer.hello.epoch] = peer, changed
        peer.ended.add_done_callback(lambda _: changed.set())
        try:
            while not peer.failure:
                changed.clear()
                await peer.call(HEARTBEAT, self._heartbeat())
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._config.routing.heartbeat_seconds):
                        await changed.wait()
        finally:
            del self._joined[peer.hello.epoch]

    def _heartbeat(self) -> Heartbeat:
        seconds = self._config.routing.heartbeat_seconds
        caching = self._config.cache.prefix_caching
        return Heartbeat(self._describe(), seconds, len(self._joined), caching, self._tokenizer_digest)

    async def _lend_tokenizer(self, session: Session, _: Nothing) -> AsyncGenerator[LentTokenizer, None]:
        files = await asyncio.to_thread(self._tokenizer.files)
        if not files:
            raise InvalidRequest("the model's tokenizer has code of its own, and cannot be lent")
        yield LentTokenizer(files, await asyncio.to_thread(fingerprint, self._tokenizer))
