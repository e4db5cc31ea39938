"""Mooncake's JSON lines and Azure's CSV, read a line at a time, however they were saved."""

import contextlib
import csv
import gzip
import io
import itertools
import json
import math
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, TextIO, cast

import msgspec

from pdmesh.errors import ConfigError
from pdmesh.planner.traces.cells import Numbers, Timestamps
from pdmesh.planner.traces.entry import MAX_TOKENS, RUN, Entry

MAX_LINE = 2**20  # characters
MAX_TITLE_LINES = 20
MOONCAKE = ("timestamp", "input_length", "output_length")
AZURE = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
EXPECTED = f"JSON lines with {', '.join(MOONCAKE)}, or a CSV header with {', '.join(AZURE)}"


def read_trace(path: str | os.PathLike[str]) -> Iterator[Entry]:
    """The requests in a file, or in standard input for "-". A bad row raises ConfigError when reached."""
    name = "standard input" if path == "-" else os.fspath(path)
    first: float | None = None
    latest = -math.inf
    try:
        with _opened(path) as file:
            lines = _Lines(file)
            for seconds, input_length, output_length, hash_ids in _rows(lines):
                if seconds < latest:
                    raise ValueError("it is earlier than the row before it; sort the trace by time")
                if first is None:
                    first = seconds
                latest = seconds
                yield Entry(seconds - first, input_length, output_length, hash_ids, lines.number)
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(
            f"cannot read the trace {name!r}: {getattr(error, 'strerror', 0) or error}"
        ) from None
    except (ValueError, csv.Error, msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"{name}, line {lines.number}: {error}") from None
    if first is None:
        raise ConfigError(f"{name} holds no requests")


@contextlib.contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    with contextlib.ExitStack() as stack:
        data: io.BufferedReader | gzip.GzipFile
        if path == "-":
            # Not through its own buffer, which waits to be full, and whose lock Python needs to exit.
            data = io.BufferedReader(cast(io.RawIOBase, getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)))
            stack.callback(data.detach)  # it is not ours to close
        else:
            data = stack.enter_context(open(os.path.expanduser(path), "rb"))
        if data.peek(2).startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=data)
        head = data.peek(4)[:4]
        if head in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise OSError("it is a workbook or an archive; save it as CSV")
        # The cells that matter are ASCII, so another code page in the others does no harm.
        # Two bytes tell UTF-16 from UTF-8. Three, which is all that a pipe may have yet, would not.
        text = io.TextIOWrapper(data, json.detect_encoding(head[:2]), errors="replace")
        stack.callback(text.detach)
        yield text


class _Lines:
    """The lines that are neither blank nor comments. `number` is that of the last one read."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.number = 0

    def __iter__(self) -> Iterator[str]:
        while line := self._file.readline(MAX_LINE + 1):
            self.number += 1
            if len(line) > MAX_LINE:
                raise ValueError(f"a line may hold at most {MAX_LINE:,} characters")
            line = line.lstrip("\ufeff")  # each of several files that were joined may have one
            if line.strip("\x1a \t\n") and not line.startswith(("# ", "#\n")):
                yield line


Row = tuple[float, int, int, tuple[int, ...]]


def _rows(lines: _Lines) -> Iterator[Row]:
    rest = iter(lines)
    for line in itertools.islice(rest, MAX_TITLE_LINES + 1):
        if line.lstrip().startswith("{"):
            return _json_rows(itertools.chain([line], rest))
        if line.lstrip().startswith("["):
            raise ValueError("expected an object on each line, not an array; convert it with jq -c '.[]'")
        for delimiter, names in itertools.product(",;\t|", (AZURE, MOONCAKE)):
            header = [_folded(cell) for cell in next(csv.reader([line], delimiter=delimiter))]
            if all(_folded(name) in header for name in names):
                return _csv_rows(rest, delimiter, header, names)
    if lines.number:
        lines.number = 1
        raise ValueError(f"expected {EXPECTED}")
    return iter(())


def _json_rows(lines: Iterable[str]) -> Iterator[Row]:
    numbers = Numbers(",")
    for line in lines:
        row = msgspec.json.decode(line, type=dict[str, Any])
        fields = {_folded(key): value for key, value in row.items() if value is not None}
        cells = [str(fields.get(_folded(name), "")) for name in MOONCAKE]
        yield _row(MOONCAKE, cells, fields.get("hashids"), numbers)


def _csv_rows(
    lines: Iterable[str], delimiter: str, header: list[str], names: tuple[str, ...]
) -> Iterator[Row]:
    numbers = Numbers(delimiter)
    clock = Timestamps() if names is AZURE else None
    for name in (*names, "hash_ids"):
        if header.count(_folded(name)) > 1:
            raise ValueError(f"the header has {name} twice")
    columns = [header.index(_folded(name)) for name in names]
    for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True):
        row = [cell.strip() for cell in row]
        if any(row[len(header) :]):
            raise ValueError(f"it has {len(row)} cells, and the header has {len(header)}")
        row += [""] * (len(header) - len(row))
        if not any(row) or (row[columns[0]].lower() == "timestamp"):
            continue
        ids = re.findall(r"[^\s,;\[\]]+", row[header.index("hashids")]) if "hashids" in header else None
        yield _row(names, [row[column] for column in columns], ids, numbers, clock)


def _row(
    names: tuple[str, ...], cells: list[str], ids: object, numbers: Numbers, clock: Timestamps | None = None
) -> Row:
    values = []
    for name, cell in zip(names, cells, strict=True):
        if not cell:
            raise ValueError(f"{name} is missing")
        try:
            if name != names[0]:
                value = numbers.read(cell, whole=True)
                if not (0 <= value <= MAX_TOKENS and value.is_integer()):
                    raise ValueError(f"it is not a whole number from 0 to {MAX_TOKENS:,}")
            else:
                value = clock.read(cell) if clock else numbers.read(cell) / 1000
                if not math.isfinite(value):
                    raise ValueError("it is not a number of milliseconds")
        except ValueError as error:
            raise ValueError(f"{name} cannot be {cell[:50]!r}: {error}") from None
        values.append(value)
    input_length, output_length = (max(1, int(value)) for value in values[1:])
    return values[0], input_length, output_length, _hash_ids(ids, input_length)


def _hash_ids(cell: object, input_length: int) -> tuple[int, ...]:
    try:
        ids = msgspec.convert(cell, list[int] | None, strict=False) or []
    except msgspec.ValidationError:
        raise ValueError("hash_ids is not a list of integers") from None
    runs = -(-input_length // RUN)
    if ids and len(ids) not in (input_length // RUN, runs):
        raise ValueError(f"{input_length} tokens need {runs} hash_ids, one for each {RUN}, not {len(ids)}")
    return tuple([number % 2**64 for number in ids])


def _folded(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
