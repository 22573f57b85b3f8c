"""Tables whose weight several collections share. The first collection's table is the owner."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from planner.spec.discovery import TableKey, find_shared_tables, table_weights
from sharding.tables.configs import init_range

_ROW_FIELDS = ("num_embeddings", "embedding_dim", "data_type", "padding_idx", "hash_ids", "dynamic")


def check_shared_tables(model: nn.Module, collections: Mapping[str, Any]) -> None:
    """Raise unless each shared weight means the same rows to all its tables."""
    infos = {(path, i.config.name): i for path, own in collections.items() for i in own._infos}
    shared = find_shared_tables(model)
    for user, owner in shared.items():
        pair = f"tables {_label(owner)} and {_label(user)} share a weight"
        beside = [key for key in (owner, *shared) if shared.get(key, key) == owner]
        if len(own := [name for path, name in beside if path == user[0]]) > 1:
            raise ValueError(
                f"tables {own} of {user[0]!r} share a weight; list all their features on one table"
            )
        is_unset = table_weights(collections[user[0]])[user[1]].is_meta
        first, second = (_row_settings(infos[key].config, is_unset) for key in (owner, user))
        for name in (name for name in first if first[name] != second[name]):
            raise ValueError(
                f"{pair}, but have {name}={first[name]} and {name}={second[name]}; give both "
                f"configs the same"
            )
        fused = [infos[key].fused for key in (owner, user)]
        if all(fused) and fused[0] != fused[1]:
            raise ValueError(
                f"{pair}, but have other optimizers in backward, {fused}; apply only one"
            )


def _row_settings(config: Any, is_unset: bool) -> dict[str, Any]:
    settings = {name: getattr(config, name) for name in _ROW_FIELDS}
    initial = {"init_fn": config.init_fn, "weight_init_min and _max": init_range(config)}
    return settings | initial if is_unset else settings


def _label(key: TableKey) -> str:
    return f"{key[1]!r} of {key[0]!r}"
