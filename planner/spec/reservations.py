"""TorchRec's ways of keeping memory free of tables."""

from dataclasses import dataclass
from typing import Any

from planner.spec.errors import PlannerError


@dataclass(frozen=True, slots=True)
class FixedPercentageStorageReservation:
    """Leaves a share of each rank's memory free, as the planner's `reserve` does."""

    percentage: float


@dataclass(frozen=True, slots=True)
class HeuristicalStorageReservation:
    """Leaves a share of each rank's memory free, and room for the dense parameters.

    Attributes:
        parameter_multiplier: The bytes to count for each byte of the dense parameters.
        dense_tensor_estimate: The bytes to count for them all, in place of that.
    """

    percentage: float
    parameter_multiplier: float = 6.0
    dense_tensor_estimate: int | None = None


def read_reservation(given: Any) -> tuple[float, float | None, int | None]:
    """Return the share, the multiplier and the estimate of one of these, or of TorchRec's."""
    known = FixedPercentageStorageReservation.__name__, HeuristicalStorageReservation.__name__
    if type(given).__name__ not in known:
        raise PlannerError(
            f"the planner does not support storage_reservation={type(given).__name__}; give "
            f"reserve, a share of each rank's memory, or one of {known}"
        )
    names = "percentage", "parameter_multiplier", "dense_tensor_estimate"
    share, multiplier, estimate = (getattr(given, n, getattr(given, f"_{n}", None)) for n in names)
    if multiplier is not None and not (
        isinstance(multiplier, int | float) and 0 <= multiplier < 1e6
    ):
        raise PlannerError(f"parameter_multiplier must be a number from 0, got {multiplier!r}")
    return share, multiplier, estimate  # type: ignore[return-value]
