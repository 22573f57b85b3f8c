"""What calibration times: small jobs that cover every kind of work, and bare exchanges."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import planner
from planner import EmbeddingShardingPlanner, Profile, ShardingPlan, Topology
from planner.cost.loads import Solution
from planner.planning import describe_problem
from planner.search.problem import Problem
from planner.spec.ids import ASSUMED_SKEW
from planner.spec.layouts import Layout
from planner.spec.placement import Route
from planner.spec.profiles import MEASURED
from sharding.base.jagged import KeyedJaggedTensor
from sharding.calibration.ids import measure_ids
from sharding.comm.context import ShardingContext
from sharding.comm.transport import Transport
from sharding.kernels.jobs import Ints
from sharding.modules.embedding_bag import EmbeddingBagCollection
from sharding.optim import RowWiseAdagrad, apply_optimizer_in_backward
from sharding.parallel.model_parallel import DistributedModelParallel
from sharding.tables.configs import EmbeddingBagConfig

# With fewer, the rows that they touch would stay in the cache.
_BATCHES = 8
_MAX_BAGS = 100_000
_LINK_BYTES_A_RANK, _SOCKET_BYTES_A_RANK = 16 * 2**20, 4 * 2**20


class _Tables(NamedTuple):
    """Equal tables, which add up to `mib` for each rank.

    Attributes:
        layout: A layout's name, or for table-wise, "spread" over all ranks or all on the "first".
    """

    layout: str
    route: Route
    tables: int
    dim: int
    mib: int


class _Traffic(NamedTuple):
    """A probe's batches: `bags` on each rank over all tables, with ids from a power law."""

    bags: int
    ids_per_bag: int
    skew: float
    trains: bool = True


# With fewer bags Python itself would stay in the cache, and be faster than in any real step.
_TINY = _Traffic(1_500, 1, ASSUMED_SKEW)
_SHORT, _SHORT_UNIFORM = _Traffic(40_000, 1, ASSUMED_SKEW), _Traffic(24_000, 1, 0)
_LONG, _LONG_UNIFORM = _Traffic(8_000, 16, ASSUMED_SKEW), _Traffic(4_000, 16, 0)
_LONGEST = _Traffic(4_000, 64, ASSUMED_SKEW)


def _served(traffic: _Traffic) -> _Traffic:
    return traffic._replace(trains=False)


_PROBES = {
    _Tables("spread", "rows", 8, 64, 128): (
        *(_TINY, _served(_TINY), _SHORT, _SHORT_UNIFORM),
        *(_served(_SHORT), _served(_SHORT_UNIFORM), _LONG),
    ),
    _Tables("spread", "bags", 8, 128, 128): (_SHORT, _LONG, _LONG_UNIFORM, _served(_LONG_UNIFORM)),
    _Tables("first", "bags", 4, 64, 64): (_SHORT, _LONG, _served(_LONG)),
    _Tables("row_wise", "bags", 8, 16, 64): (_SHORT, _LONG, _LONG_UNIFORM, _served(_LONG)),
    _Tables("row_wise", "rows", 8, 96, 96): (_SHORT, _SHORT_UNIFORM, _LONG, _served(_LONG)),
    _Tables("column_wise", "rows", 4, 128, 64): (_TINY, _SHORT, _SHORT_UNIFORM, _LONG),
    _Tables("column_wise", "bags", 48, 16, 16): (_TINY, _SHORT, _LONG),
    _Tables("row_wise", "bags", 1, 48, 96): (_LONGEST, _served(_LONGEST)),
    _Tables("spread", "rows", 2, 128, 96): (_LONGEST, _Traffic(_MAX_BAGS, 1, ASSUMED_SKEW)),
    _Tables("data_parallel", "rows", 8, 64, 4): (_SHORT, _served(_SHORT), _LONG, _served(_LONG)),
    _Tables("spread", "rows", 64, 16, 32): (_TINY, _served(_TINY), _SHORT, _LONG, _LONG_UNIFORM),
}


@dataclass
class Probe:
    """A wrapped collection, its batches, and the cost model's view of them."""

    model: DistributedModelParallel
    batches: list[KeyedJaggedTensor]
    gradient: Tensor | None
    problem: Problem
    solution: Solution

    def step_seconds(self) -> list[float]:
        """Return the time of a step on each batch, after one to warm up. Collective."""
        marks = []
        for batch in [self.batches[-1], *self.batches]:
            with torch.set_grad_enabled(self.gradient is not None):
                # As in training, the container is new each step.
                features = KeyedJaggedTensor(batch.keys(), batch.values(), None, batch.lengths())
                output = self.model(features).values()
                if self.gradient is not None:
                    output.backward(self.gradient[: output.numel()].view(output.shape))
            if output.is_cuda:
                torch.cuda.synchronize(output.device)
            marks.append(time.perf_counter())
        return np.diff(marks).tolist()


