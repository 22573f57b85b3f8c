"""A refreshed model equals one loaded afresh, and what serves meanwhile sees old or new rows."""

import errno
import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from planner import DataType
from quant import quantize_checkpoint, quantize_inference_model, shard_quant_model
from sharding import FreqAwareEmbeddingBag, full_state_dict, optim
from sharding.checkpoint import CheckpointError, async_save, load, refresh, refreshing, save
from sharding.checkpoint.format import digest_of_fields
from sharding.checkpoint.reader import Checkpoint
from tests.sharding.checkpoint.test_commands import command
from tests.sharding.checkpoint.test_tracking import VALUES, WEIGHT, increment, step
from tests.support.dynamic import held, rows_of, sequences
from tests.support.jobs import Job, Model
from tests.support.models import (
    LAYOUTS,
    assert_equal,
    batch,
    cached,
    collection,
    outputs,
    plan_for,
    shard,
    tables,
    trainer,
)
from tests.support.options import crossed
from tests.support.ranks import on_ranks
from tests.support.saves import as_if_large, barrier, recipe

STORED = Path(__file__).with_name("stored")


def in_form(model, form, layout, width):
    """Return a model for serving: whole, on the ranks, behind caches, or on local devices."""
    if form in ("ranks", "cached"):
        is_cached = form == "cached" and layout != "data_parallel"
        model = shard(
            model, lambda t: cached(layout, 0.1)(t) if is_cached and not t.dynamic else layout
        )
    model = quantize_inference_model(model, quantization_dtype=width) if width else model
    if form == "devices" and width:
        model = shard_quant_model(model, sharding_plan=plan_for(model, layout, ranks=4))[0]
    return model.eval()


def results(model, ids=range(512)):
    model, features = (
        getattr(model, "module", model),
        batch(T=[[n] for n in ids], U=[[n] for n in ids]),
    )
    with torch.no_grad():
        return outputs(model.ebc(features)) | outputs(model.ec(features))


@crossed(
    world_size=[2, 1, 3],
    form=["ranks", "whole", "cached", "devices"],
    width=["int8", None, "int4", "fp16"],
    saved=["column_wise", "row_wise", "brick"],
    layout=LAYOUTS,
    dynamic=[False, True],
)
@pytest.mark.slow_after_first
@on_ranks()
def test_a_refreshed_model_equals_one_loaded_afresh(
    rank, form, width, saved, layout, dynamic, tmp_path
):
    job = Job(saved, recipe(dynamic=dynamic, fused=True))
    serving, number = in_form(Model(job.recipe), form, layout, width), 0
    with as_if_large():
        for saves in (1, 1, 3):
            for _ in range(saves):
                number += 1
                save(tmp_path, job.train(number).model, job.optimizers, incremental=True)
            assert refresh(tmp_path, serving) == number
            load(tmp_path, fresh := Model(job.recipe), False)
            fresh = in_form(fresh, "whole", None, width)
            assert_equal(dict(full_state_dict(serving)), dict(full_state_dict(fresh)))
            assert_equal(results(serving), results(fresh))
            barrier()


def trained(folder, *steps):
    """Return a model that has saved a base and then an increment for each list of ids."""
    model = collection(T=VALUES)
    optimizer = optim.SGD(model.parameters(), lr=1)
    for ids in ([], *steps):
        step(model, optimizer, *ids)
        increment(folder, model)
    return model, optimizer


def test_only_what_is_new_is_read(tmp_path):
    (model, optimizer), serving = trained(tmp_path, [1]), collection(T=-VALUES)
    assert refresh(tmp_path, serving) == 2
    old = set(tmp_path.glob("*-0*"))
    step(model, optimizer, 2)
    increment(tmp_path, model)
    for file in old:
        file.unlink()
    assert refresh(tmp_path, serving) == 3
    assert_equal(tables(serving), tables(model))
    for file in tmp_path.glob("*-0*"):
        file.unlink()
    assert refresh(tmp_path, serving) == 3


@pytest.mark.parametrize("layout", [None, "table_wise", cached("table_wise", 0.1)])
@pytest.mark.parametrize("change", ["step", "load", "write", "another folder", "an older copy"])
def test_a_model_that_has_changed_since_is_read_whole_again(change, layout, tmp_path):
    model, optimizer = trained(tmp_path / "run", [1])
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    save(tmp_path / "other", collection(T=VALUES * 2))
    serving = shard(collection(T=-VALUES), layout) if layout else collection(T=-VALUES)
    folder, expected = tmp_path / "run", tables(model)
    step(model, optimizer, 2)
    increment(folder, model)
    refresh(folder, serving)
    if change == "step":
        step(serving, optim.SGD(serving.parameters(), lr=1), 500)
    elif change == "load":
        load(tmp_path / "other", serving)
    elif change == "write":
        serving.state_dict()[WEIGHT][500] = 0
    elif change == "another folder":
        refresh(tmp_path / "other", serving)
    if change == "an older copy":
        folder = tmp_path / "copy"
    else:
        expected = tables(model)
    refresh(folder, serving)
    assert_equal(tables(serving), expected)


