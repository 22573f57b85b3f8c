"""The fused update of a collection's tables, checked and described once for many steps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sharding.base.streams import is_capturing
from sharding.kernels.hashing import step_key
from sharding.kernels.jobs import Records
from sharding.kernels.updates import Rule, Update, Updates, describe, with_rules
from sharding.optim.fused import FusedOptimizer
from sharding.optim.methods import METHODS, Group
from sharding.optim.tables import (
    count_step,
    make_state,
    prepare_update,
    refuse_dense_options,
    steps_on_device,
)
from sharding.tables.changes import changes_of, mark_replayed
from sharding.tables.info import TableInfo
from sharding.tables.store import store_of


class FusedUpdate:
    """Counts the steps of some of a collection's tables, and says how the kernels take them.

    It keeps no state tensor alive, so that loading and resharding free the old ones.

    Args:
        on_device: Whether to leave the counting to the kernels, which may skip a step.
    """

    def __init__(
        self,
        optimizer: FusedOptimizer,
        tables: list[int],
        weights: Sequence[Tensor],
        infos: Sequence[TableInfo],
        *,
        on_device: bool,
    ) -> None:
        self.tables, self._optimizer, self._on_device = tables, optimizer, on_device
        self._counted = [(weights[n], infos[n], optimizer.group_number(weights[n])) for n in tables]
        self._held = [n for n in tables if weights[n].numel()]
        self._weights = [weights[n] for n in self._held]
        self._places = [place for place, n in enumerate(tables) if weights[n].numel()]
        self._is_direct = all(store_of(weight).is_direct for weight in self._weights)
        self._rounded = [
            (place, infos[n])
            for place, n in enumerate(self._held)
            if weights[n].itemsize == 2 and not on_device
        ]
        self._seen: list[int] = []
        self._rules: list[Rule] = []
        self._records: Records = describe([])

    def advance(self) -> Updates:
        """Count a step of every table, and return the updates of this rank's pieces."""
        rates: list[Tensor] = []
        rules, steps, seen = self._count(rates)
        rules, steps = [rules[n] for n in self._places], [steps[n] for n in self._places]
        marks = self._marks()
        seen += (*marks, *map(Tensor.data_ptr, marks.values()))
        pieces = self._pieces(rules, steps, marks)
        if seen != self._seen or not self._is_direct:
            self._records, self._seen = describe(self._pieces(rules, steps, marks)), seen
        elif rules != self._rules or self._rounded:
            self._records = with_rules(self._records, rules)
            keys = self._records["noise_key"]
            for place, info in self._rounded:
                keys[place] = step_key(info.rounding_key, steps[place])
        self._rules = rules
        torch.autograd.graph.increment_version(self._weights)
        return Updates(self._held, self._records, pieces, rates)

    def _marks(self) -> dict[int, Tensor]:
        """Return the marks that the kernels set for incremental saves, by the table's place."""
        if self._on_device and self._weights and is_capturing(self._weights[0].device):
            for weight in self._weights:
                mark_replayed(weight)
            return {}
        marks = {}
        for place, weight in zip(self._places, self._weights, strict=True):
            if (changes := changes_of(weight)) and changes.baselines:
                changes.count_fused_update()
                marks[place] = changes.marks
        return marks

    def _count(self, rates: list[Tensor]) -> tuple[list[Rule], list[int], list[int]]:
        """Return each table's rule and step, and numbers that change whenever its record must."""
        states, groups = self._optimizer.state, self._optimizer.param_groups
        methods = [METHODS[group["optimizer"]] for group in groups]
        known: dict[tuple[int, int], Rule] = {}
        rules, steps, seen = [], [], []
        for weight, info, number in self._counted:
            state, method = states[weight], methods[number]
            if self._on_device:
                if not state:
                    state.update(make_state(weight, method, groups[number]))
                step = 1
                seen.append(steps_on_device(weight, state).data_ptr())
            else:
                step = count_step(weight, method, groups[number], state)
            if (rule := known.get((number, step))) is None:
                refuse_dense_options(method, groups[number], info)
                rule = known[number, step] = self._rule(groups[number], step, weight, rates)
            rules.append(rule)
            steps.append(step)
            seen += weight.data_ptr(), info.key
            for name in method.state_dims:
                tensor = state[name]
                seen += id(tensor), tensor.data_ptr(), tensor.nbytes
        return rules, steps, seen

    def _rule(self, group: Group, step: int, weight: Tensor, rates: list[Tensor]) -> Rule:
        method, lr = METHODS[group["optimizer"]], group["lr"]
        if not self._on_device:
            return method.rule(group, step)
        schedule: dict[str, Any] = {"lr_decay": float(group.get("lr_decay", 0.0))}
        if isinstance(lr, Tensor) and lr.device == weight.device:
            rates.append(lr.detach().double())
            schedule["lr_address"] = rates[-1].data_ptr()
        else:
            schedule["step_size"] = schedule["lr"] = float(lr)
        return method.rule({**group, "lr": 0}, step)._replace(**schedule)

    def _pieces(
        self, rules: Sequence[Rule], steps: Sequence[int], marks: Mapping[int, Tensor]
    ) -> Iterator[Update]:
        for place, rule, step in zip(self._places, rules, steps, strict=True):
            weight, info, number = self._counted[place]
            state = self._optimizer.state[weight]
            method = METHODS[self._optimizer.param_groups[number]["optimizer"]]
            update = prepare_update(weight, info, method, rule, state, step)
            update = update._replace(marks=marks.get(place))
            if self._on_device:
                update = update._replace(noise_key=info.rounding_key, steps=state["step"])
            yield store_of(weight).begin_update(update, None)[0]
