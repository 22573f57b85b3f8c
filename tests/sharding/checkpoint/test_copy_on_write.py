"""A background save holds the state at its call, whatever trains afterwards."""

import contextlib
import copy
import threading
from unittest import mock

import pytest
import torch

from planner import DataType
from quant import quantize_inference_model
from quant.codec import encode
from sharding import EmbeddingBagCollection, EmbeddingBagConfig, optim
from sharding.checkpoint import (
    CheckpointError,
    async_save,
    copy_on_write,
    load,
    refresh,
    save,
    tracking,
)
from sharding.tables.changes import changes_of
from tests.sharding.checkpoint.test_tracking import VALUES, WEIGHT, WRITES, loaded, step
from tests.support.dynamic import held, rows_of, sequences
from tests.support.jobs import Job
from tests.support.launches import interpreted
from tests.support.models import (
    LAYOUTS,
    assert_equal,
    cached,
    collection,
    kernels,
    plan_for,
    shard,
    tables,
    trainer,
)
from tests.support.options import crossed
from tests.support.ranks import on_ranks
from tests.support.sanitizer import sanitized
from tests.support.saves import as_if_large, assert_holds, held_writer, patched_rows, recipe


@crossed(
    world_size=[2, 1, 3, 4],
    layout=LAYOUTS,
    optimizer=["RowWiseAdagrad", "Adam"],
    fused=[True, False],
    store=["memory", "cache", "dynamic"],
    incremental=[False, True],
    data_type=[DataType.FP32, DataType.FP16],
)
@pytest.mark.slow_after_first
@on_ranks()
def test_training_changes_nothing_in_the_save_and_the_save_nothing_in_training(
    rank, layout, optimizer, fused, store, incremental, data_type, tmp_path
):
    options = {"optimizer": optimizer, "fused": fused, "data_type": data_type}
    own = recipe(dynamic=store == "dynamic", **options)
    layouts = cached(layout, 0.02) if store == "cache" and layout != "data_parallel" else layout
    job, undisturbed = Job(layouts, own).train(0), Job(layouts, own).train(0, 1, 2, 1, 2, 3, 4)
    with as_if_large():
        save(tmp_path, job.model, job.optimizers, incremental=incremental)
        expected = job.train(1, 2).snapshot()
        with held_writer(after=rank):
            future = async_save(tmp_path, job.model, job.optimizers, incremental=incremental)
            job.train(1, 2, 3)
            assert not future.done()
        job.train(4)
        assert future.result(60) is None
        assert (patched_rows(tmp_path) is not None) == incremental
        assert_holds(tmp_path, job, expected)
        assert_equal(job.snapshot(), undisturbed.snapshot())
        async_save(tmp_path, job.model, job.optimizers, incremental=incremental)
        assert_holds(tmp_path, job)
    assert all(bool(changes_of(p)) == incremental for p in job.model.module.ebc.parameters())


def save_and_refresh(layout, fused, folder, device):
    source = collection(T=VALUES)
    if fused:
        optim.apply_optimizer_in_backward(optim.Adagrad, source.parameters(), {"lr": 1})
    model = shard(source, layout, device=device)
    optimizer = model.fused_optimizer if fused else optim.Adagrad(model.parameters(), lr=1)
    served = quantize_inference_model(shard(collection(T=-VALUES), "row_wise", device=device))
    with as_if_large():
        for number, rows in enumerate((None, [5, *range(890, 920)]), 1):
            step(model, optimizer, 5, 900)
            expected = {"T": tables(model)["T"].cpu()}
            with held_writer(after=3 if rows is None else 0):
                future = async_save(folder, model, optimizer, incremental=True)
                step(model, optimizer, 5, *range(890, 920))
            future.result(60)
            assert (patched_rows(folder) or {}).get(WEIGHT) == rows
            assert_equal(loaded(folder), expected)
            assert refresh(folder, served) == number
            assert_equal(tables(served)["T"].cpu(), encode(expected["T"], DataType.INT8))


@pytest.mark.parametrize("layout", ["table_wise", cached("table_wise", 0.01)])
@pytest.mark.parametrize(
    "choice", ["torch", pytest.param("triton", marks=[interpreted, pytest.mark.slow])]
)
def test_with_the_other_kernels(choice, layout, tmp_path):
    with sanitized() if choice == "triton" else kernels(choice):
        save_and_refresh(layout, True, tmp_path, "cpu")


@pytest.mark.parametrize("layout", [None, "table_wise", cached("table_wise", 0.01)])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam])
def test_under_torchs_optimizers(kind, layout, tmp_path):
    model = shard(collection(T=VALUES), layout) if layout else collection(T=VALUES)
    optimizer = kind(model.parameters(), lr=1)
    with as_if_large(), held_writer():
        future = async_save(tmp_path, model, optimizer)
        step(model, optimizer, 7, 7, 900)
    future.result(60)
    assert_equal(loaded(tmp_path)["T"], VALUES)


