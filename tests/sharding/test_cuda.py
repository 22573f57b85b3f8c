"""The kernels themselves on GPUs, over NCCL. On one GPU, two ranks share it."""

import pytest
import torch
import torch.distributed as dist

from planner import DataType
from quant import quantize_inference_model, shard_quant_model
from quant.codec import encode
from sharding import InputError, optim
from sharding.check.cases import list_cases
from tests.sharding import test_dynamic
from tests.sharding.checkpoint.test_copy_on_write import save_and_refresh
from tests.sharding.kernels.triton.test_backend import train_exactly
from tests.sharding.retrieval.test_search import search_on
from tests.sharding.retrieval.test_softmax import train_tied
from tests.sharding.test_parity import KINDS, OPTIMIZERS, configs_for
from tests.sharding.test_property import check_scenarios
from tests.support.dynamic import Beside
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
    tables,
    total,
)
from tests.support.parity import Scenario, check_parity
from tests.support.quantized import WIDTHS, Case
from tests.support.ranks import run

GPUS = min(torch.cuda.device_count(), 4)
RANKS = max(GPUS, 2)
pytestmark = pytest.mark.skipif(not GPUS, reason="there is no GPU")


@pytest.mark.parametrize("layout", BASIC_LAYOUTS)
@pytest.mark.parametrize(("kind", "route"), KINDS)
def test_training_matches_plain_pytorch(layout, kind, route):
    for index, optimizer in enumerate(OPTIMIZERS):
        scenario = Scenario(configs_for(kind), layout, route, kind == "weighted", optimizer)
        scenario.fused, scenario.device = bool(index % 2), "cuda"
        run(RANKS, check_parity, scenario, backend="nccl")


@pytest.mark.parametrize("layout", BASIC_LAYOUTS[:3])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_cached_training_matches_plain_pytorch(layout, optimizer):
    scenario = Scenario(configs_for("sum"), cached(layout, 0.1), "rows", False, optimizer)
    scenario.device = "cuda"
    run(RANKS, check_parity, scenario, backend="nccl")


@pytest.mark.parametrize("layout", [None, *BASIC_LAYOUTS])
@pytest.mark.parametrize("form", ["sequence", "mean"])
def test_dynamic_tables_follow_their_rules(layout, form, tmp_path):
    def body():
        configs = test_dynamic.tables(form, test_dynamic.RULES["filtered"])
        pair = Beside(configs, layout, device=torch.device("cuda", torch.cuda.current_device()))
        test_dynamic.train_and_restart(pair, layout, tmp_path)

    run(RANKS if layout else 1, body, backend="nccl")


@pytest.mark.parametrize("layout", [*BASIC_LAYOUTS, cached("row_wise", 0.05)])
@pytest.mark.parametrize("fused", [True, False])
def test_a_background_increment_reaches_a_quantized_model(layout, fused, tmp_path):
    run(RANKS, save_and_refresh, layout, fused, tmp_path, "cuda", backend="nccl")


@pytest.mark.parametrize("layout", [*BASIC_LAYOUTS, cached("row_wise", 0.1)])
def test_retrieval_matches_plain_pytorch(layout):
    def body():
        search_on("cuda", layout, rank := dist.get_rank())
        for negatives in (None, 25):
            train_tied(rank, layout, negatives, device="cuda")

    run(RANKS, body, backend="nccl")


def _serve(layout):
    model = quantize_inference_model(shard(collection(False, T=T), layout, device="cuda"))
    return outputs(model(batch(T=[[0, 7], [3]])))["T"].cpu()


@pytest.mark.parametrize("layout", BASIC_LAYOUTS)
def test_quantized_rows_equal_those_on_cpu(layout):
    expected = quantize_inference_model(collection(False, T=T))(batch(T=[[0, 7], [3]]))
    for rows in run(RANKS, _serve, layout, backend="nccl"):
        assert_equal(rows, expected["T"].values())


@pytest.mark.parametrize("layout", BASIC_LAYOUTS)
@pytest.mark.parametrize("width", WIDTHS)
def test_one_process_serves_from_every_gpu(layout, width):
    case = Case("sequence", width)
    plan = plan_for(case.unsharded, layout, ranks=GPUS)
    case.check(shard_quant_model(case.unsharded, GPUS, "cuda", sharding_plan=plan)[0])


@pytest.mark.parametrize("width", WIDTHS)
def test_quantizing_gives_the_cpus_bytes(width):
    rows = torch.randn(200_000, 8)
    assert_equal(encode(rows.cuda(), width).cpu(), encode(rows, width))


def _run_the_check():
    device = torch.device("cuda", torch.cuda.current_device())
    return [problem for case in list_cases(device).values() for problem in case()]


@pytest.mark.parametrize("ranks", [1, RANKS])
def test_the_check_passes_with_its_pipeline_its_cache_and_its_graph(ranks):
    assert run(ranks, _run_the_check, backend="nccl") == [[]] * ranks


@pytest.mark.timeout(0)  # Each draw has its own.
def test_any_plan_trains_as_plain_pytorch(request):
    draws = request.config.getoption("--draws") // 3
    check_scenarios(draws, backend="nccl", device="cuda", kernels="auto", shares_memory=True)


@pytest.mark.parametrize("data_type", [DataType.FP32, DataType.FP16, DataType.BF16])
def test_hashing_sums_and_rounding_are_the_cpus_bit_for_bit(data_type):
    found = (train_exactly("auto", data_type, optim.SGD, d, lr=2**-12) for d in ("cuda", "cpu"))
    assert_equal(*found)


def test_with_deferred_errors_a_step_never_waits():
    source = collection(T=T)
    optim.apply_optimizer_in_backward(optim.SGD, source.parameters(), {"lr": 1})
    model = shard(source, "table_wise", device="cuda", deferred_errors=True)
    first, second, bad = (batch(T=[[row]]).to("cuda") for row in (0, 1, 8))
    total(model(first)).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for each in (second, bad):
            total(model(each)).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with pytest.raises(InputError, match="has id 8"):
        model.check_errors()
    assert_equal(tables(model)["T"].cpu(), torch.cat([T[:2] - 1, T[2:]]))
