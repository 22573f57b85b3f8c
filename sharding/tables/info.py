"""What a table's parameter knows about itself, so that optimizers can be given bare parameters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from planner.spec.placement import Piece, TablePlan, cache_rows
from sharding.kernels.hashing import step_key
from sharding.tables.configs import TableConfig

if TYPE_CHECKING:
    from sharding.comm.context import ShardingContext
    from sharding.comm.replica_groups import ReplicaGroups


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Placement:
    """Where a sharded table lives.

    Attributes:
        pieces: What each rank of the job holds, without the ranks that hold nothing.
        piece: This rank's piece, which may have no rows.
        replicated: Whether the table is `data_parallel`. Others have one copy in each group.
        state_room_bytes: The memory that the plan leaves each rank for all its tables' state.
    """

    context: "ShardingContext"
    groups: "ReplicaGroups"
    pieces: Mapping[int, Piece]
    piece: Piece
    replicated: bool
    splits_columns: bool
    state_room_bytes: tuple[int, ...]
    cache_ratio: float | None

    def __post_init__(self) -> None:
        self.context.users[id(self)] = self

    @property
    def is_copy(self) -> bool:
        """Whether a lower rank holds the same piece."""
        return self.context.rank != (0 if self.replicated else self.groups.copies[0])

    @property
    def is_primary(self) -> bool:
        """Whether this rank is the first of those that hold its rows."""
        return self.piece.cols[0].start == 0 and not self.is_copy

    @property
    def primary_pieces(self) -> dict[int, Piece]:
        """The pieces of the first copy of the table, by rank."""
        ranks = 1 if self.replicated else len(self.groups.ranks)
        return {rank: piece for rank, piece in self.pieces.items() if rank < ranks}

    def device_rows(self, piece: Piece) -> int:
        """Return how many of a piece's rows are in its rank's device memory."""
        return cache_rows(len(piece.rows), self.cache_ratio)


def job_pieces(plan: TablePlan, replicas: int, world_size: int) -> dict[int, Piece]:
    """Return what each rank of all replica groups holds, without those that hold nothing."""
    pieces, firsts = plan.pieces(), range(0, world_size, world_size // replicas)
    return {first + rank: piece for first in firsts for rank, piece in pieces.items()}


def place_table(
    plan: TablePlan,
    context: "ShardingContext",
    state_room_bytes: tuple[int, ...],
    replicas: int = 1,
) -> Placement:
    """Return a table's plan as this rank sees it. The context must know those replica groups."""
    pieces, dim = job_pieces(plan, replicas, context.world_size), plan.embedding_dim
    piece = pieces.get(context.rank, Piece(range(0), (range(dim),)))
    splits_columns = any(each.width < dim for each in pieces.values())
    return Placement(
        context,
        context.replica_groups(replicas),
        pieces,
        piece,
        plan.is_replicated,
        splits_columns,
        state_room_bytes,
        plan.cache_ratio,
    )


@dataclass(eq=False, slots=True)
class TableInfo:
    """Marks a parameter as a table.

    Attributes:
        key: Keys the table's default values and its stochastic rounding.
        columns: int64, the table column of each stored column.
        fused: The optimizer that runs in backward: its class and its arguments.
        replaced: Whether wrapping has put a sharded table in this one's place.
        is_for_serving: Whether the table is one of a quantized collection, in whatever type.
    """

    config: TableConfig
    key: int
    columns: Tensor
    placement: Placement | None = None
    fused: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None
    replaced: bool = False
    is_for_serving: bool = False

    @property
    def rounding_key(self) -> int:
        """What the keys of each step's stochastic rounding are drawn from."""
        return step_key(self.key, -1)


def table_info(parameter: Tensor) -> TableInfo | None:
    """Return a table's info, or `None` for any other parameter."""
    return getattr(parameter, "_table_info", None)


def hook_refusal(info: TableInfo) -> str:
    """Return the message for a gradient hook on a table that is, or is about to be, sharded."""
    return (
        f"table {info.config.name!r} has a gradient hook, which a sharded table never calls; hook "
        f"the collection's output, or change the table's .grad after backward"
    )


def direct_use_refusal(table: str) -> Callable[[Tensor | None], None]:
    """Return the gradient hook that refuses a loss on a table's own weight."""

    def refuse(gradient: Tensor | None) -> None:
        if gradient is None:
            return
        raise RuntimeError(
            f"the loss depends directly on the weight of {table}, which is only a handle or this "
            f"rank's piece; look the rows up through the module, and use the optimizer's "
            f"weight_decay in place of a penalty"
        )

    return refuse


def attach_info(parameter: Any, info: TableInfo) -> None:
    """Mark `parameter` as a table."""
    parameter._table_info = info
    if parameter.is_floating_point():
        parameter.grad_dtype = torch.promote_types(parameter.dtype, torch.float32)
    if info.fused:
        # torch's own convention for optimizers in backward, which is what the planner reads.
        parameter._optimizer_classes, parameter._optimizer_kwargs = ([each] for each in info.fused)
        if info.placement:
            # What TorchRec's `in_backward_optimizer_filter` looks for.
            parameter._in_backward_optimizers = []


def mark_shared(parameter: Any) -> TableInfo:
    """Mark a sharded table as read by several collections, and return the info that they share."""
    parameter._is_shared_table = True
    return parameter._table_info


def is_shared(parameter: Tensor) -> bool:
    """Whether several collections read a sharded table, so that each has a part of its gradient."""
    return hasattr(parameter, "_is_shared_table")
