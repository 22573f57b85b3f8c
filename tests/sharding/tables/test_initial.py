"""First values and storage types do not depend on the plan."""

import copy

import pytest
import torch
from torch import nn

from sharding import (
    DataType,
    DistributedModelParallel,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    full_state_dict,
)
from sharding.optim import SGD, RowWiseAdagrad, apply_optimizer_in_backward
from tests.support.models import (
    LAYOUTS,
    T,
    assert_equal,
    batch,
    collection,
    every_form,
    every_plan,
    kernels,
    shard,
    tables,
    total,
)
from tests.support.options import crossed, slow
from tests.support.ranks import on_ranks, run

HALVES = pytest.mark.parametrize("data_type", [DataType.FP16, DataType.BF16])


def seeded(seed, device, rows=8, dim=6, **config):
    torch.manual_seed(seed)
    return EmbeddingBagCollection([EmbeddingBagConfig(rows, dim, "T", **config)], device=device)


@pytest.mark.slow_after_first
@on_ranks(2, *slow(1, 3))
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("choice", ["auto", "torch"])
def test_default_values_come_from_the_seed_of_rank_0(rank, device, choice):
    expected = tables(seeded(7, "cpu"))["T"]
    assert len(expected.unique()) == expected.numel()
    with kernels(choice):
        for layout in LAYOUTS:
            assert_equal(tables(shard(seeded(7 + rank, device), layout))["T"], expected)


def test_default_values_are_uniform_in_their_range():
    values = tables(seeded(0, "cpu", 4000, 16, weight_init_min=1, weight_init_max=3))["T"]
    assert 1 <= values.min() < values.max() < 3
    # Each of 8 bins expects 8,000 of the 64,000 values, with a deviation of 84.
    assert (values.histc(8, 1, 3) - 8000).abs().max() < 400
    assert not torch.equal(tables(seeded(0, "cpu"))["T"], tables(seeded(1, "cpu"))["T"])


@on_ranks(3)
def test_a_custom_initialiser_gives_the_same_values_under_every_plan(rank):
    shape = {"rows": 5000, "dim": 512, "init_fn": nn.init.normal_}  # Three blocks.
    expected = tables(seeded(7, "cpu", **shape))["T"]
    assert not torch.equal(expected[:10], expected[2048:2058])
    assert abs(expected.std() - 1) < 0.01
    for layout in ("row_wise", "column_wise", "brick"):
        assert_equal(tables(shard(seeded(7 + rank, "meta", **shape), layout))["T"], expected)


@on_ranks(2)
def test_an_initialiser_that_fills_nothing_is_refused_on_every_rank(rank):
    with pytest.raises(ValueError, match="init_fn of table 'T' left values unset"):
        shard(seeded(0, "meta", init_fn=torch.randn_like), "table_wise")


@on_ranks(2)
def test_values_set_before_wrapping_are_kept_and_those_of_rank_0_win(rank):
    for plan in every_plan():
        assert_equal(shard(collection(T=T + rank), *plan)(batch(T=[[6]]))["T"], [[7, 70]])


@on_ranks(2)
def test_only_rank_0_needs_to_hold_pretrained_rows(rank):
    module = seeded(0, "meta", dim=2) if rank else collection(T=T)
    assert_equal(tables(shard(module, "row_wise"))["T"], T)


@on_ranks(2)
def test_a_meta_model_is_filled_and_its_real_layers_are_left_alone(rank):
    for plan in every_plan():
        quarter = seeded(rank, "meta", dim=2, init_fn=lambda block: block.fill_(0.25))
        filled, empty = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2, device="meta"))
        empty.append(nn.BatchNorm1d(2, device="meta"))
        nn.init.constant_(filled.weight, 3)
        model = shard(nn.ModuleDict({"ebc": quarter, "filled": filled, "empty": empty}), *plan)
        assert_equal(model.module.ebc(batch(T=[[0, 7]]))["T"], [[0.5, 0.5]])
        assert not any(tensor.is_meta for tensor in model.state_dict().values())
        assert_equal(filled.weight, torch.full((2, 2), 3.0))
        assert_equal(empty[1].running_var, [1, 1])


