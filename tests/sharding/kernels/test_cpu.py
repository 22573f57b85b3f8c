"""The tuned kernels on batches large enough for their blocking, sorting and prefetching."""

import copy
from itertools import product
from unittest import mock

import pytest
import torch

from planner import ShardingPlan, column_wise, construct_module_sharding_plan, row_wise
from quant import quantize_inference_model, shard_quant_model
from quant.codec import decode
from sharding import DataType, EmbeddingBagConfig, EmbeddingConfig
from sharding.kernels import cpu, reference
from sharding.kernels.memory import Buffers
from sharding.kernels.routing import IDS, OFFSETS, PLACES, WEIGHTS
from sharding.optim import (
    SGD,
    Adagrad,
    Adam,
    PartialRowWiseAdam,
    RowWiseAdagrad,
    apply_optimizer_in_backward,
)
from sharding.stages.inputs import read_batch
from sharding.stages.routing_table import build_routing_table
from tests.sharding.test_parity import configs_for
from tests.support.models import (
    T,
    assert_equal,
    batch,
    collection,
    every_form,
    kernels,
    shard,
    tables,
)
from tests.support.options import crossed, slow
from tests.support.parity import Scenario, build_collection, check_parity, random_batch
from tests.support.ranks import on_ranks, unshared

SHAPES = [(70_000, 20, "a"), (3_000, 149, "b"), (40, 64, "c")]


def used_buffers():
    return mock.patch.object(
        Buffers, "take", lambda _, shape, dtype: torch.ones(shape, dtype=dtype)
    )


@pytest.mark.slow_after_first
@on_ranks(2)
@crossed(
    together=1,
    lookup=[(EmbeddingConfig, "rows"), (EmbeddingBagConfig, "rows"), (EmbeddingBagConfig, "bags")],
    fused=(True, False),
)
def test_large_batches_match_plain_pytorch(rank, lookup, fused):
    config, route = lookup
    configs = [config(*shape, feature_names=[shape[2]]) for shape in SHAPES]
    layouts = {"a": "row_wise", "b": "interleaved", "c": "data_parallel"}
    scenario = Scenario(configs, layouts, route, optimizer="RowWiseAdagrad", fused=fused)
    scenario.sizes = [[(1500, 701)], [(300, 2000)]]
    check_parity(scenario)


@pytest.mark.parametrize("bands", [1, 8, 9, 12])
@pytest.mark.parametrize("kind", ["sequence", "weighted"])
def test_few_bands_and_many_are_routed_as_the_torch_kernel_does(bands, kind):
    configs = configs_for(kind)
    configs[0].padding_idx, configs[3].hash_ids = 2, True
    source = build_collection(configs, kind == "weighted")
    layouts = {config.name: row_wise() for config in configs}
    plan = construct_module_sharding_plan(source, layouts, world_size=bands)
    table = build_routing_table(source._configs, source._lookups, plan, 0, weighted=False)
    device = torch.device("cpu")
    features = random_batch(configs, 40, 5, torch.Generator().manual_seed(0))
    pooled = kind == "weighted"
    given = read_batch(features, source._lookups, device, pooled=pooled, weighted=pooled)
    ours, expected = (
        each.route(table.bands, given, table.band_is_asked, Buffers(device))
        for each in (cpu, reference)
    )
    for name in ("cell_ids", "cell_bags", "band_distinct"):
        assert getattr(ours, name).tolist() == getattr(expected, name).tolist()
    ids, bags = ours.cell_ids[-1], ours.cell_bags[-1]
    for row, count in ((IDS, ids), (WEIGHTS, ids * pooled), (OFFSETS, bags + 1), (PLACES, bags)):
        assert_equal(ours.words[row, :count], expected.words[row, :count])


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize(
    "width", [DataType.INT8, *slow(*(each for each in DataType if each is not DataType.INT8))]
)
def test_results_too_large_for_the_cache_are_the_same_rows(rank, width):
    values, ids = torch.randn(500, 160), torch.randint(500, (30_000,))
    model = quantize_inference_model(collection(False, T=values), quantization_dtype=width)
    expected = decode(tables(model)["T"], width)[ids]
    for form in every_form(model):
        assert_equal(form(batch(T=[ids.tolist()]))["T"].values(), expected)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("width", list(DataType))
