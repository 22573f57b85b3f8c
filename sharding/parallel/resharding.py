"""Moving a wrapped model's tables, and their optimizer state, to another plan."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from planner import PlannerError, ShardingPlan
from planner.spec.discovery import find_collections
from planner.spec.errors import format_bytes
from planner.spec.placement import ModulePlan, Piece, TablePlan
from sharding.base.errors import ExchangeError
from sharding.comm.context import ShardingContext
from sharding.kernels.memory import allocate
from sharding.modules.sharded import ShardedCollection
from sharding.optim.combined import plain_optimizers
from sharding.optim.registry import registered_optimizers
from sharding.optim.state_dicts import whole_state
from sharding.parallel.checks import describe_plan
from sharding.tables.boxes import (
    Box,
    Part,
    Region,
    box_shape,
    copy_overlaps,
    intersect,
    local_shape,
    split_parts,
    table_regions,
    volume,
)
from sharding.tables.changes import RowChanges, changes_of, stop_tracking
from sharding.tables.info import Placement, TableInfo, job_pieces, place_table, table_info
from sharding.tables.shard import LocalShard

ROUND_BYTES = 64 * 2**20
Holders = Mapping[int, Sequence[Region]]


@dataclass(slots=True)
class LiveTable:
    """A sharded table, and where each tensor of optimizer state that goes with it is kept.

    Attributes:
        plan: Of each of `replicas` groups.
        shared_plans: The plans of the tables of later collections that share its weight.
    """

    path: str
    shard: LocalShard
    info: TableInfo
    plan: TablePlan
    replicas: int
    world_size: int
    state: list[tuple[dict[str, Any], str]]
    shared_plans: dict[str, TablePlan] = field(default_factory=dict)

    def tensors(self) -> list[tuple[Tensor, tuple[int, ...]]]:
        """Return the weight, any ids, stamps and marks, and the state, with their whole shapes."""
        store, changes, local = self.shard.dynamic, self.changes, [self.shard.weight.detach()]
        local += [store.ids, store.stamps] if store else []
        local += [changes.marks] if changes else []
        local += [state[name] for state, name in self.state]
        return [(tensor, self.shard.whole_shape[: tensor.dim()]) for tensor in local]

    @property
    def changes(self) -> RowChanges | None:
        """The rows that incremental saves have yet to write, if there are such saves."""
        changes = changes_of(self.shard.weight)
        return changes if changes and changes.baselines else None

    def watched(self) -> tuple[dict[str, Tensor], Tensor | None]:
        """Return the tensors as `RowChanges` takes them."""
        named = {"": self.shard.weight} | {name: state[name] for state, name in self.state}
        return named, self.shard.dynamic.stamps if self.shard.dynamic else None

    def regions(self, piece: Piece, shape: tuple[int, ...]) -> tuple[Region, ...]:
        """Return a piece's regions of one of the tensors."""
        config = self.shard.config
        return table_regions(piece, config.embedding_dim, shape, config.data_type.packing)

    def pieces(self, plan: ShardingPlan | None = None) -> dict[int, Piece]:
        """Return what each rank of the job holds now, or would under a plan."""
        if plan is None:
            return job_pieces(self.plan, self.replicas, self.world_size)
        return job_pieces(plan[self.path][self.plan.name], plan.replicas, self.world_size)

    def holders(self, pieces: Mapping[int, Piece], shape: tuple[int, ...]) -> Holders:
        """Return each rank's regions of one of the tensors."""
        return {rank: self.regions(piece, shape) for rank, piece in pieces.items()}

    def bytes_by_rank(self, plan: ShardingPlan | None = None, *, first: int = 0) -> Any:
        """Return what each rank holds of the tensors from the `first` on, or would under a plan."""
        held, pieces = np.zeros(self.world_size, dtype=np.int64), self.pieces(plan)
        for tensor, shape in self.tensors()[first:]:
            for rank, regions in self.holders(pieces, shape).items():
                held[rank] += sum(volume(region.box) for region in regions) * tensor.itemsize
        return (held * (self.plan.cache_ratio or 1)).astype(np.int64)


