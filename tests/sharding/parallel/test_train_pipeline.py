"""The pipeline against a plain loop."""

from contextlib import contextmanager, suppress
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from sharding import (
    DistributedModelParallel,
    ExchangeError,
    InputError,
    KeyedJaggedTensor,
    TrainPipelineBase,
    TrainPipelineSparseDist,
    full_state_dict,
    pad_batches,
)
from sharding.base.pytrees import moved
from sharding.base.streams import SideStream
from sharding.comm.process_group import LaunchOrder, ProcessGroupTransport
from sharding.modules.sharded import ShardedCollection
from sharding.optim import Adagrad, RowWiseAdagrad, apply_optimizer_in_backward
from sharding.parallel.prefetch import vote
from sharding.stages.backward import backward_coordinator
from sharding.tables.cache.host import HostCache
from tests.support.launches import interpreted
from tests.support.models import assert_equal, batch, cached, collection, kernels, plan_for, shard
from tests.support.options import crossed
from tests.support.peer import PIPELINES, assert_pipeline_is_plain_loop, needs_torchrec
from tests.support.ranks import on_ranks, own_context


@dataclass
class Clicks:
    sparse: dict
    label: torch.Tensor


class Model(nn.Module):
    """Calls one collection twice, and another once."""

    def __init__(self, change=None):
        super().__init__()
        self.bags = collection(T=torch.randn(40, 4))
        self.items = collection(False, U=torch.randn(30, 4))
        self.head, self.change, self.steps = nn.Linear(4, 1), change, 0
        apply_optimizer_in_backward(RowWiseAdagrad, self.bags.parameters(), {"lr": 0.1})

    def forward(self, clicks):
        first, second = clicks.sparse["bags"]
        self.steps += 1
        if self.change:
            first = self.change(first, self.steps)
        hidden = self.bags(first).values() * self.bags(second).values()
        hidden = hidden + self.items(clicks.sparse["items"])["U"].values()
        output = self.head(hidden)[:, 0]
        return (output - clicks.label).square(), output


def make_clicks(count, seed=0):
    torch.manual_seed(10 * seed + dist.get_rank())
    for _ in range(count):
        bags = [batch(T=torch.randint(40, (6, 3)).tolist()) for _ in range(2)]
        items = batch(U=torch.randint(30, (6, 1)).tolist())
        yield Clicks({"bags": bags, "items": items}, torch.rand(6))


class PlainLoop:
    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def progress(self, batches):
        clicks = next(batches)
        self.optimizer.zero_grad()
        loss, output = self.model(clicks)
        if self.model.training:
            loss.sum().backward()
            self.optimizer.step()
        return output


def drain(loop, batches):
    seen, batches = [], iter(batches)
    with suppress(StopIteration):
        while True:
            seen.append(loop.progress(batches))
    return seen


def compare(job, layout="row_wise", change=None, **options):
    """Check that a job gives the same under both loops. Return the pipeline's late calls."""
    results = []
    for kind in (PlainLoop, TrainPipelineSparseDist):
        torch.manual_seed(0)
        model = shard(Model(change), layout, **options)
        loop, real = kind(model, Adagrad(model.parameters(), lr=0.1)), ShardedCollection.input_dist
        with mock.patch.object(ShardedCollection, "input_dist", autospec=True) as late:
            late.side_effect = real
            seen = job(loop, model)
        assert seen
        results.append({"outputs": seen, "state": full_state_dict(model)})
    assert_equal(*results)
    return late.call_count


@pytest.mark.slow_after_first
@crossed(world_size=(1, 3), layout=("row_wise", "column_wise", "data_parallel"), shared_mib=(0, 64))
@on_ranks()
def test_results_are_identical_and_only_the_first_batch_is_late(rank, layout, shared_mib):
    with own_context(shared_mib) as options:
        assert compare(lambda loop, _: drain(loop, make_clicks(6)), layout, **options) == 3


@on_ranks(2)
def test_caches_get_the_next_rows_before_backward(rank):
    counts, real = [], HostCache.prefetch

    def job(loop, model):
        with mock.patch.object(HostCache, "prefetch", autospec=True) as prefetch:
            prefetch.side_effect = real
            seen = drain(loop, make_clicks(6))
        counts.append(prefetch.call_count)
        return seen

    assert compare(job, cached("row_wise", 0.3)) == 3
    assert counts == [0, 5 * 3]


