"""An `input_dist` that starts before the model asks for it, on a guess at the features."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from sharding.errors import ExchangeError, InputError
from sharding.stages.agreement import Mode, refuse_unsupported
from sharding.stages.exchange import Pending
from sharding.stages.input_dist import Requests, send_sizes
from sharding.stages.lookup import Results, lookup, prefetch
from sharding.stages.site import Site
from sharding.torch_private import profiled


class EarlyCall:
    """Is used only if the guess proves right on every rank. Every rank calls the same methods."""

    def __init__(self, site: Site, features: Any) -> None:
        self._site, self._features = site, features
        self._sizes: Pending[Pending[Requests]] | None = send_sizes(site, features)
        self._ids: Pending[Requests] | None = None
        self._seen: tuple[list[str], list[Tensor]] | None = None
        with suppress(Exception):
            self._seen = list(features.keys()), [each.clone() for each in _tensors(features)]

    def send_ids(self) -> None:
        """Set the ids on their way, unless they are."""
        sizes, self._sizes = self._sizes, None
        try:
            self._ids = sizes.wait() if sizes else self._ids
        except ExchangeError:
            raise
        except (InputError, RuntimeError):
            # Every rank has this error now, and will again if the call is really made.
            return

    def wait(self) -> Requests | None:
        """Return the requests, or on every rank `None` if any rank's features were refused."""
        self.send_ids()
        return self._ids.wait() if self._ids else None

    def prefetch(self) -> None:
        """Start bringing the call's rows into any caches."""
        if self._site.cached and (requests := self.wait()):
            prefetch(self._site, requests)

    def look_up(self, site: Site, features: Any) -> Results | None:
        """Return what `lookup` gives for the real call, or on every rank `None`."""
        requests = self.wait()
        if requests is None or site is not self._site or not self._is_right(requests, features):
            vote(site, None)()
            return None
        is_unanimous = vote(site, requests.number)
        results = lookup(site, requests)
        return results if is_unanimous() else None

    def _is_right(self, requests: Requests, features: Any) -> bool:
        if features is not self._features or self._seen is None:
            return False
        try:
            mode, tensors = Mode.now(self._site), _tensors(features)
            refuse_unsupported(self._site, mode)
            self._site.addresses()
            return (
                (mode.with_gradients, mode.digest)
                == (requests.mode.with_gradients, requests.mode.digest)
                and (features.keys(), len(tensors)) == (self._seen[0], len(self._seen[1]))
                and not any(each.requires_grad for each in (*tensors, *self._seen[1]))
                and all(map(torch.equal, tensors, self._seen[1]))
            )
        except Exception:
            # The real call raises it again, on every rank.
            return False


def vote(site: Site, number: int | None) -> Callable[[], bool]:
    """Name the early call that this rank can use; return what tells if all agree. Collective."""
    peers, own = site.peers, -1 if number is None else number
    with profiled("shardwise.ids"):
        sent = torch.full((peers.world_size - 1,), own, device=peers.device)
        votes, what = torch.empty_like(sent), f"input_dist of {site.name}"
        sizes = [8 * (rank != peers.rank) for rank in range(peers.world_size)]
        wait = peers.votes.start(sent, sizes, votes, sizes, what)

    def count() -> bool:
        with profiled("shardwise.ids"):
            wait()
        return all(other == own for other in votes.tolist())

    return count


def _tensors(features: Any) -> list[Tensor]:
    parts = (features.values(), features.lengths(), features.weights_or_none())
    return [each for each in parts if each is not None]
