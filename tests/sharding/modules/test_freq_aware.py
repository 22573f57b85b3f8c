"""The cached bags, against `nn.EmbeddingBag`."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from sharding import (
    CacheError,
    DistributedModelParallel,
    FreqAwareEmbeddingBag,
    InputError,
    ParallelFreqAwareEmbeddingBag,
    checkpoint,
    full_state_dict,
    optim,
)
from tests.support.models import T, assert_equal, kernels, world_size
from tests.support.options import crossed, slow
from tests.support.plain import OPTIMIZERS
from tests.support.ranks import on_ranks

STOCK = (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)


def trainable(kind, values, **options):
    return kind.from_pretrained(values.clone(), freeze=False, sparse=True, **options)


def draw_call(rng, rows, options):
    bags = rng.choice([1, 5, 6])
    if rng.random() < 0.3:
        ids, offsets = torch.randint(rows, (bags, 3)), None
    else:
        lengths = torch.randint(4, (bags,)) + (torch.arange(bags) == 0)
        ids, offsets = torch.randint(rows, (int(lengths.sum()),)), lengths.cumsum(0) - lengths
        if options["include_last_offset"]:
            offsets = torch.cat([offsets, lengths.sum()[None]])
    is_weighted = options["mode"] == "sum" and rng.random() < 0.5
    weights = torch.rand(ids.shape, requires_grad=rng.random() < 0.5) if is_weighted else None
    return ids, offsets, weights


def draw_options(rng):
    choices = {"mode": ["sum", "mean"], "include_last_offset": [False, True]}
    return {k: rng.choice(v) for k, v in (choices | {"padding_idx": [None, 2, -1]}).items()}


def assert_steps_alike(bag, optimizer, plain, plain_optimizer, calls, forward):
    for call in calls:
        theirs = copy.deepcopy(call)
        output, expected, loss = forward(call, plain(*theirs))
        torch.testing.assert_close(output, expected)
        output.sin().sum().backward()
        loss.backward()
        if call[2] is not None and call[2].requires_grad:
            torch.testing.assert_close(call[2].grad, theirs[2].grad)
        for each in (optimizer, plain_optimizer):
            with torch.sparse.check_sparse_tensor_invariants():
                each.step()
            each.zero_grad()
        torch.testing.assert_close(full_state_dict(bag)["weight"], plain.weight)


@pytest.mark.parametrize("seed", [*range(14), *slow(*range(14, 28))])
def test_it_trains_as_embedding_bag_does(seed):
    rng, values = random.Random(seed), torch.randn(12, 5)
    options, name = draw_options(rng), list(OPTIMIZERS)[seed % 4]
    kinds = (getattr(optim, name), OPTIMIZERS[name]) if seed % 7 < 4 else (STOCK[seed % 7 - 4],) * 2
    bag = trainable(FreqAwareEmbeddingBag, values, cache_ratio=rng.choice([0.01, 0.4]), **options)
    plain = trainable(nn.EmbeddingBag, values, **options)
    assert_steps_alike(
        *(bag, kinds[0](bag.parameters(), lr=0.1), plain, kinds[1](plain.parameters(), lr=0.1)),
        [draw_call(rng, 12, options) for _ in range(5)],
        lambda call, expected: (bag(*call), expected, expected.sin().sum()),
    )


@pytest.mark.slow_after_first
@crossed(together=1, world_size=(1, 2, 4), seed=range(8))
@on_ranks()
def test_the_parallel_form_trains_on_the_mean_of_the_ranks_losses(rank, seed):
    rng, values, ranks = random.Random(seed), torch.randn(12, [7, 3][seed // 4]), world_size()
    options, name = draw_options(rng), list(OPTIMIZERS)[seed % 4]
    bag = trainable(ParallelFreqAwareEmbeddingBag, values + rank, cache_ratio=0.3, **options)
    plain = trainable(nn.EmbeddingBag, values, **options)

    def forward(call, whole):
        return bag(*call), whole.tensor_split(ranks)[rank], whole.sin().sum() / ranks

    optimizer = getattr(optim, name)(bag.parameters(), lr=0.1)
    calls = [draw_call(rng, 12, options) for _ in range(4)]
    assert_steps_alike(
        bag, optimizer, plain, OPTIMIZERS[name](plain.parameters(), lr=0.1), calls, forward
    )


@on_ranks(3)
def test_the_hook_shapes_each_ranks_columns_before_the_exchange(rank):
    def by_sample(pooled):
        return pooled.view(2, 5, -1).transpose(0, 1)

    values, ids = torch.randn(9, 4), torch.randint(9, (10, 2))
    bag = ParallelFreqAwareEmbeddingBag.from_pretrained(values, mode="sum")
    whole = by_sample(values[ids].sum(dim=1))
    assert_equal(bag(ids, shape_hook=by_sample), whole.tensor_split(3)[rank])
    turned = bag(ids, shape_hook=torch.t, scatter_dim=1, gather_dim=0)
    assert_equal(turned, values[ids].sum(dim=1).tensor_split(3)[rank].T)
    with pytest.raises(InputError, match=r"rank 2: .* id 9 in sample"):
        bag(torch.tensor([[9 * (rank == 2)]]))
    with pytest.raises(InputError, match="give every rank the whole global batch"):
        bag(torch.tensor([[rank]]))
    assert_equal(bag(ids[:0]), torch.zeros(0, 4))


@pytest.mark.parametrize(
    ("strategy", "kept", "hits"), [("lfu", {0, 1, 4}, 2), ("dataset", {0, 1, 3}, 1)]
)
def test_warm_up_and_eviction_follow_the_counts(strategy, kept, hits):
    def resident():
        return set(bag._cache.directory.rows[: bag.statistics().resident].tolist())

    options = {"ids_freq_mapping": [1, 9, 2, 7, 3, 5], "warmup_ratio": 0.5, "cache_ratio": 0.5}
    bag = FreqAwareEmbeddingBag.from_pretrained(
        T[:6], evict_strategy=strategy, mode="sum", **options
    )
    assert resident() == {1, 3}
    bag(torch.tensor([[0] * 8 + [1]]))
    assert (bag.statistics().hits, bag.statistics().misses, bag.statistics().evictions) == (1, 1, 0)
    bag(torch.tensor([[4]]))
    assert resident() == ({0, 1, 4} if strategy == "lfu" else {1, 3, 4})
    bag(torch.tensor([[0]]))
    assert (resident(), bag.statistics().hits) == (kept, hits)
    assert_equal(bag(torch.tensor([[0, 1, 2, 3]])), [[10, 100]])
    assert_equal(bag.state_dict()["weight"].clone(), T[:6])


def test_optimizer_state_travels_with_its_row():
    bag = trainable(FreqAwareEmbeddingBag, torch.zeros(2, 1), cache_ratio=0.5)
    optimizer = optim.Adagrad(bag.parameters(), lr=1, eps=0)
    for row, gradient in ((0, 3), (1, 4), (0, 4)):
        (gradient * bag(torch.tensor([[row]]))).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_equal(bag.weight.detach().clone(), [[-1.8], [-1]])


def test_moving_keeps_one_copy_and_only_the_cache_on_the_device():
    values = torch.randn(1000, 4)
    bag = FreqAwareEmbeddingBag.from_pretrained(values, cache_ratio=0.01)
    weight = bag.weight
    assert bag.to("cpu").weight is weight
    assert (bag._weight_buffer.slots.nbytes, bag._weight_buffer._backing.nbytes) == (160, 16_000)
    assert list(bag.state_dict()) == ["weight"]
    assert not weight.requires_grad
    assert_equal(bag.half()(torch.tensor([[7]])), values[7:8].half())


def test_flushing_writes_changed_rows_once_and_keeps_them():
    bag = trainable(FreqAwareEmbeddingBag, T, cache_ratio=0.5)
    bag(torch.tensor([[0, 1]])).sum().backward()
    torch.optim.SGD(bag.parameters(), lr=2).step()
    bag.prefetch(torch.tensor([5]))
    bag.flush()
    bag.flush()
    assert (bag.statistics().bytes_written, bag.statistics().resident) == (16, 3)


def test_the_weight_reads_and_writes_both_tiers_by_id():
    bag, expected = trainable(FreqAwareEmbeddingBag, T, cache_ratio=0.25), T.clone()
    bag(torch.tensor([[0, 5]]))
    with torch.no_grad():
        for weight in (bag.weight, expected):
            weight[0].zero_()
            weight[torch.tensor([5, -1]), 1] = 3
            weight.data[1:4, 1:].mul_(2)
            weight[::2] += 1
            weight.T[0, 6:] = 9
            weight[np.int64(3)][:1].fill_(5)
            weight[torch.tensor(2), 1].zero_()
            weight[1::3, 0].neg_()
            for row in weight[6:]:
                row.mul_(3)
            weight.sub_(T)
        for index in (3, (3, 1), [7, 0, 7], (..., 1), slice(2, 99), T[:, 0] > 4, (None, 1)):
            assert_equal(bag.weight[index] + 0, expected[index])
    assert_equal(bag(torch.arange(8)[:, None]), expected)
    twin, plain = copy.deepcopy(bag), nn.EmbeddingBag(8, 2)
    nn.init.constant_(bag.weight, 7)
    plain.load_state_dict(twin.state_dict())
    assert_equal(plain.weight, expected)
    assert_equal(bag(torch.tensor([[5]])), [[7, 7]])
    with pytest.raises(RuntimeError, match="depends directly on the weight"):
        bag.weight[[0]].sum().backward()


@on_ranks(2)
def test_the_parallel_form_goes_in_a_wrapped_model_and_in_checkpoints(rank, tmp_path):
    def start(kind):
        model = nn.Sequential(kind(50, 3, cache_ratio=0.1), nn.Linear(3, 1))
        model = DistributedModelParallel(model) if kind is ParallelFreqAwareEmbeddingBag else model
        return model, optim.RowWiseAdagrad(model.parameters(), lr=0.1)

    def step(model, optimizer, ids):
        (model(ids).sum() * (1 if hasattr(model, "plan") else 0.5)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return full_state_dict(model)

    job, ids = start(ParallelFreqAwareEmbeddingBag), torch.randint(50, (2, 6, 4))
    step(*job, ids[0])
    checkpoint.save(tmp_path, *job)
    resumed, alone = start(ParallelFreqAwareEmbeddingBag), start(FreqAwareEmbeddingBag)
    for each in (resumed, alone):
        checkpoint.load(tmp_path, *each)
    expected = step(*job, ids[1])
    assert_equal(step(*resumed, ids[1]), expected)
    torch.testing.assert_close(step(*alone, ids[1]), expected)
    assert_equal(full_state_dict(copy.deepcopy(job[0].module)), expected)

    with pytest.raises(ValueError, match="each rank would train its own copy"):
        DistributedModelParallel(alone[0])
    with pytest.raises(TypeError, match="wrap the model in DistributedModelParallel"):
        nn.parallel.DistributedDataParallel(alone[0])
    dist.barrier()


def test_copying_and_casting_keep_the_rest_of_the_module_and_leave_unused_rows_alone():
    bag, calls = FreqAwareEmbeddingBag(10**8, 2, cache_ratio=1e-7, evict_strategy="dataset"), []
    bag.head, ids = nn.Linear(2, 1), torch.tensor([[3, 10**8 - 1]])
    bag.register_forward_hook(lambda *_: calls.append(1))
    bag.weight.data[3] = 1
    twin, optimizer = copy.deepcopy((bag, torch.optim.SGD(bag.parameters(), lr=2)))
    twin(ids).sum().backward()
    optimizer.step()
    assert_equal(twin(ids), bag(ids) - 1)
    expected = bag.weight.data[ids[0]].half()
    assert_equal(bag.half().weight.data[ids[0]], expected)
    assert (len(calls), bag.head.weight.dtype, twin.head.weight.dtype) == (
        3,
        torch.half,
        torch.float,
    )
    assert bag._cache.directory._is_static


def test_forward_without_backward_pins_only_the_latest_calls():
    bag = FreqAwareEmbeddingBag(1000, 2)
    for start in range(0, 1000, 20):
        output = bag(torch.arange(start, start + 20)[None])
    assert output.requires_grad
    assert bag.statistics().pinned <= 40


def test_a_prefetch_holds_its_rows_through_an_update_and_leaves_bad_ids_to_the_lookup():
    bag = trainable(FreqAwareEmbeddingBag, T, cache_ratio=0.25)
    bag(torch.tensor([[0, 1]])).sum().backward()
    bag.prefetch(torch.tensor([0, 1]))
    torch.optim.SGD(bag.parameters(), lr=1).step()
    bag.prefetch(torch.tensor([2, 3]))
    bag.prefetch(torch.tensor([8]))
    assert bag.statistics().evictions == 0


def test_no_other_thread_process_or_signal_handler_gets_in():
    bag, ids = trainable(FreqAwareEmbeddingBag, T, cache_ratio=0.25), torch.tensor([[0, 1, 2]])
    expected = bag(ids)
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="the thread that looks"):
        pool.submit(bag.prefetch, ids).result()
    with mock.patch("os.getpid", return_value=-1), pytest.raises(RuntimeError, match="a forked"):
        bag(ids)
    with (
        mock.patch.object(bag._weight_buffer, "_stored", lambda _: bag.weight.tolist()),
        pytest.raises(RuntimeError, match="in the middle of a call"),
    ):
        bag.weight.tolist()
    assert_equal(bag(ids), expected)


def test_training_goes_on_after_an_overflow_under_inference_mode():
    with kernels("torch"):
        bag = trainable(FreqAwareEmbeddingBag, T, cache_ratio=0.125, mode="sum")
        with torch.inference_mode():
            bag(torch.arange(8)[None])
        bag(torch.tensor([[0]])).sum().backward()
        optim.SGD(bag.parameters(), lr=1).step()
    assert_equal(bag(torch.tensor([[0]])), T[:1] - 1)


@on_ranks(2)
def test_a_folder_that_one_rank_cannot_use_raises_on_all(rank, tmp_path):
    (tmp_path / "1").touch()
    with pytest.raises(CacheError, match="on rank 1"):
        ParallelFreqAwareEmbeddingBag(8, 2, cache_dir=tmp_path / str(rank))


def test_what_it_cannot_do_is_refused():
    for options, problem in (
        ({"cache_ratio": 1.5}, "cache_ratio must be above 0 and at most 1"),
        ({"mode": "max"}, "mode='sum' or 'mean'"),
        ({"max_norm": 1}, "no max_norm"),
        ({"ids_freq_mapping": [1, 2]}, "for each of its 8 ids"),
        ({"evict_strategy": "lru"}, "'lfu' or 'dataset'"),
        ({"warmup_ratio": 2}, "from 0 to 1"),
        ({"dtype": torch.float64}, "a cached table must be one of"),
    ):
        with pytest.raises(ValueError, match=problem):
            FreqAwareEmbeddingBag(8, 2, **options)
    bag, ids = FreqAwareEmbeddingBag(8, 2), torch.tensor([0, 1])
    for call, problem in (
        ((ids,), "1-D with 1-D offsets"),
        ((ids + 7, ids), r"id 8 in sample 1, outside \[0, 8\)"),
        ((ids, ids, ids.float()), "need mode='sum'"),
    ):
        with pytest.raises(InputError, match=problem):
            bag(*call)
    with pytest.raises(ValueError, match="cannot be updated in backward"):
        optim.apply_optimizer_in_backward(optim.SGD, bag.parameters(), {"lr": 1})
