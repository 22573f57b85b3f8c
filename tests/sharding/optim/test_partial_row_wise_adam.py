"""The optimizer whose two tensors of state have different shapes."""

import copy
import itertools
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

from planner import DataType, EmbeddingShardingPlanner, Topology
from planner.spec.tables import needs_row_norms, state_row_bytes, state_tensors
from sharding import (
    DistributedModelParallel,
    EmbeddingBagCollectionSharder,
    EmbeddingBagConfig,
    checkpoint,
    optim,
)
from sharding.optim.methods import METHODS
from sharding.optim.tables import state_shapes
from tests.sharding.test_parity import configs_for
from tests.support.jobs import Job, Recipe
from tests.support.launches import interpreted
from tests.support.models import (
    T,
    assert_equal,
    assert_near,
    batch,
    cached,
    collection,
    kernels,
    plan_for,
    tables,
    total,
    trainer,
)
from tests.support.options import crossed
from tests.support.parity import Scenario, check_parity
from tests.support.peer import dlrm, needs_torchrec
from tests.support.ranks import on_ranks

NAME = "PartialRowWiseAdam"
# An eps near the gradients' size shows on which side of the bias correction it is added.
OPTIONS = {"lr": 0.25, "betas": (0.5, 0.75), "eps": 8.0, "weight_decay": 0.125}


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_two_steps_are_those_worked_out_from_fbgemms_formula(backend):
    table = nn.Embedding.from_pretrained(T.clone(), freeze=False, sparse=True)
    optimizer = optim.PartialRowWiseAdam(table.parameters(), 1, (0.5, 0.75), 3, 0.5)
    with kernels(backend):
        for row in (0, 1):
            table(torch.tensor(row)).backward(torch.tensor([1.0, 7]))
            optimizer.step()
            optimizer.zero_grad()
    # The mean square is 25. Row 1's first update is the table's second step.
    second = torch.tensor([0.5, 3.5]) / 0.75 / ((6.25 / (1 - 0.75**2)) ** 0.5 + 3)
    assert_near(table.weight[0].detach(), [0.5 - 1 / 8, 5 - 7 / 8])
    assert_near(table.weight[1].detach(), T[1] / 2 - second)
    assert_equal(table.weight[2:].detach(), T[2:])
    assert_equal(optimizer.state[table.weight]["exp_avg_sq"], [6.25] * 2 + [0] * 6)


@on_ranks(2)
@pytest.mark.parametrize(
    ("backend", "mode"),
    [
        *itertools.product(["auto", "torch"], [None, "L2"]),
        pytest.param("triton", "L2", marks=[interpreted, pytest.mark.slow]),
    ],
)
def test_column_shards_caches_and_accumulation_match_plain_pytorch(rank, backend, mode):
    layouts = {"a": "interleaved", "b": cached("column_wise", 0.3), "c": "data_parallel"}
    layouts["d"] = cached("row_wise", 0.1)
    options = OPTIONS | ({"weight_decay_mode": mode, "maximize": True} if mode else {})
    scenario = Scenario(configs_for("sum"), layouts, "bags", False, NAME, options, True, backend)
    scenario.configs[0].padding_idx = 1
    scenario.sizes = [[(5, 3)], [(2, 0), (1, 4)] if mode else [(2, 4)]]
    scenario.accumulates = True
    check_parity(scenario)


@interpreted
@pytest.mark.slow
def test_rows_wider_than_a_tile_match_plain_pytorch():
    configs = [EmbeddingBagConfig(5, 300, "a", feature_names=["a"])]
    scenario = Scenario(configs, "table_wise", "rows", False, NAME, OPTIONS, True, "triton")
    scenario.sizes = [[(4,)]] * 2
    check_parity(scenario)


@interpreted
@pytest.mark.slow
def test_steps_counted_on_the_device_scale_eps_as_the_hosts_do():
    found = []
    for defers in (False, True):
        source = collection(T=T)
        optim.apply_optimizer_in_backward(optim.PartialRowWiseAdam, source.parameters(), OPTIONS)
        with kernels("triton"):
            model = DistributedModelParallel(source, deferred_errors=defers)
            for step in range(3):
                total(model(batch(T=[[0, step], [7]]))).backward()
        found.append(tables(model))
    assert_equal(*found)


