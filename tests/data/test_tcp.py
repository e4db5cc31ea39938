import asyncio
import contextlib
import dataclasses
import errno
import os
import resource
import socket
import threading

import pytest

from pdmesh import KVPool, TransferError, Unavailable
from pdmesh.data import iovec, pipes, tcp
from pdmesh.data.tcp import wire
from tests.data.conformance import LARGE, LEASE, Conformance
from tests.pools import LAYOUT, contents, filled, open_descriptors, same
from tests.waiting import until


def refuse(*arguments):
    raise OSError(errno.ENOSYS, "not here")


@contextlib.asynccontextmanager
async def dialled(port, sign):
    """A connection to a data port that has answered its challenge with `sign`, and that answer."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(sent := sign(await reader.readexactly(wire.CHALLENGE_BYTES)))
        yield reader, writer, sent


class TestTcp(Conformance):
    transport = tcp.TcpTransport

    async def test_only_a_fresh_signature_by_an_admitted_reader_opens_a_connection(self):
        async with self.ends(filled(), KVPool(LAYOUT, 8), [1]) as ends:
            reply, disconnect = ends.owner.accept(wire.TcpHandshakeRequest())

            async def status(sign):
                async with dialled(reply.port, sign) as (reader, _, sent):
                    return await reader.read(1), sent

            admitted, overheard = await status(reply.admission)
            assert admitted == wire.OK
            assert reply.key not in overheard
            assert (await status(lambda _: overheard))[0] == b""
            assert (await status(dataclasses.replace(reply, key=bytes(32)).admission))[0] == b""
            disconnect()
            assert (await status(reply.admission))[0] == b""
            assert ends.owner.rejected == 3
            await (await ends.connect()).read(ends.read([0]))

    async def test_idle_strangers_take_no_thread_and_keep_no_reader_out(self, monkeypatch):
        monkeypatch.setattr(tcp.transport, "MAX_UNAUTHENTICATED", 4)
        monkeypatch.setattr(tcp.transport, "MAX_CONNECTIONS", 4)
        async with self.ends(filled(), KVPool(LAYOUT, 8), [1]) as ends, contextlib.AsyncExitStack() as stack:
            reply, disconnect = ends.owner.accept(wire.TcpHandshakeRequest())
            stack.callback(disconnect)
            for _ in range(10):
                await stack.enter_async_context(dialled(reply.port, lambda _: b""))
            await until(lambda: ends.owner.rejected >= 6)
            await (await ends.connect()).read(ends.read([0]))

    @pytest.mark.parametrize("bounds", [(0, 1, 0, 1, 0, 5), (1, 1, 0, 1, 0, 1), (0, 1, 1, 0, 0, 1)])
    async def test_a_request_for_no_such_pages_is_refused(self, bounds):
        async with self.ends(filled(), KVPool(LAYOUT, 8), [1]) as ends:
            reply, disconnect = ends.owner.accept(wire.TcpHandshakeRequest())
            async with dialled(reply.port, reply.admission) as (reader, writer, _):
                writer.write(wire.REQUEST.pack(b"", *bounds))
                assert await reader.readexactly(2) == wire.OK + wire.REFUSED
                disconnect()
                assert await reader.read() == b""

    async def test_a_request_for_no_such_group_is_refused(self):
        async with self.ends([filled(), filled()], KVPool(LAYOUT, 8), [1]) as ends:
            reply, disconnect = ends.owner.accept(wire.TcpHandshakeRequest())
            ends.stack.callback(disconnect)
            async with dialled(reply.port, reply.admission) as (reader, writer, _):
                writer.write(wire.REQUEST.pack(b"", 0, 1, 0, 1, 0, 1) + b"\0\0\0\2")
                assert await reader.readexactly(2) == wire.OK + wire.REFUSED

    async def test_a_release_is_passed_on_only_with_its_token_and_only_if_it_is_short(self):
        async with self.ends(filled(), KVPool(LAYOUT, 8), [1]) as ends:
            reply, disconnect = ends.owner.accept(wire.TcpHandshakeRequest())
            ends.stack.callback(disconnect)
            ends.owner.deliver_releases(reply, (delivered := []).append)
            ends.owner._context.slots.publish(b"t" * 16)
            async with dialled(reply.port, reply.admission) as (reader, writer, _):
                for token, length, release in [(b"u", 2, b"no"), (b"t", 3, b"yes"), (b"t", 1025, b"")]:
                    writer.write(wire.REQUEST.pack(wire.CONFIRM + token * 16, length, *[0] * 5) + release)
                assert await reader.read() == wire.OK + wire.LOST + wire.OK
            await until(lambda: delivered)
        assert (delivered, ends.owner.rejected) == ([b"yes"], 1)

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

    @pytest.mark.skipif(not iovec.can_splice(), reason="this system has no vmsplice")
    async def test_stalled_readers_keep_no_pipe_and_then_get_the_right_bytes(self, monkeypatch):
        monkeypatch.setattr(pipes, "MAX_PIPES", 1)
        source, stalled, sendmsg = filled(LARGE, 256), set(), iovec._sendmsg
        expected = contents(source).numpy().tobytes()

        def watched(fd, *arguments):
            stalled.add(fd)
            return sendmsg(fd, *arguments)

        monkeypatch.setattr(iovec, "_sendmsg", watched)
        async with (
            self.ends(source, KVPool(LARGE, 2), range(256)) as ends,
            contextlib.AsyncExitStack() as stack,
        ):
            reply, disconnect = ends.owner.accept(wire.TcpHandshakeRequest())
            stack.callback(disconnect)
            readers = []
            for _ in range(3):
                reader, writer, _ = await stack.enter_async_context(dialled(reply.port, reply.admission))
                writer.write(wire.REQUEST.pack(LEASE.encode(), 0, 2, 0, 256, 0, 4))
                readers.append(reader)
                await until(lambda: len(stalled) == len(readers), seconds=20)
            with monkeypatch.context() as patch:
                patch.setattr(iovec, "_sendmsg", refuse)
                await (await ends.connect()).read(ends.read([0, 1]))
            for reader in readers:
                assert await reader.readexactly(2 + len(expected)) == wire.OK * 2 + expected
        assert same(source, [0, 1], ends.destination, [0, 1])

    async def test_out_of_descriptors_the_port_names_the_limit_and_serves_later(self, caplog):
        async with self.ends(filled(), KVPool(LAYOUT, 8), [5]) as ends:
            link = await ends.connect()
            reply, disconnect = ends.owner.accept(wire.TcpHandshakeRequest())
            ends.stack.callback(disconnect)
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            with socket.create_connection(("127.0.0.1", reply.port)) as waiting:
                resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
                try:
                    await until(lambda: "Too many open files (ulimit -n is 3)" in caplog.text, seconds=20)
                    await link.read(ends.read([0]))  # with no pipe
                finally:
                    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
                waiting.setblocking(False)
                assert await asyncio.get_running_loop().sock_recv(waiting, 1)
        assert same(ends.source, [5], ends.destination, [0])

    @pytest.mark.parametrize("thread", ["pdmesh-tcp-send", "pdmesh-tcp"])
    async def test_out_of_threads_a_link_is_refused_by_name_and_nothing_leaks(
        self, monkeypatch, caplog, thread
    ):
        start = threading.Thread.start

        def start_others(self):
            if self.name == thread:
                raise RuntimeError("can't start new thread")
            start(self)

        async with self.ends(filled(), KVPool(LAYOUT, 8), [5]) as ends:
            before = open_descriptors()
            with monkeypatch.context() as patch:
                patch.setattr(threading.Thread, "start", start_others)
                for _ in range(7):
                    with pytest.raises(Unavailable) as caught:
                        await ends.connect()
            assert "ulimit -u" in caplog.text + caught.value.message
            assert len(caplog.records) <= 3
            assert open_descriptors() == before
            await (await ends.connect()).read(ends.read([0]))

    async def test_a_read_that_can_have_no_thread_names_the_limit(self, monkeypatch):
        def no_thread(thread):
            raise RuntimeError("can't start new thread")

        async with self.ends(filled(LARGE), KVPool(LARGE, 32), range(32)) as ends:
            link = await ends.connect()
            with monkeypatch.context() as patch:
                patch.setattr(threading.Thread, "start", no_thread)
                with pytest.raises(TransferError, match="ulimit -u"):
                    await link.read(ends.read(range(32)))


class TestTcpWithoutLinuxCalls(Conformance):
    transport = tcp.TcpTransport

    @pytest.fixture(autouse=True)
    def _as_on_a_mac(self, monkeypatch):
        monkeypatch.setattr(iovec, "MAX_CALL_RUNS", iovec.IOV_MAX)
        for name in ("_vmsplice", "_sendmmsg", "_recvmmsg"):
            monkeypatch.setattr(iovec, name, refuse)
        missing = [
            (os, "splice"),
            (pipes.fcntl, "F_SETPIPE_SZ"),
            (socket, "MSG_MORE"),
            (socket, "TCP_CONGESTION"),
        ]
        for module, name in missing:
            monkeypatch.delattr(module, name, raising=False)
        monkeypatch.delattr("mmap.MADV_HUGEPAGE", raising=False)
