"""Every form of transport delivers the same bytes, by `send` and by `offer` and `fetch`."""

import numpy as np
import pytest
import torch

from sharding.comm.context import ShardingContext, local_contexts
from tests.support.ranks import on_ranks, own_context

CPU = torch.device("cpu")


def message(sender, receiver):
    return [10 * sender + receiver] * (sender + 2 * receiver) * (sender != receiver)


def filled(context):
    messages = [message(context.rank, rank) for rank in range(context.world_size)]
    buffer = context.results.new_buffer(list(map(len, messages)))
    for rank, values in enumerate(messages):
        buffer.part(rank).copy_(torch.tensor(values))
    return buffer


def expected(context):
    return [message(rank, context.rank) for rank in range(context.world_size)]


def recv_bytes(context):
    return list(map(len, expected(context)))


def contents(buffer):
    return [buffer.part(rank).tolist() for rank in range(len(buffer.sizes))]


@on_ranks(3)
@pytest.mark.parametrize("shared_mib", [0, 64])
def test_ranks_in_several_processes(rank, shared_mib):
    with own_context(shared_mib) as options:
        context = ShardingContext(options["process_group"], CPU, None)
    transport, sizes = context.results, recv_bytes(context)
    assert contents(transport.send(filled(context), sizes, 1, "the test")()) == expected(context)
    for is_late in (False, rank == 1):
        buffer = filled(context)
        lease = transport.offer(None if is_late else buffer, 2)
        headers = np.delete(context.gather(lease.header, "the test"), rank, axis=0)
        received = transport.fetch(lease, buffer, headers, sizes, "the test")()
        assert contents(received) == expected(context)


def test_ranks_in_one_process():
    contexts = local_contexts([CPU] * 3)
    waits = [each.results.send(filled(each), recv_bytes(each), 1, "the test") for each in contexts]
    assert [contents(wait()) for wait in waits] == list(map(expected, contexts))


@on_ranks(3)
@pytest.mark.parametrize("shared_mib", [0, 64])
def test_large_and_small_parts_arrive_together_and_after_an_abandoned_exchange(rank, shared_mib):
    with own_context(shared_mib) as options:
        transport = ShardingContext(options["process_group"], CPU, None).dense

    def part(sender, receiver):
        # Only ranks 0 and 2 have much for each other.
        count = 100_000 + sender if sender + receiver == 2 else sender
        return torch.arange(count, dtype=torch.int32) + 7 * sender + receiver

    sent, wanted = (
        [part(*pair) for pair in pairs]
        for pairs in ([(rank, other) for other in range(3)], [(other, rank) for other in range(3)])
    )
    sizes = [[each.nbytes for each in parts] for parts in (sent, wanted)]
    for _ in range(2):
        received = torch.zeros_like(torch.cat(wanted))
        wait = transport.all_to_all(torch.cat(sent), sizes[0], received, sizes[1], "the test")
    wait()
    assert torch.equal(received, torch.cat(wanted))
