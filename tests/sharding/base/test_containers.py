"""The containers' accessors."""

import copy
import io

import pytest
import torch
from torch import tensor
from torch.utils._pytree import tree_map

from sharding import (
    InputError,
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
    jt_is_equal,
    kjt_is_equal,
)
from tests.support.models import T, assert_equal, batch, collection

NO_IDS = (tensor([]), tensor([], dtype=torch.int64))
# The batch size that each has with two keys, and its arguments.
EMPTY_BATCHES = [
    (size, {"values": nothing, name: nothing.new_zeros(count)})
    for nothing in NO_IDS
    for size, name, count in [
        (0, "lengths", 0),
        (0, "offsets", 0),
        (0, "offsets", 1),
        (2, "lengths", 4),
        (2, "offsets", 5),
    ]
]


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


def shared_user(**changes):
    """Three samples, which share one bag of `user`."""
    fields = {"lengths": tensor([2, 1, 0, 1]), "stride_per_key_per_rank": [[1], [3]]}
    fields["inverse_indices"] = ["item", "user"], tensor([[0, 1, 2], [0, 0, 0]])
    return KeyedJaggedTensor(["user", "item"], tensor([5, 6, 7, 8]), **fields | changes)


def test_strides_and_inverse_indices_survive_every_way_of_copying():
    given, file = shared_user(), io.BytesIO()
    torch.save(given, file)
    for features in (
        torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        copy.deepcopy(given),
        tree_map(torch.clone, given),
        given.to("cpu"),
        given.flatten_lengths(),
        given.permute([1, 0]).permute([1, 0]),
        KeyedJaggedTensor.concat(given.split([1, 0, 1])),
        KeyedJaggedTensor.empty_like(given, "cpu").copy_(given),
        shared_user(stride_per_key_per_rank=None, stride_per_key=[1, 3]),
        shared_user(stride_per_key_per_rank=tensor([[1, 0], [2, 1]])),
    ):
        assert kjt_is_equal(features, given)
        assert (features.stride(), features.stride_per_key()) == (3, [1, 3])
    user = given.split([1])[0].inverse_indices()
    assert (user[0], user[1].tolist()) == (["user"], [[0, 0, 0]])


def test_moving_a_batch_leaves_its_strides_where_the_host_can_read_them():
    moved = shared_user().to("meta")
    assert moved.inverse_indices()[1].is_meta
    assert moved.stride_per_key() == [1, 3]


def test_batches_are_equal_only_if_all_that_they_say_is():
    given, large = shared_user(), 2**40
    other_samples = ["item", "user"], tensor([[0, 2, 1], [0, 0, 0]])
    for other in (
        shared_user(inverse_indices=other_samples),
        shared_user(stride_per_key_per_rank=[[2], [2]]),
        shared_user(weights=torch.ones(4)),
        shared_user(lengths=tensor([2, 0, 1, 1])),
        given.permute([1, 0]),
        given["user"],
    ):
        assert not kjt_is_equal(given, other)
    assert not kjt_is_equal(batch(a=[[large]]), batch(a=[[large + 1]]))
    assert jt_is_equal(given["user"], JaggedTensor(tensor([5, 6]), offsets=tensor([0, 2])))
    assert not jt_is_equal(given["user"], given["item"])
    assert not jt_is_equal(given, given)


def test_a_copy_takes_the_sources_keys_and_changes_nothing_if_a_shape_differs():
    target = batch(a=[[1, 2]], b=[[3]])
    assert kjt_is_equal(target.copy_(batch(b=[[4]], a=[[5, 6]])), batch(b=[[4]], a=[[5, 6]]))
    for source, message in [
        (batch(a=[[1]], b=[[]]), r"the values are \[3\] here and \[1\]"),
        (batch([1, 1, 1], a=[[1, 2]], b=[[3]]), r"the weights are None here and \[3\]"),
    ]:
        with pytest.raises(InputError, match=message):
            target.copy_(source)
    assert target.values().tolist() == [4, 5, 6]


def test_a_cleared_batch_is_refused_and_its_parts_stay_valid():
    features = batch(T=[[1, 2], [3]])
    part = features["T"]
    assert features.clear_storage() == 40
    assert (features.size_in_bytes(), part.values().tolist()) == (0, [1, 2, 3])
    with pytest.raises(InputError, match="has 0 lengths"):
        collection(T=T)(features)


def test_a_batch_whose_lengths_do_not_fit_can_still_be_printed():
    assert "tensor([2, 1, 0])" in str(shared_user(lengths=tensor([2, 1, 0])))
    assert "meta" in str(batch(a=[[1]]).to("meta"))


