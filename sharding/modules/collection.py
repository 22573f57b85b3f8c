"""What the unsharded collections share: their tables, and what wrapping needs to know of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from planner.spec.placement import Piece
from sharding.base.gate import LookupGate
from sharding.base.torch_compat import is_exporting, is_fx_tracing, under_activation_checkpoint
from sharding.base.tracing import LeafModule
from sharding.kernels.hashing import derive_key, hash_rows
from sharding.kernels.routing import Batch, bag_sizes
from sharding.modules.dynamic import find_rows, read_trained_rows
from sharding.optim.in_backward import step_after_gradient
from sharding.stages.inputs import TableIds, check_ids, read_batch, trace_batch
from sharding.tables.configs import FLOAT_DTYPES, TableConfig, checked_copies, is_mean, list_lookups
from sharding.tables.dynamic.store import dynamic_store
from sharding.tables.info import TableInfo, attach_info, table_info
from sharding.tables.shard import LocalShard, check_hashing, record_hashing, whole_piece


class Collection(LeafModule):
    """Named tables in one process. A subclass says how they are looked up."""

    _CONFIG: ClassVar[type[TableConfig]]
    _HOLDERS: ClassVar[str]
    _IS_FOR_SERVING: ClassVar[bool] = False
    # What results are cast to, where they are not left as computed.
    _output_dtype: torch.dtype | None = None
    # Whether it stands for one of TorchRec's, and returns TorchRec's containers.
    _is_torchrec = False
    _keeps_values = False

    def __init__(self, tables: Sequence[Any], device: torch.device | str | None) -> None:
        super().__init__()
        self._configs = checked_copies(tables, self._CONFIG)
        self._lookups, self._gate = list_lookups(self._configs), LookupGate()
        device = torch.get_default_device() if device is None else torch.device(device)
        # Drawn on `meta` too, so that building there changes no value in the model.
        seed = _draw_seed()
        self._infos: list[TableInfo] = []
        holders = nn.ModuleDict()
        for config in self._configs:
            if hasattr(holders, config.name):
                raise ValueError(f"{config.name!r} is a method of nn.ModuleDict; rename the table")
            columns = torch.arange(config.embedding_dim, device="cpu")
            key = derive_key(seed, config.name)
            self._infos.append(TableInfo(config, key, columns, is_for_serving=self._IS_FOR_SERVING))
            shard = self._build_shard(config, whole_piece(config), device)
            if device.type != "meta" or shard.dynamic:
                shard.initialise(self._infos[-1].key)
            # `nn.Embedding` would take a dynamic table's ids for rows.
            holder = holders[config.name] = shard if shard.dynamic else self._build_holder(shard)
            if shard.dynamic:
                shard.weight.requires_grad_(not self._IS_FOR_SERVING)
            if holder is not shard:
                holder.register_state_dict_post_hook(partial(record_hashing, config))
                holder.register_load_state_dict_pre_hook(partial(check_hashing, config))
        self.add_module(self._HOLDERS, holders)
        self._attach_infos()

    @property
    def device(self) -> torch.device:
        """The device of the tables."""
        return self._weights()[0].device

    def reset_parameters(self) -> None:
        """Give the tables, in place, the values that a collection built now would have."""
        if self.device.type == "meta" or self._keeps_values:
            return
        seed = _draw_seed()
        for config, weight in zip(self._configs, self._weights(), strict=True):
            form = self._build_shard(config, whole_piece(config), torch.device("meta"))
            form.weight, form.dynamic = weight, dynamic_store(weight)
            form.initialise(derive_key(seed, config.name))

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """Yield the modules. A listing of parameters comes through here, so mark any new ones."""
        # A tracer lists the parameters whenever one is read, and so would come back here.
        if not is_fx_tracing():
            self._attach_infos()
        return super().named_modules(*args, **kwargs)

    def _build_shard(self, config: TableConfig, piece: Piece, device: torch.device) -> LocalShard:
        """Return an unfilled shard for one piece of one of this collection's tables."""
        if config.data_type not in FLOAT_DTYPES:
            raise ValueError(
                f"table {config.name!r} is {config.data_type.name}, which cannot be trained; "
                f"build it in a float type and call quantize_inference_model"
            )
        return LocalShard(config, piece, device)

    def _build_holder(self, shard: LocalShard) -> nn.Module:
        """Return the module whose `weight` is the whole table in `shard`."""
        raise NotImplementedError

    def _weights(self) -> list[nn.Parameter]:
        return [holder.weight for holder in getattr(self, self._HOLDERS).values()]

    def _forward(self, features: Any) -> Any:
        """Do `forward`, once no tracer or compiler is in the way."""
        raise NotImplementedError

    def _gated_look_up(self, features: Any) -> tuple[Batch, Sequence[Tensor]]:
        if is_exporting():
            return self._look_up(features)
        with self._gate:
            return self._look_up(features)

    def _look_up(self, features: Any) -> tuple[Batch, Sequence[Tensor]]:
        """Return the checked input, and one matrix if pooled, else each lookup's rows."""
        raise NotImplementedError

    def _read_rows(self, config: TableConfig, weight: Tensor, ids: Tensor) -> Tensor:
        """Return each id's row, in FP32 at least."""
        if weight.dtype.itemsize == 2:
            return _WidenedRows.apply(weight, ids, config.padding_idx)
        return F.embedding(ids, weight, config.padding_idx, sparse=True)

    def _read_table(self, given: TableIds) -> Tensor:
        """Return each id's row, inside the gate. A dynamic table gives zeros for an id it lacks."""
        (_, ids, admits), info = given, self._infos[given.table]
        holder = getattr(self, self._HOLDERS)[info.config.name]
        if not info.config.dynamic:
            return self._read_rows(info.config, holder.weight, ids)
        weight, table = holder.weight, (holder.weight, info, holder.dynamic)
        trains = weight.requires_grad and torch.is_grad_enabled() and not is_exporting()
        admits = admits and trains and self.training
        if admits and under_activation_checkpoint():
            raise RuntimeError(
                f"activation checkpointing would look the ids of dynamic table "
                f"{info.config.name!r} up twice; call the collection outside checkpoint() and "
                f"pass its output in"
            )
        slots = find_rows(table, ids, admits=admits)
        if trains:
            return read_trained_rows(table, ids, slots, has_stamped=admits)
        rows = self._read_rows(info.config, weight.detach(), slots.clamp(min=0))
        return rows.where(slots[:, None] >= 0, 0)

    def _read_dynamic_rows(self, batch: Batch) -> dict[int, Tensor]:
        """Return each id's row, or zeros, for every lookup of a dynamic table."""
        found: dict[int, Tensor] = {}
        for number, config in enumerate(self._configs):
            if not config.dynamic:
                continue
            lookups = [n for n, each in enumerate(self._lookups) if each.table == number]
            parts = [batch.part(n)[0] for n in lookups]
            rows = self._read_table(TableIds(number, torch.cat(parts), admits=True))
            own = rows.split([each.shape[0] for each in parts])
            # Views from `split` could not be changed in place.
            found.update(
                zip(lookups, map(Tensor.clone, own) if len(own) > 1 else [rows], strict=True)
            )
        return found

    def _read_input(self, features: Any, *, pooled: bool, weighted: bool) -> Batch:
        if is_exporting():
            tables = self._configs, self._lookups
            return trace_batch(features, *tables, pooled=pooled, weighted=weighted)
        self._attach_infos()
        if self.device.type == "meta":
            raise RuntimeError(
                "this collection's tables are on the meta device and have no values; wrap the "
                "model in DistributedModelParallel, or build it on a real device"
            )
        batch = read_batch(features, self._lookups, self.device, pooled=pooled, weighted=weighted)
        check_ids(batch, self._configs, self._lookups)
        return batch

    def _attach_infos(self) -> None:
        """Mark the parameters again: copying, moving or assigning to a table makes a new one."""
        for weight, info in zip(self._weights(), self._infos, strict=True):
            if (other := table_info(weight)) is not info:
                if other and not other.placement:
                    # Another collection shares the weight, which has one optimizer and one key.
                    info.fused, info.key = info.fused or other.fused, other.key
                attach_info(weight, info)
                if info.fused:
                    step_after_gradient(weight, info)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        for weight, info in zip(self._weights(), self._infos, strict=True):
            if table_info(weight) is info:
                attach_info(weight, info)
        self._attach_infos()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_gate"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_tags" in state:  # As release 0.1.0 pickled it.
            state["_infos"] = state.pop("_tags")
        super().__setstate__(state)
        self._gate = LookupGate()
        self._infos = [
            replace(info, replaced=False, is_for_serving=self._IS_FOR_SERVING)
            for info in self._infos
        ]
        self._attach_infos()


