"""What daemons and connectors say to each other, found by what travels: method names, tags and fields."""

import dataclasses
import inspect

import msgspec
from msgspec import inspect as schema

from tests.releases.surface.package import import_all, stubbed

KINDS = {
    schema.NoneType: "nil",
    schema.BoolType: "bool",
    schema.IntType: "int",
    schema.FloatType: "float",
    schema.StrType: "str",
    schema.BytesType: "bytes",
    schema.DictType: "map",
    schema.StructType: "map",
    schema.DataclassType: "map",
    schema.TypedDictType: "map",
    schema.NamedTupleType: "array",
    schema.TupleType: "array",
    schema.CollectionType: "array",
}
BOUNDS = {"ge": "least", "gt": "least", "le": "most", "lt": "most", "max_length": "most"}


def messages(request):
    found = {}
    with stubbed("pyverbs"):
        values = {id(value): value for module in import_all() for value in vars(module).values()}
        for value in values.values():
            for path, kind in _roots(value):
                found |= fields(path, kind)
    return found


def fields(path, kind):
    """The path and traits of a type, and of every field within it."""
    return _walk(path, schema.type_info(kind), ())


def _roots(value):
    cls = value if inspect.isclass(value) else type(value)
    if not cls.__module__.startswith("pdmesh"):
        return
    if value is not cls:  # a method: a name, and decoders for its request and then its reply
        held = [
            getattr(value, name) for name in getattr(value, "__dict__", None) or getattr(cls, "__slots__", ())
        ]
        decoded = [each.type for each in held if isinstance(each, msgspec.msgpack.Decoder)]
        if len(decoded) == 2 and not value.name.startswith("bench."):  # those are no daemon's
            yield from zip(
                (f"method {value.name} request", f"method {value.name} reply"), decoded, strict=True
            )
    elif issubclass(cls, msgspec.Struct):
        if tag := cls.__struct_config__.tag:
            yield f"tag {tag}", cls
        elif {"version", "nonce"} <= set(cls.__struct_encode_fields__):
            yield "vllm-ticket", cls
    elif isinstance(vars(cls).get("name"), str):  # a transport: a name, and the two halves of its handshake
        halves = [each for each in vars(cls).values() if inspect.isclass(each) and _is_message(each)]
        if len(halves) == 2:
            yield from zip((f"link {cls.name} ask", f"link {cls.name} answer"), halves, strict=True)


def _is_message(cls):
    return dataclasses.is_dataclass(cls) or issubclass(cls, msgspec.Struct)


def _walk(path, info, outer):
    traits = {"types": []}
    yield path, traits
    for each in _alternatives(info):
        kind = next((name for cls, name in KINDS.items() if isinstance(each, cls)), "any")
        if isinstance(each, schema.LiteralType):
            kind, traits["choices"] = type(each.values[0]).__name__, list(each.values)
        traits["types"].append("array" if getattr(each, "array_like", False) else kind)
        for bound, trait in BOUNDS.items():
            if (limit := getattr(each, bound, None)) is not None:
                traits[trait] = limit

        if isinstance(each, schema.CollectionType):
            yield from _walk(f"{path} []", each.item_type, outer)
        elif isinstance(each, schema.DictType):
            yield from _walk(f"{path} *", each.value_type, outer)
        elif isinstance(each, schema.TupleType):
            for position, item in enumerate(each.item_types):
                yield from _walk(f"{path} [{position}]", item, outer)
        elif hasattr(each, "fields") and each.cls not in outer:
            yield from _message(path, each, (*outer, each.cls))


def _alternatives(info):
    if isinstance(info, schema.Metadata):
        return _alternatives(info.type)
    if isinstance(info, schema.UnionType):
        return [each for member in info.types for each in _alternatives(member)]
    return [info]


def _message(path, info, outer):
    if getattr(info, "tag", None):
        path = f"{path} {info.tag_field}={info.tag}"
        yield path, {}
    is_array = isinstance(info, schema.NamedTupleType) or getattr(info, "array_like", False)
    omits = isinstance(info, schema.StructType) and info.cls.__struct_config__.omit_defaults
    for position, field in enumerate(info.fields):
        if field.encode_name.startswith("_"):  # no part of the protocol
            continue
        name = f"[{position}]" if is_array else field.encode_name
        (own, traits), *inner = _walk(f"{path} {name}", field.type, outer)
        traits["sent"] = "unless default" if omits and not field.required else "always"
        if field.required:
            traits["required"] = True
        elif field.default is field.default_factory is msgspec.NODEFAULT:  # it is UNSET
            traits |= {"sent": "unless default", "default": None}
        else:
            default = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
            traits["default"] = msgspec.to_builtins(default)
        yield own, traits
        yield from inner
