"""A cache's bookkeeping, on the host: a hash table from rows to slots, and a heap of victims.

`table` holds a slot's number plus one, or zero, with linear probing. `heap` has an entry for each
filled slot. Scores only rise, so an entry's key is brought up to date when it reaches the top.
Slots from `len(heap)` on are the overflow buffer's, and never in the heap.
"""

from typing import Any

import numpy as np

from sharding.kernels.compiler import host_kernel, host_routine

# A slot is no victim while `keep` is at least the call's stamp, or `pin` is the present epoch.
SLOT = np.dtype((np.record, [("row", "i8"), ("keep", "i8"), ("score", "f4"), ("pin", "i4")]))
ENTRY = np.dtype((np.record, [("tie", "i8"), ("key", "f4"), ("slot", "i4")]))


@host_kernel
def find(table: Any, slots: Any, rows: Any, found: Any) -> None:
    """Write each row's slot to `found`, or -1."""
    for index in range(len(rows)):
        found[index] = table[_probe(table, slots, rows[index])] - 1


@host_kernel
def insert(table: Any, slots: Any, start: int, stop: int) -> None:
    """Enter some slots in the table."""
    for slot in range(start, stop):
        table[_probe(table, slots, slots[slot].row)] = slot + 1


@host_kernel
def remove(table: Any, slots: Any, start: int, stop: int) -> None:
    """Take some slots out of the table."""
    for slot in range(start, stop):
        _remove(table, slots, slots[slot].row)


@host_kernel
def touch(
    table: Any,
    slots: Any,
    rows: Any,
    found: Any,
    end: int,
    marks: tuple[int, int, bool],
    gain: float,
) -> tuple[int, int]:
    """Mark each row's slot and write it to `found`. A missing row gets the next from `end` on.

    `marks` is the `keep` and the `pin` to give, and whether this use ends a prefetch's hold.
    Return the number of distinct rows that were there, and the new end.
    """
    hits, (keep, pin, is_use) = 0, marks
    for index in range(len(rows)):
        position = _probe(table, slots, rows[index])
        if not table[position]:
            own = slots[end]
            own.row, own.keep, own.score, own.pin = rows[index], keep, 0, 0
            end += 1
            table[position] = end
        found[index] = table[position] - 1
        own = slots[found[index]]
        hits += own.keep != keep
        own.keep = keep if is_use else max(own.keep, keep)
        own.score, own.pin = own.score + gain, max(own.pin, pin)
    return hits, end


@host_kernel
def promote(
    table: Any,
    slots: Any,
    heap: Any,
    filled: int,
    new: tuple[int, int],
    stamp: int,
    epoch: int,
    by_row: bool,
    places: Any,
    victims: Any,
) -> tuple[int, int]:
    """Move the `new` slots into the cache while it has free slots or victims; close up the rest.

    `places` gets where each now is, and `victims` the row that it displaced, or -1. Return how many
    were promoted, and how many slots are filled. Ties evict the oldest, or `by_row` the last.
    """
    size, promoted = filled, 0
    for old in range(new[0], new[1]):
        if filled < len(heap):
            entry, victims[promoted] = filled, -1
            heap[entry].slot = filled
            filled += 1
        else:
            size, is_victim = _pop_victim(slots, heap, size, stamp, epoch)
            if not is_victim:
                break
            entry, victims[promoted] = size, slots[heap[size].slot].row
            _remove(table, slots, victims[promoted])
        places[promoted] = heap[entry].slot
        _move(table, slots, old, heap[entry].slot)
        heap[entry].key, heap[entry].tie = slots[old].score, -slots[old].row if by_row else stamp
        promoted += 1
    for entry in range(size, filled):
        _sift_up(heap, entry)
    for index in range(promoted, new[1] - new[0]):
        places[index], victims[index] = new[0] + index - promoted, -1
        _move(table, slots, new[0] + index, places[index])
    return promoted, filled


@host_kernel
def renumber(found: Any, first: int, places: Any) -> None:
    """Replace the slots from `first` on by the places that they have moved to."""
    for index in range(len(found)):
        if found[index] >= first:
            found[index] = places[found[index] - first]


@host_kernel
def list_unset(bits: Any, rows: Any) -> Any:
    """Return the positions of the rows whose bits are not set."""
    positions, count = np.empty(len(rows), np.int64), 0
    for index in range(len(rows)):
        positions[count] = index
        count += 1 - (int(bits[rows[index] >> 3]) >> (rows[index] & 7) & 1)
    return positions[:count]


@host_kernel
def set_bits(bits: Any, rows: Any) -> None:
    """Set each row's bit."""
    for row in rows:
        bits[row >> 3] |= 1 << (int(row) & 7)


@host_routine
def _home(table: Any, row: int) -> int:
    mixed = ((row ^ (row >> 29)) & 0x7FFFFFFF) * 2654435761 & 0xFFFFFFFF
    return mixed * len(table) >> 32


@host_routine
def _probe(table: Any, slots: Any, row: int) -> int:
    """Return where a row is in the table, or the empty place where it would go."""
    position = _home(table, row)
    while table[position] and slots[table[position] - 1].row != row:
        position = (position + 1) & (len(table) - 1)
    return position


@host_routine
def _remove(table: Any, slots: Any, row: int) -> None:
    mask, gap = len(table) - 1, _probe(table, slots, row)
    position = (gap + 1) & mask
    while table[position]:
        home = _home(table, slots[table[position] - 1].row)
        if (position - home) & mask >= (position - gap) & mask:
            table[gap], gap = table[position], position
        position = (position + 1) & mask
    table[gap] = 0


@host_routine
def _move(table: Any, slots: Any, old: int, new: int) -> None:
    table[_probe(table, slots, slots[old].row)] = new + 1
    slots[new] = slots[old]


@host_routine
def _pop_victim(slots: Any, heap: Any, size: int, stamp: int, epoch: int) -> tuple[int, bool]:
    """Move entries from the top to just past the heap's end, until one may be evicted."""
    while size:
        own = slots[heap[0].slot]
        is_stale = heap[0].key < own.score
        if is_stale:
            heap[0].key = own.score
        else:
            size -= 1
            _swap(heap, 0, size)
        _sift_down(heap, size)
        if not is_stale and own.keep < stamp and own.pin != epoch:
            return size, True
    return 0, False


@host_routine
def _is_before(a: Any, b: Any) -> bool:
    return (a.key < b.key) | ((a.key == b.key) & (a.tie < b.tie))


@host_routine
def _swap(heap: Any, first: int, second: int) -> None:
    a, b = heap[first], heap[second]
    a.tie, a.key, a.slot, b.tie, b.key, b.slot = b.tie, b.key, b.slot, a.tie, a.key, a.slot


@host_routine
def _sift_down(heap: Any, size: int) -> None:
    parent, child = 0, 1
    while child < size:
        child += _is_before(heap[min(child + 1, size - 1)], heap[child])
        if not _is_before(heap[child], heap[parent]):
            break
        _swap(heap, parent, child)
        parent, child = child, 2 * child + 1


@host_routine
def _sift_up(heap: Any, child: int) -> None:
    while child and _is_before(heap[child], heap[(child - 1) >> 1]):
        _swap(heap, child, (child - 1) >> 1)
        child = (child - 1) >> 1
