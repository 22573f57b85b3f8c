"""Messages through pipes arrive whole and in order, and no failure leaves a rank waiting."""

import logging
import os
import signal
import sys
from contextlib import nullcontext
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sharding import ExchangeError
from sharding.comm.pipes import open_pipes
from sharding.comm.shm import SharedMemoryTransport
from tests.support.models import T, assert_equal, batch, collection, shard
from tests.support.ranks import Group, on_ranks, own_context

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares memory")


def new_pipes():
    return open_pipes([dist.new_group()])[0]


def message(sender, receiver, number, size):
    return bytes([sender, receiver, number]) * size


@on_ranks(3)
def test_messages_longer_than_a_pipe_and_abandoned_ones_keep_their_order(rank):
    pipes, others = new_pipes(), [other for other in range(3) if other != rank]
    sizes = [0, 1, 100_000, 5, 30_000]
    waits = [
        pipes.exchange([message(rank, other, n, size * rank) for other in others], "the test")
        for n, size in enumerate(sizes)
    ]
    for n in (3, 0, 4, 2):
        assert waits[n]() == [message(other, rank, n, sizes[n] * other) for other in others]
        dist.barrier()


@on_ranks(2)
def test_a_message_of_another_length_is_refused(rank):
    sizes = [8 * (1 + rank) * (other != rank) for other in range(2)]
    sent, received = torch.zeros(2, 1 + rank, dtype=torch.int64)
    with pytest.raises(ExchangeError, match="are in different exchanges"):
        new_pipes().all_to_all(sent, sizes, received, sizes, "the test")()


@on_ranks(2)
def test_a_timeout_is_the_groups_and_the_late_rank_fails_at_once(rank):
    pipes = new_pipes()
    if rank == 0:
        pipes.group.set_timeout(timedelta(seconds=0.2))
        with pytest.raises(ExchangeError, match=r"Timed out after 0\.2 s of waiting for rank 1"):
            pipes.exchange([b"first"], "the test")()
    dist.barrier()
    if rank == 1:
        assert pipes.exchange([b"first"], "the test")() == [b"first"]
    with pytest.raises(ExchangeError, match="Timed out" if rank == 0 else "rank 0 has closed"):
        pipes.exchange([b"second"], "the test")()


@on_ranks(2)
def test_a_failure_is_noticed_while_another_holder_keeps_the_pipe_open(rank):
    pipes = new_pipes()
    held = os.dup(pipes._peers[0].writer.fileno())
    if rank == 0:
        pipes.close()
    with pytest.raises(ExchangeError):
        pipes.exchange([b""], "the test")()
    dist.barrier()
    os.close(held)


def _die(size):
    pipes = new_pipes()
    wait = pipes.exchange([bytes(size)] if dist.get_rank() == 0 else [b""], "the test")
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(ExchangeError, match="rank 1 has closed"):
        wait()
        pipes.exchange([b""], "the test")()


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 10**6])
def test_a_dead_rank_is_noticed_by_one_that_reads_or_writes(size):
    with Group(2, start="forkserver") as group:
        assert group.outcomes(_die, size, grace_s=60) == [("ok", None), ("died", None)]


@on_ranks(2)
def test_without_pipes_all_ranks_use_the_process_group(rank):
    refusal = mock.patch("os.pipe2", side_effect=OSError(24, "Too many open files"))
    warning = mock.patch.object(logging.getLogger("sharding"), "warning")
    with own_context(64) as options, warning as told, refusal if rank else nullcontext():
        model = shard(collection(False, T=T), "row_wise", **options)
    assert not isinstance(model._context.results, SharedMemoryTransport)
    assert_equal(model(batch(T=[[7, 0]]))["T"].values(), T[[7, 0]])
    assert ["Too many open files" in each.args[0] for each in told.mock_calls] == [True] * (
        not rank
    )
