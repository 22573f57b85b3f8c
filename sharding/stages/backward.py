"""The end of a backward pass: agree on the calls that were used, exchange gradients, and update.

The gradient exchange cannot be an autograd node: an output that one rank leaves unused would
hang the others. Autograd only hands over each call's output gradients. When the pass ends, the
ranks agree on which calls any of them used, and all exchange for those, in one order. The first
exchange is the same whatever was used, so a rank may start it as soon as it has all its gradients.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import compress
from operator import and_, or_
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from sharding.base.torch_compat import (
    after_backward,
    backward_reaches,
    backward_retains_graph,
    profiled,
    without_autocast,
)
from sharding.comm.context import ShardingContext
from sharding.comm.objects import gather
from sharding.comm.transport import CommBuffer
from sharding.kernels.backend import Call
from sharding.optim.fused import FusedOptimizer
from sharding.stages.accumulation import Accumulations
from sharding.stages.replicas import JobGradients
from sharding.stages.state import CollectionState
from sharding.tables.changes import tracked
from sharding.tables.gradient import prepare_for_clipping
from sharding.tables.info import TableInfo

_USED, _OPEN = 1, 2
# The sizes exchange has one int64 to say which recorded calls a rank has finished with.
_REPORTED_CALLS = 62
_PARTIAL_PASS = (
    "a sharded collection gives gradients only through backward(), and to all its trained tables "
    "at once; list them all in inputs=, and read their .grad in place of torch.autograd.grad"
)


class ShardGradient(NamedTuple):
    """One call's gradient of one rank's pieces, as the back end's update jobs.

    Attributes:
        buffers: Those that the jobs read. Once they die, their memory is used again.
    """

    state: CollectionState
    call: Call
    jobs: Any
    defers: bool
    buffers: Sequence[CommBuffer]


# What has reached this rank's pieces, and what reads the other ranks' headers.
Received = tuple[ShardGradient, Callable[[], list[bytes]]]


class Adjoint(Protocol):
    """The backward half of one call.

    Attributes:
        starts_alone: Whether `exchange` returns without waiting for another rank.
    """

    state: CollectionState
    number: int
    starts_alone: bool

    def exchange(
        self, gradients: Sequence[Tensor | None] | None, header: bytes
    ) -> Callable[[], Received]:
        """Start to send the gradients (zeros for `None`) and the header to all. Collective."""


@dataclass(slots=True, weakref_slot=True, eq=False)
class NodeToken:
    """Lives for as long as a backward pass may reach a call: its autograd node holds it.

    Attributes:
        flowing: Whether gradients flow from each output.
        weights: The node gives them no gradient, but `backward(inputs=weights)` must find it.
    """

    coordinator: "BackwardCoordinator"
    number: int
    flowing: Iterable[bool]
    weights: Sequence[Tensor]

    def attach(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the call's outputs, with its autograd node."""
        with torch.enable_grad():
            return _Outputs.apply(self, tuple(outputs), self.coordinator.anchor, *self.weights)


@dataclass(slots=True)
class _Call:
    adjoint: Adjoint
    token: "weakref.ref[NodeToken]"
    gradients: Sequence[Tensor | None] | None = None
    spent: bool = False
    # Whether the latest pass left it unused on every rank.
    is_left_out: bool = False

    @property
    def is_open(self) -> bool:
        """Whether a later backward pass on this rank could still reach the call."""
        return not self.spent and self.token() is not None


