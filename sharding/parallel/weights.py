"""Giving a sharded model its values, rank 0's or initial ones, and gathering them whole again."""

import warnings
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sharding.base.torch_compat import version_of
from sharding.comm.context import ShardingContext
from sharding.comm.objects import gather
from sharding.modules.collection import Collection, keeping_tables
from sharding.modules.sharded import ShardedCollection
from sharding.tables.boxes import Part, copy_overlaps
from sharding.tables.dynamic.state_dicts import ROW_ENTRIES
from sharding.tables.dynamic.store import DynamicStore, dynamic_store
from sharding.tables.info import Placement, table_info
from sharding.tables.initial import row_blocks
from sharding.tables.shard import LocalShard, row_metadata
from sharding.tables.virtual_tensor import plain


def fill_tables(
    pairs: Sequence[tuple[Collection, ShardedCollection[Any]]], context: ShardingContext
) -> None:
    """Fill each sharded collection from the unsharded one beside it. Collective."""
    tables = [
        table
        for source, sharded in pairs
        for table in zip(
            source._weights(), sharded._state.shards, sharded._state.infos, strict=True
        )
    ]
    # A shard that collections share is filled once.
    tables = list({id(table[1]): table for table in tables}.values())
    of_rank_0 = context.gather(
        [(info.key, weight.is_meta) for weight, _, info in tables], "wrapping"
    )[0]
    unset = []
    for (weight, shard, info), (key, is_meta) in zip(tables, of_rank_0, strict=True):
        info.key = key
        if is_meta:
            unset.append((shard, info.key))
            if weight.is_meta and version_of(weight):
                warnings.warn(
                    f"table {info.config.name!r} was written to on the meta device, which keeps no "
                    f"values, so it gets its default ones; set init_fn in its config, or load the "
                    f"weights after wrapping",
                    stacklevel=3,
                )
            continue
        send_table(weight, shard, context)

    def initialise() -> None:
        for shard, key in unset:
            shard.initialise(key)

    context.run_and_sync_errors(initialise, "initialising tables")


def send_table(whole: Tensor | None, shard: LocalShard, context: ShardingContext) -> None:
    """Fill every rank's piece from rank 0's whole table, a block at a time. Collective."""
    if shard.dynamic:
        _send_ids(None if whole is None else dynamic_store(whole), shard.dynamic, context)
    for rows in row_blocks(shard.config, range(shard.config.num_embeddings)):
        if context.rank == 0 and whole is not None:
            block = (
                whole.detach()[rows.start : rows.stop].to(context.device, shard.dtype).contiguous()
            )
        else:
            block = shard.weight.new_empty(len(rows), shard.whole_shape[1])
        context.broadcast(block, 0, "wrapping")
        shard.write(rows, block)


def _send_ids(whole: DynamicStore | None, store: DynamicStore, context: ShardingContext) -> None:
    sends, own = context.rank == 0 and whole is not None, store.rows
    for name in ROW_ENTRIES:
        for rows in row_blocks(store.config, range(store.config.num_embeddings)):
            block = getattr(store, name).new_empty(len(rows))
            if sends:
                block.copy_(getattr(whole, name)[rows.start : rows.stop])
            context.broadcast(block, 0, "wrapping")
            copy_overlaps([Part((own,), getattr(store, name))], [Part((rows,), block)])
    store.load(context.gather((whole or store).words, "wrapping")[0])


def materialise_dense(model: nn.Module, device: torch.device) -> None:
    """Give the dense tensors on `meta` memory and initial values, children before parents.

    The parameters stay the same objects, so that ties between them, and references, hold.
    """
    filled = {
        id(t) for _, t in _tensors(model, recurse=True) if not t.is_meta and not table_info(t)
    }

    def visit(module: nn.Module, path: str) -> None:
        # A container of parameters cannot know their initial values, but the module around it does.
        if not isinstance(module, Collection) and not (path and _is_container(module)):
            for name, child in module.named_children():
                visit(child, f"{path}.{name}" if path else name)
            _materialise(module, path, device, filled)

    visit(model, "")


