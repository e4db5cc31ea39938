"""A process that runs one tree's pdmesh, and does with its public API what a test asks over a socket.

It is run as a script under every release, so it uses only what the first release had, unless it says so.
"""

import asyncio
import contextlib
import inspect
import sys
from multiprocessing.connection import Connection

import msgspec
import torch
import uvloop

import pdmesh


class Puppet:
    """Each public method is a request. Connectors and daemons go by their control addresses."""

    def __init__(self):
        self._stack = contextlib.AsyncExitStack()
        self._opened, self._leases, self._loads = {}, {}, {}

    def sources(self):
        return [module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "pdmesh"]

    async def reset(self):
        await self._stack.aclose()

    def connector(self, layout, contents, **options):
        """`contents` is an array of [layer, block, head, K or V, token, dim]."""
        pool = pdmesh.KVPool(pdmesh.KVLayout(**layout), contents.shape[1])
        connector = self._stack.enter_context(pdmesh.SyncConnector(pool, **options))
        self._opened[connector.address] = connector
        for layer, pages in enumerate(contents):
            self.write(connector.address, layer, pages)
        return connector.address

    def grouped_connector(self, layouts, blocks):
        """Not in the first release."""
        pools = {name: pdmesh.KVPool(pdmesh.KVLayout(**layout), blocks) for name, layout in layouts.items()}
        connector = self._stack.enter_context(pdmesh.SyncConnector(pools))
        self._opened[connector.address] = connector
        return connector.address

    def hold(self, address, ticket):
        """Not in the first release. It lasts until the reset."""
        self._stack.enter_context(self._opened[address].hold(pdmesh.Manifest(**ticket)))

    def readers(self, address):
        """Not in the first release: how many have confirmed and declined that connector's last lease."""
        return self._leases[address].confirmed, self._leases[address].declined

    def relay(self, ticket, **changes):
        """A manifest's bytes, as this tree reads, changes and writes them."""
        return msgspec.structs.replace(pdmesh.Manifest.from_bytes(ticket), **changes).to_bytes()

    def write(self, address, layer, pages):
        self._opened[address].pool.layer(layer).copy_(torch.from_numpy(pages))

    def contents(self, address):
        pool = self._opened[address].pool
        return torch.stack([pool.layer(layer) for layer in range(pool.layout.layers)]).numpy()

    def offer(self, address, blocks, **options):
        self._leases[address] = self._opened[address].offer(blocks, **options)
        return self._leases[address].manifest.to_bytes()

    def lease(self, address, method, **options):
        """Call a method of that connector's last lease."""
        return getattr(self._leases[address], method)(**options)

    def start_load(self, address, tickets, into, **options):
        """A ticket is a manifest's bytes, or its keywords."""
        manifests = [
            pdmesh.Manifest(**each) if isinstance(each, dict) else pdmesh.Manifest.from_bytes(each)
            for each in tickets
        ]
        self._loads[address] = self._opened[address].load(manifests, into, **options)

    def finish_load(self, address):
        loaded = self._loads.pop(address).result()
        return loaded.transport, loaded.nbytes

    def release(self, address, ticket):
        self._opened[address].release(pdmesh.Manifest.from_bytes(ticket)).result()

    async def daemon(self, settings, **options):
        kind = pdmesh.Router if settings["node.role"] == "router" else pdmesh.Node
        daemon = await self._stack.enter_async_context(kind(settings, **options))
        self._opened[daemon.address] = daemon
        return daemon.url, daemon.address

    async def joined(self, address):
        await asyncio.wait_for(self._opened[address].joined(), 60)

    async def generate(self, target, credentials, **request):
        async with pdmesh.Client(target, **credentials) as client:
            chunks = [chunk async for chunk in client.generate(**request)]
        usage, handoff = chunks[-1].usage, chunks[-1].handoff
        choices = {}
        for chunk in chunks:
            choice = choices.setdefault(chunk.index, {"token_ids": [], "text": "", "logprobs": []})
            choice["token_ids"] += chunk.token_ids
            choice["text"] += chunk.text
            choice["logprobs"] += [
                (each.logprob, [top.id for top in each.top]) for each in chunk.logprobs or ()
            ]
            choice["finish_reason"] = chunk.finish_reason
        return {
            "answer": (choices, usage.prompt_tokens, usage.completion_tokens),
            "cached_tokens": usage.cached_tokens,
            "handoff": (handoff.outcome, handoff.transport, handoff.nbytes, handoff.reason),
        }

    async def call(self, target, credentials, method, *arguments):
        """Any other call of a Client's."""
        async with pdmesh.Client(target, **credentials) as client:
            result = await getattr(client, method)(*arguments)
        return [(each.name, each.max_length, each.chat) for each in result] if method == "models" else result


async def serve(connection):
    puppet = Puppet()
    with contextlib.suppress(EOFError):
        while True:
            method, arguments, options = await asyncio.to_thread(connection.recv)
            try:
                result = getattr(puppet, method)(*arguments, **options)
                connection.send((None, await result if inspect.isawaitable(result) else result))
            except Exception as error:
                connection.send((type(error).__name__, str(error)))
    await puppet.reset()


if __name__ == "__main__":
    uvloop.run(serve(Connection(int(sys.argv[1]))))
