"""`ReplanResult`: whether a running job should move to another plan, and why."""

import math
from dataclasses import dataclass

from planner.plan import ShardingPlan
from planner.report import format_milliseconds
from planner.search.replanning import MIN_GAIN
from planner.spec.errors import format_bytes


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplanResult:
    """The planner's advice. If that is to stay, the figures are of the fastest other plan found.

    Attributes:
        plan: What to run next, with a new estimate: the present placement unless `should_reshard`.
        steps: How many the job was said to have left.
        step_seconds: The estimate for the present plan; `new_step_seconds`, for the other.
        moved_bytes: What `reshard` would send between ranks, in about `move_seconds`.
    """

    plan: ShardingPlan
    should_reshard: bool
    steps: float
    step_seconds: float
    new_step_seconds: float
    moved_bytes: int
    move_seconds: float

    @property
    def payback_steps(self) -> float:
        """The steps after which the move has paid for itself, which may be infinitely many."""
        gain_s = self.step_seconds - self.new_step_seconds
        return self.move_seconds / gain_s if gain_s > 0 else math.inf

    def __str__(self) -> str:
        now, new = map(format_milliseconds, (self.step_seconds, self.new_step_seconds))
        if self.new_step_seconds > (1 - MIN_GAIN) * self.step_seconds:
            return f"Stay: a step takes {now}, and no plan found is {MIN_GAIN:.0%} faster."
        return (
            f"{'Reshard' if self.should_reshard else 'Stay'}: a step would take {new} in place of "
            f"{now}. Moving {format_bytes(self.moved_bytes)} takes about {self.move_seconds:,.2f} "
            f"s, which {math.ceil(self.payback_steps):,} steps repay; {self.steps:,.0f} are left."
        )