def test_rows_of_every_width_are_read_from_any_column(width):
    for dim in (1, 2, 3, 7, 12, 31, 33, 64, 101, 129, 193, 400):
        model = quantize_inference_model(
            collection(T=torch.randn(9, dim)), quantization_dtype=width
        )
        rows, layout = decode(tables(model)["T"], width, dim), column_wise([1, 0, 2][: min(dim, 3)])
        plan = construct_module_sharding_plan(model, {"T": layout}, world_size=3)
        split, _ = shard_quant_model(copy.deepcopy(model), sharding_plan=ShardingPlan({"": plan}))
        for form in (model, split):
            found = form(batch(T=[[8], [], [0, 8]]))["T"]
            assert_equal(found, torch.stack([rows[8], 0 * rows[0], rows[0] + rows[8]]))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("kind", [RowWiseAdagrad, Adagrad, Adam, PartialRowWiseAdam, SGD])
def test_a_column_in_both_halves_of_a_vector_is_updated_once(kind):
    values = {f"t{dim}": torch.randn(70, dim) for dim in (1, 3, 40, 129, 200)}
    features, found = batch(**{name: [[*range(70)], [3, 3]] for name in values}), []
    for choice in ("auto", "torch"):
        with kernels(choice):
            source = collection(**values)
            apply_optimizer_in_backward(kind, source.parameters(), {"lr": 0.1, "weight_decay": 0.1})
            model = shard(source, "table_wise")
            for _ in range(2):
                pooled = model(features).values()
                pooled.backward(torch.arange(1.0, pooled.numel() + 1).view(pooled.shape) / 64)
            found.append(tables(model))
    torch.testing.assert_close(*found)


@on_ranks(2)
@pytest.mark.parametrize("bags", [[[0], [7]], [[0, 7], []], [[0, 7], [2]], [[0, 1], [7, 2]]])
def test_as_many_shares_as_bags_are_added_unless_each_bag_has_one(rank, bags):
    source = collection(T=T, config={"padding_idx": 2 if [2] in bags else None})
    with unshared() as options:
        model = shard(source, "row_wise", **options)
    expected = [T[bag].sum(0) * (bag != [2]) for bag in bags]
    with used_buffers():
        found = model(batch(T=bags))["T"]
    assert_equal(found, torch.stack(expected))


@pytest.mark.parametrize("choice", ["auto", "torch"])
@pytest.mark.parametrize("route", ["rows", "bags"])
@pytest.mark.parametrize("ranks", [[0, 1], [1, 0], [1, 2], [2, 1]])
def test_the_first_share_zeroes_the_bags_that_it_has_no_part_in(choice, route, ranks):
    model = quantize_inference_model(collection(T=T), quantization_dtype=DataType.INT8)
    rows, run = decode(tables(model)["T"], DataType.INT8, 2), cpu.rows._run
    layout = row_wise(ranks=ranks, route=route)
    plan = ShardingPlan({"": construct_module_sharding_plan(model, {"T": layout}, world_size=3)})
    with kernels(choice):
        split, _ = shard_quant_model(model, sharding_plan=plan)
    for bags, order in product(([[], [7], [6, 7]], [[0], [], [0, 7], [7]], [[], []]), (1, -1)):

        def in_order(chosen, records, order=order):
            run(sorted(chosen, key=id)[::order], records)

        with used_buffers(), mock.patch.object(cpu.rows, "_run", in_order):
            assert_equal(split(batch(T=bags))["T"], torch.stack([rows[b].sum(0) for b in bags]))


@on_ranks(2)
def test_lengths_may_be_overwritten_once_they_have_been_routed(rank):
    module, features = shard(collection(T=T), "row_wise").module, batch(T=[[0, 7], []])
    features._lengths = features.lengths().long()
    requests = module.input_dist(features).wait()
    features.lengths().fill_(1)
    assert_equal(module.output_dist(module.lookup(requests)).wait()["T"], [[9, 90], [0, 0]])
