"""`sharding.kernels.hashing`, one value at a time."""

import numpy as np

from sharding.kernels.compiler import inline
from sharding.kernels.hashing import GAMMA, MULTIPLIERS

_GAMMA, _FIRST, _SECOND = (np.uint64(value) for value in (GAMMA, *MULTIPLIERS))


@inline
def draw(key: int, counter: int) -> np.uint64:
    """Return 64 random bits."""
    bits = (np.uint64(counter) + np.uint64(1)) * _GAMMA + np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND
    return bits ^ (bits >> np.uint64(31))


@inline
def hash_row(value: int, rows: int) -> np.int64:
    """Return a row in `[0, rows)` for any int64."""
    return np.int64((draw(0, value) >> np.uint64(1)) % np.uint64(rows))


@inline
def uniform(key: int, counter: int) -> np.float32:
    """Return a float32 in `[0, 1)`."""
    return np.float32(np.int32(draw(key, counter) >> np.uint64(40))) * np.float32(2.0**-24)
