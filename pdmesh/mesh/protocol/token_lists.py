"""The token ids of a long request, encoded and decoded in turns. The bytes on the wire are the same.

msgspec keeps the loop for a whole call, and a million ids take it about 0.1 s.
"""

import re
from array import array
from typing import Annotated, Any, cast

from msgspec import Meta, Raw, msgpack

from pdmesh.control.messages import decode, encode
from pdmesh.errors import ProtocolError
from pdmesh.pacing import Pacer
from pdmesh.request import Sent, TokenId

Fields = dict[str, Raw]

SLICE_IDS = 8192
_ARRAY_HEADER = re.compile(rb"\xdc.{2}|\xdd.{4}", re.DOTALL)  # of 16 items or more
_INTEGERS = re.compile(  # in each of msgpack's widths
    rb"(?:[\x00-\x7f]|[\xcd\xd1]..|[\xce\xd2]....|[\xcc\xd0].|[\xcf\xd3].{8}){1,%d}" % SLICE_IDS, re.DOTALL
)
_FIELDS = msgpack.Decoder(Fields)
_CHOICES = msgpack.Decoder(Annotated[list[Fields], Meta(max_length=128)])
_IDS = msgpack.Decoder(list[TokenId])


def encoded_sent(ids: "array[int]", finished: bool) -> Sent:
    """A Sent that is only fit for sending, since its ids are encoded already."""
    return Sent(cast(list[int], Raw(encode(ids.tolist()))), finished)


async def decode_in_turns(decoder: msgpack.Decoder[Any], body: Raw) -> Any:
    """Decode a request that has a `prompt`, and perhaps `sent`."""
    pacer = Pacer()
    await pacer.pace()
    fields = decode(_FIELDS, body)
    await pacer.pace()
    choices = decode(_CHOICES, fields["sent"]) if "sent" in fields else []
    prompt = await _take_ids(fields, "prompt", pacer)
    answers = [await _take_ids(choice, "token_ids", pacer) for choice in choices]
    request = decode(decoder, encode({**fields, "sent": choices}))
    if prompt:
        request.prompt.extend(prompt)
    for choice, ids in zip(getattr(request, "sent", ()), answers, strict=False):
        choice.token_ids.extend(ids)
        await pacer.pace()
    return request


async def _take_ids(fields: Fields, name: str, pacer: Pacer) -> list[int]:
    """Decode a field that is a long list, and leave an empty one in its place. Any other stays as it is."""
    data = memoryview(fields.get(name, b""))
    header = _ARRAY_HEADER.match(data)
    if not header:
        return []
    fields[name] = Raw(encode([]))
    count = int.from_bytes(header[0][1:], "big")
    ids: list[int] = []
    start = header.end()
    while len(ids) < count:
        some = _INTEGERS.match(data, start)
        if not some:
            raise ProtocolError(f"malformed message: {name} has an item that is no token id")
        ids += decode(_IDS, b"\xdd" + min(SLICE_IDS, count - len(ids)).to_bytes(4, "big") + some[0])
        start = some.end()
        await pacer.pace()
    return ids
