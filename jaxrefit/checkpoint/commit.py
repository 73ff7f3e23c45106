"""Makes a checkpoint appear, change and vanish as a whole, on a disk or in a bucket.

A save writes its data to a folder with a new name, and commits by replacing ``jaxrefit.json``. Any
save may stall or be killed at any point, and a request may land long after it was sent. Two rules
keep the checkpoint whole all the same:

1. Before it writes data, a save takes a *claim*, and the commit needs that claim to be intact.
2. A folder is deleted only once its save's claim is broken, and the manifest does not name it.
   That stays true for ever, so a deletion may take effect at any later time.

The lock on a disk only lets saves take turns. Nothing relies on it.
"""

import contextlib
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from jaxrefit.checkpoint import directory, manifest, orbax_compat
from jaxrefit.checkpoint.directory import MARKER, has_manifest, listing
from jaxrefit.checkpoint.orbax_compat import ITEM
from jaxrefit.core.errors import RefitError, StoreError
from jaxrefit.files.access import (
    clear_if_abandoned,
    flush,
    locked,
    move,
    read_limited,
    remove,
    remove_if_empty,
    reporting,
    write_durably,
)
from jaxrefit.files.buckets import BucketPath, Location

_DELETING = b"deleting"  # What the marker says while a checkpoint is deleted.
_TAKEN_OVER = "Another save of the same path has taken over."
_LOCK_SECONDS = 30  # How long a save waits for another one of the same path before it takes over.


class _ClaimOnDisk:
    """The claim is the draft of the manifest. A later save deletes it, so it cannot be renamed.

    Attributes:
        may_land: Whether the commit has taken effect, or may yet.
    """

    def __init__(self, path: Path, folder: str) -> None:
        self._path = path
        self._prefix = f"{MARKER}.{folder}"
        self.may_land = False

    def take(self) -> None:
        self._draft(manifest.FILE).touch()

    def commit(self, content: bytes, orbax_files: Mapping[str, bytes]) -> bool:
        draft = self._draft(manifest.FILE)
        try:
            for name, data in orbax_files.items():
                write_durably(self._draft(name), data)
            with draft.open("r+b") as stream:  # This mode does not bring a deleted draft back.
                stream.write(content)
            flush(draft)
            self.may_land = True
            draft.replace(self._path / manifest.FILE)
        except FileNotFoundError:  # NFS also says so if it has repeated a rename that worked.
            self.may_land = _holds(self._path, content)
        flush(self._path)
        return self.may_land

    def write_for_orbax(self, content: bytes, files: Mapping[str, bytes]) -> None:
        with contextlib.suppress(FileNotFoundError):  # A later save has deleted the drafts.
            for name in files:
                self._draft(name).replace(self._path / name)
                flush((self._path / name).parent)

    def release(self) -> None:
        for name in listing(self._path):
            if name.startswith(self._prefix):
                remove(self._path / name)

    def _draft(self, name: str) -> Path:
        return self._path / f"{self._prefix}.{name.replace('/', '.')}"


class _ClaimInBucket:
    """The claim is the manifest's version, on which the commit is conditional.

    So any other commit breaks it. The marker only shows that the directory is a save's.
    """

    def __init__(self, path: BucketPath, folder: str) -> None:
        self._path = path
        self._folder = folder
        self._version = (path / manifest.FILE).version()
        self._made_marker = False
        self.may_land = False

    def take(self) -> None:
        self._made_marker = not (self._path / MARKER).is_file()
        (self._path / MARKER).write_bytes(self._folder.encode())

    def commit(self, content: bytes, orbax_files: Mapping[str, bytes]) -> bool:
        self.may_land = True
        self.may_land = (self._path / manifest.FILE).write_if(content, self._version)
        return self.may_land

    def write_for_orbax(self, content: bytes, files: Mapping[str, bytes]) -> None:
        """These writes are conditional too, so that none replaces a file of a later save's."""

        def write(name: str) -> None:
            file = self._path / name
            while True:
                version = file.version()
                if not _holds(self._path, content) or file.write_if(files[name], version):
                    return

        marks = [name for name in files if name.endswith(orbax_compat.COMMIT_FILE)]
        directory.map_in(self._path, write, [name for name in files if name not in marks])
        directory.map_in(self._path, write, marks)

    def release(self) -> None:
        if self._made_marker:
            remove(self._path / MARKER)


