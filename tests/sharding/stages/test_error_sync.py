"""One rank's bad call raises the same error on all, changes nothing, and the next call works."""

import pytest
import torch
import torch.distributed as dist
from torch import nn, tensor

from sharding import InputError, KeyedJaggedTensor
from sharding.optim import SGD
from tests.support.models import (
    T,
    U,
    assert_equal,
    batch,
    collection,
    every_plan,
    kernels,
    outputs,
    shard,
    tables,
    total,
    trainer,
)
from tests.support.ranks import on_ranks


def jagged(values, lengths, keys=("T", "U"), **options):
    return KeyedJaggedTensor(keys, tensor(values), lengths=tensor(lengths), **options)


BAD = {
    "the row count": (
        batch(T=[[8]], U=[[0]]),
        r"feature 'T' has id 8 in sample 0, outside \[0, 8\)",
    ),
    "a negative id": (batch(T=[[], [0]], U=[[], [1, -1]]), "'U' has id -1 in sample 1"),
    "an id beyond int32": (batch(T=[[2**32]], U=[[0]]), "id 4294967296 .*hash_ids=True"),
    "a missing key": (batch(T=[[0]]), r"lacks feature 'U'; its keys are \['T'\]"),
    "a key twice": (jagged([0], [1, 0, 0], "TUT"), "key 'T' more than once"),
    "too few values": (jagged([0], [1, 1]), "add up to 2, but there are 1 values"),
    "too many values": (jagged([0, 1, 2], [1, 1]), "add up to 2, but there are 3 values"),
    "a negative length": (jagged([0], [2, -1]), "'U' has length -1 in sample 0"),
    "uneven lengths": (jagged([0, 1, 2], [1, 1, 1]), "3 lengths, but 2 keys"),
    "float ids": (jagged([0.0, 1.0], [1, 1]), "values must be a 1-D int32 or int64"),
    "a matrix": (jagged([[0], [1]], [1, 1]), r"values must be a 1-D.*\[2, 1\]"),
    "late offsets": (
        KeyedJaggedTensor("TU", tensor([0, 1, 2]), offsets=tensor([1, 2, 3])),
        "begin at 1, not at 0",
    ),
    "a dict": ({"T": [0]}, "must be a KeyedJaggedTensor, got dict"),
}


def same_everywhere(error):
    messages = [None] * dist.get_world_size()
    dist.all_gather_object(messages, str(error.value))
    return len(set(messages)) == 1


@pytest.mark.slow_after_first
@on_ranks(2)
@pytest.mark.parametrize("fault", BAD)
@pytest.mark.parametrize("pooled", [True, False])
def test_bad_input_on_one_rank(rank, fault, pooled):
    (bad, message), good = BAD[fault], batch(T=[[7]], U=[[0]])
    with pytest.raises(InputError, match=message):
        collection(pooled, T=T, U=U)(bad)
    for index, plan in enumerate(every_plan()):
        with kernels(["auto", "torch"][index % 2]):
            model, _ = trainer(collection(pooled, T=T, U=U), plan, SGD, True, lr=1)
        earlier = total(model(good))
        with pytest.raises(InputError, match=f"rank 1: .*{message}") as error:
            model(bad if rank else good)
        assert same_everywhere(error)
        assert_equal(tables(model), {"T": T, "U": U})
        (earlier + total(model(good))).backward()
        assert_equal(tables(model)["T"][7], [6, 78])


@on_ranks(3)
def test_missing_weights_name_every_rank_that_lacks_them(rank):
    model = shard(collection(weighted=True, T=T), "row_wise")
    with pytest.raises(InputError, match=r"rank 1: .*weights of shape \[1\].*\[1, 2\] all failed"):
        model(batch(None if rank else [2], T=[[0]]))


@on_ranks(2)
def test_the_error_of_a_prefetched_batch_comes_when_it_is_consumed(rank):
    model = shard(collection(T=T), "row_wise").module
    ahead = model.input_dist(batch(T=[[8 * rank]]))
    assert_equal(model(batch(T=[[1]]))["T"], [[2, 20]])
    with pytest.raises(InputError, match="id 8"):
        ahead.wait()


@on_ranks(2)
def test_ranks_that_call_different_collections_are_told(rank):
    parts = nn.ModuleDict({"a": collection(T=T), "b": collection(False, T=T, U=U)})
    model, bags = shard(parts, "row_wise").module, batch(T=[[0]], U=[[0]])
    with pytest.raises(
        RuntimeError, match=r"rank 0 calls collection 'a'.*rank 1 calls.*'b'"
    ) as error:
        model["ab"[rank]](bags)
    assert same_everywhere(error)
    assert_equal(outputs(model.b(bags))["U"], U[:1])


@on_ranks(2)
def test_ranks_in_different_gradient_modes_are_told(rank):
    model, bags = shard(collection(T=T, U=U), "table_wise"), batch(T=[[0]], U=[[0]])
    with torch.set_grad_enabled(rank == 0), pytest.raises(RuntimeError, match="gradients off"):
        model(bags)
    mode = model.no_sync() if rank else torch.enable_grad()
    with mode, pytest.raises(RuntimeError, match=r"rank 1 .*under no_sync"):
        model(bags)
    next(model.parameters()).requires_grad_(rank == 0)
    with pytest.raises(RuntimeError, match=r"rank 1 .*tables \['T'\] frozen"):
        model(bags)


@on_ranks(2)
def test_a_rank_that_skips_backward_is_never_fed_wrong_data(rank):
    # Separate groups, because the failed exchange leaves them unusable.
    module = collection(T=T)
    model = shard(module, "row_wise", timeout=1.25)
    loss = total(model(batch(T=[[0]])))
    with pytest.raises(RuntimeError, match="all or none must call backward"):
        loss.backward() if rank else model(batch(T=[[0]]))
    dist.barrier()


@on_ranks(2)
def test_a_weight_replaced_on_one_rank_is_reported_on_all(rank):
    model = shard(collection(T=T), "row_wise")
    if rank:
        next(model.parameters()).data = torch.zeros(2, 2)
    with pytest.raises(RuntimeError, match="rank 1: the weight of table 'T' was replaced"):
        model(batch(T=[[7]]))
