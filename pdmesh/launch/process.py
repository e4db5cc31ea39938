"""What a daemon's process needs around its event loop: logs, signals and descriptors."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
import threading
from collections.abc import Callable, Coroutine
from typing import Any

import uvloop

from pdmesh.launch.embed import Daemon

GRACE_SECONDS = 10.0
DESCRIPTORS = 65536


def start_logging(name: str, level: str) -> None:
    """pdmesh's own messages from `level` up, and other libraries' warnings."""
    logging.basicConfig(
        format=f"%(asctime)s {name.replace('%', '%%')} %(levelname)s %(message)s", datefmt="%X"
    )
    logging.getLogger("pdmesh").setLevel(level.upper())


def run(work: Coroutine[Any, Any, None], *, stuck: Callable[[], bool] = lambda: False) -> int | None:
    """Run `work` on uvloop until it ends, or until SIGINT or SIGTERM has cancelled it; return that signal.

    The process exits at once if the work is `stuck`, at a second signal, or if cleaning up takes too long.
    """
    received: list[int] = []
    watchdog = threading.Timer(GRACE_SECONDS, os._exit, [1])
    watchdog.daemon = True

    def stop(number: int, task: asyncio.Task[None]) -> None:
        if received or stuck():
            os._exit(128 + number if received else 0)
        received.append(number)
        watchdog.start()
        task.cancel()

    async def main() -> None:
        task = asyncio.create_task(work)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop, number, task)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # the usual 1,024 would cap the streams
        wanted = DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    try:
        uvloop.run(main())
    finally:
        watchdog.cancel()
    return received[0] if received else None


def serve(daemon: Daemon, on_ready: Callable[[], None]) -> None:
    """Until a signal. A model that is loading cannot be interrupted, and nothing needs cleaning up yet."""
    ready = False

    async def work() -> None:
        nonlocal ready
        async with daemon:
            ready = True
            on_ready()
            await asyncio.Future()

    run(work(), stuck=lambda: not ready)
