"""Whatever a checkpoint's files hold, every reader gives a result or one of our errors.

`pytest tests/sharding/checkpoint/test_fuzz.py --draws 5000` is the long run.
"""

import contextlib
import functools
import io
import json
import math
import operator
import os
import shutil
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from quant import choose_widths, quantize_checkpoint, quantize_inference_model, saved_widths
from sharding import optim
from sharding.checkpoint import CheckpointError, commands, load, save
from sharding.checkpoint.format import MANIFEST, digest, digest_of_fields
from sharding.checkpoint.reader import Checkpoint, ignore_progress
from tests.support.models import ROOT, T, U, batch, collection, plan_for, total

# No test file is near this size, so a larger tensor comes from a number that was not checked.
MAX_VALUES = 2**20
EXTRAS = {"a": (b"\xff", {float("inf")}, np.arange(2), np.str_("b"), torch.ones(1), None)}


def build(kind):
    model = nn.ModuleDict({"e": collection(T=T, U=U), "head": nn.BatchNorm1d(1)})
    if kind == "quantized":
        return quantize_inference_model(model, per_table_weight_dtype={"U": "int4"}), None
    tables = optim.Adam(model.e.parameters())
    return model, [tables, torch.optim.Adagrad(model.head.parameters())]


class Target:
    """A checkpoint's files, and a folder in which to read them once they are changed."""

    def __init__(self, kind, root):
        self.kind, self.root, self.folder = kind, root, root / "changed"
        model, optimizers = build("float")
        total(model.e(batch(T=[[0]], U=[[1]]))).backward()
        optimizers[0].step()
        save(root / "float", model, optimizers, extras=EXTRAS)
        quantize_checkpoint(
            root / "float", root / "quantized", per_table_weight_dtype={"U": "int4"}
        )
        self.plan = root / "plan.json"
        self.plan.write_text(
            plan_for(model, {"T": "row_wise", "U": "column_wise"}, ranks=2).to_json()
        )
        # The files' names are part of the input, which must be the same on every run.
        with Checkpoint(root / kind) as whole, mock.patch("secrets.token_hex", lambda _: "0" * 16):
            commands.convert_to_plan(whole, self.folder, self.plan)
        self.files = {each.name: each.read_bytes() for each in sorted(self.folder.iterdir())}

    def document(self):
        return json.loads(self.files[MANIFEST])

    def read(self, changed):
        """Return how each reader ends on the changed files. Any other ending is raised."""
        for name, contents in (self.files | changed).items():
            (self.folder / name).write_bytes(contents)
        shutil.rmtree(out := self.root / "out", ignore_errors=True)

        def command(function, *arguments, **options):
            with Checkpoint(self.folder) as checkpoint:
                function(checkpoint, *arguments, **options)

        readers = {
            "load": lambda: load(self.folder, *build(self.kind), mmap=True),
            "partial load": lambda: load(self.folder, *build(self.kind), strict=False),
            "inspect": lambda: command(commands.inspect),
            "verify": lambda: command(commands.verify),
            "to plan": lambda: command(commands.convert_to_plan, out / "plan", self.plan),
            "to file": lambda: command(commands.convert_to_file, out / "file", with_optimizer=True),
            "widths": lambda: saved_widths(self.folder),
            "budget": lambda: choose_widths(self.folder, 1000, widths=["int8"]),
            "quantize": lambda: quantize_checkpoint(self.folder, out / "quantized"),
        }
        if (opened := ending(lambda: command(lambda _: None))) is not None:
            return dict.fromkeys(readers, opened)
        with contextlib.redirect_stdout(io.StringIO()), mock.patch("torch.empty", small_empty):
            return {name: ending(reader) for name, reader in readers.items()}


def small_empty(*shape, empty=torch.empty, **options):
    assert empty(*shape, device="meta").numel() <= MAX_VALUES, "a huge allocation"
    return empty(*shape, **options)


def ending(reader):
    """Return `None` for a result, and the message for an error that was raised on purpose."""
    try:
        reader()
    except (CheckpointError, SystemExit, ValueError) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        is_ours = Path(frame.filename).relative_to(ROOT).parts[0] in (
            "sharding",
            "quant",
            "planner",
        )
        if not is_ours or not frame.line.startswith("raise") or "partly loaded" in str(error):
            raise
        return str(error)
    return None


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    no_bar = contextlib.nullcontext(ignore_progress)
    with mock.patch("os.fsync"), mock.patch.object(commands, "progress_bar", lambda *_: no_bar):
        yield {kind: Target(kind, tmp_path_factory.mktemp(kind)) for kind in ("float", "quantized")}


