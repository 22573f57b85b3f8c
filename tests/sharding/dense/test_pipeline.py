import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from sharding import InputError, JaggedTensor
from sharding.dense import Strategy, to_static
from sharding.dense.pipeline import cut_stages
from tests.support.dense import (
    adam,
    assert_same_weights,
    assert_trains_alike,
    recommender,
    samples,
    static_pair,
)
from tests.support.ranks import on_ranks


@on_ranks(4)
@pytest.mark.parametrize(
    ("mesh", "schedule", "stage"),
    [
        ({"pipeline": 2, "data": 2}, "1F1B", 1),
        pytest.param({"pipeline": 2, "model": 2}, "GPipe", 0, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_two_stages_match_one_process_as_batches_shrink(rank, mesh, schedule, stage):
    options = {"max_grad_norm": 0.1, "gradient_merge": 2, "sharding_stage": stage}
    static, plain = static_pair(mesh, blocks=2, pipeline_schedule=schedule, **options)
    held = {name.split(".")[0] for name, _ in static.model.named_parameters()}
    assert held == ({"inputs", "block0"} if rank < 2 else {"inputs", "block1", "head"})
    assert_trains_alike(
        static, plain, adam(plain), merge=2, max_norm=0.1, sizes=lambda call, _: 7 - call
    )
    inputs, _ = samples(0, static.layout.batch_rank, 3)
    assert_close(static.predict()(inputs), plain(inputs))


@pytest.mark.slow
@on_ranks(2)
def test_a_compiled_pipeline_matches_one_process(rank):
    torch.compiler.reset()
    static, plain = static_pair(None, pipeline_schedule="1F1B", compile_backend="aot_eager")
    assert_trains_alike(static, plain, adam(plain))
    inputs, labels = samples(0, 0)
    assert_close(static.eval()(inputs, labels), F.mse_loss(plain(inputs), labels))


class Fork(nn.Embedding):
    def forward(self, batch):
        return {"rows": super().forward(batch["ids"]), "ids": batch["ids"]}


class Join(nn.Embedding):
    def forward(self, batch):
        return (batch["rows"].relu_() * super().forward(batch["ids"])).sum(1)


def piped(model, loss, **options):
    strategy = Strategy(pipeline_schedule="GPipe", compile_backend=None, **options)
    return to_static(model, None, loss, torch.optim.SGD(model.parameters(), lr=0.1), strategy)


@on_ranks(2)
def test_what_a_pipeline_cannot_take_raises_on_every_rank_and_the_next_call_works(rank):
    plain = nn.Sequential(Fork(9, 4), Join(9, 4), nn.Linear(4, 3))
    static = piped(copy.deepcopy(plain), F.cross_entropy, split_points=["1"], micro_batches=2)
    ids, labels = torch.randint(9, (6, 5)), torch.randint(3, (6,))
    with pytest.raises(InputError, match="but has a JaggedTensor; pad"):
        static({"ids": JaggedTensor(ids[:, 0], lengths=torch.ones(6))}, labels)
    for count in (4, 0, 3):
        for model in (plain, static.model):
            model[0].requires_grad_(count < 4)
        batch = {"ids": ids[:count]}
        expected = F.cross_entropy(plain(batch), labels[:count], reduction="sum") / max(count, 1)
        assert_close(static(batch, labels[:count]), expected)
        plain.zero_grad()
        expected.backward()
        torch.optim.SGD(plain.parameters(), lr=0.1).step()
        with pytest.raises(InputError, match=r"up to 4 samples of .*\[5\].* but got 4 of .*\[3\]"):
            static({"ids": ids[:4, :3]}, labels[:4])
        with pytest.raises(InputError, match="but got 6 of"):
            static({"ids": ids}, labels)
        with pytest.raises(RuntimeError, match="Target 7 is out of bounds"):
            static({"ids": ids[:4]}, torch.tensor([0, 0, 0, 7]))
        with pytest.raises(RuntimeError, match="index out of range"):
            static({"ids": ids[:4] + 9}, labels[:4])
    assert_same_weights(static.model, plain)
    static.model.load_state_dict(plain.state_dict())
    with pytest.raises(RuntimeError, match="on pipeline stage"):
        static.model(batch)


@on_ranks(2)
def test_what_micro_batches_change_gives_a_warning_and_learning_the_shapes_leaves_no_trace(rank):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2))
    with warnings.catch_warnings(record=True, action="always") as caught:
        static = piped(model, nn.MSELoss(reduction="sum"), micro_batches=2)
        static(torch.randn(4, 2), torch.ones(4, 2))
    assert any("a mean over samples" in str(each.message) for each in caught) == (rank == 1)
    assert any("micro-batch's statistics" in str(each.message) for each in caught) == (rank == 0)
    assert rank or model[0].num_batches_tracked == 2


@on_ranks(4)
def test_a_mesh_that_a_pipeline_cannot_use_is_refused(rank):
    for mesh, options, message in [
        ({"pipeline": 2, "fsdp": 2}, {"pipeline_schedule": "1F1B"}, "split over a batch axis"),
        ({"pipeline": 2, "data": 2}, {}, "set pipeline_schedule too"),
        ({"data": 4}, {"pipeline_schedule": "1F1B"}, "'pipeline' axis has at least 2 ranks"),
        (None, {"pipeline_schedule": "1F1B", "micro_batches": 3}, "as its 4 stages, got 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            static_pair(mesh, **options)


def test_stages_are_cut_evenly_or_where_told_and_never_through_a_tie():
    model = recommender(3)
    assert cut_stages(model, 2, ()) == (["inputs"], [["block0", "block1"], ["block2", "head"]])
    assert cut_stages(model, 2, ["head"])[1][1] == ["head"]
    model.block2.norm = model.block0.norm
    for arguments, message in [
        ((model.block0, 2, ()), "an nn.Sequential"),
        ((model, 5, ()), "there are 4"),
        ((model, 2, ["blok1"]), "did you mean 'block1'"),
        ((model, 3, ["head", "block1"]), "in order"),
        ((model, 2, ()), "'block2.norm.weight' is tied to 'block0.norm.weight'"),
    ]:
        with pytest.raises(ValueError, match=message):
            cut_stages(*arguments)
