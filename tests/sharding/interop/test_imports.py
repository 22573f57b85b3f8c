"""Lightning and Accelerate are imported only by their own modules, which change nothing in them."""

import importlib.util
import subprocess
import sys

import pytest

from tests.support.models import ROOT

PROGRAM = """
import sys
import sharding, sharding.interop

assert not {"lightning", "accelerate"} & sys.modules.keys()
import accelerate, lightning


def snapshot():
    modules = [m for n, m in sys.modules.items() if n.split(".")[0] in ("lightning", "accelerate")]
    classes = [each for m in modules for each in vars(m).values() if type(each) is type]
    classes += [lightning.pytorch.strategies.Strategy, lightning.pytorch.strategies.DDPStrategy]
    return {(o, name): id(value) for o in modules + classes for name, value in vars(o).items()}


before = snapshot()
import sharding.interop.accelerate, sharding.interop.lightning

print(before.items() <= snapshot().items())
"""


@pytest.mark.exhaustive
@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["lightning", "accelerate"])), reason="it needs both"
)
def test_importing_loads_neither_library_unasked_and_replaces_nothing_in_them():
    command = [sys.executable, "-c", PROGRAM]
    assert subprocess.check_output(command, cwd=ROOT, text=True, timeout=280) == "True\n"
