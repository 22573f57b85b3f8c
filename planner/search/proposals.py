"""Choosing a sharding option for every table, under limits on the size of a piece.

Small pieces balance well but cost more, so several limits are proposed.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from planner.cost import work as w
from planner.cost.model import CostModel
from planner.cost.workload import Flags, Floats, Ints, Records
from planner.search.enumerator import enumerate_options, with_short_ranges
from planner.search.piece_limits import STRICT_PENALTY, promising_excesses, ranked_prices
from planner.search.stage_groups import GROUPS

_PROMISING_LIMITS = 8
# A table is heavy if in some group of stages it is over this share of a rank's mean load.
_HEAVY = 0.5
# After the promising limits come these on the sum over the groups, in mean loads of a rank, each
# with the penalty on any excess. They suit what the estimate leaves out: replicas, row norms, and
# collections that share the update.
_SIZE_LIMITS = [(limit, STRICT_PENALTY) for limit in (1.02, 0.7, 0.5, 0.33, 1.4, 0.2)]
_SIZE_LIMITS += [(1, 1), (1, 0.4), (1, 0)]
# The shares of the spare memory that replicated tables may take, tried in turn.
_REPLICA_BUDGETS = (0.97, 0.85, 0.6, 0.3)


class Proposer:
    """Chooses among the sharding options of one problem. A *choice* has a position for each table.

    Attributes:
        options: Those of each class's first table that are worth trying first.
        means: `[collections, GROUPS]`: a rank's mean load, under the cheapest options.
    """

    def __init__(self, model: CostModel, room_bytes: Floats) -> None:
        self.model, self.room_bytes = model, room_bytes
        self._firsts, self._class, self._counts = np.unique(
            model.arrays.first_alike, return_inverse=True, return_counts=True
        )
        options = self._enumerate(np.ones_like(self._firsts))
        cheapest = options[self._best(options["price"], options["route"] != w.REPLICATED)]
        self._collection = model.arrays.collection[self._firsts]
        loads = (self._counts * cheapest["pieces"] / model.ranks)[:, None] * cheapest["sizes"]
        self.means, self._light = np.full((2, len(model.arrays.paths), GROUPS), 1e-30)
        np.add.at(self.means, self._collection, loads)
        means = self.means[self._collection]
        by_group = (cheapest["sizes"] / means).max(axis=1)
        self._is_heavy = by_group > _HEAVY
        np.add.at(self._light, self._collection, loads * ~self._is_heavy[:, None])

        by_work = cheapest["size"] / means.sum(axis=1) / min(limit for limit, _ in _SIZE_LIMITS)
        by_memory = cheapest["piece_bytes"] / max(float(np.median(room_bytes)), 1)
        splits = np.ceil(np.max([1.5 * by_work, 1.5 * by_group, 2 * by_memory], axis=0))
        max_pieces = cheapest["pieces"] * splits.clip(max=model.ranks).astype(np.int64)
        if max_pieces.max() > 4:
            self._enumerate(max_pieces)

    @property
    def min_bytes(self) -> float:
        """The memory of all tables and their buffers, each under its smallest option."""
        return float(self._counts @ np.minimum.reduceat(self.options["total_bytes"], self._starts))

    def chosen(self, choice: Ints) -> Records:
        """Return each table's option."""
        options = self.options[choice]
        options["table"] = np.arange(len(choice))
        return options

    def least(self, field: str, preferred: Flags) -> Records:
        """Return each table's even option with the least of a field. Preferred ones come first."""
        is_even = self.options["last"] == 1
        return self.chosen(self._best(self.options[field], is_even, preferred)[self._class])

    def proposals(self) -> Iterator[Iterator[Ints]]:
        """Yield the choices for each limit: first replicating all tables that gain, then fewer."""
        options, arrays = self.options, self.model.arrays
        no_norms = (options["col_parts"] == 1) | ~arrays.needs_norms[options["table"]]
        for excess in self._promising_excesses(no_norms):
            yield self._choices(STRICT_PENALTY * excess, no_norms)
        mean_s = self.means.sum(axis=1)[arrays.collection[options["table"]]]
        for allowed, (limit, penalty) in product((no_norms, np.ones_like(no_norms)), _SIZE_LIMITS):
            excess = (options["size"] - limit * mean_s).clip(min=0)
            yield self._choices(penalty * excess, allowed & (options["last"] == 1))

    def _enumerate(self, max_pieces: Ints) -> Records:
        options = enumerate_options(self.model, self._firsts, max_pieces)
        self.options = with_short_ranges(self.model, options, self._firsts[max_pieces > 4])
        self._starts = np.flatnonzero(np.diff(self.options["table"], prepend=-1))
        self._fits = self.options["piece_bytes"] <= 0.97 * np.median(self.room_bytes)
        return self.options

    def _best(self, values: Floats, *preferences: Flags) -> Ints:
        """Return each class's option of least value. Preferences count first, in their order."""
        keys = [values, *(~each for each in reversed(preferences)), self.options["table"]]
        return np.lexsort(keys)[self._starts]

    def _promising_excesses(self, allowed: Flags) -> Floats:
        """Return `[limits, options]`, for the most promising limits of each collection."""
        options, own = self.options, self._class[self.options["table"]]
        is_usable = allowed & self._fits & (options["route"] != w.REPLICATED) & self._is_heavy[own]
        usable = np.flatnonzero(is_usable)
        usable = usable[np.argsort(self._collection[own[usable]], kind="stable")]
        numbers, starts = np.unique(self._collection[own[usable]], return_index=True)
        excess, count = np.zeros((_PROMISING_LIMITS, len(options))), 1
        for number, index in zip(numbers.tolist(), np.split(usable, starts)[1:], strict=True):
            given = (
                options[index],
                self._counts[own[index]],
                self.means[number],
                self._light[number],
            )
            found = promising_excesses(*given, ranks=self.model.ranks, most=len(excess))
            excess[:, index] = found[np.arange(len(excess)) % len(found)]
            count = max(count, len(found))
        return excess[:count]

    def _choices(self, penalties: Floats, allowed: Flags) -> Iterator[Ints]:
        options, room, fits = self.options, self.room_bytes, self._fits
        is_replica = options["route"] == w.REPLICATED
        prices = np.where(fits, ranked_prices(options) + penalties, 1e9 + options["piece_bytes"])
        sharded = self._best(prices, ~is_replica, fits, allowed)[self._class]
        replica = self._best(prices, is_replica)[self._class]
        saved_s = options["price"][sharded] - options["price"][replica]
        gain = np.where(is_replica[replica], saved_s, 0)
        cost = (options["total_bytes"][replica] - options["total_bytes"][sharded]).clip(min=1)
        order = np.flatnonzero(gain > 1e-15)
        order = order[np.argsort(-gain[order] / cost[order], kind="stable")]
        spare = min(room.sum() - options["total_bytes"][sharded].sum(), room.min() * len(room))
        for budget in _REPLICA_BUDGETS:
            chosen, left = sharded.copy(), budget * spare
            for table, size in zip(order.tolist(), cost[order].tolist(), strict=True):
                if size <= left:
                    chosen[table], left = replica[table], left - size
            yield chosen
