"""Ready notices that reach a load through its caller, so that it need not make a `follow` call."""

import asyncio
from collections.abc import AsyncGenerator

from pdmesh.connector.protocol import Ready


class RelayedNotices:
    """The notices of one lease of a lone pool. Each covers those before it, so only the last is kept.

    They never end or fail: the caller, who has the call that carries them, cancels the load when that fails.
    """

    def __init__(self) -> None:
        self._latest: Ready | None = None
        self._changed = asyncio.Event()

    def put(self, notice: Ready) -> None:
        self._latest = notice
        self._changed.set()

    async def follow(self) -> AsyncGenerator[Ready, None]:
        """Yield the latest notice, and then each newer one. A load asks again on each link."""
        while True:
            self._changed.clear()
            if self._latest:
                yield self._latest
            await self._changed.wait()
