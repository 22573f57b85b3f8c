"""A fused update is described once for many steps, so every change between two must be seen."""

import copy
import weakref

import pytest
import torch

from planner import DataType
from sharding import checkpoint, optim
from tests.support.launches import interpreted
from tests.support.models import T, U, assert_equal, batch, collection, kernels, shard, tables
from tests.support.options import crossed

BACKENDS = ["auto", "torch"]


def build(seed=0, data_type=DataType.FP32, **options):
    torch.manual_seed(seed)
    source = collection(T=T, U=U, config={"data_type": data_type})
    for weight, lr in zip(source.parameters(), (0.03, 0.02), strict=True):
        optim.apply_optimizer_in_backward(optim.Adagrad, [weight], {"lr": lr})
    return shard(source, "table_wise", **options)


def step(model):
    model(batch(T=[[0, 7], [3]], U=[[2], [2, 5]])).values().sum().backward()
    return tables(model)


def change_rate(model):
    model.fused_optimizer.param_groups[1]["lr"] = 0.5


def replace_state(model):
    for state in model.fused_optimizer.state.values():
        state["sum"] = state["sum"] + 1


def replace_storage(model):
    for weight, state in model.fused_optimizer.state.items():
        weight.data, state["sum"].data = weight.data + 1, state["sum"] + 1


def freeze_a_table(model):
    next(model.parameters()).requires_grad_(False)


@crossed(
    together=1,
    change=[change_rate, replace_state, replace_storage, freeze_a_table],
    backend=BACKENDS,
)
def test_a_change_between_steps_takes_effect(change, backend):
    with kernels(backend):
        trained, fresh = build(), build()
        step(trained)
        fresh.load_state_dict(trained.state_dict())
        fresh.fused_optimizer.load_state_dict(copy.deepcopy(trained.fused_optimizer.state_dict()))
        change(trained)
        change(fresh)
        assert_equal(step(trained), step(fresh))


@pytest.mark.parametrize("backend", [*BACKENDS, pytest.param("triton", marks=interpreted)])
def test_rounding_follows_the_key_and_the_step_of_a_loaded_checkpoint(backend, tmp_path):
    with kernels(backend):
        saved, loading = (build(seed, DataType.BF16, deferred_errors=True) for seed in (0, 1))
        step(loading)
        checkpoint.save(tmp_path / "saved", saved, optimizer=saved.fused_optimizer)
        checkpoint.load(tmp_path / "saved", loading, optimizer=loading.fused_optimizer)
        for _ in range(2):
            assert_equal(step(loading), step(saved))


@pytest.mark.parametrize("option", ["lr", "weight_decay", "eps", "lr_decay"])
def test_an_option_that_is_a_tensor_may_change_in_place(option):
    models = build(), build()
    groups = [model.fused_optimizer.param_groups[0] for model in models]
    groups[0][option] = torch.tensor(0.0)
    for value in (0.25, 0.5):
        groups[0][option].fill_(value)
        groups[1][option] = value
        assert_equal(*map(step, models))


def test_state_of_another_shape_is_refused_after_a_step_too():
    step(model := build())
    state = next(iter(model.fused_optimizer.state.values()))
    state["sum"].data = state["sum"][:2]
    with pytest.raises(ValueError, match=r"state of table 'T' is torch.float32 \[2, 2\]"):
        step(model)


def test_replaced_state_is_freed_at_once():
    step(model := build())
    old = weakref.ref(next(iter(model.fused_optimizer.state.values()))["sum"])
    replace_state(model)
    assert old() is None
