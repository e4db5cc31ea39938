"""The `pdmesh` command as a real process."""

import asyncio
import contextlib
import re
import sys
from asyncio.subprocess import PIPE
from pathlib import Path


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


async def says(process, pattern):
    said = ""
    while line := (await process.stderr.readline()).decode():
        if match := re.search(pattern, line):
            return match
        said += line
    raise AssertionError(f"it never said {pattern!r}, only:\n{said}")


def living(parent=None):
    """The ids of the processes that have not ended, or of those with this parent."""
    found = set()
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, ppid = path.read_text().rpartition(")")[2].split()[:2]
            if state != "Z" and parent in (None, int(ppid)):
                found.add(int(path.parent.name))
    return found
