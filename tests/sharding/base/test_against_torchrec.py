"""The containers' everyday methods give what TorchRec's do."""

import inspect
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import quant
import sharding
from tests.support import peer
from tests.support.peer import needs_torchrec
from tests.support.ranks import on_ranks

pytestmark = needs_torchrec
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
# All that TorchRec's classes and `torchrec.sparse.jagged_tensor` have and ours lack.
LEFT_OUT = {
    "ComputeJTDictToKJT",
    "ComputeKJTToJTDict",
    "JaggedTensorMeta",
    "QuantEmbeddingBagCollection.copy",
    "QuantEmbeddingCollection.copy",
    "flatten_kjt_list",
    "permute_multi_embedding",
    "regroup_kts",
    "unflatten_kjt_list",
}


def test_we_have_torchrecs_public_names_and_their_arguments():
    import torchrec
    from torchrec.quant import embedding_modules as quantized
    from torchrec.sparse import jagged_tensor

    names = ["JaggedTensor", "KeyedJaggedTensor", "KeyedTensor", "EmbeddingConfig"]
    names += ["EmbeddingBagConfig", "EmbeddingCollection", "EmbeddingBagCollection"]
    pairs = [(getattr(torchrec, name), getattr(sharding, name)) for name in names]
    pairs += [(getattr(quantized, n), getattr(quant, f"Quant{n}")) for n in names[-2:]]
    lacking = {
        name
        for name, value in vars(jagged_tensor).items()
        if getattr(value, "__module__", "") == jagged_tensor.__name__
        and name[0] != "_"
        and name not in sharding.__all__
    }
    for theirs, ours in pairs:
        for name in [each for each in dir(theirs) if each[0] != "_"] + ["__init__"]:
            member = getattr(theirs, name)
            if not hasattr(ours, name):
                lacking.add(f"{ours.__name__}.{name}")
            elif inspect.isroutine(member) and member is not getattr(torch.nn.Module, name, None):
                wanted, own = (
                    list(inspect.signature(each).parameters)
                    for each in (member, getattr(ours, name))
                )
                if name == "__init__" and ours.__module__.startswith("quant"):
                    # Its signature does not list the arguments that it ignores or refuses.
                    wanted = wanted[: len(own)]
                # A config's later fields are taken only by keyword.
                is_taken = set(wanted) <= set(own) if "Config" in ours.__name__ else None
                if not (is_taken or own[: len(wanted)] == wanted):
                    lacking.add(f"{ours.__name__}.{name}({', '.join(wanted)})")
    assert lacking == LEFT_OUT


@st.composite
def batches(draw):
    keys, size = list("abcd")[: draw(st.integers(1, 4))], draw(st.integers(1, 3))
    strides, shape = [size] * len(keys), {}
    if draw(st.booleans()):
        by_rank = [[draw(st.integers(1, 2)), draw(st.integers(0, 1))] for _ in keys]
        strides, shape = list(map(sum, by_rank)), {"stride_per_key_per_rank": by_rank}
    if draw(st.booleans()):
        indices = [[draw(st.integers(0, n - 1)) for _ in range(size)] for n in strides]
        shape["inverse_indices"] = keys, torch.tensor(indices)
    dtype, count = draw(st.sampled_from([torch.int32, torch.int64])), sum(strides)
    lengths = torch.tensor(
        draw(st.lists(st.integers(0, 3), min_size=count, max_size=count)), dtype=dtype
    )
    values = torch.arange(int(lengths.sum()), dtype=dtype)
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=dtype)])
    bounds = {"lengths": lengths} if draw(st.booleans()) else {"offsets": offsets}
    return (
        {
            "keys": keys,
            "values": values,
            "weights": values / 2 if draw(st.booleans()) else None,
        }
        | bounds
        | shape
    )


