"""A job whose kernels are cached compiles nothing, and does not import torch's compiler."""

import subprocess
import sys

import pytest

from tests.support.models import ROOT

PROGRAM = """
import sys, torch, sharding
from numba.core import event
from sharding.optim import SGD

event.register("numba:run_pass", passes := event.RecordingListener())
tables = sharding.EmbeddingBagCollection([sharding.EmbeddingBagConfig(9, 4, "t")])
model = sharding.DistributedModelParallel(tables)
optimizer, before = SGD(model.parameters(), lr=1), next(model.parameters()).detach().clone()
batch = sharding.KeyedJaggedTensor(["t"], torch.tensor([3]), lengths=torch.tensor([1]))
model(batch).values().sum().backward()
optimizer.step()
optimizer.zero_grad()
assert torch.equal(next(model.parameters())[3], before[3] - 1)
print(bool(passes.buffer), "torch._dynamo" in sys.modules)
"""


@pytest.mark.slow
def test_a_second_start_trains_without_the_compilers_of_numba_and_torch():
    command = [sys.executable, "-c", PROGRAM]
    for _ in range(2):
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["False", "False"]
