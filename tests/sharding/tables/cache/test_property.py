"""Cached equals uncached, bit for bit, whatever the cache is made to do."""

import random
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from planner import DataType
from sharding import find_caches, optim
from sharding.tables.cache import backing
from tests.sharding.test_parity import KINDS, OPTIMIZERS, configs_for
from tests.support.launches import interpreted
from tests.support.models import LAYOUTS, assert_equal, cached, kernels, outputs, tables, trainer
from tests.support.options import slow
from tests.support.parity import build_collection, random_batch
from tests.support.ranks import run

SPLIT_LAYOUTS = [name for name in LAYOUTS if name != "data_parallel"]


def pytest_generate_tests(metafunc):
    draws = metafunc.config.getoption("--draws")
    quick, count = (0, draws // 30) if "gpu" in metafunc.function.__name__ else (4, draws * 4 // 3)
    seeds = range(count)
    metafunc.parametrize("seed", [*seeds[:quick], *slow(*seeds[quick:])])


def train(seed, is_cached, steps=5):
    """Return every output, then the tables and their state. One seed gives one job."""
    rng, rank = random.Random(seed), dist.get_rank()
    (kind, route), fused = rng.choice(KINDS), rng.random() < 0.5
    configs, layouts = configs_for(kind), {}
    for config in configs:
        config.data_type = rng.choice([DataType.FP32, DataType.FP32, DataType.FP16, DataType.BF16])
        config.padding_idx = rng.choice([None, None, 0, config.num_embeddings - 1])
        config.init_fn = rng.choice([None, None, torch.nn.init.normal_])
        layout, ratio = rng.choice(SPLIT_LAYOUTS), rng.choice([1e-9, 0.02, 0.1, 0.3, 0.6, 1, None])
        layouts[config.name] = cached(layout, ratio if is_cached else None, route)
    torch.manual_seed(seed)
    with torch.device(rng.choice(["cpu", "meta"])):
        source = build_collection(configs, kind == "weighted")
    options = {"lr": 0.1, "weight_decay": rng.choice([0, 0.1])}
    kind = getattr(optim, OPTIMIZERS[seed % len(OPTIMIZERS)])
    model, optimizer = trainer(source, [layouts], kind, fused, **options)
    for number, cache in enumerate(find_caches(model).values()):
        counts = torch.randint(5, (cache.config.num_embeddings,)) if (seed + number) % 3 else None
        cache.warm_up(counts, seed % 3 / 2, ["lfu", "dataset"][seed // 4 % 2])

    generator, seen = torch.Generator().manual_seed(seed * 4 + rank), []
    batches = [random_batch(configs, rng.choice([0, 2, 9]), 4, generator) for _ in range(24)]
    for _ in range(steps):
        passes = rng.choice([1, 1, 2])
        for number in range(passes):
            with model.no_sync() if number < passes - 1 else nullcontext():
                calls = [outputs(model(batches.pop())) for _ in range(rng.choice([1, 2]))]
                for coming in batches[len(batches) - rng.choice([0, 1, 2]) :]:
                    model.module.prefetch(coming)
                if rng.random() < 0.3:
                    with torch.set_grad_enabled(rng.random() < 0.5):
                        seen.append(outputs(model(batches[0])))
                sum(each.sin().sum() for call in calls for each in call.values()).backward()
            seen += calls
        optimizer.step()
        optimizer.zero_grad()
    state = [
        {name: torch.as_tensor(v).clone() for name, v in s.items()}
        for s in optimizer.state.values()
    ]
    return {"outputs": seen, "tables": tables(model), "state": state}


@pytest.mark.slow_after_first
def test_a_cache_changes_no_bit(seed):
    def compare():
        mapped_bytes = [0, backing.MAPPED_BYTES][seed % 5 < 3]
        with kernels(["auto", "torch"][seed % 7 == 0]):
            with mock.patch.object(backing, "MAPPED_BYTES", mapped_bytes):
                found = train(seed, is_cached=True)
            assert_equal(found, train(seed, is_cached=False))

    run(random.Random(seed).choice([1, 1, 2, 2, 3, 4]), compare)


@interpreted
def test_nor_does_the_cache_of_a_gpu(seed):
    def compare():
        with kernels("triton"):
            assert_equal(*(train(seed, is_cached, steps=2) for is_cached in (True, False)))

    run(1 + (seed % 3 == 2), compare)
