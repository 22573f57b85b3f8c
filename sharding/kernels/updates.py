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


class Update(NamedTuple):
    """A rule, and the stored piece of a table that it changes.

    Attributes:
        weight: Contiguous `[rows, width]`; FP16 and BF16 are rounded stochastically.
        state: FP32. Nothing for SGD, the sum for both Adagrads, the two moments for Adam.
        padding_row: The row of `weight` that never moves, or a number outside it.
        noise_key: Keys the rounding, with `first_row`, `columns` (int64, the table column of
            each stored one) and `dim`, so that it does not depend on how the table is cut.
        slot_rows: int64, if `weight` is a cache's slots: the piece's row in each that changes.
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
