"""On jobs small enough to list every plan, the bound is below the best and the search finds it."""

from dataclasses import replace
from functools import cache
from itertools import combinations, product
from unittest import mock

import numpy as np
import pytest

from planner import EmbeddingShardingPlanner, ParameterConstraints, PlannerError, Shard, Topology
from planner.planning import describe_problem
from planner.search import bands, least_prices, lower_bound, peak_bounds
from planner.search.stage_groups import GROUPS, OWN_WORK
from planner.spec.placement import TablePlan
from tests.planner.search.seeds import seeds
from tests.support.tables import pick, random_profile, random_statistics, random_table


@cache
def every_tiling(rows, dim, ranks):
    """Return every way to give each rank a row range and some columns, or nothing."""
    spans = [range(*pair) for pair in combinations(range(rows + 1), 2)]
    subsets = [own for size in range(dim) for own in combinations(range(dim), size + 1)]
    tilings = [tuple(Shard(rank, range(rows), range(dim)) for rank in range(ranks))]
    for pieces in product([((), ()), *product(spans, subsets)], repeat=ranks):
        cells = [cell for piece in pieces for cell in product(*piece)]
        if len(cells) == len(set(cells)) == rows * dim:
            tilings.append(
                tuple(
                    Shard(rank, span, range(column, column + 1))
                    for rank, (span, columns) in enumerate(pieces)
                    for column in columns
                )
            )
    return tilings


def every_placement(table, ranks):
    for shards in every_tiling(table.rows, table.dim, ranks):
        plan = TablePlan(table.name, table.rows, table.dim, shards)
        yield plan
        if table.pooled and not plan.is_replicated:
            yield TablePlan(table.name, table.rows, table.dim, shards, "bags")


def is_even(plan):
    """Whether the pieces make a grid, with sides that differ by at most one."""
    pieces = plan.pieces().values()
    bands, strips = {piece.rows for piece in pieces}, {piece.cols for piece in pieces}
    sides = [len(piece.rows) for piece in pieces], [piece.width for piece in pieces]
    is_grid = len(pieces) == len(bands) * len(strips) and all(np.ptp(own) <= 1 for own in sides)
    return plan.is_replicated or is_grid


def best_seconds(problem, ranks):
    """Return the least time of any plan that fits, and of any such plan of even cuts."""
    options = [list(every_placement(workload.table, ranks)) for workload in problem.workloads]
    firsts, priced = [own[0] for own in options], []
    for number, own in enumerate(options):
        by_load = {}
        for plan in own:
            placed = problem.price([*firsts[:number], plan, *firsts[number + 1 :]]).tables[number]
            key = placed.pieces[["route", "rank", "width"]].tolist(), placed.extra.tolist()
            by_load[repr(key)] = placed, is_even(plan)
        priced.append(list(by_load.values()))
    empty, best = problem.price(firsts), [np.inf, np.inf]
    for placed in empty.tables:
        empty.loads.add(placed, -1)
    for choice in product(*priced):
        loads = empty.loads.copy()
        for placed, _ in choice:
            loads.add(placed)
        if loads.free_bytes.min() >= 0:
            for kind in range(1 + all(even for _, even in choice)):
                best[kind] = min(best[kind], loads.seconds())
    return best


@pytest.mark.slow_after_first
@pytest.mark.parametrize("seed", seeds(60, fast=3))
def test_the_bound_and_the_search_against_every_plan(seed):
    generator, replicas = np.random.default_rng(seed), 1 + seed % 3 // 2
    ranks, hosts, shapes = pick(
        generator,
        (2, 1, [(4, 2), (3, 3), (2, 1)]),
        (2, 2, [(5, 2), (2, 2), (1, 4)]),
        (3, 1, [(3, 2), (2, 1)]),
        (3, 3, [(4, 1), (1, 3)]),
        (4, 2, [(2, 2), (1, 1)]),
    )
    collections = pick(generator, 1, 1, 3)
    tables = [random_table(generator, f"t{n}", *s, collections) for n, s in enumerate(shapes)]
    memory = [pick(generator, 50, 90, 150, 10**6) for _ in range(ranks)]
    planner = EmbeddingShardingPlanner(
        Topology(
            ranks * replicas, "cpu", ddr_cap=memory * replicas, local_world_size=ranks // hosts
        ),
        pick(generator, 8, 1000, 30_000),
        constraints={each.name: ParameterConstraints(min_partition=1) for each in tables},
        profile=random_profile(generator),
        reserve=0,
        buffer_bytes=0,
        replicas=replicas,
    )
    problem = describe_problem(planner, tables)
    best, best_even = best_seconds(problem, ranks)
    assert problem.bound_s <= best * (1 + 1e-9)
    try:
        found = planner.plan(tables).estimate.step_seconds
    except PlannerError:
        assert best_even == np.inf
    else:
        # The search stops once it is within half a percent of the bound.
        assert best * (1 - 1e-9) <= found <= max(best_even * (1 + 1e-5), 1.005 * problem.bound_s)


