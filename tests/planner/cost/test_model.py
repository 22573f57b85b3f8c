"""The model's sums, on jobs small enough to work out by hand, and against the real exchanges."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from planner import EmbeddingShardingPlanner, Profile, Shard, ShardingPlan, Topology
from planner.spec.placement import ModulePlan, TablePlan
from planner.spec.profiles import CONSTANTS
from quant import quantize_inference_model
from sharding import KeyedJaggedTensor
from sharding.calibration import measure_ids
from sharding.comm.process_group import GlooTransport
from sharding.optim import RowWiseAdagrad, apply_optimizer_in_backward
from tests.support.models import collection, every_plan, shard, total
from tests.support.ranks import on_ranks, unshared
from tests.support.tables import table


def only(**constants):
    return replace(Profile.load("cpu"), **dict.fromkeys(CONSTANTS, 0) | constants)


def seconds(owners, profile, *, host_size=4, paths=("", "")):
    """Return the step of two tables of dim 4, for ten bags of one id on each of 4 ranks."""
    tables = [table(name, 10**6, 4, path=path) for name, path in zip("ab", paths, strict=True)]
    plans = {path: [] for path in paths}
    for each, rank in zip(tables, owners, strict=True):
        shards = (Shard(rank, range(10**6), range(4)),)
        plans[each.path].append(TablePlan(each.name, 10**6, 4, shards, "bags"))
    plan = ShardingPlan({path: ModulePlan(tuple(own), 4) for path, own in plans.items()})
    topology = Topology(4, "cpu", local_world_size=host_size)
    return (
        EmbeddingShardingPlanner(topology, 10, profile=profile)
        .evaluate(tables, plan)
        .estimate.step_seconds
    )


# One rank sends 10 ids and 10 offsets, gets 10 sums of 16 bytes, and returns as many gradients.
REQUESTER_BYTES = 80 + 160 + 160


def test_an_exchange_lasts_as_long_as_its_busiest_port():
    assert seconds([0, 1], only(port_byte_s=1)) == 3 * REQUESTER_BYTES
    assert seconds([0, 0], only(port_byte_s=1)) == 6 * REQUESTER_BYTES
    assert seconds([0, 1], only(port_byte_s=1, duplex=1)) == (3 + 1) * REQUESTER_BYTES


def test_a_fused_update_has_room_to_sort_every_id():
    def buffer_bytes(**fields):
        chooser = EmbeddingShardingPlanner(Topology(1, "cpu"), 1000)
        return chooser.plan([table("a", 10, 4, (8.0,), **fields)]).estimate.buffer_bytes[0]

    frozen = buffer_bytes(trained=False, fused_optimizer=None)
    assert buffer_bytes() - frozen == 1000 * 8 * 64 * 1.125


def test_the_ranks_of_a_host_share_its_link():
    assert seconds([0, 1], only(link_byte_s=1)) == 0
    assert seconds([0, 1], only(link_byte_s=1), host_size=2) == 4 * REQUESTER_BYTES
    assert seconds([0, 2], only(link_byte_s=1), host_size=2) == 2 * REQUESTER_BYTES


def test_collections_have_their_own_exchanges_but_share_the_update():
    assert seconds([0, 1], only(port_byte_s=1), paths="xy") == 6 * REQUESTER_BYTES
    assert (
        seconds([0, 1], only(exchange_s=1), paths="xy")
        == 2 * seconds([0, 1], only(exchange_s=1))
        == 8
    )
    assert (
        seconds([0, 1], only(sort_id_s=1), paths="xy") == seconds([0, 1], only(sort_id_s=1)) == 40
    )


@on_ranks(2, pytest.param(3, marks=pytest.mark.slow))
@pytest.mark.parametrize(
    "kind",
    [
        "pooled",
        pytest.param("sequence", marks=pytest.mark.slow),
        pytest.param("int8 sequence", marks=pytest.mark.slow),
    ],
)
def test_the_bytes_priced_are_the_bytes_exchanged(rank, kind):
    torch.manual_seed(rank)
    ids = (torch.rand(6000) ** 3 * 5000).long()
    batch = KeyedJaggedTensor(["T"], ids, lengths=torch.full((1500,), 4))
    for plan in every_plan():
        module = collection(kind == "pooled", T=torch.zeros(5000, 48))
        apply_optimizer_in_backward(RowWiseAdagrad, module.parameters(), {})
        with unshared() as options:
            model = shard(module, *plan, **options)
        if kind == "int8 sequence":
            model = quantize_inference_model(model)
        with mock.patch.object(
            GlooTransport,
            "all_to_all",
            autospec=True,
            side_effect=GlooTransport.all_to_all,
        ) as spy:
            loss = total(model(batch))
            if loss.requires_grad:
                loss.backward()
        moved = [None] * dist.get_world_size()
        # The first exchange is all header, as long as any collection on these ranks has needed.
        sizes = [call.args[1].nbytes + call.args[3].nbytes for call in spy.mock_calls[1:]]
        dist.all_gather_object(moved, sum(sizes))
        planner = EmbeddingShardingPlanner(
            batch_size=1500,
            statistics=measure_ids(model, [batch]),
            profile=only(port_byte_s=1, duplex=1),
        )
        priced = planner.evaluate(model, model.plan).estimate.rank_seconds
        # Distinct ids and non-empty bags are expectations, and headers and padding are not priced.
        assert priced == pytest.approx(moved, rel=0.05, abs=300), plan
