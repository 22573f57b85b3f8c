"""Small models, batches and plans."""

import copy
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import planner
from planner import Shard, ShardingPlan, construct_module_sharding_plan
from planner.spec.discovery import describe_tables, find_collections
from sharding import (
    DistributedModelParallel,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    KeyedTensor,
    full_state_dict,
)
from sharding.optim import apply_optimizer_in_backward
from tests.support.launches import quicken_interpreter

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
BASIC_LAYOUTS = ("table_wise", "row_wise", "column_wise", "data_parallel")
LAYOUTS = (*BASIC_LAYOUTS, "table_row_wise", "table_column_wise", "grid", "interleaved", "brick")
T = torch.arange(1.0, 9)[:, None] * torch.tensor([1.0, 10])
U = torch.arange(1.0, 9)[:, None] * torch.tensor([100.0, 200, 300])


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def host_size(ranks=None):
    ranks = ranks or world_size()
    return 2 if ranks == 4 else ranks


def layout_for(name, rows, dim, route="rows", ranks=None, unit=1):
    """Return a named layout for some ranks, by default the running world.

    It cuts the rows only at multiples of `unit`.
    """
    ranks = ranks or world_size()
    hosts = ranks // host_size(ranks)
    if name == "brick" and ranks >= 3 and rows >= 3 * unit and dim >= 2:
        # The two column ranges break at different rows.
        left, right = range(dim // 2), range(dim // 2, dim)
        third, half = rows // unit // 3 * unit, (rows // unit // 2 + 1) * unit
        shards = [Shard(2, range(third), left), Shard(0, range(third, rows), left)]
        if ranks == 3:
            return planner.from_shards([*shards, Shard(1, range(rows), right)], route=route)
        shards += [Shard(1, range(half), right), Shard(3, range(half, rows), right)]
        return planner.from_shards(shards, route=route)
    return {
        "table_wise": planner.table_wise(ranks - 1, route=route),
        "row_wise": planner.row_wise(route=route),
        "column_wise": planner.column_wise(route=route),
        "data_parallel": planner.data_parallel(),
        "table_row_wise": planner.table_row_wise(hosts - 1, route=route),
        "table_column_wise": planner.table_column_wise(hosts - 1, route=route),
        "grid": planner.grid_shard(range(hosts), route=route),
        "interleaved": planner.column_wise([*reversed(range(ranks))] * 2, route=route),
        "brick": planner.row_wise(ranks=[*reversed(range(ranks))], route=route),
    }[name]


def plan_for(model, layouts, route="rows", ranks=None, replicas=1):
    """Return a plan from one layout for all tables, or from a dict by table; names or layouts."""
    plans, ranks = {}, (ranks or world_size()) // replicas
    for path, collection in find_collections(model).items():
        chosen = {}
        for table in describe_tables(collection):
            layout = layouts[table.name] if isinstance(layouts, dict) else layouts
            if callable(layout):
                layout = layout(table)
            if isinstance(layout, str):
                layout = layout_for(
                    layout,
                    table.rows,
                    table.dim,
                    route if table.pooled else "rows",
                    ranks,
                    128 if table.dynamic else 1,
                )
            chosen[table.name] = layout
        plans[path] = construct_module_sharding_plan(
            collection, chosen, world_size=ranks, local_size=host_size(ranks)
        )
    return ShardingPlan(plans, replicas=replicas)


def shard(model, layouts, route="rows", replicas=1, **options):
    plan = plan_for(model, layouts, route, replicas=replicas)
    return DistributedModelParallel(model, plan=plan, **options)


def cached(layout, ratio, route="rows", ranks=None):
    """Return what makes a named layout, behind a cache, for `plan_for`."""
    return lambda table: replace(
        layout_for(layout, table.rows, table.dim, route if table.pooled else "rows", ranks),
        cache_ratio=ratio,
    )


def every_plan():
    """Return `shard`'s arguments for each basic layout, on each route that it has."""
    return [(name, "rows") for name in BASIC_LAYOUTS] + [(n, "bags") for n in BASIC_LAYOUTS[:3]]


def every_form(model):
    """Yield copies of a model: unsharded, then under every plan."""
    yield copy.deepcopy(model)
    for plan in every_plan():
        yield shard(copy.deepcopy(model), *plan)


def trainer(model, plan, kind, fused, **options):
    """Return the wrapped model, and the optimizer of its tables."""
    if fused:
        for each in find_collections(model).values():
            apply_optimizer_in_backward(kind, each.parameters(), options)
    model = shard(model, *plan)
    return model, model.fused_optimizer if fused else kind(model.parameters(), **options)


def collection(pooled=True, *, weighted=False, features=None, config=None, **tables):
    """Return a collection whose tables have the given values, each read by its own name."""
    kind = EmbeddingBagConfig if pooled else EmbeddingConfig
    configs = [
        kind(*values.shape, name, feature_names=(features or {}).get(name, []), **(config or {}))
        for name, values in tables.items()
    ]
    module = EmbeddingBagCollection(configs, weighted) if pooled else EmbeddingCollection(configs)
    with torch.no_grad():
        for weight, values in zip(module.parameters(), tables.values(), strict=True):
            weight.copy_(values)
    return module


def batch(weights=None, dtype=torch.int64, **bags):
    """Return a batch from each key's list of bags."""
    lists = [bag for key in bags.values() for bag in key]
    return KeyedJaggedTensor(
        list(bags),
        torch.tensor([value for bag in lists for value in bag], dtype=dtype),
        None if weights is None else torch.as_tensor(weights, dtype=torch.float32),
        torch.tensor([len(bag) for bag in lists], dtype=dtype),
    )


def outputs(result):
    """Return either kind of collection's result as a tensor by key."""
    if isinstance(result, KeyedTensor):
        return result.to_dict()
    return {key: jagged.values() for key, jagged in result.items()}


def total(result):
    return sum(value.sum() for value in outputs(result).values())


def tables(model):
    """Return the whole tables by name. Collective."""
    state = full_state_dict(model)
    return {
        key.split(".")[-2]: value
        for key, value in state.items()
        if "embedding" in key and key.endswith("weight")
    }


def assert_equal(actual, expected):
    expected = (
        expected if isinstance(expected, dict | torch.Tensor) else torch.tensor(expected).float()
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_near(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype))


def torchrun(*arguments):
    """Return what a program prints when two ranks run it and end well."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextmanager
def kernels(choice):
    with mock.patch.dict(os.environ, SHARDWISE_KERNELS=choice):
        if choice == "triton":
            quicken_interpreter()
        yield
