"""Every Python block of the manual runs, on two ranks, with the names that its page assumes."""

import contextlib
import itertools
import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn

import planner
import quant
import sharding
from sharding import checkpoint, optim
from sharding.dense import shard_dense
from tests.support import dense, peer
from tests.support.frameworks import launched
from tests.support.models import ROOT, torchrun
from tests.support.ranks import run

KEYS = ["item", "user", "tag"]
PAGES = {
    path.stem: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
BLOCKS = {name: re.findall(r"```python\n(.*?)```", text, re.DOTALL) for name, text in PAGES.items()}


class Model(nn.Module):
    def __init__(self, device=None):
        super().__init__()
        tables = [sharding.EmbeddingBagConfig(50, 8, name) for name in KEYS]
        self.tables, self.head = (
            sharding.EmbeddingBagCollection(tables, device=device),
            nn.Linear(24, 1),
        )

    def forward(self, batch):
        return self.head(self.tables(batch).values().float()).sum()


def plan_of(model, layout):
    layouts = dict.fromkeys(KEYS, layout)
    return planner.ShardingPlan(
        {"tables": planner.construct_module_sharding_plan(model.tables, layouts)}
    )


def names_for(page, block):
    names = {
        name: getattr(each, name)
        for each in (planner, sharding, optim, quant, checkpoint)
        for name in each.__all__
    }
    names |= {
        "torch": torch,
        "nn": nn,
        "dcp": dcp,
        "itertools": itertools,
        "checkpoint": checkpoint,
    }
    ids, lengths, model = torch.arange(6), torch.ones(3, 2, dtype=torch.int64), Model()
    batch = sharding.KeyedJaggedTensor(KEYS, ids, lengths=lengths.flatten())
    names |= dict.fromkeys(["batch", "next_batch", "first", "second"], batch)
    names |= dict.fromkeys(["loader", "micro_batches"], (batch, batch))
    names |= {"new_plan": plan_of(model, planner.column_wise()), "counts": torch.arange(50)}
    names["build_on_meta"] = lambda: Model("meta")
    if page == "dense":
        model = dense.recommender(1)
        model = model if "DistributedModelParallel(" in block else dense.wrap(model, 2)
        names |= {"specs": dense.preset(model), "loss_fn": F.mse_loss, "shard_dense": shard_dense}
        names["batches"] = lambda rank, _: [dense.samples(0, rank)]
    elif page == "frameworks":
        names |= {"build_model": lambda: Model("meta")}
        names["loader"] = torch.utils.data.DataLoader(range(8), 2, collate_fn=lambda _: batch)
    elif page == "serving":
        names |= {"KEYS": KEYS, "Dim": torch.export.Dim, "example": (ids, lengths)}
        if "saved_widths" in block:
            saved = quant.quantize_inference_model(Model(), quantization_dtype="int4")
            checkpoint.save("run-int4", sharding.DistributedModelParallel(saved))
    elif "load_torchrec_checkpoint" in block:
        theirs = peer.under_torchrec(peer.dlrm("SGD"), peer.their_plan(peer.dlrm("SGD")))
        dcp.save(theirs.state_dict(), checkpoint_id="torchrec-run")
        model = sharding.DistributedModelParallel(peer.dlrm())
        names["optimizer"] = optim.SGD(model.parameters())
    elif page == "retrieval":
        model = sharding.DistributedModelParallel(model, plan=plan_of(model, planner.row_wise()))
        names |= {"queries": torch.ones(2, 8), "targets": torch.arange(2)}
    elif page == "torchrec":
        names["torchrec_model"] = peer.dlrm()
    elif "FreqAware" in block:
        names |= {"counts": torch.ones(10**7), "per_sample_weights": torch.ones(26)}
        names |= dict.fromkeys(["ids", "offsets"], torch.arange(26))
    elif "Converter" in block:
        names |= {"top": torch.zeros(1, 2), "bottom": torch.ones(1, 2)}
    elif page != "planning" and "DistributedModelParallel(" not in block:
        layout = planner.row_wise(cache_ratio=0.5 if page == "cache" else None)
        model = sharding.DistributedModelParallel(model, plan=plan_of(model, layout))
        optimizer = optim.Adagrad(model.parameters())
        names |= {
            "optimizer": optimizer,
            "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 9),
        }
    return names | {"model": model}


def run_block(page, block, folder):
    # Compiling is tested elsewhere, and takes half a minute.
    with contextlib.chdir(folder), torch.compiler.set_stance("force_eager"):
        exec(block, names_for(page, block))
        dist.barrier()


@pytest.mark.parametrize(
    ("page", "number"),
    [
        pytest.param(page, number, marks=[peer.needs_torchrec] * (page == "torchrec"))
        for page, blocks in BLOCKS.items()
        for number in range(len(blocks) * (page != "README"))
    ],
)
def test_a_block_runs(page, number, tmp_path):
    play = run_block
    if page == "frameworks":
        library = re.search(r"sharding\.interop\.(\w+)", BLOCKS[page][number])
        pytest.importorskip(library[1])
        play = launched(run_block)
    assert run(2, play, page, BLOCKS[page][number], tmp_path) == [None, None]


@pytest.mark.slow
def test_the_readmes_program_runs_under_torchrun(tmp_path):
    (program,) = BLOCKS["README"]
    (tmp_path / "train.py").write_text(program)
    assert "1,000,000 x 64" in torchrun(tmp_path / "train.py")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    folder = ROOT if page == "README" else ROOT / "docs"
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        assert (folder / file).exists()
        if anchor:
            headings = re.findall(
                r"^#+ (.*)", PAGES[(folder / file).stem if file else page], re.MULTILINE
            )
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]
