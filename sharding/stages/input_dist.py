"""Stage one: check the ids, and send each to the ranks whose rows hold it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sharding.errors import InputError
from sharding.kernels.jobs import JOB, Flags, Ints, Jobs, Records
from sharding.kernels.routing import Batch, Routed
from sharding.modules.inputs import check_ids, read_batch
from sharding.stages import schedule
from sharding.stages.agreement import Mode, refuse_unsupported, shared_error
from sharding.stages.exchange import Pending
from sharding.stages.means import mean_divisors
from sharding.stages.post import Box
from sharding.stages.site import Site
from sharding.torch_private import profiled

# The header of the sizes exchange. The ranks must agree on all fields from _COLLECTION on.
_FAILED, _CLOSED_CALLS, _COLLECTION, _CALL, _MODE = range(5)
_HEADER_WORDS = 5


class Traffic(NamedTuple):
    """A `schedule.TRAFFIC` record for each of some tiles, and each rank's bytes of each box."""

    tiles: Records
    request_bytes: list[int]
    result_bytes: list[int]
    gradient_bytes: list[int]
    raw_result_bytes: list[int]


class Requests(NamedTuple):
    """What `input_dist` gives `lookup`: this rank's routed batch, and the other ranks' requests.

    Attributes:
        divisors: What each of the site's mean runs is divided by.
        inbox: The requests that `served` describes.
    """

    site: Site
    number: int
    mode: Mode
    batch: Batch
    routed: Routed
    divisors: list[Tensor]
    asked: Traffic
    served: Traffic
    inbox: Box


class _Prepared(NamedTuple):
    batch: Batch
    routed: Routed
    divisors: list[Tensor]
    asked: Traffic
    outbox: Box


def input_dist(site: Site, features: Any) -> Pending[Requests]:
    """Start a call. A bad input on any rank raises on all of them, from `wait()`. Collective."""
    sizes = send_sizes(site, features)
    return Pending(lambda: sizes.wait().wait())


def send_sizes(site: Site, features: Any) -> Pending[Pending[Requests]]:
    """Do `input_dist` in two waits: the first is for the sizes, and sets the ids on their way."""
    peers, wiring, post = site.peers, site.wiring, site.peers.id_post
    with profiled("shardwise.route"):
        mode, what = Mode.now(site), f"input_dist of {site.name}"
        # An error is taken out to be raised, or its traceback would keep this call's loan alive.
        errors: list[Exception] = []
        try:
            prepared = _prepare(site, features, mode)
        except Exception as error:
            prepared = None
            errors.append(error)

    with profiled("shardwise.ids"):
        number, reported, closed = peers.ledger.begin_call()
        loan = post.lend(prepared.outbox if prepared else post.pack([0] * peers.world_size), number)
        header = [int(prepared is None), closed, site.number, number, mode.digest]
        counts = prepared.asked.tiles if prepared else np.zeros(0, schedule.TRAFFIC)
        wait = _exchange_sizes(site, [*header, *loan.note], counts, what)

    def send_ids() -> Pending[Requests]:
        with profiled("shardwise.ids"):
            messages = wait()
            headers, notes_end = messages[:, :_HEADER_WORDS].tolist(), len(header) + post.note_words
            if prepared is None or any(
                other[_FAILED] or other[_COLLECTION:] != header[_COLLECTION:] for other in headers
            ):
                raise shared_error(site, mode, errors.pop() if errors else None)
            tiles = np.zeros(len(wiring.served), schedule.TRAFFIC)
            schedule.read_sizes(wiring.served, tiles, messages, notes_end)
            served = _laid_out(site, wiring.served, tiles, mode)
            notes = messages[:, _HEADER_WORDS:notes_end]
            wait_for_ids = post.fetch(loan, notes, served.request_bytes, what)
            peers.ledger.forget(reported, [closed, *(other[_CLOSED_CALLS] for other in headers)])
        batch, routed, divisors, asked, _ = prepared

        def finish() -> Requests:
            with profiled("shardwise.ids"):
                inbox = wait_for_ids()
            return Requests(site, number, mode, batch, routed, divisors, asked, served, inbox)

        return Pending(finish)

    return Pending(send_ids)


