"""The context's groups and collectives, and NCCL's part as far as it shows without a GPU."""

from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sharding import DistributedModelParallel, ExchangeError
from sharding.base.streams import wait_for_event
from sharding.comm import context, process_group
from sharding.comm.process_group import LaunchOrder, ProcessGroupTransport
from sharding.parallel import job
from tests.support.models import T, assert_equal, batch, collection, shard
from tests.support.ranks import Group, on_ranks


def configured(config):
    return mock.patch.object(dist, "get_backend_config", return_value=config)


@pytest.mark.parametrize(
    ("config", "device"),
    [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cuda"), ("cpu:gloo,cuda:gloo", "cpu")],
)
def test_nccl_is_recognised_however_it_was_asked_for(config, device):
    group = mock.Mock(size=lambda: 2)
    with configured(config), mock.patch.object(torch.cuda, "current_device", return_value=3):
        assert process_group.default_device_type(group) == device
        found = job._find_device(None, torch.nn.Linear(1, 1), group)
    assert found == torch.device("cuda:3" if device == "cuda" else "cpu")


def _look_up():
    assert_equal(shard(collection(T=T), "row_wise")(batch(T=[[0, 7]]))["T"], [[9, 90]])


@pytest.mark.slow
@pytest.mark.parametrize("backend", [None, "cpu:gloo"])
def test_a_group_of_any_spelling_can_be_wrapped_on(backend):
    if torch.cuda.is_available():
        backend = "cpu:gloo"
    with Group(2, backend, start="forkserver") as group:
        assert group.outcomes(_look_up) == [("ok", None)] * 2


@on_ranks(2)
def test_a_device_that_the_group_cannot_serve_is_named(rank):
    with configured("cuda:nccl"), pytest.raises(ValueError, match="and none for cpu; call init"):
        DistributedModelParallel(collection(T=T), device="cpu")


@on_ranks(2)
def test_objects_travel_through_the_given_gpu_and_then_through_gloo(rank):
    asked, gpu, real = [], torch.device("cuda", 5), context.duplicate_group

    def duplicate(parent, backend, timeout, members):
        asked.append((backend, timeout.seconds, current.return_value.__exit__.called))
        return real(parent, "gloo", timeout)

    with (
        configured("cuda:nccl"),
        mock.patch.object(torch.cuda, "device") as current,
        mock.patch.object(context, "duplicate_group", duplicate),
        mock.patch.object(job, "select_backend"),
        mock.patch.object(dist.distributed_c10d, "_get_object_coll_device", return_value="cpu"),
    ):
        found = job.join_job(torch.nn.Module(), None, gpu, 100)
    current.assert_called_once_with(gpu)
    # NCCL's watchdog comes after our own timeout.
    assert asked == [("nccl", 130, False)] * 2 + [("gloo", 100, False)] * 2
    assert found.dense_group is found.results.group
    assert found.gather(rank, "the test") == [0, 1]


@on_ranks(4)
def test_a_subgroup_is_not_split_from_a_world_that_is_bound_to_a_gpu(rank):
    halves = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    source = mock.patch.object(dist.distributed_c10d, "_get_split_source", return_value=None)
    dist.group.WORLD.bound_device_id = gpu = torch.device("cuda", 0)
    try:
        with source as split:
            process_group.duplicate_group(halves[rank // 2], "gloo", timedelta(seconds=60))
            assert (split.called, dist.group.WORLD.bound_device_id) == (False, gpu)
    finally:
        dist.group.WORLD.bound_device_id = None


def test_a_collective_waits_for_the_latest_of_another_group_only():
    order, first, second = LaunchOrder(), mock.Mock(), mock.Mock()
    empty = torch.empty(0, dtype=torch.uint8)
    with mock.patch.object(dist, "all_to_all_single", lambda *args, **_: args[-1].work):
        for group in (first, first, second):
            assert not first.work.wait.called
            ProcessGroupTransport(group, order=order).all_to_all(empty, [0], empty, [0], "the test")
    first.work.wait.assert_called_once()


def test_a_gpu_that_never_finishes_raises_at_the_timeout_and_its_groups_are_aborted():
    own, event = (
        context.ShardingContext(None, torch.device("cpu"), None),
        mock.Mock(query=lambda: False),
    )
    own.sizes, own.results = (
        ProcessGroupTransport(mock.Mock(), is_stream_ordered=True) for _ in range(2)
    )
    own._timeout_s = 0.01
    with mock.patch.object(context, "download", return_value=lambda: wait_for_event(event, 0.01)):
        wait = own.download(torch.zeros(1), "input_dist")
    with pytest.raises(ExchangeError, match=r"input_dist failed: .*within 0\.01 s"):
        wait()
    assert own.sizes.group.abort.called
    assert own.results.group.abort.called
    assert [name for name, *_ in own.sizes.group._get_backend().mock_calls] == [
        "_group_start",
        "_group_end",
    ]
    wait_for_event(mock.Mock(query=mock.Mock(side_effect=[False, True])), 60)


def test_a_wait_for_the_gpu_ends_when_another_rank_reports_a_failure():
    own = context.ShardingContext(None, torch.device("cpu"), None)
    own.object_group, reports = mock.Mock(), [None, MemoryError("lookup failed on rank 1")]
    with (
        mock.patch.object(context, "download", return_value=mock.Mock(side_effect=TimeoutError)),
        mock.patch.object(context, "reported_failure", side_effect=reports),
        pytest.raises(MemoryError, match="on rank 1"),
    ):
        own.download(torch.zeros(1), "input_dist")()


@on_ranks(1, 3)
def test_tensors_of_any_shape_reach_their_ranks(rank):
    own, ranks = job.join_job(torch.nn.Module(), None, "cpu", None), dist.get_world_size()

    def message(sender, receiver):
        return torch.arange(sender * (receiver + 1)).view(sender, receiver + 1).T + 10 * receiver

    expected = [message(sender, rank) for sender in range(ranks)]
    sent = [message(rank, receiver) for receiver in range(ranks)]
    received = own.exchange_tensors(sent, [each.shape for each in expected], "the test")
    assert_equal(dict(enumerate(received)), dict(enumerate(expected)))


def test_a_higher_layers_state_is_built_once_for_each_context():
    first, second = context.local_contexts([torch.device("cpu")] * 2)
    build = mock.Mock(side_effect=lambda own: [own.rank])
    assert first.state(build) is first.state(build)
    assert (first.state(build), second.state(build), build.call_count) == ([0], [1], 2)
