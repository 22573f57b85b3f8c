"""Moving a tensor's pieces from one set of holders to another, in bounded messages."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sharding.comm.context import ShardingContext
from sharding.state.boxes import (
    Box,
    Part,
    Region,
    box_shape,
    copy_overlaps,
    intersect,
    split_parts,
    volume,
)

ROUND_BYTES = 64 * 2**20
Holders = Mapping[int, Sequence[Region]]


class Move(NamedTuple):
    """One rank's side of a move.

    Attributes:
        sent: The boxes that go to each rank.
        received: The boxes that come from each rank.
    """

    sources: list[Part]
    targets: list[Part]
    sent: list[list[Box]]
    received: list[list[Box]]
    dtype: torch.dtype

    @property
    def rounds(self) -> int:
        """How many exchanges keep this rank's messages within `ROUND_BYTES`."""
        sizes = (
            sum(volume(box) for own in side for box in own) for side in (self.sent, self.received)
        )
        return -(-max(sizes) * self.dtype.itemsize // ROUND_BYTES)


def plan_move(
    old: Tensor, new: Tensor, before: Holders, after: Holders, peers: ShardingContext
) -> Move:
    """Return how this rank's `old` piece and the others' become their `new` ones."""
    rank, ranks = peers.rank, range(peers.world_size)
    return Move(
        split_parts(old, before[rank]) if rank in before else [],
        split_parts(new, after[rank]) if rank in after else [],
        [_boxes_to_send(before, after, rank, other) for other in ranks],
        [_boxes_to_send(before, after, other, rank) for other in ranks],
        old.dtype,
    )


def run_move(move: Move, rounds: int, peers: ShardingContext, what: str) -> None:
    """Fill the targets. Collective: every rank must give the same number of rounds."""
    copy_overlaps(move.targets, move.sources)
    for turn in range(rounds):
        sent, out_bytes, outgoing = _message(move, move.sent, turn, rounds, peers)
        received, in_bytes, incoming = _message(move, move.received, turn, rounds, peers)
        copy_overlaps(outgoing, move.sources)
        peers.results.all_to_all(sent, out_bytes, received, in_bytes, what)()
        copy_overlaps(move.targets, incoming)


def _boxes_to_send(before: Holders, after: Holders, sender: int, receiver: int) -> list[Box]:
    """Return what the receiver needs of the sender's primary boxes, unless it has a copy."""
    kept = [region.box for region in before.get(receiver, ())]
    return [
        common
        for box, is_primary in before.get(sender, ())
        for needed, _ in after.get(receiver, ())
        if is_primary
        and (common := intersect(box, needed)) is not None
        and not any(intersect(common, own) == common for own in kept)
    ]


def _message(
    move: Move, boxes: Sequence[Sequence[Box]], turn: int, rounds: int, peers: ShardingContext
) -> tuple[Tensor, list[int], list[Part]]:
    """Return a buffer for one round's share of every box, its bytes by rank, and its parts."""
    shares = [
        [
            (rows[len(rows) * turn // rounds : len(rows) * (turn + 1) // rounds], *rest)
            for rows, *rest in own
        ]
        for own in boxes
    ]
    flat = [box for own in shares for box in own]
    buffer = torch.empty(sum(map(volume, flat)), dtype=move.dtype, device=peers.device)
    views = buffer.split([volume(box) for box in flat]) if flat else ()
    parts = [Part(box, view.view(box_shape(box))) for box, view in zip(flat, views, strict=True)]
    return buffer, [sum(map(volume, own)) * move.dtype.itemsize for own in shares], parts
