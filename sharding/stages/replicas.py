"""Adding up a collection's gradients over the replica groups, when a backward pass ends.

The copies of a rank's pieces are a collection of `data_parallel` tables, with one rank from each
group. Its batch is the rows that the group has touched, and its gradient their sums. So the routing
and kernels that keep such tables equal, bit for bit, do the same for the groups.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from planner.spec.placement import ModulePlan, Shard, TablePlan
from sharding.base.torch_compat import profiled
from sharding.comm.context import ShardingContext
from sharding.comm.replica_groups import ReplicaGroups
from sharding.kernels.backend import Backend, Call
from sharding.kernels.jobs import Flags
from sharding.kernels.memory import upload
from sharding.kernels.routing import Batch
from sharding.kernels.updates import Updates
from sharding.stages.routing_table import build_routing_table
from sharding.stages.wire_dtype import Sizes, Wire
from sharding.tables.configs import EmbeddingConfig, FeatureBinding

_ROWS, _SUMS = range(2)


class JobGradients(NamedTuple):
    """The update jobs whose adjoints add up to all groups' gradient of a rank's pieces.

    Attributes:
        numbers: What `backend` calls each table that it knows. It may know only those held.
        memory: Whatever the jobs read, besides what they keep themselves.
    """

    backend: Backend[Any, Any]
    jobs: Sequence[Any]
    numbers: dict[int, int] | None = None
    memory: object = None

    def sum_by_row(self, tables: list[int], scale: float) -> dict[int, tuple[Tensor, Tensor]]:
        """Return the sorted rows and their scaled sums, for each of these tables that it knows."""
        known = tables if self.numbers is None else [n for n in tables if n in self.numbers]
        sums = self.backend.sum_by_row(self.jobs, self._own(known), scale) if known else []
        return dict(zip(known, sums, strict=True))

    def sum_and_update(self, updates: Updates, scale: float, skip: Tensor | None) -> None:
        """Do what the back end's method does."""
        own = updates._replace(tables=self._own(updates.tables))
        self.backend.sum_and_update(self.jobs, own, scale, skip)

    def _own(self, tables: list[int]) -> list[int]:
        return tables if self.numbers is None else [self.numbers[table] for table in tables]


class ReplicaExchange:
    """What a plan fixes for the exchange among the copies of one rank's pieces of a collection.

    Args:
        backend: The collection's own. The rank must hold some of its rows.
    """

    def __init__(
        self,
        backend: Backend[Any, Any],
        context: ShardingContext,
        groups: ReplicaGroups,
        wire_dtype: torch.dtype | None,
    ) -> None:
        self._group_backend, self._context, self._transport = backend, context, groups.across
        # A hot row's sum over a whole group would pass the range of FP16.
        dtype = None if wire_dtype is torch.float16 else wire_dtype
        self._wire = Wire(groups.across, context.buffers, dtype, has_copies=True)
        held = [table for table, rows in enumerate(backend.routing.piece_rows) if rows]
        self._held, self._numbers = np.array(held), {table: n for n, table in enumerate(held)}
        self._names = list(map(str, held))
        configs, plans = [], []
        for table, name in zip(held, self._names, strict=True):
            shape = backend.routing.piece_rows[table], backend.routing.piece_widths[table]
            copies = tuple(Shard(group, *map(range, shape)) for group in range(groups.count))
            configs.append(EmbeddingConfig(*shape, name))
            plans.append(TablePlan(name, *shape, copies))
        lookups = [FeatureBinding(n, name, name) for n, name in enumerate(self._names)]
        plan, rank = ModulePlan(tuple(plans), groups.count), groups.copies.index(context.rank)
        routing = build_routing_table(configs, lookups, plan, rank, weighted=False)
        self._backend = type(backend)(routing, context.device, context.buffers)
        # A message of sizes has a word of header, and two for each tile.
        self._words = [(1 + 2 * n) * (peer != rank) for peer, n in enumerate(routing.tile_counts)]

    def add_up(self, jobs: Sequence[Any], trained: Flags, what: str) -> JobGradients:
        """Return all groups' gradients, given the update jobs of this one's calls. Collective."""
        backend, trains = self._backend, trained[self._held]
        if not trains.any():
            return JobGradients(self._group_backend, jobs)
        self._context.wait_for_exchanges(what)
        rows, sums = self._sum_in_group(jobs, trains)
        with profiled("shardwise.replicas"):
            call = self._route(rows, trains, what)
            requests = self._transport.new_buffer(call.asked.request_bytes)
            backend.pack_requests(call, requests)
            wait = self._transport.send(requests, call.served.request_bytes, _ROWS, what)
            raw = [0] * len(self._words)
            sent, received = (Sizes(each.gradient_bytes, raw) for each in (call.asked, call.served))
            gradients = backend.routing.locate(sums, pooled=False)
            send_buffer = self._wire.new_buffer(sent.whole)
            backend.scatter_add(call, gradients, send_buffer, 0)
            wait_for_sums = self._wire.send(send_buffer, sent, received, _SUMS, what)
            call.requests, recv_buffer = wait(), wait_for_sums()
        added = backend.build_update_jobs(call, gradients, send_buffer, recv_buffer, 0)
        return JobGradients(backend, [added], self._numbers, (call, send_buffer, recv_buffer))

    def _sum_in_group(self, jobs: Sequence[Any], trains: Flags) -> tuple[list[Tensor], ...]:
        """Return each held table's touched rows, and then their sums. Frozen tables have none."""
        tables = self._held[trains].tolist()
        found = dict(zip(tables, self._group_backend.sum_by_row(jobs, tables, 1.0), strict=True))
        rows, sums = next(iter(found.values()))
        pairs = [found.get(table, (rows[:0], sums[:0])) for table in self._numbers]
        return tuple(map(list, zip(*pairs, strict=True)))

    def _route(self, rows: list[Tensor], trains: Flags, what: str) -> Call:
        """Return the call for these rows, once the copies have exchanged their counts."""
        backend, context = self._backend, self._context
        counts = np.array([len(own) for own in rows])
        values, lengths, keys = torch.cat(rows), upload(counts, context.device), range(len(rows))
        batch = Batch(values, lengths, None, 1, self._names, np.array(keys), pooled=False)
        batch.key_bounds = np.append(0, counts.cumsum())
        call: Any = backend.route(batch, trains)
        sizes = [8 * words for words in self._words]
        received = torch.empty(sum(sizes), dtype=torch.uint8, device=context.device)
        sent = backend.write_sizes(call, [0], self._words)
        self._transport.all_to_all(sent, sizes, received, sizes, what)()
        backend.read_sizes(call, received, 1, partial(context.download, what=what))()
        return call