def test_batches_that_cannot_be_built_or_joined_are_input_errors():
    one, two, weighted = batch(a=[[1]]), batch(b=[[1], [2]]), batch([1], c=[[1]])
    for build in (
        lambda: KeyedJaggedTensor(["a"], tensor([1])),
        lambda: KeyedJaggedTensor.concat([one, two]),
        lambda: KeyedJaggedTensor.concat([one, weighted]),
        lambda: KeyedJaggedTensor.concat([shared_user(), batch(c=[[1]] * 3)]),
        lambda: KeyedJaggedTensor.concat([shared_user(), shared_user(inverse_indices=None)]),
        lambda: shared_user(stride_per_key_per_rank=[1, 3]),
        lambda: shared_user(stride_per_key_per_rank=[[1], [2, 1]]),
        lambda: shared_user(inverse_indices=torch.zeros(2, 3)),
    ):
        with pytest.raises(InputError):
            build()


@pytest.mark.parametrize(("size", "fields"), EMPTY_BATCHES)
def test_every_method_takes_every_spelling_of_an_empty_batch(size, fields):
    given = KeyedJaggedTensor(["a", "b"], weights=tensor([]), **fields)
    for features in (
        given,
        given.to("cpu"),
        given.permute([1, 0]),
        KeyedJaggedTensor.concat(given.split([1, 0, 1])),
        KeyedJaggedTensor.from_jt_dict(given.to_dict()),
    ):
        assert (features.stride(), features.offset_per_key()) == (size, [0, 0, 0])
        assert features.lengths().dtype == features.offsets().dtype == torch.int64
        assert features["a"].lengths().tolist() == [0] * size
    for jagged, lists in (
        (given["b"], size),
        (JaggedTensor(weights=tensor([]), **fields), 2 * size),
    ):
        assert [each.tolist() for each in jagged.to_dense()] == [[]] * lists
        assert len(jagged.to_dense_weights()) == lists
        assert jagged.to_padded_dense().shape == (lists, 0)
        assert jagged.to_padded_dense_weights(2, 7).tolist() == [[7, 7]] * lists
        assert JaggedTensor.from_dense(jagged.to_dense()).lengths().tolist() == [0] * lists


@pytest.mark.parametrize("fields", [fields for size, fields in EMPTY_BATCHES if not size])
def test_a_batch_may_have_no_keys(fields):
    given = KeyedJaggedTensor([], **fields)
    for features in (given, given.permute([]), *given.split([0]), given.concat([given, given])):
        assert (features.stride(), features.to_dict(), features.offset_per_key()) == (0, {}, [0])
    joined = KeyedJaggedTensor.concat([given, batch([2], a=[[3]])])
    assert (joined.keys(), joined.stride(), joined.weights().tolist()) == (["a"], 1, [2])


def test_an_empty_float_part_neither_rounds_the_others_ids_nor_needs_weights():
    large, nothing = 2**40 + 1, KeyedJaggedTensor(["b"], tensor([]), lengths=tensor([0]))
    ids = batch([2], a=[[large]])
    for joined in (
        KeyedJaggedTensor.concat([ids, nothing]),
        KeyedJaggedTensor.from_jt_dict(nothing.to_dict() | ids.to_dict()),
        JaggedTensor.from_dense([tensor([]), tensor([large])], [tensor([]), tensor([2.0])]),
    ):
        assert_equal(joined.values(), tensor([large]))
        assert joined.weights().tolist() == [2]


def test_a_keyed_tensor_may_have_no_keys_and_a_group_may_be_empty():
    assert KeyedTensor.from_tensor_list([], []).to_dict() == {}
    assert KeyedTensor([], [], tensor([])).to_dict() == {}
    groups = KeyedTensor.regroup([KeyedTensor(["a"], [2], torch.ones(3, 2))], [[], ["a"]])
    assert [each.shape for each in groups] == [(3, 0), (3, 2)]


def test_lists_may_start_after_the_first_value_and_end_before_the_last():
    jagged = JaggedTensor(torch.arange(6), torch.arange(6.0), offsets=torch.tensor([1, 3, 4]))
    assert [each.tolist() for each in jagged.to_dense()] == [[1, 2], [3]]
    assert [each.tolist() for each in jagged.to_dense_weights()] == [[1, 2], [3]]


def test_equal_batch_sizes_can_be_kept_as_one_for_each_key():
    parts = batch(a=[[1], [2, 3]], b=[[], [4]]).to_dict()
    assert not KeyedJaggedTensor.from_jt_dict(parts).variable_stride_per_key()
    forced = KeyedJaggedTensor.from_jt_dict(parts, force_variable_stride=True)
    assert forced.stride_per_key_per_rank() == [[2], [2]]