def test_a_dynamic_table_that_has_admitted_ids_or_has_another_capacity(tmp_path):
    model, forms = sequences(512, 4), [sequences(size, 4) for size in (512, 2_048, 1_000)]
    optimizer = optim.SGD(model.parameters(), lr=1)
    for number in range(3):
        rows_of(model, *range(10 * number, 10 * number + 20)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        increment(tmp_path, model)
        for serving in forms:
            rows_of(serving, -5)
            with mock.patch("sharding.checkpoint.staging._REHASHED_ROWS", 256):
                refresh(tmp_path, serving)
            assert held(serving) == held(model)
            with torch.no_grad():
                assert_equal(rows_of(serving, *range(-9, 60)), rows_of(model, *range(-9, 60)))


@on_ranks(2)
def test_rows_of_which_an_increment_has_only_some_columns(rank, tmp_path):
    model = shard(collection(T=VALUES), cached("column_wise", 0.1))
    serving = quantize_inference_model(collection(T=-VALUES))
    increment(tmp_path, model)
    refresh(tmp_path, serving)
    barrier()
    if rank:
        next(model.parameters()).data[7] = -1
    assert increment(tmp_path, model) == {WEIGHT: [7]}
    refresh(tmp_path, serving)
    assert_equal(tables(serving), tables(quantize_inference_model(collection(**tables(model)))))


def test_earlier_formats_and_quantized_checkpoints(tmp_path):
    expected, serving = Model(Job(None).recipe), quantize_inference_model(Model(Job(None).recipe))
    load(STORED / "format-1/training", expected, False)
    expected = dict(quantize_inference_model(expected).state_dict())
    quantize_checkpoint(STORED / "format-1/training", tmp_path)
    for folder in (STORED / "format-1/training", tmp_path, tmp_path):
        assert refresh(folder, serving) == 1
        assert_equal(dict(serving.state_dict()), expected)
    with pytest.raises(CheckpointError, match="INT8 rows do not load into an FP32 table"):
        refresh(tmp_path, Model(Job(None).recipe))


def test_names_that_differ_and_a_model_built_in_inference_mode(tmp_path):
    save(tmp_path, torch.nn.ModuleDict({"a": collection(T=VALUES), "head": torch.nn.Linear(1, 1)}))
    with torch.inference_mode():
        serving = torch.nn.ModuleDict({"b": quantize_inference_model(collection(T=-VALUES))})
    with pytest.raises(CheckpointError, match=r"(?s)unexpected: 'head.weight'.*strict=False"):
        refresh(tmp_path, serving, rename={"a": "b"})
    refresh(tmp_path, serving, rename={"a": "b"}, strict=False)
    assert_equal(tables(serving), tables(quantize_inference_model(collection(T=VALUES))))


def _flip_last_byte(file):
    file.write_bytes(file.read_bytes()[:-2] + b"x}")


@pytest.mark.parametrize("pattern", ["part-00000003-*", "increment-00000003-*"])
@pytest.mark.parametrize("damage", [Path.unlink, _flip_last_byte, lambda f: os.truncate(f, 99)])
@pytest.mark.parametrize("is_first", [False, True])
def test_a_damaged_increment_changes_nothing(pattern, damage, is_first, tmp_path):
    (model, optimizer), serving = trained(tmp_path), collection(T=-VALUES)
    if not is_first:
        refresh(tmp_path, serving)
    before = tables(serving)
    for ids in ([1], [2, 3], [4]):
        step(model, optimizer, *ids)
        increment(tmp_path, model)
    (file,) = tmp_path.glob(pattern)
    whole = file.read_bytes()
    damage(file)
    for call in (refresh, load):
        with pytest.raises(CheckpointError, match=file.name):
            call(tmp_path, serving)
        assert_equal(tables(serving), before)
    with pytest.raises(SystemExit, match=file.name):
        command("verify", tmp_path)
    file.write_bytes(whole)
    refresh(tmp_path, serving)
    assert_equal(tables(serving), tables(model))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"box": [[0, 2000], [0, 4]]}, "is outside"),
        ({"box": [[5, 1000], [0, 4]]}, "has rows outside"),
        ({"box": [[0, 1000]]}, "is no box"),
        ({"count": 900}, "does not fit"),
        ({"count": -1}, "a patch's rows"),
        ({"rows": ["../x", 64, 1, ["0"]]}, "not one of its files"),
    ],
)
def test_an_index_that_has_the_right_digest_is_still_checked(change, problem, tmp_path):
    trained(tmp_path, [1, 9])
    (file,), head = tmp_path.glob("increment-*"), tmp_path / "manifest.json"
    index, manifest = json.loads(file.read_text()), json.loads(head.read_text())
    index["patches"][0] |= change
    file.write_text(json.dumps(index))
    manifest["increments"][0][1] = digest_of_fields({n: index[n] for n in ("files", "patches")})
    fields = {k: v for k, v in manifest.items() if k not in ("format", "version", "digest")}
    head.write_text(json.dumps(manifest | {"digest": digest_of_fields(fields)}))
    with pytest.raises(CheckpointError, match=problem):
        refresh(tmp_path, collection(T=VALUES))