def build_probes(
    topology: Topology, device: torch.device, group: dist.ProcessGroup | None, scale: float
) -> Iterator[Probe]:
    """Yield every probe, with tables and batches `scale` times their usual size. Collective."""
    ranks = topology.world_size
    generator = np.random.default_rng(dist.get_rank(group) if ranks > 1 else 0)
    noise = torch.randn(int(scale * _MAX_BAGS + ranks + 64) * 128, device=device)
    for spec, traffics in _PROBES.items():
        count = spec.tables * (-(-ranks // spec.tables) if spec.layout == "spread" else 1)
        holders = 1 if spec.layout in ("first", "data_parallel") else ranks
        rows = max(int(scale * spec.mib * 2**20) * holders // (4 * spec.dim * count), ranks)
        names = [f"t{index}" for index in range(count)]
        collection = EmbeddingBagCollection(
            [EmbeddingBagConfig(rows, spec.dim, name) for name in names], device="meta"
        )
        apply_optimizer_in_backward(RowWiseAdagrad, collection.parameters(), {"lr": 0.01})
        layouts = {name: _layout(spec, index % ranks) for index, name in enumerate(names)}
        placed = planner.construct_module_sharding_plan(collection, layouts, world_size=ranks)
        model = DistributedModelParallel(
            collection, device=device, plan=ShardingPlan({"": placed}), process_group=group
        )
        # All ranks agree on which rows are popular.
        scattered = np.random.default_rng(0).permutation(rows)
        for traffic in traffics:
            size = max(
                int(traffic.bags * (min(scale, 1) if traffic.bags == _TINY.bags else scale))
                // count,
                1,
            )
            if spec.layout == "first":
                size = max(2 * size // ranks, 1)
            draw = partial(_batch, generator, names, scattered, size, traffic)
            batches = [draw().to(device) for _ in range(_BATCHES)]
            statistics = measure_ids(model, batches)
            sharding_planner = EmbeddingShardingPlanner(
                topology, size, statistics=statistics, training=traffic.trains
            )
            problem = describe_problem(sharding_planner, model)
            solution = problem.price(
                [placed[workload.table.name] for workload in problem.workloads]
            )
            yield Probe(model, batches, noise if traffic.trains else None, problem, solution)


def _layout(spec: _Tables, rank: int) -> Layout:
    if spec.layout in ("spread", "first"):
        return planner.table_wise(rank if spec.layout == "spread" else 0, route=spec.route)
    if spec.layout == "data_parallel":
        return planner.data_parallel()
    return getattr(planner, spec.layout)(route=spec.route)


def _batch(
    generator: np.random.Generator, names: list[str], scattered: Ints, size: int, traffic: _Traffic
) -> KeyedJaggedTensor:
    """Return ids from a power law, given the rows from the most popular to the least."""
    rows = len(scattered)
    lengths, power = np.full(len(names) * size, traffic.ids_per_bag), 1 - traffic.skew
    low, high = sorted([0.5**power, (rows + 0.5) ** power])
    draws = generator.uniform(low, high, lengths.sum())
    places = np.rint(draws ** (1 / power)).astype(np.int64)
    ids = scattered[places.clip(1, rows) - 1]
    return KeyedJaggedTensor(names, torch.from_numpy(ids), None, torch.from_numpy(lengths).int())


def measure_network(context: ShardingContext, topology: Topology, profile: Profile) -> Profile:
    """Return `profile` with the measured latency, sockets and link between hosts. Collective.

    They are timed apart because whole steps cannot tell them from the other constants.
    """
    if not context.others:
        return profile
    ranks, size, is_cpu = (
        range(context.world_size),
        topology.host_size,
        context.device.type == "cpu",
    )
    is_local = [rank // size == context.rank // size for rank in ranks]
    remote, found = context.world_size - size, dict[str, Any]()
    headers = [64 * (rank != context.rank) for rank in ranks]
    latency_s = _exchange_seconds(context, context.sizes, headers, 300)
    # One world size cannot show how the latency grows with the peers, nor with the hosts.
    peer_s = min(profile.peer_s, latency_s / 2 / len(context.others))
    latency_s -= peer_s * len(context.others)
    found["exchange_s"] = min(profile.exchange_s, latency_s) if remote else latency_s
    if remote:
        part, found["network_s"] = _LINK_BYTES_A_RANK // remote, latency_s - found["exchange_s"]
        seconds = _exchange_seconds(
            context, context.results, [part * (not own) for own in is_local], 9
        )
        found["link_byte_s"] = seconds / (size * remote * part)
        if not is_cpu:
            found["network_byte_s"] = size * found["link_byte_s"]
    if is_cpu and size > 1:
        part = _SOCKET_BYTES_A_RANK // (size - 1)
        sizes = [part * (is_local[rank] and rank != context.rank) for rank in ranks]
        seconds = _exchange_seconds(context, context.results, sizes, 19)
        found["network_byte_s"] = seconds / ((size - 1) * part * (1 + profile.duplex))
    sources = {**profile.sources, **dict.fromkeys(found, MEASURED)}
    return replace(profile, peer_s=peer_s, sources=sources, **found)


def _exchange_seconds(
    context: ShardingContext, transport: Transport, sizes: Sequence[int], repeats: int
) -> float:
    send, receive = torch.zeros(2, sum(sizes), dtype=torch.uint8, device=context.device)
    marks = []
    for _ in range(1 + repeats):
        transport.all_to_all(send, list(sizes), receive, list(sizes), "calibration")()
        receive[0].item()  # A GPU has finished only once its result can be read.
        marks.append(time.perf_counter())
    return float(np.mean(context.gather(np.median(np.diff(marks)), "calibration")))
