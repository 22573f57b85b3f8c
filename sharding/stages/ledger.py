"""The calls that still await gradients, and the end of a backward pass.

The gradient exchange cannot be an autograd node: an output that one rank leaves unused would
hang the others. Autograd only hands over each call's output gradients. When the pass ends, the
ranks agree on which calls any of them used, and all exchange for those, in one order.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from operator import and_
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from sharding.comm.context import ShardingContext
from sharding.stages.gradients import Contribution, deliver
from sharding.torch_private import (
    after_backward,
    backward_reaches,
    backward_retains_graph,
    profiled,
)

_USED, _OPEN = 1, 2
# The sizes exchange has one int64 to say which recorded calls a rank has finished with.
_REPORTED_CALLS = 62


class Adjoint(Protocol):
    """The backward half of one call."""

    number: int

    def exchange(
        self, gradients: Sequence[Tensor | None] | None, header: bytes
    ) -> tuple[Contribution, Callable[[], list[bytes]]]:
        """Send the gradients (zeros for `None`) and the header to every rank. Collective.

        Return too what reads the other ranks' headers.
        """


class _Ticket:
    """Lives exactly as long as a call's autograd node."""

    def __init__(self, ledger: "Ledger", number: int, flowing: Iterable[bool]) -> None:
        self.ledger, self.number, self.flowing = ledger, number, flowing


@dataclass(slots=True)
class _Call:
    adjoint: Adjoint
    ticket: "weakref.ref[_Ticket]"
    gradients: Sequence[Tensor | None] | None = None
    spent: bool = False

    @property
    def is_open(self) -> bool:
        """Whether a later backward pass on this rank could still reach the call."""
        return not self.spent and self.ticket() is not None


