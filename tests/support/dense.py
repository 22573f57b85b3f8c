"""A sequence recommender with a transformer, and the one process that it must match."""

import copy
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

from planner import ShardingPlan, column_wise, construct_module_sharding_plan, row_wise
from sharding import (
    DistributedModelParallel,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    full_state_dict,
)
from sharding.dense import Strategy, shard_dense, to_static, transformer_specs
from sharding.optim import Adam

WIDTH, HIDDEN, LENGTH, ITEMS, TAGS = 8, 16, 6, 23, 7
DATA_MODEL, FSDP_MODEL = {"data": 2, "model": 2}, {"fsdp": -1, "model": 2}


class Inputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = EmbeddingCollection([EmbeddingConfig(ITEMS, WIDTH, "item")])
        self.tags = EmbeddingBagCollection([EmbeddingBagConfig(TAGS, WIDTH, "tag")])
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))

    def forward(self, batch):
        rows = self.items(batch["ids"])["item"].to_padded_dense(LENGTH)
        tags = self.tags(batch["ids"])["tag"] * batch["age"]
        return rows + self.positions + tags[:, None]


class Attention(nn.Module):
    def __init__(self, heads=4):
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        projected = [project(x) for project in (self.query, self.key, self.value)]
        q, k, v = (each.unflatten(2, (self.heads, -1)).transpose(1, 2) for each in projected)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).reshape(x.shape))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear1, self.linear2 = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return self.linear2(F.gelu(self.linear1(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention, self.ffn = nn.LayerNorm(WIDTH), Attention(), FeedForward()

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.ffn(x)


def recommender(blocks=2):
    layers = {f"block{number}": Block() for number in range(blocks)}
    return nn.Sequential(OrderedDict(inputs=Inputs(), **layers, head=nn.Linear(WIDTH, 3)))


def wrap(plain, ranks, **options):
    """Return a copy of a recommender with its tables sharded by rows and by columns."""
    model, layouts = copy.deepcopy(plain), {"item": row_wise(), "tag": column_wise()}
    plans = {
        f"inputs.{name}s": construct_module_sharding_plan(
            getattr(model.inputs, f"{name}s"), {name: layout}, world_size=ranks, device_type="cpu"
        )
        for name, layout in layouts.items()
    }
    return DistributedModelParallel(model, plan=ShardingPlan(plans), **options)


def preset(model):
    return transformer_specs(model, feed_forward="**.ffn", attention="**.attention")


def samples(step, part, size=4, most=LENGTH):
    """Return the inputs and labels of one of a step's batches."""
    generator = torch.Generator().manual_seed(100 * step + part)
    lengths = torch.randint(most + 1, (2, size), generator=generator)
    counts = zip((ITEMS, TAGS), lengths.sum(1).tolist(), strict=True)
    ids = torch.cat([torch.randint(rows, (count,), generator=generator) for rows, count in counts])
    inputs = {
        "ids": KeyedJaggedTensor(["item", "tag"], ids, lengths=lengths.flatten()),
        "age": torch.rand(size, 1, generator=generator),
    }
    return inputs, torch.randn(size, LENGTH, 3, generator=generator)


def adam(model):
    # A large eps keeps Adam from magnifying the rounding of gradients that are really zero.
    return Adam(model.parameters(), lr=0.02, eps=1e-2)


def step_alone(plain, optimizer, batches, max_norm=None):
    """Take one step on the mean of the batches' losses, and return each loss."""
    optimizer.zero_grad()
    losses = torch.stack([F.mse_loss(plain(inputs), labels) for inputs, labels in batches])
    losses.mean().backward()
    if max_norm:
        gradients = [param.grad for param in plain.parameters()]
        norm = torch.cat([each.to_dense().flatten() for each in gradients]).norm()
        assert norm > max_norm
        for each in gradients:
            each.mul_(max_norm / (norm + 1e-6))
    optimizer.step()
    return losses.detach()


def assert_same_weights(model, plain):
    assert_close(dict(full_state_dict(model)), dict(plain.state_dict()))


def assert_trains_alike(static, plain, optimizer, *, steps=3, merge=1, max_norm=None, sizes=None):
    """Train a DistModel beside one process. `sizes(call, part)` gives each batch's samples."""
    rank, parts = torch.distributed.get_rank(), torch.distributed.get_world_size()
    if static.layout:
        rank, parts = static.layout.batch_rank, static.layout.batch_ranks
    for step in range(steps):
        calls = [
            [samples(call, part, sizes(call, part) if sizes else 4) for part in range(parts)]
            for call in range(step * merge, (step + 1) * merge)
        ]
        expected = step_alone(plain, optimizer, [each for call in calls for each in call], max_norm)
        actual = torch.stack([static(*batches[rank]) for batches in calls])
        assert_close(actual, expected.view(merge, parts).mean(1))
    assert_same_weights(static.model, plain)


def static_pair(mesh, *, blocks=1, compile_backend=None, **strategy):
    """Return a DistModel on a mesh, or under DDP if there is none, and the plain model."""
    plain = recommender(blocks)
    model = wrap(plain, torch.distributed.get_world_size())
    if mesh:
        shard_dense(model, mesh, preset(model))
    strategy = Strategy(compile_backend=compile_backend, **strategy)
    return to_static(model, None, F.mse_loss, adam(model), strategy), plain


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def assert_same_gradients(model, plain):
    for (name, param), expected in zip(model.named_parameters(), plain.parameters(), strict=True):
        found = param.grad.full_tensor() if isinstance(param.grad, DTensor) else param.grad
        assert_close(found, expected.grad, msg=lambda text, name=name: f"{name}: {text}")