@pytest.mark.slow
@interpreted
@on_ranks(2)
def test_the_gpu_path_sends_early_on_the_side_stream_and_never_overlaps_two_groups(rank):
    events, real = [], ProcessGroupTransport.all_to_all

    @contextmanager
    def running(_):
        events.append("side")
        yield
        events.append("main")

    def start(self, *args):
        wait = real(self, *args)
        if self.order:
            assert events.pop() == ("ordered", self.group)
            events.append((self.group.group_name, args[-1].partition(" of ")[0]))
        return wait

    def job(loop, _):
        batches, seen = make_clicks(3), []
        seen.append(loop.progress(batches))
        with (
            mock.patch.object(SideStream, "running", running),
            mock.patch.object(ProcessGroupTransport, "all_to_all", start),
            mock.patch.object(
                LaunchOrder, "before", lambda _, group: events.append(("ordered", group))
            ),
        ):
            events.clear()
            return [*seen, loop.progress(batches)]

    with kernels("triton"):
        assert compare(job) == 3
    groups = {"sizes": events[4][0], "payload": events[-1][0]}
    sizes, ids = ([(groups[name], "input_dist")] * 3 for name in groups)
    assert groups["sizes"] != groups["payload"]
    assert events[:7] == ["side", "main", "side", *sizes, "main"]
    # DDP waits for the sizes before it may broadcast.
    assert events[7][1].group_name == groups["payload"]
    results, gradients = (
        [(groups["payload"], name)] * 3 for name in ("output_dist", "the gradient exchange")
    )
    assert events[8:] == [*results, "side", *ids, "main", *gradients]


@on_ranks(2)
def test_a_vote_tells_of_a_backward_pass_that_a_gpu_has_only_queued(rank):
    with own_context(0) as options:
        model = shard(Model(), "row_wise", **options)
    backward_coordinator(model._context).passes += rank
    with pytest.raises(ExchangeError, match="not every rank has called backward"):
        vote(model.module.bags._state, 1)()


def _in_place(features, step):
    if step == 3 and dist.get_rank() == 1:
        features.values().numpy()[:] //= 2
    return features


def _replaced(features, step):
    return batch(T=[[step]] * 6) if step == 3 and dist.get_rank() == 0 else features


