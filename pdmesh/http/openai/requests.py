"""Parsers of OpenAI's request bodies. Unknown fields and nulls are ignored: routers add their own."""

from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec.structs import replace

from pdmesh.http.openai.unsupported import check_supported
from pdmesh.mesh.protocol.messages import MAX_MESSAGES, Generate, Prompt
from pdmesh.mesh.protocol.validation import OPTIONS, checked, invalid, make_request

Body = dict[str, Any]
Messages = Annotated[list[dict[str, Any]], msgspec.Meta(max_length=MAX_MESSAGES)]

COMPLETION_TOKENS = 16  # OpenAI's default for max_tokens; a chat has none
MAX_CHOICES = 2048  # prompts times n
MAX_MODEL_NAME = 8192  # characters: longer than any that is served
CHARACTER_BYTES, TOKEN_BYTES, MESSAGE_BYTES = 12, 48, 320
TEXT_PARTS = (None, "text", "input_text", "output_text")


class ApiRequest(NamedTuple):
    """A parsed completion or chat request."""

    requests: list[Generate]  # one for each prompt
    model: str
    stream: bool
    include_usage: bool
    return_token_ids: bool
    add_special_tokens: bool  # whether a text gets the tokens that start a prompt


class TokenizeRequest(NamedTuple):
    """A parsed request to `/tokenize`."""

    request: Generate
    model: str
    return_token_strs: bool
    add_special_tokens: bool


def without_nulls(body: Body) -> Body:
    return {name: value for name, value in body.items() if value is not None}


def optional(body: Body, name: str, kind: Any, default: object = None) -> Any:
    return default if body.get(name) is None else checked(name, body[name], kind)


def required(body: Body, name: str) -> Any:
    if name not in body:
        raise invalid(name, f"{name} is required", "missing_required_parameter")
    return body[name]


def parse_request(body: Body, *, chat: bool) -> ApiRequest:
    """Parse a completion or chat body, from which nulls have been removed."""
    check_supported(body, chat=chat)
    options = {name: body[name] for name in OPTIONS if name in body}
    if "max_completion_tokens" in body:
        options["max_tokens"] = optional(body, "max_completion_tokens", OPTIONS["max_tokens"])
    if chat:
        wanted, top = optional(body, "logprobs", bool), optional(body, "top_logprobs", OPTIONS["logprobs"])
        if top and not wanted:
            raise invalid("top_logprobs", "top_logprobs needs logprobs to be true")
        options["logprobs"] = (top or 0) if wanted else None
        requests = [make_request(None, read_messages(required(body, "messages")), options)]
    else:
        requests = _prompts(required(body, "prompt"), {"max_tokens": COMPLETION_TOKENS, **options})
    return ApiRequest(
        requests,
        stream=optional(body, "stream", bool, False),
        include_usage=optional(optional(body, "stream_options", dict, {}), "include_usage", bool, False),
        return_token_ids=optional(body, "return_token_ids", bool, False),
        add_special_tokens=chat or optional(body, "add_special_tokens", bool, True),
        model=model_of(body),
    )


def parse_tokenize(body: Body) -> TokenizeRequest:
    """Parse a body of `/tokenize`, from which nulls have been removed."""
    chat = "messages" in body
    check_supported(body, chat=chat)
    if chat:
        request = make_request(None, read_messages(body["messages"]), {})
    else:
        request = Generate(checked("prompt", required(body, "prompt"), str))
    return TokenizeRequest(
        request,
        model_of(body),
        return_token_strs=optional(body, "return_token_strs", bool, False),
        add_special_tokens=chat or optional(body, "add_special_tokens", bool, True),
    )


def model_of(body: Body) -> str:
    return str(optional(body, "model", str, ""))[:MAX_MODEL_NAME]


def prompt_bytes(request: Generate) -> int:
    """About how much memory a prompt takes while it is served, with its ids and its blocks' hashes."""
    if request.messages:
        characters = sum(len(text) for message in request.messages for text in message.values())
        return CHARACTER_BYTES * characters + MESSAGE_BYTES * len(request.messages)
    return len(request.prompt) * (CHARACTER_BYTES if isinstance(request.prompt, str) else TOKEN_BYTES)


def read_messages(messages: object) -> list[dict[str, object]]:
    turns = []
    for number, message in enumerate(checked("messages", messages, Messages)):
        for key in ("tool_calls", "function_call", "audio"):
            if message.get(key):
                raise invalid(
                    "messages", f"messages[{number}].{key} is not supported", "unsupported_parameter"
                )
        turn = {key: message[key] for key in ("role", "content", "name") if message.get(key) is not None}
        if isinstance(parts := turn.get("content"), list):
            turn["content"] = "\n".join(_text_of(part, number) for part in parts)
        turns.append(turn)
    return turns


def _text_of(part: object, number: int) -> str:
    text = part.get("text") if isinstance(part, dict) and part.get("type") in TEXT_PARTS else part
    if not isinstance(text, str):
        raise invalid("messages", f"messages[{number}].content has a part that is not text")
    return text


def _prompts(prompt: Any, options: Body) -> list[Generate]:
    is_list = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if is_list else [prompt]
    first = make_request(prompts[0], None, options)
    if (choices := len(prompts) * first.sampling.n) > MAX_CHOICES:
        raise invalid("prompt", f"the prompts times n make {choices} choices, and the limit is {MAX_CHOICES}")
    return [first, *(replace(first, prompt=checked("prompt", each, Prompt)) for each in prompts[1:])]
