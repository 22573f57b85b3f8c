"""The main job under torchrun."""

import json
import os
import signal
import subprocess
import sys
from unittest import mock

import next_item
import pytest
import serve_quantized

from sharding import checkpoint
from sharding.checkpoint.reading import Checkpoint
from tests.support.models import ROOT, SHARED, torchrun
from tests.support.ranks import Group

RATINGS = SHARED / "data/ml-latest-small/ratings.csv"


def run_example(tmp_path, *options):
    text = torchrun("examples/next_item.py", "--json", tmp_path / "metrics.json", *options)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert {name: list(values) for name, values in metrics.items()} == {
        key: ["hit@10", "ndcg@10"] for key in ["popularity", "float", "int8"]
    }
    assert metrics["float"]["hit@10"] > metrics["popularity"]["hit@10"]
    assert metrics["int8"]["hit@10"] == pytest.approx(metrics["float"]["hit@10"], abs=0.01)
    return text


@pytest.mark.skipif(not RATINGS.exists(), reason="the MovieLens ratings are not beside the project")
def test_movielens_is_learned(tmp_path):
    assert "610 users" in run_example(tmp_path, "--data", RATINGS, "--steps", 700)


def test_generated_histories_are_learned_the_same_by_a_job_that_was_killed(tmp_path):
    def arguments(name):
        return "--steps", "200", "--checkpoint", str(tmp_path / name)

    def weights(name):
        with Checkpoint(tmp_path / name) as saved:
            return [chunk.digests for t in saved.manifest.tensors.values() for chunk in t.chunks]

    def die_after_one_save():
        def save_and_die(*args, **kwargs):
            save(*args, **kwargs)
            os.kill(os.getpid(), signal.SIGKILL)

        save, checkpoint.save, sys.argv = checkpoint.save, save_and_die, ["", *arguments("stopped")]
        next_item.main()

    with Group(2) as group:
        assert group.outcomes(die_after_one_save) == [("died", None)] * 2
    assert "at step 100 of 200" in run_example(tmp_path, *arguments("stopped"))
    text = run_example(tmp_path, *arguments("whole"))
    for part in ("generated histories", "tables.item", "table bytes per rank", "recommendations"):
        assert part in text
    assert weights("stopped") == weights("whole")
    check_serving_on_one_rank(tmp_path)


def check_serving_on_one_rank(tmp_path):
    def serve(*options):
        arguments = ["", "--checkpoint", tmp_path / "whole", "--requests", 5, *options]
        with mock.patch("sys.argv", list(map(str, arguments))):
            serve_quantized.main()

    serve("--json", tmp_path / "served.json")
    trained, served = (
        json.loads((tmp_path / f"{n}.json").read_text()) for n in ("metrics", "served")
    )
    assert list(served) == ["fp32", "fp16", "int8", "int4", "int2"]
    assert served["int8"]["hit@10"] == pytest.approx(trained["int8"]["hit@10"], abs=0.002)
    assert all(0 < each["p50_ms"] <= each["p99_ms"] for each in served.values())
    with pytest.raises(SystemExit, match="trained on other histories"):
        serve("--seed", 1)


def test_a_missing_file_is_one_line_and_no_traceback():
    command = [sys.executable, "examples/next_item.py", "--data", "absent.csv"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert done.stderr.startswith("error: cannot read absent.csv")
