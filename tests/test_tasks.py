import asyncio

import pytest

from pdmesh.tasks import Tasks, merged, run_all


async def fail(message="first"):
    raise ValueError(message)


async def slow_to_stop(stopping, may_stop):
    try:
        await asyncio.Event().wait()
    finally:
        stopping.set()
        await may_stop.wait()


async def test_by_default_a_failure_is_logged_and_the_rest_go_on(caplog):
    tasks = Tasks()
    other = tasks.spawn(asyncio.Event().wait())
    await asyncio.wait([tasks.spawn(fail())])
    assert "a background task failed" in caplog.text
    assert not other.cancelling()
    await tasks.close()


async def test_fail_fast_keeps_the_first_failure_and_cancels_the_rest(caplog):
    ended = []
    tasks = Tasks(fail_fast=True, on_done=lambda: ended.append(len(tasks)))
    other, *_ = [tasks.spawn(work) for work in (asyncio.Event().wait(), fail(), fail("second"))]
    await tasks.join()
    assert str(tasks.failure) == "first"
    assert other.cancelled()
    assert ended == [2, 1, 0]
    assert not caplog.text


@pytest.mark.parametrize("count", [0, 1, 3])
async def test_run_all_returns_the_results_in_order(count):
    assert await run_all([asyncio.sleep(0, number) for number in range(count)]) == list(range(count))


@pytest.mark.parametrize("cancelled", [False, True])
async def test_run_all_ends_only_after_all_its_work(cancelled):
    stopping, may_stop = asyncio.Event(), asyncio.Event()
    other = asyncio.Event().wait() if cancelled else fail()
    running = asyncio.create_task(run_all([slow_to_stop(stopping, may_stop), other]))
    if cancelled:
        for _ in range(2):  # so that the work has begun
            await asyncio.sleep(0)
        running.cancel()
    await stopping.wait()
    for _ in range(10):
        await asyncio.sleep(0)
    assert not running.done()
    may_stop.set()
    with pytest.raises(asyncio.CancelledError if cancelled else ValueError):
        await running
    assert running.cancelling() == int(cancelled)


async def test_merged_streams_give_what_came_before_a_failure_and_stop_each_other():
    stopping, may_stop, seen = asyncio.Event(), asyncio.Event(), []
    may_stop.set()

    async def endless():
        yield "a"
        await slow_to_stop(stopping, may_stop)

    async def failing():
        yield "b"
        await fail()

    async def take_all():
        async for item in merged(endless(), failing()):
            seen.append(item)

    with pytest.raises(ValueError, match="first"):
        await take_all()
    assert seen == ["a", "b"]
    assert stopping.is_set()

    stopping.clear()
    items = merged(endless())
    assert await anext(items) == "a"
    await items.aclose()
    assert stopping.is_set()
