"""Cutting a sequential model into a pipeline's stages."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NoReturn

import torch.distributed as dist
from torch import nn

from planner.spec.errors import suggest
from sharding.modules.tags import tag_of


class Elsewhere(nn.Module):
    """Stands for a layer that another of the ranks in `stage_group` holds."""

    def __init__(self, stage: int, stage_group: dist.ProcessGroup) -> None:
        super().__init__()
        self.stage, self._stage_group = stage, stage_group

    def extra_repr(self) -> str:
        return f"stage={self.stage}"

    def _load_from_state_dict(self, *_: Any) -> None:
        """Pass over the layer's tensors, which its own ranks load."""

    def forward(self, *_: Any) -> NoReturn:
        raise RuntimeError(f"this layer is on pipeline stage {self.stage}; call the DistModel")


def cut_stages(
    model: nn.Module, stages: int, split_points: Sequence[str]
) -> tuple[list[str], list[list[str]]]:
    """Return the children that every rank runs, which end with the last table, and each stage's."""
    if type(model).forward is not nn.Sequential.forward:
        raise ValueError(
            f"pipeline_schedule needs a model that is an nn.Sequential, with any tables in its "
            f"first children, but got a {type(model).__name__}"
        )
    children: dict[str, Any] = dict(model._modules)
    names = list(children)
    if any(isinstance(child, Elsewhere) for child in children.values()):
        raise ValueError("the model is already cut into a pipeline; use the DistModel that it has")
    tables = [i for i, name in enumerate(names) if any(map(tag_of, children[name].parameters()))]
    first = tables[-1] + 1 if tables else 0
    front, rest = names[:first], names[first:]
    weighted = [name for name in rest if any(True for _ in children[name].parameters())]
    if len(weighted) < stages:
        raise ValueError(
            f"{stages} stages need as many children with parameters after the last table, but "
            f"there are {len(weighted)}: {weighted}; make each block a child of its own"
        )
    points = split_points or [weighted[len(weighted) * n // stages] for n in range(1, stages)]
    for point in points:
        if point not in rest:
            raise ValueError(
                f"the split point {point!r} is no child after the tables; {suggest(point, rest)}"
            )
    cuts = [rest[a:b] for a, b in pairwise([0, *map(rest.index, points), len(rest)])]
    if len(cuts) != stages or not all(set(cut) & set(weighted) for cut in cuts):
        raise ValueError(
            f"split_points {list(points)} must cut {rest}, in order, into the mesh's {stages} "
            f"stages, each with a parameter"
        )
    homes: dict[int, tuple[list[str], str]] = {}
    for cut in (front, *cuts):
        for name, param in (each for n in cut for each in children[n].named_parameters(prefix=n)):
            if (home := homes.setdefault(id(param), (cut, name)))[0] is not cut:
                raise ValueError(
                    f"{name!r} is tied to {home[1]!r}, but a pipeline would put them on different "
                    f"ranks; untie them, or choose other split_points"
                )
    return front, cuts
