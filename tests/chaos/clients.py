"""Requests whose right answers are known, and clients that check every piece of what they get."""

import asyncio
import json
import string
from collections import Counter
from dataclasses import dataclass, field

import aiohttp

HANG_SECONDS = 60


@dataclass
class Answer:
    texts: list[str]
    reasons: list[str | None]
    tokens: tuple[int, int] | None = None  # of the prompt and the completion; None until the stream has ended
    outcome: str | None = field(default=None, compare=False)

    def could_become(self, right):
        return all(map(str.startswith, right.texts, self.texts))


class Failed(Exception):
    pass


def bodies(draw, count):
    """Prompts share prefixes of any length, so hits, peer fetches and partial reads all happen."""

    def text(length):
        return "".join(draw.choices(string.ascii_lowercase + " ", k=length))

    stems = [text(200) for _ in range(12)]
    for _ in range(count):
        yield {
            "prompt": draw.choice(stems)[: draw.randint(0, 200)] + text(draw.randint(1, 120)),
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
    """`ends` counts how requests ended, and `faults` describes each end that must not happen."""

    def __init__(self, http, routers, outages):
        self.ends, self.outcomes, self.faults = Counter(), Counter(), []
        self._http, self._routers, self._outages = http, routers, outages

    async def run(self, draw, cases, enough):
        while not enough():
            body, right = draw.choice(cases)
            router = draw.choice([each for each in self._routers if self._outages[each] % 2 == 0])
            leave_at = draw.uniform(0, 0.1) if draw.random() < 0.04 else None
            leave_after = draw.randint(1, 20) if draw.random() < 0.06 else None
            end, why = await self._request(router, body, right, leave_at, leave_after)
            self.ends[end] += 1
            if end in ("wrong", "hung", "failed"):
                self.faults.append(f"{end} at {router.name}: {why}, for {body}")

    async def _request(self, router, body, right, leave_at, leave_after):
        answer, outages, end, why = blank(body), self._outages[router], "right", None
        try:
            async with asyncio.timeout(leave_at or HANG_SECONDS):
                await stream(self._http, router.url, body, answer, leave_after)
            if leave_after and answer.tokens is None:
                end = "aborted"
        except (Failed, aiohttp.ClientError) as error:
            end, why = "failed" if self._outages[router] == outages else "lost with its router", repr(error)
        except TimeoutError:
            end, why = "aborted" if leave_at else "hung", answer
        if not (answer == right if end == "right" else answer.could_become(right)):
            return "wrong", f"{answer} is not {right}"
        self.outcomes[answer.outcome] += end == "right"
        return end, why
