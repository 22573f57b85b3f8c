"""One optimizer step on tables: their state, and the update of their touched rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharding.base.streams import is_capturing
from sharding.base.torch_compat import without_autocast
from sharding.kernels import ReferenceBackend, select_backend
from sharding.kernels.hashing import step_key
from sharding.kernels.updates import ROW_WISE_KINDS, RowGradients, Rule, Update
from sharding.optim.methods import Group, Method, State
from sharding.tables.changes import changes_of
from sharding.tables.columns import RowValues, reduce_over_columns
from sharding.tables.info import TableInfo
from sharding.tables.store import store_of


class TableStep(NamedTuple):
    """A table whose `.grad` is about to be applied."""

    update: Update
    info: TableInfo


def compute_dtype(weight: Tensor) -> torch.dtype:
    """Return the type of a table's gradients and state."""
    return torch.float64 if weight.dtype is torch.float64 else torch.float32


def state_shapes(weight: Tensor, method: Method) -> dict[str, tuple[int, ...]]:
    """Return the shape of each of a table's state tensors, by name."""
    return {name: weight.shape[:dims] for name, dims in method.state_dims.items()}


def refuse_dense_options(method: Method, group: Group, info: TableInfo) -> None:
    """Raise if the group has an option that tables cannot honour."""
    for option, way_out in method.dense_only.items():
        if group[option]:
            raise ValueError(
                f"{method.name} with {option}={group[option]} cannot train table "
                f"{info.config.name!r}, where only the rows looked up may move; {way_out}"
            )


def make_state(weight: Tensor, method: Method, group: Group) -> State:
    """Return a table's state before its first step."""
    shapes = state_shapes(weight, method).items()
    return {"step": 0} | {n: allocate_state(weight, s, starting_value(n, group)) for n, s in shapes}


def starting_value(name: str, group: Mapping[str, Any]) -> float:
    """Return what one tensor of a table's state starts from, in our optimizers and in torch's."""
    return group.get("initial_accumulator_value", 0) if name == "sum" else 0


def allocate_state(weight: Tensor, shape: Sequence[int], start: float | None = None) -> Tensor:
    """Return a tensor of a table's state, in the table's store, filled with any `start`."""
    return store_of(weight).new_state(weight, shape, compute_dtype(weight), start)


def count_step(weight: Tensor, method: Method, group: Group, state: State) -> int:
    """Count one more step of a table, and return its number."""
    if not state:
        state.update(make_state(weight, method, group))
    if type(steps := state["step"]) is not int and _is_beside(steps, weight):
        # A CUDA graph may hold its address.
        return int(steps.add_(1))
    state["step"] = int(steps) + 1
    return state["step"]


def steps_on_device(weight: Tensor, state: State) -> Tensor:
    """Return a table's step count as an int64 tensor beside it, and keep it so."""
    steps = state["step"]
    if not _is_beside(steps, weight):
        if is_capturing(weight.device):
            raise RuntimeError(
                "a CUDA graph would reset the optimizer's step counts; run one step before "
                "capturing, and again after loading a checkpoint"
            )
        state["step"] = torch.full((), int(steps), device=weight.device)
    return state["step"]


def _is_beside(steps: Any, weight: Tensor) -> bool:
    return isinstance(steps, Tensor) and (steps.dtype, steps.device) == (torch.int64, weight.device)


def prepare_update(
    weight: Tensor, info: TableInfo, method: Method, rule: Rule, state: State, step: int
) -> Update:
    """Return the update that applies `rule` to a table, as its step of this number."""
    tensors = tuple([state[name] for name in method.state_dims])
    for tensor, shape in zip(tensors, state_shapes(weight, method).values(), strict=True):
        expected = (shape, compute_dtype(weight), weight.device, True)
        # The kernels trust these addresses.
        if (tensor.shape, tensor.dtype, tensor.device, tensor.is_contiguous()) != expected or (
            not store_of(weight).holds(tensor)
        ):
            raise ValueError(
                f"the {method.name} state of table {info.config.name!r} is {tensor.dtype} "
                f"{list(tensor.shape)} on {tensor.device}, but must be contiguous {expected[1]} "
                f"{list(expected[0])} on {weight.device}, and kept as the weight is; "
                f"build the optimizer after wrapping or moving the model"
            )
    config = info.config
    first_row = info.placement.piece.rows.start if info.placement else 0
    return Update(
        rule,
        weight,
        tensors,
        -1 if config.padding_idx is None else config.padding_idx - first_row,
        step_key(info.rounding_key, step) if weight.itemsize == 2 else 0,
        first_row,
        info.columns if info.placement else info.columns.to(weight.device),
        config.embedding_dim,
    )


