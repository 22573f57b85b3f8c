"""Every layout, kind of collection and route trains as plain PyTorch does."""

import pytest

from sharding import EmbeddingBagConfig, EmbeddingConfig, PoolingType
from tests.support.models import LAYOUTS, world_size
from tests.support.parity import Scenario, check_parity
from tests.support.ranks import on_ranks

KINDS = [
    ("sequence", "rows"),
    *((kind, route) for kind in ("sum", "mean", "weighted") for route in ("rows", "bags")),
]
OPTIMIZERS = ("SGD", "Adagrad", "RowWiseAdagrad", "Adam")


def configs_for(kind):
    """Return uneven tables: two features on one, a feature on two, and one with a single row."""
    shapes = [
        (11, 6, "a", ["f", "g"]),
        (7, 85, "b", ["f"]),
        (1, 1, "c", ["h"]),
        (300, 16, "d", ["i"]),
    ]
    if kind == "sequence":
        return [EmbeddingConfig(*shape[:3], feature_names=shape[3]) for shape in shapes]
    pooling = PoolingType.MEAN if kind == "mean" else PoolingType.SUM
    return [
        EmbeddingBagConfig(*shape[:3], feature_names=shape[3], pooling=pooling) for shape in shapes
    ]


@on_ranks(1, 2, 3, 4)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("kind", "route"), KINDS)
def test_outputs_and_rows_match_plain_pytorch(rank, layout, kind, route):
    ways = [
        ("SGD", False, "auto"),
        ("RowWiseAdagrad", False, "torch"),
        ("RowWiseAdagrad", True, "auto"),
    ]
    # The two slow worlds divide the ways between them.
    for optimizer, fused, kernels in {3: ways[:2], 4: ways[2:]}.get(world_size(), ways):
        weighted = kind == "weighted"
        scenario = Scenario(configs_for(kind), layout, route, weighted, optimizer)
        scenario.fused, scenario.kernels = fused, kernels
        check_parity(scenario)


@on_ranks(2, 3)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_every_optimizer_matches_with_layouts_mixed_in_one_collection(
    rank, optimizer, fused, kernels
):
    layouts = {"a": "column_wise", "b": "data_parallel", "c": "table_wise", "d": "row_wise"}
    options = {"lr": 0.25, "weight_decay": 0.125}
    for kind, route in KINDS[:3]:
        scenario = Scenario(
            configs_for(kind), layouts, route, False, optimizer, options, fused, kernels
        )
        check_parity(scenario)


@pytest.mark.parametrize("kind", ["sequence", "sum", "mean", "weighted"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("layouts", [None, "table_wise"], ids=["unsharded", "wrapped"])
def test_one_process_without_a_group_matches_too(kind, optimizer, fused, layouts):
    check_parity(
        Scenario(configs_for(kind), layouts, "rows", kind == "weighted", optimizer, fused=fused)
    )
