"""A job, as plain values drawn from a seed."""

import random
from typing import NamedTuple

from sharding import DataType, DynamicIds, EmbeddingBagConfig, EmbeddingConfig, PoolingType
from tests.support.models import LAYOUTS


class Tower(NamedTuple):
    """A collection and its optimizer. With an `owner`, it shares all that collection's weights."""

    configs: list
    weighted: bool
    frozen: list
    optimizer: str
    options: dict
    fused: bool
    owner: str | None = None


class Placed(NamedTuple):
    layout: str
    route: str
    cache_ratio: float | None
    replicas: int


class Pass(NamedTuple):
    """One batch on every rank.

    Attributes:
        calls: The collections that the model calls, in order. One may come twice.
        uses: For each rank and call, whether the loss uses it.
        fault: What is wrong with one rank's batch, as (rank, kind).
        samples: For each rank, the samples that share its bags by inverse indices, or `None`.
    """

    seed: int
    sizes: list
    calls: list
    uses: list
    samples: list
    fault: tuple | None = None
    evaluates: bool = False


class Event(NamedTuple):
    """Calls the method of `play.Player` that has this name."""

    name: str
    arguments: dict
    autocast: bool


class Phase(NamedTuple):
    """One launch. Each but the first resumes from the checkpoint that the last one ended with."""

    ranks: int
    plan: dict | None
    kernels: str
    shares_memory: bool
    autocast: bool
    events: list


class Job(NamedTuple):
    seed: int
    towers: dict
    phases: list


def draw_job(seed, kernels=("auto", "auto", "auto", "torch")):
    rng = random.Random(seed)
    names = rng.choice([["bags"], ["rows"], ["bags", "rows"], ["bags", "rows"], ["bags", "more"]])
    towers = {name: _tower(rng, name) for name in names}
    if len(names) > 1 and rng.random() < 0.25:
        towers[names[1]] = _sharing(rng, towers[names[0]], *names)
    phases = [_phase(rng, towers, kernels) for _ in range(rng.choice([1, 1, 1, 2]))]
    if rng.random() < 0.3:
        widths = [DataType.INT8, DataType.INT4, DataType.INT2, DataType.FP16]
        batch = _pass(rng, towers, phases[-1].ranks)._replace(calls=list(towers))
        phases[-1].events.append(_event(rng, "quantize", width=rng.choice(widths), batch=batch))
    return Job(seed, towers, phases)


def _tower(rng, path):
    pooled = path != "rows"
    weighted, configs = pooled and rng.random() < 0.3, []
    for number in range(rng.choice([1, 1, 2, 3])):
        rows, dim = rng.choice([1, 2, 5, 13, 40]), rng.choice([1, 2, 3, 7, 8, 21])
        options = {"feature_names": rng.sample("fgh", rng.choice([1, 1, 2]))}
        options["data_type"] = rng.choice([DataType.FP32] * 3 + [DataType.FP16, DataType.BF16])
        options |= rng.choice([{}, {}, {"padding_idx": rng.randrange(rows)}, {"hash_ids": True}])
        if rng.random() < 0.25:
            rules = DynamicIds(rng.choice([1, 1, 0.6]), rng.choice([None, None, 1, 2]))
            options |= {"dynamic": rules, "padding_idx": None, "hash_ids": False}
            rows = rng.choice([1, 3, 9, 400, 512])
        if pooled and not weighted:
            options["pooling"] = rng.choice([PoolingType.SUM, PoolingType.MEAN])
        kind = EmbeddingBagConfig if pooled else EmbeddingConfig
        configs.append(kind(rows, dim, f"{path}{number}", **options))
    optimizer = rng.choice(
        ["SGD", "Adagrad", "RowWiseAdagrad", "RowWiseAdagrad", "Adam", "PartialRowWiseAdam"]
    )
    options = {"lr": rng.choice([0.5, 0.01]), "weight_decay": rng.choice([0, 0.125])}
    options["maximize"], fused = rng.random() < 0.2, rng.random() < 0.6
    if "Adagrad" in optimizer:
        options |= {
            "lr_decay": rng.choice([0, 0.5]),
            "initial_accumulator_value": rng.choice([0, 2]),
        }
    if fused and rng.random() < 0.3:
        options["weight_decay_mode"] = rng.choice(["NONE", "L2", "DECOUPLE", "DECOUPLE"])
    if fused and rng.random() < 0.3:
        # Multiples of every bag length keep the gradients exact.
        options |= {"gradient_clipping": True, "max_gradient": rng.choice([12.0, 24.0])}
    frozen = [config.name for config in configs if rng.random() < 0.1]
    return Tower(configs, weighted, frozen, optimizer, options, fused)


