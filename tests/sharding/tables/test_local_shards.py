"""`ShardedTensor`'s methods on the entries of a state dict."""

import copy
import io

import pytest
import torch
from torch import nn

from quant import quantize_inference_model
from sharding.optim import RowWiseAdagrad
from tests.support.models import U, assert_equal, batch, cached, collection, shard, tables, total
from tests.support.ranks import on_ranks

LAYOUTS = ["table_wise", "row_wise", "interleaved", "data_parallel", "cached"]


def sharded(layout):
    return shard(collection(U=U), cached("row_wise", 0.5) if layout == "cached" else layout)


def gathered(entry, rank, dst=0):
    out = torch.zeros(entry.metadata().size, dtype=entry.dtype)
    assert entry.gather(dst, out if rank == dst else None) is None
    return out


@on_ranks(1, 3)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_shards_are_written_in_place_and_gathered_on_any_rank(rank, layout):
    model, last = sharded(layout), torch.distributed.get_world_size() - 1
    (entry,) = model.state_dict().values()
    for each in entry.local_shards():
        (top, left), (rows, width) = each.metadata.shard_offsets, each.metadata.shard_sizes
        assert each.metadata.placement.rank() == rank
        each.tensor.copy_(-U[top : top + rows, left : left + width])
    assert_equal(tables(model)["U"], -U)
    for dst in (0, last):
        assert_equal(gathered(entry, rank, dst), -U * (rank == dst))


@on_ranks(2)
def test_optimizer_state_and_quantized_tables_gather_too(rank):
    model = sharded("column_wise")
    optimizer = RowWiseAdagrad(model.parameters())
    total(model(batch(U=[[1]]))).backward()
    optimizer.step()
    (state,) = optimizer.state_dict()["state"].values()
    assert_equal(gathered(state["sum"], rank), torch.eye(8)[1] * (rank == 0))
    model = shard(quantize_inference_model(collection(U=U)), "column_wise")
    (entry,) = model.state_dict().values()
    assert_equal(gathered(entry, rank), tables(model)["U"] * (rank == 0))


@on_ranks(2)
def test_a_wrong_out_is_refused_on_every_rank_and_torchs_gather_still_works(rank):
    (entry,) = (model := sharded("row_wise")).state_dict().values()
    with pytest.raises(ValueError, match=r"whole shape, \[8, 3\].*got \[4, 3\]"):
        entry.gather(out=torch.empty(entry.size()) if rank == 0 else None)
    first = torch.zeros(1, 3, dtype=torch.int64)
    for picked in (entry.gather(0, first), entry.gather(dim=0, index=first)):
        assert_equal(picked, tables(model)["U"][4 * rank][None])


def test_a_whole_table_stays_a_plain_tensor_in_copies_and_files():
    (entry,) = (model := sharded("table_wise")).state_dict().values()
    assert type(entry) is torch.Tensor and type(nn.Parameter(entry)) is nn.Parameter
    torch.save(entry, file := io.BytesIO())
    assert vars(torch.load(io.BytesIO(file.getvalue()))) == {}
    copied = copy.deepcopy(entry)
    copied.local_shards()[0].tensor.zero_()
    assert not copied.any()
    assert_equal(tables(model)["U"], U)
    entry.requires_grad_().gather(0, torch.zeros(1, 3, dtype=torch.int64)).sum().backward()
    assert entry.grad.sum() == 3
