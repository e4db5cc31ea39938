"""The I/O of a hand-off, on the decode node: the call to a prefill node, and the load beside it."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import replace

from pdmesh.address import Address
from pdmesh.config import Config
from pdmesh.connector.core import ConnectorCore
from pdmesh.connector.manifest import Manifest
from pdmesh.connector.reader.load import Loaded
from pdmesh.control.endpoint import Endpoint
from pdmesh.engine.sim.simulation import Simulation
from pdmesh.errors import Error, ProtocolError, Timeout, with_context
from pdmesh.mesh.node.handoff_state import HandOffState
from pdmesh.mesh.node.request import RequestState
from pdmesh.mesh.protocol.kv_transfer import PREFILL, FirstTokens, PrefillOffer, PrefillRequest
from pdmesh.tasks import Tasks


class HandOff:
    """One attempt. Its two tasks, the call and the load, report events to a HandOff through one queue."""

    def __init__(
        self,
        config: Config,
        endpoint: Endpoint,
        connector: ConnectorCore,
        simulation: Simulation | None,
        prefill: Address,
        ask: PrefillRequest,
        blocks: list[int],
        work: RequestState,
    ) -> None:
        self._now = asyncio.get_running_loop().time
        wait, budget = config.routing.prefill_wait_seconds, config.transfer.timeout_seconds
        self._handoff = HandOffState(self._now(), needs_kv=ask.needs_kv, wait=wait, budget=budget)
        self._endpoint = endpoint
        self._connector = connector
        self._simulation = simulation
        self._delay = 0.0  # what the simulation adds to the transfer
        self._prefill = prefill
        self._ask = ask
        self._blocks = blocks
        self._work = work
        self._events: asyncio.Queue[PrefillOffer | FirstTokens | Loaded | Error] = asyncio.Queue()
        self._tasks = Tasks()

    @property
    def timed_out(self) -> bool:
        return isinstance(self._handoff.error, Timeout)

    async def settle(self) -> None:
        """Run the hand-off, and leave what came of it in the Work. A finished answer is closed at once."""
        handoff, work = self._handoff, self._work
        self._start(self._call)
        while not handoff.settled:
            try:
                async with asyncio.timeout_at(handoff.deadline):
                    event = await self._events.get()
            except TimeoutError:
                handoff.on_time(str(self._prefill))
                break
            match event:
                case PrefillOffer() if handoff.on_manifest():
                    self._start(partial(self._load, event.manifest.to_manifest()))
                case FirstTokens() if handoff.on_first_token(self._now(), event.cached_tokens):
                    work.first = work.first or work.answer.add_first(event.tokens)
                    if work.answer.finished:
                        handoff.on_answer_ended()
                case Loaded():
                    handoff.on_load(self._now(), event.transport, event.nbytes, event.seconds)
                case Error():
                    handoff.on_failure(with_context(event, self._prefill, "prefill"))
        work.summary, work.loaded, work.cached_there = (
            handoff.summary(),
            handoff.loaded,
            handoff.cached_tokens,
        )
        if work.loaded and self._delay:
            seconds, waited = work.summary.seconds + self._delay, work.summary.wait_seconds + self._delay
            work.summary = replace(work.summary, seconds=seconds, wait_seconds=waited)
        work.close()

    async def close(self) -> None:
        """End the call, which revokes a lease that is still open. Return once nothing writes the blocks."""
        await self._tasks.close()

    def _start(self, step: Callable[[], Awaitable[None]]) -> None:
        async def report() -> None:
            try:
                await step()
            except Error as error:
                self._events.put_nowait(error)
            except Exception as error:
                self._events.put_nowait(Error(f"internal error ({type(error).__name__})"))
                raise

        self._tasks.spawn(report())

    async def _call(self) -> None:
        endpoint, ask = self._endpoint, self._ask
        peer = await endpoint.connect(self._prefill)
        with peer.open(PREFILL, ask, self._handoff.ends_at - self._now()) as replies:
            for _ in range(2 if ask.needs_kv else 1):
                reply = await replies.one()
                if isinstance(reply, FirstTokens):
                    await self._receive(reply)
                self._events.put_nowait(reply)
            await anext(replies, None)  # the lease lasts only as long as the call

    async def _receive(self, first: FirstTokens) -> None:
        ask = self._ask
        if [token.index for token in first.tokens] != list(range(ask.sampling.n)):
            raise ProtocolError(f"expected one first token for each of {ask.sampling.n} choices")
        if self._simulation and ask.needs_kv:
            lacking = len(ask.prompt) - ask.have * self._connector.pool.layout.block_size
            self._delay = await self._simulation.transfer(lacking)

    async def _load(self, manifest: Manifest) -> None:
        timeout = max(self._handoff.ends_at - self._now(), 1e-3)
        have = self._ask.have  # those may be shared with other requests, and are never written
        with self._work.trace.beside("transfer"):
            done = await self._connector.load(manifest, self._blocks[have:], skip=have, timeout=timeout)
        self._events.put_nowait(done)
