"""TorchRec's wrapper for 2D parallelism gives the results of a job without replicas."""

import warnings

import pytest
import torch
import torch.distributed as dist

from sharding import DMPCollection, full_state_dict
from tests.support.models import T, assert_equal, collection, plan_for
from tests.support.peer import CPU, PATH, combined, dlrm, needs_torchrec, their_plan, train
from tests.support.ranks import on_ranks, run


def _train_both():
    from sharding.interop.substitution import substitute

    substitute()
    from torchrec.distributed import model_parallel as theirs

    flat, grouped = dlrm("SGD", lr=0.5), dlrm("SGD", lr=0.5)
    flat = theirs.DistributedModelParallel(flat, plan=their_plan(flat))
    grouped = theirs.DMPCollection(grouped, CPU, their_plan(grouped, 2), 4, 2, dist.group.WORLD)
    expected = train(flat, combined(flat), range(3))
    torch.testing.assert_close(train(grouped, combined(grouped), range(3)), expected)
    grouped.sync()
    torch.testing.assert_close(whole := full_state_dict(grouped), full_state_dict(flat))

    state, name = grouped.state_dict(), f"{PATH}.embedding_bags.b.weight"
    holders = [shard.placement.rank() for shard in state[name].metadata().shards_metadata]
    assert holders == [[0, 1], [2, 3]][dist.get_rank() // 2]
    state[name].gather(0, out := torch.empty_like(whole[name]) if not dist.get_rank() else None)
    assert out is None or torch.equal(out, whole[name])
    with warnings.catch_warnings(action="error", category=UserWarning):
        grouped.load_state_dict(state)
        grouped.fused_optimizer.load_state_dict(grouped.fused_optimizer.state_dict())


@pytest.mark.slow
@needs_torchrec
def test_a_torchrec_program_trains_as_it_would_without_replicas():
    run(4, _train_both, pool="launcher")


@on_ranks(4)
def test_our_plan_for_one_group_is_used_in_each(rank):
    source = collection(T=T)
    plan = plan_for(source, "row_wise", ranks=2)
    model = DMPCollection(source, CPU, plan, 4, 2, dist.group.WORLD)
    assert model.plan.replicas == 2
    assert_equal(next(model.parameters()).detach(), T.chunk(2)[rank % 2])


@on_ranks(2)
@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ((2, 3), {}, "sharding_group_size divide it; got 2 and 3"),
        ((4, 2), {}, "global_pg has 2 ranks"),
        ((2, 1), {"custom_all_reduce": print}, "custom_all_reduce=.*no weights are averaged"),
        ((2, 1), {"submodule_configs": [1]}, "all collections have the same groups"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(rank, sizes, options, message):
    plan = plan_for(source := collection(T=T), "row_wise", ranks=1)
    with pytest.raises(ValueError, match=message):
        DMPCollection(source, CPU, plan, *sizes, dist.group.WORLD, **options)


@on_ranks(2)
def test_one_ranks_mistake_raises_on_both(rank):
    plan = plan_for(source := collection(T=T), "row_wise", ranks=1)
    with pytest.raises(ValueError, match="DMPCollection needs a plan"):
        DMPCollection(source, CPU, None if rank else plan, 2, 1, dist.group.WORLD)
