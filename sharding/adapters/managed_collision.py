"""Taking the tables of TorchRec's managed-collision collections as dynamic tables."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from planner.torchrec import is_torchrec
from sharding.base.torch_compat import has_forward_hooks
from sharding.modules.collection import Collection
from sharding.modules.dynamic import find_rows

# Fills the unused places of `MCHManagedCollisionModule`'s list of ids.
_NO_ID = 2**63 - 1


class ManagedCollisionAdapter(nn.Module):
    """Stands where a managed-collision collection stood, around one with dynamic tables."""

    def __init__(self, collection: nn.Module) -> None:
        super().__init__()
        # TorchRec's name, which is a part of the tables' names.
        self._embedding_module = collection
        self.training = collection.training

    @property
    def _embedding_collection(self) -> nn.Module:
        return self._embedding_module

    _embedding_bag_collection = _embedding_collection

    def forward(self, features: Any, mutate_miss_lengths: bool = True) -> tuple[Any, None]:
        """Return the collection's result, and `None` for the remapped features."""
        return self._embedding_module(features), None


def check_managed(path: str, managed: Any) -> None:
    """Raise unless dynamic tables can stand in for a managed-collision collection."""
    what = f"{type(managed).__name__} at {path!r}"
    is_plain = type(managed).forward.__module__ == "torchrec.modules.mc_embedding_modules"
    if not is_plain or any(map(has_forward_hooks, managed.modules())):
        raise TypeError(
            f"{what} has a forward or a hook of its own, which sharding would drop; put it in a "
            f"module that holds the collection"
        )
    if managed._return_remapped_features:
        raise ValueError(
            f"{what} has return_remapped_features=True, but a dynamic table keeps its slots to "
            f"itself; leave that out, and read the ids held with sharding.dynamic_rows"
        )


def keep_learnt_rows(path: str, managed: Any, weights: dict[str, Tensor], ours: Collection) -> None:
    """Give our tables the ids that TorchRec's modules have mapped so far, with their rows."""
    modules = managed._managed_collision_collection._managed_collision_modules
    for weight, info in zip(ours._weights(), ours._infos, strict=True):
        name = info.config.name
        ids, rows = _learnt_ids(f"table {name!r} of {path!r}", modules[name])
        if len(ids) and not weight.is_meta:
            table = weight, info, weight._store  # type: ignore[attr-defined]
            with warnings.catch_warnings(action="ignore"):
                slots = find_rows(table, ids.to(weight.device), admits=True)
            kept = slots >= 0
            weight.data[slots[kept]] = (
                weights[name].detach()[rows.to(weight.device)[kept]].to(weight)
            )
            # They count as seen in a step that has ended.
            table[2].expect_update(weight)
            table[2].end_update()
            if dropped := int((~kept).sum()):
                warnings.warn(
                    f"table {name!r} of {path!r} drops {dropped:,} of its {len(ids):,} ids, whose "
                    f"buckets are full, since TorchRec's table was nearly full",
                    stacklevel=1,
                )


def _learnt_ids(what: str, module: Any) -> tuple[Tensor, Tensor]:
    """Return the ids that a module has mapped, and the row of each."""
    nothing = torch.zeros(0, dtype=torch.int64, device="cpu")
    if is_torchrec(module, "MCHManagedCollisionModule"):
        ids, is_raw = module._mch_sorted_raw_ids, module._input_hash_func is None
        if ids.is_meta or not (held := ids != _NO_ID).any():
            return nothing, nothing
        if is_raw:
            return ids[held], module._mch_remapped_ids_mapping[held]
    elif is_torchrec(module, "HashZchManagedCollisionModule"):
        ids = module._hash_zch_identities
        if ids.is_meta or (ids == -1).all():
            return nothing, nothing
    else:
        raise TypeError(
            f"{what} has a {type(module).__name__}, whose mapping of ids would be dropped; use "
            f"MCHManagedCollisionModule, or dynamic=DynamicIds() in shardwise's config"
        )
    raise ValueError(
        f"{what} has been trained, but its {type(module).__name__} keeps only hashes of the ids, "
        f"so its rows cannot be carried over; wrap a new model, or go on with TorchRec"
    )