def test_a_meta_module_that_cannot_reset_itself_is_refused():
    model = nn.ModuleDict({"ebc": collection(T=T), "odd": nn.Module()})
    model.odd.scale = nn.Parameter(torch.empty(2, device="meta"))
    with pytest.raises(ValueError, match=r"'odd' has \['scale'\].*no reset_parameters"):
        DistributedModelParallel(model)


def test_writing_to_a_meta_table_is_reported():
    module = seeded(0, "meta")
    with torch.no_grad():
        module.embedding_bags["T"].weight.fill_(1)
    with pytest.warns(UserWarning, match="'T' was written to on the meta device"):
        DistributedModelParallel(module)


@pytest.mark.slow_after_first
@on_ranks(2)
@HALVES
def test_16_bit_tables_give_fp32_sums_of_their_visible_weights(rank, data_type):
    for model in every_form(collection(config={"data_type": data_type}, T=T)):
        assert_equal(model(batch(T=[[0, 1]]))["T"], [[3, 30]])
        # No 16-bit type holds 80,010.
        assert_equal(model(batch(T=[[7] * 1000 + [0]]))["T"], [[8001, 80010]])
        (weight,) = model.parameters()
        assert weight.element_size() == 2
        weight.detach().zero_()
        assert_equal(model(batch(T=[[0, 1]]))["T"], [[0, 0]])


@on_ranks(2)
def test_casting_a_sharded_model_is_refused_and_changes_nothing(rank):
    model = shard(nn.ModuleDict({"dense": nn.Linear(2, 2), "ebc": collection(T=T)}), "row_wise")
    with pytest.raises(RuntimeError, match=r"'T' cannot be cast.*data_type"):
        model.bfloat16()
    assert {value.dtype for value in full_state_dict(model).values()} == {torch.float32}
    assert model.to("cpu").float() is model


def _trained(layout, data_type, choice, fused, optimizer):
    """Return a table after small steps whose gradients are exact, and alike on all ranks."""
    with kernels(choice):
        module = seeded(3, "cpu", 40, 20, data_type=data_type)
        if fused:
            apply_optimizer_in_backward(optimizer, module.parameters(), {"lr": 2**-12})
        model = shard(module, layout) if layout else module
        stepper = optimizer(model.parameters(), lr=2**-12)
        for step in range(4):
            total(model(batch(T=[[step, 39], [20, 20, 5]]))).backward()
            stepper.step()
            stepper.zero_grad()
        return tables(model)["T"]


@pytest.mark.slow_after_first
@crossed(
    layout=LAYOUTS,
    data_type=(DataType.FP16, DataType.BF16),
    optimizer=(SGD, RowWiseAdagrad),
    choice=("auto", "torch"),
)
def test_stochastic_rounding_does_not_depend_on_the_plan(layout, data_type, optimizer, choice):
    expected = _trained(None, data_type, "torch", False, optimizer)
    assert not torch.equal(expected, tables(seeded(3, "cpu", 40, 20, data_type=data_type))["T"])
    fused = LAYOUTS.index(layout) % 2
    assert_equal(run(4, _trained, layout, data_type, choice, fused, optimizer)[0], expected)


@pytest.mark.slow_after_first
@HALVES
@pytest.mark.parametrize("choice", ["auto", "torch"])
def test_stochastic_rounding_keeps_steps_too_small_for_the_type(data_type, choice):
    with kernels(choice):
        model = collection(config={"data_type": data_type}, T=torch.full((1, 4096), 1.5))
        untouched, optimizer = copy.deepcopy(model), SGD(model.parameters(), lr=2**-13)
        for _ in range(64):
            total(model(batch(T=[[0]]))).backward()
            optimizer.step()
            optimizer.zero_grad()
    moved = (tables(untouched)["T"].float() - tables(model)["T"].float()).mean()
    # In BF16 a value takes one step on average, so the mean of 4,096 deviates by 1.6%.
    assert moved == pytest.approx(2**-7, rel=0.08)
