"""Replacing the checkpoint in a folder atomically.

Every save writes files under new names. Putting its manifest in place commits them all at once,
and only then are the files removed that it no longer needs.
"""

import os
import re
import secrets
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from sharding.base.errors import CheckpointError
from sharding.base.files import remedy
from sharding.checkpoint.format import FORMAT, MANIFEST, Key, Manifest
from sharding.checkpoint.increments import Increment, index_name
from sharding.checkpoint.locations import Location, RemotePath, file_sizes
from sharding.checkpoint.reader import Progress, exists, read_manifest
from sharding.checkpoint.writer import (
    WriteItem,
    WrittenFile,
    new_file,
    sync_folder,
    write_rank_file,
)

LOCK_FILE = "save.lock"
_OWN_FILES = re.compile(
    r"(?:part|manifest|increment)-(?P<id>(?:(?P<number>\d{8,})-)?[0-9a-f]{16})"
    r"(?:-\d{5,}\.safetensors|\.tmp|\.json)"
)


@dataclass(slots=True)
class Save:
    """A save that has begun. Other ranks than the one that commits know only its folder and id.

    Attributes:
        id: Its number in the folder, and a random part. It is in the name of each of its files.
        text: The manifest that it found, if any; `previous` is what that says, if it can be read.
        condition: What makes an object store refuse the commit, once the manifest has changed.
        may_commit: Whether a request to commit it has been sent, and could still arrive.
    """

    folder: Location
    id: str
    text: bytes | None = None
    previous: Manifest | None = None
    condition: dict[str, str] = field(default_factory=dict)
    may_commit: bool = False

    @property
    def number(self) -> int:
        """One more than that of the save that it replaces."""
        return int(self.id.partition("-")[0])


