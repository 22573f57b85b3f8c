"""A batch with shared bags gives the results, and the updates, of the same batch written out."""

import copy
from itertools import accumulate

import pytest
import torch
import torch.distributed as dist
from torch import nn, tensor
from torch.export import Dim, ShapesCollection
from torch.testing import assert_close

from quant import quantize_inference_model, shard_quant_model
from sharding import (
    EmbeddingBagConfig,
    EmbeddingConfig,
    InputError,
    KeyedJaggedTensor,
    PoolingType,
    jt_is_equal,
    optim,
)
from tests.support import peer
from tests.support.launches import interpreted
from tests.support.models import (
    LAYOUTS,
    T,
    U,
    assert_equal,
    batch,
    cached,
    collection,
    kernels,
    outputs,
    plan_for,
    shard,
    tables,
    total,
    trainer,
)
from tests.support.options import crossed, slow
from tests.support.parity import build_collection, rounding
from tests.support.plain import PlainTables
from tests.support.ranks import on_ranks

KINDS = ["sum", "mean", "weighted", "sequence"]
KEYS = ["item", "unused", "user", "tag"]


def configs_of(kind):
    """Neighbouring lookups of one dim and of two, a feature of two tables, and a padding id."""
    make = EmbeddingConfig if kind == "sequence" else EmbeddingBagConfig
    options = {"pooling": PoolingType.MEAN} if kind == "mean" else {}
    return [
        make(11, 4, "a", feature_names=["user", "item"], **options),
        make(9, 4, "b", feature_names=["tag"], padding_idx=2, **options),
        make(9, 3, "c", feature_names=["user"], **options),
    ]


