"""Redaction of secrets and prompts in this process's command line, which every local user can read."""

import ctypes
import os
from collections.abc import Iterable
from pathlib import Path

ARG_START = 48  # the field of /proc/PID/stat that says where the arguments lie in memory


def hide(secrets: Iterable[str]) -> None:
    """On Linux, overwrite each value that is an argument or follows a `=`. Python has its own copy."""
    values = list(map(os.fsencode, secrets))
    try:
        arguments = Path("/proc/self/cmdline").read_bytes().split(b"\0")
        address = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[ARG_START - 3])
    except (OSError, IndexError):
        return
    for argument in arguments if address else ():
        for value in values:
            is_secret = argument == value or argument.endswith(b"=" + value)
            if is_secret and ctypes.string_at(address, len(argument)) == argument:
                ctypes.memset(address + len(argument) - len(value), ord("*"), len(value))
        address += len(argument) + 1
