"""The tuned kernels on batches large enough for their blocking, sorting and prefetching."""

import pytest
import torch

from planner import construct_module_sharding_plan, row_wise
from quant import quantize_inference_model
from quant.codec import decode
from sharding import DataType, EmbeddingBagConfig, EmbeddingConfig
from sharding.kernels import cpu, reference
from sharding.kernels.memory import Buffers
from sharding.kernels.routing import IDS, OFFSETS, PLACES, WEIGHTS
from sharding.stages.inputs import read_batch
from sharding.stages.routing_table import build_routing_table
from tests.sharding.test_parity import configs_for
from tests.support.models import assert_equal, batch, collection, every_form, tables
from tests.support.options import crossed, slow
from tests.support.parity import Scenario, build_collection, check_parity, random_batch
from tests.support.ranks import on_ranks

SHAPES = [(70_000, 20, "a"), (3_000, 149, "b"), (40, 64, "c")]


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
        kernels.route(table.bands, given, table.band_is_asked, Buffers(device))
        for kernels in (cpu, reference)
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
