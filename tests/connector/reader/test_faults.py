"""Links that stall, reset and corrupt, and peers that stop and die, with bytes in flight."""

import asyncio
import contextlib
import signal
import sys
import threading

import pytest

from pdmesh import Connector, KVLayout, KVPool, LeaseLost, Manifest, Timeout, TransferError, Unavailable
from pdmesh.address import Address
from pdmesh.connector.reader import lease_pump
from pdmesh.data import iovec
from pdmesh.data.tcp.link import TcpLink
from pdmesh.data.transport import SMALL_BYTES
from tests.connector.conformance import connected
from tests.pools import LAYOUT, filled, refill, same, untouched
from tests.relay import RELAY_HOST, Relay, free_port
from tests.waiting import until

LARGE = KVLayout(layers=2, kv_heads=8, head_dim=128)  # 128 KiB a block


@contextlib.asynccontextmanager
async def relayed(source=None, **reader):
    """A pair that talks over TCP through relays, with one load behind it."""
    port, data_port = free_port(), free_port()
    owner = {"listen": f"127.0.0.1:{port}", "data_port": data_port, "advertise": RELAY_HOST}
    with Relay(port) as control, Relay(data_port) as data:
        async with connected(source, None, owner, {"transport": "tcp", **reader}) as (prefill, decode):
            await decode.load((await prefill.offer([0])).manifest, [0])
            yield prefill, decode, control, data


async def stall(relay, decode, lease, into, **arguments):
    """A load whose first bytes have landed, while the rest are held."""
    relay.hold(after=1000)
    loading = asyncio.create_task(decode.load(lease.manifest, into, **arguments))
    await until(relay.holding.is_set)
    return loading


async def test_held_bytes_of_a_cancelled_load_never_land_in_blocks_that_were_reused(monkeypatch):
    monkeypatch.setattr("pdmesh.data.transport.GRACE_SECONDS", 0.05)
    async with relayed() as (prefill, decode, _, data):
        first = await prefill.offer([7, 3])
        loading = await stall(data, decode, first, [1, 2])
        loading.cancel()
        with pytest.raises(asyncio.CancelledError):
            await loading
        refill(decode.pool, seed=5)
        data.resume()
        assert await first.wait() == "released"
        await decode.load((await prefill.offer([9])).manifest, [3])
    assert same(filled(seed=5), [1, 2], decode.pool, [1, 2])
    assert same(prefill.pool, [9], decode.pool, [3])


async def test_a_cancelled_load_awaits_what_is_posted_and_keeps_the_connection(monkeypatch, caplog):
    monkeypatch.setattr("pdmesh.data.transport.GRACE_SECONDS", 600)
    async with relayed() as (prefill, decode, _, data):
        caplog.set_level("INFO", "pdmesh")
        lease = await prefill.offer([7, 3])
        loading = await stall(data, decode, lease, [1, 2])
        for _ in range(3):
            loading.cancel()
            await decode.release((await prefill.offer([1])).manifest)
        assert not loading.done()
        data.resume()
        with pytest.raises(asyncio.CancelledError):
            await loading
        assert same(prefill.pool, [7, 3], decode.pool, [1, 2])
        await decode.load((await prefill.offer([9])).manifest, [3])
    assert "reading from" not in caplog.text


async def test_a_load_with_no_read_posted_breaks_no_connection_however_late_it_stops(monkeypatch):
    monkeypatch.setattr("pdmesh.data.transport.GRACE_SECONDS", 0)
    async with connected(reader={"transport": "tcp"}) as (prefill, decode):
        lease, aborted = await prefill.offer([7, 3], ready=False), []
        lease.mark_ready(blocks=1)  # so the load is still following when it is done
        with monkeypatch.context() as patch:
            patch.setattr(TcpLink, "abort", lambda link: aborted.append(link))
            await decode.load(lease.manifest, [1])
    assert not aborted


