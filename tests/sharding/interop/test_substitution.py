"""TorchRec's names, as a program finds them under the launcher."""

import copy
import warnings
from functools import partial, wraps

import pytest
import torch
import torch.distributed as dist
from torch import nn

from sharding import TrainPipelineSparseDist, checkpoint, dynamic_rows, full_state_dict
from tests.support.models import assert_equal
from tests.support.peer import (
    CPU,
    PATH,
    PIPELINES,
    assert_pipeline_is_plain_loop,
    clicks,
    combined,
    dlrm,
    managed_collision,
    needs_torchrec,
    position_weighted,
    run_substituted,
    their_plan,
    train,
)

pytestmark = needs_torchrec
TABLE = PATH + ".embedding_bags.{}.weight"


def substituted(body):
    """Run a test on two ranks. It takes TorchRec's `distributed` package first."""

    def call(**kwargs):
        import torchrec

        body(torchrec.distributed, **kwargs)

    @wraps(body)
    def test(tmp_path):
        wanted = "tmp_path" in body.__code__.co_varnames[: body.__code__.co_argcount]
        run_substituted(call, **({"tmp_path": tmp_path} if wanted else {}))

    del test.__wrapped__
    return test


def wrapped(theirs, optimizer="Adagrad", **layouts):
    model = dlrm(optimizer, lr=0.1)
    return theirs.DistributedModelParallel(model, plan=their_plan(model, **layouts))


@substituted
def test_only_the_pipeline_itself_is_ours_and_the_others_equal_a_plain_loop(theirs):
    pipelines = theirs.train_pipeline.train_pipelines

    class Counting(theirs.TrainPipelineSparseDist):
        passes = 0

        def _backward(self, losses):
            self.passes += 1
            super()._backward(losses)

    assert assert_pipeline_is_plain_loop(theirs.DistributedModelParallel, Counting).passes == 6
    for name in PIPELINES:
        kind = getattr(pipelines, name)
        pipeline = assert_pipeline_is_plain_loop(theirs.DistributedModelParallel, kind)
        assert isinstance(pipeline, kind)
        assert isinstance(pipeline, TrainPipelineSparseDist) == (name == "TrainPipelineSparseDist")


@substituted
def test_entries_are_sharded_tensors_over_the_tables_and_their_state(theirs):
    layouts = theirs.sharding_plan
    with pytest.warns(UserWarning, match=r"tables \['c'\] follow their optimizer"):
        model = wrapped(theirs, b=layouts.column_wise([0, 1]), c=layouts.data_parallel())
    train(model, combined(model), [0])
    state, whole = model.state_dict(), full_state_dict(model)
    assert [type(state[TABLE.format(name)]) for name in "abc"] == [
        *[theirs.ShardedTensor] * 2,
        torch.Tensor,
    ]
    inner = model.get_submodule(PATH).state_dict()["embedding_bags.b.weight"]
    sums = model.fused_optimizer.state_dict()["state"][TABLE.format("b")]
    assert list(sums) == ["b.momentum1"]
    outs = [torch.zeros(30, 8), torch.zeros(30, 8)]
    for tensor, out in zip((inner, sums["b.momentum1"]), outs, strict=True):
        tensor.gather(0, None if dist.get_rank() else out)
    if dist.get_rank() == 0:
        assert_equal(outs[0], whole[TABLE.format("b")])
        assert_equal(outs[1].any(1), (outs[0] != dlrm().state_dict()[TABLE.format("b")]).any(1))


@substituted
def test_our_own_checkpoints_work_on_such_a_model(theirs, tmp_path):
    model, other = wrapped(theirs), wrapped(theirs, b=theirs.sharding_plan.table_wise(0))
    optimizer, resumed = combined(model), combined(other)
    train(model, optimizer, [0])
    checkpoint.save(tmp_path, model, optimizer)
    checkpoint.load(tmp_path, other, resumed)
    torch.testing.assert_close(train(other, resumed, [1, 2]), train(model, optimizer, [1, 2]))


@substituted
def test_loading_takes_whole_tables_and_a_prefix_and_warns_of_missing_keys(theirs):
    model, key = wrapped(theirs), TABLE.format("b")
    with pytest.warns(UserWarning, match="missing_keys=.*embedding_bags.a"):
        model.load_state_dict({f"m.{key}": torch.ones(30, 8)}, "m.")
    assert_equal(full_state_dict(model)[key], torch.ones(30, 8))


@substituted
def test_collections_that_the_plan_misses_are_replicated_for_the_dense_optimizer(theirs):
    outer = nn.ModuleDict({"inner": dlrm()})
    with pytest.warns(UserWarning, match=f"the plan names .*{PATH}.*plan the module that you wrap"):
        model = theirs.DistributedModelParallel(outer, plan=their_plan(outer.inner))
    assert {type(each) for each in model.state_dict().values()} == {torch.Tensor}
    train(model.module.inner, torch.optim.Adam(model.parameters()), [0])
    assert not any(param.grad.is_sparse for param in model.parameters())


