"""The optimizers. Arguments and defaults are those of their namesakes in `torch.optim`.

On a table, repeated ids are summed first and only the rows looked up move. `weight_decay` is added
to those rows' gradients, unless it is decoupled.
"""

from torch.optim.optimizer import ParamsT

from sharding.optim.base import TableOptimizer
from sharding.optim.methods import METHODS, Group, Method


class SGD(TableOptimizer):
    """Stochastic gradient descent. Momentum is for dense parameters only."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        options = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, dict(options, lr=lr, weight_decay=weight_decay, maximize=maximize))

    def _method(self, group: Group) -> Method:
        return METHODS["SGD"]


class Adagrad(TableOptimizer):
    """Adagrad, with one accumulator for each weight."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        options = {"lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value}
        super().__init__(
            params, dict(options, lr=lr, weight_decay=weight_decay, eps=eps, maximize=maximize)
        )

    def _method(self, group: Group) -> Method:
        return METHODS["Adagrad"]


class RowWiseAdagrad(Adagrad):
    """Adagrad with one accumulator for each table row, fed the mean of the row's squared gradient.

    On dense parameters it is plain Adagrad.
    """

    def _method(self, group: Group) -> Method:
        return METHODS["RowWiseAdagrad"]


class Adam(TableOptimizer):
    """Adam on dense parameters and `torch.optim.SparseAdam` on tables. `amsgrad` is dense only."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        options = {"betas": betas, "eps": eps, "amsgrad": amsgrad}
        super().__init__(params, dict(options, lr=lr, weight_decay=weight_decay, maximize=maximize))

    def _method(self, group: Group) -> Method:
        return METHODS["Adam"]


class PartialRowWiseAdam(TableOptimizer):
    """FBGEMM's Adam with one second moment for each table row, fed the row's mean square.

    On dense parameters it is `torch.optim.Adam` with the same options. `amsgrad` is dense only.

    Args:
        decoupled_weight_decay: Decay as AdamW does. That is FBGEMM's rule, and so the default.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = True,
    ) -> None:
        decay = {"weight_decay": weight_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(
            params, dict(decay, lr=lr, betas=betas, eps=eps, amsgrad=amsgrad, maximize=maximize)
        )

    def _method(self, group: Group) -> Method:
        return METHODS["PartialRowWiseAdam"]
