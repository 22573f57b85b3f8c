"""Ranks whose batches, or shards, differ in size and number."""

from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch

import planner
from sharding import KeyedJaggedTensor, full_state_dict, pad_batches
from sharding.optim import SGD
from tests.support.models import (
    T,
    assert_equal,
    batch,
    collection,
    every_plan,
    outputs,
    shard,
    tables,
    total,
)
from tests.support.ranks import on_ranks


@on_ranks(2)
def test_a_rank_may_have_no_samples(rank):
    for plan in every_plan():
        bags = batch(T=[[[0], [7, 2]], []][rank])
        pooled, sequence = (shard(collection(kind, T=T), *plan)(bags) for kind in (True, False))
        if rank == 0:
            assert_equal(pooled["T"], [[1, 10], [11, 110]])
            assert_equal(sequence["T"].values(), [[1, 10], [8, 80], [3, 30]])
            assert sequence["T"].lengths().tolist() == [1, 2]
        else:
            assert pooled["T"].shape == sequence["T"].values().shape == (0, 2)
        total(pooled).backward()
        total(sequence).backward()


@on_ranks(2)
def test_empty_bags_beside_another_integer_type(rank):
    for plan in every_plan():
        bags = batch(T=[[5], [5, 5]]) if rank else batch(T=[[], []], dtype=torch.int32)
        result = shard(collection(T=T), *plan)(bags)
        assert_equal(result["T"], [[6, 60], [12, 120]] if rank else [[0, 0], [0, 0]])


@on_ranks(2)
def test_an_empty_float_tensor_is_a_batch_without_ids(rank):
    bags = KeyedJaggedTensor(["T"], torch.tensor([]), lengths=torch.tensor([0]))
    assert_equal(shard(collection(T=T), "row_wise")(bags)["T"], [[0, 0]])


@on_ranks(3)
def test_batch_sizes_may_differ(rank):
    for plan in every_plan():
        bags = batch(T=[[[0]], [[1], [2], [7]], [[4], []]][rank])
        result = shard(collection(T=T), *plan)(bags)
        assert_equal(result["T"][:, 0], [[1], [2, 3, 8], [5, 0]][rank])


@on_ranks(3)
def test_ranks_may_hold_nothing(rank):
    model = shard(collection(T=T), planner.table_wise(2))
    optimizer = SGD(model.parameters(), lr=1)
    result = model(batch(T=[[1]]))
    assert_equal(result["T"], [[2, 20]])
    total(result).backward()
    optimizer.step()
    assert dict(model.named_parameters())["embedding_bags.T.weight"].shape == (8 * (rank == 2), 2)
    assert_equal(tables(model)["T"][1], [1, 19])


@on_ranks(4)
@pytest.mark.parametrize(("rows", "held"), [(5, [2, 2, 1, 0]), (1, [1, 0, 0, 0])])
def test_rows_need_not_divide_by_the_ranks(rank, rows, held):
    model = shard(collection(T=T[:rows]), "row_wise")
    assert len(next(model.parameters())) == held[rank]
    assert_equal(model(batch(T=[[0, rows - 1]]))["T"][0], T[0] + T[rows - 1])
    other = shard(collection(T=torch.zeros(rows, 2)), "column_wise")
    other.load_state_dict(full_state_dict(model))
    assert_equal(tables(other)["T"], T[:rows])


@pytest.mark.slow_after_first
@on_ranks(2)
@pytest.mark.parametrize("counts", [(3, 1), (0, 2), (0, 0)])
def test_padding_lets_ranks_with_fewer_batches_finish(rank, counts):
    for plan in every_plan():
        model = shard(collection(T=T), *plan)
        optimizer, seen = SGD(model.parameters(), lr=0), []
        for bags in pad_batches([batch(T=[[7]])] * counts[rank]):
            result = model(bags)
            total(result).backward()
            optimizer.step()
            seen += outputs(result)["T"].tolist()
        assert seen == [[8, 80]] * counts[rank]


Pair = namedtuple("Pair", "features labels")


@dataclass(frozen=True)
class Sample:
    pair: Pair
    extras: dict


@on_ranks(2)
def test_a_padding_batch_has_the_structure_of_a_real_one(rank):
    sample = Sample(Pair(batch([0.5], T=[[7]]), torch.ones(1, 3)), {"ids": [torch.ones(1)], "n": 2})
    (got,) = pad_batches([sample] * rank)
    assert got.pair.features.keys() == ["T"]
    assert got.pair.features.stride() == len(got.pair.features.weights()) == rank
    assert got.pair.labels.shape == (rank, 3)
    assert (len(got.extras["ids"][0]), got.extras["n"]) == (rank, 2)


@on_ranks(2)
def test_the_padding_batch_can_be_given(rank):
    assert list(pad_batches([object] * (1 + rank), empty=int)) == [object, [int, object][rank]]


@on_ranks(2)
@pytest.mark.parametrize("counts", [(2, 1), (1, 0)])
def test_a_batch_that_cannot_be_emptied_raises_on_every_rank(rank, counts):
    with pytest.raises(TypeError, match=r"cannot make an empty set.*empty="):
        list(pad_batches([{1}] * counts[rank]))


@on_ranks(2)
def test_a_loader_that_fails_raises_on_every_rank(rank):
    def load():
        yield torch.ones(1)
        if rank == 1:
            raise OSError("the disk is gone")
        yield torch.ones(1)

    with pytest.raises((OSError, RuntimeError), match=["rank 1 failed", "disk is gone"][rank]):
        list(pad_batches(load()))


def test_one_process_needs_no_padding():
    assert list(pad_batches(iter("ab"))) == ["a", "b"]


@on_ranks(2)
def test_an_empty_batch_keeps_its_strides_and_inverse_indices(rank):
    options = {
        "stride_per_key_per_rank": [[1]],
        "inverse_indices": (["T"], torch.zeros(1, 3).long()),
    }
    given = KeyedJaggedTensor(["T"], torch.tensor([2]), lengths=torch.tensor([1]), **options)
    model = shard(collection(T=T), "row_wise")
    (features,) = pad_batches([given] * rank)
    assert features.stride_per_key_per_rank() == [[rank]]
    assert features.inverse_indices()[1].shape == (1, 3 * rank)
    assert_equal(model(features)["T"], T[2].expand(3 * rank, 2))