@substituted
def test_a_collection_inside_a_feature_processor_is_found_in_the_plan(theirs):
    model = theirs.DistributedModelParallel(nn.ModuleDict({"weighted": position_weighted("meta")}))
    assert list(model.plan.plan) == ["weighted"]
    assert theirs.model_parallel.get_unwrapped_module(model) is model.module


@substituted
def test_compressed_communication_is_left_out_with_a_warning(theirs):
    from torchrec.distributed import fbgemm_qcomm_codec as codecs

    registry = codecs.get_qcomm_codecs_registry(codecs.QCommsConfig(codecs.CommType.FP16))
    sharder = theirs.embeddingbag.EmbeddingBagCollectionSharder(qcomm_codecs_registry=registry)
    with pytest.warns(UserWarning, match="ignores qcomm_codecs_registry"):
        theirs.DistributedModelParallel(dlrm(), sharders=[sharder])


@substituted
def test_managed_collision_runs_as_a_dynamic_table(theirs):
    import torchrec

    model = theirs.DistributedModelParallel(managed_collision(300, device="meta"))
    ids = torch.tensor([2**60 + dist.get_rank()])
    result, _ = model(torchrec.KeyedJaggedTensor(["f"], ids, lengths=torch.ones_like(ids)))
    held, rows = dynamic_rows(model, "t")
    assert torch.equal(result["f"], rows[held == ids])
    model.load_state_dict(model.state_dict())
    assert torch.equal(dynamic_rows(model, "t")[1], rows)


@substituted
def test_what_cannot_be_honoured_is_refused_by_name(theirs):
    import torchrec
    from torchrec.distributed.shard import shard_modules

    parallel, model = theirs.model_parallel, wrapped(theirs)
    wrap, clipping = theirs.DistributedModelParallel, torchrec.optim.GradientClipping.NORM
    narrow = parallel.DefaultDataParallelWrapper(allreduce_comm_precision="bf16")
    for name, call in {
        "HybridEvalDMP": lambda: parallel.HybridEvalDMP(dlrm()),
        "shard_modules": lambda: shard_modules(dlrm()),
        "SemiSync": lambda: theirs.train_pipeline.train_pipelines.TrainPipelineSemiSync(model),
        "get_unsharded_module_names": lambda: theirs.get_unsharded_module_names(model),
        "reshard": lambda: model.reshard({}),
        "allreduce_comm_precision": lambda: wrap(dlrm(), data_parallel_wrapper=narrow),
        "data_parallel_wrapper object": lambda: wrap(dlrm(), data_parallel_wrapper=object()),
        "model_tracker_configs": lambda: wrap(dlrm(), model_tracker_configs=1),
        "GradientClippingOptimizer": lambda: torchrec.optim.GradientClippingOptimizer(
            combined(model), clipping
        ),
    }.items():
        with warnings.catch_warnings(), pytest.raises(Exception, match=name):
            warnings.simplefilter("ignore")
            call()


@substituted
def test_the_pipeline_reads_and_converts_batches_as_torchrecs_does(theirs):
    from torchrec.datasets.utils import Batch

    class Doubling(Batch):
        def to(self, device, non_blocking=False):
            return Batch(2 * self.dense_features, self.sparse_features, self.labels)

    class Original(theirs.TrainPipelineSparseDist):
        pass

    def seen_by(kind):
        model = theirs.DistributedModelParallel(dlrm("SGD").eval())
        pipeline = kind(model, combined(model), CPU, custom_model_fwd=partial(forward, model))
        first, second, third = (
            iter([Doubling(*clicks(n)) for n in range(k, k + 5)]) for k in (0, 9, 19)
        )
        iterators = [first, first, second, second, *(map(copy.copy, third) for _ in range(8))]
        seen = [pipeline.progress(each) for each in iterators[:-1]]
        with pytest.raises(StopIteration):
            pipeline.progress(iterators[-1])
        return torch.stack(seen)

    def forward(model, batch):
        loss = model(batch.dense_features, batch.sparse_features).square().mean()
        return loss, loss.detach()

    assert_equal(seen_by(theirs.TrainPipelineSparseDist), seen_by(Original))


@substituted
def test_a_rank_lists_only_its_own_tables_state(theirs):
    model = wrapped(theirs)
    keys = model.fused_optimizer.state_dict()["state"]
    assert (TABLE.format("a") in keys, TABLE.format("b") in keys) == (dist.get_rank() == 1, True)
