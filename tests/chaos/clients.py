"""Requests whose right answers are known, and clients that check every piece of what they get."""

import asyncio
import json
import string
import sys
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field

import aiohttp

from tests.chaos.hostile import Failed, Refused, reply_to

HANG_SECONDS = 60
BURST_CLIENTS = 200
RETRY_SECONDS = 1  # after a 429, as its Retry-After asks
BAD_ENDS = ("wrong", "hung", "failed")


@dataclass
class Answer:
    texts: list[str]
    reasons: list[str | None]
    tokens: tuple[int, int] | None = None  # of the prompt and the completion; None until the stream has ended
    outcome: str | None = field(default=None, compare=False)

    def could_become(self, right):
        return all(map(str.startswith, right.texts, self.texts))


def bodies(draw, count, long_share):
    """Prompts share prefixes of any length, so hits, peer fetches and partial reads all happen."""

    def text(length):
        return "".join(draw.choices(string.ascii_lowercase + " ", k=length))

    stems = [text(200) for _ in range(12)]
    for _ in range(count):
        own = draw.randint(600, 1200) if draw.random() < long_share else draw.randint(1, 120)
        yield {
            "prompt": draw.choice(stems)[: draw.randint(0, 200)] + text(own),
            "max_tokens": draw.choice([1, 2, 17, draw.randint(3, 64), draw.randint(3, 64)]),
            "temperature": draw.choice([0, 1]),
            "seed": draw.getrandbits(32),
            "n": draw.choice([1, 1, 1, 3]),
            "frequency_penalty": draw.choice([0, 0.5]),
            "stop": draw.choice([[], ["a b", "oto"]]),
            "stream": True,
            "stream_options": {"include_usage": True},
        }


async def stream(http, url, body, answer, leave_after=None):
    """Fill `answer` as its events come. Hang up after `leave_after` of them."""
    async with http.post(f"{url}/v1/completions", json=body) as response:
        if response.status == 429:
            raise Refused(await response.text())
        if not response.ok:
            raise Failed(f"{response.status} {await response.text()}")
        events = 0
        async for line in response.content:
            if line.strip() == b"data: [DONE]":
                return
            if line.startswith(b"data: "):
                _apply(json.loads(line[6:]), answer)
                if (events := events + 1) == leave_after:
                    response.close()
                    return
        raise Failed("the stream ended without [DONE]")


def _apply(event, answer):
    if "error" in event:
        raise Failed(event["error"]["message"])
    for choice in event["choices"]:
        answer.texts[choice["index"]] += choice["text"]
        answer.reasons[choice["index"]] = choice["finish_reason"]
    if usage := event.get("usage"):
        answer.tokens = (usage["prompt_tokens"], usage["completion_tokens"])
        answer.outcome = event["handoff"]["outcome"]


def blank(body):
    return Answer([""] * body["n"], [None] * body["n"])


class Clients:
    """`ends` counts how each sort of request ended, and `faults` describes each end that must not happen."""

    def __init__(self, http, routers, strain):
        self.ends = {sort: Counter() for sort in ("steady", "identical burst", "distinct burst", "hostile")}
        self.outcomes, self.faults = Counter(), []
        self.outside_overload = 0  # requests for which 429 would have been a failure
        self.hostile_kinds = set()  # that have had their right reply
        self._http, self._routers, self._strain = http, routers, strain

    async def steady(self, draw, cases, enough):
        await self._client("steady", draw, cases, enough)

    async def burst(self, draw, cases, seconds, *, identical):
        sort, cases = ("identical burst", [draw.choice(cases)]) if identical else ("distinct burst", cases)
        end = time.monotonic() + seconds
        with self._strain.overload.spell():
            await asyncio.gather(
                *(
                    self._client(sort, draw, cases, lambda: time.monotonic() > end)
                    for _ in range(BURST_CLIENTS)
                )
            )

    async def hostile(self, draw, cases, enough):
        """Send every kind in turn, those that have yet to get their reply first."""
        while not enough():
            case = draw.choice([each for each in cases if each.name not in self.hostile_kinds] or cases)
            # A long list of prompts does fill the queues.
            with self._strain.overload.spell() if case.name == "list of prompts" else nullcontext():
                await asyncio.gather(*(self._hostile_request(draw, case) for _ in range(case.post.copies)))
            await asyncio.sleep(draw.uniform(0, 1))

    async def _client(self, sort, draw, cases, enough):
        while not enough():
            if await self._request(sort, draw, *draw.choice(cases)) == "refused":
                await asyncio.sleep(RETRY_SECONDS)

    async def _request(self, sort, draw, body, right):
        leave_at = draw.uniform(0, 0.1) if draw.random() < 0.04 else None
        leave_after = draw.randint(1, 20) if draw.random() < 0.06 else None
        answer = blank(body)

        async def send(url):
            async with asyncio.timeout(leave_at):
                await stream(self._http, url, body, answer, leave_after)

        end, why = await self._attempt(draw, send)
        if end == "right" and leave_after and answer.tokens is None:
            end = "aborted"
        if not (answer == right if end == "right" else answer.could_become(right)):
            end, why = "wrong", f"it is not {right}"
        self.outcomes[answer.outcome] += end == "right"
        self._count(sort, end, f"{why}, with {answer}, for {body}")
        return end

    async def _hostile_request(self, draw, case):
        replies = []

        async def send(url):
            replies.append(await reply_to(self._http, url, case.post))

        end, why = await self._attempt(draw, send)
        if replies == [case.right]:
            self.hostile_kinds.add(case.name)
            end = "right" if case.right[0] == 200 else "right 4xx"
        elif replies:
            end, why = "wrong", f"{replies[0]!s:.500} is not {case.right!s:.500}"
        self._count("hostile", end, f"{why}, for {case.name!r}")

    async def _attempt(self, draw, send):
        """How `send(url)` ends at a router that is up, and why. Its caller checks the answer."""
        router = draw.choice([each for each in self._routers if not self._strain.outages[each]])
        was_out, was_overloaded = self._strain.outages[router].watch(), self._strain.overload.watch()
        try:
            async with asyncio.timeout(HANG_SECONDS) as hang:
                await send(router.url)
        except Refused as error:
            end, why = "refused" if was_overloaded() else "failed", repr(error)
        except (Failed, aiohttp.ClientError) as error:
            end, why = "lost with its router" if was_out() else "failed", repr(error)
        except TimeoutError:
            end, why = "hung" if hang.expired() else "aborted", "time ran out"
        else:
            end, why = "right", ""
        self.outside_overload += not was_overloaded()
        return end, f"at {router.name}, {time.strftime('%X')}: {why}"

    def _count(self, sort, end, why):
        self.ends[sort][end] += 1
        if end in BAD_ENDS:
            self.faults.append(f"{end} {why}")
            print(self.faults[-1], file=sys.stderr)
