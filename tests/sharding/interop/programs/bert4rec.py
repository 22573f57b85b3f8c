"""A masked-item transformer over a sequence table, with warmup, which reloads each rank's file."""

import torch
import torch.distributed as dist
from common import CPU, report, set_weights, start
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.model_parallel import DistributedModelParallel as DMP
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

ITEMS, LENGTH = 50, 6


class RowWiseSharder(EmbeddingCollectionSharder):
    def sharding_types(self, compute_device_type):
        return ["row_wise"]


class Bert4Rec(nn.Module):
    def __init__(self):
        super().__init__()
        self.ec = EmbeddingCollection([EmbeddingConfig(ITEMS, 8, "item")], device=CPU)
        self.positions = nn.Parameter(torch.zeros(LENGTH, 8))
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.out, self.unused = nn.Linear(8, ITEMS), nn.Linear(2, 2)

    def forward(self, features):
        rows = self.ec(features)["item"]
        padded = torch.ops.fbgemm.jagged_2d_to_dense(rows.values(), rows.offsets(), LENGTH)
        return self.out(self.encoder(padded + self.positions))


def loss_of_batch():
    items = torch.randint(1, ITEMS, (4, LENGTH))
    masked = items.where(torch.rand(items.shape) > 0.3, 0)
    lengths = torch.full((4,), LENGTH, dtype=torch.int32)
    scores = model(KeyedJaggedTensor.from_lengths_sync(["item"], masked.flatten(), lengths))
    return nn.functional.cross_entropy(scores.flatten(0, 1), items.flatten())


options = start(optimizer="EXACT_ADAGRAD")
fused_params = {"optimizer": EmbOptimType[options.optimizer], "learning_rate": 0.1, "eps": 1e-4}
model = DMP(module=Bert4Rec(), device=CPU, sharders=[RowWiseSharder(fused_params)])
set_weights(model)
dense = KeyedOptimizerWrapper(
    dict(in_backward_optimizer_filter(model.named_parameters())),
    lambda params: torch.optim.Adam(params, eps=1e-4),
)
stages = [WarmupStage(WarmupPolicy.LINEAR, 5, 0.1), WarmupStage(WarmupPolicy.POLY, 40, 2)]
optimizer = WarmupOptimizer(CombinedOptimizer([model.fused_optimizer, dense]), stages, lr=0.05)

losses, file = [], options.folder / f"model{dist.get_rank()}.pt"
torch.manual_seed(dist.get_rank())
for step in range(20):
    optimizer.zero_grad()
    losses.append(loss_of_batch())
    losses[-1].backward()
    optimizer.step()
    if step == 10:
        torch.save(model.state_dict(), file)
model.load_state_dict(torch.load(file, weights_only=False))
with torch.no_grad():
    losses.append(loss_of_batch())
report(options, model, losses=torch.stack(losses).detach())
