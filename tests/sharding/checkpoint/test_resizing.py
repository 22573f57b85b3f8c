"""Loading a dynamic table at another capacity, and a static one into a larger table."""

import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from sharding import (
    CheckpointError,
    DynamicIds,
    EmbeddingCollection,
    EmbeddingConfig,
    checkpoint,
    dynamic_rows,
    optim,
)
from tests.support.dynamic import Beside, held, rows_of, sequences
from tests.support.models import assert_equal, cached, shard, tables
from tests.support.ranks import on_ranks

STORED = Path(__file__).with_name("stored") / "dynamic-1"


@on_ranks(3)
@pytest.mark.parametrize(
    ("old", "new", "layouts"),
    [
        (384, 768, ("column_wise", "row_wise")),
        (129, 387, ("table_wise", "brick")),
        (700, 300, ("brick", "data_parallel")),
        (512, 450, ("row_wise", "interleaved")),
    ],
)
def test_a_multiple_keeps_every_id_and_any_other_capacity_the_latest(
    rank, old, new, layouts, tmp_path
):
    configs = [EmbeddingConfig(old, 4, "t", feature_names=["t"], dynamic=DynamicIds())]
    pair = Beside(configs, layouts[0], optimizer="PartialRowWiseAdam", fused=new > 700)
    for _ in range(4):
        pair.step(500)
    checkpoint.save(tmp_path, pair.model, pair.optimizer)
    pair.build(layouts[1], capacity=new)
    dropped = pair.resize(new)
    assert bool(dropped) == bool(new % old)
    warns = pytest.warns(UserWarning, match=f"has dropped {dropped} ids")
    with warns if dropped else warnings.catch_warnings(action="error"):
        checkpoint.load(tmp_path, pair.model, pair.optimizer)
    pair.check_rows()
    pair.step(300)


def test_ids_follow_a_renamed_weight_and_are_skipped_with_one_that_does_not_fit(tmp_path):
    source = sequences()
    rows_of(source, 5, 6)
    checkpoint.save(tmp_path, source)
    renamed = EmbeddingCollection([EmbeddingConfig(8, 2, "u", dynamic=DynamicIds())])
    checkpoint.load(tmp_path, renamed, rename={"embeddings.t.weight": "embeddings.u.weight"})
    assert_close(dynamic_rows(renamed, "u"), dynamic_rows(source, "t"), rtol=0, atol=0)
    wider = sequences(dim=3)
    assert checkpoint.load(tmp_path, wider, strict=False).mismatched_keys == ["embeddings.t.weight"]
    assert held(wider) == []


@pytest.mark.parametrize("capacities", [(512, 1024), (1024, 256)])
def test_a_shared_table_loads_into_two_of_different_capacities(capacities, tmp_path):
    source = nn.ModuleList([sequences(512), sequences(512)])
    source[1].embeddings["t"].weight = source[0].embeddings["t"].weight
    rows = rows_of(source[0], *range(100))
    checkpoint.save(tmp_path, source)
    checkpoint.load(tmp_path, target := nn.ModuleList(map(sequences, capacities)))
    for each in target.eval():
        assert_equal(rows_of(each, *range(100)), rows)


def test_static_and_dynamic_tables_refuse_each_others_rows(tmp_path):
    models = {"static": EmbeddingCollection([EmbeddingConfig(4, 2, "t")]), "dynamic": sequences()}
    for saved, loaded in (models, reversed(models)):
        checkpoint.save(tmp_path, models[saved])
        with pytest.raises(
            CheckpointError, match=f"from a {saved} table, but this one is {loaded}"
        ):
            checkpoint.load(tmp_path, models[loaded], grow=True)


def test_a_table_of_format_1_still_loads_and_goes_on_as_it_would_have():
    model = sequences(300, ttl_steps=5)
    ids, rows = checkpoint.load(STORED, model).extras
    assert_close(dynamic_rows(model, "t"), (ids[:-1], rows[:-1]), rtol=0, atol=0)
    # The last id is new, so its row comes from the saved seed.
    assert_equal(rows_of(model, *ids.tolist()).detach(), rows)


@on_ranks(2)
@pytest.mark.parametrize(
    ("layout", "kind"),
    [
        ("row_wise", optim.RowWiseAdagrad),
        (cached("column_wise", 0.5), optim.Adagrad),
        (None, torch.optim.Adagrad),
    ],
)
def test_a_static_table_grows_with_its_rows_and_state(rank, layout, kind, tmp_path):
    def build(rows):
        model = EmbeddingCollection([EmbeddingConfig(rows, 2, "t")])
        model = shard(model, layout) if layout else model
        return model, kind(model.parameters(), lr=1, initial_accumulator_value=3)

    def step(model, optimizer, *ids):
        rows_of(model, *ids).sum().backward()
        with torch.sparse.check_sparse_tensor_invariants():
            optimizer.step()
        optimizer.zero_grad()

    folder, small, large = tmp_path if layout else tmp_path / str(rank), build(5), build(9)
    step(*small, 1, 4)
    step(*large, 7)
    checkpoint.save(folder, *small)
    with pytest.raises(CheckpointError, match="grow=True keeps the saved rows"):
        checkpoint.load(folder, *large)
    expected = torch.cat([tables(small[0])["t"], tables(large[0])["t"][5:]])
    checkpoint.load(folder, *large, grow=True)
    assert_equal(tables(large[0])["t"], expected)
    step(*large, 4, 7)
    expected[[4, 7]] -= torch.tensor([[5.0], [4.0]]).rsqrt()
    assert_close(tables(large[0])["t"], expected)


@pytest.mark.parametrize(
    ("rows", "hashed", "message"),
    [(3, False, r"\[5, 2\]"), (9, True, "other rows"), (5, True, None)],
)
def test_a_table_never_shrinks_and_a_hashed_one_never_grows(rows, hashed, message, tmp_path):
    saved, model = (
        EmbeddingCollection([EmbeddingConfig(n, 2, "t", hash_ids=hashed)]) for n in (5, rows)
    )
    checkpoint.save(tmp_path, saved)
    with pytest.raises(CheckpointError, match=message) if message else nullcontext():
        checkpoint.load(tmp_path, model, grow=True)
