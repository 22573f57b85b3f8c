"""Backward passes of every shape end on all ranks, with the unsharded gradients."""

import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sharding.optim import SGD, Adagrad
from sharding.stages.backward import backward_coordinator
from tests.support.models import (
    T,
    U,
    assert_equal,
    assert_near,
    batch,
    collection,
    every_plan,
    shard,
    tables,
    total,
    trainer,
)
from tests.support.ranks import on_ranks

FUSED = pytest.mark.parametrize("fused", [False, True])


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.item = collection(T=T), collection(False, U=U)
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, features):
        return {
            "user": total(self.user(features)) + self.bias,
            "item": total(self.item(features)) + self.bias,
            "neither": self.bias * 1,
        }


def moved(model):
    """Return how far the first column of each changed row has fallen, by table and row."""
    falls = {name: ({"T": T, "U": U}[name] - now)[:, 0] for name, now in tables(model).items()}
    return {
        (name, row): round(fall, 3)
        for name, column in falls.items()
        for row, fall in enumerate(column.tolist())
        if fall
    }


@pytest.mark.slow_after_first
@on_ranks(2)
@FUSED
def test_a_collection_called_twice_takes_one_step(rank, fused):
    for plan in every_plan():
        model, optimizer = trainer(collection(T=T), plan, Adagrad, fused, lr=1)
        (total(model(batch(T=[[3]]))) + total(model(batch(T=[[3], [5]])))).backward()
        optimizer.step()
        assert moved(model) == {("T", 3): 1, ("T", 5): 1}


@pytest.mark.slow_after_first
@on_ranks(2)
@FUSED
@pytest.mark.parametrize(
    ("used", "expected"),
    [
        (("user", "item"), {("T", 0): 0.5, ("U", 1): 0.5}),
        (("neither", "user"), {("T", 1): 0.5}),
        (("item", "item"), {("U", 0): 0.5, ("U", 1): 0.5}),
        (("neither", "neither"), {}),
    ],
)
def test_ranks_may_leave_different_outputs_unused(rank, fused, used, expected):
    for plan in every_plan():
        model, optimizer = trainer(Towers(), plan, SGD, fused, lr=0.5)
        for _ in range(2):
            model(batch(T=[[rank]], U=[[rank]]))[used[rank]].backward()
            optimizer.step()
            optimizer.zero_grad()
        assert moved(model) == expected


@pytest.mark.slow_after_first
@on_ranks(2)
@FUSED
def test_a_rank_may_leave_one_feature_unused(rank, fused):
    for plan in every_plan():
        model, optimizer = trainer(collection(False, T=T, U=U), plan, SGD, fused, lr=1)
        model(batch(T=[[rank]], U=[[rank]]))["TU"[rank]].values().sum().backward()
        optimizer.step()
        assert moved(model) == {("T", 0): 0.5, ("U", 1): 0.5}


@on_ranks(2)
@FUSED
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_two_forward_passes_may_precede_their_backward_passes(rank, fused, order):
    model, optimizer = trainer(collection(T=T), ["row_wise"], SGD, fused, lr=1)
    losses = [total(model(batch(T=[[row]]))) for row in (0, 7)]
    losses[order[0]].backward()
    optimizer.step()
    optimizer.zero_grad()
    assert moved(model) == {("T", 7 * order[0]): 1}
    losses[order[1]].backward()
    optimizer.step()
    assert moved(model) == {("T", 0): 1, ("T", 7): 1}


@on_ranks(2)
def test_a_retained_graph_can_be_used_again_and_a_freed_one_cannot(rank):
    model, _ = trainer(collection(T=T), ["column_wise", "bags"], SGD, True, lr=1)
    values = model(batch(T=[[2]])).values()
    values.backward(torch.ones(1, 2), retain_graph=True)
    values.backward(torch.ones(1, 2))
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        values.backward(torch.ones(1, 2))
    assert moved(model) == {("T", 2): 2}


@pytest.mark.slow_after_first
@on_ranks(2)
@FUSED
def test_evaluation_between_forward_and_backward_changes_nothing(rank, fused):
    for plan in every_plan():
        model, optimizer = trainer(collection(T=T), plan, SGD, fused, lr=1, weight_decay=1)
        loss = total(model(batch(T=[[0]])))
        for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
            with mode():
                assert_equal(model.eval()(batch(T=[[5]]))["T"], [[6, 60]])
        loss.backward()
        optimizer.step()
        assert moved(model) == {("T", 0): 2}


@on_ranks(2)
def test_calls_that_never_reach_backward_are_let_go(rank):
    model = shard(collection(T=T), "row_wise")
    gc.collect()
    for _ in range(100):
        model(batch(T=[[5]]))
    assert len(backward_coordinator(model._context)._calls) <= 2


@on_ranks(2)
def test_calls_held_for_long_are_let_go_too(rank):
    model = shard(collection(T=T), "row_wise")
    results = [model(batch(T=[[5]])) for _ in range(200)]
    results.clear()
    gc.collect()
    for _ in range(8):
        model(batch(T=[[5]]))
    assert len(backward_coordinator(model._context)._calls) <= 2


@on_ranks(2)
def test_gradients_reach_the_weights_of_ids(rank):
    for plan in every_plan():
        model, _ = trainer(collection(weighted=True, T=T), plan, SGD, True, lr=1)
        weights = torch.tensor([1.0, 3], requires_grad=True)
        total(model(batch(weights, T=[[0, 5]]))).backward()
        assert_equal(weights.grad, [11, 66])
        assert moved(model) == {("T", 0): 1, ("T", 5): 3}


