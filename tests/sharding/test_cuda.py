"""The parity checks on GPUs, over NCCL."""

import pytest
import torch

from quant import quantize_inference_model, shard_quant_model
from tests.sharding.test_parity import KINDS, OPTIMIZERS, configs_for
from tests.support.models import (
    BASIC_LAYOUTS,
    T,
    assert_equal,
    batch,
    cached,
    collection,
    outputs,
    plan_for,
    shard,
)
from tests.support.parity import Scenario, check_parity
from tests.support.quantized import WIDTHS, Case
from tests.support.ranks import run

GPUS = min(torch.cuda.device_count(), 4)
pytestmark = pytest.mark.skipif(not GPUS, reason="there is no GPU")


@pytest.mark.parametrize("layout", BASIC_LAYOUTS)
@pytest.mark.parametrize(("kind", "route"), KINDS)
def test_training_matches_plain_pytorch(layout, kind, route):
    for index, optimizer in enumerate(OPTIMIZERS):
        scenario = Scenario(configs_for(kind), layout, route, kind == "weighted", optimizer)
        scenario.fused, scenario.device = bool(index % 2), "cuda"
        run(GPUS, check_parity, scenario, backend="nccl")


@pytest.mark.parametrize("layout", BASIC_LAYOUTS[:3])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_cached_training_matches_plain_pytorch(layout, optimizer):
    scenario = Scenario(configs_for("sum"), cached(layout, 0.1), "rows", False, optimizer)
    scenario.device = "cuda"
    run(GPUS, check_parity, scenario, backend="nccl")


def _serve(layout):
    model = quantize_inference_model(shard(collection(False, T=T), layout, device="cuda"))
    return outputs(model(batch(T=[[0, 7], [3]])))["T"].cpu()


@pytest.mark.parametrize("layout", BASIC_LAYOUTS)
def test_quantized_rows_equal_those_on_cpu(layout):
    expected = quantize_inference_model(collection(False, T=T))(batch(T=[[0, 7], [3]]))
    for rows in run(GPUS, _serve, layout, backend="nccl"):
        assert_equal(rows, expected["T"].values())


@pytest.mark.parametrize("layout", BASIC_LAYOUTS)
@pytest.mark.parametrize("width", WIDTHS)
def test_one_process_serves_from_every_gpu(layout, width):
    case = Case("sequence", width)
    plan = plan_for(case.unsharded, layout, ranks=GPUS)
    case.check(shard_quant_model(case.unsharded, GPUS, "cuda", sharding_plan=plan)[0])
