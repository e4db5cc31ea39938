"""Random numbers without state: each is a hash of what it is for, and so the same on every node."""

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]


def mix(words: Words) -> Words:
    """SplitMix64's output function: a bijection in which every bit affects every other."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def exponentials(keys: Words, count: int) -> NDArray[np.float32]:
    """For each key, `count` numbers from the exponential distribution. None is zero or infinite."""
    bits = mix(np.add.outer(mix(keys), np.arange(count, dtype=np.uint64))) >> np.uint64(12)
    return (-np.log((bits.astype(np.float64) + 0.5) / 2**52)).astype(np.float32)
