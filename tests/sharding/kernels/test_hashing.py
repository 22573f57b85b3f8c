"""Stored tables depend on these values, so they must never change."""

import pytest
import torch

from sharding import EmbeddingCollection, EmbeddingConfig, hash_ids
from sharding.kernels.hashing import derive_key, hash_rows, uniform
from tests.support.models import batch

# The first outputs of SplitMix64 from seed 0.
DRAWS = (0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F)


def test_the_hash_is_splitmix64():
    assert hash_rows(torch.arange(3), 1_000_003).tolist() == [(d >> 1) % 1_000_003 for d in DRAWS]
    assert uniform(0, torch.arange(3)).tolist() == [(d >> 40) / 2**24 for d in DRAWS]


def test_patterned_ids_spread_evenly():
    counts = hash_rows(torch.arange(64_000) * 1024, 8).bincount()
    # Each row expects 8,000, with a deviation of 84.
    assert (counts - 8000).abs().max() < 400


def test_keys_depend_on_every_part():
    assert len({derive_key(1, "a"), derive_key(1, "b"), derive_key(2, "a"), derive_key("1a")}) == 4


def test_the_public_hash_gives_the_rows_that_a_hashed_table_reads():
    model = EmbeddingCollection([EmbeddingConfig(11, 2, "t", hash_ids=True)])
    ids = torch.tensor([[-7, 0], [5, 2**31 - 1]], dtype=torch.int32)
    rows = model.embeddings["t"].weight[hash_ids(ids, 11)]
    assert torch.equal(model(batch(t=ids.tolist()))["t"].values(), rows.flatten(0, 1))
    with pytest.raises(TypeError, match=r"tensor of integers, got torch.float32"):
        hash_ids(ids.float(), 11)
    with pytest.raises(ValueError, match="num_embeddings"):
        hash_ids(ids, 0)
