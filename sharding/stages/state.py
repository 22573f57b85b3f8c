"""What every stage needs to know of one sharded collection, on one rank."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from planner.spec.placement import ModulePlan, Shard, TablePlan
from sharding.comm.context import ShardingContext
from sharding.kernels import select_backend
from sharding.kernels.jobs import Flags
from sharding.kernels.routing import Matrices
from sharding.optim.fused import FusedOptimizer
from sharding.optim.fused_update import FusedUpdate
from sharding.stages.deferred_errors import DeferredErrors
from sharding.stages.dynamic import DynamicTables
from sharding.stages.replicas import ReplicaExchange
from sharding.stages.routing_table import build_routing_table
from sharding.stages.wire_dtype import Wire
from sharding.tables.configs import FeatureBinding, TableConfig
from sharding.tables.info import TableInfo, table_info
from sharding.tables.shard import LocalShard
from sharding.tables.store import store_of


class CollectionState:
    """A collection's tables, their routing table, and the ranks and the back end that serve them.

    Attributes:
        indirect: The stores that must resolve rows to slots, by table.
        stores: Every store but plain memory, by table.
        dynamic: The dynamic tables, if there are any.
        is_training: Tells whether the collection is in training mode.
        max_readers: The most tables that read any one feature.
        deferred_errors: Set where the host does not wait to learn whether a batch is valid.
        plan: Of each of the replica `groups`.
        ids: Carries the requests, and `wire` the results and gradients.
        replica_exchange: Set where other groups hold copies of this rank's pieces.
        divides_gradients: Tells whether the loss is the mean of the ranks' losses, or their sum.
    """

    def __init__(
        self,
        *,
        path: str,
        configs: Sequence[TableConfig],
        lookups: Sequence[FeatureBinding],
        plan: ModulePlan,
        shards: Sequence[LocalShard],
        infos: Sequence[TableInfo],
        context: ShardingContext,
        optimizer: FusedOptimizer | None,
        pooled: bool,
        weighted: bool,
        replicas: int = 1,
        wire_dtype: torch.dtype | None = None,
        deferred_errors: bool = False,
        divides_gradients: Callable[[], bool] = lambda: True,
        is_training: Callable[[], bool] = lambda: False,
    ) -> None:
        self.divides_gradients, self.is_training = divides_gradients, is_training
        self.path, self.configs, self.lookups = path, configs, lookups
        self.shards, self.infos, self.context, self._optimizer = shards, infos, context, optimizer
        self.pooled, self.weighted, self.wire_dtype = pooled, weighted, wire_dtype
        self.name = f"collection {path!r}" if path else "the collection"
        self._backend_type = select_backend(context.device)
        self._seen: tuple[list[int], Matrices] | None
        self._fuses_update: Flags | None
        self._update: FusedUpdate | None
        self.weights: list[nn.Parameter] = [shard.weight for shard in shards]
        self._build_routing(plan, replicas)
        self.indirect = {
            table: store
            for table, weight in enumerate(self.weights)
            if len(weight) and not (store := store_of(weight)).is_direct
        }
        self.stores = self.indirect | {n: s.dynamic for n, s in enumerate(shards) if s.dynamic}
        self.max_readers = max(Counter(each.feature for each in lookups).values())
        defers = deferred_errors and context.world_size == 1 and self.backend.counts_on_device
        defers = defers and not self.dynamic
        self.deferred_errors = DeferredErrors(self.backend, configs, lookups) if defers else None
        self.number = -1
        self._is_resharded = False

    @property
    def optimizer(self) -> FusedOptimizer:
        """What receives the gradients when a backward pass ends."""
        if self._optimizer is None:
            raise RuntimeError(
                f"{self.name} only serves, but one of its tables requires a gradient; train the "
                f"float model, and quantize it afterwards"
            )
        return self._optimizer

    @property
    def fuses_update(self) -> Flags:
        """For each table, whether the kernel that sums its gradients can apply them."""
        if self._fuses_update is None:
            tables = zip(self.weights, self.infos, strict=True)
            self._fuses_update = np.array([self.optimizer.can_update_at_once(*t) for t in tables])
        return self._fuses_update

    def fused_update(self, tables: list[int]) -> FusedUpdate:
        """Return the update of some tables, which is kept for as long as they stay the same."""
        if self._update is None or self._update.tables != tables:
            on_device = self.deferred_errors is not None
            self._update = FusedUpdate(
                self.optimizer, tables, self.weights, self.infos, on_device=on_device
            )
        return self._update

    def compile_kernels(self) -> None:
        """Have the back end prepare the kernels that a call will use."""
        kinds = {
            table: self.optimizer.update_kind(weight) if info.fused else None
            for table, (weight, info) in enumerate(zip(self.weights, self.infos, strict=True))
            if weight.requires_grad
        }
        self.backend.compile(kinds, pooled=self.pooled)

    def register(self) -> None:
        """Take the next collection number. All ranks must register the same collections in turn."""
        context = self.context
        self.number = len(context.collections)
        context.collections.append(self.name)
        tiles = self.routing.tile_counts
        if self.dynamic:
            # A tile has two words in the sizes, and one of a dynamic table has a third.
            tiles = [
                n + (len(own) + 1) // 2 for n, own in zip(tiles, self.dynamic.held, strict=True)
            ]
        context.max_tiles = list(map(max, context.max_tiles, tiles))

    def with_plan(self, plan: ModulePlan, replicas: int) -> "CollectionState":
        """Return the registered state that replaces this one, now that the pieces have moved."""
        state = copy.copy(self)
        state._build_routing(plan, replicas)
        if self.deferred_errors:
            self.deferred_errors.backend = state.backend
        self.retire()
        state.register()
        return state

    def with_context(self, context: ShardingContext) -> "CollectionState":
        """Return the same state, on the transports of another context of one replica group."""
        state = copy.copy(self)
        context.max_tiles, state.context = self.context.max_tiles, context
        state._connect(1)
        return state

    def retire(self) -> None:
        """Refuse every call from now on, since the pieces have moved."""
        self._is_resharded = True

    def refuse_if_resharded(self) -> None:
        """Raise for a call that was routed to where the pieces no longer are."""
        if self._is_resharded:
            raise RuntimeError(
                f"this call of {self.name} was made before reshard, and its rows have moved; run "
                f"backward before resharding, or call the collection again"
            )

    def tables(self) -> Matrices:
        """Return the pieces and their addresses, having checked that each is still a piece."""
        weights = [shard._parameters["weight"] for shard in self.shards]
        seen = [*map(Tensor.data_ptr, self.weights), *map(id, weights)]
        # One attribute holds both, so that another thread never finds half of a change.
        if self._seen is None or seen != self._seen[0]:
            for shard, info in zip(self.shards, self.infos, strict=True):
                self._check(shard, info)
            whole = [weight for n, weight in enumerate(self.weights) if n not in self.indirect]
            self._seen = seen, Matrices(whole, np.array(seen[: len(weights)], dtype=np.int64))
        return self._seen[1]

    def _build_routing(self, plan: ModulePlan, replicas: int) -> None:
        """Build what a plan fixes."""
        context, tables = self.context, (self.configs, self.lookups)
        self.plan = plan
        self.routing = build_routing_table(
            *tables, plan, context.rank, weighted=self.weighted, replicas=replicas
        )
        self.backend = self._backend_type(self.routing, context.device, context.buffers)
        own = enumerate(zip(self.weights, self.infos, self.shards, strict=True))
        dynamic = {n: (weight, info, s.dynamic) for n, (weight, info, s) in own if s.dynamic}
        names = [config.name for config in self.configs]
        self.dynamic = DynamicTables(dynamic, plan, names, self.backend) if dynamic else None
        self._connect(replicas)
        self.replica_exchange = None
        if replicas > 1 and any(self.routing.piece_rows):
            given = self.backend, context, self.groups, self.wire_dtype
            self.replica_exchange = ReplicaExchange(*given)
        self._seen = None
        self._fuses_update = self._update = None

    def _connect(self, replicas: int) -> None:
        context = self.context
        self.groups = context.replica_groups(replicas)
        # Every copy of a dynamic table must see all ranks' ids, to admit and evict the same ones.
        self.ids = context.ids if self.dynamic else self.groups.ids
        has_copies = self.routing.has_replicas
        self.wire = Wire(self.groups.results, context.buffers, self.wire_dtype, has_copies)

    def _check(self, shard: LocalShard, info: TableInfo) -> None:
        weight = shard.weight
        if (
            table_info(weight) is not info
            or (weight.shape, weight.dtype) != (shard.shape, shard.dtype)
            or weight.device != self.context.device
            or not weight.is_contiguous()
        ):
            raise ValueError(
                f"the weight of table {info.config.name!r} was replaced, but must stay the "
                f"contiguous {shard.dtype} parameter of shape {list(shard.shape)} on "
                f"{self.context.device} that wrapping made; change it in place, or with "
                f"load_state_dict"
            )


def whole_tables(configs: Sequence[TableConfig]) -> ModulePlan:
    """Return the plan of a world of one."""
    shapes = ((config.name, config.num_embeddings, config.embedding_dim) for config in configs)
    plans = (
        TablePlan(n, rows, dim, (Shard(0, range(rows), range(dim)),)) for n, rows, dim in shapes
    )
    return ModulePlan(tuple(plans), 1)
