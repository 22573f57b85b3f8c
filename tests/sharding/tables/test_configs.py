"""Tables that make no sense are refused when they are described."""

import pytest

from sharding import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingConfig


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_embeddings": 0}, "num_embeddings must be an integer of at least 1, got 0"),
        ({"embedding_dim": 2.5}, "embedding_dim must be an integer"),
        ({"feature_names": "f"}, r"must be a list, as in \['f'\]"),
        ({"feature_names": ["f", "f"]}, "lists feature 'f' 2 times"),
        ({"weight_init_min": 1}, "set both"),
        ({"padding_idx": 8}, "padding_idx 8 is outside its 8 rows"),
        ({"padding_idx": 0, "hash_ids": True}, "would hash to padding_idx"),
        ({"pooling": "mean"}, "pooling must be"),
        ({"data_type": "FP16"}, "data_type must be"),
        ({"use_virtual_table": True}, "does not support use_virtual_table=True; use dynamic"),
        ({"num_embeddings_post_pruning": 4}, "does not support num_embeddings_post_pruning=4"),
        ({"name": "a.b"}, "without dots"),
        ({"name": "items"}, "rename the table"),
    ],
)
def test_a_bad_table_is_named(options, message):
    fields = {"num_embeddings": 8, "embedding_dim": 2, "name": "T"} | options
    with pytest.raises(ValueError, match=message):
        EmbeddingBagCollection([EmbeddingBagConfig(**fields)])


def test_a_bad_list_of_tables_is_refused():
    with pytest.raises(ValueError, match="at least one table"):
        EmbeddingBagCollection([])
    with pytest.raises(ValueError, match="table 'T' 2 times"):
        EmbeddingBagCollection([EmbeddingBagConfig(8, 2, "T")] * 2)
    with pytest.raises(TypeError, match="takes EmbeddingBagConfigs"):
        EmbeddingBagCollection([EmbeddingConfig(8, 2, "T")])
