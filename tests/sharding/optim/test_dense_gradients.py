"""TorchRec's tables in torch's dense optimizers give the unsharded model's result."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from sharding import checkpoint, full_state_dict
from tests.support.models import plan_for, shard
from tests.support.options import crossed
from tests.support.peer import clicks, dlrm, needs_torchrec, train
from tests.support.ranks import on_ranks

pytestmark = needs_torchrec
OPTIMIZERS = {
    "AdamW": partial(torch.optim.AdamW, lr=0.01, eps=1e-3),
    "SGD": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "Adagrad": partial(torch.optim.Adagrad, lr=0.1, weight_decay=0.1, eps=1e-3),
    "RMSprop": partial(torch.optim.RMSprop, eps=1e-2),
}


def unsharded(name, seeds):
    optimizer = OPTIMIZERS[name]((model := dlrm()).parameters())
    for seed in seeds:
        optimizer.zero_grad()
        for rank in range(2):
            dense, features, labels = clicks(10 * seed + rank)
            (F.binary_cross_entropy_with_logits(model(dense, features), labels) / 2).backward()
        optimizer.step()
    return dict(model.state_dict())


@on_ranks(2)
@crossed(
    name=list(OPTIMIZERS),
    layout=["data_parallel", "table_wise", "interleaved"],
    way=["dcp", "checkpoint", "reshard"],
)
def test_a_job_equals_the_unsharded_one_across_a_change_of_plan(rank, name, layout, way, tmp_path):
    def build(layout):
        return (model := shard(dlrm(), layout)), OPTIMIZERS[name](model.parameters())

    model, optimizer = build(layout)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        train(model, optimizer, [0, 1])
    is_warned = any("steps every row of sharded tables" in str(each.message) for each in seen)
    assert is_warned == (layout != "data_parallel")
    if way == "reshard":
        optimizer.zero_grad()
        model.reshard(plan_for(dlrm(), "row_wise"))
    elif way == "checkpoint":
        checkpoint.save(tmp_path, model, optimizer)
        checkpoint.load(tmp_path, *(resumed := build("row_wise")))
        model, optimizer = resumed
    else:
        dcp.save(
            dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=tmp_path
        )
        model, optimizer = build("row_wise")
        train(model, optimizer, [5])
        state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=tmp_path)
        set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    # DCP would mix the ranks' state if any of it had lost its place in the table.
    dcp.save({"o": optimizer}, checkpoint_id=tmp_path / "again")
    dcp.load({"o": optimizer}, checkpoint_id=tmp_path / "again")
    train(model, optimizer, [2, 3])
    torch.testing.assert_close(dict(full_state_dict(model)), unsharded(name, range(4)))


@on_ranks(2)
def test_an_optimizer_that_mixes_a_tables_values_is_refused_on_its_pieces(rank):
    model = shard(dlrm(), "row_wise")
    with pytest.raises(RuntimeError, match="sparse"):
        train(model, torch.optim.Adafactor(model.parameters()), [0])


@on_ranks(2)
@pytest.mark.parametrize("kind", ["norm", "value"])
def test_torchs_clipping_works_on_replicated_tables_and_is_refused_on_pieces(rank, kind):
    clip, (dense, features, _) = getattr(torch.nn.utils, f"clip_grad_{kind}_"), clicks(0)
    gradients = []
    for model in (dlrm(), shard(dlrm(), "data_parallel")):
        model(dense, features).sum().backward()
        clip(model.parameters(), 0.01)
        gradients.append({name: each.grad.to_dense() for name, each in model.named_parameters()})
    torch.testing.assert_close(*gradients)
    (model := shard(dlrm(), "row_wise"))(dense, features).sum().backward()
    with pytest.raises(NotImplementedError, match=r"only a piece .* give it an optimizer in back"):
        getattr(torch.nn.utils, f"clip_grad_{kind}_")(model.parameters(), 1)
