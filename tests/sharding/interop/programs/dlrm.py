"""A planned DLRM with a scheduler and evaluation, which resumes from DCP if it has saved before."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import CPU, report, set_weights, start
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.datasets.random import RandomRecDataset
from torchrec.distributed import TrainPipelineSparseDist
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.model_parallel import DistributedModelParallel, get_default_sharders
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import HeuristicalStorageReservation
from torchrec.models.dlrm import DLRM_DCN, DLRMTrain
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

options, rows = start(resume=None), {"site": 40, "ad": 90, "hour": 24}
tables = [EmbeddingBagConfig(count, 16, key) for key, count in rows.items()]
collection = EmbeddingBagCollection(tables, device=torch.device("meta"))
task = DLRMTrain(DLRM_DCN(collection, 4, [8, 16], [8, 1], 1, 4, dense_device=CPU))
apply_optimizer_in_backward(torch.optim.Adagrad, collection.parameters(), {"lr": 0.1, "eps": 1e-4})
planner = EmbeddingShardingPlanner(
    topology=Topology(dist.get_world_size(), "cpu", local_world_size=get_local_size()),
    batch_size=16,
    storage_reservation=HeuristicalStorageReservation(percentage=0.05),
    constraints={
        "site": ParameterConstraints(["table_wise"]),
        "ad": ParameterConstraints(["column_wise"], min_partition=4),
        "hour": ParameterConstraints(["table_wise"]),
    },
)
plan = planner.collective_plan(task, get_default_sharders(), dist.GroupMember.WORLD)
model = DistributedModelParallel(module=task, device=CPU, plan=plan)
layouts = [(t.sharding_type, t.ranks) for own in model._plan.plan.values() for t in own.values()]
set_weights(model)

dense = dict(in_backward_optimizer_filter(model.named_parameters()))
optimizer = CombinedOptimizer(
    [
        model.fused_optimizer,
        KeyedOptimizerWrapper(dense, lambda params: torch.optim.Adam(params, 0.01, eps=1e-4)),
    ]
)
optimizer.init_state(set(model.sparse_grad_parameter_names()))
if options.resume:
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    dcp.load(state, checkpoint_id=options.resume)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 5))
pipeline = TrainPipelineSparseDist(model, optimizer, CPU)


def run(seed, *, is_training):
    pipeline._model.train(is_training)
    dataset = RandomRecDataset(
        list(rows), 16, None, list(rows.values()), 3, None, 4, seed + dist.get_rank(), 6
    )
    batches = iter(dataset)
    with torch.set_grad_enabled(is_training):
        while True:
            try:
                yield pipeline.progress(batches)[0].to(pipeline._device)
            except StopIteration:
                return
            if is_training:
                scheduler.step()


losses = []
for epoch in range(2):
    losses += [*run(10 * epoch, is_training=True), *run(100, is_training=False)]
state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
dcp.save(state, checkpoint_id=options.folder / "saved")
report(options, model, losses=torch.stack(losses), layouts=layouts)
