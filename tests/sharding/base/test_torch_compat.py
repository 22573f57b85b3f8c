"""These fail when PyTorch changes a private hook that the library uses."""

import io
import pickle
import re
import sys
import threading
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._checkpointable import _Checkpointable
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

from sharding import JaggedTensor
from sharding.base import torch_compat as hooks
from sharding.tables.piece_tensor import BoxedTensor
from tests.support.models import ROOT
from tests.support.ranks import on_ranks


@pytest.mark.parametrize("retains", [False, True])
def test_a_backward_pass_has_a_number_a_mode_and_an_end(retains):
    leaf, seen = torch.ones(1, requires_grad=True), []

    def note(_):
        seen.append((hooks.backward_id() is not None, hooks.backward_retains_graph()))
        hooks.after_backward(lambda: seen.append(leaf.grad.item()))

    doubled = 2 * leaf
    doubled.register_hook(note)
    doubled.backward(retain_graph=retains)
    assert seen == [(True, retains), 2]
    assert hooks.backward_id() is None


def test_activation_checkpointing_is_told_from_other_saved_tensor_hooks():
    seen = []

    def note(value):
        seen.append(hooks.under_activation_checkpoint())
        return value.square()

    checkpoint(note, torch.ones(1, requires_grad=True), use_reentrant=False)
    with torch.autograd.graph.save_on_cpu():
        note(torch.ones(1))
    assert seen == [True, False]


def test_writing_in_place_raises_the_version():
    value = torch.ones(1)
    assert hooks.version_of(value) < hooks.version_of(value.add_(1))


@on_ranks(2)
def test_ddp_leaves_hidden_parameters_alone(rank):
    layer = nn.Linear(1, 1)
    nn.init.constant_(layer.weight, rank)
    hooks.new_ddp(nn.Sequential(layer), ["0.weight"])(torch.tensor([rank + 1.0])).backward()
    assert (layer.weight, layer.weight.grad) == (rank, rank + 1)


@on_ranks(2)
def test_a_group_tells_its_timeout(rank):
    group = dist.new_group(timeout=timedelta(seconds=91))
    assert hooks.timeout_of(group, torch.device("cpu")) == timedelta(seconds=91)


def test_a_pass_tells_which_leaves_it_fills_and_a_leaf_lists_its_hooks():
    named, other, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []

    def note(_):
        seen.append(
            [
                hooks.backward_reaches(torch.autograd.graph.get_gradient_edge(leaf))
                for leaf in (named, other)
            ]
        )

    named.register_hook(note)
    other.register_post_accumulate_grad_hook(after := lambda _: None)
    (named * other).backward()
    (named * other).backward(inputs=[named])
    assert seen == [[True, True], [True, False]]
    assert (hooks.gradient_hooks(named), hooks.gradient_hooks(other)) == ([note], [after])
    assert hooks.count_gradient_hooks([named, other]) == [1, 1]


def test_a_container_is_rebuilt_with_all_its_attributes():
    jagged = JaggedTensor(torch.ones(2), lengths=torch.tensor([2]))
    jagged.note, jagged.extra = "kept", torch.ones(1)
    doubled = hooks.map_tensors(lambda each: 2 * each, jagged)
    assert (doubled.values().tolist(), doubled.note, doubled.extra) == ([2, 2], "kept", 2)


def test_a_recorded_check_raises_its_message():
    hooks.record_check(torch.tensor(True), "fine")
    with pytest.raises(RuntimeError, match="not fine"):
        hooks.record_check(torch.tensor(False), "not fine")


def test_a_compiled_module_gives_up_its_own_and_a_nest_its_tensors():
    layer = nn.Linear(1, 1)
    assert hooks.uncompiled(torch.compile(layer)) is hooks.uncompiled(layer) is layer
    assert hooks.map_tensors(len, ([torch.ones(2)], {"a": 1})) == ([2], {"a": 1})


@on_ranks(2)
def test_a_dtensor_tells_its_box_and_dcp_asks_ours_for_theirs(rank):
    spread = distribute_tensor(torch.ones(3, 2), init_device_mesh("cpu", (2,)), [Shard(0)])
    assert hooks.dtensor_boxes(spread) == [([range(2), range(2, 3)][rank], range(2))]
    assert issubclass(BoxedTensor, _Checkpointable)


@on_ranks(2)
def test_ddp_lets_go_of_a_model_and_a_mesh_becomes_one_axis(rank):
    model = nn.Linear(1, 1)
    wrapper = nn.parallel.DistributedDataParallel(model)
    loss = wrapper(torch.tensor([float(rank)])).sum()
    hooks.detach_ddp(wrapper)
    loss.backward()
    assert model.weight.grad.item() == rank
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("a", "b"))
    assert hooks.flattened_mesh(mesh).mesh.tolist() == [0, 1]


