"""Reading OpenAI's request bodies. Unknown fields and nulls are ignored: routers add their own."""

from typing import Annotated, Any, NamedTuple

import msgspec

from pdmesh.errors import InvalidRequest
from pdmesh.mesh.caller import OPTIONS, checked, make_request
from pdmesh.mesh.messages import MAX_MESSAGES, Generate

Turns = Annotated[list[dict[str, Any]], msgspec.Meta(max_length=MAX_MESSAGES)]

COMPLETION_TOKENS = 16  # OpenAI's default for max_tokens; a chat has none

# Options that would change the answer, with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "best_of": (1,),
    "echo": (False,),
    "functions": ([],),
    "prompt_logprobs": (),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tools": ([],),
    "use_beam_search": (False,),
}


class Call(NamedTuple):
    request: Generate
    stream: bool
    include_usage: bool


def read_call(body: dict[str, Any], *, chat: bool) -> Call:
    body = {name: value for name, value in body.items() if value is not None}
    for name, harmless in UNSUPPORTED.items():
        if name in body and body[name] not in harmless:
            raise InvalidRequest(f"{name} is not supported")
    required = "messages" if chat else "prompt"
    if required not in body:
        raise InvalidRequest(f"{required} is required")

    options = {name: body[name] for name in OPTIONS.keys() & body.keys()}
    if "max_completion_tokens" in body:
        options["max_tokens"] = _field(body, "max_completion_tokens", OPTIONS["max_tokens"])
    if chat:
        wanted, top = _field(body, "logprobs", bool), _field(body, "top_logprobs", OPTIONS["logprobs"])
        if top and not wanted:
            raise InvalidRequest("top_logprobs needs logprobs to be true")
        options["logprobs"] = (top or 0) if wanted else None
        request = make_request(None, _messages(body["messages"]), options)
    else:
        request = make_request(_prompt(body["prompt"]), None, {"max_tokens": COMPLETION_TOKENS, **options})
    stream_options = _field(body, "stream_options", dict) or {}
    return Call(
        request, bool(_field(body, "stream", bool)), bool(_field(stream_options, "include_usage", bool))
    )


def _field(body: dict[str, Any], name: str, kind: Any) -> Any:
    return None if body.get(name) is None else checked(name, body[name], kind)


def _prompt(prompt: object) -> object:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise InvalidRequest("prompt is a list of several prompts: send each as a request of its own")
        return prompt[0]
    return prompt


def _messages(messages: object) -> list[dict[str, object]]:
    turns = []
    for number, message in enumerate(checked("messages", messages, Turns)):
        turn = {key: message[key] for key in ("role", "content", "name") if message.get(key) is not None}
        if isinstance(parts := turn.get("content"), list):
            if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
                raise InvalidRequest(f"messages[{number}].content has a part that is not text")
            turn["content"] = "\n".join(part["text"] for part in parts)
        turns.append(turn)
    return turns
