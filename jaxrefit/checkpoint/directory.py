"""Makes a checkpoint appear, change and vanish as a whole, on a disk or in a bucket.

A bucket cannot rename a directory, so a checkpoint is written in place. Each save puts its data in
a new folder, and commits by replacing one file, ``jaxrefit.json``, which names that folder. While
it runs, the file ``.saving`` names it too. That marks what a killed save leaves as ours to clear,
and tells a save that a later one has taken over.

Release 0.1.0 renamed directories. One of its killed saves may have left ``.NAME.tmp-*`` beside a
checkpoint, or ``.NAME.old``, which stands in while ``NAME`` holds no checkpoint.
"""

import contextlib
import fcntl
import functools
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from jaxrefit.checkpoint import manifest, orbax_compat, storage
from jaxrefit.checkpoint.orbax_compat import ITEM
from jaxrefit.core.errors import InputError, PeerError, RefitError, StoreError
from jaxrefit.core.threads import in_parallel
from jaxrefit.files.access import (
    clear_if_abandoned,
    flush,
    move,
    read_limited,
    remove,
    reporting,
    resolve,
    write_atomically,
    write_durably,
)
from jaxrefit.files.buckets import BucketPath, Location, PathLike

_MARKER = ".saving"
_DELETING = "deleting"  # What the marker says while a checkpoint is deleted.
_LOCK_SECONDS = 30  # How long a save waits for another one of the same path before it takes over.
_SCRATCH = re.compile(r"\.(.+)\.tmp-[0-9a-f]{12}", re.DOTALL)
_OLD = re.compile(r"\.(.+)\.old", re.DOTALL)
_STEP = re.compile("0|[1-9][0-9]*")
_ORBAX_STEP = re.compile("(?:.+_)?([0-9]+)")  # Orbax can add a prefix, and pad with zeros.

T = TypeVar("T")


class Step(NamedTuple):
    """Retention counts and deletes only the steps that have a manifest, which are *ours*."""

    path: Location
    is_ours: bool


def has_manifest(path: Location) -> bool:
    with reporting(path):
        return (path / manifest.FILE).is_file()


def find(path: Location) -> Location | None:
    """The directory that holds jaxrefit's checkpoint ``path``, if there is one."""
    if has_manifest(path):
        return path
    with reporting(path):
        old = _old(path)
        stands_in = has_manifest(old) and _is_vacant(path)
        return old if stands_in else None


def find_any(path: Location) -> Location | None:
    """``find``, which also takes plain Orbax's checkpoints, and ours that have lost a manifest."""
    return find(path) or (path if _has_orbax_files(path) else None)


def locate(given: PathLike) -> Location:
    """``find_any``, with an error that says what is there instead."""
    path = resolve(given)
    found = find_any(path)
    if found is not None:
        return found
    with reporting(path):
        if _is_unfinished(path):
            raise InputError(f"{path}: expected a checkpoint, found a save that has not finished.")
        inside = names_in(path)
        if inside:
            last = max(inside, key=lambda name: (len(name), name))
            raise InputError(
                f"{path}: expected a checkpoint, found a directory of them. Name one, such as "
                f"{path / last}, or use Checkpointer."
            )
        problem = "a file" if path.is_file() else "nothing"
        if path.is_dir():
            problem = f"no {manifest.FILE} in it, and no finished save of Orbax's"
    raise InputError(f"{path}: expected a checkpoint, found {problem}.")


def names_in(parent: Location) -> list[str]:
    """The finished checkpoints in a directory."""
    names = _checkpoint_names(parent)
    found = _map(parent, lambda name: find_any(parent / name), names)
    return [name for name, path in zip(names, found, strict=True) if path is not None]


def steps_in(parent: Location) -> dict[int, Step]:
    """The finished steps in a directory, oldest first. It looks into no other entry."""

    def step_at(name: str) -> Step | None:
        ours = find(parent / name)
        if ours is not None:
            return Step(ours, True) if _STEP.fullmatch(name) else None
        return Step(parent / name, False) if _has_orbax_files(parent / name) else None

    numbers = {
        name: int(match[1])
        for name in _checkpoint_names(parent)
        if (match := _ORBAX_STEP.fullmatch(name))
    }
    # Where two directories have one number, the one with the plainer name comes last, and wins.
    names = sorted(numbers, key=lambda name: (numbers[name], -len(name)))
    steps = zip(names, _map(parent, step_at, names), strict=True)
    return {numbers[name]: step for name, step in steps if step is not None}


def check_free(path: Location, overwrite: bool) -> None:
    """Refuses to replace a checkpoint unasked, and to replace anything else at all."""
    with reporting(path):
        if find(path):
            if not overwrite:
                raise InputError(
                    f"{path} already holds a checkpoint. Pass overwrite=True to replace it."
                )
        elif not _is_vacant(path):
            found = "a file" if path.is_file() else "other files"
            if orbax_compat.is_from_jaxrefit(path):
                found = f"one that has lost its {manifest.FILE}"
            elif orbax_compat.is_finished(path):
                found = "one of plain Orbax's, which jaxrefit never replaces"
            raise InputError(
                f"{path}: expected nothing, an empty directory or a checkpoint, found {found}. "
                "Choose another path."
            )


