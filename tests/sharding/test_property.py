"""Random tables, plans, optimizers and batches train as plain PyTorch does.

`pytest tests/sharding/test_property.py --draws 5000` is the long run.
"""

from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from planner import Shard, data_parallel, from_shards
from sharding import EmbeddingBagConfig, EmbeddingConfig, PoolingType
from tests.support.parity import Scenario, check_parity
from tests.support.ranks import run


def cuts(draw, size, most):
    """Return at most `most` non-empty ranges that tile `range(size)`."""
    edges = draw(st.sets(st.integers(0, size), max_size=most - 1)) | {0, size}
    return [range(*pair) for pair in pairwise(sorted(edges))]


@st.composite
def layouts(draw, rows, dim, ranks, pooled):
    """Any valid tiling: teams of ranks split the rows, and take the column strips in any order."""
    if draw(st.integers(0, 5)) == 5:
        return data_parallel()
    order = draw(st.permutations(range(ranks)))
    teams = [
        list(zip((order[index] for index in team), cuts(draw, rows, len(team)), strict=False))
        for team in cuts(draw, ranks, ranks)
    ]
    shards = [
        Shard(rank, span, strip)
        for strip in cuts(draw, dim, 5)
        for rank, span in draw(st.sampled_from(teams))
    ]
    return from_shards(shards, route=draw(st.sampled_from(["rows", "bags"][: 1 + pooled])))


@st.composite
def scenarios(draw):
    ranks, pooled = draw(st.sampled_from([2, 3, 4, 1])), draw(st.booleans())
    weighted, configs, placed = pooled and draw(st.booleans()), [], {}
    for name in "abcd"[: draw(st.integers(1, 4))]:
        rows = draw(st.sampled_from([1, 2, 3, 7, 20, 301, 5000]))
        dim = draw(st.integers(1, 9) | st.sampled_from([16, 21, 64, 85, 130]))
        features = draw(st.lists(st.sampled_from("fghi"), min_size=1, max_size=3, unique=True))
        options = {"feature_names": features}
        options["padding_idx"] = draw(st.none() | st.integers(0, min(rows - 1, 2)))
        if pooled:
            options["pooling"] = draw(st.sampled_from(list(PoolingType)[: 2 - weighted]))
        configs.append(
            (EmbeddingBagConfig if pooled else EmbeddingConfig)(rows, dim, name, **options)
        )
        placed[name] = draw(layouts(rows, dim, ranks, pooled))
    optimizer = draw(st.sampled_from(["RowWiseAdagrad", "SGD", "Adagrad", "Adam"]))
    options = {"lr": draw(st.sampled_from([0.5, 0.01])), "maximize": draw(st.booleans())}
    options["weight_decay"] = draw(st.sampled_from([0, 0.125]))
    if "Adagrad" in optimizer:
        options["lr_decay"] = draw(st.sampled_from([0, 0.5]))
        options["initial_accumulator_value"] = draw(st.sampled_from([0, 2]))
    call = st.tuples(*[st.sampled_from([3, 0, 1, 2, 6, 33])] * ranks)
    return ranks, Scenario(
        configs,
        placed,
        weighted=weighted,
        optimizer=optimizer,
        options=options,
        fused=draw(st.booleans()),
        kernels=draw(st.sampled_from(["auto", "auto", "torch"])),
        frozen=tuple(config.name for config in configs if draw(st.integers(0, 5)) == 5),
        sizes=draw(st.lists(st.lists(call, min_size=1, max_size=2), min_size=2, max_size=3)),
        longest_bag=draw(st.sampled_from([4, 1, 2])),
        weights_train=weighted and draw(st.booleans()),
        accumulates=draw(st.booleans()),
        seed=draw(st.integers(0, 2**16)),
        shares_memory=draw(st.booleans()),
    )


@pytest.mark.slow
@pytest.mark.timeout(0)  # Each draw has its own.
def test_a_few_plans_train_as_plain_pytorch(request):
    check_scenarios(request.config.getoption("--draws") // 5, draw_seed=2)


@pytest.mark.slow
@pytest.mark.timeout(0)
def test_any_plan_trains_as_plain_pytorch(request):
    check_scenarios(request.config.getoption("--draws"))


def check_scenarios(count, backend="gloo", draw_seed=1, **fixed):
    @seed(draw_seed)
    @settings(
        max_examples=count,
        deadline=None,
        database=None,
        # A failure restarts the ranks, which makes shrinking take hours.
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(scenarios())
    def check(drawn):
        ranks, scenario = drawn
        run(ranks, check_parity, replace(scenario, **fixed), backend=backend)

    check()
