"""An incremental save writes the rows that have changed, and no change is ever left out."""

import copy
import errno
import math
import os
import pickle
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from planner import DataType
from quant import quantize_checkpoint, quantize_inference_model
from sharding import FreqAwareEmbeddingBag, dynamic_rows, optim
from sharding.checkpoint import CheckpointError, load, refresh, save
from sharding.checkpoint.reader import Checkpoint
from sharding.tables.changes import changes_of
from tests.sharding.checkpoint.test_commands import command
from tests.support.dynamic import held, rows_of, sequences
from tests.support.jobs import Job
from tests.support.launches import interpreted
from tests.support.models import (
    LAYOUTS,
    assert_equal,
    batch,
    cached,
    collection,
    kernels,
    plan_for,
    shard,
    tables,
    total,
    trainer,
)
from tests.support.options import crossed, slow
from tests.support.ranks import on_ranks
from tests.support.saves import (
    as_if_large,
    assert_holds,
    barrier,
    folder_bytes,
    patched_rows,
    recipe,
)

WEIGHT = "embedding_bags.T.weight"
VALUES = torch.arange(4000.0).view(1000, 4)


def increment(folder, model, optimizer=None, **options):
    with as_if_large(**options):
        save(folder, model, optimizer, incremental=True)
    return patched_rows(folder)


def step(model, optimizer, *ids):
    total(model(batch(T=[list(ids)]))).backward()
    optimizer.step()
    optimizer.zero_grad()


def loaded(folder):
    load(folder, model := collection(T=VALUES * 0))
    barrier()
    return tables(model)


@crossed(
    world_size=[1, 2, 3, 4],
    layout=LAYOUTS,
    optimizer=["RowWiseAdagrad", "Adam", "SGD"],
    fused=[False, True],
    dynamic=[False, True],
    data_type=[DataType.FP32, DataType.BF16],
)
@pytest.mark.slow_after_first
@on_ranks()
def test_a_base_and_its_increments_load_under_another_plan(
    rank, layout, optimizer, fused, dynamic, data_type, tmp_path
):
    options = {"optimizer": optimizer, "fused": fused, "dynamic": dynamic, "data_type": data_type}
    job = Job(layout, recipe(**options)).train(0)
    assert increment(tmp_path, job.model, job.optimizers) is None
    for number in range(1, 4):
        job.train(2 * number, 2 * number + 1)
        # Beside tables this small, three increments would be folded.
        rows = increment(tmp_path, job.model, job.optimizers, **{"tracking.FOLD_RATIO": math.inf})
        # Two steps read 24 ids on each rank, and as many may expire.
        assert 0 < max(map(len, rows.values())) <= 48 * job.model._context.world_size
    assert_holds(tmp_path, job, layouts="brick" if layout == "column_wise" else "column_wise")


@on_ranks(2)
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    "choice", ["auto", "torch", pytest.param("triton", marks=[interpreted, pytest.mark.slow])]
)
@pytest.mark.parametrize("layout", ["row_wise", *slow(cached("column_wise", 0.01))])
def test_only_the_touched_rows_and_their_state_are_written(rank, layout, choice, fused, tmp_path):
    with kernels(choice):
        model, optimizer = trainer(collection(T=VALUES), (layout,), optim.Adagrad, fused, lr=1)
        increment(tmp_path, model, optimizer)
        for ids in ([3, 999], [], [4, 4, 600]):
            step(model, optimizer, *ids[rank:])
            rows = sorted(set(ids))
            expected = {WEIGHT: rows, f"{WEIGHT}:sum": rows} if ids else {}
            assert increment(tmp_path, model, optimizer) == expected
        assert_equal(loaded(tmp_path), tables(model))


@pytest.mark.parametrize("layout", [None, "row_wise", cached("row_wise", 0.01)])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam])
def test_torchs_sparse_optimizers_say_their_rows_with_a_closure_too(kind, layout, tmp_path):
    model = shard(collection(T=VALUES), layout) if layout else collection(T=VALUES)
    optimizer = kind(model.parameters(), lr=1)
    step(model, optimizer, 1)
    increment(tmp_path, model, optimizer)
    step(model, optimizer, 7, 5, 7)
    optimizer.step(lambda: total(model(batch(T=[[8]]))).backward())
    optimizer.zero_grad()
    optimizer.step(closure=lambda: total(model(batch(T=[[9]]))).backward())
    assert set(map(tuple, increment(tmp_path, model, optimizer).values())) == {(5, 7, 8, 9)}
    assert_equal(loaded(tmp_path), tables(model))


