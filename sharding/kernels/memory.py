"""Memory for tables and for each step's buffers."""

import math
import mmap
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_CACHE_LINE_BYTES = 64
_HUGE_PAGE_BYTES = 2 * 2**20
# Below this the C allocator keeps freed memory by itself.
POOLED_BYTES = 64 * 2**10
_IDLE_TAKES = 512
# cudaHostRegisterPortable | cudaHostRegisterMapped
_MAPPED = 3
_UNUSED: list[tuple[int, mmap.mmap, torch.device]] = []
_NUMPY_TYPES = {
    torch.uint8: np.uint8,
    torch.int32: np.int32,
    torch.int64: np.int64,
    torch.float32: np.float32,
}


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialised tensor. On CPU a large one lies on huge pages, if the system has any.

    Random rows of a large table otherwise miss the TLB on nearly every read.
    """
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(_aligned_bytes(size)).view(dtype).view(shape).detach()


def allocate_pinned(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialised tensor in host memory that kernels on `device` can reach."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cuda" or not size:
        return allocate(shape, dtype, torch.device("cpu"))
    # torch's own pinned memory rounds a size up to a power of two.
    try:
        pages = mmap.mmap(-1, size)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size / 2**30:.2f} GiB: {error}") from None
    raw = np.frombuffer(pages, np.uint8)
    with torch.cuda.device(device):
        if code := int(torch.cuda.cudart().cudaHostRegister(raw.ctypes.data, size, _MAPPED)):
            raise MemoryError(
                f"cannot pin {size / 2**30:.2f} GiB of host memory (CUDA error {code}); cache "
                f"fewer tables, or spread them over more hosts"
            )
    weakref.finalize(raw, _unpin, raw.ctypes.data, pages, device).atexit = False
    return torch.from_numpy(raw).view(dtype).view(shape).detach()


def _unpin(address: int, pages: mmap.mmap, device: torch.device) -> None:
    """Release pinned memory once no kernel uses it. Until then `pages` keeps it mapped."""
    _UNUSED.append((address, pages, device))
    # A garbage collection may come during a graph's capture, which a wait would spoil.
    while _UNUSED and not torch.cuda.is_current_stream_capturing():
        address, pages, device = _UNUSED.pop()
        torch.cuda.synchronize(device)
        torch.cuda.cudart().cudaHostUnregister(address)


def upload(values: NDArray[np.int64], device: torch.device) -> Tensor:
    """Return a copy of an array on `device`, without waiting for the device."""
    if device.type == "cuda":
        return torch.from_numpy(values).pin_memory().to(device, non_blocking=True)
    return torch.from_numpy(values).clone()


def _aligned_bytes(size: int) -> NDArray[np.uint8]:
    if size < _HUGE_PAGE_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        raw = np.empty(size + _CACHE_LINE_BYTES, dtype=np.uint8)
        return raw[-raw.ctypes.data % _CACHE_LINE_BYTES :][:size]
    try:
        pages = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size / 2**30:.2f} GiB: {error}") from None
    raw = np.frombuffer(pages, np.uint8)
    start = -raw.ctypes.data % _HUGE_PAGE_BYTES
    with suppress(OSError):
        # A huge page for the last, partial one would waste 1 MiB a table.
        pages.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE_BYTES)
    return raw[start : start + size]


@dataclass(slots=True)
class _Block:
    memory: NDArray[np.uint8]
    size: int
    user: "weakref.ref[NDArray[np.generic]]"
    last_take: int


class Buffers:
    """Hands out uninitialised tensors, and reuses their memory once nothing refers to it.

    Large fresh CPU memory costs a page fault every 4 KiB, which is more than the lookups cost.
    CUDA's own allocator already keeps freed memory.

    Args:
        source: Returns new CPU memory of at least some bytes, on a cache line.
    """

    def __init__(
        self, device: torch.device, source: Callable[[int], NDArray[np.uint8]] = _aligned_bytes
    ) -> None:
        self._device, self._source, self._pools = device, source, device.type == "cpu"
        self._blocks: list[_Block] = []
        self._takes = 0
        self._lock = threading.Lock()

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return a tensor that stays valid for as long as it, or any view of it, is alive."""
        size = math.prod(shape) * dtype.itemsize
        if size < POOLED_BYTES or not self._pools:
            return torch.empty(shape, dtype=dtype, device=self._device)
        with self._lock:
            self._takes += 1
            if self._takes % _IDLE_TAKES == 0:
                self._blocks = [b for b in self._blocks if b.last_take > self._takes - _IDLE_TAKES]
            block = self._free_block(size)
            memory = block.memory if block else self._new_memory(size)
            # The tensor's storage keeps this array alive, so the array's death frees the block.
            array: NDArray[np.generic] = np.ndarray(shape, _NUMPY_TYPES[dtype], buffer=memory)
            if block:
                block.user, block.last_take = weakref.ref(array), self._takes
            else:
                self._blocks.append(_Block(memory, memory.size, weakref.ref(array), self._takes))
        return torch.from_numpy(array)

    def _new_memory(self, size: int) -> NDArray[np.uint8]:
        with suppress(MemoryError):
            # The slack lets the next batch, which is rarely the same size, fit too.
            return self._source(size + size // 8)
        self._blocks = [block for block in self._blocks if block.user() is not None]
        return self._source(size)

    def _free_block(self, size: int) -> _Block | None:
        """Return the smallest free block that fits; failing that, drop one that is too small."""
        best = outgrown = None
        for block in self._blocks:
            if (
                size // 2 <= block.size <= (best.size - 1 if best else 4 * size)
                and block.user() is None
            ):
                best, outgrown = (block, None) if block.size >= size else (best, block)
        # Growing batches would otherwise leave a trail of outgrown blocks.
        if outgrown and not best:
            self._blocks = [block for block in self._blocks if block is not outgrown]
        return best
