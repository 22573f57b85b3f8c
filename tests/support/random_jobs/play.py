"""Running a job beside one-process PyTorch, and comparing outputs, rows and state at each step."""

import gc
import math
import shutil
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from quant import quantize_inference_model
from quant.codec import decode
from sharding import (
    DistributedModelParallel,
    EmbeddingBagCollection,
    EmbeddingCollection,
    InputError,
    JaggedTensor,
    KeyedJaggedTensor,
    TrainPipelineSparseDist,
    checkpoint,
    dynamic_rows,
    full_state_dict,
    optim,
)
from sharding.retrieval import softmax_loss, top_k
from sharding.tables.info import table_info
from tests.support.jobs import whole_tensor
from tests.support.models import assert_equal, kernels, layout_for, outputs, plan_for, tables
from tests.support.parity import assert_copies_equal, random_batch, rounding
from tests.support.plain import PlainTables
from tests.support.plain_ids import PlainIds
from tests.support.ranks import run, unshared
from tests.support.retrieval import cross_entropy, full_sort, jagged, small_blocks, uniform_draw
from tests.support.saves import as_if_large, barrier

CLIP = 40.0
_AS_IF_LARGE = {"tracking.FOLD_RATIO": math.inf, "snapshot.MIN_SHARED_ROWS": 2}


def check_job(job, folder):
    """Run each phase on ranks of its own. Only the checkpoint and the oracle pass between them."""
    carried = None
    for number, phase in enumerate(job.phases):
        carried = run(phase.ranks, _play_phase, job, number, folder / "run", carried)[0]
    shutil.rmtree(folder / "run", ignore_errors=True)


def _play_phase(job, number, path, carried):
    phase = job.phases[number]
    with kernels(phase.kernels), warnings.catch_warnings(), as_if_large(**_AS_IF_LARGE):
        warnings.filterwarnings("ignore", "dynamic table .* has no room")
        with _autocast(phase.autocast):
            player = Player(job, phase, carried)
            if carried:
                checkpoint.load(path, player.model, player.optimizer)
                player.compare(exactly=True)
        # Two jobs in three save increments, and half of those train on while they are written.
        saves = [None, checkpoint.save, checkpoint.async_save][job.seed % 3]
        for event in phase.events:
            player.autocast = _autocast(event.autocast)
            with player.saving(saves, path) if saves else nullcontext():
                getattr(player, event.name)(**event.arguments)
        if number + 1 == len(job.phases):
            return None
        with _autocast(phase.autocast):
            checkpoint.save(path, player.model, player.optimizer, incremental=bool(saves))
        return player.oracle.carried() if dist.get_rank() == 0 else None


def _autocast(enabled):
    return torch.autocast("cpu", torch.bfloat16, enabled)


def _collection(tower, device="cpu"):
    if hasattr(tower.configs[0], "pooling"):
        return EmbeddingBagCollection(tower.configs, tower.weighted, device)
    return EmbeddingCollection(tower.configs, device)


def _plain_ids(towers, model):
    seeds = {n.split(".")[-2]: v[-1] for n, v in model.state_dict().items() if "header" in n}
    owned = (config for each in towers.values() if not each.owner for config in each.configs)
    return {c.name: PlainIds(c, int(seeds[c.name])) for c in owned if c.dynamic}


def _loss(results, gain, batch):
    """Multiples of every bag length and world size keep all gradients exact."""
    generator = torch.Generator().manual_seed(batch["seed"])
    loss = gain * 6.0 * (batch["seed"] % 5)
    for result, is_used in zip(results, batch["uses"], strict=True):
        for values in result.values() if is_used else ():
            factors = torch.randint(-3, 4, values.shape, generator=generator) * 12.0
            loss = loss + (values * factors * batch["ranks"]).sum()
    return loss


class Model(nn.Module):
    def __init__(self, towers, device):
        super().__init__()
        self.towers = nn.ModuleDict({n: _collection(each, device) for n, each in towers.items()})
        for name, tower in towers.items():
            owned = self.towers[tower.owner].parameters() if tower.owner else ()
            for holder, weight in zip(
                next(self.towers[name].children()).values(), owned, strict=False
            ):
                holder.weight = weight
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, batch):
        results, self.finished = [], []
        for name in batch["calls"]:
            results.append(outputs(self.towers[name](batch["features"])))
            self.finished.append(name)
        return _loss(results, self.gain, batch), results


