"""One small job, and the plain loop that Lightning and Accelerate must equal on it."""

import functools
import os
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import sharding
from sharding import optim
from tests.support.models import batch, shard, world_size

ROWS = {"item": 11, "user": 7}
BATCH_SIZE = 2
# Five batches on each of two ranks, so that an epoch's last accumulation is a short one.
SAMPLES = 20


@dataclass(frozen=True)
class Job:
    """What is trained, and how. `clip` is "norm", "value" or `None`."""

    fused: bool = False
    accumulate: int = 2
    clip: str | None = None
    bf16: bool = False
    device: str | None = None
    torchrec: bool = False

    @property
    def bound(self):
        """Low enough to change the results."""
        return {"norm": 0.1, "value": 0.02, None: None}[self.clip]

    def network(self):
        torch.manual_seed(0)
        return Network(self)

    def optimizer(self, model):
        own = optim.Adam(model.parameters(), lr=0.05, eps=1e-3)
        return optim.CombinedOptimizer([own, model.fused_optimizer]) if self.fused else own


JOBS = {
    "plain": Job(accumulate=1),
    "norm": Job(clip="norm"),
    "value": Job(clip="value", accumulate=3),
    "fused": Job(fused=True),
}


class Network(nn.Module):
    def __init__(self, job):
        super().__init__()
        library = __import__("torchrec") if job.torchrec else sharding
        configs = [
            library.EmbeddingBagConfig(rows, 4, name, feature_names=[name])
            for name, rows in ROWS.items()
        ]
        device = job.device and torch.device(job.device)
        self.tables = library.EmbeddingBagCollection(configs, device=device)
        self.head = nn.Linear(8, 1, device=device)
        if job.fused:
            options = {"lr": 0.1, "eps": 1e-3}
            optim.apply_optimizer_in_backward(optim.Adagrad, self.tables.parameters(), options)

    def forward(self, features):
        return self.head(self.tables(features).values()).squeeze(1)


def scheduler(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)


def loss(scores, labels):
    return F.mse_loss(scores.float(), labels)


def collate(samples):
    items = [[n * k % ROWS["item"] for k in range(1, 1 + n % 4)] for n in samples]
    labels = torch.tensor([n % 3 - 1.0 for n in samples])
    return batch(item=items, user=[[n % ROWS["user"]] for n in samples]), labels


def loader(samples=range(SAMPLES)):
    return DataLoader(samples, BATCH_SIZE, collate_fn=collate)


def own_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def plain_loop(job, batches, layout="row_wise", epochs=2):
    """Return the whole state after some epochs on this rank's batches. Collective."""
    model = shard(job.network(), layout)
    optimizer = job.optimizer(model)
    schedule = scheduler(optimizer)
    for number, (features, labels) in [*enumerate(batches, 1)] * epochs:
        steps = number % job.accumulate == 0 or number == len(batches)
        with nullcontext() if steps else model.no_sync():
            with torch.autocast("cpu", torch.bfloat16, job.bf16):
                scores = model(features)
            (loss(scores, labels) / job.accumulate).backward()
        if steps:
            if job.clip:
                getattr(optim, f"clip_grad_{job.clip}_")(model.parameters(), job.bound)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return sharding.full_state_dict(model)


def assert_same(actual, expected, *, exactly=True):
    """Compare whole states. Under different plans they agree only to rounding."""
    tolerances = {"rtol": 0, "atol": 0} if exactly else {}
    torch.testing.assert_close(dict(actual), dict(expected), **tolerances)


def launched(body):
    """Run a function with the variables that torchrun sets, and leave no settings behind."""

    @functools.wraps(body)
    def run(*args, **kwargs):
        variables = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        if dist.is_initialized():
            variables |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(own_rank()))
            variables |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world_size()))
            variables |= {"GROUP_RANK": "0", "TORCHELASTIC_RUN_ID": "test"}
        try:
            with mock.patch.dict(os.environ, variables):
                return body(*args, **kwargs)
        finally:
            forget_accelerator()

    return run


def forget_accelerator():
    """Accelerate keeps its settings for the life of the process."""
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
