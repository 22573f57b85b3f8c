"""Between hosts, a model's results are waited for when it reads them, and are the same."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from sharding import ExchangeError, JaggedTensor, KeyedTensor, full_state_dict
from sharding.optim import SGD, apply_optimizer_in_backward
from sharding.parallel import model_parallel
from sharding.stages.backward import backward_coordinator
from tests.support.models import T, U, assert_equal, batch, collection, shard
from tests.support.ranks import on_ranks, own_context, unshared


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags, self.lists = collection(T=T), collection(False, U=U)
        apply_optimizer_in_backward(SGD, self.parameters(), {"lr": 1})

    def forward(self, features, read):
        return read(self.bags(features), self.lists(features)["U"])


def run_lazily(*args):
    """Return a new model and its output. Another test may have compiled in this process."""
    with unshared() as options, mock.patch.object(model_parallel, "has_compiled", lambda: False):
        model = shard(Model(), "row_wise", **options)
        return model, model(*args)


def in_inference_mode(pooled):
    with torch.inference_mode():
        pooled.keys()
    return pooled.values()


READERS = {
    "key": lambda pooled: pooled["T"],
    "copy": lambda pooled: copy.copy(pooled).values(),
    "pytree": lambda pooled: pytree.tree_map(torch.clone, pooled).values(),
    "checkpoint": lambda p: checkpoint(lambda own: own.values().relu(), p, use_reentrant=False),
    "inference mode": in_inference_mode,
}


@on_ranks(2)
@pytest.mark.parametrize("reader", READERS)
def test_ranks_may_read_in_any_way_and_order_or_never(rank, reader):
    def read(pooled, lists):
        assert isinstance(pooled, KeyedTensor) and type(pooled) is not KeyedTensor
        assert isinstance(lists, JaggedTensor) and type(lists) is not JaggedTensor
        rest = lists.values().sum() if rank else 0
        assert_equal(values := READERS[reader](pooled), [[9, 90]])
        assert type(pooled) is KeyedTensor
        return values.sum() + rest

    model, loss = run_lazily(batch(T=[[0, 7]], U=[[1, 6]]), read)
    loss.backward()
    expected = {"bags.embedding_bags.T.weight": T.clone(), "lists.embeddings.U.weight": U.clone()}
    expected["bags.embedding_bags.T.weight"][[0, 7]] -= 1
    expected["lists.embeddings.U.weight"][[1, 6]] -= 0.5
    assert_equal(dict(full_state_dict(model)), expected)


@on_ranks(2)
def test_a_result_keeps_its_input_as_it_was_and_is_finished_when_the_model_returns(rank):
    features = batch(T=[[0, 7]], U=[[1, 6]])

    def read(pooled, lists):
        features.lengths().zero_()
        return pickle.loads(pickle.dumps(pooled)), lists

    with torch.no_grad():
        _, (pooled, lists) = run_lazily(features, read)
    assert_equal(pooled["T"], [[9, 90]])
    assert_equal(lists.values(), U[[1, 6]])
    assert lists.lengths().tolist() == [2]


@on_ranks(2)
def test_gradients_leave_before_the_rest_of_backward_runs(rank):
    model, seen = shard(collection(T=T), "row_wise"), []
    coordinator, first = backward_coordinator(model._context), torch.ones(1, requires_grad=True) * 1
    passes, pooled = coordinator.passes, model(batch(T=[[0, 7]])).values()
    first.register_hook(lambda _: seen.append(coordinator.passes - passes))
    (first * pooled).sum().backward()
    assert seen == [1]


@on_ranks(2)
def test_a_pass_that_raised_after_only_one_rank_had_sent_is_named(rank):
    with own_context(64) as options:
        model = shard(collection(T=T), "row_wise", **options)
    first, pooled = torch.ones(1, requires_grad=True) * 1, model(batch(T=[[0, 7]])).values()
    first.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (first * pooled if rank else first).sum().backward()
    with pytest.raises(ExchangeError, match=r"on some it raised; .* \[0, 1\] times"):
        model(batch(T=[[0]]))


@on_ranks(2)
def test_a_pass_that_raised_everywhere_is_survived_whichever_outputs_a_rank_keeps(rank):
    model = shard(collection(T=T), "row_wise")
    kept = [model(batch(T=[[0]]))][:rank]
    first, pooled = torch.ones(1, requires_grad=True) * 1, model(batch(T=[[0, 7]])).values()
    first.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (first * pooled).sum().backward()
    kept.clear()
    model(batch(T=[[3 + rank]])).values().sum().backward()
    assert next(model.parameters()).grad.to_dense().sum() == 1
