import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from sharding.comm.objects import gather
from sharding.dense import PartitionSpec, Specs, shard_dense, shard_optimizer
from tests.support.dense import FeedForward, assert_same_weights
from tests.support.ranks import on_ranks

P = PartitionSpec


@on_ranks(2)
def test_values_come_from_rank_0_and_a_layer_that_one_rank_skips_gets_zeros_from_it(rank):
    torch.manual_seed(rank)
    model = nn.ModuleList([nn.Linear(2, 1, bias=False, device="meta") for _ in range(3)])
    layout = shard_dense(model, {"data": -1})
    weights = gather(torch.distributed.group.WORLD, model[0].weight.tolist(), "the test")
    assert weights[0] == weights[1]
    with layout.no_sync():
        model[0](torch.full((2,), 4.0 * rank)).backward()
    assert model[0].weight.grad.tolist() == [[4.0 * rank] * 2]
    model[rank](torch.full((2,), 2.0)).backward()
    assert [each.weight.grad.tolist() for each in model[:2]] == [[[3.0, 3.0]], [[1.0, 1.0]]]
    assert model[2].weight.grad is None


@on_ranks(2)
@pytest.mark.parametrize("stage", [1, 2])
def test_an_untidy_loop_over_shared_layers_and_batch_statistics_still_matches(rank, stage):
    linear, norm = nn.Linear(4, 4), nn.BatchNorm1d(3)
    plain = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), linear, linear, norm)
    model, batches = copy.deepcopy(plain), torch.randn(2, 5, 3, 4)
    shard_dense(model, {"data": 2})
    ours = shard_optimizer(torch.optim.SGD(model.parameters(), 0.1), stage=stage)
    theirs = torch.optim.SGD(plain.parameters(), 0.1)
    for _ in range(3):
        loss = model.train()(batches[rank]).sin().mean()
        model.zero_grad()
        loss.backward()
        with torch.no_grad():
            model.eval()(batches[0])
        ours.step()
        plain.zero_grad()
        for number, batch in enumerate(batches):
            norm.momentum = 0 if number else 0.1
            (plain(batch).sin().mean() / 2).backward()
        theirs.step()
    norm.num_batches_tracked //= 2
    assert_same_weights(model, plain)
    nn.init.ones_(linear.weight)
    model.load_state_dict(plain.state_dict())
    assert_same_weights(model, plain)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x, name):
        return getattr(self, name)(x)


@on_ranks(2)
def test_a_split_parameter_that_only_some_ranks_use_is_an_error(rank):
    model = Heads()
    shard_dense(model, {"fsdp": 2}, Specs({"*": P("fsdp", None)}))
    model(torch.ones(2), "a").sum().backward()
    with pytest.raises(RuntimeError, match=r"only 1 of 2 ranks used 'a\.weight'"):
        model(torch.ones(2), "ab"[rank]).sum().backward()


@on_ranks(3)
def test_replicated_gradients_are_added_in_rank_order_as_under_ddp(rank):
    def gradients(model, x):
        model.zero_grad()
        model(x).sin().sum().backward()
        return [param.grad for param in model.parameters()]

    plain, batches = FeedForward(), torch.randn(3, 5, 8)
    shard_dense(model := copy.deepcopy(plain), {"data": 3})
    by_rank = [gradients(plain, x) for x in batches]
    expected = [sum(each / 3 for each in terms) for terms in zip(*by_rank, strict=True)]
    assert_close(gradients(model, batches[rank]), expected, rtol=0, atol=0)
