"""Whatever cuts a save short, the old or the new checkpoint is there, whole."""

import errno
import fcntl
import os
import resource
import shutil
import signal
import sys
import threading
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sharding import checkpoint
from sharding.checkpoint import CheckpointError, async_save, load, refresh, save
from sharding.checkpoint.saving import commit, lock_folder, write
from sharding.checkpoint.snapshot import take_snapshot
from sharding.optim import Adagrad
from tests.support.models import (
    T,
    U,
    assert_equal,
    batch,
    collection,
    kernels,
    shard,
    tables,
    total,
    trainer,
)
from tests.support.options import exhaustive
from tests.support.ranks import Group, on_ranks
from tests.support.saves import as_if_large

EFFECTS = {"open", "write", "flush", "fsync", "replace", "unlink", "mkdir", "flock", "allgather"}
WIDE = torch.arange(64.0 * 64).view(64, 64)


def version(number, layout=None):
    """Return a model and an optimizer whose every value tells its number."""
    model = collection(T=T * number, U=U * number)
    model = shard(model, layout) if layout else model
    optimizer = Adagrad(model.parameters(), lr=number, initial_accumulator_value=number)
    if not layout:
        # Only a sharded table has state before its first step.
        (0 * total(model(batch(T=[[0]], U=[[0]])))).backward()
        optimizer.step()
    return model, optimizer


def loaded_version(folder):
    model, optimizer = version(9)
    number = load(folder, model, optimizer).extras
    assert_equal(tables(model), {"T": T * number, "U": U * number})
    assert [state["sum"].unique().item() for state in optimizer.state.values()] == [number] * 2
    assert optimizer.param_groups[0]["lr"] == number
    return number


def save_until(folder, victim, point):
    """Save version 2. One rank is killed before its `point`-th effect on a file or a peer."""
    with kernels("torch"):
        job, effects = version(2, "row_wise"), []

    def watch(frame, event, function):
        is_effect = event == "c_call" and function.__name__ in EFFECTS
        if is_effect or (event == "call" and frame.f_code.co_name == "all_gather_object"):
            if dist.get_rank() == victim and len(effects) == point:
                os.kill(os.getpid(), signal.SIGKILL)
            effects.append(event)

    sys.setprofile(watch)
    save(folder, *job, extras=2)
    sys.setprofile(None)
    return len(effects)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_a_rank_killed_at_any_point_leaves_the_old_or_the_new_checkpoint(victim, tmp_path):
    def attempt(point):
        save(tmp_path, *version(1), extras=1)
        # That save has also removed whatever the killed one left.
        assert len(os.listdir(tmp_path)) == 2
        with Group(2, start="forkserver") as group:
            return group.outcomes(save_until, tmp_path, victim, point, grace_s=60)

    points, found = attempt(None)[victim][1], []
    for point in range(points):
        outcomes = attempt(point)
        assert outcomes[victim][0] == "died"
        found.append(loaded_version(tmp_path))
        if (victim, point) == (0, points - 1):
            # Rank 0 unlocks the folder only after the other has learned that the save is whole.
            assert (outcomes[1][0], found[-1]) == ("ok", 2)
        else:
            assert "ExchangeError" in outcomes[1 - victim][1]
    assert points >= 20
    assert found == sorted(found)
    assert set(found) == {1, 2}


