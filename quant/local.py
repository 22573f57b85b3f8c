"""A quantized collection whose shards lie on several devices of one process."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from planner.spec.discovery import table_configs
from planner.spec.placement import ModulePlan
from quant.modules import QuantCollection, copy_ids
from sharding.base.gate import LookupGate
from sharding.base.jagged import KeyedJaggedTensor
from sharding.comm.context import local_contexts
from sharding.comm.transport import Awaitable
from sharding.modules.embedding import SequenceMetadata
from sharding.modules.operator_io import result_form
from sharding.modules.operators import CollectionOperator
from sharding.modules.sharded import shard_collection
from sharding.stages.input_dist import Requests, input_dist
from sharding.stages.inputs import TableIds
from sharding.stages.lookup import Results, lookup
from sharding.stages.output_dist import output_dist
from sharding.stages.state import CollectionState
from sharding.tables.boxes import Box, Part
from sharding.tables.changes import before_overwriting
from sharding.tables.dynamic.state_dicts import ENTRIES, ROW_ENTRIES, load_with_ids
from sharding.tables.info import TableInfo, attach_info
from sharding.tables.initial import row_blocks
from sharding.tables.piece_tensor import parts_of
from sharding.tables.shard import LocalShard, row_metadata, type_mismatch
from sharding.tables.torchrec_rows import convert_state_dict, warn_if_ambiguous
from sharding.tables.virtual_tensor import SpreadTensor


class SpreadTable(nn.Module):
    """Holds one table's `weight`, which stands for the pieces in `shards`, one a rank."""

    def __init__(self, shards: Sequence[LocalShard], info: TableInfo) -> None:
        super().__init__()
        self.shards = tuple(shards)
        whole = SpreadTensor(
            shards[0].whole_shape, shards[0].weight, partial(_parts, shards, "weight")
        )
        self.weight = nn.Parameter(whole, requires_grad=False)
        attach_info(self.weight, info)
        if store := shards[0].dynamic:
            shape = shards[0].whole_shape[:1]
            self.ids, self.stamps = (
                SpreadTensor(shape, store.ids, partial(_parts, shards, name))
                for name in ROW_ENTRIES
            )
            self.header = store.header

    def _dynamic_entries(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in ENTRIES if self.shards[0].dynamic}

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and "weight" in self._parameters:
            raise ValueError(
                f"the weight of sharded table {self.shards[0].config.name!r} cannot be replaced; "
                f"change it in place, or with load_state_dict"
            )
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return "; ".join(f"{shard.weight.device}: {shard.extra_repr()}" for shard in self.shards)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: each for name, each in self._dynamic_entries().items()})
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]].update(row_metadata(self.shards[0].config))

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, *rest: Any
    ) -> None:
        if f"{prefix}weight" in state_dict:
            before_overwriting(self.weight)
        load_weight = partial(self._load_weight, state_dict, prefix, metadata, *rest)
        stores = [shard.dynamic for shard in self.shards if shard.dynamic]
        load_with_ids(load_weight, stores, self._dynamic_entries, state_dict, prefix, *rest[-3:])

    def _load_weight(self, state_dict: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        given = state_dict.get(key := f"{prefix}weight")
        if isinstance(given, Tensor) and (
            problem := type_mismatch(self.shards[0].config, given, metadata)
        ):
            rest[-1].append(f"{key} {problem}")
        else:
            warn_if_ambiguous(self.shards[0].config, key, given, metadata)
            # Without the metadata, `assign=True` copies into the pieces too.
            super()._load_from_state_dict(state_dict, prefix, {}, *rest)


class LocalCollection(nn.Module):
    """Runs every rank's stages in turn. Rank 0 has the batch, and the others only answer.

    Calls share nothing that they write to, so any number of threads may make them at once.
    """

    def __init__(
        self, source: QuantCollection, path: str, plan: ModulePlan, devices: Sequence[torch.device]
    ) -> None:
        super().__init__()
        where = {"path": path, "plan": plan, "optimizer": None, "state_room_bytes": ()}
        # In a tuple, so that the pieces are not registered beside the whole tables.
        self._ranks = tuple(
            shard_collection(source, context=p, **where) for p in local_contexts(devices)
        )
        states, tables = [rank._state for rank in self._ranks], nn.ModuleDict()
        for index, (old, weight) in enumerate(zip(source._infos, source._weights(), strict=True)):
            shards = [state.shards[index] for state in states]
            for shard in shards:
                _fill(shard, weight, old.key)
            tables[old.config.name] = SpreadTable(shards, copy.copy(old))
        for state in states:
            state.register()
        self.add_module(source._HOLDERS, tables)
        self.train(source.training)
        self._gate = LookupGate()
        self._operator = CollectionOperator(self._forward, result_form(source), states[0])
        nothing = torch.zeros(0, dtype=torch.int64, device="cpu")
        keys = dict.fromkeys(each.feature for each in source._lookups)
        self._no_samples = KeyedJaggedTensor(list(keys), nothing, lengths=nothing)

    @property
    def device(self) -> torch.device:
        """The device of the results."""
        return self._ranks[0].device

    def output_dtype(self) -> torch.dtype:
        """Return the type of the results."""
        return self._ranks[0].output_dtype()

    def input_dist(self, features: KeyedJaggedTensor) -> Awaitable[list[Requests]]:
        """Check the ids and send them to their devices. `wait()` raises for bad input."""
        batches = [features, *[self._no_samples] * (len(self._ranks) - 1)]
        started = list(map(input_dist, self._sites_for_one_call(), batches))
        return Awaitable(lambda: [each.wait() for each in started])

    def lookup(self, requests: Sequence[Requests]) -> list[Results]:
        """Read each device's pieces."""
        with self._gate:
            return [lookup(each.state, each) for each in requests]

    def output_dist(self, results: Sequence[Results]) -> Awaitable[Any]:
        """Bring the results to the first device. `wait()` gives the collection's output."""
        outputs, *_ = [output_dist(each.requests.state, each) for each in results]
        return Awaitable(lambda: self._ranks[0]._label(outputs.wait(), results[0].requests.batch))

    def forward(self, features: KeyedJaggedTensor) -> Any:
        """Return what the unsharded collection would."""
        return self._operator(self._forward, features)

    def _forward(self, features: KeyedJaggedTensor) -> Any:
        return self.output_dist(self.lookup(self.input_dist(features).wait())).wait()

    def _read_table(self, ids: TableIds) -> Tensor:
        """Return each id's row, inside the gate."""
        states = self._sites_for_one_call()
        others = [ids._replace(ids=ids.ids[:0].to(s.context.device)) for s in states[1:]]
        started = list(map(input_dist, states, [ids, *others]))
        results = list(map(lookup, states, [each.wait() for each in started]))
        outputs, *_ = map(output_dist, states, results)
        return outputs.wait()[ids.first_lookup(states[0].lookups)]

    def _sites_for_one_call(self) -> list[CollectionState]:
        """Return the ranks' states, with a transport and call numbers of their own."""
        states, devices = [], [rank.device for rank in self._ranks]
        everyone = local_contexts(devices, [rank._state.context.buffers for rank in self._ranks])
        for rank, context in zip(self._ranks, everyone, strict=True):
            rank._state.tables()
            states.append(rank._state.with_context(context))
        return states

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        convert_state_dict(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._ranks[0]._refuse_conversion(fn)
        return self

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "a sharded collection cannot be copied or pickled; save its state dict, or copy the "
            "model before shard_quant_model"
        )


class LocalEmbeddingCollection(LocalCollection, SequenceMetadata):
    """The form that `shard_quant_model` gives a `QuantEmbeddingCollection`."""

    def embedding_configs(self) -> list[Any]:
        """Return the tables' configs."""
        return table_configs(self._ranks[0])

    def need_indices(self) -> bool:
        """Whether results carry their ids."""
        return self._ranks[0]._need_indices


class LocalEmbeddingBagCollection(LocalCollection):
    """The form that `shard_quant_model` gives a `QuantEmbeddingBagCollection`."""

    def embedding_bag_configs(self) -> list[Any]:
        """Return the tables' configs."""
        return table_configs(self._ranks[0])

    def is_weighted(self) -> bool:
        """Whether the input's weights are applied."""
        return self._ranks[0]._state.weighted


def _fill(shard: LocalShard, whole: Tensor, key: int) -> None:
    if whole.is_meta:
        shard.initialise(key)
        return
    for rows in row_blocks(shard.config, shard.piece.rows):
        shard.write(rows, whole.detach()[rows.start : rows.stop])
    copy_ids(shard, whole)


def _parts(shards: Sequence[LocalShard], entry: str) -> list[Part]:
    """Return every piece's parts of an entry. Of replicas, the first speaks for all."""
    parts, spoken_for = [], set[Box]()
    for shard in shards:
        for part in parts_of(
            shard.whole_weight() if entry == "weight" else shard.dynamic_entries()[entry]
        ):
            parts.append(part._replace(is_primary=part.is_primary and part.box not in spoken_for))
            spoken_for.update([part.box] * part.is_primary)
    return parts
