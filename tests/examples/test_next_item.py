"""The main job, and serving from its checkpoint."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import next_item
import pytest
import serve_quantized
import torch
import torch.distributed as dist
from ratings import generate_histories, read_histories

from sharding import checkpoint
from sharding.checkpoint.reader import Checkpoint
from tests.support.launches import interpreted
from tests.support.models import ROOT, SHARED, kernels, torchrun
from tests.support.ranks import on_ranks

RATINGS = SHARED / "data/ml-latest-small/ratings.csv"


def metrics_of(example, data, tmp_path, *arguments):
    options = example.parse_options(
        ["--json", str(tmp_path / "metrics.json"), *map(str, arguments)]
    )
    example.run(data, options, torch.device("cpu"))
    dist.barrier()
    metrics = json.loads(options.json.read_text())
    dist.barrier()
    return metrics


@on_ranks(2)
@pytest.mark.parametrize(
    ("trained", "served"),
    [
        ((), ()),
        (("--dynamic", "--rows", 256), ("--dynamic", "--rows", 512)),
        (("--hashed", "--rows", 40),) * 2,
    ],
)
def test_a_short_job_trains_saves_and_is_served_from_its_checkpoint(
    rank, trained, served, tmp_path
):
    data, saved = generate_histories(0, 21, 50, raw_ids=bool(trained)), ("--checkpoint", tmp_path)
    first = metrics_of(next_item, data, tmp_path, "--steps", 2, *saved, *trained)
    second = metrics_of(serve_quantized, data, tmp_path, "--requests", 1, *saved, *served)
    assert second["int8"]["ndcg@10"] == first["int8"]["ndcg@10"] > 0
    if "--dynamic" in trained:
        table = first["dynamic"]["item"]
        assert (table["load"], table["evicted"]) == (table["admitted"] / 256, 0)


@on_ranks(2)
def test_a_rank_with_no_user_still_answers(rank, tmp_path):
    metrics = metrics_of(next_item, generate_histories(0, 1, 9), tmp_path, "--steps", 1)
    assert metrics["float"] == metrics["int8"]


def test_the_plan_is_for_the_memory_that_the_process_may_use():
    with mock.patch("sharding.calibration.topology.device_memory_bytes", return_value=20 * 2**30):
        model = next_item.build_model(50, torch.device("cpu"))
    assert model.plan.estimate.capacity_bytes == (17 * 2**30,)


def on_one_host(tmp_path, *options):
    return torchrun("examples/next_item.py", *options)


def run_example(tmp_path, *options, launch=on_one_host):
    text = launch(tmp_path, "--json", str(tmp_path / "metrics.json"), *options)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert {name: list(values) for name, values in metrics.items()} == {
        key: ["hit@10", "ndcg@10"] for key in ["popularity", "float", "int8"]
    }
    assert metrics["float"]["hit@10"] > metrics["popularity"]["hit@10"]
    assert metrics["int8"]["hit@10"] == pytest.approx(metrics["float"]["hit@10"], abs=0.01)
    return text


@pytest.mark.exhaustive
@pytest.mark.skipif(not RATINGS.exists(), reason="the MovieLens ratings are not beside the project")
def test_movielens_is_learned(tmp_path):
    assert "610 users" in run_example(tmp_path, "--data", RATINGS, "--steps", 700)


@pytest.mark.slow
@interpreted
@on_ranks(2)
def test_the_gpu_kernels_give_the_losses_and_the_metrics_of_the_cpus(rank, tmp_path):
    data = read_histories(RATINGS) if RATINGS.exists() else generate_histories(0)
    # The interpreter takes seconds to serve each batch of users.
    data = replace(data, sequences=data.sequences[:200])
    losses, metrics, real = {}, {}, torch.Tensor.backward
    for choice in ("auto", "triton"):
        with (
            kernels(choice),
            mock.patch.object(torch.Tensor, "backward", autospec=True) as backward,
        ):
            backward.side_effect = real
            metrics[choice] = metrics_of(next_item, data, tmp_path, "--steps", 2)["int8"]
        losses[choice] = [call.args[0].item() for call in backward.mock_calls]
    assert len(losses["auto"]) == 2
    assert losses["triton"] == pytest.approx(losses["auto"], rel=1e-6)
    assert metrics["triton"] == pytest.approx(metrics["auto"])


def on_two_hosts(tmp_path, *options, loses_worker=False):
    """Return what two agents print. A worker that is lost is killed after the first save."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    command += ["--max-restarts=3", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
    command += [f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=test", "examples/next_item.py"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    with (tmp_path / "log").open("w") as log:
        streams = {"stdout": log, "stderr": log, "cwd": ROOT, "env": environment}
        agents = [subprocess.Popen([*command, *options], **streams) for _ in range(2)]
    try:
        while loses_worker and not checkpoint.exists(options[-1]):
            assert [agent.poll() for agent in agents] == [None, None]
            time.sleep(0.05)
        if loses_worker:
            children = Path(f"/proc/{agents[1].pid}/task").glob("*/children")
            (worker,) = (pid for file in children for pid in file.read_text().split())
            os.kill(int(worker), signal.SIGKILL)
        assert [agent.wait(120) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
        print(text := (tmp_path / "log").read_text())
    return text


@pytest.mark.slow
def test_generated_histories_are_learned_the_same_by_a_job_that_lost_a_worker(tmp_path):
    def arguments(name):
        return "--steps", "200", "--checkpoint", str(tmp_path / name)

    def weights(name):
        with Checkpoint(tmp_path / name) as saved:
            return [chunk.digests for t in saved.manifest.tensors.values() for chunk in t.chunks]

    assert "at step 100 of 200" in on_two_hosts(tmp_path, *arguments("stopped"), loses_worker=True)
    # One host would get another plan, whose sums round differently.
    text = run_example(tmp_path, *arguments("whole"), launch=on_two_hosts)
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


@pytest.mark.slow
def test_a_missing_file_is_one_line_and_no_traceback():
    command = [sys.executable, "examples/next_item.py", "--data", "absent.csv"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert done.stderr.startswith("error: cannot read absent.csv")
