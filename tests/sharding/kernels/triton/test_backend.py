"""The CUDA code path, under Triton's interpreter. `--exhaustive` crosses every option."""

import copy
from itertools import product
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from planner import DataType
from quant import shard_quant_model
from sharding import (
    DistributedModelParallel,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    InputError,
    KeyedJaggedTensor,
    optim,
)
from sharding.kernels import select_backend
from sharding.tables.shard import LocalShard
from tests.sharding.stages.test_error_sync import BAD, same_everywhere
from tests.sharding.test_parity import KINDS, OPTIMIZERS, configs_for
from tests.sharding.test_property import check_scenarios
from tests.support.launches import interpreted, recorded_launches
from tests.support.models import (
    LAYOUTS,
    T,
    U,
    assert_equal,
    batch,
    collection,
    kernels,
    outputs,
    plan_for,
    shard,
    tables,
    total,
    trainer,
)
from tests.support.options import slow
from tests.support.parity import Scenario, build_collection, check_parity, random_batch
from tests.support.quantized import WIDTHS, Case
from tests.support.ranks import on_ranks
from tests.support.sanitizer import sanitized

pytestmark = interpreted
MIXED = {"a": "interleaved", "b": "data_parallel", "c": "table_wise", "d": "row_wise"}


def pytest_generate_tests(metafunc):
    """Give each test every combination, or else a share in which each option occurs."""
    for name, last in {"training": OPTIMIZERS, "serving": WIDTHS}.items():
        if name in metafunc.fixturenames:
            cases = list(product(LAYOUTS, KINDS, last))
            if not metafunc.config.getoption("--exhaustive"):
                cases = [(LAYOUTS[n % 9], KINDS[n % 7], last[n % len(last)]) for n in range(9)]
            metafunc.parametrize(name, [cases[1], *slow(cases[0], *cases[2:])], ids=str)


@on_ranks(2)
def test_training_matches_plain_pytorch(rank, training):
    layout, (kind, route), optimizer = training
    fused = (LAYOUTS.index(layout) + KINDS.index((kind, route))) % 3 != 1
    scenario = Scenario(configs_for(kind), layout, route, kind == "weighted", optimizer)
    scenario.fused, scenario.kernels = fused, "triton"
    scenario.sizes = (((5, 3),), ((0, 6),))
    check_parity(scenario)


@pytest.mark.slow
@on_ranks(2)
def test_serving_matches_plain_pytorch(rank, serving):
    layout, (kind, route), width = serving
    case = Case(kind, width, rank)
    with kernels("triton"):
        case.check(case.quantize(shard(case.source, layout, route)))


@pytest.mark.slow
@pytest.mark.timeout(0)  # Each draw has its own.
def test_any_plan_trains_as_plain_pytorch(request):
    check_scenarios(request.config.getoption("--draws") // 30, kernels="triton")


def _with_dims(kind, dims):
    configs = configs_for(kind)
    for config, dim in zip(configs, dims, strict=True):
        config.embedding_dim = dim
    return configs


@pytest.mark.slow
@on_ranks(3)
@pytest.mark.parametrize(
    ("kind", "route", "dims"),
    [("sequence", "rows", (24, 64, 4, 8)), ("weighted", "bags", (6, 85, 1, 16))],
)
def test_no_kernel_strays_or_races(rank, kind, route, dims):
    with sanitized():
        configs = _with_dims(kind, dims)
        configs[0].padding_idx = 1
        scenario = Scenario(configs, MIXED | {"d": "brick"}, route, kind == "weighted", "Adam")
        scenario.fused, scenario.kernels, scenario.sizes = True, "triton", [[(9, 0, 5)]]
        check_parity(scenario)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [32, 20, 6])
@pytest.mark.parametrize("ranks", [None, 2])
def test_one_process_serves_every_width_at_once(dim, ranks):
    with mock.patch(
        "tests.support.quantized.configs_for", lambda kind: _with_dims(kind, [dim] * 4)
    ):
        case = Case("sequence", None)
    with sanitized():
        model = copy.deepcopy(case.unsharded)
        if ranks:
            model = shard_quant_model(
                model, sharding_plan=plan_for(model, "row_wise", ranks=ranks)
            )[0]
        case.check(model)


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "optimizer"), [(16, "SGD"), (300, "RowWiseAdagrad")])
def test_rows_with_thousands_of_gradients_and_many_columns(dim, optimizer):
    configs = [
        EmbeddingBagConfig(rows, dim, f"t{rows}", feature_names=[f"t{rows}"]) for rows in (2, 30)
    ]
    scenario = Scenario(
        configs, "table_wise", "rows", True, optimizer, fused=True, kernels="triton"
    )
    scenario.sizes = [[(1300,)]]
    check_parity(scenario)


def train_exactly(choice, data_type, optimizer, device="cpu", **options):
    """Return the outputs and the tables of two steps whose gradients add up exactly."""
    configs, generator = _with_dims("sum", (8, 85, 1, 16)), torch.Generator().manual_seed(0)
    for config in configs:
        config.data_type = data_type
    configs[3].hash_ids = True
    torch.manual_seed(0)
    with kernels(choice):
        source = build_collection(configs, False)
        optim.apply_optimizer_in_backward(optimizer, source.parameters(), options)
        model = shard(source, "table_wise", device=device)
        seen = []
        for _ in range(2):
            pooled = model(random_batch(configs, 40, 4, generator)).values()
            pooled.sum().backward()
            seen.append(pooled.cpu())
        return {"outputs": seen, "tables": tables(model)}


