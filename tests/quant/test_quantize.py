"""Quantized collections give one result, however and whenever they are sharded."""

import copy
import math

import pytest
import torch
from torch import nn

from quant import QuantEmbeddingBagCollection, QuantEmbeddingCollection, quantize_inference_model
from quant.codec import decode
from sharding import (
    DataType,
    DistributedModelParallel,
    EmbeddingCollection,
    EmbeddingConfig,
    InputError,
    full_state_dict,
)
from sharding.optim import RowWiseAdagrad
from tests.sharding.test_parity import KINDS, configs_for
from tests.support.models import (
    LAYOUTS,
    T,
    U,
    assert_equal,
    batch,
    collection,
    kernels,
    outputs,
    shard,
    tables,
    total,
    trainer,
)
from tests.support.parity import build_collection, random_batch
from tests.support.plain import PlainTables
from tests.support.ranks import on_ranks


@on_ranks(1, 2, 3, 4)
@pytest.mark.parametrize(("kind", "route"), KINDS)
def test_every_layout_serves_the_decoded_rows(rank, kind, route):
    configs, weighted = configs_for(kind), kind == "weighted"
    source = build_collection(configs, weighted)
    unsharded = quantize_inference_model(copy.deepcopy(source))
    packed = tables(unsharded)
    plain = PlainTables(configs, {name: decode(rows) for name, rows in packed.items()}, weighted)
    bags = random_batch(configs, (5, 0, 3, 1)[rank], 4, torch.Generator().manual_seed(rank))
    compare = assert_equal if kind == "sequence" else torch.testing.assert_close
    compare(outputs(unsharded(bags)), plain(bags))
    for index, layout in enumerate(LAYOUTS):
        with kernels(["auto", "torch"][index % 2]):
            live = quantize_inference_model(shard(copy.deepcopy(source), layout, route))
        with kernels(["torch", "auto"][index % 2]):
            loaded = shard(copy.deepcopy(unsharded), layout, route)
        for model in (live, loaded):
            compare(outputs(model(bags)), plain(bags))
            assert_equal(tables(model), packed)


@on_ranks(2)
def test_a_rank_holds_only_its_own_packed_shard_and_rows_travel_packed(rank):
    model = quantize_inference_model(shard(collection(False, T=torch.randn(100, 60)), "row_wise"))
    (weight,) = model.parameters()
    assert (weight.dtype, weight.untyped_storage().nbytes()) == (torch.uint8, 50 * 64)
    requests = model.module.input_dist(batch(T=[[0, 1, 1, 2], [97, 98, 98, 99]])).wait()
    assert model.module.lookup(requests).outbox.nbytes == 3 * 64


@on_ranks(2)
def test_a_meta_model_loads_packed_tables_under_another_plan(rank):
    trained = quantize_inference_model(shard(collection(False, T=T, U=U), "row_wise"))
    configs = [EmbeddingConfig(8, dim, name, DataType.INT8) for name, dim in (("T", 2), ("U", 3))]
    served = shard(QuantEmbeddingCollection(configs, device="meta"), "column_wise")
    served.load_state_dict(full_state_dict(trained))
    bags = batch(T=[[0, 7]], U=[[3]])
    assert_equal(outputs(served(bags)), outputs(trained(bags)))
    with pytest.raises(RuntimeError, match="float32, but the table is stored as INT8"):
        served.load_state_dict(collection(False, T=T, U=U).state_dict())
    with pytest.raises(InputError, match="id 8"):
        served(batch(T=[[8 * rank]], U=[[]]))


@on_ranks(2)
def test_quantizing_a_trained_model_drops_its_optimizer_state(rank):
    module = nn.ModuleDict({"ebc": collection(T=T), "head": nn.Linear(2, 1)})
    model, optimizer = trainer(module, ["column_wise"], RowWiseAdagrad, True, lr=1)
    total(module.ebc(batch(T=[[0]]))).backward()
    assert quantize_inference_model(model) is model
    assert not optimizer.state
    torch.testing.assert_close(module.ebc(batch(T=[[0]]))["T"], T[:1] - 1, rtol=2**-10, atol=0)


@on_ranks(2)
@pytest.mark.parametrize("value", [math.nan, math.inf, -1e6])
@pytest.mark.parametrize("layout", [None, "row_wise", "column_wise"])
def test_a_row_that_cannot_be_held_is_named_and_nothing_changes(rank, value, layout):
    bad = U.clone()
    bad[6, 2] = value
    model = nn.ModuleDict({"good": collection(T=T), "bad": collection(U=bad)})
    model = shard(model, layout) if layout else model
    with pytest.raises(ValueError, match="row 6 of table 'U'"):
        quantize_inference_model(model)
    assert_equal(tables(model)["T"], T)


def test_quantized_outputs_keep_their_widths_and_need_no_process_group():
    model = quantize_inference_model(collection(T=T, U=U))
    assert isinstance(model, QuantEmbeddingBagCollection)
    result = DistributedModelParallel(model)(batch(T=[[7]], U=[[7]]))
    assert result.length_per_key() == [2, 3]
    assert not result.values().requires_grad
    torch.testing.assert_close(result["U"], U[7:], rtol=0, atol=1600 / 255 / 2 + 1)


def test_requests_that_make_no_sense_are_refused():
    with pytest.raises(ValueError, match="no embedding collection"):
        quantize_inference_model(nn.Linear(1, 1))
    with pytest.raises(ValueError, match=r"cannot be quantized to torch\.int32"):
        quantize_inference_model(collection(T=T), quantization_dtype=torch.int32)
    with pytest.raises(ValueError, match="call quantize_inference_model"):
        EmbeddingCollection([EmbeddingConfig(8, 2, "T", DataType.INT8)])
