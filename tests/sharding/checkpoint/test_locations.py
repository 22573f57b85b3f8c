"""Checkpoints at URLs."""

import os
from unittest import mock

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile

from sharding import CheckpointError
from sharding.checkpoint import exists, load, save
from tests.sharding.checkpoint.test_commands import command
from tests.support.jobs import Job
from tests.support.models import T, assert_equal, collection, plan_for, shard, tables
from tests.support.ranks import on_ranks


class Object(AbstractBufferedFile):
    """As in an object store, it is read by ranges, and appears only when it is closed."""

    def _fetch_range(self, start, end):
        with open(self.path, "rb") as file:
            return os.pread(file.fileno(), end - start, start)

    def _upload_chunk(self, final=False):
        if final:
            with open(self.path, "wb") as file:
                file.write(self.buffer.getvalue())
        return final


class Bucket(LocalFileSystem):
    protocol = "bucket"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("bucket://"))

    def _open(self, path, mode="rb", block_size=None, **options):
        return Object(self, path, mode, cache_type=options.get("cache_type", "readahead"))


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield f"memory://{tmp_path.name}/run"
    assert set(os.listdir()) <= {"plan.json"}


@on_ranks(2)
def test_a_job_resumes_from_a_url_under_another_plan(rank, tmp_path):
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    job, resumed, url = Job("row_wise"), Job("column_wise", seed=1), f"bucket://{tmp_path}/a/run"
    for step in range(2):
        save(url, job.train(step).model, job.optimizers, extras=step)
    assert load(url, resumed.model, resumed.optimizers).extras == 1
    assert_equal(resumed.snapshot(), job.snapshot())
    assert len(os.listdir(tmp_path / "a/run")) == 3


def test_the_commands_take_urls(url):
    model = collection(T=T)
    assert not exists(url)
    save(url, model)
    with open("plan.json", "w") as file:
        file.write(plan_for(model, "row_wise", ranks=2).to_json())
    command("convert", url, f"{url}2", "--plan", "plan.json")
    command("verify", f"{url}2")
    load(f"{url}2", model := collection(T=T * 0))
    assert_equal(tables(model)["T"], T)


@pytest.mark.parametrize("error", [PermissionError("denied"), LookupError("denied")])
@pytest.mark.parametrize(("protocol", "method"), [("memory", "pipe_file"), ("sftp", "mv")])
def test_a_commit_that_fails_leaves_the_former_save_and_the_next_removes_its_files(
    protocol, method, error, url
):
    save(url, collection(T=T))
    renamed = {"memory"} if protocol == "sftp" else set()
    with (
        mock.patch("sharding.checkpoint.locations._FILE_PROTOCOLS", renamed),
        mock.patch.object(MemoryFileSystem, method, side_effect=error),
        pytest.raises(CheckpointError, match=r"cannot write memory://.*denied"),
    ):
        save(url, collection(T=T * 2))
    load(url, model := collection(T=T * 0))
    assert_equal(tables(model)["T"], T)
    save(url, model)
    assert len(fsspec.filesystem("memory").find(url)) == 2


def test_damage_is_found(url):
    save(url, collection(T=T))
    system = fsspec.filesystem("memory")
    (part,) = system.glob(f"{url}/part-*")
    whole = system.cat_file(part)
    for damaged, problem in ((whole[:-1] + b"x", "fails its digest"), (whole[:-1], "is truncated")):
        system.pipe_file(part, damaged)
        with pytest.raises(CheckpointError, match=problem):
            load(url, collection(T=T))


def test_a_store_that_cannot_be_reached_is_not_taken_for_an_empty_one(url):
    with (
        mock.patch.object(MemoryFileSystem, "info", side_effect=PermissionError("denied")),
        pytest.raises(PermissionError),
    ):
        exists(url)


@on_ranks(2)
def test_a_store_that_the_ranks_do_not_share_is_refused_on_all(rank):
    with pytest.raises(CheckpointError, match=r"rank 0 does not find .* that another rank wrote"):
        save("memory://apart/run", shard(collection(T=T), "row_wise"))


def test_a_file_url_is_a_local_folder_and_an_unknown_protocol_is_named(tmp_path):
    save(tmp_path.as_uri(), collection(T=T))
    assert exists(tmp_path)
    with pytest.raises(CheckpointError, match=r"begins with 'nowhere'.* package for fsspec"):
        save("nowhere://bucket/run", collection(T=T))
