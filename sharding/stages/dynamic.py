"""A collection's dynamic tables: numbering a batch's ids, and resolving them where they are held.

The stages route numbers as they do a static table's rows. Each band's distinct ids follow the
requests, and their counts end the sizes, so no exchange is added. Only `lookup` changes a table.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from planner.spec.placement import ModulePlan
from sharding.comm.transport import CommBuffer
from sharding.kernels.backend import Backend, Call, Slots
from sharding.kernels.dynamic import NUMBERED_TABLE, Numbered, stamp_of
from sharding.kernels.jobs import Flags, Ints
from sharding.kernels.memory import upload
from sharding.kernels.routing import ALIGNMENT_BYTES, Batch
from sharding.optim.admission import Table, resolve_ids
from sharding.stages.routing_table import row_edges
from sharding.tables.dynamic.store import PendingCall

_ID_BYTES = 16


@dataclass(eq=False)
class DynamicCall:
    """One call's ids of a collection's dynamic tables.

    Attributes:
        batch: The input, with its own ids.
        sent: For each rank, the spans of `numbered.distinct` that it gets.
        counts: `[ranks, bands held here]`, the distinct ids from each rank.
        distinct: Those ids, rank by rank, in `spans` as the kernels take them.
        versions: Each store's, when the ids were resolved.
    """

    batch: Batch
    numbered: Any
    sent: list[Ints]
    counts: Ints
    distinct: Any = None
    spans: Any = None
    versions: list[tuple[int, int]] = field(default_factory=list)
    has_stamped: bool = False
    pending: PendingCall | None = None

    @property
    def sent_bytes(self) -> list[int]:
        """What the ids add to the request for each rank."""
        return [_padded(int(spans[:, 1].sum())) for spans in self.sent]


class DynamicTables:
    """What a plan fixes for a collection's dynamic tables, on one rank.

    Args:
        tables: By their numbers in the collection.
    """

    def __init__(
        self,
        tables: Mapping[int, Table],
        plan: ModulePlan,
        names: Sequence[str],
        backend: Backend[Any, Any],
    ) -> None:
        self.tables, self._backend = tables, backend
        routing = self._routing = backend.routing
        first_rows, records = list[int](), []
        for number, (_, info, _) in tables.items():
            edges, own = row_edges(plan[names[number]])[:-1], routing.bands.tables[number]
            lookups = own["first_lookup"], own["lookups"]
            records.append((info.config.num_embeddings, *lookups, len(first_rows), len(edges)))
            first_rows += edges
        self._records, self._first_rows = np.array(records, NUMBERED_TABLE), np.array(first_rows)

        # Here bands are counted among those of the dynamic tables, which `_bands` lists.
        self._bands = np.flatnonzero(np.isin(routing.band_table, list(tables)))
        tiles = (routing.asked[routing.asked["peer"] == r] for r in range(routing.world_size))
        self.held = [np.flatnonzero(np.isin(self._bands, own["band"])) for own in tiles]
        self.held[routing.rank] = np.flatnonzero(np.isin(self._bands, routing.local["band"]))
        first = routing.rank - routing.rank % plan.world_size
        self._group = range(first, first + plan.world_size)
        self.held = self.held[first : self._group.stop] * (routing.world_size // plan.world_size)
        self._own_bands = self._bands[self.held[routing.rank]]
        own_tables = routing.band_table[self._own_bands]
        self._numbers, self._own_tables = np.unique(own_tables, return_inverse=True)
        self._pieces = [tables[number] for number in self._numbers.tolist()]
        # Each count that is sent: its rank, and its place before the end of that rank's message.
        sent = [len(own) * (rank != routing.rank) for rank, own in enumerate(self.held)]
        self._count_ranks = np.repeat(np.arange(len(sent)), sent)
        self._count_offsets = np.concatenate([np.arange(-count, 0) for count in sent])

    def number(self, batch: Batch, trained: Flags) -> tuple[Batch, DynamicCall]:
        """Return the batch to route, which has numbers in place of these tables' ids."""
        routing, backend = self._routing, self._backend
        is_distinct = len(set(batch.keys.tolist())) == len(batch.keys)
        own = batch if is_distinct else _by_lookup(batch)
        numbered: Numbered = backend.dynamic.number(
            self._records, self._first_rows, own, backend.buffers
        )
        spans = to_copies = numbered.spans
        if routing.has_replicas or len(self._group) < routing.world_size:
            # A copy is sent ids only so that it can admit them, and apply their gradients.
            to_copies = spans * trained[routing.band_table[self._bands], None]
            spans = np.where(routing.band_is_replicated[self._bands, None], to_copies, spans)
        sent = [(spans if r in self._group else to_copies)[own] for r, own in enumerate(self.held)]
        sent[routing.rank] = spans[:0]
        counts = np.zeros((routing.world_size, len(self._own_bands)), np.int64)
        counts[routing.rank] = numbered.spans[self.held[routing.rank], 1]
        return replace(own, values=numbered.values), DynamicCall(batch, numbered, sent, counts)

    def write_counts(self, call: DynamicCall, messages: Tensor, words: Sequence[int]) -> None:
        """End each rank's message of sizes with the distinct ids for each of its bands."""
        places, counts = (
            np.cumsum(words)[self._count_ranks] + self._count_offsets,
            np.concatenate(call.sent)[:, 1],
        )
        if messages.is_cpu:
            messages.numpy().view(np.int64)[places] = counts
        else:
            messages.view(torch.int64).index_copy_(
                0, *upload(np.stack([places, counts]), messages.device)
            )

    def read_counts(self, call: DynamicCall, messages: Ints) -> None:
        """Take those counts from the other ranks' messages."""
        ranks, bands = call.counts.shape
        words = messages.view(np.int64).reshape(ranks - 1, -1)
        call.counts[np.arange(ranks) != self._routing.rank] = words[:, words.shape[1] - bands :]

    def received_bytes(self, call: DynamicCall) -> list[int]:
        """Return what the ids add to the request from each rank."""
        totals = enumerate(call.counts.sum(axis=1).tolist())
        return [_padded(total) * (rank != self._routing.rank) for rank, total in totals]

    def pack(self, call: Call, send_buffer: CommBuffer) -> None:
        """Put each rank's ids after its request."""
        for rank, spans in enumerate(call.dynamic.sent):
            if count := int(spans[:, 1].sum()):
                out = _ids_after(send_buffer, rank, call.asked.request_bytes[rank], count)
                self._backend.dynamic.collect(call.dynamic.numbered.distinct, spans, out)

    def resolve(self, call: Call, *, admits: bool) -> None:
        """Set the call's `slots`. If it `admits`, its trained tables stamp, admit and evict."""
        own, routing, backend = call.dynamic, self._routing, self._backend
        if not self._pieces:
            return
        if own.distinct is None:
            own.distinct = self._join(call)
        counts = own.counts
        starts = np.full((routing.world_size, len(routing.band_table)), -1)
        starts[:, self._own_bands] = firsts = counts.cumsum().reshape(counts.shape) - counts
        spans = np.empty((*counts.T.shape, 3), np.int64)
        spans[..., 0], spans[..., 1], spans[..., 2] = self._own_tables[:, None], firsts.T, counts.T
        own.spans, own.has_stamped = spans.reshape(-1, 3), admits
        trains = (call.trained[self._numbers] & admits).tolist()
        given = own.distinct, own.spans, backend.buffers
        call.slots = Slots(starts, resolve_ids(type(backend), self._pieces, trains, *given))
        own.versions = [store.version for _, _, store in self._pieces]

    def pin(self, call: Call, is_open: Callable[[], bool]) -> None:
        """Keep a call's rows from eviction while it awaits its update."""
        if call.slots is None:
            return
        own, spans, rows = call.dynamic, call.dynamic.spans, call.slots.rows

        def slots(table: int) -> Tensor:
            parts = spans[spans[:, 0] == table, 1:].tolist()
            return torch.cat([rows[:0], *(rows[start : start + count] for start, count in parts)])

        own.pending = PendingCall(is_open, slots, own.has_stamped)
        for index in np.flatnonzero(call.trained[self._numbers]).tolist():
            self._pieces[index][2].pin(own.pending, index)

    def refresh(self, call: Call) -> None:
        """Find a call's ids again for backward, if a load or a later step could have moved them."""
        own, backend = call.dynamic, self._backend
        if call.slots and own.versions != [store.version for _, _, store in self._pieces]:
            starts, rows = call.slots
            # An id that has expired since may still have its row.
            pieces = [
                s.buckets(admits=False)._replace(oldest=stamp_of(0)) for *_, s in self._pieces
            ]
            found = backend.dynamic.resolve(pieces, own.distinct, own.spans, backend.buffers)
            call.slots = Slots(starts, found.slots.where(rows >= 0, -1))

    def _join(self, call: Call) -> Tensor:
        """Return the ids from all ranks, and let go of this rank's for the others."""
        own, rank, start = call.dynamic, self._routing.rank, 0
        totals = own.counts.sum(axis=1).tolist()
        joined = self._backend.buffers.take((sum(totals), 2), torch.int64)
        for sender, count in enumerate(totals):
            out, start = joined[start : start + count], start + count
            if count and sender == rank:
                spans = own.numbered.spans[self.held[rank]]
                self._backend.dynamic.collect(own.numbered.distinct, spans, out)
            elif count:
                out.copy_(
                    _ids_after(call.requests, sender, call.served.request_bytes[sender], count)
                )
        own.numbered = None
        return joined


def _padded(ids: int) -> int:
    return _ID_BYTES * ids + -_ID_BYTES * ids % ALIGNMENT_BYTES


def _ids_after(buffer: CommBuffer, rank: int, request_bytes: int, count: int) -> Tensor:
    start = buffer.starts[rank] + request_bytes
    return buffer.tensors[rank][start : start + _ID_BYTES * count].view(torch.int64).view(count, 2)


def _by_lookup(batch: Batch) -> Batch:
    """Return the batch with a key for each lookup, since each table numbers an id its own way."""
    values, lengths, weights = zip(*map(batch.part, range(len(batch.keys))), strict=True)
    return Batch(
        torch.cat(values),
        torch.cat(lengths),
        None if batch.weights is None else torch.cat(weights).detach(),
        batch.size,
        [batch.names[key] for key in batch.keys],
        np.arange(len(batch.keys)),
        batch.pooled,
        key_bounds=np.append(0, batch.lookup_ids.cumsum()),
    )