def find_optimizers(model: nn.Module, context: ShardingContext) -> dict[Tensor, list[Optimizer]]:
    """Return the optimizers that are known to hold each table. Collective."""
    weights = [param for param in model.parameters() if table_info(param)]
    return registered_optimizers(weights, lambda own: context.gather(own, "resharding"))


def find_tables(
    model: nn.Module, registered: Mapping[Tensor, Sequence[Optimizer]], given: Any
) -> list[LiveTable]:
    """Return the model's tables, with the state of their registered optimizers and the given."""
    listed = plain_optimizers(given)
    if strays := [each for each in listed if not isinstance(each, Optimizer)]:
        raise TypeError(f"optimizer must be an optimizer or a list, got {type(strays[0]).__name__}")
    tables: dict[LocalShard, LiveTable] = {}
    for path, collection in find_collections(model).items():
        own = collection._state
        for shard, info, config in zip(own.shards, own.infos, own.configs, strict=True):
            weight, name = shard.weight, config.name
            if shard in tables:
                tables[shard].shared_plans[path] = own.plan[name]
                continue
            if weight.grad is not None and bool(_values(weight.grad).any()):
                raise ValueError(
                    f"table {name!r} has a gradient, which resharding would drop; call step() and "
                    f"then zero_grad() first"
                )
            optimizers = dict.fromkeys([*registered.get(weight, ()), *listed])
            states = [each.state[weight] for each in optimizers if weight in each.state]
            kept = [
                (state, entry)
                for state in states
                for entry, value in sorted(state.items())
                if isinstance(whole_state(weight, value), Tensor) and value.dim()
            ]
            tables[shard] = LiveTable(
                path, shard, info, own.plan[name], own.groups.count, own.context.world_size, kept
            )
    return list(tables.values())


def describe_move(tables: Sequence[LiveTable], plan: ShardingPlan) -> dict[str, str]:
    """Return, by subject, everything that must be the same on every rank."""
    if not isinstance(plan, ShardingPlan):
        raise TypeError(f"plan must be a ShardingPlan, got {type(plan).__name__}")
    return describe_plan(plan) | {
        f"the optimizer state of table {table.plan.name!r} of {table.path!r}": repr(
            [(name, state[name].dim(), state[name].dtype) for state, name in table.state]
        )
        for table in tables
    }


def refuse_cache_changes(tables: Sequence[LiveTable], plan: ShardingPlan) -> None:
    """Raise if a table would move while behind a cache, or gain or lose one."""
    for table in tables:
        old = table.plan.cache_ratio, table.pieces()
        new = plan[table.path][table.plan.name].cache_ratio, table.pieces(plan)
        if (old[0] or new[0]) and old != new:
            raise PlannerError(
                f"table {table.plan.name!r} is cached before or after, so it cannot move without "
                f"a disk; leave it as it is, or save a checkpoint and load that under the new plan"
            )


def refuse_oversized_state(
    tables: Sequence[LiveTable], plan: ShardingPlan, room_bytes: Sequence[int]
) -> None:
    """Raise if the state that the tables have would not fit beside them under `plan`."""
    needs = np.zeros(len(room_bytes), dtype=np.int64)
    for table in tables:
        first = len(table.tensors()) - len(table.state)
        needs += table.bytes_by_rank(plan, first=first)
    for rank, (need, room) in enumerate(zip(needs.tolist(), room_bytes, strict=True)):
        if need > room:
            raise PlannerError(
                f"the tables have {format_bytes(need)} of optimizer state for rank {rank}, but the "
                f"plan leaves {format_bytes(room)}; plan with the optimizer= that is in use"
            )


