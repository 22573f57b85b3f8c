"""TorchRec's switches and FBGEMM's options train as they do there, or warn that they do not."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import sharding
from benchmarks.sides import copy_into_torchrec
from sharding import DistributedModelParallel, EmbeddingBagCollectionSharder, full_state_dict, optim
from tests.sharding.test_torchrec_parity import build, step, wrap_in_torchrec
from tests.support.models import (
    T,
    assert_equal,
    assert_near,
    batch,
    collection,
    tables,
    total,
    trainer,
)
from tests.support.peer import PATH, dlrm, needs_torchrec
from tests.support.ranks import on_ranks


def assert_trains_as_torchrec(kind, optimizer, **options):
    import torchrec

    ours, _ = trainer(
        build(sharding, kind), ["row_wise"], getattr(optim, optimizer), True, **options
    )
    theirs = wrap_in_torchrec(kind, "row_wise", optimizer, options)
    copy_into_torchrec(full_state_dict(ours), theirs)
    for seed in range(dist.get_rank(), 6, 2):
        assert_close(step(sharding, ours, kind, seed), step(torchrec, theirs, kind, seed))


@needs_torchrec
@pytest.mark.slow_after_first
@on_ranks(2)
@pytest.mark.parametrize("mode", ["DECOUPLE", "L2", "NONE"])
def test_row_wise_adagrad_decays_as_fbgemm_does(rank, mode):
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode

    options = {"lr": 0.5, "eps": 1e-8, "weight_decay": 0.5}
    # On CPU, FBGEMM ignores the mode for pooled FP32 tables.
    assert_trains_as_torchrec(
        "sequence", "RowWiseAdagrad", weight_decay_mode=WeightDecayMode[mode], **options
    )


@needs_torchrec
@on_ranks(2)
def test_gradients_are_summed_where_torchrec_is_told_not_to_divide(rank):
    from torchrec.distributed.comm_ops import set_gradient_division

    set_gradient_division(False)
    try:
        for kind in ("sum", "sequence"):
            assert_trains_as_torchrec(kind, "SGD", lr=2**-9)
    finally:
        set_gradient_division(True)


@needs_torchrec
@on_ranks(2)
def test_a_torchrec_model_starts_with_the_buffers_of_rank_0_and_then_keeps_its_own(rank):
    module = nn.Sequential(nn.BatchNorm1d(1, momentum=0.5))
    module[0].tables = dlrm().get_submodule(PATH)
    module[0].running_mean.fill_(8 + rank)
    model = DistributedModelParallel(module)
    for _ in range(2):
        model(torch.full((2, 1), 4.0 * rank)).sum().backward()
    assert module[0].running_mean == [2, 5][rank]


def stepped(**options):
    """Return row 7 after a step in which its gradient is 1."""
    sharder = EmbeddingBagCollectionSharder({"learning_rate": 0.5, "weight_decay": 0.25} | options)
    model = DistributedModelParallel(collection(T=T), sharders=[sharder])
    total(model(batch(T=[[7]]))).backward()
    assert_equal(tables(model)["T"][:7], T[:7])
    return tables(model)["T"][7]


@pytest.mark.parametrize(
    ("optimizer", "mode", "as_released", "as_torchrec"),
    [
        ("exact_sgd", "NONE", [6.5, 69.5], [7.5, 79.5]),
        ("exact_adagrad", "NONE", [7.5, 79.5], [7.5, 79.5]),
        ("exact_row_wise_adagrad", "NONE", [7.9, 79.3], [7.5, 79.5]),
        ("adam", "DECOUPLE", [7.5, 79.5], [6.5, 69.5]),
    ],
)
def test_a_decay_that_differs_from_torchrecs_warns_with_the_mode_that_does_not(
    optimizer, mode, as_released, as_torchrec
):
    with pytest.warns(UserWarning, match=f"trains differently .* weight_decay_mode='{mode}'"):
        assert_near(stepped(optimizer=optimizer), as_released)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_near(stepped(optimizer=optimizer, weight_decay_mode=mode), as_torchrec)


def test_other_modes_of_decay_are_refused_by_name():
    with pytest.raises(ValueError, match="weight_decay_mode=COUNTER is not supported"):
        stepped(weight_decay_mode="counter")
