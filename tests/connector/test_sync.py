import asyncio
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait

import pytest

from pdmesh import ConfigError, InvalidRequest, KVPool, SyncConnector, Timeout, Unavailable
from tests.connector.conformance import connected
from tests.pools import LAYOUT, filled, same
from tests.relay import RELAY_HOST, Relay, free_port


def test_threads_offer_and_load_with_no_event_loop():
    with SyncConnector(filled()) as prefill, SyncConnector(KVPool(LAYOUT, 32)) as decode:

        def move(block):
            lease = prefill.offer([block])
            if block % 2:
                decode.load_sync(lease.manifest, [31 - block])
            else:
                decode.load(lease.manifest, [31 - block]).result()
            return lease.wait_sync()

        with ThreadPoolExecutor(8) as threads:
            assert set(threads.map(move, range(32))) == {"released"}
        declined = prefill.offer([0])
        with pytest.raises(Timeout):
            declined.wait_sync(timeout=0)
        decode.release(declined.manifest).result()
        assert (declined.outcome, prefill.leases) == ("released", 0)
    assert same(prefill.pool, range(32), decode.pool, range(31, -1, -1))


def test_a_cancelled_future_ends_only_once_nothing_writes(monkeypatch):
    monkeypatch.setattr("pdmesh.data.transport.GRACE_SECONDS", 600)
    port, data_port = free_port(), free_port()
    with (
        Relay(port),
        Relay(data_port) as data,
        SyncConnector(
            filled(), listen=f"127.0.0.1:{port}", data_port=data_port, advertise=RELAY_HOST
        ) as prefill,
        SyncConnector(KVPool(LAYOUT, 4), transport="tcp") as decode,
    ):
        lease = prefill.offer([7, 3])
        data.hold(after=1000)
        future = decode.load(lease.manifest, [0, 1])
        data.holding.wait()
        future.cancel()
        decode.release(prefill.offer([1]).manifest).result()
        assert not future.done()
        data.resume()
        wait([future])
        assert future.cancelled()
        assert same(prefill.pool, [7, 3], decode.pool, [0, 1])
        assert lease.wait_sync() == "released"


def test_a_load_that_is_cancelled_before_it_starts_still_releases():
    with SyncConnector(filled()) as prefill, SyncConnector(KVPool(LAYOUT, 4)) as decode:
        leases = [prefill.offer([7], ready=False) for _ in range(20)]
        for lease in leases:
            decode.load(lease.manifest, [0]).cancel()
        assert {lease.wait_sync(timeout=20) for lease in leases} == {"released"}


def test_closing_ends_futures_and_threads_also_after_a_failed_start():
    before = set(threading.enumerate())
    with SyncConnector(filled()) as prefill:
        with pytest.raises(ConfigError, match="in use"):
            SyncConnector(prefill.pool, listen=prefill.address)
        with SyncConnector(KVPool(LAYOUT, 4)) as decode:
            future = decode.load(prefill.offer([7], ready=False).manifest, [0])
            decode.release(prefill.offer([1]).manifest).result()
        assert isinstance(future.exception(timeout=0), Unavailable)
        decode.close()
        with pytest.raises(InvalidRequest, match="closed"):
            decode.offer([0])
    assert set(threading.enumerate()) <= before


async def test_load_sync_serves_another_thread_of_an_async_program():
    async with connected() as (prefill, decode):
        lease = await prefill.offer([7, 3])
        done = await asyncio.to_thread(decode.load_sync, lease.manifest, [0], skip=1)
    assert done.nbytes == LAYOUT.block_bytes
    assert same(prefill.pool, [3], decode.pool, [0])


def test_a_done_callback_may_start_work_but_is_refused_a_wait():
    with SyncConnector(filled()) as prefill, SyncConnector(KVPool(LAYOUT, 4)) as decode:
        first, second = prefill.offer([7], ready=False), prefill.offer([3])
        refusals, started = [], Future()

        def callback(_):
            chained = decode.load(second.manifest, [1])
            waits = (
                lambda: decode.offer([0]),
                lambda: decode.load_sync(second.manifest, [1]),
                chained.result,
                chained.exception,
                decode.close,
            )
            for call in waits:
                try:
                    call()
                except InvalidRequest as error:
                    refusals.append("done-callbacks" in error.message)
            started.set_result(chained)

        decode.load(first.manifest, [0]).add_done_callback(callback)
        first.mark_ready()
        started.result(30).result(30)
        assert refusals == [True] * 5
        assert decode.leases == 0
    assert same(prefill.pool, [7, 3], decode.pool, [0, 1])


def test_a_load_into_something_that_is_no_list_fails_in_its_future_and_releases():
    with SyncConnector(filled()) as prefill, SyncConnector(KVPool(LAYOUT, 4)) as decode:
        lease = prefill.offer([7])
        assert isinstance(decode.load(lease.manifest, 5).exception(), InvalidRequest)
        assert lease.wait_sync(timeout=20) == "released"


AT_EXIT = """
import atexit
from pdmesh import KVPool, SyncConnector
from tests.pools import LAYOUT, filled, same

options = {"transport": "tcp", "force_staging": True, "verify": True}
prefill, decode = SyncConnector(filled(), **options), SyncConnector(KVPool(LAYOUT, 4), **options)
decode.load_sync(prefill.offer([3]).manifest, [0])

@atexit.register
def last():
    decode.load_sync(prefill.offer([7]).manifest, [1])
    decode.close()
    prefill.close()
    print(same(prefill.pool, [3, 7], decode.pool, [0, 1]))
"""


def test_loading_and_closing_work_while_the_interpreter_exits():
    ran = subprocess.run([sys.executable, "-c", AT_EXIT], capture_output=True, text=True, check=True)
    assert ran.stdout == "True\n", ran.stderr
