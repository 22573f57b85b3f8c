"""Train sharded tables under a transformer that is itself split over a mesh.

    torchrun --standalone --nproc-per-node 4 examples/hybrid_parallel.py --mesh fsdp=2,model=2

The mesh and the strategy change speed and memory. The losses stay the same, to rounding.
"""

import argparse
from collections import OrderedDict

import numpy as np
import torch
import torch.nn.functional as F
from job import place_in_job, run_in_job
from ratings import DataError, Histories, generate_histories, local_path, read_histories
from rich.console import Console
from torch import Tensor, nn

from sharding import (
    DistributedModelParallel,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    checkpoint,
)
from sharding.dense import (
    DenseLayout,
    DistModel,
    MeshRule,
    PartitionSpec,
    Specs,
    Strategy,
    shard_dense,
    to_static,
    transformer_specs,
)
from sharding.optim import Adam

DIM, HEADS, BLOCKS, WINDOW, GLOBAL_BATCH = 64, 4, 2, 32, 48
REPORT_EVERY = 20
NO_TARGET = -100


class Inputs(nn.Module):
    """Each history's items as `[batch, WINDOW, dim]`. Padding keeps the shapes after it fixed."""

    def __init__(self, items: int, dim: int) -> None:
        super().__init__()
        table = EmbeddingConfig(items, dim, "item", weight_init_min=-0.1, weight_init_max=0.1)
        self.tables = EmbeddingCollection([table], device="meta")
        self.positions = nn.Parameter(0.02 * torch.randn(WINDOW, dim))

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        """Return the items' rows plus their positions'."""
        return self.tables(features)["item"].to_padded_dense(WINDOW) + self.positions


class Attention(nn.Module):
    """Causal self-attention, written for one device."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(dim, dim) for _ in range(4))

    def forward(self, steps: Tensor) -> Tensor:
        """Return the attention output, `[batch, WINDOW, dim]`."""
        heads = [
            project(steps).unflatten(2, (HEADS, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        ]
        mixed = F.scaled_dot_product_attention(heads[0], heads[1], heads[2], is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    """A transformer layer."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.attention = Attention(dim)
        up, down = nn.Linear(dim, 4 * dim), nn.Linear(4 * dim, dim)
        self.ffn = nn.Sequential(OrderedDict(up=up, gelu=nn.GELU(), down=down))

    def forward(self, steps: Tensor) -> Tensor:
        """Return the steps after attention and the feed-forward layers."""
        steps = steps + self.attention(self.norm1(steps))
        return steps + self.ffn(self.norm2(steps))


def build(
    items: int, mesh: dict[str, int], strategy: Strategy, device: torch.device, dim: int = DIM
) -> tuple[DistModel, DenseLayout, Adam]:
    """Shard the tables by a plan and the transformer by specs. Collective."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(inputs=Inputs(items, dim))
    layers |= {f"block{number}": Block(dim) for number in range(BLOCKS)}
    layers["head"] = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, items))
    model = DistributedModelParallel(nn.Sequential(layers), device=device, optimizer=Adam)
    specs = transformer_specs(model, feed_forward="*.ffn", attention="*.attention")
    # Each Gloo collective is slow, so one all-reduce beats a reduce-scatter and an all-gather.
    whole = PartitionSpec(("data", "fsdp"), "seq", None)
    rule = MeshRule("gloo", specs=Specs(outputs={"*.ffn.down": whole, "*.attention.out": whole}))
    layout = shard_dense(model, mesh, specs, rules=[rule])
    optimizer = Adam(model.parameters(), lr=5e-3, eps=1e-6)
    return to_static(model, None, next_item_loss, optimizer, strategy), layout, optimizer


def next_item_loss(scores: Tensor, targets: Tensor) -> Tensor:
    """Return the mean of the histories' losses, which does not depend on how a batch is cut."""
    losses = F.cross_entropy(scores.flatten(0, 1), targets.flatten(), reduction="none")
    return (losses.view_as(targets).sum(1) / (targets != NO_TARGET).sum(1)).mean()


