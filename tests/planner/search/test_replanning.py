"""`replan` moves a job only as far as its remaining steps repay."""

import math
from dataclasses import replace

import numpy as np
import pytest

from planner import (
    EmbeddingShardingPlanner,
    ParameterConstraints,
    PlannerError,
    Profile,
    Shard,
    ShardingPlan,
    Topology,
)
from planner.spec.placement import ModulePlan, TablePlan
from tests.support.tables import pick, random_profile, random_table, table

ROWS, TABLE_BYTES = 10**6, 10**6 * (256 + 4)
TABLES = [table(f"t{n}", ROWS, 64, [20]) for n in range(4)]


def planner(ranks=2, **options):
    return EmbeddingShardingPlanner(Topology(ranks, "cpu"), 4096, **options)


def on_ranks(*owners, route="bags", world_size=2, **first):
    whole = range(ROWS), range(64)
    plans = [TablePlan(f"t{n}", ROWS, 64, (Shard(r, *whole),), route) for n, r in enumerate(owners)]
    return ShardingPlan({"": ModulePlan((replace(plans[0], **first), *plans[1:]), world_size)})


def test_a_job_moves_only_if_enough_steps_are_left():
    lopsided = on_ranks(0, 0, 0, 1)
    long = planner().replan(TABLES, lopsided, steps=10**6)
    assert (long.should_reshard, long.moved_bytes) == (True, TABLE_BYTES)
    assert long.plan.estimate.step_seconds == long.new_step_seconds < 0.85 * long.step_seconds
    assert str(long).startswith("Reshard: ")
    short = planner().replan(TABLES, lopsided, steps=math.floor(long.payback_steps))
    assert (short.should_reshard, short.plan) == (False, lopsided)
    assert str(short).startswith("Stay: a step would take")
    assert planner().replan(TABLES, lopsided, steps=long.payback_steps + 1).should_reshard


def test_a_good_plan_stays_however_its_ranks_are_numbered():
    advice = planner().replan(TABLES, good := on_ranks(1, 0, 0, 1), steps=10**9)
    assert (advice.should_reshard, advice.plan) == (False, good)
    assert "no plan found is 3% faster" in str(advice)


def test_another_route_moves_nothing():
    advice = planner().replan(TABLES, on_ranks(1, 0, 0, 1, route="rows"), steps=1)
    assert (advice.should_reshard, advice.moved_bytes, advice.plan) == (
        True,
        0,
        on_ranks(1, 0, 0, 1),
    )


def test_cached_and_pinned_tables_stay_where_they_are():
    pinned = {"t1": ParameterConstraints(ranks=[0])}
    old = on_ranks(0, 0, 0, 0, cache_ratio=0.5)
    new = planner(constraints=pinned).replan(TABLES, old, steps=10**6).plan[""]
    assert [new[name].shards == old[""][name].shards for name in new] == [True, True, False, False]


def test_auto_can_move_a_job_to_replicas():
    tables, profile = [table("t0", 500, 64, [4])], replace(Profile.load("cpu"), link_byte_s=1e-7)
    topology = Topology(4, "cpu", local_world_size=2)
    flat, auto = (
        EmbeddingShardingPlanner(topology, 4096, profile=profile, replicas=n) for n in (1, "auto")
    )
    assert not flat.replan(tables, plan := flat.plan(tables), steps=10**6).should_reshard
    assert (grouped := auto.replan(tables, plan, steps=10**6).plan).replicas == 2
    fast = EmbeddingShardingPlanner(Topology(4, "cpu"), 4)
    assert fast.replan(tables, grouped, steps=10**9).plan.replicas == 2
    assert grouped != ShardingPlan(grouped)


def test_a_plan_that_breaks_a_pin_is_refused():
    pinned = planner(constraints={"t1": ParameterConstraints(ranks=[1])})
    with pytest.raises(PlannerError, match="'t1' is on rank 0, which its constraints rule out"):
        pinned.replan(TABLES, on_ranks(0, 0, 1, 1), steps=10**6)


@pytest.mark.parametrize("seed", range(12))
def test_the_advice_fits_and_is_never_worse_than_staying(seed):
    generator = np.random.default_rng(seed)
    shapes = [(pick(generator, 7, 900, 10**5), pick(generator, 3, 16)) for _ in range(5)]
    old = [random_table(generator, f"t{n}", *shape, 2) for n, shape in enumerate(shapes)]
    new = [
        replace(t, ids_per_sample=(pick(generator, 1, 50),) * len(t.ids_per_sample)) for t in old
    ]
    topology = Topology(4, "cpu", local_world_size=pick(generator, 1, 2, 4))
    options = {"profile": random_profile(generator), "replicas": pick(generator, 1, 2, "auto")}
    own, steps = EmbeddingShardingPlanner(topology, 64, **options), pick(generator, 0, 30, 10**6)
    advice = own.replan(new, own.plan(old), steps=steps)
    estimate = own.evaluate(new, advice.plan).estimate
    assert estimate.step_seconds == pytest.approx(advice.plan.estimate.step_seconds)
    move_s = advice.move_seconds * advice.should_reshard
    assert steps * estimate.step_seconds + move_s <= steps * advice.step_seconds * (1 + 1e-9)


@pytest.mark.parametrize("steps", [-1, math.inf, 10**19, math.nan, "many", None])
def test_the_steps_must_be_a_number(steps):
    with pytest.raises(PlannerError, match="steps must be a number from 0"):
        planner().replan(TABLES, on_ranks(0, 0, 1, 1), steps=steps)
