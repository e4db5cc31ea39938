"""The bootstrap service, which tells decode where a prefill server's ranks are, and its client.

It is a control port like any other, so both ends prove the secret. It knows no prompts and no rooms.
"""

import asyncio
import contextlib
import logging
import threading
from collections import OrderedDict
from collections.abc import AsyncGenerator, Coroutine
from concurrent.futures import Future
from typing import Annotated, Any, TypeVar

import uvloop
from msgspec import Meta, Struct

from pdmesh.address import Address
from pdmesh.backoff import Backoff
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.keys import Secrets
from pdmesh.control.messages import Method
from pdmesh.control.server import Session
from pdmesh.errors import Error, LeaseLost, ProtocolError, Timeout, Unauthorized, Unavailable
from pdmesh.tasks import Tasks

log = logging.getLogger(__name__)

T = TypeVar("T")
MAX_RANKS = 4096
MAX_REQUESTS = 1 << 17  # that a table of the service remembers; the oldest is forgotten
MAX_TEXT = 512
REGISTER_SECONDS = 300.0  # SGLang may open the service after its ranks have loaded their weights
Index = Annotated[int, Meta(ge=0, lt=MAX_RANKS)]
Size = Annotated[int, Meta(ge=1, le=MAX_RANKS)]
Text = Annotated[str, Meta(max_length=MAX_TEXT)]
NO_DECODE = (
    "no decode server is connected to this prefill server. Decode's log says why: "
    "it needs the same PDMESH_SECRET, and this host in its PDMESH_SGLANG_PREFILL_HOSTS"
)


class ServerShape(Struct, frozen=True):
    """How a server is split among ranks. `tp` is attention's."""

    dp: Size = 1
    pp: Size = 1
    tp: Size = 1
    dp_by_room: bool = True  # a request that names no DP rank goes to `room % dp`

    @property
    def ranks(self) -> int:
        return self.dp * self.pp * self.tp


class RankPlace(Struct, frozen=True):
    """One rank's place in its server."""

    shape: ServerShape = ServerShape()
    dp: Index = 0
    pp: Index = 0
    tp: Index = 0

    @property
    def number(self) -> int:
        return (self.dp * self.shape.pp + self.pp) * self.shape.tp + self.tp

    @property
    def leads(self) -> bool:
        """Whether it is the first of the ranks that share a request, which answers the client."""
        return not (self.pp or self.tp)


class RankEntry(Struct, frozen=True):
    place: RankPlace
    address: Text


class RankTable(Struct, frozen=True):
    """The control addresses of a prefill server's ranks, by number."""

    shape: ServerShape
    addresses: Annotated[list[Text], Meta(max_length=MAX_RANKS)]

    def dp_rank(self, room: int, named: int | None) -> int | None:
        """The DP rank that has a request, or None if only the service knows."""
        if named is not None:
            return named
        return room % self.shape.dp if self.shape.dp_by_room or self.shape.dp == 1 else None

    def owners(self, dp_rank: int) -> list[str]:
        """One DP rank's addresses, the last stage first: it samples, and a load takes the first row."""
        if dp_rank not in range(self.shape.dp):
            raise ProtocolError(f"prefill has no DP rank {dp_rank}: it has {self.shape.dp}")
        stages = range(dp_rank * self.shape.pp, (dp_rank + 1) * self.shape.pp)
        tp = self.shape.tp
        return [self.addresses[stage * tp + rank] for stage in reversed(stages) for rank in range(tp)]


class RequestPlacement(Struct, frozen=True):
    key: Text
    dp_rank: Index


class LoadFailure(Struct, frozen=True):
    key: Text
    cause: Text


