"""Two towers: a replicated table left to AdamW and clipped, a fused one, and quantized serving."""

import torch
import torch.distributed as dist
from common import CPU, report, set_weights, start
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.inference.modules import quantize_embeddings
from torchrec.inference.state_dict_transform import state_dict_gather, state_dict_to_device
from torchrec.modules.mlp import MLP
from torchrec.optim import KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter


class TwoTower(nn.Module):
    def __init__(self, device):
        super().__init__()
        tables = [EmbeddingBagConfig(60, 8, "user"), EmbeddingBagConfig(200, 8, "item")]
        self.ebc = EmbeddingBagCollection(tables, device=device)
        self.query = MLP(8, [8], activation=torch.tanh)
        # A bias here would cancel in the softmax, and Adam would step it by rounding errors.
        self.candidate = nn.Linear(8, 8, bias=False)

    def forward(self, features):
        pooled = self.ebc(features)
        return self.query(pooled["user"]) @ self.candidate(pooled["item"]).T


def pairs():
    ids, ones = torch.cat([torch.randint(60, (8,)), torch.randint(200, (8,))]), torch.ones(16).int()
    return KeyedJaggedTensor.from_lengths_sync(["user", "item"], ids, ones)


options, towers = start(), TwoTower(torch.device("meta"))
items = towers.ebc.embedding_bags["item"].parameters()
apply_optimizer_in_backward(RowWiseAdagrad, items, {"lr": 0.1, "eps": 1e-4})
sharders = [EmbeddingBagCollectionSharder()]
layouts = {"user": "data_parallel", "item": "table_wise"}
plan = EmbeddingShardingPlanner(
    Topology(dist.get_world_size(), "cpu"),
    constraints={name: ParameterConstraints([layout]) for name, layout in layouts.items()},
).collective_plan(towers, sharders, dist.group.WORLD)
model = DistributedModelParallel(towers, device=CPU, plan=plan, sharders=sharders)
set_weights(model)
dense = dict(in_backward_optimizer_filter(model.named_parameters()))
optimizer = KeyedOptimizerWrapper(dense, lambda params: torch.optim.AdamW(params, 0.05, eps=1e-4))

losses = []
torch.manual_seed(dist.get_rank())
for _ in range(20):
    optimizer.zero_grad()
    losses.append(nn.functional.cross_entropy(model(pairs()), torch.arange(8)))
    losses[-1].backward()
    nn.utils.clip_grad_norm_(dense.values(), 0.1)
    optimizer.step()

served, features = TwoTower(CPU), pairs()
on_host = state_dict_to_device(model.state_dict(), dist.group.WORLD, CPU)
state_dict_gather(on_host, served.state_dict())
results = {"losses": torch.stack(losses).detach()}
if dist.get_rank() == 0:
    results["weights"] = {name: each.clone() for name, each in served.state_dict().items()}
    quantized = quantize_embeddings(served, torch.qint8, inplace=False)
    results["is_served"] = (quantized(features) - served(features)).abs().max().item() < 0.1
report(options, model, **results)
