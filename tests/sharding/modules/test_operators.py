"""With `fullgraph=True`, a model with sharded collections trains and serves as the eager one."""

import copy
import gc

import pytest
import torch
from torch import nn

from quant import quantize_inference_model, shard_quant_model
from sharding import InputError, KeyedJaggedTensor, full_state_dict
from sharding.optim import SGD, Adagrad, apply_optimizer_in_backward
from sharding.stages.backward import backward_coordinator
from tests.support.models import T, U, assert_equal, batch, cached, collection, shard
from tests.support.ranks import Group, run

pytestmark = pytest.mark.slow


class Model(nn.Module):
    def __init__(self, weighted=False):
        super().__init__()
        self.bags = collection(weighted=weighted, T=T / 100, U=U / 1000)
        self.lists, self.unused = collection(False, T=T / 100, U=U / 1000), collection(T=T)
        self.lists._need_indices = True
        self.top = nn.Linear(5, 1)

    def forward(self, features):
        self.unused(features)
        lists = self.lists(features)["U"]
        loss = self.top(self.bags(features).values()).square().sum()
        return loss + (lists.values().sum(1) * lists.weights()).sum() + lists.lengths().sum()


def batches(rank, weighted=False):
    for step in range(4):
        bags = {"U": [[rank], [], [7] * step], "T": [[0, 7], [step], [rank, 3]]}
        features = batch(**{key: own[: 3 - (step == 3)] for key, own in bags.items()})
        if weighted:
            features._weights = torch.arange(len(features.values())).div(4).requires_grad_()
        yield features


def on_compiling_ranks(size, body, *args):
    """Run on ranks of their own, since a process that has compiled returns no lazy results."""

    def fresh():
        torch._dynamo.reset()
        body(torch.distributed.get_rank(), *args)

    run(size, fresh, pool="compiling")


def pair(layout, *, fused=True, weighted=False, backend="aot_eager"):
    source = Model(weighted)
    models = [copy.deepcopy(source) for _ in range(2)]
    for model in models if fused else ():
        tables = [p for name, p in model.named_parameters() if "top" not in name]
        apply_optimizer_in_backward(Adagrad, tables, {"lr": 0.1})
    eager, other = (shard(model, layout) for model in models)
    return eager, other, torch.compile(other, fullgraph=True, backend=backend)


def _trains(rank, layout, fused, weighted, backend):
    layout = cached("row_wise", 0.5) if layout == "cached" else layout
    eager, other, compiled = pair(layout, fused=fused, weighted=weighted, backend=backend)
    found = []
    for model, call in ((eager, eager), (other, compiled)):
        optimizer, seen = SGD(model.parameters(), lr=0.01), {}
        for step, features in enumerate(batches(rank, weighted)):
            optimizer.zero_grad()
            (loss := call(features)).backward()
            optimizer.step()
            seen[f"loss {step}"] = loss.detach()
            if weighted:
                seen[f"weights {step}"] = features.weights().grad
        with torch.no_grad():
            seen["evaluated"] = call(features)
        found.append(seen | full_state_dict(model))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("ranks", "layout", "fused", "weighted", "backend"),
    [
        (2, "row_wise", True, False, "inductor"),
        (2, "column_wise", False, True, "aot_eager"),
        (2, "cached", True, False, "aot_eager"),
        (1, "table_wise", False, False, "aot_eager"),
    ],
)
def test_a_whole_graph_trains_as_the_eager_model(ranks, layout, fused, weighted, backend):
    on_compiling_ranks(ranks, _trains, layout, fused, weighted, backend)


def _refuses(rank):
    _, other, compiled = pair("row_wise")
    good = next(batches(rank))
    bad = KeyedJaggedTensor(good.keys(), good.values() + 8 * rank, lengths=good.lengths())
    with pytest.raises(InputError, match="rank 1: feature 'T' has id 8"):
        compiled(bad)
    before = full_state_dict(other)
    other.module.zero_grad()
    compiled(good).backward(inputs=list(other.module.top.parameters()))
    assert_equal(full_state_dict(other), before)
    with pytest.raises(RuntimeError, match="to all its trained tables at once"):
        compiled(good).backward(inputs=[other.module.bags.embedding_bags["T"].weight])


def test_bad_input_is_raised_on_every_rank_and_a_pass_trains_all_tables_or_none():
    on_compiling_ranks(2, _refuses)


def _forgets(rank):
    _, other, compiled = pair("row_wise")
    gc.collect()
    for _ in range(5):
        compiled(next(batches(rank)))
    assert len(backward_coordinator(other._context)._calls) <= 3


def test_a_call_is_forgotten_with_its_compiled_node():
    on_compiling_ranks(2, _forgets)


def _serves(rank):
    inverse = ["T", "U"], torch.tensor([[0, 1, 1], [0, 0, 0]])
    parts = {"lengths": torch.tensor([2, 1, 1]), "stride_per_key_per_rank": [[2], [1]]}
    shared = KeyedJaggedTensor(
        ["T", "U"], torch.tensor([0, 7, 3, 5]), **parts, inverse_indices=inverse
    )
    model, _ = shard_quant_model(quantize_inference_model(Model()), 2)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.inference_mode():
        for features in (next(batches(0)), shared):
            assert_equal(compiled(features), model(features))


def test_a_served_model_takes_a_batch_size_for_each_key():
    on_compiling_ranks(1, _serves)


class Gated(nn.Module):
    """Its backward pass needs more buffers of the size of the tables' gradients, after those."""

    def __init__(self):
        super().__init__()
        self.first, self.second = collection(T=T / 100), collection(T=T / 50)
        # Enough for DDP to make several buckets.
        self.bottom = nn.Sequential(nn.Linear(2, 700), nn.Linear(700, 700), nn.Linear(700, 2))
        self.top = nn.Linear(2, 2)

    def forward(self, features):
        hidden = self.bottom(torch.ones(features.stride(), 2))
        gated = self.top(self.first(features).values()) * hidden
        return (self.top(gated) * self.top(self.second(features).values())).sum()


def _starts_compiled(backend):
    torch.manual_seed(0)
    source, features, found = Gated(), next(batches(torch.distributed.get_rank())), []
    for is_compiled in (True, False):
        model = shard(copy.deepcopy(source), "row_wise")
        call = torch.compile(model, fullgraph=True, backend=backend) if is_compiled else model
        call(features).backward()
        found.append({name: each.grad.to_dense() for name, each in model.named_parameters()})
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_new_job_starts_compiled_and_its_gradients_outlast_the_compilers_buffers(backend):
    with Group(2, start="forkserver") as group:
        assert group.outcomes(_starts_compiled, backend) == [("ok", None)] * 2
