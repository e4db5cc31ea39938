"""Follows docs/operate/deploy.md on three machines, which are namespaces. test_deploy.py runs it.

The page's commands are given to a shell as they stand. Only the engine differs: it is the sim one.
"""

import asyncio
import contextlib
import os
import re
import signal
import sys
from asyncio.subprocess import PIPE, STDOUT
from pathlib import Path

from tests.chaos.network import Host, become_hub, ip
from tests.http.calls import fetch
from tests.waiting import until

PAGE = (Path(__file__).parents[2] / "docs/operate/deploy.md").read_text()
ROLES = ("router", "prefill", "decode")
ENVIRONMENT = {
    "PDMESH_MODEL_ENGINE": "sim",
    "PDMESH_CACHE_BLOCKS": "64",
    "PDMESH_TRANSFER_SILENCE_SECONDS": "4",
}


def blocks(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return [block.splitlines() for block in re.findall(r"^```sh\n(.*?)^```", section, re.M | re.S)]


class Machine:
    """A host with a name of its own, which knows the others' names and no more."""

    def __init__(self, role, host, stack):
        self.name, self.host, self.url = f"{role}.example", host, f"http://{host.address}:8000"
        self._stack = stack

    async def start(self, *lines):
        setup = [
            f"hostname {self.name}",
            "mount --bind hosts /etc/hosts",
            "mount --bind nsswitch.conf /etc/nsswitch.conf",
        ]
        *first, last = lines
        script = "\n".join([*setup, *first, f"exec setpriv --pdeathsig=KILL {last}"])
        process = await asyncio.create_subprocess_exec(
            *self.host.enter, "unshare", "--mount", "--uts", "sh", "-ec", script, stdout=PIPE, stderr=STDOUT
        )
        self._stack.push_async_callback(kill, process)
        return process

    async def run(self, *lines, status=0):
        process = await self.start(*lines)
        said = (await process.communicate())[0].decode()
        print(f"$ {lines[-1]}\n{said}", flush=True)
        assert process.returncode == status
        return said


async def kill(process):
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    await process.wait()


async def says(process, text):
    async with asyncio.timeout(120):
        while line := (await process.stdout.readline()).decode():
            print(line, end="", flush=True)
            if text in line:
                return line
    raise AssertionError(f"it never said {text!r}")


async def main(stack):
    machines = [
        Machine(role, await stack.enter_async_context(Host(n)), stack) for n, role in enumerate(ROLES)
    ]
    router, _, decode = machines
    await asyncio.to_thread(write_names, machines)
    [make], [export, *serve], [check, generate] = blocks("Several machines")
    await router.run(make, "true")
    key = (await router.run(export, "printenv PDMESH_API_KEY")).strip()

    async def body():
        return (await fetch(router.url, "/status", headers={"Authorization": f"Bearer {key}"}))[1]

    async def shows(name, state, where="nodes"):
        return next(
            (n for n in (await body()).get(where, ()) if (n["id"], n["state"]) == (name, state)), None
        )

    daemons = [await machine.start(export, line) for machine, line in zip(machines, serve, strict=True)]
    for node in daemons[1:]:
        await says(node, "joined the router")
    await router.run(export, check)
    assert "of KV over" in await router.run(export, generate)
    for machine in machines:
        assert (await fetch(machine.url, "/v1/completions", {"prompt": "Hello"}))[0] == 401
    assert "set PDMESH_API_KEY" in await router.run(check, status=1)
    [[doctor]] = blocks("Testing the way to a node")
    await decode.run(doctor)

    [[secret, *drains]] = blocks("Drain")
    after = [("drained", "decode"), ("ready", "decode"), ("ready", "prefill"), ("ready", "decode")]
    for line, (state, role) in zip(drains, after, strict=True):
        await router.run(secret, line)
        assert (await shows("decode-0", state))["role"] == role

    # And then the mistakes that take a second machine to make.
    daemons[1].send_signal(signal.SIGTERM)
    await kill(daemons[2])
    await until(lambda: shows("decode-0", "lost", "lost"))
    assert await daemons[1].wait() == 0
    await ip(f"rule add from {router.host.address} to {machines[1].host.address} dport 8001 blackhole")
    filtered = await machines[1].start(export, serve[1])
    on_loopback = await decode.start(export, serve[2].replace("--host 0.0.0.0", "--node-id=decode-1"))
    await says(on_loopback, f"loopback address 127.0.0.1:8001, but is at {decode.host.address}")
    await says(filtered, "no answer at prefill.example:8001: check firewalls")
    said = await router.run(export, check, status=1)
    assert "no node is ready to answer; decode-0 lost; decode-1, prefill-0 unreachable" in said


def write_names(machines):
    Path("hosts").write_text("".join(f"{each.host.address} {each.name}\n" for each in machines))
    Path("nsswitch.conf").write_text("hosts: files\n")


async def run():
    async with contextlib.AsyncExitStack() as stack:
        await main(stack)


if __name__ == "__main__":
    become_hub()
    os.environ.update(ENVIRONMENT, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    os.chdir(sys.argv[1])
    asyncio.run(run())
