"""TorchRec's managed-collision collections become dynamic tables."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import planner
from quant import quantize_inference_model
from sharding import DistributedModelParallel, dynamic_rows
from tests.support.models import assert_equal
from tests.support.peer import CPU, managed_collision, needs_torchrec
from tests.support.ranks import on_ranks

pytestmark = needs_torchrec


def features(*ids):
    import torchrec

    values = torch.tensor(ids)
    return torchrec.KeyedJaggedTensor(["f"], values, lengths=torch.ones_like(values))


def rows_of(model, *ids):
    result, remapped = model(features(*ids))
    assert remapped is None
    return result["f"] if isinstance(result["f"], torch.Tensor) else result["f"].values()


@on_ranks(2)
@pytest.mark.parametrize(
    ("pooled", "plan_by"), [(True, None), (False, "shardwise"), (True, "torchrec")]
)
def test_every_id_gets_its_own_row_under_either_librarys_plan(rank, pooled, plan_by):
    from torchrec.distributed import embedding, embeddingbag, sharding_plan, types

    source, plan = managed_collision(300, pooled=pooled, device="meta"), None
    if plan_by == "shardwise":
        plan = planner.EmbeddingShardingPlanner(planner.Topology(2, "cpu")).plan(source)
    elif plan_by:
        layouts = {"t": sharding_plan.row_wise(compute_kernel="fused")}
        plan = types.ShardingPlan(
            {"": sharding_plan.construct_module_sharding_plan(source, layouts, device_type="cpu")}
        )
    kind = (
        embeddingbag.EmbeddingBagCollectionSharder
        if pooled
        else embedding.EmbeddingCollectionSharder
    )
    model = DistributedModelParallel(
        source, plan=plan, sharders=[kind(fused_params={"learning_rate": 2})]
    )
    first = rows_of(model, -(2**62), 2**62 + rank)
    first.sum().backward()
    ids, rows = dynamic_rows(model, "t")
    assert ids.tolist() == [-(2**62), 2**62, 2**62 + 1]
    assert_close(rows[[0, 1 + rank]], first.detach() - torch.tensor([[2], [1]]))


@pytest.mark.parametrize(
    "adopt",
    [DistributedModelParallel, lambda m: quantize_inference_model(m, quantization_dtype="fp32")],
)
def test_the_ids_that_torchrec_has_learnt_keep_their_rows(adopt):
    source, ids = managed_collision(64), [5, 2**50, 77]
    rows_of(source, *ids)
    expected = rows_of(source.eval(), *ids).detach()
    assert len(expected.unique(dim=0)) == 3
    assert_equal(rows_of(adopt(source), *ids, 6).detach(), torch.cat([expected, torch.zeros(1, 8)]))


def test_what_cannot_be_carried_over_is_refused_and_the_model_stays():
    hashed = managed_collision(64, input_hash_func=lambda ids, size: ids % 10)
    rows_of(hashed, 5, 6)
    remapping = managed_collision(64)
    remapping._return_remapped_features = True
    for source, options, message in [
        (hashed, {}, "keeps only hashes of the ids"),
        (remapping, {}, "return_remapped_features=True"),
        (managed_collision(64), {"wire_dtype": torch.int8}, "wire_dtype"),
    ]:
        model = nn.ModuleList([source])
        before = list(model.modules())
        with pytest.raises(ValueError, match=message):
            DistributedModelParallel(model, device=CPU, **options)
        assert list(model.modules()) == before


def test_what_would_bypass_the_dynamic_table_is_refused():
    hooked, listed = managed_collision(64), nn.ModuleList([managed_collision(64)])
    hooked.register_forward_hook(lambda *_: None)
    listed.towers = [listed[0]]
    tied = nn.ModuleList([managed_collision(64), managed_collision(64)])
    first, second = (each._embedding_module.embedding_bags["t"] for each in tied)
    second.weight = first.weight
    for model, message in [
        (hooked, "a forward or a hook"),
        (listed, "'towers' refers to collection '0'"),
        (tied, "has managed collision and shares its weight"),
        (nn.ModuleList(managed_collision(64).children()), "ManagedCollisionCollection is not"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            DistributedModelParallel(model)
