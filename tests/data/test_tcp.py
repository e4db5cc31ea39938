import asyncio
import errno
import os
import socket

import pytest

from pdmesh import KVPool, TransferError
from pdmesh.data import iovec, tcp
from tests.data.conformance import Conformance
from tests.pools import LAYOUT, filled, same


def refuse(*arguments):
    raise OSError(errno.ENOSYS, "not here")


class TestTcp(Conformance):
    transport = tcp.TcpTransport

    async def dial(self, port, first_bytes):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(first_bytes)
        return reader, writer

    async def test_a_connection_without_the_token_gets_nothing(self):
        async with self.ends(filled(), KVPool(LAYOUT, 8), [1]) as ends:
            answer, hang_up = ends.owner.accept(tcp.TcpAsk())
            hang_up()
            for token in (bytes(tcp.TOKEN_BYTES), answer.token):
                reader, writer = await self.dial(answer.port, token)
                assert await reader.read() == b""
                writer.close()
            await (await ends.connect()).read(ends.read([0]))

    @pytest.mark.parametrize("bounds", [(0, 1, 0, 1, 0, 5), (1, 1, 0, 1, 0, 1), (0, 1, 1, 0, 0, 1)])
    async def test_a_request_for_no_such_pages_is_refused(self, bounds):
        async with self.ends(filled(), KVPool(LAYOUT, 8), [1]) as ends:
            answer, hang_up = ends.owner.accept(tcp.TcpAsk())
            reader, writer = await self.dial(answer.port, answer.token + tcp.REQUEST.pack(b"", *bounds))
            assert await reader.readexactly(2) == tcp.OK + tcp.REFUSED
            hang_up()
            assert await reader.read() == b""
            writer.close()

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
