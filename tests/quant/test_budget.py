import itertools

import numpy as np
import pytest
import torch

from planner import DataType
from quant import choose_widths, quantize_inference_model
from quant.budget import WIDTHS, cheapest_choice
from quant.codec import decode, encode
from sharding import checkpoint
from tests.support.models import LAYOUTS, U, collection, shard
from tests.support.ranks import on_ranks


def drawn_tables():
    shapes = {"a": (300, 16, 1), "b": (20, 33, 0.01), "c": (90, 8, 30), "d": (5, 3, 1)}
    return {name: scale * torch.randn(rows, dim) for name, (rows, dim, scale) in shapes.items()}


@pytest.mark.parametrize("budget", [3225, 4000, 5000, 7000, 9000, 10**9])
def test_no_choice_within_the_budget_has_less_error(budget):
    values, importance = drawn_tables(), {"b": 1e4}
    options = {}
    for (name, rows), width in itertools.product(values.items(), WIDTHS):
        stored = encode(rows, width)
        error = (decode(stored, width, rows.shape[1]) - rows).double().square().sum() / len(rows)
        options[name, width] = np.array([stored.nbytes, error * importance.get(name, 1)])
    totals = [
        sum(options[pair] for pair in zip(values, widths, strict=True))
        for widths in itertools.product(WIDTHS, repeat=4)
    ]
    report = choose_widths(model := collection(**values), budget, importance=importance)
    size, error = sum(options[pair] for pair in report.items())
    assert error == pytest.approx(min(each for nbytes, each in totals if nbytes <= budget))
    model = quantize_inference_model(model, per_table_weight_dtype=report)
    assert sum(weight.nbytes for weight in model.parameters()) == report.nbytes == size <= budget


@pytest.mark.parametrize("seed", range(30))
def test_the_solver_is_exact_over_many_powers_of_ten(seed):
    rng = np.random.default_rng(seed)
    sizes = (10 ** rng.uniform(6, 11, (6, 1)) * [1, 1.8, 3.4, 6.4]).astype(np.int64)
    costs = 10 ** rng.uniform(-9, 3, (6, 1)) * [1, 4e-2, 1e-4, 2e-7]
    costs[0, 3] = np.inf
    choices, rows = np.array(list(itertools.product(range(4), repeat=6))), np.arange(6)
    totals = sizes[rows, choices].sum(axis=1)
    room, least = rng.choice(totals), costs[rows, choices].sum(axis=1)
    chosen = cheapest_choice(sizes, costs, room)
    assert sizes[rows, chosen].sum() <= room
    assert costs[rows, chosen].sum() == pytest.approx(least[totals <= room].min(), rel=1e-5, abs=0)


@pytest.mark.slow
@on_ranks(3)
@pytest.mark.parametrize("layouts", [LAYOUTS[2:4], pytest.param(LAYOUTS, marks=pytest.mark.slow)])
def test_a_sharded_model_and_its_checkpoint_get_the_unsharded_choice(rank, layouts, tmp_path):
    values = drawn_tables()
    expected = choose_widths(collection(**values), 6000)
    for layout in layouts:
        checkpoint.save(tmp_path / layout, model := shard(collection(**values), layout))
        for report in (choose_widths(model, 6000), choose_widths(tmp_path / layout, 6000)):
            assert report == expected
            for ours, theirs in zip(report.tables, expected.tables, strict=True):
                assert ours.relative_error == pytest.approx(theirs.relative_error)


def test_a_width_that_would_overflow_is_passed_over():
    values = 200_000 * torch.rand(50, 9).index_fill(1, torch.tensor(0), 0)
    assert choose_widths(collection(U=values), 9999) == {"U": DataType.INT8}


def test_what_cannot_be_measured_or_met_is_refused():
    for model, budget, problem in (
        (collection(U=U), 39, "take 40 bytes"),
        (collection(U=U), "1GB", "must be a number of bytes"),
        (collection(U=U).to("meta"), 99, "on the meta device"),
        (quantize_inference_model(collection(U=U)), 99, "already quantized"),
    ):
        with pytest.raises(ValueError, match=problem):
            choose_widths(model, budget)
