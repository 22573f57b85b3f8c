"""A checkpoint's folder, and how a new checkpoint takes the place of the one in it.

Every save writes files of new names. Renaming its manifest into place publishes them all at once,
and only then are the former files removed.
"""

import errno
import os
import re
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sharding.checkpoint.manifest import FORMAT, Manifest
from sharding.errors import CheckpointError

MANIFEST = "manifest.json"
_OUR_FILES = re.compile(r"part-[0-9a-f]{16}-\d{5,}\.safetensors|manifest-[0-9a-f]{16}\.tmp")


def exists(path: str | os.PathLike[str]) -> bool:
    """Whether a save to `path` has ever finished. One that was cut short leaves no checkpoint."""
    return Path(path, MANIFEST).exists()


def part_name(token: str, rank: int) -> str:
    """Return the name of one rank's file in one save."""
    return f"part-{token}-{rank:05}.safetensors"


def read_manifest(folder: Path) -> bytes:
    """Return the text of a checkpoint's manifest."""
    try:
        return (folder / MANIFEST).read_bytes()
    except OSError as error:
        if not folder.exists():
            problem = "there is no such folder"
        elif not folder.is_dir():
            problem = "it is a file, and a checkpoint is a folder"
        elif (folder / ".metadata").exists():
            problem = "torch.distributed.checkpoint wrote it, so use dcp.load"
        elif isinstance(error, FileNotFoundError):
            problem = f"it has no {MANIFEST}, so no save to it has finished"
        else:
            problem = f"{MANIFEST}: {error.strerror}"
        raise CheckpointError(f"cannot open the checkpoint {folder}: {problem}") from error


@contextmanager
def replacing(folder: Path) -> Iterator[str]:
    """Hold the folder for one save, and yield the token that names its files.

    On leaving, the files of whichever checkpoint is not the published one are removed.
    """
    with _explained(f"cannot save to {folder}"):
        new = [each for each in (folder, *folder.parents) if not each.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        for each in new:
            sync_folder(each.parent)
    with _locked(folder):
        _refuse_foreign_manifest(folder)
        # What killed saves left would otherwise fill the disk.
        _sweep(folder)
        token = secrets.token_hex(8)
        try:
            yield token
        except BaseException:
            with suppress(OSError):
                if not exists(folder) or token.encode() not in (folder / MANIFEST).read_bytes():
                    _remove(folder, lambda name: token in name)
            raise
        _sweep(folder)


def publish(folder: Path, token: str, manifest: Manifest) -> None:
    """Make `manifest`, whose files have been written and synced, the folder's checkpoint."""
    draft = folder / f"manifest-{token}.tmp"
    for name, facts in manifest.files.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != facts.nbytes:
            raise CheckpointError(
                f"rank 0 does not find in {folder} the {name} that another rank wrote; give every "
                f"rank the same folder, on a file system that all hosts share"
            )
    with _explained(f"cannot write {folder / MANIFEST}"):
        with draft.open("x", encoding="ascii") as file:
            file.write(manifest.to_json() + "\n")
            file.flush()
            os.fsync(file.fileno())
        sync_folder(folder)
        os.replace(draft, folder / MANIFEST)
        sync_folder(folder)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder survive a power cut, where the system has a way to."""
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except FileExistsError as error:
        raise CheckpointError(f"{what}: it is a file, and a checkpoint is a folder") from error
    except OSError as error:
        raise CheckpointError(f"{what}: {error.strerror or error}") from error


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Make saves to one folder take turns. Each would sweep away the other's files."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with _explained(f"cannot save to {folder}"):
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some network file systems have no locks.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _refuse_foreign_manifest(folder: Path) -> None:
    if exists(folder) and FORMAT.encode() not in read_manifest(folder) and not _own_files(folder):
        raise CheckpointError(
            f"{folder / MANIFEST} is not a shardwise manifest, and saving would overwrite it; "
            f"save to a folder of the checkpoint's own"
        )


def _sweep(folder: Path) -> None:
    """Remove our files that the manifest does not name. If it cannot be read, remove nothing."""
    with suppress(CheckpointError, OSError):
        kept = Manifest.from_json(read_manifest(folder), folder).files if exists(folder) else {}
        _remove(folder, lambda name: name not in kept)


def _own_files(folder: Path) -> list[str]:
    return [name for name in os.listdir(folder) if _OUR_FILES.fullmatch(name)]


def _remove(folder: Path, is_unwanted: Callable[[str], bool]) -> None:
    for name in filter(is_unwanted, _own_files(folder)):
        (folder / name).unlink(missing_ok=True)
