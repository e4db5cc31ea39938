"""Each contender's two ends, written as its own users would write them for speed."""

import asyncio
import itertools
import time

import numpy as np
import torch

import pdmesh
from benchmarks.transfer.pair import Contender, End
from pdmesh.bench.link.workload import TransferRequest


def pieces(pool: pdmesh.KVPool, blocks: np.ndarray) -> np.ndarray:
    """Which pages of the whole memory hold these blocks."""
    return (np.arange(pool.layout.layers)[:, None] * pool.blocks + blocks).ravel()


class Pdmesh(End):
    """Through the public API alone."""

    connector = None

    async def prepare(self, pool: pdmesh.KVPool) -> None:
        if self.connector:
            await self.connector.__aexit__()
        self.connector = await pdmesh.Connector(pool, **self.options).__aenter__()
        self.peer = self.swap(self.connector.address)
        self.numbers = itertools.count()

    async def give(self, requests: list[TransferRequest]) -> None:
        if self.case.by_key:
            keys = [f"request-{next(self.numbers)}" for _ in requests]
            leases = [
                await self.connector.offer(request.blocks, key=key)
                for request, key in zip(requests, keys, strict=True)
            ]
            self.pipe.send(keys)
        else:
            leases = [await self.connector.offer(request.blocks) for request in requests]
            self.pipe.send([lease.manifest.to_bytes() for lease in leases])
        for lease in leases:
            await lease.wait()

    async def take(self, requests: list[TransferRequest]) -> None:
        loads = [
            self.connector.load(self._manifest(ticket), request.into)
            for ticket, request in zip(self.pipe.recv(), requests, strict=True)
        ]
        await (loads[0] if len(loads) == 1 else asyncio.gather(*loads))

    def _manifest(self, ticket: bytes | str) -> pdmesh.Manifest:
        if self.case.by_key:
            return pdmesh.Manifest(address=self.peer, key=ticket)
        return pdmesh.Manifest.from_bytes(ticket)


