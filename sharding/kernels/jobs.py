"""Jobs: the one description of moving rows that every stage, layout and store shares.

A job pools bags of source rows into target rows::

    target[places[b]] (+)= sum(weights[i] * source[ids[i], column : column + width]
                               for i in range(offsets[b], offsets[b + 1]))

Without `ids` the rows are read in order, and without `places`, which ascend, so are the bags.
No bag is empty, so a job with as many bags as ids needs no `offsets`. They count from their first.
An id of -1 reads zeros and takes no gradient.
A whole collection's work is one table of jobs, so a stage is one kernel call.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from planner.spec.tables import DataType

# An array's type and dimensions give a kernel's signature, so that it can compile before a call.
Ints: TypeAlias = Annotated[NDArray[np.int64], np.int64, 1]
IntMatrix: TypeAlias = Annotated[NDArray[np.int64], np.int64, 2]
Floats: TypeAlias = Annotated[NDArray[np.float32], np.float32, 1]
Flags: TypeAlias = Annotated[NDArray[np.bool_], np.bool_, 1]
Records: TypeAlias = NDArray[np.void]

# How a source row is decoded. BYTES copies `width` bytes as they are.
FP32, FP16, BF16, INT8, INT4, INT2, BYTES = range(7)
ENCODINGS = dict(zip(DataType, range(BYTES), strict=True))
FLOAT_ENCODINGS = {torch.float32: FP32, torch.float16: FP16, torch.bfloat16: BF16}
BITS = tuple(data_type.bits for data_type in ENCODINGS)


def record_type(*names: str) -> np.dtype:
    """Return a record of int64 fields, which read as attributes in Python and in Numba alike."""
    return np.dtype((np.record, [(name, np.int64) for name in names]))


def words_of(record: np.dtype) -> int:
    """Return the 64-bit fields of a record."""
    return record.itemsize // 8


JOB = record_type(
    "source",  # The address of row 0.
    "source_stride",  # In bytes. A quantized row ends with its scale and bias.
    "encoding",
    "column",
    "width",
    "first_row",  # The row of the stored piece that id 0 stands for.
    "ids",  # The address of int32 values, or 0; likewise offsets and places.
    "offsets",
    "weights",  # The address of float32 values, or 0.
    "count",  # The number of ids.
    "bags",
    "places",
    "target",
    "target_stride",
    "add",  # Whether to add to the target rather than overwrite it.
    "target_rows",  # If not 0, it writes so many rows: zeros where it has no bag.
)
JobRecords: TypeAlias = Annotated[Records, JOB, 1]


class Jobs(NamedTuple):
    """`JOB` records, and the tensors that their addresses point into."""

    records: Records
    buffers: Sequence[Tensor]
