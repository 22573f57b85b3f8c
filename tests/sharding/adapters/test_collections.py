"""Unmodified TorchRec models under our wrapper and our quantizer."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import sharding
from quant import quantize_inference_model, shard_quant_model
from sharding import DistributedModelParallel, InputError, checkpoint, full_state_dict, pad_batches
from tests.support.models import ROOT
from tests.support.peer import (
    CPU,
    PATH,
    clicks,
    combined,
    dlrm,
    needs_torchrec,
    position_weighted,
    their_plan,
    train,
    under_torchrec,
)
from tests.support.ranks import on_ranks

pytestmark = needs_torchrec


@pytest.mark.slow_after_first
@on_ranks(2)
@pytest.mark.parametrize("optimizer", ["SGD", "Adagrad", "RowWiseAdagrad"])
def test_dlrm_trains_to_torchrecs_losses_with_one_import_changed(rank, optimizer):
    from torchrec.distributed.types import ShardingEnv

    ours, theirs = dlrm(optimizer, lr=0.1), dlrm(optimizer, lr=0.1)
    env = ShardingEnv.from_process_group(dist.group.WORLD)
    # Adagrad's case is left to our planner.
    ours = DistributedModelParallel(
        ours, env, CPU, their_plan(ours) if optimizer != "Adagrad" else None
    )
    theirs = under_torchrec(theirs, their_plan(theirs))
    assert_close(train(ours, combined(ours), range(6)), train(theirs, combined(theirs), range(6)))


@on_ranks(2)
@pytest.mark.parametrize("is_ours", [False, True])
def test_fused_params_of_either_librarys_sharder_train_as_in_torchrec(rank, is_ours):
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from torchrec.distributed import sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

    params = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.2}
    layouts = dict.fromkeys("abc", sharding_plan.table_wise(0, compute_kernel="fused"))
    theirs = under_torchrec(
        dlrm(), their_plan(dlrm(), **layouts), sharders=[EmbeddingBagCollectionSharder(params)]
    )
    kind = sharding.EmbeddingBagCollectionSharder if is_ours else EmbeddingBagCollectionSharder
    env = sharding.ShardingEnv.from_process_group(dist.group.WORLD)
    ours = DistributedModelParallel(
        dlrm(), env=env, sharders=[kind(fused_params=params)], init_data_parallel=False
    )
    ours.init_data_parallel()
    optimizer = combined(ours, sharding.optim if is_ours else None)
    dense = [param for name, param in theirs.named_parameters() if PATH not in name]
    expected = train(theirs, torch.optim.Adam(dense, 0.01, eps=1e-3), range(4))
    assert_close(train(ours, optimizer, range(4)), expected)


@pytest.mark.slow_after_first
@on_ranks(2)
@pytest.mark.parametrize("is_ours", [False, True])
@pytest.mark.parametrize("route", ["checkpoint", "dcp"])
def test_a_combined_optimizer_is_scheduled_and_resumes_under_another_plan(
    rank, is_ours, route, tmp_path
):
    import torch.distributed.checkpoint as dcp

    def start(has_plan):
        model = dlrm("Adam", lr=0.1)
        model = DistributedModelParallel(model, plan=their_plan(model) if has_plan else None)
        optimizer = combined(model, sharding.optim if is_ours else None)
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)
        assert model.fused_optimizer.param_groups[0]["lr"] == 0.05
        train(model, optimizer, range(3 if has_plan else 1))
        return model, optimizer, {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    (*first, saved), (*second, state) = start(True), start(False)
    if route == "dcp":
        dcp.save(saved, checkpoint_id=tmp_path)
        dcp.load(state, checkpoint_id=tmp_path)
        second[1].load_state_dict(state["optimizer"])
    else:
        checkpoint.save(tmp_path / "run", *first)
        checkpoint.load(tmp_path / "run", *second)
    assert_close(train(*second, range(3, 6)), train(*first, range(3, 6)))


@on_ranks(2)
def test_a_dense_optimizer_in_backward_is_refused(rank):
    from torch.distributed.optim import _apply_optimizer_in_backward

    _apply_optimizer_in_backward(torch.optim.SGD, (model := dlrm()).over_arch.parameters(), {})
    with pytest.raises(ValueError, match="is dense and has an optimizer in backward"):
        DistributedModelParallel(model)


def both_kinds():
    import torchrec

    shared = [torchrec.EmbeddingConfig(30, 8, name, feature_names=["b"]) for name in "xy"]
    sequences = torchrec.EmbeddingCollection(shared, need_indices=True)
    return nn.ModuleDict({"bags": dlrm().get_submodule(PATH), "sequences": sequences})


@pytest.mark.slow_after_first
@on_ranks(2)
@pytest.mark.parametrize("route", ["wrapped", "quantized", "both", "one process"])
def test_results_are_torchrecs_own_types(rank, route):
    import torchrec

    plain, features = both_kinds(), clicks(rank)[1]
    model = copy.deepcopy(plain)
    if route in ("wrapped", "both"):
        model = DistributedModelParallel(model).module
    if route != "wrapped":
        quantize_inference_model(model, None, None, torch.qint8, torchrec.DataType.FP32)
    if route == "one process":
        shard_quant_model(model, 2, "cpu", "cpu", [])
    pooled, rows = model.bags(features), model.sequences(features)
    if route != "quantized":
        pooled, rows = pooled.wait(), rows.wait()
    assert type(pooled) is torchrec.KeyedTensor
    assert_close(pooled.to_dict(), plain.bags(features).to_dict())
    assert model.sequences.embedding_dim() == 8
    assert model.sequences.embedding_names_by_table() == plain.sequences.embedding_names_by_table()
    for key, expected in plain.sequences(features).items():
        assert type(rows[key]) is torchrec.JaggedTensor
        assert_close(rows[key].to_padded_dense(3), expected.to_padded_dense(3))
        assert_close(rows[key].weights(), expected.weights())
    assert list(model.state_dict()) == list(plain.state_dict())


@on_ranks(2)
def test_uneven_epochs_and_meta_tables_work_and_a_batch_size_by_key_is_refused(rank):
    import torchrec

    model = DistributedModelParallel(dlrm(device="meta"))
    table = full_state_dict(model)[f"{PATH}.embedding_bags.b.weight"]
    assert 0.9 < table.abs().max() * 30**0.5 <= 1
    tables = model.get_submodule(PATH)
    sizes = [len(tables(each[1]).values()) for each in pad_batches([clicks(0)] * (1 + rank))]
    assert sizes == [6, 6 * rank]
    ones = torch.ones(4, dtype=torch.int64)
    varying = torchrec.KeyedJaggedTensor(
        list("abc"), ones, lengths=ones, stride_per_key_per_rank=[[2], [1], [1]]
    )
    with pytest.raises(InputError, match="stride_per_key_per_rank"):
        tables(varying if rank else clicks(0)[1])


def test_a_collection_within_torchrecs_position_weighting_is_sharded_and_trained():
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder

    inner = EmbeddingBagCollectionSharder({"learning_rate": 0.5, "eps": 1e-3})
    sharders = [
        FeatureProcessedEmbeddingBagCollectionSharder(inner),
        EmbeddingBagCollectionSharder(),
    ]
    on_meta, plain = (
        DistributedModelParallel(position_weighted("meta"), sharders=sharders),
        position_weighted(),
    )
    assert on_meta.fused_optimizer.param_groups[0]["lr"] == 0.5
    assert on_meta.state_dict()["_feature_processors.position_weights.a"].tolist() == [1] * 3
    model = DistributedModelParallel(copy.deepcopy(plain))
    for each in (plain, model):
        each(clicks(0)[1]).values().sin().sum().backward()
    found = {name: param.grad.to_dense() for name, param in model.named_parameters()}
    assert_close(found, {name: param.grad for name, param in plain.named_parameters()})


def test_what_is_not_supported_is_refused_by_name_and_leaves_the_model_as_it_was():
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder as Sharder

    class Picky(Sharder):
        def sharding_types(self, compute_device_type):
            return ["row_wise"]

    def bags(model):
        return model.get_submodule(PATH)

    def config(model):
        return bags(model).embedding_bag_configs()[0]

    def lamb(model):
        _apply_optimizer_in_backward(torchrec.optim.LAMB, bags(model).parameters(), {})

    def quantize(model):
        from torchrec.inference.modules import quantize_inference_model

        quantize_inference_model(model)

    for change, options, message in [
        (lambda m: setattr(config(m), "use_virtual_table", True), {}, "use_virtual_table=True"),
        (lambda m: setattr(config(m), "pooling", torchrec.PoolingType.NONE), {}, "pooling=NONE"),
        (lambda m: setattr(bags(m).embedding_bags["a"], "max_norm", 1.0), {}, "max_norm=1.0"),
        (lambda m: setattr(m, "listed", [bags(m)]), {}, "would keep the unsharded tables"),
        (lambda m: bags(m).register_forward_hook(print), {}, "a hook"),
        (lambda m: setattr(bags(m).embedding_bags["a"], "mode", "mean"), {}, "mode='mean'"),
        (id, {"sharders": [Sharder({"lr": 1}), Sharder({"lr": 2})]}, "other fused_params"),
        (lamb, {}, "LAMB.* cannot run in backward"),
        (quantize, {}, "holds a float collection"),
        (id, {"sharders": [Sharder({"optimizer": "lamb"})]}, "optimizer='lamb'"),
        (id, {"sharders": [Sharder({"max_norm": 1.0})]}, "not support max_norm=1.0"),
        (id, {"sharders": [Sharder(None, {"POOLED": 1})]}, "qcomm_codecs_registry"),
        (id, {"sharders": [Picky()]}, "Picky overrides sharding_types"),
        (id, {"data_parallel_wrapper": 1}, "data_parallel_wrapper=1; give find_unused"),
        (id, {"init_parameters": False}, "init_parameters=False"),
        (id, {"env": torchrec.distributed.ShardingEnv.from_local(2, 0)}, "shard_quant_model"),
        (id, {"batch_size": 0}, "batch_size must be"),
    ]:
        change(model := dlrm())
        before = bags(model)
        with pytest.raises((ValueError, TypeError), match=message):
            DistributedModelParallel(model, **options)
        assert bags(model) is before


@pytest.mark.slow
def test_no_package_imports_torchrec_or_fbgemm():
    program = """
import sys, quant, sharding.checkpoint, sharding.dense, sharding.interop
from sharding import *
DistributedModelParallel(EmbeddingBagCollection([EmbeddingBagConfig(3, 2, "t")]))
print(sorted({"torchrec", "fbgemm_gpu"} & set(sys.modules)))
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=200
    )
    assert (done.stdout, done.stderr) == ("[]\n", "")
