"""A collection's results, in our containers or in TorchRec's.

TorchRec's sharded collections return something to `wait()` for. Ours are ready, but answer to it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from torch import Tensor

from sharding.sparse.jagged import JaggedTensor
from sharding.sparse.keyed import KeyedTensor
from sharding.torch_private import register_mapping


class Sequences(dict[str, JaggedTensor]):
    """Each feature's rows."""

    def wait(self) -> Self:
        """Return this, which is ready."""
        return self


register_mapping(Sequences)


def keyed_result(keys: list[str], dims: list[int], values: Tensor, *, is_torchrec: bool) -> Any:
    """Return pooled vectors under their keys."""
    if not is_torchrec:
        return KeyedTensor(keys, dims, values)
    from torchrec.sparse.jagged_tensor import KeyedTensor as Theirs

    result = Theirs(keys, dims, values)
    # Returning the result itself would make a cycle, and keep the step's memory until a collection.
    result.wait = partial(Theirs, keys, dims, values)
    return result


def jagged_result(parts: Sequence[Tensor | None], *, is_torchrec: bool) -> Any:
    """Return values, weights and lengths as a jagged tensor."""
    kind: Any = JaggedTensor
    if is_torchrec:
        from torchrec.sparse.jagged_tensor import JaggedTensor as kind  # type: ignore[no-redef]
    return kind(*parts)
