"""`ShardingPlan`: the placement of a whole model, which can be stored, printed and drawn."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from planner.plot import draw_plan
from planner.report import format_plan, format_replicas, format_summary
from planner.spec.documents import check_size, decode_document, encode_document, local_path
from planner.spec.errors import PlannerError, require_count, suggest
from planner.spec.estimate import Estimate, decode_estimate
from planner.spec.placement import ModulePlan, Shard, TablePlan, check_names
from planner.spec.tables import Table, optimizer_name

FORMAT_VERSION = 3
# A gibibyte holds over ten million shards. Rows and columns are counted in int64.
_MAX_BYTES, _MAX_RANKS, _MAX_LENGTH = 2**30, 2**20, 2**63 - 1


class ShardingPlan(Mapping[str, ModulePlan]):
    """The placement of a model's tables: `plan[module path][table name].shards`.

    Attributes:
        optimizer: The name of the optimizer assumed for tables without a fused one.
        batch_size: The samples a rank that the plan assumed.
        replicas: The number of replica groups. Each is a run of neighbouring ranks that holds all
            tables, and a shard's rank counts from its group's first.
        estimate: The cost model's figures. `None` in a hand-written plan, like the first two.
    """

    def __init__(
        self,
        plan: Mapping[str, ModulePlan],
        *,
        optimizer: type | str | None = None,
        batch_size: int | None = None,
        replicas: int = 1,
        estimate: Estimate | None = None,
    ) -> None:
        if replicas == "auto":
            raise PlannerError("a plan needs a number of replicas; only the planner takes 'auto'")
        require_count("replicas", replicas, most=_MAX_RANKS)
        for path, module in plan.items():
            if not isinstance(module, ModulePlan):
                raise PlannerError(
                    f"the plan for {path!r} is a {type(module).__name__}; build it with "
                    f"construct_module_sharding_plan"
                )
        sizes = {path: module.world_size for path, module in plan.items()}
        if len(set(sizes.values())) > 1:
            raise PlannerError(f"the collections are planned for different world sizes: {sizes}")
        if batch_size is not None:
            require_count("batch_size", batch_size)
        self._modules = dict(plan)
        self.optimizer = None if optimizer is None else optimizer_name(optimizer)
        self.batch_size = batch_size
        self.replicas = int(replicas)
        self.estimate = estimate

    def __getitem__(self, path: str) -> ModulePlan:
        if path not in self._modules:
            raise KeyError(f"the plan has no collection {path!r}; {suggest(path, self)}")
        return self._modules[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) and getattr(other, "replicas", 1) == self.replicas

    def __repr__(self) -> str:
        estimate = self.estimate and self.estimate.of_first_group(self.replicas)
        return format_plan(self, estimate, self._summary())

    @property
    def plan(self) -> Mapping[str, ModulePlan]:
        """The same mapping, under TorchRec's name for it."""
        return self

    def get_plan_for_module(self, module_path: str) -> ModulePlan | None:
        """Return a collection's plan, or `None` if there is none at that path."""
        return self.get(module_path)

    def check_covers(self, tables: Sequence[Table], world_size: int) -> None:
        """Raise unless this plan places exactly `tables` on `world_size` ranks."""
        paths = list(dict.fromkeys(table.path for table in tables))
        check_names("collection", given=list(self), needed=paths)
        for path, module in self.items():
            if self.replicas > 1 and module.world_size * self.replicas != world_size:
                raise PlannerError(
                    f"the plan for {path!r} is for {self.replicas} replicas of {module.world_size} "
                    f"ranks, but the job has {world_size} ranks; replicas must divide those, and "
                    f"each collection be planned with world_size={world_size} // replicas"
                )
            if module.world_size * self.replicas != world_size:
                raise PlannerError(
                    f"the plan for {path!r} is for {module.world_size} ranks, but the job has "
                    f"{world_size}; plan again with world_size={world_size}"
                )
            module.check_covers([table for table in tables if table.path == path])

    def to_json(self) -> str:
        """Return the plan as versioned JSON. Equal plans give equal text."""
        fields = {
            "replicas": self.replicas,
            "optimizer": self.optimizer,
            "batch_size": self.batch_size,
            "estimate": self.estimate and asdict(self.estimate),
            "collections": {
                path: {
                    "world_size": module.world_size,
                    "tables": {table.name: _encode_table(table) for table in module.tables},
                }
                for path, module in self.items()
            },
        }
        # Version 2 adds `cache_ratio` and 3 replicas. Earlier releases read a plan without them.
        is_cached = any(table.cache_ratio for module in self.values() for table in module.tables)
        version = FORMAT_VERSION if self.replicas > 1 else 1 + is_cached
        return encode_document("plan", version, fields)

    @classmethod
    def from_json(cls, text: str | bytes) -> "ShardingPlan":
        """Return the plan that `to_json` wrote, checked as if it had been built by hand."""

        def build(document: Any) -> "ShardingPlan":
            modules = {path: _decode_module(own) for path, own in document["collections"].items()}
            ranks = max((module.world_size for module in modules.values()), default=0)
            estimate, replicas = document["estimate"], document["replicas"]
            require_count("replicas", replicas, most=_MAX_RANKS // max(ranks, 1))
            return cls(
                modules,
                optimizer=document["optimizer"],
                batch_size=document["batch_size"],
                replicas=replicas,
                estimate=decode_estimate(estimate, replicas * ranks) if estimate else None,
            )

        check_size(text, "plan", _MAX_BYTES)
        return decode_document(text, "plan", FORMAT_VERSION, build)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw what `print` shows into a .png, .svg or .pdf file. It needs matplotlib."""
        estimate = self.estimate and self.estimate.of_first_group(self.replicas)
        draw_plan(self, estimate, self._summary(), local_path(path, PlannerError))

    def _summary(self) -> str:
        lines = [format_replicas(self, self.replicas)] if self.replicas > 1 and self else []
        if self.estimate:
            lines.append(format_summary(self.estimate, self.batch_size, self.optimizer))
        return "\n".join(lines)


def _encode_table(table: TablePlan) -> dict[str, Any]:
    return {
        "shape": [table.num_embeddings, table.embedding_dim],
        "route": table.route,
        **({"cache_ratio": table.cache_ratio} if table.cache_ratio else {}),
        "shards": [
            {
                "rank": s.rank,
                "rows": [s.rows.start, s.rows.stop],
                "cols": [s.cols.start, s.cols.stop],
            }
            for s in table.shards
        ],
    }


def _span(start: int, stop: int) -> range:
    return range(start, stop)


def _decode_module(module: dict[str, Any]) -> ModulePlan:
    require_count("world_size", module["world_size"], most=_MAX_RANKS)
    tables = []
    for name, table in module["tables"].items():
        rows, dim = table["shape"]
        require_count(f"the rows of table {name!r}", rows, most=_MAX_LENGTH)
        require_count(f"the dim of table {name!r}", dim, most=_MAX_LENGTH)
        shards = (Shard(s["rank"], _span(*s["rows"]), _span(*s["cols"])) for s in table["shards"])
        tables.append(
            TablePlan(name, rows, dim, tuple(shards), table["route"], table.get("cache_ratio"))
        )
    return ModulePlan(tuple(tables), module["world_size"])
