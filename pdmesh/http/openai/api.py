"""OpenAI's routes, and vLLM's two for tokens."""

import functools
import os
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import TypeVar

import msgspec
from aiohttp import web
from msgspec.structs import replace

from pdmesh.errors import Error, InvalidRequest, NotFound
from pdmesh.http import relay
from pdmesh.http.bodies import (
    CLAIM,
    MAX_BODY_BYTES,
    json_response,
    parse_body,
    read_body,
    send_json,
    send_stream,
)
from pdmesh.http.context import request_id, with_context
from pdmesh.http.errors import ErrorResponse
from pdmesh.http.json_text import SLICE_BYTES, GrowingJson
from pdmesh.http.openai.kv_transfer_params import KVTransferParams
from pdmesh.http.openai.prompts import serve_all
from pdmesh.http.openai.replies import ApiReply, ChatReply, CompletionReply, check_reply_size
from pdmesh.http.openai.requests import (
    ApiRequest,
    Body,
    model_of,
    parse_request,
    parse_tokenize,
    prompt_bytes,
    required,
    without_nulls,
)
from pdmesh.mesh.member.service import MemberService
from pdmesh.mesh.node.service import NodeService
from pdmesh.mesh.protocol.http import ModelCard
from pdmesh.mesh.protocol.messages import Chunk, Generate, Model
from pdmesh.mesh.protocol.relay import PATHS, Relay
from pdmesh.mesh.protocol.validation import checked
from pdmesh.mesh.service import Service
from pdmesh.pacing import Pacer
from pdmesh.request import TokenId
from pdmesh.text.tokenizer import Tokenizer, detokenize, tokenize

T = TypeVar("T")

