"""How a stage's bytes reach the other ranks: the boxes, and their way through the process group."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sharding.kernels.jobs import Ints
from sharding.kernels.memory import Buffers
from sharding.stages.exchange import Exchange


class Box:
    """Some bytes for each rank, or from each rank. They are valid while the box is alive.

    Attributes:
        tensors: For each rank, the uint8 tensor in which its part lies, from `starts[rank]` on.
        places: The address of each rank's part.
    """

    __slots__ = ("loan", "places", "sizes", "starts", "tensors")

    def __init__(
        self, tensors: Sequence[Tensor], starts: list[int], sizes: list[int], places: Ints
    ) -> None:
        self.tensors, self.starts, self.sizes, self.places = tensors, starts, sizes, places
        self.loan: Loan | None = None

    @classmethod
    def within(cls, buffer: Tensor, sizes: list[int]) -> Self:
        """Return the box whose parts follow each other from the start of `buffer`."""
        starts, address = [0, *accumulate(sizes[:-1])], buffer.data_ptr()
        return cls([buffer] * len(sizes), starts, sizes, np.array([address + s for s in starts]))

    @classmethod
    def private(cls, buffers: Buffers, sizes: list[int]) -> Self:
        """Return an uninitialised box in this process's own memory."""
        return cls.within(buffers.take((sum(sizes),), torch.uint8), sizes)

    @property
    def whole(self) -> Tensor:
        """All parts of a box that `within` made."""
        buffer, size = self.tensors[0], sum(self.sizes)
        return buffer if buffer.numel() == size else buffer[:size]

    def part(self, rank: int, size: int | None = None) -> Tensor:
        """Return one rank's part, or its first `size` bytes."""
        start = self.starts[rank]
        return self.tensors[rank][start : start + (self.sizes[rank] if size is None else size)]


class Loan:
    """An outbox on offer, and the note that every other rank needs before it can fetch."""

    __slots__ = ("__weakref__", "note", "outbox")

    def __init__(self, outbox: Box, note: Sequence[int] = ()) -> None:
        self.outbox, self.note = outbox, note


class Post:
    """Sends boxes as they are, through one process group."""

    note_words = 0

    def __init__(self, exchange: Exchange, buffers: Buffers) -> None:
        self._exchange, self._buffers = exchange, buffers

    def pack(self, sizes: list[int]) -> Box:
        """Return an uninitialised outbox with a part of these bytes for each rank."""
        return Box.private(self._buffers, sizes)

    def send(self, outbox: Box, in_bytes: list[int], tag: int, what: str) -> Callable[[], Box]:
        """Begin an exchange; return the function that waits for the inbox. Collective.

        Args:
            tag: Differs between exchanges that the ranks could confuse.
        """
        return self._carry(outbox, in_bytes, what)

    def lend(self, outbox: Box, tag: int) -> Loan:
        """Do the first half of `send`, for a caller that passes on the notes by itself."""
        return Loan(outbox)

    def fetch(self, loan: Loan, notes: Ints, in_bytes: list[int], what: str) -> Callable[[], Box]:
        """Do the second half, given the other ranks' notes, one a row. Collective."""
        return self._carry(loan.outbox, in_bytes, what)

    def _carry(self, outbox: Box, in_bytes: list[int], what: str) -> Callable[[], Box]:
        inbox = Box.private(self._buffers, in_bytes)
        wait = self._exchange.start(outbox.whole, outbox.sizes, inbox.whole, in_bytes, what)

        def finish() -> Box:
            wait()
            return inbox

        return finish
