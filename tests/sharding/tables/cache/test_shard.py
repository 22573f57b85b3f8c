"""Cached tables in sharded collections."""

import errno
import os
import resource
import subprocess
import tracemalloc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from planner import PlannerError
from quant import quantize_inference_model
from sharding import (
    CacheError,
    DistributedModelParallel,
    EmbeddingCollection,
    EmbeddingConfig,
    checkpoint,
    find_caches,
    optim,
)
from sharding.tables.cache import backing, host
from sharding.tables.initial import initial_rows
from tests.sharding.tables.test_piece_tensor import restore, state_of
from tests.support.jobs import Job, Recipe
from tests.support.models import (
    T,
    assert_equal,
    batch,
    cached,
    collection,
    plan_for,
    shard,
    tables,
    total,
    trainer,
)
from tests.support.options import crossed
from tests.support.quantized import Case
from tests.support.ranks import on_ranks


def only_cache(model):
    (found,) = find_caches(model).values()
    return found


@pytest.mark.slow_after_first
@on_ranks(1, 2)
@pytest.mark.parametrize("fused", [False, True])
def test_a_prefetch_never_evicts_rows_in_use_and_nothing_stays_pinned(rank, fused):
    plan = [cached("column_wise", 0.25)]
    model, optimizer = trainer(collection(T=T), plan, optim.SGD, fused, lr=1)
    statistics = only_cache(model).statistics
    loss = total(model(batch(T=[[0, 1]])))
    model.module.prefetch(batch(T=[[2, 3]]))
    assert (statistics().capacity, statistics().pinned, statistics().evictions) == (2, 2, 0)
    loss.backward()
    assert statistics().pinned == (0 if fused else 2)
    optimizer.step()
    assert_equal(tables(model)["T"][:2], [[0, 9], [1, 19]])
    assert_equal(model(batch(T=[[2, 3]]))["T"], [[7, 70]])
    with torch.no_grad():
        for step in range(100):
            model(batch(T=[[step % 8, 4, 5]]))
    assert statistics().pinned == 0


def test_prefetched_rows_are_hits_and_only_changed_rows_are_written():
    model, _ = trainer(collection(T=T), [cached("row_wise", 0.5)], optim.Adagrad, True, lr=1)
    statistics = only_cache(model).statistics
    total(model(batch(T=[[0, 1]]))).backward()
    with torch.no_grad():
        model(batch(T=[[2, 3, 3]]))
        requests = model.module.input_dist(batch(T=[[4, 5, 6, 7]])).wait()
        model.module.prefetch(requests)
        model.module.output_dist(model.module.lookup(requests)).wait()
    found = statistics()
    assert (found.hits, found.misses, found.hit_rate, found.evictions) == (4, 4, 0.5, 4)
    assert (found.bytes_read, found.bytes_written, found.overflows) == (8 * 8, 2 * 16, 0)


def test_a_batch_larger_than_the_cache_overflows_and_the_buffer_is_given_back():
    model, _ = trainer(collection(T=T), [cached("row_wise", 0.125)], optim.SGD, True, lr=1)
    total(model(batch(T=[[0, 1, 2, 3]]))).backward()
    assert only_cache(model).statistics().overflows == 3
    assert_equal(tables(model)["T"], torch.cat([T[:4] - 1, T[4:]]))
    for _ in range(host._IDLE_STEPS):
        total(model(batch(T=[[0]]))).backward()
    assert only_cache(model)._weight_buffer.slots.shape == (1, 2)


