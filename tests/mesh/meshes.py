"""Meshes for tests. Leaving one checks that its blocks add up and that none is held."""

import uuid
from collections import defaultdict
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

import pdmesh
from pdmesh.mesh.protocol.validation import make_request
from tests.relay import RELAY_HOST, Relay, free_port
from tests.waiting import until

B = 16
BLOCK_BYTES = 4 * 2 * 2 * B * 16 * 2  # of the sim engine: layers, heads, K and V, tokens, head_dim, bfloat16
SIM = {"model.engine": "sim", "node.port": 0, "cache.blocks": 64}
GREEDY = {"temperature": 0, "max_tokens": 8}
FOREVER = 3_600_000  # milliseconds of a sim step, which only an abort ends


@dataclass
class Result:
    """Two are equal if a client could not tell them apart, the hand-off's summary and the reuse aside."""

    choices: dict
    usage: object
    handoff: object = field(compare=False)
    cached: int = field(compare=False)
    ticket: object = field(compare=False)

    @property
    def tokens(self):
        return [token for chunk in self.choices[0] for token in chunk[0]]

    @property
    def text(self):
        return "".join(chunk[1] for chunk in self.choices[0])

    @property
    def finish_reason(self):
        return self.choices[0][-1][2]


async def ask(caller, prompt=None, **options):
    """Cold, unless given a `cache_salt`: a reference must not come from the KV that it is to judge."""
    options = GREEDY | {"cache_salt": uuid.uuid4().hex} | options
    return result_of([chunk async for chunk in caller.generate(prompt, **options)])


async def warm(caller, prompt=None, **options):
    """As a user asks: with no salt, and so with whatever is cached."""
    return await ask(caller, prompt, **{"cache_salt": None} | options)


def batches_of(daemon, prompt, options=None, **fields):
    """Like `ask`, a cold request, with the `fields` of a Generate that only routers fill in."""
    request = make_request(prompt, None, GREEDY | {"cache_salt": uuid.uuid4().hex} | (options or {}))
    return daemon._service.stream(replace(request, **fields))


async def chunks_of(daemon, prompt, options=None, **fields):
    return [chunk async for batch in batches_of(daemon, prompt, options, **fields) for chunk in batch]


async def asked(daemon, prompt, options=None, **fields):
    return result_of(await chunks_of(daemon, prompt, options, **fields))


def result_of(chunks):
    choices = defaultdict(list)
    for chunk in chunks:
        choices[chunk.index].append((chunk.token_ids, chunk.text, chunk.finish_reason, chunk.logprobs))
    for choice in choices.values():
        assert [bool(chunk[2]) for chunk in choice] == [False] * (len(choice) - 1) + [True]
    assert [chunk for chunk in chunks if chunk.usage or chunk.handoff] == chunks[-1:]
    assert chunks[-1].usage.completion_tokens == len(chunks)
    last, usage = chunks[-1], chunks[-1].usage
    assert 0 <= usage.cached_tokens <= usage.prompt_tokens
    return Result(
        dict(choices), replace(usage, cached_tokens=0), last.handoff, usage.cached_tokens, last.ticket
    )


def prompt_of(length, salt=0):
    return [97 + (salt + position * (salt + 7)) % 26 for position in range(length - 1)] + [salt + 1]


async def nodes_of(caller):
    return {node["id"]: node for node in (await caller.status())["nodes"]}


async def status_of(daemon):
    [status] = (await daemon.status())["nodes"]
    return status


@contextmanager
def computing(daemon):
    """Yields a list that gets the number of tokens in each of the node's forward passes."""
    runner, counts = daemon._service.engine.runner, []
    forward = runner.forward

    def counted(step, *rest):
        counts.append(sum(step.counts))
        return forward(step, *rest)

    runner.forward = counted
    try:
        yield counts
    finally:
        del runner.forward


async def shows(caller, name, condition):
    """Wait until the status of the node `name` meets a condition."""

    async def met():
        node = (await nodes_of(caller)).get(name)
        return node and condition(node) and node

    return await until(met)


def is_idle(node):
    blocks = node["blocks"]
    assert blocks["free"] + blocks["cached"] + blocks["held"] == blocks["total"]
    return not (blocks["held"] or node["leases"] or node["running"])


async def idle(caller):
    for name in await nodes_of(caller):
        await shows(caller, name, is_idle)


@asynccontextmanager
async def checked(daemon):
    async with daemon as entered:
        yield entered
        await idle(entered)


def sim_mesh(settings=None, **counts):
    return checked(pdmesh.loopback(settings=SIM | (settings or {}), **counts))


def node(role, settings=None, router=None):
    own = {"node.role": role, "node.id": role, "node.routers": [router] if router else []}
    return checked(pdmesh.Node(SIM | own | (settings or {})))


@dataclass
class Pair:
    """Asking `decode` itself gives one node's answer."""

    router: pdmesh.Router
    prefill: pdmesh.Node
    decode: pdmesh.Node
    relay: Relay | None  # carries the prefill node's KV


@asynccontextmanager
async def pair(prefill=None, decode=None, *, relayed=False):
    """Each node with settings of its own."""
    prefill, decode, relay = prefill or {}, decode or {}, None
    async with AsyncExitStack() as stack:
        if relayed:
            control = stack.enter_context(Relay(free_port()))
            relay = stack.enter_context(Relay(free_port()))
            ports = {"node.control_port": control.port, "node.data_port": relay.port}
            prefill = prefill | ports | {"node.advertise": RELAY_HOST, "transfer.transport": "tcp"}
        router = await stack.enter_async_context(pdmesh.Router(SIM, nodes=2))
        nodes = [
            await stack.enter_async_context(node(role, settings, router.address))
            for role, settings in (("prefill", prefill), ("decode", decode))
        ]
        await router.joined()
        if relay:
            stack.callback(relay.resume)
            await ask(router, "so that the link is up before any bytes are held")
        yield Pair(router, *nodes, relay)
