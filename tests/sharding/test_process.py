"""Importing the library, wrapping a model and training it leave the rest of the process alone."""

import multiprocessing
import os

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="it reads Linux's /proc")


def job(rank, store):
    """Run in a new process, which has imported neither torch nor the library."""
    import gc
    import sys
    import weakref
    from unittest import mock

    import torch
    import torch.distributed as dist
    from torch import nn

    def threads():
        ids = map(int, os.listdir("/proc/self/task"))
        return {(os.sched_getscheduler(n), frozenset(os.sched_getaffinity(n))) for n in ids}

    def hooks(module):
        own = vars(sys.modules[module]).items()
        return {name: list(value) for name, value in own if name.startswith("_global_") and value}

    def snapshot():
        # Building an optimizer wraps its own class's `step`, so only these classes can be compared.
        classes = (nn.Module, nn.Linear, torch.Tensor, torch.optim.Optimizer, torch.optim.SGD)
        return {
            "threads": threads(),
            "collector": (
                gc.isenabled(),
                gc.get_threshold(),
                gc.get_freeze_count(),
                [*gc.callbacks],
            ),
            "classes": [dict(vars(each)) for each in classes],
            "their objects": [repr(vars(each)) for each in (layer, optimizer)],
            "module hooks": hooks("torch.nn.modules.module"),
            "optimizer hooks": hooks("torch.optim.optimizer"),
        }

    def wrapped(*, fused):
        tables = sharding.EmbeddingBagCollection([sharding.EmbeddingBagConfig(9, 4, "t")])
        if fused:
            sharding.optim.apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {})
        model = sharding.DistributedModelParallel(nn.ModuleList([tables, nn.Linear(4, 1)]))
        ids = sharding.KeyedJaggedTensor(["t"], torch.tensor([0, 8]), lengths=torch.tensor([2]))
        model.module[0](ids).values().sum().backward()
        optimizer.step()
        return model

    os.environ.pop("SHARDWISE_PIN_THREADS", None)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    layer = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(layer.parameters())
    optimizer.step()
    before, references = snapshot(), weakref.getweakrefcount(optimizer)
    assert "sharding" not in sys.modules
    with mock.patch.object(gc, "collect") as collect:
        import sharding.optim

        model = wrapped(fused=True)
        model.reshard(model.plan)
        assert snapshot() == before
        # A table that has a `.grad` needs the one documented hook, which changes no optimizer.
        models = [wrapped(fused=False) for _ in range(2)]
    after = snapshot()
    assert list(map(len, after.pop("optimizer hooks").values())) == [1]
    assert before.pop("optimizer hooks") == {}
    assert after == before
    assert weakref.getweakrefcount(optimizer) == references
    assert not collect.called
    with pytest.raises(ValueError, match="momentum would move rows"):
        torch.optim.SGD(models[0].parameters(), momentum=0.9).step()
    dist.barrier()


@pytest.mark.slow
def test_the_scheduler_the_collector_and_other_optimizers_and_modules_are_as_they_were(tmp_path):
    context = multiprocessing.get_context("spawn")
    ranks = [context.Process(target=job, args=(r, tmp_path / "store"), daemon=True) for r in (0, 1)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    assert [each.exitcode for each in ranks] == [0, 0]
