"""The seeds of requests that bring none."""

import random

from pdmesh.config.sources import as_config
from pdmesh.request import Sampling
from pdmesh.seeds import DefaultSeeds


def first_seeds(settings):
    seeds = DefaultSeeds(as_config(settings))
    return [seeds.fill(Sampling(seed=own)).seed for own in (None, 0, None)]


def test_a_sim_seed_gives_the_seeds_of_the_first_release():
    released = random.Random("7 decode-0 sampling")
    expected = [released.getrandbits(63), 0, released.getrandbits(63)]
    assert first_seeds({"model.engine": "sim", "sim.seed": 7, "node.id": "decode-0"}) == expected


def test_without_a_sim_seed_no_two_daemons_draw_alike():
    assert first_seeds({}) != first_seeds({})
