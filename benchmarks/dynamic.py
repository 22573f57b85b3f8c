"""Dynamic tables beside static and managed-collision ones: `python -m benchmarks.dynamic`."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.launch import launch, memory_mib, print_table
from benchmarks.sides import (
    Blocks,
    Side,
    build_shardwise,
    gradient_noise,
    median_ms,
    ratio_cells,
    take_turns,
    time_block,
    torchrec_model,
)
from benchmarks.workloads import DISTRIBUTIONS, WORKLOADS, Workload, make_batches
from planner.spec.discovery import table_configs
from sharding import DynamicIds, dynamic_statistics, hash_ids

Batches = Sequence[tuple[Tensor, Tensor]]
# TorchRec admits and evicts once in this many steps, so its median step does neither.
_EVICTION_INTERVAL = 4
# One id in this many has never been seen, in the runs with new ids.
_NEW_EVERY = 20
# A capacity, and the ids that the table holds.
_SIZES = ((1_000_000, 500_000), (10_000_000, 500_000), (10_000_000, 5_000_000))
_STREAM = Workload((4_000_000,), (8,), 16, 16_384)
_STREAM_IDS = 100_000_000


def _scattered(ids: Tensor) -> Tensor:
    # Within the range that TorchRec shares out among its ranks.
    return hash_ids(ids, 2**63 - 1)


def _build_managed(workload: Workload) -> Side:
    """Return TorchRec's managed collision, row-wise by hand, since its planner cannot on CPU."""
    import torchrec
    from torchrec.distributed import DistributedModelParallel, sharding_plan, types
    from torchrec.modules import mc_embedding_modules, mc_modules

    model, meta = torchrec_model(workload), torch.device("meta")
    configs = table_configs(model.tables)
    modules = {
        each.name: mc_modules.MCHManagedCollisionModule(
            each.num_embeddings, meta, mc_modules.LRU_EvictionPolicy(), _EVICTION_INTERVAL
        )
        for each in configs
    }
    kind = getattr(mc_embedding_modules, f"ManagedCollision{type(model.tables).__name__}")
    model.tables = kind(model.tables, mc_modules.ManagedCollisionCollection(modules, configs))
    layouts = {name: sharding_plan.row_wise(compute_kernel="fused") for name in workload.names}
    plan = sharding_plan.construct_module_sharding_plan(model.tables, layouts, device_type="cpu")
    where = {"device": torch.device("cpu"), "plan": types.ShardingPlan({"tables": plan})}
    wrapped = DistributedModelParallel(model, **where)
    # Resetting evicted rows fails, since FBGEMM's CPU build lacks the operator. It is left undone.
    model.tables._evict = lambda _: None
    return Side(workload, torchrec, wrapped)