class Ledger:
    """The recorded calls of all collections on one set of ranks. Every rank holds the same ones.

    Args:
        spares_reads: Whether reading the other ranks' flags would make backward wait for a device.
            A rank that used every call then does without them, so no rank may drop a call when a
            pass ends: the next sizes exchange does that.

    Attributes:
        passes: The backward passes that have made exchanges.
    """

    def __init__(self, *, spares_reads: bool = False) -> None:
        self._spares_reads, self.passes = spares_reads, 0
        self._calls: dict[int, _Call] = {}
        self._begun = 0
        # What the running pass will call at its end. It dies with the pass, also one that raises.
        self._ending: Callable[[], object] = lambda: None
        with torch.inference_mode(False):
            self._anchor = torch.empty(0, device="cpu", requires_grad=True)

    @cached_property
    def anchor_edge(self) -> GradientEdge:
        """The way to the leaf that every recorded call depends on."""
        return get_gradient_edge(self._anchor)

    def begin_call(self) -> tuple[int, list[int], int]:
        """Return a new call's number, some recorded calls, and a bit for each that is closed here.

        If there are too many to report at once, successive calls report them in turn.
        """
        self._begun += 1
        numbers = list(self._calls)
        start = self._begun * _REPORTED_CALLS % max(len(numbers), 1)
        reported = (numbers[start:] + numbers[:start])[:_REPORTED_CALLS]
        closed = sum(1 << bit for bit, n in enumerate(reported) if not self._calls[n].is_open)
        return self._begun, reported, closed

    def forget(self, reported: Sequence[int], closed: Sequence[int]) -> None:
        """Drop those of the reported calls that every rank's bits mark as closed."""
        everywhere = reduce(and_, closed)
        for bit, number in enumerate(reported):
            if everywhere >> bit & 1:
                self._calls.pop(number, None)

    def forget_closed(self, gather: Callable[[set[int]], list[set[int]]]) -> None:
        """Drop the calls that every rank has finished with, between two calls. Collective."""
        closed = {number for number, call in self._calls.items() if not call.is_open}
        for number in closed.intersection(*gather(closed)):
            del self._calls[number]

    def record(
        self,
        adjoint: Adjoint,
        outputs: Sequence[Tensor],
        flowing: Iterable[bool],
        weights: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        """Return `outputs` attached to autograd. Gradients flow from those marked in `flowing`.

        The node gives `weights` no gradient, but `backward(inputs=weights)` must find it.
        """
        if adjoint.number in self._calls:
            raise RuntimeError("one input_dist serves one output_dist; call input_dist again")
        ticket = _Ticket(self, adjoint.number, flowing)
        self._calls[adjoint.number] = _Call(adjoint, weakref.ref(ticket))
        with torch.enable_grad():
            return _Outputs.apply(ticket, tuple(outputs), self._anchor, *weights)

    def watch_through(self, tensors: Iterable[Tensor]) -> None:
        """Make any backward pass that reaches one of `tensors` end with the exchanges."""
        for tensor in tensors:
            if tensor.grad_fn is not None and not hasattr(tensor.grad_fn, "ticket"):
                tensor.register_hook(self._watch)

    def _watch(self, _: object = None) -> None:
        # A pass inside another, as under reentrant checkpointing, leaves the ending to the outer.
        if self._ending() is None:
            for call in self._calls.values():
                call.gradients = None  # Left by a pass that raised.
            ending = partial(self._settle)
            self._ending = weakref.ref(ending)
            after_backward(ending)

    def receive(self, number: int, gradients: Sequence[Tensor | None]) -> None:
        """Keep a call's output gradients until the pass ends."""
        call = self._calls.get(number)
        if call is None or call.spent:
            raise RuntimeError(
                "backward reached a sharded collection's output a second time; pass "
                "retain_graph=True to the first backward, or call the collection again"
            )
        if torch.is_grad_enabled():
            raise RuntimeError("sharded tables have no second derivative; drop create_graph=True")
        self._watch()
        call.gradients, call.spent = gradients, not backward_retains_graph()

    def _settle(self) -> None:
        self._ending, calls = lambda: None, list(self._calls.values())
        if not calls:
            return
        self.passes += 1
        flags = bytes(_USED * (c.gradients is not None) | _OPEN * c.is_open for c in calls)
        with torch.no_grad():
            # The latest call is nearly always used, so its exchange carries the flags for free.
            latest, read = calls[-1].adjoint.exchange(calls[-1].gradients, flags)
            is_known = self._spares_reads and all(flag & _USED for flag in flags)
            others, contributions = [] if is_known else read(), []
            for index, call in enumerate(calls):
                anywhere = reduce(int.__or__, (other[index] for other in others), flags[index])
                if anywhere & _USED:
                    is_latest = call is calls[-1]
                    contributions.append(
                        latest if is_latest else call.adjoint.exchange(call.gradients, b"")[0]
                    )
                call.gradients = None
                if not anywhere & _OPEN and not self._spares_reads:
                    del self._calls[call.adjoint.number]
            with profiled("shardwise.update"):
                deliver(contributions)


def ledger_of(peers: ShardingContext) -> Ledger:
    """Return the one ledger of all collections on these ranks."""
    return peers.state(_new_ledger)


def _new_ledger(peers: ShardingContext) -> Ledger:
    return Ledger(spares_reads=peers.is_device_path and peers.object_group is not None)


class _Outputs(torch.autograd.Function):
    """Gives finished outputs an autograd node, which passes their gradients to the ledger."""

    @staticmethod
    def forward(ctx: Any, ticket: _Ticket, outputs: tuple[Tensor, ...], *leaves: Tensor) -> Any:
        ctx.ticket, ctx.leaves = ticket, leaves
        ctx.set_materialize_grads(False)
        frozen = zip(outputs, ticket.flowing, strict=True)
        ctx.mark_non_differentiable(*(output for output, flows in frozen if not flows))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        # No list of inputs can name the anchor, so only an ordinary pass reaches it.
        ledger, weights = ctx.ticket.ledger, map(get_gradient_edge, ctx.leaves[1:])
        if not backward_reaches(ledger.anchor_edge) and not all(map(backward_reaches, weights)):
            raise RuntimeError(
                "a sharded collection gives gradients only through backward(), and to all its "
                "trained tables at once; list them all in inputs=, and read their .grad in place "
                "of torch.autograd.grad"
            )
        ledger.receive(ctx.ticket.number, gradients)
        return (None,) * (2 + len(ctx.leaves))
