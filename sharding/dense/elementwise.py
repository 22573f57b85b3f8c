"""Telling whether an optimizer can step a piece of a parameter without the rest."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_SHAPE = (4, 6)


def require_elementwise(optimizer: Optimizer) -> None:
    """Raise unless stepping a small matrix and stepping its halves give the same values."""
    name, generator = type(optimizer).__name__, torch.Generator().manual_seed(0)
    refusal = f"{name} is not element-wise, so its state cannot be split; leave it unsharded"
    values = torch.randn(3, *_SHAPE, generator=generator, device="cpu").cumsum(1)
    for group in optimizer.param_groups:
        try:
            whole = _stepped(optimizer, group, values)
            halves = [_stepped(optimizer, group, half) for half in values.chunk(2, dim=1)]
        except Exception as error:
            raise ValueError(f"{refusal}. A trial step failed: {error}") from error
        if not torch.allclose(whole, torch.cat(halves), rtol=1e-5, atol=1e-6):
            raise ValueError(refusal)


def _stepped(optimizer: Optimizer, group: dict[str, Any], values: Tensor) -> Tensor:
    """Return `values[0]` after a step of a copy of the optimizer with each further row."""
    trial, param = copy.copy(optimizer), values[0].clone().requires_grad_()
    vars(trial).update({n: v for n, v in vars(optimizer).items() if n not in vars(trial)})
    options = copy.deepcopy({n: v for n, v in group.items() if n not in ("params", "param_names")})
    # A warm-up may have left the learning rate at zero, where every optimizer would pass.
    changes = {"lr": 0.1, "capturable": False, "fused": False}
    trial.param_groups = [
        options | {n: changes[n] for n in changes.keys() & options} | {"params": [param]}
    ]
    trial.state = defaultdict(dict)
    if isinstance(trial, torch.optim.Adagrad):
        # The one optimizer of torch's that makes its state when it is built.
        trial.state[param] = {"step": torch.tensor(0.0), "sum": torch.zeros_like(param)}
    for gradient in values[1:]:
        param.grad = gradient.clone()
        type(trial).step(trial)
    return param.detach()
