"""The same weights, batches and steps give TorchRec's results, wherever TorchRec is right.

On CPU it is wrong for replicated tables and for row-wise Adagrad under column-wise, and it needs
equal batch sizes and dims that divide by four.
"""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import sharding
from benchmarks.sides import copy_into_torchrec
from sharding import full_state_dict, optim
from tests.support.models import trainer
from tests.support.options import crossed, slow
from tests.support.peer import needs_torchrec
from tests.support.ranks import on_ranks

pytestmark = needs_torchrec
FEATURES = ["f", "g", "h"]


def build(library, kind):
    shapes = [("a", 11, ["f", "g"]), ("b", 30, ["h"])]
    options = [
        {"name": name, "num_embeddings": rows, "embedding_dim": 48, "feature_names": features}
        for name, rows, features in shapes
    ]
    if kind == "sequence":
        module = library.EmbeddingCollection([library.EmbeddingConfig(**o) for o in options])
    else:
        pooling = library.PoolingType["MEAN" if kind == "mean" else "SUM"]
        configs = [library.EmbeddingBagConfig(**o, pooling=pooling) for o in options]
        module = library.EmbeddingBagCollection(configs, is_weighted=kind == "weighted")
    return torch.nn.ModuleDict({"sparse": module})


def wrap_in_torchrec(kind, layout, optimizer, options):
    import torchrec
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.types import ShardingPlan
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    model, ranks = build(torchrec, kind), dist.get_world_size()
    stock = getattr(torchrec.optim if optimizer == "RowWiseAdagrad" else torch.optim, optimizer)
    apply_optimizer_in_backward(stock, model.parameters(), options)
    where = {"table_wise": {"rank": ranks - 1}, "column_wise": {"ranks": list(range(ranks))}}
    placed = {name: getattr(sharding_plan, layout)(**where.get(layout, {})) for name in "ab"}
    plan = sharding_plan.construct_module_sharding_plan(
        model.sparse, placed, local_size=ranks, world_size=ranks, device_type="cpu"
    )
    return DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan({"sparse": plan})
    )


def step(library, model, kind, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1 if kind == "sequence" else 0, 4, (3 * 5,), generator=generator)
    values = torch.randint(11, (int(lengths.sum()),), generator=generator)
    weights = torch.randint(1, 4, values.shape, generator=generator).float()
    weights = weights if kind == "weighted" else None
    result = model.module.sparse(library.KeyedJaggedTensor(FEATURES, values, weights, lengths))
    result = result.wait() if hasattr(result, "wait") else result
    found = [result[name].values() if kind == "sequence" else result[name] for name in FEATURES]
    # Multiples of every bag length and world size, so that both sides' gradients are exact.
    factors = [72.0 * torch.randint(1, 4, each.shape, generator=generator) for each in found]
    torch.autograd.backward(found, factors)
    return found


@pytest.mark.slow_after_first
@on_ranks(2, *slow(1, 3, 4))  # Every worker takes seconds to import TorchRec.
@crossed(
    together=1,
    layout=("table_wise", "row_wise", "column_wise"),
    kind=("sequence", "sum", "mean", "weighted"),
)
def test_outputs_and_rows_match_torchrec(rank, layout, kind):
    import torchrec

    for optimizer, route in [("SGD", "rows"), ("Adagrad", "bags"), ("RowWiseAdagrad", "rows")]:
        if (optimizer, layout) == ("RowWiseAdagrad", "column_wise"):
            continue
        options = {"lr": 2**-9} if optimizer == "SGD" else {"lr": 0.25, "eps": 1e-8}
        kinds = getattr(optim, optimizer)
        ours, _ = trainer(build(sharding, kind), [layout, route], kinds, True, **options)
        theirs = wrap_in_torchrec(kind, layout, optimizer, options)
        copy_into_torchrec(full_state_dict(ours), theirs)
        for seed in range(10 * rank, 10 * rank + 3):
            assert_close(step(sharding, ours, kind, seed), step(torchrec, theirs, kind, seed))
        whole = full_state_dict(ours)
        for name, value in theirs.state_dict().items():
            for piece in value.local_shards():
                (top, left), (rows, columns) = piece.metadata.shard_offsets, piece.tensor.shape
                assert_close(whole[name][top : top + rows, left : left + columns], piece.tensor)
