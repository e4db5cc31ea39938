"""The ticket that prefill gives decode. It passes through clients' hands, so it is signed."""

import base64
import hashlib
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np
import torch
from msgspec import Meta, Struct

from pdmesh import Manifest, ProtocolError, Unauthorized
from pdmesh.address import Address
from pdmesh.control.keys import Keys

FIELD = "pdmesh_ticket"  # of kv_transfer_params
PURPOSE = "vllm ticket"
MAX_CHARACTERS = 1 << 16
Hex = Annotated[str, Meta(pattern="^[0-9a-f]{1,64}$")]


class SealedTicket(Struct, frozen=True, kw_only=True):
    """A ticket: where prefill's workers are, and which prompt's KV they offer."""

    version: Literal[1] = 1
    addresses: Annotated[tuple[str, ...], Meta(min_length=1, max_length=256)]  # in rank order
    nonce: Hex
    prompt: Hex  # see prompt_hash
    tokens: Annotated[int, Meta(ge=1, lt=2**31)]  # how many of the prompt's are on offer
    pending: bool = False  # it was issued before its offer, which prefill's next step makes

    @property
    def key(self) -> str:
        """The offer's key. Without a secret anyone can sign, but an altered ticket finds no offer."""
        return f"{self.nonce} {self.prompt} {self.tokens}"

    @property
    def manifests(self) -> list[Manifest]:
        return [Manifest(address=address, key=self.key) for address in self.addresses]

    def seal(self, keys: Keys) -> str:
        """Sign it and encode it as text, which no router's re-encoding can change."""
        body = base64.urlsafe_b64encode(msgspec.json.encode(self))
        return f"{body.decode()}.{keys.sign(PURPOSE, body)}"

    @classmethod
    def unseal(cls, sealed: object, keys: Keys) -> Self:
        """Raises ProtocolError or Unauthorized, whose messages repeat nothing of the client's."""
        if not (isinstance(sealed, str) and sealed.isascii() and len(sealed) <= MAX_CHARACTERS):
            raise ProtocolError("kv_transfer_params has no ticket: does prefill run PdmeshConnector?")
        body, _, signature = sealed.partition(".")
        if not keys.verify(PURPOSE, body.encode(), signature):
            raise Unauthorized("the ticket's signature is wrong: do both servers have the same secret?")
        try:
            ticket = msgspec.json.decode(base64.urlsafe_b64decode(body), type=cls)
            addresses = [Address.parse(address) for address in ticket.addresses]
        except (ValueError, msgspec.DecodeError, RecursionError):
            raise ProtocolError("the ticket is malformed, or of a later version") from None
        if not all(keys.may_dial(address) for address in addresses):
            raise Unauthorized("the ticket names another host, and this server has no secret")
        return ticket


def has_flag(request: Any, flag: str) -> bool:
    """Whether a request's `kv_transfer_params` set this flag."""
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get(flag))


def prompt_hash(request: Any) -> str:
    """Hash everything in one of vLLM's requests that decides the prompt's KV, or who may reuse it."""
    lora = request.lora_request
    context = (
        request.num_prompt_tokens,
        request.cache_salt,
        lora and (lora.lora_name, lora.lora_path),
        [(item.identifier, item.mm_position.offset, item.mm_position.length) for item in request.mm_features],
        request.prompt_is_token_ids and list(request.prompt_is_token_ids),
        request.prompt_token_ids is None,
    )
    digest = hashlib.sha256(ascii(context).encode())
    if request.prompt_token_ids is not None:
        digest.update(np.asarray(request.prompt_token_ids, dtype="<i8").data)
    if request.prompt_embeds is not None:
        digest.update(request.prompt_embeds.detach().cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
