"""The costliest requests that a client can send, and what a reply to one must have in it."""

import json
import zlib
from collections import defaultdict
from typing import NamedTuple

from tests.heavy_requests import KINDS, Post

MOST_TIMES_USUAL = 3  # benchmarks/limits.py sends each kind at its limit


class Refused(Exception):
    """A 429."""


class Failed(Exception):
    """A 5xx, or a stream that broke off."""


class Hostile(NamedTuple):
    name: str
    post: Post
    right: tuple[int, object]  # see `reply_to`


async def hostile_cases(draw, http, url):
    """One request of each kind, with the reply of the undisturbed node at `url`."""
    cases = []
    for name, kind in KINDS.items():
        # Over the usual number of tokens, a prompt alone would take most of scheduler.max_wait_seconds.
        most_times = 1 if kind.unit in ("tokens", "messages") else MOST_TIMES_USUAL
        post = kind.make(int(kind.usual * draw.uniform(1, most_times)))
        if kind.status == 200:
            post = _seeded(post)
        right = await reply_to(http, url, post)
        assert right[0] == kind.status, (name, right)
        cases.append(Hostile(name, post, right))
    return cases


def _seeded(post):
    if post.encoding:
        return post._replace(data=zlib.compress(b'{"seed":1,' + zlib.decompress(post.data)[1:], 1))
    return post._replace(data=b'{"seed":1,' + post.data[1:])


async def reply_to(http, url, post):
    """The status, with all of the body that does not depend on which nodes answered."""
    async with post.open(http, url) as response:
        text = await response.text()
    if response.status == 429:
        raise Refused(text)
    if response.status >= 500:
        raise Failed(f"{response.status} {text}")
    if not response.ok:
        return response.status, json.loads(text)["error"]["code"]
    if response.content_type == "text/event-stream":
        return response.status, _streamed(text)
    body = json.loads(text)
    return response.status, body.get("choices", body)


def _streamed(text):
    """Each choice's characters, logprobs and end, however they were cut into events."""
    *events, last = (line.removeprefix("data: ") for line in text.split("\n") if line)
    if last != "[DONE]":
        raise Failed("the stream ended without [DONE]")
    parts = defaultdict(list)
    for event in map(json.loads, events):
        if "error" in event:
            raise Failed(event["error"]["message"])
        for choice in event["choices"]:
            parts[choice["index"], "text"] += choice["delta"].get("content") or ""
            parts[choice["index"], "logprobs"] += (choice["logprobs"] or {}).get("content", [])
            parts[choice["index"], "end"] += filter(None, [choice["finish_reason"]])
    return parts
