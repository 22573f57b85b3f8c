"""`replan` on a running job, and its count of bytes against what `reshard` sends."""

from unittest import mock

import pytest
import torch

from planner import EmbeddingShardingPlanner, PlannerError, Profile, Topology, table_wise
from planner.cost.resharding import Held, move_cost
from planner.planning import describe_problem
from sharding import optim
from sharding.calibration import measure_ids, replan, replanning
from sharding.comm.process_group import ProcessGroupTransport
from tests.support.models import T, assert_equal, batch, collection, plan_for, tables, trainer
from tests.support.ranks import on_ranks


def sent_by(model, plan):
    """Return the bytes that all ranks send to reshard."""
    real = ProcessGroupTransport.all_to_all
    with mock.patch.object(
        ProcessGroupTransport, "all_to_all", side_effect=real, autospec=True
    ) as spy:
        model.reshard(plan)
    return sum(model._context.gather(sum(sum(c.args[2]) for c in spy.call_args_list), "the test"))


@on_ranks(2)
def test_a_lopsided_job_is_told_to_move_once_and_then_to_stay(rank):
    torch.manual_seed(0)
    source = collection(a=torch.randn(5000, 32), b=torch.randn(5000, 32))
    model, _ = trainer(source, [table_wise(0)], optim.Adagrad, True)
    ids = torch.randint(5000, (2, 1024, 30)).tolist()
    # Only rank 0's statistics count.
    statistics = None if rank else measure_ids(model, [batch(a=ids[0], b=ids[1])])
    before, options = tables(model), {"steps": 10**5, "batch_size": 1024}
    advice = replan(model, statistics, **options)
    assert advice.should_reshard
    assert sent_by(model, advice.plan) == advice.moved_bytes > 0
    assert_equal(tables(model), before)
    assert not (again := replan(model, statistics, **options)).should_reshard
    assert sent_by(model, again.plan) == 0


@on_ranks(4)
def test_the_bytes_of_a_move_are_those_that_reshard_sends(rank):
    model, _ = trainer(collection(T=torch.ones(24, 8)), ["table_wise"], optim.Adam, True)
    job = Topology(4, "cpu")
    arrays = describe_problem(EmbeddingShardingPlanner(job), model.module).model.arrays
    for layout, replicas in [
        *(("row_wise", 1), ("column_wise", 2), ("row_wise", 2), ("brick", 1)),
        *(("data_parallel", 2), ("grid", 1), ("table_wise", 4), ("interleaved", 1)),
    ]:
        plan = plan_for(model, layout, replicas=replicas)
        old, new = (Held(each[""]["T"], each.replicas) for each in (model.plan, plan))
        assert move_cost(arrays, 0, old, new, job, Profile.load("cpu")).nbytes == sent_by(
            model, plan
        )


@on_ranks(2)
def test_a_bad_argument_raises_on_every_rank(rank):
    model, _ = trainer(collection(T=T), ["row_wise"], optim.SGD, True)
    with pytest.raises(PlannerError, match="steps must be"):
        replan(model, None, steps=rank - 1)
    with pytest.raises(TypeError, match="takes sharding's DistributedModelParallel"):
        replan(model.module, None, steps=1)


@on_ranks(2)
def test_after_a_hand_written_plan_a_rank_gets_only_its_share_of_the_host(rank):
    model, _ = trainer(collection(T=T), ["row_wise"], optim.SGD, True)
    with mock.patch.object(replanning, "device_memory_bytes", return_value=2 * 10**6):
        assert replan(model, None, steps=1).plan.estimate.capacity_bytes == (850_000, 850_000)
