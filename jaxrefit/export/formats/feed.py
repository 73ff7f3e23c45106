"""Feeds a PyTorch server, through the directory that it takes its updates from."""

import dataclasses
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxrefit.arrays.jax_compat import PyTree
from jaxrefit.core.dtypes import DTYPES
from jaxrefit.core.errors import InputError, MismatchError, check_choice, check_count
from jaxrefit.core.patterns import Patterns
from jaxrefit.core.reports import Table, Tabular
from jaxrefit.export.formats.directory import FeedDirectory, FeedRecord
from jaxrefit.export.formats.hf import TreeSubscriber
from jaxrefit.export.formats.model import Model, ServerCopy, checksum_of, integers_of
from jaxrefit.export.formats.servers import FORMATS, Change
from jaxrefit.export.mapping import Transform
from jaxrefit.files.access import local_path, reporting
from jaxrefit.hf import directory as hf_directory
from jaxrefit.store.backends import StoreLocation
from jaxrefit.sync.exporter import Exporter
from jaxrefit.sync.narrowing import ServedDTypes


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeedReport(Tabular):
    """One version that a ``Feed`` wrote. It prints as a table.

    Attributes:
        version: The number to announce to the server.
        path: The version's file or directory.
        changed: The elements whose bits changed.
        total: The elements of the checkpoint.
        wire_bytes: The size of the version's files.
        dense_bytes: The size of the checkpoint's tensors.
        seconds: How long the write took.
        store_version: From ``follow``, the version of the store that this one holds.
        metadata: From ``follow``, what was published with that.
    """

    version: int
    path: str
    changed: int
    total: int
    wire_bytes: int
    dense_bytes: int
    seconds: float
    store_version: int | None = None
    metadata: dict[str, Any] | None = None

    def _table(self) -> Table:
        source = "" if self.store_version is None else f" (the store's {self.store_version})"
        share = self.changed / max(self.total, 1)
        sizes = {"wire bytes": self.wire_bytes, "dense bytes": self.dense_bytes}
        return Table(
            [
                ("version", f"{self.version}{source}"),
                ("changed", f"{self.changed:,} of {self.total:,} ({share:.3%})"),
                *((name, f"{size:,}") for name, size in sizes.items()),
                ("seconds", f"{self.seconds:.3f}"),
            ]
        )


