"""One process over several devices."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

from planner import ParameterConstraints, PlannerError
from quant import quantize_inference_model, shard_quant_model
from sharding import DistributedModelParallel, InputError, checkpoint
from tests.sharding.test_parity import KINDS
from tests.support.models import LAYOUTS, T, assert_equal, batch, collection, kernels, plan_for
from tests.support.quantized import WIDTHS, Case

CASES = [*(("sequence", "rows", width) for width in WIDTHS), *((*each, None) for each in KINDS[1:])]


def spread(model, layout, ranks, route="rows"):
    return shard_quant_model(model, sharding_plan=plan_for(model, layout, route, ranks))[0]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "ranks", [3, *(pytest.param(ranks, marks=pytest.mark.slow) for ranks in (1, 2, 4))]
)
@pytest.mark.parametrize(("kind", "route", "width"), CASES)
def test_every_layout_serves_what_the_unsharded_collection_does(ranks, kind, route, width):
    # Over the four world sizes, this covers every pair of a layout, a case and a size.
    case, first = Case(kind, width), (ranks + CASES.index((kind, route, width))) % 4
    for layout in LAYOUTS[first::4]:
        for choice in ("auto", "torch"):
            with kernels(choice):
                case.check(spread(case.unsharded, layout, ranks, route))
    assert not dist.is_initialized()


def test_row_wise_ids_go_to_their_devices_and_come_back_in_order():
    values = torch.arange(10.0)[:, None]
    model = spread(quantize_inference_model(collection(False, T=values)), "row_wise", 4)
    results = model.lookup(model.input_dist(batch(T=[[7, 0, 9, 4]])).wait())
    assert [len(each.weight) for each in model.embeddings["T"].shards] == [3, 3, 3, 1]
    assert [each.requests.call.served_tiles["ids"].sum() for each in results] == [0, 1, 1, 1]
    assert_equal(model.output_dist(results).wait()["T"].values(), [[7], [0], [9], [4]])


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "layout", [None, "brick", pytest.param("interleaved", marks=pytest.mark.slow)]
)
def test_threads_share_a_model_and_a_bad_request_harms_no_other(layout):
    case = Case("sequence", None)
    model = spread(case.unsharded, layout, 4) if layout else case.unsharded

    def serve(seed):
        features = case.batch(seed % 7 * 100 + 1, seed)
        if seed % 5 == 0:
            features.values().fill_(-1)
            with pytest.raises(InputError, match="has id -1"):
                model(features)
            return []
        with torch.inference_mode(seed % 2 == 0):
            return [(model(features), features)]

    with ThreadPoolExecutor(8) as pool:
        for answers in list(pool.map(serve, range(80))):
            for answer in answers:
                case.check_output(*answer)


def test_the_planner_splits_what_does_not_fit_and_copies_nothing():
    def model():
        tables = collection(T=torch.randn(100_000, 28), U=T)
        return quantize_inference_model(nn.Sequential(tables))

    source, features = model(), batch(T=[[0, 99_999]], U=[[3]])
    expected = source(features).values()
    sharded, plan = shard_quant_model(source, 4, "cpu", device_memory_size=2**21, batch_size=1)
    assert sharded is source
    assert len(plan["0"]["T"].pieces()) > 1
    assert not plan["0"]["U"].is_replicated
    torch.testing.assert_close(sharded(features).values(), expected)
    constraints = {"T": ParameterConstraints(["table_wise"])}
    with pytest.raises(PlannerError, match="'T'"):
        shard_quant_model(model(), 4, device_memory_size=2**21, constraints=constraints)


@pytest.mark.parametrize("layout", ["interleaved", "data_parallel", "row_wise"])
def test_state_dicts_and_checkpoints_are_the_unsharded_ones(layout, tmp_path):
    case, file = Case("sum", None), io.BytesIO()
    model = spread(case.unsharded, layout, 3)
    assert list(dict(model.named_parameters())) == list(case.unsharded.state_dict())
    torch.save(model.state_dict(), file)
    checkpoint.save(tmp_path, model)
    plain = torch.load(io.BytesIO(file.getvalue()))
    assert {type(each) for each in plain.values()} == {torch.Tensor}
    for build in (case.blank, lambda: spread(case.blank().to("meta"), "brick", 4)):
        for state in (plain, model.state_dict()):
            (other := build()).load_state_dict(state)
            case.check(other)
        checkpoint.load(tmp_path, other := build())
        case.check(other)


def test_writing_to_a_weight_reaches_the_pieces():
    source = quantize_inference_model(collection(T=T), quantization_dtype="fp16")
    model = spread(source, "column_wise", 2)
    weight = model.embedding_bags["T"].weight
    weight.mul_(2)
    weight[0] = 0
    weight.data[2].zero_()
    weight.T[1, 3:].fill_(7)
    torch.add(weight, 1, out=weight)
    assert_equal(model(batch(T=[[0], [1], [2], [3]]))["T"], [[1, 1], [5, 41], [1, 1], [9, 8]])
    weight.data = T.half()
    assert_equal(model(batch(T=[[7]]))["T"], T[7:])
    with pytest.raises(ValueError, match="cannot be replaced"):
        model.embedding_bags["T"].weight = nn.Parameter(T)


def test_what_cannot_be_served_this_way_is_refused():
    model = quantize_inference_model(collection(T=T))
    with pytest.raises(ValueError, match="call quantize_inference_model first"):
        shard_quant_model(collection(T=T), 2)
    with pytest.raises(PlannerError, match=r"2 ranks"):
        shard_quant_model(model, 3, sharding_plan=plan_for(model, "row_wise", ranks=2))
    for option in ({"batch_size": 0}, {"device_memory_size": 2**20}):
        with pytest.raises(ValueError, match="give them or sharding_plan, not both"):
            shard_quant_model(model, sharding_plan=plan_for(model, "row_wise"), **option)
    with pytest.raises(ValueError, match=r"world_size is 999, but this process sees \d+ GPUs"):
        shard_quant_model(model, 999, "cuda")
    sharded, _ = shard_quant_model(model, 2)
    for again in (shard_quant_model, DistributedModelParallel, quantize_inference_model):
        with pytest.raises(ValueError, match="already sharded"):
            again(sharded)
    with pytest.raises(RuntimeError, match="export the unsharded model"):
        torch.export.export(sharded, (batch(T=[[0]]),))
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(sharded)
