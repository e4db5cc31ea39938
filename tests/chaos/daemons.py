"""The daemons of a chaos run: real `pdmesh serve` processes, each on a host of its own."""

import asyncio
import contextlib
import os
import sys
from asyncio.subprocess import DEVNULL

import aiohttp

PORT = 8000
CONTROL_PORT, DATA_PORT = PORT + 1, PORT + 2
READY_SECONDS = 120
SETTINGS = {
    "model.engine": "sim",
    "model.threads": 1,
    "cache.blocks": 256,  # few, so that blocks are evicted and reused all the time
    "sim.inter_token_latency": 5,
    "sim.prefill_time_per_token": 0.05,
    "transfer.transport": "tcp",  # shm would cross a partition
    "transfer.lease_seconds": 2,
    "transfer.silence_seconds": 2,
    "node.drain_seconds": 0.1,  # short, so that a restart cuts streams
}


class Daemon:
    def __init__(self, name, host, logs, http, settings):
        self.name, self.host, self.role = name, host, name.partition("-")[0]
        self.url = f"http://{host.address}:{PORT}"
        self.log = logs / f"{name}.log"
        self.process = None
        self._http = http
        self._settings = SETTINGS | {"node.role": self.role, "node.id": name} | settings

    async def start(self):
        flags = [f"--set={key}={value}" for key, value in self._settings.items()]
        with self.log.open("ab") as log:
            self.process = await asyncio.create_subprocess_exec(
                *(*self.host.enter, "setpriv", "--pdeathsig=KILL", sys.executable, "-m", "pdmesh", "serve"),
                *(f"--host={self.host.address}", f"--port={PORT}", *flags),
                stdin=DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"PDMESH_SECRET": "the secret of a chaos run"},
            )

    async def kill(self):
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()

    async def ready(self):
        async with asyncio.timeout(READY_SECONDS):
            while not await self._get("/health"):
                assert self.process.returncode is None, f"{self.name} ended by itself: see {self.log}"
                await asyncio.sleep(0.1)

    async def nodes(self):
        status = await self._get("/status")
        return {node["id"]: node for node in status["nodes"]} if status else {}

    async def _get(self, path):
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(5), self._http.get(self.url + path) as response:
                return await response.json() if response.ok else None
