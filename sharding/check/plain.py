"""The check's model and batches, and the same model in plain PyTorch, in one process on CPU."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from planner.spec.tables import PoolingType
from sharding.base.jagged import KeyedJaggedTensor
from sharding.modules.embedding import EmbeddingCollection
from sharding.modules.embedding_bag import EmbeddingBagCollection
from sharding.tables.configs import EmbeddingBagConfig, EmbeddingConfig

DIM, LR, EPS = 32, 0.125, 1e-8
# The few rows of "mean" each get many gradients a step.
ROWS = {"sum": 1000, "mean": 5, "sequence": 300}
# A multiple of every bag's length, so that all gradients and their sums are exact.
_FACTOR = 12.0
_LONGEST_BAG = 4


class Model(nn.Module):
    """A pooled and a sequence collection, and a dense parameter for DDP to average."""

    def __init__(self) -> None:
        super().__init__()
        self.bags = EmbeddingBagCollection(
            [
                EmbeddingBagConfig(ROWS[name], DIM, name, pooling=PoolingType[name.upper()])
                for name in ("sum", "mean")
            ]
        )
        self.sequences = EmbeddingCollection([EmbeddingConfig(ROWS["sequence"], DIM, "sequence")])
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, batch: KeyedJaggedTensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss, and each table's output."""
        outputs = self.bags(batch).to_dict() | {
            "sequence": self.sequences(batch)["sequence"].values()
        }
        return loss_of(outputs) + self.bias * batch.stride(), outputs


def loss_of(outputs: Mapping[str, Tensor]) -> Tensor:
    """Return a loss whose gradients are small whole numbers that differ from place to place."""
    terms = []
    for values in outputs.values():
        places = torch.arange(values.numel(), device=values.device).view(values.shape)
        terms.append((values * (_FACTOR * (places % 7 - 3))).sum())
    return torch.stack(terms).sum()


def make_batch(step: int, rank: int) -> KeyedJaggedTensor:
    """Return ragged bags with repeats. A rank's lengths are the same in every step."""
    generator, size = torch.Generator().manual_seed(rank), 100 + rank % 3
    lengths = torch.randint(_LONGEST_BAG + 1, (len(ROWS), size), generator=generator)
    generator.manual_seed(1000 * rank + step)
    counts = lengths.sum(1).tolist()
    ids = [
        torch.randint(rows, (n,), generator=generator)
        for rows, n in zip(ROWS.values(), counts, strict=True)
    ]
    return KeyedJaggedTensor(
        list(ROWS), torch.cat(ids), lengths=lengths.flatten(), length_per_key=counts
    )


def look_up(tables: Mapping[str, Tensor], batch: KeyedJaggedTensor) -> dict[str, Tensor]:
    """Return what `Model` should."""
    outputs = {}
    for name, each in batch.to_dict().items():
        if name == "sequence":
            outputs[name] = F.embedding(each.values(), tables[name], sparse=True)
        else:
            starts = each.offsets()[:-1]
            outputs[name] = F.embedding_bag(
                each.values(), tables[name], starts, mode=name, sparse=True
            )
    return outputs


def table_step(name: str, tables: Sequence[Tensor]) -> Callable[[], Any]:
    """Return what applies the tables' gradients as one of `sharding.optim`'s optimizers should."""
    if name == "SGD":
        return torch.optim.SGD(tables, LR).step
    if stock := {"Adagrad": torch.optim.Adagrad, "Adam": torch.optim.SparseAdam}.get(name):
        return stock(tables, LR, eps=EPS).step
    by_row = {"RowWiseAdagrad": _row_wise_adagrad, "PartialRowWiseAdam": _partial_row_wise_adam}
    return by_row[name](tables)


def _partial_row_wise_adam(tables: Sequence[Tensor]) -> Callable[[], None]:
    moments = [(torch.zeros_like(table), torch.zeros(len(table), 1)) for table in tables]
    numbers = itertools.count(1)

    @torch.no_grad()
    def step() -> None:
        number = next(numbers)
        for table, (first, second) in zip(tables, moments, strict=True):
            if table.grad is not None:
                rows, gradient = table.grad.indices()[0], table.grad.values()
                first[rows] = 0.9 * first[rows] + 0.1 * gradient
                second[rows] = 0.999 * second[rows] + 0.001 * gradient.square().mean(1, True)
                root = (second[rows] / (1 - 0.999**number)).sqrt()
                table[rows] -= LR * first[rows] / (1 - 0.9**number) / (root + EPS)

    return step


def _row_wise_adagrad(tables: Sequence[Tensor]) -> Callable[[], None]:
    sums = [torch.zeros(len(table), 1) for table in tables]

    @torch.no_grad()
    def step() -> None:
        for table, total in zip(tables, sums, strict=True):
            gradient = torch.zeros_like(table) if table.grad is None else table.grad.to_dense()
            total += gradient.square().mean(dim=1, keepdim=True)
            table -= LR * gradient / (total.sqrt() + EPS)

    return step
