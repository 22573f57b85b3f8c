"""BF16 and FP16 on the wire."""

import copy

import pytest
import torch
import torch.distributed as dist

from quant import quantize_inference_model
from sharding import DataType, EmbeddingCollection, EmbeddingConfig
from sharding.comm.process_group import ProcessGroupTransport
from sharding.optim import SGD, apply_optimizer_in_backward
from tests.support.models import (
    LAYOUTS,
    T,
    assert_equal,
    batch,
    collection,
    outputs,
    shard,
    tables,
    total,
)
from tests.support.ranks import on_ranks, own_context

NARROW = [torch.bfloat16, torch.float16]


def fused(module):
    apply_optimizer_in_backward(SGD, module.parameters(), {"lr": dist.get_world_size()})
    return module


@on_ranks(2)
@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize(("pooled", "route"), [(True, "rows"), (True, "bags"), (False, "rows")])
def test_only_what_travels_is_rounded(rank, dtype, pooled, route):
    values, gradients = torch.randn(8, 5), torch.randn(2, 5)
    model = shard(fused(collection(pooled, T=values)), "table_wise", route, wire_dtype=dtype)
    rows = outputs(model(batch(T=[[rank]])))["T"]
    assert_equal(rows[0], values[1] if rank else values[0].to(dtype).float())
    (rows * gradients[rank]).sum().backward()
    values[:2] -= torch.stack([gradients[0].to(dtype).float(), gradients[1]])
    assert_equal(tables(model)["T"], values)


@pytest.mark.slow_after_first
@on_ranks(3)
@pytest.mark.parametrize("dtype", NARROW)
def test_every_layout_carries_exact_values_unchanged(rank, dtype):
    values = dict.fromkeys(LAYOUTS, T)
    bags = batch(**{name: [[rank, 7], [], [3, 3]] for name in values})
    seen = []
    for wire in (torch.float32, dtype):
        layouts = dict(zip(values, LAYOUTS, strict=True))
        model = shard(fused(collection(**values)), layouts, "bags", wire_dtype=wire)
        total(result := model(bags)).backward()
        seen.append({"output": result.values(), **tables(model)})
    assert_equal(*seen)


@on_ranks(3)
def test_replicas_stay_equal(rank):
    model = shard(fused(collection(T=T)), "data_parallel", wire_dtype=torch.bfloat16)
    (model(batch(T=[[0, rank]])).values() * (rank + 0.123456)).sum().backward()
    first, *others = model._context.gather(next(model.parameters()).tolist(), "the test")
    assert first != T.tolist()
    assert others == [first, first]


@on_ranks(2)
def test_rows_that_are_not_fp32_travel_as_they_are(rank):
    types = {"a": DataType.FP32, "b": DataType.FP16, "c": DataType.FP32, "d": DataType.BF16}
    source = EmbeddingCollection([EmbeddingConfig(8, 3, n, data_type=t) for n, t in types.items()])
    bags = batch(**{name: [[1, 6, 2]] for name in types})
    with torch.no_grad():
        expected, quantized = outputs(source(bags)), quantize_inference_model(copy.deepcopy(source))
        packed = outputs(quantized(bags))
        if rank == 0:
            expected |= {name: expected[name].bfloat16().float() for name in "ac"}
        for module, wanted in ((source, expected), (quantized, packed)):
            model = shard(module, "table_wise", wire_dtype=torch.bfloat16)
            assert_equal(outputs(model(bags)), wanted)


@on_ranks(2)
def test_half_the_bytes_travel(rank):
    real, sent = ProcessGroupTransport.all_to_all, {}
    for dtype in (None, torch.float16):
        with own_context(0) as options:
            source = fused(collection(False, T=torch.ones(200, 64)))
            model = shard(source, "row_wise", wire_dtype=dtype, **options)

        def start(self, buffer, out_bytes, *rest, dtype=dtype):
            sent[dtype, rest[-1].split(" of ")[0]] = sum(out_bytes)
            return real(self, buffer, out_bytes, *rest)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ProcessGroupTransport, "all_to_all", start)
            total(model(batch(T=[list(range(200))]))).backward()
    for stage, header in (("output_dist", 0), ("the gradient exchange", 64)):
        assert sent[None, stage] - header == 2 * (sent[torch.float16, stage] - header) == 25_600


@on_ranks(2)
def test_the_type_must_be_known_and_the_same_on_every_rank(rank):
    with pytest.raises(ValueError, match=r"wire_dtype must be .* got torch\.int8"):
        shard(collection(T=T), "row_wise", wire_dtype=torch.int8)
    with pytest.raises(ValueError, match="the argument wire_dtype"):
        shard(collection(T=T), "row_wise", wire_dtype=NARROW[rank])