def with_momentum(model, weight):
    optimizer = torch.optim.SGD([weight], lr=1, momentum=0.5)
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    weight.grad = None


WRITES = {
    "one row": lambda model, weight: weight.__setitem__(501, 0),
    "a view": lambda model, weight: model.state_dict()[WEIGHT][501].zero_(),
    "all through data": lambda model, weight: weight.data.mul_(2).add_(1),
    "new data": lambda model, weight: setattr(weight, "data", weight + 1),
    "a state dict": lambda model, weight: model.load_state_dict({WEIGHT: -VALUES}),
    "a reset": lambda model, weight: model.reset_parameters(),
    "momentum": with_momentum,
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("then_steps", [False, True])
def test_a_write_that_does_not_say_its_rows_is_saved_too(write, then_steps, tmp_path):
    model = collection(T=VALUES)
    optimizer = optim.SGD(model.parameters(), lr=1)
    for folder in "ab":
        increment(tmp_path / folder, model)
    with torch.no_grad():
        WRITES[write](model, next(model.parameters()))
    if then_steps:
        step(model, optimizer, 2)
    for folder in "ab":
        increment(tmp_path / folder, model)
        assert_equal(loaded(tmp_path / folder), tables(model))
    assert increment(tmp_path / "a", model) == {}


def test_in_a_small_model_even_one_row_written_through_data_is_found(tmp_path):
    save(tmp_path, model := collection(T=VALUES), incremental=True)
    next(model.parameters()).data[501, 1] = float("nan")
    save(tmp_path, model, incremental=True)
    assert loaded(tmp_path)["T"][501, 1].isnan()
    save(tmp_path, model, incremental=True)
    assert patched_rows(tmp_path) == {}


def test_a_cached_table_knows_the_rows_of_any_write(tmp_path):
    def build():
        return FreqAwareEmbeddingBag.from_pretrained(VALUES, freeze=False, cache_ratio=0.01)

    increment(tmp_path, bag := build())
    bag.weight.data[torch.tensor([900, 3])] = -1.0
    assert increment(tmp_path, bag) == {"weight": [3, 900]}
    load(tmp_path, other := build())
    assert_equal(other.weight.detach().clone(), bag.weight.detach().clone())


@on_ranks(2)
def test_a_load_or_new_optimizer_state_is_not_missed(rank, tmp_path):
    job = Job("row_wise", recipe(optimizer="Adam")).train(0)
    state = copy.deepcopy(job.optimizers[0].state_dict())
    save(tmp_path / "early", job.model, job.optimizers)
    for change in (
        lambda: job.optimizers[0].load_state_dict(state),
        lambda: load(tmp_path / "early", job.model, job.optimizers),
    ):
        increment(tmp_path / "run", job.train(1, 2).model, job.optimizers)
        change()
        increment(tmp_path / "run", job.model, job.optimizers)
        assert_holds(tmp_path / "run", job)
    # State that was left out of one save has no base in the next.
    assert increment(tmp_path / "run", job.train(3).model, False) is not None
    assert increment(tmp_path / "run", job.train(4).model, job.optimizers) is None
    assert_holds(tmp_path / "run", job)


@on_ranks(2)
def test_changes_outlast_failed_saves_other_folders_and_resharding(rank, tmp_path):
    model, optimizer = trainer(collection(T=VALUES), ("row_wise",), optim.Adagrad, True, lr=1)
    increment(tmp_path / "a", model)
    step(model, optimizer, 1)
    for number in range(5):
        increment(tmp_path / str(number), model)
    step(model, optimizer, 2)
    full = OSError(errno.ENOSPC, "No space left on device")
    for _ in range(9):
        with (
            mock.patch("os.fsync", side_effect=full if rank == 0 else None),
            pytest.raises(CheckpointError, match="No space left"),
        ):
            increment(tmp_path / "0", model)
    save(tmp_path / "plain", model)
    for number, layout in enumerate(["column_wise", "data_parallel", "table_wise"]):
        model.reshard(plan_for(model.module, layout))
        step(model, optimizer, 700 + number)
    assert increment(tmp_path / "a", model)[WEIGHT] == [1, 2, 700, 701, 702]
    assert increment(tmp_path / "0", model)[WEIGHT] == [2, 700, 701, 702]
    for folder in "a0":
        assert_equal(loaded(tmp_path / folder), tables(model))


@on_ranks(2)
def test_a_write_to_one_column_shard_outlasts_resharding(rank, tmp_path):
    model = shard(collection(T=VALUES), "column_wise")
    increment(tmp_path, model)
    if rank == 1:
        next(model.parameters()).detach()[501] = 0
    model.reshard(plan_for(model.module, "row_wise"))
    increment(tmp_path, model)
    assert_equal(loaded(tmp_path), tables(model))


def test_a_save_is_full_unless_the_folders_last_was_this_models(tmp_path):
    first, second = collection(T=VALUES), collection(T=-VALUES)
    save(tmp_path, first)
    assert [increment(tmp_path, each) for each in (first, first)] == [None, {}]
    assert [increment(tmp_path, each) for each in (second, first)] == [None, None]
    for twin in (copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        assert [increment(tmp_path, each) for each in (twin, first)] == [None, None]
    save(tmp_path, first)
    assert (len(os.listdir(tmp_path)), increment(tmp_path, first)) == (2, {})
    assert refresh(tmp_path, second) == 11


def test_a_job_that_asks_for_no_increment_keeps_no_marks(tmp_path):
    save(tmp_path, model := collection(T=VALUES))
    load(tmp_path, model)
    assert changes_of(next(model.parameters())) is None


@on_ranks(2)
def test_ranks_must_agree_on_the_kind_of_save(rank, tmp_path):
    with pytest.raises(ValueError, match="ranks 0 and 1 save in different ways"):
        save(tmp_path, shard(collection(T=VALUES), "row_wise"), incremental=rank == 0)


@pytest.mark.parametrize("saves", [60, *slow(1_000)])
def test_increments_are_folded_in_and_serving_keeps_up(saves, tmp_path):
    values = torch.randn(4_000, 16)
    model, optimizer = trainer(collection(T=values), ("table_wise",), optim.Adagrad, True, lr=1)
    serving, sizes, kinds = quantize_inference_model(collection(T=-values)), [], []
    with mock.patch("os.fsync"), mock.patch("sharding.checkpoint.tracking.PATCH_COST_BYTES", 0):
        for number in range(1, saves + 1):
            step(model, optimizer, *torch.randint(4_000, (150,)).tolist())
            save(tmp_path, model, incremental=True)
            sizes.append(folder_bytes(tmp_path))
            kinds.append(len(os.listdir(tmp_path)) == 2)
            if number % 7 < 3 or number == saves:
                assert refresh(tmp_path, serving) == number
    assert max(sizes) < 2.1 * sizes[0]
    assert saves / 15 < sum(kinds) < saves / 8
    load(tmp_path, fresh := collection(T=values))
    assert_equal(tables(fresh), tables(model))
    assert_equal(tables(serving), tables(quantize_inference_model(fresh)))


def test_many_small_increments_are_folded_in_before_they_slow_a_load(tmp_path):
    model, counts = collection(T=VALUES), []
    for _ in range(12):
        save(tmp_path, model, incremental=True)
        with Checkpoint(tmp_path) as checkpoint:
            counts.append(len(checkpoint.manifest.increments))
    assert counts == [*range(9), 0, 1, 2]


@pytest.mark.parametrize("layout", [None, "table_wise"])
def test_evicted_and_expired_ids_do_not_come_back(layout, tmp_path):
    def build(capacity=256):
        return sequences(capacity, 16, ttl_steps=3)

    model = shard(build(), layout) if layout else build()
    optimizer, serving = optim.Adagrad(model.parameters(), lr=1), build().eval()
    generator, wrote = torch.Generator().manual_seed(0), []
    for number in range(40):
        ids = torch.randint(
            150 + 900 * (number > 25), (100 if number > 25 else 12,), generator=generator
        )
        rows_of(model, *ids.tolist()).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        wrote.append(increment(tmp_path, model, optimizer) is not None)
        refresh(tmp_path, serving)
        with torch.no_grad():
            assert_equal(rows_of(serving, *range(1_050)), rows_of(model, *range(1_050)))
        load(tmp_path, fresh := build())
        assert_equal(dict(fresh.state_dict()), dict(model.state_dict()))
    assert sum(wrote) > 25
    if not wrote[-1]:
        rows_of(model, 5_000).sum().backward()
        optimizer.step()
        assert increment(tmp_path, model, optimizer)
    load(tmp_path, larger := build(1_024))
    assert held(larger) == held(model)
    assert_equal(dynamic_rows(larger, "t")[1], dynamic_rows(model, "t")[1])


def test_tied_tables_are_written_once_and_may_be_untied(tmp_path):
    def build(values):
        return torch.nn.ModuleDict({"a": collection(T=values), "b": collection(T=values)})

    model = build(VALUES)
    holder, weight = model.b.embedding_bags["T"], model.a.embedding_bags["T"].weight
    optimizer = optim.SGD(model.parameters(), lr=1)
    for tied in (holder.weight, weight, torch.nn.Parameter(-VALUES)):
        holder.weight = tied
        for row in (3, 4):
            step(model.a, optimizer, row)
            increment(tmp_path, model)
            load(tmp_path, other := build(VALUES * 0))
            assert_equal(dict(other.state_dict()), dict(model.state_dict()))


def test_the_commands_and_a_mapped_load_read_a_base_with_its_increments(tmp_path, capsys):
    run, plan = tmp_path / "run", tmp_path / "plan.json"
    model, optimizer = trainer(collection(T=VALUES), ("table_wise",), optim.Adagrad, True, lr=1)
    for ids in ([], [*range(0, 1000, 9)], [9, 999]):
        step(model, optimizer, *ids)
        increment(run, model)
    command("inspect", run)
    command("verify", run)
    text = capsys.readouterr().out
    assert text.count("in 2 increment(s)") == 2 and "save number 3" in text
    plan.write_text(plan_for(collection(T=VALUES), "column_wise", ranks=2).to_json())
    with as_if_large():
        command("convert", run, tmp_path / "whole.safetensors")
        command("convert", run, tmp_path / "columns", "--plan", plan)
        quantize_checkpoint(run, tmp_path / "int8")
    assert_equal(load_file(tmp_path / "whole.safetensors")[WEIGHT], tables(model)["T"])
    assert_equal(loaded(tmp_path / "columns"), tables(model))
    serving, mapped = (quantize_inference_model(collection(T=VALUES)) for _ in range(2))
    load(tmp_path / "int8", serving)
    assert_equal(tables(serving), tables(quantize_inference_model(collection(**tables(model)))))

    increment(tmp_path / "mapped", serving)
    with mock.patch.object(type(changes := changes_of(next(serving.parameters()))), "check"):
        changes.check.return_value = False
        changes.before_rows(torch.tensor([5]))
        next(serving.parameters())[5] = 7
        assert increment(tmp_path / "mapped", serving) == {WEIGHT: [5]}
    load(tmp_path / "mapped", mapped, mmap=True)
    assert_equal(tables(mapped), tables(serving))


def test_a_value_in_an_increment_that_would_overflow_is_refused(tmp_path):
    model = collection(T=VALUES)
    increment(tmp_path, model)
    step(model, optim.SGD(model.parameters(), lr=1e6), 7)
    increment(tmp_path, model)
    narrow = collection(T=-VALUES, config={"data_type": DataType.FP16})
    for call in (load, refresh):
        with pytest.raises(CheckpointError, match=r"holds -999972.0 in .* wider type"):
            call(tmp_path, narrow)
        assert_equal(tables(narrow)["T"], (-VALUES).half())


@pytest.mark.parametrize("when", ["pre", "post"])
def test_what_an_optimizers_hook_writes_is_saved(when, tmp_path):
    (weight,) = (model := collection(T=VALUES)).parameters()
    optimizer = torch.optim.SGD([weight], lr=1)

    def hook(*_):
        weight.detach()[3] = -1

    getattr(optimizer, f"register_step_{when}_hook")(hook)
    increment(tmp_path, model, optimizer)
    step(model, optimizer, 7)
    increment(tmp_path, model, optimizer)
    assert_equal(loaded(tmp_path), tables(model))


@pytest.mark.parametrize("pattern", ["part-00000001*", "part-00000002*", "increment-00000002*"])
@pytest.mark.parametrize("damage", [os.unlink, lambda file: os.truncate(file, 9)])
def test_no_increment_is_added_to_a_folder_that_has_lost_a_file(pattern, damage, tmp_path):
    model, optimizer = trainer(collection(T=VALUES), ("table_wise",), optim.SGD, True, lr=1)
    for expected in (None, {WEIGHT: [1]}, {WEIGHT: [1]}):
        step(model, optimizer, 1)
        assert increment(tmp_path, model) == expected
    damage(next(tmp_path.glob(pattern)))
    assert increment(tmp_path, model) is None
    assert_equal(loaded(tmp_path), tables(model))


def test_tying_two_tables_makes_the_next_save_a_full_one(tmp_path):
    model = torch.nn.ModuleDict({"a": collection(T=VALUES), "b": collection(T=-VALUES)})
    increment(tmp_path, model)
    model.b.embedding_bags["T"].weight = model.a.embedding_bags["T"].weight
    assert [increment(tmp_path, model) for _ in range(2)] == [None, {}]
