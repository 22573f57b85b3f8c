import pickle
import shutil

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

import sharding
from sharding import CheckpointError, DistributedModelParallel, full_state_dict
from sharding.interop import load_torchrec_checkpoint
from tests.support.models import T, collection
from tests.support.peer import (
    PATH,
    combined,
    dlrm,
    needs_torchrec,
    their_plan,
    train,
    under_torchrec,
)
from tests.support.ranks import on_ranks, run

pytestmark = needs_torchrec


def save_from_torchrec(folder, kind, **layouts):
    model = dlrm(kind, lr=0.1)
    model = under_torchrec(model, their_plan(model, **layouts))
    optimizer = combined(model, is_named=kind == "Adagrad")
    train(model, optimizer, range(3))
    dcp.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, checkpoint_id=folder)
    return model, optimizer


@pytest.mark.slow_after_first
@on_ranks(2)
@pytest.mark.parametrize("kind", ["SGD", "Adagrad", "RowWiseAdagrad"])
def test_training_goes_on_from_torchrecs_checkpoint_to_its_losses(rank, kind, tmp_path):
    theirs = save_from_torchrec(tmp_path, kind)
    model = DistributedModelParallel(dlrm(kind, "meta", lr=0.1))
    optimizer = (
        combined(model, is_named=True) if kind == "Adagrad" else combined(model, sharding.optim)
    )
    load_torchrec_checkpoint(tmp_path, model, optimizer)
    assert_close(train(model, optimizer, range(3, 6)), train(*theirs, range(3, 6)))


@on_ranks(2)
def test_the_sums_of_column_shards_become_each_rows(rank, tmp_path):
    from torchrec.distributed.sharding_plan import column_wise

    _, optimizer = save_from_torchrec(tmp_path, "RowWiseAdagrad", b=column_wise([1, 0]))
    name = f"{PATH}.embedding_bags.b.weight"
    (piece,) = optimizer.state_dict()["state"][name]["b.momentum1"].local_shards()
    dist.all_reduce(expected := piece.tensor / 2)
    model = dlrm("RowWiseAdagrad", lr=0.1)
    model = DistributedModelParallel(model, plan=their_plan(model))
    load_torchrec_checkpoint(tmp_path, model)
    assert_close(
        model.fused_optimizer.state[model.get_parameter(name)]["sum"], expected.chunk(2)[rank]
    )


@on_ranks(2)
def test_a_table_that_torchrec_left_to_the_dense_optimizer_loses_only_its_own_state(rank, tmp_path):
    from torchrec.distributed.sharding_plan import data_parallel

    model = dlrm("Adagrad", lr=0.1)
    theirs = under_torchrec(model, their_plan(model, a=data_parallel()))
    train(theirs, optimizer := combined(theirs), range(2))
    dcp.save(
        {"model": theirs.state_dict(), "optim": optimizer.state_dict()}, checkpoint_id=tmp_path
    )
    model = dlrm("Adagrad", lr=0.1)
    model = DistributedModelParallel(model, plan=their_plan(model, a=data_parallel()))
    with pytest.warns(UserWarning, match="replicated table 'a'"):
        load_torchrec_checkpoint(tmp_path, model, combined(model))
    assert [bool(each["sum"].any()) for each in model.fused_optimizer.state.values()] == [
        False,
        True,
        True,
    ]


@pytest.mark.parametrize("kind", ["Adagrad", "PartialRowWiseAdam"])
def test_the_moments_of_a_fused_adam_are_refused(kind, tmp_path):
    source = collection(T=T)
    sharding.optim.apply_optimizer_in_backward(
        getattr(sharding.optim, kind), source.parameters(), {}
    )
    # FBGEMM has no Adam on CPU, so these are the names that TorchRec's source gives.
    state = {"embedding_bags.T.weight": {"T.momentum1": T, "T.exp_avg_sq": T[:, 0].clone()}}
    saved = {"model": source.state_dict(), "optim": {"state": state}}
    dcp.save(saved, checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(CheckpointError, match=f"{kind} cannot take; pass optimizer=False"):
        load_torchrec_checkpoint(tmp_path, DistributedModelParallel(source))


def test_one_process_loads_it_and_what_does_not_fit_changes_nothing(tmp_path):
    def save():
        theirs, _ = save_from_torchrec(tmp_path / "run", "SGD")
        return (
            theirs.state_dict()[f"{PATH}.embedding_bags.b.weight"].local_shards()[0].tensor.tolist()
        )

    halves, key = run(2, save), f"model.{PATH}.embedding_bags.b.weight"
    model = DistributedModelParallel(dlrm())
    before = full_state_dict(model)
    shutil.copytree(tmp_path / "run", tmp_path / "gap")
    metadata = pickle.loads((tmp_path / "gap/.metadata").read_bytes())
    metadata.state_dict_metadata[key].chunks.pop()
    (tmp_path / "gap/.metadata").write_bytes(pickle.dumps(metadata))
    wider = nn.ModuleDict(
        {"over_arch": nn.ModuleDict({"model": nn.Sequential(nn.ReLU(), nn.Linear(16, 2))})}
    )
    for arguments, options, message in [
        ((tmp_path / "gap", model), {}, "lacks some rank's part"),
        ((tmp_path / "absent", model), {}, r"cannot read .*\.metadata"),
        (
            (tmp_path / "run", model),
            {"prefix": "modl."},
            "has no tensor 'modl.*did you mean 'model",
        ),
        ((tmp_path / "run", wider), {}, r"is \[1, 16\], not \[2, 16\]"),
        ((tmp_path / "run", model, sharding.optim.Adagrad(model.parameters())), {}, "optimizer"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            load_torchrec_checkpoint(*arguments, **options)
    assert_close(full_state_dict(model), before, rtol=0, atol=0)
    load_torchrec_checkpoint(tmp_path / "run", model)
    assert full_state_dict(model)[key.removeprefix("model.")].tolist() == halves[0] + halves[1]
    (tmp_path / "run/__1_0.distcp").write_bytes(b"cut short")
    with pytest.raises(CheckpointError, match="is damaged"):
        load_torchrec_checkpoint(tmp_path / "run", model)
