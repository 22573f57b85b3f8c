"""Kernels on several threads."""

import multiprocessing
import threading
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sharding import DataType, EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor
from sharding.kernels.cpu import threads
from sharding.optim import Adam, RowWiseAdagrad
from tests.support.models import assert_equal, outputs, tables, trainer
from tests.support.options import crossed
from tests.support.parity import build_collection
from tests.support.ranks import on_ranks

SHAPES = {"a": (9_000, 20), "b": (300, 70), "c": (40, 64), "d": (5, 8)}
LAYOUTS = {"a": "row_wise", "b": "interleaved", "c": "data_parallel", "d": "table_wise"}


@contextmanager
def thread_count(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with mock.patch.object(threads, "_MIN_PART_VALUES", 64):
            yield
    finally:
        torch.set_num_threads(before)


def train(config, route, kind, fused):
    torch.manual_seed(0)
    configs = [config(*shape, n, feature_names=[n, n + "2"]) for n, shape in SHAPES.items()]
    configs[0].data_type, weighted = DataType.BF16, route == "bags"
    model, optimizer = trainer(build_collection(configs, weighted), [LAYOUTS, route], kind, fused)
    torch.manual_seed(dist.get_rank())
    keys = [name for each in configs for name in each.feature_names]
    for _ in range(2):
        lengths = torch.randint(6, (len(keys), 300))
        counts = zip(keys, lengths.sum(1).tolist(), strict=True)
        ids = torch.cat([torch.randint(SHAPES[key[0]][0], (count,)) for key, count in counts])
        weights = torch.rand(len(ids)) if weighted else None
        seen = outputs(model(KeyedJaggedTensor(keys, ids, weights, lengths.flatten())))
        optimizer.zero_grad()
        torch.autograd.backward(list(seen.values()), [torch.randn(v.shape) for v in seen.values()])
        optimizer.step()
    return {"outputs": seen, "tables": tables(model)}


@pytest.mark.slow_after_first
@crossed(
    world_size=(1, 2),
    lookup=[(EmbeddingConfig, "rows"), (EmbeddingBagConfig, "rows"), (EmbeddingBagConfig, "bags")],
    update=[(RowWiseAdagrad, True), (Adam, True), (Adam, False)],
)
@on_ranks()
def test_results_do_not_depend_on_the_threads(rank, lookup, update):
    expected = train(*lookup, *update)
    with thread_count(3):
        assert_equal(train(*lookup, *update), expected)


def test_parts_run_once_each_on_as_many_threads_as_torch_has():
    all_here, seen = threading.Barrier(3, timeout=20), []

    def work(part, parts):
        all_here.wait()
        seen.append((part, parts, threading.get_native_id()))

    with thread_count(3):
        threads.in_parts(work, lambda: 10**6)
    assert sorted(each[:2] for each in seen) == [(part, 6) for part in range(6)]
    assert len({each[2] for each in seen}) == 3


@pytest.mark.parametrize(("count", "values"), [(1, 10**6), (3, 100)])
def test_one_thread_or_little_work_makes_one_part(count, values):
    work = mock.Mock()
    with thread_count(count):
        threads.in_parts(work, lambda: values)
    work.assert_called_once_with(0, 1)


def test_an_error_on_any_thread_reaches_the_caller():
    with thread_count(3), pytest.raises(ZeroDivisionError):
        threads.in_parts(lambda part, _: 1 / (part - 4), lambda: 10**6)


def test_every_thread_treats_denormals_as_the_caller_does():
    def flushing():
        all_here, seen = threading.Barrier(3, timeout=20), set()

        def work(*_):
            all_here.wait()
            seen.add((torch.tensor(1e-30) * 1e-10).view(torch.int32).item() == 0)

        with thread_count(3):
            threads.in_parts(work, lambda: 10**6)
        return seen

    assert flushing() == {False}
    try:
        assert {torch.set_flush_denormal(True)} == flushing()
    finally:
        torch.set_flush_denormal(False)
    assert flushing() == {False}


def test_a_forked_child_works_alone():
    with thread_count(3):
        threads.in_parts(lambda *_: None, lambda: 10**6)
        child = multiprocessing.get_context("fork").Process(
            target=threads.in_parts, args=(lambda *_: None, lambda: 10**6), daemon=True
        )
        child.start()
    child.join(20)
    assert child.exitcode == 0