@contextmanager
def begin_save(folder: Location) -> Iterator[Save]:
    """Lock the folder for one save. If the block fails before `commit_save`, its files go."""
    with _as_checkpoint_error(f"cannot save to {folder}"):
        new = [each for each in (folder, *getattr(folder, "parents", ())) if not each.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        for each in new:
            if isinstance(each, Path):
                sync_folder(each.parent)
    with _lock(folder):
        with _as_checkpoint_error(f"cannot save to {folder}"):
            save = _look_at(folder)
        if isinstance(folder, Path) and (save.previous or save.text is None):
            # The files of killed saves would otherwise fill the disk.
            _remove_unused(folder, save.previous)
        try:
            yield save
        except BaseException:
            with suppress(CheckpointError, OSError):
                if not save.may_commit and save.id.encode() not in (_manifest_text(folder) or b""):
                    _remove(folder, lambda name: name["id"] == save.id)
            raise


def commit_save(
    save: Save,
    draft: Manifest,
    aliases: Mapping[Key, Key],
    files: Sequence[WrittenFile],
    patched: Collection[Key] | None = None,
) -> None:
    """Make `files` the folder's checkpoint, or its latest increment.

    Args:
        draft: The new manifest, whose files and chunks are replaced by those of `files`.
        aliases: For each tied tensor that was not written, the key of the one that was.
        patched: For an increment, the tensors that keep the base's chunks.
    """
    folder, previous = save.folder, save.previous
    chunks, patches, own = defaultdict(list), defaultdict(list), {}
    with _as_checkpoint_error(f"cannot write {folder / MANIFEST}"):
        # Without a lock, another job may have come between.
        if _manifest_text(folder) != save.text:
            raise _overtaken_error(folder)
        for file in files:
            _check_written(folder, file)
            own[file.name] = file.metadata
            for key, chunk in file.chunks:
                chunks[key].append(chunk)
            for patch in file.patches:
                patches[patch.key].append(patch)
        manifest = replace(draft, files=own, number=save.number, base=save.id, increments=())
        if previous and patched is not None:
            index, increment = Increment(own, patches).encode(save.id)
            with new_file(folder / index_name(save.id), len(index)) as stream:
                stream.write(index)
            chunks |= {key: list(previous.tensors[key].chunks) for key in patched}
            kept = {c.file: previous.files[c.file] for key in patched for c in chunks[key]}
            increments = (*previous.increments, increment)
            manifest = replace(
                manifest, files=kept | own, base=previous.base, increments=increments
            )
        tensors = {
            key: tensor._replace(chunks=tuple(chunks[aliases.get(key, key)]))
            for key, tensor in draft.tensors.items()
        }
        manifest = replace(manifest, tensors=tensors)
        _put_manifest(save, f"{manifest.to_json()}\n".encode("ascii"))
    _remove_unused(folder, manifest)


def write_checkpoint(
    folder: Location,
    draft: Manifest,
    aliases: Mapping[Key, Key],
    items_by_rank: Mapping[int, Sequence[WriteItem]],
    progress: Progress,
) -> None:
    """Write every rank's file from this one process, and commit them."""
    with begin_save(folder) as save:
        files = [
            write_rank_file(folder, save.id, rank, items_by_rank[rank], progress)
            for rank in sorted(items_by_rank)
        ]
        commit_save(save, draft, aliases, files)


def has_all_files(folder: Location, manifest: Manifest) -> bool:
    """Whether a checkpoint's files are there, and as large as they were written."""
    with _as_checkpoint_error(f"cannot save to {folder}"):
        sizes, by_save = file_sizes(folder), Counter[str]()
    for name in filter(None, map(_OWN_FILES.fullmatch, sizes)):
        by_save[name["id"]] += sizes[name[0]]
    has_base = all(sizes.get(name) == file.nbytes for name, file in manifest.files.items())
    return has_base and all(by_save[each.id] == each.nbytes for each in manifest.increments)


def _manifest_text(folder: Location) -> bytes | None:
    return read_manifest(folder) if exists(folder) else None


def _look_at(folder: Location) -> Save:
    path, previous = folder / MANIFEST, None
    condition = path.condition() if isinstance(path, RemotePath) else {}
    if (text := _manifest_text(folder)) is not None:
        if FORMAT.encode() not in text and not _own_files(folder):
            raise CheckpointError(
                f"{path} is not a shardwise manifest, and saving would overwrite it; save to a "
                f"folder of the checkpoint's own"
            )
        with suppress(CheckpointError):
            previous = Manifest.from_json(text, path)
    number = previous.number + 1 if previous else 1
    return Save(folder, f"{number:08}-{secrets.token_hex(8)}", text, previous, condition)


def _check_written(folder: Location, file: WrittenFile) -> None:
    with suppress(FileNotFoundError):
        if (folder / file.name).stat().st_size == file.metadata.nbytes:
            return
    raise CheckpointError(
        f"rank 0 does not find in {folder} the {file.name} that another rank wrote; give every "
        f"rank the same folder, on a file system that all hosts share, or the same URL. If it has "
        f"no locks, let only one job save to the folder at a time"
    )


def _put_manifest(save: Save, text: bytes) -> None:
    folder, temporary = save.folder, f"manifest-{save.id}.tmp"
    if isinstance(folder, Path):
        with new_file(folder / temporary, len(text)) as stream:
            stream.write(text)
        sync_folder(folder)
        (folder / temporary).replace(folder / MANIFEST)
        sync_folder(folder)
        return
    save.may_commit = True
    try:
        (folder / MANIFEST).put(text, save.condition, folder / temporary)
    except OSError as error:
        if _manifest_text(folder) != save.text:
            raise _overtaken_error(folder) from error
        raise


def _overtaken_error(folder: Location) -> CheckpointError:
    return CheckpointError(
        f"another save to {folder} finished while this one was being written, and is kept; let "
        f"only one job save there at a time, and save again"
    )


@contextmanager
def _as_checkpoint_error(what: str) -> Iterator[None]:
    try:
        yield
    except FileExistsError as error:
        raise CheckpointError(f"{what}: it is a file, and a checkpoint is a folder") from error
    except OSError as error:
        way_out = remedy(error, "write to another place")
        raise CheckpointError(f"{what}: {error.strerror or error}; {way_out}") from error


@contextmanager
def _lock(folder: Location) -> Iterator[None]:
    """Make saves to one folder take turns. Each would remove the other's files."""
    if sys.platform == "win32" or not isinstance(folder, Path):
        yield
        return
    import fcntl

    # NFS locks only what is open for writing, which a folder cannot be. Some mounts lock nothing.
    choices = (folder, os.O_RDONLY), (folder / LOCK_FILE, os.O_RDWR | os.O_CREAT)
    with ExitStack() as stack:
        for path, flags in choices:
            with _as_checkpoint_error(f"cannot save to {folder}"):
                stack.callback(os.close, descriptor := os.open(path, flags, 0o666))
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # Closing is not enough, if a data loader has forked during a background save.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
                break
        yield


def _remove_unused(folder: Location, manifest: Manifest | None) -> None:
    """Remove our files that the manifest does not need, as far as that can be done."""
    files, saves = (manifest.files, set(manifest.saves)) if manifest else ({}, set())
    # Without a lock, a save with a higher number may be under way. No other can still commit.
    last = manifest.number if manifest and isinstance(folder, RemotePath) else sys.maxsize

    def is_unused(name: re.Match[str]) -> bool:
        return name[0] not in files and name["id"] not in saves and int(name["number"] or 0) <= last

    with suppress(OSError):
        _remove(folder, is_unused)


def _own_files(folder: Location) -> list[re.Match[str]]:
    return [name for each in folder.iterdir() if (name := _OWN_FILES.fullmatch(each.name))]


def _remove(folder: Location, is_unwanted: Callable[[re.Match[str]], bool]) -> None:
    for name in filter(is_unwanted, _own_files(folder)):
        (folder / name[0]).unlink(missing_ok=True)
