"""A kernel runs whatever has become of its cache files."""

import errno
import gc
import os
import warnings

import numba
import pytest
from filelock import FileLock

from sharding.kernels import disk_cache


def successor(value):
    return value + 1


@pytest.fixture(autouse=True)
def _cache_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    disk_cache._warn_once.cache_clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


def is_loaded_from_disk():
    """Run the kernel as a new process would."""
    compiled = numba.njit(successor)
    disk_cache.enable_disk_cache(compiled)
    assert compiled(1) == 2
    return bool(compiled.stats.cache_hits)


def test_a_file_that_is_empty_or_cut_short_is_written_again(tmp_path):
    assert not is_loaded_from_disk()
    for suffix, share in [("nbi", 0), ("nbi", 0.5), ("nbc", 0), ("nbc", 0.5)]:
        (path,) = tmp_path.rglob(f"*.{suffix}")
        os.truncate(path, int(path.stat().st_size * share))
        assert [is_loaded_from_disk(), is_loaded_from_disk()] == [False, True]


def test_a_full_disk_gives_one_warning(monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", fail)
    with pytest.warns(RuntimeWarning, match="set NUMBA_CACHE_DIR") as caught:
        assert [is_loaded_from_disk(), is_loaded_from_disk()] == [False, False]
    assert len(caught) == 1


def test_an_index_that_cannot_be_read_or_removed_gives_a_warning(tmp_path):
    is_loaded_from_disk()
    (index,) = tmp_path.rglob("*.nbi")
    index.unlink()
    index.mkdir()
    with pytest.warns(RuntimeWarning, match="cannot write its cache files"):
        assert not is_loaded_from_disk()


def test_a_kernel_that_another_process_has_claimed_is_left_to_it_but_not_for_ever(monkeypatch):
    monkeypatch.setattr(disk_cache, "_CLAIM_S", 0.1)
    disk_cache.enable_disk_cache(compiled := numba.njit(successor))
    with FileLock(compiled._cache.lock_path):
        disk_cache.compile_unless_claimed(compiled, (numba.int64,))
        assert not compiled.signatures
        assert compiled(1) == 2
    disk_cache.compile_unless_claimed(compiled, (numba.float64,))
    assert len(compiled.signatures) == 2


@pytest.mark.parametrize("collects", [False, True])
def test_garbage_collection_is_left_as_it_was_even_by_a_failure(collects):
    disk_cache.enable_disk_cache(compiled := numba.njit(successor))
    (gc.enable if collects else gc.disable)()
    try:
        with pytest.raises(numba.TypingError):
            compiled(None)
        assert gc.isenabled() == collects
    finally:
        gc.enable()
