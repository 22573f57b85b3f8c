"""Every layout, kind of collection, route and transport trains as plain PyTorch does."""

import pytest

from sharding import EmbeddingBagConfig, EmbeddingConfig, PoolingType
from tests.support.models import LAYOUTS, world_size
from tests.support.options import crossed, paired
from tests.support.parity import Scenario, check_parity
from tests.support.ranks import on_ranks

KINDS = [
    ("sequence", "rows"),
    *((kind, route) for kind in ("sum", "mean", "weighted") for route in ("rows", "bags")),
]
OPTIMIZERS = ("SGD", "Adagrad", "RowWiseAdagrad", "Adam", "PartialRowWiseAdam")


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


@paired(
    world_size=(2, 3, 4),
    layout=LAYOUTS,
    kind_and_route=KINDS,
    optimizer=OPTIMIZERS,
    fused=(False, True),
    kernels=("auto", "torch"),
    shares_memory=(False, True),
)
@on_ranks()
def test_every_pair_of_options_matches_plain_pytorch(
    rank, layout, kind_and_route, optimizer, fused, kernels, shares_memory
):
    kind, route = kind_and_route
    options = {"fused": fused, "kernels": kernels, "shares_memory": shares_memory}
    check_parity(
        Scenario(configs_for(kind), layout, route, kind == "weighted", optimizer, **options)
    )


@pytest.mark.exhaustive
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
    ways = {3: ways[:2], 4: ways[2:]}.get(world_size(), ways)
    # The transports alternate, so that both meet every layout, kind and route on 2 and on 3 ranks.
    first = LAYOUTS.index(layout) + KINDS.index((kind, route))
    for turn, (optimizer, fused, kernels) in enumerate(ways, first):
        weighted = kind == "weighted"
        scenario = Scenario(configs_for(kind), layout, route, weighted, optimizer)
        scenario.fused, scenario.kernels, scenario.shares_memory = fused, kernels, turn % 2 == 0
        check_parity(scenario)


@pytest.mark.slow_after_first
@crossed(
    world_size=(2, 3),
    kind_and_route=KINDS[:3],
    optimizer=OPTIMIZERS,
    fused=(False, True),
    kernels=("auto", "torch"),
    shares_memory=(False, True),
)
@on_ranks()
def test_every_optimizer_matches_with_layouts_mixed_in_one_collection(
    rank, kind_and_route, optimizer, fused, kernels, shares_memory
):
    layouts = {"a": "column_wise", "b": "data_parallel", "c": "table_wise", "d": "row_wise"}
    options, (kind, route) = {"lr": 0.25, "weight_decay": 0.125}, kind_and_route
    scenario = Scenario(
        configs_for(kind), layouts, route, False, optimizer, options, fused, kernels
    )
    scenario.shares_memory = shares_memory
    check_parity(scenario)


@pytest.mark.slow_after_first
@on_ranks(1)
@pytest.mark.parametrize(("kind", "route"), KINDS)
def test_a_group_of_one_matches_too(rank, kind, route):
    check_parity(Scenario(configs_for(kind), "interleaved", route, kind == "weighted"))


@crossed(
    kind=("sequence", "sum", "mean", "weighted"),
    optimizer=OPTIMIZERS,
    fused=(False, True),
    wrapped=(False, True),
)
def test_one_process_without_a_group_matches_too(kind, optimizer, fused, wrapped):
    layouts = "table_wise" if wrapped else None
    check_parity(
        Scenario(configs_for(kind), layouts, "rows", kind == "weighted", optimizer, fused=fused)
    )