class Oracle:
    """One process that sees every rank's batch."""

    def __init__(self, towers, values, ids):
        self.towers = {
            name: PlainTables(each.configs, values, each.weighted, each.optimizer, **each.options)
            for name, each in towers.items()
        }
        self.owners = [self.towers[name] for name, each in towers.items() if not each.owner]
        for name, tower in towers.items():
            own, owned = self.towers[name].weights, self.towers[tower.owner or name].weights
            own.update(zip(list(own), list(owned.values()), strict=True))
            self.towers[name].owner = self.towers[tower.owner or name]
            self.towers[name].ids = {n: ids[o] for n, o in zip(own, owned, strict=True) if o in ids}
        self.ids = ids
        self.weights = {n: w for each in self.owners for n, w in each.weights.items()}
        for name in (name for each in towers.values() for name in each.frozen):
            self.weights[name].requires_grad_(False)
        self.gain = values.get("gain", torch.ones(())).clone().requires_grad_()
        self.dense = torch.optim.SGD([self.gain], lr=0.25, momentum=0.5)
        self.optimizers = [self.dense, *(each.optimizer for each in self.owners)]

    def carried(self):
        weights = {n: w for each in self.towers.values() for n, w in each.weights.items()}
        values = {n: w.detach() for n, w in (weights | {"gain": self.gain}).items()}
        return values, [each.state_dict() for each in self.optimizers], self.ids

    def look_up(self, batch):
        features, scale = batch["features"], batch["ranks"]
        return [
            # A clamp meets the sum of the gradients of the samples that share a bag.
            _expanded(tower(features, scale), features, tower.configs)
            if math.isfinite(tower.max_gradient)
            else tower(_written_out(features), scale)
            for tower in map(self.towers.get, batch["calls"])
        ]

    def backward(self, batches):
        """A call that any rank uses touches the rows of every rank, in unread bags too."""
        used = [any(each) for each in zip(*(batch["uses"] for batch in batches), strict=True)]
        for batch in batches:
            results = self.look_up(batch)
            stored = [self.towers[name](batch["features"]) for name in batch["calls"]]
            touched = (v for r, u in zip(stored, used, strict=True) if u for v in r.values())
            loss = _loss(results, self.gain, batch) + sum(0 * each.sum() for each in touched)
            loss.backward()

    def step(self, ranks, clip, clipped):
        """Dividing the sum, rather than each loss, keeps a third exact."""
        params = {
            n: w for n, w in (self.weights | {"gain": self.gain}).items() if w.grad is not None
        }
        for each in params.values():
            each.grad = (each.grad.coalesce() if each.grad.is_sparse else each.grad) / ranks
        grads = [params[name].grad for name in clipped if name in params]
        values = [each.values() if each.is_sparse else each for each in grads]
        norm = (
            torch.cat([torch.zeros(0), *(each.flatten() for each in values)])
            .double()
            .norm()
            .float()
        )
        for each in values if clip else ():
            if clip == "value":
                each.clamp_(-CLIP, CLIP)
            else:
                each.mul_((CLIP / (norm + 1e-6)).clamp(max=1))
        for tower in self.owners:
            tower.step()
        self.dense.step()
        self.dense.zero_grad()


