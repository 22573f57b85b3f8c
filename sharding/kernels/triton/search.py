"""Device functions that kernels share: searching, typing an address, and hashing."""

import triton
import triton.language as tl

from sharding.kernels import hashing

_GAMMA = tl.constexpr(hashing.GAMMA)
_FIRST, _SECOND = map(tl.constexpr, hashing.MULTIPLIERS)


@triton.jit
def count_up_to(
    values: tl.tensor, wanted: tl.tensor, low: tl.tensor, high: tl.tensor, STRIDE: tl.constexpr
) -> tl.tensor:
    """Return for each lane the first index in `[low, high]` whose value is above `wanted`.

    The value at `high` is never read, and the result is in range even if the values are unsorted.
    """
    span = tl.max(high - low)
    while span > 0:
        middle = low + ((high - low) >> 1)
        is_open = low < high
        goes_up = is_open & (tl.load(values + middle * STRIDE, is_open, 0) <= wanted)
        low = tl.where(goes_up, middle + 1, low)
        high = tl.where(is_open & ~goes_up, middle, high)
        span = span >> 1
    return low


@triton.jit
def owner_of(
    ends: tl.tensor, count: tl.tensor, wanted: tl.tensor, STRIDE: tl.constexpr
) -> tl.tensor:
    """Return for each lane the first of `count` ascending ends above `wanted`, or the last."""
    low = wanted.to(tl.int64) * 0
    return count_up_to(ends, wanted, low, low + count - 1, STRIDE)


@triton.jit
def owner_of_block(
    ends: tl.tensor, count: tl.tensor, block: tl.tensor, STRIDE: tl.constexpr
) -> tl.tensor:
    """Do `owner_of` for one number."""
    low = tl.full((), 0, tl.int64)
    high = low + count - 1
    while low < high:
        middle = (low + high) >> 1
        goes_up = tl.load(ends + middle * STRIDE) <= block
        low = tl.where(goes_up, middle + 1, low)
        high = tl.where(goes_up, high, middle)
    return low


@triton.jit
def bag_of(
    ends: tl.tensor,
    bags: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    entry: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    """Return the bag of each entry, of `count` from `first`, given where each of the bags ends."""
    # Bags of one length are the common case, and need no search.
    guess = (tl.where(live, entry - first, 0) * bags / tl.maximum(count, 1)).to(tl.int64)
    guess = tl.minimum(tl.maximum(guess, 0), bags - 1)
    begins = tl.where(guess > 0, tl.load(ends + guess - 1, live & (guess > 0), 0), first)
    is_later = live & (tl.load(ends + guess, live, 0) <= entry) & (guess + 1 < bags)
    is_earlier = live & (begins > entry) & (guess > 0) & ~is_later
    low = tl.where(is_earlier, 0, guess + is_later)
    high = tl.where(is_later, bags - 1, guess - is_earlier)
    return count_up_to(ends, entry, low, high, 1)


@triton.jit
def draw(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """Return the uint64 that `sharding.kernels.hashing` draws for an int64 key and counter."""
    bits = (counter.to(tl.uint64, bitcast=True) + 1) * tl.full((), _GAMMA, tl.uint64)
    bits += key.to(tl.uint64, bitcast=True)
    bits = (bits ^ (bits >> 30)) * tl.full((), _FIRST, tl.uint64)
    bits = (bits ^ (bits >> 27)) * tl.full((), _SECOND, tl.uint64)
    return bits ^ (bits >> 31)
