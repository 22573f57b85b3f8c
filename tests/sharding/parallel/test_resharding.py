import gc
from unittest import mock

import pytest
import torch

from planner import PlannerError
from quant import quantize_inference_model
from sharding import optim
from sharding.parallel import resharding
from tests.sharding.stages.test_accumulation import Optional
from tests.support.jobs import Job, Recipe
from tests.support.models import (
    LAYOUTS,
    T,
    U,
    assert_equal,
    batch,
    collection,
    outputs,
    plan_for,
    shard,
    tables,
    total,
    trainer,
)
from tests.support.ranks import on_ranks


@on_ranks(2)
@pytest.mark.parametrize("kind", [optim.Adagrad, torch.optim.Adagrad])
def test_parameters_and_optimizers_stay_the_same_objects_and_go_on(rank, kind):
    model, optimizer = trainer(collection(T=T), ["row_wise"], kind, False, lr=1)
    (weight,) = model.parameters()
    for layout in ("column_wise", "table_wise"):
        model.reshard(plan_for(model, layout), optimizer)
        total(model(batch(T=[[3, 3, 3] if layout == "column_wise" else [3] * 4]))).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert next(model.parameters()) is weight
    assert weight.numel() == 16 * rank
    assert_equal(tables(model)["T"][3], T[3] - 1 - 0.8)


@on_ranks(3)
def test_quantized_tables_move_too(rank):
    model = quantize_inference_model(shard(collection(False, U=U), "row_wise"))
    expected = outputs(model(features := batch(U=[[0, 7], [rank]])))
    for layout in LAYOUTS:
        model.reshard(plan_for(model, layout))
        assert_equal(outputs(model(features)), expected)


@on_ranks(2)
def test_what_cannot_move_is_refused_on_every_rank(rank):
    model = shard(collection(T=T), "row_wise")
    plan, before = plan_for(model, "column_wise"), model.plan
    with pytest.raises(ValueError, match="rank 1"):
        model.reshard(before if rank else plan)
    with pytest.raises(PlannerError, match=r"'[TU]'"):
        model.reshard(plan_for(collection(U=U), "row_wise"))
    total(model(batch(T=[[7]]))).backward()
    with pytest.raises(ValueError, match="has a gradient, which resharding would drop"):
        model.reshard(plan)
    assert model.plan == before
    model.zero_grad()
    loss = total(model(batch(T=[[7]])))
    model.reshard(plan)
    with pytest.raises(RuntimeError, match="reshard"):
        loss.backward()
    assert_equal(model(batch(T=[[0, 7]]))["T"], [[9, 90]])


def scarce_memory(rank):
    """Return a block in which rank 1's fourth allocation for a move fails."""
    allocate, calls = resharding.allocate, iter(range(99))

    def scarce(*arguments):
        if rank == 1 and next(calls) == 3:
            raise MemoryError("no room")
        return allocate(*arguments)

    return mock.patch.object(resharding, "allocate", scarce)


@on_ranks(2)
def test_running_out_of_memory_half_way_leaves_a_whole_model(rank):
    job = Job("row_wise").train(0)
    before, old = job.snapshot(), job.model.plan
    with scarce_memory(rank), pytest.raises(MemoryError):
        job.model.reshard(plan_for(job.model, "column_wise"))
    assert sorted(job.model.plan[path] == old[path] for path in old) == [False, True]
    assert_equal(job.snapshot(), before)
    job.train(1).model.reshard(plan_for(job.model, "column_wise"))


@on_ranks(2)
def test_a_torch_optimizer_that_has_stepped_is_found_and_one_that_any_rank_freed_is_not(rank):
    model, optimizer = trainer(collection(T=T), ["row_wise"], torch.optim.Adagrad, False, lr=1)
    total(model(batch(T=[[3]]))).backward()
    optimizer.step()
    optimizer.zero_grad()
    # Rank 1's stands for garbage that its collector has not reached.
    dropped = [optim.Adam(model.parameters())][:rank]
    gc.collect()
    with mock.patch.object(gc, "collect", side_effect=AssertionError):
        model.reshard(plan_for(model, "column_wise"))
    (weight,) = model.parameters()
    assert_equal(optimizer.state[weight]["sum"], torch.eye(8)[:, 3:4])
    assert [each.state[weight]["exp_avg"].shape for each in dropped] == [(4, 2)] * rank


@on_ranks(2)
def test_an_optimizer_that_only_one_rank_built_is_refused(rank):
    model = shard(collection(T=T), "row_wise")
    _held = optim.Adam(model.parameters()) if rank else None
    with pytest.raises(ValueError, match="the optimizer state of table 'T'"):
        model.reshard(plan_for(model, "column_wise"))


@on_ranks(1, 2)
def test_an_unused_output_from_before_does_not_stop_a_pass_without_tables(rank):
    model, _ = trainer(Optional(), ["row_wise"], optim.SGD, True, lr=1)
    unused = model.module.sparse(batch(T=[[0]]))
    model.reshard(plan_for(model, "column_wise"))
    model().backward()
    assert model.module.bias.grad == 1
    with pytest.raises(RuntimeError, match="before reshard"):
        total(unused).backward()
    assert_equal(tables(model)["T"], T)


@on_ranks(4)
@pytest.mark.parametrize("dynamic", [False, True])
def test_tables_and_state_move_between_any_numbers_of_replicas(rank, dynamic):
    job = Job("row_wise", Recipe(sequence_shape=(512, 3), fused=True, dynamic=dynamic))
    layouts = ["column_wise", "row_wise", "data_parallel", "row_wise", "table_wise", "grid"]
    for step, (layout, replicas) in enumerate(zip(layouts, [2, 4, 2, 1, 4, 1], strict=True)):
        before = job.train(step).snapshot()
        job.model.reshard(plan_for(job.model, layout, replicas=replicas))
        assert_equal(job.snapshot(), before)
        assert job.model.plan.replicas == replicas


@on_ranks(4)
def test_running_out_of_memory_on_the_way_to_replicas_moves_the_tables_back(rank):
    job = Job("row_wise").train(0)
    before, old = job.snapshot(), job.model.plan
    with scarce_memory(rank), pytest.raises(MemoryError):
        job.model.reshard(plan_for(job.model, "column_wise", replicas=2))
    assert (dict(job.model.plan), job.model.plan.replicas) == (dict(old), 1)
    assert_equal(job.snapshot(), before)
    assert_equal(job.train(1).snapshot(), Job("row_wise").train(0, 1).snapshot())