class Player:
    """One rank of a phase. Each public method but `compare` and `saving` is an event."""

    def __init__(self, job, phase, carried):
        self.towers, self.rank, self.autocast = job.towers, dist.get_rank(), nullcontext()
        self.configs = [config for each in job.towers.values() for config in each.configs]
        torch.manual_seed(job.seed + bool(carried))
        model = Model(job.towers, "meta" if carried else "cpu")
        start = carried[::2] if carried else (tables(model), _plain_ids(job.towers, model))
        self.oracle = Oracle(job.towers, *start)
        for optimizer, state in zip(
            self.oracle.optimizers, carried[1] if carried else (), strict=False
        ):
            optimizer.load_state_dict(state)
        owners = {name: each for name, each in job.towers.items() if not each.owner}
        for name, tower in owners.items():
            for config, weight in zip(tower.configs, model.towers[name].parameters(), strict=True):
                weight.requires_grad_(config.name not in tower.frozen)
            if tower.fused:
                kind = getattr(optim, tower.optimizer)
                optim.apply_optimizer_in_backward(
                    kind, model.towers[name].parameters(), tower.options
                )
        with nullcontext({}) if phase.shares_memory else unshared() as options:
            plan = phase.plan and self._plan(model, phase.plan)
            self.model = DistributedModelParallel(model, plan=plan, optimizer="Adam", **options)
        self.weights = {
            name.split(".")[-2]: weight for name, weight in model.towers.named_parameters()
        }
        unfused = [
            getattr(optim, each.optimizer)(model.towers[name].parameters(), **each.options)
            for name, each in owners.items()
            if not each.fused
        ]
        dense = torch.optim.SGD([model.gain], lr=0.25, momentum=0.5)
        self.serving = Model(job.towers, "cpu")
        self.optimizer = optim.CombinedOptimizer([self.model.fused_optimizer, dense, *unfused])

    def step(self, passes, clip):
        """Accumulate over the passes, any but the last of which may be refused or only evaluate."""
        for each in passes:
            batches = self._batches(each)
            with self.autocast, nullcontext() if each is passes[-1] else self.model.no_sync():
                if each.fault:
                    with self._refused(each):
                        self.model(batches[self.rank])
                    self._admit_before_refusal(batches)
                    continue
                with torch.set_grad_enabled(not each.evaluates):
                    loss, results = self.model(batches[self.rank])
                if not each.evaluates:
                    loss.backward()
            if not each.evaluates:
                self._admit(each.calls, batches)
            self._compare_outputs(each.calls, results, self.oracle.look_up(batches[self.rank]))
            if not each.evaluates:
                self.oracle.backward(batches)
        clipped = {n: w for n, w in self.weights.items() if not table_info(w).fused}
        clipped["gain"] = self.model.module.gain
        fused = {name: each for name, each in self.weights.items() if name not in clipped}
        assert all(each.grad is None for each in fused.values()), "an update is still waiting"
        with self.autocast:
            if clip:
                getattr(optim, f"clip_grad_{clip}_")(clipped.values(), CLIP)
            self.optimizer.step()
            self.optimizer.zero_grad()
        self._step_oracle(clip, clipped)

    def pipeline(self, passes):
        pipeline = TrainPipelineSparseDist(self.model, self.optimizer)
        batches = [self._batches(each) for each in passes]
        own = iter([each[self.rank] for each in batches])
        for each, batch in zip(passes, batches, strict=True):
            with self.autocast, self._refused(each) if each.fault else nullcontext():
                results = pipeline.progress(own)
            if each.fault:
                self._admit_before_refusal(batch)
            else:
                self._admit(each.calls, batch)
                self._compare_outputs(each.calls, results, self.oracle.look_up(batch[self.rank]))
                # An unused output would keep its rows from eviction.
                del results
                self.oracle.backward(batch)
                self._step_oracle(None, ["gain"])
        self.optimizer.zero_grad()

    def search(self, tower, table, seed, sizes, normalize, k):
        ids, rows = self._held_rows(tower, table)
        queries, _ = _queries(seed + self.rank, sizes[self.rank], rows.shape[1])
        lists = [ids[n :: n + 2].tolist() for n in range(len(queries))]
        collection, options = self.model.module.towers[tower], {"normalize": normalize}
        with self.autocast, small_blocks():
            found = top_k(collection, table, queries, k, exclude=jagged(lists), **options)
        padding = next(c.padding_idx for c in self.configs if c.name == table)
        expected = full_sort(ids, rows, queries, k, [[*own, padding] for own in lists], normalize)
        assert_close(found, expected, rtol=0, atol=0)

    def softmax(self, tower, table, seed, sizes, normalize, negatives):
        """The gradients agree to rounding. The oracle then takes ours, so that the updates do.

        In `eval()` a dynamic table admits nothing, and so takes the targets that it holds.
        """
        (ids, rows), plain = self._held_rows(tower, table), self.oracle.towers[tower].weights[table]
        config = next(each for each in self.configs if each.name == table)
        # The gradient of a direction is 1e12 at a row of zeros.
        normalize = normalize and bool((rows.norm(dim=1) > 1e-3).all())
        given = [_queries(seed + rank, size, rows.shape[1], ids) for rank, size in enumerate(sizes)]
        drawn = negatives and uniform_draw(ids, negatives, seed)
        losses = [cross_entropy(ids, rows, *each, drawn, normalize=normalize) for each in given]
        collection = self.model.module.towers[tower].eval()
        weight = dict(collection.named_parameters())[
            f"{next(collection.named_children())[0]}.{table}.weight"
        ]

        def loss():
            options = {"normalize": normalize, "generator": torch.Generator().manual_seed(seed)}
            with self.autocast, small_blocks():
                return softmax_loss(
                    collection, table, *given[self.rank], negatives=negatives, **options
                )

        with self.model.no_sync():
            assert_close(ours := loss(), losses[self.rank], rtol=1e-4, atol=1e-4)
            if plain.requires_grad:
                ours.backward()
        if plain.requires_grad:
            (expected,) = torch.autograd.grad(sum(losses), plain, materialize_grads=True)
            whole = whole_tensor(weight.grad.to_dense(), table_info(weight)) * len(sizes)
            scored = torch.cat([drawn[0], *(each[1] for each in given)]) if drawn else ids
            slots = self._slots(tower, table, ids[torch.isin(ids, scored)])
            slots = slots[
                slots != (-1 if config.padding_idx is None else config.padding_idx)
            ].sort()[0]
            assert_close(
                whole[slots], expected[slots], rtol=1e-4, atol=1e-4 * max(1, expected.abs().max())
            )
            plain.grad = torch.sparse_coo_tensor(slots[None], whole[slots], plain.shape)
            (0 * loss()).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self._step_oracle(None, [])
        collection.train()

    def scale_rates(self, factor):
        for optimizer in (self.optimizer, *self.oracle.optimizers):
            for group in optimizer.param_groups:
                group["lr"] *= factor

    def reshard(self, plan):
        with self.autocast:
            self.model.reshard(self._plan(self.model, plan))
        self.compare(exactly=True)

    def quantize(self, width, batch):
        """The packed rows are those of one process, and the outputs those of the decoded rows."""
        whole = Model(self.towers, "cpu")
        for name, weight in whole.towers.named_parameters():
            weight.data.copy_(self.oracle.weights[name.split(".")[-2]].detach())
        packed = tables(quantize_inference_model(whole, quantization_dtype=width))
        own = self._batches(batch)[self.rank] | {"uses": [False] * len(batch.calls)}
        with self.autocast, torch.no_grad():
            results = quantize_inference_model(self.model, quantization_dtype=width)(own)[1]
            assert_equal(tables(self.model), packed)
        rows = {c.name: decode(packed[c.name], width, c.embedding_dim) for c in self.configs}
        self.oracle = Oracle(self.towers, rows, self.oracle.ids)
        self._compare_outputs(batch.calls, results, self.oracle.look_up(own))

    @contextmanager
    def saving(self, save, path):
        """Save before an event. After it, one process must find the state of before."""
        expected = full_state_dict(self.model)
        with self.autocast:
            future = save(path, self.model, self.optimizer, incremental=True)
        yield
        if future:
            future.result()
        checkpoint.refresh(path, self.serving)
        assert_equal(dict(self.serving.state_dict()), dict(expected))
        barrier()

    def compare(self, before=None, *, exactly=False):
        """Compare rows and state, then give the oracle our rows, so that no rounding builds up."""
        with self.autocast:
            whole = tables(self.model)
        for name, ids in self.oracle.ids.items():
            assert dynamic_rows(self.model, name)[0].tolist() == sorted(ids.held)
        assert_close(self.model.module.gain, self.oracle.gain)
        self.oracle.gain.data.copy_(self.model.module.gain.detach())
        for name, theirs in self.oracle.weights.items():
            ours, expected = whole[name].float(), theirs.detach()
            if exactly:
                assert_equal(ours, expected)
            else:
                # Stochastic rounding picks either neighbour.
                kind = torch.finfo(whole[name].dtype)
                error = rounding([before[name], expected]) + kind.eps * kind.smallest_normal
                assert_close(ours, expected, rtol=1e-5 + kind.eps, atol=error)
                assert_equal(ours[~self._touched[name]], before[name][~self._touched[name]])
            theirs.data.copy_(ours)
            assert_copies_equal(self.weights[name], self.optimizer)
        for tower in self.oracle.owners:
            for name, theirs in tower.weights.items():
                if theirs.requires_grad:
                    self._compare_state(self.weights[name], tower.optimizer.state.get(theirs, {}))

    def _held_rows(self, tower, table):
        """Return the oracle's ids of a table, in the order of their rows, and those rows."""
        weight, held = (
            self.oracle.towers[tower].weights[table],
            self.oracle.towers[tower].ids.get(table),
        )
        ids = sorted(held.held, key=held.slots.get) if held else range(len(weight))
        ids = torch.tensor(list(ids), dtype=torch.int64)
        return ids, weight[self._slots(tower, table, ids)]

    def _slots(self, tower, table, ids):
        held = self.oracle.towers[tower].ids.get(table)
        return ids.new_tensor([held.slots[each] for each in ids.tolist()]) if held else ids

    def _admit(self, calls, batches):
        """The oracle decides which ids are held. It keeps each in the row that the model does."""
        state = full_state_dict(self.model) if self.oracle.ids else {}
        state = {name.split(".", 3)[-1]: value for name, value in state.items()}

        def find_slot(table, value):
            return (
                ((state[f"{table}.ids"] == value) & (state[f"{table}.stamps"] > 0)).nonzero().item()
            )

        for name in calls:
            self.oracle.towers[name].admit([each["features"] for each in batches], find_slot)

    def _admit_before_refusal(self, batches):
        """The calls that came before the refused one were training calls like any other."""
        if self.oracle.ids:
            self._admit(self.model.module.finished, batches)
            # The error's traceback would keep their outputs, and so their rows.
            gc.collect()

    def _compare_state(self, weight, expected):
        piece, state = table_info(weight).placement.piece, self.optimizer.state.get(weight, {})
        for name, value in expected.items():
            if name == "step":
                assert state[name] == int(value)
            elif name != "momentum_buffer":
                own = value[piece.rows.start : piece.rows.stop]
                own = own[:, piece.columns] if own.dim() == 2 else own
                assert_close(state[name][:].clone(), own, rtol=1e-5, atol=rounding([value]))

    def _step_oracle(self, clip, clipped):
        before = {name: each.detach().clone() for name, each in self.oracle.weights.items()}
        self._touched = {name: torch.zeros(len(each), dtype=bool) for name, each in before.items()}
        for name, weight in self.oracle.weights.items():
            if weight.grad is not None:
                self._touched[name][weight.grad.coalesce().indices()[0]] = True
        self.oracle.step(dist.get_world_size(), clip, clipped)
        self.compare(before)

    def _compare_outputs(self, calls, actual, expected):
        for name, ours, theirs in zip(calls, actual, expected, strict=True):
            assert list(ours) == list(theirs)
            if hasattr(self.towers[name].configs[0], "pooling"):
                error = rounding(self.oracle.towers[name].weights.values())
                assert_close(ours, theirs, rtol=1e-5, atol=error)
            else:
                assert_equal(ours, theirs)

    def _plan(self, model, plan):
        (replicas,) = {each.replicas for each in plan.values()}
        ranks = dist.get_world_size() // replicas

        def layout(table):
            name, route, ratio, _ = plan[table.name]
            route, unit = route if table.pooled else "rows", 128 if table.dynamic else 1
            found = layout_for(name, table.rows, table.dim, route, ranks, unit)
            return replace(found, cache_ratio=ratio)

        return plan_for(model, layout, replicas=replicas)

    def _batches(self, each):
        generator, batches = torch.Generator().manual_seed(each.seed), []
        for rank, (size, uses) in enumerate(zip(each.sizes, each.uses, strict=True)):
            features = random_batch(self.configs, size, 4, generator)
            if each.fault and each.fault[0] == rank:
                features = _spoiled(features, each.fault[1], self.towers[each.calls[-1]].configs)
            elif each.samples[rank] is not None:
                features = _shared(features, each.samples[rank] if size else 0, generator)
            shared = {"calls": each.calls, "ranks": len(each.sizes), "seed": each.seed + rank}
            batches.append(shared | {"features": features, "uses": uses})
        return batches

    def _refused(self, each):
        return pytest.raises(InputError, match=f"rank {each.fault[0]}: ")


