"""A model's identity, which two servers of an engine must share to exchange KV."""

import contextlib
import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import huggingface_hub

SAMPLE_BYTES = 4096  # from the middle of a tensor, so that the layout of the files does not matter
MAX_SAMPLES = 4096
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
# Keys of config.json that are left out of the digest. The built-in engine leaves out more. Neither list may
# change, or servers of two releases would take one model for two.
IGNORED_CONFIG_KEYS = ("_name_or_path", "transformers_version")


class _TensorExtent(NamedTuple):
    """The place of one tensor's bytes in a safetensors file."""

    name: str
    file: Path
    start: int
    stop: int


def describe_model(source: str, revision: str | None, name: str | None, **settings: object) -> str:
    """Describe a model, and those `settings` that are set. Its files are digested, unless `name` stands in.

    A path says too little: containers mount different models at the same one.
    """
    files = None if name else _digest(source, revision)
    fields = {**({"files": files} if files else {"model": name or source, "revision": revision}), **settings}
    return " ".join(f"{key}={_canonical(value)}" for key, value in fields.items() if value)


def release_of(version: str) -> tuple[int, int]:
    """The major and minor numbers of an engine's version, or zeros if it has none."""
    numbers = re.match(r"(\d+)\.(\d+)", version)
    return (int(numbers[1]), int(numbers[2])) if numbers else (0, 0)


def _digest(source: str, revision: str | None) -> str | None:
    """Hash the config and samples of the weights, if this host has them as safetensors."""
    config = Path(source, "config.json")
    if not config.is_file():
        with contextlib.suppress(ValueError):  # not a repository's name either
            cached = huggingface_hub.try_to_load_from_cache(source, config.name, revision=revision)
            config = Path(cached) if isinstance(cached, str) else config
    weights = sorted(weight for file in config.parent.glob("*.safetensors") for weight in _weights(file))
    if not weights:
        return None
    saved = json.loads(config.read_bytes()) if config.is_file() else {}
    digest = hashlib.sha256(
        _canonical({key: saved[key] for key in saved if key not in IGNORED_CONFIG_KEYS}).encode()
    )
    stride = math.ceil(len(weights) / MAX_SAMPLES)
    for name, file, start, stop in weights[::stride]:
        size = min(SAMPLE_BYTES, stop - start)
        with file.open("rb") as opened:
            opened.seek(start + (stop - start - size) // 2)
            digest.update(f"{name!a} {stop - start} ".encode() + opened.read(size))
    return digest.hexdigest()[:16]


def _weights(file: Path) -> Iterator[_TensorExtent]:
    """List a file's tensors. One that is not safetensors, such as a Git LFS pointer, has none."""
    with contextlib.suppress(OSError, ValueError), file.open("rb") as opened:
        length = int.from_bytes(opened.read(8), "little")
        header = json.loads(opened.read(length)) if length <= MAX_HEADER_BYTES else {}
        header.pop("__metadata__", None)
        for name, entry in header.items():
            yield _TensorExtent(name, file, *(8 + length + offset for offset in entry["data_offsets"]))


def _canonical(value: object) -> str:
    if isinstance(value, Mapping):
        return f"({','.join(f'{key}:{_canonical(value[key])}' for key in sorted(value))})"
    return str(value)
