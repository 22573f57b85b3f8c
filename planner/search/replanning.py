"""The search for a running job's next plan: least time for some steps and the move together."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from planner.cost.loads import PlacedTable
from planner.cost.resharding import Held, Move, move_cost, shared_bytes
from planner.cost.workload import Floats
from planner.search.problem import Problem
from planner.search.replicas import search_with_replicas
from planner.spec.errors import PlannerError
from planner.spec.placement import Shard, TablePlan
from planner.spec.topology import Topology

# The cost model cannot tell a smaller gain, as a share of a step, from none.
MIN_GAIN = 0.03
_PASSES = 3


class Proposal(NamedTuple):
    """A plan for each table, its step, and the move to it."""

    problem: Problem
    plans: Sequence[TablePlan]
    step_s: float
    move: Move

    def seconds(self, steps: float) -> float:
        """Return the time of the move and of some steps after it."""
        return self.move.seconds + steps * self.step_s


class _Choice(NamedTuple):
    plan: TablePlan
    placed: PlacedTable


@dataclass(frozen=True)
class Replanner:
    """Proposes plans to follow `plans`, under which `problem` now runs on the ranks of `job`."""

    job: Topology
    problem: Problem
    plans: Sequence[TablePlan]

    def __post_init__(self) -> None:
        for each, plan in zip(self.problem.workloads, self.plans, strict=True):
            if (pinned := each.constraints.ranks) and (extra := plan.pieces().keys() - set(pinned)):
                raise PlannerError(
                    f"table {each.table.label} is on rank {min(extra)}, which its constraints rule "
                    f"out, so staying is no choice; reshard to the result of plan() first"
                )

    def decide(
        self, target: Problem, steps: float, *, chooses: bool
    ) -> tuple[Proposal, Proposal, bool]:
        """Return the present plan, another, and whether to move. If not, that is the fastest."""
        now, *others = self._proposals(target, steps, chooses=chooses)
        faster = [each for each in others if each.step_s <= (1 - MIN_GAIN) * now.step_s]
        if (best := min([now, *faster], key=lambda each: each.seconds(steps))) is not now:
            return now, best, True
        return now, min([now, *others], key=lambda each: each.step_s), False

    def _proposals(self, target: Problem, steps: float, *, chooses: bool) -> list[Proposal]:
        """Return the present plan, and then others that fit.

        Those are a fresh plan for `target`, and its mixes with the present one, for so many steps.
        """
        found, starts = [self._proposal(self.problem, self.plans)], [self.plans]
        if fresh := self._fresh(target, chooses=chooses):
            found.append(fresh)
            starts += [fresh.plans] * (fresh.problem.replicas == self.problem.replicas)
        pools = [self._choices(each) for each in (*starts, self._on_other_routes())]
        return found + [self._descend(start, pools, steps) for start in pools[:-1]]

    def _fresh(self, target: Problem, *, chooses: bool) -> Proposal | None:
        """Return the plan of a new job, but with cached tables where they are, if that fits."""
        with suppress(PlannerError):
            problem, solution = search_with_replicas(target, chooses=chooses)
            plans, cached = problem.table_plans(solution), [p.cache_ratio for p in self.plans]
            keeps_groups = problem.replicas == self.problem.replicas
            if [p.cache_ratio for p in plans] != cached or (any(cached) and not keeps_groups):
                return None
            for each in (self._renumbered(plans), plans) if keeps_groups else (plans,):
                kept = [
                    old if old.cache_ratio else new
                    for old, new in zip(self.plans, each, strict=True)
                ]
                if problem.price(kept).loads.free_bytes.min() >= 0:
                    return self._proposal(problem, kept)
        return None

    def _renumbered(self, plans: Sequence[TablePlan]) -> Sequence[TablePlan]:
        """Return the same plan with hosts, and ranks within them, swapped to move the least."""
        from scipy.optimize import linear_sum_assignment

        model = self.problem.model
        if any(each.constraints.ranks for each in self.problem.workloads):
            return plans
        ranks, size, kept = model.ranks, model.host_size, np.zeros((model.ranks, model.ranks))
        for table, pair in enumerate(zip(plans, self.plans, strict=True)):
            if not any(plan.is_replicated for plan in pair):
                new, old = (Held(plan, 1).boxes(ranks) for plan in pair)
                np.add.at(kept, np.ix_(new[0], old[0]), shared_bytes(model.arrays, table, new, old))
        blocks, numbers = kept.reshape(ranks // size, size, -1, size), list[int]()
        hosts = linear_sum_assignment(blocks.sum(axis=(1, 3)), maximize=True)[1]
        for host, other in enumerate(hosts.tolist()):
            within = linear_sum_assignment(blocks[host, :, other], maximize=True)[1]
            numbers += (other * size + within).tolist()
        return [_on_ranks(plan, dict(enumerate(numbers))) for plan in plans]

    def _on_other_routes(self) -> list[TablePlan]:
        return [
            replace(plan, route="rows" if plan.route == "bags" else "bags")
            if workload.table.pooled and not plan.is_replicated
            else plan
            for workload, plan in zip(self.problem.workloads, self.plans, strict=True)
        ]

    def _choices(self, plans: Sequence[TablePlan]) -> list[_Choice]:
        return list(map(_Choice, plans, self.problem.price(plans).tables))

    def _descend(
        self, start: Sequence[_Choice], pools: list[list[_Choice]], steps: float
    ) -> Proposal:
        """Give each table in turn its best placement, until none changes."""
        chosen, loads = list(start), self.problem.price([each.plan for each in start]).loads
        # A plan that already overflows the model's memory may stay as full.
        least_free = loads.free_bytes.clip(max=0)
        moves = [self._move(table, each.plan).seconds for table, each in enumerate(chosen)]
        for _ in range(_PASSES):
            before = list(chosen)
            busy = loads.stage_seconds().sum(axis=(0, 1))
            for table, current in enumerate(before):
                best_s = steps * loads.seconds() + moves[table]
                others = [*(pool[table] for pool in pools), *self._relocated(current, busy)]
                loads.add(current.placed, -1)
                for other in others:
                    loads.add(other.placed)
                    seconds = steps * loads.seconds()
                    if seconds < best_s and (loads.free_bytes >= least_free).all():
                        move_s = self._move(table, other.plan).seconds
                        if seconds + move_s < best_s * (1 - 1e-9):
                            best_s, chosen[table], moves[table] = seconds + move_s, other, move_s
                    loads.add(other.placed, -1)
                loads.add(chosen[table].placed)
                if chosen[table] is not current:
                    busy = loads.stage_seconds().sum(axis=(0, 1))
            if all(old is new for old, new in zip(before, chosen, strict=True)):
                break
        return self._proposal(self.problem, [each.plan for each in chosen])

    def _relocated(self, choice: _Choice, busy: Floats) -> Iterator[_Choice]:
        """Yield the table with its piece on the busiest rank moved to the idlest that has none."""
        (plan, placed), owners = choice, choice.placed.pieces["rank"]
        limits = self.problem.workloads[placed.table].constraints
        idle = np.setdiff1d(range(len(busy)), owners)
        if len(idle) and not (
            plan.is_replicated or plan.cache_ratio or limits.ranks or limits.sharding_types
        ):
            old, new = int(owners[busy[owners].argmax()]), int(idle[busy[idle].argmin()])
            yield _Choice(
                _on_ranks(plan, {old: new}), placed.on(np.where(owners == old, new, owners))
            )

    def _move(self, table: int, plan: TablePlan, replicas: int | None = None) -> Move:
        problem = self.problem
        old, new = (
            Held(self.plans[table], problem.replicas),
            Held(plan, replicas or problem.replicas),
        )
        return move_cost(problem.model.arrays, table, old, new, self.job, problem.profile)

    def _proposal(self, problem: Problem, plans: Sequence[TablePlan]) -> Proposal:
        moves = [self._move(table, plan, problem.replicas) for table, plan in enumerate(plans)]
        return Proposal(
            problem,
            plans,
            problem.price(plans).seconds(),
            Move(*map(sum, zip(*moves, strict=True))),
        )


def _on_ranks(plan: TablePlan, numbers: dict[int, int]) -> TablePlan:
    if plan.is_replicated:
        return plan
    shards = (Shard(numbers.get(s.rank, s.rank), s.rows, s.cols) for s in plan.shards)
    return replace(plan, shards=tuple(shards))
