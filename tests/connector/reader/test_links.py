"""The choice of a transport: the best that works, falling back to TCP, and trying again."""

import asyncio
import logging
import sys
from types import SimpleNamespace

import pytest

from pdmesh import Connector, KVPool, Unavailable
from pdmesh.connector.reader import links
from pdmesh.data import iovec, shm
from pdmesh.data.shm import ShmTransport
from tests.connector.conformance import connected
from tests.data.test_tcp import refuse
from tests.pools import LAYOUT, same

linux = pytest.mark.skipif(sys.platform != "linux", reason="process_vm_readv is Linux's")
NO_RDMA = {"rdma_device": "absent0"}


async def transport_of_a_load(prefill, decode):
    done = await decode.load((await prefill.offer([3])).manifest, [1])
    assert same(prefill.pool, [3], decode.pool, [1])
    return done.transport


@linux
async def test_auto_takes_the_best_that_both_ends_have_and_logs_why(caplog):
    caplog.set_level(logging.INFO, "pdmesh")
    async with connected(reader=NO_RDMA) as pair:
        assert await transport_of_a_load(*pair) == "shm"
    assert "over shm; no rdma: " in caplog.text
    async with connected(owner={"transport": "tcp"}) as pair:
        assert await transport_of_a_load(*pair) == "tcp"
    assert 'no shm: at the peer, it is set to transport="tcp"' in caplog.text


@linux
async def test_shm_gives_way_to_tcp_where_the_system_forbids_it(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "pdmesh")
    async with connected(reader=NO_RDMA) as pair:
        monkeypatch.setattr(iovec, "_process_vm_readv", refuse)
        assert await transport_of_a_load(*pair) == "tcp"
    assert "ptrace" in caplog.text


@linux
async def test_the_advice_is_logged_once_for_all_peers_and_status_has_only_the_cause(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "pdmesh")
    async with connected(reader=NO_RDMA) as (one, reader), connected() as (two, _):
        monkeypatch.setattr(iovec, "_process_vm_readv", refuse)
        for owner in (one, two):
            assert await transport_of_a_load(owner, reader) == "tcp"
        reasons = [link.reason for link in reader._core.stats().links.values()]
    assert (caplog.text.count("reading from"), caplog.text.count(shm.HOW_TO_ALLOW)) == (2, 1)
    assert [reason.partition("; no shm: ")[2].count(";") for reason in reasons] == [0, 0]
    assert all("no shm: cannot read the peer's memory: " in reason for reason in reasons)


@linux
async def test_a_load_finishes_over_tcp_when_its_link_fails_and_the_next_tries_the_best_again(monkeypatch):
    async with connected(reader=NO_RDMA) as pair:
        assert await transport_of_a_load(*pair) == "shm"
        pair[1].pool.layer(2).zero_()
        with monkeypatch.context() as patch:
            patch.setattr(iovec, "_process_vm_readv", refuse)
            assert await transport_of_a_load(*pair) == "tcp"
        assert await transport_of_a_load(*pair) == "shm"


@linux
async def test_a_named_transport_never_falls_back(monkeypatch):
    async with connected(owner={"transport": "tcp"}, reader={"transport": "shm"}) as pair:
        with pytest.raises(Unavailable, match="no shm: at the peer"):
            await transport_of_a_load(*pair)
    async with connected(reader={"transport": "shm"}) as pair:
        await transport_of_a_load(*pair)
        monkeypatch.setattr(iovec, "_process_vm_readv", refuse)
        with pytest.raises(Unavailable, match="ptrace"):
            await transport_of_a_load(*pair)
        assert pair[1].bytes_read["tcp"] == 0


async def test_a_named_transport_that_is_not_there_is_refused_at_the_start():
    with pytest.raises(Unavailable, match=r"the rdma transport is not available: .+"):
        async with Connector(KVPool(LAYOUT, 1), transport="rdma", **NO_RDMA):
            pass


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(links, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@linux
async def test_a_better_transport_is_retried_ever_less_often_holds_up_no_load_and_returns(monkeypatch, clock):
    trials, answer, connect = [], asyncio.Event(), ShmTransport.connect

    async def refused(*arguments):
        trials.append(clock.now - 1000)
        await answer.wait()
        raise Unavailable("the path is down")

    async with connected(reader=NO_RDMA) as pair:
        monkeypatch.setattr(ShmTransport, "connect", refused)
        answer.set()
        for _ in range(16):
            assert await transport_of_a_load(*pair) == "tcp"
            clock.now += 1
        assert trials == [0, 1, 3, 7, 15]
        transport, reason, *_ = pair[1]._core.stats().links[pair[0].address]
        assert transport == "tcp"
        assert reason.endswith("; no shm: the path is down")

        answer.clear()
        clock.now += 60
        assert [await transport_of_a_load(*pair) for _ in range(3)] == ["tcp"] * 3
        assert len(trials) == 6
        answer.set()
        monkeypatch.setattr(ShmTransport, "connect", connect)
        async with asyncio.timeout(30):
            while await transport_of_a_load(*pair) != "shm":
                clock.now += 60
        assert "shm" not in pair[1]._core.stats().links[pair[0].address][1]


@linux
async def test_a_link_that_connects_but_cannot_read_is_not_tried_by_every_load(monkeypatch, clock):
    async with connected(reader=NO_RDMA) as pair:
        monkeypatch.setattr(shm._ShmLink, "_read", refuse)
        assert [await transport_of_a_load(*pair) for _ in range(6)] == ["tcp"] * 6
        assert pair[1]._core.stats().fallbacks == 2
        assert "no shm: the read failed" in pair[1]._core.stats().links[pair[0].address][1]