@on_ranks(2)
def test_bf16_autocast_leaves_lookups_and_their_gradients_in_fp32(rank):
    values = T + 2**-12
    for plan in every_plan():
        model, _ = trainer(collection(T=values), plan, SGD, True, lr=2**-12)
        with torch.autocast("cpu", torch.bfloat16):
            pooled = model(batch(T=[[1]])).values()
            scores = pooled @ torch.ones(2, 1)
            scores.sum().backward()
        assert_equal(pooled, values[1:2])
        assert scores.dtype == torch.bfloat16
        assert_equal(tables(model)["T"][1], T[1])


@on_ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_around_a_collection_is_refused_by_name(rank, reentrant):
    model, scale = shard(collection(T=T), "row_wise"), torch.ones(1, requires_grad=True)
    with pytest.raises(RuntimeError, match="activation checkpointing"):
        run = lambda scale: scale * total(model(batch(T=[[0]])))  # noqa: E731
        checkpoint(run, scale, use_reentrant=reentrant).backward()
    assert_equal(model(batch(T=[[0]]))["T"], [[1, 10]])


@on_ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_after_a_collection_works(rank, reentrant):
    model, _ = trainer(collection(T=T), ["row_wise"], SGD, True, lr=0.25)
    pooled = model(batch(T=[[0]])).values()
    checkpoint(torch.square, pooled, use_reentrant=reentrant).sum().backward()
    assert_near(tables(model)["T"][0], [0.5, 5])


@on_ranks(2)
def test_two_wrapped_models_can_share_a_backward_pass(rank):
    first, _ = trainer(collection(T=T), ["row_wise"], SGD, True, lr=1)
    second, _ = trainer(collection(U=U), ["table_wise"], SGD, True, lr=2)
    losses = [total(first(batch(T=[[0]]))), total(second(batch(U=[[1]])))]
    (losses[rank] + 2 * losses[1 - rank]).backward()
    assert moved(first) | moved(second) == {("T", 0): 1.5, ("U", 1): 3}


def test_a_loss_on_the_sharded_weight_itself_is_refused():
    model = shard(collection(T=T), "table_wise")
    with pytest.raises(RuntimeError, match="depends directly on the weight of sharded table 'T'"):
        next(model.parameters()).square().sum().backward()


def test_a_second_derivative_is_refused():
    model = shard(collection(T=T), "table_wise")
    with pytest.raises(RuntimeError, match="no second derivative"), pytest.warns(UserWarning):
        total(model(batch(T=[[0]]))).backward(create_graph=True)


@on_ranks(2)
def test_asking_autograd_for_other_gradients_trains_nothing(rank):
    model, _ = trainer(Towers(), ["row_wise"], SGD, True, lr=1)
    loss = model(batch(T=[[0]], U=[[0]]))["user"]
    (gradient,) = torch.autograd.grad(loss, model.module.bias, retain_graph=True)
    assert (gradient, moved(model)) == (1, {})
    loss.backward()
    assert moved(model) == {("T", 0): 1}


@pytest.mark.slow_after_first
@on_ranks(1, 2)
@pytest.mark.parametrize("fused", [False, True])
def test_backward_may_name_its_inputs(rank, fused):
    model, optimizer = trainer(collection(T=T, U=U), ["row_wise"], SGD, fused, lr=1)
    weights = list(model.parameters())
    with pytest.raises(RuntimeError, match="to all its trained tables at once"):
        total(model(batch(T=[[0]], U=[[0]]))).backward(inputs=weights[:1])
    with pytest.raises(RuntimeError, match=r"in place of torch\.autograd\.grad"):
        torch.autograd.grad(total(model(batch(T=[[0]], U=[[0]]))), weights)
    total(model(batch(T=[[7]], U=[[]]))).backward(inputs=weights)
    optimizer.step()
    assert_equal(tables(model), {"T": torch.cat([T[:7], T[7:] - 1]), "U": U})


@on_ranks(1, 2)
def test_a_backward_pass_inside_another_loses_no_gradient(rank):
    model, _ = trainer(collection(T=T), ["row_wise"], Adagrad, True, lr=1)
    outside = model(batch(T=[[0]])).values()
    scaled = checkpoint(
        lambda x: x * outside, torch.ones(2, requires_grad=True), use_reentrant=True
    )
    (scaled.sum() + total(model(batch(T=[[0, 5]])))).backward()
    assert_near(tables(model)["T"][[0, 5]], [[0, 9], [5, 59]])


@on_ranks(2)
def test_a_pass_that_raises_leaves_nothing_for_the_next(rank):
    model, _ = trainer(collection(T=T), ["row_wise"], SGD, True, lr=1)
    early = torch.ones(2, requires_grad=True) * 2
    early.register_hook(lambda _: 1 / 0)
    loss = early.sum() + total(model(batch(T=[[0]])))
    with pytest.raises(ZeroDivisionError) as kept:
        loss.backward()
    total(model(batch(T=[[7]]))).backward()
    assert kept.value and tables(model)["T"][[0, 7]].tolist() == [[1, 10], [7, 79]]


@on_ranks(2)
def test_a_gradient_hook_added_after_wrapping_is_refused_on_every_rank(rank):
    model = shard(collection(T=T), "row_wise")
    if rank:
        next(model.parameters()).register_post_accumulate_grad_hook(print)
    with pytest.raises(RuntimeError, match="rank 1: table 'T' has a gradient hook"):
        model(batch(T=[[0]]))
