"""The slow tier behind a cache: rows of bytes, in host memory or in a scratch file."""

import ctypes
import errno
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator
from functools import cache
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sharding.kernels.jobs import Ints

Bytes: TypeAlias = NDArray[np.uint8]

# A mapped row moves in 0.1 to 0.4 us and any other in 2 us, but a map counts as the process's own
# memory. So only this much of all its files is mapped.
MAPPED_BYTES = 2**30
_MAX_VECTORS = 1024
_MAPS: "weakref.WeakSet[_MappedFile]" = weakref.WeakSet()


class Backing(Protocol):
    """Rows that take no space until they are written."""

    def read(self, rows: Ints) -> Bytes:
        """Return `[rows, row bytes]` for rows that have been written."""

    def write(self, rows: Ints, values: Bytes) -> None:
        """Keep contiguous `values` for distinct rows, or raise `OSError`."""


class HostMemory:
    """The tier behind a GPU's cache."""

    def __init__(self, rows: int, row_bytes: int) -> None:
        self._memory = np.empty((rows, row_bytes), dtype=np.uint8)

    def read(self, rows: Ints) -> Bytes:
        return self._memory.take(rows, axis=0)

    def write(self, rows: Ints, values: Bytes) -> None:
        self._memory[rows] = values


def scratch_folder(given: str | os.PathLike[str] | None) -> str:
    """Return where caches on CPU keep their files."""
    return os.fspath(given or os.environ.get("SHARDWISE_CACHE_DIR") or tempfile.gettempdir())


def open_scratch_file(rows: int, row_bytes: int, folder: str) -> Backing:
    """Return a sparse file that has no name, so that it goes with the process however that ends."""
    size = rows * row_bytes
    os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder, prefix="shardwise-", buffering=0) as file:
        file.truncate(size)
        if 0 < size <= MAPPED_BYTES - sum(each.nbytes for each in list(_MAPS)) and _kernel_copy():
            return _MappedFile(file.fileno(), rows, row_bytes)
        return _File(os.dup(file.fileno()), row_bytes)


class _File:
    """Moves each run of neighbouring rows with a system call."""

    def __init__(self, descriptor: int, row_bytes: int) -> None:
        self._descriptor, self._row_bytes = descriptor, row_bytes
        weakref.finalize(self, os.close, descriptor)

    def read(self, rows: Ints) -> Bytes:
        values = np.empty((len(rows), self._row_bytes), dtype=np.uint8)
        runs = list(self._runs(rows, values))
        # Told of them all, the system fetches them at once, which is four times as fast when cold.
        for offset, view in runs if hasattr(os, "posix_fadvise") else ():
            os.posix_fadvise(self._descriptor, offset, len(view), os.POSIX_FADV_WILLNEED)
        for offset, view in runs:
            while view:
                if not (count := os.preadv(self._descriptor, [view], offset)):
                    raise OSError(errno.EIO, "the scratch file has been cut short")
                offset, view = offset + count, view[count:]
        return values

    def write(self, rows: Ints, values: Bytes) -> None:
        for offset, view in self._runs(rows, values):
            while view:
                count = os.pwrite(self._descriptor, view, offset)
                offset, view = offset + count, view[count:]

    def _runs(self, rows: Ints, values: Bytes) -> Iterator[tuple[int, memoryview]]:
        starts, size = np.flatnonzero(np.diff(rows, prepend=-2) != 1), self._row_bytes
        view, edges = values.reshape(-1).data, (np.append(starts, len(rows)) * size).tolist()
        for index, offset in enumerate((rows[starts] * size).tolist()):
            yield offset, view[edges[index] : edges[index + 1]]


class _MappedFile:
    """Has the kernel do the writing: on a full disk our own would end in a bus error."""

    def __init__(self, descriptor: int, rows: int, row_bytes: int) -> None:
        self.nbytes = rows * row_bytes
        self._memory = np.ndarray((rows, row_bytes), np.uint8, mmap.mmap(descriptor, self.nbytes))
        self._address = self._memory.ctypes.data
        _MAPS.add(self)

    def read(self, rows: Ints) -> Bytes:
        return self._memory.take(rows, axis=0)

    def write(self, rows: Ints, values: Bytes) -> None:
        size, copy, process = values.shape[1], _kernel_copy(), os.getpid()
        targets = np.empty((len(rows), 2), dtype=np.int64)
        targets[:, 0], targets[:, 1] = rows * size + self._address, size
        vectors, data = targets.ctypes.data, values.ctypes.data
        for start in range(0, len(rows), _MAX_VECTORS):
            count = min(len(rows) - start, _MAX_VECTORS)
            source = (ctypes.c_size_t * 2)(data + start * size, count * size)
            if copy(process, vectors + 16 * start, count, source, 1, 0) != count * size:
                raise OSError(errno.ENOSPC, "No space left on device, or the disk has failed")


@cache
def _kernel_copy() -> Any:
    """Return Linux's `process_vm_readv`, if this process may use it on itself."""
    copy: Any = sys.platform == "linux" and getattr(ctypes.CDLL(None), "process_vm_readv", None)
    if not copy:
        return None
    vectors = [ctypes.c_void_p, ctypes.c_ulong]
    copy.argtypes, copy.restype = [ctypes.c_int, *vectors, *vectors, ctypes.c_ulong], ctypes.c_long
    byte = ctypes.create_string_buffer(1)
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
    return copy if copy(os.getpid(), vector, 1, vector, 1, 0) == 1 else None
