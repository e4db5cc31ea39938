"""The base class and the value types of a config's sections."""

from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Seconds = Annotated[float, Meta(gt=0, le=86400)]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """A table of a config file: immutable, and with no unknown keys."""