def _queries(seed, size, dim, ids=()):
    """Return queries, and targets among some ids."""
    generator = torch.Generator().manual_seed(seed)
    queries = torch.randn(size, dim, generator=generator)
    places = torch.randint(max(len(ids), 1), (size,), generator=generator)
    return queries, ids[places] if len(ids) else places


def _shared(features, samples, generator):
    """Return a batch that keeps only some bags of each key, for its samples to choose from."""
    keys, size, parts, indices = features.keys(), features.stride(), {}, []
    for key in keys:
        stride = min(size, 1 + int(torch.randint(size + 1, (), generator=generator)))
        parts[key] = _bags_at(features[key], range(stride))
        indices.append(torch.randint(max(stride, 1), (samples,), generator=generator))
    kept = KeyedJaggedTensor.from_jt_dict(parts)
    return KeyedJaggedTensor(
        *(keys, kept.values(), kept.weights(), kept.lengths()),
        stride_per_key_per_rank=[[stride] for stride in kept.stride_per_key()],
        inverse_indices=(keys, torch.stack(indices)),
    )


def _written_out(features):
    """Return each key's bag for each sample."""
    if (inverse := features.inverse_indices_or_none()) is None:
        return features
    return {key: _bags_at(features[key], row.tolist()) for key, row in zip(*inverse, strict=True)}


