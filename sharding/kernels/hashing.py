"""The counter-based hash behind default weights, stochastic rounding and hashed ids.

It is the SplitMix64 generator, read at any position. Stored tables depend on it: changing it
changes which row a hashed id reads.
"""

import hashlib

import torch
from torch import Tensor

from planner.spec.errors import require_count

GAMMA = 0x9E3779B97F4A7C15
MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
_WORD = 2**64 - 1


def derive_key(*parts: int | str) -> int:
    """Return a non-negative 63-bit key that depends on every part."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def step_key(key: int, step: int) -> int:
    """Return the non-negative 63-bit key of one step. Unlike `derive_key`, a kernel can too."""
    bits = ((step + 1) * GAMMA + key) & _WORD
    bits = (bits ^ bits >> 30) * MULTIPLIERS[0] & _WORD
    bits = (bits ^ bits >> 27) * MULTIPLIERS[1] & _WORD
    return (bits ^ bits >> 31) >> 1


def hash_ids(ids: Tensor, num_embeddings: int) -> Tensor:
    """Return the int64 row that each id reads in a table with `hash_ids=True`."""
    if (
        not isinstance(ids, Tensor)
        or ids.is_floating_point()
        or ids.is_complex()
        or ids.dtype == torch.bool
    ):
        given = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise TypeError(f"ids must be a tensor of integers, got {given}")
    require_count("num_embeddings", num_embeddings, most=2**63 - 1)
    return hash_rows(ids.long(), int(num_embeddings))


def hash_rows(ids: Tensor, rows: Tensor | int) -> Tensor:
    """Return a row in `[0, rows)` for any int64 ids."""
    return shift_right(draw(0, ids), 1) % rows


def uniform(key: int, counters: Tensor) -> Tensor:
    """Return a float32 in `[0, 1)` for each int64 counter."""
    return shift_right(draw(key, counters), 40).to(torch.float32) * 2.0**-24


def draw(key: Tensor | int, counters: Tensor) -> Tensor:
    """Return 64 random bits for each int64 counter. No two counters of one key share theirs."""
    bits = (counters + 1) * _signed(GAMMA) + key
    bits = (bits ^ shift_right(bits, 30)) * _signed(MULTIPLIERS[0])
    bits = (bits ^ shift_right(bits, 27)) * _signed(MULTIPLIERS[1])
    return bits ^ shift_right(bits, 31)


def shift_right(bits: Tensor, count: int) -> Tensor:
    """Shift in zeros, as for unsigned integers."""
    return (bits >> count) & ((1 << (64 - count)) - 1)


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value
