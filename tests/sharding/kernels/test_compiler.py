"""What a new process compiles, and what it does when Numba is set up not to."""

import os
import platform
import subprocess
import sys
from unittest import mock

import pytest
from numba.core import event

from sharding.kernels import compiler
from sharding.optim import RowWiseAdagrad
from tests.support.models import ROOT, T, U, batch, collection, total, trainer
from tests.support.ranks import Group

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


def _kernels_left_for_the_first_step():
    def compile_in_turn(kernel, signature):
        kernel.compile(signature)

    with mock.patch.object(compiler, "compile_unless_claimed", compile_in_turn):
        model, _ = trainer(collection(T=T, U=U), ["row_wise"], RowWiseAdagrad, True)
    with event.install_recorder("numba:compiler_lock") as locks:
        total(model(batch(T=[[0, 7]], U=[[3]]))).backward()
    return len(locks.buffer)


@pytest.mark.slow
def test_wrapping_on_several_ranks_prepares_every_kernel_of_a_step():
    with Group(2, start="forkserver") as group:
        assert group.outcomes(_kernels_left_for_the_first_step) == [("ok", 0)] * 2


FALLBACK = """
import numpy, torch
from sharding.kernels import ReferenceBackend, select_backend, slots

assert [select_backend(torch.device("cpu")) for _ in range(2)] == [ReferenceBackend] * 2
slots.set_bits(bits := numpy.zeros(1, numpy.uint8), numpy.array([0, 2]))
assert bits[0] == 5
"""


@pytest.mark.slow
@pytest.mark.parametrize("setting", [("NUMBA_DISABLE_JIT", "1"), ("NUMBA_CPU_NAME", "generic")])
def test_a_setting_that_the_kernels_cannot_run_under_gives_one_warning(setting):
    if "generic" in setting and platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("only x86 needs an extension to convert FP16")
    command, environment = [sys.executable, "-c", FALLBACK], os.environ | dict([setting])
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(f"kernels cannot load ({setting[0]}") == 1
