"""Each link has its own price, and replica groups decide which an exchange uses."""

from dataclasses import replace

import pytest

from planner import EmbeddingShardingPlanner, Profile, Shard, ShardingPlan, Topology
from planner.spec.ids import expected_distinct
from planner.spec.placement import ModulePlan, TablePlan
from planner.spec.profiles import CONSTANTS
from tests.support.tables import table

# One rank sends 10 ids and 10 offsets, gets 10 sums of 16 bytes, and returns as many gradients.
REQUESTER_BYTES = 80 + 160 + 160


def seconds(device="cpu", *, ranks=4, host_size=2, replicas=1, training=True, **constants):
    """Return the step of one table on the first rank of each group, for ten bags of one id."""
    zeros = dict.fromkeys(CONSTANTS, 0)
    profile = replace(Profile.load("cpu"), compute_device=device, **zeros | constants)
    placed = TablePlan("a", 10**6, 4, (Shard(0, range(10**6), range(4)),), "bags")
    plan = ShardingPlan({"": ModulePlan((placed,), ranks // replicas)}, replicas=replicas)
    topology = Topology(ranks, device, local_world_size=host_size)
    planner = EmbeddingShardingPlanner(topology, 10, profile=profile, training=training)
    return planner.evaluate([table("a", 10**6, 4)], plan).estimate.step_seconds


def summed_bytes(group_size):
    return pytest.approx(20 * expected_distinct(10**6, 10.0 * group_size))


def test_cpu_ranks_share_memory_only_if_their_whole_group_is_on_one_host():
    assert seconds(port_byte_s=1, host_size=4) == 3 * REQUESTER_BYTES
    assert seconds(network_byte_s=1, host_size=4) == 0
    assert (seconds(port_byte_s=1), seconds(network_byte_s=1)) == (0, 3 * REQUESTER_BYTES)
    assert seconds(port_byte_s=1, replicas=2) == REQUESTER_BYTES


def test_a_gpu_uses_nvlink_within_its_host_and_its_own_adapter_beyond():
    assert seconds("cuda", port_byte_s=1) == REQUESTER_BYTES
    assert seconds("cuda", network_byte_s=1) == 2 * REQUESTER_BYTES


def test_only_the_sums_of_the_touched_rows_cross_between_groups():
    assert seconds(network_byte_s=1, replicas=2) == summed_bytes(2)
    assert seconds(link_byte_s=1, replicas=2) == summed_bytes(2)
    assert seconds(link_byte_s=1, replicas=2, training=False) == 0
    # Each of a host's two ranks sends to the two copies on the other.
    assert seconds(link_byte_s=1 / 4, replicas=4) == summed_bytes(1)


def test_groups_that_begin_within_a_host_share_its_link():
    alone = seconds(link_byte_s=1, ranks=6, host_size=1, replicas=2, training=False)
    assert seconds(link_byte_s=1, ranks=6, host_size=2, replicas=2, training=False) == 2 * alone


def test_latency_is_paid_for_each_exchange_among_its_own_ranks():
    assert (seconds(network_s=1), seconds(network_s=1, host_size=4)) == (4, 0)
    # Sizes, flags and the three exchanges among copies cross hosts; the groups' own three do not.
    assert (seconds(network_s=1, replicas=2), seconds(exchange_s=1, replicas=2)) == (5, 8)
    assert seconds(peer_s=1, ranks=8, replicas=2) == 2 * 7 + 3 * 3 + 3 * 1


def test_a_gpu_step_pays_for_its_launches_and_waits():
    assert (seconds("cuda", wait_s=1), seconds("cuda", wait_s=1, replicas=2)) == (1, 3)
    alone, several = (seconds("cuda", launch_s=1, ranks=n, host_size=1) for n in (1, 4))
    assert (alone, several) == (23, 53)
