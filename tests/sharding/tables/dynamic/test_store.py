"""When a dynamic table admits, evicts and counts a step. Each case runs unsharded and wrapped."""

import copy
import io
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from sharding import (
    DataType,
    DynamicIds,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    InputError,
    PoolingType,
    TrainPipelineSparseDist,
    dynamic_rows,
    dynamic_statistics,
    optim,
)
from tests.support.dynamic import hard_ids, held, rows_of, sequences
from tests.support.models import assert_equal, batch, shard
from tests.support.ranks import on_ranks

both_forms = pytest.mark.parametrize("layout", [None, "table_wise"])


def trained(layout, source=None, **options):
    """Return a model whose fused SGD subtracts each gradient."""
    source = source or sequences(**options)
    optim.apply_optimizer_in_backward(optim.SGD, source.parameters(), {"lr": 1})
    return shard(source, layout) if layout else source


def step(model, *ids):
    rows_of(model, *ids).sum().backward()


@both_forms
def test_the_least_recently_used_goes_first_then_the_least_seen(layout):
    model = trained(layout)
    step(model, 10, 20, 20, 30)
    step(model, 40, 30)
    step(model, 50)
    assert held(model) == [20, 30, 40, 50]
    step(model, 60, 70)
    assert held(model) == [30, 50, 60, 70]


@both_forms
def test_ids_without_room_read_zeros_take_no_gradient_and_warn_once(layout):
    model = trained(layout, capacity=2)
    with pytest.warns(RuntimeWarning, match="'t' has no room for 2 new ids.*now 2,"):
        rows = rows_of(model, 9, 7, 8, 8, 6)
    assert (rows != 0).all(dim=1).tolist() == [False, False, True, True, True]
    rows.sum().backward()
    assert_close(dynamic_rows(model, "t")[1], rows[[4, 3]].detach() - torch.tensor([[1], [2]]))
    with warnings.catch_warnings(action="error"):
        step(model, 1, 2, 3)
    assert dynamic_statistics(model)["t"].refused == 3


@both_forms
def test_an_id_that_is_not_held_still_counts_in_a_mean(layout):
    config = EmbeddingBagConfig(4, 2, "t", dynamic=DynamicIds(), pooling=PoolingType.MEAN)
    model = trained(layout, EmbeddingBagCollection([config]))
    row = model(batch(t=[[5]])).values()
    assert_equal(model.eval()(batch(t=[[5, 6]])).values(), row / 2)


@both_forms
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "eval", "frozen"])
def test_reading_changes_nothing(layout, mode):
    model = trained(layout, capacity=2)
    step(model, 1)
    step(model, 2)
    before = copy.deepcopy(model.state_dict())
    model.train(mode != "eval").requires_grad_(mode != "frozen")
    with getattr(torch, mode, nullcontext)():
        assert_equal(
            rows_of(model, 1, 3).detach(),
            torch.stack([dynamic_rows(model, "t")[1][0], torch.zeros(2)]),
        )
    assert_equal(dict(model.state_dict()), dict(before))


@both_forms
def test_a_row_that_awaits_its_update_from_an_earlier_step_is_not_evicted(layout):
    model = trained(layout, capacity=3)
    late = rows_of(model, 1)
    for value in (2, 3, 4, 5):
        step(model, value)
    assert held(model) == [1, 4, 5]
    late.sum().backward()
    assert_close(dynamic_rows(model, "t")[1][0], late[0].detach() - 1)
    step(model, 6)
    assert held(model) == [4, 5, 6]


@both_forms
def test_a_call_in_eval_mode_keeps_its_rows_until_backward_or_until_it_is_dropped(layout):
    model = trained(layout, capacity=2)
    step(model, 1)
    step(model, 2)
    kept = rows_of(model.eval(), 1)
    step(model.train(), 3)
    assert held(model) == [1, 3]
    del kept
    step(model, 4)
    assert held(model) == [3, 4]


