"""Turns a fuzzer's bytes into messages of any msgspec type: mostly valid, and fond of edges."""

import functools
import math

import msgspec
from msgspec import inspect as kinds

INTEGERS = [
    0,
    1,
    2,
    3,
    4,
    7,
    15,
    16,
    17,
    97,
    255,
    256,
    65535,
    2**31 - 1,
    2**31,
    2**63 - 1,
    2**64 - 1,
    -1,
    -(2**63),
]
FLOATS = [0.0, 1.0, 0.5, 1e-300, 2.0, 100.0, 86400.0, 1e9, 1e308, -1.0, math.inf, -math.inf, math.nan]
STRINGS = ["", "a", "user", "role", "content", "tcp", "shm", "rdma", "\0", "é\n%s{}", "0" * 32, "x" * 1025]
JUNK = [None, True, -1, 2**64 - 1, math.nan, "", "x" * 5000, b"\xff", [], {}, [[None]], {"type": "hello"}]
type_info = functools.cache(kinds.type_info)


class Dice:
    """Choices read from `data`. Once that is used up, each is the first."""

    def __init__(self, data, names=()):
        self._data = iter(data)
        self._names = list(names)  # strings that mean something to the peer, such as an open lease

    def below(self, stop):
        return next(self._data, 0) % stop

    def pick(self, options):
        return options[self.below(len(options))]

    def one_in(self, times):
        return self.below(times) == times - 1

    def take(self, count):
        return bytes(self.below(256) for _ in range(count))

    def message(self, kind):
        """An encoded `kind`, which now and then has a wrong field or damaged bytes."""
        data = bytearray(msgspec.msgpack.encode(self._value(type_info(kind), depth=0)))
        while data and self.one_in(8):
            start = (self.below(256) * 256 + self.below(256)) % len(data)
            data[start : start + self.below(3)] = self.take(self.below(3))
        return bytes(data)

    def _value(self, kind, depth):
        if self.one_in(64) or depth > 8:
            return self.pick(JUNK)
        inner = functools.partial(self._value, depth=depth + 1)
        match kind:
            case kinds.Metadata():
                return inner(kind.type)
            case kinds.UnionType():
                return inner(self.pick(kind.types))
            case kinds.LiteralType():
                return self.pick(kind.values)
            case kinds.StructType() | kinds.DataclassType():
                given = [field for field in kind.fields if field.required or self.one_in(3)]
                tag = {kind.tag_field: kind.tag} if getattr(kind, "tag", None) else {}
                return tag | {field.encode_name: inner(field.type) for field in given}
            case kinds.TupleType():
                return [inner(item) for item in kind.item_types]
            case kinds.CollectionType():
                items = [inner(kind.item_type) for _ in range(self.below(4))]
                return items * self.pick([1, 1, 1, 16 if depth < 3 else 1])
            case kinds.DictType():
                pairs = [(inner(kind.key_type), inner(kind.value_type)) for _ in range(self.below(3))]
                return {key: value for key, value in pairs if not isinstance(key, list | dict)}
            case kinds.IntType() | kinds.FloatType():
                numbers = INTEGERS if isinstance(kind, kinds.IntType) else FLOATS
                low, high = -math.inf if kind.ge is None else kind.ge, kind.lt or kind.le or math.inf
                return self.pick(numbers if self.one_in(16) else [n for n in numbers if low <= n <= high])
            case kinds.StrType():
                return self.pick(self._names if self._names and self.one_in(2) else STRINGS)
            case kinds.BytesType():
                return self.take(self.pick([0, 1, 32]))
            case kinds.BoolType():
                return self.one_in(2)
            case kinds.NoneType():
                return None
        return self.pick([{}, {"boot_id": ""}, *JUNK])  # a Raw