class Update:
    """One save's change to a directory, which process 0 makes by ``begin`` and ``commit``.

    Leaving the ``with`` block in between removes what the save has written.

    Attributes:
        folder: The folder under ``state`` for this save's data.
    """

    def __init__(self, path: Location, folder: str, *, overwrite: bool) -> None:
        self.folder = folder
        self._path = path
        self._overwrite = overwrite
        self._lock = contextlib.ExitStack()
        self._claim: _ClaimOnDisk | _ClaimInBucket | None = None
        self._made_directory = False
        self._earlier_data: list[Location] = []

    def begin(self) -> None:
        """Takes the claim. On a disk it also breaks all others, and deletes their data."""
        path = self._path
        with self._failing_as("was not saved"):
            if isinstance(path, Path):
                self._make_directory(path)
                self._lock.enter_context(locked(path, _LOCK_SECONDS))
                path.mkdir(exist_ok=True)  # A save that failed meanwhile has removed it.
            claim = (
                _ClaimOnDisk(path, self.folder)
                if isinstance(path, Path)
                else _ClaimInBucket(path, self.folder)
            )
            directory.check_free(path, self._overwrite)
            self._claim = claim
            claim.take()
            # The saves that wrote these took their claims before this listing, so each claim is
            # broken by the time that this save has committed.
            self._earlier_data = _data_in(path)
            if isinstance(path, Path):
                _break_claims(path, spare=self.folder)
                directory.check_free(path, self._overwrite)  # One may have committed just before.
                self._free_room()

    def failure(self, error: StoreError) -> StoreError:
        """What to raise for a failed write. A later save may have deleted the folder under it."""
        is_on_disk = isinstance(self._path, Path)
        if is_on_disk and not any(self.folder in name for name in listing(self._path)):
            return StoreError(f"{self._path} was not saved. {_TAKEN_OVER}")
        return StoreError(f"{self._path} was not saved. {error}")

    def commit(self, content: bytes, orbax_files: Mapping[str, bytes]) -> None:
        """Makes ``content`` the manifest, durably, and deletes the data of the earlier one."""
        path = self._path
        assert self._claim is not None
        with self._failing_as("was not saved"):
            if not self._claim.commit(content, orbax_files):
                raise StoreError(_TAKEN_OVER)
        with self._failing_as("is saved, but its directory could not be tidied"):
            self._claim.write_for_orbax(content, orbax_files)
            unused = [path / name for name in orbax_compat.FILES if name not in orbax_files]
            directory.map_in(path, remove, [*unused, *self._earlier_data, path / MARKER])
            remove_if_empty(path / ITEM)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._claim is not None and not self._claim.may_land:
                remove(self._path / ITEM / self.folder)
                remove_if_empty(self._path / ITEM)
                self._claim.release()
            if self._made_directory and error is not None:
                remove_if_empty(self._path)

    def _make_directory(self, path: Path) -> None:
        _clear_renamed(path.parent, path.name)
        if directory.find(path) == directory.stand_in(path) and not listing(path):
            move(directory.stand_in(path), path)
        absent = [folder for folder in (path, *path.parents) if not folder.exists()]
        path.mkdir(parents=True, exist_ok=True)
        self._made_directory = bool(absent)
        for folder in absent:
            flush(folder.parent)

    def _free_room(self) -> None:
        """Deletes the data of killed saves. A manifest that cannot be read may name any of it."""
        path = self._path
        with contextlib.suppress(RefitError):
            folders = [x for x in self._earlier_data if manifest.FOLDER.fullmatch(x.name)]
            if folders and has_manifest(path):
                index = manifest.parse(manifest.read_bytes(path), path).index
                folders = [x for x in folders if index is None or x.name != index.folder]
            flush(path)  # Otherwise a power cut could bring back a manifest that needs them.
            for folder in folders:
                remove(folder)

    @contextlib.contextmanager
    def _failing_as(self, outcome: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"{self._path} {outcome}. {error}") from None


def check_shared(path: Location) -> None:
    """For the other processes, once process 0 has begun an ``Update``."""
    with reporting(path):
        if isinstance(path, Path) and not any(map(directory.is_marker, listing(path))):
            raise StoreError(
                f"{path}: expected a directory that all processes share, but this one does not "
                "see what process 0 made there."
            )


def delete(path: Location) -> None:
    """Deletes a checkpoint with all that its directory holds. A kill leaves it whole or absent."""
    with reporting(path):
        if has_manifest(directory.stand_in(path)):
            delete(directory.stand_in(path))  # First, or it could stand in for the checkpoint.
        if isinstance(path, Path) and _discard_by_renaming(path):
            return
        write_durably(path / MARKER, _DELETING)
        remove(path / manifest.FILE)
        _clear_unfinished(path)


def sweep(parent: Location, before: float) -> None:
    """Clears what killed saves and deletions left of the steps below ``before``.

    In a bucket, only a commit breaks a claim. So there, sweep only steps that retention has passed.
    """
    with reporting(parent):
        if isinstance(parent, Path):
            _clear_renamed(parent)
        names = filter(directory.STEP.fullmatch, listing(parent))
        paths = [parent / name for name in names if int(name) < before]
        are_steps = directory.map_in(parent, has_manifest, paths)
        for path, is_step in zip(paths, are_steps, strict=True):
            if not is_step and directory.is_unfinished(path):
                with locked(path, 0) as is_free:
                    if is_free:
                        _clear_unfinished(path)


def _clear_unfinished(path: Location) -> None:
    """Removes what saves left in a directory, and after a deletion, a user's files too."""
    entries = _data_in(path) + [path / name for name in orbax_compat.FILES]
    with contextlib.suppress(FileNotFoundError):
        if read_limited(path / MARKER, 2**10) == _DELETING:
            spared = (ITEM, MARKER, manifest.FILE)
            entries += [path / name for name in listing(path) if name not in spared]
    _break_claims(path)
    if not has_manifest(path):
        for entry in [*entries, path / MARKER]:
            remove(entry)
        remove_if_empty(path / ITEM)
        remove_if_empty(path)


def _break_claims(path: Location, spare: str = "") -> None:
    """Deletes the drafts of all saves but the one whose folder is ``spare``."""
    for name in listing(path):
        if name.startswith(f"{MARKER}.") and name.split(".")[2] != spare:
            remove(path / name)


def _data_in(path: Location) -> list[Location]:
    """The folders of saves, and the data files of a checkpoint that has no such folder."""
    names = listing(path / ITEM)
    return [path / ITEM / name for name in names if f"{ITEM}/{name}" not in orbax_compat.FILES]


def _holds(path: Location, content: bytes) -> bool:
    return has_manifest(path) and manifest.read_bytes(path) == content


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
    for entry in listing(parent):
        scratch = directory.SCRATCH.fullmatch(entry)
        if scratch and name in (None, scratch[1]):
            clear_if_abandoned(parent / entry)
        old = directory.OLD.fullmatch(entry)
        is_old = old and name in (None, old[1]) and has_manifest(parent / entry)
        if old and is_old and has_manifest(parent / old[1]):
            delete(parent / entry)