async def test_bytes_read_while_the_owner_reused_the_blocks_are_refused(monkeypatch):
    monkeypatch.setattr(lease_pump, "keep_alive", lambda *_: asyncio.sleep(0))  # only the confirmation tells
    async with relayed() as (prefill, decode, _, data):
        lease = await prefill.offer([7, 3])
        loading = await stall(data, decode, lease, [1, 2])
        lease.cancel()
        refill(prefill.pool, seed=1)
        data.resume()
        with pytest.raises(LeaseLost, match="stage release"):
            await loading


async def test_a_time_out_breaks_only_its_own_connection(monkeypatch, caplog):
    monkeypatch.setattr("pdmesh.data.transport.GRACE_SECONDS", 0.01)
    async with relayed() as (prefill, decode, _, data):
        patient = await stall(data, decode, await prefill.offer([7, 3]), [1, 2])
        for _ in range(4):
            with pytest.raises(Timeout, match="stage read"):
                await decode.load((await prefill.offer([9])).manifest, [3], timeout=0.05)
        data.resume()
        await patient
    assert same(prefill.pool, [7, 3], decode.pool, [1, 2])
    assert "failed" not in caplog.text


async def test_where_a_cancellation_breaks_the_whole_link_the_others_go_on_at_no_cost(monkeypatch, caplog):
    """TCP stands in for RDMA: its link is closed under a load more often than a load may fail."""
    posted, receive = [], iovec.receive

    def stalled_at_first(sock, runs):
        posted.append(sock)
        if len(posted) <= 5:
            closed.acquire()
            raise ConnectionAbortedError
        receive(sock, runs)

    closed = threading.Semaphore(0)
    monkeypatch.setattr(iovec, "receive", stalled_at_first)
    async with connected(reader={"transport": "tcp"}) as (prefill, decode):
        loading = asyncio.create_task(decode.load((await prefill.offer([7, 3])).manifest, [1, 2]))
        owners = decode._core.owners
        for count in range(1, 6):
            await until(lambda count=count: len(posted) == count or loading.done())
            peer = await decode._endpoint.connect(Address.parse(prefill.address))
            (await owners.links.best(peer)).link.abort()
            closed.release()
        await loading
    assert same(prefill.pool, [7, 3], decode.pool, [1, 2])
    assert "failed" not in caplog.text


@pytest.mark.parametrize("plane", ["data", "control"])
async def test_a_load_survives_a_reset(plane):
    async with relayed() as (prefill, decode, control, data):
        loading = await stall(data, decode, await prefill.offer([7, 3]), [1, 2])
        (data if plane == "data" else control).reset()
        data.resume()
        await loading
    assert same(prefill.pool, [7, 3], decode.pool, [1, 2])


@pytest.mark.parametrize("keyed", [False, True])
async def test_a_load_survives_a_pooled_connection_that_was_reset_while_idle(keyed):
    async with relayed() as (prefill, decode, control, _):
        lease = await prefill.offer([7, 3], key="request")
        manifest = Manifest(address=prefill.address, key="request") if keyed else lease.manifest
        control.reset()  # the loop does not turn before the load, so the reader has not noticed
        await decode.load(manifest, [1, 2])
    assert same(prefill.pool, [7, 3], decode.pool, [1, 2])


async def test_a_load_survives_a_reset_while_it_waits_for_its_offer():
    async with relayed() as (prefill, decode, control, _):
        loading = asyncio.create_task(decode.load(Manifest(address=prefill.address, key="request"), [1, 2]))
        await decode.release((await prefill.offer([1])).manifest)  # a round trip behind the load's call
        control.reset()
        await prefill.offer([7, 3], key="request")
        await loading
    assert same(prefill.pool, [7, 3], decode.pool, [1, 2])


