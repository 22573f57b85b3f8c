"""Replica groups give the results of one process, and their copies stay equal bit for bit."""

import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from planner import DataType, EmbeddingShardingPlanner, PlannerError, ShardingPlan, table_wise
from sharding import (
    DistributedModelParallel,
    DynamicIds,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingConfig,
    ExchangeError,
    InputError,
    dynamic_rows,
    dynamic_statistics,
    optim,
)
from sharding.comm import shm
from sharding.comm.process_group import ProcessGroupTransport
from sharding.stages.output_dist import _Adjoint
from sharding.stages.replicas import ReplicaExchange
from tests.support.launches import interpreted
from tests.support.models import (
    T,
    U,
    assert_equal,
    batch,
    cached,
    collection,
    plan_for,
    shard,
    tables,
    total,
)
from tests.support.options import crossed
from tests.support.parity import Scenario, assert_copies_equal, check_parity, random_batch
from tests.support.ranks import on_ranks, own_context, run, unshared

OPTIMIZERS = ["SGD", "Adagrad", "RowWiseAdagrad", "Adam", "PartialRowWiseAdam"]
LAYOUTS = ["table_wise", "row_wise", "column_wise", "data_parallel", "interleaved", "cached"]


def scenario(replicas, layout, optimizer, fused, pooled, **others):
    kind = EmbeddingBagConfig if pooled else EmbeddingConfig
    configs = [
        kind(11, 6, "a", feature_names=["f", "g"]),
        kind(5, 3, "b", feature_names=["f"], padding_idx=1),
    ]
    configs.append(kind(7, 4, "frozen", feature_names=["h"]))
    layout = cached("row_wise", 0.3, ranks=4 // replicas) if layout == "cached" else layout
    layouts = {"a": layout, "b": table_wise(0), "frozen": "row_wise"}
    chosen = {"optimizer": optimizer, "fused": fused, "frozen": ("frozen",), "replicas": replicas}
    return Scenario(configs, layouts, "bags" if fused else "rows", **chosen, **others)


@crossed(
    replicas=[1, 2, 4],
    layout=LAYOUTS,
    optimizer=OPTIMIZERS,
    fused=[True, False],
    pooled=[True, False],
    shares_memory=[True, False],
    kernels=["auto", "torch"],
)
def test_four_ranks_match_one_process(
    replicas, layout, optimizer, fused, pooled, shares_memory, kernels
):
    others = {"shares_memory": shares_memory, "kernels": kernels}
    run(4, check_parity, scenario(replicas, layout, optimizer, fused, pooled, **others))


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize(
    "case",
    [
        (2, "row_wise", "Adam", True, True),
        (2, "column_wise", "RowWiseAdagrad", False, False),
        (4, "cached", "SGD", True, False),
    ],
)
def test_the_triton_kernels_match_one_process(case):
    run(4, check_parity, scenario(*case, kernels="triton", sizes=(((3, 0, 2, 1),),) * 2))


def trained(rank, replicas, layout, data_type=DataType.FP32, dynamic=None, **options):
    """Return a model after steps whose sums depend on their order."""
    torch.manual_seed(0)
    configs = [EmbeddingBagConfig(20, 5, "a", data_type, ["a"], dynamic=dynamic)]
    source, generator = EmbeddingBagCollection(configs), torch.Generator().manual_seed(rank)
    optim.apply_optimizer_in_backward(optim.Adam, source.parameters(), {"lr": 0.1})
    model = shard(source, layout, replicas=replicas, **options)
    for _ in range(4):
        pooled = model(random_batch(configs, 5, 3, generator)).values()
        (pooled * torch.randn(pooled.shape, generator=generator)).sum().backward()
    return model


@on_ranks(4)
@crossed(
    replicas=[2, 4],
    layout=["row_wise", "column_wise", "data_parallel"],
    data_type=[DataType.FP32, DataType.BF16],
    wire_dtype=[torch.float32, torch.bfloat16],
)
def test_copies_stay_equal_where_sums_are_rounded(rank, replicas, layout, data_type, wire_dtype):
    model = trained(rank, replicas, layout, data_type, wire_dtype=wire_dtype)
    assert_copies_equal(*model.parameters(), model.fused_optimizer)


@on_ranks(4)
@pytest.mark.filterwarnings("ignore:dynamic table .* has no room")
@pytest.mark.parametrize("replicas", [2, 4])
def test_every_group_admits_and_evicts_the_same_ids(rank, replicas):
    rules = DynamicIds(admit_probability=0.7, ttl_steps=2)
    one, several = (trained(rank, n, "column_wise", dynamic=rules) for n in (1, replicas))
    assert_copies_equal(*several.parameters(), several.fused_optimizer)
    assert dynamic_statistics(several) == dynamic_statistics(one)
    assert dynamic_statistics(one)["a"].admitted > 20
    torch.testing.assert_close(dynamic_rows(several, "a"), dynamic_rows(one, "a"))


@on_ranks(4)
def test_only_sizes_flags_and_summed_rows_leave_a_group(rank):
    sent, real = {}, ProcessGroupTransport.all_to_all

    def counted(self, send, send_bytes, *rest):
        ranks = dist.get_process_group_ranks(self.group)
        outside = sum(n for r, n in zip(ranks, send_bytes, strict=True) if r // 2 != rank // 2)
        sent[rest[-1]] = sent.get(rest[-1], 0) + outside
        return real(self, send, send_bytes, *rest)

    with unshared() as options:
        model = shard(collection(T=torch.ones(2, 256)), "row_wise", "bags", 2, **options)
    with mock.patch.object(ProcessGroupTransport, "all_to_all", counted):
        total(model(batch(T=[[0, 1]] * 500))).backward()
    by_stage = {what.removesuffix(" of the collection"): count for what, count in sent.items()}
    assert by_stage.pop("output_dist") == 0
    # One row of 1,024 bytes, and its number on a cache line, after three words of sizes.
    assert by_stage.pop("the replicas' exchange") == 1024 + 64 + 24
    assert max(by_stage.values()) < 1024


@on_ranks(4)
def test_a_group_that_shares_memory_works_beside_one_that_cannot(rank):
    real = shm._limit_bytes
    with (
        own_context(64) as options,
        mock.patch.object(shm, "_limit_bytes", lambda: real() * (rank != 3)),
    ):
        model = shard(collection(T=T), "row_wise", replicas=2, **options)
    assert bool(model.module._state.ids.lease_words) == (rank < 2)
    total(pooled := model(batch(T=[[rank, 7]]))).backward()
    assert_equal(pooled["T"], (T[rank] + T[7])[None])


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = collection(T=T), collection(U=U)
        optim.apply_optimizer_in_backward(optim.SGD, self.parameters(), {"lr": 4})

    def forward(self, features, uses_first):
        first, second = self.first(features), self.second(features)
        return total(second) + (total(first) if uses_first else 0)


@on_ranks(4)
def test_an_output_that_only_one_group_uses_trains_every_copy(rank):
    model = shard(Two(), "row_wise", replicas=2)
    model(batch(T=[[rank]], U=[[0]]), uses_first=rank == 3).backward()
    assert_equal(tables(model)["T"], T - torch.eye(8)[:, 3:4])
    for weight in model.parameters():
        assert_copies_equal(weight)


@on_ranks(4)
def test_a_bad_id_in_one_group_raises_in_all_and_the_next_call_works(rank):
    model = shard(collection(T=T), "row_wise", replicas=2)
    with pytest.raises(InputError, match=r"rank 3: .*8"):
        model(batch(T=[[8 * (rank == 3)]]))
    assert_equal(model(batch(T=[[rank]]))["T"], T[rank][None])


@pytest.mark.slow
@on_ranks(4)
def test_a_failure_in_one_group_ends_the_other_at_once(rank):
    with own_context(64) as options:
        model = shard(Two(), "row_wise", replicas=2, **options)
    full = mock.patch.object(ReplicaExchange, "_sum_in_group", side_effect=MemoryError("no room"))
    with full if rank == 3 else nullcontext(), pytest.raises(MemoryError, match="no room") as error:
        [model(batch(T=[[0]], U=[[7]]), uses_first=True).backward() for _ in range(2)]
    assert rank == 3 or "failed on rank 3" in str(error.value)


@on_ranks(4)
def test_the_norm_of_the_gradients_counts_one_copy(rank):
    model = shard(collection(T=T), "row_wise", replicas=2)
    (4 * total(model(batch(T=[[2 * rank]])))).backward()
    assert float(optim.clip_grad_norm_(model.parameters(), 100)) == pytest.approx(8**0.5)


@on_ranks(4)
def test_models_with_other_groups_share_a_pass_and_an_optimizer(rank):
    models = [shard(collection(U=U), "column_wise", replicas=n) for n in (1, 2, 4)]
    optimizer = optim.RowWiseAdagrad([p for each in models for p in each.parameters()], lr=1)
    sum(4 * total(each(batch(U=[[rank]]))) for each in models).backward()
    optimizer.step()
    for each in models:
        torch.testing.assert_close(tables(each)["U"], U - (torch.arange(8) < 4)[:, None].float())


@on_ranks(4)
def test_the_planners_choice_runs(rank):
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2"):
        plan = EmbeddingShardingPlanner(replicas=2).collective_plan(source := collection(T=T))
    model = DistributedModelParallel(source, plan=plan)
    assert (model.plan.replicas, len(model.plan.estimate.memory_bytes)) == (2, 4)
    assert_equal(model(batch(T=[[rank]]))["T"], T[rank][None])


@on_ranks(4)
def test_a_plan_for_other_groups_is_refused_on_every_rank(rank):
    source = collection(T=T)
    with pytest.raises(PlannerError, match="2 replicas of 4 ranks, but the job has 4"):
        DistributedModelParallel(
            source, plan=ShardingPlan(plan_for(source, "row_wise"), replicas=2)
        )
    halves = ShardingPlan(plan_for(source, "row_wise", ranks=2), replicas=1 + (rank > 0))
    with pytest.raises(ValueError, match="the plan's replicas"):
        DistributedModelParallel(source, plan=halves)


@on_ranks(2)
def test_a_groups_sum_may_pass_the_range_of_a_narrow_wire(rank):
    optim.apply_optimizer_in_backward(
        optim.SGD, (source := collection(T=T)).parameters(), {"lr": 1}
    )
    model = shard(source, "table_wise", replicas=2, wire_dtype=torch.float16)
    (1000 * total(model(batch(T=[[0]] * 100)))).backward()
    assert_equal(tables(model)["T"][0], T[0] - 100_000)


@pytest.mark.slow
@on_ranks(4)
def test_a_rank_that_loses_a_peer_does_not_leave_the_others_waiting(rank):
    with own_context(64) as options:
        model = shard(Two(), "row_wise", replicas=2, **options)
    real = _Adjoint.exchange

    def lose_rank_3(self, gradients, header):
        # The first exchange of a pass, which has a header, is the last that involves every rank.
        if rank == 3 and not header:
            model._context.disconnect()
            raise ExchangeError("gone")
        return real(self, gradients, header)

    with (
        mock.patch.object(_Adjoint, "exchange", lose_rank_3),
        pytest.raises(ExchangeError) as error,
    ):
        model(batch(T=[[0]], U=[[7]]), uses_first=True).backward()
    assert "Timed out" not in str(error.value)
