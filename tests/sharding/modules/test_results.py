"""What a lookup returns, unsharded and under every plan."""

import pytest
import torch

import planner
from quant import quantize_inference_model
from sharding import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    PoolingType,
)
from sharding.kernels.hashing import hash_rows
from sharding.optim import SGD
from tests.support.models import (
    T,
    U,
    assert_equal,
    batch,
    collection,
    every_form,
    every_plan,
    outputs,
    shard,
    tables,
    total,
)
from tests.support.ranks import on_ranks

KINDS = pytest.mark.parametrize("pooled", [True, False])


@on_ranks(2)
def test_a_mean_is_over_the_whole_bag(rank):
    for model in every_form(collection(config={"pooling": PoolingType.MEAN}, T=T)):
        assert_equal(model(batch(T=[[0, 1, 5], []]))["T"], [[3, 30], [0, 0]])


@on_ranks(2)
def test_weights_scale_rows(rank):
    for model in every_form(collection(weighted=True, T=T)):
        assert_equal(model(batch([1, 3], T=[[0, 5]]))["T"], [[19, 190]])


def test_a_weighted_mean_is_refused():
    with pytest.raises(ValueError, match="'T' asks for a weighted mean"):
        collection(weighted=True, config={"pooling": PoolingType.MEAN}, T=T)


@on_ranks(2)
def test_an_unweighted_collection_ignores_weights_in_training_and_serving(rank):
    for model in every_form(collection(T=T)):
        assert_equal(model(batch([1, 3], T=[[0, 5]]))["T"], [[7, 70]])
        served = quantize_inference_model(model)(batch([1, 3], T=[[0, 5]]))["T"]
        # The FP16 scale is within 2 ** -11 of the exact one.
        torch.testing.assert_close(served, torch.tensor([[7.0, 70]]), rtol=2**-11, atol=0)


@pytest.mark.slow_after_first
@on_ranks(2)
@KINDS
def test_a_feature_of_two_tables_has_two_outputs(rank, pooled):
    for model in every_form(collection(pooled, features={"T": ["f"], "U": ["f"]}, T=T, U=U)):
        assert_equal(outputs(model(batch(f=[[2]]))), {"f@T": T[2:3], "f@U": U[2:3]})


@pytest.mark.slow_after_first
@on_ranks(2)
@KINDS
def test_features_that_share_a_table_add_their_gradients(rank, pooled):
    for model in every_form(collection(pooled, features={"T": ["f", "g"]}, T=T)):
        total(model(batch(f=[[2]], g=[[2]]))).backward()
        SGD(model.parameters(), lr=1).step()
        assert_equal(tables(model)["T"][2], [1, 28])


@pytest.mark.slow_after_first
@on_ranks(2)
@KINDS
def test_any_dims_mix_in_one_collection(rank, pooled):
    values = {f"d{d}": torch.arange(4.0)[:, None] + torch.arange(d) for d in (1, 3, 5, 1030)}
    for model in every_form(collection(pooled, **values)):
        for result in outputs(model(batch(**{name: [[1, 2]] for name in values}))).values():
            assert_equal(result.sum(0), 3 + 2 * torch.arange(result.shape[1]).float())


@on_ranks(2)
def test_hand_written_ranges_may_be_uneven(rank):
    values = torch.arange(4.0)[:, None] + torch.arange(5)
    for layout, shapes in [
        (planner.column_wise([0, 1], [3, 2]), [(4, 3), (4, 2)]),
        (planner.column_wise([1, 0, 1], [1, 3, 1]), [(4, 3), (4, 2)]),
        (planner.row_wise(sizes=[1, 3]), [(1, 5), (3, 5)]),
    ]:
        model = shard(collection(T=values), layout)
        assert next(model.parameters()).shape == shapes[rank]
        assert_equal(model(batch(T=[[0, 3]]))["T"], [[3, 5, 7, 9, 11]])


@on_ranks(2)
@KINDS
def test_an_output_outlives_later_calls_and_changes_to_the_input(rank, pooled):
    # Large enough for the pooled buffers, which are the ones that get reused.
    values = torch.randn(64, 512)
    model = shard(collection(pooled, T=values), "row_wise")
    bags = batch(T=[[row] for row in range(64)])
    first = model(bags)
    bags.values().zero_()
    bags.lengths().fill_(1)
    for _ in range(3):
        total(model(bags)).backward()
    assert_equal(outputs(first)["T"], values)


@on_ranks(2)
def test_results_can_carry_their_ids(rank):
    for model in every_form(EmbeddingCollection([EmbeddingConfig(8, 2, "T")], need_indices=True)):
        assert model(batch(T=[[7], [0, 2]]))["T"].weights().tolist() == [7, 0, 2]


@pytest.mark.slow_after_first
@on_ranks(2)
@KINDS
def test_hashed_ids_read_the_same_row_under_every_plan(rank, pooled):
    ids = [-(2**63), -1, 0, 8, 2**40 + rank, 2**63 - 1]
    rows = hash_rows(torch.tensor(ids), 8)
    for model in every_form(collection(pooled, config={"hash_ids": True}, T=T)):
        assert_equal(outputs(model(batch(T=[[each] for each in ids])))["T"], T[rows])


@pytest.mark.slow_after_first
@on_ranks(2)
@KINDS
def test_the_padding_row_never_trains(rank, pooled):
    for model in every_form(collection(pooled, config={"padding_idx": -2}, T=T)):
        result = model(batch(T=[[6, 1]]))
        assert_equal(outputs(result)["T"], [[2, 20]] if pooled else [[7, 70], [2, 20]])
        total(result).backward()
        SGD(model.parameters(), lr=1, weight_decay=0.5).step()
        assert_equal(tables(model)["T"][[1, 6]], [[0, 9], [7, 70]])


@on_ranks(2)
def test_a_mean_leaves_padding_out_of_its_count(rank):
    config = EmbeddingBagConfig(8, 2, "T", padding_idx=6, pooling=PoolingType.MEAN)
    module = EmbeddingBagCollection([config])
    rows = tables(module)["T"]
    assert_equal(rows[6], [0, 0])
    for model in every_form(module):
        assert_equal(model(batch(T=[[6, 1, 6], [6]]))["T"], torch.stack([rows[1], rows[6]]))


@pytest.mark.slow_after_first
@on_ranks(2)
@KINDS
def test_the_stages_can_be_called_one_by_one_and_overlap(rank, pooled):
    for plan in every_plan():
        model = shard(collection(pooled, T=T), *plan).module
        first, second = model.input_dist(batch(T=[[rank]])), model.input_dist(batch(T=[[7]]))
        results = [model.output_dist(model.lookup(each.wait())) for each in (first, second)]
        assert_equal(outputs(results[0].wait())["T"], T[[rank]])
        assert_equal(outputs(results[1].wait())["T"], T[[7]])
        (total(results[0].wait()) + total(results[1].wait())).backward()
        SGD(model.parameters(), lr=1).step()
        assert_equal(tables(model)["T"][[0, 1, 7], 0], [0.5, 1.5, 7])
