"""Plan, shard, train, quantize and serve a self-attentive next-item model.

    torchrun --standalone --nproc-per-node 2 examples/next_item.py [--data ratings.csv] [--dynamic]

The item table is both the input and the output layer, and no rank ever holds all of it. Each user's
last item is held out, and ranked among all items that the user has not yet met.
"""

import argparse
import math
from functools import partial
from typing import Any

import numpy as np
import torch
from histories import TOP, Lists, Task, add_data_options, read_data
from job import place_in_job, run_in_job
from ratings import DataError, Histories, at_least, local_path
from reporting import Report, add_output_options, table_bytes
from torch import Tensor, nn

from planner import EmbeddingShardingPlanner, ParameterConstraints
from quant import quantize_inference_model
from sharding import (
    DistributedModelParallel,
    DynamicIds,
    EmbeddingCollection,
    EmbeddingConfig,
    JaggedTensor,
    KeyedJaggedTensor,
)
from sharding.calibration import measure_topology
from sharding.optim import RowWiseAdagrad, apply_optimizer_in_backward
from sharding.retrieval import softmax_loss, top_k

DIM, WINDOW, GLOBAL_BATCH, NEGATIVES, TEMPERATURE = 64, 32, 64, 512, 0.1
# The latest items of a history that are never its negatives. More would slow the step.
MET = 128
SAVE_EVERY = 100


class NextItem(nn.Module):
    """A causal transformer over a user's latest items, in the manner of SASRec."""

    # Whether items are scored by cosine. A checkpoint may say that they are by dot product.
    normalize = True

    def __init__(self, items: int, dynamic: DynamicIds | None = None) -> None:
        super().__init__()
        bounds: dict[str, Any] = {"weight_init_min": -0.05, "weight_init_max": 0.05}
        tables = [
            EmbeddingConfig(items, DIM, "item", dynamic=dynamic, **bounds),
            EmbeddingConfig(WINDOW, DIM, "position", **bounds),
        ]
        # On `meta` a table takes no memory until each rank builds its own part.
        self.tables = EmbeddingCollection(tables, device="meta")
        self.norm_in, self.norm_out = nn.LayerNorm(DIM), nn.LayerNorm(DIM)
        self.drop_items, self.dropout = nn.Dropout1d(0.2), nn.Dropout(0.15)
        self.block = nn.TransformerEncoderLayer(
            DIM, 2, 2 * DIM, dropout=0.0, batch_first=True, norm_first=True
        )

    def forward(self, windows: Lists) -> Tensor:
        """Return the state after each item of each window, which is a query for the next."""
        positions = [np.arange(len(window)) for window in windows]
        features = {"item": jagged(windows), "position": jagged(positions)}
        found = self.tables(KeyedJaggedTensor.from_jt_dict(features))
        steps = found["item"].to_padded_dense(WINDOW) + found["position"].to_padded_dense(WINDOW)
        mask = nn.Transformer.generate_square_subsequent_mask(WINDOW, device=steps.device)
        states = self.block(
            self.dropout(self.norm_in(self.drop_items(steps))), mask, is_causal=True
        )
        is_real = torch.arange(WINDOW, device=steps.device) < found["item"].lengths()[:, None]
        return self.norm_out(states[is_real])


def jagged(lists: Lists) -> JaggedTensor:
    """Return some lists of ids as one tensor."""
    values = torch.from_numpy(np.concatenate([np.zeros(0, np.int64), *lists]))
    return JaggedTensor(values, lengths=torch.tensor(list(map(len, lists)), dtype=torch.int64))


