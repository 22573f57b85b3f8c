"""Turning the jobs of cached tables to their slots. The kernels, and their order, stay the same."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from sharding.kernels.jobs import Ints, Records
from sharding.stages.input_dist import Requests
from sharding.stores.cached import CachedStore


def point_at_slots(requests: Requests, jobs: Records) -> list[Tensor]:
    """Admit the rows that the jobs read, and return the tensors that they now point into."""
    site, memory = requests.site, []
    for table, store, own, rows in cached_rows(requests, jobs):
        # The routed batch lives exactly as long as the call can still get a backward pass.
        holder = requests.routed if requests.mode.trained[table] else None
        found = torch.from_numpy(store._cache_now().look_up(rows, holder)).to(site.peers.device)
        counts, slots = own["count"], store._plane.slots
        own["ids"] = found.data_ptr() + 4 * (counts.cumsum() - counts)
        own["source"], own["first_row"] = slots.data_ptr(), 0
        memory += [found, slots]
    return memory


def cached_rows(
    requests: Requests, jobs: Records
) -> Iterator[tuple[int, CachedStore, Records, Ints]]:
    """Yield each cached table's number, its store, its jobs, and the rows that they read."""
    site = requests.site
    parts = [requests.inbox.part(rank) for rank in site.peers.others if requests.inbox.sizes[rank]]
    sources = [
        (tensor.data_ptr(), tensor.cpu().numpy().reshape(-1).view(np.int32))
        for tensor in (*parts, requests.routed.words)
    ]
    edges = site.wiring.lookup_edges
    places = np.stack([jobs[name] for name in ("ids", "count", "first_row")], axis=1).tolist()
    for table, store in site.cached.items():
        rows = [
            words[(address - start) // 4 :][:count] + np.int64(first_row)
            for address, count, first_row in places[edges[table] : edges[table + 1]]
            for start, words in sources
            if count and 0 <= address - start < words.nbytes
        ]
        if rows:
            yield table, store, jobs[edges[table] : edges[table + 1]], np.concatenate(rows)
