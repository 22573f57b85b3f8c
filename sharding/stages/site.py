"""One rank's end of one sharded collection: what every stage needs."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from planner.placement import Shard, TablePlan
from planner.plan import ModulePlan
from sharding.kernels import select_kernels
from sharding.kernels.jobs import Ints
from sharding.modules.configs import Lookup, TableConfig, is_mean
from sharding.modules.tags import TableTag, tag_of
from sharding.optim.fused import FusedOptimizer
from sharding.stages.peers import Peers
from sharding.stages.wiring import Wiring
from sharding.stores.cached import CachedStore
from sharding.stores.memory import MemoryStore


class Site:
    """A collection's tables, their wiring, and the ranks and kernels that serve them.

    Attributes:
        mean_runs: Neighbouring averaged lookups of one dim, as (first lookup, count).
        wire_dtype: The 16-bit type, if any, in which FP32 results and gradients travel.
    """

    def __init__(
        self,
        *,
        path: str,
        configs: Sequence[TableConfig],
        lookups: Sequence[Lookup],
        plan: ModulePlan,
        stores: Sequence[MemoryStore],
        tags: Sequence[TableTag],
        peers: Peers,
        optimizer: FusedOptimizer | None,
        pooled: bool,
        weighted: bool,
        wire_dtype: torch.dtype | None = None,
    ) -> None:
        self.path, self.configs, self.lookups, self.plan = path, configs, lookups, plan
        self.stores, self.tags, self.peers, self._optimizer = stores, tags, peers, optimizer
        self.pooled, self.weighted, self.wire_dtype = pooled, weighted, wire_dtype
        self.name = f"collection {path!r}" if path else "the collection"
        self.kernels = select_kernels(peers.device)
        self.wiring = Wiring(configs, lookups, plan, peers.rank)
        self.weights: list[nn.Parameter] = [store.weight for store in stores]
        self.cached = {
            n: each
            for n, each in enumerate(stores)
            if isinstance(each, CachedStore) and each.piece.rows
        }
        self.mean_runs = _mean_runs(configs, lookups)
        self.number = -1
        self._is_retired = False
        self._seen: tuple[list[int], Ints] | None = None

    @property
    def optimizer(self) -> FusedOptimizer:
        """What receives the gradients when a backward pass ends."""
        if self._optimizer is None:
            raise RuntimeError(
                f"{self.name} only serves, but one of its tables requires a gradient; train the "
                f"float model, and quantize it afterwards"
            )
        return self._optimizer

    def enrol(self) -> None:
        """Take the next collection number. Every rank must enrol the same collections in turn."""
        peers = self.peers
        self.number = len(peers.collections)
        peers.collections.append(self.name)
        peers.most_tiles = list(map(max, peers.most_tiles, self.wiring.tile_counts))

    def rewired(self, plan: ModulePlan) -> "Site":
        """Return the enrolled site that takes this one's place, now that the pieces have moved."""
        site = copy.copy(self)
        site.plan, site.wiring = plan, Wiring(self.configs, self.lookups, plan, self.peers.rank)
        site._seen, self._is_retired = None, True
        site.enrol()
        return site

    def refuse_if_retired(self) -> None:
        """Raise for a call that was routed to where the pieces no longer are."""
        if self._is_retired:
            raise RuntimeError(
                f"this call of {self.name} was made before reshard, and its rows have moved; run "
                f"backward before resharding, or call the collection again"
            )

    def addresses(self) -> Ints:
        """Return where each table's piece lies, having checked that it is still a piece."""
        weights = [store._parameters["weight"] for store in self.stores]
        seen = [*map(Tensor.data_ptr, self.weights), *map(id, weights)]
        # One attribute holds both, so that another thread never finds half of a change.
        if self._seen is None or seen != self._seen[0]:
            for store, tag in zip(self.stores, self.tags, strict=True):
                self._check(store, tag)
            self._seen = seen, np.array(seen[: len(weights)], dtype=np.int64)
        return self._seen[1]

    def _check(self, store: MemoryStore, tag: TableTag) -> None:
        weight = store.weight
        if (
            tag_of(weight) is not tag
            or (weight.shape, weight.dtype) != (store.shape, store.dtype)
            or weight.device != self.peers.device
            or not weight.is_contiguous()
        ):
            raise ValueError(
                f"the weight of table {tag.config.name!r} was replaced, but must stay the "
                f"contiguous {store.dtype} parameter of shape {list(store.shape)} on "
                f"{self.peers.device} that wrapping made; change it in place, or with "
                f"load_state_dict"
            )


def whole_tables(configs: Sequence[TableConfig]) -> ModulePlan:
    """Return the plan of a world of one."""
    shapes = ((config.name, config.num_embeddings, config.embedding_dim) for config in configs)
    plans = (
        TablePlan(n, rows, dim, (Shard(0, range(rows), range(dim)),)) for n, rows, dim in shapes
    )
    return ModulePlan(tuple(plans), 1)


def _mean_runs(configs: Sequence[TableConfig], lookups: Sequence[Lookup]) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    dims = [configs[lookup.table].embedding_dim for lookup in lookups]
    for index, lookup in enumerate(lookups):
        if not is_mean(configs[lookup.table]):
            continue
        if runs and sum(runs[-1]) == index and dims[index - 1] == dims[index]:
            runs[-1] = (runs[-1][0], runs[-1][1] + 1)
        else:
            runs.append((index, 1))
    return runs