def train_and_save_until(folder, kind, victim, point):
    """Save a base and an increment, and train. The next save is killed, in whichever thread."""
    rows, effects = range(64 if kind == "fold" else 2), []
    with kernels("torch"), as_if_large():
        model, _ = trainer(collection(T=WIDE), ("row_wise",), Adagrad, True, lr=1)

        def step(*ids):
            total(model(batch(T=[list(ids)]))).backward()
            return tables(model)["T"]

        save(folder, model, incremental=True)
        old = step(0, 63)
        save(folder, model, incremental=True)
        new = step(*rows, 63)

        def watch(frame, event, function):
            is_effect = event == "c_call" and function.__name__ in EFFECTS
            if is_effect and frame.f_globals["__name__"].startswith(("sharding", "pathlib")):
                if dist.get_rank() == victim and len(effects) == point:
                    os.kill(os.getpid(), signal.SIGKILL)
                effects.append(event)

        with mock.patch("sharding.checkpoint.writer.BLOCK_BYTES", 2**20):
            threading.setprofile(watch)
            sys.setprofile(watch)
            if kind == "increment":
                save(folder, model, incremental=True)
            else:
                async_save(folder, model, incremental=kind != "background").result(100)
            sys.setprofile(None)
    return len(effects), old, new


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["increment", "fold", *exhaustive("background", "both")])
@pytest.mark.parametrize("victim", [0, *exhaustive(1)])
def test_a_kill_at_any_write_of_an_increment_a_fold_or_a_background_save(kind, victim, tmp_path):
    def attempt(point):
        with Group(2, start="forkserver") as group:
            return group.outcomes(train_and_save_until, tmp_path, kind, victim, point, grace_s=60)

    (points, old, new), found, serving = attempt(None)[victim][1], [], collection(T=-WIDE)
    assert (len(list(tmp_path.glob("increment-*"))) == 2) == (kind in ("increment", "both"))
    for point in range(points):
        outcomes = attempt(point)
        assert outcomes[victim][0] == "died"
        assert "ExchangeError" in outcomes[1 - victim][1]
        load(tmp_path, model := collection(T=-WIDE), False)
        refresh(tmp_path, serving)
        found.append(torch.equal(tables(model)["T"], new))
        assert_equal(tables(model)["T"], new if found[-1] else old)
        assert_equal(tables(serving), tables(model))
    assert found == sorted(found)
    # Only a background save's exchanges are among the points, and its last follows the commit.
    assert set(found) == ({False} if victim and kind == "increment" else {False, True})


@pytest.mark.parametrize("call", [save, async_save])
@pytest.mark.parametrize("rows", [1, 64])
def test_a_disk_that_fills_at_any_sync_of_an_increment_or_a_fold_loses_nothing(
    call, rows, tmp_path
):
    model, optimizer = trainer(collection(T=WIDE), ("table_wise",), Adagrad, True, lr=1)
    for good_syncs in range(4 + (rows == 1)):
        save(tmp_path, model, incremental=True)
        old = tables(model)
        total(model(batch(T=[list(range(rows))]))).backward()
        results = [None] * good_syncs + [OSError(errno.ENOSPC, "No space left on device")]
        with (
            mock.patch("os.fsync", side_effect=results),
            pytest.raises(CheckpointError, match="No space left"),
        ):
            if future := call(tmp_path, model, optimizer, incremental=True):
                future.result(60)
        load(tmp_path, other := collection(T=-WIDE), False)
        assert_equal(tables(other), tables(model) if good_syncs == 3 + (rows == 1) else old)
        save(tmp_path, model, incremental=True)
        load(tmp_path, other, False)
        assert_equal(tables(other), tables(model))
        save(tmp_path, model)


@on_ranks(2)
def test_a_save_changes_the_checkpoint_only_when_it_commits(rank, tmp_path):
    def folder():
        dist.barrier()
        found = loaded_version(tmp_path), len(os.listdir(tmp_path))
        dist.barrier()
        return found

    save(tmp_path, *version(1, "row_wise"), extras=1)
    group = dist.group.WORLD
    snapshot = take_snapshot(tmp_path, *version(2, "column_wise"), 2, group)
    assert folder() == (1, 3)
    # The first save ends as a killed one does, and the second removes its files.
    for commits in (False, True):
        with lock_folder(tmp_path, group) as begun:
            files = write(nullcontext([each.item() for each in snapshot.sources]), begun, group)
            assert folder() == (1, 5)
            if commits:
                commit(snapshot, begun, files, group)
    assert folder() == (2, 3)