def _materialise(module: nn.Module, path: str, device: torch.device, filled: set[int]) -> None:
    unset = {name: tensor for name, tensor in _tensors(module, recurse=False) if tensor.is_meta}
    if not unset:
        return
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    what = f"{type(module).__name__} at {path!r}"
    if reset is None:
        raise ValueError(
            f"{what} has {list(unset)} on the meta device but no reset_parameters(); add that "
            f"method, or build the module on a real device"
        )
    kept = [(t, t.detach().clone()) for _, t in _tensors(module, recurse=True) if id(t) in filled]
    with torch.no_grad(), keeping_tables(module):
        for tensor in unset.values():
            real = torch.full_like(
                tensor, torch.nan if tensor.is_floating_point() else 0, device=device
            )
            if isinstance(tensor, nn.Parameter):
                real = nn.Parameter(real, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, real)
        reset()
        for tensor, values in kept:
            tensor.copy_(values)
    for name, tensor in _tensors(module, recurse=False):
        if name in unset and (tensor.is_meta or tensor.isnan().any()):
            raise ValueError(
                f"reset_parameters() of {what} leaves {name!r} without values; set it there, or "
                f"build the module on a real device"
            )


def _is_container(module: nn.Module) -> bool:
    is_plain = not hasattr(module, "reset_parameters") and not list(module.children())
    return is_plain and isinstance(module, nn.ParameterDict | nn.ParameterList)


def _tensors(module: nn.Module, *, recurse: bool) -> list[tuple[str, Tensor]]:
    found = [*module.named_parameters(recurse=recurse), *module.named_buffers(recurse=recurse)]
    for name, child in () if recurse else module.named_children():
        found += child.named_parameters(name) if _is_container(child) else ()
    return found


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Return copies of all tensors, on CPU and whole, under the unsharded names. Collective.

    Every rank gets every table, so the model must fit in one process's memory.
    """
    shards = {id(each.weight): each for each in model.modules() if isinstance(each, LocalShard)}
    by_row = {
        id(getattr(shard, name)): info.placement
        for shard in shards.values()
        if shard.dynamic and (info := table_info(shard.weight))
        for name in ROW_ENTRIES
    }
    state: Any = OrderedDict()
    state._metadata, tables = {}, set()
    for name, value in model.state_dict(keep_vars=True).items():
        info = table_info(value)
        if info:
            tables.add(name)
            state._metadata[name.rpartition(".")[0]] = row_metadata(info.config)
        if info and info.placement and not info.placement.replicated:
            state[name] = _gather_table(shards[id(value)], info.placement)
        elif (placement := by_row.get(id(value))) and not placement.replicated:
            tables.add(name)
            state[name] = _gather_row_values(value, placement, name)
        elif isinstance(value, Tensor):
            whole = getattr(value.detach(), "full_tensor", value.detach)()
            state[name] = whole.to("cpu", copy=True)
        else:
            state[name] = value
    for group in dict.fromkeys(getattr(each, "_stage_group", None) for each in model.modules()):
        if group is not None:
            dense = {name: value for name, value in state.items() if name not in tables}
            for stage in gather(group, dense, "gathering the pipeline's stages"):
                state.update(stage)
    return state


def _gather_table(shard: LocalShard, placement: Placement) -> Tensor:
    context = placement.context
    whole = torch.empty(shard.whole_shape, dtype=shard.dtype, device="cpu")
    for holder, piece in placement.primary_pieces.items():
        columns = shard.stored_columns(piece)
        for rows in row_blocks(shard.config, piece.rows):
            is_ours = holder == context.rank
            block = (
                plain(shard.rows(rows))
                if is_ours
                else shard.weight.new_empty(len(rows), len(columns))
            )
            context.broadcast(block, holder, f"gathering table {shard.config.name!r}")
            if len(columns) == whole.shape[1]:
                whole[rows.start : rows.stop] = block
            else:
                whole[rows.start : rows.stop, columns] = block.cpu()
    return whole


def _gather_row_values(own: Tensor, placement: Placement, name: str) -> Tensor:
    context, pieces = placement.context, placement.pieces
    whole = own.new_empty(max(piece.rows.stop for piece in pieces.values()), device="cpu")
    for holder, piece in placement.primary_pieces.items():
        if piece.cols[0].start == 0:
            block = own if holder == context.rank else own.new_empty(len(piece.rows))
            context.broadcast(block, holder, f"gathering {name!r}")
            whole[piece.rows.start : piece.rows.stop] = block
    return whole