def check_shared(path: Location) -> None:
    """For the other processes, once process 0 has begun an ``Update``."""
    with reporting(path):
        if isinstance(path, Path) and not (path / _MARKER).exists():
            raise StoreError(
                f"{path}: expected a directory that all processes share, but this one does not "
                "see what process 0 made there."
            )


class Update:
    """One save's change to a directory, which process 0 makes by ``begin`` and ``commit``.

    Leaving the ``with`` block in between removes what the save has written.

    Attributes:
        folder: The folder under ``state`` for this save's data.
    """

    def __init__(self, path: Location, *, overwrite: bool) -> None:
        self.folder = f"save-{uuid.uuid4().hex[:12]}"
        self._path, self._overwrite = path, overwrite
        self._lock = contextlib.ExitStack()
        self._made_directory = self._may_roll_back = False

    def begin(self) -> str:
        """Claims the directory, clears what a killed save left there, and returns ``folder``."""
        path = self._path
        with self._failing_as("was not saved"):
            if isinstance(path, Path):
                self._make_directory(path)
            is_locked = self._lock.enter_context(_locked(path, _LOCK_SECONDS))
            check_free(path, self._overwrite)
            earlier = _marker(path)
            self._may_roll_back = True
            path.mkdir(exist_ok=True)  # A save that failed while this one waited has removed it.
            write_durably(path / _MARKER, self.folder.encode())
            flush(path)
            if earlier is not None and not has_manifest(path):
                _remove_our_files(path, everything=earlier == _DELETING)
            elif earlier is not None and is_locked:
                _remove_unused_data(path)
        return self.folder

    def commit(self, content: bytes, orbax_files: Mapping[str, bytes]) -> None:
        """Makes ``content`` the manifest, durably, and deletes the data of the earlier one."""
        path = self._path
        with self._failing_as("was not saved"):
            if _marker(path) != self.folder:
                raise StoreError("Another save of the same path has begun, and has taken over.")
            # Orbax's files for an earlier checkpoint must stay until that one has been replaced.
            is_replacing = (path / ITEM / storage.INDEX_FILE).is_file() and has_manifest(path)
            if orbax_files:
                flush(path / ITEM / self.folder)
                flush(path / ITEM)
            if not is_replacing:
                self._write_orbax_files(orbax_files)
            self._may_roll_back = False  # A write that fails in a bucket may yet take effect.
            write_atomically(path / manifest.FILE, content, _draft(path, manifest.FILE))
        with self._failing_as("is saved, but its directory could not be tidied"):
            if is_replacing:
                self._write_orbax_files(orbax_files)
            stale = _drafts(path) + [path / name for name in orbax_compat.NAMES if not orbax_files]
            stale += [
                path / ITEM / name
                for name in _names(path / ITEM)
                if name != self.folder and f"{ITEM}/{name}" not in orbax_files
            ]
            # A later save writes its marker before its data, so none of that is in the list.
            if _marker(path) == self.folder:
                for entry in stale:
                    remove(entry)
                (path / _MARKER).unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._may_roll_back:
                remove(self._path / ITEM / self.folder)
                # After these, a process may still be writing. The next save clears up after it.
                is_quiet = isinstance(error, Exception) and not isinstance(error, PeerError)
                if is_quiet and _marker(self._path) in (self.folder, "", None):
                    if not has_manifest(self._path):
                        _remove_our_files(self._path, everything=False)
                    (self._path / _MARKER).unlink(missing_ok=True)
            if self._made_directory and error is not None:
                _remove_if_empty(self._path)

    def _make_directory(self, path: Path) -> None:
        _clear_renamed(path.parent, path.name)
        if find(path) == _old(path) and not _names(path):
            move(_old(path), path)
        absent = [folder for folder in (path, *path.parents) if not folder.exists()]
        path.mkdir(parents=True, exist_ok=True)
        self._made_directory = bool(absent)
        for folder in absent:
            flush(folder.parent)

    def _write_orbax_files(self, files: Mapping[str, bytes]) -> None:
        def write(name: str) -> None:
            write_atomically(self._path / name, files[name], _draft(self._path, name))

        _map(self._path, write, [name for name in files if name != orbax_compat.COMMIT_FILE])
        if files:
            write(orbax_compat.COMMIT_FILE)

    @contextlib.contextmanager
    def _failing_as(self, outcome: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"{self._path} {outcome}. {error}") from None


def delete(path: Location) -> None:
    """Deletes a checkpoint with all that its directory holds. A kill leaves it whole or absent."""
    with reporting(path):
        if _OLD.fullmatch(path.name) is None and has_manifest(_old(path)):
            delete(_old(path))  # First, or it could stand in for the checkpoint.
        if isinstance(path, Path) and _discard_by_renaming(path):
            return
        write_durably(path / _MARKER, _DELETING.encode())
        _remove_our_files(path, everything=True)
        remove(path)


