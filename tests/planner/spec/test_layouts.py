"""Layouts are rectangles, and rectangles must tile their table."""

import pytest

import planner
from planner import PlannerError, Shard, construct_module_sharding_plan, from_shards
from tests.support.models import T, collection


def place(layout, values=T, pooled=True):
    module = collection(pooled, T=values)
    return construct_module_sharding_plan(module, {"T": layout}, world_size=4, local_size=2)["T"]


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (planner.table_wise(3), [(3, 0, 8, 0, 2)]),
        (planner.row_wise(ranks=[2, 0, 1]), [(2, 0, 3, 0, 2), (0, 3, 6, 0, 2), (1, 6, 8, 0, 2)]),
        (planner.row_wise(sizes=[1, 0, 7]), [(0, 0, 1, 0, 2), (2, 1, 8, 0, 2)]),
        (planner.column_wise(), [(0, 0, 8, 0, 1), (1, 0, 8, 1, 2)]),
        (planner.data_parallel(), [(rank, 0, 8, 0, 2) for rank in range(4)]),
        (planner.table_row_wise(1), [(2, 0, 4, 0, 2), (3, 4, 8, 0, 2)]),
        (planner.table_column_wise(1), [(2, 0, 8, 0, 1), (3, 0, 8, 1, 2)]),
        (
            planner.grid_shard([1, 0]),
            [(2, 0, 4, 0, 1), (3, 4, 8, 0, 1), (0, 0, 4, 1, 2), (1, 4, 8, 1, 2)],
        ),
    ],
)
def test_layouts_give_rectangles(layout, expected):
    shards = tuple(Shard(rank, range(a, b), range(c, d)) for rank, a, b, c, d in expected)
    assert place(layout).shards == shards


def blocks(*spans):
    return from_shards([Shard(rank, range(a, b), range(2)) for rank, a, b in spans])


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (blocks((0, 0, 3), (1, 4, 8)), r"gap: no rank holds rows \[3, 4\) x columns \[0, 2\)"),
        (blocks((0, 0, 5), (1, 4, 8)), r"ranks 0 and 1 overlap in rows \[4, 5\)"),
        (blocks((0, 0, 2), (1, 2, 4), (0, 4, 8)), "a rank holds one row range"),
        (blocks((0, 0, 9)), "reach outside its 8 x 2"),
        (blocks((0, 0, 8), (1, 0, 8)), r"copies that overlap on ranks \[0, 1\]"),
        (blocks(), "gap"),
        (planner.row_wise(sizes=[4, 3]), r"gap: no rank holds rows \[7, 8\)"),
        (planner.column_wise([0], [1]), r"gap: .* columns \[1, 2\)"),
        (planner.row_wise(ranks=[0], sizes=[4, 4]), "1 ranks were given 2 sizes"),
        (planner.table_wise(4), "on rank 4, but a world of 4"),
        (planner.table_wise(0, route="sums"), "the route must be"),
        (planner.table_row_wise(2), "there is no host 2"),
        (planner.row_wise, "needs a layout such as"),
    ],
)
def test_a_bad_layout_is_refused_by_name(layout, message):
    with pytest.raises(PlannerError, match=f"'T'.*{message}"):
        place(layout)


def test_sequences_have_no_bags_route():
    with pytest.raises(PlannerError, match="no bags to pool"):
        place(planner.row_wise(route="bags"), pooled=False)


def test_every_table_needs_a_layout_under_its_own_name():
    module, layout = collection(item=T, user=T), planner.row_wise()
    with pytest.raises(PlannerError, match="leaves out table 'user'"):
        construct_module_sharding_plan(module, {"item": layout})
    with pytest.raises(PlannerError, match="'usr', which the model lacks; did you mean 'user'"):
        construct_module_sharding_plan(module, {"item": layout, "usr": layout})
