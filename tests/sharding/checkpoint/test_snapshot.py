"""A checkpoint holds one copy of each table, and the ranks that have copies share the writing."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from quant import quantize_inference_model
from sharding import DistributedModelParallel, checkpoint
from tests.support.jobs import Job
from tests.support.models import T, assert_equal, collection, plan_for, shard, tables
from tests.support.ranks import on_ranks
from tests.support.saves import as_if_large, barrier, held_writer, patched_rows, recipe

SHORT_RUNS = {"snapshot.MIN_SHARED_ROWS": 50}


def file_bytes(folder):
    sizes = sorted(each.stat().st_size for each in folder.rglob("*.safetensors"))
    barrier()
    return sizes


@on_ranks(4)
@pytest.mark.parametrize("layout", ["row_wise", "column_wise"])
@pytest.mark.parametrize("replicas", [1, 2, 4])
def test_a_checkpoint_moves_between_any_numbers_of_replicas(rank, replicas, layout, tmp_path):
    job = Job(layout, recipe(fused=True, dynamic=True), replicas=replicas).train(0, 1)
    with as_if_large(**SHORT_RUNS):
        checkpoint.save(tmp_path, job.model, job.optimizers)
    for others in (1, 2, 4):
        resumed = Job("row_wise", job.recipe, seed=7, replicas=others)
        checkpoint.load(tmp_path, resumed.model, resumed.optimizers)
        assert_equal(resumed.snapshot(), job.snapshot())


@on_ranks(4)
@pytest.mark.parametrize(("layout", "replicas"), [("table_wise", 4), ("data_parallel", 2)])
def test_one_copy_is_stored_and_every_rank_writes_a_share(rank, layout, replicas, tmp_path):
    model = shard(collection(T=torch.randn(4000, 16)), layout, replicas=replicas)
    with as_if_large(**SHORT_RUNS):
        checkpoint.save(tmp_path, model)
    assert file_bytes(tmp_path) == pytest.approx([64_000] * 4, abs=500)


@on_ranks(4)
@pytest.mark.parametrize("fused", [True, False])
def test_background_increments_hold_the_rows_of_their_call(rank, fused, tmp_path):
    job = Job("row_wise", recipe(fused=fused, optimizer="Adam"), replicas=2)
    with as_if_large(**SHORT_RUNS):
        for step in (0, 2):
            expected = job.train(step).snapshot()
            with held_writer():
                saving = checkpoint.async_save(
                    tmp_path, job.model, job.optimizers, incremental=True
                )
                job.train(step + 1)
            saving.result()
            resumed = Job("column_wise", job.recipe, seed=7)
            checkpoint.load(tmp_path, resumed.model, resumed.optimizers)
            assert_equal(resumed.snapshot(), expected)
    assert 0 < len(patched_rows(tmp_path)["ebc.embedding_bags.T.weight"]) <= 2 * 4 * 12


@on_ranks(4)
def test_another_wrappers_table_is_not_mixed_in(rank, tmp_path):
    half = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    source = collection(T=T.repeat(50, 1) + rank // 2)
    plan = plan_for(source, "row_wise", ranks=2, replicas=2)
    model = DistributedModelParallel(source, plan=plan, process_group=half)
    with as_if_large(**SHORT_RUNS):
        checkpoint.save(tmp_path, model, process_group=dist.group.WORLD)
    checkpoint.load(tmp_path, whole := shard(collection(T=torch.zeros(400, 2)), "row_wise"))
    assert_equal(tables(whole)["T"], T.repeat(50, 1))


@on_ranks(4)
def test_torchs_checkpoints_take_replicas_too(rank, tmp_path):
    job, other = Job("row_wise", replicas=2).train(0), Job("column_wise", seed=7, replicas=4)
    dcp.save(job.model.state_dict(), checkpoint_id=tmp_path)
    dcp.load(other.model.state_dict(), checkpoint_id=tmp_path)
    assert_equal(tables(other.model), tables(job.model))


@on_ranks(2)
@pytest.mark.parametrize(("replicas", "serves"), [(1, False), (2, True)])
def test_a_table_without_replicas_or_for_serving_stays_in_one_file(
    rank, replicas, serves, tmp_path
):
    model = shard(collection(T=torch.randn(4000, 16)), "data_parallel", replicas=replicas)
    with as_if_large(**SHORT_RUNS):
        checkpoint.save(tmp_path, quantize_inference_model(model) if serves else model)
    assert [size > 1000 for size in file_bytes(tmp_path)].count(True) == 1
