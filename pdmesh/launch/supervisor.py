"""The supervisor of `pdmesh up`, which keeps nodes running, in local processes or on Ray."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

import msgspec

from pdmesh.backoff import Backoff
from pdmesh.config import Config
from pdmesh.config.secrets import secrets_of
from pdmesh.errors import Error, error_class
from pdmesh.launch.embed import Daemon, Router
from pdmesh.mesh.client.client import Client
from pdmesh.tasks import Tasks, uninterruptible

log = logging.getLogger(__name__)

FIRST_BACKOFF_SECONDS = 0.5
LONGEST_BACKOFF_SECONDS = 30.0
STABLE_SECONDS = 60.0  # a node that ran for this long resets its backoff
REPLY_SECONDS = 2.0  # how long past a drain's time-out a node may take to say so

Progress = Callable[[str, str], None]  # gets a node's id and a line to show
# Cancelling one stops its node.
RunNode = Callable[[], Awaitable[Error]]  # runs a node once, and returns why it ended


class ChildReport(msgspec.Struct):
    """A message from a node to its supervisor: a line of progress, a fatal error, or that it is ready."""

    text: str
    code: str | None = None  # the class of the error that ends the node; else `text` is progress
    address: str | None = None  # its control address, once it serves
    served: bool = False  # whether it had started before that error

    @classmethod
    def of(cls, what: str | Error | Daemon, *, served: bool = False) -> "ChildReport":
        if isinstance(what, Daemon):
            return cls("", address=what.address)
        printable = str(what)[:4096].encode(errors="replace").decode()
        return cls(printable, type(what).__name__ if isinstance(what, Error) else None, served=served)

    def error(self, node: str) -> Error:
        return error_class(self.code or "")(
            f"{node} {'stopped' if self.served else 'cannot start'}: {self.text}"
        )


class SupervisingRouter(Router):
    """The router of `up`. Its drain also covers the nodes that `up` started, though no others that joined."""

    def __init__(
        self, config: Config, nodes: int, progress: Progress, *, http_host: str | None = None
    ) -> None:
        """With `http_host`, HTTP listens there, and only the control port on `node.host`."""
        super().__init__(config, nodes=nodes)
        self._http_host = http_host or config.node.host
        self.progress = progress
        self._addresses: dict[str, str] = {}

    def handle_report(self, node: str, report: ChildReport) -> Error | None:
        """Take a node's report, and return the error if it is one."""
        if report.code:
            return report.error(node)
        if report.address:
            self._addresses[node] = report.address
        else:
            self.progress(node, report.text)
        return None

    async def drain(self, *, timeout: float | None = None) -> int:
        """Drain the router, and only then the nodes, since the router's requests may need any of them."""
        began = time.monotonic()
        cut = await super().drain(timeout=timeout)
        allowed = self.config.node.drain_seconds if timeout is None else timeout
        left = max(0.0, allowed - (time.monotonic() - began))
        return cut + sum(await asyncio.gather(*(self._drain(at, left) for at in self._addresses.values())))

    async def _drain(self, address: str, seconds: float) -> int:
        with contextlib.suppress(Error, TimeoutError):  # it is dead or stuck, and about to be stopped
            async with asyncio.timeout(seconds + REPLY_SECONDS):
                return await Client(address, secret=secrets_of(self.config.security)).drain(timeout=seconds)
        return 0


@contextlib.asynccontextmanager
async def supervised(router: Router, nodes: Sequence[RunNode]) -> AsyncIterator[None]:
    """Enter once all nodes have joined. A node that ends before then is an error; later it is restarted."""
    tasks = Tasks()
    started: asyncio.Future[Error | None] = asyncio.get_running_loop().create_future()

    async def join() -> None:
        await router.joined()
        if not started.done():
            started.set_result(None)

    async def keep_running(run_node: RunNode) -> None:
        backoff = Backoff(FIRST_BACKOFF_SECONDS, LONGEST_BACKOFF_SECONDS)
        while True:
            began = time.monotonic()
            try:
                error = await run_node()
            except Exception as cause:
                log.exception("watching a node failed")
                error = Error(f"internal error ({type(cause).__name__}): see the log")
            if not started.done():
                started.set_result(error)
            if started.cancelled() or started.result():
                return
            if time.monotonic() - began > STABLE_SECONDS:
                backoff.reset()
            delay = backoff.next()
            log.error("%s; restarting it in %g s", error, delay)
            await asyncio.sleep(delay)

    try:
        for work in (join(), *map(keep_running, nodes)):
            tasks.spawn(work)
        if error := await started:
            raise error
        yield
    finally:
        await uninterruptible(tasks.close())
