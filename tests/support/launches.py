"""Recording the Triton kernels that interpreted code launches, and compiling them with no GPU.

As a program it takes a file of launches and an architecture, and prints what each one compiles to.
"""

import functools
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

interpreted = pytest.mark.skipif(
    torch.cuda.is_available() or not importlib.util.find_spec("triton"),
    reason="this needs Triton's interpreter; with a GPU, test_cuda.py runs the kernels themselves",
)


@functools.cache
def quicken_interpreter():
    """Stop the interpreter from patching the language again at every call within a kernel.

    That takes half of its time. The tests that start programs of their own run it as it comes.
    """
    from triton.runtime import interpreter

    patch, run, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if (package := function.__module__.partition(".")[0]) not in patched:
            patched.add(package)
            return patch(function)

    def run_afresh(*args, **kwargs):
        patched.clear()
        return run(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, run_afresh


def gpu_tiles():
    """Make the interpreter take the tiles that a GPU does, and as many programs."""
    return mock.patch.multiple(
        "sharding.kernels.triton.launch", _FIXED_ROWS=None, _MAX_PROGRAMS=999
    )


@contextmanager
def recorded_launches(*, moves_rows=False):
    """Yield a list of launches. The interpreter's own copying is hidden from dispatch modes.

    Unless `moves_rows`, the kernels that do so are only recorded. They take most of the
    interpreter's time, and no other launch depends on what they write.
    """
    from triton.runtime.interpreter import InterpretedFunction

    launches, run = [], InterpretedFunction.run

    def record(self, *args, grid, warmup, **options):
        constants = {name: getattr(value, "value", value) for name, value in options.items()}
        arguments = [
            [str(each.dtype).removeprefix("torch."), each.data_ptr() % 16 // each.itemsize]
            if isinstance(each, torch.Tensor)
            else each
            for each in args
        ]
        launches.append([self.fn.__module__, self.fn.__name__, arguments, constants])
        if not moves_rows and self.fn.__name__ in ("_gather", "_sum_stretches", "_apply_sums"):
            return None
        with _disable_current_modes():
            return run(self, *args, grid=grid, warmup=warmup, **options)

    with mock.patch.object(InterpretedFunction, "run", record):
        yield launches


def compile_launches(launches, architecture):
    """Return for each launch its kernel, whether it had to be compiled, and what it uses."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "launches.json")).write_text(json.dumps(launches))
        done = subprocess.run(
            [sys.executable, "-m", __name__, str(path), str(architecture)],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"TRITON_INTERPRET": "0"},
            capture_output=True,
            text=True,
            timeout=280,
        )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)


def _compile(launches, architecture):
    import triton
    from triton.backends.compiler import GPUTarget

    driver = mock.Mock(spec=["get_current_device", "get_current_stream", "get_current_target"])
    driver.get_current_device.return_value = driver.get_current_stream.return_value = 0
    driver.get_current_target.return_value = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(driver)
    seen = {}
    for module, name, arguments, constants in launches:
        given = [
            torch.empty(32, dtype=getattr(torch, each[0]))[each[1] :]
            if isinstance(each, list)
            else each
            for each in arguments
        ]
        kernel = getattr(importlib.import_module(module), name).jit
        compiled = kernel.run(*given, grid=(1,), warmup=True, **constants)
        if is_new := compiled.hash not in seen:
            seen[compiled.hash] = _resources(compiled, triton.knobs.nvidia.cuobjdump.path)
        yield {"kernel": name, "constants": constants, "is_new": is_new, **seen[compiled.hash]}


def _resources(compiled, cuobjdump):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([cuobjdump, "-res-usage", file.name], text=True)
    used = dict(re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage))
    ptx = compiled.asm["ptx"]
    return {
        "registers": int(used["REG"]),
        "spilled_bytes": int(used["STACK"]) + int(used["LOCAL"]),
        "shared_bytes": compiled.metadata.shared,
        "wide_loads": len(re.findall(r"ld\.global\S*\.v4\.b32", ptx)),
        "float_atomics": len(re.findall(r"\b(?:atom|red)\.\S*\.b?f\d\d", ptx)),
    }


if __name__ == "__main__":
    print(json.dumps(list(_compile(json.loads(Path(sys.argv[1]).read_text()), int(sys.argv[2])))))
