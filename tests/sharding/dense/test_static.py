import pytest
import torch
import torch.nn.functional as F

from sharding.dense import Strategy, shard_dense, to_static
from tests.support.dense import adam, assert_trains_alike, preset, recommender, wrap
from tests.support.ranks import on_ranks

DATA_MODEL, FSDP_MODEL = {"data": 2, "model": 2}, {"fsdp": -1, "model": 2}


def build(mesh, *, blocks=2, compile_backend=None, **strategy):
    plain = recommender(blocks)
    model = wrap(plain, torch.distributed.get_world_size())
    if mesh:
        shard_dense(model, mesh, preset(model))
    strategy = Strategy(compile_backend=compile_backend, **strategy)
    return to_static(model, None, F.mse_loss, adam(model), strategy), plain


@on_ranks(4)
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("mesh", [DATA_MODEL, FSDP_MODEL, None], ids=str)
def test_every_stage_matches_one_process_with_merged_and_clipped_gradients(rank, mesh, stage):
    static, plain = build(mesh, sharding_stage=stage, gradient_merge=2, max_grad_norm=0.1)
    assert_trains_alike(
        static, plain, adam(plain), merge=2, max_norm=0.1, sizes=lambda _, part: 3 + part
    )


@on_ranks(4)
@pytest.mark.parametrize(
    "mesh",
    [
        {"seq": 2, "model": 2},
        {"data": 2, "fsdp": 2},
        {"fsdp": 2, "seq": 2},
        {"model": 2, "fsdp": 2},
        {"model": 4},
    ],
    ids=str,
)
def test_other_meshes_match_one_process(rank, mesh):
    static, plain = build(mesh, sharding_stage=1 if "fsdp" in mesh else 0, max_grad_norm=0.1)
    assert_trains_alike(static, plain, adam(plain), max_norm=0.1)


@on_ranks(4)
@pytest.mark.parametrize("schedule", ["1F1B", "GPipe"])
@pytest.mark.parametrize("mesh", [{"pipeline": 2, "data": 2}, {"pipeline": 2, "model": 2}], ids=str)
def test_pipeline(rank, mesh, schedule):
    static, plain = build(
        mesh,
        pipeline_schedule=schedule,
        max_grad_norm=0.1,
        gradient_merge=2,
        sharding_stage=int("data" in mesh),
    )
    assert_trains_alike(
        static, plain, adam(plain), max_norm=0.1, merge=2, sizes=lambda call, part: 7 - call
    )


@on_ranks(4)
@pytest.mark.parametrize("mesh", [DATA_MODEL, FSDP_MODEL, None], ids=str)
def test_compiled(rank, mesh):
    torch.compiler.reset()
    static, plain = build(mesh, compile_backend="aot_eager")
    assert_trains_alike(static, plain, adam(plain))
