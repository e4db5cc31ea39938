"""The `pdmesh_mesh` fixture. The mesh has a thread of its own, so a test may block, or run any event loop."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import pytest
import uvloop

from pdmesh.launch.embed import Router
from pdmesh.launch.loopback import loopback
from pdmesh.mesh.protocol.messages import Chunk

T = TypeVar("T")
POLL_SECONDS = 0.01


class Mesh:
    """A running mesh, as a test sees it.

    `url` serves the OpenAI API under /v1. `address` is the router's control address, for nodes to join.
    """

    def __init__(self, router: Router, loop: asyncio.AbstractEventLoop) -> None:
        self.url = router.url
        self.address = router.address
        self._router = router
        self._loop = loop

    def generate(self, prompt: str | Sequence[int] | None = None, **options: Any) -> list[Chunk]:
        """The whole answer. It takes what pdmesh.Client.generate takes."""

        async def collect() -> list[Chunk]:
            return [chunk async for chunk in self._router.generate(prompt, **options)]

        return self._call(collect())

    def status(self) -> dict[str, Any]:
        """What `GET /status` says."""
        return self._call(self._router.status())

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after a time-out or Ctrl-C


@contextlib.contextmanager
def running(options: Mapping[str, Any], leak_seconds: float) -> Iterator[Mesh]:
    """Run a mesh inside the block, and fail the test if the block leaves anything held."""
    started: Future[Mesh] = Future()
    stop: Future[None] = Future()

    async def serve() -> None:
        async with loopback(**{"engine": "sim", **options}) as router:
            started.set_result(Mesh(router, asyncio.get_running_loop()))
            await asyncio.wrap_future(stop)

    def main() -> None:
        try:
            uvloop.run(serve())
        except Exception as error:
            if started.done():
                raise  # pytest reports what a thread raises
            started.set_exception(error)

    thread = threading.Thread(target=main, name="pdmesh-mesh", daemon=True)
    thread.start()
    try:
        mesh = started.result()
        yield mesh
        leaks = _leaks_after(mesh, leak_seconds)
    finally:
        stop.set_result(None)
        thread.join()
    if leaks:
        pytest.fail(f"pdmesh_mesh leaked: {'; '.join(leaks)}. Is a stream still open?", pytrace=False)


def _leaks_after(mesh: Mesh, seconds: float) -> list[str]:
    """Wait up to `seconds` for the nodes to hold nothing, and return what they still hold."""
    deadline = time.monotonic() + seconds
    while (found := _leaks(mesh.status()["nodes"])) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return found


def _leaks(nodes: list[dict[str, Any]]) -> list[str]:
    leaks = []
    for node in nodes:
        blocks = node.get("blocks")
        if not blocks:  # one that the test itself started and stopped
            continue
        counts = {
            "blocks held": blocks["held"],
            "blocks unaccounted for": blocks["total"] - blocks["free"] - blocks["cached"] - blocks["held"],
            "leases open": node["leases"],
            "sequences running": node["running"],
        }
        if found := [f"{count} {what}" for what, count in counts.items() if count]:
            leaks.append(f"{node['id']} has {', '.join(found)}")
    return leaks
