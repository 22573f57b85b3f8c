"""A plan's estimated time and memory."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from planner.spec.documents import opens_older_pickles

_BYTES_BY_RANK = ("weight_bytes", "state_bytes", "buffer_bytes", "capacity_bytes")
# Above the sum of the most and the largest tables that the planner takes.
_MAX_BYTES = 2**100


@opens_older_pickles
@dataclass(frozen=True, slots=True, kw_only=True)
class Estimate:
    """A plan's time and memory. The tuples have one entry a rank.

    Attributes:
        step_seconds: The time that one step spends in the collections.
        lower_bound_seconds: No plan that fits in memory is faster under the model.
        stage_seconds: Each rank's time in each stage, without latency and Python's work.
        state_bytes: The tables' optimizer state.
        dense_bytes: What every rank spends on the other parameters.
        capacity_bytes: The memory that the plan was allowed, after the `reserve`.
        profile: The name of the profile that priced the work.
        reasons: Why each table has its layout, by collection path and table name.
        caveat: What the profile did not measure that this plan depends on, if anything.
    """

    step_seconds: float
    lower_bound_seconds: float
    stage_seconds: Mapping[str, tuple[float, ...]] = field(hash=False)
    weight_bytes: tuple[int, ...]
    state_bytes: tuple[int, ...]
    buffer_bytes: tuple[int, ...]
    dense_bytes: int
    capacity_bytes: tuple[int, ...]
    reserve: float
    profile: str
    reasons: Mapping[str, Mapping[str, str]] = field(hash=False)
    caveat: str = ""

    @property
    def memory_bytes(self) -> tuple[int, ...]:
        """Weights, optimizer state, buffers and dense parameters."""
        parts = zip(self.weight_bytes, self.state_bytes, self.buffer_bytes, strict=True)
        return tuple(self.dense_bytes + sum(own) for own in parts)

    @property
    def rank_seconds(self) -> tuple[float, ...]:
        """The time that each rank works in a step, as opposed to waiting."""
        return tuple(map(sum, zip(*self.stage_seconds.values(), strict=True)))

    def of_first_group(self, replicas: int) -> "Estimate":
        """Return the entries of the first of a plan's replica groups, which all have the same."""
        size = len(self.weight_bytes) // replicas
        cut: dict[str, Any] = {name: getattr(self, name)[:size] for name in _BYTES_BY_RANK}
        stages = {name: own[:size] for name, own in self.stage_seconds.items()}
        return replace(self, stage_seconds=stages, **cut)


def decode_estimate(fields: Any, world_size: int) -> Estimate:
    """Return the estimate in a plan's JSON."""

    def by_rank(values: Any, kind: Callable[[Any], float]) -> Any:
        if len(values) != world_size:
            raise ValueError(f"the estimate has {len(values)} entries for {world_size} ranks")
        return tuple(map(kind, values))

    if not fields["stage_seconds"]:
        raise ValueError("the estimate has no stages")
    return Estimate(
        step_seconds=_finite(fields["step_seconds"]),
        lower_bound_seconds=_finite(fields["lower_bound_seconds"]),
        stage_seconds={
            name: by_rank(own, _finite) for name, own in fields["stage_seconds"].items()
        },
        dense_bytes=_bytes(fields["dense_bytes"]),
        reserve=_finite(fields["reserve"]),
        profile=str(fields["profile"]),
        caveat=str(fields.get("caveat", "")),
        reasons={
            path: {name: str(reason) for name, reason in own.items()}
            for path, own in fields["reasons"].items()
        },
        **{name: by_rank(fields[name], _bytes) for name in _BYTES_BY_RANK},
    )


def _bytes(value: Any) -> int:
    if not abs(int(value)) < _MAX_BYTES:
        raise ValueError(f"the estimate holds a size of {value!r:.40} bytes")
    return int(value)


def _finite(value: Any) -> float:
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"the estimate holds {value!r}")
    return float(value)
