"""What `compute-sanitizer` would find, for interpreted kernels: stray accesses, and races.

It sees races between programs. Those between the threads of one program are beyond it.
"""

import gc
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import torch

from tests.support.launches import gpu_tiles
from tests.support.models import kernels


@contextmanager
def sanitized():
    """Run the Triton kernels with a GPU's tiles, on memory that begins as NaN, checking them."""
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    launch, run = [], InterpretedFunction.run

    def checked_run(self, *args, **options):
        launch[:] = [_Launch(self.fn.__name__, options)]
        run(self, *args, **options)
        launch[0].check_races()

    def checking(name, mask_position, kind):
        real = getattr(InterpreterBuilder, name)

        def access(builder, *args):
            pointers = args[1] if kind == "atomic" else args[0]
            launch[0].note(kind, builder.grid_idx[0], pointers, args[mask_position])
            return real(builder, *args)

        return mock.patch.object(InterpreterBuilder, name, access)

    with ExitStack() as stack:
        for context in (
            kernels("triton"),
            gpu_tiles(),
            mock.patch.object(InterpretedFunction, "run", checked_run),
            checking("create_masked_load", 1, "read"),
            checking("create_masked_store", 2, "write"),
            checking("create_atomic_rmw", 3, "atomic"),
        ):
            stack.enter_context(context)
        # Only what is made from here on is searched for tensors.
        gc.freeze()
        stack.callback(gc.unfreeze)
        torch.use_deterministic_algorithms(True)
        stack.callback(torch.use_deterministic_algorithms, False)
        yield


class _Launch:
    def __init__(self, name, options):
        self._name, self._accesses = name, defaultdict(list)
        self._vector, self._columns = (int(options.get(n, 1)) for n in ("VECTOR", "COLUMNS"))
        plain = (torch.Tensor, torch.nn.Parameter)
        tensors = [t for t in gc.get_objects() if type(t) in plain and t.layout is torch.strided]
        storages = (each.untyped_storage() for each in tensors if each.is_cpu)
        spans = sorted({(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages})
        self._starts, ends = np.array(spans, dtype=np.int64).T
        self._ends = np.maximum.accumulate(ends)

    def note(self, kind, program, pointers, mask):
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        every = pointers.data.astype(np.int64)
        live = np.broadcast_to(mask.data, every.shape).astype(bool)
        addresses = np.unique(every[live])
        span = np.searchsorted(self._starts, addresses, side="right") - 1
        inside = (span >= 0) & (addresses + size <= self._ends[span])
        assert inside.all(), f"{self._name} would {kind} outside every live tensor"
        assert not (addresses % size).any(), f"{self._name} would {kind} at a misaligned address"
        if self._vector > 1 and every.shape[1:] == (self._columns,):
            vectors = live.reshape(len(live), -1, self._vector)
            assert (vectors == vectors[..., :1]).all(), f"{self._name} masks part of a vector"
            assert not (every[live[:, 0], 0] % (size * self._vector)).any(), (
                f"{self._name} is misaligned"
            )
        self._accesses[kind].append(np.stack([addresses, np.full_like(addresses, program)]))

    def check_races(self):
        if not self._accesses["write"]:
            return
        written = np.concatenate(self._accesses["write"], axis=1)
        touched = np.concatenate(
            [written, *self._accesses["read"], *self._accesses["atomic"]], axis=1
        )
        addresses, programs = np.unique(np.unique(touched, axis=1)[0], return_counts=True)
        shared = np.intersect1d(addresses[programs > 1], written[0])
        assert not len(shared), f"programs of {self._name} race for {len(shared)} addresses"
