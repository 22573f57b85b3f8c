"""The unsharded quantized collections."""

from collections.abc import Sequence
from operator import is_not
from typing import Any

import torch
from torch import Tensor, nn

from planner.spec.placement import Piece
from quant.codec import decode
from quant.store import QuantizedStore
from sharding.comm.context import ShardingContext
from sharding.kernels import ReferenceBackend, select_backend
from sharding.kernels.routing import Batch
from sharding.modules.configs import FLOAT_DTYPES, EmbeddingBagConfig, EmbeddingConfig, TableConfig
from sharding.modules.eager import run_eagerly
from sharding.modules.embedding import EmbeddingCollection
from sharding.modules.embedding_bag import EmbeddingBagCollection
from sharding.modules.inputs import view_batch
from sharding.modules.unsharded import Collection
from sharding.stages.lookup import look_up_alone
from sharding.stages.site import Site, whole_tables
from sharding.stores.memory import MemoryStore
from sharding.torch_private import is_exporting


class QuantCollection(Collection):
    """Stores a collection's tables as packed rows, and reads them from any number of threads."""

    _IS_FOR_SERVING = True
    _output_dtype: torch.dtype = torch.float32
    _site: Site | None = None

    def output_dtype(self) -> torch.dtype:
        """Return the type of the results. Sums are made in FP32, and rounded once."""
        return self._output_dtype

    def _build_store(self, config: TableConfig, piece: Piece, device: torch.device) -> MemoryStore:
        return QuantizedStore(config, piece, device)

    def _build_holder(self, store: MemoryStore) -> nn.Module:
        return store

    def _read_rows(self, config: TableConfig, weight: Tensor, ids: Tensor) -> Tensor:
        return decode(weight.index_select(0, ids), config.data_type, config.embedding_dim)

    def _look_up(self, features: Any) -> tuple[Batch, Sequence[Tensor]]:
        if not is_exporting() and (found := run_eagerly(self._by_kernels, features)):
            return found
        return super()._look_up(features)

    def _by_kernels(self, features: Any) -> tuple[Batch, Sequence[Tensor]] | None:
        """Return what `_look_up` does, or `None` where it takes plain torch operators."""
        if (site := self._tuned_site()) is None:
            return None
        options = {"pooled": site.pooled, "weighted": site.weighted}
        batch = view_batch(features, self._lookups, site.peers.device, **options)
        if batch.weights is not None and batch.weights.requires_grad and torch.is_grad_enabled():
            return None
        return batch, look_up_alone(site, batch)

    def _tuned_site(self) -> Site | None:
        """Return the tables as a world of one, if they lie as the tuned kernels need."""
        site, weights = self._site, self._weights()
        is_current = site and site.peers.device == weights[0].device
        if not site or not is_current or any(map(is_not, weights, site.weights)):
            if select_backend(weights[0].device) is ReferenceBackend:
                self._site = None
                return None
            site = self._site = self._build_site()
        try:
            site.tables()
        except ValueError:
            return None
        return site

    def _build_site(self) -> Site:
        self._tag_weights()
        return Site(
            path="",
            configs=self._configs,
            lookups=self._lookups,
            plan=whole_tables(self._configs),
            stores=list(getattr(self, self._HOLDERS).values()),
            tags=self._tags,
            peers=ShardingContext(None, self.device, None),
            optimizer=None,
            pooled=hasattr(self, "is_weighted"),
            weighted=getattr(self, "_is_weighted", False),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_site"}


class QuantEmbeddingCollection(QuantCollection, EmbeddingCollection):
    """An `EmbeddingCollection` for inference, with each table stored in its `data_type`."""

    def __init__(
        self,
        tables: Sequence[EmbeddingConfig],
        device: torch.device | str | None = None,
        need_indices: bool = False,
        output_dtype: torch.dtype = torch.float32,
    ) -> None:
        check_output_dtype(output_dtype)
        EmbeddingCollection.__init__(self, tables, device, need_indices)
        self._output_dtype = output_dtype


class QuantEmbeddingBagCollection(QuantCollection, EmbeddingBagCollection):
    """An `EmbeddingBagCollection` for inference, with each table stored in its `data_type`."""

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        is_weighted: bool = False,
        device: torch.device | str | None = None,
        output_dtype: torch.dtype = torch.float32,
    ) -> None:
        check_output_dtype(output_dtype)
        EmbeddingBagCollection.__init__(self, tables, is_weighted, device)
        self._output_dtype = output_dtype


def check_output_dtype(dtype: torch.dtype) -> None:
    """Raise unless results can have this type."""
    if dtype not in FLOAT_DTYPES.values():
        raise ValueError(f"output_dtype must be one of {list(FLOAT_DTYPES.values())}, got {dtype}")