@both_forms
def test_a_second_backward_never_trains_the_id_that_has_taken_the_row(layout):
    model = trained(layout, capacity=1)
    loss = rows_of(model, 1).sum()
    loss.backward(retain_graph=True)
    step(model, 2)
    before = dynamic_rows(model, "t")
    loss.backward()
    assert_close(dynamic_rows(model, "t"), before, rtol=0, atol=0)


@both_forms
@pytest.mark.parametrize("kind", [optim.Adagrad, torch.optim.Adagrad, torch.optim.SparseAdam])
@pytest.mark.parametrize("order", ["zero first", "zero last", "zero in place"])
def test_a_step_ends_when_any_optimizer_applies_it_and_a_new_id_gets_fresh_state(
    layout, kind, order
):
    def train(*steps):
        torch.manual_seed(0)
        model = shard(sequences(1), layout) if layout else sequences(1)
        options = (
            {"betas": (0.5, 0.5)} if "Adam" in kind.__name__ else {"initial_accumulator_value": 3}
        )
        optimizer = kind(list(model.parameters()), lr=1, **options)
        for value, scale in steps:
            loss = scale * rows_of(model, value).sum()
            if order == "zero first":
                optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if order != "zero first":
                optimizer.zero_grad(set_to_none=order == "zero last")
        assert dynamic_statistics(model)["t"].step == len(steps)
        return dynamic_rows(model, "t")

    with torch.sparse.check_sparse_tensor_invariants():
        assert_close(train((1, 50), (2, 1)), train((3, 0.5), (2, 1)), rtol=0, atol=0)


def test_state_that_torchs_optimizer_has_loaded_is_reset_before_its_first_step():
    results = []
    for saved in (0, 100):
        torch.manual_seed(0)
        model = sequences(1)
        optimizer = torch.optim.Adagrad(model.parameters(), lr=1)
        next(iter(optimizer.state.values()))["sum"].fill_(saved)
        step(model, 1)
        with torch.sparse.check_sparse_tensor_invariants():
            optimizer.step()
        results.append(dynamic_rows(model, "t")[1])
    assert_equal(*results)


@both_forms
@pytest.mark.parametrize("kind", [optim.SGD, torch.optim.SGD])
def test_a_closure_belongs_to_the_step_that_runs_it(layout, kind):
    model = shard(sequences(2), layout) if layout else sequences(2)
    optimizer, first = kind(model.parameters(), lr=1), rows_of(model, 1, 2)
    first.sum().backward()
    with pytest.warns(RuntimeWarning, match="no room for 2 "):
        optimizer.step(lambda: step(model, 3, 4))
    assert_close(dynamic_rows(model, "t"), (torch.tensor([1, 2]), first.detach() - 1))
    assert dynamic_statistics(model)["t"].step == 1


@both_forms
@pytest.mark.parametrize("set_to_none", [True, False])
def test_dropping_a_gradient_ends_the_step(layout, set_to_none):
    model = shard(sequences(1), layout) if layout else sequences(1)
    optimizer = optim.SGD(model.parameters())
    for value in (1, 2):
        step(model, value)
        optimizer.zero_grad(set_to_none)
    assert held(model) == [2]


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_activation_checkpointing_is_refused(use_reentrant):
    model, one = sequences(), torch.ones((), requires_grad=True)
    with pytest.raises(RuntimeError, match="dynamic table 't' up twice"):
        checkpoint(
            lambda x: x * rows_of(model, 1).sum(), one, use_reentrant=use_reentrant
        ).backward()


def test_a_weight_of_another_shape_is_refused_before_any_row_is_written():
    model = sequences(4096)
    model.embeddings["t"].weight = nn.Parameter(torch.zeros(2, 2))
    with pytest.raises(ValueError, match=r"is \[2, 2\] on cpu, but its ids need \[4096, 2\]"):
        rows_of(model, 1)


