"""The containers' everyday methods give what TorchRec's do."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import sharding
from tests.support.peer import needs_torchrec

pytestmark = needs_torchrec
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@st.composite
def batches(draw):
    keys, size = list("abcd")[: draw(st.integers(1, 4))], draw(st.integers(1, 3))
    dtype, count = draw(st.sampled_from([torch.int32, torch.int64])), len(keys) * size
    lengths = torch.tensor(
        draw(st.lists(st.integers(0, 3), min_size=count, max_size=count)), dtype=dtype
    )
    values = torch.arange(int(lengths.sum()), dtype=dtype)
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=dtype)])
    bounds = {"lengths": lengths} if draw(st.booleans()) else {"offsets": offsets}
    return {
        "keys": keys,
        "values": values,
        "weights": values / 2 if draw(st.booleans()) else None,
    } | bounds


def facts(value):
    if isinstance(value, list | dict):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return [(key, facts(each)) for key, each in pairs]
    if value is None or isinstance(value, torch.Tensor):
        return value if value is None else (value.dtype, value.tolist())
    keyed = [value.keys(), value.stride(), value.offset_per_key()] if hasattr(value, "keys") else []
    # Of a batch with no keys, TorchRec may give no offsets at all.
    lengths = [value.lengths().tolist(), value.offsets().tolist() or [0]]
    return keyed, lengths, facts([value.values(), value.weights_or_none()])


@quick
@given(batches(), st.data())
def test_keyed_jagged_tensors(batch, data):
    import torchrec

    count = len(batch["keys"])
    order = data.draw(st.lists(st.integers(0, count - 1), min_size=1, max_size=5))
    first = data.draw(st.integers(0, count))

    def results(library):
        kind = library.KeyedJaggedTensor
        whole = kind(**batch).sync()
        return facts(
            [
                whole.to_dict(),
                whole.permute(order),
                whole.split([first, count - first]),
                kind.concat([whole, whole.permute(order)]),
                kind.from_jt_dict(whole.to_dict()),
                whole.to(torch.device("cpu"), dtype=torch.float64),
            ]
        )

    assert results(sharding) == results(torchrec)


@quick
@given(batches(), st.none() | st.integers(1, 4))
def test_jagged_tensors(batch, length):
    import torchrec

    def results(library):
        whole = library.JaggedTensor(
            batch["values"].float(), batch["weights"], batch.get("lengths"), batch.get("offsets")
        )
        lists, weights = whole.to_dense(), whole.to_dense_weights()
        padded = [whole.to_padded_dense(length, -1.0), whole.to_padded_dense_weights(length, 9.0)]
        return facts([lists, weights, padded, library.JaggedTensor.from_dense(lists, weights)])

    assert results(sharding) == results(torchrec)


def test_keyed_tensors():
    import torchrec

    parts, groups = [torch.randn(2, width) for width in (1, 3, 2)], [["c", "a"], ["b"]]
    results = []
    for kind in (sharding.KeyedTensor, torchrec.KeyedTensor):
        both = [
            kind.from_tensor_list(["a", "b"], parts[:2]),
            kind.from_tensor_list(["c"], parts[2:]),
        ]
        results.append(kind.regroup_as_dict(both, groups, ["x", "y"]))
    assert_close(*results)


def test_pinning_reaches_every_tensor_and_batches_that_do_not_go_together_are_refused():
    kind, ones = sharding.KeyedJaggedTensor, torch.ones(2, dtype=torch.int64)
    batch = kind(["a", "b"], ones, ones.float(), ones, length_per_key=[1, 1])
    # Real pinning needs a GPU.
    with mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor + 1):
        pinned = batch.pin_memory()
    assert [each.tolist() for each in (pinned.values(), pinned.weights(), pinned.lengths())] == [
        [2, 2]
    ] * 3
    longer, unweighted = kind(["c"], ones, ones.float(), ones), kind(["c", "d"], ones, lengths=ones)
    for call, message in [
        (lambda: kind.concat([batch, longer]), r"one size.* got \[1, 2\]"),
        (lambda: kind.concat([batch, unweighted]), "only 1 of 2 have weights"),
        (lambda: kind.from_jt_dict({"a": batch["a"], "c": longer["c"]}), "one batch size"),
        (lambda: batch.permute([2]), "no key 2"),
        (lambda: batch.split([1, 2]), "2 keys cannot be split"),
        (
            lambda: kind.from_lengths_sync(["a"], ones, ones, inverse_indices=(["a"], ones)),
            "inverse_indices",
        ),
    ]:
        with pytest.raises((ValueError, IndexError), match=message):
            call()
