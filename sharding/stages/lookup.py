"""Stage two: read this rank's stores, for the other ranks' requests and for its own batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sharding.kernels.jobs import JOB, Flags, Ints, Jobs, Records
from sharding.kernels.routing import Batch, Routed
from sharding.stages import schedule
from sharding.stages.caching import cached_rows, point_at_slots
from sharding.stages.input_dist import Requests, route_or_raise
from sharding.stages.means import divide_means, mean_divisors
from sharding.stages.narrowing import pack_values
from sharding.stages.post import Box
from sharding.stages.site import Site
from sharding.torch_private import profiled

# Past this many runs of columns, one call that zeroes everything is quicker.
_MOST_ZEROED_RUNS = 16


class Results(NamedTuple):
    """What `lookup` gives `output_dist`.

    Attributes:
        outputs: One matrix if pooled, else one a lookup. This rank's own share is in them.
        adds: Whether each lookup's output started at zero, for each share to be added to.
        outbox: The answers to the other ranks' requests.
    """

    requests: Requests
    outputs: list[Tensor]
    matrices: Ints
    adds: Flags
    outbox: Box


def lookup(site: Site, requests: Requests) -> Results:
    """Answer every request. What this rank asked of itself goes straight to its output."""
    _check_origin(site, requests)
    if torch.is_grad_enabled() and not requests.mode.with_gradients:
        raise RuntimeError(
            f"input_dist of {site.name} ran with gradients off but lookup with gradients on, so "
            f"its tables would not train; run all stages in one mode"
        )
    with profiled("shardwise.lookup"):
        batch, routed = requests.batch, requests.routed
        outputs, adds = _take_outputs(site, batch, routed)
        matrices = locate(site, outputs, pooled=batch.pooled)
        outbox = pack_values(site, requests.served.result_bytes)
        jobs = _list_jobs(requests, matrices, adds, outbox.places)
        tables: Sequence[Tensor] = site.weights
        if site.cached:
            whole = (weight for n, weight in enumerate(tables) if n not in site.cached)
            tables = [*whole, *point_at_slots(requests, jobs)]
        boxes = (*requests.inbox.tensors, outbox.tensors[0])
        site.kernels.read(Jobs(jobs, (*tables, *boxes, routed.words, *outputs)))
        for store in site.cached.values():
            store._cache.end_lookup()
    return Results(requests, outputs, matrices, adds, outbox)


def prefetch(site: Site, requests: Requests) -> None:
    """Start bringing into the caches the rows that `lookup` will read for these requests."""
    _check_origin(site, requests)
    nowhere = np.zeros((2, len(site.lookups)), dtype=np.int64)
    no_outbox = np.zeros(site.peers.world_size, dtype=np.int64)
    jobs = _list_jobs(requests, nowhere, np.zeros(len(site.lookups), bool), no_outbox)
    for _, store, _, rows in cached_rows(requests, jobs):
        store._prefetch(rows)


def _check_origin(site: Site, requests: Requests) -> None:
    if isinstance(requests, Requests):
        requests.site.refuse_if_retired()
    if not isinstance(requests, Requests) or requests.site is not site:
        raise TypeError(f"lookup of {site.name} takes the result of its own input_dist(...).wait()")


def _list_jobs(requests: Requests, matrices: Ints, adds: Flags, outbox: Ints) -> Records:
    site, boxes = requests.site, (requests.inbox.places, outbox)
    wiring, tables = site.wiring, site.addresses()
    jobs = np.zeros(len(wiring.served) + len(wiring.local), JOB)
    schedule.answer_jobs(jobs, wiring.served, requests.served.tiles, tables, site.weighted, *boxes)
    schedule.own_jobs(jobs, wiring.local, requests.routed.summary, matrices, tables, adds)
    return jobs


def look_up_alone(site: Site, batch: Batch) -> list[Tensor]:
    """Return the finished outputs where one rank holds everything, and nothing is exchanged."""
    wiring = site.wiring
    routed = route_or_raise(site, batch, wiring.band_is_asked)
    outputs, adds = _take_outputs(site, batch, routed)
    jobs, matrices = np.zeros(len(wiring.local), JOB), locate(site, outputs, pooled=batch.pooled)
    schedule.own_jobs(jobs, wiring.local, routed.summary, matrices, site.addresses(), adds)
    site.kernels.read(Jobs(jobs, (*site.weights, routed.words, *outputs)))
    divide_means(site, outputs[0], mean_divisors(site, batch))
    return outputs


def _take_outputs(site: Site, batch: Batch, routed: Routed) -> tuple[list[Tensor], Flags]:
    """Return the outputs to fill, and whether each lookup's has been zeroed, to be added to."""
    dims, take = site.wiring.lookup_dims.tolist(), site.peers.buffers.take
    if batch.pooled:
        output = take((batch.size, sum(dims)), torch.float32)
        return [output], _zero_shared_bags(site, output, routed)
    shapes = zip(batch.lookup_ids.tolist(), dims, strict=True)
    return [take(shape, torch.float32) for shape in shapes], np.zeros(len(dims), bool)


def _zero_shared_bags(site: Site, output: Tensor, routed: Routed) -> Flags:
    """Zero the columns of each lookup whose bags do not all come from exactly one band."""
    wiring, (size, width), lookups = site.wiring, output.shape, len(site.lookups)
    if wiring.bands.cells == lookups and routed.cell_bags[-1] == lookups * size:
        return wiring.lookup_is_banded
    adds = wiring.lookup_is_banded | (np.diff(routed.cell_bags)[wiring.lookup_cell] < size)
    edges = np.flatnonzero(np.diff(adds, prepend=False, append=False))
    runs = np.append(wiring.lookup_columns, width)[edges].reshape(-1, 2).tolist()
    for start, stop in runs if len(runs) <= _MOST_ZEROED_RUNS else [(0, width)]:
        output[:, start:stop].zero_()
    return adds


def locate(site: Site, tensors: Sequence[Tensor], *, pooled: bool) -> Ints:
    """Return each lookup's address and row stride, in one pooled matrix or in one of its own."""
    if not pooled:
        return np.array([[t.data_ptr() for t in tensors], [4 * t.stride(0) for t in tensors]])
    matrices = np.empty((2, len(site.lookups)), dtype=np.int64)
    matrices[0] = 4 * site.wiring.lookup_columns + tensors[0].data_ptr()
    matrices[1] = 4 * tensors[0].stride(0)
    return matrices
