import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import planner as ours
from planner import EmbeddingShardingPlanner, ParameterConstraints, PlannerError, Topology
from sharding import DistributedModelParallel, EmbeddingBagCollectionSharder
from sharding.interop import from_torchrec_plan, to_torchrec_plan
from tests.support.peer import (
    PATH,
    clicks,
    combined,
    dlrm,
    needs_torchrec,
    position_weighted,
    their_plan,
    train,
    under_torchrec,
)
from tests.support.ranks import on_ranks

pytestmark = needs_torchrec


def only(**kinds):
    return {name: ParameterConstraints([kind]) for name, kind in kinds.items()}


@pytest.mark.slow_after_first
@on_ranks(2, pytest.param(4, marks=pytest.mark.slow))
@pytest.mark.parametrize(
    "limits", [None, only(a="column_wise", b="table_wise", c="row_wise")], ids=["free", "each"]
)
def test_torchrec_runs_an_exported_plan_to_our_losses(rank, limits):
    model = dlrm("Adagrad", lr=0.1)
    plan = EmbeddingShardingPlanner(constraints=limits, runtime="torchrec").collective_plan(
        model, [], None
    )
    kinds = [table.sharding_type for table in plan[PATH].values()]
    assert not limits or kinds == ["column_wise", "table_wise", "row_wise"]
    exported = to_torchrec_plan(plan, model, device_type="cpu")
    back = from_torchrec_plan(exported, model)
    assert [t.shards for t in back[PATH].values()] == [t.shards for t in plan[PATH].values()]
    theirs, mine = (
        under_torchrec(model, exported),
        DistributedModelParallel(dlrm("Adagrad", lr=0.1), plan=plan),
    )
    assert_close(train(theirs, combined(theirs), range(4)), train(mine, combined(mine), range(4)))


@on_ranks(2)
def test_torchrec_runs_an_exported_plan_of_sequences(rank):
    import torchrec

    tables = [torchrec.EmbeddingConfig(30, 8, name) for name in "abc"]
    plain = nn.ModuleDict({"tables": torchrec.EmbeddingCollection(tables)})
    model, limits = copy.deepcopy(plain), only(a="column_wise", b="row_wise")
    plan = EmbeddingShardingPlanner(constraints=limits, runtime="torchrec").plan(model)
    theirs = under_torchrec(model, to_torchrec_plan(plan, model, device_type="cpu"))
    features = clicks(rank)[1]
    for key, rows in theirs.module.tables(features).wait().items():
        assert_close(rows.values(), plain.tables(features)[key].values())


@on_ranks(2)
def test_torchrec_trains_position_weights_under_an_exported_plan(rank):
    model = nn.ModuleDict({"weighted": position_weighted()})
    plan = EmbeddingShardingPlanner(runtime="torchrec").plan(model)
    exported = to_torchrec_plan(plan, model, device_type="cpu")
    assert list(from_torchrec_plan(exported, model)) == list(plan)
    theirs = under_torchrec(model, exported)
    theirs.module.weighted(clicks(rank)[1]).values().sum().backward()
    for name, table in plan["weighted._embedding_bag_collection"].items():
        weights = [
            p for n, p in theirs.named_parameters() if n.endswith(f"position_weights.{name}")
        ]
        assert rank != table.shards[0].rank or weights[0].grad.any()


def large(rows):
    import torchrec

    tables = [torchrec.EmbeddingBagConfig(count, 128, f"t{n}") for n, count in enumerate(rows)]
    return torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))


