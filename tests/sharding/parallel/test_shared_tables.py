"""One weight in a bag and a sequence collection. The random jobs cross it with all else."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sharding
from planner import EmbeddingShardingPlanner, ParameterConstraints, PlannerError, Topology
from quant import quantize_checkpoint, quantize_inference_model
from sharding import CheckpointError, DistributedModelParallel, checkpoint, full_state_dict
from sharding.optim import SGD, Adagrad, apply_optimizer_in_backward
from tests.support.models import T, assert_equal, assert_near, batch, plan_for, shard, tables
from tests.support.peer import needs_torchrec
from tests.support.ranks import on_ranks


class Model(nn.Module):
    def __init__(self, library=sharding, device="cpu", shape=T.shape, **options):
        super().__init__()
        bag, row = library.EmbeddingBagConfig, library.EmbeddingConfig
        device = torch.device(device)
        self.bags = library.EmbeddingBagCollection([bag(*shape, "seen")], device=device)
        self.rows = library.EmbeddingCollection([row(*shape, "item", **options)], device=device)
        self.bags.embedding_bags["seen"].weight = self.rows.embeddings["item"].weight

    def forward(self, seen, item):
        features = batch(seen=[seen], item=[item])
        return self.bags(features)["seen"].sum() + 2 * self.rows(features)["item"].values().sum()


def filled(library=sharding):
    next((model := Model(library)).parameters()).data.copy_(T)
    return model


def step(model):
    model([0, 7], [7, 3]).backward()
    model([7], []).backward()


def expected():
    weight = T.clone().requires_grad_()
    optimizer = torch.optim.Adagrad([weight], lr=1)
    for seen, item in ([0, 7], [7, 3]), ([7], []):
        (weight[seen].sum() + 2 * weight[item].sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weight.detach()


@on_ranks(2)
@pytest.mark.parametrize("layout", ["row_wise", "column_wise", "data_parallel", "planned", None])
@pytest.mark.parametrize("given", ["bags", "rows"])
def test_both_gradients_make_one_update_of_one_table(rank, layout, given):
    model = filled()
    apply_optimizer_in_backward(Adagrad, model.get_submodule(given).parameters(), {"lr": 1})
    model = copy.deepcopy(model)
    if layout:
        model = (
            DistributedModelParallel(model) if layout == "planned" else shard(model, layout, "bags")
        )
        assert [len(group["params"]) for group in model.fused_optimizer.param_groups] == [1]
    step(model)
    assert len(list(model.parameters())) == 1
    assert_near(tables(model)["seen"], expected())
    assert_near(tables(model)["item"], expected())


@needs_torchrec
@on_ranks(2)
def test_torchrecs_collections_keep_sharing_under_torchrecs_plan(rank):
    import torchrec
    from torchrec.distributed import planner, sharding_plan

    model, params = filled(torchrec), {"optimizer": "exact_adagrad", "learning_rate": 1}
    limits = {name: planner.ParameterConstraints(["table_wise"]) for name in ("seen", "item")}
    plan = planner.EmbeddingShardingPlanner(planner.Topology(2, "cpu"), constraints=limits)
    plan = plan.plan(wide := Model(torchrec, shape=(8, 4)), sharding_plan.get_default_sharders())
    assert plan.plan["bags"]["seen"].ranks != plan.plan["rows"]["item"].ranks
    assert len(list(DistributedModelParallel(wide, plan=plan).parameters())) == 1
    sharders = [sharding.EmbeddingBagCollectionSharder(params)]
    with pytest.raises(
        ValueError, match="share a weight, but their sharders have the fused_params"
    ):
        DistributedModelParallel(model, sharders=sharders)
    sharders.append(sharding.EmbeddingCollectionSharder(params))
    step(model := DistributedModelParallel(model, sharders=sharders))
    assert_near(tables(model)["item"], expected())


@on_ranks(2)
def test_first_values_on_meta_are_those_of_the_weight_that_was_kept(rank):
    built = []
    for device in ("cpu", "meta"):
        torch.manual_seed(0)
        built.append(tables(shard(Model(device=device), "row_wise", device="cpu")))
    assert_equal(*built)


@on_ranks(2)
def test_a_checkpoint_holds_it_once_and_can_be_quantized(rank, tmp_path):
    checkpoint.save(tmp_path / "float", model := shard(filled(), "row_wise"))
    if rank == 0:
        quantize_checkpoint(tmp_path / "float", tmp_path / "int8")
    dist.barrier()
    checkpoint.load(tmp_path / "int8", served := quantize_inference_model(Model()))
    assert_equal(tables(served), tables(quantize_inference_model(model)))
    state = full_state_dict(shard(filled(), "column_wise"))
    (plain := Model()).load_state_dict(state)
    assert_equal(tables(plain)["seen"], T)


def test_the_planner_counts_its_memory_once_and_follows_either_tables_constraints():
    model, size = Model(device="meta", shape=(2**20, 64)), 2**28
    limits = {"item": ParameterConstraints(["column_wise"])}
    planning = EmbeddingShardingPlanner(Topology(2, "cpu"), constraints=limits)
    plan = planning.plan(model)
    assert sum(plan.estimate.weight_bytes) == size
    assert plan["bags"]["seen"].shards == plan["rows"]["item"].shards
    assert plan["bags"]["seen"].sharding_type == "column_wise"
    assert "shares the weight of bags.seen" in " ".join(str(plan).split())
    by_hand = planning.evaluate(model, plan_for(model, "row_wise", "bags", ranks=2))
    assert (by_hand["bags"]["seen"].route, sum(by_hand.estimate.weight_bytes)) == ("bags", size)
    limits["seen"] = ParameterConstraints(["row_wise"])
    for options, message in [
        ({"constraints": limits}, "have other constraints; constrain one of them"),
        ({"runtime": "torchrec"}, "TorchRec would train two copies"),
    ]:
        with pytest.raises(PlannerError, match=message):
            EmbeddingShardingPlanner(Topology(2, "cpu"), **options).plan(model)


@on_ranks(2)
def test_tables_that_would_not_be_one_are_refused_and_nothing_changes(rank):
    apart = {"seen": "row_wise", "item": "column_wise"}
    twice = sharding.EmbeddingCollection([sharding.EmbeddingConfig(8, 2, name) for name in "ab"])
    twice.embeddings["b"].weight = twice.embeddings["a"].weight
    for model, layouts, message in [
        (Model(padding_idx=0), "row_wise", "have padding_idx=None and padding_idx=0"),
        (Model(device="meta", init_fn=nn.init.ones_), "row_wise", "have init_fn=None and"),
        (twice, "row_wise", r"tables \['a', 'b'\] of '' share a weight; list all their features"),
        (Model(), apart, "the plan gives them other shards or caches"),
    ]:
        with pytest.raises(ValueError, match=message):
            shard(model, layouts, device="cpu")
    model = shard(filled(), "row_wise")
    with pytest.raises(PlannerError, match="the plan gives them other shards"):
        model.reshard(plan_for(Model(), apart))
    model.reshard(plan_for(Model(), "column_wise", "bags"))
    assert model([0], [1]).item() == 11 + 2 * 22


def untied():
    model = filled()
    model.rows.embeddings["item"].weight = nn.Parameter(-T)
    return model


def test_two_saved_tables_do_not_load_into_one_but_one_loads_into_two(tmp_path):
    models = {"tied": filled(), "untied": untied()}
    for name, model in models.items():
        apply_optimizer_in_backward(Adagrad, model.parameters(), {"lr": 1})
        models[name] = shard(model, "row_wise")
        step(models[name])
        checkpoint.save(tmp_path / name, models[name])
    with pytest.raises(CheckpointError, match="share a weight here, but are two tables"):
        checkpoint.load(tmp_path / "untied", models["tied"])
    checkpoint.load(tmp_path / "tied", models["untied"])
    (state,) = models["tied"].fused_optimizer.state.values()
    for copied in models["untied"].fused_optimizer.state.values():
        assert_equal(copied["sum"], state["sum"])


def test_two_optimizers_are_refused_but_a_weight_can_move_to_a_model_with_another():
    old, model = filled(), untied()
    apply_optimizer_in_backward(SGD, old.parameters(), {"lr": 9})
    apply_optimizer_in_backward(SGD, model.bags.parameters(), {"lr": 9})
    apply_optimizer_in_backward(Adagrad, model.rows.parameters(), {"lr": 1})
    model.rows.embeddings["item"].weight = model.bags.embedding_bags["seen"].weight
    with pytest.raises(ValueError, match="share a weight, but have other optimizers in backward"):
        DistributedModelParallel(model)
    (new := Model().rows).embeddings["item"].weight = next(old.parameters())
    apply_optimizer_in_backward(Adagrad, new.parameters(), {"lr": 1})
    assert DistributedModelParallel(new).fused_optimizer.param_groups[0]["optimizer"] == "Adagrad"