@pytest.mark.parametrize("layout", ["table_wise", cached("table_wise", 0.05)])
def test_a_writer_that_races_with_updates_in_little_memory(layout, tmp_path):
    model, optimizer = trainer(collection(T=VALUES), (layout,), optim.Adam, True, lr=1)
    budgets, make = [], copy_on_write._Budget
    with (
        as_if_large(**{"copy_on_write.MIN_PRESERVED_BYTES": 1_500}),
        mock.patch.object(
            copy_on_write, "_Budget", lambda n: budgets.append(make(n)) or budgets[-1]
        ),
    ):
        for _ in range(10):
            expected, future = tables(model), async_save(tmp_path, model)
            while not future.done():
                step(model, optimizer, *torch.randint(1000, (60,)).tolist())
                assert budgets[-1].free_bytes >= 0
            future.result()
            assert_equal(loaded(tmp_path), expected)
    assert all(each.free_bytes == each.total_bytes <= 8_000 for each in budgets)


@pytest.mark.parametrize("write", ["one row", "a view", "all through data"])
def test_a_write_by_hand_to_a_large_table_fails_the_save(write, tmp_path):
    save(tmp_path, collection(T=-VALUES))
    model = collection(T=VALUES)
    with as_if_large(), held_writer(), torch.no_grad():
        future = async_save(tmp_path, model, optim.SGD(model.parameters()))
        WRITES[write](model, next(model.parameters()))
    with pytest.raises(CheckpointError, match=f"{WEIGHT}.* written to during a background save"):
        future.result(60)
    assert_equal(loaded(tmp_path)["T"], -VALUES)


@pytest.mark.parametrize("is_small", [False, True])
def test_a_small_table_or_one_with_no_optimizer_may_be_written_by_hand(is_small, tmp_path):
    model = collection(T=VALUES)
    optimizer = optim.SGD(model.parameters()) if is_small else None
    with as_if_large(**{"copy_on_write.COPIED_BYTES": 2**20 * is_small}), held_writer():
        future = async_save(tmp_path, model, optimizer)
        next(model.parameters()).data.zero_()
    future.result(60)
    assert_equal(loaded(tmp_path)["T"], VALUES)


@pytest.mark.parametrize("write", ["a state dict", "a reset", "momentum"])
def test_a_change_of_all_rows_waits_for_the_writer(write, tmp_path):
    model = collection(T=VALUES)
    with as_if_large(), held_writer() as is_free:
        future = async_save(tmp_path, model, optim.SGD(model.parameters()))
        threading.Timer(0.1, is_free.set).start()
        WRITES[write](model, next(model.parameters()))
    future.result(60)
    assert_equal(loaded(tmp_path)["T"], VALUES)


@on_ranks(2)
@pytest.mark.parametrize("change", ["reshard", "load", "optimizer"])
def test_so_do_resharding_and_loading(rank, change, tmp_path):
    job = Job("row_wise", recipe(optimizer="Adam")).train(0)
    save(tmp_path / "early", job.model, job.optimizers)
    state, expected = copy.deepcopy(job.optimizers[0].state_dict()), job.train(1).snapshot()
    with as_if_large(), held_writer() as is_free:
        future = async_save(tmp_path / "run", job.model, job.optimizers)
        threading.Timer(0.1, is_free.set).start()
        if change == "reshard":
            job.model.reshard(plan_for(job.model.module, "column_wise"))
        elif change == "load":
            load(tmp_path / "early", job.model, job.optimizers)
        else:
            job.optimizers[0].load_state_dict(state)
        job.train(1)
    future.result(60)
    assert_holds(tmp_path / "run", job, expected)


def test_a_cached_table_with_an_init_fn_is_written_before_training_goes_on(tmp_path):
    config = EmbeddingBagConfig(1000, 4, "T", init_fn=torch.nn.init.normal_)
    model = shard(EmbeddingBagCollection([config], device="meta"), cached("table_wise", 0.01))
    with as_if_large():
        future = async_save(tmp_path, model)
        changes = changes_of(next(model.parameters()))
        assert changes is None or changes.snapshot is None
        future.result(60)
    assert_equal(loaded(tmp_path), tables(model))


@on_ranks(2)
def test_a_dynamic_table_admits_ids_after_resharding_during_a_save(rank, tmp_path):
    model, _ = trainer(sequences(1024, 4), ("row_wise",), optim.SGD, True, lr=1)
    with held_writer():
        future = async_save(tmp_path, model)
        model.reshard(plan_for(model.module, "table_wise"))
        rows_of(model, *range(100)).sum().backward()
    future.result(60)
    load(tmp_path, saved := sequences(1024, 4), False)
    assert (held(saved), held(model)) == ([], list(range(100)))


def test_a_frozen_table_may_be_trained_and_the_directory_changed_during_a_save(tmp_path):
    (weight,) = (model := collection(T=VALUES).requires_grad_(False)).parameters()
    watching = mock.patch.object(
        tracking, "watch_steps_of_saved_tables", wraps=tracking.watch_steps_of_saved_tables
    )
    with as_if_large(), held_writer(), watching as watch:
        with contextlib.chdir(tmp_path):
            future = async_save("run", model)
        step(model, torch.optim.SGD([weight.requires_grad_()], lr=1), 7)
    future.result(60)
    # An earlier test may have installed the hooks.
    watch.assert_called()
    assert_equal(loaded(tmp_path / "run"), {"T": VALUES})
