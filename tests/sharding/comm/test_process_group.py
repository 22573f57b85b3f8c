"""How many collectives a step takes, and what happens when one cannot complete."""

import os
import signal
import sys
import time
from functools import partial
from itertools import cycle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

from sharding.comm.pipes import PipeTransport
from sharding.optim import SGD, RowWiseAdagrad, apply_optimizer_in_backward
from tests.support.models import LAYOUTS, T, batch, collection, shard, total, trainer
from tests.support.ranks import Group, on_ranks, own_context

slow = partial(pytest.param, marks=pytest.mark.slow)


def trace_step(count, layouts, route, pooled, kind, **options):
    """Return the name of every event in one training step of `count` tables."""
    values = {f"t{index}": torch.ones(9, 8) for index in range(count)}
    source = collection(pooled, **values)
    apply_optimizer_in_backward(kind, source.parameters(), {})
    model = shard(source, dict(zip(values, cycle(layouts))), route, **options)
    bags = batch(**{name: [[0, 8], [4]] for name in values})
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        total(model(bags)).backward()
    return [event.name for event in trace.events()]


@pytest.mark.slow
@on_ranks(2, pytest.param(4, marks=pytest.mark.exhaustive))
@pytest.mark.parametrize(
    ("pooled", "route"), [(True, "rows"), slow(True, "bags"), slow(False, "rows")]
)
@pytest.mark.parametrize("shared_mib", [0, 64])
def test_collectives_do_not_grow_with_tables_or_layouts(rank, pooled, route, shared_mib):
    def collectives(count, layouts, kind):
        real = PipeTransport.exchange
        with mock.patch.object(PipeTransport, "exchange", side_effect=real, autospec=True) as piped:
            names = trace_step(count, layouts, route, pooled, kind, **options)
        return ["pipes"] * piped.call_count + [name for name in names if name.startswith("c10d::")]

    # Ids in shared memory need no exchange besides that of their sizes.
    gloo = ["c10d::alltoall_base_"]
    step = ["pipes"] * 3 if shared_mib and sys.platform == "linux" else gloo * 4
    with own_context(shared_mib) as options:
        for shape in [(1, ["table_wise"]), (40, ["row_wise"]), (9, LAYOUTS), (45, LAYOUTS)]:
            assert collectives(*shape, SGD) == step
        # Row-wise Adagrad over column shards adds one exchange of norms, for all tables together.
        for count in (9, 45):
            assert collectives(count, LAYOUTS, RowWiseAdagrad) == step + gloo


@on_ranks(2)
def test_the_profiler_sees_each_stage(rank):
    names = trace_step(2, ["row_wise"], "rows", True, SGD)
    stages = [name.removeprefix("shardwise.") for name in names if name.startswith("shardwise.")]
    expected = "route ids lookup results assemble spread gradients update"
    assert " ".join(dict.fromkeys(stages)) == expected


def _lose_a_rank(stage):
    model, _ = trainer(collection(T=T), ["row_wise"], SGD, True)
    dies = dist.get_rank() == 1

    def reach(name):
        if dies and name == stage:
            os.kill(os.getpid(), signal.SIGKILL)

    total(model(batch(T=[[0, 7]]))).backward()
    dist.barrier()
    reach("input_dist")
    results = model.module.lookup(model.module.input_dist(batch(T=[[0, 7]])).wait())
    time.sleep(0.5)
    reach("output_dist")
    loss = total(model.module.output_dist(results).wait())
    time.sleep(0.5)
    reach("the gradient exchange")
    loss.backward()


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["input_dist", "output_dist", "the gradient exchange"])
def test_a_killed_rank_ends_the_others_with_an_error(stage):
    group = Group(3, start="forkserver")
    try:
        # Far below the process group's timeout, so it is the death that the others notice.
        outcomes = group.outcomes(_lose_a_rank, stage, grace_s=20)
    finally:
        group.close()
    assert [state for state, _ in outcomes] == ["raised", "died", "raised"]
    for _, report in outcomes[::2]:
        assert f"ExchangeError: {stage} of the collection failed: a rank has died" in report


@on_ranks(2)
def test_a_rank_that_never_arrives_ends_the_call_at_the_timeout(rank):
    model = shard(torch.nn.ModuleDict({"sparse": collection(T=T)}), "row_wise", timeout=1)
    if rank == 0:
        with pytest.raises(RuntimeError, match="input_dist of collection 'sparse' failed"):
            model.module.sparse(batch(T=[[0]]))
    dist.barrier()
