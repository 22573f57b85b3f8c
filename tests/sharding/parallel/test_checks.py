"""Models that cannot be sharded faithfully, and ranks that disagree, are refused at wrapping."""

import copy

import pytest
import torch
from torch import nn

import planner
from sharding import DistributedModelParallel, EmbeddingBagCollection, EmbeddingBagConfig
from sharding.optim import SGD, apply_optimizer_in_backward
from tests.support.models import T, U, assert_equal, batch, collection, plan_for, shard
from tests.support.ranks import on_ranks


def fused(lr):
    module = collection(T=T)
    apply_optimizer_in_backward(SGD, module.parameters(), {"lr": lr})
    return module


DIFFERENCES = {
    "num_embeddings of table 'T' of '' is 8 on rank 0 but 7": lambda r: collection(T=T[r:]),
    r"of \['T'\] on rank 0 but .* of \['U'\]": lambda r: collection(**{"TU"[r]: T}),
    "weighted on rank 1": lambda r: collection(weighted=bool(r), T=T),
    r"tensor 'b.weight' is .*\[1, 2\].*\[2, 2\]": lambda r: nn.ModuleDict(
        {"a": collection(T=T), "b": nn.Linear(2, 1 + r)}
    ),
    r"collections is \['a'\] on rank 0 but \['a', 'b'\]": lambda r: nn.ModuleDict(
        {"a": collection(T=T), "b": collection(U=U) if r else nn.ReLU()}
    ),
    "fused optimizer of table 'T'": lambda r: fused(1 + r),
    "trained on rank 0 but": lambda r: collection(T=T).requires_grad_(not r),
}


@on_ranks(2)
@pytest.mark.parametrize("message", DIFFERENCES)
def test_different_models_are_refused_on_every_rank(rank, message):
    with pytest.raises(ValueError, match=f"different models or plans: .*{message}"):
        DistributedModelParallel(DIFFERENCES[message](rank))


@on_ranks(2)
def test_different_plans_are_refused_and_the_model_can_be_wrapped_again(rank):
    module = collection(T=T)
    for plan, message in [
        (plan_for(module, planner.table_wise(rank)), "the plan of table 'T'"),
        (plan_for(module, "row_wise", ["rows", "bags"][rank]), "is rows, .* but bags"),
        (plan_for(module, "row_wise") if rank else None, "left to the planner on rank 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            DistributedModelParallel(module, plan=plan)
    assert_equal(shard(module, "row_wise")(batch(T=[[0, 7]]))["T"], [[9, 90]])


@on_ranks(2)
@pytest.mark.parametrize(
    "wrong", [{"timeout": -1}, {"device": "meta"}, {"plan": {}}, {"batch_size": 0}], ids=str
)
def test_a_bad_argument_on_one_rank_raises_on_every_rank(rank, wrong):
    with pytest.raises((ValueError, TypeError), match=next(iter(wrong))):
        DistributedModelParallel(collection(T=T), **(wrong if rank else {}))


@on_ranks(2)
def test_different_timeouts_are_refused(rank):
    with pytest.raises(ValueError, match="timeout"):
        DistributedModelParallel(collection(T=T), timeout=77 if rank else None)


@on_ranks(2)
def test_a_model_that_fits_nowhere_raises_on_every_rank(rank):
    huge = EmbeddingBagCollection([EmbeddingBagConfig(10**13, 64, "huge")], device="meta")
    with pytest.raises(planner.PlannerError, match=r"'huge'.*needs 2.3 PiB"):
        DistributedModelParallel(huge)


@on_ranks(2)
def test_a_hand_written_plan_that_cannot_fit_raises_on_every_rank(rank):
    huge = EmbeddingBagCollection([EmbeddingBagConfig(10**11, 64, "huge")], device="meta")
    with pytest.raises(planner.PlannerError, match=r"rank 1.*TiB.*'huge'"):
        shard(huge, "table_wise")


class Scaled(EmbeddingBagCollection):
    def forward(self, features):
        return super().forward(features).values() * 2


def tied():
    model = nn.ModuleDict({"ebc": collection(T=T), "head": nn.Linear(2, 8)})
    model.head.weight = model.ebc.embedding_bags["T"].weight
    return model


def aliased(alias):
    model = nn.ModuleDict({"ebc": collection(T=T)})
    model.second = alias(model.ebc)
    return model


def masked():
    module = collection(T=T)
    module.embedding_bags["T"].weight.register_hook(lambda gradient: 0 * gradient)
    return module


def hooked():
    module = collection(T=T)
    module.register_forward_hook(lambda *_: None)
    return module


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (tied, "'head.weight' is tied to table 'T'"),
        (hooked, "a hook"),
        (masked, "table 'T' has a gradient hook"),
        (
            lambda: aliased(lambda ebc: ebc.embedding_bags["T"]),
            "'second' refers to collection 'ebc'",
        ),
        (lambda: aliased(lambda ebc: [ebc]), "'second' refers to collection 'ebc'"),
        (lambda: Scaled([EmbeddingBagConfig(8, 2, "T")]), "Scaled at '' has a forward"),
        (lambda: collection(T=T).half(), "is torch.float16 .* config says torch.float32"),
        (lambda: DistributedModelParallel(collection(T=T)), "already sharded"),
    ],
)
def test_what_sharding_would_lose_is_refused(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DistributedModelParallel(build())


def test_a_collection_that_two_wrapped_models_hold_is_reported():
    shared = collection(T=T)
    DistributedModelParallel(nn.ModuleDict({"ebc": shared}))
    with pytest.warns(UserWarning, match="gets its own copy of the tables"):
        DistributedModelParallel(nn.ModuleDict({"ebc": shared}))


def test_a_sharded_collection_refuses_to_be_copied():
    with pytest.raises(TypeError, match="full_state_dict"):
        copy.deepcopy(DistributedModelParallel(collection(T=T)).module)


def test_a_meta_collection_refuses_to_run_unwrapped():
    with torch.device("meta"):
        module = EmbeddingBagCollection([EmbeddingBagConfig(8, 2, "T")])
    with pytest.raises(RuntimeError, match="on the meta device and have no values"):
        module(batch(T=[[0]]))