def test_a_plan_for_gpus_is_what_torchrec_builds_for_the_same_layouts():
    from torchrec.distributed import planner as theirs
    from torchrec.distributed import sharding_plan

    model = large([10**8, *[10**7] * 6, *[1000] * 20])
    topology = theirs.Topology(8, "cuda", hbm_cap=16 * 2**30, local_world_size=4)
    limits = {"t1": theirs.ParameterConstraints(["table_wise"], ["fused"], pooling_factors=[30.0])}
    plan = EmbeddingShardingPlanner(
        topology, constraints=limits, runtime="torchrec", debug=True
    ).plan(model)
    assert all(
        a <= b
        for a, b in zip(plan.estimate.memory_bytes, plan.estimate.capacity_bytes, strict=True)
    )
    assert plan[""]["t0"].sharding_type == "row_wise"
    layouts = {
        name: sharding_plan.table_wise(t.shards[0].rank, compute_kernel="fused")
        if t.sharding_type == "table_wise"
        else sharding_plan.row_wise(compute_kernel="fused")
        for name, t in plan[""].items()
    }
    expected = sharding_plan.construct_module_sharding_plan(model, layouts, None, 4, 8, "cuda")
    assert to_torchrec_plan(plan, model, device_type="cuda", local_size=4).plan[""] == expected


def test_what_torchrec_cannot_hold_or_run_is_refused():
    model, topology = large([10**8]), Topology(2, "cuda", hbm_cap=2**30)
    with pytest.raises(PlannerError, match=r"rank 0 lacks .* its largest table is 't0'"):
        EmbeddingShardingPlanner(topology, runtime="torchrec").plan(model)
    with pytest.raises(PlannerError, match="TorchRec has no layout for table 't0'"):
        EmbeddingShardingPlanner(
            topology, constraints=only(t0="grid_shard"), runtime="torchrec"
        ).plan(model)
    for layout, message in [
        (ours.row_wise(ranks=[1, 0]), "over all 2 ranks in order"),
        (ours.column_wise(size_per_rank=[126, 2]), r"of one width, which 4 divides: \[2, 126\]"),
        (ours.table_wise(0, cache_ratio=0.1), "it is cached"),
    ]:
        plan = ours.ShardingPlan(
            {"": ours.construct_module_sharding_plan(model, {"t0": layout}, world_size=2)}
        )
        with pytest.raises(PlannerError, match=f"{message}.*runtime='torchrec'"):
            to_torchrec_plan(plan, model, device_type="cpu")


@on_ranks(2)
def test_copies_and_caches_in_torchrecs_plan_become_ours(rank):
    from torchrec.distributed import sharding_plan as theirs

    model, cached = dlrm(), theirs.table_wise(0, compute_kernel="fused_uvm_caching")
    layouts = {"a": theirs.data_parallel(), "b": cached, "c": theirs.column_wise([1, 0])}
    plan = from_torchrec_plan(their_plan(model, **layouts), model)[PATH]
    assert (plan["a"].is_replicated, plan["b"].cache_ratio) == (True, 0.2)
    assert [(each.rank, each.cols) for each in plan["c"].shards] == [
        (1, range(4)),
        (0, range(4, 8)),
    ]
    with pytest.raises(PlannerError, match="compute_kernel='key_value'"):
        DistributedModelParallel(
            model, plan=their_plan(model, a=theirs.table_wise(0, None, "key_value"))
        )


def test_the_planner_takes_torchrecs_arguments_or_refuses_them_by_name():
    model, sharder = large([100]), EmbeddingBagCollectionSharder({"optimizer": "adam"})
    assert EmbeddingShardingPlanner().plan(model, [sharder]).optimizer == "Adam"
    layouts = {"t0": ours.table_wise(1, None, "fused")}
    limits = ParameterConstraints([ours.ShardingType.ROW_WISE.value], ["fused"], 8)
    assert limits == ParameterConstraints(["row_wise"], min_partition=8)
    assert Topology(4, "cuda", None, None, None, 2).local_world_size == 2
    assert ours.construct_module_sharding_plan(model, layouts, sharder, 2, 2, "cpu").world_size == 2
    for call, message in [
        (
            lambda: EmbeddingShardingPlanner(storage_reservation=1),
            "storage_reservation=int; give reserve",
        ),
        (lambda: ParameterConstraints(compute_kernels=["fused_uvm"]), "give cache_ratio"),
        (lambda: Topology(1, "cpu", ssd_cap=5), "ssd_cap=5"),
        (lambda: ours.row_wise(num_buckets=4), "num_buckets=4"),
        (lambda: EmbeddingShardingPlanner().plan(model, [model]), "sharders must be such as"),
    ]:
        with pytest.raises(PlannerError, match=message):
            call()
