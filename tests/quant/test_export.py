"""An exported program that calls the tuned kernels."""

import io
from unittest import mock

import pytest
import torch
from torch import nn
from torch.export import Dim

import quant.modules
from quant import quantize_inference_model, use_kernels_in_export
from sharding import (
    DynamicIds,
    EmbeddingCollection,
    EmbeddingConfig,
    InputError,
    KeyedJaggedTensor,
    PoolingType,
)
from tests.support.models import T, U, assert_equal, collection


class Served(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = collection(T=T, U=U, config={"pooling": PoolingType.MEAN, "padding_idx": 2})
        self.lists = collection(False, U=U, config={"hash_ids": True})

    def forward(self, ids, lengths):
        features = KeyedJaggedTensor(["U", "T"], ids, lengths=lengths.flatten())
        lists = self.lists(features)["U"]
        return {"bags": self.bags(features).values(), "rows": lists.values(), "n": lists.lengths()}


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_a_saved_program_gives_the_models_bits_through_its_kernels(strict):
    model = quantize_inference_model(Served(), per_table_weight_dtype={"U": torch.quint4x2})
    example, file = (torch.arange(5), torch.tensor([[2, 1], [0, 2]])), io.BytesIO()
    options = {"dynamic_shapes": ({0: Dim("ids")}, {1: Dim("batch")}), "strict": strict}
    torch.export.save(torch.export.export(use_kernels_in_export(model), example, **options), file)
    program = torch.export.load(file).module()
    given = torch.tensor([7, 2, 2, 0, 1, 2, 6]), torch.tensor([[0, 3, 1], [2, 0, 1]])
    with mock.patch.object(
        quant.modules, "look_up_alone", wraps=quant.modules.look_up_alone
    ) as spy:
        found = program(*given)
    assert spy.call_count == 2
    assert_equal(found, model(*given))
    with pytest.raises(InputError, match="feature 'T' has id 9"):
        program(torch.tensor([0, 9]), torch.tensor([[1, 0], [0, 1]]))
    for table in program.parameters():
        table.data = torch.zeros_like(table)
    assert not program(*given)["bags"].any()


def test_the_first_format_of_a_programs_description_is_read():
    table = next(quantize_inference_model(collection(T=T)).parameters())
    description = (
        '{"format": "shardwise exported collection", "version": 1, "tables": [{"num_embeddings": '
        '8, "embedding_dim": 2, "name": "T", "feature_names": ["T"], "padding_idx": null, '
        '"hash_ids": false, "data_type": "INT8", "pooling": "SUM"}], "is_weighted": false}'
    )
    features = KeyedJaggedTensor(["T"], torch.tensor([0, 7]), lengths=torch.tensor([2]))
    given = "T\x1f\x1e", 1, features.values(), None, features.lengths(), None, None, None
    form = [2], True, False, torch.float32
    (found,) = torch.ops.shardwise.quantized_lookup(*given, *form, [table], description)
    assert_equal(found, quantize_inference_model(collection(T=T))(features).values())


def test_models_that_the_operator_cannot_serve_are_refused():
    with pytest.raises(ValueError, match="no unsharded quantized collection"):
        use_kernels_in_export(Served())
    dynamic = EmbeddingCollection([EmbeddingConfig(128, 4, "T", dynamic=DynamicIds())])
    with pytest.raises(ValueError, match=r"table 'T' .* is dynamic"):
        use_kernels_in_export(quantize_inference_model(dynamic))
