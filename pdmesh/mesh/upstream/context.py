"""The state that all the requests of a node beside a server share, and the tasks that they run in."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from pdmesh.address import Address
from pdmesh.config import Config
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.peer import Peer
from pdmesh.errors import ConfigError, Error, InvalidRequest, Unavailable
from pdmesh.mesh.drain import Lifecycle
from pdmesh.mesh.upstream.admission import PromptQueue
from pdmesh.mesh.upstream.server.client import UpstreamServer
from pdmesh.mesh.upstream.server.dialect import Dialect
from pdmesh.mesh.upstream.server.monitor import ServerMonitor
from pdmesh.tasks import Tasks

T = TypeVar("T")


class Calls:
    """The work that a node has admitted. Each is a task, which a drain or a dead server can end."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._tasks = Tasks()
        self._endings: dict[
            asyncio.Task[None], Error
        ] = {}  # what each one's caller is told if it is cancelled

    async def run(self, work: Callable[[Callable[[T], None]], Awaitable[None]]) -> AsyncGenerator[T, None]:
        """Yield what `work` emits, and then raise its failure. Closing the generator cancels it."""
        items: asyncio.Queue[T | Error | None] = asyncio.Queue()

        async def admitted() -> None:
            try:
                async with self._lifecycle.task():
                    await work(items.put_nowait)
                    await items.join()  # a drain also waits for a slow client
            except Error as error:
                items.put_nowait(error)
            except Exception as error:
                items.put_nowait(Error(f"internal error ({type(error).__name__}): see the node's log"))
                raise

        def on_done(task: asyncio.Task[None]) -> None:
            ending = self._endings.pop(task)
            items.put_nowait(ending if task.cancelled() else None)

        task = self._tasks.spawn(admitted())
        self._endings[task] = Unavailable("the node is shutting down")
        task.add_done_callback(on_done)
        try:
            while (item := await items.get()) is not None:
                if isinstance(item, Error):
                    raise item
                yield item
                items.task_done()
        finally:
            task.cancel()

    def fail_all(self, error: Error) -> None:
        for task in self._endings:
            self._endings[task] = type(error)(error.message, stage=error.stage)
            task.cancel()

    async def close(self) -> None:
        await self._tasks.close()


@dataclass(frozen=True)
class UpstreamContext:
    """A node's parts, as its roles use them."""

    config: Config
    address: Address  # its control address
    endpoint: Endpoint
    server: UpstreamServer
    dialect: Dialect
    monitor: ServerMonitor
    admission: PromptQueue
    calls: Calls

    async def connect(self, address: str) -> Peer:
        try:
            return await self.endpoint.connect(Address.parse(address))
        except ConfigError as error:
            raise InvalidRequest(f"a node is named by its control address, and {error}") from None