REGISTER: Method[RankEntry, None] = Method("sglang.register", RankEntry, None)
# It answers once every rank has registered, and then stays open, so that its end tells of a restart.
RANKS: Method[bool, RankTable] = Method("sglang.ranks", bool, RankTable)
PLACE: Method[RequestPlacement, None] = Method("sglang.place", RequestPlacement, None)
LOCATE: Method[str, int] = Method("sglang.locate", str, Index)
# A decode that cannot reach a rank cannot release its lease either.
GIVE_UP: Method[LoadFailure, None] = Method("sglang.give_up", LoadFailure, None)
WHY_ABSENT: Method[str, str] = Method("sglang.why_absent", str, Text)


class EndpointThread:
    """A control endpoint on a loop thread of its own."""

    def __init__(self, secret: Secrets) -> None:
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="pdmesh-bootstrap", daemon=True)
        self._thread.start()
        self.endpoint = self.submit(self._open(secret)).result()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        if self._thread.is_alive():
            self.submit(self.endpoint.close()).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()

    async def _open(self, secret: Secrets) -> Endpoint:
        return Endpoint(secret=secret)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()


class BootstrapService(EndpointThread):
    """A prefill server's table of ranks, and of its recent requests' DP ranks and failed loads."""

    def __init__(self, address: Address, secret: Secrets) -> None:
        super().__init__(secret)
        self._shape = ServerShape()
        self._addresses: dict[int, str] = {}
        self._complete = asyncio.Event()
        self._placements: OrderedDict[str, int] = OrderedDict()
        self._placed = asyncio.Event()  # replaced each time that it is set
        self._failures: OrderedDict[str, str] = OrderedDict()
        self._decode_ranks = 0  # that hold the table
        try:
            self.address = self.submit(self._listen(address)).result()
        except Error:
            self.close()
            raise

    async def _listen(self, address: Address) -> Address:
        server = self.endpoint.server
        server.answer(REGISTER, self._register)
        server.stream(RANKS, self._ranks)
        server.answer(PLACE, self._place)
        server.stream(LOCATE, self._locate)
        server.answer(GIVE_UP, self._give_up)
        server.answer(WHY_ABSENT, self._why_absent)
        return server.listen(await address.for_listening(insecure=bool(self.endpoint.keys)))

    def _register(self, session: Session, entry: RankEntry) -> None:
        shape, number = entry.place.shape, entry.place.number
        if (self._addresses and shape != self._shape) or not number < shape.ranks <= MAX_RANKS:
            raise ProtocolError(f"{entry.place} does not fit the ranks that have registered")
        if self._addresses.setdefault(number, entry.address) != entry.address:
            raise ProtocolError(
                f"rank {number} has already registered: give each prefill server on a host its own "
                "--disaggregation-bootstrap-port"
            )
        self._shape = shape
        if len(self._addresses) == shape.ranks:
            self._complete.set()

    async def _ranks(self, session: Session, _: bool) -> AsyncGenerator[RankTable, None]:
        await self._complete.wait()
        self._decode_ranks += 1
        try:
            yield RankTable(self._shape, [self._addresses[number] for number in sorted(self._addresses)])
            await asyncio.Event().wait()
        finally:
            self._decode_ranks -= 1

    def _place(self, session: Session, placement: RequestPlacement) -> None:
        _remember(self._placements, placement.key, placement.dp_rank)
        self._placed.set()
        self._placed = asyncio.Event()

    async def _locate(self, session: Session, key: str) -> AsyncGenerator[int, None]:
        while key not in self._placements:
            await self._placed.wait()
        yield self._placements[key]

    def _give_up(self, session: Session, failure: LoadFailure) -> None:
        _remember(self._failures, failure.key, f"decode could not load the KV: {failure.cause}"[:MAX_TEXT])

    def _why_absent(self, session: Session, key: str) -> str:
        return self._failures.get(key, "" if self._decode_ranks else NO_DECODE)


