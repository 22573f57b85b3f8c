"""The containers' accessors."""

import pytest
import torch
from torch import tensor

from sharding import InputError, JaggedTensor, KeyedJaggedTensor, KeyedTensor
from tests.support.models import T, assert_equal, batch, collection


def test_lengths_and_offsets_describe_the_same_batch():
    values = tensor([1, 2, 3, 4])
    for features in (
        KeyedJaggedTensor.from_lengths_sync(["a", "b"], values, tensor([2, 0, 1, 1])),
        KeyedJaggedTensor.from_offsets_sync(["a", "b"], values, tensor([0, 2, 2, 3, 4])),
    ):
        assert features.lengths().tolist() == [2, 0, 1, 1]
        assert features.offsets().tolist() == [0, 2, 2, 3, 4]
        assert (features.stride(), features.offset_per_key()) == (2, [0, 2, 4])
        assert [bag.tolist() for bag in features["a"].to_dense()] == [[1, 2], []]
        assert features.to("cpu").to_dict()["b"].values().tolist() == [3, 4]


def test_padding_cuts_long_lists_and_carries_gradients():
    values = tensor([[1.0], [2], [3], [4]], requires_grad=True)
    jagged = JaggedTensor(values, lengths=tensor([3, 0, 1]))
    assert jagged.to_padded_dense().shape == (3, 3, 1)
    padded = jagged.to_padded_dense(2, padding_value=-1)
    assert_equal(padded[..., 0], [[1, 2], [-1, -1], [4, -1]])
    padded.sum().backward()
    assert_equal(values.grad[:, 0], [1, 1, 0, 1])


def test_a_keyed_tensor_slices_by_name():
    keyed = KeyedTensor(["a", "b"], [1, 2], torch.arange(6.0).view(2, 3))
    assert_equal(keyed["b"], [[1, 2], [4, 5]])
    assert_equal(keyed.to_dict()["a"], [[0], [3]])


def test_mistakes_are_named():
    with pytest.raises(KeyError, match="did you mean 'item'"):
        batch(item=[[1]])["items"]
    with pytest.raises(ValueError, match="has no weights"):
        batch(item=[[1]]).weights()
    with pytest.raises(ValueError, match="needs lengths or offsets"):
        JaggedTensor(tensor([1]))


def test_offsets_must_begin_at_zero():
    features = KeyedJaggedTensor(["T"], torch.tensor([0, 1, 2]), offsets=torch.tensor([1, 2, 4]))
    with pytest.raises(InputError, match="begin at 1, not at 0"):
        collection(T=T)(features)
