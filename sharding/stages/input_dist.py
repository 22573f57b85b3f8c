"""Stage one: check the ids, and send each to the ranks whose rows hold it."""

from collections.abc import Callable
from functools import partial
from operator import add
from typing import Any, NamedTuple

import numpy as np
import torch

from sharding.base.errors import InputError
from sharding.base.torch_compat import profiled
from sharding.comm.transport import Awaitable, CommBuffer, as_bytes
from sharding.kernels.backend import Call
from sharding.kernels.jobs import Flags, Ints
from sharding.kernels.memory import upload
from sharding.kernels.routing import MAX_IDS, Batch
from sharding.stages.backward import backward_coordinator
from sharding.stages.error_sync import Mode, refuse_unsupported, shared_error
from sharding.stages.inputs import check_ids, count_ids, view_batch
from sharding.stages.state import CollectionState

# The header of the sizes exchange. The ranks must agree on all fields from _COLLECTION on.
_FAILED, _CLOSED_CALLS, _COLLECTION, _CALL, _MODE = range(5)
_HEADER_WORDS = 5


class Requests(NamedTuple):
    """What `input_dist` gives `lookup`: this rank's routed batch, and the other ranks' requests."""

    state: CollectionState
    number: int
    mode: Mode
    call: Call

    @property
    def batch(self) -> Batch:
        """This rank's input. The call's own has numbers in place of dynamic tables' ids."""
        return (self.call.dynamic or self.call).batch


def input_dist(state: CollectionState, features: Any) -> Awaitable[Requests]:
    """Start a call. A bad input on any rank raises on all of them, from `wait()`. Collective."""
    sizes = send_sizes(state, features)
    return Awaitable(lambda: sizes.wait().wait())


def send_sizes(state: CollectionState, features: Any) -> Awaitable[Awaitable[Requests]]:
    """Do `input_dist` in two waits: the first is for the sizes, and sets the ids on their way."""
    context, transport = state.context, state.ids
    with profiled("shardwise.route"):
        mode, what = Mode.now(state, features), f"input_dist of {state.name}"
        # An error is taken out to be raised, or its traceback would keep this call's lease alive.
        errors: list[Exception] = []
        call: Call | None
        try:
            call, send_buffer = _prepare(state, features, mode)
        except Exception as error:
            call = send_buffer = None
            errors.append(error)

    with profiled("shardwise.ids"):
        coordinator = backward_coordinator(context)
        number, reported, closed = coordinator.begin_call()
        lease = transport.offer(send_buffer, number)
        # A pass that raised may have begun its exchange on only some ranks.
        place = coordinator.passes % 2**20 << 42 | number
        header = [int(call is None), closed, state.number, place, mode.digest]
        padding = [0] * (context.lease_words - len(lease.header))
        wait = _exchange_sizes(state, call, [*header, *lease.header, *padding], what)

    def send_ids() -> Awaitable[Requests]:
        with profiled("shardwise.ids"):
            messages = wait()
            headers = messages[:, :_HEADER_WORDS].tolist()
            if call and call.is_refused:
                errors.append(_input_error(state, call.batch))
            if (
                call is None
                or errors
                or any(h[_FAILED] or h[_COLLECTION:] != header[_COLLECTION:] for h in headers)
            ):
                transport.withdraw(lease)
                raise shared_error(
                    state, mode, errors.pop() if errors else None, coordinator.passes
                )
            words, in_bytes = messages[:, _HEADER_WORDS:], call.served.request_bytes
            if state.dynamic:
                in_bytes = list(map(add, in_bytes, state.dynamic.received_bytes(call.dynamic)))
            with context.fatal(what):
                requests = send_buffer or _pack_requests(state, call)
                wait_for_ids = transport.fetch(lease, requests, words, in_bytes, what)
            coordinator.forget(reported, [closed, *(other[_CLOSED_CALLS] for other in headers)])

        def finish() -> Requests:
            with profiled("shardwise.ids"), context.fatal(what):
                call.requests = wait_for_ids()
            return Requests(state, number, mode, call)

        return Awaitable(finish)

    return Awaitable(send_ids)


def route_alone(state: CollectionState, batch: Batch) -> Call:
    """Return the routed batch where one rank holds everything and nothing trains, or raise."""
    call = _route(state, batch, np.zeros(len(state.configs), bool))
    if state.backend.counts_on_device:
        _exchange_sizes(state, call, [0], f"input_dist of {state.name}")()
    if call.is_refused:
        raise _input_error(state, batch)
    return call


