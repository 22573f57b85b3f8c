"""`KeyedOptimizerWrapper` is still the factory's optimizer, and its stored forms still load."""

import copy
import gc
import io
import json
import weakref

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.utils._pytree import tree_map_only

from sharding import optim
from sharding.interop.optimizers import replace_parameters
from tests.sharding.optim.test_keyed import job, train
from tests.support.models import assert_equal


def test_by_default_state_dicts_keep_their_stored_keys_and_answer_to_names():
    (model, wrapper), (other, combined) = job(optim, "wrapper"), job(optim, "combined")
    train(model, wrapper), train(other, combined)
    assert isinstance(wrapper, torch.optim.Adam) and wrapper.defaults["lr"] == 1e-3
    saved, both = wrapper.state_dict(), combined.state_dict()
    assert (list(saved["state"]), list(both)) == ([0, 1], ["0", "1"])
    assert saved["state"]["bias"]["exp_avg"] is saved["state"][1]["exp_avg"]
    assert list(both["state"]) == ["weight", "bias", "top.weight", "top.bias"]
    torch.save(both, file := io.BytesIO())
    (fresh := job(optim, "combined")[1]).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_equal(fresh.state_dict()["state"], both["state"])
    assert list(get_optimizer_state_dict(model, wrapper)["state"]) == ["0.weight", "0.bias"]
    with pytest.raises(TypeError, match="cannot take a CombinedOptimizer; give them a list"):
        get_optimizer_state_dict(other, combined)


def test_it_is_the_factorys_own_optimizer():
    made, seen = [], []

    class Scaled(torch.optim.SGD):
        def step(self, times):
            seen.append(times * self.factor)

    params = {"p": torch.ones(1)}
    optimizer = optim.KeyedOptimizerWrapper(params, lambda p: made.append(Scaled(p)) or made[0])
    optimizer.factor = 2
    optimizer.step(times=3)
    assert (optimizer, seen) == (made[0], [6])
    assert isinstance(optimizer, optim.KeyedOptimizer) and isinstance(optimizer.state, dict)
    assert json.loads(json.dumps(optimizer.defaults)) == torch.optim.SGD(params.values()).defaults
    assert type(type(optimizer)(params.values(), **optimizer.defaults)) is Scaled
    combined = optim.CombinedOptimizer([optimizer])
    assert optim.KeyedOptimizerWrapper(params, lambda _: combined) is combined
    assert not combined._step_supports_amp_scaling, "Lightning would refuse to clip"


def test_it_is_freed_with_its_last_reference_and_keeps_no_replaced_parameter():
    old, new = torch.ones(1), torch.ones(1)
    optimizer = optim.KeyedOptimizerWrapper({"p": old}, torch.optim.SGD)
    replace_parameters(optimizer, {old: new})
    assert optimizer.params["p"] is new
    gc.disable()
    try:
        references = weakref.ref(old), weakref.ref(optimizer)
        del old, optimizer
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("form", ["wrapper", "combined"])
def test_a_new_optimizer_loads_the_form_by_name_with_its_groups(form):
    (model, optimizer), (_, new) = job(optim, form), job(optim, form)
    optimizer.save_param_groups(True)
    train(model, optimizer)
    optimizer.param_groups[0]["lr"] = 0.77
    new.init_state()
    new.load_state_dict(saved := copy.deepcopy(optimizer.state_dict()))
    new.save_param_groups(False)
    assert_equal(new.state_dict()["state"], saved["state"])
    assert new.param_groups[0]["lr"] == 0.77


@pytest.mark.parametrize("form", ["wrapper", "combined"])
def test_tree_functions_reach_every_tensor_of_a_state_dict(form):
    train(*(pair := job(optim, form)))
    snapshot = tree_map_only(torch.Tensor, torch.clone, pair[1].state_dict())
    train(*pair)
    assert snapshot.get("0", snapshot)["state"][0]["step"] == 2
