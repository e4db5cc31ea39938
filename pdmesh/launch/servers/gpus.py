"""This machine's GPUs, found without torch, and dealt out to servers."""

import itertools
import os
import subprocess
from collections.abc import Sequence

from pdmesh.errors import ConfigError, Unavailable

LIST_SECONDS = 60.0  # without persistence mode, the driver first has to wake every GPU


def visible_gpus() -> list[str]:
    """Their names for CUDA_VISIBLE_DEVICES: that variable's own, or else those that nvidia-smi lists."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = (name.strip() for name in listed.split(","))
        return list(
            itertools.takewhile(lambda name: name and not name.startswith("-"), names)
        )  # as CUDA does
    try:
        lines = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=LIST_SECONDS).stdout
    except OSError:
        return []
    except subprocess.TimeoutExpired:
        raise Unavailable("nvidia-smi does not answer: name the GPUs in CUDA_VISIBLE_DEVICES") from None
    return [str(index) for index in range(sum(line.startswith(b"GPU ") for line in lines.splitlines()))]


def deal_gpus(device: str, needs: Sequence[int]) -> list[list[str] | None]:
    """Give each server as many as it needs. With `auto` and no GPU, each gets None: the engine chooses."""
    if device == "cpu":
        return [[] for _ in needs]
    gpus = visible_gpus()
    if device == "auto" and not gpus:
        return [None for _ in needs]
    if sum(needs) > len(gpus):
        source = "CUDA_VISIBLE_DEVICES names" if "CUDA_VISIBLE_DEVICES" in os.environ else "nvidia-smi lists"
        raise ConfigError(
            f"the servers need {sum(needs)} GPUs ({' + '.join(map(str, needs))}), and {source} {len(gpus)}: "
            "ask for fewer servers or smaller ones, or use --ray"
        )
    left = iter(gpus)
    return [list(itertools.islice(left, count)) for count in needs]
