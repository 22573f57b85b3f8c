"""The optimizers on the device: a piece's numbers as a record, and one step of some of its rows."""

import numpy as np
import triton
import triton.language as tl

from sharding.kernels import updates
from sharding.kernels.jobs import Records, words_of
from sharding.kernels.triton.launch import Fields
from sharding.kernels.triton.rows import FP16, FP32, pointers, within
from sharding.kernels.triton.search import draw

_SUM_FIELDS = (
    "first_key",  # The keys of its rows, from 0 up. For summed gradients, 0 and their number.
    "end_key",
    "values",  # The address of FP32 rows: where sums go, or summed gradients are.
    "stride",
    "rows",  # The address of their int64 rows, if they are not in their rows' places.
    "squares",  # The address of given mean squares, or 0.
)
# Rows of one width whose gradients are summed together: a piece, or a tile's column range.
GROUP = np.dtype([(name, np.int64) for name in _SUM_FIELDS] + updates.UPDATE.descr)

_GROUP = Fields(GROUP)
_ADAGRAD, _ADAM = tl.constexpr(updates.ADAGRAD), tl.constexpr(updates.ADAM)
ROW_WISE_ADAGRAD = tl.constexpr(updates.ROW_WISE_ADAGRAD)
PARTIAL_ROW_WISE_ADAM = tl.constexpr(updates.PARTIAL_ROW_WISE_ADAM)


def groups_of(records: Records) -> Records:
    """Return a `GROUP` for each `UPDATE`, with the fields of its sums left at 0."""
    words = np.zeros((len(records), words_of(GROUP)), np.int64)
    words[:, len(_SUM_FIELDS) :] = records.view(np.int64).reshape(len(records), -1)
    return words.view(GROUP)[:, 0]


@triton.jit
def number(field: tl.tensor) -> tl.tensor:
    """Return one of a group's float64 fields."""
    return tl.load(field).to(tl.float64, bitcast=True)


@triton.jit
def advance(group: tl.tensor, live: tl.tensor) -> tl.tuple:
    """Count a step of the groups that keep their count here.

    Return each group's step size, noise key and scaled eps.
    """
    address, lr_address = tl.load(group + _GROUP.steps), tl.load(group + _GROUP.lr_address)
    counts, counter = live & (address != 0), address.to(tl.pointer_type(tl.int64))
    step = tl.load(counter, counts, 0) + 1
    given, key = number(group + _GROUP.step_size), tl.load(group + _GROUP.noise_key)
    lr = given + tl.load(lr_address.to(tl.pointer_type(tl.float64)), lr_address != 0, 0.0)
    tl.debug_barrier()
    tl.store(counter, step, counts)
    steps = step.to(tl.float64)
    first = 1 - tl.exp(steps * tl.log(number(group + _GROUP.beta1)))
    second = 1 - tl.exp(steps * tl.log(number(group + _GROUP.beta2)))
    decayed = lr / (1 + (steps - 1) * number(group + _GROUP.lr_decay))
    kind, root = tl.load(group + _GROUP.kind), tl.sqrt(second)
    size = tl.where((kind == _ADAM) | (kind == PARTIAL_ROW_WISE_ADAM), lr * root / first, decayed)
    return (
        tl.where(counts, size, given),
        tl.where(counts, (draw(key, step) >> 1).to(tl.int64), key),
        number(group + _GROUP.eps) * tl.where(counts, root, number(group + _GROUP.eps_scale)),
    )


@triton.jit
def kept_share(group: tl.tensor) -> tl.tensor:
    """Return the share of a row that decoupled weight decay leaves. Without any it is exactly 1."""
    address = tl.load(group + _GROUP.lr_address)
    lr = number(group + _GROUP.lr) + tl.load(
        address.to(tl.pointer_type(tl.float64)), address != 0, 0.0
    )
    return (1 - lr * number(group + _GROUP.decoupled_decay)).to(tl.float32)


@triton.jit
def stored_at(
    field: tl.tensor, row: tl.tensor, slot: tl.tensor, stride: tl.tensor, CACHED: tl.constexpr
) -> tl.tensor:
    """Return each row's address in the weight or the state that a group's field names.

    A cached row that has no slot is in the backing, whose field comes four later.
    """
    addresses = tl.load(field) + slot * stride
    if CACHED:
        backing = tl.load(field + (_GROUP.weight_backing - _GROUP.weight))
        addresses = tl.where(slot >= 0, addresses, backing + row * stride)
    return addresses


