import re
from unittest import mock

import hybrid_parallel
import pytest

from tests.support.models import torchrun


def losses(text):
    return [float(each) for each in re.findall(r"loss (\d+\.\d+)", text)]


@pytest.fixture
def alone(capsys):
    """Return what runs the example in this process, and gives its output."""

    def run(*options):
        with mock.patch("sys.argv", ["", "--eager", *map(str, options)]):
            hybrid_parallel.main()
        return capsys.readouterr().out

    return run


def test_one_process_trains_and_refuses_a_mesh_of_two(alone):
    assert len(losses(alone("--steps", 1))) == 2
    with pytest.raises(SystemExit, match="needs 2 ranks, but the job has 1"):
        alone("--mesh", "model=2")


@pytest.mark.slow
def test_a_split_job_that_one_process_resumes_ends_like_one_that_ran_alone(alone, tmp_path):
    options = "--eager", "--steps", 3, "--checkpoint", tmp_path / "run"
    split = torchrun("examples/hybrid_parallel.py", *options)
    assert re.search(r"block0.ffn.up.weight +\[256, 64\] +\(model, None\) +\[128, 64\]", split)
    resumed, whole = alone("--steps", 6, "--checkpoint", tmp_path / "run"), alone("--steps", 6)
    assert "Resumed at step 3" in resumed
    # They are printed to four places.
    assert [losses(split)[0], *losses(resumed)[1:]] == pytest.approx(losses(whole), abs=2e-4)
    assert losses(whole)[1] < losses(whole)[0]
