"""An Accelerate job equals the plain loop."""

import functools
import weakref
from dataclasses import replace
from itertools import islice

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from sharding import checkpoint, full_state_dict, optim
from tests.support import frameworks, peer
from tests.support.frameworks import (
    JOBS,
    SAMPLES,
    Job,
    assert_same,
    collate,
    launched,
    loader,
    own_rank,
)
from tests.support.models import ROOT, cached, plan_for, shard, torchrun, world_size
from tests.support.options import crossed, exhaustive
from tests.support.ranks import on_ranks, run

accelerate = pytest.importorskip("accelerate")

from safetensors.torch import load_file  # noqa: E402

from sharding.interop.accelerate import ShardwiseAccelerator  # noqa: E402


def new_accelerator(job=None, **options):
    frameworks.forget_accelerator()
    if job:
        options.setdefault("gradient_accumulation_steps", job.accumulate)
        options["mixed_precision"] = "bf16" if job.bf16 else "no"
    return ShardwiseAccelerator(cpu=True, step_scheduler_with_optimizer=False, **options)


class Script:
    """A job as a user of Accelerate writes it. `order` says when its model is sharded."""

    def __init__(self, job, layout="row_wise", order="together", data=None, **options):
        self.job, self.accelerator = job, new_accelerator(job, **options)
        prepare, model = self.accelerator.prepare, job.network()
        data = loader() if data is None else data
        sharding = {"plan": plan_for(model, layout)}
        if order == "wrapped":
            model, sharding = shard(model, layout), {}
        elif job.fused:
            model, sharding = prepare(model, **sharding), {}
        optimizer = job.optimizer(model)
        schedule = frameworks.scheduler(optimizer)
        if order == "model first":
            model, sharding = prepare(model, **sharding), {}
        elif order == "optimizer first":
            optimizer = prepare(optimizer)
        prepared = prepare(model, optimizer, data, schedule, **sharding)
        self.model, self.optimizer, self.loader, self.schedule = prepared

    def train(self, epochs=2, accumulated=None):
        accelerator, job = self.accelerator, self.job
        for _ in range(epochs):
            for features, labels in self.loader:
                with accelerator.accumulate(*[self.model] if accumulated is None else accumulated):
                    accelerator.backward(frameworks.loss(self.model(features), labels))
                    if job.clip and accelerator.sync_gradients:
                        clip = getattr(accelerator, f"clip_grad_{job.clip}_")
                        clip(self.model.parameters(), job.bound)
                    self.optimizer.step()
                    self.optimizer.zero_grad()
                    if accelerator.sync_gradients:
                        self.schedule.step()
        return accelerator.get_state_dict(self.model)


def plain_loop(job, **options):
    """Accelerate deals the batches out to the ranks in turn."""
    own = list(islice(loader(), own_rank(), None, world_size()))
    return frameworks.plain_loop(job, own, **options)


@on_ranks(2)
@crossed(
    together=1,
    name=list(JOBS),
    order=["together", "wrapped", "model first", "optimizer first"],
    bf16=[False, True],
)
@launched
def test_a_script_equals_the_plain_loop_bit_for_bit(rank, name, order, bf16):
    job = replace(JOBS[name], bf16=bf16)
    assert_same(Script(job, order=order).train(), plain_loop(job))


@on_ranks(2)
@pytest.mark.parametrize("name", ["norm", "fused"])
@pytest.mark.parametrize("layout", ["row_wise", "column_wise", *exhaustive("table_wise", "cached")])
@launched
def test_a_resumed_script_equals_one_that_never_stopped(rank, name, layout, tmp_path):
    job = replace(JOBS[name], device="meta")
    (first := Script(job)).train(1)
    first.accelerator.save_state(tmp_path)
    second = Script(job, cached("row_wise", 0.9) if layout == "cached" else layout)
    second.accelerator.load_state(tmp_path)
    assert_same(second.train(1), plain_loop(job), exactly=layout == "row_wise")


