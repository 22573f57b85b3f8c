import copy

import torch
from torch import nn

from tests.support.models import T, assert_equal, batch, collection, shard
from tests.support.ranks import on_ranks


class Wide(nn.Module):
    """Fills several of DDP's buckets, one of them sparse and one with fewer values than ranks."""

    def __init__(self):
        super().__init__()
        self.ebc, self.words = collection(T=T), nn.Embedding(4, 2, sparse=True)
        self.layers = nn.Sequential(nn.Linear(2, 601), nn.Linear(601, 601), nn.Linear(601, 1))
        self.gain = nn.Parameter(torch.ones(1, dtype=torch.float64))

    def forward(self, row):
        found = self.ebc(batch(T=[[row]]))["T"] + self.words(torch.tensor([row]))
        return self.layers(found).sum() * self.gain


@on_ranks(3)
def test_dense_gradients_are_added_in_rank_order_on_the_first_step_and_later(rank):
    def gradients(model, row):
        model.zero_grad()
        model(row).backward()
        return {n: p.grad.to_dense() for n, p in model.named_parameters() if "ebc" not in n}

    plain = Wide()
    model, each = shard(copy.deepcopy(plain), "row_wise"), [gradients(plain, r) for r in range(3)]
    for _ in range(3):
        assert_equal(gradients(model, rank), {n: sum(g[n] / 3 for g in each) for n in each[0]})
