"""A mesh heals unattended, and a stream outlives the node that began it."""

import asyncio
import itertools
import json
import os
import signal
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
import pytest

import pdmesh
from pdmesh.mesh.router import registry
from tests.mesh.meshes import SIM, B, ask, idle, node, prompt_of, shows, status_of, warm
from tests.mesh.processes import Process, routed, serving, splits
from tests.relay import free_port
from tests.waiting import until

PROMPTS = [prompt_of(3 * B + 1, salt) for salt in range(4)]
ROLES = ("router", "prefill", "decode")


@asynccontextmanager
async def under_load(may_fail):
    """Yields three processes by role, while clients keep asking. Leaving checks that it has healed."""

    async def keep_asking(prompt, reference):
        while True:
            try:
                assert await warm(client, prompt) == reference
            except pdmesh.Unavailable:
                if not may_fail:
                    raise
                await asyncio.sleep(0.01)
            else:
                answered.add(prompt[-1])

    async def all_are_answered():
        answered.clear()
        await until(lambda: len(answered) == len(PROMPTS))

    async with (
        Process("router") as router,
        Process("prefill", router=router.address) as prefill,
        Process("decode", router=router.address) as decode,
        pdmesh.Client(router.address) as client,
    ):
        await splits(client)
        answered, references = set(), [await ask(client, prompt) for prompt in PROMPTS]
        async with asyncio.TaskGroup() as group:
            clients = [
                group.create_task(keep_asking(*each)) for each in zip(PROMPTS, references, strict=True)
            ]
            await all_are_answered()
            yield dict(zip(ROLES, (router, prefill, decode), strict=True))
            await splits(client)
            await all_are_answered()
            for task in clients:
                task.cancel()
        await serving(client, prefill, decode)
        await idle(client)


@pytest.mark.parametrize("role", ROLES)
async def test_a_daemon_restarts_on_its_old_ports_under_load(role):
    async with under_load(may_fail=role == "router") as daemons:
        await daemons[role].kill()
        await daemons[role].start()


@pytest.mark.parametrize(("role", "port"), [*((role, "control") for role in ROLES), ("prefill", "data")])
async def test_the_connections_to_one_port_are_reset_under_load(role, port):
    async with under_load(may_fail=role == "router") as daemons:
        getattr(daemons[role], port).reset()


@pytest.mark.parametrize("order", list(itertools.permutations(ROLES)), ids="-".join)
async def test_daemons_start_in_any_order(order):
    port = free_port()
    async with AsyncExitStack() as stack:
        for role in order:
            if role == "router":
                await stack.enter_async_context(pdmesh.Router(SIM | {"node.control_port": port}))
            else:
                await stack.enter_async_context(node(role, router=f"127.0.0.1:{port}"))
        await splits(pdmesh.Client(f"127.0.0.1:{port}"))


class Stream:
    """The events of a streamed completion, as an OpenAI client reads them."""

    def __init__(self, daemon, options):
        self.events = []
        body = {"prompt": PROMPTS[0], "max_tokens": 2 * B + 2, "stream": True, "logprobs": 1} | options
        self.whole = asyncio.create_task(self._read(daemon.url, body))

    async def _read(self, url, body):
        async with aiohttp.ClientSession() as http, http.post(f"{url}/v1/completions", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    self.events.append(event.get("choices") or event)
        return self.events


async def held_at(token, router, decode, options):
    """A stream of which the client has so many tokens. The prefill node gives the first."""
    decode.steps.hold(after=token - 1)
    stream = Stream(router, options)
    await until(lambda: len(stream.events) == token and decode.steps.holding())
    return stream


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1, "seed": 3}], ids=["greedy", "seeded"]
)
async def test_decode_is_killed_at_one_token_after_another(options):
    async with routed(prefill="prefill", decode="decode") as (router, _, decode):
        reference = await Stream(router, options).whole
        for token in (1, 2, B - 1, B, 2 * B + 1):
            stream = await held_at(token, router, decode, options)
            await decode.kill()
            await decode.start()
            assert await stream.whole == reference
            await idle(router)
        assert router._service.counts()["resumed"] >= 5


async def test_with_no_node_to_resume_on_the_stream_ends_with_an_error_event(monkeypatch):
    async with routed(prefill="prefill", decode="decode") as (router, _, decode):
        reference = await Stream(router, {"seed": 3}).whole
        stream = await held_at(5, router, decode, {"seed": 3})
        monkeypatch.setattr(registry, "JOIN_SECONDS", 0.1)
        await decode.kill()
        *tokens, last = await stream.whole
        assert tokens == reference[:5]
        assert decode.address in last["error"]["message"]


@pytest.mark.parametrize(("seconds", "moved"), [(3600, 0), (0, 1)])
async def test_sigterm_finishes_a_stream_or_at_the_time_out_moves_it(seconds, moved):
    settings = {"node.drain_seconds": seconds}
    async with routed(settings, prefill="prefill", decode="decode") as (router, _, decode):
        reference = await Stream(router, {"seed": 3}).whole
        stream = await held_at(5, router, decode, {"seed": 3})
        async with node("both", router=router.address) as other:
            os.kill(decode.pid, signal.SIGTERM)
            await shows(router, "decode", lambda status: status["state"] == "draining")
            decode.steps.resume()
            assert (await stream.whole, await decode.ended()) == (reference, 0)
            assert (await status_of(other))["requests"]["local"] == moved
