"""Timing bare exchanges, for the constants that whole steps cannot tell from the others."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from planner import Profile, Topology
from planner.profiles import MEASURED
from sharding.comm.context import ShardingContext

_LINK_BYTES_A_RANK = 16 * 2**20


def time_wire(peers: ShardingContext, topology: Topology, profile: Profile) -> Profile:
    """Return `profile` with the latency of these ranks, and the link of their hosts. Collective."""
    if not peers.others:
        return profile
    ranks, size = range(peers.world_size), topology.host_size
    latency_s = _exchange_seconds(peers, [64 * (rank != peers.rank) for rank in ranks], 300)
    # One world size cannot show how the latency grows with the peers.
    peer_s = min(profile.peer_s, latency_s / 2 / len(peers.others))
    profile = replace(
        profile,
        exchange_s=latency_s - peer_s * len(peers.others),
        peer_s=peer_s,
        sources={**profile.sources, "exchange_s": MEASURED},
    )
    if remote := peers.world_size - size:
        part = _LINK_BYTES_A_RANK // remote
        sizes = [part * (rank // size != peers.rank // size) for rank in ranks]
        byte_s = _exchange_seconds(peers, sizes, 9) / (size * remote * part)
        sources = {**profile.sources, "link_byte_s": MEASURED}
        profile = replace(profile, link_byte_s=byte_s, sources=sources)
    return profile


def _exchange_seconds(peers: ShardingContext, sizes: Sequence[int], repeats: int) -> float:
    outbox, inbox = torch.zeros(2, sum(sizes), dtype=torch.uint8, device=peers.device)
    marks = []
    for _ in range(1 + repeats):
        peers.results.all_to_all(outbox, list(sizes), inbox, list(sizes), "calibration")()
        inbox[0].item()  # A GPU has finished only once its result can be read.
        marks.append(time.perf_counter())
    return float(np.mean(peers.gather(np.median(np.diff(marks)), "calibration")))
