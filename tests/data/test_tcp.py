import asyncio
import contextlib
import dataclasses
import errno
import os
import socket

import pytest

from pdmesh import KVPool, TransferError
from pdmesh.data import iovec, tcp
from tests.data.conformance import Conformance
from tests.pools import LAYOUT, filled, same
from tests.waiting import until


def refuse(*arguments):
    raise OSError(errno.ENOSYS, "not here")


@contextlib.asynccontextmanager
async def dialled(port, sign):
    """A connection to a data port that has answered its challenge with `sign`, and that answer."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(sent := sign(await reader.readexactly(tcp.CHALLENGE_BYTES)))
        yield reader, writer, sent


class TestTcp(Conformance):
    transport = tcp.TcpTransport

    async def test_only_a_fresh_signature_by_an_admitted_reader_opens_a_connection(self):
        async with self.ends(filled(), KVPool(LAYOUT, 8), [1]) as ends:
            reply, disconnect = ends.owner.accept(tcp.TcpHandshakeRequest())

            async def status(sign):
                async with dialled(reply.port, sign) as (reader, _, sent):
                    return await reader.read(1), sent

            admitted, overheard = await status(reply.admission)
            assert admitted == tcp.OK
            assert reply.key not in overheard
            assert (await status(lambda _: overheard))[0] == b""
            assert (await status(dataclasses.replace(reply, key=bytes(32)).admission))[0] == b""
            disconnect()
            assert (await status(reply.admission))[0] == b""
            assert ends.owner.rejected == 3
            await (await ends.connect()).read(ends.read([0]))

    async def test_idle_strangers_take_no_thread_and_keep_no_reader_out(self, monkeypatch):
        monkeypatch.setattr(tcp, "MAX_UNAUTHENTICATED", 4)
        monkeypatch.setattr(tcp, "MAX_CONNECTIONS", 4)
        async with self.ends(filled(), KVPool(LAYOUT, 8), [1]) as ends, contextlib.AsyncExitStack() as stack:
            reply, disconnect = ends.owner.accept(tcp.TcpHandshakeRequest())
            stack.callback(disconnect)
            for _ in range(10):
                await stack.enter_async_context(dialled(reply.port, lambda _: b""))
            await until(lambda: ends.owner.rejected >= 6)
            await (await ends.connect()).read(ends.read([0]))

    @pytest.mark.parametrize("bounds", [(0, 1, 0, 1, 0, 5), (1, 1, 0, 1, 0, 1), (0, 1, 1, 0, 0, 1)])
    async def test_a_request_for_no_such_pages_is_refused(self, bounds):
        async with self.ends(filled(), KVPool(LAYOUT, 8), [1]) as ends:
            reply, disconnect = ends.owner.accept(tcp.TcpHandshakeRequest())
            async with dialled(reply.port, reply.admission) as (reader, writer, _):
                writer.write(tcp.REQUEST.pack(b"", *bounds))
                assert await reader.readexactly(2) == tcp.OK + tcp.REFUSED
                disconnect()
                assert await reader.read() == b""

    async def test_a_read_fails_once_the_owner_is_gone(self):
        async with self.ends(filled(), KVPool(LAYOUT, 8), [1]) as ends:
            link = await ends.connect()
            await ends.owner.close()
            with pytest.raises(TransferError):
                await link.read(ends.read([0]))
            assert link.broken

    @pytest.mark.skipif(not iovec.can_splice(), reason="this system has no vmsplice")
    async def test_the_sender_does_not_copy(self, monkeypatch):
        monkeypatch.setattr(iovec, "_sendmsg", refuse)
        async with self.ends(filled(), KVPool(LAYOUT, 8), [5, 1]) as ends:
            await (await ends.connect()).read(ends.read([0, 2]))
        assert same(ends.source, [5, 1], ends.destination, [0, 2])


class TestTcpWithoutLinuxCalls(Conformance):
    transport = tcp.TcpTransport

    @pytest.fixture(autouse=True)
    def _as_on_a_mac(self, monkeypatch):
        monkeypatch.setattr(iovec, "_vmsplice", refuse)
        missing = [
            (os, "splice"),
            (iovec.fcntl, "F_SETPIPE_SZ"),
            (socket, "MSG_MORE"),
            (socket, "TCP_CONGESTION"),
        ]
        for module, name in missing:
            monkeypatch.delattr(module, name, raising=False)
        monkeypatch.delattr("mmap.MADV_HUGEPAGE", raising=False)
