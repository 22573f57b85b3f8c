"""A sharded model's weights as the unsharded model has them."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from sharding.comm.objects import gather
from sharding.modules.initial import row_blocks
from sharding.modules.tags import Placement, tag_of
from sharding.state.virtual import plain
from sharding.stores.memory import MemoryStore


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Return copies of all tensors, on CPU and whole, under the unsharded names. Collective.

    Every rank gets every table, so the model must fit in one process's memory.
    """
    stores = {id(each.weight): each for each in model.modules() if isinstance(each, MemoryStore)}
    state: Any = OrderedDict()
    state._metadata, tables = {}, set()
    for name, value in model.state_dict(keep_vars=True).items():
        tag = tag_of(value)
        if tag:
            tables.add(name)
            state._metadata[name.rpartition(".")[0]] = {"data_type": tag.config.data_type.name}
        if tag and tag.placement and not tag.placement.replicated:
            state[name] = _gather_table(stores[id(value)], tag.placement)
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


def _gather_table(store: MemoryStore, placement: Placement) -> Tensor:
    peers = placement.peers
    whole = torch.empty(store.whole_shape, dtype=store.dtype, device="cpu")
    for holder, piece in placement.pieces.items():
        columns = store.stored_columns(piece)
        for rows in row_blocks(store.config, piece.rows):
            is_ours = holder == peers.rank
            block = (
                plain(store.rows(rows))
                if is_ours
                else store.weight.new_empty(len(rows), len(columns))
            )
            peers.broadcast(block, holder, f"gathering table {store.config.name!r}")
            if len(columns) == whole.shape[1]:
                whole[rows.start : rows.stop] = block
            else:
                whole[rows.start : rows.stop, columns] = block.cpu()
    return whole
