"""The ticket that prefill gives decode. It passes through clients' hands, so it is signed."""

import base64
import hashlib
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
import numpy as np
import torch
from msgspec import Meta, Struct

from pdmesh import Manifest, ProtocolError, Unauthorized
from pdmesh.address import Address
from pdmesh.control.keys import Keys

FIELD = "pdmesh_ticket"  # of kv_transfer_params
MAX_CHARACTERS = 1 << 16
Hex = Annotated[str, Meta(pattern="^[0-9a-f]{1,64}$")]


class SignedAddresses(Struct, frozen=True, kw_only=True):
    """A message that tells decode which workers to dial. Its kind is signed with it."""

    NOUN: ClassVar[str]
    version: Literal[1] = 1
    addresses: Annotated[tuple[str, ...], Meta(min_length=1, max_length=256)]  # in rank order

    def seal(self, keys: Keys) -> str:
        """Sign it and encode it as text, which no router's re-encoding can change."""
        body = base64.urlsafe_b64encode(msgspec.json.encode(self))
        return f"{body.decode()}.{keys.sign(f'vllm {self.NOUN}', body)}"

    @classmethod
    def unseal(cls, sealed: object, keys: Keys) -> Self:
        """Raises ProtocolError or Unauthorized, whose messages repeat nothing of the client's."""
        noun = cls.NOUN
        if not (isinstance(sealed, str) and sealed.isascii() and len(sealed) <= MAX_CHARACTERS):
            raise ProtocolError(f"kv_transfer_params has no {noun}: does prefill run PdmeshConnector?")
        body, _, signature = sealed.partition(".")
        if not keys.verify(f"vllm {noun}", body.encode(), signature):
            raise Unauthorized(f"the {noun}'s signature is wrong: do both servers have the same secret?")
        try:
            message = msgspec.json.decode(base64.urlsafe_b64decode(body), type=cls)
            addresses = [Address.parse(address) for address in message.addresses]
        except (ValueError, msgspec.DecodeError, RecursionError):
            raise ProtocolError(f"the {noun} is malformed, or of a later version") from None
        if not all(keys.may_dial(address) for address in addresses):
            raise Unauthorized(f"the {noun} names another host, and this server has no secret")
        return message


class SealedTicket(SignedAddresses, frozen=True, kw_only=True):
    """A ticket: where prefill's workers are, and which prompt's KV they offer."""

    NOUN: ClassVar[str] = "ticket"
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

    def is_for(self, request: Any) -> bool:
        """Whether it is for this request's prompt, or is a prefix's ticket for the start of that."""
        return self.prompt == prompt_hash(request) or self.prompt == prompt_hash(request, self.tokens)


def parameter(request: Any, name: str) -> Any:
    """A field of a request's `kv_transfer_params`, or None."""
    params = request.kv_transfer_params
    return params.get(name) if isinstance(params, dict) else None


def prompt_hash(request: Any, prefix: int | None = None) -> str:
    """Hash everything in one of vLLM's requests that decides the prompt's KV, or who may reuse it.

    With `prefix`, it covers only so many tokens, and differs from the hash of any whole prompt.
    """
    lora = request.lora_request
    media = [
        (each.identifier, each.mm_position.offset, each.mm_position.length) for each in request.mm_features
    ]
    context = (
        request.num_prompt_tokens if prefix is None else f"first {prefix}",
        request.cache_salt,
        lora and (lora.lora_name, lora.lora_path),
        [item for item in media if prefix is None or item[1] < prefix],
        request.prompt_is_token_ids and list(request.prompt_is_token_ids[:prefix]),
        request.prompt_token_ids is None,
    )
    digest = hashlib.sha256(ascii(context).encode())
    if request.prompt_token_ids is not None:
        digest.update(np.asarray(request.prompt_token_ids[:prefix], dtype="<i8").data)
    if request.prompt_embeds is not None:
        embeds = request.prompt_embeds[:prefix]
        digest.update(embeds.detach().cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
