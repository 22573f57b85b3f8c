"""A Lightning job equals the plain loop."""

import subprocess
import sys
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from pickle import UnpicklingError

import pytest
import torch
import torch.distributed as dist

from sharding import checkpoint, full_state_dict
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
from tests.support.options import crossed, exhaustive, slow
from tests.support.ranks import on_ranks, run

L = pytest.importorskip("lightning.pytorch")

from sharding.interop.lightning import ShardwiseStrategy  # noqa: E402

ModelCheckpoint = L.callbacks.ModelCheckpoint


class Module(L.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job = job
        self.net = job.network()

    def forward(self, features):
        return self.net(features)

    def training_step(self, batch):
        return frameworks.loss(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", frameworks.loss(self(batch[0]), batch[1]))

    test_step = validation_step

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = self.job.optimizer(self.trainer.model)
        return [optimizer], [{"scheduler": frameworks.scheduler(optimizer), "interval": "step"}]


class Late(Module):
    def __init__(self, job):
        super().__init__(job)
        self.net = None

    def configure_model(self):
        self.net = self.net or self.job.network()


class Manual(Module):
    def __init__(self, job):
        super().__init__(job)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        optimizer = self.optimizers()
        steps = (index + 1) % self.job.accumulate == 0 or self.trainer.is_last_batch
        with optimizer.toggle_model(sync_grad=steps):
            self.manual_backward(super().training_step(batch) / self.job.accumulate)
        if steps:
            if self.job.clip:
                self.clip_gradients(optimizer, self.job.bound, self.job.clip)
            optimizer.step()
            optimizer.zero_grad()
            self.lr_schedulers().step()


class Trainer(L.Trainer):
    """A quiet trainer for a job."""

    def __init__(self, job=None, layout="row_wise", **options):
        defaults = {"accelerator": "cpu", "devices": world_size(), "max_epochs": 2, "logger": False}
        defaults["strategy"] = ShardwiseStrategy(lambda module: plan_for(module, layout))
        defaults |= {"enable_progress_bar": False, "enable_model_summary": False}
        # It would shuffle.
        defaults["use_distributed_sampler"] = False
        defaults["enable_checkpointing"] = "callbacks" in options
        if job:
            defaults |= {"accumulate_grad_batches": job.accumulate, "gradient_clip_val": job.bound}
            defaults["gradient_clip_algorithm"] = job.clip
            defaults["precision"] = "bf16-mixed" if job.bf16 else "32-true"
        super().__init__(**defaults | options)


def own_loader(samples=SAMPLES):
    """Return what `DistributedSampler` gives this rank, without the shuffling."""
    return loader(range(own_rank(), samples, world_size()))


def fit(module, trainer, **options):
    trainer.fit(module, own_loader(), **options)
    return full_state_dict(module.net)


def plain_loop(job, **options):
    return frameworks.plain_loop(job, own_loader(), **options)


@on_ranks(2)
@crossed(name=list(JOBS), kind=[Module, Manual], bf16=[False, True])
@launched
def test_a_fit_equals_the_plain_loop_bit_for_bit(rank, name, kind, bf16):
    job = replace(JOBS[name], bf16=bf16)
    trainer = Trainer(job if kind is Module else Job(accumulate=1, bf16=bf16))
    assert_same(fit(kind(job), trainer), plain_loop(job))


@on_ranks(2)
@pytest.mark.parametrize("name", ["norm", "fused"])
@pytest.mark.parametrize("layout", ["row_wise", "column_wise", *exhaustive("table_wise", "cached")])
@launched
def test_a_resumed_fit_equals_one_that_never_stopped(rank, name, layout, tmp_path):
    job = replace(JOBS[name], device="meta")
    saver = ModelCheckpoint(tmp_path, save_last=True)
    fit(Late(job), Trainer(job, max_epochs=1, callbacks=[saver]))
    trainer = Trainer(job, cached("row_wise", 0.9) if layout == "cached" else layout)
    resumed = fit(Late(job), trainer, ckpt_path=tmp_path / "last.ckpt")
    assert_same(resumed, plain_loop(job), exactly=layout == "row_wise")
    assert trainer.global_step == 6


@pytest.mark.parametrize("name", ["norm", "fused"])
def test_one_process_resumes_what_two_ranks_saved(name, tmp_path):
    job = JOBS[name]

    def save():
        fit(Module(job), trainer := Trainer(job, max_epochs=1))
        trainer.save_checkpoint(tmp_path)
        return plain_loop(job)

    expected = run(2, launched(save))[0]
    trainer, module = Trainer(job), Module(job)
    # A batch of four is the two ranks' batches of two.
    both = torch.utils.data.DataLoader(range(SAMPLES), 4, collate_fn=collate)
    trainer.fit(module, both, both, ckpt_path=tmp_path)
    assert (trainer.global_step, dist.is_initialized()) == (6, False)
    assert_same(full_state_dict(module.net), expected, exactly=False)


def test_manual_optimization_accumulates_fused_tables_in_one_process():
    job = Job(fused=True)
    assert_same(fit(Manual(job), Trainer()), plain_loop(job))


@on_ranks(2)
@pytest.mark.parametrize("kind", [Module, Manual])
@launched
def test_a_dense_layer_may_be_unused(rank, kind):
    job, strategy = Job(fused=True), ShardwiseStrategy(find_unused_parameters=True)
    module = kind(job)
    module.unused = torch.nn.Linear(1, 1)
    trainer = Trainer(job if kind is Module else None, strategy=strategy)
    assert_same(fit(module, trainer), plain_loop(job), exactly=False)


@peer.needs_torchrec
@pytest.mark.slow
@on_ranks(2)
@launched
def test_torchrecs_collections_are_sharded(rank):
    job = Job(clip="norm", torchrec=True, device="meta")
    assert_same(fit(Module(job), Trainer(job)), plain_loop(job))


@on_ranks(2)
@pytest.mark.parametrize("save_last", [True, "link"])
@launched
def test_model_checkpoint_keeps_the_best_and_the_last(rank, save_last, tmp_path):
    # Each rank has its own loss, and so its own name for the checkpoint.
    saver = ModelCheckpoint(tmp_path, "{epoch}-{loss:.5f}", "loss", save_last=save_last)
    module, trainer = Module(Job()), Trainer(Job(), max_epochs=3, callbacks=[saver])
    last = fit(module, trainer, val_dataloaders=own_loader())
    dist.barrier()
    best = Path(trainer.strategy.broadcast(saver.best_model_path))
    assert best.name.startswith("epoch=2")
    assert sorted(tmp_path.iterdir()) == [best, tmp_path / "last.ckpt"]
    for name in ("best", "last"):
        trainer.test(other := Module(Job()), own_loader(), ckpt_path=name, verbose=False)
        assert_same(full_state_dict(other.net), last)
    checkpoint.load(best, unsharded := Module(Job()), False)
    assert_same(unsharded.net.state_dict(), last)


@on_ranks(2)
@launched
def test_evaluation_gives_the_unsharded_results_though_one_rank_has_fewer_batches(rank):
    module, trainer, plain = Module(Job()), Trainer(use_distributed_sampler=True), Job().network()
    features, labels = collate(range(rank, 8, 2))
    expected = frameworks.loss(plain(features), labels).item()
    for evaluate in (trainer.validate, trainer.test):
        results = evaluate(module, loader(range(8)), verbose=False)
        assert results == [{"loss": pytest.approx(expected)}]
    sizes = (9, 4, 5)
    predictions = trainer.predict(module, [loader(range(size)) for size in sizes])
    assert list(map(len, predictions)) == [[3, 1, 2], [2, 1, 1]][rank]
    for size, scores in zip(sizes, predictions, strict=True):
        torch.testing.assert_close(torch.cat(scores), plain(collate(range(rank, size, 2))[0]))


@on_ranks(2)
@launched
def test_a_second_fit_takes_its_own_plan_and_averages_what_was_unfrozen(rank):
    job = Job()
    module = Module(job)
    module.net.head.requires_grad_(False)
    first = fit(module, Trainer(job, max_epochs=1))
    module.net.head.requires_grad_(True)
    second = fit(module, trainer := Trainer(job, "column_wise"))
    assert module.net.tables.embedding_bags["item"].weight.shape == (11, 2)
    (fresh := Module(job)).net.load_state_dict(first)
    assert_same(second, fit(fresh, Trainer(job, "column_wise")))
    trainer.fit_loop.max_epochs = 3
    assert not torch.equal(fit(module, trainer)["head.weight"], second["head.weight"])
    with pytest.raises(ValueError, match=r"sharded with batch_size=None, and this .*batch_size=4"):
        fit(module, Trainer(strategy=ShardwiseStrategy(batch_size=4)))


@on_ranks(2)
@launched
def test_a_module_that_is_built_again_is_sharded_again(rank):
    class Rebuilt(Module):
        def configure_model(self):
            self.net = self.job.network()

    module, trainer = Rebuilt(Job()), Trainer(Job())
    trainer.validate(module, loader(), verbose=False)
    assert_same(fit(module, trainer), plain_loop(Job()))


@on_ranks(2)
@launched
def test_fused_tables_need_no_other_optimizer(rank, tmp_path):
    class Frozen(Module):
        def configure_optimizers(self):
            return None

    def train(epochs, **options):
        module, trainer = Frozen(job), Trainer(job, max_epochs=epochs)
        module.net.head.requires_grad_(False)
        state = fit(module, trainer, **options)
        trainer.save_checkpoint(tmp_path / str(epochs))
        return state

    job = Job(fused=True)
    assert not torch.equal(*(train(n)["tables.embedding_bags.item.weight"] for n in (1, 2)))
    assert_same(train(2, ckpt_path=tmp_path / "1"), train(2))


@on_ranks(2)
@launched
def test_what_would_go_wrong_is_refused_on_every_rank(rank, tmp_path):
    job = Job(fused=True, clip="norm")
    with pytest.raises(ValueError, match="'item' is updated in backward, before gradient_clip_val"):
        fit(Module(job), Trainer(job))
    for saver in (
        L.callbacks.OnExceptionCheckpoint(tmp_path),
        ModelCheckpoint(tmp_path, save_on_exception=True),
    ):
        with pytest.raises(ValueError, match="would save on the one rank that raised"):
            fit(Module(Job()), Trainer(callbacks=[saver]))
    with pytest.raises(ValueError, match="WeightAveraging averages into a copy"):
        fit(Module(Job()), Trainer(callbacks=[L.callbacks.WeightAveraging()]))
    with pytest.raises(ValueError, match="plugin AsyncCheckpointIO would not be used"):
        fit(Module(Job()), Trainer(plugins=[L.plugins.AsyncCheckpointIO()]))
    for method in ("fit", "validate", "test"):
        evaluate = getattr(Trainer(), method)
        with pytest.raises(ValueError, match=r"the ranks have \[3, 2\] \w+ batches"):
            evaluate(Module(Job()), own_loader(9))
    module = Module(Job())
    module.net = shard(module.net, "row_wise")
    with pytest.raises(TypeError, match=r"use sharding\.interop\.lightning\.ShardwiseStrategy"):
        fit(module, Trainer(strategy="ddp"))


@on_ranks(2)
@launched
def test_checkpoints_that_cannot_be_honoured_are_refused_on_every_rank(rank, tmp_path):
    module, trainer = Module(Job()), Trainer(max_epochs=1)
    state = fit(module, trainer)
    trainer.save_checkpoint(tmp_path / "weights", weights_only=True)
    with pytest.raises(KeyError, match="checkpoint contains only the model"):
        fit(Module(Job()), Trainer(), ckpt_path=tmp_path / "weights")
    checkpoint.save(tmp_path / "plain", module)
    with pytest.raises(checkpoint.CheckpointError, match="was not saved by a trainer"):
        fit(Module(Job()), Trainer(), ckpt_path=tmp_path / "plain")
    with pytest.raises(FileNotFoundError):
        fit(Module(Job()), Trainer(), ckpt_path=tmp_path / "absent")

    module.on_save_checkpoint = lambda saved: saved.update(share=Fraction(1, 3))
    trainer.save_checkpoint(tmp_path / "object")
    with pytest.raises(UnpicklingError, match="Weights only load failed"):
        fit(Module(Job()), Trainer(), ckpt_path=tmp_path / "object")
    trusting = {"ckpt_path": tmp_path / "object", "weights_only": False}
    assert_same(fit(Module(Job()), Trainer(max_epochs=1), **trusting), state)

    if rank == 0:
        module.on_save_checkpoint = lambda saved: saved["state_dict"].update(mean=torch.ones(1))
    with pytest.raises(ValueError, match="on_save_checkpoint put 'mean' in"):
        trainer.save_checkpoint(tmp_path / "edited")


def test_another_strategys_file_gives_its_weights_but_cannot_be_resumed(tmp_path):
    path, trainer = tmp_path / "unsharded.ckpt", Trainer(strategy="auto", max_epochs=1)
    expected = fit(Module(Job()), trainer)
    trainer.save_checkpoint(path)
    Trainer().test(module := Module(Job()), loader(), ckpt_path=path, verbose=False)
    assert_same(full_state_dict(module.net), expected)
    with pytest.raises(checkpoint.CheckpointError, match="cannot resume from a file"):
        fit(Module(Job()), Trainer(), ckpt_path=path)


@pytest.mark.parametrize("precision", ["16-true", "bf16-true", "64-true", "16-mixed"])
def test_other_precisions_are_refused(precision):
    options = {"precision": precision}
    if precision == "16-mixed":
        # On CPU Lightning itself would turn this one into BF16.
        options = {"plugins": [L.plugins.MixedPrecision(precision, "cpu")]}
    with pytest.raises(ValueError, match=f"does not support precision '{precision}'"):
        Trainer(**options)


@pytest.mark.parametrize("name", ["start_method", "device"])
def test_arguments_that_would_do_nothing_are_refused(name):
    with pytest.raises(TypeError, match=f"no argument '{name}'"):
        ShardwiseStrategy(**{name: None})


PROGRAM = """
import functools, sys
from tests.sharding.interop.test_lightning import *

assert "accelerate" not in sys.modules
folder, job = sys.argv[1], Job(fused=True, device="meta")
Trainer = functools.partial(Trainer, devices=2, use_distributed_sampler=True)
trainer = Trainer(job, max_epochs=1, callbacks=[ModelCheckpoint(folder, "first")])
trainer.fit(Late(job), loader())
strategy = ShardwiseStrategy()
trainer, module = Trainer(job, strategy=strategy), Late(job)
trainer.fit(module, loader(), ckpt_path=f"{folder}/first.ckpt")
Trainer(job).fit(unbroken := Late(job), loader())
assert_same(full_state_dict(module), full_state_dict(unbroken), exactly=False)
print("resumed on", trainer.world_size)
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.parametrize("launcher", [*slow("lightning"), *exhaustive("torchrun")])
def test_a_launched_job_resumes_under_the_planners_plan(launcher, tmp_path, monkeypatch):
    (program := tmp_path / "train.py").write_text(PROGRAM)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    if launcher == "torchrun":
        printed = torchrun(program, tmp_path)
    else:
        command = [sys.executable, program, tmp_path]
        printed = subprocess.check_output(command, text=True, timeout=280)
    assert printed.count("resumed on") == 2
