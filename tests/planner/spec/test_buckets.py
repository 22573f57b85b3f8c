"""Plans cut a dynamic table only between its buckets, and pay for its ids and stamps."""

import pytest

from planner import (
    EmbeddingShardingPlanner,
    ParameterConstraints,
    PlannerError,
    Topology,
    construct_module_sharding_plan,
    row_wise,
    table_wise,
)
from sharding import DynamicIds, EmbeddingCollection, EmbeddingConfig
from sharding.calibration import measure_ids
from tests.support.dynamic import hard_ids, sequences
from tests.support.models import batch


def edges(plan):
    return sorted({edge for each in plan["t"].shards for edge in (each.rows.start, each.rows.stop)})


@pytest.mark.parametrize(
    ("capacity", "expected"),
    [(100, [0, 100]), (255, [0, 255]), (300, [0, 128, 300]), (1000, [0, 384, 768, 1000])],
)
def test_row_wise_shares_out_whole_buckets(capacity, expected):
    model = sequences(capacity, device="meta")
    assert edges(construct_module_sharding_plan(model, {"t": row_wise()}, world_size=3)) == expected


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (row_wise(sizes=[200, 100]), "begin at 200; cut at 128"),
        (row_wise(sizes=[256, 44]), "begin at 256; cut at 300"),
        (table_wise(0, cache_ratio=0.5), "'t' is dynamic, and cannot be cached"),
    ],
)
def test_a_plan_that_cannot_run_is_refused(layout, message):
    with pytest.raises(PlannerError, match=message):
        construct_module_sharding_plan(sequences(300), {"t": layout}, world_size=2)


@pytest.mark.parametrize("capacity", [130, 700, 100_003, 3_000_001])
@pytest.mark.parametrize("shares", [(1, 1, 1), (0.2, 0.7, 0.35)])
@pytest.mark.parametrize("measured", [False, True])
def test_the_planner_cuts_on_bucket_edges(capacity, shares, measured):
    model = sequences(capacity, 32, "meta")
    memory = [int(share * capacity * 149) + 2**17 for share in shares]
    plan = EmbeddingShardingPlanner(
        Topology(3, "cpu").with_memory(memory),
        16,
        constraints={"t": ParameterConstraints(sharding_types=["row_wise"])},
        statistics=measure_ids(model, [batch(t=[[n] for n in hard_ids(300)])])
        if measured
        else None,
        reserve=0,
    ).plan(model)
    inner = edges(plan[""])[1:-1]
    assert bool(inner) == (capacity >= 256)
    assert all(edge % 128 == 0 and edge + 128 <= capacity for edge in inner)


def test_ids_and_stamps_are_priced_on_every_column_shard():
    def weight_bytes(dynamic):
        model = EmbeddingCollection([EmbeddingConfig(1024, 8, "t", dynamic=dynamic)], "meta")
        limits = {"t": ParameterConstraints(sharding_types=["column_wise"])}
        planner = EmbeddingShardingPlanner(Topology(2, "cpu"), constraints=limits)
        return planner.plan(model).estimate.weight_bytes

    assert (weight_bytes(None), weight_bytes(DynamicIds())) == ((1024 * 16,) * 2, (1024 * 33,) * 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constraints": {"t": ParameterConstraints(cache_ratio=0.5)}}, "cannot be cached"),
        ({"runtime": "torchrec"}, "TorchRec has no such table"),
    ],
)
def test_the_planner_refuses_what_a_dynamic_table_cannot_do(options, message):
    with pytest.raises(PlannerError, match=message):
        EmbeddingShardingPlanner(Topology(2, "cpu"), **options).plan(sequences(300, 8))
