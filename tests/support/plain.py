"""The oracle: one process, plain PyTorch, minimising the mean of the ranks' losses.

It shares no code with the library but the configs' fields, the batch's accessors and the ids' hash.
"""

import math
from collections import Counter

import torch
import torch.nn.functional as F

from sharding.kernels.hashing import hash_rows


class RowWiseAdagrad(torch.optim.Optimizer):
    def __init__(
        self, params, lr, eps=1e-10, lr_decay=0, initial_accumulator_value=0, maximize=False
    ):
        self.eps, self.lr_decay, self.start = eps, lr_decay, float(initial_accumulator_value)
        super().__init__(params, {"lr": lr, "maximize": maximize})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in (each for each in group["params"] if each.grad is not None):
            state, gradient = self.state[weight], weight.grad.coalesce()
            rows, values = gradient.indices()[0], gradient.values() * (-1) ** group["maximize"]
            sums = state.setdefault("sum", torch.full((len(weight),), self.start))
            state["step"] = state.get("step", 0) + 1
            sums[rows] += values.square().mean(dim=1)
            rate = group["lr"] / (1 + (state["step"] - 1) * self.lr_decay)
            weight[rows] -= rate * values / (sums[rows, None].sqrt() + self.eps)


class PartialRowWiseAdam(torch.optim.Optimizer):
    """FBGEMM's rule, which its CPU build lacks. `PlainTables` applies the decay."""

    def __init__(self, params, lr, betas=(0.9, 0.999), eps=1e-8, maximize=False):
        self.betas, self.eps = betas, eps
        super().__init__(params, {"lr": lr, "maximize": maximize})

    @torch.no_grad()
    def step(self):
        (group,), (beta1, beta2) = self.param_groups, self.betas
        for weight in (each for each in group["params"] if each.grad is not None):
            state, gradient = self.state[weight], weight.grad.coalesce()
            rows, values = gradient.indices()[0], gradient.values() * (-1) ** group["maximize"]
            first = state.setdefault("exp_avg", torch.zeros_like(weight))
            second = state.setdefault("exp_avg_sq", torch.zeros(len(weight)))
            step = state["step"] = state.get("step", 0) + 1
            first[rows] = beta1 * first[rows] + (1 - beta1) * values
            second[rows] = beta2 * second[rows] + (1 - beta2) * values.square().mean(dim=1)
            root = (second[rows, None] / (1 - beta2**step)).sqrt()
            weight[rows] -= group["lr"] * first[rows] / (1 - beta1**step) / (root + self.eps)


OPTIMIZERS = {
    "SGD": torch.optim.SGD,
    "Adagrad": torch.optim.Adagrad,
    "RowWiseAdagrad": RowWiseAdagrad,
    "Adam": torch.optim.SparseAdam,
    "PartialRowWiseAdam": PartialRowWiseAdam,
}


class PlainTables:
    def __init__(self, configs, values, weighted=False, optimizer="SGD", weight_decay=0, **options):
        self.configs, self.weighted = configs, weighted
        usual = "DECOUPLE" if optimizer == "PartialRowWiseAdam" else "L2"
        mode, bound = options.pop("weight_decay_mode", usual), options.pop("max_gradient", 1.0)
        self.max_gradient = bound if options.pop("gradient_clipping", False) else math.inf
        self.weight_decay = weight_decay * (mode == "L2")
        self.decoupled_decay = weight_decay * (mode == "DECOUPLE")
        self.weights = {
            c.name: values[c.name].detach().float().clone().requires_grad_() for c in configs
        }
        self.ids, self.owner = {}, self
        self.start = options.get("initial_accumulator_value", 0)
        self.optimizer = OPTIMIZERS[optimizer](list(self.weights.values()), **{"lr": 1} | options)

    def __call__(self, batch, loss_scale=1):
        """`loss_scale` is for a loss that is so many times the job's own."""
        readers = Counter(name for config in self.configs for name in config.feature_names)
        results = {}
        for config in self.configs:
            for name in config.feature_names:
                key = name if readers[name] == 1 else f"{name}@{config.name}"
                results[key] = self._look_up(config, batch[name])
                if (
                    math.isfinite(bound := self.max_gradient * loss_scale)
                    and results[key].requires_grad
                ):
                    results[key].register_hook(lambda each, bound=bound: each.clamp(-bound, bound))
        return results

    def admit(self, batches, find_slot=None):
        """Give the dynamic tables all ranks' batches of a training call."""
        for config in (c for c in self.configs if c.dynamic and self.weights[c.name].requires_grad):
            weight, ids = self.weights[config.name], self.ids[config.name]
            seen = [
                v for b in batches for f in config.feature_names for v in b[f].values().tolist()
            ]
            admitted = ids.admit(seen)
            free = set(range(len(weight))).difference(ids.slots.values())
            for value in admitted:
                slot = ids.slots[value] = find_slot(config.name, value) if find_slot else free.pop()
                weight.data[slot] = ids.first_row(value)
                for name, state in self.owner.optimizer.state.get(weight, {}).items():
                    if name != "step" and state is not None:
                        state[slot] = self.owner.start * (name == "sum")

    def step(self):
        for name, weight in self.weights.items():
            if weight.grad is not None:
                if name in self.ids:
                    self.ids[name].end_step()
                weight.grad = weight.grad.coalesce()
                sign = (-1) ** self.optimizer.param_groups[0]["maximize"]
                decay = sign * self.weight_decay * weight.detach()[weight.grad.indices()[0]]
                weight.grad.values().add_(decay)
                share = self.optimizer.param_groups[0]["lr"] * self.decoupled_decay
                weight.data[weight.grad.indices()[0]] *= 1 - share
        with torch.sparse.check_sparse_tensor_invariants():
            self.optimizer.step()
        self.optimizer.zero_grad()

    def _look_up(self, config, jagged):
        weight, ids, padding = self.weights[config.name], jagged.values().long(), config.padding_idx
        if config.dynamic:
            return self._look_up_dynamic(config, jagged)
        if config.hash_ids:
            ids = hash_rows(ids, len(weight))
        if not hasattr(config, "pooling"):
            return F.embedding(ids, weight, padding, sparse=True)
        if not len(ids):
            return F.embedding(ids, weight, sparse=True).sum(0).expand(len(jagged.lengths()), -1)
        return F.embedding_bag(
            ids,
            weight,
            jagged.offsets()[:-1].long(),
            mode=config.pooling.name.lower(),
            sparse=True,
            per_sample_weights=jagged.weights() if self.weighted else None,
            padding_idx=padding,
        )

    def _look_up_dynamic(self, config, jagged):
        known, lengths = self.ids[config.name].slots, jagged.lengths().long()
        slots = torch.tensor([known.get(each, -1) for each in jagged.values().tolist()]).long()
        held = F.embedding(slots[slots >= 0], self.weights[config.name], sparse=True)
        rows = held.new_zeros(len(slots), held.shape[1]).index_put((slots >= 0,), held)
        if not hasattr(config, "pooling"):
            return rows
        rows = rows * jagged.weights()[:, None] if self.weighted else rows
        sums = rows.new_zeros(len(lengths), rows.shape[1])
        sums = sums.index_add(0, torch.repeat_interleave(lengths), rows)
        return sums / lengths.clamp(min=1)[:, None] if config.pooling.name == "MEAN" else sums
