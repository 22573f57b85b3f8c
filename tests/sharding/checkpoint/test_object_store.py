"""Checkpoints on a real S3 server, with requests that fail, repeat, or arrive late."""

import os
import random
import secrets
import subprocess
import sys
from unittest import mock

import pytest
import torch

from quant import quantize_checkpoint, quantize_inference_model
from sharding import optim
from sharding.checkpoint import (
    CheckpointError,
    async_save,
    commit,
    exists,
    load,
    refresh,
    save,
    saving,
)
from tests.sharding.checkpoint.test_commands import command
from tests.sharding.checkpoint.test_tracking import VALUES, WEIGHT, increment, loaded, step
from tests.support import s3
from tests.support.jobs import Job
from tests.support.models import ROOT, assert_equal, collection, tables
from tests.support.ranks import run
from tests.support.saves import assert_holds, patched_rows, recipe

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3.minio(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture
def proxy(server):
    with s3.Proxy(server) as proxy, s3.connected(proxy.port) as system:
        system.mkdir(bucket := f"b{secrets.token_hex(4)}")
        proxy.url = f"s3://{bucket}/a run"
        proxy.names = lambda: [n.rpartition("/")[2] for n in system.ls(proxy.url, refresh=True)]
        yield proxy


def job():
    model = collection(T=VALUES)
    return model, optim.SGD(model.parameters(), lr=1)


def on_commit(fault):
    return lambda method, path: fault if method == "PUT" and "manifest" in path else None


def train_and_serve(port, url, folder):
    os.chdir(folder)
    with s3.connected(port):
        job = Job("row_wise", recipe(dynamic=True, fused=True))
        serving = Job("column_wise", job.recipe, seed=1)
        for number in range(1, 4):
            async_save(url, job.train(number).model, job.optimizers, incremental=True).result(60)
            assert refresh(url, serving.model) == number
        assert patched_rows(url)
        assert_holds(url, job)
        assert_equal(tables(serving.model), tables(job.model))
    os.chdir(ROOT)


def test_ranks_with_no_shared_disk_and_the_commands(proxy, tmp_path):
    assert not exists(proxy.url)
    run(2, train_and_serve, proxy.port, proxy.url, tmp_path)
    assert not os.listdir(tmp_path)
    writes = [(path, headers) for method, path, headers in proxy.requests if method == "PUT"][1:]
    assert not any("x-amz-copy-source" in map(str.lower, headers) for _, headers in writes)
    assert ["manifest.json" in path for path, _ in writes] == [0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 1]
    command("verify", proxy.url)
    quantize_checkpoint(proxy.url, f"{proxy.url} in int8")
    served, expected = (
        quantize_inference_model(Job(None, recipe(dynamic=True)).model) for _ in "ab"
    )
    load(f"{proxy.url} in int8", served)
    refresh(proxy.url, expected)
    assert_equal(dict(served.state_dict()), dict(expected.state_dict()))


@pytest.mark.parametrize("fault", ["repeat", "lose", "InternalError"])
def test_requests_that_repeat_or_fail_once_do_no_harm(proxy, fault):
    (model, optimizer), serving, rng, last = job(), collection(T=-VALUES), random.Random(0), [False]

    def now_and_then(method, path):
        is_write = method in ("PUT", "DELETE")
        last[0] = fault == "repeat" or (not last[0] and rng.random() < (0.5 if is_write else 0.02))
        return fault if last[0] else None

    proxy.fault = now_and_then
    for number in range(1, 5):
        step(model, optimizer, number)
        save(proxy.url, model, incremental=number != 3)
        assert refresh(proxy.url, serving) == number
        assert_equal(tables(serving), tables(model))
    assert len(proxy.names()) == 4


@pytest.mark.parametrize("kind", ["increment", "fold"])
def test_a_store_that_refuses_from_any_request_on_keeps_the_old_or_the_new(proxy, kind):
    (model, optimizer), serving, found = job(), collection(T=-VALUES), []
    for point in range(100):
        save(proxy.url, model, incremental=True)
        old, start = tables(model), len(proxy.requests)
        step(model, optimizer, *range(1000 if kind == "fold" else 1))
        proxy.fault = lambda *_, end=start + point: "AccessDenied" * (len(proxy.requests) > end)
        try:
            save(proxy.url, model, incremental=True)
            is_saved, requests = True, len(proxy.requests) - start
        except CheckpointError as error:
            is_saved = False
            assert "s3://" in str(error)
        proxy.fault = lambda *_: None
        refresh(proxy.url, serving)
        assert_equal(tables(serving), tables(model) if is_saved else old)
        found.append(is_saved)
        if is_saved and requests <= point:
            break
    assert found == sorted(found) and 5 < found.count(False) < len(found)
    save(proxy.url, model)
    assert len(proxy.names()) == 2


def test_a_reader_that_is_refused_from_any_request_on_changes_nothing(proxy):
    model, optimizer = job()
    for ids in ([], [1], [2]):
        step(model, optimizer, *ids)
        increment(proxy.url, model)
    serving = collection(T=-VALUES)
    for point in range(200):
        end = len(proxy.requests) + point
        proxy.fault = lambda *_, end=end: "AccessDenied" * (len(proxy.requests) > end)
        try:
            refresh(proxy.url, serving)
            break
        except CheckpointError:
            assert_equal(tables(serving)["T"], -VALUES)
    assert point > 10
    assert_equal(tables(serving), tables(model))


def test_a_commit_that_arrives_late_is_either_whole_or_refused(proxy):
    model, optimizer = job()
    increment(proxy.url, model)
    for row, is_overtaken in ((1, False), (2, True)):
        step(model, optimizer, row)
        proxy.fault = on_commit("hold")
        with pytest.raises(CheckpointError, match=r"cannot write s3://.*manifest.json"):
            increment(proxy.url, model)
        proxy.fault = on_commit(None)
        if is_overtaken:
            step(model, optimizer, 3)
            save(proxy.url, model)
        assert s3.send(proxy.target, *proxy.held[-1])[0] == (412 if is_overtaken else 200)
        assert_equal(loaded(proxy.url), tables(model))
        step(model, optimizer, 9)
        assert increment(proxy.url, model) == {WEIGHT: [9]}


@pytest.mark.parametrize(("owner", "name"), [(saving, "commit_save"), (commit, "_put_manifest")])
def test_of_two_jobs_that_save_at_once_one_wins_whole(proxy, owner, name):
    (model, optimizer), rivals = job(), [collection(T=-VALUES)]
    increment(proxy.url, model)
    step(model, optimizer, 1)
    original = getattr(owner, name)

    def after_the_rival(*arguments):
        while rivals:
            save(proxy.url, rivals.pop())
        original(*arguments)

    with (
        mock.patch.object(owner, name, after_the_rival),
        pytest.raises(CheckpointError, match=r"another save to .* finished"),
    ):
        save(proxy.url, model, incremental=True)
    assert_equal(loaded(proxy.url)["T"], -VALUES)
    assert increment(proxy.url, model) is None
    assert len(proxy.names()) == 2


def test_a_store_without_conditional_writes(proxy):
    def refuse_conditions(method, path):
        is_conditional = {"If-Match", "If-None-Match"} & set(proxy.requests[-1][2])
        return "NotImplemented" if method == "PUT" and is_conditional else None

    proxy.fault = refuse_conditions
    model, _ = job()
    assert [increment(proxy.url, model) for _ in range(2)] == [None, {}]


def test_a_file_of_several_parts_whose_requests_all_come_twice(proxy):
    model = collection(T=torch.randn(100_000, 32))
    proxy.fault = lambda *_: "repeat"
    with mock.patch("sharding.checkpoint.locations._PART_BYTES", 5 * 2**20):
        save(proxy.url, model)
    assert sum("partNumber" in path for _, path, _ in proxy.requests) >= 2
    load(proxy.url, other := collection(T=torch.zeros(100_000, 32)))
    assert_equal(tables(other), tables(model))


def test_a_program_that_ends_at_once_finishes_its_upload(proxy):
    program = (
        "import sys, time, torch; from sharding.checkpoint import async_save, saving\n"
        "write = saving.write_rank_file\n"
        "saving.write_rank_file = lambda *arguments: time.sleep(0.5) or write(*arguments)\n"
        "async_save(sys.argv[1], torch.nn.Linear(2, 1), extras=7)"
    )
    subprocess.run([sys.executable, "-c", program, proxy.url], cwd=ROOT, check=True, timeout=120)
    assert load(proxy.url, torch.nn.Linear(2, 1)).extras == 7
