"""What the optimizer kernels take."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Annotated, NamedTuple, TypeAlias

import numpy as np
from torch import Tensor

from sharding.kernels.jobs import FLOAT_ENCODINGS, Records

SGD, ADAGRAD, ROW_WISE_ADAGRAD, ADAM, PARTIAL_ROW_WISE_ADAM = range(5)
# The kinds that need the mean square of each whole row's gradient.
ROW_WISE_KINDS = (ROW_WISE_ADAGRAD, PARTIAL_ROW_WISE_ADAM)
# The mark of a row that has been updated.
CHANGED = 0xFF


class Rule(NamedTuple):
    """One step of an optimizer.

    Attributes:
        step_size: With any decay and bias correction in it. Where the device counts the steps, it
            is the bare learning rate, to which the kernels add any float64 at `lr_address`.
        lr_decay: Only where the device counts the steps.
        decoupled_decay: A row first loses this share of itself, times `lr` and any at `lr_address`.
        eps_scale: Partial row-wise Adam multiplies `eps` by this, as if it were added after the
            bias correction. Where the device counts the steps, the kernels compute it.
    """

    kind: int
    step_size: float
    weight_decay: float = 0.0
    eps: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0
    sign: float = 1.0
    lr_decay: float = 0.0
    lr_address: int = 0
    decoupled_decay: float = 0.0
    lr: float = 0.0
    eps_scale: float = 1.0


class CacheView(NamedTuple):
    """What kernels need to find a row in a device cache, or else in host memory.

    Attributes:
        directory: The address of the cache's `DIRECTORY` record.
        backing: The addresses of the host's rows: the weight's, then each state's.
    """

    directory: int
    rows: int
    backing: tuple[int, ...]


class RowGradients(NamedTuple):
    """Contiguous summed gradients for distinct int64 rows.

    Attributes:
        mean_squares: For the `ROW_WISE_KINDS` on a column shard, which cannot know them.
    """

    rows: Tensor
    values: Tensor
    mean_squares: Tensor | None = None


class Update(NamedTuple):
    """A rule, and the stored piece of a table that it changes.

    Attributes:
        weight: Contiguous `[rows, width]`; FP16 and BF16 are rounded stochastically.
        state: FP32. Nothing for SGD, the sum for both Adagrads, the two moments for both Adams.
            Row-wise Adagrad's sum and partial row-wise Adam's second moment are `[rows]`.
        padding_row: The row of `weight` that never moves, or a number outside it.
        noise_key: Keys the rounding, with `first_row`, `columns` (int64, the table column of
            each stored one) and `dim`, so that it does not depend on how the table is cut.
        slot_rows: int64, what keys each row's rounding in place of its number: in a cache's slots
            the piece's row, and in a dynamic table the id.
        cache: If `weight` and `state` are a device cache's slots. Rows are then the piece's.
        steps: int64, one element: the steps so far, if the kernels count them, as a CUDA graph
            needs. They then draw each step's key from `noise_key`.
        marks: uint8, one for each of the piece's rows. Those that move are set to `CHANGED`.
    """

    rule: Rule
    weight: Tensor
    state: tuple[Tensor, ...]
    padding_row: int
    noise_key: int
    first_row: int
    columns: Tensor
    dim: int
    slot_rows: Tensor | None = None
    cache: CacheView | None = None
    steps: Tensor | None = None
    marks: Tensor | None = None


# An `Update`, with addresses in place of its tensors.
UPDATE = np.dtype(
    [
        (name, np.int64)
        for name in (
            *("encoding", "row_count", "width", "weight", "state", "second_state"),
            *("directory", "weight_backing", "state_backing", "second_state_backing"),
            *("padding_row", "noise_key", "first_row", "columns", "dim", "slot_rows", "steps"),
            "marks",
        )
    ]
    + [(name, np.dtype(f"{kind.__name__}64")) for name, kind in Rule.__annotations__.items()]
)
UpdateRecords: TypeAlias = Annotated[Records, UPDATE, 1]


class Updates(NamedTuple):
    """One step of some of a collection's pieces.

    Attributes:
        records: An `UPDATE` for each table. It stays the same object while nothing in it changes.
        pieces: The same with tensors, which may be made only as they are read.
        memory: Whatever else the records point into.
    """

    tables: list[int]
    records: Records
    pieces: Iterable[Update]
    memory: object


def describe(updates: Iterable[Update]) -> Records:
    """Return an `UPDATE` for each."""
    return np.array([_fields(each) for each in updates], dtype=UPDATE)


def with_rules(records: Records, rules: Sequence[Rule]) -> Records:
    """Return a copy of some `UPDATE` records, with another rule for each."""
    changed, start = records.copy(), 0
    for rule, run in groupby(rules):
        stop = start + len(list(run))
        changed[list(Rule._fields)][start:stop], start = rule, stop
    return changed


def _fields(update: Update) -> tuple[float, ...]:
    weight, cache = update.weight, update.cache or CacheView(0, len(update.weight), ())
    optional = update.slot_rows, update.steps, update.marks
    return (
        *(FLOAT_ENCODINGS[weight.dtype], cache.rows, weight.shape[1], weight.data_ptr()),
        *(*map(Tensor.data_ptr, update.state), 0, 0)[:2],
        *(cache.directory, *cache.backing, 0, 0, 0)[:4],
        *(update.padding_row, update.noise_key, update.first_row, update.columns.data_ptr()),
        update.dim,
        *(0 if each is None else each.data_ptr() for each in optional),
        *update.rule,
    )
