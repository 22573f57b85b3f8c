"""`EmbeddingShardingPlanner`: checks the inputs, runs the search, and returns the plan."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Literal, TypeVar

from planner.cost.workload import Workload
from planner.plan import ShardingPlan
from planner.replanning import ReplanResult
from planner.search.explanations import explain_plan, fixed_memory_error
from planner.search.problem import Problem
from planner.search.replanning import Replanner
from planner.search.replicas import search_with_replicas, with_replicas
from planner.search.torchrec_layouts import search_for_torchrec
from planner.shared_tables import (
    Shared,
    check_shared_places,
    follow_owners,
    merge_workloads,
    modules_of,
)
from planner.spec.buckets import NOT_CACHED, NOT_ON_TORCHREC
from planner.spec.constraints import ParameterConstraints
from planner.spec.discovery import TableKey, dense_bytes, describe_model, find_shared_tables
from planner.spec.errors import PlannerError, require_count, suggest
from planner.spec.estimate import Estimate
from planner.spec.ids import IdStatistics
from planner.spec.options import IGNORED, torchrec_options
from planner.spec.placement import TablePlan
from planner.spec.profiles import Profile, default_profile
from planner.spec.reservations import read_reservation
from planner.spec.tables import DEFAULT_OPTIMIZER, MAX_TABLES, Table, optimizer_name
from planner.spec.topology import MAX_RANKS, Topology, max_ranks, running_topology
from planner.torchrec import fused_optimizer_name, fused_params, is_torchrec, read_topology

T = TypeVar("T")
_UNCONSTRAINED = ParameterConstraints()
_RUNTIMES = ("shardwise", "torchrec")


@torchrec_options(
    "enumerator storage_reservation proposer partitioner performance_model stats constraints debug",
    performance_model="give a profile",
    plan_loader="use ShardingPlan.from_json",
    **dict.fromkeys(["enumerator", "proposer", "partitioner"], "limit the search by constraints"),
    **dict.fromkeys(["stats", "callbacks"], "print the plan, or read its estimate"),
    **dict.fromkeys(["debug", "timeout_seconds"], IGNORED),
)
class EmbeddingShardingPlanner:
    """Picks each table's layout, ranks and route, for the fastest step that fits in memory.

    Args:
        topology: Defaults to the running job's ranks, on CPU.
        batch_size: Samples a rank. Defaults to 512.
        constraints: By table name, or by `"<module path>.<table name>"` to tell namesakes apart.
        statistics: Each table's measured ids, keyed likewise. See `sharding.calibration`.
        profile: A `Profile`, a built-in one's name, or a file. Defaults to "cpu" or "a100".
        optimizer: The class, or class name, whose state the plan makes room for. A table's
            fused optimizer counts when this is not given, and otherwise row-wise Adagrad.
        training: If false, plan for forward passes alone, even where tables could train.
        reserve: The share of each rank's memory left for activations and the interpreter.
        dense_bytes: What each rank spends on other parameters. Defaults to what the model shows.
        buffer_bytes: What to count for each rank's buffers. Defaults to what the plan needs.
        storage_reservation: TorchRec's way to give `reserve` and `dense_bytes`, as one of its
            fixed-percentage or heuristical reservations, or ours of those names.
        runtime: "torchrec" keeps to the layouts that TorchRec runs, for `to_torchrec_plan`.
        replicas: The number of groups of ranks that each hold all tables, or "auto" for the fastest
            that needs no further cache. Ranks in `constraints` then count within a group.
    """

    # For a planner that was pickled without it. `None` stands for "auto".
    _replicas: int | None = 1

    def __init__(
        self,
        topology: Topology | None = None,
        batch_size: int | None = None,
        *,
        constraints: Mapping[str, ParameterConstraints] | None = None,
        statistics: Mapping[str, IdStatistics] | None = None,
        profile: Profile | str | os.PathLike[str] | None = None,
        optimizer: type | str | None = None,
        training: bool = True,
        reserve: float = 0.15,
        dense_bytes: int | None = None,
        buffer_bytes: int | None = None,
        runtime: str = "shardwise",
        storage_reservation: Any = None,
        replicas: int | Literal["auto"] = 1,
    ) -> None:
        self._dense_multiplier: float | None = None
        if storage_reservation is not None:
            reserve, self._dense_multiplier, estimate = read_reservation(storage_reservation)
            dense_bytes = estimate or dense_bytes
        if runtime not in _RUNTIMES:
            raise PlannerError(f"runtime must be one of {_RUNTIMES}, got {runtime!r}")
        self._runtime = runtime
        topology = read_topology(topology) if is_torchrec(topology, "Topology") else topology
        if not isinstance(topology, Topology | None):
            raise PlannerError(f"topology must be a planner.Topology, got {topology!r}")
        self._topology = topology or running_topology("cpu")
        self._batch_size = 512 if batch_size is None else batch_size
        require_count("batch_size", self._batch_size, most=2**31)
        require_count("the planner's world_size", self._topology.world_size, most=MAX_RANKS)
        self._replicas = _checked_replicas(replicas, self._topology, runtime)
        if not isinstance(reserve, int | float) or not 0 <= reserve < 1:
            raise PlannerError(f"reserve is a share of memory, from 0 to below 1; got {reserve!r}")
        for name, size in (("dense_bytes", dense_bytes), ("buffer_bytes", buffer_bytes)):
            require_count(name, size or 0, least=0)
        self._reserve, self._dense_bytes, self._buffer_bytes = reserve, dense_bytes, buffer_bytes
        self._constraints = _checked("constraints", constraints, ParameterConstraints)
        self._statistics = _checked("statistics", statistics, IdStatistics)
        self._optimizer = None if optimizer is None else optimizer_name(optimizer)
        self._training = training
        device = self._topology.compute_device
        if not isinstance(profile, Profile):
            profile = default_profile(device) if profile is None else Profile.load(profile)
        if profile.compute_device != device:
            raise PlannerError(
                f"profile {profile.name!r} is for {profile.compute_device}, but the topology is "
                f"for {device}; calibrate on the device that you plan for"
            )
        self._profile = profile

    def plan(self, module: Any, sharders: Sequence[Any] | None = None) -> ShardingPlan:
        """Return a plan for a model, or for the result of `read_tables`.

        It reads no weights and needs no process group. Equal inputs give equal plans. Of
        `sharders`, only the optimizer in their `fused_params` counts.
        """
        problem = self._problem(module, sharders, self._replicas or 1)
        shared = _shared_tables(module)
        if not problem.workloads:
            return self._finish(problem, [], None, shared)
        if shared and self._runtime == "torchrec":
            raise PlannerError(
                f"table {min(shared)[1]!r} shares its weight with another collection, and TorchRec "
                f"would train two copies; leave out runtime='torchrec'"
            )
        if problem.room_bytes.min() < 0:
            raise fixed_memory_error(problem)
        if self._runtime == "torchrec":
            found = search_for_torchrec(problem)
        else:
            problem, found = search_with_replicas(problem, chooses=self._replicas is None)
        return self._finish(
            problem,
            problem.table_plans(found),
            problem.estimate(found, explain_plan(problem, found)),
            shared,
        )

    def collective_plan(
        self, module: Any, sharders: Sequence[Any] | None = None, pg: Any = None
    ) -> ShardingPlan:
        """Return rank 0's plan on every rank of `pg`, or raise its error on all. Collective."""
        import torch.distributed as dist

        if not dist.is_available() or not dist.is_initialized():
            return self.plan(module, sharders)
        outcome: list[ShardingPlan | PlannerError | None] = [None]
        cause = None
        if dist.get_rank(pg) == 0:
            try:
                outcome[0] = self.plan(module, sharders)
            except PlannerError as error:
                outcome[0] = error
            except Exception as error:
                outcome[0], cause = PlannerError(f"planning failed on rank 0: {error!r}"), error
        dist.broadcast_object_list(outcome, group=pg, group_src=0)
        if isinstance(outcome[0], ShardingPlan):
            return outcome[0]
        raise PlannerError(str(outcome[0])) from cause

    def evaluate(self, module: Any, plan: ShardingPlan) -> ShardingPlan:
        """Return the same placement and replicas, with this planner's assumptions and estimate."""
        problem, shared = self._problem_under(module, plan), _shared_tables(module)
        plans = [plan[each.table.path][each.table.name] for each in problem.workloads]
        estimate = problem.estimate(problem.price(_routed(problem, plans)), {}) if plans else None
        users = {(path, name): plan[path][name] for path, name in shared}
        return self._finish(problem, plans, estimate, shared, users)

    def replan(self, module: Any, plan: ShardingPlan, *, steps: float) -> ReplanResult:
        """Return whether a job under `plan`, with `steps` to go, gains more than a move costs.

        It tries a fresh plan, and plans that move only some tables. Cached tables never move, and
        the number of replicas changes only under `replicas="auto"`.
        """
        if isinstance(steps, bool) or not isinstance(steps, Real) or not 0 <= steps <= 10**18:
            raise PlannerError(f"steps must be a number from 0 to 10**18, got {steps!r:.40}")
        if self._runtime == "torchrec":
            raise PlannerError("replan prices shardwise's reshard; leave out runtime='torchrec'")
        problem = self._problem_under(module, plan)
        if not problem.workloads:
            raise PlannerError("the model has no tables to plan again")
        plans = [plan[each.table.path][each.table.name] for each in problem.workloads]
        target = self._problem(module, None, plan.replicas if self._replicas else 1)
        target = replace(target, workloads=problem.workloads)
        replanner = Replanner(self._topology, problem, _routed(problem, plans))
        now, other, moves = replanner.decide(target, steps, chooses=self._replicas is None)
        if moves:
            estimate = other.problem.estimate(other.problem.price(other.plans), {})
            chosen = self._finish(other.problem, other.plans, estimate, _shared_tables(module))
        else:
            chosen = self.evaluate(module, plan)
        return ReplanResult(
            plan=chosen,
            should_reshard=moves,
            steps=steps,
            step_seconds=now.step_s,
            new_step_seconds=other.step_s,
            moved_bytes=round(other.move.nbytes),
            move_seconds=other.move.seconds,
        )

    def _problem_under(self, module: Any, plan: ShardingPlan) -> Problem:
        """Return the problem with a plan's replicas and caches, or raise if that is another's."""
        if not isinstance(plan, ShardingPlan):
            raise PlannerError(f"plan must be a ShardingPlan, got {type(plan).__name__}")
        problem, shared = self._problem(module, replicas=plan.replicas), _shared_tables(module)
        tables = [workload.table for workload in problem.workloads]
        plan.check_covers(describe_model(module) if shared else tables, self._topology.world_size)
        check_shared_places(plan, shared)
        ratios = (plan[table.path][table.name].cache_ratio for table in tables)
        pairs = zip(problem.workloads, ratios, strict=True)
        return replace(problem, workloads=[replace(each, cache_ratio=r) for each, r in pairs])

    def _problem(
        self, module: Any, sharders: Sequence[Any] | None = None, replicas: int = 1
    ) -> Problem:
        if hasattr(module, "named_modules"):
            tables, dense = describe_model(module), dense_bytes(module, training=self._training)
            if self._dense_multiplier is not None:
                dense = round(self._dense_multiplier * dense_bytes(module, training=False))
        elif isinstance(module, Sequence) and all(isinstance(each, Table) for each in module):
            tables, dense = tuple(module), 0
        else:
            raise PlannerError(
                f"the planner takes a model or the result of read_tables, "
                f"got {type(module).__name__}"
            )
        if sharders is not None:
            fused = {
                p: fused_optimizer_name(fused_params(sharders, pooled=p)) for p in (True, False)
            }
            kinds = {pooled: name and optimizer_name(name) for pooled, name in fused.items()}
            tables = tuple(
                replace(t, fused_optimizer=t.fused_optimizer or kinds[t.pooled]) for t in tables
            )
        require_count("the number of tables", len(tables), least=0, most=MAX_TABLES)
        count = len({table.path for table in tables})
        ranks = f"world_size, for a model of {count:,} collections,"
        require_count(ranks, self._topology.world_size, most=max_ranks(count))
        names = {table.name for table in tables}
        known = names | {table.key for table in tables}
        if len({(table.path, table.name) for table in tables}) < len(tables):
            raise PlannerError("two tables of one collection have the same name; rename one")
        for kind, given in (("constraints", self._constraints), ("statistics", self._statistics)):
            if unknown := [name for name in given if name not in known]:
                raise PlannerError(
                    f"the {kind} name table {unknown[0]!r}, which the model lacks; "
                    f"{suggest(unknown[0], known if '.' in str(unknown[0]) else names)}"
                )
        workloads = [self._workload(t) for t in sorted(tables, key=lambda t: (t.path, t.name))]
        problem = Problem(
            merge_workloads(workloads, _shared_tables(module)),
            self._topology,
            self._profile,
            self._batch_size,
            float(self._reserve),
            dense if self._dense_bytes is None else self._dense_bytes,
            self._buffer_bytes,
        )
        return with_replicas(problem, replicas)

    def _workload(self, table: Table) -> Workload:
        constraints = _find(self._constraints, table) or _UNCONSTRAINED
        statistics, features = _find(self._statistics, table), len(table.ids_per_sample)
        measured = statistics and (statistics.row_edges[-1], len(statistics.ids_per_sample))
        if measured and measured != (table.rows, features):
            raise PlannerError(
                f"table {table.label} has {table.rows:,} rows and {features} features, but its "
                f"statistics are for {measured[0]:,} and {measured[1]}; measure them again"
            )
        means = tuple(constraints.pooling_factors or (statistics or table).ids_per_sample)
        if len(means) not in (1, features):
            raise PlannerError(
                f"table {table.label} has {features} features but {len(means)} pooling_factors; "
                f"give one for each feature, or one for all"
            )
        table = replace(
            table,
            ids_per_sample=tuple(map(float, means)) * (features // len(means)),
            trained=table.trained and self._training,
        )
        table.check_limits()
        if table.dynamic and constraints.cache_ratio:
            raise PlannerError(f"table {table.label} is dynamic, and {NOT_CACHED}")
        if table.dynamic and self._runtime == "torchrec":
            raise PlannerError(f"table {table.label} is dynamic, and {NOT_ON_TORCHREC}")
        optimizer = self._optimizer or table.fused_optimizer or DEFAULT_OPTIMIZER
        return Workload(table, optimizer, constraints, statistics, constraints.cache_ratio)

    def _finish(
        self,
        problem: Problem,
        plans: Sequence[TablePlan],
        estimate: Estimate | None,
        shared: Shared,
        users: Mapping[TableKey, TablePlan] | None = None,
    ) -> ShardingPlan:
        keys = [(workload.table.path, workload.table.name) for workload in problem.workloads]
        by_key = follow_owners({**dict(zip(keys, plans, strict=True)), **(users or {})}, shared)
        if estimate and shared:
            reasons = {path: dict(own) for path, own in estimate.reasons.items()}
            for (path, name), owner in shared.items():
                reasons.setdefault(path, {})[name] = f"shares the weight of {'.'.join(owner)}"
            estimate = replace(estimate, reasons=reasons)
        assumed = {workload.optimizer for workload in problem.workloads if workload.table.trained}
        return ShardingPlan(
            modules_of(dict(sorted(by_key.items())), problem.topology.world_size),
            optimizer=assumed.pop() if len(assumed) == 1 else self._optimizer or DEFAULT_OPTIMIZER,
            batch_size=self._batch_size,
            replicas=problem.replicas,
            estimate=estimate,
        )


def describe_problem(planner: EmbeddingShardingPlanner, module: Any) -> Problem:
    """Return the problem that `planner.plan(module)` would solve first."""
    return planner._problem(module, replicas=planner._replicas or 1)


def _checked_replicas(replicas: Any, topology: Topology, runtime: str) -> int | None:
    """Return the number of replica groups, or `None` if the search is to choose it."""
    if isinstance(replicas, str):
        if replicas != "auto":
            raise PlannerError(f"replicas must be a number of groups or 'auto', got {replicas!r}")
        return 1 if runtime == "torchrec" else None
    topology.replica_group(replicas)
    if replicas > 1 and runtime == "torchrec":
        raise PlannerError(
            f"TorchRec's replica groups average weights, which changes the result; leave out "
            f"replicas={replicas} or runtime='torchrec'"
        )
    return int(replicas)


def _routed(problem: Problem, plans: Sequence[TablePlan]) -> list[TablePlan]:
    """Return the plans as they are priced: a weight that a sequence reads too returns rows."""
    pairs = zip(problem.workloads, plans, strict=True)
    return [plan if each.table.pooled else replace(plan, route="rows") for each, plan in pairs]


def _shared_tables(module: Any) -> Shared:
    return find_shared_tables(module) if hasattr(module, "named_modules") else {}


def _checked(name: str, given: Mapping[str, T] | None, kind: type[T]) -> dict[str, T]:
    if not isinstance(given, Mapping | None):
        raise PlannerError(f"{name} must be a dict by table name, got {type(given).__name__}")
    checked = {
        table: kind(**vars(value)) if is_torchrec(value, kind.__name__) else value
        for table, value in (given or {}).items()
    }
    for table, value in checked.items():
        if not isinstance(value, kind):
            raise PlannerError(
                f"{name}[{table!r}] must be a planner.{kind.__name__}, got {type(value).__name__}"
            )
    return checked


def _find(given: Mapping[str, T], table: Table) -> T | None:
    return given.get(table.key, given.get(table.name))
