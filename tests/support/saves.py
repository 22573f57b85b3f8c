"""Making small models take the paths that large ones take in incremental and background saves."""

import os
import threading
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch.distributed as dist

from sharding.checkpoint import load, saving
from sharding.checkpoint.reader import Checkpoint
from tests.support.jobs import Job, Recipe
from tests.support.models import assert_equal, world_size

LIMITS = {
    # Otherwise all of a small table is compared with a copy, which would hide a missing mark.
    "tracking.SAMPLE_BYTES": 1,
    "tracking.PATCH_COST_BYTES": 0,
    "copy_on_write.COPIED_BYTES": 0,
    "writer.BLOCK_BYTES": 512,
    "staging.READ_VALUES": 200,
    "staging.STAGED_BYTES": 2_000,
}


def recipe(**changes):
    """Return one whose steps touch few of its rows."""
    return Recipe(**{"bag_shape": (900, 6), "sequence_shape": (512, 3)} | changes)


@contextmanager
def as_if_large(**others):
    with ExitStack() as stack:
        for name, value in (LIMITS | others).items():
            stack.enter_context(mock.patch(f"sharding.checkpoint.{name}", value))
        yield


@contextmanager
def held_writer(after=0):
    """Stop a background save's writer after so many reads, until the block ends."""
    write, is_free, reads = saving.write_rank_file, threading.Event(), []

    def held(read):
        def wrapper(box):
            if len(reads) >= after:
                assert is_free.wait(120)
            reads.append(box)
            return read(box)

        return wrapper

    def write_slowly(folder, save_id, rank, items):
        return write(folder, save_id, rank, [i._replace(read=held(i.read)) for i in items])

    with mock.patch.object(saving, "write_rank_file", write_slowly):
        try:
            yield is_free
        finally:
            is_free.set()


def barrier():
    if world_size() > 1:
        dist.barrier()


def patched_rows(folder):
    """Return, by tensor, the rows in the folder's last save, or `None` if that is a full one."""
    with Checkpoint(folder) as checkpoint:
        manifest = checkpoint.manifest
        found = {
            str(key): sorted(
                {
                    row
                    for patch in checkpoint.patches(
                        key, [tuple(map(range, tensor.shape))], len(manifest.increments) - 1
                    )
                    for row in patch.rows.tolist()
                }
            )
            for key, tensor in manifest.tensors.items()
            if manifest.increments
        }
    barrier()
    return {key: rows for key, rows in found.items() if rows} if manifest.increments else None


def assert_holds(folder, job, expected=None, layouts="column_wise"):
    """Assert that a new job that loads the folder has the state of `job`, or the `expected` one."""
    resumed = Job(layouts, job.recipe, seed=7)
    load(folder, resumed.model, resumed.optimizers)
    assert_equal(resumed.snapshot(), job.snapshot() if expected is None else expected)


def folder_bytes(folder):
    return sum(each.stat().st_size for each in os.scandir(folder))