def test_a_tied_weight_brings_its_ids_at_once_and_copies_keep_them():
    model = nn.ModuleList([sequences(), sequences()])
    rows = rows_of(model[1], 5)
    model[0].embeddings["t"].weight = model[1].embeddings["t"].weight
    with torch.inference_mode():
        copied = copy.deepcopy(model)
        for each in copied:
            assert_equal(rows_of(each, 5), rows)


def test_an_accumulation_is_one_step_and_none_of_its_rows_is_evicted():
    model = trained("table_wise", capacity=2)
    with model.no_sync():
        step(model, 1)
        step(model, 2)
    with pytest.warns(RuntimeWarning, match="no room for 1 "):
        step(model, 3, 1)
    assert (held(model), dynamic_statistics(model)["t"].step) == ([1, 2], 1)


@both_forms
def test_an_id_expires_after_its_steps_and_comes_back_as_new(layout):
    model = trained(layout, ttl_steps=2)
    first = rows_of(model, 1)
    first.sum().backward()
    step(model, 2)
    assert held(model) == [1, 2]
    step(model, 2)
    assert (held(model), dynamic_statistics(model)["t"].expired) == ([2], 1)
    assert not rows_of(model.eval(), 1).any()
    assert_equal(rows_of(model.train(), 1), first)


@both_forms
def test_results_carry_the_raw_ids_and_weights_get_their_gradients(layout):
    options = {"feature_names": ["f"], "dynamic": DynamicIds()}
    rows = EmbeddingCollection(
        [EmbeddingConfig(4, 2, n, **options) for n in "tu"], need_indices=True
    )
    features = batch(torch.ones(2, requires_grad=True), f=[[-(2**63), 2**60]])
    assert trained(layout, rows)(features)["f@u"].weights().tolist() == [-(2**63), 2**60]
    bags = trained(layout, EmbeddingBagCollection([EmbeddingBagConfig(4, 2, "t", **options)], True))
    loss, expected = bags(features).values().sum(), dynamic_rows(bags, "t")[1].sum(dim=1)
    loss.backward()
    assert_close(features.weights().grad, expected)


def test_admission_takes_its_share_and_gives_an_id_another_chance_each_step():
    model, sizes = trained(None, capacity=8192, admit_probability=0.25), []
    for _ in range(2):
        step(model, *range(2000))
        sizes.append(len(held(model)) / 2000)
    assert sizes == pytest.approx([0.25, 1 - 0.75**2], abs=0.04)


@pytest.mark.parametrize("data_type", [DataType.FP32, DataType.BF16])
@pytest.mark.parametrize("init_fn", [None, nn.init.normal_])
def test_until_an_eviction_nothing_depends_on_the_capacity(data_type, init_fn):
    results, ids = [], hard_ids(300)
    for capacity, layout in ((1000, None), (5000, "column_wise")):
        torch.manual_seed(0)
        config = EmbeddingConfig(
            capacity, 64, "t", data_type, dynamic=DynamicIds(), init_fn=init_fn
        )
        model = trained(layout, EmbeddingCollection([config]))
        first = rows_of(model, *ids)
        assert len(first.unique(dim=0)) == len(ids)
        (first.sum() / 1024).backward()
        results.append(dynamic_rows(model, "t"))
    assert_close(*results, rtol=0, atol=0)


@on_ranks(2)
def test_the_pipeline_changes_no_table_ahead_of_its_step(rank):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = sequences(4)

        def forward(self, features):
            return self.tables(features)["t"].values().sum(), None

    results, batches = [], [batch(t=[[3 * n + rank, 3 * n + 2]]) for n in range(6)]
    for is_pipelined in (False, True):
        torch.manual_seed(0)
        model, seen = trained("column_wise", Model()), []
        pipeline, coming = TrainPipelineSparseDist(model, model.fused_optimizer), iter(batches)
        for features in batches:
            pipeline.progress(coming) if is_pipelined else model(features)[0].backward()
            seen.append(dynamic_rows(model, "t"))
        results.append(seen)
    assert_close(*results, rtol=0, atol=0)


