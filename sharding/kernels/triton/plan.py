"""What a collection's plan fixes, built once and kept on the tables' device."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sharding.kernels.jobs import BYTES, FP32, Ints, Records, record_type, words_of
from sharding.kernels.routing import RoutingTable
from sharding.kernels.triton.uploads import Uploads

# What a job reads. REQUEST: another rank's ids. CELL: this rank's own, in its own piece. RESULT:
# this rank's own, in the rows or sums that another returns. REPLICA: its distinct ids in a replica.
REQUEST, CELL, RESULT, REPLICA = range(4)
_PLACE = ("table", "first_cell", "first_row", "width", "row_bytes", "encoding", "band")
_DELIVERED = (*_PLACE, "tile", "lookup", "cell", "column", "out_column")
# A job, less what a batch changes.
TEMPLATE = record_type(
    *_DELIVERED,
    "role",
    "peer",
    "tile_width",
    "answers",  # Whether the job runs in the forward pass. A replica answers nobody.
    "pools",  # Whether its band takes the bags route.
    "chain",  # The jobs, from this one on, that pool into the same columns; 0 but for the first.
    "add",  # Whether those columns hold this rank's own share already.
    "key",  # The sort key of its table's first row here, in the update.
    "group",  # The columns of a tile whose gradients it returns; -1 for all but one of their jobs.
)


class DevicePlan:
    """A `RoutingTable`'s arrays on a device, and a template for every job of every stage.

    Attributes:
        band_starts: Each band's first row with all tables laid end to end, and then their end.
        table_keys: The sort key of each of this rank's pieces' first rows, and then their end.
        max_cell_jobs: The most lookup jobs that read one cell, one for each column range.
        returned_groups: The column ranges of tiles whose gradients are sent.
        mean_columns: For each pooled column, its lookup if that is averaged, and otherwise -1.
        lookup_encodings: Those of the lookup jobs; `result_encodings[pooled]`, of the results'.
        row_unit: The bytes of a stored row that can be copied at once.
        vector: How many values can be moved at once, by the widths and columns of every rank.
    """

    def __init__(self, routing: RoutingTable, device: torch.device) -> None:
        self.routing, self.device, self.upload = routing, device, Uploads(device)
        tables, tiles = routing.bands.tables, (routing.asked, routing.local)
        self.total_rows = int(tables["rows"].sum())
        self.has_padding = bool((tables["padding"] >= 0).any())
        self.has_hashing = bool(tables["hashed"].any())
        starts = (tables["rows"].cumsum() - tables["rows"])[routing.band_table]
        band_starts = np.append(starts + routing.bands.first_rows, self.total_rows)
        self.band_starts, self.tables = self._put(band_starts), self._put(tables)
        self.lookup_table = self._put(routing.lookup_table)
        self.asked, self.served = self._put(routing.asked), self._put(routing.served)
        ranks = np.arange(routing.world_size + 1)
        self.asked_edges = self._put(np.searchsorted(routing.asked["peer"], ranks))
        self.served_edges = self._put(np.searchsorted(routing.served["peer"], ranks))
        spans = self._returned_spans()
        self.asked_spans, self.returned_groups = self._put(spans), int(spans.sum())
        self.mean_columns = self._put(self._mean_columns())
        self.kept_cells = self._put(routing.kept["cell"])

        local, self.table_keys = routing.local, np.cumsum([0, *routing.piece_rows])
        self.max_cell_jobs = int(np.bincount(local["cell"]).max(initial=0))
        self.max_dim = int(routing.lookup_dims.max())
        edges = [
            each[name] for each in (local, routing.returned) for name in ("width", "out_column")
        ]
        self.vector = 1 if (np.concatenate(edges) % 4).any() else 4
        self.row_unit = 1 if any((each["row_bytes"] % 4).any() for each in tiles) else 4
        copies = [BYTES] * bool((routing.served["encoding"] != FP32).any())
        self.lookup_encodings = [*np.unique(local["encoding"]).tolist(), *copies]
        remote = routing.remote
        pooled = np.where(routing.band_pools[remote["band"]], FP32, remote["encoding"])
        self.result_encodings = [np.unique(each).tolist() for each in (remote["encoding"], pooled)]

        self.lookup_jobs = self._templates(self._lookup_templates())
        self.result_jobs = self._templates(self._result_templates())
        self.returned_jobs = self._templates(self._returned_templates())
        self.update_jobs = self._templates(self._update_templates())

    def _mean_columns(self) -> Ints:
        lookups = np.full(len(self.routing.lookup_dims), -1)
        for first, count in self.routing.mean_runs:
            lookups[first : first + count] = range(first, first + count)
        return np.repeat(lookups, self.routing.lookup_dims)

    def _put(self, array: Any) -> Tensor:
        flat = np.ascontiguousarray(array).view(np.int64)
        with torch.inference_mode(False):
            return torch.tensor(flat, dtype=torch.int64, device=self.device)

    def _templates(self, records: Records) -> Tensor:
        return self._put(records).view(len(records), words_of(TEMPLATE))

    @cached_property
    def lookup_sources(self) -> Ints:
        """The routing table's, in the order of `lookup_jobs`."""
        jobs, routing = self._lookup_templates(), self.routing
        ranks = np.where(jobs["role"] == REQUEST, jobs["peer"], routing.rank)
        return ranks * len(routing.band_table) + jobs["band"]

    def _returned_spans(self) -> Ints:
        """Return for each asked tile how many column ranges its gradients are summed in."""
        returned = self.routing.returned
        firsts = returned["tile"][returned["cell"] == returned["first_cell"]]
        return np.bincount(firsts, minlength=len(self.routing.asked)).astype(np.int64)

    def _lookup_templates(self) -> Records:
        served, local = self.routing.served, self.routing.local
        jobs = np.zeros(len(served) + len(local), TEMPLATE)
        jobs[served["lookup_slot"]] = _from_tiles(served, np.arange(len(served)), REQUEST)
        # Both orders go table by table, so each table's jobs keep its slots.
        jobs[np.sort(local["slot"])] = _chained(_templates_of(local, _DELIVERED, CELL))
        return jobs

    def _result_templates(self) -> Records:
        jobs, local = _chained(self._from_results(self.routing.remote)), self.routing.local
        jobs["add"] = np.isin(self._columns(jobs), self._columns(local))
        return jobs

    def _returned_templates(self) -> Records:
        jobs = self._from_results(self.routing.returned)
        # Groups are searched by their keys, which follow the send buffer.
        jobs = jobs[np.lexsort((jobs["cell"], jobs["column"], jobs["tile"]))]
        is_first = jobs["cell"] == jobs["first_cell"]
        jobs["group"] = np.where(is_first, is_first.cumsum() - 1, -1)
        return jobs

    def _update_templates(self) -> Records:
        routing = self.routing
        served, kept, asked = routing.served, routing.kept, routing.asked
        jobs = np.zeros(routing.update_edges[-1], TEMPLATE)
        jobs[served["update_slot"]] = _from_tiles(served, np.arange(len(served)), REQUEST)
        jobs[kept["slot"]] = _templates_of(kept, _DELIVERED, CELL)
        is_original = (asked["replicated"] != 0) & (asked["original"] == np.arange(len(asked)))
        replicas = np.flatnonzero(is_original)
        jobs[asked["update_slot"][replicas]] = _from_tiles(asked[replicas], replicas, REPLICA)
        jobs["key"] = self.table_keys[jobs["table"]]
        return jobs

    def _from_results(self, deliveries: Records) -> Records:
        jobs, tiles = _templates_of(deliveries, _DELIVERED, RESULT), self.routing.asked
        jobs["pools"] = self.routing.band_pools[jobs["band"]]
        jobs["peer"], jobs["tile_width"] = tiles["peer"][jobs["tile"]], tiles["width"][jobs["tile"]]
        return jobs

    def _columns(self, deliveries: Records) -> Ints:
        return self.routing.lookup_columns[deliveries["lookup"]] + deliveries["out_column"]


def _templates_of(records: Records, names: Sequence[str], role: int) -> Records:
    jobs = np.zeros(len(records), TEMPLATE)
    for name in names:
        jobs[name] = records[name]
    jobs["role"], jobs["answers"] = role, 1
    return jobs


def _from_tiles(tiles: Records, numbers: Ints, role: int) -> Records:
    jobs = _templates_of(tiles, (*_PLACE, "peer"), role)
    jobs["tile"], jobs["tile_width"], jobs["answers"] = (
        numbers,
        tiles["width"],
        1 - tiles["replicated"],
    )
    return jobs


def _chained(jobs: Records) -> Records:
    """Put next to each other the jobs that pool into the same columns, in the order given."""
    jobs = jobs[np.lexsort((jobs["out_column"], jobs["lookup"]))]
    is_first = np.diff(jobs["lookup"], prepend=-1) | np.diff(jobs["out_column"], prepend=-1)
    firsts = np.flatnonzero(is_first)
    jobs["chain"][firsts] = np.diff(firsts, append=len(jobs))
    return jobs