def sweep(parent: Location) -> None:
    """Clears what killed saves and deletions of steps left in ``parent``."""
    with reporting(parent):
        if isinstance(parent, Path):
            _clear_renamed(parent)
        paths = [parent / name for name in _names(parent) if _STEP.fullmatch(name)]
        for path, is_step in zip(paths, _map(parent, has_manifest, paths), strict=True):
            if is_step or not _is_unfinished(path):
                continue
            with _locked(path, 0) as is_locked:
                if is_locked is False:
                    continue
                is_deleted = _marker(path) == _DELETING
                if not is_deleted:  # If its save still runs, that can now no longer commit.
                    write_durably(path / _MARKER, b"")
                if not has_manifest(path):
                    _remove_our_files(path, everything=is_deleted)
                (path / _MARKER).unlink(missing_ok=True)
                _remove_if_empty(path)


@contextlib.contextmanager
def _locked(path: Location, seconds: float) -> Iterator[bool | None]:
    """Gives whether the directory's lock came in time, or None where there are no locks."""
    if isinstance(path, BucketPath):
        yield None
        return
    descriptor, deadline = os.open(path, os.O_RDONLY), time.monotonic() + seconds
    is_locked: bool | None = False
    try:
        while is_locked is False:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_locked = True
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    break
                time.sleep(0.02)
            except OSError:
                is_locked = None
        yield is_locked
    finally:
        if is_locked:  # A forked child would otherwise keep the lock.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _marker(path: Location) -> str | None:
    try:
        return read_limited(path / _MARKER, 2**10).decode(errors="replace")
    except FileNotFoundError:
        return None


def _has_orbax_files(path: Location) -> bool:
    with reporting(path):
        return orbax_compat.is_finished(path) and not _is_unfinished(path)


def _is_vacant(path: Location) -> bool:
    """Whether a path that has no manifest holds nothing that a save must spare."""
    return not path.is_file() and (not _names(path) or _is_unfinished(path))


def _is_unfinished(path: Location) -> bool:
    """Whether a directory that has no manifest holds what a save or a deletion left."""
    names = _names(path)
    if names == [ITEM]:  # A process wrote these after its save had been given up.
        folders = _names(path / ITEM)
        return bool(folders) and all(re.fullmatch(manifest.FOLDER_PATTERN, x) for x in folders)
    return _MARKER in names


def _remove_our_files(path: Location, *, everything: bool) -> None:
    """Removes a checkpoint's files but for the marker, and with ``everything``, a user's too."""
    ours = (manifest.FILE, *orbax_compat.NAMES)
    for name in sorted(_names(path), key=lambda name: name != manifest.FILE):  # That goes first.
        if name in ours or name.startswith(f"{_MARKER}.") or (everything and name != _MARKER):
            remove(path / name)


def _remove_unused_data(path: Location) -> None:
    """Frees the room that killed saves took beside a checkpoint, before another one needs it."""
    with contextlib.suppress(RefitError):  # A damaged checkpoint can still be replaced.
        index = manifest.parse(manifest.read_bytes(path), path).index
        for name in _names(path / ITEM):
            if re.fullmatch(manifest.FOLDER_PATTERN, name) and not (index and index.folder == name):
                remove(path / ITEM / name)


def _remove_if_empty(path: Location) -> None:
    if isinstance(path, Path):
        with contextlib.suppress(OSError):
            path.rmdir()


def _discard_by_renaming(path: Path) -> bool:
    """Needs no free room, and leaves no empty directory. A mounted bucket may refuse it."""
    scratch = path.with_name(f".{path.name}.tmp-{uuid.uuid4().hex[:12]}")
    try:
        path.rename(scratch)
    except OSError:
        return False
    flush(path.parent)
    remove(scratch)
    return True


def _clear_renamed(parent: Path, name: str | None = None) -> None:
    """Clears the hidden directories that kills left, or only those of the checkpoint ``name``."""
    for entry in _names(parent):
        scratch, old = _SCRATCH.fullmatch(entry), _OLD.fullmatch(entry)
        if scratch and name in (None, scratch[1]):
            clear_if_abandoned(parent / entry)
        is_old = old and name in (None, old[1]) and has_manifest(parent / entry)
        if old and is_old and has_manifest(parent / old[1]):
            delete(parent / entry)


def _names(folder: Location) -> list[str]:
    try:
        return sorted(entry.name for entry in folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def _checkpoint_names(parent: Location) -> list[str]:
    """The names in a directory, with ``NAME`` for ``.NAME.old``."""
    with reporting(parent):
        return sorted({old[1] if (old := _OLD.fullmatch(x)) else x for x in _names(parent)})


def _map(where: Location, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """In a bucket, where each call waits for requests, the calls run in parallel."""
    if isinstance(where, Path):
        return [function(item) for item in items]
    return list(in_parallel(((0, functools.partial(function, item)) for item in items), 0))


def _old(path: Location) -> Location:
    return path.parent / f".{path.name}.old"


def _draft(path: Location, name: str) -> Location:
    return path / f"{_MARKER}.{name.rpartition('/')[2]}"


def _drafts(path: Location) -> list[Location]:
    names = [] if isinstance(path, BucketPath) else _names(path)
    return [path / name for name in names if name.startswith(f"{_MARKER}.")]
