"""A prefetched batch is used only while its strides and inverse indices are what they were."""

import pytest
import torch

from sharding import KeyedJaggedTensor, TrainPipelineSparseDist
from tests.support.models import T, U, assert_equal, collection, outputs, shard
from tests.support.ranks import on_ranks


def shared(strides=([2], [3]), keys=("T", "U")):
    options = {
        "stride_per_key_per_rank": torch.tensor(strides),
        "inverse_indices": (list(keys), torch.tensor([[0, 0, 1], [1, 0, 0]])),
    }
    lengths = torch.tensor([2, 1, 1, 0, 1])
    return KeyedJaggedTensor(["T", "U"], torch.arange(5), lengths=lengths, **options)


CHANGES = {
    "nothing": lambda features: None,
    "indices": lambda features: features.inverse_indices()[1].fill_(1),
    "strides": lambda features: features.copy_(shared(strides=([3], [2]))),
    "keys": lambda features: features.copy_(shared(keys=("U", "T"))),
}


@on_ranks(2)
@pytest.mark.parametrize("change", CHANGES)
def test_a_model_may_change_its_batch_before_the_lookup(rank, change):
    whole, model = collection(T=T, U=U), shard(collection(T=T, U=U), "row_wise").eval()

    def forward(features):
        if rank:
            CHANGES[change](features)
        return None, (model(features), whole(features))

    pipeline = TrainPipelineSparseDist(model, None, custom_model_fwd=forward)
    batches, calls = iter([shared() for _ in range(3)]), []
    input_dist = model.module.input_dist
    model.module.input_dist = lambda features: calls.append(features) or input_dist(features)
    for _ in range(3):
        assert_equal(*map(outputs, pipeline.progress(batches)))
    # The first batch is never prefetched.
    assert len(calls) == (1 if change == "nothing" else 3)
