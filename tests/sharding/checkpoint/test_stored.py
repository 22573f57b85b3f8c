"""What earlier releases wrote still opens. Never write the files under `stored/` again."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from planner import DataType, ShardingPlan
from quant import quantize_checkpoint, quantize_inference_model, saved_widths
from quant.codec import encode
from sharding.checkpoint import CheckpointError, load, refresh
from sharding.checkpoint.reader import Checkpoint
from tests.support.jobs import Job, Recipe
from tests.support.models import T, U, assert_equal, batch, collection, shard, tables
from tests.support.ranks import on_ranks

STORED = Path(__file__).with_name("stored")
LAYOUTS = {"T": "interleaved", "U": "row_wise"}


@on_ranks(1, 2, 3)
def test_a_checkpoint_of_format_1(rank):
    job = Job("row_wise", Recipe(fused=True, data_type=DataType.BF16), seed=1)
    found = load(STORED / "format-1/training", job.model, job.optimizers)
    assert_equal(job.snapshot(), load_file(STORED / "format-1/expected.safetensors"))
    values = (b"\xff", {float("inf")}, np.arange(2), torch.ones(1))
    assert repr(found.extras_by_rank) == repr([{"rank": each, 1: values} for each in range(2)])


@on_ranks(2)
def test_a_plan_of_format_1(rank):
    plan = ShardingPlan.from_json((STORED / "format-1/plan.json").read_text())
    job, expected = Job("table_wise"), Job(LAYOUTS).model.plan
    job.model.reshard(plan)
    assert dict(job.model.plan) == dict(expected)


def test_a_plan_of_format_2():
    plan = ShardingPlan.from_json((STORED / "plan-2.json").read_text())
    assert [(t.sharding_type, t.cache_ratio) for t in plan[""].values()] == [
        ("row_wise", 0.25),
        ("table_wise", None),
    ]


def test_a_quantized_checkpoint_of_format_1():
    widths = saved_widths(STORED / "format-1/quantized")
    model = quantize_inference_model(collection(T=-T, U=-U), per_table_weight_dtype=widths)
    load(STORED / "format-1/quantized", model)
    expected = {"T": encode(T, DataType.INT4), "U": encode(U, DataType.INT2)}
    assert_equal(tables(model), expected)


@on_ranks(2)
def test_state_dicts_that_hold_plain_pieces(rank):
    saved = torch.load(STORED / f"state-dicts-1/rank{rank}.pt", weights_only=True)
    job = Job(LAYOUTS, Recipe(fused=True, optimizer="Adam"), seed=1)
    job.model.load_state_dict(saved["model"])
    for optimizer, state in zip(job.optimizers, saved["optimizers"], strict=True):
        optimizer.load_state_dict(state)
    assert_equal(job.snapshot(), saved["expected"])

    expected = tables(quantize_inference_model(collection(T=T, U=U)))
    for name in ("int8", "whole int8"):
        model = quantize_inference_model(shard(collection(T=-T, U=-U), "column_wise"))
        model.load_state_dict(saved[name])
        assert_equal(tables(model), expected)


def test_format_1_cannot_say_what_is_hashed_and_nor_can_what_is_made_of_it(tmp_path):
    model = quantize_inference_model(
        collection(T=-T, U=-U, config={"hash_ids": True}),
        per_table_weight_dtype=saved_widths(STORED / "format-1/quantized"),
    )
    load(STORED / "format-1/quantized", model)
    assert_equal(tables(model)["T"], encode(T, DataType.INT4))
    quantize_checkpoint(STORED / "format-1/training", tmp_path)
    with Checkpoint(tmp_path) as converted:
        assert (converted.manifest.version, converted.manifest.hashed) == (1, None)


def test_a_checkpoint_of_format_2():
    def build(is_hashed):
        hashed = collection(T=-T, config={"hash_ids": is_hashed})
        return torch.nn.ModuleDict({"hashed": hashed, "plain": collection(False, U=-U)})

    model = build(True)
    assert load(STORED / "format-2", model).extras == {"step": 3}
    assert_equal(tables(model), {"T": T, "U": U})
    assert_equal(model.hashed(batch(T=[[1], [2], [-5]]))["T"], T[[2, 7, 7]])
    with pytest.raises(CheckpointError, match="saved with hash_ids=True"):
        load(STORED / "format-2", build(False))


@on_ranks(1, 3)
def test_a_checkpoint_with_increments_of_format_1(rank):
    folder = STORED / "increments-1/training"
    expected = load_file(STORED / "increments-1/expected.safetensors")
    recipe = Recipe((200, 4), (128, 2), fused=True, dynamic=True)
    job, serving = Job("column_wise", recipe, seed=1), Job(None, recipe, seed=1).model
    assert load(folder, job.model, job.optimizers).extras == {"step": 2}
    assert_equal(job.snapshot(), expected)
    assert refresh(folder, serving) == 3
    assert_equal(serving.state_dict(), {name: expected[name] for name in serving.state_dict()})
    with Checkpoint(folder) as stored:
        assert len(stored.manifest.increments) == 2
