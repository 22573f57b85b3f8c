"""A collection alone, whose shards are filled from a pretrained table, tuned and gathered."""

import torch
import torch.distributed as dist
import torchrec
from common import CPU, report, start, values_for
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology

options, pretrained = start(layout="table_wise"), values_for("pretrained", (101, 8))
config = torchrec.EmbeddingBagConfig(101, 8, "words", pooling=torchrec.PoolingType.MEAN)
collection = torchrec.EmbeddingBagCollection([config], device=torch.device("meta"))
fused_params = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.05, "eps": 0.01}
sharders = [EmbeddingBagCollectionSharder(fused_params=fused_params)]
plan = EmbeddingShardingPlanner(
    topology=Topology(world_size=dist.get_world_size(), compute_device="cpu"),
    constraints={"words": ParameterConstraints(sharding_types=[options.layout])},
).collective_plan(collection, sharders, dist.group.WORLD)
model = torchrec.distributed.DistributedModelParallel(collection, None, CPU, plan, sharders)

(table,) = model.state_dict().values()
for shard in table.local_shards():
    (top, left), (rows, width) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
    shard.tensor.copy_(pretrained[top : top + rows, left : left + width])

losses = []
torch.manual_seed(dist.get_rank())
for _ in range(20):
    lengths = torch.randint(4, (8,), dtype=torch.int32)
    ids = torch.randint(101, (int(lengths.sum()),))
    pooled = model(torchrec.KeyedJaggedTensor(["words"], ids, lengths=lengths)).wait()
    losses.append((pooled.values() - 1).square().mean())
    losses[-1].backward()

tuned = torch.zeros(table.metadata().size)
table.gather(0, tuned if dist.get_rank() == 0 else None)
report(options, model, losses=torch.stack(losses).detach(), weights={"words": tuned})
