"""The `pdmesh` command as a real process."""

import asyncio
import contextlib
import os
import re
import sys
from asyncio.subprocess import PIPE
from pathlib import Path

from click.testing import CliRunner

from pdmesh.cli import main


@contextlib.asynccontextmanager
async def command(*arguments, **options):
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "pdmesh", *map(str, arguments), stdin=PIPE, stdout=PIPE, stderr=PIPE, **options
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


async def finished(*arguments, stdin=b""):
    """Its status, output and errors. The pipes end only when every child has gone too."""
    async with command(*arguments) as process:
        out, err = await process.communicate(stdin)
        return process.returncode, out.decode(), err.decode()


async def says(process, pattern, said=None):
    """The lines up to the match are added to the list `said`."""
    said = [] if said is None else said
    while line := (await process.stderr.readline()).decode():
        said.append(line)
        if match := re.search(pattern, line):
            return match
    raise AssertionError(f"it never said {pattern!r}, only:\n" + "".join(said))


async def secret_of(up, said=None):
    path = Path((await says(up, r"secret is in (\S+),", said))[1])
    return (await asyncio.to_thread(path.read_text)).strip()


async def invoked(*arguments, **options):
    """A command that starts no daemon, on a thread of this process, which is much cheaper."""
    words = list(map(str, arguments))
    return await asyncio.to_thread(CliRunner().invoke, main, words, catch_exceptions=False, **options)


def command_lines(pids):
    return b" ".join(Path(f"/proc/{pid}/cmdline").read_bytes() for pid in pids).decode(errors="replace")


def listening(pid):
    """The address and port of each of its listening sockets, the address as /proc writes it."""
    sockets = set()
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            sockets.add(os.readlink(path))
    tables = Path(f"/proc/{pid}/net").glob("tcp*")
    rows = [line.split() for path in tables for line in path.read_text().splitlines()]
    return {
        (row[1][:-5], int(row[1][-4:], 16))
        for row in rows
        if row[3] == "0A" and f"socket:[{row[9]}]" in sockets
    }


def living(parent=None):
    """The ids of the processes that have not ended, or of those with this parent."""
    found = set()
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, ppid = path.read_text().rpartition(")")[2].split()[:2]
            if state != "Z" and parent in (None, int(ppid)):
                found.add(int(path.parent.name))
    return found
