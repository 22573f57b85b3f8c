"""A sharded collection's call as two operators, for `torch.compile(fullgraph=True)`.

The first makes the ordinary call, and keeps the way into its small autograd graph. The second runs
that graph from within the compiled backward pass. So every check and feature is the eager one's.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from sharding.base.eager import run_eagerly
from sharding.base.torch_compat import (
    backward_retains_graph,
    is_compiling_full_graph,
    keep_in_order,
    recording_gradients,
)
from sharding.modules.operator_io import (
    SCHEMA,
    SCHEMA_ARGUMENTS,
    WEIGHTS_PLACE,
    Input,
    ResultForm,
    flatten_input,
    read_arguments,
)
from sharding.stages.backward import BackwardCoordinator, backward_coordinator
from sharding.stages.state import CollectionState

_NUMBERS = itertools.count()
# An operator takes no object, so it is given a number for each.
_COLLECTIONS = weakref.WeakValueDictionary[int, "CollectionOperator"]()
_TICKETS = weakref.WeakValueDictionary[int, "_Ticket"]()


class _Graph(NamedTuple):
    coordinator: BackwardCoordinator
    tables: Sequence[Tensor]
    outputs: Sequence[GradientEdge | None]
    weights: Tensor | None

    def run(self, gradients: Sequence[Tensor], *, weights_train: bool) -> None:
        # Unlike an eager node, this one also runs in a pass that wants only other gradients.
        is_wanted = bool(self.tables) and self.coordinator.is_wanted(self.tables)
        if is_wanted:
            self.coordinator.watch_pass()
        elif any(type(each) is not nn.Parameter for each in self.tables):
            raise RuntimeError(
                "with fullgraph=True, cached tables are trained only by a plain backward(); leave "
                "out inputs= and torch.autograd.grad, or compile without fullgraph"
            )
        # They are read when the pass ends, by when the compiler has used their memory again.
        pairs = zip(self.outputs, gradients, strict=False)
        found = {edge: each.clone() for edge, each in pairs if edge}
        if found and (is_wanted or weights_train):
            inputs: Any = None if is_wanted else [self.weights]
            keeps = backward_retains_graph()
            torch.autograd.backward(list(found), list(found.values()), keeps, inputs=inputs)


class _Ticket(np.ndarray):
    """A call's number. As the memory of a saved tensor, it lives as long as the compiled node."""

    graph: _Graph


class CollectionOperator:
    """Calls a collection eagerly, or as an operator where the compiler may not break its graph.

    Args:
        forward: A method of the collection.
    """

    def __init__(
        self, forward: Callable[..., Any], form: ResultForm, state: CollectionState
    ) -> None:
        self._forward, self._form = weakref.WeakMethod(forward), form
        self._device, self._coordinator = state.context.device, backward_coordinator(state.context)
        self._tables, self._anchor = state.weights, self._coordinator.anchor
        self._is_weighted = state.weighted
        # The compiler cannot trace a cached table's handle.
        self._inputs = [each for each in state.weights if type(each) is nn.Parameter]
        self._number = next(_NUMBERS)
        _COLLECTIONS[self._number] = self

    def __call__(self, forward: Callable[[Any], Any], features: Any) -> Any:
        if not torch.compiler.is_compiling() or not is_compiling_full_graph():
            return run_eagerly(forward, features)
        if (given := flatten_input(features)) is None:
            return run_eagerly(forward, features)
        leaves: list[Tensor] = [each for each in self._inputs if each.requires_grad]
        if leaves or len(self._inputs) < len(self._tables):
            leaves = [self._anchor, *leaves]
        form, mode = self._form, torch.is_grad_enabled()
        weights_train = self._is_weighted and getattr(given[WEIGHTS_PLACE], "requires_grad", False)
        options = self._number, self._device, mode, weights_train
        return form.unflatten(_lookup(*given, *form.arguments(), leaves, *options))

    def run(self, given: Input, *, with_gradients: bool, weights_train: bool) -> list[Tensor]:
        """Return the flat results, and then the call's ticket."""
        forward: Any = self._forward()
        with recording_gradients(enabled=with_gradients):
            # Autograd may save these, and the compiler may use their memory again.
            if given.weights is not None:
                weights = given.weights.detach().clone().requires_grad_(weights_train)
                given = given._replace(weights=weights)
            if given.inverse is not None:
                given = given._replace(inverse=given.inverse.clone())
            outputs = self._form.flatten(forward(given.features()))
            edges = [get_gradient_edge(each) if each.requires_grad else None for each in outputs]
            tables = [each for each in self._tables if each.requires_grad]
            ticket = np.array([next(_NUMBERS)]).view(_Ticket)
            ticket.graph = _Graph(self._coordinator, tables, edges, given.weights)
            _TICKETS[int(ticket[0])] = ticket
            return [*(each.detach() for each in outputs), torch.from_numpy(ticket)]


@torch.library.custom_op(
    "shardwise::lookup",
    mutates_args=(),
    schema=f"({SCHEMA}, Tensor[] leaves, int collection, Device device, bool with_gradients, "
    f"bool weights_train) -> Tensor[]",
)
def _lookup(*args: Any) -> list[Tensor]:
    given, _, (_, collection, _, with_gradients, weights_train) = read_arguments(args)
    return _COLLECTIONS[collection].run(
        given, with_gradients=with_gradients, weights_train=weights_train
    )


@_lookup.register_fake
def _fake_lookup(*args: Any) -> list[Tensor]:
    given, form, (_, _, device, *_) = read_arguments(args)
    outputs = form.fake(given.samples, given.values.new_empty(0, device=device))
    return [*outputs, given.values.new_empty(1, dtype=torch.int64, device="cpu")]


@torch.library.custom_op("shardwise::lookup_backward", mutates_args=())
def _lookup_backward(ticket: Tensor, gradients: list[Tensor], weights: Tensor | None) -> Tensor:
    """Hand the gradients over, and return that of the ids' weights."""
    graph = _TICKETS[int(ticket)].graph
    with recording_gradients(enabled=False):
        graph.run(gradients, weights_train=weights is not None)
    own_weights = graph.weights
    if weights is None or own_weights is None:
        return torch.empty(0, device="cpu")
    found, own_weights.grad = own_weights.grad, None
    return torch.zeros_like(weights) if found is None else found


@_lookup_backward.register_fake
def _fake_backward(ticket: Tensor, gradients: list[Tensor], weights: Tensor | None) -> Tensor:
    return (
        ticket.new_empty(0, dtype=torch.float32) if weights is None else torch.empty_like(weights)
    )


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(output[-1], inputs[WEIGHTS_PLACE] if inputs[-1] else None)
    ctx.rows = sum(each.is_floating_point() for each in output)


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    ticket, weights = ctx.saved_tensors
    found = _lookup_backward(ticket, gradients[: ctx.rows], weights)
    needs = ctx.needs_input_grad
    result: list[Any] = [[None] * len(each) if isinstance(each, list) else None for each in needs]
    result[WEIGHTS_PLACE] = None if weights is None else found
    if leaves := result[SCHEMA_ARGUMENTS]:
        # Unless a gradient leads to the anchor, the compiler leaves it out of the graph.
        leaves[0] = found if weights is None else found.new_empty(0, device="cpu").float()
    return tuple(result)


_lookup.register_autograd(_backward, setup_context=_save)
keep_in_order(_lookup)
keep_in_order(_lookup_backward)