def move_tables(
    tables: Sequence[LiveTable],
    plan: ShardingPlan,
    room_bytes: tuple[int, ...],
    context: ShardingContext,
) -> None:
    """Move the tables one at a time, each wholly or not at all. Collective.

    A plan has one number of replicas, so after a failure on the way to another, they move back.
    """
    with ExitStack() as undo:
        for table in _low_peak_order(tables, plan):
            before = table.plan, table.info.placement, table.shared_plans
            new = plan[table.path][table.plan.name]
            shared = {path: plan[path][own.name] for path, own in table.shared_plans.items()}
            changes_groups = table.replicas != plan.replicas
            _place(table, new, place_table(new, context, room_bytes, plan.replicas), shared)
            if changes_groups:
                undo.callback(_move_back, table, *before)
        undo.pop_all()


def _place(
    table: LiveTable, plan: TablePlan, placement: Placement, shared_plans: dict[str, TablePlan]
) -> None:
    if placement.pieces != table.pieces():
        _move(table, placement)
    table.plan, table.replicas, table.shared_plans = plan, placement.groups.count, shared_plans
    table.info.placement = placement
    if store := table.shard.dynamic:
        store.is_primary = placement.is_primary


def _move_back(table: LiveTable, plan: TablePlan, placement: Any, shared_plans: Any) -> None:
    # Without the other ranks nothing can move, and the job is over.
    if not isinstance(sys.exception(), ExchangeError):
        _place(table, plan, placement, shared_plans)


