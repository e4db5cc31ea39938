"""Tests wait for conditions, never for time."""

import asyncio
import inspect


async def until(condition, seconds=60):
    """The first true value of `condition()`, which may be awaitable."""
    async with asyncio.timeout(seconds):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.003)
