import json

import dlrm
import pytest
import torch
import torch.distributed as dist

from tests.examples.test_click_splits import write_clicks
from tests.support.models import torchrun
from tests.support.ranks import on_ranks


def metrics_of(tmp_path, *arguments):
    options = dlrm.parse_options(["--json", str(tmp_path / "out.json"), *map(str, arguments)])
    dlrm.run(options, torch.device("cpu"))
    dist.barrier()
    metrics = json.loads(options.json.read_text())
    dist.barrier()
    return metrics


@on_ranks(2)
@pytest.mark.parametrize("ids", [(), ("--dynamic",)])
def test_passes_that_do_not_help_are_undone(rank, ids, tmp_path):
    small = "--records", 305, "--rows", 512, "--dim", 4, "--min-steps", 0, *ids
    long = metrics_of(tmp_path, *small, "--epochs", 99)
    assert (long["samples"], long["held_out"]) == (245 * (long["best_pass"] + dlrm.PATIENCE), 30)
    assert len(long.get("dynamic", ())) == 26 * len(ids)
    short = metrics_of(tmp_path, *small, "--epochs", long["best_pass"])
    assert short["log_loss"] == long["log_loss"]


@on_ranks(2)
def test_steps_and_epochs_are_all_that_is_trained(rank, tmp_path):
    small = "--rows", 64, "--dim", 4, "--batch-size", 5
    assert metrics_of(tmp_path, *small, "--steps", 7)["samples"] == 7 * 2 * 5
    assert metrics_of(tmp_path, *small, "--records", 100, "--epochs", 1)["samples"] == 80


@on_ranks(1)
def test_too_few_records_to_validate_or_to_hold_out(rank, tmp_path):
    metrics = metrics_of(tmp_path, "--records", 5, "--rows", 9, "--plot", tmp_path / "plot.svg")
    assert (metrics["samples"], metrics["auc"], metrics["log_loss"]) == (5, None, None)


@pytest.mark.slow
def test_on_a_small_file_the_dlrm_is_level_with_logistic_regression(tmp_path):
    write_clicks(path := tmp_path / "train.txt.gz", 10_000)
    text = torchrun("examples/dlrm.py", "--data", path, "--json", tmp_path / "out.json")
    assert "on 1,000 held-out samples" in text
    metrics = json.loads((tmp_path / "out.json").read_text())
    # On so few samples, the two differ by about this much from seed to seed.
    assert metrics["auc"] > metrics["logistic_regression"]["auc"] - 0.003
    # On these 1,000 samples the regression reaches 0.69, with a standard error of 0.02.
    assert metrics["logistic_regression"]["auc"] > 0.67