class Feed:
    """Writes each new state of some weights as the next version that vLLM or slime reads.

    It compares the weights with the server's own files: the checkpoint, and the versions that are
    already in the directory. So after a restart it goes on from what the server holds, whichever
    step the trainer resumes from. A version appears whole or not at all, and none is skipped.

    Args:
        directory: Where the server looks for versions, on a local or mounted file system.
        checkpoint: The Hugging Face directory that the server was started from.
        format: ``"vllm"`` for ``sparse_disk/1`` patches, or ``"slime"`` for delta directories.
        export: As for a ``Publisher``. Its result has the checkpoint's names and shapes.
        dtype: As for a ``Publisher``.
        frozen: Patterns for tensors of the checkpoint that are never sent, such as a vision tower.
        base_version: The number that vLLM was given for its checkpoint. slime's is always 0.
        full_every: For slime, each version whose number is a multiple of this is a whole
            checkpoint, so that a server that starts late replays only the versions after it.

    >>> import tempfile
    >>> import jaxrefit as jr
    >>> with tempfile.TemporaryDirectory() as root:
    ...     jr.checkpoint.save_hf(f"{root}/model", {"w": np.zeros(4, np.float32)})
    ...     feed = Feed(f"{root}/patches", f"{root}/model", format="vllm")
    ...     report = feed.write({"w": np.float32([0, 1, 0, 0])})
    >>> report.version, report.changed
    (1, 1)
    """

    _last: FeedRecord
    _checksums: dict[str, str]  # Those of the tensors at that version.

    def __init__(
        self,
        directory: str | os.PathLike[str],
        checkpoint: str | os.PathLike[str],
        *,
        format: str,
        export: Transform | None = None,
        dtype: ServedDTypes = None,
        frozen: Patterns | None = None,
        base_version: int = 0,
        full_every: int | None = None,
    ) -> None:
        check_choice("format", format, FORMATS)
        base_version = check_count("base_version", base_version, 0)
        if base_version and not FORMATS[format].has_base_version:
            raise InputError(f"base_version: expected 0 for {format}, found {base_version}.")
        self._full_every = None if full_every is None else check_count("full_every", full_every, 1)
        if self._full_every and not FORMATS[format].has_full_versions:
            raise InputError(
                f"full_every: expected None, since {format} reads no full versions. For a late "
                "start, let the server pull from a store: see docs/vllm.md."
            )
        self._serve, self._model = Exporter(export, dtype), Model(checkpoint, frozen)
        for name, info in self._model.tensors.items():
            if info.dtype == DTYPES["float4_e2m1fn"] and name not in self._model.frozen:
                raise InputError(f"{name}: a feed cannot change packed {info}. Put it in frozen=.")
        self._directory = FeedDirectory(local_path(directory), format, base_version)
        if self._directory.path == self._model.directory:
            raise InputError(f"directory: expected one apart from the checkpoint, {checkpoint}.")
        self._closed = self._superseded = False
        self._server: ServerCopy | None = self._load()

    @property
    def version(self) -> int:
        """The newest version in the directory, or the checkpoint's if there is none."""
        return self._last.version

    def write(self, weights: PyTree) -> FeedReport:
        """Writes the next version, and returns when it is durable. Then tell the server.

        The weights may be donated or mutated as soon as this returns. If it fails, the next call
        carries both steps.

        Raises:
            SupersededError: If another feed has written to the directory, or it was cleared.
        """
        started, server, directory = time.perf_counter(), self._ready(), self._directory
        changes = [
            Change(name, server.tensors[name], checksum, *directory.format.encode(old, new))
            for name, checksum, old, new in self._changes(weights, server)
        ]
        version = self.version + 1
        is_full = self._full_every is not None and version % self._full_every == 0
        checksums = self._checksums | {change.name: change.checksum for change in changes}
        record = self._last.at(version, server.digest(checksums), has_full_version=is_full)
        path = directory.version_path(version)
        with reporting(directory.path):
            directory.check_next(self._last)
            with directory.staging(version) as scratch:
                staged = scratch / path.name
                directory.format.write(staged, version, changes)
                self._server = None  # After a failure from here on, it is read afresh.
                directory.format.apply(staged, version, server)  # No server can undo a bad version.
                if server.checksums() != checksums:
                    raise MismatchError(
                        "The weights changed while write() read them, so it wrote nothing."
                    )
                if is_full:
                    staged = scratch / "full"
                    side_files = self._model.side_files()  # slime drops the files that it lacks.
                    hf_directory.write(staged, server.tensors, server.tensor, copies=side_files)
                size = _size_of(staged)
                try:
                    directory.format.commit(staged, path)
                except FileExistsError:
                    self._superseded = True
                    raise directory.superseded() from None
            self._server, self._last, self._checksums = server, record, checksums
            directory.write_record(record)
            directory.sweep(version)
        return FeedReport(
            version=version,
            path=str(path),
            changed=sum(change.changed for change in changes),
            total=sum(array.size for array in server.elements.values()),
            wire_bytes=size,
            dense_bytes=sum(info.nbytes for info in server.tensors.values()),
            seconds=time.perf_counter() - started,
        )

    def follow(
        self,
        url: StoreLocation,
        *,
        timeout: float | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Iterator[FeedReport]:
        """Writes a store's newest version, and again whenever it has a newer one, as you iterate.

        Args:
            url: A ``Publisher``'s store, which need not exist yet.
            timeout: Ends the iteration after this many seconds without a new version.
            storage_options: As for a ``Subscriber``.
        """
        self._ready()
        source = TreeSubscriber(url, storage_options)

        def reports() -> Iterator[FeedReport]:
            with source:
                while source.wait(timeout) is not None:
                    yield dataclasses.replace(
                        self.write(source.pull_tree()[0]),
                        store_version=source.version,
                        metadata=source.metadata,
                    )

        return reports()

    def check(self, weights: PyTree) -> None:
        """Raises unless the server, at ``version``, holds these weights bit for bit.

        Call it before the first step, with weights loaded from the checkpoint. It finds a mapping
        whose shapes are right and whose values are not, such as a square kernel left untransposed.
        """
        names = [name for name, *_ in self._changes(weights, self._ready())]
        if names:
            raise MismatchError(
                f"{len(names)} tensors differ from version {self.version} of "
                f"{self._model.directory}, among them {names[:8]}. Check export= and dtype=."
            )

    def close(self) -> None:
        """Frees its copy of the weights. The versions stay."""
        self._closed, self._server = True, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Feed({str(self._directory.path)!r}, version={self.version})"

    def _ready(self) -> ServerCopy:
        if self._closed:
            raise InputError(f"{self!r} is closed. Make a new one.")
        if self._superseded:
            raise self._directory.superseded()
        if self._server is None:
            self._server = self._load()
        return self._server

    def _load(self) -> ServerCopy:
        server = ServerCopy(self._model)
        with reporting(self._directory.path):
            self._last = self._directory.replay(server)
        self._checksums = server.checksums()
        return server

    def _changes(
        self, weights: PyTree, server: ServerCopy
    ) -> Iterator[tuple[str, str, np.ndarray, np.ndarray]]:
        """The name, new checksum, old elements and new elements of each tensor that differs."""
        for name, array in self._model.arrays(self._serve(weights)):
            new = integers_of(array)
            checksum = checksum_of(new)
            if checksum != self._checksums[name]:
                yield name, checksum, server.elements[name], new


def _size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
