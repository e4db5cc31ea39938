import contextlib
import json

import aiohttp
import pytest

import pdmesh
from tests.mesh.upstream.stand_in import SglangStandIn, StandIn
from tests.waiting import until

CHAT = "/v1/chat/completions"


class Fleet(contextlib.AsyncExitStack):
    """A router, and nodes beside stand-in servers."""

    async def open(self, **settings):
        self._rooms = {}
        self.router = await self.enter_async_context(pdmesh.Router({"node.port": 0, **settings}))
        self.http = await self.enter_async_context(aiohttp.ClientSession())
        return self

    async def server(self, kind=StandIn, **options):
        server = await kind(self._rooms, **options).start()
        self.push_async_callback(server.kill)
        return server

    async def add(self, role, settings=None, **options):
        """Returns the server, whose node is its `node`."""
        server = await self.server(**options)
        config = {
            "model.engine": "vllm",
            "model.upstream": server.url,
            "node": {"role": role, "port": 0, "routers": [self.router.address]},
            "routing.heartbeat_seconds": 0.25,
            **(settings or {}),
        }
        server.node = await self.enter_async_context(pdmesh.Node(config))
        await self.await_state(server, "ready")
        return server

    async def add_sglang(self, role):
        return await self.add(role, {"model.engine": "sglang"}, kind=SglangStandIn, mode=role)

    async def status(self, server):
        nodes = (await self.router.status())["nodes"]
        return next((node for node in nodes if node["address"] == server.node.address), {})

    async def await_state(self, server, state):
        """Until the router itself has heard of it."""

        def heard():
            members = self.router._router._registry
            return any(
                str(each.address) == server.node.address and each.node.state == state and each.peer
                for each in members
            )

        await until(heard)

    def post(self, body, path="/v1/completions", at=None):
        return self.http.post((at or self.router).url + path, json={"model": "model", **body})

    async def whole(self, body, path="/v1/completions", status=200, at=None):
        async with self.post(body, path, at) as response:
            assert response.status == status, await response.text()
            return await response.json()

    async def events(self, body, path="/v1/completions", into=None, at=None):
        """A stream's events, which are also added to `into` as they come."""
        events = [] if into is None else into
        async with self.post({"stream": True, **body}, path, at) as response:
            assert response.status == 200, await response.text()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    events.append(json.loads(line[6:]))
        return events


def text_of(events):
    choices = [choice for event in events for choice in event.get("choices", ())]
    return "".join(choice.get("text") or choice.get("delta", {}).get("content", "") for choice in choices)


def chat(text="Hello", **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


@pytest.fixture
async def fleet():
    async with Fleet() as fleet:
        yield await fleet.open()