def facts(value):
    if isinstance(value, list | dict):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return [(key, facts(each)) for key, each in pairs]
    if value is None or isinstance(value, torch.Tensor):
        return value if value is None else (value.dtype, value.tolist())
    keyed = [value.keys(), value.stride(), value.offset_per_key()] if hasattr(value, "keys") else []
    if keyed and value.keys():
        keyed += [value.stride_per_key(), value.stride_per_key_per_rank(), value.index_per_key()]
        keyed += [value.variable_stride_per_key(), value.lengths_offset_per_key(), str(value)]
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
        size, whole = kind(**batch).size_in_bytes(), kind(**batch).sync()
        inverse = whole.inverse_indices_or_none()
        # TorchRec does not count the inverse indices.
        size -= inverse[1].nbytes if inverse and library is sharding else 0
        sent = whole.dist_labels(), whole.dist_splits([first, count - first])
        return (
            size,
            sent,
            inverse and inverse[0],
            facts(
                [
                    whole.to_dict(),
                    whole.permute(order),
                    whole.split([first, count - first]),
                    kind.concat([whole, whole]),
                    kind.concat([whole.permute(order), whole.permute(order[::-1])]).values(),
                    whole.flatten_lengths(),
                    whole.dist_tensors(),
                    kind.empty_like(whole).values(),
                    kind.empty_like(whole, torch.device("cpu")).copy_(whole),
                    kind.empty(first > 0, values_dtype=torch.int16),
                    kind.from_jt_dict(whole.to_dict()),
                    whole.to(torch.device("cpu"), dtype=torch.float64),
                ]
            ),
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
        kind, lengths = library.JaggedTensor, whole.lengths()
        built = [kind.from_dense(lists, weights), kind.empty_like(whole), kind.empty(bool(length))]
        built += [kind.from_dense_lengths(padded[0], lengths.clamp(max=length or 3), padded[1])]
        built += [kind.empty_like(whole, torch.device("cpu")).copy_(whole)]
        return str(whole), built[0].size_in_bytes(), facts([lists, weights, padded, built])

    assert results(sharding) == results(torchrec)


def test_keyed_tensors():
    import torchrec

    parts, groups = [torch.randn(2, width) for width in (1, 3, 2)], [["c", "a"], ["b"]]
    results, texts = [], []
    for kind in (sharding.KeyedTensor, torchrec.KeyedTensor):
        both = [
            kind.from_tensor_list(["a", "b"], parts[:2]),
            kind.from_tensor_list(["c"], parts[2:]),
        ]
        results.append(kind.regroup_as_dict(both, groups, ["x", "y"]))
        cached = kind(["a"], [3], parts[1], 1, [0, 3], {"a": 0})
        texts.append([(str(k), k.size_in_bytes()) for k in (*both, cached, kind([], [], parts[0]))])
    assert_close(*results)
    assert texts[0] == texts[1]


@quick
@given(st.sampled_from(["equal", "by rank", "by key"]), st.sampled_from([1, 2]), st.data())
def test_a_batch_is_rebuilt_from_what_four_ranks_sent(sizes, stagger, data):
    import torchrec
    from torchrec.distributed.dist_data import _get_recat

    drawn = data.draw(st.lists(st.integers(1, 3), min_size=8, max_size=8))
    by_rank = {"equal": drawn[:1] * 4, "by rank": drawn[:4], "by key": None}[sizes]
    lengths = torch.randint(3, (sum(by_rank * 2 if by_rank else drawn),))
    values = torch.arange(int(lengths.sum()))
    tensors = [lengths, values, *[torch.tensor(drawn)] * (not by_rank), values / 2]
    recat = _get_recat(2, 4, stagger, peer.CPU, by_rank)
    ours, theirs = (
        each.KeyedJaggedTensor.dist_init(
            ["a", "b"], tensors, not by_rank, 4, recat, by_rank, stagger
        )
        for each in (sharding, torchrec)
    )
    assert facts(ours) == facts(theirs)


@on_ranks(2)
def test_torchrecs_sharded_model_takes_our_batch(rank):
    model = peer.under_torchrec(peer.dlrm(), peer.their_plan(peer.dlrm()))
    dense, theirs, _ = peer.clicks(rank)
    ours = sharding.KeyedJaggedTensor(theirs.keys(), theirs.values(), lengths=theirs.lengths())
    with torch.no_grad():
        assert_close(model(dense, ours), model(dense, theirs), rtol=0, atol=0)


def test_configs():
    import torchrec

    def results(library, **options):
        config = library.EmbeddingBagConfig(16, 2, "T", need_pos=True, input_dim=3, **options)
        (kept,) = sharding.EmbeddingBagCollection([config]).embedding_bag_configs()
        return [
            (c.get_weight_init_min(), c.get_weight_init_max(), c.need_pos, c.input_dim)
            for c in (config, kept)
        ]

    for options in ({}, {"weight_init_min": -2.0}, {"weight_init_max": 3.0}):
        assert results(sharding, **options) == results(torchrec, **options)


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
        (lambda: batch.permute([2]), "no key 2"),
        (lambda: batch.split([1, 2]), "2 keys cannot be split"),
        (batch.inverse_indices, "no inverse indices"),
    ]:
        with pytest.raises((ValueError, IndexError), match=message):
            call()