def apply_gradients(steps: Sequence[TableStep]) -> None:
    """Apply each table's `.grad`. Collective if a row-wise optimizer meets column shards."""
    contexts = (step.info.placement.context for step in steps if step.info.placement)
    with without_autocast(), ExitStack() as stack:
        for context in dict.fromkeys(contexts):
            stack.enter_context(context.fatal("the tables' optimizer step"))
        _apply_gradients(steps)


def _apply_gradients(steps: Sequence[TableStep]) -> None:
    weights = [step.update.weight for step in steps]
    gradients = list(map(touched_rows, weights))
    mean_squares: list[Tensor | None] = [None] * len(steps)
    shares = {
        index: RowValues(info.placement, rows, _square_share(update, rows, values))
        for index, ((update, info), (rows, values)) in enumerate(zip(steps, gradients, strict=True))
        if info.placement and info.placement.splits_columns and update.rule.kind in ROW_WISE_KINDS
    }
    for groups in dict.fromkeys(share.placement.groups for share in shares.values()):
        own = {index: share for index, share in shares.items() if share.placement.groups is groups}
        sums = reduce_over_columns(
            list(own.values()), torch.add, 0, "the optimizer's norm exchange"
        )
        for index, total in zip(own, sums, strict=True):
            mean_squares[index] = total[:, 0] / steps[index].update.dim

    tracked = []
    for weight, (rows, _) in zip(weights, gradients, strict=True):
        if changes := changes_of(weight):
            changes.begin_update(weight, rows)
            tracked.append(changes)
    batches: defaultdict[Any, list[tuple[Update, RowGradients]]] = defaultdict(list)
    for (update, _), (rows, values), squares in zip(steps, gradients, mean_squares, strict=True):
        update, rows = store_of(update.weight).begin_update(update, rows)
        weight = update.weight
        is_tuned = weight.is_contiguous() and values.dtype == torch.float32
        backend = select_backend(weight.device) if is_tuned else ReferenceBackend
        batches[backend, weight.device].append((update, RowGradients(rows, values, squares)))
    for (backend, _), batch in batches.items():
        backend.update(batch)
    torch.autograd.graph.increment_version(weights)
    for changes in tracked:
        changes.end_update()
    for weight in weights:
        store_of(weight).end_update()


def touched_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sorted, distinct rows of a table's gradient, and their summed values."""
    gradient = weight.grad
    if gradient is None:
        raise ValueError("the table has no gradient")
    if not gradient.is_sparse:
        rows, values = torch.arange(len(weight), device=weight.device), gradient
    else:
        if gradient.sparse_dim() != 1:
            gradient = gradient.to_dense().to_sparse(1)
        gradient = gradient.coalesce()
        rows, values = gradient.indices()[0], gradient.values()
        if rows.is_cpu and len(rows) and not 0 <= rows.min() <= rows.max() < len(weight):
            raise IndexError(f"a sparse gradient has rows outside its table's {len(weight)}")
    return rows.contiguous(), values.to(compute_dtype(weight)).contiguous()


def _square_share(update: Update, rows: Tensor, values: Tensor) -> Tensor:
    """Return `[rows, 1]`: this piece's part of each row's squared gradient norm."""
    if update.rule.weight_decay:
        values = update.rule.sign * values + update.rule.weight_decay * update.weight[rows].float()
    return torch.linalg.vecdot(values, values)[:, None]
