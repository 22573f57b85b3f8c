"""Which threads get the batch policy once the user opts in."""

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
def test_only_threads_that_start_in_the_block_get_the_policy():
    with ThreadPoolExecutor(1) as earlier, ThreadPoolExecutor(1) as pool:
        earlier.submit(int)
        with batch_scheduling():
            pool.submit(int)
        assert pool.submit(os.sched_getscheduler, 0).result() == os.SCHED_BATCH
        assert earlier.submit(os.sched_getscheduler, 0).result() == os.SCHED_OTHER
    assert os.sched_getscheduler(0) == os.SCHED_OTHER


@on_ranks(2)
def test_wrapping_gives_gloos_threads_the_policy_and_never_its_own(rank):
    with own_context(0) as options, mock.patch.dict(os.environ, OPTED_IN):
        before = set(os.listdir("/proc/self/task"))
        model = shard(collection(T=T), "row_wise", **options)
        total(model(batch(T=[[0, 7]]))).backward()
    started = set(os.listdir("/proc/self/task")) - before
    assert {os.sched_getscheduler(int(thread)) for thread in started} == {os.SCHED_BATCH}
    assert os.sched_getscheduler(0) == os.SCHED_OTHER


@pytest.mark.parametrize("value", ["", "0"])
def test_nothing_changes_unless_the_user_opts_in(value, monkeypatch):
    monkeypatch.setenv("SHARDWISE_PIN_THREADS", value)
    with batch_scheduling():
        assert os.sched_getscheduler(0) == os.SCHED_OTHER


@on_ranks(1, 2)
def test_a_bad_value_on_one_rank_is_named_on_every_rank(rank):
    with (
        mock.patch.dict(os.environ, SHARDWISE_PIN_THREADS=["yes", "0"][rank]),
        pytest.raises(ValueError, match=r"SHARDWISE_PIN_THREADS must be 1 .* or 0 .*'yes'"),
    ):
        shard(collection(T=T), "row_wise")
