"""A feed's directory: versions that appear whole and in order, and a record of their base."""

import contextlib
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from jaxrefit.core.errors import CorruptError, InputError, MismatchError, SupersededError
from jaxrefit.core.progress import progress
from jaxrefit.export.formats.model import ServerCopy
from jaxrefit.export.formats.servers import FORMATS, Count
from jaxrefit.files.access import flush, read_json, write_durably

_RECORD = "jaxrefit-feed.json"
_STAGING = re.compile(r"\.staging-([0-9]+)-[0-9a-f]{32}")
_RESTART = (
    "Restore it, or restart the feed on an empty directory and the server from its checkpoint. "
    "For slime, also clear each host's local_checkpoint_dir, or it goes on serving old weights."
)


class FeedRecord(msgspec.Struct, frozen=True):
    """The digests of the checkpoint and of one version. Later versions may exist.

    The format is ``jaxrefit.feed/2`` once the directory has held a full version.
    """

    format: Literal["jaxrefit.feed/1", "jaxrefit.feed/2"]
    server: str
    base_version: Count
    checkpoint: str
    version: Count
    digest: str

    def __post_init__(self) -> None:
        if self.version < self.base_version:
            raise ValueError("its version is before its base")

    @property
    def origin(self) -> tuple[str, int, str]:
        return self.server, self.base_version, self.checkpoint

    def at(self, version: int, digest: str, *, has_full_version: bool) -> "FeedRecord":
        label = "jaxrefit.feed/2" if has_full_version else self.format
        return msgspec.structs.replace(self, format=label, version=version, digest=digest)


class FeedDirectory:
    """The versions that a feed has written for one kind of server."""

    def __init__(self, path: Path, server: str, base_version: int) -> None:
        self.path, self.format = path, FORMATS[server]
        self._server, self._base_version = server, base_version

    def version_path(self, version: int) -> Path:
        return self.path / self.format.name(version)

    def replay(self, server: ServerCopy) -> FeedRecord:
        """Takes the checkpoint's bytes to the newest version, as a restarted server would."""
        base, digest = self._base_version, server.digest(server.checksums())
        start = FeedRecord("jaxrefit.feed/1", self._server, base, digest, base, digest)
        self.path.mkdir(parents=True, exist_ok=True)
        record = self._read_record()
        names = (self.format.pattern.fullmatch(entry.name) for entry in self.path.iterdir())
        versions = {int(name[1]) for name in names if name}
        if record is None:
            if versions:
                raise InputError(
                    f"{self.path} holds {self.format.name(min(versions))} but no {_RECORD}, so "
                    f"the base of its versions is unknown. {_RESTART}"
                )
            self.write_record(start)
            return start
        self._check_origin(record, start)
        newest = max([record.version, *versions])
        first, is_full = self._first_needed(newest, versions)
        for version in progress(range(first, newest + 1), "replaying versions"):
            if is_full and version == first:
                server.read(self.version_path(version))
            else:
                self.format.apply(self.version_path(version), version, server)
            if version in (record.version, newest):
                digest = server.digest(server.checksums())
            if version == record.version and digest != record.digest:
                raise CorruptError(
                    f"A version up to {version} in {self.path} is damaged: they give the "
                    f"digest {digest}, and not {record.digest}. {_RESTART}"
                )
        return record.at(newest, digest, has_full_version=is_full)

    def check_next(self, last: FeedRecord) -> None:
        """Refuses to go on if the next version would not follow from the ones that are there."""
        record = self._read_record()
        if (
            record is None
            or record.origin != last.origin
            or (record.version == last.version and record.digest != last.digest)
            or not (last.version == last.base_version or self.version_path(last.version).exists())
            or self.version_path(last.version + 1).exists()
        ):
            raise self.superseded()

    def superseded(self) -> SupersededError:
        return SupersededError(
            f"{self.path} was cleared, or another feed has written to it. Stop one of them, "
            "or make a new Feed, which goes on from what is there."
        )

    @contextlib.contextmanager
    def staging(self, version: int) -> Iterator[Path]:
        """A hidden directory on the same file system, in which to finish a file."""
        scratch = self.path / f".staging-{version}-{uuid.uuid4().hex}"
        scratch.mkdir()
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def write_record(self, record: FeedRecord) -> None:
        flush(self.path)  # The version first, so that the record never runs ahead of it.
        with self.staging(record.version + 1) as scratch:
            text = msgspec.json.format(msgspec.json.encode(record))
            write_durably(scratch / _RECORD, text + b"\n")
            (scratch / _RECORD).replace(self.path / _RECORD)
        flush(self.path)

    def sweep(self, version: int) -> None:
        """Clears what killed writers left. No attempt at a committed version can still succeed."""
        for entry in self.path.glob(".staging-*"):
            name = _STAGING.fullmatch(entry.name)
            if name and int(name[1]) <= version:
                shutil.rmtree(entry, ignore_errors=True)

    def _first_needed(self, newest: int, versions: set[int]) -> tuple[int, bool]:
        """The version that a restarted server begins with, and whether it is a full one."""
        for version in range(newest, self._base_version, -1):
            path = self.version_path(version)
            if version not in versions:
                raise CorruptError(f"{path} is missing, and the server needs it. {_RESTART}")
            if self.format.is_full(path):
                return version, True
        return self._base_version + 1, False

    def _read_record(self) -> FeedRecord | None:
        file = self.path / _RECORD
        if not file.exists():
            return None
        try:
            return msgspec.convert(read_json(file), FeedRecord)
        except msgspec.ValidationError as error:
            raise CorruptError(
                f"{file} is malformed: {error!s:.200}. If a newer jaxrefit wrote it, upgrade."
            ) from None

    def _check_origin(self, record: FeedRecord, start: FeedRecord) -> None:
        names = ("format", "base_version", "checkpoint with the digest")
        for name, found, given in zip(names, record.origin, start.origin, strict=True):
            if found != given:
                raise MismatchError(
                    f"{self.path} was begun for the {name} {found!r:.80}, and this feed has "
                    f"{given!r}. Pass what the server was started with, or use another directory."
                )