@on_ranks(2)
def test_a_refused_call_admits_nothing_on_any_rank(rank):
    configs = [EmbeddingConfig(4, 2, "t", dynamic=DynamicIds()), EmbeddingConfig(4, 2, "s")]
    model = trained("column_wise", EmbeddingCollection(configs))
    with pytest.raises(InputError, match="rank 1: feature 's' has id 4"):
        model(batch(t=[[-5]], s=[[3 + rank]]))
    with pytest.raises(RuntimeError, match=r"out of step.*rank 1 .* in eval\(\) mode"):
        model.train(rank == 0)(batch(t=[[-5]], s=[[0]]))
    assert held(model) == []


@pytest.mark.parametrize("layout", [None, "table_wise"])
def test_collections_that_share_a_weight_share_its_ids(layout):
    bags = EmbeddingBagCollection([EmbeddingBagConfig(4, 2, "t", dynamic=DynamicIds())])
    source = nn.ModuleDict({"rows": sequences(), "bags": bags})
    bags.embedding_bags["t"].weight = source["rows"].embeddings["t"].weight
    model = trained(layout, source)
    first, pooled = rows_of(source["rows"], 7), source["bags"](batch(t=[[7], [8]])).values()
    assert_equal(first[0], pooled[0])
    (first.sum() + pooled.sum()).backward()
    assert_close(dynamic_rows(model, "t")[1], pooled.detach() - torch.tensor([[2], [1]]))
    assert dynamic_statistics(model)["bags.t"].step == 1


def test_copies_and_pickles_go_on_alone():
    model, file = trained(None), io.BytesIO()
    step(model, 1)
    torch.save(model, file)
    file.seek(0)
    for other in (
        copy.deepcopy(model),
        torch.load(file, weights_only=False),
        copy.deepcopy(model).double(),
    ):
        step(other, 2)
        assert (held(other), dynamic_statistics(other)["t"].step) == ([1, 2], 2)
    assert held(model) == [1]
    model.reset_parameters()
    assert (held(model), dynamic_statistics(model)["t"].step) == ([], 0)


@on_ranks(2)
def test_wrapping_keeps_the_ids_of_rank_0_and_plain_ddp_is_refused(rank):
    source = trained(None, capacity=256)
    step(source, *range(100 * rank, 100 * rank + 50))
    expected = [dynamic_rows(source, "t")]
    torch.distributed.broadcast_object_list(expected)
    with pytest.raises(TypeError, match=r"under DDP each rank .* dynamic table 't'"):
        nn.parallel.DistributedDataParallel(source)
    assert_close(dynamic_rows(shard(source, "row_wise"), "t"), expected[0], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: DynamicIds(0), "admit_probability must be above 0 and at most 1, got 0"),
        (lambda: DynamicIds(float("nan")), "admit_probability"),
        (lambda: DynamicIds(ttl_steps=0), "ttl_steps"),
        (lambda: EmbeddingConfig(4, 2, "t", dynamic=True), r"must be DynamicIds\(...\)"),
        (lambda: EmbeddingConfig(4, 2, dynamic=DynamicIds(), hash_ids=True), "choose one"),
        (lambda: EmbeddingConfig(4, 2, dynamic=DynamicIds(), padding_idx=0), "no padding_idx"),
        (lambda: EmbeddingConfig(2**39, 2, dynamic=DynamicIds()), "capacity"),
        (
            lambda: EmbeddingCollection(
                [EmbeddingConfig(4, 2, "t", dynamic=DynamicIds(), init_fn=id)]
            ),
            "left values unset",
        ),
        (lambda: dynamic_rows(sequences(), "tt"), "no table 'tt'.*'t'"),
        (lambda: dynamic_rows(nn.ModuleList([sequences(), sequences()]), "t"), "'0.t', '1.t'"),
        (
            lambda: dynamic_rows(EmbeddingCollection([EmbeddingConfig(4, 2, "t")]), "t"),
            "is not dynamic",
        ),
        (lambda: dynamic_rows(sequences(device="meta"), "t"), "meta device"),
    ],
)
def test_bad_arguments_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
