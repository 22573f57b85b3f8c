"""The thread of a background save: turns, failures, and the end of the process."""

import errno
import multiprocessing
import os
import threading
from concurrent.futures import Future
from unittest import mock

import pytest
import torch

from sharding.checkpoint import CheckpointError, async_save, exists, load, save
from tests.sharding.checkpoint.test_commit import loaded_version, version
from tests.support.models import torchrun
from tests.support.ranks import on_ranks
from tests.support.saves import barrier, held_writer

FULL = OSError(errno.ENOSPC, "No space left on device")


@on_ranks(2)
@pytest.mark.parametrize("call", [save, async_save])
def test_a_second_save_waits_for_the_first(rank, call, tmp_path):
    jobs, extras = [version(number, "row_wise") for number in (1, 2)], {"number": 1}
    with held_writer() as is_free:
        first = async_save(tmp_path / "a", *jobs[0], extras=extras)
        extras["number"] = 9
        assert isinstance(first, Future) and not first.cancel() and not exists(tmp_path / "a")
        with pytest.raises(TimeoutError):
            first.result(0.01)
        barrier()
        threading.Timer(0.1, is_free.set).start()
        call(tmp_path / "b", *jobs[1], extras=2)
        assert first.done()
    assert load(tmp_path / "a", *version(9)).extras == {"number": 1}
    assert loaded_version(tmp_path / "b") == 2


@on_ranks(2)
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("asking", [(), (0,), (0, 1)])
def test_a_failure_reaches_every_rank_once(rank, victim, asking, tmp_path):
    save(tmp_path, *version(1, "row_wise"), extras=1)
    job, files = version(2, "row_wise"), sorted(os.listdir(tmp_path))
    with mock.patch("os.fsync", side_effect=FULL if rank == victim else None):
        future = async_save(tmp_path, *job, extras=2, incremental=True)
        if rank in asking:
            with pytest.raises(CheckpointError, match="No space left"):
                future.result(60)
        assert loaded_version(tmp_path) == 1
    if len(asking) < 2:
        with pytest.raises(CheckpointError, match="No space left"):
            save(tmp_path, *job, extras=2)
    barrier()
    assert sorted(os.listdir(tmp_path)) == files
    async_save(tmp_path, *job, extras=2, incremental=True).result(60)
    assert loaded_version(tmp_path) == 2


@on_ranks(2)
def test_bad_arguments_are_refused_at_the_call(rank, tmp_path):
    with pytest.raises(TypeError, match="extras is a object"):
        async_save(tmp_path, *version(1, "row_wise"), extras=object() if rank else None)
    async_save(tmp_path, *version(1, "row_wise"), extras=1).result(60)


def test_a_process_forked_during_a_save_keeps_no_lock_and_waits_for_nothing(tmp_path):
    context = multiprocessing.get_context("fork")
    may_end = context.Event()
    with held_writer():
        future = async_save(tmp_path, *version(1), extras=1)
        (child := context.Process(target=may_end.wait, args=(100,))).start()
    future.result(60)
    save(tmp_path, *version(2), extras=2)
    assert child.is_alive()
    may_end.set()
    child.join(60)
    assert (child.exitcode, loaded_version(tmp_path)) == (0, 2)


PROGRAM = """
import os, sys, time
import torch, torch.distributed as dist
from sharding import checkpoint

dist.init_process_group("gloo")
model, sync = torch.nn.Linear(2, 1), os.fsync
torch.nn.init.ones_(model.weight), torch.nn.init.ones_(model.bias)
checkpoint.save(sys.argv[1], model, extras=1, process_group=dist.group.WORLD)
os.fsync = lambda file: (time.sleep(0.2), sync(file if sys.argv[2] == "works" else -1))
checkpoint.async_save(sys.argv[1], model, extras=2, process_group=dist.group.WORLD)
dist.destroy_process_group()
sys.stderr = sys.stdout
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["works", "fails"])
def test_a_program_that_ends_at_once_finishes_its_save_or_says_why_not(ending, tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    printed = torchrun(program, tmp_path / "run", ending)
    assert printed.count("The last async_save failed") == 2 * (ending == "fails")
    assert load(tmp_path / "run", torch.nn.Linear(2, 1)).extras == 1 + (ending == "works")
