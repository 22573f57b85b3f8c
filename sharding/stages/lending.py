"""The post among ranks of one host: each reads the others' outboxes where they lie.

Only notes pass through the process group, and all waiting is for them. A note says where its
sender's outbox is, and which of the earlier exchanges the sender may still read.
"""

import logging
import weakref
from collections.abc import Callable, Sequence
from operator import add
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sharding.errors import ExchangeError
from sharding.kernels.jobs import Ints
from sharding.kernels.memory import POOLED_BYTES, Buffers
from sharding.stages.exchange import STAGE_RULE, Exchange
from sharding.stages.post import Box, Loan, Post
from sharding.stages.segments import LIMIT_VARIABLE, Segment

# A note: its tag, the numbers of the exchanges in use, then where each rank's part begins and the
# last ends. The numbers ascend, and the last stands for all later ones too.
_HELD = 32
_TAG, _EDGES = 0, 1 + _HELD
_NO_ROOM = -1


class _Notes(NamedTuple):
    """A note for each other rank, or from each, in two views."""

    words: Ints
    bytes: Tensor


class SharedPost(Post):
    """Lends outboxes that lie in shared memory. If any rank's does not fit, all send as usual."""

    def __init__(
        self, exchange: Exchange, buffers: Buffers, segment: Segment, everyone: Sequence[Tensor]
    ) -> None:
        super().__init__(exchange, buffers)
        self._segment, self._everyone = segment, everyone
        self._blocks = Buffers(segment.tensor.device, segment.allocate)
        self._addresses = [tensor.data_ptr() for tensor in everyone]
        self._rank = self._addresses.index(segment.tensor.data_ptr())
        self._others = [rank for rank in range(len(everyone)) if rank != self._rank]
        self.note_words = _EDGES + len(everyone) + 1
        self._note_bytes = [8 * self.note_words * (r != self._rank) for r in range(len(everyone))]
        self._exchanges, self._has_warned = 0, False
        self._reading: dict[int, weakref.ref[Loan]] = {}
        self._lent: dict[int, Box] = {}
        self._spare: list[tuple[_Notes, _Notes]] = []

    def pack(self, sizes: list[int]) -> Box:
        self._segment.give_back()
        try:
            block = self._blocks.take((max(sum(sizes), POOLED_BYTES),), torch.uint8)
        except MemoryError as error:
            if not self._has_warned:
                self._has_warned = True
                logging.getLogger("sharding").warning(
                    f"rank {self._rank} has no room for {sum(sizes) / 2**20:.1f} MiB in shared "
                    f"memory ({error}), so such exchanges take the slower way through the process "
                    f"group; {LIMIT_VARIABLE} sets the limit"
                )
            return super().pack(sizes)
        return Box.within(block, sizes)

    def send(self, outbox: Box, in_bytes: list[int], tag: int, what: str) -> Callable[[], Box]:
        loan, sizes = self.lend(outbox, tag), self._note_bytes
        sent, received = self._spare.pop() if self._spare else (self._notes(), self._notes())
        sent.words[:] = loan.note
        wait = self._exchange.start(sent.bytes, sizes, received.bytes, sizes, what)

        def finish() -> Box:
            wait()
            wait_for_inbox = self.fetch(loan, received.words, in_bytes, what)
            self._spare.append((sent, received))
            return wait_for_inbox()

        return finish

    def lend(self, outbox: Box, tag: int) -> Loan:
        number = self._exchanges = self._exchanges + 1
        self._reading = {n: loan for n, loan in self._reading.items() if loan() is not None}
        held = [*self._reading, *[number] * _HELD][:_HELD]
        start = outbox.tensors[0].data_ptr() - self._addresses[self._rank]
        if 0 <= start < self._segment.tensor.numel():
            edges = [start + each for each in (*outbox.starts, sum(outbox.sizes))]
            self._lent[number] = outbox
        else:
            edges = [_NO_ROOM] * (len(outbox.sizes) + 1)
        loan = Loan(outbox, [tag, *held, *edges])
        self._reading[number] = weakref.ref(loan)
        return loan

    def fetch(self, loan: Loan, notes: Ints, in_bytes: list[int], what: str) -> Callable[[], Box]:
        starts, held, fits = [0] * len(in_bytes), set[int](), loan.note[_EDGES] != _NO_ROOM
        first_unlisted = self._exchanges
        for rank, note in zip(self._others, notes.tolist(), strict=True):
            start, stop = note[_EDGES + self._rank : _EDGES + self._rank + 2]
            fits &= start != _NO_ROOM
            if note[_TAG] != loan.note[_TAG] or (fits and stop - start != in_bytes[rank]):
                raise ExchangeError(
                    f"{what} failed: ranks {self._rank} and {rank} are in different exchanges. "
                    f"{STAGE_RULE}"
                )
            starts[rank], first_unlisted = start, min(first_unlisted, note[_HELD])
            held.update(note[1:_EDGES])
        self._lent = {n: box for n, box in self._lent.items() if n >= first_unlisted or n in held}
        if not fits:
            return self._carry(loan.outbox, in_bytes, what)
        places = np.array(list(map(add, self._addresses, starts)))
        inbox = Box(self._everyone, starts, in_bytes, places)
        inbox.loan = loan
        return lambda: inbox

    def _notes(self) -> _Notes:
        words = np.empty((len(self._others), self.note_words), dtype=np.int64)
        return _Notes(words, torch.from_numpy(words.reshape(-1).view(np.uint8)))
