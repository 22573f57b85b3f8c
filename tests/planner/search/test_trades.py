"""Trades move load between ranks, and keep count of it exactly."""

import numpy as np
import pytest

from planner import EmbeddingShardingPlanner, ParameterConstraints, Shard, Topology
from planner.cost.loads import Solution
from planner.planning import describe_problem
from planner.search.balancing import balance_ranks
from planner.search.trades import trade
from planner.search.transfers import MovablePieces
from planner.spec.placement import TablePlan
from tests.planner.search.seeds import seeds
from tests.support.tables import random_profile, random_table, table


def on_first_rank(problem):
    tables = [workload.table for workload in problem.workloads]
    shards = [(Shard(0, range(each.rows), range(each.dim)),) for each in tables]
    return problem.price(
        [
            TablePlan(t.name, t.rows, t.dim, own, "bags")
            for t, own in zip(tables, shards, strict=True)
        ]
    )


@pytest.mark.parametrize("seed", seeds(8, fast=2))
def test_the_loads_after_trades_are_those_of_the_plan_priced_anew(seed):
    generator = np.random.default_rng(seed)
    tables = [random_table(generator, f"t{n}", 10 ** (n % 6), 16) for n in range(9)]
    topology = Topology(6, "cpu", local_world_size=3)
    planner = EmbeddingShardingPlanner(topology, 2048, profile=random_profile(generator))
    problem = describe_problem(planner, tables)
    start = on_first_rank(problem)
    pieces = MovablePieces(start.loads.copy(), start.tables)
    for _ in range(30):
        trade(pieces, generator, softness=1, piece_s=0)
    plans = problem.table_plans(Solution(pieces.placed_tables(pieces.pieces), pieces.loads))
    anew = problem.price(plans).loads
    assert anew.seconds() < start.seconds()
    np.testing.assert_allclose(pieces.loads.stage_seconds(), anew.stage_seconds(), atol=1e-12)
    assert pieces.loads.free_bytes.round().tolist() == anew.free_bytes.round().tolist()


@pytest.mark.parametrize(
    ("limits", "owners"),
    [
        (ParameterConstraints(), {0, 1, 2, 3}),
        (ParameterConstraints(ranks=[0, 2]), {0, 2}),
        (ParameterConstraints(["table_wise"]), {0}),
    ],
)
def test_a_busy_table_spreads_over_the_ranks_that_its_constraints_allow(limits, owners):
    planner = EmbeddingShardingPlanner(Topology(4, "cuda"), 16_384, constraints={"busy": limits})
    start = on_first_rank(describe_problem(planner, [table("busy", 10**6, 64, [200])]))
    (placed,) = balance_ranks(start, rounds=60, enough_s=0).tables
    assert set(placed.pieces["rank"].tolist()) == owners


def test_rows_go_to_a_rank_only_as_far_as_it_has_room():
    topology = Topology(2, "cuda", hbm_cap=[2**30, 10**8])
    planner = EmbeddingShardingPlanner(topology, 16_384, reserve=0, buffer_bytes=0)
    start = on_first_rank(describe_problem(planner, [table("busy", 10**6, 64, [200])]))
    free = balance_ranks(start, rounds=60, enough_s=0).loads.free_bytes
    assert 0 <= free[1] < 10**8 / 10
