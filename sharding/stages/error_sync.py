"""Making one rank's problem with a call into the same error on every rank."""

import zlib
from typing import NamedTuple

import numpy as np
import torch

from sharding.base.errors import ExchangeError, InputError
from sharding.base.streams import is_capturing
from sharding.base.torch_compat import count_gradient_hooks, under_activation_checkpoint
from sharding.comm.transport import STAGE_RULE
from sharding.kernels.jobs import Flags
from sharding.stages.inputs import TableIds
from sharding.stages.state import CollectionState
from sharding.tables.info import hook_refusal


class Mode(NamedTuple):
    """How a call is made, which must be the same on every rank.

    Attributes:
        trained: For each table, whether the call's gradients reach it; `trains`, whether for any.
        defers: Whether the call trains under `no_sync()`.
        admits: Whether the call's trained tables, where they are dynamic, take in new ids.
    """

    with_gradients: bool
    trained: Flags
    trains: bool
    defers: bool
    admits: bool

    @classmethod
    def now(cls, state: CollectionState, features: object) -> "Mode":
        """Return the mode of a call that begins now."""
        enabled = torch.is_grad_enabled()
        trained = [enabled and weight.requires_grad for weight in state.weights]
        admits = state.dynamic is not None and state.is_training()
        if isinstance(features, TableIds):
            trained = [each and table == features.table for table, each in enumerate(trained)]
            admits = admits and features.admits
        trains = any(trained)
        admits = admits and trains
        return cls(
            enabled, np.array(trained), trains, trains and state.optimizer.is_deferring, admits
        )

    @property
    def digest(self) -> int:
        """One number that differs between modes that cannot work together."""
        return zlib.crc32(self.trained.tobytes()) << 2 | self.admits << 1 | self.defers


def refuse_unsupported(state: CollectionState, mode: Mode) -> None:
    """Raise if the call is made in a way that could not give the right result."""
    if under_activation_checkpoint():
        raise RuntimeError(
            "activation checkpointing would repeat the collection's exchanges during backward; "
            "call the collection outside checkpoint() and pass its output in"
        )
    # The first is the table's own, which refuses a loss on the weight itself.
    if mode.trains and max(hooks := count_gradient_hooks(state.weights)) > 1:
        raise RuntimeError(hook_refusal(state.infos[hooks.index(max(hooks))]))
    if is_capturing(state.context.device) and (reason := _uncapturable(state, mode)):
        raise RuntimeError(f"a CUDA graph cannot capture this call, since {reason}")
    kind = state.context.device.type
    if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16:
        for info, trains in zip(state.infos, mode.trained, strict=True):
            if trains and info.fused:
                raise RuntimeError(
                    f"FP16 autocast needs loss scaling, but table {info.config.name!r} is updated "
                    f"in backward, before GradScaler can unscale; use BF16 autocast, or give the "
                    f"table to an ordinary optimizer"
                )


def _uncapturable(state: CollectionState, mode: Mode) -> str | None:
    """Return why the call needs the host, and the way out."""
    if state.dynamic:
        table = min(state.dynamic.tables)
        return (
            f"the host counts the new ids of dynamic table {state.configs[table].name!r}; capture "
            f"a model without one"
        )
    if state.deferred_errors is None:
        return "it waits for the device; use the Triton kernels, one rank and deferred_errors=True"
    for table in state.indirect:
        return (
            f"the host manages the slots of table {state.configs[table].name!r}; capture a model "
            f"whose tables are all in the device's memory"
        )
    tables = zip(state.weights, state.infos, mode.trained, state.fuses_update, strict=True)
    for weight, info, trains, fuses in tables:
        if trains and (mode.defers or not fuses or weight.grad is not None):
            return (
                f"table {info.config.name!r} would get a sparse .grad, whose size the host must "
                f"read; use apply_optimizer_in_backward, outside no_sync()"
            )
    return None


class _Report(NamedTuple):
    collection: str
    doing: str
    problem: str | None
    is_input_error: bool
    passes: int


def shared_error(
    state: CollectionState, mode: Mode, cause: Exception | None, passes: int
) -> Exception:
    """Return one error for all ranks, once all know that there is one. Collective."""
    frozen = [c.name for c, trains in zip(state.configs, mode.trained, strict=True) if not trains]
    doing = f"calls {state.name} (number {state.number})"
    doing += " with gradients on" if mode.with_gradients else " with gradients off"
    doing += " in eval() mode" * bool(state.dynamic and mode.trains and not mode.admits)
    doing += " under no_sync()" * mode.defers
    doing += f" and tables {frozen} frozen" * bool(mode.with_gradients and frozen)
    is_worded = isinstance(cause, ValueError | RuntimeError)
    problem = None if cause is None else str(cause) if is_worded else repr(cause)
    own = _Report(state.name, doing, problem, isinstance(cause, InputError), passes)
    reports = state.context.gather(own, f"input_dist of {state.name}")

    error: Exception
    if failed := [rank for rank, report in enumerate(reports) if report.problem is not None]:
        first, also = reports[failed[0]], f" (ranks {failed} all failed)" * (len(failed) > 1)
        kind = InputError if first.is_input_error else RuntimeError
        error = kind(f"{first.collection}, rank {failed[0]}: {first.problem}{also}")
    elif len(set(counts := [report.passes for report in reports])) > 1:
        error = ExchangeError(
            f"input_dist of {state.name} failed: not every rank has called backward, or on some it "
            f"raised; they have sent gradients {counts} times. {STAGE_RULE}"
        )
    else:
        other = next((r for r, each in enumerate(reports) if each.doing != reports[0].doing), 1)
        error = RuntimeError(
            f"the ranks are out of step: rank 0 {reports[0].doing}, but rank {other} "
            f"{reports[other].doing}. Every rank must call the same collections in the same "
            f"order and the same mode"
        )
    error.__cause__ = cause
    return error
