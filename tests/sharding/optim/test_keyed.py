"""The keyed optimizers, with TorchRec's as the oracle."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from sharding import checkpoint, optim
from sharding.dense import shard_optimizer
from tests.sharding.stages.test_accumulation import Optional
from tests.support.models import T, assert_equal, plan_for, shard, tables, trainer
from tests.support.peer import needs_torchrec
from tests.support.ranks import on_ranks

NAMES = "KeyedOptimizer CombinedOptimizer KeyedOptimizerWrapper OptimizerWrapper WarmupOptimizer"


def libraries():
    import torchrec

    return optim, torchrec.optim


def job(library, form):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    first = library.KeyedOptimizerWrapper(dict(model[0].named_parameters()), torch.optim.Adam)
    if form == "wrapper":
        return model, first
    if form == "warmup":
        return model, library.WarmupOptimizer(first, [library.WarmupStage(max_iters=9, value=0.1)])
    if form == "clipping":
        return model, library.GradientClippingOptimizer(first, library.GradientClipping.VALUE)
    second = library.KeyedOptimizerWrapper(
        dict(model[1].named_parameters()), lambda params: torch.optim.SGD(params, 0.1, 0.9)
    )
    return model, library.CombinedOptimizer([first, ("top", second)])


def train(model, optimizer, steps=2):
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.full((3,), step + 1.0)).square().sum().backward()
        optimizer.step()


def assert_same_dicts(actual, expected):
    assert actual.get("param_groups") == expected.get("param_groups")
    assert actual.keys() == expected.keys()
    assert_equal(actual["state"], expected["state"])


@needs_torchrec
@pytest.mark.parametrize("name", [*NAMES.split(), "GradientClippingOptimizer", "WarmupStage"])
def test_every_public_method_of_torchrecs_exists(name):
    ours, theirs = (getattr(library, name) for library in libraries())
    lacking = {each for each in dir(theirs) if not each.startswith("_")} - set(dir(ours))
    assert lacking <= {"last_total_grad_norm", "optimizers"}, "those are attributes here"


@needs_torchrec
@pytest.mark.parametrize("form", ["wrapper", "combined", "warmup", "clipping"])
@pytest.mark.parametrize("saves_groups", [False, True])
def test_names_state_and_steps_are_torchrecs_and_each_loads_the_others(form, saves_groups):
    jobs, resumed = ([job(library, form) for library in libraries()] for _ in range(2))
    for model, optimizer in jobs:
        optimizer.save_param_groups(saves_groups)
        train(model, optimizer)
    (_, ours), (_, theirs) = jobs
    assert list(ours.params) == list(theirs.params)
    assert_same_dicts(ours.state_dict(), theirs.state_dict())
    for (model, optimizer), (source, saved) in zip(resumed, reversed(jobs), strict=True):
        optimizer.save_param_groups(saves_groups)
        optimizer.init_state()
        optimizer.load_state_dict(saved.state_dict())
        model.load_state_dict(source.state_dict())
    for model, optimizer in (*jobs, *resumed):
        train(model, optimizer)
        assert_equal(model.state_dict(), jobs[0][0].state_dict())


@pytest.mark.parametrize("form", ["wrapper", "combined", "warmup", "clipping"])
def test_an_optimizer_with_a_scheduler_is_pickled_whole(form):
    model, optimizer = job(optim, form)
    torch.optim.lr_scheduler.StepLR(optimizer, 9)
    train(model, optimizer)
    for copied in (
        copy.deepcopy((model, optimizer)),
        pickle.loads(pickle.dumps((model, optimizer))),
    ):
        assert type(copied[1]) is type(optimizer)
        train(*copied)
    train(model, optimizer)
    assert_equal(copied[0].state_dict(), model.state_dict())


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_nested_state_loads_in_place_or_not_at_all():
    param, counter, sums = torch.ones(2), Counter(), torch.zeros(2)
    state = {param: {"sums": sums, "nested": {"rate": 1, "counter": counter}}}
    optimizer = optim.KeyedOptimizer({"p": param}, state, [{"params": [param], "lr": 1}])
    given = {"sums": torch.ones(2), "nested": {"rate": 2, "counter": {"count": 3}}}
    for wrong, message in [
        ({"p": given | {"nested": {"rate": 2}}}, r"state\.p\.nested, only one .* has 'counter'"),
        ({"p": given | {"sums": torch.ones(3)}}, r"state\.p\.sums was saved with shape \[3\]"),
        ({"p": given, "q": given}, "no state for 'q' to load into; call init_state"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict({"state": wrong})
    assert not sums.any()
    optimizer.load_state_dict({"state": {"p": given}})
    assert (sums.tolist(), counter.count, state[param]["nested"]["rate"]) == ([1, 1], 3, 2)
    with pytest.raises(ValueError, match="All state keys must be params"):
        optim.KeyedOptimizer({}, state, [])


def test_two_parameters_of_one_name_are_refused_where_names_are_needed():
    parts = [optim.KeyedOptimizerWrapper({"p": torch.ones(1)}, torch.optim.SGD) for _ in range(2)]
    with pytest.raises(ValueError, match=r"named 'p'; give each as \(name, optimizer\)"):
        optim.CombinedOptimizer(parts).init_state()


def sharded_job(layout, kind):
    """`kind` is the tables' optimizer, or "fused"."""
    if kind == "fused":
        model, own = trainer(Optional(), [layout], optim.Adam, True, lr=0.5)
    else:
        model = shard(Optional(), layout)
        own = optim.KeyedOptimizerWrapper({"T": next(model.module.sparse.parameters())}, kind)
    combined = optim.CombinedOptimizer([own, torch.optim.Adam([model.module.bias])])
    return model, optim.WarmupOptimizer(combined, [optim.WarmupStage(max_iters=8, value=0.5)])