def _exchange_sizes(
    state: CollectionState, call: Call | None, header: list[int], what: str
) -> Callable[[], Ints]:
    """Send each rank the header and its tiles' counts; return what waits for their headers."""
    context, backend = state.context, state.backend
    download = partial(context.download, what=what)

    def no_headers() -> Ints:
        return np.empty((0, len(header)), np.int64)

    if context.world_size == 1:
        if not call or not backend.counts_on_device:
            return no_headers
        if state.deferred_errors and state.deferred_errors.takes(call):
            return no_headers
        return backend.read_sizes(call, None, len(header), download)

    # Messages are as long as any collection's, so that ranks calling different ones can be told.
    words = [len(header) + 2 * tiles for tiles in context.max_tiles]
    own_words, words[context.rank] = words[context.rank], 0
    sent = backend.write_sizes(call, header, words) if call else _refusal(state, header, words)
    if call and state.dynamic:
        state.dynamic.write_counts(call.dynamic, sent, words)
    recv_bytes = [8 * own_words * (rank != context.rank) for rank in range(context.world_size)]
    received = torch.empty(sum(recv_bytes), dtype=torch.uint8, device=context.device)
    wait = context.sizes.all_to_all(sent, [8 * n for n in words], received, recv_bytes, what)

    def read() -> Callable[[], Ints]:
        wait()
        if not call:
            return no_headers
        read_headers = backend.read_sizes(call, received, len(header), download)
        if (dynamic := state.dynamic) is None:
            return read_headers
        messages = download(received)

        def read_with_counts() -> Ints:
            dynamic.read_counts(call.dynamic, messages())
            return read_headers()

        return read_with_counts

    # Where only a stream waits, the copy to the host is queued now, ahead of any later work.
    return read() if context.sizes.is_stream_ordered else lambda: read()()


def _refusal(state: CollectionState, header: list[int], words: list[int]) -> torch.Tensor:
    """Return the sizes of a rank whose batch could not be routed."""
    parts = [np.pad(header, (0, count - len(header))) for count in words if count]
    return as_bytes(upload(np.concatenate(parts), state.context.device))


def _prepare(state: CollectionState, features: Any, mode: Mode) -> tuple[Call, CommBuffer | None]:
    """Do all of the stage that needs no other rank, and so all that can fail on this one alone."""
    refuse_unsupported(state, mode)
    state.tables()
    device = state.context.device
    batch = view_batch(
        features, state.lookups, device, pooled=state.pooled, weighted=state.weighted
    )
    if batch.weights is not None and batch.weights.requires_grad and mode.with_gradients:
        # A weight's gradient needs its id's row, so this rank fetches rows and pools them itself.
        batch.pooled = False
    if state.deferred_errors:
        state.deferred_errors.begin(batch, features)
    call = _route(state, batch, mode.trained)
    return call, None if state.backend.counts_on_device else _pack_requests(state, call)


def _route(state: CollectionState, batch: Batch, trained: Flags) -> Call:
    is_huge = len(batch.values) * state.max_readers > MAX_IDS
    if not state.backend.counts_on_device or state.dynamic or is_huge:
        count_ids(batch)
    numbered, dynamic = state.dynamic.number(batch, trained) if state.dynamic else (batch, None)
    if (call := state.backend.route(numbered, trained)) is None:
        raise _input_error(state, batch)
    call.dynamic = dynamic
    return call


def _pack_requests(state: CollectionState, call: Call) -> CommBuffer:
    sizes = call.asked.request_bytes
    if state.dynamic:
        sizes = list(map(add, sizes, call.dynamic.sent_bytes))
    send_buffer = state.ids.new_buffer(sizes)
    if state.context.world_size > 1:
        state.backend.pack_requests(call, send_buffer)
        if state.dynamic:
            state.dynamic.pack(call, send_buffer)
    return send_buffer


def _input_error(state: CollectionState, batch: Batch) -> InputError:
    """Return what is wrong with a batch that the kernels refused."""
    try:
        count_ids(batch)
        check_ids(batch, state.configs, state.lookups)
    except InputError as error:
        return error.with_traceback(None)
    return InputError("the input changed while it was being read")
