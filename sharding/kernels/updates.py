"""What the optimizer kernels take."""

from typing import NamedTuple

from torch import Tensor

SGD, ADAGRAD, ROW_WISE_ADAGRAD, ADAM = range(4)


class Rule(NamedTuple):
    """One step of an optimizer. `step_size` already has any decay and bias correction in it."""

    kind: int
    step_size: float
    weight_decay: float = 0.0
    eps: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0
    sign: float = 1.0


class DeviceStep(NamedTuple):
    """A table's step count, kept on the device so that a CUDA graph advances it.

    The kernels then derive `Rule.step_size` and `Update.noise_key` from it.

    Attributes:
        steps: int64, one element: the steps taken so far.
        key: What `step_key` takes.
    """

    steps: Tensor
    lr: float | Tensor
    lr_decay: float
    key: int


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
        mean_squares: For row-wise Adagrad on a column shard, which cannot know them.
    """

    rows: Tensor
    values: Tensor
    mean_squares: Tensor | None = None


class Update(NamedTuple):
    """A rule, and the stored piece of a table that it changes.

    Attributes:
        weight: Contiguous `[rows, width]`; FP16 and BF16 are rounded stochastically.
        state: FP32. Nothing for SGD, the sum for both Adagrads, the two moments for Adam.
        padding_row: The row of `weight` that never moves, or a number outside it.
        noise_key: Keys the rounding, with `first_row`, `columns` (int64, the table column of
            each stored one) and `dim`, so that it does not depend on how the table is cut.
        slot_rows: int64, if `weight` is a cache's slots: the piece's row in each that changes.
        cache: If `weight` and `state` are a device cache's slots. Rows are then the piece's.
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
    device_step: DeviceStep | None = None
