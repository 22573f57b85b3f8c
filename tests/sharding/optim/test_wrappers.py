"""`GradientClippingOptimizer`, and loss scaling through every wrapper."""

import pytest
import torch
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from sharding import optim
from sharding.optim import GradientClipping, GradientClippingOptimizer
from tests.sharding.stages.test_accumulation import Optional
from tests.support.models import T, assert_equal, assert_near, tables, trainer
from tests.support.ranks import on_ranks


@on_ranks(2)
@pytest.mark.parametrize("layout", ["row_wise", "column_wise", "data_parallel"])
@pytest.mark.parametrize("clipping", GradientClipping)
def test_clipping_is_that_of_the_unsharded_model(rank, layout, clipping):
    model, inner = trainer(Optional(), [layout], optim.SGD, False, lr=1)
    optimizer = GradientClippingOptimizer(inner, clipping, 1.5, track_grad_norm=True)
    model([0, 0, 7]).backward()
    optimizer.step()

    table, bias = T.clone().requires_grad_(), torch.zeros((), requires_grad=True)
    (table[[0, 0, 7]].sum() + bias).backward()
    norm = torch.nn.utils.get_total_norm([table.grad, bias.grad])
    if clipping is not GradientClipping.NONE:
        getattr(torch.nn.utils, f"clip_grad_{clipping.value}_")([table, bias], 1.5)
    assert_near(optimizer.last_total_grad_norm, norm)
    assert_near(tables(model)["T"], T - table.grad)
    assert_near(model.module.bias.detach(), -bias.grad)


def test_clipping_fused_tables_is_refused_when_the_optimizer_is_built():
    _, fused = trainer(Optional(), ["row_wise"], optim.SGD, True)
    with pytest.raises(ValueError, match="'T' is updated in backward"):
        GradientClippingOptimizer(optim.WarmupOptimizer(fused, []), GradientClipping.VALUE)


WRAPPERS = {
    "combined": lambda inner: optim.CombinedOptimizer([inner]),
    "keyed": lambda inner: optim.KeyedOptimizerWrapper({}, lambda _: inner),
    "clipping": lambda inner: GradientClippingOptimizer(inner, GradientClipping.VALUE, 2),
    "warmup": lambda inner: optim.WarmupOptimizer(optim.CombinedOptimizer([inner]), [], lr=1),
}


@on_ranks(2)
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_unscales_once_and_never_for_fused_tables(rank, name):
    def scaled_step(scaler, is_fused):
        model, inner = trainer(Optional(), ["row_wise"], optim.SGD, is_fused, lr=1)
        optimizer = WRAPPERS[name](inner)
        scaler.scale(model([0, 7])).backward()
        if isinstance(scaler, ShardedGradScaler):
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        return tables(model)["T"][[0, 7]]

    for scaler in (torch.amp.GradScaler("cpu"), ShardedGradScaler("cpu")):
        assert_equal(scaled_step(scaler, False), [[0, 9], [7, 79]])
    with pytest.raises((RuntimeError, ValueError), match="'T' is updated in backward"):
        scaled_step(torch.amp.GradScaler("cpu"), True)
