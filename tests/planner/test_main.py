"""`python -m planner`."""

import subprocess
import sys

import pytest

from planner import ShardingPlan
from planner.__main__ import main
from sharding import DistributedModelParallel
from tests.support.models import ROOT, T, assert_equal, batch, collection


@pytest.fixture
def tables(tmp_path):
    (tmp_path / "tables.csv").write_text("name,rows,dim,pooling\nitem,1e8,128,20\ntag,100,16,1\n")
    return str(tmp_path / "tables.csv")


@pytest.mark.slow
def test_the_command_prints_stores_and_draws_the_plan(tables, tmp_path):
    command = [sys.executable, "-m", "planner", tables, "--world-size", "16", "--memory", "16GiB"]
    command += ["--out", tmp_path / "new" / "plan.json", "--plot", tmp_path / "plan.png"]
    text = subprocess.check_output(command, cwd=ROOT, text=True)
    plan = ShardingPlan.from_json((tmp_path / "new" / "plan.json").read_text())
    assert text == f"2 tables on 16 cuda ranks, 8 a host\n\n{plan}\n"
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_a_plan_from_a_file_wraps_the_model_that_the_file_describes(tmp_path):
    (tmp_path / "t.csv").write_text("name,rows,dim\nT,8,2\n")
    main([f"{tmp_path}/t.csv", "--world-size=1", "--memory=1GiB", f"--out={tmp_path}/plan.json"])
    plan = ShardingPlan.from_json((tmp_path / "plan.json").read_text())
    assert_equal(
        DistributedModelParallel(collection(T=T), plan=plan)(batch(T=[[0, 7]]))["T"], [[9, 90]]
    )


def test_options_reach_the_planner(tables, capsys):
    options = "--world-size 2 --memory 100GiB,10GiB --profile cpu --inference --reserve 0"
    main([tables, *options.split(), "--dense", "1GiB", "--batch-size", "1,024"])
    text = capsys.readouterr().out
    assert "2 cpu ranks" in text and "100.0 GiB" in text and " 10.0 GiB" in text
    assert "1024 samples a rank, inference, profile 'cpu', 1.0 GiB of dense parameters" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--world-size 2 --memory 16GiB", r"table 'item' .* would fit on 4 ranks"),
        ("--world-size 1e6 --memory 16GiB", "past the limit of 8,192"),
        ("--world-size 0 --memory 16GiB", "world_size must be"),
        ("--world-size 8 --memory 16GiB --plot plan.doc", "end it in one of"),
        ("--world-size 8 --memory 16GiB --out {}", "an input"),
        ("--world-size 8 --memory 16GiB --out {}/plan.json", "tables.csv"),
    ],
)
def test_a_mistake_ends_in_one_line(options, message, tables):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        main([tables, *options.format(tables).split()])
