"""Scenes with dead and slow links, in network namespaces: `python -m tests.chaos.bad_links SCENE LOGS`."""

import asyncio
import re
import sys
import uuid
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import uvloop

from tests.chaos.daemons import CONTROL_PORT, DATA_PORT, Daemon
from tests.chaos.network import Host, become_hub, ip, shape
from tests.waiting import until

SILENCE = 3
SETTINGS = {
    "transfer.silence_seconds": SILENCE,
    "transfer.lease_seconds": 30,
    "routing.policy": "round_robin",
    "cache.blocks": 128,
    "sim.layers": 8,
    "sim.kv_heads": 8,
    "sim.head_dim": 128,  # 32 KiB a token
}
SHORT = "Hello"
LONG = "a long prompt, " * 24  # 11 MiB of KV
DOWN = "Unavailable: the link is down"


class Mesh:
    """A router, a decode node and two prefill nodes, as their clients and their operator see them."""

    def __init__(self, http, router, decode, *prefills):
        self.http, self.router, self.decode, self.prefills = http, router, decode, prefills
        self._answers = {}

    async def handoff(self, prompt=SHORT):
        body = {"model": "sim", "prompt": prompt, "max_tokens": 4, "temperature": 0}
        url = f"{self.router.url}/v1/completions"
        async with self.http.post(url, json=body | {"cache_salt": uuid.uuid4().hex}) as response:
            reply = await response.json()
        assert response.ok, reply
        text = reply["choices"][0]["text"]
        assert self._answers.setdefault(prompt, text) == text
        return reply["handoff"]

    async def routes(self, count, prompt=SHORT):
        handoffs = await asyncio.gather(*(self.handoff(prompt) for _ in range(count)))
        return {(handoff["outcome"], handoff["reason"]) for handoff in handoffs}

    async def links(self):
        links = (await self.router.nodes())[self.decode.name]["links"]
        return [links[f"{prefill.host.address}:{CONTROL_PORT}"] for prefill in self.prefills]

    async def links_are(self, *states):
        return tuple(link["state"] for link in await self.links()) == states

    async def leases_granted(self):
        nodes = await self.router.nodes()
        return [
            nodes[each.name]["leases"] + sum(nodes[each.name]["leases_ended"].values())
            for each in self.prefills
        ]

    async def metric(self, name, label=""):
        async with self.http.get(f"{self.decode.url}/metrics") as response:
            [value] = re.findall(rf"^{name}{{.*{label}.*}} (\S+)$", await response.text(), re.M)
        return float(value)


async def a_dead_data_port(mesh):
    first, second = (prefill.host for prefill in mesh.prefills)
    assert await mesh.routes(4) == {("split", None)}

    await first.cut_port(DATA_PORT)
    handoffs = await asyncio.gather(*(mesh.handoff() for _ in range(8)))
    waited = [handoff for handoff in handoffs if handoff["reason"]]
    print("seconds on the dead link:", [round(handoff["seconds"], 2) for handoff in waited])
    assert len(waited) == 4
    for handoff in waited:
        assert (handoff["outcome"], handoff["reason"]) == (
            "split",
            f"{DOWN}; the spare prefill node was used",
        )
        assert round(handoff["seconds"] / SILENCE) == 1
    assert await mesh.links_are("down", "up")
    assert await mesh.metric("pdmesh_links_down") == 1
    for reason in ("link_down", "spare_used"):
        assert await mesh.metric("pdmesh_detours_total", reason) == 4

    granted, _ = await mesh.leases_granted()
    assert await mesh.routes(8) == {("split", None)}  # no reason, so the router did not name the dead link
    assert (await mesh.leases_granted())[0] == granted

    await second.cut_port(DATA_PORT)
    assert await mesh.routes(1) == {("recomputed", DOWN)}
    assert await mesh.routes(8) == {("local", DOWN)}

    await first.mend_port(DATA_PORT)
    await second.mend_port(DATA_PORT)
    await until(lambda: mesh.links_are("up", "up"))
    assert await mesh.metric("pdmesh_links_down") == 0
    assert await mesh.routes(4) == {("split", None)}
    assert (await mesh.leases_granted())[0] == granted + 2


async def slow_links(mesh):
    for prefill in mesh.prefills:
        await prefill.host.slow_down("30mbit")
    assert await mesh.routes(2, LONG) == {("split", None)}  # one over each link
    megabits = [link["bytes_per_second"] * 8e-6 for link in await mesh.links()]
    print("Mbit/s measured:", megabits)
    assert all(15 < rate < 60 for rate in megabits)  # the fast reads of a moment ago still count a little
    assert await mesh.routes(2, LONG) == {("local", "the link is slower than computing the prompt")}
    assert await mesh.metric("pdmesh_detours_total", "slow_link") == 2
    assert await mesh.routes(2) == {("split", None)}


async def detours(logs):
    async with AsyncExitStack() as stack:
        http = await stack.enter_async_context(aiohttp.ClientSession())
        hosts = [await stack.enter_async_context(Host(number)) for number in range(4)]
        joins = {"node.routers": f"{hosts[0].address}:{CONTROL_PORT}"}
        daemons = [
            Daemon(name, host, logs, http, SETTINGS | ({} if name == "router" else joins))
            for name, host in zip(("router", "decode", "prefill-0", "prefill-1"), hosts, strict=True)
        ]
        for daemon in daemons:
            await daemon.start()
            stack.push_async_callback(daemon.kill)
        await asyncio.gather(*(daemon.ready() for daemon in daemons))
        mesh = Mesh(http, *daemons)

        async def joined():
            return [node["state"] for node in (await mesh.router.nodes()).values()] == ["ready"] * 3

        await until(joined)
        await a_dead_data_port(mesh)
        await slow_links(mesh)
        assert not [each.name for each in daemons if "Traceback" in each.log.read_text()]


async def cancellations(logs):
    """Of eight 32 MiB loads at 100 Mbit/s, five are cancelled while they have reads on the link."""
    from pdmesh import KVLayout
    from tests.connector.conformance import connected
    from tests.pools import filled, same, untouched

    await ip("link set lo mtu 1500 up")
    await shape("lo", "100mbit")
    layout = KVLayout(layers=8, kv_heads=8, head_dim=128, block_size=32)  # 1 MiB a block
    spans = [range(start, start + 32) for start in range(0, 256, 32)]
    async with connected(filled(layout, 256), reader={"transport": "tcp"}) as (prefill, decode):
        loads = [
            asyncio.create_task(decode.load((await prefill.offer(span)).manifest, span)) for span in spans
        ]
        for load, span in zip(loads[:5], spans, strict=False):
            await until(lambda span=span: decode.pool.layer(0)[span.start].any())
            load.cancel()
            await asyncio.wait([load])
            assert load.cancelled()
            for layer in range(layout.layers):
                decode.pool.layer(layer)[span.start : span.stop].zero_()
        await asyncio.gather(*loads[5:])
    assert same(prefill.pool, range(160, 256), decode.pool, range(160, 256))
    assert untouched(decode.pool, apart_from=range(160, 256))


if __name__ == "__main__":
    become_hub()
    uvloop.run({"detours": detours, "cancellations": cancellations}[sys.argv[1]](Path(sys.argv[2])))
