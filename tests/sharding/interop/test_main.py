"""TorchRec programs on TorchRec itself, and unedited on shardwise."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support.models import ROOT, torchrun
from tests.support.peer import needs_torchrec, run_substituted
from tests.support.ranks import run

pytestmark = needs_torchrec
FOLDER = Path(__file__).with_name("programs")
PROGRAMS = ["golden_training", "dlrm", "two_tower", "bert4rec", "transfer_learning"]


def play(name, *arguments):
    path = str(FOLDER / f"{name}.py")
    with mock.patch.multiple(sys, argv=[path, *arguments], path=[str(FOLDER), *sys.path]):
        runpy.run_path(path, run_name="__main__")


def results(folder, engine):
    saved = [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]
    assert [each.pop("engine") for each in saved] == [engine] * 2
    return saved


def on_torchrec(folder, name, *arguments):
    folder.mkdir()
    run(2, play, name, str(folder), *arguments)
    return results(folder, "torchrec")


def on_shardwise(folder, name, *arguments):
    folder.mkdir()
    run_substituted(play, name, str(folder), *arguments)
    return results(folder, "sharding")


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.pop("layouts", None) == theirs.pop("layouts", None)
        assert ours.get("is_served", True)
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_torchrecs_losses(name, tmp_path):
    assert_same(on_shardwise(tmp_path / "ours", name), on_torchrec(tmp_path / "theirs", name))


def test_each_engine_resumes_from_the_others_checkpoint(tmp_path):
    on_torchrec(tmp_path / "a", "dlrm"), on_shardwise(tmp_path / "b", "dlrm")
    ours = on_shardwise(tmp_path / "c", "dlrm", "--resume", str(tmp_path / "a/saved"))
    theirs = on_torchrec(tmp_path / "d", "dlrm", "--resume", str(tmp_path / "b/saved"))
    assert ours[0]["losses"][0] != results(tmp_path / "b", "sharding")[0]["losses"][0]
    assert_same(ours, theirs)


def test_rows_can_be_split_on_cpu_where_torchrecs_planner_would_refuse(tmp_path):
    ours = on_shardwise(tmp_path / "ours", "transfer_learning", "--layout", "row_wise")
    assert_same(ours, on_torchrec(tmp_path / "theirs", "transfer_learning"))


def test_fused_adam_trains_where_torchrec_has_no_cpu_kernel(tmp_path):
    losses = on_shardwise(tmp_path / "ours", "bert4rec", "--optimizer", "ADAM")[0]["losses"]
    assert losses[-5:].mean() < losses[:5].mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [PROGRAMS[0], *(pytest.param(n, marks=pytest.mark.exhaustive) for n in PROGRAMS[1:])]
)
def test_a_program_runs_under_torchrun(name, tmp_path):
    torchrun("-m", "sharding.interop", str(FOLDER / f"{name}.py"), str(tmp_path))
    assert_same(results(tmp_path, "sharding"), on_torchrec(tmp_path / "theirs", name))


SPAWNS = """
import sys, torch.multiprocessing as mp
from torchrec.distributed import DistributedModelParallel

def rank(_):
    print(DistributedModelParallel.__module__, sys.argv[1:])

if __name__ == "__main__":
    mp.spawn(rank)
    sys.exit(3)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "program", ["train.py", pytest.param("-m train", marks=pytest.mark.exhaustive)]
)
def test_arguments_exit_code_and_spawned_ranks_pass_through(program, tmp_path):
    (tmp_path / "train.py").write_text(SPAWNS)
    arguments, variables = ["-m", "--help", "--", "a b"], os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "sharding.interop", *program.split(), *arguments]
    done = subprocess.run(
        command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=280
    )
    assert (done.returncode, done.stdout) == (3, f"sharding.interop.model_parallel {arguments}\n")
    assert done.stderr.count("shardwise") == 1


def test_a_missing_program_is_named(capsys):
    from sharding.interop.__main__ import main

    with mock.patch.object(sys, "argv", ["launcher", "trian.py"]), pytest.raises(SystemExit):
        main()
    assert "there is no file 'trian.py'" in capsys.readouterr().err
