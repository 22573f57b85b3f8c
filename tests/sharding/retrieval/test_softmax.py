"""`softmax_loss` equals one process of PyTorch, in its loss, its gradients and the update."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from quant import quantize_inference_model, shard_quant_model
from quant.codec import decode, encode
from sharding import DataType, InputError, dynamic_rows, dynamic_statistics, full_state_dict, optim
from sharding.retrieval import softmax_loss
from tests.sharding.retrieval.test_search import random_rows, trained_dynamic_table
from tests.support.dynamic import held, rows_of, sequences
from tests.support.launches import interpreted
from tests.support.models import (
    LAYOUTS,
    T,
    U,
    assert_equal,
    batch,
    cached,
    collection,
    kernels,
    outputs,
    plan_for,
    shard,
    tables,
    trainer,
    world_size,
)
from tests.support.options import crossed
from tests.support.ranks import on_ranks
from tests.support.retrieval import cross_entropy, jagged, small_blocks, uniform_draw

SIZES = ((5, 0, 1, 3), (0, 2, 0, 4), (3, 3, 3, 3))


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def samples(step, rank, rows=40, dim=7):
    """Return the id that each query is made from, what is added to its row, and the targets."""
    generator, size = seeded(10 * step + rank), SIZES[step][rank]
    inputs, targets = torch.randint(rows, (2, size), generator=generator)
    return inputs, torch.randn(size, dim, generator=generator, requires_grad=True), targets


def train_tied(rank, layout, negatives, fused=True, pooled=False, normalize=False, device="cpu"):
    """Adagrad's state shows whether the lookup's and the softmax's gradients came as one."""
    options = {"lr": 0.5, "initial_accumulator_value": 1}
    source = collection(pooled, U=U, T=random_rows(40))
    if fused:
        optim.apply_optimizer_in_backward(optim.Adagrad, source.parameters(), options)
    model = (
        shard(source, layout, "bags" if normalize else "rows", device=device) if layout else source
    )
    optimizer = optim.Adagrad(model.parameters(), **options)
    weight = random_rows(40).requires_grad_()
    plain, ranks = torch.optim.Adagrad([weight], **options), world_size() if layout else 1
    rank, shared = rank % ranks, {"temperature": 0.5, "normalize": normalize}
    for step in range(len(SIZES)):
        inputs, noise, targets = samples(step, rank)
        found = model(batch(T=inputs[:, None].tolist(), U=[[]] * len(inputs)))
        with small_blocks():
            queries, drawing = outputs(found)["T"] + noise.to(device), seeded(step + 100 * rank)
            loss = softmax_loss(
                model, "T", queries, targets, negatives=negatives, generator=drawing, **shared
            )
            # Each rank weighs its loss in its own way.
            (loss * (rank + 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        drawn = negatives and uniform_draw(torch.arange(40), negatives, step)
        for other in range(ranks):
            inputs, plain_noise, targets = samples(step, other)
            queries = weight[inputs] + plain_noise
            expected = cross_entropy(torch.arange(40), weight, queries, targets, drawn, **shared)
            (expected * (other + 1) / ranks).backward()
            if other == rank:
                assert_close(loss.cpu(), expected)
                assert_close(noise.grad, plain_noise.grad * ranks)
        plain.step()
        plain.zero_grad()
        assert_close(tables(model)["T"].cpu(), weight.detach())
    assert_equal(tables(model)["U"].cpu(), U)


@crossed(
    world_size=[2, 1, 3, 4],
    layout=[None, *LAYOUTS],
    negatives=[None, 25],
    fused=[True, False],
    pooled=[False, True],
    is_cached=[False, True],
    normalize=[False, True],
)
@on_ranks()
def test_a_tied_table_trains_as_in_one_process(
    rank, layout, negatives, fused, pooled, is_cached, normalize
):
    layout = cached(layout, 0.1) if is_cached and layout not in (None, "data_parallel") else layout
    train_tied(rank, layout, negatives, fused, pooled, normalize)


@on_ranks(2)
@pytest.mark.parametrize(("layout", "negatives"), [("row_wise", None), ("column_wise", 9)])
@pytest.mark.parametrize(
    "choice", ["torch", pytest.param("triton", marks=[interpreted, pytest.mark.slow])]
)
def test_with_the_other_kernels(rank, choice, layout, negatives):
    with kernels(choice):
        train_tied(rank, layout, negatives, pooled=True)


@crossed(world_size=[2, 1, 3, 4], layout=[None, *LAYOUTS], negatives=[None, 60])
@on_ranks()
def test_a_dynamic_table_admits_its_targets_and_scores_what_it_holds(rank, layout, negatives):
    model, ranks = trained_dynamic_table(layout), world_size() if layout else 1
    rank, old = rank % ranks, dynamic_rows(model, "t")[0]
    targets = [
        torch.cat([old[n : n + 2], torch.tensor([77 + n])])[: SIZES[0][n]] for n in range(ranks)
    ]
    queries = [torch.randn(len(own), 5, generator=seeded(n)) for n, own in enumerate(targets)]
    before = full_state_dict(model)["embeddings.t.stamps"].clone()
    with small_blocks():
        loss = softmax_loss(
            model, "t", queries[rank], targets[rank], negatives=negatives, generator=seeded(1)
        )
    state, (ids, rows) = full_state_dict(model), dynamic_rows(model, "t")
    assert set(ids.tolist()) == {*old.tolist(), *torch.cat(targets).tolist()}
    stamped = state["embeddings.t.ids"][state["embeddings.t.stamps"] != before]
    assert set(stamped.tolist()) == set(torch.cat(targets).tolist())
    in_order = state["embeddings.t.ids"][state["embeddings.t.stamps"] > 0]
    drawn = negatives and uniform_draw(in_order[torch.isin(in_order, ids)], negatives, 1)
    rows.requires_grad_()
    expected = [cross_entropy(ids, rows, *own, drawn) for own in zip(queries, targets, strict=True)]
    assert_close(loss, expected[rank])
    loss.backward()
    (sum(expected) / ranks).backward()
    after = dynamic_rows(model, "t")
    assert_close(after[1], (rows - 0.1 * rows.grad)[torch.searchsorted(ids, after[0])])


@pytest.mark.parametrize("layout", [None, "table_wise"])
@pytest.mark.parametrize("negatives", [None, 3])
def test_a_target_that_is_not_held_has_a_logit_of_zero(layout, negatives):
    model = (shard(sequences(), layout) if layout else sequences()).eval()
    query, target = torch.ones(1, 2, requires_grad=True), torch.tensor([5])
    (loss := softmax_loss(model, "t", query, target, negatives=negatives)).backward()
    assert loss == 0 and not query.grad.any() and held(model) == []
    row = rows_of(model.train(), 9).detach()
    loss = softmax_loss(model.eval(), "t", query, target, negatives=negatives)
    assert_close(loss, F.softplus(row.sum()))


@on_ranks(3)
@pytest.mark.parametrize("layout", ["row_wise", "data_parallel"])
def test_a_rank_may_leave_its_loss_out_and_gradients_may_accumulate(rank, layout):
    model, _ = trainer(collection(False, T=T / 50), (layout,), optim.SGD, True, lr=1)
    weight, targets = (T / 50).requires_grad_(), torch.tensor([0, 7])
    for context in (model.no_sync(), nullcontext()):
        with context:
            other = model(batch(T=[[rank]]))["T"].values().sum()
            loss = softmax_loss(model, "T", T[rank : rank + 2] / 9, targets)
            (other if rank == 1 else other + loss).backward()
        for n in range(3):
            own = F.cross_entropy(T[n : n + 2] / 9 @ weight.T, targets) * (n != 1)
            ((own + weight[n].sum()) / 3).backward()
    assert_close(tables(model)["T"], (weight - weight.grad).detach())


@on_ranks(2)
@pytest.mark.parametrize("negatives", [None, 4])
def test_other_tables_take_no_step_and_only_scored_rows_move(rank, negatives):
    source = collection(
        T=random_rows(40), U=U, config={"padding_idx": 1}, features={"T": ["f"], "U": ["f"]}
    )
    model, optimizer = trainer(source, ("row_wise",), optim.Adam, True, weight_decay=0.1)
    options = {"negatives": negatives, "generator": seeded(0)}
    loss = softmax_loss(model, "T", torch.ones(1, 7), torch.tensor([30 + rank]), **options)
    drawn = negatives and uniform_draw(torch.arange(40), negatives, 0)
    arguments = torch.ones(1, 7), torch.tensor([30 + rank]), drawn
    assert_close(loss, cross_entropy(torch.arange(40), random_rows(40), *arguments))
    loss.backward()
    moved = (tables(model)["T"] != random_rows(40)).any(1).nonzero()[:, 0].tolist()
    assert set(moved) == ({30, 31, *drawn[0].tolist()} if drawn else set(range(40))) - {1}
    assert [int(optimizer.state[each]["step"]) for each in model.parameters()] == [1, 0]


@on_ranks(2)
@pytest.mark.parametrize("layout", [None, "row_wise", "interleaved", "one process"])
def test_a_quantized_table_trains_only_the_queries_and_the_temperature(rank, layout):
    model = quantize_inference_model(collection(T=random_rows(40)))
    if layout == "one process":
        plan = plan_for(model, "grid", ranks=4)
        model = shard_quant_model(model, 4, "cpu", sharding_plan=plan)[0]
    elif layout:
        model = shard(model, layout)
    rows, found = decode(encode(random_rows(40)), DataType.INT8), []
    for loss_of in (
        lambda *given, **options: softmax_loss(model, "T", *given, **options),
        lambda *given, **options: cross_entropy(torch.arange(40), rows, *given, **options),
    ):
        _, queries, targets = samples(2, rank)
        temperature = torch.tensor(0.7, requires_grad=True)
        with small_blocks():
            (loss := loss_of(queries, targets, temperature=temperature)).backward()
        found.append((loss, queries.grad, temperature.grad))
    assert_close(*found)


@pytest.mark.parametrize("as_pair", [False, True])
def test_many_negatives_from_any_distribution_come_near_the_exact_loss(as_pair):
    model, (_, queries, targets) = collection(T=random_rows(40) / 2), samples(0, 0)
    weights = torch.arange(1, 41) ** 1.5
    distribution = (torch.arange(40).flip(0), weights) if as_pair else weights
    options = {"negatives": 400_000, "distribution": distribution, "generator": seeded(0)}
    exact = softmax_loss(model, "T", queries, targets)
    # The standard error of the estimate is below 0.01.
    assert_close(softmax_loss(model, "T", queries, targets, **options), exact, rtol=0, atol=0.03)


@on_ranks(2)
@pytest.mark.parametrize("layout", [None, "row_wise", "column_wise"])
def test_a_distribution_may_repeat_ids_and_name_some_that_are_not_held(rank, layout):
    model = trained_dynamic_table(layout).eval()
    ids, queries = dynamic_rows(model, "t")[0], torch.randn(2, 5, generator=seeded(0))
    named = torch.cat([ids, ids[:1].repeat(300), torch.arange(10**6, 10**6 + 500)])
    options = {"distribution": (named, torch.ones(1000)), "generator": seeded(0)}
    sampled = softmax_loss(model, "t", queries, ids[5:7], negatives=100_000, **options)
    # The standard error of the estimate is below 0.01.
    assert_close(sampled, softmax_loss(model, "t", queries, ids[5:7]), rtol=0, atol=0.03)
    options["distribution"] = named[-1:], torch.ones(1)
    assert softmax_loss(model, "t", queries, ids[5:7], negatives=3, **options) == 0


@on_ranks(2)
@pytest.mark.parametrize("negatives", [None, 5])
def test_a_loss_of_nan_that_is_left_out_does_no_harm(rank, negatives):
    found = []
    for value in (math.nan, 1):
        model, _ = trainer(collection(False, T=T / 50), ("row_wise",), optim.SGD, True, lr=1)
        other = model(batch(T=[[rank]]))["T"].values().sum()
        given = torch.full((1, 2), value if rank else 1.0).float(), torch.tensor([3])
        loss = softmax_loss(model, "T", *given, negatives=negatives, generator=seeded(0))
        (other if rank else other + loss).backward()
        found.append(tables(model)["T"])
    assert found[0].isfinite().all()
    assert_equal(*found)


@pytest.mark.parametrize("negatives", [None, 5])
@pytest.mark.parametrize("trains", [False, True])
def test_a_second_derivative_is_refused(negatives, trains):
    model, queries = collection(T=T).requires_grad_(trains), torch.ones(1, 2, requires_grad=True)
    loss = softmax_loss(model, "T", queries, torch.tensor([1]), negatives=negatives)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, queries, create_graph=True)


@interpreted
@pytest.mark.parametrize("negatives", [None, 5])
def test_with_deferred_errors(negatives):
    found = []
    for defers in (True, False):
        source = collection(False, U=U, T=T / 50)
        optim.apply_optimizer_in_backward(optim.SGD, source.parameters(), {"lr": 1})
        with kernels("triton" if defers else "auto"):
            model = shard(source, "table_wise", deferred_errors=defers)
            given = torch.ones(2, 2), torch.tensor([1, 2])
            softmax_loss(model, "T", *given, negatives=negatives, generator=seeded(0)).backward()
            found.append(tables(model))
    assert_close(*found)


@crossed(world_size=[2, 1, 3, 4], layout=LAYOUTS, negatives=[None, 25])
@on_ranks()
def test_excluded_ids_do_not_count_against_the_target(rank, layout, negatives):
    model, _ = trainer(collection(T=random_rows(40)), (layout,), optim.SGD, True, lr=1)
    weight, ranks = random_rows(40).requires_grad_(), world_size()
    drawn, expected = uniform_draw(torch.arange(40), negatives or 0, 0), []
    for other in range(ranks):
        _, queries, targets = samples(0, other)
        # None, repeats with the target and an id that there is not, and all.
        lists = [
            [[], [*range(0, 40, 3), 3, t, -7], range(40)][n % 3]
            for n, t in enumerate(targets.tolist(), 1)
        ]
        lists = lists if other != 2 else [[]] * len(lists)
        if other == rank:
            options = {"exclude": jagged(lists) if rank != 2 else None, "generator": seeded(0)}
            with small_blocks():
                loss = softmax_loss(model, "T", queries, targets, negatives=negatives, **options)
        losses = [0 * weight.sum()]
        for query, target, own in zip(queries, targets, lists, strict=True):
            ids, counts = drawn if negatives else (torch.arange(40), torch.ones(40))
            kept = ~torch.isin(ids, torch.tensor(list(own), dtype=torch.int64))
            given = query[None], target[None], (ids[kept], counts[kept])
            losses.append(cross_entropy(torch.arange(40), weight, *given) / len(queries))
        expected.append(sum(losses))
    assert_close(loss, expected[rank])
    loss.backward()
    (sum(expected) / ranks).backward()
    assert_close(tables(model)["T"], (weight - weight.grad).detach())


def test_an_id_of_weight_zero_is_never_drawn_and_a_hit_is_masked():
    model, weights = collection(T=T / 50), torch.tensor([0, 0, 0, 5, 0, 0, 0, 0])
    for target, expected in ((3, 0), (0, F.softplus((T[3] - T[0]).sum() / 50))):
        given = torch.ones(1, 2), torch.tensor([target])
        loss = softmax_loss(model, "T", *given, negatives=99, distribution=weights)
        assert_close(loss, torch.as_tensor(expected).float())


@pytest.mark.parametrize("negatives", [None, 5])
def test_large_logits_a_table_of_one_row_and_autocast(negatives):
    queries, targets = torch.tensor([[1e4, 0], [-1e4, 0]], requires_grad=True), torch.tensor([0, 0])
    with torch.autocast("cpu"):
        options = {"negatives": negatives, "generator": seeded(0)}
        loss = softmax_loss(model := collection(T=T + 0.001), "T", queries, targets, **options)
        alone = softmax_loss(collection(T=T[:1]), "T", queries, targets, negatives=negatives)
        (loss + alone).backward()
    drawn = negatives and uniform_draw(torch.arange(8), negatives, 0)
    assert_close(loss, cross_entropy(torch.arange(8), T + 0.001, queries, targets, drawn))
    assert alone == 0 and queries.grad.isfinite().all()
    assert next(model.parameters()).grad.to_dense().isfinite().all()


BAD_CALLS = {
    r"query 0 has the target -100, outside \[0, 8\)": {"targets": torch.tensor([-100])},
    "there are 1 queries, but 2 targets": {"targets": torch.tensor([1, 2])},
    "targets must be a 1-D int32 or int64": {"targets": torch.ones(1)},
    "negatives must be an integer from 1": {"negatives": 0.5},
    "temperature must be a finite number above 0": {"temperature": 0},
    "temperature must be one number": {"temperature": torch.ones(2)},
    "the exact softmax draws nothing": {"negatives": None, "distribution": torch.ones(8)},
    "has 7 weights, but must have one for each of 8": {"distribution": torch.ones(7)},
    "not all 0, but run from 0 to 0": {"distribution": torch.zeros(8)},
    "run from -1 to 6": {"distribution": torch.arange(-1, 7)},
    "must be finite": {"distribution": torch.full((8,), math.nan)},
    "ids run from 8 to 8, outside": {"distribution": (torch.tensor([8]), torch.ones(1))},
    "exclude has 2 lists, but there are 1": {"exclude": jagged([[1], []])},
    "generator must be a torch.Generator": {"generator": 3},
    "needs a 1-D tensor of weights": {"distribution": [1.0] * 8},
}


@on_ranks(1, 2)
def test_bad_arguments_on_one_rank_raise_on_all_and_change_nothing(rank):
    model, _ = trainer(collection(T=T), ("row_wise",), optim.SGD, True, lr=1)
    good = {"queries": torch.zeros(1, 2), "targets": torch.tensor([1]), "negatives": 3}
    for message, change in BAD_CALLS.items():
        with pytest.raises(InputError, match=message):
            softmax_loss(model, "T", **good | (change if rank == world_size() - 1 else {}))
    if world_size() > 1:
        with pytest.raises(InputError, match=r"negatives=3.* but rank 1 calls .*negatives=4"):
            softmax_loss(model, "T", **good | {"negatives": 3 + rank})
        with torch.set_grad_enabled(not rank), pytest.raises(InputError, match="gradients off"):
            softmax_loss(model, "T", **good)
    softmax_loss(model, "T", **good).backward()
    assert_equal(tables(model)["T"], T)


def test_what_cannot_be_honoured_is_refused_before_any_id_is_admitted():
    given = torch.ones(1, 2), torch.tensor([1])
    model, _ = trainer(collection(T=T), ("row_wise",), optim.SGD, True, gradient_clipping=True)
    with pytest.raises(InputError, match="has gradient_clipping"):
        softmax_loss(model, "T", *given)
    with pytest.raises(InputError, match=r"must be a pair \(ids, weights\)"):
        softmax_loss(model := sequences(), "t", *given, negatives=1, distribution=torch.ones(4))
    assert dynamic_statistics(model)["t"].admitted == 0


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables, self.head = collection(T=T / 50), nn.Linear(2, 2)

    def forward(self, features, targets):
        return softmax_loss(self.tables, "T", self.head(self.tables(features)["T"]), targets)


@on_ranks(2)
def test_inside_a_compiled_model_under_ddp(rank):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(Tied())
    model, plain = shard(models[0], "row_wise"), models[1]
    torch.compile(model, backend="eager")(batch(T=[[rank]]), torch.tensor([rank + 4])).backward()
    plain(batch(T=[[0], [1]]), torch.tensor([4, 5])).backward()
    for each in (model, plain):
        optim.SGD(each.parameters(), lr=1).step()
    assert_close(dict(full_state_dict(model)), dict(plain.state_dict()))
