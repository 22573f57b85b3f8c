"""What the kernels of dynamic tables take, and the hashes that place an id.

An id's hash picks its bucket. Beside each row lie the id, a one-byte digest of the hash, and a
*stamp*: one more than the last step that saw the id, above how often it has been seen. An empty
slot has 0 for both. Stored tables depend on this layout, and on the hash.

A rank first *numbers* its distinct ids within each band, and routes the numbers as it would a
static table's rows. The ids travel beside them, and a band's holders resolve each to a slot.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from planner.spec.buckets import BUCKET_ROWS, bucket_count
from sharding.kernels.hashing import draw, shift_right
from sharding.kernels.jobs import Ints, Records, record_type
from sharding.kernels.memory import Buffers
from sharding.kernels.routing import Batch

# Differs from the key behind `hash_ids`, so that ids that were hashed before still spread.
BUCKET_KEY = 0x6275636B657473
COUNT_BITS = 24
MAX_COUNT = 2**COUNT_BITS - 1
# An id is admitted if the top bits of its draw are below the threshold.
ADMISSION_BITS = 53
# The numbers that each band of a dynamic table has room for.
BAND_NUMBERS = 2**31 - 1

NUMBERED_TABLE = record_type("capacity", "first_lookup", "lookups", "first_band", "bands")
ADMITTED, EVICTED, EXPIRED, REFUSED = range(4)


class Buckets(NamedTuple):
    """Whole buckets of one table, as a call finds them.

    Attributes:
        digests: uint8, with `DIGEST_PADDING` more than `ids`.
        oldest: The least stamp of an id that is held. Lower ones have expired.
        now: The stamp of this step with a count of 0, or 0 if the call only reads.
        seed: Keys the first rows; `admission_key`, this step's admissions.
    """

    ids: Tensor
    stamps: Tensor
    digests: Tensor
    capacity: int
    first_row: int
    oldest: int
    now: int = 0
    seed: int = 0
    admission_key: int = 0
    threshold: int = 0


DIGEST_PADDING = 64
# `Buckets`, with addresses in place of its tensors.
BUCKETS = record_type(*Buckets._fields)


def describe_buckets(tables: Sequence[Buckets]) -> list[tuple[int, ...]]:
    """Return the fields of a `BUCKETS` record for each."""
    return [(t[0].data_ptr(), t[1].data_ptr(), t[2].data_ptr(), *t[3:]) for t in tables]


class Numbered(NamedTuple):
    """A batch's ids of dynamic tables, each replaced by its number in its band.

    Attributes:
        values: The batch's, with `BAND_NUMBERS` times the band's place in its table added to each.
        distinct: int64 `[*, 2]`, an id and how often the batch has it, in the order of the numbers.
        spans: `[bands, 2]`, the start and the length of each band's part of `distinct`.
    """

    values: Tensor
    distinct: Tensor
    spans: Ints


class Resolved(NamedTuple):
    """Where some ids are.

    Attributes:
        slots: int32, each one's row in its piece, or -1 if it is not held.
        counts: `[tables, 4]`: the ids `ADMITTED`, `EVICTED`, `EXPIRED` and `REFUSED`.
        admitted: int64 `[2, *]`: slots, and the numbers that key their first values.
        starts: Where each table's part of `admitted` begins.
    """

    slots: Tensor
    counts: Ints
    admitted: Tensor
    starts: Ints


class NewRows(NamedTuple):
    """Some slots of a piece that have new ids.

    Attributes:
        admitted: Their part of `Resolved.admitted`.
        columns: With `seed`, `dim` and `span`, what `Backend.fill_uniform` takes.
        state: Tensors with the piece's rows, and the value that each starts from.
    """

    admitted: Tensor
    weight: Tensor
    seed: int
    columns: Tensor
    dim: int
    span: tuple[float, float]
    state: Sequence[tuple[Tensor, float]]


class DynamicKernels(NamedTuple):
    """One back end's kernels for dynamic tables.

    Attributes:
        number: Takes `NUMBERED_TABLE` records and their bands' first rows. No feature of the batch
            is read twice.
        collect: Copies some spans of distinct ids, one after the other.
        resolve: Finds the distinct ids in each (table, start, length) span, which go table by
            table. One id may be in several. Where `now` is set, it stamps those that it finds. The
            others then take slots in order of (count descending, id), from the ids that are least
            in (stamp, id) and were not seen in this step.
        start_rows: Gives new ids their default values and fresh optimizer state.
    """

    number: Callable[[Records, Ints, Batch, Buffers], Numbered]
    collect: Callable[[Tensor, Ints, Tensor], None]
    resolve: Callable[[Sequence[Buckets], Tensor, Ints, Buffers], Resolved]
    start_rows: Callable[[NewRows], None]


def stamp_of(step: int) -> int:
    """Return the least stamp of an id that was last seen at a step."""
    return step + 1 << COUNT_BITS


def home_rows(ids: Tensor, capacity: Tensor | int) -> Tensor:
    """Return a row in each id's bucket. Its share of the capacity is the same at any capacity."""
    share = shift_right(draw(BUCKET_KEY, ids), 24)
    return (share * (capacity >> 16) + (share * (capacity & 0xFFFF) >> 16)) >> 24


def bucket_starts(ids: Tensor, capacity: int) -> Tensor:
    """Return the first row of each id's bucket."""
    buckets = home_rows(ids, capacity) // BUCKET_ROWS
    return buckets.clamp(max=bucket_count(capacity) - 1) * BUCKET_ROWS


def digests_of(ids: Tensor) -> Tensor:
    """Return each id's uint8 digest, which is never 0."""
    return (draw(BUCKET_KEY, ids) & 0xFF).clamp(min=1).to(torch.uint8)
