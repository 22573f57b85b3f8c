"""A DLRM with the default plan, an optimizer in backward and the pipeline."""

import torch
from common import CPU, report, set_weights, start
from torchrec.datasets.random import RandomRecDataset
from torchrec.distributed import TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.modules.embedding_configs import EmbeddingBagConfig
from torchrec.modules.embedding_modules import EmbeddingBagCollection
from torchrec.optim import KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

options, keys, rows = start(), ["site", "ad", "hour"], 60_000
tables = [EmbeddingBagConfig(rows, 16, f"t_{key}", feature_names=[key]) for key in keys]
collection = EmbeddingBagCollection(tables, device=torch.device("meta"))
task = DLRMTrain(DLRM(collection, 4, [8, 16], [8, 1], dense_device=CPU))
apply_optimizer_in_backward(RowWiseAdagrad, task.model.sparse_arch.parameters(), {"lr": 0.1})
sharder = EmbeddingBagCollectionSharder(qcomm_codecs_registry=None)
model = DistributedModelParallel(module=task, device=CPU, sharders=[sharder])
set_weights(model)

optimizer = KeyedOptimizerWrapper(
    dict(model.named_parameters()), lambda params: torch.optim.Adagrad(params, lr=0.05, eps=1e-4)
)
pipeline = TrainPipelineSparseDist(model, optimizer, CPU)
seed = torch.distributed.get_rank()
dataset = RandomRecDataset(keys, 16, 50, ids_per_feature=2, num_dense=4, manual_seed=seed)
batches = iter(dataset)
report(options, model, losses=torch.stack([pipeline.progress(batches)[0] for _ in range(20)]))
