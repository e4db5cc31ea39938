"""OpenAI's reply bodies and stream events, built from chunks."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any, ClassVar

from pdmesh.mesh.protocol.messages import Chunk, Logprob

Json = dict[str, Any]

MIN_LOGPROB = -9999.0  # JSON has no -inf


class ApiReply(ABC):
    """The reply to one request, as events or whole."""

    prefix: ClassVar[str]
    whole_object: ClassVar[str]
    event_object: ClassVar[str]

    def __init__(self, model: str, request_id: str, prompts: list[list[int]] | None) -> None:
        """Given the `prompts`, one for each choice, the reply also has the token ids."""
        self._head = {"id": f"{self.prefix}-{request_id}", "created": int(time.time()), "model": model}
        self._prompts = prompts
        self._started: set[int] = set()
        self._offsets: dict[int, int] = defaultdict(int)

    def events(self, chunk: Chunk, include_usage: bool) -> list[Json]:
        event = self._body(self.event_object, [self._choice([chunk], whole=False)])
        if not chunk.usage:
            return [event]
        event["handoff"] = chunk.handoff
        return [event, {**event, "choices": [], "usage": _usage(chunk)}] if include_usage else [event]

    def whole(self, chunks: list[Chunk]) -> Json:
        choices = defaultdict(list)
        for chunk in chunks:
            choices[chunk.index].append(chunk)
        return {
            **self._body(self.whole_object, [self._choice(choices[i], whole=True) for i in sorted(choices)]),
            "usage": _usage(chunks[-1]),
            "handoff": chunks[-1].handoff,
        }

    def _body(self, kind: str, choices: list[Json]) -> Json:
        return {**self._head, "object": kind, "choices": choices}

    def _choice(self, chunks: list[Chunk], whole: bool) -> Json:
        index = chunks[0].index
        tokens = [token for chunk in chunks for token in chunk.logprobs or ()]
        choice = {
            "index": index,
            **self._text(index, "".join(chunk.text for chunk in chunks), whole),
            "logprobs": self._logprobs(index, tokens) if tokens else None,
            "finish_reason": chunks[-1].finish_reason,
        }
        if self._prompts:
            choice["token_ids"] = [id for chunk in chunks for id in chunk.token_ids]
            if index not in self._started:
                choice["prompt_token_ids"] = self._prompts[index]
        self._started.add(index)
        return choice

    @abstractmethod
    def _text(self, index: int, text: str, whole: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, tokens: list[Logprob]) -> Json: ...


class CompletionReply(ApiReply):
    """A reply of `/v1/completions`."""

    prefix = "cmpl"
    whole_object = event_object = "text_completion"

    def _text(self, index: int, text: str, whole: bool) -> Json:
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

    def _text(self, index: int, text: str, whole: bool) -> Json:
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
