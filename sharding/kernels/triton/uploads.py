"""Small arrays that kernels need on the device, such as addresses and an optimizer's numbers."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sharding.base.streams import is_capturing
from sharding.kernels.jobs import Ints
from sharding.kernels.memory import upload
from sharding.kernels.triton.launch import stream_handle

_REMEMBERED = 64


class Uploads:
    """Copies arrays to a device without waiting, and reuses the copy of one that comes again."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._known: dict[tuple[object, bytes], Tensor] = {}
        # A graph reads these whenever it is replayed.
        self._captured: dict[int, Tensor] = {}

    def __call__(self, values: NDArray[Any]) -> Tensor:
        """Return the values, flat and as int64. No kernel may write to the result."""
        flat, device = np.ascontiguousarray(values, dtype=np.int64).reshape(-1), self._device
        content = flat.tobytes()
        if is_capturing(device):
            return self._for_graph(flat, content)
        # A copy is in order only with the work of the stream that made it.
        key = (device.type == "cuda" and stream_handle(device.index), content)
        if (tensor := self._known.pop(key, None)) is None:
            tensor = upload(flat, device)
        self._known[key] = tensor
        if len(self._known) > _REMEMBERED:
            self._known.pop(list(self._known)[0], None)  # noqa: RUF015 - another thread may add one
        return tensor

    def _for_graph(self, flat: Ints, content: bytes) -> Tensor:
        # Capturing begins by waiting for the device, so any stream's copy is complete.
        for (_, known), tensor in self._known.items():
            if known == content:
                return self._captured.setdefault(id(tensor), tensor)
        # A captured copy would read its host memory again, after that had been reused.
        tensor = torch.zeros(len(flat), dtype=torch.int64, device=self._device)
        for position in np.flatnonzero(flat).tolist():
            tensor[position].fill_(int(flat[position]))
        return tensor
