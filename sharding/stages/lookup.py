"""Stage two: read this rank's stores, for the other ranks' requests and for its own batch."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sharding.comm.transport import CommBuffer
from sharding.kernels.routing import Batch, Matrices
from sharding.stages.input_dist import Requests, route_alone
from sharding.stages.narrowing import pack_values
from sharding.stages.site import Site
from sharding.stores.store import Store
from sharding.torch_private import profiled


class Results(NamedTuple):
    """What `lookup` gives `output_dist`.

    Attributes:
        outputs: One matrix if pooled, else one a lookup. This rank's own share is in them.
        send_buffer: The answers to the other ranks' requests.
    """

    requests: Requests
    outputs: Matrices
    send_buffer: CommBuffer


def lookup(site: Site, requests: Requests) -> Results:
    """Answer every request. What this rank asked of itself goes straight to its output."""
    _check_origin(site, requests)
    if torch.is_grad_enabled() and not requests.mode.with_gradients:
        raise RuntimeError(
            f"input_dist of {site.name} ran with gradients off but lookup with gradients on, so "
            f"its tables would not train; run all stages in one mode"
        )
    backend, call = site.backend, requests.call
    with profiled("shardwise.lookup"):
        outputs, send_buffer = (
            backend.new_outputs(call),
            pack_values(site, call.served.result_bytes),
        )
        jobs = backend.build_lookup_jobs(call, site.tables(), outputs, send_buffer)
        for table, store, rows in _indirect_rows(requests, jobs):
            slots = store.resolve(site.weights[table], rows, call if call.trained[table] else None)
            backend.use_slots(jobs, table, slots)
        backend.gather(jobs)
        for store in site.indirect.values():
            store.release()
    return Results(requests, outputs, send_buffer)


def prefetch(site: Site, requests: Requests) -> None:
    """Have the stores prefetch the rows that `lookup` will read for these requests."""
    _check_origin(site, requests)
    # The jobs are never run, so they may write nowhere.
    outputs = Matrices((), np.zeros((2, len(site.lookups)), dtype=np.int64))
    send_buffer = CommBuffer.private(site.peers.buffers, [0] * site.peers.world_size)
    jobs = site.backend.build_lookup_jobs(requests.call, site.tables(), outputs, send_buffer)
    for table, store, rows in _indirect_rows(requests, jobs):
        store.prefetch(site.weights[table], rows)


def look_up_alone(site: Site, batch: Batch) -> Sequence[Tensor]:
    """Return the finished outputs where one rank holds everything, and nothing is exchanged."""
    backend, call = site.backend, route_alone(site, batch)
    outputs = backend.new_outputs(call)
    backend.gather(backend.build_lookup_jobs(call, site.tables(), outputs, None))
    backend.divide_means(call, outputs.tensors[0])
    return outputs.tensors


def _check_origin(site: Site, requests: Requests) -> None:
    if isinstance(requests, Requests):
        requests.site.refuse_if_retired()
    if not isinstance(requests, Requests) or requests.site is not site:
        raise TypeError(f"lookup of {site.name} takes the result of its own input_dist(...).wait()")


def _indirect_rows(requests: Requests, jobs: Any) -> Iterator[tuple[int, Store, Any]]:
    """Yield each table that the jobs read through slots, with its store and the rows read."""
    if stores := requests.site.indirect:
        found = requests.site.backend.rows_read(requests.call, jobs, list(stores))
        for (table, store), rows in zip(stores.items(), found, strict=True):
            if rows is not None:
                yield table, store, rows