def test_a_marked_tensor_is_compiled_once_for_every_length():
    graphs = []
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph)
    for length in (3, 1, 0, 5):
        hooks.mark_any_length(values := torch.ones(length))
        assert double(values).tolist() == [2] * length
    assert len(graphs) == 1


def test_a_nest_is_taken_apart_down_to_the_given_leaves_and_built_again():
    jagged = JaggedTensor(torch.ones(1), lengths=torch.ones(1))
    leaves, rebuild = hooks.flatten_nest({"a": (1, jagged)}, lambda each: each is jagged)
    assert leaves == [1, jagged]
    assert rebuild([2, 3]) == {"a": (2, 3)}


def test_a_range_shows_in_the_profiler():
    with torch.profiler.profile() as profile, hooks.profiled("mine"):
        torch.ones(1)
    assert "mine" in [event.key for event in profile.key_averages()]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux builds are known to use OpenMP")
def test_torch_has_loaded_an_openmp_runtime():
    seen = set()
    hooks.openmp_runner()(lambda: seen.add(threading.get_native_id()), 2)
    assert len(seen) == 2


@pytest.mark.parametrize("name", ["add_param_group", "zero_grad"])
def test_an_optimizers_method_can_be_taken_from_its_compiler_guard(name):
    method = getattr(torch.optim.Optimizer, name)
    with mock.patch.dict(sys.modules, {"torch._dynamo": mock.Mock()}):
        assert hooks.without_dynamo_import(method) is method
        del sys.modules["torch._dynamo"]
        assert (
            hooks.without_dynamo_import(method).__code__.co_name == name != method.__code__.co_name
        )


def test_a_step_hook_is_installed_once_and_sees_optimizers_that_are_older():
    optimizer, hook = torch.optim.SGD(nn.Linear(1, 1).parameters()), mock.Mock(return_value=None)
    with mock.patch.dict(sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks):
        for _ in range(2):
            hooks.before_every_optimizer_step(hook)
        optimizer.step()
    assert [call.args[0] for call in hook.mock_calls] == [optimizer]


def test_the_last_reference_is_told_from_one_of_two():
    holder = SimpleNamespace(batches=(batches := zip()))
    assert not hooks.is_sole_reference(holder, "batches")
    del batches
    assert hooks.is_sole_reference(holder, "batches")


def test_torch_save_is_told_from_pickle():
    seen = []

    class Probe:
        def __reduce__(self):
            seen.append(hooks.is_in_torch_save())
            return int, ()

    torch.save({"probe": Probe()}, io.BytesIO())
    pickle.dumps(Probe())
    assert seen == [True, False]


def test_get_state_dict_is_told_from_a_direct_call():
    model, seen = nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.register_state_dict_pre_hook(lambda _: seen.append(hooks.is_in_get_state_dict()))
    get_optimizer_state_dict(model, optimizer)
    optimizer.state_dict()
    assert seen == [True, False]


@on_ranks(2)
def test_the_users_ddp_is_told_from_ours(rank):
    seen = set()

    class Probe(nn.Linear):
        def named_modules(self, *args, **kwargs):
            seen.add(hooks.ignored_by_wrapping_ddp("bias", self.bias) == (set(), "bias"))
            return super().named_modules(*args, **kwargs)

    hooks.new_ddp(nn.Sequential(Probe(1, 1)), [])
    assert seen == {False}
    nn.parallel.DistributedDataParallel(nn.Sequential(Probe(1, 1)))
    assert True in seen


def test_autocast_can_be_suspended():
    ones = torch.ones(2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        with hooks.without_autocast():
            assert (ones @ ones).dtype == torch.float32
        assert (ones @ ones).dtype == torch.bfloat16


@on_ranks(2)
def test_a_named_group_leaves_the_count_of_groups_alone(rank):
    before = dist.get_pg_count()
    with hooks.naming_groups("named"):
        group = dist.new_group([0, 1], use_local_synchronization=True)
    assert (group.group_name, dist.get_pg_count()) == ("named", before)
    dist.barrier()
    dist.destroy_process_group(group)


def test_no_other_module_names_a_private_part_of_torch():
    private = re.compile(
        r"\b(torch|dist|nn|Tensor)(\.\w+)*\._[a-zA-Z]|from torch\S* import \(?\s*_"
    )
    files = [
        file for name in ("planner", "sharding", "quant") for file in (ROOT / name).rglob("*.py")
    ]
    found = [file.name for file in files if private.search(file.read_text(encoding="utf-8"))]
    assert found == ["torch_compat.py"]
