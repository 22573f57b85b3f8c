"""The distribution of a table's ids: measured on sample batches, or assumed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np

from planner.spec.errors import PlannerError

# Ids in recommender logs follow a power law. This exponent is assumed where none are measured.
ASSUMED_SKEW = 1.05
_STEPS = np.linspace(0, 1, 96)


@dataclass(frozen=True, slots=True, kw_only=True)
class IdStatistics:
    """One table's ids in some sample batches.

    Attributes:
        ids_per_sample: The mean for each of the table's features.
        distinct: Pairs of (ids read, distinct ids among them), both rising.
        row_edges: Rows from 0 to the table's size, rising.
        ids_below: The share of all ids that are below each edge.
        distinct_below: The same share of a batch's distinct ids.
    """

    ids_per_sample: tuple[float, ...]
    distinct: tuple[tuple[float, float], ...]
    row_edges: tuple[int, ...]
    ids_below: tuple[float, ...]
    distinct_below: tuple[float, ...]

    def __post_init__(self) -> None:
        edges = self.row_edges
        if not all(0 <= mean < math.inf for mean in self.ids_per_sample):
            raise PlannerError(f"ids_per_sample must be finite, from 0: {self.ids_per_sample}")
        if not _rises([read for read, _ in self.distinct], strictly=True) or not all(
            1 <= distinct <= read for read, distinct in self.distinct
        ):
            raise PlannerError(f"distinct must be rising (ids, distinct ids): {self.distinct}")
        if len(edges) < 2 or edges[0] or not _rises(edges, strictly=True):
            raise PlannerError(f"row_edges must rise from 0 to the table's rows: {edges}")
        for shares in (self.ids_below, self.distinct_below):
            if len(shares) != len(edges) or (shares[0], shares[-1]) != (0, 1) or not _rises(shares):
                raise PlannerError(f"need a share from 0 up to 1 at each of {len(edges)} edges")

    def distinct_among(self, draws: float) -> float:
        """Return the expected distinct ids among `draws`, following the sample's trend past it."""
        if draws <= 1:
            return draws
        read, distinct = np.log([(1, 1), *(point for point in self.distinct if point[0] > 1)]).T
        slope = (distinct[-1] - distinct[-2]) / (read[-1] - read[-2]) if len(read) > 1 else 1
        beyond = max(math.log(draws) - read[-1], 0) * min(max(slope, 0), 1)
        trend = math.exp(np.interp(math.log(draws), read, distinct) + beyond)
        return min(trend, expected_distinct(self.row_edges[-1], draws, 0))


@lru_cache(maxsize=4096)
def expected_distinct(rows: int, draws: float, skew: float = ASSUMED_SKEW) -> float:
    """Return the expected distinct rows among `draws` ids from a power law with exponent `skew`."""
    edges = np.unique(((rows + 1.0) ** _STEPS).round())
    counts = np.diff(edges)
    mass = np.diff((edges - 0.5) ** (1 - skew))
    return float(counts @ -np.expm1(-draws * mass / mass.sum() / counts))


def _rises(values: Sequence[float], *, strictly: bool = False) -> bool:
    return all(a < b if strictly else a <= b for a, b in pairwise(values))
