"""A mesh of 2 routers, 3 prefill and 3 decode nodes under faults. It exits with 1 on any problem."""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import uvloop

from tests.chaos.clients import Clients, blank, bodies, stream
from tests.chaos.daemons import PORT, Daemon
from tests.chaos.faults import Faults, schedule
from tests.chaos.network import Host, become_hub

CLIENTS = 24
SETTLE_SECONDS = 30
NAMES = [
    f"{role}-{n}" for role, count in (("router", 2), ("prefill", 3), ("decode", 3)) for n in range(count)
]


async def right_answers(http, node, requests):
    """From one undisturbed node that caches nothing."""
    cases = [(body, blank(body)) for body in requests]
    for at in range(0, len(cases), CLIENTS):
        await asyncio.gather(*(stream(http, node.url, *case) for case in cases[at : at + CLIENTS]))
    return cases


async def unsettled(routers, nodes):
    """What keeps the healed mesh from being whole and idle, once it has had its time."""
    deadline = time.monotonic() + SETTLE_SECONDS
    while True:
        left = []
        for router in routers:
            listed = await router.nodes()
            for node in nodes:
                status = listed.get(node.name, {})
                if status.get("state") != "ready" or status["blocks"]["held"] or status["leases"]:
                    left.append(f"{router.name} sees {node.name} as {status}")
        if not left or time.monotonic() > deadline:
            return left
        await asyncio.sleep(0.2)


async def run(options, logs):
    async with AsyncExitStack() as stack:
        pool = aiohttp.TCPConnector(limit=0, force_close=True)
        http = await stack.enter_async_context(aiohttp.ClientSession(connector=pool))
        hosts = [await stack.enter_async_context(Host(number)) for number in range(len(NAMES) + 1)]
        joins = {"node.routers": ",".join(f"{host.address}:{PORT + 1}" for host in hosts[:2])}
        daemons = [
            Daemon(name, host, logs, http, {} if name.startswith("router") else joins)
            for name, host in zip(NAMES, hosts, strict=False)
        ]
        routers, nodes = daemons[:2], daemons[2:]
        lone = Daemon("both-0", hosts[-1], logs, http, {"cache.prefix_caching": False, "cache.blocks": 2048})
        draw = random.Random(options.seed)
        for daemon in (lone, *draw.sample(daemons, len(daemons))):
            await daemon.start()
            stack.push_async_callback(daemon.kill)
        await asyncio.gather(*(daemon.ready() for daemon in (lone, *daemons)))
        cases = await right_answers(http, lone, bodies(draw, min(options.requests // 4 + 1, 1000)))
        await lone.kill()

        faults, began = Faults(daemons), time.monotonic()
        clients = Clients(http, routers, faults.outages)
        async with asyncio.TaskGroup() as tasks:
            havoc = tasks.create_task(
                faults.make(
                    schedule(draw, daemons),
                    lambda: (
                        faults.made.total() >= options.faults and clients.ends.total() >= options.requests
                    ),
                )
            )
            for number in range(CLIENTS):
                tasks.create_task(clients.run(random.Random(f"{options.seed} {number}"), cases, havoc.done))
        crashes = [f"{each.log} has a traceback" for each in daemons if "Traceback" in each.log.read_text()]
        return {
            "seconds": round(time.monotonic() - began),
            "faults": faults.made,
            "requests": clients.ends,
            "handoffs": +clients.outcomes,
            "problems": [*clients.faults, *await unsettled(routers, nodes), *crashes],
        }


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--requests", type=int, default=10_000, help="at least so many")
    parser.add_argument("--faults", type=int, default=100, help="at least so many")
    parser.add_argument("--logs", type=Path, help="a folder for the daemons' logs")
    options = parser.parse_args()
    become_hub()
    logs = options.logs or Path(tempfile.mkdtemp(prefix="pdmesh-chaos-"))
    logs.mkdir(parents=True, exist_ok=True)
    print(f"The daemons' logs are in {logs}", file=sys.stderr)
    result = uvloop.run(run(options, logs))
    print(json.dumps(result, indent=2))
    sys.exit(bool(result["problems"]))


if __name__ == "__main__":
    main()