@on_ranks(2)
def test_a_row_that_cannot_be_quantized_changes_nothing_on_any_rank(rank, tmp_path):
    model, optimizer = trainer(collection(T=VALUES), ("row_wise",), optim.SGD, True, lr=1e9)
    serving = quantize_inference_model(shard(collection(T=-VALUES), "row_wise"))
    before = tables(serving)
    increment(tmp_path, model)
    step(model, optimizer, 700)
    increment(tmp_path, model)
    with pytest.raises(ValueError, match="row 700 of table 'T' runs from"):
        refresh(tmp_path, serving)
    assert_equal(tables(serving), before)


def test_a_full_scratch_disk_changes_nothing(tmp_path):
    trained(tmp_path)
    with (
        as_if_large(),
        mock.patch("tempfile.TemporaryFile", side_effect=OSError(errno.ENOSPC, "No space left")),
        pytest.raises(CheckpointError, match=r"No space left; .* set SHARDWISE_CACHE_DIR"),
    ):
        refresh(tmp_path, serving := collection(T=-VALUES))
    assert_equal(tables(serving)["T"], -VALUES)


def test_a_fold_during_a_refresh_makes_it_start_again(tmp_path):
    trained(tmp_path, [1])
    saves, stage = [collection(T=VALUES * 2)], refreshing._stage

    def after_a_save(*arguments):
        while saves:
            save(tmp_path, saves.pop())
        stage(*arguments)

    serving = collection(T=-VALUES)
    with mock.patch.object(refreshing, "_stage", after_a_save):
        assert refresh(tmp_path, serving) == 3
    assert_equal(tables(serving)["T"], VALUES * 2)


def counting_job(rows=600):
    """Return a model in which step `n` sets the rows `n` modulo 3 to `n`, and the step."""
    model = collection(False, T=torch.zeros(rows, 8))
    weight, optimizer = next(model.parameters()), optim.SGD(model.parameters(), lr=1)

    def advance(number):
        ids = torch.arange(number % 3, rows, 3)
        change = weight.detach()[ids] - number
        weight.grad = torch.sparse_coo_tensor(
            ids[None], change, weight.shape, check_invariants=True
        )
        optimizer.step()

    return model, advance


def version_seen(serving, rows=600):
    """Return the step that a lookup of all rows finds, having checked that it finds only one."""
    with torch.no_grad():
        values = serving(batch(T=[list(range(rows))]))["T"].values()
    number = int(values.max())
    expected = (number - (number - torch.arange(rows)) % 3).clamp(min=0).float()
    assert_equal(values, expected[:, None].expand(-1, 8))
    return number


@pytest.mark.parametrize(
    ("form", "width"), [("whole", None), ("whole", "int8"), ("devices", "int8"), ("ranks", None)]
)
def test_threads_that_serve_during_saves_folds_and_refreshes_see_whole_versions(
    form, width, tmp_path
):
    (model, advance), is_done = counting_job(), threading.Event()
    serving = in_form(counting_job()[0], form, "column_wise", width)
    save(tmp_path, model, incremental=True)

    def repeat(action):
        found = [action()]
        while not is_done.wait(0.001):
            found.append(action())
        return [*found, action()]

    with as_if_large(), mock.patch("os.fsync"), ThreadPoolExecutor() as pool:
        numbers = pool.submit(repeat, lambda: refresh(tmp_path, serving))
        threads = 1 if form == "ranks" else 2
        seen = [pool.submit(repeat, lambda: version_seen(serving)) for _ in range(threads)]
        try:
            for number in range(1, 25):
                advance(number)
                async_save(tmp_path, model, incremental=True)
                is_done.wait(0.02)
            load(tmp_path, counting_job()[0])
        finally:
            is_done.set()
    assert all(each.result() == sorted(each.result()) for each in (numbers, *seen))
    assert (numbers.result()[-1], version_seen(serving)) == (25, 24)