@contextmanager
def keeping_tables(model: nn.Module) -> Iterator[None]:
    """Make `reset_parameters()` leave a model's collections alone, without copying their tables."""
    collections = [each for each in model.modules() if isinstance(each, Collection)]
    for each in collections:
        each._keeps_values = True
    try:
        yield
    finally:
        for each in collections:
            del each._keeps_values


def _draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def cast_output(output: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Return a collection's result in its output type, if it has one."""
    return output if dtype in (None, torch.float32) else output.to(dtype)


def table_rows(config: TableConfig, ids: Tensor) -> Tensor:
    """Return the row that each id reads."""
    return hash_rows(ids, config.num_embeddings) if config.hash_ids else ids


class _WidenedRows(torch.autograd.Function):
    """Rows of a 16-bit table in FP32. A plain cast would round their gradients to 16 bits."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding_idx: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding_idx = weight.shape, -1 if padding_idx is None else padding_idx
        return weight.index_select(0, ids).float()

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, None, None]:
        (ids,) = ctx.saved_tensors
        moves = ids != ctx.padding_idx
        sparse = torch.sparse_coo_tensor(
            ids[moves][None], gradients[moves], ctx.shape, check_invariants=False
        )
        return sparse, None, None


def pool_rows(
    config: TableConfig, rows: Tensor, ids: Tensor, lengths: Tensor, weights: Tensor | None
) -> Tensor:
    """Return each bag's sum or mean, `[bags, dim]`, from each id's row. An empty bag gives 0."""
    if config.padding_idx is not None:
        rows = rows.where((ids != config.padding_idx)[:, None], 0)
    if weights is not None:
        rows = rows * weights[:, None]
    bags = torch.repeat_interleave(lengths, output_size=ids.shape[0])
    sums = rows.new_zeros(lengths.shape[0], rows.shape[1])
    # On CUDA only the first form sums in a fixed order.
    sums = sums.index_put((bags,), rows, True) if rows.is_cuda else sums.index_add(0, bags, rows)
    if not is_mean(config):
        return sums
    return sums / bag_sizes(ids, lengths, config.padding_idx).clamp(min=1)[:, None]
