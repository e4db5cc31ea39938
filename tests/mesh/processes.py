"""Sim daemons in processes of their own, which a test can kill, stop, cut off and start again.

They are forked from one server that has imported torch, so each starts in a few milliseconds.
"""

import asyncio
import multiprocessing
import os
import signal
import socket
import time
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress

import pdmesh
from pdmesh.launch.process import serve, start_logging
from tests.mesh.meshes import SIM, ask, shows
from tests.relay import RELAY_HOST, Relay
from tests.waiting import until

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["pdmesh.launch.process", "pdmesh.mesh.node.decode"])
ALWAYS = 2**62


class Steps:
    """Counts a node's forward passes, and holds them back. It has no lock for a killed node to keep."""

    def __init__(self):
        self._begun, self._allowed = FORKS.RawValue("q", 0), FORKS.RawValue("q", ALWAYS)

    def hold(self, after=0):
        self._allowed.value = self._begun.value + after

    def resume(self):
        self._allowed.value = ALWAYS

    def holding(self):
        return self._begun.value > self._allowed.value

    def govern(self, runner):
        forward = runner.forward

        def governed(*step):
            self._begun.value += 1
            while self.holding():
                time.sleep(0.002)
            return forward(*step)

        runner.forward = governed


def _main(settings, steps):
    start_logging(settings["node.id"], "info")
    if settings["node.role"] == "router":
        serve(pdmesh.Router(settings))
    else:
        serve(pdmesh.Node(settings), lambda node: steps.govern(node._service.engine.runner))


class Process:
    """Peers reach its control and data ports through relays. It keeps its ports when it starts again."""

    def __init__(self, role, settings=None, *, name=None, router=None):
        self.name, self.steps = name or role, Steps()
        self._relays = ExitStack()
        self.control, self.data = self._relay(), self._relay()
        self.address = f"{RELAY_HOST}:{self.control.port}"
        self._settings = SIM | {
            "model.threads": 1,
            "node.role": role,
            "node.id": self.name,
            "node.routers": [router] if router else [],
            "node.advertise": RELAY_HOST,
            "node.control_port": self.control.port,
            "node.data_port": self.data.port,
            "transfer.transport": "tcp",
            **(settings or {}),
        }

    def _relay(self):
        """A socket that never listens keeps the port from others, and lets the daemon bind it."""
        keeper = self._relays.enter_context(socket.socket())
        keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        keeper.bind(("127.0.0.1", 0))
        return self._relays.enter_context(Relay(keeper.getsockname()[1]))

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *exc_info):
        with self._relays:
            await self.kill()

    async def start(self):
        self.steps.resume()
        self._process = FORKS.Process(target=_main, args=(self._settings, self.steps), daemon=True)
        await asyncio.to_thread(self._process.start)

    @property
    def pid(self):
        return self._process.pid

    async def ended(self):
        await until(lambda: self._process.exitcode is not None)
        return self._process.exitcode

    async def kill(self):
        self._process.kill()
        await self.ended()

    async def stop(self):
        os.kill(self.pid, signal.SIGSTOP)

    async def black_hole(self):
        """It runs on and accepts connections, and even sends heartbeats, but none of its replies arrive."""
        self.control.hold()
        self.data.hold()

    async def heal(self):
        for held in (self.steps, self.control, self.data):
            held.resume()
        if self._process.is_alive():
            os.kill(self.pid, signal.SIGCONT)
        else:
            await self.start()


async def serving(caller, *processes):
    """Wait until a router lists these very processes as ready."""
    for process in processes:
        await shows(
            caller, process.name, lambda node, pid=process.pid: (node["state"], node["pid"]) == ("ready", pid)
        )


async def splits(caller):
    """Wait until the mesh has healed."""

    async def split():
        with suppress(pdmesh.Unavailable, pdmesh.Timeout):
            return (await ask(caller, "Healed?")).handoff.outcome == "split"

    await until(split)


@asynccontextmanager
async def routed(settings=None, **roles):
    """Yields a router in this process, and then a Process for each keyword, whose value is its role."""
    async with AsyncExitStack() as stack:
        router = await stack.enter_async_context(pdmesh.Router(SIM | (settings or {})))
        processes = [
            await stack.enter_async_context(Process(role, settings, name=name, router=router.address))
            for name, role in roles.items()
        ]
        await serving(router, *processes)
        yield router, *processes