@pytest.mark.parametrize("name", ["norm", "fused"])
@launched
def test_one_process_resumes_what_two_ranks_saved(name, tmp_path):
    def save():
        (script := Script(job)).train(1)
        script.accelerator.save_state(tmp_path)
        return plain_loop(job)

    job = JOBS[name]
    expected = run(2, launched(save))[0]
    # A batch of four is the two ranks' batches of two.
    script = Script(job, data=DataLoader(range(SAMPLES), 4, collate_fn=collate))
    script.accelerator.load_state(tmp_path)
    assert_same(script.train(1), expected, exactly=False)


@peer.needs_torchrec
@pytest.mark.slow
@on_ranks(2)
@launched
def test_torchrecs_collections_are_sharded(rank):
    job = Job(clip="norm", torchrec=True, device="meta")
    assert_same(Script(job).train(), plain_loop(job))


@on_ranks(2)
@launched
def test_fused_tables_accumulate_where_accelerate_leaves_out_no_sync(rank):
    job = Job(fused=True)
    expected = plain_loop(job)
    plugin = accelerate.utils.GradientAccumulationPlugin(num_steps=2, sync_each_batch=True)
    syncing = Script(job, gradient_accumulation_steps=1, gradient_accumulation_plugin=plugin)
    # DDP then averages after each pass, which rounds differently.
    assert_same(syncing.train(), expected, exactly=False)
    assert_same(Script(job).train(accumulated=[]), expected, exactly=False)


@launched
def test_no_sync_defers_fused_tables_in_one_process_too():
    accelerator, (features, _) = new_accelerator(), collate(range(4))
    model = accelerator.prepare(Job(fused=True).network())
    before = full_state_dict(model)
    with accelerator.no_sync(accelerator.unwrap_model(model)):
        accelerator.backward(model(features).sum())
    assert_same(full_state_dict(model), before)


@on_ranks(2)
@pytest.mark.parametrize("device", [None, "meta"])
@launched
def test_torchs_adagrad_gets_state_for_the_pieces_and_the_whole_tables_are_freed(rank, device):
    def train(model, optimizer):
        for features, labels in loader(range(rank, 8, 2)):
            frameworks.loss(model(features), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        return full_state_dict(model)

    job, kind = Job(device=device), functools.partial(torch.optim.Adagrad, lr=0.1)
    model, accelerator = job.network(), new_accelerator()
    optimizer = kind(model.named_parameters(), initial_accumulator_value=0.5)
    whole = weakref.ref(next(model.parameters()))
    model, optimizer = accelerator.prepare(model, optimizer)
    assert (model.plan.optimizer, whole()) == ("Adagrad", None)
    plain = shard(job.network(), "row_wise")
    expected = train(plain, kind(plain.parameters(), initial_accumulator_value=0.5))
    assert_same(train(model, optimizer), expected, exactly=False)


@on_ranks(2)
@launched
def test_an_iterable_dataset_gives_each_rank_its_own_jagged_batches(rank):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(SAMPLES))

    with pytest.raises(ValueError, match=r"batches of Stream on rank 0.*dispatch_batches=False"):
        Script(Job(), data=loader(Stream()))
    config = accelerate.DataLoaderConfiguration(dispatch_batches=False)
    script = Script(Job(), data=loader(Stream()), dataloader_config=config)
    assert_same(script.train(), plain_loop(Job()))


@on_ranks(2)
@launched
def test_automatic_names_keep_the_latest_with_every_model_and_object(rank, tmp_path):
    def build(layout):
        project = accelerate.utils.ProjectConfiguration(
            str(tmp_path), automatic_checkpoint_naming=True, total_limit=2
        )
        script = Script(Job(), layout, project_config=project)
        script.other, script.counter = script.accelerator.prepare(nn.Linear(1, 1)), nn.PReLU()
        script.accelerator.register_for_checkpointing(script.counter)
        return script

    first = build("row_wise")
    for epoch in range(3):
        expected = first.train(1)
        for each in (first.other.module, first.counter):
            nn.init.constant_(each.weight, epoch)
        first.accelerator.save_state()
    names = sorted(each.name for each in (tmp_path / "checkpoints").iterdir())
    assert names == ["checkpoint_1", "checkpoint_2"]
    (second := build("column_wise")).accelerator.load_state()
    assert_same(full_state_dict(second.model), expected)
    assert second.other.module.weight == second.counter.weight == 2


