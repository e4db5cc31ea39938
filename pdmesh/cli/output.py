"""A file that a command writes when its work is done."""

import os
from pathlib import Path
from typing import Any

import click

from pdmesh.errors import ConfigError


class _OutputPath(click.Path):
    """An output path. It is checked before the work, which may take minutes."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = Path(str(super().convert(os.path.expanduser(value), param, ctx)))
        if not path.name:
            self.fail("it names no file.", param, ctx)
        if not path.exists() and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            self.fail(f"{str(path.parent)!r} is not a folder that can be written to.", param, ctx)
        return path


OUTPUT = _OutputPath(dir_okay=False, writable=True, readable=False)


def save(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write {str(path)!r}: {error.strerror}") from None
