import copy
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.distributed.tensor import Replicate, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from sharding.dense import (
    PartitionSpec,
    Specs,
    build_mesh,
    shard_dense,
    shard_optimizer,
    shard_tensor,
)
from sharding.optim import RowWiseAdagrad
from tests.support.dense import DATA_MODEL, assert_same_weights, local
from tests.support.ranks import on_ranks


def numbers_held(optimizer):
    """Count by storage, so that a view of something larger does not pass for a shard."""
    (param,) = optimizer.param_groups[0]["params"]
    tensors = [param, *(value for value in optimizer.state[param].values() if value.dim())]
    return sum(local(each.detach()).untyped_storage().nbytes() // 4 for each in tensors)


@pytest.mark.slow_after_first
@on_ranks(4)
@pytest.mark.parametrize(
    ("stage", "numbers", "gradient"), [(0, 48, 16), (1, 32, 16), (2, 32, 8), (3, 24, 8)]
)
def test_each_stage_holds_less_of_a_weight_placed_by_hand(rank, stage, numbers, gradient):
    plain, mesh, x = nn.Parameter(torch.randn(8, 4)), build_mesh(DATA_MODEL), torch.randn(6, 8)
    weight = shard_tensor(plain, mesh, [Replicate(), Shard(1)])
    assert weight.to_local().shape == (8, 2)
    optimizer = shard_optimizer(optim.AdamW([weight]), stage=stage, axis="data")
    for param, inputs, each in (
        (plain, x, optim.AdamW([plain])),
        (weight, shard_tensor(x, mesh, [Shard(0), Replicate()]), optimizer),
    ):
        for _ in range(2):
            each.zero_grad()
            (inputs @ param).sin().sum().backward()
            each.step()
    assert (numbers_held(optimizer), weight.grad.to_local().numel()) == (numbers, gradient)
    assert_close(weight.full_tensor(), plain)


@on_ranks(4)
@pytest.mark.parametrize(("stage", "numbers"), [(0, 48), (1, 32), (2, 24), (3, 24)])
def test_each_stage_holds_less_of_a_weight_placed_by_a_spec(rank, stage, numbers):
    model = nn.Linear(4, 8, bias=False)
    layout = shard_dense(model, DATA_MODEL, Specs({"weight": PartitionSpec(None, "model")}))
    optimizer = shard_optimizer(optim.AdamW(model.parameters()), stage=stage)
    loss = model(torch.ones(4)).sum()
    assert local(model.weight).shape == ((4, 2) if stage > 1 else (8, 2))
    loss.backward()
    optimizer.step()
    assert numbers_held(optimizer) == numbers
    assert layout.specs["weight"] == PartitionSpec("data" if stage > 1 else None, "model")


def by_name(name, param, state):
    dim = param.dim() - 1 if name == "exp_avg" else 0
    return shard_tensor(state, state.device_mesh, [Shard(dim)])


KINDS = [
    partial(optim.SGD, momentum=0.9, nesterov=True),
    partial(optim.Adam, amsgrad=True, weight_decay=0.1),
    partial(optim.Adagrad, initial_accumulator_value=0.5),
    partial(optim.RMSprop, centered=True, momentum=0.5),
    partial(optim.AdamW, fused=True),
    *(optim.Adadelta, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam, optim.Rprop),
    RowWiseAdagrad,
]


@pytest.mark.slow_after_first
@on_ranks(3)
@pytest.mark.parametrize("options", [{"stage": 1}, {"shard_fn": by_name}], ids=["stage", "custom"])
def test_every_elementwise_optimizer_takes_its_unsharded_steps(rank, options):
    for kind in KINDS:
        plain = nn.Sequential(nn.Linear(5, 4), nn.PReLU(), nn.Linear(4, 1))
        plain[1].weight = nn.Parameter(torch.tensor(0.25))
        model, x = copy.deepcopy(plain), torch.randn(3, 5)
        for each in (plain, model):
            optimizer = kind(each.parameters(), lr=0.05)
            schedule = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
            for step in range(4):
                if step == 1 and each is model:
                    assert shard_optimizer(optimizer, **options) is optimizer
                if step == 3:
                    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
                optimizer.zero_grad()
                optimizer.step(lambda each=each, x=x: each(x).sin().sum().backward())
                schedule.step()
        assert_same_weights(model, plain)
        for name, value in optimizer.state[model[0].weight].items():
            dim = int(name == "exp_avg" and "shard_fn" in options)
            assert not value.dim() or value.placements == (Shard(dim),)


class Normalised(optim.SGD):
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.grad /= param.grad.norm()
        super().step()


@pytest.mark.parametrize(
    "kind", [optim.Adafactor, optim.Muon, optim.LBFGS, partial(Normalised, lr=0)]
)
def test_an_optimizer_that_reads_a_whole_parameter_is_refused(kind):
    optimizer = kind([nn.Parameter(torch.ones(2, 2))])
    with pytest.raises(ValueError, match=f"{type(optimizer).__name__} is not element-wise"):
        shard_optimizer(optimizer, stage=1)


@on_ranks(2)
def test_what_a_stage_cannot_do_is_refused(rank):
    model = nn.Linear(4, 4)
    optimizer = optim.Adam(model.parameters())
    for options, message in [
        ({"stage": 4}, "from 0 to 3"),
        ({"stage": 1, "shard_fn": by_name}, "give one of them"),
        ({"stage": 1, "axis": "dat", "mesh": build_mesh({"data": 2})}, "did you mean 'data'"),
        ({"stage": 3}, "call shard_dense or shard_layer first"),
        ({"stage": rank}, "the stage is 0 on None on rank 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            shard_optimizer(optimizer, **options)
    shard_optimizer(optimizer, stage=1)
    with pytest.raises(ValueError, match="already sharded"):
        shard_optimizer(optimizer, stage=1)
    model(torch.full((4,), float(rank))).sum().backward()
    with pytest.raises(RuntimeError, match="have different gradients"):
        optimizer.step()
    wrapped, before = DistributedDataParallel(model), model.bias.detach().clone()
    wrapped(torch.ones(4)).sum().backward()
    optimizer.step()
    assert_close(model.bias.detach(), before - 1e-3)


@on_ranks(2)
def test_only_the_given_optimizer_gets_a_new_step_and_an_error_leaves_it_its_parameters(rank):
    def fail(*_):
        raise ArithmeticError

    param = nn.Parameter(torch.ones(4))
    optimizer, other = shard_optimizer(optim.SGD([param], lr=0.5), stage=1), optim.SGD([param])
    assert type(optimizer) is optim.SGD
    assert ("step" in vars(optimizer), "step" in vars(other)) == (True, False)
    param.grad = torch.ones(4)
    with optimizer.register_step_pre_hook(fail), pytest.raises(ArithmeticError):
        optimizer.step()
    assert optimizer.param_groups[0]["params"][0] is param
    assert optimizer.step(lambda: 7) == 7
    assert param.tolist() == [0.5] * 4
