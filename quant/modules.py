"""The unsharded quantized collections, and the shard that holds packed rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from operator import is_not
from typing import Any, Self

import torch
from torch import Tensor, nn

from planner.spec.discovery import table_configs
from planner.spec.options import IGNORED, torchrec_options
from planner.spec.placement import Piece
from planner.spec.tables import SCALE_AND_BIAS_BYTES, DataType
from quant.codec import check_bounds, decode, encode, row_bounds, stored_dtype
from quant.float_tables import Block, shard_blocks, table_weights
from quant.widths import as_data_type
from sharding.adapters.collections import convert_collection
from sharding.base.eager import run_eagerly
from sharding.base.torch_compat import is_exporting
from sharding.comm.context import ShardingContext
from sharding.kernels import ReferenceBackend, select_backend
from sharding.kernels.jobs import Ints
from sharding.kernels.routing import Batch
from sharding.modules.collection import Collection
from sharding.modules.embedding import EmbeddingCollection
from sharding.modules.embedding_bag import EmbeddingBagCollection
from sharding.stages.inputs import view_batch
from sharding.stages.lookup import look_up_alone
from sharding.stages.state import CollectionState, whole_tables
from sharding.tables.configs import FLOAT_DTYPES, EmbeddingBagConfig, EmbeddingConfig, TableConfig
from sharding.tables.dynamic.store import dynamic_store
from sharding.tables.info import TableInfo
from sharding.tables.initial import initial_rows
from sharding.tables.shard import LocalShard, whole_piece
from sharding.tables.torchrec_rows import convert_state_dict

Tables = Sequence[tuple[TableInfo, Tensor]]
_takes_torchrec_options = torchrec_options(
    "table_name_to_quantized_weights register_tbes quant_state_dict_split_scale_bias "
    "row_alignment cache_features_order",
    table_name_to_quantized_weights="use from_float, or load_state_dict",
    register_tbes=IGNORED,
    quant_state_dict_split_scale_bias="leave it out: load_state_dict takes either form",
    row_alignment=IGNORED,
    cache_features_order=IGNORED,
)


class QuantizedShard(LocalShard):
    """Packed rows. A column shard keeps the bytes with its codes, and the row's scale and bias.

    So its bytes are always some of the unsharded row's, wherever the columns are cut.
    """

    @property
    def dtype(self) -> torch.dtype:
        return stored_dtype(self.config.data_type)

    def stored_columns(self, piece: Piece) -> list[int]:
        data_type, dim = self.config.data_type, self.config.embedding_dim
        codes = sorted({column // data_type.packing for column in piece.columns})
        end = -(-dim // data_type.packing)
        return [*codes, *range(end, end + SCALE_AND_BIAS_BYTES * data_type.is_quantized)]

    def initial_block(self, key: int, rows: range | Tensor, device: torch.device) -> Tensor:
        config = self.config
        columns = torch.arange(config.embedding_dim, device=device)
        values = initial_rows(config, key, rows, columns)
        bounds = row_bounds(values)
        check_bounds(bounds, config.name, int(rows[0]), config.data_type)
        return encode(values, config.data_type, bounds)[:, self.stored_columns(self.piece)]

    def encode_rows(self, values: Tensor, rows: Ints, output_dtype: torch.dtype) -> Tensor:
        bounds = row_bounds(values := values.float())
        check_bounds(bounds, self.config.name, rows, self.config.data_type, output_dtype)
        return encode(values, self.config.data_type, bounds)


class QuantCollection(Collection):
    """Stores a collection's tables as packed rows, and reads them from any number of threads."""

    _IS_FOR_SERVING = True
    _output_dtype: torch.dtype = torch.float32
    _state: CollectionState | None = None
    # Takes the features and the tables, if `torch.export` is to record a call as one operator.
    _exported_call: Callable[[Any, list[nn.Parameter]], Any] | None = None

    @classmethod
    def from_float(cls, module: nn.Module, use_precomputed_fake_quant: bool = False) -> Self:
        """Return a quantized copy of an unsharded float collection, ours or TorchRec's.

        `module.qconfig` gives the types: its `weight` the tables', with any exceptions in its
        `per_table_weight_dtype`, and its `activation` the results'. The last argument is ignored.
        """
        what, source = f"{cls.__name__}.from_float", convert_collection("", module)
        is_same_kind = isinstance(source, Collection) and source._HOLDERS == cls._HOLDERS
        if not is_same_kind or source._IS_FOR_SERVING:
            raise TypeError(
                f"{what} takes an unsharded float {cls._CONFIG.__name__.removesuffix('Config')}"
                f"Collection, got a {type(module).__name__}; use quantize_inference_model"
            )
        if (qconfig := getattr(module, "qconfig", None)) is None:
            raise ValueError(
                f"{what} needs module.qconfig; set it, or use quantize_inference_model"
            )
        widths, tables = getattr(qconfig, "per_table_weight_dtype", None), table_weights("", source)
        default = qconfig.weight().dtype
        types = [as_data_type((widths or {}).get(c.name, default)) for c in source._configs]
        return cls._on_meta(source, tables, types, qconfig.activation().dtype)._fill_from(tables)

    @classmethod
    def _on_meta(
        cls: Any, source: Any, tables: Tables, types: Sequence[DataType], output_dtype: torch.dtype
    ) -> Any:
        """Return an empty quantized collection with the tables, options and keys of `source`."""
        configs = [
            replace(c, data_type=t) for c, t in zip(table_configs(source), types, strict=True)
        ]
        option = "is_weighted" if hasattr(source, "is_weighted") else "need_indices"
        options = {option: getattr(source, option)(), "output_dtype": output_dtype}
        # Building a collection draws a seed, and quantizing should leave the generator alone.
        with torch.random.fork_rng(devices=[]):
            target = cls(configs, device="meta", **options)
        for info, (old, _) in zip(target._infos, tables, strict=True):
            info.key = old.key
        target._is_torchrec = source._is_torchrec
        return target.train(source.training)

    def _fill_from(self, tables: Tables) -> Self:
        """Quantize those of some unsharded float tables that have values, and return this."""
        for config, (info, weight) in zip(self._configs, tables, strict=True):
            if not weight.is_meta:
                shard = self._build_shard(config, whole_piece(config), weight.device)
                fill_shard(shard, shard_blocks(info, weight), self._output_dtype)
                copy_ids(shard, weight)
                getattr(self, self._HOLDERS)[config.name] = shard
        self._attach_infos()
        return self

    def output_dtype(self) -> torch.dtype:
        """Return the type of the results. Sums are made in FP32, and rounded once."""
        return self._output_dtype

    def _build_shard(self, config: TableConfig, piece: Piece, device: torch.device) -> LocalShard:
        return QuantizedShard(config, piece, device)

    def _build_holder(self, shard: LocalShard) -> nn.Module:
        return shard

    def _read_rows(self, config: TableConfig, weight: Tensor, ids: Tensor) -> Tensor:
        return decode(weight.index_select(0, ids), config.data_type, config.embedding_dim)

    def _forward(self, features: Any) -> Any:
        if self._exported_call is not None and is_exporting():
            return self._exported_call(features, self._weights())
        return super()._forward(features)

    def _look_up(self, features: Any) -> tuple[Batch, Sequence[Tensor]]:
        if not is_exporting() and (found := run_eagerly(self._by_kernels, features)):
            return found
        return super()._look_up(features)

    def _by_kernels(self, features: Any) -> tuple[Batch, Sequence[Tensor]] | None:
        """Return what `_look_up` does, or `None` where it takes plain torch operators."""
        if (state := self._tuned_state()) is None:
            return None
        options = {"pooled": state.pooled, "weighted": state.weighted}
        batch = view_batch(features, self._lookups, state.context.device, **options)
        if batch.weights is not None and batch.weights.requires_grad and torch.is_grad_enabled():
            return None
        return batch, look_up_alone(state, batch)

    def _tuned_state(self) -> CollectionState | None:
        """Return the tables as a world of one, if they lie as the tuned kernels need."""
        state, weights = self._state, self._weights()
        is_current = state and state.context.device == weights[0].device
        if not state or not is_current or any(map(is_not, weights, state.weights)):
            if select_backend(weights[0].device) is ReferenceBackend:
                self._state = None
                return None
            state = self._state = self._build_state()
        try:
            state.tables()
        except ValueError:
            return None
        return state

    def _build_state(self) -> CollectionState:
        self._attach_infos()
        return CollectionState(
            path="",
            configs=self._configs,
            lookups=self._lookups,
            plan=whole_tables(self._configs),
            shards=list(getattr(self, self._HOLDERS).values()),
            infos=self._infos,
            context=ShardingContext(None, self.device, None),
            optimizer=None,
            pooled=hasattr(self, "is_weighted"),
            weighted=getattr(self, "_is_weighted", False),
        )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        convert_state_dict(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_state"}


@_takes_torchrec_options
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


@_takes_torchrec_options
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


def fill_shard(shard: LocalShard, blocks: Iterable[Block], output_dtype: torch.dtype) -> None:
    """Quantize blocks of float rows into a shard, or raise for a row that cannot be."""
    name, data_type = shard.config.name, shard.config.data_type
    for first_row, values, bounds in blocks:
        check_bounds(bounds, name, first_row, data_type, output_dtype)
        rows = range(first_row, first_row + len(values))
        shard.rows(rows).copy_(encode(values, data_type, bounds))


def copy_ids(shard: LocalShard, weight: Tensor) -> None:
    """Give a dynamic table's shard the ids of a weight that has all of its rows."""
    if shard.dynamic and (source := dynamic_store(weight)):
        shard.dynamic.copy_from(source)


def check_output_dtype(dtype: torch.dtype) -> None:
    """Raise unless results can have this type."""
    if dtype not in FLOAT_DTYPES.values():
        raise ValueError(f"output_dtype must be one of {list(FLOAT_DTYPES.values())}, got {dtype}")
