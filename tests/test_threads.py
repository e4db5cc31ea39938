"""The executor, and `in_thread`."""

import asyncio
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from pdmesh import threads
from pdmesh.threads import Executor, in_thread
from tests.waiting import until


class Hang:
    """A job that runs until it is released."""

    def __init__(self):
        self.started, self.released = threading.Event(), threading.Event()

    def __call__(self):
        self.started.set()
        assert self.released.wait(60)


def test_jobs_run_in_order_and_close_waits_for_them():
    executor, ran = Executor("test"), []
    futures = [executor.submit(lambda number=number: ran.append(number) or number) for number in range(50)]
    executor.close()
    assert ran == [future.result(0) for future in futures] == list(range(50))
    with pytest.raises(RuntimeError, match="pdmesh-test is closed"):
        executor.submit(int)
    assert not executor.try_submit(int)


def test_threads_start_as_they_are_needed_up_to_the_limit():
    def count():
        return sum(thread.name == "pdmesh-counted" for thread in threading.enumerate())

    executor, hang, counts = Executor("counted", threads=2), Hang(), []
    for _ in range(4):
        counts.append(count())
        executor.submit(hang)
    hang.released.set()
    executor.close()
    assert (counts, count()) == ([0, 1, 2, 2], 0)


def test_a_failure_goes_to_the_future_or_else_to_the_log(caplog):
    executor = Executor("test")
    assert isinstance(executor.submit(lambda: {}["awaited"]).exception(60), KeyError)
    assert executor.try_submit(lambda: {}["forgotten"])
    executor.close()
    assert [record.exc_info[1].args for record in caplog.records] == [("forgotten",)]


def test_a_cancelled_job_never_runs():
    executor, hang, ran = Executor("test"), Hang(), []
    executor.submit(hang)
    assert executor.submit(lambda: ran.append(1)).cancel()
    hang.released.set()
    executor.close()
    assert not ran


def test_a_full_queue_refuses_jobs():
    executor, hang = Executor("test", max_queued=2), Hang()
    assert [executor.try_submit(hang) for _ in range(4)] == [True, True, True, False]
    hang.released.set()
    executor.close()


def test_jobs_are_refused_while_one_hangs_but_not_after_it_or_after_idleness(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: now[0]))
    executor, first, second = Executor("test", stall_timeout=5), Hang(), Hang()
    executor.submit(first)
    now[0] += 5
    executor.submit(second)
    now[0] += 1
    with pytest.raises(RuntimeError, match="no job for 5 s"):
        executor.submit(int)
    first.released.set()
    assert second.started.wait(60)
    assert executor.try_submit(int)
    second.released.set()
    executor.close()


def test_a_close_with_a_timeout_leaves_a_hung_job_behind():
    executor, hang = Executor("test"), Hang()
    running = executor.submit(hang)
    executor.close(timeout=0.001)
    assert not running.done()
    hang.released.set()
    executor.close()
    assert running.done()


async def test_an_idle_thread_keeps_no_job_alive():
    executor, job = Executor("test"), Hang()
    job.released.set()
    alive = weakref.ref(job)
    executor.submit(job)
    del job
    await until(lambda: alive() is None)
    executor.close()


def test_work_is_done_while_the_interpreter_exits_and_a_hung_job_does_not_hold_it():
    program = """
import asyncio, atexit, threading
import concurrent.futures.thread
from pdmesh.threads import Executor, in_thread
Executor("hung").submit(threading.Event().wait)
executor = Executor("test")
executor.submit(int).result()
loop = asyncio.new_event_loop()
atexit.register(lambda: print(executor.submit(int).result(), loop.run_until_complete(in_thread(float))))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60) == "0 0.0\n"


async def test_a_cancelled_caller_waits_for_its_thread():
    hang = Hang()
    call = asyncio.create_task(in_thread(hang))
    await until(hang.started.is_set)
    call.cancel()
    for _ in range(5):
        await asyncio.sleep(0)
    assert not call.done()
    hang.released.set()
    with pytest.raises(asyncio.CancelledError):
        await call


async def test_work_runs_once_though_no_thread_can_be_started(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    loop, ran = asyncio.get_running_loop(), []
    loop.set_default_executor(ThreadPoolExecutor(1))
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        assert await in_thread(lambda: ran.append(1) or "result") == "result"
    await in_thread(int)  # this starts a thread, which first finds the refused job in its queue
    assert ran == [1]
