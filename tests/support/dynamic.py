"""Training a model with dynamic tables beside the dictionary model of their rules."""

import random
import warnings
from dataclasses import asdict, replace

import torch
import torch.distributed as dist
from torch.testing import assert_close

from sharding import (
    DynamicIds,
    EmbeddingCollection,
    EmbeddingConfig,
    dynamic_rows,
    dynamic_statistics,
    optim,
)
from tests.support.models import assert_equal, batch, outputs, shard, tables, world_size
from tests.support.parity import build_collection, rounding
from tests.support.plain import PlainTables
from tests.support.plain_ids import PlainIds

EXTREMES = [-(2**63), 2**63 - 1, -1, 0, 1, 2**63 - 2, 1 - 2**63]


def sequences(capacity=4, dim=2, device="cpu", **rules):
    """Return a collection of one dynamic table, "t"."""
    config = EmbeddingConfig(capacity, dim, "t", dynamic=DynamicIds(**rules))
    return EmbeddingCollection([config], device)


def rows_of(model, *ids):
    return model(batch(t=[list(ids)]))["t"].values()


def held(model):
    return dynamic_rows(model, "t")[0].tolist()


def hard_ids(count):
    """Return ids of which a third share their low 40 bits, with the extreme values first."""
    rng = random.Random(0)
    alike = [(n - count // 6 << 40) + 12_345 for n in range(count // 3)]
    alike += [(n - 32 << 58) + 7 for n in range(64)]
    others = alike + [rng.getrandbits(64) - 2**63 for _ in range(count - len(alike))]
    rng.shuffle(others)
    return EXTREMES + others


class Beside:
    """A model, wrapped unless it has no `layout`, and its oracle, which sees every rank's batch."""

    def __init__(
        self,
        configs,
        layout=None,
        route="rows",
        *,
        optimizer="RowWiseAdagrad",
        fused=True,
        weighted=False,
        device="cpu",
    ):
        self.configs, self.weighted, self.kind, self.fused = configs, weighted, optimizer, fused
        self.options = {"lr": 0.25} | (
            {"initial_accumulator_value": 2} if "Adagrad" in optimizer else {}
        )
        self.device, self.rng, self.pool = device, random.Random(1), hard_ids(3_000)
        torch.manual_seed(0)
        start = self.build(layout, route)
        values = {c.name: start[f"{c.name}.weight"] for c in configs}
        self.plain = PlainTables(configs, values, weighted, optimizer, **self.options)
        seeds = {c.name: int(start[f"{c.name}.header"][-1]) for c in configs if c.dynamic}
        self.plain.ids = {c.name: PlainIds(c, seeds[c.name]) for c in configs if c.dynamic}

    def build(self, layout, route="rows", capacity=None):
        """Start a new model, as a new job would, and return its first state."""
        if capacity:
            self.configs = [replace(c, num_embeddings=capacity) for c in self.configs]
        module, kind = build_collection(self.configs, self.weighted), getattr(optim, self.kind)
        start = {name.split(".", 1)[1]: v.clone() for name, v in module.state_dict().items()}
        if self.fused:
            optim.apply_optimizer_in_backward(kind, module.parameters(), self.options)
        self.model = (
            shard(module, layout, route, device=self.device) if layout else module.to(self.device)
        )
        self.ranks = world_size() if layout else 1
        self.rank = dist.get_rank() if self.ranks > 1 else 0
        self.optimizer = None if self.fused else kind(self.model.parameters(), **self.options)
        for ids in self.plain.ids.values() if hasattr(self, "plain") else ():
            ids.counts.clear()
        return start

    def resize(self, capacity):
        """Give the oracle's only table another capacity, and return the ids that it drops."""
        (ids,), (weight,) = self.plain.ids.values(), self.plain.weights.values()
        dropped, rows = ids.resize(capacity), max(capacity, len(weight))
        for each in (weight, *self.plain.optimizer.state[weight].values()):
            if isinstance(each, torch.Tensor):
                each.data = torch.cat(
                    [each.data, each.new_zeros(rows - len(each), *each.shape[1:])]
                )
        return dropped

    def batches(self, count):
        """Return a batch for each rank, with about `count` ids of each feature among them."""
        rng, found = self.rng, []
        static = {
            f: c.num_embeddings for c in self.configs if not c.dynamic for f in c.feature_names
        }
        features = dict.fromkeys(f for c in self.configs for f in c.feature_names)

        def one(feature):
            if feature in static:
                return rng.randrange(static[feature])
            return self.pool[int(len(self.pool) * rng.random() ** 2)]

        for _ in range(self.ranks):
            size = count // self.ranks // 2 * (rng.random() < 0.9)
            bags = {
                f: [[one(f) for _ in range(rng.choice([0, 1, 3, 4]))] for _ in range(size)]
                for f in features
            }
            ids = sum(len(bag) for own in bags.values() for bag in own)
            found.append(batch([rng.choice([-1, 0.5, 2]) for _ in range(ids)], **bags))
        return found

    def check_outputs(self, batches):
        results = outputs(self.model(batches[self.rank].to(self.device)))
        ours = {key: value.cpu() for key, value in results.items()}
        expected = self.plain(batches[self.rank])
        if hasattr(self.configs[0], "pooling"):
            assert_close(ours, expected, rtol=1e-5, atol=rounding(self.plain.weights.values()))
        else:
            assert_equal(ours, expected)
        return ours

    def step(self, count):
        batches = self.batches(count)
        self.plain.admit(batches)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "dynamic table .* has no room")
            _loss(self.check_outputs(batches), self.rank, self.ranks).backward()
        if self.optimizer:
            self.optimizer.step()
            self.optimizer.zero_grad()
        sum(_loss(self.plain(each), rank, 1) for rank, each in enumerate(batches)).backward()
        self.plain.step()
        self.check_rows()

    def check_rows(self):
        """Compare, then give the oracle our rows, so that no rounding builds up."""
        found, whole = dynamic_statistics(self.model), tables(self.model)
        for name in whole.keys() - self.plain.ids.keys():
            assert_close(whole[name], self.plain.weights[name].detach())
            self.plain.weights[name].data.copy_(whole[name])
        for name, plain in self.plain.ids.items():
            ids, rows = dynamic_rows(self.model, name)
            assert ids.tolist() == sorted(plain.held)
            slots, weight = [plain.slots[each] for each in ids.tolist()], self.plain.weights[name]
            # Stochastic rounding picks either neighbour.
            error = {"FP32": 1e-5, "FP16": 2.0**-10, "BF16": 2.0**-7}[plain.config.data_type.name]
            assert_close(rows, weight.detach()[slots], rtol=error, atol=1e-6)
            weight.data[slots] = rows
            counts = {n: plain.counts[n] for n in ("admitted", "evicted", "expired", "refused")}
            sizes = {"capacity": plain.capacity, "size": len(plain.held), "step": plain.step}
            assert asdict(found[name]) == sizes | counts


def _loss(results, rank, scale):
    """Multiples of every bag length keep all gradients exact."""
    generator = torch.Generator().manual_seed(rank)
    return sum(
        (each * torch.randint(-3, 4, each.shape, generator=generator) * 12.0 * scale).sum()
        for each in results.values()
    )
