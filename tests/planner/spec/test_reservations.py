"""A storage reservation gives the plan of the same `reserve` and `dense_bytes`."""

import pytest
from torch import nn

import planner
from planner import EmbeddingShardingPlanner, PlannerError, Topology
from sharding import get_default_sharders
from tests.support.models import T, collection
from tests.support.peer import needs_torchrec


def planned(**options):
    model = nn.ModuleDict({"tables": collection(T=T), "head": nn.Linear(4, 5)})
    planning = EmbeddingShardingPlanner(Topology(2, "cpu"), **options)
    return planning.plan(model, get_default_sharders()).to_json()


@pytest.mark.parametrize("library", ["ours", pytest.param("theirs", marks=needs_torchrec)])
def test_each_kind_of_reservation_sets_the_reserve_and_the_dense_bytes(library):
    kinds = planner
    if library == "theirs":
        from torchrec.distributed.planner import storage_reservations as kinds
    for reservation, dense_bytes in [
        (kinds.FixedPercentageStorageReservation(0.05), None),
        (kinds.HeuristicalStorageReservation(0.05), 600),
        (kinds.HeuristicalStorageReservation(0.05, 2.5), 250),
        (kinds.HeuristicalStorageReservation(0.05, dense_tensor_estimate=7), 7),
    ]:
        expected = planned(reserve=0.05, dense_bytes=dense_bytes)
        assert planned(storage_reservation=reservation) == expected != planned()


def test_a_percentage_that_is_no_share_and_a_negative_multiplier_are_refused():
    for arguments, message in [((15,), "from 0 to below 1; got 15"), ((0.1, -1), "multiplier")]:
        with pytest.raises(PlannerError, match=message):
            planned(storage_reservation=planner.HeuristicalStorageReservation(*arguments))