def _exchange_sizes(
    site: Site, header: list[int], counts: Records, what: str
) -> Callable[[], Ints]:
    """Send each rank the header and its tiles' counts; return what waits for theirs, one a row."""
    peers = site.peers
    # Messages are as long as any collection's, so that ranks calling different ones can be told.
    words = [len(header) + 2 * tiles for tiles in peers.most_tiles]
    own_words, words[peers.rank] = words[peers.rank], 0
    if peers.world_size == 1:
        return lambda: np.empty((0, own_words), dtype=np.int64)
    message = np.zeros(sum(words), dtype=np.int64)
    schedule.write_sizes(site.wiring.asked, counts, np.array(header), np.array(words), message)
    outbox = torch.from_numpy(message.view(np.uint8))
    messages = np.empty((peers.world_size - 1, own_words), dtype=np.int64)
    inbox = torch.from_numpy(messages.reshape(-1).view(np.uint8))
    if not peers.is_on_cpu:
        outbox, inbox = outbox.to(peers.device), torch.empty_like(inbox, device=peers.device)
    in_bytes = [8 * own_words * (rank != peers.rank) for rank in range(peers.world_size)]
    wait = peers.ids.start(outbox, [8 * count for count in words], inbox, in_bytes, what)

    def finish() -> Ints:
        wait()
        return (
            messages
            if peers.is_on_cpu
            else inbox.cpu().numpy().view(np.int64).reshape(-1, own_words)
        )

    return finish


def _prepare(site: Site, features: Any, mode: Mode) -> _Prepared:
    """Do all of the stage that needs no other rank, and so all that can fail on this one alone."""
    refuse_unsupported(site, mode)
    site.addresses()
    wiring, device = site.wiring, site.peers.device
    batch = read_batch(features, site.lookups, device, pooled=site.pooled, weighted=site.weighted)
    routable = batch
    if batch.weights is not None and batch.weights.requires_grad and mode.with_gradients:
        # A weight's gradient needs its id's row, so this rank fetches rows and pools them itself.
        batch = replace(batch, pooled=False)
        routable = replace(batch, weights=None)
    pools, wanted = wiring.band_pools & batch.pooled, wiring.band_is_asked
    if wiring.has_replicas:
        # A replica is sent ids only so that it can apply their gradients.
        wanted = wanted & (~wiring.band_is_replicated | mode.trained[wiring.band_table])
    routed = route_or_raise(site, routable, wanted & ~pools)

    tiles = np.zeros(len(wiring.asked), schedule.TRAFFIC)
    schedule.count_requests(wiring.asked, tiles, routed.summary, pools)
    asked = _laid_out(site, wiring.asked, tiles, mode)
    outbox = site.peers.id_post.pack(asked.request_bytes)
    jobs = np.zeros(3 * len(tiles), JOB)
    schedule.request_jobs(jobs, wiring.asked, tiles, routed.summary, outbox.places)
    site.kernels.read(Jobs(jobs, (routed.words, outbox.tensors[0])))
    return _Prepared(batch, routed, mean_divisors(site, batch), asked, outbox)


def route_or_raise(site: Site, batch: Batch, deduplicated: Flags) -> Routed:
    """Return the batch sorted into cells, or raise for its first id that is out of range."""
    routed = site.kernels.route(site.wiring.bands, batch, deduplicated, site.peers.buffers)
    if routed is None:
        check_ids(batch, site.configs, site.lookups)
        raise InputError("the input changed while it was being read")
    return routed


def _laid_out(site: Site, tiles: Records, counts: Records, mode: Mode) -> Traffic:
    rank_bytes = np.zeros((4, site.peers.world_size), dtype=np.int64)
    schedule.lay_out(tiles, counts, mode.trained, site.weighted, rank_bytes)
    return Traffic(counts, *rank_bytes.tolist())
