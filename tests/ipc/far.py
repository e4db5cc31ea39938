"""Owners in a second process, behind objects that a test uses as if they were its own.

The test keeps the pools that it made. The owner has twins of them, with the same strides and contents.
"""

import asyncio
import contextlib
import itertools
import multiprocessing
import threading

import torch

from pdmesh import KVPool, Manifest, SyncConnector
from pdmesh.data.device import synchronize
from pdmesh.data.ipc import IpcTransport
from pdmesh.data.memory import allocate
from tests.data.conformance import Ends
from tests.ipc.driver import some_gpu
from tests.waiting import until


class FarProcess:
    """A process with a GPU, which runs functions and keeps objects."""

    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._lock = threading.Lock()
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._pipe.close()
        self.process.join()
        assert self.process.exitcode in (0, -9)

    def run(self, function, *arguments, keep=False, **keywords):
        """Arguments that are `Kept` stand for their objects. With `keep`, so does the result."""
        with self._lock:
            self._pipe.send((function, arguments, keywords, keep))
            result = self._pipe.recv()
        if isinstance(result, Exception):
            raise result
        return result

    def call(self, kept, method, *arguments, **keywords):
        return self.run(_call, kept, method, *arguments, **keywords)


class Kept(int):
    """The number of an object in the far process."""


def _serve(pipe):
    kept = []
    with some_gpu() as device, contextlib.suppress(EOFError):
        while True:
            function, arguments, keywords, keep = pipe.recv()
            arguments = [kept[each] if isinstance(each, Kept) else each for each in arguments]
            try:
                result = function(*arguments, **keywords)
                synchronize(device)
            except Exception as error:
                result, keep = error, False
            if keep:
                kept.append(result)
            pipe.send(Kept(len(kept) - 1) if keep else result)


def _call(target, method, *arguments, **keywords):
    return getattr(target, method)(*arguments, **keywords)


class Twins:
    """The far copies of some pools."""

    def __init__(self, far, pools):
        self._far = far
        tensors = [tensor for pool in pools for layer in pool._layers for tensor in layer]
        self._storages = {each.untyped_storage().data_ptr(): each for each in tensors}
        numbers = dict(zip(self._storages, itertools.count()))

        def view(tensor):
            number = numbers[tensor.untyped_storage().data_ptr()]
            return number, tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()

        sizes = [each.untyped_storage().nbytes() for each in self._storages.values()]
        self._memory = far.run(_allocate, sizes, pools[0].device, keep=True)
        views = [(pool.layout, [list(map(view, layer)) for layer in pool._layers]) for pool in pools]
        self.pools = far.run(_pools_over, self._memory, views, keep=True)
        self.update()

    def update(self):
        """Give them the contents that the test's pools have now."""
        wholes = [
            each.as_strided((each.untyped_storage().nbytes() // each.itemsize,), (1,), 0)
            for each in self._storages.values()
        ]
        self._far.run(_fill, self._memory, [each.view(torch.uint8).cpu().numpy() for each in wholes])


def _allocate(sizes, device):
    return [allocate(size, device) for size in sizes]


def _fill(memory, contents):
    for tensor, array in zip(memory, contents, strict=True):
        tensor.copy_(torch.from_numpy(array))


def _pools_over(memory, views):
    pools = [KVPool.__new__(KVPool) for _ in views]
    for pool, (layout, layers) in zip(pools, views, strict=True):
        pool._adopt(
            layout,
            [
                [memory[number].view(dtype).as_strided(*place) for number, dtype, *place in layer]
                for layer in layers
            ],
        )
    return pools


class FarTransport:
    """The owner's end of ipc."""

    request_type, reply_type = IpcTransport.request_type, IpcTransport.reply_type

    def __init__(self, far, pools):
        self._far = far
        twins = Twins(far, pools if isinstance(pools, list) else [pools])
        self._transport = far.run(_open_transport, twins.pools, keep=True)

    def accept(self, request):
        return self._far.run(_accept, self._transport, request), lambda: None

    async def close(self):
        self._far.run(_close_transport, self._transport)


def _open_transport(pools):
    return asyncio.run(IpcTransport.open(Ends(None, None, []).context(pools, {})))


def _accept(transport, request):
    return transport.accept(request)[0]


def _close_transport(transport):
    asyncio.run(transport.close())


@contextlib.asynccontextmanager
async def far_ends(far, source, destination, blocks):
    ends = Ends(source, destination, blocks)
    async with ends.stack:
        ends.owner = FarTransport(far, source)
        ends.stack.push_async_callback(ends.owner.close)
        context = ends.context(destination, {})
        synchronize(context.device)  # as a connector would, for the kernels that made the pools
        ends.reader = await IpcTransport.open(context)
        ends.stack.push_async_callback(ends.reader.close)
        yield ends


class FarConnector:
    """A connector that only offers."""

    def __init__(self, far, pool, **options):
        self._far = far
        self.pools = pool if isinstance(pool, dict) else {"": pool}
        self.pool = self.pools.get("")
        self._twins = Twins(far, list(self.pools.values()))
        self._connector = far.run(_open_connector, self._twins.pools, list(self.pools), options, keep=True)
        self.address = far.run(getattr, self._connector, "address")

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exc_info):
        if self._far.process.is_alive():
            await asyncio.to_thread(self._far.call, self._connector, "close")

    @property
    def leases(self):
        return self._far.run(getattr, self._connector, "leases")

    async def offer(self, blocks, **options):
        self._twins.update()
        return FarLease(self._far, self._far.call(self._connector, "offer", blocks, keep=True, **options))


def _open_connector(pools, names, options):
    return SyncConnector(pools[0] if names == [""] else dict(zip(names, pools, strict=True)), **options)


class FarLease:
    def __init__(self, far, lease):
        self._far, self._lease = far, lease

    def __getattr__(self, method):
        return lambda *arguments, **keywords: self._far.call(self._lease, method, *arguments, **keywords)

    @property
    def manifest(self):
        return Manifest.from_bytes(self._far.run(_manifest_bytes, self._lease))

    async def wait(self):
        await until(lambda: self._far.run(getattr, self._lease, "outcome"))
        return self._far.run(getattr, self._lease, "outcome")


def _manifest_bytes(lease):
    return lease.manifest.to_bytes()