def _expanded(results, features, configs):
    """Return each sample's result, from those of the stored bags."""
    if (inverse := features.inverse_indices_or_none()) is None:
        return results
    expanded = {}
    for key, values in results.items():
        feature = key.partition("@")[0]
        indices = inverse[1][inverse[0].index(feature)]
        if not hasattr(configs[0], "pooling"):
            own = features[feature]
            places = JaggedTensor(torch.arange(len(values)), own.weights(), own.lengths())
            indices = _bags_at(places, indices.tolist()).values()
        expanded[key] = values[indices]
    return expanded


def _bags_at(jagged, indices):
    bags = torch.arange(len(jagged.values())).split(jagged.lengths().tolist() or [0])
    entries = torch.cat([bags[0][:0], *(bags[index] for index in indices)])
    lengths = jagged.lengths()[list(indices)]
    return JaggedTensor(jagged.values()[entries], jagged.weights()[entries], lengths)


def _spoiled(features, kind, configs):
    """Return a batch that a collection of these tables must refuse."""
    keys, values, weights = features.keys(), features.values(), features.weights()
    checked = [config for config in configs if not config.hash_ids and not config.dynamic]
    if kind == "id" and checked:
        ids = torch.zeros(len(keys), dtype=torch.int64)
        ids[keys.index(checked[0].feature_names[0])] = checked[0].num_embeddings
        return KeyedJaggedTensor(keys, ids, torch.ones(len(keys)), torch.ones_like(ids))
    if kind == "index":
        inverse = keys, torch.full((len(keys), 1), features.stride())
        return KeyedJaggedTensor(keys, values, weights, features.lengths(), inverse_indices=inverse)
    if kind == "key":
        keys = [key.upper() if key == configs[0].feature_names[0] else key for key in keys]
        return KeyedJaggedTensor(keys, values, weights, features.lengths())
    longer = [torch.cat([each, each.new_zeros(1)]) for each in (values, weights)]
    return KeyedJaggedTensor(keys, *longer, features.lengths())
