"""The optimizers' rules, on tables and on dense parameters."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import planner
from sharding import DistributedModelParallel, optim
from sharding.optim import SGD, Adagrad, Adam, RowWiseAdagrad, apply_optimizer_in_backward
from tests.support.models import (
    T,
    U,
    assert_equal,
    assert_near,
    batch,
    collection,
    every_form,
    every_plan,
    shard,
    tables,
    total,
    trainer,
)
from tests.support.ranks import on_ranks

FUSED = pytest.mark.parametrize("fused", [False, True])


def accumulators(model, optimizer):
    """Return the set of non-zero Adagrad sums that any rank holds."""
    held = optimizer.state[next(model.parameters())]["sum"].unique().tolist()
    everywhere = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(everywhere, held)
    return {value for own in everywhere for value in own} - {0}


@pytest.mark.slow_after_first
@on_ranks(2)
@FUSED
@pytest.mark.parametrize("pooled", [True, False])
def test_gradients_are_averaged_over_ranks(rank, fused, pooled):
    for plan in every_plan():
        model, optimizer = trainer(collection(pooled, T=T), plan, SGD, fused, lr=1)
        total(model(batch(T=[[7 * rank]]))).backward()
        optimizer.step()
        expected = T.clone()
        expected[[0, 7]] -= 0.5
        assert_equal(tables(model)["T"], expected)


@pytest.mark.slow_after_first
@on_ranks(2)
@FUSED
@pytest.mark.parametrize("kind", [Adagrad, RowWiseAdagrad])
def test_repeated_ids_are_summed_before_the_optimizer_sees_them(rank, fused, kind):
    for plan in every_plan():
        model, optimizer = trainer(collection(T=T), plan, kind, fused, lr=1)
        total(model(batch(T=[[3, 3, 3]]))).backward()
        optimizer.step()
        assert_near(tables(model)["T"][3], [3, 39])
        assert accumulators(model, optimizer) == {9}


@pytest.mark.slow_after_first
@on_ranks(2)
@FUSED
def test_micro_batches_make_one_step(rank, fused):
    for plan in every_plan():
        model, optimizer = trainer(collection(T=T), plan, Adagrad, fused, lr=1)
        with model.no_sync():
            total(model(batch(T=[[3]]))).backward()
        assert_equal(tables(model)["T"], T)
        total(model(batch(T=[[3]]))).backward()
        assert fused or torch.equal(tables(model)["T"], T)
        optimizer.step()
        assert_near(tables(model)["T"][3], [3, 39])
        assert accumulators(model, optimizer) == {4}


@pytest.mark.slow_after_first
@on_ranks(2)
@FUSED
@pytest.mark.parametrize("resumes", [False, True])
def test_a_stock_scheduler_drives_the_tables_on_every_rank(rank, fused, resumes):
    def build(plan):
        model, optimizer = trainer(collection(T=T), plan, SGD, fused, lr=1)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    for plan in every_plan():
        model, optimizer, scheduler = build(plan)
        for step in range(3):
            if step == 2 and resumes:
                saved = copy.deepcopy([each.state_dict() for each in (model, optimizer, scheduler)])
                model, optimizer, scheduler = build(plan)
                for each, state in zip((model, optimizer, scheduler), saved, strict=True):
                    each.load_state_dict(state)
            assert optimizer.param_groups[0]["lr"] == 0.5**step
            total(model(batch(T=[[7]]))).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        assert_equal(tables(model)["T"][7], [6.25, 78.25])


@pytest.mark.slow_after_first
@on_ranks(2)
@FUSED
@pytest.mark.parametrize("decay", [0, 0.5])
def test_a_frozen_table_stays_as_it_is(rank, fused, decay):
    for plan in every_plan():
        module = collection(T=T, U=U)
        module.embedding_bags["T"].weight.requires_grad_(False)
        model, optimizer = trainer(module, plan, SGD, fused, lr=1, weight_decay=decay)
        total(model(batch(T=[[0]], U=[[0]]))).backward()
        optimizer.step()
        expected = U.clone()
        expected[0] -= 1 + decay * U[0]
        assert_equal(tables(model), {"T": T, "U": expected})
        assert next(model.parameters()).grad is None
        assert not optimizer.state.get(next(model.parameters()))


@on_ranks(2)
@FUSED
def test_a_table_can_be_frozen_and_thawed_between_steps(rank, fused):
    model, optimizer = trainer(collection(T=T, U=U), ["row_wise"], Adagrad, fused, lr=1)
    for trains in (False, True):
        next(model.parameters()).requires_grad_(trains)
        total(model(batch(T=[[0]], U=[[0]]))).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert_near(tables(model)["T"][0], T[0] - int(trains))


@on_ranks(2)
@FUSED
def test_each_parameter_group_has_its_own_options(rank, fused):
    module = collection(T=T, U=U)
    for weight, lr in zip(module.parameters(), (1, 10), strict=True):
        if fused:
            apply_optimizer_in_backward(SGD, [weight], {"lr": lr})
    model = shard(module, "row_wise")
    first, second = model.parameters()
    optimizer = SGD([{"params": [first]}, {"params": [second], "lr": 10}], lr=1)
    total(model(batch(T=[[0]], U=[[0]]))).backward()
    optimizer.step()
    assert_equal(tables(model)["T"][0], T[0] - 1)
    assert_equal(tables(model)["U"][0], U[0] - 10)


@pytest.mark.parametrize(
    ("name", "stock", "options"),
    [
        ("SGD", "SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("Adagrad", "Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 1.0}),
        ("RowWiseAdagrad", "Adagrad", {"maximize": True}),
        ("Adam", "Adam", {"amsgrad": True, "betas": (0.5, 0.9), "weight_decay": 0.1}),
        ("PartialRowWiseAdam", "Adam", {"amsgrad": True, "betas": (0.5, 0.9)}),
        ("PartialRowWiseAdam", "Adam", {"weight_decay": 0.1, "decoupled_weight_decay": False}),
        ("PartialRowWiseAdam", "AdamW", {"weight_decay": 0.1}),
    ],
)
def test_dense_parameters_follow_torch_exactly(name, stock, options):
    layers = [nn.Linear(3, 2)]
    layers.append(copy.deepcopy(layers[0]))
    for layer, kind in zip(
        layers, (getattr(optim, name), getattr(torch.optim, stock)), strict=True
    ):
        optimizer = kind(layer.parameters(), lr=0.1, **options)
        for step in range(4):
            optimizer.zero_grad()
            layer(torch.full((3,), step + 1.0)).square().sum().backward()
            optimizer.step()
    assert_equal(layers[0].state_dict(), layers[1].state_dict())


def test_a_plain_sparse_embedding_is_trained_as_a_table():
    table = nn.Embedding.from_pretrained(T.clone(), freeze=False, sparse=True)
    table(torch.tensor([3, 3, 3])).sum().backward()
    RowWiseAdagrad(table.parameters(), lr=1).step()
    assert_near(table.weight[2:4].detach(), [[3, 30], [3, 39]])


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (SGD, {"momentum": 0.9}, "momentum=0.9 cannot train table 'T'.*use Adam"),
        (Adam, {"amsgrad": True}, "amsgrad=True cannot train table 'T'"),
        (Adagrad, {"lr": -1}, "lr must be at least 0"),
        (Adam, {"betas": (1, 0)}, "betas must be"),
    ],
)
def test_options_that_tables_cannot_honour_are_refused(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(collection(T=T).parameters(), **options)
    with pytest.raises(ValueError, match=message):
        apply_optimizer_in_backward(kind, collection(T=T).parameters(), options)


@pytest.mark.slow_after_first
@on_ranks(2)
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
def test_stock_optimizers_for_sparse_gradients_work(rank, name):
    results = []
    for model in every_form(collection(T=T)):
        optimizer = getattr(torch.optim, name)(list(model.parameters()), lr=1)
        for bag in ([0, 0, 1], [1], [7]):
            optimizer.zero_grad()
            total(model(batch(T=[bag]))).backward()
            with torch.sparse.check_sparse_tensor_invariants():
                optimizer.step()
        results.append(tables(model)["T"])
        assert_near(results[-1], results[0])
    assert not torch.equal(results[0], T)


@on_ranks(2)
@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSprop"])
def test_stock_optimizers_for_dense_gradients_refuse_on_every_rank(rank, name):
    model = shard(collection(T=T), "table_wise")
    total(model(batch(T=[[0]]))).backward()
    with pytest.raises(
        (RuntimeError, ValueError), match=r"does not (support|take) sparse gradients"
    ):
        getattr(torch.optim, name)(model.parameters()).step()


@on_ranks(2)
def test_state_that_would_not_fit_is_refused_on_every_rank(rank):
    module = collection(T=torch.zeros(1000, 16))
    plan = planner.EmbeddingShardingPlanner(
        planner.Topology(2, "cpu", ddr_cap=100_000),
        batch_size=1,
        constraints={"T": planner.ParameterConstraints(["table_wise"])},
        reserve=0,
    ).plan(module)
    model = DistributedModelParallel(module, plan=plan)
    with pytest.raises(ValueError, match=r"'T', Adam needs 128,000 B of state on rank 0"):
        Adam(model.parameters())
    (state,) = RowWiseAdagrad(model.parameters()).state.values()
    assert state["sum"].nbytes == plan.estimate.state_bytes[rank] == [4000, 0][rank]


def test_an_optimizer_built_before_wrapping_is_refused():
    module = collection(T=T)
    optimizer = SGD(module.parameters(), lr=1)
    total(module(batch(T=[[0]]))).backward()
    total(DistributedModelParallel(module)(batch(T=[[0]]))).backward()
    with pytest.raises(RuntimeError, match="holds table 'T' as it was before"):
        optimizer.step()


def test_a_table_without_an_optimizer_stands_still_and_says_so():
    module = nn.ModuleDict({"ebc": collection(T=T), "head": nn.Linear(2, 1)})
    model = DistributedModelParallel(module)
    optimizer = torch.optim.SGD(module.head.parameters())
    with pytest.warns(RuntimeWarning, match=r"ebc.embedding_bags.T.weight.*not training"):
        for _ in range(4):
            module.head(module.ebc(batch(T=[[0]]))["T"]).sum().backward()
            optimizer.step()
    assert_equal(tables(model)["T"], T)


@on_ranks(2)
def test_state_saved_under_another_plan_is_refused(rank):
    _, saver = trainer(collection(T=T), ["row_wise"], Adagrad, False)
    _, loader = trainer(collection(T=T), ["column_wise"], Adagrad, False)
    with pytest.raises(ValueError, match=r"table 'T' is for rows .* holds rows \[0, 8\)"):
        loader.load_state_dict(saver.state_dict())


@on_ranks(2)
def test_the_state_of_another_rank_is_refused(rank):
    optimizer = Adagrad(shard(collection(T=T), "row_wise").parameters())
    states = [None, None]
    torch.distributed.all_gather_object(states, optimizer.state_dict())
    optimizer.load_state_dict(states[rank])
    with pytest.raises(ValueError, match=r"is for rows \[., .\) x columns .* this rank holds rows"):
        optimizer.load_state_dict(states[1 - rank])


@on_ranks(2)
@pytest.mark.parametrize(
    ("data_type", "options", "message"),
    [
        (planner.DataType.BF16, {}, "round small steps away"),
        (planner.DataType.FP32, {"momentum": 0.9}, "rows that were not looked up"),
        (planner.DataType.FP32, {"weight_decay": 0.1}, "does not take sparse gradients"),
    ],
)
def test_a_stock_optimizer_that_would_go_wrong_is_refused(rank, data_type, options, message):
    model = shard(collection(T=T, config={"data_type": data_type}), "table_wise")
    total(model(batch(T=[[0]]))).backward()
    with pytest.raises(ValueError, match=f"SGD cannot train table 'T': .*{message}"):
        torch.optim.SGD(model.parameters(), **options).step()


def test_a_torch_optimizer_is_checked_on_a_fused_table_that_accumulates():
    with mock.patch("sharding.parallel.model_parallel.install_step_checks") as install:
        model, _ = trainer(collection(T=T), ["table_wise"], SGD, True)
        assert not install.called
        with model.no_sync():
            assert install.called


def test_a_scheduler_may_drive_the_betas_of_fused_adam():
    model, optimizer = trainer(collection(T=T), ["table_wise"], Adam, True)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, 10, div_factor=2, max_momentum=0.75)
    total(model(batch(T=[[0]]))).backward()
    assert optimizer.param_groups[0]["betas"][0] == 0.75
    assert_near(tables(model)["T"][0], [0.5, 9.5])


def test_assigned_pretrained_rows_can_be_fused():
    module = collection(T=torch.zeros(8, 2))
    module.embedding_bags["T"].weight = nn.Parameter(T.clone())
    model, _ = trainer(module, ["table_wise"], SGD, True, lr=1)
    total(model(batch(T=[[7]]))).backward()
    assert_equal(tables(model)["T"][7], [7, 79])