@on_ranks(2)
@launched
def test_a_saved_model_has_whole_tables_and_a_piece_is_never_saved(rank, tmp_path):
    script = Script(Job(bf16=True))
    accelerator, expected = script.accelerator, script.train(1)
    accelerator.save_model(script.model, tmp_path)
    accelerator.save_state(tmp_path / "state")
    assert_same(load_file(tmp_path / "model.safetensors"), expected)
    checkpoint.load(tmp_path / "state", unsharded := Job().network())
    assert_same(unsharded.state_dict(), expected)
    inner, (features, _) = accelerator.unwrap_model(script.model), collate(range(4))
    assert type(inner) is frameworks.Network
    assert torch.equal(inner(features), script.model(features))
    for piece in (inner.state_dict(), script.optimizer.state_dict(), [*inner.parameters()]):
        with pytest.raises(ValueError, match=r"only one rank's \[[56], 4\] of a table of \[11, 4"):
            accelerator.save(piece, tmp_path / "piece")


@on_ranks(2)
@launched
def test_what_would_go_wrong_is_refused_on_every_rank(rank):
    with pytest.raises(ValueError, match="'item' is updated in backward"):
        Script(Job(fused=True, clip="norm")).train()
    accelerator, model = (script := Script(Job())).accelerator, script.model
    with pytest.raises(ValueError, match="prepare got plan=, but no model"):
        accelerator.prepare(model, plan=model.plan)
    with pytest.raises(NotImplementedError, match="trigger_sync_in_backward does not work"):
        accelerator.trigger_sync_in_backward(model)
    with pytest.raises(NotImplementedError, match="pad_batches"):
        accelerator.join_uneven_inputs([model])

    stepped = optim.Adam((model := Job().network()).parameters())
    model(collate(range(4))[0]).sum().backward()
    stepped.step()
    with pytest.raises(ValueError, match="the Adam already has state for table 'item'"):
        new_accelerator().prepare(model, stepped)
    handler = accelerate.DistributedDataParallelKwargs(static_graph=True)
    with pytest.raises(ValueError, match=r"DistributedDataParallelKwargs\(static_graph="):
        new_accelerator(kwargs_handlers=[handler]).prepare(Job().network())
    with pytest.raises(TypeError, match=r"sharding\.interop\.accelerate\.ShardwiseAccelerator"):
        accelerate.Accelerator(cpu=True).prepare(shard(Job().network(), "row_wise"))

    frameworks.forget_accelerator()
    with pytest.raises(ValueError, match="does not support mixed_precision='fp16'"):
        ShardwiseAccelerator(cpu=True, mixed_precision="fp16")


@pytest.mark.skipif(torch.cuda.is_available(), reason="Accelerate would find the GPUs")
@on_ranks(2)
@launched
def test_ranks_that_accelerate_does_not_know_of_are_refused(rank):
    with pytest.raises(ValueError, match=r"job has 2 ranks, but the accelerator has 1.*cpu=True"):
        ShardwiseAccelerator().prepare(Job().network())


PROGRAM = """
import sys
from tests.sharding.interop.test_accelerate import *

assert "lightning" not in sys.modules
job = Job(clip="norm", device="meta")
(first := Script(job)).train(1)
first.accelerator.save_state(sys.argv[1])
(second := Script(job, "column_wise")).accelerator.load_state(sys.argv[1])
assert_same(second.train(1), plain_loop(job), exactly=False)
print("resumed on", second.accelerator.num_processes)
second.accelerator.wait_for_everyone()
second.accelerator.end_training()
"""


@pytest.mark.slow
def test_a_launched_script_resumes_under_another_plan(tmp_path, monkeypatch):
    (program := tmp_path / "train.py").write_text(PROGRAM)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    assert torchrun(program, tmp_path / "state").count("resumed on") == 2
