"""Id statistics, and what the planner makes of them."""

import numpy as np
import pytest
import torch
from torch import nn

from planner import EmbeddingShardingPlanner, ParameterConstraints, PlannerError, Topology
from planner.spec.ids import expected_distinct
from sharding import EmbeddingBagCollection, EmbeddingBagConfig, InputError, KeyedJaggedTensor
from sharding.calibration import measure_ids
from tests.support.models import T, U, batch, collection


def items(rows, **options):
    return EmbeddingBagCollection([EmbeddingBagConfig(rows, 64, "item", **options)], device="meta")


def bags_of(ids, length):
    return KeyedJaggedTensor(["item"], ids, lengths=torch.full((len(ids) // length,), length))


def test_statistics_count_each_feature_and_each_row():
    model = nn.ModuleDict({"a": collection(T=T, features={"T": ["f", "g"]}), "b": collection(U=U)})
    first = (torch.ones(2), {"x": batch(f=[[0, 0, 1], [7]], g=[[], [0]]), "y": batch(U=[[], []])})
    found = measure_ids(model, [first, batch(U=[[]], g=[[0]], f=[[0, 7]])])
    assert found["a.T"].ids_per_sample == (2, 2 / 3)
    assert found["a.T"].distinct[-1] == (8, 3)
    assert found["a.T"].row_edges == (0, 1, 2, 7, 8)
    assert found["a.T"].ids_below == (0, 5 / 8, 6 / 8, 6 / 8, 1)
    assert found["a.T"].distinct_below == (0, 2 / 5, 3 / 5, 3 / 5, 1)
    assert found["b.U"].ids_per_sample == (0,)
    assert EmbeddingShardingPlanner(Topology(2, "cpu"), statistics=found).plan(model)


@pytest.mark.parametrize("skew", [0, 0.8, 1.05])
def test_distinct_ids_are_foreseen_from_a_quarter_as_many(skew):
    ids = torch.multinomial(torch.arange(1.0, 10**6 + 1) ** -skew, 64_000, replacement=True)
    (found,) = measure_ids(
        items(10**6), [bags_of(own, 4) for own in ids[:16_000].split(4000)]
    ).values()
    for count in (1000, 16_000, 64_000):
        distinct = len(ids[:count].unique())
        assert found.distinct_among(count) == pytest.approx(distinct, rel=0.1)
        assert expected_distinct(10**6, count, skew) == pytest.approx(distinct, rel=0.05)


def test_row_boundaries_balance_the_traffic_and_not_the_rows():
    ids, model = (torch.rand(400_000) ** 4 * 10**6).long(), items(10**6)
    constraints = {"item": ParameterConstraints(["row_wise"], pooling_factors=[50])}

    statistics = measure_ids(model, [bags_of(own, 50) for own in ids.split(25_000)])
    blind = EmbeddingShardingPlanner(Topology(4, "cpu"), constraints=constraints)
    informed = EmbeddingShardingPlanner(
        Topology(4, "cpu"), constraints=constraints, statistics=statistics
    )
    shares, imbalances = [], []
    for plan in (blind.plan(model), informed.plan(model)):
        edges = [shard.rows.start for shard in plan[""]["item"].shards]
        shares.append(np.histogram(ids, [*edges, 10**6])[0].max() / len(ids))
        seconds = informed.evaluate(model, plan).estimate.rank_seconds
        imbalances.append(max(seconds) / np.mean(seconds))
    assert imbalances[0] > 1.5 and imbalances[1] < 1.05
    # Not a quarter: the busiest rows repeat most, and a repeat costs less than a new row.
    assert shares[0] > 0.7 and shares[1] < 0.4


def test_hashed_ids_count_where_they_land():
    (found,) = measure_ids(items(100, hash_ids=True), [bags_of(-torch.arange(5000), 1)]).values()
    assert found.distinct[-1] == (5000, 100)


def test_bad_samples_are_named():
    with pytest.raises(InputError, match=r"batch 2: feature 'T' has id 8"):
        measure_ids(collection(T=T), [batch(T=[[1]]), batch(T=[[8]])])
    with pytest.raises(InputError, match=r"batch 1: table 'T' reads feature 'T'.*\['U'\]"):
        measure_ids(collection(T=T), [batch(U=[[1]])])
    with pytest.raises(ValueError, match="no batches"):
        measure_ids(collection(T=T), [])
    stale = measure_ids(items(50), [bags_of(torch.arange(5), 1)])
    with pytest.raises(PlannerError, match=r"60 rows .* statistics are for 50"):
        EmbeddingShardingPlanner(statistics=stale).plan(items(60))


def test_the_ids_of_a_bag_that_samples_share_count_once():
    inverse = ["T", "U"], torch.tensor([[0, 0, 0, 0], [0, 1, 2, 3]])
    options = {"stride_per_key_per_rank": [[1], [4]], "inverse_indices": inverse}
    lengths = torch.tensor([2, 1, 1, 1, 1])
    features = KeyedJaggedTensor(["T", "U"], torch.arange(6), lengths=lengths, **options)
    found = measure_ids(collection(T=T, U=U), [features])
    assert [each.ids_per_sample for each in found.values()] == [(0.5,), (1.0,)]