@pytest.mark.slow
@pytest.mark.parametrize("data_type", [DataType.FP32, DataType.FP16, DataType.BF16])
def test_hashing_sums_and_rounding_are_the_cpus_bit_for_bit(data_type):
    assert_equal(
        *(train_exactly(each, data_type, optim.SGD, lr=2**-12) for each in ("triton", "auto"))
    )


@pytest.mark.slow
def test_no_result_depends_on_the_tile():
    tall = train_exactly("triton", DataType.FP32, optim.RowWiseAdagrad, lr=0.3, weight_decay=0.1)
    with sanitized():
        assert_equal(
            train_exactly("triton", DataType.FP32, optim.RowWiseAdagrad, lr=0.3, weight_decay=0.1),
            tall,
        )


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "dim"), [(2**31 + 9, 1), (2**25 + 9, 64)])
def test_a_table_may_have_more_than_two_billion_values(rows, dim):
    source = EmbeddingCollection([EmbeddingConfig(rows, dim, "T", DataType.FP16)], device="meta")
    # Memory that is never touched costs nothing, and reads as zeros.
    with kernels("triton"), mock.patch.object(LocalShard, "initialise"):
        model, _ = trainer(source, ["table_wise"], optim.SGD, True, lr=1)
    (weight,), ids = model.parameters(), [rows - 1, 0, rows - 11, rows - 1]
    weight.detach()[ids] = torch.tensor([[8.0], [2], [4], [8]]).half()
    found = model(batch(T=[ids]))["T"].values()
    assert_equal(found, [[8] * dim, [2] * dim, [4] * dim, [8] * dim])
    found.sum().backward()
    assert weight[ids].tolist() == [[6] * dim, [1] * dim, [3] * dim, [6] * dim]


@pytest.mark.slow
def test_tables_and_gradients_need_not_be_aligned():
    with sanitized():
        values = torch.arange(32.0).view(8, 4)
        model, _ = trainer(collection(T=values), ["table_wise"], optim.SGD, True, lr=1)
        for shift in (0, 1):
            next(model.parameters()).data = torch.cat([torch.zeros(shift), values.flatten()])[
                shift:
            ].view(8, 4)
            pooled = model(batch(T=[[1, 2], [7]])).values()
            assert_equal(pooled, torch.stack([values[1] + values[2], values[7]]))
            pooled.backward(torch.ones(9)[1 - shift :][:8].view(2, 4))
            assert_equal(
                tables(model)["T"], values - torch.tensor([0, 1, 1, 0, 0, 0, 0, 1])[:, None]
            )


def test_kernels_are_given_plain_numbers_whatever_the_input_holds():
    ids = torch.tensor([1])
    with kernels("triton"), recorded_launches() as launches:
        shard(collection(T=T), "table_wise")(
            KeyedJaggedTensor(["T"], ids, None, ids, stride=np.int64(1))
        )
    assert {type(each) for _, _, arguments, _ in launches for each in arguments} == {list, int}


def test_each_sequence_output_can_be_changed_in_place():
    with kernels("triton"):
        model, _ = trainer(collection(False, T=T, U=U), ["table_wise"], optim.SGD, True, lr=1)
    found = outputs(model(batch(T=[[0]], U=[[1]])))
    (found["T"].square().sum() + found["U"].mul_(3).sum()).backward()
    assert_equal(tables(model)["T"][0], -T[0])
    assert_equal(tables(model)["U"][1], U[1] - 3)


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize(("pooled", "route"), [(True, "bags"), (False, "rows")])
def test_bad_input_on_one_rank_raises_on_all_and_strays_nowhere(rank, pooled, route):
    with sanitized():
        model, _ = trainer(collection(pooled, T=T, U=U), ["row_wise", route], optim.SGD, True, lr=1)
        good = batch(T=[[7]], U=[[0]])
        earlier = total(model(good))
        for bad, message in copy.deepcopy(BAD).values():
            with pytest.raises(InputError, match=f"rank 1: .*{message}") as error:
                model(bad if rank else good)
            assert same_everywhere(error)
        assert_equal(tables(model), {"T": T, "U": U})
        (earlier + total(model(good))).backward()
        assert_equal(tables(model)["T"][7], [6, 78])


@pytest.mark.slow
@on_ranks(2)
def test_a_rank_that_skips_backward_is_never_fed_wrong_data(rank):
    with kernels("triton"):
        model = shard(collection(T=T), "row_wise", timeout=4.25)
        loss = total(model(batch(T=[[0]])))
        with pytest.raises(RuntimeError, match="all or none must call backward"):
            loss.backward() if rank else model(batch(T=[[0]]))
    dist.barrier()


@on_ranks(2)
def test_ranks_must_agree_on_the_interpreter(rank):
    with kernels(["auto", "triton"][rank]), pytest.raises(ValueError, match="SHARDWISE_KERNELS"):
        DistributedModelParallel(collection(T=T))


def test_cuda_tensors_get_triton_and_cpu_tensors_need_its_interpreter():
    backend = select_backend(torch.device("cpu"))
    with mock.patch("sharding.kernels.triton.backend.IS_INTERPRETED", False):
        assert select_backend(torch.device("cuda")).name.startswith("Triton")
        assert select_backend(torch.device("cpu")) is backend
        with kernels("triton"), pytest.raises(ValueError, match="CPU tensors need it set to 1"):
            DistributedModelParallel(collection(T=T))
    with pytest.raises(ValueError, match="CUDA tensors need it unset"):
        select_backend(torch.device("cuda"))