class Nixl(End):
    """As vLLM drives it: descriptor lists prepared once, a READ by indices, and a notification to release."""

    async def start(self) -> None:
        from nixl._api import nixl_agent, nixl_agent_config

        config = nixl_agent_config(enable_prog_thread=self.options["progress_thread"])
        self.agent = nixl_agent("owner" if self.owner else "reader", config)
        self.agent.register_memory([(self.memory.data_ptr(), self.memory.numel(), 0, "")], "DRAM")
        metadata, self.their_address = self.swap((self.agent.get_agent_metadata(), self.memory.data_ptr()))
        self.peer = self.agent.add_remote_agent(metadata)

    async def prepare(self, pool: pdmesh.KVPool) -> None:
        self.pool = pool
        if not self.owner:
            self.ours = self._descriptors("NIXL_INIT_AGENT", self.memory.data_ptr())
            self.theirs = self._descriptors(self.peer, self.their_address)

    def _descriptors(self, agent: str, address: int) -> object:
        page = self.pool.layout.page_bytes
        rows = np.zeros((self.memory.numel() // page, 3), dtype=np.uint64)
        rows[:, 0], rows[:, 1] = address + page * np.arange(len(rows)), page
        return self.agent.prep_xfer_dlist(agent, rows, "DRAM")

    def _pause(self) -> None:
        if self.options["pause"]:
            time.sleep(self.options["pause"])

    async def give(self, requests: list[TransferRequest]) -> None:
        self.pipe.send([request.blocks.tobytes() for request in requests])
        left = len(requests)
        while left := left - sum(map(len, self.agent.get_new_notifs().values())):
            self._pause()

    async def take(self, requests: list[TransferRequest]) -> None:
        handles = []
        for ticket, request in zip(self.pipe.recv(), requests, strict=True):
            ours, theirs = (
                pieces(self.pool, blocks).astype(np.int32) for blocks in (request.into, _blocks(ticket))
            )
            handles.append(
                self.agent.make_prepped_xfer("READ", self.ours, ours, self.theirs, theirs, b"done")
            )
            self.agent.transfer(handles[-1])
        for handle in handles:
            while self.agent.check_xfer_state(handle) == "PROC":
                self._pause()
            self.agent.release_xfer_handle(handle)


class Mooncake(End):
    BATCH = 1024

    async def start(self) -> None:
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
        self.engine.register_memory(self.memory.data_ptr(), self.memory.numel())
        self.peer, self.their_address = self.swap(
            (f"127.0.0.1:{self.engine.get_rpc_port()}", self.memory.data_ptr())
        )

    async def give(self, requests: list[TransferRequest]) -> None:
        self.swap([request.blocks.tobytes() for request in requests])

    async def take(self, requests: list[TransferRequest]) -> None:
        page = self.pool.layout.page_bytes
        blocks = np.concatenate([_blocks(ticket) for ticket in self.pipe.recv()])
        into = np.concatenate([request.into for request in requests])
        ours = (self.memory.data_ptr() + pieces(self.pool, into) * page).tolist()
        theirs = (self.their_address + pieces(self.pool, blocks) * page).tolist()
        for start in range(0, len(ours), self.BATCH):
            batch = slice(start, start + self.BATCH)
            self.engine.batch_transfer_sync_read(
                self.peer, ours[batch], theirs[batch], [page] * len(ours[batch])
            )
        self.pipe.send("released")


class Gloo(End):
    """Gather, send and scatter in chunks. The owner pushes, so it needs neither ticket nor release."""

    CHUNK_BYTES = 16 << 20

    async def start(self) -> None:
        distributed = torch.distributed
        if self.owner:
            store = distributed.TCPStore("127.0.0.1", 0, 2, is_master=True, wait_for_workers=False)
            self.pipe.send(store.port)
        else:
            store = distributed.TCPStore("127.0.0.1", self.pipe.recv(), 2)
        distributed.init_process_group("gloo", store=store, rank=int(not self.owner), world_size=2)
        torch.set_num_threads(1)
        self.buffer = torch.zeros(self.CHUNK_BYTES // 8, dtype=torch.int64)

    def _chunks(self, blocks: list[np.ndarray]):
        pages = self.memory.view(torch.int64).view(-1, self.pool.layout.page_bytes // 8)
        buffer = self.buffer.view(-1, pages.shape[1])
        for index in torch.from_numpy(pieces(self.pool, np.concatenate(blocks))).split(len(buffer)):
            yield pages, index, buffer[: len(index)]

    async def give(self, requests: list[TransferRequest]) -> None:
        for pages, index, buffer in self._chunks([request.blocks for request in requests]):
            torch.distributed.send(torch.index_select(pages, 0, index, out=buffer), 1)

    async def take(self, requests: list[TransferRequest]) -> None:
        for pages, index, buffer in self._chunks([request.into for request in requests]):
            torch.distributed.recv(buffer, 0)
            pages.index_copy_(0, index, buffer)


class Pyzmq(End):
    """A frame for each piece, sent without a copy where pyzmq finds that worthwhile; received in place."""

    MESSAGE_BYTES = 4 << 20

    async def start(self) -> None:
        import zmq

        self.socket = zmq.Context().socket(zmq.PAIR)
        if self.owner:
            self.pipe.send(self.socket.bind_to_random_port("tcp://127.0.0.1"))
        else:
            self.socket.connect(f"tcp://127.0.0.1:{self.pipe.recv()}")

    def _pages(self, blocks: list[np.ndarray]) -> list[memoryview]:
        memory, page = self.memory.numpy().data, self.pool.layout.page_bytes
        return [memory[at : at + page] for at in (pieces(self.pool, np.concatenate(blocks)) * page).tolist()]

    async def give(self, requests: list[TransferRequest]) -> None:
        pages = self._pages([request.blocks for request in requests])
        step = self.MESSAGE_BYTES // len(pages[0])
        for start in range(0, len(pages), step):
            self.socket.send_multipart(pages[start : start + step], copy=False)
        self.pipe.recv()

    async def take(self, requests: list[TransferRequest]) -> None:
        for page in self._pages([request.into for request in requests]):
            self.socket.recv_into(page)
        self.pipe.send("released")


def _blocks(ticket: bytes) -> np.ndarray:
    return np.frombuffer(ticket, dtype=np.int64)


_NIXL = {"NIXL_LOG_LEVEL": "ERROR", "UCX_LOG_LEVEL": "error", "UCX_NET_DEVICES": "lo"}
_NIXL_TCP = {**_NIXL, "UCX_TLS": "tcp"}
_SEGMENTS = {"UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}

OVER_TCP = [
    Contender("pdmesh tcp", Pdmesh, {"transport": "tcp"}),
    Contender("pdmesh tcp, staged", Pdmesh, {"transport": "tcp", "force_staging": True}),
    Contender("NIXL default", Nixl, {"progress_thread": True, "pause": 0}, _NIXL_TCP),
    # On few cores the progress thread only takes time from the polling ones.
    Contender("NIXL tuned", Nixl, {"progress_thread": False, "pause": 50e-6}, _NIXL_TCP | _SEGMENTS),
    Contender("NIXL tuned, spinning", Nixl, {"progress_thread": False, "pause": 0}, _NIXL_TCP | _SEGMENTS),
    Contender(
        "NIXL tuned, 1 MiB segments",
        Nixl,
        {"progress_thread": False, "pause": 50e-6},
        _NIXL_TCP | dict.fromkeys(_SEGMENTS, "1m"),
    ),
    # The progress thread needs no GIL, which counts beside a busy thread.
    Contender(
        "NIXL tuned, progress thread", Nixl, {"progress_thread": True, "pause": 50e-6}, _NIXL_TCP | _SEGMENTS
    ),
    Contender("Mooncake", Mooncake, environment={"MC_LOG_LEVEL": "ERROR"}),
    Contender("gloo", Gloo, environment={"GLOO_SOCKET_IFNAME": "lo"}),
    Contender("pyzmq", Pyzmq),
]
ON_ONE_HOST = [
    Contender("pdmesh shm", Pdmesh, {"transport": "shm"}),
    Contender("NIXL same host", Nixl, {"progress_thread": False, "pause": 0}, _NIXL),
    Contender("NIXL same host, pausing", Nixl, {"progress_thread": False, "pause": 50e-6}, _NIXL),
    Contender("NIXL same host, progress thread", Nixl, {"progress_thread": True, "pause": 50e-6}, _NIXL),
]
