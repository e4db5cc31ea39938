"""A prompt's token ids, by the server that would compute it."""

from msgspec import Struct

from pdmesh.mesh.upstream.server.body import ClientBody
from pdmesh.mesh.upstream.server.client import UpstreamServer
from pdmesh.request import TokenId

# Of a request, what decides its prompt's tokens.
PROMPT_FIELDS = (
    "model",
    "prompt",
    "messages",
    "tools",
    "tool_choice",
    "documents",
    "add_special_tokens",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
    "chat_template_kwargs",
    "reasoning_effort",
)


class _Tokenized(Struct):
    tokens: list[TokenId]


async def tokens_of(server: UpstreamServer, body: ClientBody) -> list[int]:
    fields = {name: body.fields[name] for name in PROMPT_FIELDS if name in body.fields}
    return (await server.call("/tokenize", _Tokenized, fields)).tokens
