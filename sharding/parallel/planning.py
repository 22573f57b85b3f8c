"""The plan of a running job."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from planner import EmbeddingShardingPlanner, ShardingPlan
from planner.shared_tables import check_shared_places
from planner.spec.discovery import describe_model, find_shared_tables
from planner.spec.errors import PlannerError, format_bytes
from planner.spec.estimate import Estimate
from planner.spec.placement import cache_rows
from planner.spec.tables import Table, row_bytes
from planner.spec.topology import running_topology
from sharding.comm.context import ShardingContext
from sharding.tables.cache.backing import scratch_folder
from sharding.tables.info import job_pieces

_PROC = Path("/proc/self")


def resolve_plan(
    model: nn.Module,
    plan: ShardingPlan | None,
    context: ShardingContext,
    *,
    optimizer: type | str | None,
    batch_size: int | None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> ShardingPlan:
    """Return `plan`, checked and with an estimate, or a new plan if there is none. Collective."""
    topology = running_topology(context.device.type, context.world_size)
    gathered = context.gather((device_memory_bytes(context.device), topology), "wrapping")
    memory_bytes, topology = [size for size, _ in gathered], gathered[0][1]
    ranks_per_memory = topology.host_size if context.device.type == "cpu" else 1
    disk_bytes = None
    if plan is None and cache_dir is not None and context.device.type == "cpu":
        free = context.run_and_sync_errors(lambda: _free_disk_bytes(cache_dir), "wrapping")
        disk_bytes = [size // ranks_per_memory for size in context.gather(free, "wrapping")]

    def planner(capacity_bytes: Sequence[int], **options: Any) -> EmbeddingShardingPlanner:
        return EmbeddingShardingPlanner(
            topology.with_memory(capacity_bytes, disk_bytes),
            batch_size if batch_size is not None or plan is None else plan.batch_size,
            optimizer=optimizer or (plan.optimizer if plan else None),
            **options,
        )

    if plan is None:
        own = planner([size // ranks_per_memory for size in memory_bytes])
        return (
            own.collective_plan(model, pg=context.object_group)
            if context.others
            else own.plan(model)
        )
    tables = describe_model(model)
    plan.check_covers(tables, context.world_size)
    check_shared_places(plan, shared := find_shared_tables(model))
    owners = [table for table in tables if (table.path, table.name) not in shared]
    refuse_overflow(plan, owners, memory_bytes, ranks_per_memory)
    if plan.estimate is None:
        # A host's CPU ranks share its memory, so a hand-written plan may give one of them most.
        return planner(memory_bytes).evaluate(model, plan)
    if optimizer in (None, plan.optimizer) and batch_size in (None, plan.batch_size):
        return plan
    return planner(plan.estimate.capacity_bytes, reserve=0).evaluate(model, plan)


def state_room_bytes(estimate: Estimate | None) -> tuple[int, ...]:
    """Return the memory that each rank has for optimizer state. Without tables there is none."""
    if estimate is None:
        return ()
    ranks = zip(estimate.capacity_bytes, estimate.memory_bytes, estimate.state_bytes, strict=True)
    return tuple(max(capacity - memory + state, 0) for capacity, memory, state in ranks)


def refuse_overflow(
    plan: ShardingPlan, tables: Sequence[Table], memory_bytes: Sequence[int], ranks_per_memory: int
) -> None:
    """Raise if the weights alone outgrow a memory, which `ranks_per_memory` ranks share."""
    held: dict[int, list[tuple[int, int, str]]] = {}
    for table in tables:
        ratio = (own := plan[table.path][table.name]).cache_ratio
        for rank, piece in job_pieces(own, plan.replicas, len(memory_bytes)).items():
            width = piece.widened(table.data_type.packing, table.dim).width
            size = cache_rows(len(piece.rows), ratio) * row_bytes(table.data_type, width)
            held.setdefault(rank // ranks_per_memory, []).append((size, rank, table.label))
    for pieces in held.values():
        need, (size, rank, label) = sum(size for size, _, _ in pieces), max(pieces)
        if need > memory_bytes[rank]:
            raise PlannerError(
                f"the plan puts {format_bytes(need)} of tables in the memory of rank {rank}, which "
                f"has {format_bytes(memory_bytes[rank])}; the largest piece is "
                f"{format_bytes(size)} of table {label}. Split it further, cache it, or add memory"
            )


def _free_disk_bytes(folder: str | os.PathLike[str]) -> int:
    os.makedirs(scratch_folder(folder), exist_ok=True)
    return shutil.disk_usage(folder).free


def device_memory_bytes(device: torch.device) -> int:
    """Return the memory of a GPU, or what the host and this process's cgroups allow."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):
        return running_topology("cpu", 1).memory_bytes[0]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_cgroup_limits()])


def _cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and of those above it, in v1 and v2."""
    groups = _read_if_present(_PROC / "cgroup")
    for mount in map(str.split, _read_if_present(_PROC / "mountinfo").splitlines()):
        if mount[-3] == "cgroup2":
            own, name = re.search(r"^0::(.*)", groups, re.M), "memory.max"
        elif mount[-3] == "cgroup" and "memory" in mount[-1].split(","):
            own, name = re.search(r"\bmemory\b[^:/]*:(.*)", groups), "memory.limit_in_bytes"
        else:
            continue
        # A container's mount shows only its own part of the hierarchy, from `root` down.
        root, group = mount[3], Path(own[1] if own else "/")
        below = group.relative_to(root) if group.is_relative_to(root) else Path()
        for level in (below, *below.parents):
            if (text := _read_if_present(Path(mount[4], level, name)).strip()).isdigit():
                yield int(text)


def _read_if_present(file: Path) -> str:
    return os.fsdecode(file.read_bytes()) if os.access(file, os.R_OK) else ""