@pytest.mark.parametrize("heard_by", ["renewal", "read", "release"])
async def test_a_reader_hears_why_its_lease_was_revoked_whichever_call_comes_first(heard_by, monkeypatch):
    monkeypatch.setattr(lease_pump, "FIRST_RENEWAL_SECONDS", 0 if heard_by == "renewal" else 600)
    async with relayed() as (prefill, decode, _, data):
        lease = await prefill.offer([7, 3])
        if heard_by == "release":
            loading = await stall(data, decode, lease, [1, 2])
        lease._offer._on_error(LeaseLost("the device is on fire"))
        await lease.wait()
        if heard_by != "release":
            loading = decode.load(lease.manifest, [1, 2])
        data.resume()
        with pytest.raises(LeaseLost, match="was revoked: the device is on fire"):
            await loading


@pytest.mark.parametrize("verify", [False, True])
async def test_only_verify_catches_a_flipped_bit(verify):
    async with relayed(verify=verify) as (prefill, decode, _, data):
        data.corrupt(after=5000)
        with pytest.raises(TransferError, match="checksum mismatch") if verify else contextlib.nullcontext():
            await decode.load((await prefill.offer([7, 3])).manifest, [1, 2])
    assert not same(prefill.pool, [7, 3], decode.pool, [1, 2])


@pytest.mark.parametrize("staged", [False, True])
async def test_a_small_load_passes_large_ones_that_fill_their_lanes(monkeypatch, staged):
    gate, held, receive = threading.Event(), [], iovec.receive

    def slow_if_large(sock, runs):
        if runs[:, 1].sum() > SMALL_BYTES:
            held.append(sock)
            gate.wait(30)
        receive(sock, runs)

    monkeypatch.setattr(iovec, "receive", slow_if_large)
    reader = {"transport": "tcp", "force_staging": staged}
    async with connected(filled(LARGE, 201), reader=reader) as (prefill, decode):
        spans = [range(start, start + 10) for start in range(0, 200, 10)]
        large = [
            asyncio.create_task(decode.load((await prefill.offer(span)).manifest, span)) for span in spans
        ]
        await until(lambda: len(held) == 2)
        await decode.load((await prefill.offer([200])).manifest, [200], timeout=20)
        assert not any(load.done() for load in large)
        gate.set()
        await asyncio.gather(*large)
    assert same(prefill.pool, range(201), decode.pool, range(201))


OWNER = """
import sys
import threading
import pdmesh
from tests.pools import filled

with pdmesh.SyncConnector(filled()) as prefill:
    for line in sys.stdin:
        lease = prefill.offer([7, 3], ready=False)
        lease.mark_ready(layers=int(line))
        print(lease.manifest.to_bytes().hex(), flush=True)
"""


async def test_a_stopped_owner_times_out_then_serves_again_and_a_killed_one_fails_the_load():
    pipe = asyncio.subprocess.PIPE
    owner = await asyncio.create_subprocess_exec(sys.executable, "-c", OWNER, stdin=pipe, stdout=pipe)

    async def start_load(layers, into):
        owner.stdin.write(b"%d\n" % layers)
        manifest = Manifest.from_bytes(bytes.fromhex((await owner.stdout.readline()).decode()))
        loading = asyncio.create_task(decode.load(manifest, into))
        await until(lambda: not untouched(decode.pool, apart_from=range(into[0])))
        return loading

    try:
        async with Connector(KVPool(LAYOUT, 8), silence_seconds=1) as decode:
            loading = await start_load(1, [0, 1])
            owner.send_signal(signal.SIGSTOP)
            with pytest.raises(Timeout, match="silent"):
                await loading
            owner.send_signal(signal.SIGCONT)
            await until(lambda: not decode._core.owners.down())
            await (await start_load(3, [2, 3]))
            assert same(filled(), [7, 3], decode.pool, [2, 3])
            loading = await start_load(1, [4, 5])
            owner.kill()
            with pytest.raises(Unavailable):
                await loading
    finally:
        with contextlib.suppress(ProcessLookupError):
            owner.kill()
        await owner.wait()