class BootstrapClient(EndpointThread):
    """A rank's calls to bootstrap services. It keeps a service's table while their connection lasts."""

    def __init__(self, secret: Secrets) -> None:
        super().__init__(secret)
        self._tables: dict[Address, RankTable] = {}
        self._watches = Tasks()

    def register(self, service: Address, entry: RankEntry) -> None:
        self.submit(self._register(service, entry)).result()

    def place(self, service: Address, key: str, dp_rank: int) -> None:
        """Say which DP rank has a request. If that fails, decode's leg times out."""
        self.submit(self._tell(service, PLACE, RequestPlacement(key, dp_rank)))

    def give_up(self, service: Address, key: str, cause: str) -> None:
        """Say that a request's load has failed. If that fails too, prefill's leg times out."""
        self.submit(self._tell(service, GIVE_UP, LoadFailure(key, cause[:MAX_TEXT])))

    async def why_absent(self, service: Address, key: str, timeout: float) -> str:
        """Why no decode will come for a request. Empty if one may, or if the service does not say in time."""
        with contextlib.suppress(Error, TimeoutError):
            async with asyncio.timeout(timeout):
                return await (await self.endpoint.connect(service)).call(WHY_ABSENT, key)
        return ""

    def owners(
        self, service: Address, key: str, room: int, dp_rank: int | None, timeout: float
    ) -> Future[list[str]]:
        """The addresses of the ranks that have a request. Usually it is done at once, with no call."""
        table = self._tables.get(service)
        if table and (known := table.dp_rank(room, dp_rank)) is not None:
            found: Future[list[str]] = Future()
            found.set_result(table.owners(known))
            return found
        return self.submit(self._owners(service, key, room, dp_rank, timeout))

    async def _register(self, service: Address, entry: RankEntry) -> None:
        backoff, deadline = Backoff(0.05, 1.0), self._loop.time() + REGISTER_SECONDS
        while True:
            try:
                return await (await self.endpoint.connect(service)).call(REGISTER, entry)
            except (Unavailable, Timeout):
                if self._loop.time() > deadline:
                    raise
            await asyncio.sleep(backoff.next())

    async def _tell(self, service: Address, method: Method[T, None], news: T) -> None:
        try:
            await (await self.endpoint.connect(service)).call(method, news)
        except Error as error:
            log.warning("could not tell the bootstrap service of a request: %s", error)

    async def _owners(
        self, service: Address, key: str, room: int, dp_rank: int | None, timeout: float
    ) -> list[str]:
        try:
            async with asyncio.timeout(timeout):
                table = self._tables.get(service) or await self._look_up(service)
                if (dp_rank := table.dp_rank(room, dp_rank)) is None:
                    dp_rank = await (await self.endpoint.connect(service)).call(LOCATE, key)
        except TimeoutError as error:
            if isinstance(error, Error):
                raise
            raise LeaseLost(
                f"prefill has not had this request within {timeout:g} s", peer=str(service)
            ) from None
        return table.owners(dp_rank)

    async def _look_up(self, service: Address) -> RankTable:
        peer = await self.endpoint.connect(service)
        with contextlib.ExitStack() as stack:
            replies = stack.enter_context(peer.open(RANKS, True))
            table = await replies.one()
            if len(table.addresses) != table.shape.ranks:
                raise ProtocolError("the table of ranks is not whole", peer=str(service))
            # With a secret, the service has proved it. Without, any process on this host may have answered.
            if not all(self.endpoint.keys.may_dial(Address.parse(each)) for each in table.addresses):
                raise Unauthorized("prefill's ranks are on another host, and this server has no secret")
            if service not in self._tables:
                self._tables[service] = table
                self._watches.spawn(self._forget_at_end(service, replies.one(), stack.pop_all()))
        return table

    async def _forget_at_end(
        self, service: Address, end: Coroutine[Any, Any, object], call: contextlib.ExitStack
    ) -> None:
        with call, contextlib.suppress(Error):
            await end
        del self._tables[service]


def _remember(table: OrderedDict[str, T], key: str, value: T) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > MAX_REQUESTS:
        table.popitem(last=False)
