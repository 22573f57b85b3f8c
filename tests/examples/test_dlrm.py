import argparse
import gzip
import json

import dlrm
import pytest
import torch
from clicks import generate_clicks, read_clicks
from ratings import DataError

from tests.support.models import torchrun
from tests.support.ranks import on_ranks


def write_clicks(path, count):
    (clicks,) = generate_clicks([7], count, 1)
    with gzip.open(path, "wt", compresslevel=1) as file:
        for label, counts, categories in zip(*(each.tolist() for each in clicks), strict=True):
            print(label, *counts, *(f"{each:08x}" for each in categories), sep="\t", file=file)


@on_ranks(2)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_short_job_uses_each_record_once(rank, dynamic, tmp_path):
    write_clicks(path := tmp_path / f"clicks-{rank}", 105)
    sizes = {"steps": None, "epochs": 1, "batch_size": 16, "rows": 50, "dim": 4}
    options = argparse.Namespace(data=[path], json=tmp_path / "out.json", dynamic=dynamic, **sizes)
    dlrm.run(options, torch.device("cpu"))
    if rank == 0:
        metrics = json.loads(options.json.read_text())
        assert (metrics["samples"], metrics["held_out"]) == (95, 10)
        assert len(metrics.get("dynamic", ())) == 26 * dynamic


@pytest.mark.slow
def test_clicks_in_a_file_are_learned_and_each_is_used_once(tmp_path):
    write_clicks(tmp_path / "train.txt.gz", 20_015)
    options = "--data", tmp_path / "train.txt.gz", "--batch-size", 64, "--rows", 5000
    assert "AUC on 2,001 held-out samples" in torchrun(
        "examples/dlrm.py", *options, "--json", tmp_path / "out.json"
    )
    metrics = json.loads((tmp_path / "out.json").read_text())
    assert (metrics["samples"], metrics["held_out"]) == (18_014, 2_001)
    assert metrics["auc"] > 0.7


def test_auc_is_the_share_of_pairs_in_order(tmp_path):
    def model(counts, _):
        return counts[:, 0]

    write_clicks(path := tmp_path / "clicks", 2000)
    model.device, options = (
        torch.device("cpu"),
        argparse.Namespace(data=[path], steps=None, batch_size=64),
    )
    (held_out,) = read_clicks([path], 200, lambda number: number % 10 == 9)
    clicked, others = (held_out.counts[held_out.labels == label, 0] for label in (1, 0))
    expected = ((clicked[:, None] > others) + (clicked[:, None] == others) / 2).mean()
    assert dlrm.evaluate(model, options) == (200, pytest.approx(expected))


@on_ranks(2)
def test_a_bad_line_on_one_rank_is_named_on_all(rank, tmp_path):
    write_clicks(path := tmp_path / str(rank), 12)
    with gzip.open(path, "at") as file:
        file.write("1\t2\n")
    options = argparse.Namespace(data=[path], steps=None, batch_size=4)
    with pytest.raises(DataError, match=r"1, line 13: .* it has 2 fields"):
        list(dlrm.batches(options, torch.device("cpu"), epoch=0))
