"""No wrapper around ours changes a table."""

import pytest
import torch
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_module
from torch.nn.parallel import DistributedDataParallel

from quant import quantize_inference_model
from sharding.dense import build_mesh
from sharding.optim import SGD, Adam, apply_optimizer_in_backward
from tests.sharding.stages.test_accumulation import Optional
from tests.support.models import (
    T,
    assert_equal,
    assert_near,
    batch,
    cached,
    collection,
    shard,
    tables,
    total,
)
from tests.support.ranks import on_ranks


@on_ranks(2)
@pytest.mark.parametrize("form", ["row_wise", "column_wise", "table_wise", "cached", "quantized"])
def test_ddp_is_refused_before_it_broadcasts(rank, form):
    layout = {"cached": cached("row_wise", 0.5), "quantized": "row_wise"}.get(form, form)
    model = shard(Optional(), layout, init_data_parallel=False)
    if form == "quantized":
        quantize_inference_model(model)
    before, sparse = tables(model), model.module.sparse
    parts = [sparse, sparse.embedding_bags, sparse.embedding_bags["T"]]
    for module in (model, model.module, nn.Sequential(model), *parts):
        with pytest.raises(TypeError, match="would overwrite every rank's piece of table 'T'"):
            DistributedDataParallel(module)
    assert_equal(tables(model), before)


@pytest.mark.parametrize(
    ("world_size", "layout"), [(1, "row_wise"), (2, "data_parallel"), (2, "row_wise")]
)
@on_ranks()
def test_ddp_works_around_whole_tables_and_those_that_it_is_told_to_ignore(rank, layout):
    model = shard(Optional(), layout, init_data_parallel=False)
    if layout == "row_wise" and torch.distributed.get_world_size() > 1:
        model._ddp_params_and_buffers_to_ignore = ["sparse.embedding_bags.T.weight"]
    outer, optimizer = DistributedDataParallel(model), Adam(model.parameters(), lr=1)
    expected = T.clone()
    for row, step in ((0, 1), (7, 0.744137)):
        outer([row]).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected[row] -= step
    assert_near(tables(model)["T"], expected)


@on_ranks(2)
def test_ddp_around_a_whole_fused_table_warns_that_it_cannot_accumulate(rank):
    apply_optimizer_in_backward(SGD, (model := Optional()).sparse.parameters(), {"lr": 1})
    with pytest.warns(UserWarning, match="does not defer the fused update of table 'T'"):
        DistributedDataParallel(shard(model, "data_parallel", init_data_parallel=False))


@on_ranks(2)
def test_ddp_averages_an_unsharded_table_and_raises_for_a_fused_one(rank):
    sparse, expected = collection(T=T), T.clone()
    total((outer := DistributedDataParallel(sparse))(batch(T=[[rank, 7]]))).backward()
    SGD(outer.parameters(), lr=1).step()
    expected[[0, 1, 7]] -= torch.tensor([[0.5], [0.5], [1]])
    assert_equal(tables(sparse)["T"], expected)
    apply_optimizer_in_backward(SGD, (sparse := collection(T=T)).parameters(), {"lr": 1})
    with pytest.raises(RuntimeError, match="sparse gradient"):
        total((outer := DistributedDataParallel(sparse))(batch(T=[[rank]]))).backward()


@on_ranks(2)
def test_composable_wrappers_are_refused_unless_they_leave_the_tables_out(rank):
    def build():
        model = Optional()
        model.bias = nn.Parameter(torch.zeros(1))
        return shard(model, "row_wise", init_data_parallel=False)

    mesh = build_mesh({"data": 2})
    for wrap in (
        lambda module: replicate(module)([0]),
        lambda module: fully_shard(module, mesh=mesh),
        lambda module: distribute_module(module, mesh),
    ):
        with pytest.raises(TypeError, match=r"piece of table 'T'|'T' is sharded by its plan"):
            wrap((model := build()).module)
        assert_equal(tables(model)["T"], T)
    model = build()
    assert_near(replicate(model.module, ignored_modules=[model.module.sparse])([7]), [88])
    assert_equal(tables(model)["T"], T)
