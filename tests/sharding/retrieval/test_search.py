"""`top_k` equals a full sort, bit for bit, wherever the rows lie."""

import math
import threading
from unittest import mock

import pytest
import torch
from torch import nn

from quant import quantize_inference_model, shard_quant_model
from quant.codec import decode, encode
from sharding import (
    DataType,
    DynamicIds,
    EmbeddingCollection,
    EmbeddingConfig,
    InputError,
    JaggedTensor,
    checkpoint,
    dynamic_rows,
    dynamic_statistics,
    find_caches,
    optim,
)
from sharding.retrieval import best_rows, top_k
from tests.support.dynamic import hard_ids, rows_of, sequences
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
    plan_for,
    shard,
    world_size,
)
from tests.support.options import crossed
from tests.support.ranks import on_ranks
from tests.support.retrieval import full_sort, jagged, small_blocks


def random_rows(rows=400, dim=7):
    """A third of them repeat others, so that their scores tie."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(rows, dim, generator=generator)
    values[::3] = values[torch.randint(9, (len(values[::3]),), generator=generator) * 3 + 1]
    return values


def check(model, ids, rows, rank=0, normalize=False, padding=(), table="T"):
    """Compare uneven and empty batches, with and without exclusions."""
    generator = torch.Generator().manual_seed(rank)
    for k, sizes in ((5, (6, 0, 1, 9)), (len(ids) + 3, (0, 2, 2, 0)), (40, (1, 3, 0, 5))):
        queries = torch.randn(sizes[rank], rows.shape[1], generator=generator)
        queries[2:3] = 0
        # Some of what would otherwise come first, twice, and an id that there is not.
        best = full_sort(ids, rows, queries, 6, None, normalize)[1].tolist()
        lists = [own[n % 3 :: 2] * 2 + [10**6] for n, own in enumerate(best)]
        lists = lists if k == 5 or rank == 1 else None
        with small_blocks():
            exclude = None if lists is None else jagged(lists)
            found = top_k(model, table, queries, k, exclude=exclude, normalize=normalize)
        lists = [[*own, *padding] for own in lists or [[]] * len(queries)]
        expected = full_sort(ids, rows, queries, k, lists, normalize)
        for ours, theirs in zip(found, expected, strict=True):
            assert_equal(ours.cpu(), theirs)


@crossed(
    world_size=[2, 1, 3, 4],
    layout=LAYOUTS,
    width=[DataType.FP32, DataType.BF16, DataType.INT8, DataType.INT4, DataType.INT2],
    pooled=[False, True],
    is_cached=[False, True],
    normalize=[False, True],
)
@on_ranks()
def test_it_equals_a_full_sort(rank, layout, width, pooled, is_cached, normalize):
    values = random_rows()
    source = collection(pooled, U=U, T=values, config={"padding_idx": 4})
    layout = cached(layout, 0.05) if is_cached and layout != "data_parallel" else layout
    model = shard(source, layout, "bags" if normalize else "rows")
    if width is not DataType.FP32:
        model = quantize_inference_model(model, quantization_dtype=width)
    check(model, torch.arange(400), decode(encode(values, width), width, 7), rank, normalize, [4])


def trained_dynamic_table(layout, device="cpu"):
    """Return one with evicted and expired ids, and empty slots."""
    torch.manual_seed(0)
    source = sequences(512, 5, ttl_steps=2)
    optim.apply_optimizer_in_backward(optim.SGD, source.parameters(), {"lr": 0.1})
    model = shard(source, layout, device=device) if layout else source
    ids = hard_ids(900)
    for own in (ids[300:600], ids[600:900], ids[:100], ids[:200]):
        rows_of(model, *own).sin().sum().backward()
    return model


@crossed(world_size=[2, 1, 3, 4], layout=[None, *LAYOUTS], is_quantized=[False, True])
@on_ranks()
def test_a_dynamic_table_gives_the_ids_that_it_holds(rank, layout, is_quantized):
    model = trained_dynamic_table(layout)
    model = quantize_inference_model(model) if is_quantized else model
    before, (ids, rows) = dynamic_statistics(model), dynamic_rows(model, "t")
    assert len(ids) == 200 and -1 in ids
    check(model, ids, rows, rank, table="t")
    assert dynamic_statistics(model) == before


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_process_with_several_devices(layout):
    model = quantize_inference_model(collection(T=random_rows()), quantization_dtype="int4")
    rows = decode(encode(random_rows(), DataType.INT4), DataType.INT4, 7)
    check(model, torch.arange(400), rows)
    plan = plan_for(model, layout, ranks=4)
    check(shard_quant_model(model, 4, "cpu", sharding_plan=plan)[0], torch.arange(400), rows)
    model = quantize_inference_model(trained_dynamic_table(None))
    ids, rows = dynamic_rows(model, "t")
    plan = plan_for(model, layout, ranks=3)
    check(shard_quant_model(model, 3, "cpu", sharding_plan=plan)[0], ids, rows, table="t")


def search_on(device, layout, rank):
    model = shard(collection(T=random_rows(90)), layout, device=device)
    check(model, torch.arange(90), random_rows(90), rank)


@on_ranks(2)
@pytest.mark.parametrize("layout", ["column_wise", cached("row_wise", 0.1)])
@pytest.mark.parametrize(
    "choice", ["torch", pytest.param("triton", marks=[interpreted, pytest.mark.slow])]
)
def test_with_the_other_kernels(rank, choice, layout):
    with kernels(choice):
        search_on("cpu", layout, rank)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("precision", ["none", "bf16"])
@pytest.mark.parametrize("order", ["any", "worst first"])
def test_rows_that_fp32_products_would_put_in_the_wrong_order(normalize, precision, order):
    torch.manual_seed(0)
    rows = torch.randn(64) * 100 + torch.randn(20_000, 64) * 1e-4
    queries = torch.randn(3, 64)
    rows = rows if order == "any" else rows[(rows.double() @ queries[0].double()).argsort()]
    expected = full_sort(torch.arange(20_000), rows, queries, 20, None, normalize)
    backend, before = torch.backends.mkldnn.matmul, torch.backends.mkldnn.matmul.fp32_precision
    try:
        backend.fp32_precision = precision
        with torch.autocast("cpu"):
            found = top_k(collection(T=rows), "T", queries, 20, normalize=normalize)
    finally:
        backend.fp32_precision = before
    assert_equal(found[1], expected[1])
    assert_equal(found[0], expected[0])


@crossed(
    dim=[1, 16, 83],
    count=[1, 33, 70],
    width=list(DataType),
    scale=[1, 0, 1e-25, 1e14],
    normalize=[False, True],
    threads=[1, 3],
)
def test_the_kernel_loses_no_row(dim, count, width, scale, normalize, threads):
    scale = scale if width in (DataType.FP32, DataType.BF16) else 1
    values, queries = random_rows(3_001, dim) * scale, random_rows(99, dim)[:count]
    model, rows = collection(T=values), decode(encode(values, width), width, dim)
    if width is not DataType.FP32:
        model = quantize_inference_model(model, quantization_dtype=width)
    add, took = best_rows.BestRows.add_by_kernel, []

    def spy(*arguments):
        took.append(add(*arguments))
        return took[-1]

    with (
        mock.patch.object(best_rows.BestRows, "add_by_kernel", spy),
        mock.patch("sharding.retrieval.search.BLOCK_ROWS", {"cpu": 500}),
        mock.patch("sharding.kernels.cpu.threads._MIN_PART_VALUES", 1),
        mock.patch("torch.get_num_threads", return_value=threads),
    ):
        found = top_k(model, "T", queries, 3, normalize=normalize)
    expected = full_sort(torch.arange(3_001), rows, queries, 3, None, normalize)
    for ours, theirs in zip(found, expected, strict=True):
        assert_equal(ours, theirs)
    # Otherwise most scores tie, or lie within the bound on their errors.
    if scale == 1 and dim > 1:
        assert took.count(True) >= 4


def test_few_rows_are_scored_twice_even_for_a_query_of_zeros():
    torch.manual_seed(0)
    model, queries = collection(T=torch.randn(100_000, 8)), torch.randn(4, 8)
    queries[0], rescore = 0, best_rows.BestRows._rescore
    with mock.patch.object(
        best_rows.BestRows, "_rescore", autospec=True, side_effect=rescore
    ) as spy:
        assert top_k(model, "T", queries, 10)[1][0].tolist() == list(range(10))
    assert sum(len(call.args[2]) for call in spy.call_args_list) < 10_000


def test_nothing_is_recorded_or_admitted_to_a_cache():
    model = shard(collection(T=random_rows()), cached("table_wise", 0.1))
    (cache,) = find_caches(model).values()
    before = cache.statistics()
    scores, _ = top_k(model, "T", torch.ones(1, 7, dtype=torch.float64, requires_grad=True), 3)
    assert not scores.requires_grad and scores.dtype == torch.float32
    assert cache.statistics() == before


def test_an_empty_table_and_no_queries():
    scores, ids = top_k(sequences(), "t", torch.ones(1, 2), 2)
    assert (scores.tolist(), ids.tolist()) == ([[-math.inf] * 2], [[-1, -1]])
    assert [each.shape for each in top_k(sequences(), "t", torch.ones(0, 2), 3)] == [(0, 3)] * 2


BAD_CALLS = {
    "did you mean 'T'": {"table": "TT"},
    r"shape \[batch, 2\], got": {"queries": torch.ones(1, 3)},
    "must be a float tensor": {"queries": torch.ones(1, 2).long()},
    "query 1 has the value nan": {"queries": torch.tensor([[0, 0], [1, math.nan]])},
    "k must be an integer from 1": {"k": 0},
    "exclude must be a JaggedTensor": {"exclude": [[1]]},
    "exclude has 2 lists, but there are 1 queries": {"exclude": jagged([[1], []])},
    "lengths must be at least 0 and add up": {
        "exclude": JaggedTensor(torch.arange(2), lengths=torch.tensor([3]))
    },
}


@on_ranks(1, 3)
def test_bad_arguments_on_one_rank_raise_on_all_and_the_next_call_works(rank):
    model, good = shard(collection(T=T), "row_wise"), {"table": "T", "queries": T[:1], "k": 1}
    is_last = rank == world_size() - 1
    for message, change in BAD_CALLS.items():
        with pytest.raises(InputError, match=message):
            top_k(model, **good | (change if is_last else {}))
    for change in ({"k": 2}, {"normalize": True}) if world_size() > 1 else ():
        with pytest.raises(InputError, match=r"rank 0 calls .* but rank 2 calls"):
            top_k(model, **good | (change if is_last else {}))
    assert top_k(model, **good)[1].tolist() == [[7]]


@on_ranks(2)
@pytest.mark.parametrize("layout", ["row_wise", "column_wise"])
@pytest.mark.parametrize("value", [math.nan, -math.inf, 1e30])
def test_a_row_that_cannot_be_ranked_is_named_on_every_rank(rank, layout, value):
    values = random_rows()
    values[210, 3] = value
    model = shard(collection(T=values), layout)
    with small_blocks(), pytest.raises(InputError, match="rank 1: the row of id 210 of table 'T'"):
        top_k(model, "T", torch.ones(1, 7), 3)
    model(batch(T=[[1]]))


@on_ranks(2)
def test_another_collection_or_the_one_from_before_wrapping_is_refused(rank):
    first = collection(T=T)
    model = shard(nn.ModuleDict({"a": first, "b": collection(T=-T)}), "row_wise")
    with pytest.raises(InputError, match=r"in collection 'a', but rank 1 calls .* collection 'b'"):
        top_k(model.module["ab"[rank]], "T", T[:1], 1)
    with pytest.raises(InputError, match="has been replaced by a sharded one"):
        top_k(first, "T", T[:1], 1)


def test_what_is_not_a_table_with_ids_is_refused():
    query = torch.ones(1, 2)
    with pytest.raises(InputError, match="hash_ids=True"):
        top_k(collection(T=T, config={"hash_ids": True}), "T", query, 1)
    with pytest.raises(InputError, match="meta device"):
        top_k(
            EmbeddingCollection([EmbeddingConfig(3, 2, "T", dynamic=DynamicIds())], "meta"),
            "T",
            query,
            1,
        )
    with pytest.raises(TypeError, match=r"has the collections \['a', 'b'\]"):
        top_k(nn.ModuleDict({"a": collection(T=T), "b": collection(T=T)}), "T", query, 1)
    with pytest.raises(TypeError, match="takes one collection, got a Embedding"):
        top_k(nn.Embedding(3, 2), "T", query, 1)


def test_a_refresh_waits_for_a_search(tmp_path):
    model, add = collection(T=torch.ones(400, 2)), best_rows.BestRows.add_by_kernel
    checkpoint.save(tmp_path, collection(T=torch.full((400, 2), 2.0)))
    refreshing = threading.Thread(target=checkpoint.refresh, args=(tmp_path, model))

    def add_while_refreshing(*arguments):
        if refreshing.ident is None:
            refreshing.start()
            refreshing.join(0.5)
        return add(*arguments)

    with (
        small_blocks(),
        mock.patch.object(best_rows.BestRows, "add_by_kernel", add_while_refreshing),
    ):
        assert top_k(model, "T", torch.ones(1, 2), 400)[0].unique().tolist() == [2]
    refreshing.join(60)
    assert top_k(model, "T", torch.ones(1, 2), 400)[0].unique().tolist() == [4]
