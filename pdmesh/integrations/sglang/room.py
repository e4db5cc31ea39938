"""What the two legs of a request have in common: a key, a metadata row, and SGLang's states."""

import ctypes
import hashlib
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from pdmesh.connector.protocol import MAX_ATTACHMENT_BYTES
from pdmesh.errors import ConfigError, InvalidRequest, ProtocolError


class Poll(IntEnum):
    """SGLang's KVPoll. Its ranks agree on the least."""

    FAILED = 0
    BOOTSTRAPPING = 1
    WAITING_FOR_INPUT = 2
    TRANSFERRING = 3
    SUCCESS = 4


def request_key(request: Any) -> str:
    """The key of a request's lease: a hash of its room, and of all that decides its KV or who may reuse it.

    A client can choose the room. With another's, but not that one's prompt and salt, it finds no lease.
    """
    if not request.bootstrap_room:  # decode would take its row for one that has yet to arrive, for ever
        raise InvalidRequest("bootstrap_room must be a number other than 0")
    # An adapter's id may differ between servers, and so may the hashes that pad a prompt for its media.
    extra_key = (request.extra_key or "").replace(request.lora_id or "", "")
    tokens = request.origin_input_ids_unpadded
    context = (
        request.bootstrap_room,
        len(tokens),
        len(request.origin_input_ids),
        extra_key,
        request._user_cache_salt,
        bool(request.lora_id),
    )
    digest = hashlib.sha256(ascii(context).encode())
    digest.update(np.asarray(tokens, dtype="<i8").data)
    if request.input_embeds is not None:
        for embedding in request.input_embeds:  # one by one, for nothing has checked that they are alike
            digest.update(np.asarray(embedding, dtype="<f4").data)
    return digest.hexdigest()


class MetadataRows:
    """SGLang's metadata columns in host memory, with a row for each request: its first token and the like.

    A row travels as the lease's attachment.
    """

    def __init__(self, addresses: Sequence[int], lengths: Sequence[int], widths: Sequence[int]) -> None:
        self.widths = [width for width in widths if width]
        self._columns = [
            np.ctypeslib.as_array((ctypes.c_uint8 * length).from_address(address)).reshape(-1, width)
            for address, length, width in zip(addresses, lengths, widths, strict=True)
            if width
        ]
        if sum(widths) > MAX_ATTACHMENT_BYTES:
            raise ConfigError(
                f"pdmesh cannot serve a metadata row of {sum(widths):,} bytes, which is over 1 MiB: "
                "lower --sampling-mask-max-tokens or --disaggregation-max-top-logprobs-num"
            )

    def read(self, row: int) -> bytes:
        return b"".join(column[row].data for column in self._columns)

    def write(self, row: int, data: bytes | None) -> None:
        if data is None or len(data) != sum(self.widths):
            raise ProtocolError("prefill's metadata row is missing, or of another size")
        start = 0
        for column, width in zip(self._columns, self.widths, strict=True):
            column[row] = np.frombuffer(data, np.uint8, width, start)
            start += width
