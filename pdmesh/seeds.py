"""A daemon's sources of random numbers. They are repeatable if `sim.seed` is set, and else are not."""

import random

from msgspec.structs import replace

from pdmesh.config import Config
from pdmesh.request import Sampling


def random_stream(config: Config, purpose: str) -> random.Random:
    """Each node and purpose draws its own numbers, so that no draw shifts or mirrors another."""
    seed = config.sim.seed
    return random.Random(None if seed is None else f"{seed} {config.node.id} {purpose}")


class DefaultSeeds:
    """The source of seeds for requests that bring none.

    A request gets its seed where it enters the mesh, so that every node that serves it samples alike.
    """

    def __init__(self, config: Config) -> None:
        self._random = random_stream(config, "sampling")

    def fill(self, sampling: Sampling) -> Sampling:
        """Return `sampling` with a seed: its own, or else a new one."""
        if sampling.seed is not None:
            return sampling
        return replace(sampling, seed=self._random.getrandbits(63))