class BackwardCoordinator:
    """The recorded calls of all collections on one set of ranks. Every rank holds the same ones.

    Args:
        group: Carries Python objects among the ranks, if there are several.
        spares_reads: Whether reading the other ranks' flags would make backward wait for a device.
            A rank that used every call then does without them, so no rank may drop a call when a
            pass ends: the next sizes exchange does that.
        begin_pass: Runs as each pass begins, and so before DDP's first all-reduce.

    Attributes:
        passes: The backward passes that have begun to exchange.
        anchor: The leaf that every recorded call depends on.
    """

    def __init__(
        self, group: dist.ProcessGroup | None, *, spares_reads: bool, begin_pass: Callable[[], None]
    ) -> None:
        # On a GPU the gradients share DDP's group, where all ranks must keep one order.
        self._begin_pass, self._starts_early = begin_pass, group is not None and not spares_reads
        self._accumulations = Accumulations(partial(gather, group, what="the end of backward"))
        self._spares_reads, self.passes = spares_reads, 0
        self._calls: dict[int, _Call] = {}
        self._begun = 0
        # The flags and the wait of the running pass's first exchange, once that has begun.
        self._started: tuple[bytes, Callable[[], Received]] | None = None
        # What the running pass will call at its end. It dies with the pass, also one that raises.
        self._ending: Callable[[], object] = lambda: None
        with torch.inference_mode(False):
            self.anchor = torch.empty(0, device="cpu", requires_grad=True)

    @cached_property
    def anchor_edge(self) -> GradientEdge:
        """The way to the anchor."""
        return get_gradient_edge(self.anchor)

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

    def forget_closed(self, ask: Callable[[set[int]], list[set[int]]]) -> None:
        """Drop the calls that every rank has finished with, between two calls. Collective."""
        closed = {number for number, call in self._calls.items() if not call.is_open}
        for number in closed.intersection(*ask(closed)):
            del self._calls[number]

    def record(
        self, adjoint: Adjoint, flowing: Iterable[bool], weights: Sequence[Tensor]
    ) -> NodeToken:
        """Make a call part of the backward passes, for as long as the token lives."""
        if adjoint.number in self._calls:
            raise RuntimeError("one input_dist serves one output_dist; call input_dist again")
        token = NodeToken(self, adjoint.number, flowing, weights)
        self._calls[adjoint.number] = _Call(adjoint, weakref.ref(token))
        return token

    @property
    def has_left_out_calls(self) -> bool:
        """Whether a recorded call has outlasted a pass that did not use it. All ranks agree."""
        return any(call.is_left_out for call in self._calls.values())

    def watch_call(self, number: int) -> Callable[[], bool]:
        """Return what tells whether a call is still recorded, as it is on all ranks or on none."""
        coordinator = weakref.ref(self)
        return lambda: (own := coordinator()) is not None and number in own._calls

    def watch_through(
        self, tensors: Iterable[Tensor], model: nn.Module, optimizer: FusedOptimizer
    ) -> None:
        """Make any backward pass that reaches one of a model's outputs end with the exchanges."""
        closes = not optimizer.is_deferring

        def watch(_: Tensor) -> None:
            self.watch_pass()
            if closes:
                self._accumulations.note_pass(model, optimizer)

        for tensor in tensors:
            if tensor.grad_fn is not None and not hasattr(tensor.grad_fn, "token"):
                tensor.register_hook(watch)

    def is_wanted(self, weights: Sequence[Tensor]) -> bool:
        """Whether the running pass wants a call's tables. Raise if it wants only some of them."""
        # No list of inputs can name the anchor, so only an ordinary pass reaches it.
        if backward_reaches(self.anchor_edge):
            return True
        reached = {backward_reaches(get_gradient_edge(weight)) for weight in weights}
        if len(reached) > 1:
            raise RuntimeError(_PARTIAL_PASS)
        return False not in reached

    def watch_pass(self) -> None:
        """Make the running pass end with the exchanges."""
        # A pass inside another, as under reentrant checkpointing, leaves the ending to the outer.
        if self._ending() is None:
            for call in self._calls.values():
                call.gradients = None  # Left by a pass that raised.
            self._started = None
            self._accumulations.begin_pass()
            self._begin_pass()
            ending = partial(self._finish_pass)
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
        self.watch_pass()
        call.gradients, call.spent = gradients, not backward_retains_graph()
        calls = list(self._calls.values())
        may_start = self._starts_early and calls[-1].adjoint.starts_alone
        if may_start and all(each.spent for each in calls):
            # The gradients then travel while the rest of the pass runs. A dropped output does not
            # count, so that ranks with equal graphs stay in step even if the pass then raises.
            with without_autocast():
                self._started = self._start_exchanges(calls)

    def _finish_pass(self) -> None:
        self._ending, calls = lambda: None, list(self._calls.values())
        with torch.no_grad(), without_autocast():
            gradients = self._exchange(calls) if calls else []
            with profiled("shardwise.update"):
                self._accumulations.end_pass(apply_shard_gradients(gradients))

    def _start_exchanges(self, calls: Sequence[_Call]) -> tuple[bytes, Callable[[], Received]]:
        self.passes += 1
        flags = bytes(_USED * (c.gradients is not None) | _OPEN * c.is_open for c in calls)
        # The latest call is nearly always used, so its exchange carries the flags for free.
        return flags, calls[-1].adjoint.exchange(calls[-1].gradients, flags)

    def _exchange(self, calls: Sequence[_Call]) -> list[ShardGradient]:
        """Return the gradients of the calls that any rank has used. Collective."""
        (flags, wait), self._started = self._started or self._start_exchanges(calls), None
        latest, read = wait()
        is_known = self._spares_reads and all(flag & _USED for flag in flags)
        others, shard_gradients = [] if is_known else read(), []
        for index, call in enumerate(calls):
            anywhere = reduce(int.__or__, (other[index] for other in others), flags[index])
            if anywhere & _USED:
                call.adjoint.state.refuse_if_resharded()
                is_latest = call is calls[-1]
                shard_gradients.append(
                    latest if is_latest else call.adjoint.exchange(call.gradients, b"")()[0]
                )
            call.gradients, call.is_left_out = None, not anywhere & _USED
            if not anywhere & _OPEN and not self._spares_reads:
                del self._calls[call.adjoint.number]
        return shard_gradients