@on_ranks(2)
@pytest.mark.parametrize("data_type", [DataType.FP16, DataType.BF16])
def test_a_16_bit_table_gets_the_same_bits_under_every_plan(rank, data_type):
    found = []
    for layout in ("table_wise", "column_wise", cached("row_wise", 0.3)):
        torch.manual_seed(0)
        source = collection(T=T / 7, config={"data_type": data_type})
        model, _ = trainer(source, [layout], optim.PartialRowWiseAdam, True, **OPTIONS)
        for step in range(3):
            model(batch(T=[[rank, step, 7]]))["T"].backward(torch.tensor([[2.0, 14]]))
        found.append(tables(model)["T"])
    assert (found[0][7] != (T / 7)[7].to(found[0].dtype)).all()
    assert_equal(found[0], found[1])
    assert_equal(found[0], found[2])


@on_ranks(2)
@crossed(together=1, way=("checkpoint", "dcp", "reshard"), fused=(True, False))
def test_both_moments_move_to_another_plan(rank, way, fused, tmp_path):
    recipe = Recipe(optimizer=NAME, fused=fused)
    first = Job("column_wise", recipe).train(0, 1)
    expected, second = first.snapshot(), Job("row_wise", recipe, seed=1)
    if way == "reshard":
        first.model.reshard(plan_for(first.model, "row_wise"))
        second = first
    elif way == "checkpoint":
        checkpoint.save(tmp_path / "run", first.model, first.optimizers)
        checkpoint.load(tmp_path / "run", second.model, second.optimizers)
    else:
        saved, loaded = (
            {str(n): each.state_dict() for n, each in enumerate([job.model, *job.optimizers])}
            for job in (first, second)
        )
        dcp.save(saved, checkpoint_id=tmp_path)
        dcp.load(loaded, checkpoint_id=tmp_path)
        for each, state in zip([second.model, *second.optimizers], loaded.values(), strict=True):
            each.load_state_dict(state)
    assert expected["ebc.embedding_bags.T.weight:exp_avg"].shape == (11, 6)
    assert expected["ebc.embedding_bags.T.weight:exp_avg_sq"].shape == (11,)
    # DCP takes the buffers of any one rank.
    found = {name: each for name, each in second.snapshot().items() if "running" not in name}
    assert_equal(found, {name: expected[name] for name in found})
    assert "ec.embeddings.U.weight:exp_avg_sq" in found
    assert second.train(2).snapshot()["ebc.embedding_bags.T.weight:step"] == 3


def test_the_state_of_one_adam_does_not_load_into_the_other():
    module = collection(T=T)
    kinds = optim.Adam, optim.PartialRowWiseAdam
    for saving, loading in (kinds, kinds[::-1]):
        saved = copy.deepcopy(saving(module.parameters()).state_dict())
        with pytest.raises(ValueError, match="has no 'exp_avg_sq' of shape"):
            loading(module.parameters()).load_state_dict(saved)


@pytest.mark.parametrize("name", METHODS)
def test_the_planner_counts_the_state_that_an_optimizer_makes(name):
    shapes = state_shapes(torch.empty(1, 7), METHODS[name]).values()
    assert state_row_bytes(name, 7) == 4 * sum(each[-1] for each in shapes)
    assert (state_tensors(name), needs_row_norms(name)) == (len(shapes), METHODS[name].is_row_wise)


def test_a_plan_for_torchrec_does_not_split_its_rows():
    model = collection(T=torch.zeros(1000, 64))
    topology = Topology(2, "cpu", ddr_cap=500_000)
    options = {"runtime": "torchrec", "batch_size": 1, "reserve": 0}
    assert EmbeddingShardingPlanner(topology, optimizer="Adagrad", **options).plan(model)
    with pytest.raises(ValueError, match="'T'"):
        EmbeddingShardingPlanner(topology, optimizer=NAME, **options).plan(model)


@needs_torchrec
def test_torchrecs_class_and_fbgemms_name_choose_it_with_fbgemms_defaults():
    import torchrec
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    options, marked = {"beta2": 0.5, "weight_decay": 0.5}, dlrm()
    params = marked.sparse_arch.parameters()
    apply_optimizer_in_backward(torchrec.optim.PartialRowWiseAdam, params, options)
    named = options | {"optimizer": EmbOptimType.PARTIAL_ROWWISE_ADAM}
    for source, sharders in ((marked, None), (dlrm(), [EmbeddingBagCollectionSharder(named)])):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*trains differently")
            model = DistributedModelParallel(source, sharders=sharders)
        (group,) = model.fused_optimizer.param_groups
        assert model.plan.optimizer == group["optimizer"] == NAME
        expected = {"lr": 0.01, "betas": (0.9, 0.5), "eps": 1e-8, "decoupled_weight_decay": True}
        assert_close({name: group[name] for name in expected}, expected, rtol=0, atol=0)
