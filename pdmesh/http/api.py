"""OpenAI's routes, and vLLM's two for tokens."""

import asyncio
import functools
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

import msgspec
from aiohttp import web
from msgspec.structs import replace

from pdmesh.errors import Error, InvalidRequest, NotFound
from pdmesh.http.bodies import json_response, read_object, send_stream
from pdmesh.http.context import request_id, with_context
from pdmesh.http.errors import ErrorResponse
from pdmesh.http.kv_transfer_params import KVTransferParams
from pdmesh.http.prompts import serve_all
from pdmesh.http.replies import ApiReply, ChatReply, CompletionReply
from pdmesh.http.requests import (
    ApiRequest,
    Body,
    optional,
    parse_request,
    read_messages,
    required,
    without_nulls,
)
from pdmesh.http.unsupported import check_supported
from pdmesh.mesh.node.service import NodeService
from pdmesh.mesh.protocol.http import ModelCard
from pdmesh.mesh.protocol.messages import Chunk, Generate, Model
from pdmesh.mesh.protocol.validation import checked, make_request
from pdmesh.mesh.service import Service
from pdmesh.request import TokenId
from pdmesh.text.tokenizer import Tokenizer, tokenize

CHAT_PATH = "/v1/chat/completions"
INLINE_CHUNKS = 1024  # a longer reply is put together on a thread, or its logprobs would hold up streams


class OpenAIRoutes:
    """The handlers of the OpenAI routes, `/tokenize` and `/detokenize`, over a node or a router."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._started = int(time.time())

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._model),
            web.post("/v1/completions", self._complete),
            web.post(CHAT_PATH, self._complete),
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
        ]

    async def _models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": list(map(self._card, self._service.models()))})

    async def _model(self, request: web.Request) -> web.Response:
        return json_response(self._card(await self._resolve_model(request.match_info["name"])))

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        service = self._service
        with service.metrics.counting_errors():  # `serve` counts those that come later
            body = without_nulls(await read_object(request))
            transfer = KVTransferParams(
                body if isinstance(service, NodeService) else {}
            )  # a router chooses its own pairs
            try:
                parsed, reply = await self._prepare(request, body, transfer)
            except Error:
                if transfer.ticket:  # or the prefill node would hold the blocks until the lease lapsed
                    service.decline(transfer.ticket)
                raise
        requests = parsed.requests
        batches = service.serve(requests[0]) if len(requests) == 1 else serve_all(service, requests)
        async with aclosing(batches):
            if parsed.stream:
                events = _events(batches, reply, parsed.include_usage)
                return await send_stream(request, "text/event-stream", events)
            chunks = [chunk async for batch in batches for chunk in batch]
        is_short = len(chunks) <= INLINE_CHUNKS
        whole = reply.whole(chunks) if is_short else await asyncio.to_thread(reply.whole, chunks)
        return json_response(
            transfer.prefill_reply(whole, chunks[-1].ticket) if transfer.is_prefill else whole
        )

    async def _prepare(
        self, request: web.Request, body: Body, transfer: KVTransferParams
    ) -> tuple[ApiRequest, ApiReply]:
        chat = request.path == CHAT_PATH
        parsed = parse_request(body, chat=chat)
        model = await self._resolve_model(optional(body, "model", str, ""))
        requests = [replace(with_context(each, request), model=model.name) for each in parsed.requests]
        requests = transfer.apply(requests)
        prompts = []
        if parsed.return_token_ids or not parsed.add_special_tokens:
            for number, each in enumerate(requests):
                tokens = await self._tokens(each, model, parsed.add_special_tokens)
                requests[number] = replace(each, prompt=tokens, messages=None)
                prompts += [tokens] * each.sampling.n
        reply_class = ChatReply if chat else CompletionReply
        reply = reply_class(model.name, request_id(request), prompts if parsed.return_token_ids else None)
        return parsed._replace(requests=requests), reply

    async def _tokenize(self, request: web.Request) -> web.Response:
        body, model = await self._read(request)
        chat = "messages" in body
        check_supported(body, chat=chat)
        if chat:
            generation = make_request(None, read_messages(body["messages"]), {})
        else:
            generation = Generate(checked("prompt", required(body, "prompt"), str))
        with_texts = optional(body, "return_token_strs", bool)
        tokens = await self._tokens(
            generation, model, chat or optional(body, "add_special_tokens", bool, True)
        )
        texts = None
        if with_texts:
            text_of = functools.cache((await self._tokenizer()).token_text)
            texts = await asyncio.to_thread(lambda: [text_of(token) for token in tokens])
        return json_response(
            {"count": len(tokens), "max_model_len": model.max_length, "tokens": tokens, "token_strs": texts}
        )

    async def _detokenize(self, request: web.Request) -> web.Response:
        body, _ = await self._read(request)
        tokens = checked("tokens", required(body, "tokens"), list[TokenId])
        tokenizer = await self._tokenizer()
        return json_response({"prompt": await asyncio.to_thread(tokenizer.decode, tokens, special=True)})

    async def _read(self, request: web.Request) -> tuple[Body, Model]:
        body = without_nulls(await read_object(request))
        return body, await self._resolve_model(optional(body, "model", str, ""))

    async def _tokens(self, generation: Generate, model: Model, special: bool) -> list[int]:
        tokenizer = await self._tokenizer()
        return await tokenize(
            tokenizer, generation.prompt, generation.messages, model.max_length, special=special
        )

    async def _tokenizer(self) -> Tokenizer:
        if len(self._service.models()) > 1:
            raise InvalidRequest("this router has several models, so ask one of its nodes for token ids")
        return await self._service.tokenizer()

    async def _resolve_model(self, name: str) -> Model:
        service = self._service
        if not service.models():
            await service.wait_ready()
        models = service.models()
        for model in sorted(models, key=lambda model: model.name != name):
            if _answers_to(model, name):
                return model
        served = ", ".join(repr(model.name) for model in models)
        raise NotFound(f"the model {name[:256]!r} is not served here, only {served}")

    def _card(self, model: Model) -> ModelCard:
        return ModelCard(
            id=model.name,
            object="model",
            created=self._started,
            owned_by="pdmesh",
            max_model_len=model.max_length,
            has_chat_template=model.chat,
        )


def _answers_to(model: Model, name: str) -> bool:
    """Whether a request for `name` means this model: its name, none, or the last part of its folder."""
    if name in ("", model.name) or model.name == "sim":  # the sim engine stands in for any model
        return True
    if name != os.path.basename(model.name.rstrip("/")):
        return False
    is_like_a_hub_name = model.name.count("/") == 1 and not model.name.startswith(("/", ".", "~"))
    return not is_like_a_hub_name or os.path.isdir(model.name)


async def _events(
    batches: AsyncIterator[list[Chunk]], reply: ApiReply, include_usage: bool
) -> AsyncGenerator[bytes, None]:
    """Encode batches as server-sent events.

    A failure before the first token is raised, and so gets its own status. A later one becomes an event.
    """
    begun = False
    try:
        async for batch in batches:
            events = b"".join(_event(each) for chunk in batch for each in reply.events(chunk, include_usage))
            begun = True
            yield events
    except Exception as error:
        if not begun:
            raise
        yield _event(ErrorResponse.of(error).body())
    yield b"data: [DONE]\n\n"


def _event(body: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)