def _sharing(rng, tower, owner, path):
    kind, configs = EmbeddingConfig if path == "rows" else EmbeddingBagConfig, []
    for each in tower.configs:
        shape = each.num_embeddings, each.embedding_dim
        rows = {"padding_idx": each.padding_idx, "hash_ids": each.hash_ids, "dynamic": each.dynamic}
        name = each.name.replace(owner, path)
        configs.append(kind(*shape, name, each.data_type, rng.sample("fgh", 1), **rows))
    return tower._replace(configs=configs, weighted=False, owner=owner)


def _phase(rng, towers, kernels):
    ranks, ratios = rng.choice([1, 1, 2, 2, 3, 4]), [None] * 3 + [0.01, 0.5]
    counts = {1: [1], 4: [2, 2, 2, 4, 1]}.get(ranks, [1, 1, 1, ranks])
    plan = first = None if rng.random() < 0.05 else _plan(rng, towers, ratios, rng.choice(counts))
    events = []
    for _ in range(rng.choice([1, 2, 3])):
        if events and rng.random() < 0.4:
            # A cached table cannot move while the job runs.
            kept = {name: each for name, each in (plan or {}).items() if each.cache_ratio}
            replicas = rng.choice([each.replicas for each in kept.values()] or counts)
            plan = _plan(rng, towers, [None], replicas) | kept
            events.append(_event(rng, "reshard", plan=plan))
        if rng.random() < 0.15:
            events.append(_event(rng, "scale_rates", factor=0.5))
        events += _retrieval(rng, towers, ranks) * (rng.random() < 0.3)
        if rng.random() < 0.25:
            passes = [_pass(rng, towers, ranks, 0.2) for _ in range(rng.choice([2, 3, 4]))]
            events.append(_event(rng, "pipeline", passes=passes))
            continue
        passes = [_pass(rng, towers, ranks, 0.2) for _ in range(rng.choice([0, 0, 1, 2]))]
        passes = [each._replace(evaluates=rng.random() < 0.15) for each in passes]
        clip = rng.choice([None, None, "norm", "value"])
        events.append(_event(rng, "step", passes=[*passes, _pass(rng, towers, ranks)], clip=clip))
    return Phase(ranks, first, rng.choice(kernels), rng.random() < 0.7, rng.random() < 0.2, events)


def _retrieval(rng, towers, ranks):
    tables = [(n, c) for n, each in towers.items() for c in each.configs if not c.hash_ids]
    if not tables:
        return []
    tower, config = rng.choice(tables)
    options = {"tower": tower, "table": config.name, "seed": rng.randrange(2**30)}
    options |= {
        "sizes": [rng.choice([0, 1, 5]) for _ in range(ranks)],
        "normalize": rng.random() < 0.3,
    }
    events = [_event(rng, "search", k=rng.choice([1, 3, 50]), **options)]
    if "gradient_clipping" not in towers[tower].options:
        events.append(_event(rng, "softmax", negatives=rng.choice([None, 1, 7]), **options))
    return events


def _event(rng, name, /, **arguments):
    return Event(name, arguments, rng.random() < 0.3)


def _plan(rng, towers, ratios, replicas):
    plan = {}
    for config in (config for tower in towers.values() for config in tower.configs):
        layout, route = rng.choice(LAYOUTS), rng.choice(["rows", "bags"])
        ratio = None if layout == "data_parallel" or config.dynamic else rng.choice(ratios)
        plan[config.name] = Placed(layout, route, ratio, replicas)
    for tower in (each for each in towers.values() if each.owner):
        for config, owned in zip(tower.configs, towers[tower.owner].configs, strict=True):
            plan[config.name] = plan[owned.name]._replace(route=plan[config.name].route)
    return plan


def _pass(rng, towers, ranks, fault_rate=0):
    calls = [name for name in towers if rng.random() < 0.8]
    calls += calls[:1] * (rng.random() < 0.1)
    uses = [[rng.random() < 0.85 for _ in calls] for _ in range(ranks)]
    fault = rng.randrange(ranks), rng.choice(["id", "key", "length", "index"])
    sizes = [rng.choice([0, 1, 2, 3, 6]) for _ in range(ranks)]
    is_faulty = calls and rng.random() < fault_rate
    samples = [rng.choice([0, 1, 4, 7]) if rng.random() < 0.25 else None for _ in range(ranks)]
    return Pass(rng.randrange(2**30), sizes, calls, uses, samples, fault if is_faulty else None)
