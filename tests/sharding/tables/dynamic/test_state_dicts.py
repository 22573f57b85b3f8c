"""A dynamic table's ids go wherever its weight goes, and never apart from it."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.testing import assert_close

from sharding import (
    EmbeddingCollection,
    EmbeddingConfig,
    dynamic_rows,
    dynamic_statistics,
    full_state_dict,
    optim,
)
from tests.support.dynamic import held, rows_of, sequences
from tests.support.models import assert_equal, shard
from tests.support.ranks import on_ranks


def filled(capacity=256, layout=None):
    model = sequences(capacity)
    model = shard(model, layout) if layout else model
    rows_of(model, *range(-40, 40)).sum().backward()
    model.zero_grad()
    return model


def assert_go_on_alike(first, second):
    assert_equal(*(rows_of(each, 3, 1000) for each in (first, second)))
    assert_close(*(dynamic_rows(each, "t") for each in (first, second)), rtol=0, atol=0)
    assert_equal(*(dict(full_state_dict(each)) for each in (first, second)))


@on_ranks(2)
@pytest.mark.parametrize("way", ["whole", "own", "dcp"])
def test_a_state_dict_carries_ids_stamps_step_and_seed(rank, way, tmp_path):
    source = filled(layout="row_wise")
    target = shard(sequences(256, device="meta"), "row_wise" if way == "own" else "column_wise")
    rows_of(target, 77)
    if way == "dcp":
        dcp.save(source.state_dict(), checkpoint_id=tmp_path)
        dcp.load(target.state_dict(), checkpoint_id=tmp_path)
    else:
        target.load_state_dict(full_state_dict(source) if way == "whole" else source.state_dict())
    assert_go_on_alike(source, target)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {n: v for n, v in state.items() if "weight" in n}, "from a static table"),
        (lambda state: {n: v for n, v in state.items() if "stamps" not in n}, "without its stamps"),
        (lambda state: {n: v.float() for n, v in state.items()}, "integers as int64"),
        (lambda state: filled(512).state_dict(), r"for \[512\] rows.*checkpoint.load"),
        (lambda state: state | {"embeddings.t.header": torch.tensor([2, 0])}, "format 2.*upgrade"),
        (lambda state: state | {"embeddings.t.header": torch.tensor([1, 0, 5, 0])}, "damaged"),
    ],
)
def test_entries_that_do_not_belong_together_are_refused_and_change_nothing(change, message):
    model = sequences(256)
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(change(filled().state_dict()), strict=False)
    assert held(model) == []
    assert not model.embeddings["t"].weight.any()


@pytest.mark.parametrize("layout", [None, "table_wise"])
def test_a_static_table_refuses_a_dynamic_ones_rows(layout):
    model = EmbeddingCollection([EmbeddingConfig(256, 2, "t")])
    with pytest.raises(RuntimeError, match="from a dynamic table, but this one is static"):
        (shard(model, layout) if layout else model).load_state_dict(filled().state_dict(), False)


def test_ids_without_their_weight_are_left_out_with_it():
    model, state = sequences(256), filled().state_dict()
    del state["embeddings.t.weight"]
    assert model.load_state_dict(state, strict=False).missing_keys == ["embeddings.t.weight"]
    assert held(model) == []


def test_assigning_takes_a_table_off_the_meta_device():
    source, target = filled(), sequences(256, device="meta")
    target.load_state_dict(copy.deepcopy(source.state_dict()), assign=True)
    assert_go_on_alike(source, target)


@pytest.mark.parametrize("layout", [None, "table_wise"])
def test_a_state_dict_stays_current_also_in_shared_memory(layout):
    model = filled(layout=layout)
    state = {name: each.share_memory_() for name, each in model.state_dict().items()}
    rows_of(model, 500).sum().backward()
    optim.SGD(model.parameters()).step()
    assert state["embeddings.t.header"][1] == 2
    (target := sequences(256)).load_state_dict(state)
    assert_go_on_alike(model, target)


def test_a_round_trip_changes_no_bit_and_counts_no_id_that_had_expired():
    source, target = sequences(ttl_steps=1), sequences(ttl_steps=1)
    for value in (1, 2):
        rows_of(source, value).sum().backward()
        source.zero_grad()
    target.load_state_dict(source.state_dict())
    assert [dynamic_statistics(each)["t"].expired for each in (source, target)] == [1, 0]
    assert_go_on_alike(source, target)
