"""Which threads are made patient, and which are moved."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from sharding.stages.scheduling import patient_threads
from tests.support.models import T, batch, collection, shard, total
from tests.support.ranks import on_ranks, own_peers

pytestmark = pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="only Linux has the policy")


def test_only_threads_that_start_in_the_block_are_patient_and_follow():
    cores = os.sched_getaffinity(0)
    with ThreadPoolExecutor(1) as earlier, ThreadPoolExecutor(1) as pool:
        with patient_threads():
            earlier.submit(int)
        with patient_threads() as escort:
            pool.submit(int)
        assert pool.submit(os.sched_getscheduler, 0).result() == os.SCHED_BATCH
        try:
            for core in sorted(cores)[:2]:
                os.sched_setaffinity(0, [core])
                escort.follow()
                assert pool.submit(os.sched_getaffinity, 0).result() == {core}
        finally:
            os.sched_setaffinity(0, cores)
        assert earlier.submit(os.sched_getaffinity, 0).result() == cores
    assert os.sched_getscheduler(0) == os.SCHED_OTHER


def test_a_thread_that_has_ended_is_left_alone():
    with ThreadPoolExecutor(1) as pool, patient_threads() as escort:
        pool.submit(int)
    (thread,) = escort.threads
    while os.path.exists(f"/proc/self/task/{thread}"):
        os.sched_yield()
    with mock.patch.object(os, "sched_setaffinity") as move:
        escort.follow()
    move.assert_not_called()


@on_ranks(2)
@pytest.mark.parametrize("shared_mib", [0, 64])
def test_a_step_moves_gloos_threads_only_if_they_carry_notes_and_never_its_own(rank, shared_mib):
    cores = os.sched_getaffinity(0)
    with own_peers(shared_mib) as options:
        before = set(os.listdir("/proc/self/task"))
        model = shard(collection(T=T), "row_wise", **options)
        total(model(batch(T=[[0, 7]]))).backward()
    started = set(os.listdir("/proc/self/task")) - before
    counts = {len(os.sched_getaffinity(int(thread))) for thread in started}
    assert counts == ({1, len(cores)} if shared_mib else {len(cores)})
    assert os.sched_getaffinity(0) == cores
