"""A small model with every kind of state, its training, and its whole state for comparing."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from planner import DataType
from sharding import (
    DynamicIds,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    full_state_dict,
    optim,
)
from sharding.tables.info import table_info
from tests.support.models import batch, outputs, shard


@dataclass
class Recipe:
    bag_shape: tuple = (11, 6)
    sequence_shape: tuple = (5, 3)
    data_type: DataType = DataType.FP32
    optimizer: str = "RowWiseAdagrad"
    fused: bool = False
    dynamic: bool = False


class Model(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.ebc = EmbeddingBagCollection(
            [EmbeddingBagConfig(*recipe.bag_shape, "T", recipe.data_type)]
        )
        dynamic = DynamicIds(ttl_steps=2) if recipe.dynamic else None
        self.ec = EmbeddingCollection(
            [EmbeddingConfig(*recipe.sequence_shape, "U", recipe.data_type, dynamic=dynamic)]
        )
        self.head = nn.Sequential(nn.Linear(recipe.bag_shape[1], 2), nn.BatchNorm1d(2))

    def forward(self, features):
        pooled, rows = self.ebc(features)["T"], outputs(self.ec(features))["U"]
        return self.head(pooled).sin().sum() + (rows - 1).square().sum()


class Job:
    """A model, sharded unless `layouts` is `None`, with optimizers whose rates fall each step."""

    def __init__(self, layouts, recipe=None, seed=0, replicas=1):
        torch.manual_seed(seed)
        self.recipe = recipe = recipe or Recipe()
        model, kind = Model(recipe), getattr(optim, recipe.optimizer)
        if recipe.fused:
            tables = [*model.ebc.parameters(), *model.ec.parameters()]
            optim.apply_optimizer_in_backward(kind, tables, {"lr": 0.1})
        self.model = model if layouts is None else shard(model, layouts, replicas=replicas)
        self.optimizers = [kind(self.model.parameters(), lr=0.1)]
        if recipe.fused and layouts is not None:
            self.optimizers.append(self.model.fused_optimizer)

    def train(self, *steps):
        rank = dist.get_rank() if dist.is_initialized() and hasattr(self.model, "plan") else 0
        for step in steps:
            generator = torch.Generator().manual_seed(100 * step + rank)
            bags = {
                name: torch.randint(shape[0], (4, 3), generator=generator).tolist()
                for name, shape in (("T", self.recipe.bag_shape), ("U", self.recipe.sequence_shape))
            }
            self.model(batch(**bags)).backward()
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
                for group in optimizer.param_groups:
                    group["lr"] *= 0.9
        return self

    def snapshot(self):
        """Return rank 0's weights, state and rates, whole. It shares no code with checkpoints."""
        state = dict(full_state_dict(self.model))
        for name, param in self.model.named_parameters():
            tag = table_info(param)
            optimizer = self.optimizers[-1 if tag else 0]
            (group,) = (g for g in optimizer.param_groups if any(p is param for p in g["params"]))
            state[f"{name}:lr"] = torch.tensor(group["lr"], dtype=torch.float64)
            for entry, value in sorted(optimizer.state.get(param, {}).items()):
                state[f"{name}:{entry}"] = whole_tensor(torch.as_tensor(value).clone(), tag)
        if hasattr(self.model, "plan"):
            return self.model._context.gather(state, "the test")[0]
        return state


def whole_tensor(value, tag):
    if not tag or not tag.placement or not value.dim():
        return value
    shape = (tag.config.num_embeddings, tag.config.embedding_dim)[: value.dim()]
    whole, seen = torch.zeros(shape), torch.zeros(shape, dtype=torch.bool)
    for piece, own in tag.placement.context.gather((tag.placement.piece, value), "the test"):
        index = (slice(piece.rows.start, piece.rows.stop), piece.columns)[: value.dim()]
        assert (whole[index] == own)[seen[index]].all(), "the copies of some state differ"
        whole[index], seen[index] = own, True
    assert seen.all()
    return whole
