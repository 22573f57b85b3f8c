"""Working beside a GPU's current stream, and reading from a GPU. On CPU all of it is immediate."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# A wait polls without sleeping for this long, which covers any ordinary step.
_SPIN_S = 0.1


class SideStream:
    """A second stream, whose work follows all that the current one had when a block began.

    Because of that order, memory allocated in a block and used on the current stream after `join`
    needs no `record_stream`: only a later block can be given it again.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Put the block's work on the side stream."""
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            yield

    def join(self) -> None:
        """Make the current stream wait for the work so far. The host does not wait."""
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def mark(self) -> Callable[[], None]:
        """Return what makes the host wait for the work so far."""
        return (lambda: None) if self._stream is None else self._stream.record_event().synchronize


def download(tensor: Tensor, timeout_s: float | None = None) -> Callable[[], NDArray[np.int64]]:
    """Start copying a tensor to the host; return what waits for it, or raises `TimeoutError`."""
    if tensor.is_cpu:
        return tensor.numpy
    host = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)
    event = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> NDArray[np.int64]:
        wait_for_event(event, timeout_s)
        return host.numpy()

    return wait


def wait_for_event(event: Any, timeout_s: float | None) -> None:
    """Wait until a CUDA event has happened, or raise `TimeoutError`."""
    if timeout_s is None:
        event.synchronize()
        return
    start = time.monotonic()
    while not event.query():
        if (waited := time.monotonic() - start) > timeout_s:
            raise TimeoutError(f"the device did not finish within {timeout_s:g} s")
        time.sleep(0.001 * (waited > _SPIN_S))


def synchronize(device: torch.device) -> None:
    """Wait for all of a device's work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_capturing(device: torch.device) -> bool:
    """Whether work for `device` is being recorded into a CUDA graph, rather than run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
