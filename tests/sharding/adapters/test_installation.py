import os
import subprocess
import sys

import pytest

from sharding.__main__ import describe_installation
from tests.support.models import ROOT, kernels

PROGRAM = """
import torch
from sharding import *
from sharding.__main__ import main
for _ in range(2):
    model = DistributedModelParallel(EmbeddingBagCollection([EmbeddingBagConfig(3, 2, "t")]))
one = torch.tensor([1])
print(list(model(KeyedJaggedTensor(["t"], one, lengths=one))["t"].shape))
main()
"""


@pytest.mark.slow
def test_a_fbgemm_that_cannot_load_gives_one_warning_with_the_mend(tmp_path):
    (tmp_path / "fbgemm_gpu").mkdir()
    (tmp_path / "fbgemm_gpu/__init__.py").write_text("raise OSError('no libnvidia-ml.so.1')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.stdout.startswith("[1, 2]\npython")
    for text in (done.stdout, done.stderr):
        assert text.count("cannot load (no libnvidia-ml.so.1)") == 1
        assert "pip uninstall fbgemm-gpu fbgemm-gpu-cpu, then pip install 'fbgemm-gpu" in text


def test_the_kernels_in_use_are_reported():
    assert describe_installation()["cpu"].endswith("Numba kernels")
    with kernels("torch"):
        assert describe_installation()["cpu"].endswith("torch kernels")
