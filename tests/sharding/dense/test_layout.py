import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

from sharding import full_state_dict
from sharding.dense import (
    MeshRule,
    PartitionSpec,
    Specs,
    build_mesh,
    shard_dense,
    transformer_specs,
)
from sharding.optim import clip_grad_norm_
from sharding.tables.info import table_info
from tests.support.dense import (
    FSDP_MODEL,
    FeedForward,
    adam,
    assert_same_gradients,
    assert_same_weights,
    local,
    preset,
    recommender,
    samples,
    step_alone,
    wrap,
)
from tests.support.ranks import on_ranks

P = PartitionSpec


@pytest.mark.slow_after_first
@on_ranks(4)
@pytest.mark.parametrize(("backend", "last"), [(None, [2, 6, 4]), ("neuron", [2, 6, 8])])
def test_a_feed_forward_block_has_the_local_shapes_of_its_specs(rank, backend, last):
    plain, batch, seen = FeedForward(), torch.randn(4, 6, 8), []
    model, whole = (
        copy.deepcopy(plain),
        Specs(outputs={"linear2": P(("data", "fsdp"), "seq", None)}),
    )
    rules = [MeshRule("neuron", FSDP_MODEL, whole), MeshRule("gloo|neuron", FSDP_MODEL)]
    specs = transformer_specs(model, feed_forward="")
    layout = shard_dense(model, {"data": -1}, specs, rules=rules, backend=backend)
    assert (layout.batch_rank, layout.batch_ranks) == (rank // 2, 2)
    assert str(layout).splitlines() == [
        f"mesh fsdp=2 x model=2, by the rule {backend or 'gloo|neuron'!r}",
        "parameter       shape    spec           local shape",
        "linear1.weight  [16, 8]  (model, fsdp)  [8, 4]",
        "linear1.bias    [16]     (model)        [8]",
        "linear2.weight  [8, 16]  (fsdp, model)  [4, 8]",
        "linear2.bias    [8]      (fsdp)         [4]",
    ]
    assert [list(local(each).shape) for each in model.parameters()] == [[8, 4], [8], [4, 8], [4]]
    for linear in model.children():
        linear.register_forward_hook(lambda _, __, output: seen.append(list(local(output).shape)))
    own = batch.chunk(2)[layout.batch_rank]
    assert_close(model(own), plain(own))
    assert seen == [[2, 6, 8], last]
    with pytest.raises(ValueError, match=r"output of 'linear1' has 2 dimensions, \[6, 16\]"):
        model(own[0])


class Awkward(nn.Module):
    """Does to split results what only the whole ones can take."""

    def __init__(self):
        super().__init__()
        self.packed, self.out, self.again = nn.Linear(8, 16), nn.Linear(8, 8), nn.Linear(8, 8)
        self.again.weight, self.norm, self.positions = (
            self.out.weight,
            nn.LayerNorm(8),
            nn.Embedding(5, 8),
        )
        self.by_head, self.by_place = (nn.Parameter(torch.randn(*s, 5, 5)) for s in ([2], []))
        self.query, self.unused = nn.Linear(8, 8), nn.Linear(1, 1)

    def forward(self, x):
        x = x + self.positions(torch.arange(5))
        q, k, v = (
            each.unflatten(2, (2, 4)).transpose(1, 2)
            for each in (self.query(x), *self.packed(x).softmax(-1).chunk(2, -1))
        )
        scores = (q @ k.transpose(2, 3)).masked_fill(torch.ones(5, 5).triu(1).bool(), -1e9)
        mixed = scores.softmax(-1) @ v
        for mask in (self.by_head, self.by_place):
            mixed = mixed + F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        total = torch.zeros(x.shape)
        total += self.out(mixed.transpose(1, 2).flatten(2)).relu_()
        return {"result": self.norm(self.again(total) + x)}


@pytest.mark.slow_after_first
@on_ranks(4)
@pytest.mark.parametrize("mesh", [FSDP_MODEL, {"seq": 2, "model": 2}], ids=str)
def test_no_spec_changes_a_result_or_a_gradient(rank, mesh):
    plain, batches = Awkward(), torch.randn(2, 3, 5, 8)
    model = copy.deepcopy(plain)
    by_output = dict.fromkeys(["packed", "query"], P("model", None))
    params = by_output | {"out": P("fsdp", "model"), "positions": P("fsdp", "model")}
    outputs = {"query": P(None, "seq", "model"), "again": P(None, "seq", None)}
    layout = shard_dense(model, mesh, Specs(params, outputs))
    assert model.again.weight is model.out.weight
    results = [plain(batch)["result"] for batch in batches[: layout.batch_ranks]]
    torch.stack(results).sin().mean().backward()
    found = model(batches[layout.batch_rank])["result"]
    found.sin().mean().backward()
    assert_close(found, results[layout.batch_rank])
    assert_same_gradients(model, plain)


@pytest.mark.slow_after_first
@on_ranks(4)
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_loop_of_ones_own_has_the_gradient_scale_and_norm_of_one_process(rank, by_hand):
    plain = recommender(1)
    model = wrap(plain, 4, init_data_parallel=False)
    if by_hand:
        mesh, styles = (
            build_mesh(FSDP_MODEL),
            {"linear1": ColwiseParallel(), "linear2": RowwiseParallel()},
        )
        parallelize_module(model.module.block0.ffn, mesh["model"], styles)
        tables = {param for param in model.parameters() if table_info(param)}
        fully_shard(model.module, mesh=mesh["fsdp"], ignored_params=tables)
    else:
        shard_dense(model, FSDP_MODEL, preset(model))
    optimizer, reference = adam(model), adam(plain)
    for step in range(2):
        step_alone(plain, reference, [samples(step, 0), samples(step, 1)], max_norm=0.1)
        inputs, labels = samples(step, rank // 2)
        optimizer.zero_grad()
        F.mse_loss(model(inputs), labels).backward()
        clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    largest = max(param.grad.to_dense().abs().max() for param in plain.parameters())
    assert_close(clip_grad_norm_(model.parameters(), 1, torch.inf), largest)
    assert_same_weights(model, plain)


@on_ranks(2)
def test_what_would_go_wrong_in_silence_is_refused_on_every_rank(rank):
    mesh, model = {"model": 2}, FeedForward()
    with pytest.raises(ValueError, match="is a table, which a plan places; wrap the model"):
        shard_dense(recommender(1), mesh)
    with pytest.raises(ValueError, match="has sparse gradients"):
        shard_dense(nn.Embedding(3, 2, sparse=True), mesh)
    with pytest.raises(ValueError, match=r"different models or plans: tensor 'linear1.weight'"):
        shard_dense(model, mesh, Specs({"linear1": P("model" if rank else None, None)}))
    early, before = torch.optim.SGD(model.parameters()), full_state_dict(model)
    shard_dense(model, mesh, transformer_specs(model, feed_forward=""))
    assert_close(full_state_dict(model), before)
    with pytest.raises(RuntimeError, match="as it was before it was split"):
        early.step()
    with pytest.raises(ValueError, match="lay it out only once"):
        shard_dense(model, mesh)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(model)


@on_ranks(2)
def test_a_split_block_may_stand_in_a_list_twice(rank):
    plain, x = nn.Sequential(*[FeedForward()] * 2), torch.randn(2, 3, 8)
    model = copy.deepcopy(plain)
    shard_dense(model, {"model": 2}, transformer_specs(model, feed_forward="*"))
    assert_close(model(x), plain(x))
