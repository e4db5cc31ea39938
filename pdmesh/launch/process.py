"""A daemon's process around its event loop: logs, signals and resource limits."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import resource
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any

import uvloop

from pdmesh.launch.embed import Daemon, final_drain
from pdmesh.launch.logs import FORMATS, adopt_libraries
from pdmesh.tracing import exporting

log = logging.getLogger(__name__)

GRACE_SECONDS = 10.0
DESCRIPTORS = 65536
ROUTER_SWITCH_SECONDS = 0.0005  # while a thread runs Python, the loop waits so long after each system call
M_MMAP_THRESHOLD, M_ARENA_MAX = -3, -8  # of glibc's mallopt


def start_logging(name: str, level: str, format: str = "text") -> None:
    """Log pdmesh's own messages from `level` up, and other libraries' warnings."""
    handler = logging.StreamHandler()
    handler.setFormatter(FORMATS[format](name))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("pdmesh").setLevel(level.upper())
    if format == "json":
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


def allow_many_descriptors() -> None:
    """Raise the limit on open files, whose usual 1,024 would cap the number of streams."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def spare_address_space() -> None:
    """Under `ulimit -v`, keep the address space from filling with memory that nothing uses."""
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        threading.stack_size(2 << 20)
        with contextlib.suppress(AttributeError):  # only glibc has it, or needs it
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(M_ARENA_MAX, 1)  # or each thread would reserve 64 MiB
            mallopt(M_MMAP_THRESHOLD, 256 << 10)  # or freed bodies would stay in the heap


def run(
    work: Coroutine[Any, Any, None],
    *,
    stuck: Callable[[], bool] = lambda: False,
    drain: Callable[[], Awaitable[None]] | None = None,
    on_abort: Callable[[], None] = lambda: None,
) -> int | None:
    """Run `work` on uvloop until it ends, or until SIGINT or SIGTERM has cancelled it; return that signal.

    SIGTERM awaits `drain` first. The process calls `on_abort` and exits at once if the work is `stuck`, at a
    second signal, or if cleaning up takes too long.
    """
    received: list[int] = []

    def abort(status: int) -> None:
        try:
            on_abort()
        finally:
            os._exit(status)

    watchdog = threading.Timer(GRACE_SECONDS, abort, [1])
    watchdog.daemon = True

    async def main() -> None:
        task = asyncio.create_task(work)
        signalled = asyncio.Event()

        def on_signal(number: int) -> None:
            if received or stuck():
                abort(128 + number if received else 0)
            received.append(number)
            signalled.set()

        async def stop() -> None:
            await signalled.wait()
            try:
                if drain and received == [signal.SIGTERM]:
                    await drain()
            finally:
                watchdog.start()
                task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
        stopping = asyncio.create_task(stop())
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await task
        finally:
            stopping.cancel()

    allow_many_descriptors()
    spare_address_space()
    try:
        uvloop.run(main())
    finally:
        watchdog.cancel()
    return received[0] if received else None


def serve(
    daemon: AbstractAsyncContextManager[Daemon],
    on_ready: Callable[[Daemon], None] = lambda daemon: None,
    on_abort: Callable[[], None] = lambda: None,
    role: str = "router",
) -> None:
    """Run one daemon until a signal, or a context that yields one of this `role`, as a mesh does."""
    ready: Daemon | None = None

    async def work() -> None:
        nonlocal ready
        async with daemon as ready:
            adopt_libraries()
            gc.freeze()  # or each full collection would walk every object of torch, and hold the loop
            if ready.config.node.role == "router":
                sys.setswitchinterval(ROUTER_SWITCH_SECONDS)
            on_ready(ready)
            await asyncio.Future()

    async def drain() -> None:
        if ready:
            log.info(
                "draining for up to %g s; a second signal exits at once", ready.config.node.drain_seconds
            )
            if cut := await final_drain(ready):
                log.warning("the drain timed out, and cut %d requests and leases", cut)

    # A model that is loading cannot be interrupted, and nothing needs cleaning up yet.
    loads = isinstance(daemon, Daemon) and not daemon.config.model.is_upstream
    with exporting(daemon.config.node.role if isinstance(daemon, Daemon) else role):
        run(work(), stuck=lambda: loads and not ready, drain=drain, on_abort=on_abort)
