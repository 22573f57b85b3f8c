"""Where a checkpoint lies: in a local folder, or at a URL that fsspec can reach."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from planner.spec.documents import local_path
from sharding.base.errors import CheckpointError

# These show a file while it is being written, and can rename one. An object store does neither.
_FILE_PROTOCOLS = {"ftp", "hdfs", "sftp", "smb", "ssh", "webhdfs", "webHDFS"}
# S3 takes an object in at most 10,000 parts.
_MAX_PARTS, _PART_BYTES = 9_000, 32 * 2**20


class _WithOSErrors:
    """An object whose methods raise only `OSError`. Each back end has kinds of its own."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return getattr(self._inner, name)(*args, **kwargs)
            except (OSError, MemoryError):
                raise
            except Exception as error:
                raise OSError(errno.EIO, f"{type(error).__name__}: {error}") from error

        return call


@dataclass(frozen=True, slots=True)
class RemotePath:
    """A path in an fsspec file system, with those methods of `Path` that checkpoints use."""

    system: Any
    path: str

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(self.system, f"{self.path.rstrip('/')}/{name}")

    def __str__(self) -> str:
        # Unlike the URL that was given, this holds no password.
        return self.system.unstrip_protocol(self.path)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def _uncached(self) -> Any:
        """The file system, which would otherwise not see what other ranks have written."""
        self.system.invalidate_cache()
        return _WithOSErrors(self.system)

    @property
    def _protocols(self) -> set[str]:
        protocol = self.system.protocol
        return {protocol} if isinstance(protocol, str) else set(protocol)

    def stat(self) -> os.stat_result:
        info = self._uncached.info(self.path)
        mode = stat.S_IFREG if info["type"] == "file" else stat.S_IFDIR
        return os.stat_result((mode, 0, 0, 0, 0, 0, info["size"], 0, 0, 0))

    def exists(self) -> bool:
        # fsspec's own takes any error for "no", and a job would then start again from nothing.
        try:
            self.stat()
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def is_file(self) -> bool:
        return self.exists() and stat.S_ISREG(self.stat().st_mode)

    def is_dir(self) -> bool:
        return self.exists() and not self.is_file()

    def iterdir(self) -> Iterator["RemotePath"]:
        # In an object store, a folder exists only while it holds a file.
        with suppress(FileNotFoundError):
            for path in self._uncached.ls(self.path, detail=False):
                yield RemotePath(self.system, path.rstrip("/"))

    def mkdir(self, *, parents: bool, exist_ok: bool) -> None:
        if self.is_file():
            raise FileExistsError(self.path)
        self._uncached.makedirs(self.path, exist_ok=exist_ok)

    def open(self, mode: str, buffering: int) -> Any:
        return _WithOSErrors(self._uncached.open(self.path, mode, cache_type="none"))

    @contextmanager
    def create(self, nbytes: int) -> Iterator[Any]:
        """Yield a file that no other save names, to be given `nbytes`. Closing it stores it."""
        part_bytes = max(-(-nbytes // _MAX_PARTS), _PART_BYTES)
        file = _WithOSErrors(self._uncached.open(self.path, "wb", block_size=part_bytes))
        try:
            yield file
        except BaseException:
            with suppress(OSError):
                file.close()
            raise
        try:
            file.close()
        except OSError:
            # A store refuses to complete an upload twice, as it is asked to if its answer is lost.
            if not self.exists() or self.stat().st_size != nbytes:
                raise

    def read_bytes(self) -> bytes:
        return self._uncached.cat_file(self.path)

    def condition(self) -> dict[str, str]:
        """Return the options that make `put` fail once this file has changed. Only S3 has any."""
        if "s3" not in self._protocols:
            return {}
        try:
            return {"IfMatch": self._uncached.info(self.path)["ETag"]}
        except FileNotFoundError:
            return {"IfNoneMatch": "*"}

    def put(self, data: bytes, condition: dict[str, str], temporary: "RemotePath") -> None:
        """Replace the file at once: with one request or, outside an object store, a rename."""
        try:
            if self._protocols & _FILE_PROTOCOLS:
                self._uncached.pipe_file(temporary.path, data)
                self._uncached.mv(temporary.path, self.path)
            else:
                self._uncached.pipe_file(self.path, data, **condition)
        except OSError as error:
            if condition and error.errno == errno.ENOSYS:
                self.put(data, {}, temporary)
            # Only the answer may have been lost. A repeated request then fails its condition.
            elif not self.exists() or self.read_bytes() != data:
                raise

    def unlink(self, *, missing_ok: bool) -> None:
        with suppress(*[FileNotFoundError] * missing_ok):
            self._uncached.rm_file(self.path)


Location = Path | RemotePath


def file_sizes(folder: Location) -> dict[str, int]:
    """Return the bytes of each file in a folder, by name. An object store needs one listing."""
    if isinstance(folder, Path):
        return {each.name: each.stat().st_size for each in os.scandir(folder) if each.is_file()}
    found = folder._uncached.ls(folder.path, detail=True)
    return {each["name"].rpartition("/")[2]: each["size"] for each in found}


def locate(path: str | os.PathLike[str] | RemotePath) -> Location:
    """Return the place that a path or a URL names."""
    if isinstance(path, RemotePath):
        return path
    if "://" not in (name := os.fspath(path)) or os.path.isabs(name):
        return local_path(path, CheckpointError)
    from fsspec.core import url_to_fs
    from fsspec.implementations.local import LocalFileSystem

    try:
        system, inner = url_to_fs(name)
    except (ImportError, ValueError) as error:
        raise CheckpointError(
            f"cannot open a URL that begins with {name.partition('://')[0]!r}: {error}. Install "
            f"that protocol's package for fsspec, as shardwise's s3 extra does for S3, or give a "
            f"local path"
        ) from error
    return Path(inner) if type(system) is LocalFileSystem else RemotePath(system, inner)
