"""Plays timed requests against an OpenAI endpoint, and records when each token came."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp
import msgspec

from pdmesh.errors import ConfigError, Unavailable


class Call(NamedTuple):
    at: float  # seconds after the start
    prompt: str | list[int]  # text goes to the chat route, and token ids to the completions route
    output_tokens: int


@dataclass
class Record:
    sent: float
    arrivals: list[float] = field(default_factory=list)  # of the events that carried output
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    @property
    def is_output(self) -> bool:
        """Not the event that only opens a chat, nor one that only closes the stream."""
        delta = self.delta or {}
        said = self.text or any(value for name, value in delta.items() if name != "role")
        return bool(said) or not (self.finish_reason or "role" in delta)


class _Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Event(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


class Driver:
    def __init__(self, session: aiohttp.ClientSession, base: str, body: dict[str, Any]) -> None:
        self._session = session
        self._base = base
        self._body = body  # what every request carries

    async def play(
        self, calls: Iterable[Call], concurrency: int | None = None, on_end: Callable[[], None] = lambda: None
    ) -> list[Record]:
        """Open loop: a call leaves at its time whatever became of the others, unless `concurrency` binds."""
        records, began = [], time.perf_counter()
        room = asyncio.Semaphore(concurrency or 2**31)

        async def make(call: Call) -> None:
            records.append(await self.send(call))
            room.release()
            on_end()

        async with asyncio.TaskGroup() as group:
            for call in calls:
                await asyncio.sleep(max(0.0, began + call.at - time.perf_counter()))
                await room.acquire()
                group.create_task(make(call))
        return records

    async def send(self, call: Call) -> Record:
        body = self._body | {"max_tokens": call.output_tokens}
        if isinstance(call.prompt, str):
            route, body["messages"] = "chat/completions", [{"role": "user", "content": call.prompt}]
        else:
            route, body["prompt"] = "completions", call.prompt
        record = Record(time.perf_counter())
        try:
            async with self._session.post(f"{self._base}/{route}", json=body) as response:
                if response.status == 200:
                    await _follow(response, record)
                else:
                    detail = (await response.content.read(300)).decode(errors="replace")
                    record.error = f"HTTP {response.status}: {detail}"
        except (aiohttp.ClientError, TimeoutError, ValueError, msgspec.DecodeError) as error:
            record.error = f"{type(error).__name__}: {error}"
        return record


async def _follow(response: aiohttp.ClientResponse, record: Record) -> None:
    finished = False
    async for line in response.content:
        name, _, data = line.partition(b":")
        if name != b"data" or data.strip() == b"[DONE]":
            continue
        event = msgspec.json.decode(data, type=_Event)
        if event.error:
            record.error = f"an error event: {event.error}"
            return
        for choice in event.choices:
            finished = finished or bool(choice.finish_reason)
            if choice.is_output or (finished and not record.arrivals):
                record.arrivals.append(time.perf_counter())
        if event.usage:
            record.prompt_tokens, record.output_tokens = (
                event.usage.prompt_tokens,
                event.usage.completion_tokens,
            )
    record.output_tokens = record.output_tokens or len(record.arrivals)
    if not finished:
        record.error = "the stream ended without a finish_reason"


@contextlib.asynccontextmanager
async def driver(
    url: str,
    *,
    model: str | None = None,
    api_key: str | None = None,
    ignore_eos: bool = True,
    silence: float = 600,
) -> AsyncIterator[Driver]:
    """`url` may end in /v1 or not. Without a `model`, it takes the first that the endpoint lists."""
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1") + "/v1"
    if api_key and not api_key.isprintable():
        raise ConfigError("the API key holds a character that no header can carry")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=silence),
    ) as session:
        if model is None:
            try:
                async with session.get(f"{base}/models", raise_for_status=True) as response:
                    model = (await response.json())["data"][0]["id"]
            except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
                raise Unavailable(f"cannot list the models at {base}/models: {error}") from None
        body = {"model": model, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        yield Driver(session, base, body | ({"ignore_eos": True} if ignore_eos else {}))
