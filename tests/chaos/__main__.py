"""A mesh of 2 routers, 3 prefill and 3 decode nodes under faults. It exits with 1 on any problem."""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import aiohttp
import uvloop

from tests.chaos.clients import Clients, blank, bodies, stream
from tests.chaos.daemons import CONTROL_PORT, Daemon
from tests.chaos.effects import Effects
from tests.chaos.faults import BURSTS, Faults, schedule
from tests.chaos.hostile import hostile_cases
from tests.chaos.network import Host, become_hub
from tests.chaos.recovery import unrecovered
from tests.chaos.strain import Strain

CLIENTS = 24
EXTRA_FAULTS = 32
MODEL = {"model.max_length": 8000, "sim.kv_heads": 4, "sim.head_dim": 64}
LONE = MODEL | {"cache.prefix_caching": False, "cache.blocks": 2048}
NODE = MODEL | {
    "cache.blocks": 512,
    "sim.prefill_time_per_token": 0.1,
    "scheduler.max_waiting": CLIENTS + 8,  # the steady clients alone cannot fill a queue
    "scheduler.max_wait_seconds": 1,
}
STAGING_MIB = (1, 4, 16)  # from less than a short prompt's KV to more than a long one's
NAMES = [
    f"{role}-{n}" for role, count in (("router", 2), ("prefill", 3), ("decode", 3)) for n in range(count)
]


async def right_answers(http, node, requests):
    """From one undisturbed node that caches nothing."""
    cases = [(body, blank(body)) for body in requests]
    for at in range(0, len(cases), CLIENTS):
        await asyncio.gather(*(stream(http, node.url, *case) for case in cases[at : at + CLIENTS]))
    return cases


def draw_staged(draw):
    """The settings of the staged nodes, by name. Each role has both staged and direct pools."""
    return {
        name: {"transfer.force_staging": True, "transfer.staging_mib": draw.choice(STAGING_MIB)}
        for role in ("prefill", "decode")
        for name in draw.sample([name for name in NAMES if name.startswith(role)], draw.randint(1, 2))
    }


async def run(options, logs):
    async with AsyncExitStack() as stack:
        pool = aiohttp.TCPConnector(limit=0, force_close=True)
        http = await stack.enter_async_context(aiohttp.ClientSession(connector=pool))
        hosts = [await stack.enter_async_context(Host(number)) for number in range(len(NAMES) + 1)]
        draw = random.Random(options.seed)
        staged = draw_staged(draw)
        node = NODE | {"node.routers": ",".join(f"{host.address}:{CONTROL_PORT}" for host in hosts[:2])}
        daemons = [
            Daemon(name, host, logs, http, {} if name.startswith("router") else node | staged.get(name, {}))
            for name, host in zip(NAMES, hosts, strict=False)
        ]
        routers, nodes = daemons[:2], daemons[2:]
        lone = Daemon("both-0", hosts[-1], logs, http, LONE)
        for daemon in (lone, *draw.sample(daemons, len(daemons))):
            await daemon.start()
            stack.push_async_callback(daemon.kill)
        await asyncio.gather(*(daemon.ready() for daemon in (lone, *daemons)))
        cases = await right_answers(http, lone, bodies(draw, min(options.requests // 4 + 1, 1000), 0.1))
        long_cases = await right_answers(http, lone, bodies(draw, 100, 1))
        hostile = await hostile_cases(draw, http, lone.url)
        await lone.kill()

        def own_draw(name):
            return random.Random(f"{options.seed} {name}")

        strain, began = Strain(daemons), time.monotonic()
        clients = Clients(http, routers, strain)
        faults = Faults(daemons, strain, partial(clients.burst, own_draw("bursts"), long_cases))
        effects = Effects(routers, staged, faults.dead_ports)

        def enough():
            """A fault need not bite, so the run goes on for a while until each kind has."""
            counts = [*effects.counts().values(), *(clients.ends[burst]["refused"] for burst in BURSTS)]
            bit = all(counts) and len(clients.hostile_kinds) == len(hostile)
            least = options.faults if bit else options.faults + EXTRA_FAULTS
            return faults.made.total() >= least and clients.ends["steady"].total() >= options.requests

        async with asyncio.TaskGroup() as tasks:
            havoc = tasks.create_task(faults.make(schedule(draw, daemons), enough))
            tasks.create_task(effects.watch(havoc.done))
            tasks.create_task(clients.hostile(own_draw("hostile"), hostile, havoc.done))
            for number in range(CLIENTS):
                tasks.create_task(clients.steady(own_draw(number), cases, havoc.done))
        left = await unrecovered(http, routers, nodes)
        crashes = [f"{each.log} has a traceback" for each in daemons if "Traceback" in each.log.read_text()]
        return {
            "seconds": round(time.monotonic() - began),
            "faults": faults.made,
            "staging_mib": {name: settings["transfer.staging_mib"] for name, settings in staged.items()},
            "hostile kinds answered": len(clients.hostile_kinds),
            "requests": clients.ends,
            "requests outside overload": clients.outside_overload,
            "handoffs": +clients.outcomes,
            "effects": effects.counts(),
            "problems": [*clients.faults, *left, *crashes],
        }


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--requests", type=int, default=10_000, help="at least so many")
    parser.add_argument("--faults", type=int, default=200, help="at least so many")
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
