"""Tables that do not fit go behind caches, sized by their ids."""

import json
import random

import pytest

from planner import (
    DataType,
    EmbeddingShardingPlanner,
    ParameterConstraints,
    PlannerError,
    ShardingPlan,
    Topology,
    row_wise,
)
from planner.spec.ids import IdStatistics
from planner.spec.placement import Shard, TablePlan
from planner.spec.tables import Table
from tests.planner.search.seeds import seeds

GIB = 2**30


def table(name, gib, ids=1.0):
    rows = int(gib * GIB / 256)
    return Table("", name, rows, 64, DataType.FP32, (ids,), True, False, True, "RowWiseAdagrad")


def plan(tables, memory=4, slow=1000, device="cpu", ranks=2, **options):
    topology = Topology(ranks, device).with_memory(memory * GIB, slow and int(slow * GIB))
    return EmbeddingShardingPlanner(topology, 2048, **options).plan(tables)


def ratios(found):
    return {name: each.cache_ratio for name, each in found[""].items() if each.cache_ratio}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_only_what_does_not_fit_is_cached_and_only_if_there_is_a_slower_tier(device):
    tables = [table("huge", 100), table("middle", 1), table("small", 0.01)]
    assert not ratios(plan(tables[1:], device=device))
    with pytest.raises(PlannerError, match=r"'huge'.* offer (disk|ddr)_cap"):
        plan(tables, slow=None, device=device)
    found = plan(tables, device=device)
    assert list(ratios(found)) == ["huge"]
    assert sum(found.estimate.memory_bytes) > 0.7 * sum(found.estimate.capacity_bytes)
    assert "% cached" in str(found)


def test_the_cache_goes_where_the_ids_are_spread():
    def spread(most):
        shares = {"ids_below": (0, 1), "distinct_below": (0, 1), "ids_per_sample": (1.0,)}
        curve = ((1e3, min(900, most)), (1e5, most))
        return IdStatistics(distinct=curve, row_edges=(0, table("", 20).rows), **shares)

    tables = [table("a", 20), table("b", 20)]
    found = ratios(plan(tables, statistics={"a": spread(2e3), "b": spread(8e4)}))
    assert found["b"] > 100 * found["a"]
    found = ratios(plan([table("a", 20), table("b", 20, ids=30)]))
    assert found["b"] > 3 * found["a"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(15, fast=1))
def test_a_cached_plan_fits_both_tiers_and_costs_what_it_says(seed):
    rng = random.Random(seed)
    tables = [table(f"t{n}", 10 ** rng.uniform(-2, 2), rng.choice([1, 9])) for n in range(9)]
    ranks = rng.choice([1, 2, 8])
    slow = 1.05 * sum(each.rows for each in tables) * 260 / GIB / ranks
    found = plan(tables, slow=slow, ranks=ranks)
    behind = [0] * ranks
    for each in found[""].values():
        for rank, piece in each.pieces().items() if each.cache_ratio else ():
            behind[rank] += len(piece.rows) * (4 * piece.width + 4)
    assert max(behind) <= slow * GIB
    assert max(found.estimate.memory_bytes) <= found.estimate.capacity_bytes[0]
    again = EmbeddingShardingPlanner(Topology(ranks, "cpu", ddr_cap=4 * GIB), 2048)
    assert again.evaluate(tables, found).estimate.weight_bytes == found.estimate.weight_bytes


def test_a_slow_tier_that_is_too_small_is_named():
    with pytest.raises(PlannerError, match=r"'huge' is the largest, need 101.6 GiB .* disk_cap is"):
        plan([table("huge", 100)], slow=10)


def test_a_cache_can_be_asked_for_and_is_stored_in_format_2():
    found = plan([table("t", 0.001)], constraints={"t": ParameterConstraints(cache_ratio=0.5)})
    assert ratios(found) == ratios(ShardingPlan.from_json(found.to_json())) == {"t": 0.5}
    assert json.loads(found.to_json())["version"] == 2
    assert json.loads(plan([table("t", 0.001)]).to_json())["version"] == 1


def test_a_cache_that_makes_no_sense_is_refused():
    for ratio in (0, 1.1, "1%"):
        with pytest.raises(PlannerError, match="cache_ratio must be"):
            row_wise(cache_ratio=ratio).place(table("t", 1), Topology(2, "cpu"))
    with pytest.raises(PlannerError, match="a replicated table cannot be cached"):
        TablePlan("t", 1, 1, tuple(Shard(n, range(1), range(1)) for n in (0, 1)), cache_ratio=1)
