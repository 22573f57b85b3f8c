"""Tables without models, and random planning problems."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from planner import DataType, EmbeddingShardingPlanner, IdStatistics, Profile, Topology
from planner.spec.profiles import CONSTANTS
from planner.spec.tables import Table


def table(name, rows, dim, pooling=(1.0,), **fields):
    usual = {"path": "", "data_type": DataType.FP32, "pooled": True, "weighted": False}
    usual |= {"trained": True, "fused_optimizer": "RowWiseAdagrad"}
    return Table(name=name, rows=rows, dim=dim, ids_per_sample=tuple(pooling), **usual | fields)


def tight_planner(*memory_bytes, optimizer="SGD", **options):
    """Return a planner that counts nothing but weights and optimizer state."""
    topology = Topology(len(memory_bytes), "cpu", ddr_cap=memory_bytes)
    return EmbeddingShardingPlanner(
        topology, optimizer=optimizer, reserve=0, buffer_bytes=0, **options
    )


def pick(generator, *choices):
    return choices[generator.integers(len(choices))]


def random_profile(generator):
    """Return constants far from any real ones, and no fixed costs to hide errors behind."""
    cpu = Profile.load("cpu")
    values = {name: getattr(cpu, name) * 10 ** generator.uniform(-1, 1) for name in CONSTANTS}
    values |= dict.fromkeys(["call_s", "table_s", "exchange_s", "peer_s"], 0)
    return replace(cpu, **values | {"duplex": pick(generator, 0, 0.5, 1), "backward_s": 1e-5})


def random_table(generator, name, rows, dim, collections=1):
    number = int(generator.integers(collections))
    data_type = pick(generator, *[DataType.FP32] * 3, DataType.FP16, DataType.INT8)
    return table(
        name,
        rows,
        dim,
        [pick(generator, 0, 0.3, 1, 1, 4, 30, 200) for _ in range(pick(generator, 1, 1, 2, 6))],
        path=f"part{number}",
        pooled=number != 1,
        weighted=number == 2,
        data_type=data_type,
        trained=data_type is not DataType.INT8 and generator.random() < 0.85,
        fused_optimizer=pick(generator, "RowWiseAdagrad", "RowWiseAdagrad", "SGD", "Adam", None),
    )


def random_statistics(generator, described):
    edges = sorted({0, described.rows, *generator.integers(described.rows, size=4).tolist()})

    def shares():
        below = np.cumsum([0, *generator.random(len(edges) - 1) ** 4 + 1e-9])
        return tuple((below / below[-1]).tolist())

    return IdStatistics(
        ids_per_sample=described.ids_per_sample,
        distinct=((1000, min(described.rows, int(generator.integers(1, 1000)))),),
        row_edges=tuple(edges),
        ids_below=shares(),
        distinct_below=shares(),
    )


def random_ranges(generator, size, most):
    """Return at most `most` non-empty ranges that tile `range(size)`."""
    edges = {0, size, *generator.integers(size, size=generator.integers(most)).tolist()}
    return [range(*pair) for pair in pairwise(sorted(edges))]
