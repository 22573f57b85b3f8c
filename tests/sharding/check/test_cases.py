"""`python -m sharding --check`."""

from unittest import mock

import pytest

from sharding.__main__ import main
from sharding.kernels.host import HostBackend
from tests.support.models import torchrun


@pytest.mark.slow
def test_the_check_passes_under_torchrun():
    text = torchrun("-m", "sharding", "--check")
    assert "PASSED: all 12 cases equal plain PyTorch. 2 ranks over " in text
    assert text.count("  ok ") == 12


def test_a_wrong_kernel_fails_the_check_and_is_named(capsys):
    with (
        mock.patch("sys.argv", ["", "--check"]),
        mock.patch("torch.cuda.device_count", return_value=0),
        mock.patch.object(HostBackend, "divide_means"),
        pytest.raises(SystemExit, match="1"),
    ):
        main()
    text = capsys.readouterr().out
    assert "on rank 0, the output at step 0 of 'mean' is off by" in text
    assert "FAILED: 11 of 11 cases differ from plain PyTorch. 1 rank on cpu, with the Numba" in text


def test_too_many_ranks_for_the_gpus_are_refused():
    from sharding.check import run_check

    with (
        mock.patch.dict("os.environ", LOCAL_WORLD_SIZE="4"),
        mock.patch("torch.cuda.device_count", return_value=2),
        pytest.raises(SystemExit, match="4 ranks and 2 GPUs; start at most 2"),
    ):
        run_check()
