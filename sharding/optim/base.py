"""What all the optimizers share: telling tables from dense parameters, and stepping both."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from planner.spec.errors import format_bytes
from planner.spec.tables import state_row_bytes
from sharding.base.torch_compat import without_dynamo_import
from sharding.optim.methods import Group, Method
from sharding.optim.registry import parameters_of, register_optimizer
from sharding.optim.state_dicts import export_state, import_state
from sharding.optim.tables import (
    TableStep,
    apply_gradients,
    count_step,
    make_state,
    prepare_update,
    refuse_dense_options,
)
from sharding.tables.configs import TableConfig
from sharding.tables.dynamic.store import dynamic_store
from sharding.tables.info import TableInfo, table_info


class TableOptimizer(torch.optim.Optimizer):
    """Steps dense parameters as torch does, and only the touched rows of tables."""

    # GradScaler then leaves the decision to skip a step to `step()`, which can ask every rank.
    _step_supports_amp_scaling = True

    def _method(self, group: Group) -> Method:
        raise NotImplementedError

    def _trains(self, info: TableInfo) -> bool:
        """Whether a table given to this optimizer is its to update."""
        return info.fused is None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters. A sharded table's state is made now, or refused if it would not fit."""
        without_dynamo_import(torch.optim.Optimizer.add_param_group)(self, param_group)
        group = self.param_groups[-1]
        try:
            _check_options(group)
            for _, info in self._tables(group):
                refuse_dense_options(self._method(group), group, info)
            self._refuse_oversized_state()
        except ValueError:
            self.param_groups.pop()
            raise
        register_optimizer(self)
        for weight, info in self._tables(group):
            if info.placement:
                self.state[weight] = make_state(weight, self._method(group), group)

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Apply the gradients. Collective: every rank must step together."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._refuse_replaced_tables()
            if unscale_or_skip(self):
                self._step_tables()
                self._step_dense()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients, or fill them with zeros."""
        without_dynamo_import(torch.optim.Optimizer.zero_grad)(self, set_to_none)
        for param in () if set_to_none else parameters_of(self):
            if store := dynamic_store(param):
                # It could not tell by itself that its gradient has been dropped.
                store.end_update()

    def state_dict(self) -> dict[str, Any]:
        """Return the state by parameter name, with the same keys on every rank.

        A parameter that has not been stepped gets its starting state, for `dcp.load` to fill.
        """
        return export_state(self, super().state_dict(), self._method, self._trains)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this rank's `state_dict()` under the same plan, or an unsharded optimizer's."""
        others, tables = import_state(self, state_dict, self._method)
        super().load_state_dict(others)
        # torch would cast the state of a 16-bit table to 16 bits.
        self.state.update(tables)

    def _tables(self, group: Group) -> Iterator[tuple[Tensor, TableInfo]]:
        for param in group["params"]:
            info = table_info(param)
            if info and param.requires_grad and self._trains(info):
                yield param, info

    def _step_tables(self) -> None:
        steps = []
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None:
                    continue
                info = table_info(param) or (_plain_info(param) if param.grad.is_sparse else None)
                if info and self._trains(info):
                    method, state = self._method(group), self.state[param]
                    refuse_dense_options(method, group, info)
                    step = count_step(param, method, group, state)
                    update = prepare_update(
                        param, info, method, method.rule(group, step), state, step
                    )
                    steps.append(TableStep(update, info))
        apply_gradients(steps)

    def _step_dense(self) -> None:
        for group in self.param_groups:
            params = [
                param
                for param in group["params"]
                if param.grad is not None and not param.grad.is_sparse and not table_info(param)
            ]
            if params:
                states = [self.state[param] for param in params]
                self._method(group).step_dense(params, [p.grad for p in params], states, group)

    def _refuse_replaced_tables(self) -> None:
        for group in self.param_groups:
            for param, info in self._tables(group):
                if info.replaced and param.grad is None:
                    raise RuntimeError(
                        f"this optimizer holds table {info.config.name!r} as it was before it was "
                        f"sharded or moved, so the model's table would never train; build the "
                        f"optimizer from the wrapped model's parameters()"
                    )

    def _refuse_oversized_state(self) -> None:
        """Raise on every rank if any rank's state would outgrow the room that its plan left."""
        needs: dict[tuple[int, int], int] = {}
        for group in self.param_groups:
            name = self._method(group).name
            for _, info in self._tables(group):
                if info.placement is None:
                    continue
                room = info.placement.state_room_bytes
                for rank, piece in info.placement.pieces.items():
                    rows = info.placement.device_rows(piece)
                    need = rows * state_row_bytes(name, piece.width)
                    need = needs[id(room), rank] = needs.get((id(room), rank), 0) + need
                    if need > room[rank]:
                        raise ValueError(
                            f"with table {info.config.name!r}, {name} needs {format_bytes(need)} "
                            f"of state on rank {rank}, but the plan leaves "
                            f"{format_bytes(room[rank])}; plan with optimizer={name}, add memory, "
                            f"or use RowWiseAdagrad"
                        )


def unscale_or_skip(optimizer: torch.optim.Optimizer) -> bool:
    """Undo `GradScaler`'s scale, if it is the caller, and return whether to step. Collective.

    An overflow may show only in one rank's piece of a table.
    """
    found_inf = getattr(optimizer, "found_inf", None)
    if found_inf is None:
        return True
    params = parameters_of(optimizer)
    infos = [info for param in params if (info := table_info(param))]
    for info in infos:
        if info.fused:
            raise RuntimeError(
                f"table {info.config.name!r} is updated in backward, before GradScaler can unscale "
                f"its gradient; give it to an ordinary optimizer, or train without loss scaling"
            )
    for context in dict.fromkeys(info.placement.context for info in infos if info.placement):
        overflows = context.gather(bool(found_inf), "the optimizer's overflow check")
        if any(overflows) and not all(overflows):
            raise RuntimeError(
                f"gradients overflowed on rank {overflows.index(True)} but not on rank "
                f"{overflows.index(False)}, so their loss scales would drift apart; use "
                f"torch.distributed.fsdp.sharded_grad_scaler.ShardedGradScaler, and call its "
                f"unscale_(optimizer) before step"
            )
    if found_inf:
        return False
    scale = getattr(optimizer, "grad_scale", None)
    for param in params:
        if scale is not None and param.grad is not None:
            param.grad.div_(scale.to(param.device).reshape(()))
    return True


def _plain_info(param: Tensor) -> TableInfo:
    """Return the info of a table outside any collection, such as `nn.Embedding(sparse=True)`."""
    if param.dim() != 2:
        raise ValueError(f"a parameter with a sparse gradient must be 2-D, got {list(param.shape)}")
    config = TableConfig(len(param), param.shape[1], name=f"of shape {list(param.shape)}")
    return TableInfo(config, 0, torch.arange(param.shape[1]))


def _check_options(group: Group) -> None:
    for name in ("lr", "weight_decay", "eps", "lr_decay", "momentum", "initial_accumulator_value"):
        if not group.get(name, 0) >= 0:
            raise ValueError(f"{name} must be at least 0, got {group[name]}")
    if not all(0 <= beta < 1 for beta in group.get("betas", ())):
        raise ValueError(f"betas must be from 0 to below 1, got {group['betas']}")
    if group.get("nesterov") and (not group["momentum"] or group["dampening"]):
        raise ValueError("nesterov needs a momentum above 0 and no dampening")
