"""OpenAI's reply bodies and stream events, built from chunks."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, ClassVar

from pdmesh.http.json_text import GrowingJson
from pdmesh.mesh.protocol.messages import Chunk, Logprob
from pdmesh.mesh.protocol.validation import invalid
from pdmesh.request import FinishReason, Sampling

Json = dict[str, Any]

MIN_LOGPROB = -9999.0  # JSON has no -inf
# The limits of a reply that is not streamed.
MAX_REPLY_BYTES = 256 << 20
MAX_REPLY_LOGPROBS = 3_000_000  # of tokens and of their alternatives


def check_reply_size(sampling: Sampling, prompts: int, max_length: int) -> None:
    """Refuse a reply that is sure to pass the limit. `max_tokens` alone does not say how long it will be."""
    if sampling.logprobs is not None:
        may_stop = sampling.stop or sampling.stop_token_ids or not sampling.ignore_eos
        tokens = max(sampling.min_tokens, 0 if may_stop else sampling.max_tokens or 0)
        if (sampling.max_tokens or tokens) < max_length:  # or else it gets context_length_exceeded
            _check_logprobs(prompts * sampling.n * tokens * (1 + sampling.logprobs))


def _check_logprobs(count: int) -> None:
    if count > MAX_REPLY_LOGPROBS:
        raise invalid("stream", f"a reply of over {MAX_REPLY_LOGPROBS:,} logprobs must be streamed")


@dataclass(slots=True)
class _Content:
    """What a choice says: plain values in an event, and GrowingJson in a whole reply."""

    text: Any
    token_ids: Any
    logprobs: Any  # a list for each field
    finish_reason: FinishReason | None = None

    @classmethod
    def growing(cls) -> "_Content":
        return cls(GrowingJson(""), GrowingJson([]), defaultdict(lambda: GrowingJson([])))


class ApiReply(ABC):
    """The reply to one request, as events or whole."""

    prefix: ClassVar[str]
    whole_object: ClassVar[str]
    event_object: ClassVar[str]

    def __init__(self, model: str, request_id: str, prompts: list[GrowingJson] | None) -> None:
        """Given the `prompts`, one for each choice, the reply also has the token ids."""
        self._head = {"id": f"{self.prefix}-{request_id}", "created": int(time.time()), "model": model}
        self.nbytes = 0  # collected
        self._prompts = prompts
        self._collected: dict[int, _Content] = defaultdict(_Content.growing)
        self._logprob_count = 0
        self._started: set[int] = set()
        self._offsets: dict[int, int] = defaultdict(int)

    def events(self, chunk: Chunk, include_usage: bool) -> list[Json]:
        index = chunk.index
        logprobs = self._logprobs(index, chunk.logprobs) if chunk.logprobs else None
        content = _Content(chunk.text, chunk.token_ids, logprobs, chunk.finish_reason)
        event = self._body(self.event_object, [self._choice(index, content, whole=False)])
        if not chunk.usage:
            return [event]
        event["handoff"] = chunk.handoff
        return [event, {**event, "choices": [], "usage": _usage(chunk)}] if include_usage else [event]

    def collect(self, batch: list[Chunk]) -> None:
        """Keep a batch for `whole`, as the JSON that it will be there. Raises InvalidRequest at a limit."""
        for chunk in batch:
            content = self._collected[chunk.index]
            content.finish_reason = chunk.finish_reason
            self.nbytes += content.text.extend(chunk.text)
            if self._prompts:
                self.nbytes += content.token_ids.extend(chunk.token_ids)
            if chunk.logprobs:
                self._logprob_count += sum(1 + len(token.top) for token in chunk.logprobs)
                for name, items in self._logprobs(chunk.index, chunk.logprobs).items():
                    self.nbytes += content.logprobs[name].extend(items)
        _check_logprobs(self._logprob_count)
        if self.nbytes > MAX_REPLY_BYTES:
            raise invalid("stream", f"a reply of over {MAX_REPLY_BYTES >> 20} MiB must be streamed")

    def whole(self, last: Chunk) -> Json:
        """The body of all that was collected, for `send_json`."""
        choices = [self._choice(*each, whole=True) for each in sorted(self._collected.items())]
        return {**self._body(self.whole_object, choices), "usage": _usage(last), "handoff": last.handoff}

    def _body(self, kind: str, choices: list[Json]) -> Json:
        return {**self._head, "object": kind, "choices": choices}

    def _choice(self, index: int, content: _Content, whole: bool) -> Json:
        choice = {
            "index": index,
            **self._text(index, content.text, whole),
            "logprobs": content.logprobs or None,
            "finish_reason": content.finish_reason,
        }
        if self._prompts:
            choice["token_ids"] = content.token_ids
            if index not in self._started:
                choice["prompt_token_ids"] = self._prompts[index]
        self._started.add(index)
        return choice

    @abstractmethod
    def _text(self, index: int, text: object, whole: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, tokens: list[Logprob]) -> Json: ...


class CompletionReply(ApiReply):
    """A reply of `/v1/completions`."""

    prefix = "cmpl"
    whole_object = event_object = "text_completion"

    def _text(self, index: int, text: object, whole: bool) -> Json:
        return {"text": text}

    def _logprobs(self, index: int, tokens: list[Logprob]) -> Json:
        offsets, tops = [], []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token.text)
            top: dict[str, float] = {}
            for each in (*token.top, token):  # where two tokens read alike, the likelier stands
                top.setdefault(each.text, _finite(each))
            tops.append(top)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [_finite(token) for token in tokens],
            "top_logprobs": tops,
            "text_offset": offsets,
        }


class ChatReply(ApiReply):
    """A reply of `/v1/chat/completions`."""

    prefix = "chatcmpl"
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def _body(self, kind: str, choices: list[Json]) -> Json:
        body = super()._body(kind, choices)
        if self._prompts:  # a chat has one prompt, so vLLM puts it beside the choices
            for choice in choices:
                if "prompt_token_ids" in choice:
                    body["prompt_token_ids"] = choice.pop("prompt_token_ids")
        return body

    def _text(self, index: int, text: object, whole: bool) -> Json:
        role = {} if index in self._started else {"role": "assistant"}
        return {"message" if whole else "delta": {**role, "content": text}}

    def _logprobs(self, index: int, tokens: list[Logprob]) -> Json:
        return {"content": [{**_entry(t), "top_logprobs": [_entry(each) for each in t.top]} for t in tokens]}


def _entry(token: Logprob) -> Json:
    whole = "\ufffd" not in token.text  # else the token is part of a character, and its text hides its bytes
    return {
        "token": token.text,
        "logprob": _finite(token),
        "bytes": list(token.text.encode()) if whole else None,
    }


def _finite(token: Logprob) -> float:
    return max(MIN_LOGPROB, token.logprob)


def _usage(last: Chunk) -> Json:
    assert last.usage
    prompt, completion = last.usage.prompt_tokens, last.usage.completion_tokens
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": last.usage.cached_tokens},
    }
