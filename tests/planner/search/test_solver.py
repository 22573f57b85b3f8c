"""Random jobs of real sizes: plans are valid, obey their constraints, and never beat the bound."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from planner import (
    EmbeddingShardingPlanner,
    ParameterConstraints,
    PlannerError,
    Shard,
    Topology,
    read_tables,
)
from planner.planning import describe_problem
from planner.spec.constraints import SHARDING_TYPES
from planner.spec.placement import TablePlan
from tests.planner.search.seeds import seeds
from tests.support.models import SHARED
from tests.support.tables import (
    pick,
    random_profile,
    random_ranges,
    random_statistics,
    random_table,
    table,
    tight_planner,
)


def random_problem(generator, *, most_tables, constrained, twins=0):
    ranks, host = pick(generator, (1, 1), (2, 2), (3, 1), (4, 2), (8, 8), (8, 4), (24, 8))
    collections, tables, constraints = pick(generator, 1, 1, 3), [], {}
    for number in range(generator.integers(1, most_tables + 1)):
        shape = int(10 ** generator.uniform(0, 7)), pick(generator, 1, 3, 16, 64, 100, 512)
        tables.append(random_table(generator, f"t{number}", *shape, collections))
        if constrained and generator.random() < 0.4:
            types = generator.choice(SHARDING_TYPES, generator.integers(1, 3)).tolist()
            pinned = generator.integers(ranks, size=generator.integers(1, 5)).tolist()
            constraints[tables[-1].name] = ParameterConstraints(
                pick(generator, None, types, types),
                min_partition=pick(generator, None, 1, 32),
                ranks=None
                if types == ["data_parallel"] * len(types)
                else pick(generator, None, pinned),
            )
    # Equal tables are placed together, unless their constraints or statistics differ.
    tables += [replace(tables[0], name=f"twin{n}") for n in range(pick(generator, 0, 0, twins))]
    share = sum(each.rows * each.dim * 4 for each in tables) / ranks + 2**20
    memory = (
        share
        * pick(generator, 1.5, 3, 10, 1000)
        * pick(generator, 1, generator.random(ranks) + 0.3)
    )
    topology = Topology(ranks, "cpu", ddr_cap=memory, local_world_size=host)
    planner = EmbeddingShardingPlanner(
        topology,
        pick(generator, 1, 64, 2048),
        constraints=constraints,
        statistics={
            t.name: random_statistics(generator, t) for t in tables if generator.random() < 0.3
        },
        profile=random_profile(generator),
        training=generator.random() < 0.8,
        buffer_bytes=pick(generator, None, 0),
    )
    return planner, topology, tables, constraints


def obeys(plan, limits, topology):
    pieces = plan.pieces()
    on_one_host = len({rank // topology.host_size for rank in pieces}) == 1
    # A layout may have to stand for a simpler one, where the table or the job is too small.
    stands_for = {
        "table_wise": ["table_wise"],
        "row_wise": ["row_wise", "table_wise"],
        "column_wise": ["column_wise", "table_wise"],
        "grid_shard": ["grid_shard", "row_wise", "column_wise", "table_wise"],
        "table_row_wise": ["row_wise", "table_wise"] * on_one_host,
        "table_column_wise": ["column_wise", "table_wise"] * on_one_host,
        "data_parallel": ["data_parallel"] + ["table_wise"] * (topology.world_size == 1),
    }
    least_width = min(limits.min_partition or 1, plan.embedding_dim)
    return (
        any(plan.sharding_type in stands_for[name] for name in limits.sharding_types or stands_for)
        and set(pieces) <= set(limits.ranks or pieces)
        and all(piece.width >= least_width for piece in pieces.values())
    )


@pytest.mark.slow_after_first
@pytest.mark.parametrize("seed", seeds(50, fast=4))
def test_a_plan_fits_obeys_and_costs_what_it_says(seed):
    generator = np.random.default_rng(seed)
    planner, topology, tables, constraints = random_problem(
        generator, most_tables=20, constrained=True, twins=12
    )
    try:
        plan = planner.plan(tables)
    except PlannerError as error:
        assert " need" in str(error) and re.search("would fit|found to fit", str(error))
        return
    estimate = plan.estimate
    assert all(np.array(estimate.memory_bytes) <= estimate.capacity_bytes)
    assert describe_problem(planner, tables).bound_s <= estimate.step_seconds * (1 + 1e-9)
    for each in tables:
        assert obeys(
            plan[each.path][each.name], constraints.get(each.name, ParameterConstraints()), topology
        )
    again = planner.evaluate(tables, plan).estimate
    assert again.step_seconds == pytest.approx(estimate.step_seconds, rel=1e-9)
    assert again.memory_bytes == estimate.memory_bytes
    assert planner.plan(tables[::-1]).to_json() == plan.to_json()


def random_tiling(generator, described, ranks):
    """Return column strips that each break into rows in their own way."""
    order = generator.permutation(ranks).tolist()
    strips = random_ranges(generator, described.dim, min(ranks, 3))
    shards = [
        Shard(order.pop(), rows, strip)
        for strip in strips
        for rows in random_ranges(generator, described.rows, ranks // len(strips))
    ]
    route = pick(generator, "rows", "bags") if described.pooled else "rows"
    return TablePlan(described.name, described.rows, described.dim, tuple(shards), route)


@pytest.mark.parametrize("seed", seeds(20, fast=3))
def test_no_random_rectangles_beat_the_bound(seed):
    generator = np.random.default_rng(seed)
    planner, topology, tables, _ = random_problem(generator, most_tables=2, constrained=False)
    problem = describe_problem(planner, tables)
    for _ in range(100):
        plans = [random_tiling(generator, d.table, topology.world_size) for d in problem.workloads]
        loads = problem.price(plans).loads
        assert loads.free_bytes.min() < 0 or problem.bound_s <= loads.seconds() * (1 + 1e-9)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("profile", ["a100", "h100"])
@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("mlperf-dlrm-dcnv2", 8),
        ("criteo-kaggle", 8),
        ("nvidia-tiny", 8),
        ("nvidia-small", 8),
        ("nvidia-medium", 32),
        ("nvidia-large", 64),
        ("nvidia-jumbo", 128),
        ("nvidia-colossal", 512),
    ],
)
def test_published_shapes_are_planned_within_two_percent_of_the_bound(name, ranks, profile):
    path = SHARED / "data" / "shapes" / f"{name}.json"
    if not path.exists():
        pytest.skip(f"the published shapes are not in {path.parent}")
    topology = Topology(ranks, "cuda", 80 * 2**30, local_world_size=8)
    planner = EmbeddingShardingPlanner(topology, 65_536 // ranks, profile=profile)
    tables = read_tables(path)
    plan, bound_s = planner.plan(tables), describe_problem(planner, tables).bound_s
    assert len(plan[""]) == sum(each["count"] for each in json.loads(path.read_text())["tables"])
    assert bound_s <= plan.estimate.step_seconds <= 1.02 * bound_s
    again = planner.evaluate(tables, plan).estimate
    assert again.step_seconds == pytest.approx(plan.estimate.step_seconds, rel=1e-9)
    assert all(np.array(again.memory_bytes) <= again.capacity_bytes)


def test_two_busy_tables_share_three_ranks_in_uneven_rows():
    tables = [table(name, 900_000, 64, [200]) for name in "ab"]
    plan = EmbeddingShardingPlanner(Topology(3, "cuda"), 16_384).plan(tables)[""]
    for each in plan.values():
        sizes = sorted(len(shard.rows) for shard in each.shards)
        # The rank with two pieces sends two sets of bags, and makes up for it with fewer rows.
        assert sizes == pytest.approx([300_000, 600_000], abs=30_000)


def test_a_table_fills_ranks_of_different_sizes_to_the_last_byte():
    plan = tight_planner(6400, 44_800, 0, 12_800).plan([table("big", 1000, 16)])
    assert plan.estimate.memory_bytes == (6400, 44_800, 0, 12_800)


@pytest.mark.parametrize("layout", ["table_row_wise", "column_wise", "table_column_wise"])
def test_a_demanded_layout_is_cut_unevenly_where_memory_calls_for_it(layout):
    planner = tight_planner(48_000, 16_000, constraints={"big": ParameterConstraints([layout])})
    assert planner.plan([table("big", 1000, 16)]).estimate.memory_bytes == (48_000, 16_000)


def test_each_collection_is_spread_by_itself():
    tables = [table("t", 2 * 10**6, 64, [100], path=f"part{number}") for number in range(40)]
    planner = EmbeddingShardingPlanner(Topology(8, "cpu"), 4096)
    found, problem = planner.plan(tables).estimate.step_seconds, describe_problem(planner, tables)
    for count in (1, 2, 4, 8):
        blocks = [
            range(start, start + 2 * 10**6 // count)
            for start in range(0, 2 * 10**6, 2 * 10**6 // count)
        ]
        plans = [
            TablePlan(
                "t",
                2 * 10**6,
                64,
                tuple(Shard((n * count + k) % 8, rows, range(64)) for k, rows in enumerate(blocks)),
                "bags",
            )
            for n in range(40)
        ]
        assert found <= problem.price(plans).loads.seconds() * (1 + 1e-9)


def test_whole_tables_that_fit_in_only_one_way_are_fitted():
    tables = [table(f"t{n}", rows, 1) for n, rows in enumerate([50, 40, 35, 33, 22, 20, 17, 23])]
    constraints = {each.name: ParameterConstraints(["table_wise"]) for each in tables}
    plan = tight_planner(280, 300, 380, constraints=constraints).plan(tables)
    assert plan.estimate.memory_bytes == (280, 300, 380)


def test_one_busy_table_is_split_and_quiet_ones_are_not():
    tables = [table("busy", 10**6, 64, [200]), *(table(f"t{n}", 10**6, 64) for n in range(4))]
    plan = EmbeddingShardingPlanner(Topology(4, "cpu"), 1024).plan(tables)[""]
    assert (len(plan["busy"].shards), plan["busy"].route) == (4, "bags")
    assert {(plan[f"t{n}"].sharding_type, plan[f"t{n}"].route) for n in range(4)} == {
        ("table_wise", "rows")
    }


def test_serving_copies_the_tables_that_save_most_for_their_memory():
    tables = [table("small", 1000, 64, [5]), table("large", 10**6, 64, [5])]
    planner = EmbeddingShardingPlanner(Topology(4, "cpu", ddr_cap=2 * 10**8), training=False)
    plan = planner.plan(tables)
    assert plan[""]["small"].is_replicated and not plan[""]["large"].is_replicated
    assert not any(plan.estimate.state_bytes)
