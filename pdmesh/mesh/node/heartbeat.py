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
    """Inside `async with`, the node is a member of every router of `node.routers` that it can reach."""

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
        if routers := routers_of(self._config):
            files = await in_thread(self._tokenizer.files)
            self._tokenizer_digest = digest_of(files).hex() if files else ""
        for router in routers:
            self._tasks.spawn(self._find(router))
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._tasks.close()

    def announce(self) -> None:
        """Send a heartbeat now, since the node's state or role has changed."""
        for _, news in self._joined.values():
            news.set()

    async def _find(self, name: DaemonAddress) -> None:
        """Keep a task for each of the name's addresses. A failed look-up leaves the last one in force."""
        listed: set[str] = set()
        staying: dict[str, asyncio.Task[None]] = {}
        complaint = None
        while True:
            try:
                routers = await name.each()
            except Unavailable as error:
                if complaint != (complaint := str(error)):
                    log.warning("cannot find the routers at %s, and will keep trying: %r", name, complaint)
            else:
                complaint = None
                listed.clear()
                listed.update(map(str, routers))
                staying = {address: task for address, task in staying.items() if not task.done()}
                for router in routers:
                    if str(router) not in staying:
                        staying[str(router)] = self._tasks.spawn(self._stay(router, listed))
            await asyncio.sleep(RESOLVE_SECONDS)

    async def _stay(self, router: DaemonAddress, listed: set[str]) -> None:
        """A router that is no longer listed may be finishing its streams, so it is kept until it hangs up."""
        backoff = retry_backoff()
        complaint = None
        while str(router) in listed:
            try:
                peer = await router.connect(self._endpoint)
                if other := self._joined.get(peer.hello.epoch):  # one router under two names
                    await asyncio.wait([other[0].ended])
                else:
                    await peer.call(HEARTBEAT, self._heartbeat())
                    log.info("joined the router at %s", router)
                    backoff.reset()
                    complaint = None
                    await self._beat(peer)
            except Error as error:
                if complaint != (complaint := str(error)):
                    log.warning("cannot join the router at %s, and will keep trying: %r", router, complaint)
            await asyncio.sleep(backoff.next())

    async def _beat(self, peer: Peer) -> None:
        """Until the connection ends."""
        if peer.hello.epoch in self._joined:
            return
        news = asyncio.Event()
        self._joined[peer.hello.epoch] = peer, news
        peer.ended.add_done_callback(lambda _: news.set())
        try:
            while not peer.failure:
                news.clear()
                await peer.call(HEARTBEAT, self._heartbeat())
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._config.routing.heartbeat_seconds):
                        await news.wait()
        finally:
            del self._joined[peer.hello.epoch]

    def _heartbeat(self) -> Heartbeat:
        seconds, caching = self._config.routing.heartbeat_seconds, self._config.cache.prefix_caching
        return Heartbeat(self._describe(), seconds, len(self._joined), caching, self._tokenizer_digest)

    async def _lend_tokenizer(self, session: Session, _: Nothing) -> AsyncGenerator[LentTokenizer, None]:
        if not (files := await asyncio.to_thread(self._tokenizer.files)):
            raise InvalidRequest("the model's tokenizer has code of its own, and cannot be lent")
        yield LentTokenizer(files, await asyncio.to_thread(fingerprint, self._tokenizer))
