"""Dynamic tables give the ids and rows of a dictionary model of their rules, under every plan."""

import pytest
import torch

from quant import quantize_inference_model
from sharding import (
    DataType,
    DynamicIds,
    EmbeddingBagConfig,
    EmbeddingConfig,
    PoolingType,
    checkpoint,
)
from tests.support.dynamic import EXTREMES, Beside
from tests.support.launches import interpreted
from tests.support.models import LAYOUTS, kernels, plan_for
from tests.support.options import crossed
from tests.support.ranks import on_ranks, run
from tests.support.sanitizer import sanitized

RULES = {"plain": DynamicIds(), "ttl": DynamicIds(ttl_steps=2), "filtered": DynamicIds(0.6, 4)}
OPTIMIZERS = ["RowWiseAdagrad", "SGD", "Adagrad", "Adam", "PartialRowWiseAdam"]
TRITON_CASES = [("sequence", "data_parallel", "rows"), ("weighted", "interleaved", "rows")]


def tables(form, rules=RULES["plain"], data_type=DataType.FP32):
    """Two dynamic tables that read one feature, one of them a second too, and a static table."""
    kind = EmbeddingConfig if form == "sequence" else EmbeddingBagConfig
    options = {"pooling": PoolingType.MEAN} if form == "mean" else {}
    return [
        kind(400, 5, "a", data_type, ["f", "g"], dynamic=rules, **options),
        kind(7, 3, "static", feature_names=["s"], **options),
        kind(40, 4, "b", feature_names=["f"], dynamic=DynamicIds(), **options),
    ]


def train_and_restart(pair, layout, folder):
    for count in (60, 150, 900, 150, 0, 200, 200, 150):
        pair.step(count)
    with torch.no_grad():
        pair.check_outputs(pair.batches(100))
    counts = pair.plain.ids["a"].counts.copy()
    assert counts["refused"]
    assert set(EXTREMES) & set(pair.plain.ids["a"].held)
    checkpoint.save(folder, pair.model, pair.optimizer)
    pair.build(LAYOUTS[(LAYOUTS.index(layout) + 1) % 4] if layout else None)
    checkpoint.load(folder, pair.model, pair.optimizer)
    pair.check_rows()
    for count in (200, 900, 700, 250, 600, 500, 600, 250):
        pair.step(count)
    if layout:
        pair.model.reshard(plan_for(pair.model, layout))
    for count in (250, 200):
        pair.step(count)
    counts += pair.plain.ids["a"].counts
    assert counts["evicted"] + counts["expired"] > 1_500


@pytest.mark.parametrize(
    ("world_size", "layout"),
    [
        pytest.param(size, layout, marks=[pytest.mark.exhaustive] * (size != usual))
        for layout, usual in zip(LAYOUTS, [1, 3, 2, 3, 2, 4, 4, 2, 4], strict=True)
        for size in (1, 2, 3, 4)
    ],
)
@pytest.mark.slow_after_first
@on_ranks()
def test_every_layout_follows_the_rules_across_a_restart(rank, layout, tmp_path):
    turn = LAYOUTS.index(layout) + torch.distributed.get_world_size()
    form = ["sequence", "mean", "weighted", "sum"][turn % 4]
    configs, route = tables(form, list(RULES.values())[turn % 3]), ["rows", "bags"][turn // 4 % 2]
    options = {"optimizer": OPTIMIZERS[turn % 5], "fused": turn % 7 < 4}
    route = "rows" if layout == "data_parallel" else route
    pair = Beside(configs, layout, route, weighted=form == "weighted", **options)
    train_and_restart(pair, layout, tmp_path)


@crossed(
    form=["sequence", "mean", "weighted"],
    data_type=[DataType.FP32, DataType.FP16, DataType.BF16],
    rules=list(RULES),
    choice=["auto", "torch"],
    layout=[None, "row_wise"],
)
@pytest.mark.slow_after_first
def test_every_table_type_and_kernel_follows_the_rules(
    form, data_type, rules, choice, layout, tmp_path
):
    def body():
        options = {"weighted": form == "weighted", "fused": rules != "ttl", "optimizer": "Adagrad"}
        with kernels(choice):
            pair = Beside(tables(form, RULES[rules], data_type), layout, "bags", **options)
            train_and_restart(pair, layout, tmp_path)

    run(2 if layout else 1, body)


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize(
    ("form", "layout", "route"),
    [
        ("mean", "row_wise", "bags"),
        *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in TRITON_CASES),
    ],
)
@on_ranks(2)
def test_the_triton_kernels_follow_the_rules(rank, form, layout, route, tmp_path):
    configs = tables(form, RULES["filtered"], DataType.FP16)
    with kernels("triton"):
        pair = Beside(configs, layout, route, weighted=form == "weighted")
        if form == "mean":
            for count in (40, 80, 40):
                pair.step(count)
        else:
            train_and_restart(pair, layout, tmp_path)
    assert pair.plain.ids["b"].counts["evicted"]
    assert pair.plain.ids["b"].counts["refused"]


@pytest.mark.slow
@interpreted
def test_no_triton_kernel_strays_or_races_as_ids_come_go_and_are_served():
    rules = DynamicIds(ttl_steps=1)
    configs = [
        EmbeddingConfig(rows, 4, f"t{rows}", feature_names=["f"], dynamic=rules)
        for rows in (9, 300)
    ]
    with sanitized():
        pair = Beside(configs, "table_wise")
        for _ in range(3):
            pair.step(16)
        assert pair.plain.ids["t300"].counts["expired"]
        pair.model = quantize_inference_model(pair.model, quantization_dtype="fp32")
        pair.check_outputs(pair.batches(16))