def profile_where_owners_matter(generator):
    """Return constants under which even tiny tables differ, and load their owners in all stages."""
    profile = random_profile(generator)
    port_byte_s, repeat_id_s = profile.sort_id_s * 10 ** generator.uniform([-1, 0], [1, 3])
    costs = {"port_byte_s": float(port_byte_s), "repeat_id_s": float(repeat_id_s)}
    return replace(profile, job_s=0, gradient_s=0, duplex=0, **costs)


def crowded_problem(generator, replicas):
    """Return a job with about as many tables as ranks, of which some may be alike."""
    ranks, shapes = pick(
        generator,
        (2, [(3, 1), (3, 1), (3, 1)]),
        (2, [(2, 1), (2, 1), (2, 1), (1, 2)]),
        (2, [(5, 1), (2, 2), (1, 2)]),
        (3, [(7, 1), (1, 2)]),
        (3, [(2, 1), (2, 1), (1, 1), (1, 1)]),
    )
    tables = [random_table(generator, f"t{n}", *shape) for n, shape in enumerate(shapes)]
    if generator.random() < 0.5:
        tables = [replace(tables[shapes.index((t.rows, t.dim))], name=t.name) for t in tables]
    measured = [each for each in tables if generator.random() < 0.1]
    host_size = pick(generator, ranks, ranks * replicas, 1)
    options = {
        "batch_size": pick(generator, 1, 8, 1000, 30_000),
        "statistics": {each.name: random_statistics(generator, each) for each in measured},
        "profile": profile_where_owners_matter(generator),
        "replicas": replicas,
    }

    def with_memory(memory):
        topology = Topology(ranks * replicas, "cpu", ddr_cap=memory, local_world_size=host_size)
        planner = EmbeddingShardingPlanner(topology, reserve=0, buffer_bytes=0, **options)
        return describe_problem(planner, tables)

    share = with_memory(None).model.arrays.table_bytes.sum() / ranks
    return with_memory(np.ceil(share * pick(generator, 1, 1.1, 1.3, 1.7, 100)))


def one_group(model):
    return np.outer(np.arange(GROUPS) == OWN_WORK, model.size)


def any_number_of_large_pieces(kinds):
    """Return a patch that lets pieces over half of some limits share a rank."""
    original = peak_bounds.PeakBounds._with_few_large

    def patched(bounds, limits, pricing):
        bounds._is_crowded[kinds] = False
        return original(bounds, limits, pricing)

    return mock.patch.object(peak_bounds.PeakBounds, "_with_few_large", patched)


# Each part of the bound, and a patch that leaves it out.
WITHOUT = {
    "separate peaks": mock.patch.object(lower_bound, "group_sizes", one_group),
    "whole pieces": mock.patch.object(least_prices, "_rest", np.zeros_like),
    "whole rows": mock.patch.object(bands, "_in_whole_rows", lambda share, rows: share),
    "too busy to share a rank": any_number_of_large_pieces(slice(GROUPS)),
    "too large to share a rank": any_number_of_large_pieces(GROUPS),
    "full in one group, idle in another": mock.patch.object(lower_bound, "_FULL_AND_IDLE", ()),
    "memory for copies": mock.patch.object(peak_bounds, "_memory_price", lambda *given: 0),
}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("part", WITHOUT)
@pytest.mark.parametrize("seed", seeds(2, fast=1))
def test_no_plan_beats_the_bound_where_one_part_decides_it(seed, part, replicas):
    generator = np.random.default_rng(seed)
    for _ in range(1000):
        problem = crowded_problem(generator, replicas)
        with WITHOUT[part]:
            weaker_s = lower_bound.lower_bound_seconds(problem.model, problem.room_bytes)
        # The boxes are split to a twentieth of a percent, so a smaller rise may not be the part's.
        if problem.bound_s > 1.002 * weaker_s:
            best, _ = best_seconds(problem, problem.topology.world_size)
            if best < np.inf:
                assert problem.bound_s <= best * (1 + 1e-9)
                return
    pytest.fail(f"{part!r} raised the bound of no job that fits")
