"""Giving a sharded model its values: rank 0's where it has any, and initial ones elsewhere."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sharding.comm.context import ShardingContext
from sharding.modules.initial import row_blocks
from sharding.modules.sharded import ShardedCollection
from sharding.modules.tags import tag_of
from sharding.modules.unsharded import Collection
from sharding.stores.memory import MemoryStore
from sharding.torch_private import version_of


def fill_tables(
    pairs: Sequence[tuple[Collection, ShardedCollection[Any]]], peers: ShardingContext
) -> None:
    """Fill each sharded collection from the unsharded one beside it. Collective."""
    tables = [
        table
        for source, sharded in pairs
        for table in zip(source._weights(), sharded._site.stores, sharded._site.tags, strict=True)
    ]
    of_rank_0 = peers.gather([(tag.key, weight.is_meta) for weight, _, tag in tables], "wrapping")[
        0
    ]
    unset = []
    for (weight, store, tag), (key, is_meta) in zip(tables, of_rank_0, strict=True):
        tag.key = key
        if is_meta:
            unset.append((store, tag.key))
            if weight.is_meta and version_of(weight):
                warnings.warn(
                    f"table {tag.config.name!r} was written to on the meta device, which keeps no "
                    f"values, so it gets its default ones; set init_fn in its config, or load the "
                    f"weights after wrapping",
                    stacklevel=3,
                )
            continue
        send_table(weight, store, peers)

    def initialise() -> None:
        for store, key in unset:
            store.initialise(key)

    peers.run_and_sync_errors(initialise, "initialising tables")


def send_table(whole: Tensor | None, store: MemoryStore, peers: ShardingContext) -> None:
    """Fill every rank's piece from rank 0's whole table, a block at a time. Collective."""
    for rows in row_blocks(store.config, range(store.config.num_embeddings)):
        if peers.rank == 0 and whole is not None:
            block = (
                whole.detach()[rows.start : rows.stop].to(peers.device, store.dtype).contiguous()
            )
        else:
            block = store.weight.new_empty(len(rows), store.whole_shape[1])
        peers.broadcast(block, 0, "wrapping")
        store.write(rows, block)


def materialise_dense(model: nn.Module, device: torch.device) -> None:
    """Give the dense tensors on `meta` memory and initial values, children before parents.

    The parameters stay the same objects, so that ties between them, and references, hold.
    """
    filled = {id(t) for _, t in _tensors(model, recurse=True) if not t.is_meta and not tag_of(t)}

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
    with torch.no_grad():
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