@triton.jit
def sum_squares(values: tl.tensor) -> tl.tensor:
    """Return each row's, added in pairs, so that no tile or layout changes a bit of it."""
    ROWS: tl.constexpr = values.shape[0]
    sums = values * values
    for _ in tl.static_range(8):
        if sums.shape[1] > 1:
            sums = tl.sum(tl.reshape(sums, (ROWS, sums.shape[1] // 2, 2)), 2)
    return tl.sum(sums, 1)


@triton.jit
def moving_average(old: tl.tensor, new: tl.tensor, beta_field: tl.tensor) -> tl.tensor:
    """Return one of Adam's moments after a step."""
    return old + (new - old) * (1 - number(beta_field)).to(tl.float32)


@triton.jit
def adapt(
    group: tl.tensor,
    change: tl.tensor,
    row: tl.tensor,
    slot: tl.tensor,
    live: tl.tensor,
    done: tl.tensor,
    KIND: tl.constexpr,
    CACHED: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """Advance the state that some columns have for each weight, and return their direction."""
    COLUMNS: tl.constexpr = change.shape[1]
    width, eps = tl.load(group + _GROUP.width), number(group + _GROUP.eps).to(tl.float32)
    mask = within(live, width - done, COLUMNS, VECTOR)
    firsts = stored_at(group + _GROUP.state, row, slot, 4 * width, CACHED) + 4 * done
    first_state = pointers(firsts, tl.float32, COLUMNS, VECTOR)
    if KIND == _ADAGRAD:
        sums = tl.load(first_state, mask, 0.0) + change * change
        tl.store(first_state, sums, mask)
        change = tl.div_rn(change, tl.sqrt_rn(sums) + eps)
    elif KIND == _ADAM:
        seconds = stored_at(group + _GROUP.second_state, row, slot, 4 * width, CACHED) + 4 * done
        second_state = pointers(seconds, tl.float32, COLUMNS, VECTOR)
        first, second = tl.load(first_state, mask, 0.0), tl.load(second_state, mask, 0.0)
        first = moving_average(first, change, group + _GROUP.beta1)
        second = moving_average(second, change * change, group + _GROUP.beta2)
        tl.store(first_state, first, mask)
        tl.store(second_state, second, mask)
        change = tl.div_rn(first, tl.sqrt_rn(second) + eps)
    elif KIND == PARTIAL_ROW_WISE_ADAM:
        change = moving_average(tl.load(first_state, mask, 0.0), change, group + _GROUP.beta1)
        tl.store(first_state, change, mask)
    return change


@triton.jit
def store_rows(
    group: tl.tensor,
    noise_key: tl.tensor,
    values: tl.tensor,
    addresses: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    done: tl.tensor,
    ENCODING: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Write some columns of rows. In 16 bits a value goes up or down, the nearer the likelier."""
    COLUMNS: tl.constexpr = values.shape[1]
    width = tl.load(group + _GROUP.width)
    mask = within(live, width - done, COLUMNS, VECTOR)
    if ENCODING == FP32:
        tl.store(pointers(addresses + 4 * done, tl.float32, COLUMNS, VECTOR), values, mask)
    else:
        at = done + tl.arange(0, COLUMNS)
        columns = tl.load(group + _GROUP.columns).to(tl.pointer_type(tl.int64))
        names = tl.load(group + _GROUP.slot_rows)
        name = tl.load(names.to(tl.pointer_type(tl.int64)) + row, live & (names != 0), 0)
        row = tl.where(names != 0, name, row)
        firsts = (tl.load(group + _GROUP.first_row) + row) * tl.load(group + _GROUP.dim)
        counters = firsts[:, None] + tl.load(columns + at, at < width, 0)[None, :]
        noise = (draw(noise_key, counters) >> 40).to(tl.int32).to(tl.float32) * 2.0**-24
        bits = values.to(tl.int32, bitcast=True)
        if ENCODING == FP16:
            power = (bits & 0x7F800000).to(tl.float32, bitcast=True)
            spacing = tl.maximum(power, 2.0**-14) * 2.0**-10
            steps = tl.div_rn(values, spacing)
            below = tl.floor(steps)
            rounded = ((below + (steps - below > noise).to(tl.float32)) * spacing).to(tl.float16)
            tl.store(pointers(addresses + 2 * done, tl.float16, COLUMNS, VECTOR), rounded, mask)
        else:
            # By its bits, since a GPU's division may take the smallest spacings for zero.
            part = (bits & 0xFFFF).to(tl.float32) * 2.0**-16
            grows = tl.where(bits < 0, 1 - part <= noise, part > noise) & (values == values)
            halves = ((bits >> 16) + grows.to(tl.int32)).to(tl.int16)
            tl.store(pointers(addresses + 2 * done, tl.int16, COLUMNS, VECTOR), halves, mask)