def backward_coordinator(context: ShardingContext) -> BackwardCoordinator:
    """Return the one coordinator of all collections on these ranks."""
    return context.state(_new_coordinator)


def _new_coordinator(context: ShardingContext) -> BackwardCoordinator:
    group = context.object_group
    return BackwardCoordinator(
        group,
        spares_reads=context.is_device_path and group is not None,
        # A pipeline's next ids may be on their way, over a replica group's own NCCL group.
        begin_pass=partial(context.order.before, context.dense_group),
    )


class _Outputs(torch.autograd.Function):
    """Gives finished outputs an autograd node, which passes their gradients to the coordinator."""

    @staticmethod
    def forward(ctx: Any, token: NodeToken, outputs: tuple[Tensor, ...], *leaves: Tensor) -> Any:
        ctx.token = token
        ctx.set_materialize_grads(False)
        frozen = zip(outputs, token.flowing, strict=True)
        ctx.mark_non_differentiable(*(output for output, flows in frozen if not flows))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        coordinator = ctx.token.coordinator
        if not coordinator.is_wanted(ctx.token.weights):
            raise RuntimeError(_PARTIAL_PASS)
        coordinator.receive(ctx.token.number, gradients)
        return (None,) * len(ctx.needs_input_grad)


def apply_shard_gradients(shard_gradients: Sequence[ShardGradient]) -> dict[FusedOptimizer, bool]:
    """Update the fused tables once, and add to the other tables' `.grad`. Collective.

    Return the tables' optimizers, and whether each has deferred its update.
    """
    # With deferred errors, one refused batch stops the pass, as its error would have.
    faults = [each.call.fault for each in shard_gradients if each.call.fault is not None]
    skip = torch.cat(faults).amax(0, True) if len(faults) > 1 else next(iter(faults), None)
    deferred = dict.fromkeys((each.state.optimizer for each in shard_gradients), False)
    for optimizer in deferred:
        own = [each for each in shard_gradients if each.state.optimizer is optimizer]
        defers = deferred[optimizer] = optimizer.is_deferring or all(each.defers for each in own)
        for state in dict.fromkeys(each.state for each in own):
            _apply_to_collection(state, [each for each in own if each.state is state], defers, skip)
        optimizer.end_backward(defers=defers)
    return deferred


def _apply_to_collection(
    state: CollectionState, calls: Sequence[ShardGradient], defers: bool, skip: Tensor | None
) -> None:
    # The loss is the mean of the ranks' losses, as under DDP.
    scale = 1 / state.context.world_size if state.divides_gradients() else 1.0
    jobs, fatal = [each.jobs for each in calls], state.context.fatal(f"the update of {state.name}")
    trained = reduce(or_, [each.call.trained for each in calls])
    for table, store in state.stores.items():
        if trained[table]:
            store.expect_update(state.weights[table])
    for each in calls:
        if each.call.slots:
            each.call.dynamic.pending.is_delivered = True
    summed = JobGradients(state.backend, jobs)
    if state.replica_exchange:
        with state.context.fatal(what := f"the replicas' exchange of {state.name}"):
            summed = state.replica_exchange.add_up(jobs, trained, what)
    # A background save must learn the rows before they change, which a fused kernel does not tell.
    saved = {
        table for table, changes in tracked(state.weights).items() if changes.snapshot is not None
    }
    kept, fused = list[int](), list[int]()
    for table, fuses in compress(enumerate(state.fuses_update.tolist()), trained.tolist()):
        is_fused = fuses and not defers and table not in saved and state.weights[table].grad is None
        (fused if is_fused else kept).append(table)
    if kept and (skip is None or not skip.item()):
        state.context.wait_for_exchanges(f"the gradient exchange of {state.name}")
        # An empty gradient keeps optimizers, and their step counts, alike on every rank.
        with fatal:
            sums = summed.sum_by_row(kept, scale)
            for table in kept:
                _add_gradient(state.weights[table], state.infos[table], sums.get(table))
    updates = state.fused_update(fused).advance()
    if updates.tables:
        with fatal:
            summed.sum_and_update(updates, scale, skip)
    for table, store in state.stores.items():
        store.settle(state.weights[table])


def _add_gradient(weight: Tensor, info: TableInfo, found: tuple[Tensor, Tensor] | None) -> None:
    rows, sums = found or (
        torch.empty(0, dtype=torch.int64, device=weight.device),
        torch.empty((0, weight.shape[1]), dtype=torch.float32, device=weight.device),
    )
    if info.placement and info.config.padding_idx is not None:
        moves = rows != info.config.padding_idx - info.placement.piece.rows.start
        rows, sums = rows[moves], sums[moves]
    gradient = torch.sparse_coo_tensor(
        rows[None], sums, weight.shape, is_coalesced=True, check_invariants=False
    )
    if weight.grad is not None:
        gradient = weight.grad + gradient
    weight.grad = gradient.coalesce() if gradient.is_sparse else gradient
    if info.placement:
        prepare_for_clipping(weight, info.placement)