def make_batch(
    data: Histories, step: int, layout: DenseLayout, device: torch.device
) -> tuple[KeyedJaggedTensor, Tensor]:
    """Return this rank's part of a step's batch. Step 0 is of users that training never sees."""
    generator, held_out = np.random.default_rng(step), len(data.sequences) // 10 + 1
    users = generator.integers(
        *((held_out, len(data.sequences)) if step else (0, held_out)), GLOBAL_BATCH
    )
    own = users[layout.batch_rank :: layout.batch_ranks]
    windows = [torch.from_numpy(data.sequences[user][-WINDOW - 1 :]).long() for user in own]
    targets = torch.full((len(own), WINDOW), NO_TARGET)
    for row, window in zip(targets, windows, strict=True):
        row[: len(window) - 1] = window[1:]
    lengths = torch.tensor([len(window) - 1 for window in windows])
    ids = torch.cat([window[:-1] for window in windows])
    return KeyedJaggedTensor(["item"], ids, lengths=lengths).to(device), targets.to(device)


def run(data: Histories, options: argparse.Namespace, device: torch.device) -> None:
    """Do the whole job on this rank."""
    rank, ranks = place_in_job()
    console = Console(quiet=rank > 0, markup=False, highlight=False, soft_wrap=True)
    mesh = options.mesh or {"fsdp": -1, "model": 2 - ranks % 2}
    torch.manual_seed(0)
    try:
        strategy = Strategy(
            sharding_stage=options.stage,
            gradient_merge=options.merge,
            mixed_precision=torch.bfloat16 if options.bf16 else None,
            max_grad_norm=1.0,
            pipeline_schedule="1F1B" if mesh.get("pipeline", 1) != 1 else None,
            compile_backend=None if options.eager else "inductor",
        )
        static, layout, optimizer = build(len(data.item_names), mesh, strategy, device)
    except ValueError as error:
        raise DataError(str(error)) from None
    if GLOBAL_BATCH % layout.batch_ranks or HEADS % mesh.get("model", 1) or len(data.sequences) < 2:
        raise DataError(
            f"the mesh must divide a batch of {GLOBAL_BATCH} and {HEADS} heads, and the data must "
            f"have at least 2 users"
        )
    console.print(f"Tables:\n{static.model.plan}\n\nDense layers on rank 0:\n{layout}\n")
    done = 0
    if options.checkpoint and checkpoint.exists(options.checkpoint):
        done = checkpoint.load(options.checkpoint, static.model, optimizer).extras
        console.print(f"Resumed at step {done} from {options.checkpoint}")
    for step in range(done + 1, options.steps + 1):
        calls = range((step - 1) * options.merge + 1, step * options.merge + 1)
        loss = torch.stack(
            [static(*make_batch(data, call, layout, device)) for call in calls]
        ).mean()
        if step % REPORT_EVERY == 0 or step in (done + 1, options.steps):
            console.print(f"step {step:4}  loss {loss:.4f}")
    if options.checkpoint:
        checkpoint.save(
            options.checkpoint, static.model, optimizer, extras=max(done, options.steps)
        )
    features, targets = make_batch(data, 0, layout, device)
    console.print(f"held-out loss {static.eval()(features, targets):.4f}")
    scores = static.predict()(features)[0, features.lengths()[0] - 1]
    best = [data.item_names[item] for item in scores.topk(min(3, len(scores))).indices]
    console.print(f"Next for a held-out user: {'; '.join(best)}")


def mesh_shape(text: str) -> dict[str, int]:
    """Return the mesh that `--mesh` describes."""
    return {axis: int(size) for axis, size in (part.split("=") for part in text.split(","))}


def main() -> None:
    """Read the options and the data, join the job, and run."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--mesh",
        type=mesh_shape,
        metavar="AXIS=SIZE,...",
        help="of pipeline, data, fsdp, seq and model",
    )
    parser.add_argument("--stage", type=int, default=0, help="the optimizer's stage, 0 to 3")
    parser.add_argument("--merge", type=int, default=1, help="batches a step (default 1)")
    parser.add_argument("--steps", type=int, default=100, help="training steps (default 100)")
    parser.add_argument("--bf16", action="store_true", help="train in mixed precision")
    parser.add_argument("--eager", action="store_true", help="do not compile")
    parser.add_argument("--data", type=local_path, metavar="FILE", help="MovieLens ratings")
    parser.add_argument(
        "--checkpoint", type=local_path, metavar="DIR", help="resume, and save at the end"
    )
    options = parser.parse_args()

    def work(device: torch.device) -> None:
        run(
            read_histories(options.data) if options.data else generate_histories(0), options, device
        )

    run_in_job(work)


if __name__ == "__main__":
    main()
