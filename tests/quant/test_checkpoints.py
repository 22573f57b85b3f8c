"""Quantizing a checkpoint, from Python and from the command line, and serving from its file."""

import math
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from planner import DataType
from quant import quantize_checkpoint, quantize_inference_model, saved_widths, shard_quant_model
from quant.__main__ import main
from quant.codec import decode, encode
from sharding import checkpoint, full_state_dict
from tests.support.jobs import Job, Recipe
from tests.support.models import U, assert_equal, collection, plan_for, shard, tables
from tests.support.quantized import WIDTHS, Case
from tests.support.ranks import on_ranks, run


def command(*arguments):
    main([str(argument) for argument in arguments])


@pytest.mark.slow_after_first
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    "source", [DataType.FP32, pytest.param(DataType.BF16, marks=pytest.mark.slow)]
)
def test_a_quantized_checkpoint_is_that_of_the_quantized_model(width, source, tmp_path):
    recipe = Recipe((40, 7), data_type=source)

    def save():
        job = Job({"T": "brick", "U": "data_parallel"}, recipe).train(0)
        checkpoint.save(tmp_path / "float", job.model, job.optimizers, extras="kept")
        floats = tables(job.model)
        return floats, full_state_dict(quantize_inference_model(job.model, **options))

    options = {"quantization_dtype": width, "per_table_weight_dtype": {"U": "int2"}}
    floats, expected = run(3, save)[0]
    with mock.patch.multiple("quant.float_tables", _BLOCK_VALUES=20, _READ_VALUES=50):
        report = quantize_checkpoint(tmp_path / "float", tmp_path / "out", **options)
    assert saved_widths(tmp_path / "out") == dict(report) == {"ebc.T": width, "ec.U": DataType.INT2}
    model = quantize_inference_model(Job(None, recipe).model, per_table_weight_dtype=report)
    assert checkpoint.load(tmp_path / "out", model).extras == "kept"
    assert_equal(model.state_dict(), expected)
    errors = decode(tables(model)["T"], width, 7) - floats["T"]
    assert report.tables[0].rms_error == pytest.approx(errors.square().mean().sqrt().item())
    assert report.nbytes == sum(table.nbytes for table in tables(model).values())


def test_a_collection_under_two_names_is_quantized_and_stored_once(tmp_path):
    def shared():
        return nn.ModuleDict(dict.fromkeys(["first", "second"], collection(U=U)))

    checkpoint.save(tmp_path / "float", shared())
    report = quantize_checkpoint(tmp_path / "float", tmp_path / "out", quantization_dtype="int4")
    assert saved_widths(tmp_path / "out") == dict(report) == {"first.U": DataType.INT4}
    assert next(tmp_path.glob("out/*.safetensors")).read_bytes().count(b".weight") == 1
    model = quantize_inference_model(shared(), per_table_weight_dtype=report)
    model.first.embedding_bags["U"].weight.zero_()
    checkpoint.load(tmp_path / "out", model)
    assert_equal(tables(model)["U"], encode(U, DataType.INT4))


def test_the_command_prints_each_tables_size_and_error(tmp_path, capsys):
    checkpoint.save(tmp_path / "float", collection(T=torch.randn(100, 8), U=U))
    command(tmp_path / "float", tmp_path / "out", "--dtype", "INT4", "--table", "U=fp16")
    text = capsys.readouterr().out
    assert re.search(r"T +100 x 8 +INT4 +800 B +3,200 B +0\.0\d+ +\d\.\d+%", text)
    assert re.search(r"U +8 x 3 +FP16 +48 B +96 B +0 ", text)
    command(tmp_path / "float", tmp_path / "out", "--budget", "1.3kB", "--importance", "T=2")
    assert saved_widths(tmp_path / "out") == {"T": DataType.INT8, "U": DataType.FP16}


def test_mistakes_are_one_line_and_spoil_no_checkpoint(tmp_path):
    good, bad, out = (tmp_path / name for name in ("good", "bad", "out"))
    checkpoint.save(good, collection(U=U))
    checkpoint.save(bad, collection(U=U.index_fill(0, torch.tensor(5), math.nan)))
    command(good, out)
    for arguments, problem in (
        ([bad, out, "--dtype=int4"], "row 5 of table 'U'"),
        ([bad, out, "--budget=1MB"], "row 5 of table 'U'"),
        ([good, good / ".." / "good"], "is the float checkpoint"),
        ([out, bad], "already INT8"),
        ([good, out, "--table=V=int4"], "names 'V', which is no table"),
        ([good, out, "--budget=39B"], "take 40 bytes at their narrowest"),
        ([tmp_path / "absent", out], "no such folder"),
    ):
        with pytest.raises(SystemExit, match=f"^error: .*{problem}"):
            command(*arguments)
    assert (saved_widths(good), saved_widths(out)) == ({"U": DataType.FP32}, {"U": DataType.INT8})
    assert len(list(out.iterdir())) == 2


def is_mapped(weight, folder):
    for line in Path("/proc/self/maps").read_text().splitlines():
        if weight.data_ptr() in range(*(int(edge, 16) for edge in line.split()[0].split("-"))):
            return str(folder) in line
    return False


@pytest.mark.slow_after_first
@on_ranks(2)
@pytest.mark.parametrize(("layout", "maps"), [(None, 1), ("row_wise", 1), ("column_wise", 0)])
def test_whole_rows_are_served_from_the_file_and_never_written_back(rank, layout, maps, tmp_path):
    case = Case("sum", None, rank)
    checkpoint.save(tmp_path, shard(case.unsharded, "table_wise"))
    model, local = case.blank(), case.blank()
    if layout:
        local = shard_quant_model(local, sharding_plan=plan_for(local, layout))[0]
        model = shard(model, layout)
    for each in (model, local):
        each(case.features)
        checkpoint.load(tmp_path, each, mmap=True)
        case.check(each)
    holder = local.embedding_bags["b"]
    weights = [each.weight for each in getattr(holder, "shards", [holder])]
    for weight in [*weights, model.get_submodule("embedding_bags.b").weight]:
        assert is_mapped(weight, tmp_path) == maps
    model.load_state_dict(case.blank().state_dict())
    checkpoint.load(tmp_path, model)
    case.check(model)
    case.check(local)