def shared_batch(strides, samples, seed=0):
    """Return a batch with so many bags for each of `KEYS`. Some bags may be no sample's."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(5, (sum(strides),), generator=generator)
    values = torch.randint(9, (int(lengths.sum()),), generator=generator)
    weights = torch.randint(-4, 5, values.shape, generator=generator) / 2
    indices = [torch.randint(max(n, 1), (samples,), generator=generator) for n in strides]
    inverse = KEYS[::-1], torch.stack(indices[::-1]).to([torch.int64, torch.int32][seed % 2])
    by_key = [[each] for each in strides]
    return KeyedJaggedTensor(
        KEYS, values, weights, lengths, stride_per_key_per_rank=by_key, inverse_indices=inverse
    )


def written_out(features):
    """Return the ordinary batch of the same samples. Its weights depend on those of `features`."""
    offsets, (names, indices) = features.offsets().tolist(), features.inverse_indices()
    firsts = dict(
        zip(features.keys(), accumulate(features.stride_per_key(), initial=0), strict=False)
    )
    keys = [key for key in features.keys() if key != "unused"]  # noqa: SIM118
    bags = [firsts[key] + index for key in keys for index in indices[names.index(key)].tolist()]
    entries = tensor([n for bag in bags for n in range(offsets[bag], offsets[bag + 1])]).long()
    parts = features.values()[entries], features.weights()[entries], features.lengths()[bags]
    return KeyedJaggedTensor(keys, *parts)


def loss_of(results, seed):
    """Multiples of every bag length and world size keep all gradients exact."""
    generator = torch.Generator().manual_seed(seed)
    factors = (torch.randint(-3, 4, v.shape, generator=generator) * 36.0 for v in results.values())
    return sum((v * factor).sum() for v, factor in zip(results.values(), factors, strict=True))


def train_beside_plain(kind, model, optimizer, plain, steps):
    rank = dist.get_rank() if dist.is_initialized() else 0
    for batches in steps:
        own, theirs = batches[rank], copy.deepcopy(batches)
        # Only some ranks' weights need a gradient, so that their calls take different routes.
        weights_train = kind == "weighted" and rank != 1
        for each in (own, theirs[rank]):
            each.weights().requires_grad_(weights_train).grad = torch.zeros_like(each.weights())
        results = outputs(model(own))
        loss_of(results, rank).backward()
        expected = [plain(written_out(b) if b.variable_stride_per_key() else b) for b in theirs]
        sum(loss_of(each, n) / len(batches) for n, each in enumerate(expected)).backward()
        error = rounding(plain.weights.values())
        assert_close(results, expected[rank], rtol=0, atol=0 if kind == "sequence" else error)
        if weights_train:
            gradient = theirs[rank].weights().grad * len(batches)
            assert_close(
                own.weights().grad, gradient, rtol=0, atol=rounding([*gradient, torch.ones(())])
            )
        plain.step()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
        found = tables(model)
        assert_close(found, plain.weights, rtol=0, atol=rounding(plain.weights.values()))
        for name, weight in plain.weights.items():
            weight.data.copy_(found[name])


def two_steps(ranks):
    """Ranks differ in their sizes, one has no samples, and one has an ordinary batch."""
    first = [shared_batch([5, 7, 2, 1], 5), shared_batch([2, 0, 1, 3], 6, 1)]
    first.append(written_out(shared_batch([2, 2, 2, 2], 3, 2)))
    second = [shared_batch([3, 3, 3, 3], 2, 3), shared_batch([0, 0, 0, 0], 0)]
    second.append(shared_batch([2, 1, 0, 2], 0, 4))
    return first[:ranks], second[:ranks]


@pytest.mark.parametrize("kind", KINDS)
def test_an_unsharded_collection_trains(kind):
    model = build_collection(configs_of(kind), kind == "weighted")
    plain = PlainTables(model._configs, tables(model), kind == "weighted", lr=0.5)
    steps = [[each] for step in two_steps(3) for each in step]
    train_beside_plain(kind, model, optim.SGD(model.parameters(), lr=0.5), plain, steps)


@on_ranks(3)
@crossed(
    together=1, layout=[*LAYOUTS, "cached"], kind=KINDS, route=["rows", "bags"], fused=[False, True]
)
def test_a_sharded_collection_trains(rank, layout, kind, route, fused):
    source = build_collection(configs_of(kind), kind == "weighted")
    plain = PlainTables(source._configs, tables(source), kind == "weighted", lr=0.5)
    layout = cached("row_wise", 0.5, route) if layout == "cached" else layout
    model, optimizer = trainer(source, (layout, route), optim.SGD, fused, lr=0.5)
    train_beside_plain(kind, model, optimizer, plain, two_steps(3))


def two_keys(indices=((0, 0, 1), (2, 1, 0)), keys="TU", strides=((2,), (3,)), **options):
    """`T` has the bags [1, 2] and [3], and `U` has [4], [] and [5]."""
    inverse = None if indices is None else (list(keys), torch.as_tensor(indices))
    parts = ["T", "U"], torch.arange(1, 6), None, tensor([2, 1, 1, 0, 1])
    kind = options.pop("kind", KeyedJaggedTensor)
    by_key = [list(each) for each in strides]
    return kind(*parts, stride_per_key_per_rank=by_key, inverse_indices=inverse, **options)


POOLED = {
    "T": torch.stack([T[1] + T[2], T[1] + T[2], T[3]]),
    "U": U[[5, 0, 4]] * tensor([[1], [0], [1]]),
}
ROWS = {"T": T[[1, 2, 1, 2, 3]], "U": U[[5, 4]]}
BAD = [
    (two_keys([[0, 2, 1], [2, 1, 0]]), r"'T' has inverse index 2 in sample 1, outside \[0, 2\)"),
    (two_keys([[0, 0, 1], [2, 1, -1]]), r"'U' has inverse index -1 in sample 2, outside \[0, 3\)"),
    (two_keys(strides=[[0], [5]]), r"'T' has inverse index 0 in sample 0, outside \[0, 0\)"),
    (two_keys(strides=[[2], [2]]), r"\{'T': 2, 'U': 2\} add up to 4, but there are 5 lengths"),
    (two_keys(strides=[[-1], [6]]), "'T' has stride -1; strides must be from 0 to 5"),
    (two_keys(strides=[[5]]), "has 1 entries, but there are 2 keys"),
    (two_keys(keys="TV"), r"inverse_indices lacks feature 'U'; its keys are \['T', 'V'\]"),
    (two_keys(keys="TT"), "inverse_indices has key 'T' more than once"),
    (two_keys([[0, 1]]), r"shape \[2, batch size\]; got torch.int64 of shape \[1, 2\]"),
    (two_keys([[0.0], [1.0]]), r"got torch.float32 of shape \[2, 1\]"),
]


@on_ranks(2)
@pytest.mark.parametrize("pooled", [True, False])
def test_one_ranks_bad_input_raises_on_all_and_the_next_call_works(rank, pooled):
    whole = collection(pooled, T=T, U=U)
    model = shard(copy.deepcopy(whole), "row_wise")
    unequal = two_keys(None), r"the batch sizes \{'T': 2, 'U': 3\}, but pooled results need one"
    for bad, message in BAD + [unequal] * pooled:
        with pytest.raises(InputError, match=f"rank 1: .*{message}"):
            model(bad if rank else two_keys())
        with pytest.raises(InputError, match=message):
            whole(bad)
        assert_equal(outputs(model(two_keys())), POOLED if pooled else ROWS)


@on_ranks(2)
def test_without_inverse_indices_each_feature_keeps_its_own_batch_size(rank):
    features, rows = two_keys(None), collection(False, T=T, U=U)
    for form in (lambda each: each, lambda each: shard(each, "row_wise")):
        results = form(copy.deepcopy(rows))(features)
        assert [each.lengths().tolist() for each in results.values()] == [[2, 1], [1, 0, 1]]
        assert_equal(outputs(results), {"T": T[1:4], "U": U[4:6]})
        assert_equal(form(collection(T=T))(features)["T"], POOLED["T"][1:])


def test_a_bag_that_no_sample_reads_is_updated_with_a_zero_gradient():
    for model in (collection(T=T), shard(collection(T=T), "table_wise")):
        total(model(two_keys([[1], [0]]))).backward()
        gradient = next(model.parameters()).grad.coalesce()
        assert (gradient.indices().tolist(), gradient.values()[:, 0].tolist()) == (
            [[1, 2, 3]],
            [0, 0, 1],
        )


def test_stages_that_are_run_by_hand_train_and_keep_the_indices_that_they_were_given():
    model, features = shard(collection(T=T, U=U), "table_wise").module, two_keys()
    pending = model.output_dist(model.lookup(model.input_dist(features).wait()))
    features.inverse_indices()[1].zero_()
    with torch.no_grad():
        result = pending.wait()
    assert_equal(outputs(result), POOLED)
    total(result).backward()
    assert next(model.parameters()).grad.to_dense()[:4, 0].tolist() == [0, 2, 2, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_quantized_and_served_collections(kind):
    model = build_collection(configs_of(kind), kind == "weighted")
    model = quantize_inference_model(model, quantization_dtype="int4", output_dtype=torch.float16)
    plan = plan_for(model, "row_wise", ranks=2)
    served, _ = shard_quant_model(copy.deepcopy(model), sharding_plan=plan)
    features = shared_batch([5, 7, 2, 1], 5)
    for each in (model, served):
        with torch.autocast("cpu", torch.bfloat16):
            assert_equal(outputs(each(features)), outputs(each(written_out(features))))


@interpreted
@pytest.mark.slow
@on_ranks()
@pytest.mark.parametrize(("world_size", "pooled"), [(2, True), (1, False)])
def test_the_triton_kernels_refuse_a_bad_index_at_once_and_train(rank, pooled):
    source = collection(pooled, T=T, U=U)
    optim.apply_optimizer_in_backward(optim.SGD, source.parameters(), {"lr": 1})
    with kernels("triton"):
        model = shard(source, "table_wise", deferred_errors=not pooled)
        with pytest.raises(InputError, match=f"rank 0: feature {BAD[0][1]}"):
            model(two_keys([[0, 2 * (rank == 0), 1], [2, 1, 0]], length_per_key=[3, 2]))
        results = model(two_keys(length_per_key=[3, 2]))
        assert_equal(outputs(results), POOLED if pooled else ROWS)
        total(results).backward()
    assert (T - tables(model)["T"])[:5, 0].tolist() == [0, 2, 2, 1, 0]


def test_a_cuda_graph_cannot_capture_it(monkeypatch):
    monkeypatch.setattr("sharding.stages.variable_batch.is_capturing", lambda _: True)
    with pytest.raises(RuntimeError, match=r"cannot capture a call with .* inverse_indices"):
        shard(collection(T=T), "table_wise")(two_keys())


@peer.needs_torchrec
@on_ranks(2)
@pytest.mark.parametrize("pooled", [True, False])
def test_torchrecs_sharded_collections_give_the_same_for_its_own_batch(rank, pooled):
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import sharding_plan
    from torchrec.distributed.types import ShardingPlan

    name = "EmbeddingBag" if pooled else "Embedding"
    configs = [getattr(torchrec, f"{name}Config")(8, 4, key) for key in "TU"]
    options = {} if pooled else {"need_indices": True}
    source = nn.Sequential(getattr(torchrec, f"{name}Collection")(configs, **options))
    ours, ranks = shard(copy.deepcopy(source), "row_wise"), dist.get_world_size()
    # This selects TorchRec's fused kernel. On CPU its other one gives wrong rows for sequences.
    _apply_optimizer_in_backward(torch.optim.SGD, source.parameters(), {"lr": 1})
    layouts = {"T": sharding_plan.table_wise(0), "U": sharding_plan.table_wise(ranks - 1)}
    plan = sharding_plan.construct_module_sharding_plan(
        source[0], layouts, None, ranks, ranks, "cpu"
    )
    theirs = peer.under_torchrec(source, ShardingPlan({"0": plan}))
    features = two_keys([[rank, 0, 1], [2, rank, 0]], kind=torchrec.KeyedJaggedTensor)
    with torch.no_grad():
        found, expected = ours(features), theirs(features).wait()
    for key in "TU":
        if pooled:
            assert_close(found[key], expected[key])
        else:
            assert jt_is_equal(found[key], expected[key])


class OneUser(nn.Module):
    """Scores any number of candidates for one user, and takes only tensors."""

    def __init__(self):
        super().__init__()
        self.bags = collection(T=T, U=U)

    def forward(self, ids, lengths, indices):
        strides = [[1], [indices.shape[1]]]
        options = {"stride_per_key_per_rank": strides, "inverse_indices": (["T", "U"], indices)}
        return self.bags(KeyedJaggedTensor(["T", "U"], ids, lengths=lengths, **options)).values()


def candidates(count):
    indices = torch.stack([torch.zeros(count).long(), torch.arange(count)])
    return torch.arange(count + 2), tensor([2] + [1] * count), indices


@pytest.mark.parametrize("how", ["fx", *slow("compile", "export", "strict export")])
def test_a_traced_model_that_builds_the_batch_takes_other_sizes(how):
    model = OneUser()
    if how == "fx":
        traced = torch.fx.symbolic_trace(model)
    elif how == "compile":
        traced = torch.compile(model, backend="aot_eager")
    else:
        shapes = {0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}, {1: Dim.DYNAMIC}
        options = {"dynamic_shapes": shapes, "strict": how != "export"}
        traced = torch.export.export(model, candidates(4), **options).module()
    for count in (3, 5):
        expected = torch.cat([(T[0] + T[1]).expand(count, 2), U[2 : count + 2]], dim=1)
        assert_equal(traced(*candidates(count)), expected)


@pytest.mark.slow
@crossed(kind=["mean", "sequence"], has_inverse=[True, False], strict=[False, True])
def test_a_program_that_takes_the_batch_takes_other_strides_and_checks_them(
    kind, has_inverse, strict
):
    def given(strides, samples):
        features = shared_batch(strides if has_inverse else [samples, 1, samples, samples], samples)
        parts = KEYS, features.values(), None, features.lengths(), None, None
        inverse = features.inverse_indices() if has_inverse else None
        return KeyedJaggedTensor(
            *parts, features.stride_per_key_per_rank(), inverse_indices=inverse
        )

    model = quantize_inference_model(build_collection(configs_of(kind), False))
    example, shapes = given([5, 7, 2, 1], 6), ShapesCollection()
    shapes[example.values()] = shapes[example.lengths()] = (Dim.DYNAMIC,)
    if has_inverse:
        shapes[example.inverse_indices()[1]] = {1: Dim.DYNAMIC}
    program = torch.export.export(model, (example,), dynamic_shapes=shapes, strict=strict).module()
    for features in (given([1, 0, 1, 1], 2), given([3, 2, 9, 4], 11)):
        assert_equal(outputs(program(features)), outputs(model(features)))
    if has_inverse:
        features.inverse_indices()[1][0, 0] = 4
        with pytest.raises(RuntimeError, match="an inverse index is outside its key's bags"):
            program(features)


def test_inverse_indices_alone_expand_an_ordinary_batch():
    given = batch(T=[[1, 2], [3]])
    parts = given.keys(), given.values(), given.lengths()
    features = KeyedJaggedTensor.from_lengths_sync(
        *parts, None, None, None, (["T"], tensor([[0, 0, 1]]))
    )
    assert_equal(collection(T=T)(features)["T"], POOLED["T"])
