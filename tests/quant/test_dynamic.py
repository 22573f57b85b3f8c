"""Every serving form finds a dynamic table's ids, gives zeros for others, and admits nothing."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

from planner import DataType
from quant import quantize_checkpoint, quantize_inference_model, shard_quant_model
from quant.codec import decode, encode
from sharding import (
    DynamicIds,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    KeyedJaggedTensor,
    checkpoint,
    dynamic_rows,
)
from tests.support.dynamic import hard_ids, rows_of, sequences
from tests.support.launches import interpreted
from tests.support.models import assert_equal, batch, kernels, plan_for, shard
from tests.support.options import crossed
from tests.support.ranks import on_ranks

IDS = hard_ids(200)
EXPIRED, HELD, UNKNOWN = IDS[:20], IDS[20:150], IDS[150:]


def trained(layout=None):
    model = sequences(400, 6, ttl_steps=1)
    model = shard(model, layout) if layout else model
    for ids in (EXPIRED, HELD):
        rows_of(model, *ids).sum().backward()
        model.zero_grad()
    return model


def check_serving(serving, expected, width):
    ids, rows = expected
    rows = decode(encode(rows, width), width, rows.shape[1])
    asked = rows_of(serving, *ids.tolist(), *EXPIRED, *UNKNOWN)
    assert_equal(asked, torch.cat([rows, torch.zeros(len(EXPIRED) + len(UNKNOWN), 6)]))
    assert_close(dynamic_rows(serving, "t"), (ids, rows), rtol=0, atol=0)


@crossed(
    width=[DataType.INT8, DataType.INT2, DataType.FP16],
    layout=[None, "row_wise", "column_wise"],
    choice=["auto", "torch"],
)
def test_one_process_serves_what_was_held(width, layout, choice):
    with kernels(choice):
        model = trained()
        expected, serving = (
            dynamic_rows(model, "t"),
            quantize_inference_model(model, quantization_dtype=width),
        )
        state = copy.deepcopy(serving.state_dict())
        if layout:
            serving = shard_quant_model(serving, sharding_plan=plan_for(serving, layout, ranks=3))[
                0
            ]
        check_serving(serving, expected, width)
        serving.load_state_dict(
            quantize_inference_model(sequences(400, 6), quantization_dtype=width).state_dict()
        )
        assert not rows_of(serving, *HELD).any()
        serving.load_state_dict(state)
        check_serving(serving, expected, width)


@on_ranks(2)
@pytest.mark.parametrize(
    ("layout", "choice"),
    [
        ("row_wise", "auto"),
        ("interleaved", "auto"),
        ("data_parallel", "auto"),
        pytest.param("row_wise", "triton", marks=[pytest.mark.slow, interpreted]),
    ],
)
def test_ranks_quantize_their_own_shards(rank, layout, choice):
    with kernels(choice):
        model = trained(layout)
        expected = dynamic_rows(model, "t")
        check_serving(
            quantize_inference_model(model, quantization_dtype="int4"), expected, DataType.INT4
        )


@pytest.mark.parametrize(("capacity", "mmap"), [(400, True), (800, True), (800, False)])
def test_a_quantized_checkpoint_is_served_at_any_capacity(capacity, mmap, tmp_path):
    model = trained()
    checkpoint.save(tmp_path / "float", model)
    quantize_checkpoint(tmp_path / "float", tmp_path / "int8")
    serving = quantize_inference_model(sequences(capacity, 6, "meta"))
    serving = shard_quant_model(serving, sharding_plan=plan_for(serving, "row_wise", ranks=2))[0]
    checkpoint.load(tmp_path / "int8", serving, mmap=mmap)
    check_serving(serving, dynamic_rows(model, "t"), DataType.INT8)
    checkpoint.save(tmp_path / "again", serving)
    checkpoint.load(tmp_path / "again", whole := quantize_inference_model(sequences(capacity, 6)))
    check_serving(whole, dynamic_rows(model, "t"), DataType.INT8)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.slow_after_first
def test_an_exported_program_holds_the_ids(is_quantized, strict):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = EmbeddingBagCollection(
                [EmbeddingBagConfig(400, 6, "t", dynamic=DynamicIds(ttl_steps=1))]
            )

        def forward(self, values, lengths):
            return self.tables(KeyedJaggedTensor(["t"], values, lengths=lengths)).values()

    model, file = Model(), io.BytesIO()
    for ids in (UNKNOWN, HELD):
        model.tables(batch(t=[ids])).values().sum().backward()
        model.zero_grad()
    model = (quantize_inference_model(model) if is_quantized else model).eval()
    example = torch.tensor([1, 2, 3]), torch.tensor([1, 2])
    shapes = [{0: Dim.AUTO}] * 2
    torch.export.save(
        torch.export.export(model, example, dynamic_shapes=shapes, strict=strict), file
    )
    given = torch.tensor([*HELD, *UNKNOWN]), torch.tensor([100, 0, len(HELD) - 100, len(UNKNOWN)])
    result = torch.export.load(file).module()(*given)
    assert_close(result, model(*given))
    assert result.any(dim=1).tolist() == [True, False, True, False]
