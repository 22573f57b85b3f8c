"""An `input_dist` that starts before the model asks for it, on a guess at the features."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sharding.base.errors import ExchangeError, InputError
from sharding.base.torch_compat import profiled
from sharding.comm.transport import STAGE_RULE, Awaitable
from sharding.parallel.read_ahead import Snapshot
from sharding.stages.backward import backward_coordinator
from sharding.stages.error_sync import Mode, refuse_unsupported
from sharding.stages.input_dist import Requests, send_sizes
from sharding.stages.lookup import Results, lookup, prefetch
from sharding.stages.state import CollectionState
from sharding.stages.variable_batch import is_variable, strides_of


class PrefetchedInput:
    """Is used only if the guess proves right on every rank. Every rank calls the same methods."""

    def __init__(self, state: CollectionState, features: Any) -> None:
        self._state, self._features = state, features
        self._sizes: Awaitable[Awaitable[Requests]] | None = send_sizes(state, features)
        self._ids: Awaitable[Requests] | None = None
        self._seen: tuple[object, Snapshot] | None = None
        with suppress(Exception):
            if not any(each.requires_grad for each in _tensors(features)):
                self._seen = _layout(features), Snapshot(_tensors(features))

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
        """Have the stores prefetch the call's rows."""
        if self._state.indirect and (requests := self.wait()):
            prefetch(self._state, requests)

    def look_up(self, state: CollectionState, features: Any) -> Results | None:
        """Return what `lookup` gives for the real call, or on every rank `None`."""
        requests = self.wait()
        if requests is None or state is not self._state or not self._is_right(requests, features):
            vote(state, None)()
            return None
        is_unanimous = vote(state, requests.number)
        if state.dynamic and requests.mode.admits:
            # A lookup that changes a table cannot be made on a guess, or on an old report of which
            # calls still await their update.
            if not is_unanimous():
                return None
            if (coordinator := backward_coordinator(state.context)).has_left_out_calls:
                coordinator.forget_closed(
                    partial(state.context.gather, what=f"lookup of {state.name}")
                )
        results = lookup(state, requests)
        return results if is_unanimous() else None

    def _is_right(self, requests: Requests, features: Any) -> bool:
        if features is not self._features or self._seen is None:
            return False
        try:
            mode, tensors = Mode.now(self._state, features), _tensors(features)
            refuse_unsupported(self._state, mode)
            self._state.tables()
            return (
                (mode.with_gradients, mode.digest)
                == (requests.mode.with_gradients, requests.mode.digest)
                and _layout(features) == self._seen[0]
                and not any(each.requires_grad for each in tensors)
                and self._seen[1].matches(tensors)
            )
        except Exception:
            # The real call raises it again, on every rank.
            return False


def vote(state: CollectionState, number: int | None) -> Callable[[], bool]:
    """Name the call that this rank has prefetched; return what tells if all agree. Collective."""
    context, own = state.context, -1 if number is None else number
    with profiled("shardwise.ids"):
        own_passes = backward_coordinator(context).passes
        sent = torch.from_numpy(np.tile([own, own_passes], (len(context.others), 1)))
        votes, what = torch.empty_like(sent), f"input_dist of {state.name}"
        sizes = [16 * (rank != context.rank) for rank in range(context.world_size)]
        wait = context.votes.all_to_all(sent, sizes, votes, sizes, what)

    def count() -> bool:
        with profiled("shardwise.ids"):
            wait()
        # On a GPU the host of a rank that ran backward alone does not wait in the exchange.
        if any(passes != own_passes for passes in votes[:, 1].tolist()):
            context.abort()
            raise ExchangeError(f"{what} failed: not every rank has called backward. {STAGE_RULE}")
        return all(other == own for other in votes[:, 0].tolist())

    return cache(count)


def _layout(features: Any) -> object:
    """Return a copy of what an input holds beside its tensors."""
    if not is_variable(features):
        return list(features.keys()), features.stride()
    inverse = features.inverse_indices_or_none()
    return list(features.keys()), strides_of(features), inverse and list(inverse[0])


def _tensors(features: Any) -> list[Tensor]:
    inverse = features.inverse_indices_or_none() if is_variable(features) else None
    lengths = features.lengths_or_none()
    sizes = features.offsets() if lengths is None else lengths
    parts = (features.values(), sizes, features.weights_or_none(), inverse and inverse[1])
    return [each for each in parts if each is not None]
