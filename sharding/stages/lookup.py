"""Stage two: read this rank's shards, for the other ranks' requests and for its own batch."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sharding.base.torch_compat import profiled
from sharding.comm.transport import CommBuffer
from sharding.kernels.routing import Batch, Matrices
from sharding.stages.input_dist import Requests, route_alone
from sharding.stages.state import CollectionState
from sharding.tables.store import Store


class Results(NamedTuple):
    """What `lookup` gives `output_dist`.

    Attributes:
        outputs: One matrix if pooled, else one a lookup. This rank's own share is in them.
        send_buffer: The answers to the other ranks' requests.
    """

    requests: Requests
    outputs: Matrices
    send_buffer: CommBuffer


def lookup(state: CollectionState, requests: Requests) -> Results:
    """Answer every request. What this rank asked of itself goes straight to its output."""
    _check_origin(state, requests)
    if torch.is_grad_enabled() and not requests.mode.with_gradients:
        raise RuntimeError(
            f"input_dist of {state.name} ran with gradients off but lookup with gradients on, so "
            f"its tables would not train; run all stages in one mode"
        )
    backend, call = state.backend, requests.call
    with profiled("shardwise.lookup"), state.context.fatal(f"lookup of {state.name}"):
        if state.dynamic:
            state.dynamic.resolve(call, admits=requests.mode.admits and torch.is_grad_enabled())
        outputs = backend.new_outputs(call)
        send_buffer = state.wire.new_buffer(call.served.result_bytes)
        jobs = backend.build_lookup_jobs(call, state.tables(), outputs, send_buffer)
        for table, store, rows in _indirect_rows(requests, jobs):
            slots = store.resolve(state.weights[table], rows, call if call.trained[table] else None)
            backend.use_slots(jobs, table, slots)
        backend.gather(jobs)
        for store in state.indirect.values():
            store.release()
    return Results(requests, outputs, send_buffer)


def prefetch(state: CollectionState, requests: Requests) -> None:
    """Have the stores prefetch the rows that `lookup` will read for these requests."""
    _check_origin(state, requests)
    # The jobs are never run, so they may write nowhere.
    outputs = Matrices((), np.zeros((2, len(state.lookups)), dtype=np.int64))
    send_buffer = CommBuffer.private(state.context.buffers, [0] * state.context.world_size)
    jobs = state.backend.build_lookup_jobs(requests.call, state.tables(), outputs, send_buffer)
    with state.context.fatal(f"prefetching for {state.name}"):
        for table, store, rows in _indirect_rows(requests, jobs):
            store.prefetch(state.weights[table], rows)


def look_up_alone(state: CollectionState, batch: Batch) -> Sequence[Tensor]:
    """Return the finished outputs where one rank holds everything, and nothing is exchanged."""
    backend, call = state.backend, route_alone(state, batch)
    if state.dynamic:
        state.dynamic.resolve(call, admits=False)
    outputs = backend.new_outputs(call)
    backend.gather(backend.build_lookup_jobs(call, state.tables(), outputs, None))
    backend.divide_means(call, outputs.tensors[0])
    return outputs.tensors


def _check_origin(state: CollectionState, requests: Requests) -> None:
    if isinstance(requests, Requests):
        requests.state.refuse_if_resharded()
    if not isinstance(requests, Requests) or requests.state is not state:
        raise TypeError(
            f"lookup of {state.name} takes the result of its own input_dist(...).wait()"
        )


def _indirect_rows(requests: Requests, jobs: Any) -> Iterator[tuple[int, Store, Any]]:
    """Yield each table that the jobs read through slots, with its store and the rows read."""
    if stores := requests.state.indirect:
        found = requests.state.backend.rows_read(requests.call, jobs, list(stores))
        for (table, store), rows in zip(stores.items(), found, strict=True):
            if rows is not None:
                yield table, store, rows
