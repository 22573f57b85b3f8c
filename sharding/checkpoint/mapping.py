"""Serving a table straight from a checkpoint's file, with no copy in the process's own memory."""

from torch import Tensor

from sharding.checkpoint.contents import Contents
from sharding.checkpoint.manifest import Key
from sharding.checkpoint.reading import Checkpoint
from sharding.state.boxes import Part, intersect
from sharding.state.pieces import parts_of
from sharding.stores.cache.tensor import CachedTensor
from sharding.stores.memory import MemoryStore


def map_pieces(
    checkpoint: Checkpoint, key: Key, contents: Contents, name: str, target: Tensor
) -> list[Part]:
    """Map the pieces of a serving table that lie whole in a file. Return the parts left."""
    holder = contents.model.get_submodule(name.rpartition(".")[0])
    stores = [holder] if isinstance(holder, MemoryStore) else getattr(holder, "stores", ())
    if not stores or not contents.tags[name].is_for_serving:
        return parts_of(target)
    stored, left = checkpoint.manifest.tensors[key], []
    for store in stores:
        box = (store.piece.rows, range(stored.shape[1]))
        chunk = next((each for each in stored.chunks if intersect(each.box, box) == box), None)
        weight = store.weight
        if (
            chunk
            and weight.is_cpu
            and not isinstance(weight, CachedTensor)
            and (weight.dtype, weight.shape[1]) == (stored.dtype, len(box[1]))
        ):
            weight.data = checkpoint.mapped_rows(key, chunk, box[0])
        else:
            left += parts_of(store.whole_weight())
    return left