@pytest.mark.slow_after_first
@on_ranks(2)
@pytest.mark.parametrize(("victim", "room"), [(0, 0), (1, 0), (1, 500), (0, 1000)])
def test_a_disk_that_fills_up_raises_everywhere_and_keeps_the_old(rank, victim, room, tmp_path):
    # A rank's part takes under 1,000 bytes here, and the manifest more.
    save(tmp_path, *version(1, "row_wise"), extras=1)
    job, files = version(2, "column_wise"), sorted(os.listdir(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]) if rank == victim else limits)
    try:
        name = "manifest.json" if room == 1000 else "safetensors"
        with pytest.raises(CheckpointError, match=f"cannot write .*{name}"):
            save(tmp_path, *job, extras=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    dist.barrier()
    assert (loaded_version(tmp_path), sorted(os.listdir(tmp_path))) == (1, files)
    dist.barrier()
    save(tmp_path, *job, extras=2)
    assert loaded_version(tmp_path) == 2


@pytest.mark.parametrize("good_syncs", range(4))
def test_a_lack_of_space_that_shows_only_on_syncing_loses_nothing(good_syncs, tmp_path):
    save(tmp_path, *version(1), extras=1)
    results = [None] * good_syncs + [OSError(errno.ENOSPC, "No space left on device")]
    with (
        mock.patch("os.fsync", side_effect=results),
        pytest.raises(CheckpointError, match="No space left"),
    ):
        save(tmp_path, *version(2), extras=2)
    assert loaded_version(tmp_path) == (2 if good_syncs == 3 else 1)


def test_a_reader_always_finds_a_whole_checkpoint_while_two_writers_take_turns(tmp_path):
    def write(number):
        job = version(number)
        for _ in range(15):
            save(tmp_path, *job, extras=number)

    save(tmp_path, *version(1), extras=1)
    writers = [threading.Thread(target=write, args=(number,)) for number in (2, 3)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        loaded_version(tmp_path)
    assert loaded_version(tmp_path) in (2, 3)
    assert len(os.listdir(tmp_path)) == 2


def test_other_files_are_left_alone_and_a_copy_opens_anywhere(tmp_path):
    folder = tmp_path / "new" / "naïve run"
    assert not checkpoint.exists(folder)
    save(str(folder), *version(1), extras=1)
    (folder / "model.safetensors").write_text("mine")
    save(folder, *version(2), extras=2)
    assert checkpoint.exists(folder)
    assert (folder / "model.safetensors").read_text() == "mine"
    assert loaded_version(shutil.move(folder, tmp_path / "moved")) == 2


def test_what_is_not_a_checkpoint_is_neither_loaded_nor_overwritten(tmp_path):
    model, file = torch.nn.Linear(1, 1), tmp_path / "manifest.json"
    for path, problem in ((tmp_path / "absent", "no such folder"), (tmp_path, "no save to it has")):
        with pytest.raises(CheckpointError, match=problem):
            load(path, model)
    file.write_text("{}")
    for call in (save, load):
        with pytest.raises(CheckpointError, match="it is a file"):
            call(file, model)
        with pytest.raises(CheckpointError, match="not a shardwise manifest"):
            call(tmp_path, model)
    assert file.read_text() == "{}"


@on_ranks(2)
def test_ranks_must_share_the_folder(rank, tmp_path):
    job, own = version(1, "row_wise"), tmp_path / str(rank)
    own.mkdir()
    with pytest.raises(CheckpointError, match="give every rank the same folder"):
        save(own, *job)
    save(own, *version(1))
    with pytest.raises(CheckpointError, match="ranks 0 and 1 opened different checkpoints"):
        load(own, *job)


def test_where_a_folder_cannot_be_locked_a_file_is(tmp_path):
    def flock_as_on_nfs(descriptor, operation, flock=fcntl.flock):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        flock(descriptor, operation)

    with (
        mock.patch("fcntl.flock", flock_as_on_nfs),
        lock_folder(tmp_path, None),
        (tmp_path / "save.lock").open("r+") as other,
        pytest.raises(BlockingIOError),
    ):
        fcntl.flock(other.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "No locks available")):
        save(tmp_path, *version(1), extras=1)
    assert loaded_version(tmp_path) == 1


@pytest.mark.parametrize(
    ("call", "function", "number", "way_out"),
    [
        (save, "os.fsync", errno.ENOSPC, "free some space or write to another place"),
        (save, "pathlib.Path.open", errno.EMFILE, "raise .* `ulimit -n`"),
        (load, "sharding.checkpoint.reader._is_plain_file", errno.EMFILE, "raise .* `ulimit -n`"),
        (
            load,
            "sharding.checkpoint.reader._is_plain_file",
            errno.ESTALE,
            "let no other host replace files on NFS",
        ),
    ],
)
def test_an_error_of_the_system_gives_its_own_way_out(call, function, number, way_out, tmp_path):
    save(tmp_path, *version(1))
    with (
        mock.patch(function, side_effect=OSError(number, os.strerror(number))),
        pytest.raises(CheckpointError, match=f"{os.strerror(number)}; {way_out}"),
    ):
        call(tmp_path, *version(2))