def signed(document):
    """Return the manifest with a digest that matches, so that its contents are what is checked."""
    fields = {k: v for k, v in document.items() if k not in ("format", "version", "digest")}
    return {MANIFEST: json.dumps(document | {"digest": digest_of_fields(fields)}).encode()}


def places(node, place=()):
    children = (
        node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    )
    for key in children:
        yield (*place, key)
        yield from places(node[key], (*place, key))


def at(document, place):
    return functools.reduce(operator.getitem, place, document)


NUMBERS = st.integers(-1, 12) | st.sampled_from([2**20, 2**31, 2**40, 2**62, 2**63, 2**64, 10**400])
WORDS = st.text(max_size=3) | st.sampled_from(
    [
        *("F64", "F16", "F8_E5M2", "C64", "I32", "U8", "BOOL", "INT4", "FP16", "Adam", "step"),
        *("params", "tensor", "array", "number", "dict", "set", "counter", "float", "bytes"),
        *("O", "<U1", "S0", "(9,)f8", "i4,,", "/////w==", "\ud800", "x" * 5000),
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


def mutate(document, draw):
    every = list(places(document))
    # Choose the field first, or nearly every change would be to a chunk.
    field = draw(st.sampled_from([key for key in document if key not in ("format", "digest")]))
    *path, key = draw(st.sampled_from([place for place in every if place[0] == field]))
    parent = at(document, path)
    old = parent[key]
    how = draw(st.sampled_from(["like", "like", "like", "any", "drop", "nest", "repeat", "rename"]))
    if how == "drop":
        del parent[key]
    elif how == "nest":
        for _ in range(draw(st.sampled_from([1, 2, 150, 400]))):
            parent[key] = [parent[key]]
    elif how == "repeat" and isinstance(parent, list):
        parent.insert(key, json.loads(json.dumps(old)))
    elif how == "rename" and isinstance(parent, dict):
        parent[draw(WORDS)] = parent.pop(key)
    elif how == "like":
        peers = [json.dumps(at(document, place)) for place in every if place[-1] == key]
        own = {int: NUMBERS, str: WORDS}.get(type(old), st.nothing())
        parent[key] = draw(st.sampled_from(peers).map(json.loads) | own)
    else:
        parent[key] = draw(VALUES)


def fuzz(request, examples_per_draw):
    return settings(
        max_examples=math.ceil(examples_per_draw * request.config.getoption("--draws")),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def test_the_unchanged_files_are_read(targets):
    assert set(targets["float"].read({}).values()) == {None}
    endings = targets["quantized"].read({})
    assert [name for name in endings if endings[name]] == ["budget", "quantize"]


def test_any_change_to_the_manifests_structure(targets, request):
    @fuzz(request, 1.5)
    @given(st.sampled_from(list(targets)), st.integers(1, 3), st.data())
    def check(kind, changes, data):
        document = targets[kind].document()
        for _ in range(changes):
            mutate(document, data.draw)
        targets[kind].read(signed(document))

    check()


def test_any_change_to_any_files_bytes(targets, request):
    @fuzz(request, 0.5)
    @given(st.sampled_from(list(targets)), st.booleans(), st.data())
    def check(kind, is_signed, data):
        target = targets[kind]
        name = data.draw(st.sampled_from(list(target.files)))
        old = target.files[name]
        start, new = data.draw(st.integers(0, len(old))), data.draw(st.binary(max_size=8))
        removed = data.draw(st.sampled_from([len(new), len(new), 0, 9, len(old)]))
        changed = {name: old[:start] + new + old[start + removed :]}
        if is_signed and name != MANIFEST:
            changed |= signed(with_digests_of(target.document(), name, changed[name]))
        endings = target.read(changed)
        if name != MANIFEST and not is_signed and changed[name] != old:
            assert name in endings["verify"]

    check()


def with_digests_of(document, name, contents):
    file = document["files"][name]
    file.update(nbytes=len(contents), header_digest=digest(contents[: file["header_bytes"]]))
    chunks = [c for tensor in document["tensors"] for c in tensor["chunks"] if c["file"] == name]
    chunks.sort(key=lambda chunk: chunk["offset"])
    for chunk, end in zip(chunks, [*(c["offset"] for c in chunks[1:]), None], strict=True):
        chunk["digests"] = [digest(contents[chunk["offset"] : end])]
    return document


TABLE = "tables", "e.embedding_bags.T.weight"
# Of the model's tensors, the last is the batch norm's count, and then comes the state of T.
WEIGHT, STATE = ("tensors", 0), ("tensors", 7)


@pytest.mark.parametrize(
    ("place", "value", "reader", "problem"),
    [
        (("hashed",), [[]], "inspect", "is no str"),
        (("hashed",), 2**62, "load", "is no list"),
        (("version",), 1, "load", "not those of format 1"),
        ((*TABLE, "collection"), {"a": 1}, "to plan", "is no str"),
        ((*TABLE, "table"), {"a": 1}, "quantize", "is no str"),
        ((*TABLE, "dim"), 2**40, "to plan", "no FP32 table of 1099511627776 columns"),
        ((*TABLE, "seed"), 2**64, "load", "seed is past the limit"),
        (("extras",), {"": {}}, "inspect", "is no list"),
        (("extras_by_rank", 0), 0.0, "load", "is no int"),
        (("extras", 0), {"number": ["<U1", [], "AACAPw=="]}, "load", "not Unicode"),
        (("extras", 0), {"array": ["i4,,", [0], ""]}, "load", "no type of an array"),
        (("extras", 0), json.loads("[" * 300 + "]" * 300), "load", "nested"),
        ((*WEIGHT, "chunks", 0, "digests", 0), [[""]], "verify", "is no str"),
        ((*WEIGHT, "dtype"), "I32", "quantize", "no FP32 table"),
        ((*WEIGHT, "shape"), [1] * 65, "load", "dims is past the limit of 64"),
        ((*WEIGHT, "shape"), [0, 2**40, 2**40], "to file", "size is past the limit"),
        ((*STATE, "dtype"), "I32", "load", "no state for a table"),
        (("values", 0, "value"), 10**400, "load", "no count of steps"),
        (("groups", 0, "options"), [], "inspect", "is no dict"),
        (("groups", 0, "options"), {"dict": [["params", 1]]}, "load", "replace its parameters"),
        (("groups", 0, "params", 0), [], "load", "is no str"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_wrong_field_is_named(targets, place, value, reader, problem):
    document = targets["float"].document()
    at(document, place[:-1])[place[-1]] = value
    assert problem in targets["float"].read(signed(document))[reader]


def reshape(document, place, shape, box):
    tensor = at(document, place)
    tensor.update(shape=shape, chunks=[tensor["chunks"][0] | {"box": box, "block_rows": 2**50}])
    return tensor["chunks"][0]


@pytest.mark.parametrize("place", [WEIGHT, ("tensors", 2), ("tensors", -1)])
def test_a_size_that_the_files_do_not_have_is_never_allocated(targets, place):
    document = targets["float"].document()
    chunk = reshape(document, place, [2**40, 2], [[0, 2**40], [0, 2]])
    chunk["offset"], document["files"][chunk["file"]]["nbytes"] = 2**20, 2**50
    endings = targets["float"].read(signed(document))
    assert all("is truncated" in endings[name] for name in ("verify", "to file", "partial load"))


def test_sizes_that_would_take_for_ever_are_not_worked_through(targets):
    target = targets["float"]
    at(document := target.document(), ("tensors", 2)).update(shape=[2**56, 0], chunks=[])
    assert target.read(signed(document))["to file"] is None
    reshape(document := target.document(), WEIGHT, [2] * 50, [[0, 1]] * 50)
    assert "cut along 50 dims" in target.read(signed(document))["inspect"]
    at(document := target.document(), WEIGHT)["chunks"][0]["offset"] += 1
    assert "share bytes" in target.read(signed(document))["inspect"]


def test_a_manifest_that_is_huge_or_a_pipe_is_not_read(tmp_path):
    with (tmp_path / MANIFEST).open("wb") as file:
        file.truncate(2**31 + 1)
    (tmp_path / "pipe").mkdir()
    os.mkfifo(tmp_path / "pipe" / MANIFEST)
    for folder in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(CheckpointError, match=r"not a plain file of at most 2\.0 GiB"):
            Checkpoint(folder)
    (tmp_path / MANIFEST).unlink()


def test_extras_that_can_be_saved_can_be_loaded(tmp_path):
    model, extras = nn.Linear(1, 1), None
    for _ in range(66):
        extras = {"a": extras}
    save(tmp_path, model, extras=extras)
    with pytest.raises(ValueError, match="extras is nested past the limit of 200"):
        save(tmp_path, model, extras={"a": extras})
    assert load(tmp_path, model).extras == extras
