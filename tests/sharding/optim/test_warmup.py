import pytest
import torch

from sharding import checkpoint, optim
from tests.support.peer import needs_torchrec


def rates(library, stages, steps=30):
    inner = library.KeyedOptimizerWrapper({"p": torch.ones(1)}, torch.optim.SGD)
    optimizer, seen = library.WarmupOptimizer(inner, stages, lr=2), []
    for _ in range(steps):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
    return seen


@needs_torchrec
@pytest.mark.parametrize("policy", optim.WarmupPolicy)
@pytest.mark.parametrize("decay_iters", [-1, 25])
def test_every_policy_gives_torchrecs_rates(policy, decay_iters):
    import torchrec

    if policy.name not in torchrec.optim.WarmupPolicy.__members__:
        pytest.skip("TorchRec 1.6 lacks this policy")

    def stages(library):
        second = library.WarmupPolicy[policy.name], 20, 0.7, 0.5, decay_iters, 6
        second += (4, 0.2) if policy.name == "INTERPOLATE" else ()
        return [library.WarmupStage(max_iters=4, value=0.1), library.WarmupStage(*second)]

    expected = rates(torchrec.optim, stages(torchrec.optim))
    assert rates(optim, stages(optim)) == pytest.approx(expected, rel=1e-12)
    assert rates(optim, stages(torchrec.optim)) == rates(optim, stages(optim))


def test_an_inverse_root_may_come_first_and_a_polynomial_stays_at_zero():
    assert rates(optim, [optim.WarmupStage(optim.WarmupPolicy.INVSQRT, 9)], 5)[::4] == [2, 1]
    stage = optim.WarmupStage(optim.WarmupPolicy.POLY, 9, 0.5, decay_iters=2)
    assert rates(optim, [stage], 4)[2:] == [0, 0]


def test_stages_that_cannot_be_run_are_named():
    with pytest.raises(ValueError, match=r"must grow from 1; got \[5, 5\]"):
        rates(optim, [optim.WarmupStage(max_iters=5)] * 2)
    with pytest.raises(ValueError, match="stage 0 interpolates, so it needs an end_value"):
        rates(optim, [optim.WarmupStage(optim.WarmupPolicy.INTERPOLATE, 5)])


def test_checkpoints_keep_each_warmups_count_and_leave_none_in_the_groups(tmp_path):
    def build():
        model, stages = torch.nn.Linear(1, 1), [optim.WarmupStage(max_iters=4, value=0)]
        inner = torch.optim.Adam(model.parameters())
        rate = optim.WarmupOptimizer(inner, stages, 1)
        return model, inner, optim.WarmupOptimizer(rate, stages, 2, "eps", "eps warmup")

    model, inner, nested = build()
    start = nested.state_dict()
    checkpoint.save(tmp_path / "plain", model, torch.optim.Adam(model.parameters()))
    nested.step(), nested.step()
    checkpoint.save(tmp_path / "nested", model, nested)
    for folder, expected in ("nested", (0.75, 1.5)), ("plain", (0.25, 0.5)):
        checkpoint.load(tmp_path / folder, (built := build())[0], built[2])
        assert built[1].param_groups[0]["lr"] == expected[0] - 0.25
        built[2].step()
        assert (built[1].param_groups[0]["lr"], built[1].param_groups[0]["eps"]) == expected
    checkpoint.load(tmp_path / "nested", model, inner)
    assert inner.param_groups[0].keys() == built[1].param_groups[0].keys()
    (single := optim.WarmupOptimizer(inner, [optim.WarmupStage(max_iters=4, value=0)])).step()
    single.load_state_dict(start)
    assert inner.param_groups[0]["lr"] == 0