def build_model(items: int, device: torch.device, *, dynamic: bool = False) -> Any:
    """Plan and shard the model."""
    model = NextItem(items, DynamicIds() if dynamic else None)
    apply_optimizer_in_backward(RowWiseAdagrad, model.tables.parameters(), {"lr": 0.06})
    planner = EmbeddingShardingPlanner(
        topology=measure_topology(device),
        batch_size=max(GLOBAL_BATCH // place_in_job()[1], 1),
        constraints={
            # This table would fit on every rank. It is split because a real one would not.
            "item": ParameterConstraints(["row_wise"], pooling_factors=[2 * WINDOW]),
            "position": ParameterConstraints(pooling_factors=[WINDOW]),
        },
    )
    return DistributedModelParallel(model, device=device, plan=planner.collective_plan(model))


def train(model: Any, task: Task, options: argparse.Namespace, report: Report) -> None:
    """Train on random windows, with a sampled softmax over the item table."""
    dense = [param for name, param in model.named_parameters() if not name.startswith("tables.")]
    optimizers = [torch.optim.Adam(dense, lr=2e-3), model.fused_optimizer]
    done, generator = task.resume(path := options.checkpoint, model, optimizers, options.seed)
    steps = options.steps or max(1600 if options.data else 600, done)
    if done > steps:
        raise DataError(f"{path} is at step {done:,}; raise --steps to that")
    if done:
        report.print(f"Resumed at step {done:,} of {steps:,} from {path}")
    # The checkpoint restores each group's first rate, so the step is all that a schedule needs.
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(
            each, lambda step: (1 + math.cos(math.pi * step / steps)) / 2, last_epoch=done - 1
        )
        for each in optimizers
    ]
    for step in report.progress(range(done + 1, steps + 1), "training", steps - done):
        histories = task.sample(generator, max(GLOBAL_BATCH // place_in_job()[1], 1), WINDOW + 1)
        queries = model([each[:-1][-WINDOW:] for each in histories])
        targets = jagged([each[1:][-WINDOW:] for each in histories]).values()
        # What a user has met is never recommended, so it need not be scored low.
        met = [each[:end][-MET:] for each in histories for end in range(1, len(each))[-WINDOW:]]
        loss = softmax_loss(
            model.module.tables,
            "item",
            queries,
            targets,
            negatives=NEGATIVES,
            exclude=jagged(met),
            distribution=task.distribution,
            temperature=TEMPERATURE if model.module.normalize else 1,
            normalize=model.module.normalize,
        )
        loss.backward()
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        report.record_loss("training", step, loss.item())
        if path and (step % SAVE_EVERY == 0 or step == steps):
            task.save(path, model, optimizers, step, generator)


@torch.inference_mode()
def recommend(model: Any, histories: Lists, excluded: Lists) -> np.ndarray:
    """Return the best ids for each history. Collective, also for a rank that has none."""
    windows = [history[-WINDOW:] for history in histories]
    queries = model.eval()(windows)[jagged(windows).offsets()[1:] - 1]
    tables, normalize = model.module.tables, model.module.normalize
    _, ids = top_k(tables, "item", queries, TOP, exclude=jagged(excluded), normalize=normalize)
    return ids.cpu().numpy()


def run(data: Histories, options: argparse.Namespace, device: torch.device) -> None:
    """Do the whole job on this rank."""
    task = Task(data, options)
    report, metrics = (
        Report(options, str(task)),
        {"popularity": task.evaluate(task.most_popular)[0]},
    )
    torch.manual_seed(options.seed)
    model = build_model(task.rows, device, dynamic=options.dynamic)
    report.print(f"\nPlan for {place_in_job()[1]} rank(s) on {device.type}:\n{model.plan}\n")
    train(model, task, options, report)
    dynamic, sizes = report.dynamic_tables(model), {"float": table_bytes(model.module.tables)}
    metrics["float"], _ = task.evaluate(partial(recommend, model))

    model = quantize_inference_model(model, quantization_dtype=torch.qint8)
    metrics["int8"], best = task.evaluate(partial(recommend, model))
    sizes["int8"] = table_bytes(model.module.tables)
    report.print_metrics("model", metrics, table_bytes_per_rank=sizes)
    report.print(f"\nINT8 {task.describe(best)}")
    report.write(metrics | dynamic, metrics)


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    """Return the command line's options, or end."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add_data_options(parser)
    add("--steps", type=at_least(1), help="training steps (default 1600, or 600 without --data)")
    add("--checkpoint", type=local_path, metavar="DIR", help="save now and then, and resume")
    add_output_options(parser)
    return parser.parse_args(arguments)


def main() -> None:
    """Read the options and the data, join the job, and run."""
    data = read_data(options := parse_options())
    run_in_job(partial(run, data, options))


if __name__ == "__main__":
    main()
