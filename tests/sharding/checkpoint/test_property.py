"""Saving under one random plan and world size, and going on under another."""

import random

import pytest

from planner import DataType
from sharding.checkpoint import load, save
from tests.support.jobs import Job, Recipe
from tests.support.models import LAYOUTS, assert_equal, plan_for
from tests.support.ranks import run

QUICK_SEEDS = 2


def draw_recipe(rng):
    shapes = [(rng.choice([1, 2, 5, 13, 40]), rng.choice([1, 2, 3, 7])) for _ in range(2)]
    data_type = rng.choice([DataType.FP32, DataType.FP32, DataType.FP16, DataType.BF16])
    optimizer = rng.choice(
        ["SGD", "Adagrad", "RowWiseAdagrad", "RowWiseAdagrad", "Adam", "PartialRowWiseAdam"]
    )
    return Recipe(*shapes, data_type, optimizer, fused=rng.random() < 0.5)


def draw_layouts(rng):
    return {name: rng.choice(LAYOUTS) for name in "TU"}


def pytest_generate_tests(metafunc):
    seeds = range(metafunc.config.getoption("--draws") // 2)
    slow = [pytest.param(seed, marks=pytest.mark.slow) for seed in seeds[QUICK_SEEDS:]]
    metafunc.parametrize("seed", [*seeds[:QUICK_SEEDS], *slow])


@pytest.mark.slow_after_first
def test_a_checkpoint_loads_bit_for_bit_anywhere_and_training_resumes(seed, tmp_path):
    rng = random.Random(seed)
    recipe, first, second = draw_recipe(rng), draw_layouts(rng), draw_layouts(rng)
    block_bytes = rng.choice([1, 24, 2**22])

    def train_and_resume():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("sharding.checkpoint.writer.BLOCK_BYTES", block_bytes)
            job = Job(first, recipe).train(0, 1)
            save(tmp_path, job.model, job.optimizers)
        saved, resumed = job.snapshot(), Job(first, recipe, seed=1)
        load(tmp_path, resumed.model, resumed.optimizers)
        assert_equal(resumed.train(2, 3).snapshot(), job.train(2, 3).snapshot())
        return saved

    def load_elsewhere():
        # A job that has trained has state to overwrite, and a new one has state to make.
        job = Job(second, recipe, seed=2).train(*range(seed % 2))
        load(tmp_path, job.model, job.optimizers)
        return job.snapshot()

    saved = run(rng.randint(1, 4), train_and_resume)[0]
    assert_equal(run(rng.randint(1, 4), load_elsewhere)[0], saved)
    recipe.fused = False
    plain = Job(None, recipe, seed=3)
    load(tmp_path, plain.model, plain.optimizers)
    assert_equal(plain.snapshot(), saved)


@pytest.mark.slow_after_first
def test_a_resharded_job_equals_one_loaded_under_the_new_plan(seed, tmp_path):
    rng = random.Random(seed)
    recipe, first, second = draw_recipe(rng), draw_layouts(rng), draw_layouts(rng)
    round_bytes = rng.choice([16, 2**26])

    def reshard():
        job, loaded = Job(first, recipe).train(0, 1), Job(second, recipe, seed=1)
        save(tmp_path, job.model, job.optimizers)
        load(tmp_path, loaded.model, loaded.optimizers)
        before = job.snapshot()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("sharding.parallel.resharding.ROUND_BYTES", round_bytes)
            job.model.reshard(plan_for(job.model, second))
        assert job.model.plan == loaded.model.plan
        assert_equal(job.snapshot(), before)
        assert_equal(job.train(2, 3).snapshot(), loaded.train(2, 3).snapshot())

    run(rng.randint(1, 4), reshard)
