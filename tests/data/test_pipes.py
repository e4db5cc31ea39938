"""TCP's pipes under the kernel's real limit, which binds only a user other than root."""

import asyncio
import contextlib
import fcntl
import logging
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from pdmesh import KVPool
from pdmesh.data import iovec, pipes, tcp
from tests.data.conformance import LARGE, Conformance
from tests.pools import filled, same

pytestmark = pytest.mark.system

UNUSED_USER = 61_183  # the limit is by user, so this takes nothing from any other process


class Tcp(Conformance):
    transport = tcp.TcpTransport


async def calls_to_serve(readers):
    """How many system calls of each kind an owner makes to send 1 MiB to each of so many open links."""
    calls = {"_vmsplice": 0, "_sendmsg": 0}

    def counted(name, call):
        def counting(*arguments):
            calls[name] += 1
            return call(*arguments)

        return counting

    async with Tcp().ends(filled(LARGE, 16), KVPool(LARGE, 16), range(16)) as ends:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(iovec, "COPY_SECONDS", 0)  # a slow machine is no reason to copy here
            for name in calls:
                patch.setattr(iovec, name, counted(name, getattr(iovec, name)))
            for _ in range(readers):
                await (await ends.connect()).read(ends.read(range(16)))
    assert same(ends.source, range(16), ends.destination, range(16))
    return calls["_vmsplice"], calls["_sendmsg"]


async def without_privileges(pages):
    logging.basicConfig()
    allowed = pages * resource.getpagesize() // pipes.PIPE_BYTES
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    await calls_to_serve(1)  # imports all it needs, while it may still read the files
    os.setuid(UNUSED_USER)

    readers = allowed + 16
    spliced, copied = await calls_to_serve(readers)
    assert readers <= spliced <= 4 * readers  # a pipe of 8 KiB would take 128 for each
    assert not copied

    with contextlib.suppress(PermissionError):
        for _ in range(allowed + 1):
            fcntl.fcntl(os.pipe()[1], fcntl.F_SETPIPE_SZ, pipes.PIPE_BYTES)
    spliced, copied = await calls_to_serve(4)
    assert not spliced
    assert copied


def test_more_readers_than_a_user_may_have_pipes_are_spliced_to_and_past_the_limit_it_copies():
    command = [sys.executable, "-m", __name__]
    child = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert child.returncode == 0, child.stderr
    assert child.stderr.count("fs.pipe-user-pages-soft") == 1


if __name__ == "__main__":
    asyncio.run(without_privileges(int(Path("/proc/sys/fs/pipe-user-pages-soft").read_text())))