def train_rows(model, optimizer, *rows):
    for row in rows:
        optimizer.zero_grad()
        model([row]).square().backward()
        optimizer.step()


@on_ranks(2)
@pytest.mark.parametrize("kind", ["fused", optim.RowWiseAdagrad, torch.optim.Adagrad])
@pytest.mark.parametrize("way", ["dcp", "checkpoint", "reshard"])
def test_a_warmed_up_job_goes_on_under_another_plan(rank, kind, way, tmp_path):
    (model, optimizer), (resumed, other) = (sharded_job("row_wise", kind) for _ in range(2))
    train_rows(model, optimizer, 0, 7)
    if way == "reshard":
        train_rows(resumed, other, 0, 7)
        other.zero_grad()
        resumed.reshard(plan_for(Optional(), "column_wise"), other)
    elif way == "checkpoint":
        resumed, other = sharded_job("column_wise", kind)
        checkpoint.save(tmp_path, model, optimizer)
        checkpoint.load(tmp_path, resumed, other)
    else:
        resumed, other = sharded_job("column_wise", kind)
        other.init_state()
        assert_equal(tables(resumed)["T"], T)
        dcp.save({"m": model.state_dict(), "o": optimizer.state_dict()}, checkpoint_id=tmp_path)
        dcp.load(
            state := {"m": resumed.state_dict(), "o": other.state_dict()}, checkpoint_id=tmp_path
        )
        other.load_state_dict(state["o"])
    train_rows(model, optimizer, 7, 0), train_rows(resumed, other, 7, 0)
    assert other.param_groups[0]["lr"] == pytest.approx(0.075)
    torch.testing.assert_close(tables(resumed), tables(model))


def test_the_fused_optimizer_takes_a_step_count_and_new_options_through_wrappers():
    model, optimizer = sharded_job("row_wise", "fused")
    optimizer.set_optimizer_step(41)
    optimizer.update_hyper_parameters({"eps": 0.5, "beta2": 0.25})
    train_rows(model, optimizer, 3)
    (state,), (group,) = model.fused_optimizer.state.values(), model.fused_optimizer.param_groups
    assert (state["step"], group["eps"], group["betas"]) == (42, 0.5, (0.9, 0.25))
    with pytest.raises(ValueError, match="cannot update 'lower_bound'"):
        optimizer.update_hyper_parameters({"lower_bound": 1})


@needs_torchrec
def test_torchrecs_wrappers_take_ours():
    theirs, (plain, expected) = libraries()[1], job(libraries()[1], "warmup")
    model, wrapper = job(optim, "wrapper")
    warmup = theirs.WarmupOptimizer(wrapper, [theirs.WarmupStage(max_iters=9, value=0.1)])
    optimizer = theirs.CombinedOptimizer([optim.CombinedOptimizer([warmup])])
    train(model, optimizer), train(plain, expected)
    for each in (optimizer, warmup):
        assert_same_dicts(each.state_dict(), expected.state_dict())


@on_ranks(2)
@pytest.mark.parametrize("form", ["wrapper", "combined", "warmup"])
def test_shard_optimizer_splits_the_state_within_a_keyed_optimizer(rank, form):
    (model, optimizer), (plain, whole) = job(optim, form), job(optim, form)
    train(model, shard_optimizer(optimizer, stage=1)), train(plain, whole)
    assert optimizer.state[model[0].weight]["exp_avg"].to_local().shape == (2, 3)
    assert_equal(model.state_dict(), plain.state_dict())


def test_a_wrapped_optimizers_scratch_buffers_are_passed_on():
    weight = torch.nn.Parameter(torch.ones(2))

    class Scratching(torch.optim.SGD):
        def scratch_buffers(self):
            return (weight,)

    for kind, count in ((torch.optim.SGD, 0), (Scratching, 1)):
        keyed = optim.KeyedOptimizerWrapper({"w": weight}, kind)
        outer = optim.CombinedOptimizer([optim.OptimizerWrapper(keyed)])
        assert outer.scratch_buffers() == (weight,) * count
