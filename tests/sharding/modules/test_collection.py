"""The methods that the unsharded collections share."""

import pytest
import torch
from torch import nn

from quant import QuantEmbeddingCollection
from sharding import (
    DataType,
    DistributedModelParallel,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
)
from tests.support.models import T, assert_equal, collection, tables


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (EmbeddingBagCollection, EmbeddingBagConfig(9, 3, "T", DataType.BF16, padding_idx=1)),
        (EmbeddingCollection, EmbeddingConfig(9, 3, "T", init_fn=nn.init.normal_)),
        (QuantEmbeddingCollection, EmbeddingConfig(9, 3, "T", DataType.INT4)),
    ],
)
def test_resetting_gives_the_values_of_a_new_collection_in_place(kind, config):
    models = [kind([config]), kind([config], device="meta")]
    models[1].reset_parameters()
    models[1].to_empty(device="cpu")
    torch.manual_seed(5)
    expected = tables(kind([config]))
    for model in models:
        (weight,) = model.parameters()
        torch.manual_seed(5)
        model.reset_parameters()
        assert next(model.parameters()) is weight
        assert_equal(tables(model), expected)


def test_wrapping_keeps_a_table_whose_parent_resets_it_along_with_a_parameter_on_meta():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables, self.gain = collection(T=T), nn.Parameter(torch.empty(1, device="meta"))

        def reset_parameters(self):
            nn.init.ones_(self.gain)
            self.tables.reset_parameters()

    assert_equal(tables(DistributedModelParallel(Parent(), device="cpu")), {"T": T})


def test_torchrecs_choice_of_kernels_is_kept():
    model = EmbeddingCollection(
        [EmbeddingConfig(9, 3, "T")], None, False, True, {"row_wise": False}
    )
    assert model.use_gather_select()
    assert model.use_gather_select_per_sharding() == {"row_wise": False}
