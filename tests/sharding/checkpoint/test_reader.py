"""Damage is found and named before anything changes, and only what is needed is read."""

import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from sharding.checkpoint import CheckpointError, load, save
from sharding.checkpoint.format import digest_of_fields
from sharding.checkpoint.reader import Checkpoint
from tests.support.models import T, U, assert_equal, collection, shard, tables
from tests.support.ranks import on_ranks, run


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "saved"
    run(2, lambda: save(path, shard(collection(T=T, U=U), "row_wise"), extras={"step": 3}))
    return path


def parts(folder):
    return sorted(folder.glob("*.safetensors"))


def assert_refused(folder, problem):
    model = collection(T=-T, U=-U)
    with pytest.raises(CheckpointError, match=problem):
        load(folder, model)
    assert_equal(tables(model), {"T": -T, "U": -U})


def edit_manifest(folder, change):
    """Change the manifest as a program would that knows how to keep its digest right."""
    fields = json.loads((folder / "manifest.json").read_text())
    heading = {name: fields.pop(name) for name in ("format", "version", "digest")}
    change(fields)
    text = json.dumps(heading | fields | {"digest": digest_of_fields(fields)})
    (folder / "manifest.json").write_text(text)


def test_the_safetensors_library_reads_the_files(folder):
    assert_equal(
        load_file(parts(folder)[1]),
        {"embedding_bags.T.weight[4:8,0:2]": T[4:], "embedding_bags.U.weight[4:8,0:3]": U[4:]},
    )


@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=pytest.mark.slow)])
def test_a_flipped_bit_in_any_byte_of_any_file_is_caught(folder, stride):
    model = collection(T=-T, U=-U)
    for file in folder.iterdir():
        whole = file.read_bytes()
        for position in range(0, len(whole), stride):
            damaged = bytearray(whole)
            damaged[position] ^= 1 << position % 8
            file.write_bytes(damaged)
            with pytest.raises(CheckpointError, match=file.name):
                load(folder, model)
        file.write_bytes(whole)
    assert_equal(tables(model), {"T": -T, "U": -U})


@pytest.mark.parametrize(
    ("harm", "problem"),
    [
        (lambda file: file.unlink(), "is missing"),
        (lambda file: file.write_bytes(b""), "is truncated: it has 0 bytes"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "is truncated"),
        (lambda file: file.write_bytes(file.read_bytes() + b"\n"), "is too long"),
        (lambda file: shutil.copy(parts(file.parent)[0], file), "has a damaged header"),
        (lambda file: file.symlink_to(shutil.move(file, file.parents[1])), "is a link out of"),
    ],
)
def test_a_harmed_file_is_named(folder, harm, problem):
    file = parts(folder)[1]
    harm(file)
    assert_refused(folder, f"{file.name} {problem}")
    with Checkpoint(folder) as checkpoint:
        (message,) = checkpoint.find_damage()
    assert f"{file.name} {problem}" in message


@on_ranks(2)
def test_damage_that_one_rank_meets_raises_on_all_and_changes_nothing(rank, folder):
    model, file = shard(collection(T=-T, U=-U), "row_wise"), parts(folder)[1]
    if rank == 0:
        file.write_bytes(file.read_bytes()[:-1] + b"\0")
    with pytest.raises(CheckpointError, match=rf"on rank 1: .*{file.name} .* rows \[4, 8\).*U"):
        load(folder, model)
    assert_equal(tables(model), {"T": -T, "U": -U})


@pytest.mark.parametrize("name", ["../part.safetensors", "{outside}", "..\\part.safetensors", ".."])
def test_a_manifest_cannot_point_outside_its_folder(folder, name):
    file = parts(folder)[0]
    name = name.format(outside=shutil.move(file, folder.parent / "part.safetensors"))

    def redirect(fields):
        fields.update(json.loads(json.dumps(fields).replace(f'"{file.name}"', json.dumps(name))))

    edit_manifest(folder, redirect)
    assert_refused(folder, "not in its own folder")


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda tensor: tensor["chunks"].pop(), "overlap or leave a gap"),
        (lambda tensor: tensor["chunks"].append(tensor["chunks"][0]), "overlap or leave a gap"),
        (lambda tensor: tensor["chunks"][0].update(offset=10**6), "does not fit part-"),
        (lambda tensor: tensor["chunks"][0].update(digests=[]), "does not fit part-"),
        (lambda tensor: tensor["chunks"][0].update(block_rows=0), "block_rows"),
        (lambda tensor: tensor.update(dtype="F3"), "'F3' is missing or unknown"),
    ],
)
def test_a_manifest_that_contradicts_itself_is_refused(folder, change, problem):
    edit_manifest(folder, lambda fields: change(fields["tensors"][0]))
    assert_refused(folder, problem)


def test_a_reformatted_manifest_opens_and_a_later_format_asks_for_an_upgrade(folder):
    file, model = folder / "manifest.json", collection(T=-T, U=-U)
    fields = json.loads(file.read_text())
    file.write_text(json.dumps(fields, indent=3, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert load(folder, model).extras == {"step": 3}
    file.write_text(json.dumps(fields | {"version": 99}))
    assert_refused(folder, "format version 99, .* upgrade shardwise")


@on_ranks(4)
def test_a_rank_reads_only_the_blocks_that_it_needs(rank, tmp_path):
    values = torch.randn(64, 2)
    with mock.patch("sharding.checkpoint.writer.BLOCK_BYTES", 32):
        save(tmp_path, shard(collection(T=values), "table_wise"))
    model, read = shard(collection(T=-values), "row_wise"), Checkpoint._read_blocks
    with mock.patch.object(Checkpoint, "_read_blocks", autospec=True, wraps=read) as spy:
        spy.side_effect = read
        load(tmp_path, model)
    rows = {row for call in spy.call_args_list for row in call.args[-1][0]}
    assert rows == set(range(16 * rank, 16 * rank + 16))
    assert_equal(tables(model)["T"], values)
