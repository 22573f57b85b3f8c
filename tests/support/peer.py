"""TorchRec's own DLRM, and its batches."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F

from tests.support.ranks import run

needs_torchrec = pytest.mark.skipif(
    importlib.util.find_spec("torchrec") is None, reason="TorchRec is absent; use `make test`"
)
ROWS = {"a": 11, "b": 30, "c": 7}
PATH = "sparse_arch.embedding_bag_collection"
CPU = torch.device("cpu")


def dlrm(optimizer=None, device="cpu", **options):
    """Return the same model each time, with TorchRec's optimizer in backward if one is named."""
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.models.dlrm import DLRM

    torch.manual_seed(0)
    tables = [torchrec.EmbeddingBagConfig(rows, 8, name) for name, rows in ROWS.items()]
    collection = torchrec.EmbeddingBagCollection(tables, device=torch.device(device))
    if optimizer:
        kind = getattr(torchrec.optim if optimizer == "RowWiseAdagrad" else torch.optim, optimizer)
        _apply_optimizer_in_backward(kind, collection.parameters(), options)
    return DLRM(collection, 3, [16, 8], [16, 1])


def managed_collision(rows, *, pooled=True, device="cpu", **options):
    """Return a managed-collision collection of one table, "t", that admits ids at every step."""
    import torchrec
    from torchrec.modules import mc_embedding_modules, mc_modules

    name, device = "EmbeddingBag" if pooled else "Embedding", torch.device(device)
    tables = [getattr(torchrec, f"{name}Config")(rows, 8, "t", feature_names=["f"])]
    policy = mc_modules.LFU_EvictionPolicy()
    remapping = {"t": mc_modules.MCHManagedCollisionModule(rows, device, policy, 1, **options)}
    return getattr(mc_embedding_modules, f"ManagedCollision{name}Collection")(
        getattr(torchrec, f"{name}Collection")(tables=tables, device=device),
        mc_modules.ManagedCollisionCollection(remapping, tables),
    )


def position_weighted(device="cpu"):
    import torchrec
    from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
    from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

    tables, device = (
        [torchrec.EmbeddingBagConfig(30, 8, name) for name in ROWS],
        torch.device(device),
    )
    return FeatureProcessedEmbeddingBagCollection(
        torchrec.EmbeddingBagCollection(tables, True, device),
        PositionWeightedModuleCollection(dict.fromkeys(ROWS, 3), device),
    )


def clicks(seed):
    import torchrec

    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, (3, 6), generator=generator)
    counts = zip(ROWS.values(), lengths.sum(1).tolist(), strict=True)
    ids = torch.cat([torch.randint(rows, (count,), generator=generator) for rows, count in counts])
    features = torchrec.KeyedJaggedTensor(list(ROWS), ids, lengths=lengths.flatten())
    labels = torch.randint(2, (6, 1), generator=generator).float()
    return torch.randn(6, 3, generator=generator), features, labels


def train(model, optimizer, seeds):
    """Return this rank's loss at each step."""
    losses = []
    for seed in seeds:
        dense, features, labels = clicks(10 * seed + torch.distributed.get_rank())
        optimizer.zero_grad()
        losses.append(F.binary_cross_entropy_with_logits(model(dense, features), labels))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def combined(model, library=None, *, is_named=False):
    """Return the optimizer of a usual TorchRec script, made of TorchRec's parts or of ours."""
    from torchrec.optim import keyed, optimizers

    wrappers, filters = (library, library) if library else (keyed, optimizers)
    dense = dict(filters.in_backward_optimizer_filter(model.named_parameters()))
    assert not any("embedding_bags.b" in name for name in dense)
    wrapper = wrappers.KeyedOptimizerWrapper(
        dense, lambda params: torch.optim.Adam(params, 0.01, eps=1e-3)
    )
    if is_named:
        fused = getattr(model.fused_optimizer, "keyed", model.fused_optimizer)
        return wrappers.CombinedOptimizer([("sparse", fused), ("dense", wrapper)])
    return wrappers.CombinedOptimizer([model.fused_optimizer, wrapper])


def their_plan(model, ranks=None, **layouts):
    """Return TorchRec's plan, table-wise and row-wise unless `layouts` say otherwise."""
    from torchrec.distributed import sharding_plan as theirs
    from torchrec.distributed.types import ShardingPlan

    ranks = ranks or torch.distributed.get_world_size()
    usual = {"a": theirs.table_wise(ranks - 1), "b": theirs.row_wise(), "c": theirs.row_wise()}
    placed = theirs.construct_module_sharding_plan(
        model.get_submodule(PATH), usual | layouts, None, ranks, ranks, "cpu"
    )
    return ShardingPlan({PATH: placed})


def under_torchrec(model, plan, **options):
    """Return the model under TorchRec's wrapper, with the weights that it has now."""
    from torchrec.distributed import DistributedModelParallel

    from benchmarks.sides import copy_into_torchrec

    weights = {name: value.clone() for name, value in model.state_dict().items()}
    wrapped = DistributedModelParallel(model, device=CPU, plan=plan, **options)
    copy_into_torchrec(weights, wrapped)
    return wrapped


def run_substituted(function, *args, **kwargs):
    """Return `function`'s result on two ranks whose TorchRec is as the launcher leaves it."""

    def call():
        from sharding.interop.substitution import substitute

        substitute()
        return function(*args, **kwargs)

    return run(2, call, pool="launcher")


# TorchRec's own, which find no module of theirs in our wrapper, and so only copy batches ahead.
PIPELINES = [
    *("TrainPipelineBase", "TrainPipelineSparseDist", "TrainPipelineSparseDistLite"),
    "TrainPipelineFusedSparseDist",
    # TorchRec 1.6, which goes with torch 2.11, cannot run this one on CPU.
    *["PrefetchTrainPipelineSparseDist"] * (torch.__version__ >= "2.13"),
]


def assert_pipeline_is_plain_loop(wrap, make_pipeline):
    """Train a DLRM for two epochs of three batches in both ways. Return the pipeline."""
    from torchrec.datasets.utils import Batch
    from torchrec.models.dlrm import DLRMTrain

    def build():
        model = wrap(DLRMTrain(dlrm("Adagrad", lr=0.1)), device=CPU)
        return model, combined(model)

    rank = torch.distributed.get_rank()
    batches = [Batch(*clicks(10 * seed + rank)[:2], clicks(seed)[2][:, 0]) for seed in range(3)]
    (model, optimizer), expected = build(), []
    for batch in batches * 2:
        optimizer.zero_grad()
        loss, output = model(batch)
        loss.backward()
        optimizer.step()
        expected.append(output[0])
    pipeline, losses = make_pipeline(*build(), CPU), []
    for epoch in (iter(batches), iter(batches)):
        losses += [pipeline.progress(epoch)[0] for _ in batches]
        with pytest.raises(StopIteration):
            pipeline.progress(epoch)
        pipeline.reset()
    torch.testing.assert_close(losses, expected, rtol=0, atol=0)
    return pipeline
