"""The three stages for ids of one table, which come from the library and not from a feature."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sharding.stages.input_dist import input_dist
from sharding.stages.inputs import TableIds
from sharding.stages.lookup import lookup
from sharding.stages.output_dist import output_dist, record_call
from sharding.stages.state import CollectionState

# Takes rows. Returns a result, and what turns its gradient, if this rank has one, into theirs.
Reduction = Callable[[Tensor], tuple[Tensor, Callable[[Tensor | None], Tensor]]]


def read_rows(state: CollectionState, ids: TableIds) -> Tensor:
    """Return each id's FP32 row. Only this table takes part in the backward pass. Collective."""
    results = lookup(state, input_dist(state, ids).wait())
    return output_dist(state, results).wait()[ids.first_lookup(state.lookups)]


def reduce_rows(state: CollectionState, ids: TableIds, reduce: Reduction) -> Tensor:
    """Return a function of a trained table's rows, whose adjoint may be collective. Collective.

    All ranks run that adjoint together when a backward pass ends, whichever of them it has reached.
    """
    results, own = lookup(state, input_dist(state, ids).wait()), ids.first_lookup(state.lookups)
    with torch.no_grad():
        result, adjoint = reduce(output_dist(state, results).wait()[own])

    def to_rows(gradients: Sequence[Tensor | None] | None) -> list[Tensor | None]:
        rows = adjoint(gradients[0] if gradients else None)
        return [rows if index == own else None for index in range(len(state.lookups))]

    return record_call(results.requests, [True], to_rows).attach([result])[0]
