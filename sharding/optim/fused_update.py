"""The fused update of a collection's tables, checked and described once for many steps."""

from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from sharding.base.streams import is_capturing
from sharding.kernels.hashing import step_key
from sharding.kernels.jobs import Records
from sharding.kernels.updates import Rule, Update, Updates, describe, with_rules
from sharding.optim.fused import FusedOptimizer
from sharding.optim.methods import METHODS, Group, State
from sharding.optim.tables import (
    count_step,
    make_state,
    prepare_update,
    refuse_dense_options,
    steps_on_device,
)
from sharding.tables.changes import mark_replayed, tracked
from sharding.tables.info import TableInfo
from sharding.tables.store import store_of

_BYTES, _KEY = attrgetter("nbytes"), attrgetter("key")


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
        self._all_weights, self._infos = [weights[n] for n in tables], [infos[n] for n in tables]
        self._numbers = list(map(optimizer.group_number, self._all_weights))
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
        states = list(map(self._optimizer.state.__getitem__, self._all_weights))
        groups = self._optimizer.param_groups
        steps, seen = self._count(states, groups)
        stages, rules = list(zip(self._numbers, steps, strict=True)), {}
        for number, step in dict.fromkeys(stages):
            first = self._numbers.index(number)
            weight, info = self._all_weights[first], self._infos[first]
            refuse_dense_options(METHODS[groups[number]["optimizer"]], groups[number], info)
            rules[number, step] = self._rule(groups[number], step, weight, rates)
        own = [rules[stages[place]] for place in self._places]
        marks = self._marks()
        seen += (*marks, *map(Tensor.data_ptr, marks.values()))
        if seen != self._seen or not self._is_direct:
            self._records, self._seen = describe(self._pieces(own, steps, marks)), seen
        elif own != self._rules or self._rounded:
            self._records = with_rules(self._records, own)
            keys = self._records["noise_key"]
            for place, info in self._rounded:
                keys[place] = step_key(info.rounding_key, steps[self._places[place]])
        self._rules = own
        torch.autograd.graph.increment_version(self._weights)
        return Updates(self._held, self._records, self._pieces(own, steps, marks), rates)

    def _marks(self) -> dict[int, Tensor]:
        """Return the marks that the kernels set for incremental saves, by the table's place."""
        if self._on_device and self._weights and is_capturing(self._weights[0].device):
            for weight in self._weights:
                mark_replayed(weight)
            return {}
        marks = {}
        for place, changes in tracked(self._weights).items():
            if changes.baselines:
                changes.count_fused_update()
                marks[self._places[place]] = changes.marks
        return marks

    def _count(self, states: list[State], groups: list[Any]) -> tuple[list[int], list[int]]:
        """Return each table's step, and numbers that change whenever its record must."""
        methods, seen = [METHODS[group["optimizer"]] for group in groups], []
        steps: list[Any] = [state.get("step") for state in states]
        tables = zip(self._all_weights, self._numbers, states, strict=True)
        if self._on_device:
            for weight, number, state in tables:
                state.update(state or make_state(weight, methods[number], groups[number]))
                seen.append(steps_on_device(weight, state).data_ptr())
            steps = [1] * len(states)
        elif set(map(type, steps)) == {int}:
            for state in states:
                state["step"] += 1
            steps = [step + 1 for step in steps]
        else:
            steps = [count_step(w, methods[n], groups[n], state) for w, n, state in tables]
        names = [tuple(method.state_dims) for method in methods]
        tensors = [s[name] for s, n in zip(states, self._numbers, strict=True) for name in names[n]]
        seen += map(Tensor.data_ptr, self._all_weights + tensors)
        seen += (*map(id, tensors), *map(_BYTES, tensors), *map(_KEY, self._infos))
        return steps, seen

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
        for place, rule in zip(self._places, rules, strict=True):
            weight, info = self._all_weights[place], self._infos[place]
            number, step = self._numbers[place], steps[place]
            state = self._optimizer.state[weight]
            method = METHODS[self._optimizer.param_groups[number]["optimizer"]]
            update = prepare_update(weight, info, method, rule, state, step)
            update = update._replace(marks=marks.get(place))
            if self._on_device:
                update = update._replace(noise_key=info.rounding_key, steps=state["step"])
            yield store_of(weight).begin_update(update, None)[0]
