"""Which threads get the batch policy, and which are pinned, once the user opts in."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from sharding.comm.affinity import batch_scheduling
from tests.support.models import T, batch, collection, shard, total
from tests.support.ranks import on_ranks, own_context

pytestmark = pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="only Linux has the policy")
OPTED_IN = {"SHARDWISE_PIN_THREADS": "1"}


@mock.patch.dict(os.environ, OPTED_IN)
def test_only_threads_that_start_in_the_block_get_the_policy_and_are_pinned():
    cores = os.sched_getaffinity(0)
    with ThreadPoolExecutor(1) as earlier, ThreadPoolExecutor(1) as pool:
        with batch_scheduling():
            earlier.submit(int)
        with batch_scheduling() as pinner:
            pool.submit(int)
        assert pool.submit(os.sched_getscheduler, 0).result() == os.SCHED_BATCH
        try:
            for core in sorted(cores)[:2]:
                os.sched_setaffinity(0, [core])
                pinner.pin_to_current_core()
                assert pool.submit(os.sched_getaffinity, 0).result() == {core}
        finally:
            os.sched_setaffinity(0, cores)
        assert earlier.submit(os.sched_getaffinity, 0).result() == cores
    assert os.sched_getscheduler(0) == os.SCHED_OTHER


@mock.patch.dict(os.environ, OPTED_IN)
def test_a_thread_that_has_ended_is_left_alone():
    with ThreadPoolExecutor(1) as pool, batch_scheduling() as pinner:
        pool.submit(int)
    (thread,) = pinner.threads
    while os.path.exists(f"/proc/self/task/{thread}"):
        os.sched_yield()
    with mock.patch.object(os, "sched_setaffinity") as move:
        pinner.pin_to_current_core()
    move.assert_not_called()


@on_ranks(2)
@pytest.mark.parametrize("shared_mib", [0, 64])
def test_a_step_moves_gloos_threads_only_if_they_carry_headers_and_never_its_own(rank, shared_mib):
    cores = os.sched_getaffinity(0)
    with own_context(shared_mib) as options, mock.patch.dict(os.environ, OPTED_IN):
        before = set(os.listdir("/proc/self/task"))
        model = shard(collection(T=T), "row_wise", **options)
        total(model(batch(T=[[0, 7]]))).backward()
    started = set(os.listdir("/proc/self/task")) - before
    counts = {len(os.sched_getaffinity(int(thread))) for thread in started}
    assert counts == ({1, len(cores)} if shared_mib else {len(cores)})
    assert os.sched_getaffinity(0) == cores


@pytest.mark.parametrize("value", ["", "0"])
def test_nothing_changes_unless_the_user_opts_in(value, monkeypatch):
    monkeypatch.setenv("SHARDWISE_PIN_THREADS", value)
    with batch_scheduling() as pinner:
        assert (pinner, os.sched_getscheduler(0)) == (None, os.SCHED_OTHER)


@on_ranks(1, 2)
def test_a_bad_value_on_one_rank_is_named_on_every_rank(rank):
    with (
        mock.patch.dict(os.environ, SHARDWISE_PIN_THREADS=["yes", "0"][rank]),
        pytest.raises(ValueError, match=r"SHARDWISE_PIN_THREADS must be 1 .* or 0 .*'yes'"),
    ):
        shard(collection(T=T), "row_wise")