@on_ranks(2)
def test_a_billion_rows_open_at_once_with_the_uncached_first_values(rank, tmp_path):
    config = EmbeddingConfig(10**9, 64, "T")
    source, ids = EmbeddingCollection([config], "meta"), torch.tensor([0, 123_456_789, 10**9 - 1])
    expected = initial_rows(config, source._infos[0].key, ids, torch.arange(64))
    tracemalloc.start()
    model = shard(source, cached("row_wise", 1e-6), cache_dir=tmp_path)
    optimizer = optim.Adam(model.parameters(), lr=1)
    rows = model(batch(T=[ids.tolist()]))["T"].values()
    assert_equal(rows, expected)
    rows.sum().backward()
    optimizer.step()
    only_cache(model).flush()
    # One bit a row says whether it has been written, for the weight and each of Adam's moments.
    assert tracemalloc.get_traced_memory()[0] < 3 * 10**9 / 2 / 8 + 2**26
    tracemalloc.stop()
    torch.testing.assert_close(model(batch(T=[ids.tolist()]))["T"].values(), expected - 1)
    assert next(model.parameters()).shape == (10**9 // 2, 64)
    assert not list(tmp_path.iterdir())


def test_host_memory_serves_as_the_slow_tier_too():
    with mock.patch("sharding.tables.cache.shard.scratch_folder", return_value=None):
        job = Job(cached("row_wise", 0.2))
    assert isinstance(
        job.model.module.ec.embeddings["U"]._weight_buffer._backing, backing.HostMemory
    )
    assert_equal(job.train(0, 1).snapshot(), Job("row_wise").train(0, 1).snapshot())


@pytest.mark.slow_after_first
@on_ranks(3)
@crossed(
    together=1, optimizer=("RowWiseAdagrad", "Adam"), way=("ours", "dcp", "async", "state dict")
)
def test_checkpoints_go_between_cached_and_uncached_plans(rank, optimizer, way, tmp_path):
    recipe = Recipe((40, 7), optimizer=optimizer, fused=True)
    plans = [cached("interleaved", 0.1), "row_wise", cached("brick", 0.3)]
    plans = [plans[0], "interleaved", plans[0]] if way == "state dict" else plans
    job = Job(plans[0], recipe).train(0, 1)
    for buffer in job.model.buffers():
        dist.broadcast(buffer, 0)
    expected = job.snapshot()
    for number, plan in enumerate(plans[1:]):
        old, job, path = job, Job(plan, recipe, seed=1).train(5), tmp_path / str(number)
        if way == "ours":
            checkpoint.save(path, old.model, old.optimizers)
            checkpoint.load(path, job.model, job.optimizers)
        elif way == "state dict":
            restore(job, state_of(old))
        else:
            with mock.patch("sharding.tables.cache.tensor._BLOCK_BYTES", 64):
                if way == "dcp":
                    dcp.save(state_of(old), checkpoint_id=path)
                else:
                    dcp.async_save(state_of(old), checkpoint_id=path).result()
                dcp.load(state := state_of(job), checkpoint_id=path)
            restore(job, state)
        assert_equal(job.snapshot(), expected)
    job.train(2)


@on_ranks(2)
def test_saving_loading_and_quantizing_read_a_few_blocks_at_a_time(rank, tmp_path):
    source, read, most = collection(T=torch.randn(4000, 6)), host.HostBuffer.read, [0]
    expected = tables(quantize_inference_model(collection(T=tables(source)["T"])))

    def spy(buffer, rows):
        most[0] = max(most[0], len(rows))
        return read(buffer, rows)

    model = shard(source, cached("column_wise", 0.01))
    with (
        mock.patch.object(host.HostBuffer, "read", spy),
        mock.patch("sharding.checkpoint.writer.BLOCK_BYTES", 240),
        mock.patch.multiple("quant.float_tables", _BLOCK_VALUES=600, _READ_VALUES=600),
    ):
        checkpoint.save(tmp_path, model)
        checkpoint.load(tmp_path, model)
        model = quantize_inference_model(model)
    assert 0 < most[0] <= 320
    assert only_cache(model).statistics().capacity == 40
    assert_equal(tables(model), expected)


@pytest.mark.slow_after_first
@on_ranks(3)
@pytest.mark.parametrize("kind", ["sequence", "mean"])
def test_quantized_tables_of_every_width_serve_from_a_cache(rank, kind):
    case = Case(kind, None, rank)
    plan = cached("interleaved", 0.2, "bags")
    case.check(shard(case.unsharded, plan))
    case.check(case.quantize(shard(case.source, plan)))
    lazy = case.blank().to("meta")
    assert_equal(tables(shard(lazy, plan)), tables(shard(lazy, "row_wise")))


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", folder]
    if os.geteuid() or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a small disk takes root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill_up(model, saved, problem):
    total(model(batch(T=[[0]]))).backward()
    checkpoint.save(saved, model)
    before = {path: path.read_bytes() for path in saved.iterdir()}
    with pytest.raises(CacheError, match=f"failed in the cache of table 'T'.* {problem}"):
        for start in range(0, 2000, 100):
            total(model(batch(T=[[*range(start, start + 100)]]))).backward()
    with pytest.raises(CacheError, match="start again from the last checkpoint"):
        checkpoint.save(saved, model)
    assert {path: path.read_bytes() for path in saved.iterdir()} == before


def fused_on_meta(**options):
    source = EmbeddingCollection([EmbeddingConfig(2000, 64, "T")], "meta")
    optim.apply_optimizer_in_backward(optim.SGD, source.parameters(), {"lr": 1})
    return shard(source, cached("row_wise", 0.01), **options)


@pytest.mark.parametrize("mapped_bytes", [0, 2**40])
def test_a_full_disk_is_an_error_and_spoils_no_checkpoint(small_disk, mapped_bytes, tmp_path):
    with mock.patch.object(backing, "MAPPED_BYTES", mapped_bytes):
        model = fused_on_meta(cache_dir=small_disk)
    fill_up(model, tmp_path / "saved", "No space left")


def test_a_failed_write_is_an_error_and_spoils_no_checkpoint(tmp_path):
    with mock.patch.object(backing, "MAPPED_BYTES", 0):
        model = fused_on_meta()
    with mock.patch("os.pwrite", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        fill_up(model, tmp_path, "No space left")


@on_ranks(2)
def test_a_scratch_file_that_one_rank_cannot_make_raises_on_all(rank):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]) if rank else limits)
    try:
        with pytest.raises(CacheError, match=r"on rank 1: .*File too large.*cache_dir="):
            fused_on_meta()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@on_ranks(2)
def test_a_cached_table_stays_where_it_is_when_others_are_resharded(rank):
    job = Job({"T": cached("row_wise", 0.3), "U": "row_wise"}).train(0)
    before = job.snapshot()
    job.model.reshard(plan_for(job.model, {"T": cached("row_wise", 0.3), "U": "table_wise"}))
    assert_equal(job.snapshot(), before)
    with pytest.raises(PlannerError, match="'T' is cached before or after"):
        job.model.reshard(plan_for(job.model, "row_wise"))
    job.train(1)


@on_ranks(2)
def test_the_default_plan_caches_what_does_not_fit_once_it_has_a_folder(rank, tmp_path):
    def wrap(**options):
        configs = [EmbeddingConfig(10**6, 16, "T"), EmbeddingConfig(100, 16, "U")]
        with mock.patch("sharding.parallel.planning.device_memory_bytes", return_value=2**25):
            return DistributedModelParallel(EmbeddingCollection(configs, "meta"), **options)

    with pytest.raises(PlannerError, match="'T'"):
        wrap()
    model = wrap(cache_dir=tmp_path)
    assert list(find_caches(model)) == ["embeddings.T"]
    optimizer = optim.RowWiseAdagrad(model.parameters())
    total(model(batch(T=[[0, 999_999]], U=[[1]]))).backward()
    optimizer.step()
