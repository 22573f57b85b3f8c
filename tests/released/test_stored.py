"""What releases wrote still opens, whole. Add to `stored/`, and never write a file there again.

Commit 8d11197 wrote `plan-1.json` and `profile-1.json`, 6c17be8 wrote `plan-2.json` and
`quantized-1*`, and 3db8956 wrote `pickles/`.
`tests/sharding/checkpoint/test_stored.py` has a training checkpoint and sharded state dicts.
"""

import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from planner import Profile, ShardingPlan, column_wise, row_wise
from quant import quantize_inference_model, saved_widths
from sharding import JaggedTensor, KeyedJaggedTensor, KeyedTensor, checkpoint, optim
from tests.support.models import T, U, assert_equal, batch, collection, outputs, shard
from tests.support.ranks import on_ranks

STORED = Path(__file__).with_name("stored")
PICKLES = STORED / "pickles"
BATCH = batch(T=[[0, 7], [3]], U=[[2], [2, 5]])


def two_collections(scale=1):
    return nn.ModuleDict({"bags": collection(T=scale * T), "rows": collection(False, U=scale * U)})


def quantized():
    return quantize_inference_model(two_collections(), per_table_weight_dtype={"U": "int4"})


def look_up(model):
    model = getattr(model, "module", model)
    return outputs(model.bags(BATCH)) | outputs(model.rows(BATCH))


def backward(model):
    sum(each.square().sum() for each in look_up(model).values()).backward()


@pytest.mark.parametrize(
    ("kind", "name"), [(ShardingPlan, "plan-1"), (ShardingPlan, "plan-2"), (Profile, "profile-1")]
)
def test_a_document_keeps_every_field(kind, name):
    def assert_within(old, new):
        if isinstance(old, dict):
            for key in old.keys() - {"version"}:
                assert_within(old[key], new[key])
        else:
            assert old == new

    text = (STORED / f"{name}.json").read_text()
    assert json.loads(text)["version"] == int(name[-1])
    assert_within(json.loads(text), json.loads(kind.from_json(text).to_json()))


@on_ranks(2)
@pytest.mark.parametrize("layout", [None, "row_wise", "column_wise"])
def test_quantized_tables_of_every_width_give_the_rows_that_they_gave(rank, layout):
    rows = load_file(STORED / "quantized-1-rows.safetensors")
    model = collection(False, **{name: torch.zeros_like(each) for name, each in rows.items()})
    widths = saved_widths(STORED / "quantized-1")
    model = quantize_inference_model(model, per_table_weight_dtype=widths)
    model = shard(model, layout) if layout else model
    checkpoint.load(STORED / "quantized-1", model)
    assert_equal(outputs(model(batch(**{name: [range(6)] for name in rows}))), rows)


def check_resuming(model, saved):
    optimizer = optim.Adagrad(model.named_parameters())
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    backward(model)
    optimizer.step()
    assert_close(look_up(model), saved["after a step"])


def test_state_dicts_from_torch_save_need_no_code_of_ours():
    check_resuming(two_collections(0), torch.load(PICKLES / "state.pt", weights_only=True))


@on_ranks(2)
def test_pickled_state_dicts_of_a_sharded_model(rank):
    model = shard(two_collections(0), {"T": row_wise(), "U": column_wise([1, 0])})
    check_resuming(model, pickle.loads((PICKLES / f"sharded-state-rank{rank}.pkl").read_bytes()))


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_pickled_model_trains_with_its_fused_optimizer(is_wrapped):
    model, expected = torch.load(PICKLES / "model.pt", weights_only=False), two_collections()
    optim.apply_optimizer_in_backward(optim.RowWiseAdagrad, expected.bags.parameters(), {"lr": 0.5})
    model = shard(model, "table_wise") if is_wrapped else model
    assert_equal(look_up(model), look_up(expected))
    backward(model)
    backward(expected)
    assert_close(look_up(model), look_up(expected))


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_pickled_quantized_model_serves(is_wrapped):
    model = torch.load(PICKLES / "quantized-model.pt", weights_only=False)
    assert_equal(look_up(shard(model, "table_wise") if is_wrapped else model), look_up(quantized()))


def test_pickled_batches_and_results():
    saved, model = torch.load(PICKLES / "containers.pt", weights_only=False), two_collections()
    assert list(map(type, saved.values())) == [KeyedJaggedTensor, KeyedTensor, JaggedTensor]
    assert_equal(saved["pooled"]["T"], model.bags(saved["batch"])["T"])
    assert_equal(saved["rows"].to_padded_dense(2), model.rows(BATCH)["U"].to_padded_dense(2))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 exported these programs")
@pytest.mark.parametrize("name", ["bags", "rows"])
def test_an_exported_program_that_takes_and_returns_containers(name, caplog):
    # torch logs a malformed warning about the sample input, which pytest would raise.
    caplog.set_level("ERROR", "torch._export.serde.serialize")
    # The file names the containers twice: as pytree nodes, and in its pickled sample input.
    program = torch.export.load(PICKLES / f"{name}.pt2").module()
    assert_equal(outputs(program(BATCH)), outputs(quantized()[name](BATCH)))
