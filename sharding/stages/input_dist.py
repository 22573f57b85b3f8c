"""Stage one: check the ids, and send each to the ranks whose rows hold it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from sharding.comm.transport import Awaitable, CommBuffer, as_bytes
from sharding.errors import InputError
from sharding.kernels.backend import Call
from sharding.kernels.jobs import Flags, Ints
from sharding.kernels.memory import upload
from sharding.kernels.routing import MAX_IDS, Batch
from sharding.modules.inputs import check_ids, count_ids, view_batch
from sharding.stages.agreement import Mode, refuse_unsupported, shared_error
from sharding.stages.ledger import ledger_of
from sharding.stages.site import Site
from sharding.torch_private import profiled

# The header of the sizes exchange. The ranks must agree on all fields from _COLLECTION on.
_FAILED, _CLOSED_CALLS, _COLLECTION, _CALL, _MODE = range(5)
_HEADER_WORDS = 5


class Requests(NamedTuple):
    """What `input_dist` gives `lookup`: this rank's routed batch, and the other ranks' requests."""

    site: Site
    number: int
    mode: Mode
    call: Call


def input_dist(site: Site, features: Any) -> Awaitable[Requests]:
    """Start a call. A bad input on any rank raises on all of them, from `wait()`. Collective."""
    sizes = send_sizes(site, features)
    return Awaitable(lambda: sizes.wait().wait())


def send_sizes(site: Site, features: Any) -> Awaitable[Awaitable[Requests]]:
    """Do `input_dist` in two waits: the first is for the sizes, and sets the ids on their way."""
    peers, transport = site.peers, site.peers.ids
    with profiled("shardwise.route"):
        mode, what = Mode.now(site), f"input_dist of {site.name}"
        # An error is taken out to be raised, or its traceback would keep this call's lease alive.
        errors: list[Exception] = []
        call: Call | None
        try:
            call, send_buffer = _prepare(site, features, mode)
        except Exception as error:
            call = send_buffer = None
            errors.append(error)

    with profiled("shardwise.ids"):
        number, reported, closed = ledger_of(peers).begin_call()
        lease = transport.offer(send_buffer, number)
        header = [int(call is None), closed, site.number, number, mode.digest]
        wait = _exchange_sizes(site, call, [*header, *lease.header], what)

    def send_ids() -> Awaitable[Requests]:
        with profiled("shardwise.ids"):
            messages = wait()
            headers = messages[:, :_HEADER_WORDS].tolist()
            if call and call.is_refused:
                errors.append(_input_error(site, call.batch))
            if (
                call is None
                or errors
                or any(h[_FAILED] or h[_COLLECTION:] != header[_COLLECTION:] for h in headers)
            ):
                raise shared_error(site, mode, errors.pop() if errors else None)
            requests = send_buffer or _pack_requests(site, call)
            words, in_bytes = messages[:, _HEADER_WORDS:], call.served.request_bytes
            wait_for_ids = transport.fetch(lease, requests, words, in_bytes, what)
            ledger_of(peers).forget(
                reported, [closed, *(other[_CLOSED_CALLS] for other in headers)]
            )

        def finish() -> Requests:
            with profiled("shardwise.ids"):
                call.requests = wait_for_ids()
            return Requests(site, number, mode, call)

        return Awaitable(finish)

    return Awaitable(send_ids)


def route_alone(site: Site, batch: Batch) -> Call:
    """Return the routed batch where one rank holds everything and nothing trains, or raise."""
    call = _route(site, batch, np.zeros(len(site.configs), bool))
    if site.backend.counts_on_device:
        _exchange_sizes(site, call, [0], f"input_dist of {site.name}")()
    if call.is_refused:
        raise _input_error(site, batch)
    return call


def _exchange_sizes(
    site: Site, call: Call | None, header: list[int], what: str
) -> Callable[[], Ints]:
    """Send each rank the header and its tiles' counts; return what waits for their headers."""
    peers, backend = site.peers, site.backend
    # Messages are as long as any collection's, so that ranks calling different ones can be told.
    words = [len(header) + 2 * tiles for tiles in peers.max_tiles]
    own_words, words[peers.rank] = words[peers.rank], 0

    def no_headers() -> Ints:
        return np.empty((0, len(header)), np.int64)

    if call and site.deferred_errors and site.deferred_errors.takes(call):
        return no_headers
    if peers.world_size == 1 and not backend.counts_on_device:
        return no_headers
    size = 8 * own_words * (peers.world_size - 1)
    send_buffer = recv_buffer = torch.empty(size, dtype=torch.uint8, device=peers.device)
    if peers.world_size > 1:
        send_buffer = (
            backend.write_sizes(call, header, words) if call else _refusal(site, header, words)
        )
    in_bytes = [8 * own_words * (rank != peers.rank) for rank in range(peers.world_size)]
    wait = peers.sizes.all_to_all(
        send_buffer, [8 * count for count in words], recv_buffer, in_bytes, what
    )

    def read() -> Callable[[], Ints]:
        wait()
        if call is None:
            return no_headers
        return backend.read_sizes(
            call, recv_buffer, len(header), partial(peers.download, what=what)
        )

    # Where only a stream waits, the copy to the host is queued now, ahead of any later work.
    return read() if peers.sizes.is_stream_ordered else lambda: read()()


def _refusal(site: Site, header: list[int], words: list[int]) -> torch.Tensor:
    """Return the sizes of a rank whose batch could not be routed."""
    parts = [np.pad(header, (0, count - len(header))) for count in words if count]
    return as_bytes(upload(np.concatenate(parts), site.peers.device))


def _prepare(site: Site, features: Any, mode: Mode) -> tuple[Call, CommBuffer | None]:
    """Do all of the stage that needs no other rank, and so all that can fail on this one alone."""
    refuse_unsupported(site, mode)
    site.tables()
    device = site.peers.device
    batch = view_batch(features, site.lookups, device, pooled=site.pooled, weighted=site.weighted)
    if batch.weights is not None and batch.weights.requires_grad and mode.with_gradients:
        # A weight's gradient needs its id's row, so this rank fetches rows and pools them itself.
        batch.pooled = False
    if site.deferred_errors:
        site.deferred_errors.begin(batch, features)
    call = _route(site, batch, mode.trained)
    return call, None if site.backend.counts_on_device else _pack_requests(site, call)


def _route(site: Site, batch: Batch, trained: Flags) -> Call:
    if not site.backend.counts_on_device or len(batch.values) * site.most_readers > MAX_IDS:
        count_ids(batch)
    if (call := site.backend.route(batch, trained)) is None:
        raise _input_error(site, batch)
    return call


def _pack_requests(site: Site, call: Call) -> CommBuffer:
    send_buffer = site.peers.ids.new_buffer(call.asked.request_bytes)
    if site.peers.world_size > 1:
        site.backend.pack_requests(call, send_buffer)
    return send_buffer


def _input_error(site: Site, batch: Batch) -> InputError:
    """Return what is wrong with a batch that the kernels refused."""
    try:
        count_ids(batch)
        check_ids(batch, site.configs, site.lookups)
    except InputError as error:
        return error.with_traceback(None)
    return InputError("the input changed while it was being read")