@on_ranks(2)
def test_ranks_that_serve_in_one_thread_and_refresh_in_another_switch_together(rank, tmp_path):
    (model, advance), serving = counting_job(), shard(counting_job()[0], "column_wise").eval()
    votes = dist.new_group()

    def refresh_each_step():
        for number in range(1, 12):
            if rank == 0:
                advance(number)
                save(tmp_path, model, incremental=True)
            dist.barrier(votes)
            assert refresh(tmp_path, serving) == number

    with as_if_large(), ThreadPoolExecutor() as pool:
        refreshes, is_done = pool.submit(refresh_each_step), torch.zeros(1)
        while not is_done:
            version_seen(serving)
            dist.all_reduce(is_done.fill_(refreshes.done()), dist.ReduceOp.MIN)
        refreshes.result()
    assert version_seen(serving) == 11


@on_ranks(2)
def test_ranks_must_refresh_from_the_same_folder(rank, tmp_path):
    save(tmp_path / str(rank), collection(T=VALUES))
    with pytest.raises(CheckpointError, match="ranks 0 and 1 opened different checkpoints"):
        refresh(tmp_path / str(rank), shard(collection(T=VALUES), "row_wise"))


def test_a_float_type_converts(tmp_path):
    model, _ = trained(tmp_path, [1])
    serving = collection(T=-VALUES, config={"data_type": DataType.BF16})
    refresh(tmp_path, serving)
    assert_equal(tables(serving)["T"], tables(model)["T"].bfloat16())
    with Checkpoint(tmp_path) as checkpoint:
        assert checkpoint.manifest.version == 2


@pytest.mark.parametrize("part", ["", "tables", "head"])
def test_a_model_built_in_inference_mode_is_refreshed_after_a_rollback(part, tmp_path):
    def build(sign):
        return nn.ModuleDict({"tables": collection(T=sign * VALUES), "head": nn.Linear(1, 1)})

    save(tmp_path, new := build(1))
    with torch.inference_mode():
        refresh(tmp_path, model := build(0))
        model.get_submodule(part).load_state_dict(build(-1).get_submodule(part).state_dict())
        refresh(tmp_path, model)
    assert_equal(dict(model.state_dict()), dict(new.state_dict()))


def test_a_model_with_a_wrapper_inside_and_a_gate_of_its_own(tmp_path):
    def build(values):
        inner = shard(nn.ModuleDict({"bags": collection(T=values)}), "table_wise")
        return nn.ModuleDict({"inner": inner, "_gate": nn.Linear(1, 1)})

    save(tmp_path, build(VALUES))
    quantize_inference_model((model := build(-VALUES)).inner)
    refresh(tmp_path, model)
    assert_equal(tables(model.inner), tables(quantize_inference_model(collection(T=VALUES))))


@pytest.mark.parametrize("is_bag", [False, True])
def test_a_cached_table_serves_while_all_of_it_is_refreshed(is_bag, tmp_path):
    def build(value):
        values = torch.full((20_000, 4), value)
        if is_bag:
            return FreqAwareEmbeddingBag.from_pretrained(values, cache_ratio=0.05)
        return shard(collection(T=values), cached("table_wise", 0.05))

    def serve():
        while not stop.is_set():
            ids = torch.randint(20_000, (64, 4))
            with torch.no_grad():
                found = model(ids) if is_bag else model(batch(T=ids.tolist())).values()
            assert len(found.unique()) == 1

    model, stop = build(0.0), threading.Event()
    for value in range(2):
        save(tmp_path / str(value), build(value + 1.0))
    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(serve)
        try:
            for number in range(8):
                refresh(tmp_path / str(number % 2), model)
        finally:
            stop.set()
        serving.result(60)


@on_ranks(2)
def test_a_late_rank_passes_its_own_collection_to_reach_a_sharded_one(rank, tmp_path):
    model = nn.ModuleDict(
        {"own": collection(T=VALUES), "shared": shard(collection(T=VALUES), "row_wise").module}
    )
    save(tmp_path, model)

    @torch.no_grad()
    def request():
        time.sleep(0.6 * rank)
        return [each(batch(T=[[1, 900]])).values() for each in model.values()]

    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(request)
        time.sleep(0.2)
        refresh(tmp_path, model)
        assert_equal(*answer.result(60))