def _fill(side: Side, rows: Sequence[int], like: tuple[Tensor, Tensor], noise: Tensor) -> None:
    """Train on every id below `rows`, in batches of one shape."""
    lengths = like[1]
    sizes = lengths.view(len(rows), -1).sum(dim=1).tolist()
    steps = torch.tensor(max(-(-n // size) for n, size in zip(rows, sizes, strict=True)))
    dist.all_reduce(steps, dist.ReduceOp.MAX)
    for step in range(int(steps)):
        parts = (
            (torch.arange(size) + step * size) % n for n, size in zip(rows, sizes, strict=True)
        )
        side.step(_scattered(torch.cat(list(parts))), lengths, noise)


def _doubled(workload: Workload) -> Workload:
    return replace(workload, rows=tuple(2 * rows for rows in workload.rows))


def _at_half_load(workload: Workload, like: Any, noise: Tensor, *, peer: bool = False) -> Side:
    doubled = _doubled(workload)
    side = _build_managed(doubled) if peer else build_shardwise(doubled, dynamic=DynamicIds())
    _fill(side, workload.rows, like, noise)
    return side


def _with_new_ids(batches: Batches, rows: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield batches in which the large tables keep getting ids that none has had."""
    for step in count(1):
        ids, lengths = batches[step % len(batches)]
        places, sizes = torch.arange(len(ids)), lengths.view(len(rows), -1).sum(dim=1)
        is_large = (torch.tensor(rows) >= 100_000).repeat_interleave(sizes)
        new = _scattered(-(places + (step * dist.get_world_size() + dist.get_rank() << 32)))
        yield new.where(is_large & (places % _NEW_EVERY == 0), ids), lengths


def time_steps(name: str, blocks: int, peer: bool) -> dict[str, Blocks]:
    """Return step seconds by id distribution, side and block. The sides take turns."""
    workload, rank = WORKLOADS[name], dist.get_rank()
    noise, times = gradient_noise(workload), {}
    by_distribution = {each: make_batches(workload, each, rank=rank) for each in DISTRIBUTIONS}
    # TorchRec sizes its history by the first batch, so that is the longest.
    like = max((b for own in by_distribution.values() for b in own), key=lambda b: len(b[0]))
    static, dynamic = build_shardwise(workload), _at_half_load(workload, like, noise)
    as_large = build_shardwise(_doubled(workload))
    peers = {"torchrec": _at_half_load(workload, like, noise, peer=True)} if peer else {}
    for distribution, batches in by_distribution.items():
        raw = [(_scattered(ids), lengths) for ids, lengths in batches]
        changing = _with_new_ids(raw, workload.rows)

        def with_new_ids(changing: Iterator[tuple[Tensor, Tensor]] = changing) -> list[float]:
            return time_block(dynamic, list(islice(changing, workload.block_steps)), noise)

        runs: dict[str, Any] = {
            "static": partial(time_block, static, batches, noise),
            "static, as large": partial(
                time_block, as_large, [(2 * ids, n) for ids, n in batches], noise
            ),
            "dynamic": partial(time_block, dynamic, raw, noise),
            "new ids": with_new_ids,
            **{label: partial(time_block, side, raw, noise, 8) for label, side in peers.items()},
        }
        times[distribution] = take_turns(runs, blocks)
    return times


def time_capacities(blocks: int) -> Blocks:
    """Return step seconds for one table of each size, and for a static one with its ids."""
    runs, build = {}, partial(build_shardwise, layouts=["row_wise"])
    for capacity, held in _SIZES:
        workload = Workload((held,), (100,), 64, 512, pooled=False)
        batches, noise = (
            make_batches(workload, "uniform", rank=dist.get_rank()),
            gradient_noise(workload),
        )
        dynamic = build(replace(workload, rows=(capacity,)), dynamic=DynamicIds())
        _fill(dynamic, workload.rows, batches[0], noise)
        raw = [(_scattered(ids), lengths) for ids, lengths in batches]
        runs[f"static {capacity} {held}"] = partial(time_block, build(workload), batches, noise)
        runs[f"dynamic {capacity} {held}"] = partial(time_block, dynamic, raw, noise)
    return take_turns(runs, blocks)


def stream_memory(is_dynamic: bool) -> list[tuple[int, float, int]]:
    """Return the distinct ids so far, this rank's MiB and the evictions, along a stream of ids."""
    (rows,), (bag,), size = _STREAM.rows, _STREAM.ids_per_sample, _STREAM.batch_size
    rules, noise, ranks = (
        DynamicIds() if is_dynamic else None,
        gradient_noise(_STREAM),
        dist.get_world_size(),
    )
    lengths, first = torch.full((size,), bag), torch.arange(size * bag)
    # A small model loads the kernels, so that they do not count as the table's memory.
    build_shardwise(replace(_STREAM, rows=(2**19,)), dynamic=rules).step(first, lengths, noise)
    before, side, marks = memory_mib(), build_shardwise(_STREAM, dynamic=rules), []
    steps = -(-_STREAM_IDS // (len(first) * ranks))
    for step in range(1, steps + 1):
        ids = _scattered(first + len(first) * (step * ranks + dist.get_rank()))
        side.step(ids if is_dynamic else ids % rows, lengths, noise)
        if step in (steps // 10, steps // 2, steps):
            evicted = sum(each.evicted for each in dynamic_statistics(side.model).values())
            marks.append((step * ranks * len(first), memory_mib() - before, evicted))
    return marks


def _report_steps(options: argparse.Namespace) -> None:
    rows = []
    for name in ("one-hot", "sequence"):
        found = launch("benchmarks.dynamic:time_steps", name, options.blocks, not options.no_peer)[
            0
        ]
        for distribution, times in found.items():
            row = [name, distribution, *(f"{median_ms(each):.1f}" for each in times.values())]
            row += ratio_cells(times["dynamic"], times["static"])
            row += ratio_cells(times["dynamic"], times["static, as large"])[:1]
            row += ratio_cells(times["new ids"], times["static"])[:1]
            rows.append(
                row + ratio_cells(times["torchrec"], times["dynamic"])
                if "torchrec" in times
                else row
            )
    ratios = ["dynamic over static", "by block", "over as large", "new ids over static"]
    ratios += ["TorchRec over dynamic", "by block"] * (not options.no_peer)
    print_table(["workload", "ids", *(f"{label} ms" for label in times), *ratios], rows)


def _report_capacities(options: argparse.Namespace) -> None:
    times, rows = launch("benchmarks.dynamic:time_capacities", options.blocks)[0], []
    for capacity, held in _SIZES:
        both = [times[f"{kind} {capacity} {held}"] for kind in ("dynamic", "static")]
        row = [f"{capacity:,}", f"{held:,}", *(f"{median_ms(each):.1f}" for each in both)]
        rows.append(row + ratio_cells(*both))
    print_table(["capacity", "ids held", "dynamic ms", "static ms", "ratio", "by block"], rows)


def _report_memory(_: argparse.Namespace) -> None:
    static, dynamic = (launch("benchmarks.dynamic:stream_memory", each) for each in (False, True))
    rows = []
    for mark, (ids, _, evicted) in enumerate(dynamic[0]):
        ours, base = (sum(rank[mark][1] for rank in side) for side in (dynamic, static))
        extra = (ours - base) * 2**20 / _STREAM.rows[0]
        rows.append([f"{ids:,}", f"{evicted:,}", f"{ours:.0f}", f"{base:.0f}", f"{extra:.1f}"])
    print_table(["distinct ids", "evicted", "dynamic MiB", "static MiB", "more bytes a slot"], rows)


def main() -> None:
    """Run each part, and print its table."""
    parts = {"steps": _report_steps, "capacity": _report_capacities, "memory": _report_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(parts), help="run one part")
    parser.add_argument("--blocks", type=int, default=7, help="timed blocks a side (default 7)")
    parser.add_argument("--no-peer", action="store_true", help="leave out TorchRec")
    options = parser.parse_args()
    for name in [options.only] if options.only else parts:
        parts[name](options)


if __name__ == "__main__":
    main()