CHAT_PATH = "/v1/chat/completions"
OWN_PATHS = ("/v1/completions", CHAT_PATH, "/tokenize", "/detokenize")
MAX_TOKENIZED = 2_000_000  # tokens, unless the model takes more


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
            *(
                web.post(path, functools.partial(relay.handle, self._service))
                for path in PATHS
                if path not in OWN_PATHS
            ),
        ]

    async def _models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": list(map(self._card, self._service.models()))})

    async def _model(self, request: web.Request) -> web.Response:
        return json_response(self._card(await self._resolve_model(request.match_info["name"])))

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        service = self._service
        with service.metrics.counting_errors():  # `serve` counts those that come later
            accepted = await self._accept(request)
        if isinstance(accepted, Relay):
            return await relay.respond(service, request, accepted)
        parsed, reply, transfer = accepted
        requests = parsed.requests
        batches = service.serve(requests[0]) if len(requests) == 1 else serve_all(service, requests)
        async with aclosing(batches):
            if parsed.stream:
                events = _events(batches, reply, parsed.include_usage)
                return await send_stream(request, "text/event-stream", events)
            claim = request[CLAIM]
            prompts_bytes = claim.nbytes
            async for batch in batches:
                reply.collect(batch)
                claim.resize(prompts_bytes + reply.nbytes)
        last = batch[-1]
        whole = reply.whole(last)
        if transfer.is_prefill:
            whole = transfer.prefill_reply(whole, last.ticket)
        return await send_json(request, whole)

    async def _accept(self, request: web.Request) -> tuple[ApiRequest, ApiReply, KVTransferParams] | Relay:
        transfer = KVTransferParams({})

        def parse(body: Body) -> ApiRequest:
            nonlocal transfer
            body = without_nulls(body)
            if isinstance(self._service, NodeService):  # a router chooses its own pairs
                transfer = KVTransferParams(body)
            return parse_request(body, chat=request.path == CHAT_PATH)

        try:
            parsed = await self._read(request, parse)
            if isinstance(parsed, Relay):
                return parsed
            return *await self._prepare(request, parsed, transfer), transfer
        except Error:
            if transfer.ticket:  # or the prefill node would hold the blocks until the lease lapsed
                self._service.decline(transfer.ticket)
            raise

    async def _prepare(
        self, request: web.Request, parsed: ApiRequest, transfer: KVTransferParams
    ) -> tuple[ApiRequest, ApiReply]:
        request[CLAIM].resize(sum(map(prompt_bytes, parsed.requests)))
        model = await self._resolve_model(parsed.model)
        if not (parsed.stream or transfer.is_prefill):
            check_reply_size(parsed.requests[0].sampling, len(parsed.requests), model.max_length)
        requests = [replace(with_context(each, request), model=model.name) for each in parsed.requests]
        requests = transfer.apply(requests)
        prompts: list[GrowingJson] = []
        if parsed.return_token_ids or not parsed.add_special_tokens:
            pacer = Pacer()
            for number, each in enumerate(requests):
                tokens = await self._tokens(each, model.max_length, parsed.add_special_tokens)
                requests[number] = replace(each, prompt=tokens, messages=None)
                if parsed.return_token_ids:
                    prompts += [await GrowingJson.of(tokens, pacer)] * each.sampling.n
        reply_class = ChatReply if request.path == CHAT_PATH else CompletionReply
        return parsed._replace(requests=requests), reply_class(model.name, request_id(request), prompts)

    async def _tokenize(self, request: web.Request) -> web.StreamResponse:
        parsed = await self._read(request, lambda body: parse_tokenize(without_nulls(body)))
        if isinstance(parsed, Relay):
            return await relay.respond(self._service, request, parsed)
        request[CLAIM].resize(prompt_bytes(parsed.request))
        model = await self._resolve_model(parsed.model)
        limit = max(MAX_TOKENIZED, model.max_length)
        tokens = await self._tokens(parsed.request, limit, parsed.add_special_tokens)
        pacer = Pacer()
        ids = await GrowingJson.of(tokens, pacer)
        texts = None
        if parsed.return_token_strs:
            text_of = functools.cache((await self._tokenizer()).token_text)
            texts = await GrowingJson.of(map(text_of, tokens), pacer)
        return await send_json(
            request,
            {"count": len(tokens), "max_model_len": model.max_length, "tokens": ids, "token_strs": texts},
        )

    async def _detokenize(self, request: web.Request) -> web.StreamResponse:
        def parse(body: Body) -> tuple[str, list[int]]:
            return model_of(body), checked("tokens", required(without_nulls(body), "tokens"), list[TokenId])

        parsed = await self._read(request, parse)
        if isinstance(parsed, Relay):
            return await relay.respond(self._service, request, parsed)
        name, tokens = parsed
        claim = request[CLAIM]
        claim.resize(prompt_bytes(Generate(tokens)))
        await self._resolve_model(name)
        text = await detokenize(await self._tokenizer(), tokens, MAX_BODY_BYTES)
        claim.resize(claim.nbytes + 2 * sys.getsizeof(text))  # and once more as JSON
        return await send_json(request, {"prompt": await GrowingJson.of_text(text, Pacer())})

    async def _read(self, request: web.Request, parse: Callable[[Body], T]) -> T | Relay:
        """What `parse` makes of the body, unless its model is served by vLLM or SGLang."""
        service = self._service
        pieces = await read_body(request)
        if not (service.models() or isinstance(service, MemberService)):
            await service.wait_ready()  # until then, a router cannot tell which kind of body is right

        def parse_or_relay(body: Body) -> T | Relay:
            name = body.get("model")
            relays = service.relays(name if isinstance(name, str) else None)
            return relay.as_relayed(request, body) if relays else parse(body)

        return await parse_body(request, pieces, parse_or_relay)

    async def _tokens(self, generation: Generate, max_length: int, special: bool) -> list[int]:
        tokenizer = await self._tokenizer()
        return await tokenize(tokenizer, generation.prompt, generation.messages, max_length, special=special)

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
            events = bytearray()
            for chunk in batch:
                events += b"".join(map(_event, reply.events(chunk, include_usage)))
                if len(events) >= SLICE_BYTES or chunk is batch[-1]:  # each may repeat a long prompt's ids
                    begun = True
                    yield bytes(events)
                    events.clear()
    except Exception as error:
        if not begun:
            raise
        yield _event(ErrorResponse.of(error).body())
    yield b"data: [DONE]\n\n"


def _event(body: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body, enc_hook=GrowingJson.raw)