def _always_made(features, step):
    made = KeyedJaggedTensor(["T"], features.values() // 2, lengths=features.lengths())
    return made if dist.get_rank() == 0 else features


@pytest.mark.slow_after_first
@on_ranks(2)
@pytest.mark.parametrize(("change", "late"), [(_in_place, 4), (_replaced, 4), (_always_made, 7)])
def test_features_that_one_rank_changes_are_sent_again(rank, change, late):
    assert compare(lambda loop, _: drain(loop, make_clicks(5)), change=change) == late


@on_ranks(2)
def test_evaluating_and_resharding_between_steps_lose_no_batch(rank):
    def job(loop, model):
        training, seen = iter(list(make_clicks(8))), []
        for layout in ("table_wise", "column_wise"):
            seen += [loop.progress(training) for _ in range(2)]
            model.eval()
            with torch.no_grad():
                seen += drain(loop, make_clicks(3, seed=1))
            model.train()
            seen.append(loop.progress(training))
            model.zero_grad()
            model.reshard(plan_for(Model(), layout))
        return seen + drain(loop, training)

    compare(job)


@on_ranks(2)
def test_ranks_may_have_different_numbers_of_batches(rank):
    def job(loop, _):
        enough = make_clicks(3 + rank)
        seen = [loop.progress(enough) for _ in range(3)]
        return seen + drain(loop, pad_batches(make_clicks(2 + 2 * rank)))

    compare(job)


@on_ranks(2)
def test_errors_come_with_their_own_batch(rank):
    def source():
        for step, clicks in enumerate(make_clicks(5)):
            clicks.sparse["items"].values()[0] += 100 * (step == 2 and rank == 1)
            yield clicks
        raise OSError("the disk is gone")

    def job(loop, _):
        batches = source()
        seen = [loop.progress(batches) for _ in range(2)]
        with pytest.raises(InputError, match="rank 1: feature 'U' has id 1"):
            loop.progress(batches)
        seen += [loop.progress(batches) for _ in range(2)]
        with pytest.raises(OSError, match="the disk is gone"):
            loop.progress(batches)
        return seen

    compare(job)


@on_ranks(1)
def test_misuse_is_named(rank):
    with pytest.raises(ValueError, match="no sharded collection; wrap it"):
        TrainPipelineSparseDist(Model(), None)
    model, (clicks,) = shard(Model(), "row_wise"), make_clicks(1)
    with pytest.raises(ValueError, match="does not support apply_jit=True"):
        TrainPipelineSparseDist(model, None, apply_jit=True)
    with pytest.raises(ValueError, match="execute_all_batches=False"):
        TrainPipelineSparseDist(model, None, "cpu", False)
    loop = TrainPipelineSparseDist(model, None, custom_model_fwd=lambda each: model(each)[0])
    with pytest.raises(TypeError, match="takes an iterator, got list"):
        loop.progress([clicks])
    with pytest.raises(TypeError, match=r"returned a Tensor, but the pipeline needs \(loss"):
        loop.progress(iter([clicks]))


@on_ranks(2)
def test_ranks_that_call_different_collections_are_told_at_once(rank):
    model, step = shard(Model(), "row_wise"), 0

    def forward(clicks):
        if step and rank:
            model.module.items(clicks.sparse["items"])
        return model.module.bags(clicks.sparse["bags"][0]).values(), None

    loop, batches = TrainPipelineSparseDist(model, None, custom_model_fwd=forward), make_clicks(3)
    loop.progress(batches)
    step = 1
    with pytest.raises(RuntimeError, match="out of step"):
        loop.progress(batches)


@pytest.mark.slow_after_first
@on_ranks(2)
@pytest.mark.parametrize("shared_mib", [0, 64])
def test_a_rank_that_skips_backward_fails_both_and_changes_no_row(rank, shared_mib):
    with own_context(shared_mib) as options:
        model, step = shard(Model(), "row_wise", timeout=3, **options), 0

    def forward(clicks):
        output = model.module.bags(clicks.sparse["bags"][0]).values()
        return output.detach().requires_grad_() if step and rank else output, None

    loop, batches = TrainPipelineSparseDist(model, None, custom_model_fwd=forward), make_clicks(4)
    loop.progress(batches)
    step, (weight,) = 1, model.module.bags.parameters()
    before = weight.detach().clone()
    with pytest.raises(ExchangeError, match="all or none must call backward"):
        drain(loop, batches)
    assert_equal(weight.detach(), before)
    dist.barrier()


@on_ranks(2)
def test_an_iterator_that_is_rewound_starts_again_after_reset(rank):
    class Rewinding:
        def __iter__(self):
            self.batches = make_clicks(4)
            return self

        def __next__(self):
            return next(self.batches)

    def job(loop, _):
        source, seen = Rewinding(), []
        for _ in range(2):
            batches = iter(source)
            getattr(loop, "reset", list)()
            seen += [loop.progress(batches) for _ in range(2)]
        return seen

    compare(job)


@on_ranks(1)
def test_batches_of_any_form_are_moved(rank):
    (clicks,) = make_clicks(1)
    assert moved(clicks, torch.device("cpu")) is clicks
    there, name = moved((clicks, "name"), torch.device("meta"))
    assert (there.label.is_meta, there.sparse["bags"][1].values().is_meta) == (True, True)
    assert (name, clicks.label.is_meta) == ("name", False)


@needs_torchrec
@on_ranks(2)
def test_torchrecs_pipelines_and_our_base_one_run_the_wrapper_as_a_plain_loop_would(rank):
    from torchrec.distributed.train_pipeline import train_pipelines

    for kind in [TrainPipelineBase, *(getattr(train_pipelines, name) for name in PIPELINES)]:
        assert_pipeline_is_plain_loop(DistributedModelParallel, kind)


@on_ranks(1)
def test_a_pipeline_detaches_and_attaches_only_its_own_model(rank):
    loop = TrainPipelineSparseDist(model := shard(Model(), "row_wise"), None)
    assert (loop.detach(), loop._device) == (model, torch.device("cpu"))
    loop.attach(model)
    with pytest.raises(ValueError, match="make a new pipeline"):
        loop.attach(Model())


def test_a_subclass_can_override_backward_and_an_iterator_needs_only_next():
    class Halving(TrainPipelineBase):
        def _backward(self, losses):
            super()._backward(losses / 2)

    class Ones:
        def __next__(self):
            return torch.ones(1)

    model = nn.Linear(1, 1)
    Halving(model, None, custom_model_fwd=lambda each: (model(each), None)).progress(Ones())
    assert model.bias.grad == 0.5
