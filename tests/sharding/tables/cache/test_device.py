"""The cache of a GPU, under Triton's interpreter."""

import copy

import pytest
import torch

from sharding import FreqAwareEmbeddingBag, checkpoint, optim
from sharding.tables.cache.device import DeviceCache
from tests.sharding.kernels.triton.test_launch import counting
from tests.sharding.tables.cache.test_shard import only_cache
from tests.support.jobs import Job, Recipe
from tests.support.launches import interpreted
from tests.support.models import (
    T,
    assert_equal,
    batch,
    cached,
    collection,
    kernels,
    tables,
    total,
    trainer,
)
from tests.support.sanitizer import sanitized

pytestmark = interpreted


@pytest.fixture(autouse=True)
def _triton():
    with kernels("triton"):
        yield


def resident(store):
    rows = torch.arange(len(store.weight))
    return set(rows[store._cache.directory.find(rows) >= 0].tolist())


def test_the_device_admits_and_updates_with_no_wait_of_its_own():
    model, _ = trainer(collection(T=T), [cached("row_wise", 0.5)], optim.Adagrad, True, lr=1)
    assert isinstance(only_cache(model)._cache, DeviceCache)
    with counting() as counts:
        total(model(batch(T=[[0, 1, 1], [5]]))).backward()
    assert counts["reads"] == 1
    assert resident(only_cache(model)) == {0, 1, 5}


@pytest.mark.slow
def test_rows_that_find_no_slot_are_updated_in_host_memory():
    with sanitized():
        values = torch.arange(200.0).view(100, 2)
        model, _ = trainer(collection(T=values), [cached("row_wise", 0.2)], optim.SGD, True, lr=1)
        for first in (0, 40):
            total(model(batch(T=[list(range(first, first + 60))]))).backward()
        found = only_cache(model).statistics()
        assert (found.resident, found.hits + found.misses) == (20, 120)
        assert found.overflows == 2 * (60 - 20)
        steps = torch.tensor([1] * 40 + [2] * 20 + [1] * 40)
        assert_equal(tables(model)["T"], values - steps[:, None])


def test_prefetched_rows_are_hits_and_only_changed_rows_are_written():
    model, _ = trainer(collection(T=T), [cached("row_wise", 0.5)], optim.Adagrad, True, lr=1)
    loss = total(model(batch(T=[[0, 1]])))
    model.module.prefetch(batch(T=[[2, 3, 4]]))
    assert resident(only_cache(model)) == {0, 1, 2, 3}
    loss.backward()
    with torch.no_grad():
        model(batch(T=[[2, 3, 3]]))
        model(batch(T=[[4, 5, 6, 7]]))
    found = only_cache(model).statistics()
    assert (found.hits, found.misses, found.evictions, found.overflows) == (2, 6, 4, 0)
    assert (found.bytes_read, found.bytes_written) == (8 * 16, 2 * 16)
    assert_equal(tables(model)["T"], torch.cat([T[:2] - 1, T[2:]]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "counts", "kept"),
    [("lfu", None, {0, 3}), ("lfu", [1, 9, 0, 0], {1, 3}), ("dataset", [5, 5, 0, 0], {0, 3})],
)
def test_the_strategy_chooses_the_victim(strategy, counts, kept):
    bag = FreqAwareEmbeddingBag(
        4, 2, cache_ratio=0.5, ids_freq_mapping=counts, warmup_ratio=1, evict_strategy=strategy
    )
    assert resident(bag) == ({0, 1} if counts else set())
    for ids in ([0, 0, 0], [1], [3]):
        bag(torch.tensor([ids]))
    assert resident(bag) == kept


@pytest.mark.slow
def test_a_bag_trains_under_torchs_own_optimizer_and_can_be_copied():
    bag = FreqAwareEmbeddingBag.from_pretrained(T, freeze=False, mode="sum", cache_ratio=0.25)
    bag(torch.tensor([[0, 3, 3, 7]])).sum().backward()
    torch.optim.SGD(bag.parameters(), lr=1).step()
    expected = T - torch.tensor([1, 0, 0, 2, 0, 0, 0, 1])[:, None]
    for each in (bag, copy.deepcopy(bag)):
        assert_equal(each(torch.arange(8)[:, None]).detach(), expected)


@pytest.mark.slow
def test_a_checkpoint_holds_the_rows_and_state_of_both_tiers(tmp_path):
    recipe = Recipe((40, 7), optimizer="Adam", fused=True)
    job = Job(cached("row_wise", 0.1), recipe).train(0)
    checkpoint.save(tmp_path / "run", job.model, job.optimizers)
    resumed = [Job(plan, recipe, seed=1) for plan in (cached("row_wise", 0.5), "row_wise")]
    for each in resumed:
        checkpoint.load(tmp_path / "run", each.model, each.optimizers)
    expected = job.train(1).snapshot()
    for each in resumed:
        assert_equal(each.train(1).snapshot(), expected)
