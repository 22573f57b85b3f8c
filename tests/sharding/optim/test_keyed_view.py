"""TorchRec's wrappers of optimizers, around the fused optimizer or its `keyed`."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from sharding.optim import Adam
from tests.sharding.stages.test_accumulation import Optional
from tests.support.models import T, assert_equal, assert_near, tables, trainer
from tests.support.peer import needs_torchrec
from tests.support.ranks import on_ranks

pytestmark = needs_torchrec
FORMS = ["warmup", "named", "unnamed", "named warmup"]


def wrapped(form, is_keyed, layout="row_wise", **options):
    from torchrec.optim import keyed, warmup

    model, fused = trainer(Optional(), [layout], Adam, True, lr=0.5, **options)
    optimizer = fused.keyed if is_keyed else fused
    if "warmup" in form:
        stages = [warmup.WarmupStage(max_iters=4, value=0)]
        optimizer = warmup.WarmupOptimizer(optimizer, stages, lr=1)
    if "named" in form:
        dense = keyed.KeyedOptimizerWrapper({"bias": model.module.bias}, torch.optim.SGD)
        first = optimizer if form == "unnamed" else ("tables", optimizer)
        optimizer = keyed.CombinedOptimizer([first, dense])
    return model, optimizer


def train(model, optimizer, *rows):
    for row in rows:
        optimizer.zero_grad()
        model([row]).backward()
        optimizer.step()


@on_ranks(2)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("is_keyed", [False, True])
def test_a_job_resumes_through_dcp_under_another_plan(rank, form, is_keyed, tmp_path):
    model, optimizer = wrapped(form, is_keyed)
    train(model, optimizer, 0, 7)
    dcp.save({"m": model.state_dict(), "o": optimizer.state_dict()}, checkpoint_id=tmp_path)
    train(model, optimizer, 7, 0)

    resumed, other = wrapped(form, is_keyed, "column_wise")
    other.init_state()
    dcp.load(state := {"m": resumed.state_dict(), "o": other.state_dict()}, checkpoint_id=tmp_path)
    other.load_state_dict(state["o"])
    train(resumed, other, 7, 0)
    assert_equal(tables(resumed), tables(model))
    assert [each["step"] for each in resumed.fused_optimizer.state.values()] == [4]


def test_warmup_sets_the_rate_of_the_tables():
    model, optimizer = wrapped("warmup", False)
    train(model, optimizer, 3, 3)
    assert_near(tables(model)["T"][3], T[3] - 0.25)


def test_init_state_touches_no_row():
    model, optimizer = wrapped("named", False, weight_decay=0.5)
    optimizer.init_state()
    train(model, optimizer, 3)
    assert (tables(model)["T"] != T).any(1).nonzero().tolist() == [[3]]


def test_the_state_of_other_tables_or_wrappers_is_refused():
    model, optimizer = wrapped("warmup", True)
    train(model, optimizer, 3)
    state, (other, _) = optimizer.state_dict(), wrapped("named", True)
    for given, name in [(state, "__warmup"), ({"state": {}}, "sparse.embedding_bags.T.weight")]:
        with pytest.raises(ValueError, match=f"this optimizer has (no state for )?'{name}'"):
            other.fused_optimizer.keyed.load_state_dict(given)


@pytest.mark.parametrize("form", ["alone", *FORMS])
@pytest.mark.parametrize("is_keyed", [False, True])
def test_clipping_that_would_leave_the_tables_out_is_refused(form, is_keyed):
    from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer

    model, optimizer = wrapped(form, is_keyed)
    train(model, GradientClippingOptimizer(optimizer), 3)
    with pytest.raises(ValueError, match=r"T.weight' is updated in backward, before Gradient"):
        clipping = GradientClippingOptimizer(optimizer, GradientClipping.NORM)
        # A warmup has copied all that the wrapper reads, so the fused optimizer is not asked yet.
        assert "warmup" in form
        clipping.step()