def rebuild_routing(
    model: nn.Module, tables: Sequence[LiveTable], context: ShardingContext, **assumed: Any
) -> ShardingPlan:
    """Make each collection use its tables where they now are, and return that plan."""
    plans, replicas = {}, {table.replicas for table in tables} or {1}
    if len(replicas) > 1:
        for collection in find_collections(model).values():
            collection._state.retire()
        raise ExchangeError(
            f"resharding stopped with tables in {sorted(replicas)} replica groups at once, and "
            f"the model cannot run; restart from a checkpoint"
        )
    (count,) = replicas
    for path, collection in find_collections(model).items():
        own = [t.plan if t.path == path else t.shared_plans.get(path) for t in tables]
        plans[path] = ModulePlan(tuple(filter(None, own)), context.world_size // count)
        if isinstance(collection, ShardedCollection):
            collection._state = collection._state.with_plan(plans[path], count)
    return ShardingPlan(plans, replicas=count, **assumed)


def _values(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def _low_peak_order(tables: Sequence[LiveTable], plan: ShardingPlan) -> Iterator[LiveTable]:
    """Yield next the table that frees the most of the fullest rank, to keep the peak low."""
    if not tables:
        return
    before = np.stack([table.bytes_by_rank() for table in tables])
    gains = np.stack([table.bytes_by_rank(plan) for table in tables]) - before
    held, waiting = before.sum(axis=0), list(range(len(tables)))
    while waiting:
        index = waiting.pop(gains[waiting, held.argmax()].argmin())
        held += gains[index]
        yield tables[index]


def _move(table: LiveTable, placement: Placement) -> None:
    context, piece = placement.context, placement.piece
    what = f"resharding table {table.plan.name!r}"
    pieces, group = table.pieces(), context.replica_groups(table.replicas).ranks

    def prepare() -> Mapping[Tensor, Move]:
        moves = {}
        for old, shape in table.tensors():
            own = local_shape(table.regions(piece, shape))
            new = allocate(own, old.dtype, old.device)
            holders = table.holders(pieces, shape), table.holders(placement.pieces, shape)
            moves[new] = plan_move(old, new, *holders, context, group)
        return moves

    if (changes := changes_of(table.shard.weight)) and (snapshot := changes.snapshot):
        snapshot.wait()
    stop_tracking(table.shard.weight)
    # Only one column shard's marks move, so what another has found must be in them.
    if (changes := table.changes) and any(context.gather(changes.check(*table.watched()), what)):
        changes.mark_all()
    moves = context.run_and_sync_errors(prepare, what)
    rounds = np.max(context.gather([move.rounds for move in moves.values()], what), axis=0)
    for move, count in zip(moves.values(), rounds.tolist(), strict=True):
        run_move(move, count, context, what)
    weight, *state = moves
    table.shard.weight.grad = None
    table.shard.take_piece(piece, weight)
    if store := table.shard.dynamic:
        store.take_piece(piece.rows, state.pop(0), state.pop(0))
    if changes:
        changes.marks = state.pop(0)
    table.info.columns = torch.tensor(piece.columns, device=context.device)
    for (holder, name), tensor in zip(table.state, state, strict=True):
        holder[name] = tensor
    if changes:
        changes.watch(*table.watched())


class Move(NamedTuple):
    """One rank's side of a move.

    Attributes:
        sent: The boxes that go to each rank.
        received: The boxes that come from each rank.
    """

    sources: list[Part]
    targets: list[Part]
    sent: list[list[Box]]
    received: list[list[Box]]
    dtype: torch.dtype

    @property
    def rounds(self) -> int:
        """How many exchanges keep this rank's messages within `ROUND_BYTES`."""
        sizes = (
            sum(volume(box) for own in side for box in own) for side in (self.sent, self.received)
        )
        return -(-max(sizes) * self.dtype.itemsize // ROUND_BYTES)


def plan_move(
    old: Tensor,
    new: Tensor,
    before: Holders,
    after: Holders,
    context: ShardingContext,
    group: range,
) -> Move:
    """Return how this rank's `old` piece and the others' become their `new` ones.

    The rank's `group` holds a whole copy of the old ones, so nothing passes between groups.
    """
    rank, ranks = context.rank, range(context.world_size)
    return Move(
        split_parts(old, before[rank]) if rank in before else [],
        split_parts(new, after[rank]) if rank in after else [],
        [_boxes_to_send(before, after, rank, other) if other in group else [] for other in ranks],
        [_boxes_to_send(before, after, other, rank) if other in group else [] for other in ranks],
        old.dtype,
    )


def run_move(move: Move, rounds: int, context: ShardingContext, what: str) -> None:
    """Fill the targets. Collective: every rank must give the same number of rounds."""
    copy_overlaps(move.targets, move.sources)
    for turn in range(rounds):
        sent, out_bytes, outgoing = _message(move, move.sent, turn, rounds, context)
        received, in_bytes, incoming = _message(move, move.received, turn, rounds, context)
        copy_overlaps(outgoing, move.sources)
        context.results.all_to_all(sent, out_bytes, received, in_bytes, what)()
        copy_overlaps(move.targets, incoming)


def _boxes_to_send(before: Holders, after: Holders, sender: int, receiver: int) -> list[Box]:
    """Return what the receiver needs of the sender's primary boxes, unless it has a copy."""
    kept = [region.box for region in before.get(receiver, ())]
    return [
        common
        for box, is_primary in before.get(sender, ())
        for needed, _ in after.get(receiver, ())
        if is_primary
        and (common := intersect(box, needed)) is not None
        and not any(intersect(common, own) == common for own in kept)
    ]


def _message(
    move: Move, boxes: Sequence[Sequence[Box]], turn: int, rounds: int, context: ShardingContext
) -> tuple[Tensor, list[int], list[Part]]:
    """Return a buffer for one round's share of every box, its bytes by rank, and its parts."""
    shares = [
        [
            (rows[len(rows) * turn // rounds : len(rows) * (turn + 1) // rounds], *rest)
            for rows, *rest in own
        ]
        for own in boxes
    ]
    flat = [box for own in shares for box in own]
    buffer = torch.empty(sum(map(volume, flat)), dtype=move.dtype, device=context.device)
    views = buffer.split([volume(box) for box in flat]) if flat else ()
    parts = [Part(box, view.view(box_shape(box))) for box, view in zip(flat, views, strict=True)]
    return buffer, [sum(map(volume, own)) * move.dtype.itemsize for own in shares], parts
