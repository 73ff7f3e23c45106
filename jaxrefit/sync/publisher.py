"""The sending end of a refit."""

import logging
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from jaxrefit.core.digest import combine, leaf_sums, tree_sums
from jaxrefit.core.errors import (
    CorruptError,
    InputError,
    StoreError,
    SupersededError,
    check_choice,
    check_count,
)
from jaxrefit.core.tree import Tree
from jaxrefit.delta import container, whole
from jaxrefit.delta.baseline import BASELINES, Baseline, make_baseline
from jaxrefit.delta.encoder import Encoder
from jaxrefit.delta.patch import Patch
from jaxrefit.delta.spool import Spool
from jaxrefit.delta.tiles import SPARSE_CODECS, Tile
from jaxrefit.sync.chain import Chain
from jaxrefit.sync.exporter import Exporter
from jaxrefit.sync.manifest import Anchor, Manifest, Part, total_size
from jaxrefit.sync.metadata import json_mapping
from jaxrefit.sync.report import PublishReport
from jaxrefit.sync.store import Store

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Published:
    """A committed version, and a baseline that equals it. ``tree`` holds no leaves."""

    manifest: Manifest
    tree: Tree
    baseline: Baseline
    sums: np.ndarray


class Publisher:
    """Writes each new state of some weights to a store, as the bits that changed.

    The first ``publish`` writes whole weights after the store's newest version, and takes the
    store over from any earlier publisher. Use a publisher from one thread at a time.

    Args:
        url: A path, a ``file://``, ``s3://``, ``gs://`` or ``az://`` URL, or an obstore store.
        dtype: Narrows wider floating leaves to this, after ``export``. It may also map regular
            expressions to dtypes: the first one found in a leaf's dotted path decides, and a
            value of None keeps the leaf as it is.
        export: A jittable function from the trainer's weights to the served ones. As with
            ``jax.jit``, whatever it closes over is frozen at the first call.
        codec: How the changes are coded.
        baseline: Where the last published weights are kept: ``"device"``, ``"host"``, or
            ``"mmap"`` for unlinked files in the temporary directory.
        anchor_every: Also writes whole weights for each version that is a multiple of this, as a
            short way in for late subscribers. None never does.
        storage_options: Passed to obstore for an ``s3://``, ``gs://`` or ``az://`` URL.
    """

    def __init__(
        self,
        url: Any,
        *,
        dtype: Any = None,
        export: Callable[[Any], Any] | None = None,
        codec: str = "fast",
        baseline: str = "device",
        anchor_every: int | None = 50,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        check_choice("codec", codec, SPARSE_CODECS)
        check_choice("baseline", baseline, BASELINES)
        if anchor_every is not None:
            anchor_every = check_count("anchor_every", anchor_every, 1)
        self._baseline_kind, self._anchor_every = baseline, anchor_every
        self._serve = Exporter(export, dtype)
        self._chain = Chain(Store(url, storage_options))
        self._epoch: int | None = None
        self._last: _Published | None = None  # None makes the next version an anchor.
        self._anchor_due = False
        self._warm = False
        self._closed = False

    def publish(self, weights: Any, *, metadata: Mapping[str, Any] | None = None) -> PublishReport:
        """Commits the next version, and returns when it is durable.

        The weights may be donated or mutated as soon as this returns. If it fails, the baseline
        stays where it was, so the next call carries both steps.

        Args:
            weights: A pytree of JAX or NumPy arrays, an ``nnx.State`` or an ``nnx.Module``.
            metadata: A JSON mapping of at most 64 KiB, for ``Subscriber.metadata``.
        """
        started = time.perf_counter()
        self._check_open()
        notes, tree = json_mapping(metadata), self._serve(weights)
        if not tree.paths:
            raise InputError("weights: expected at least one array, found none.")
        if self._epoch is None:
            self._epoch = self._chain.claim_epoch()
        self._check_epoch()

        written = None if self._last is None else self._publish_delta(self._last, tree, notes)
        manifest, size = written or self._publish_anchor(tree, notes)
        self._check_epoch(manifest.version)
        return PublishReport(
            version=manifest.version,
            kind="delta" if written else "anchor",
            changed=manifest.changed,
            total=manifest.schema.elements,
            wire_bytes=size if written else 0,
            anchor_bytes=self._anchor_if_due(manifest.version) if written else size,
            dense_bytes=manifest.schema.nbytes,
            seconds=time.perf_counter() - started,
        )

    def anchor(self) -> int:
        """Attaches whole weights to the last version, now.

        Returns:
            The bytes written, which is 0 if that version already has them.
        """
        self._check_open()
        if (last := self._last) is None:
            raise InputError("There is no published version to anchor. Call publish() first.")
        self._check_epoch()
        version, size = last.manifest.version, 0
        if last.manifest.base and not self._chain.anchor(version, last.manifest.checksum):
            if (_baseline_sums(last.baseline, last.tree) != last.sums).any():
                self._last = None
                raise CorruptError(
                    f"The baseline no longer equals version {version}: its memory was damaged. "
                    "The next publish() writes whole weights."
                )
            parts = self._write_parts(version, _whole_tiles(last.baseline, last.tree), last.tree)
            file = Anchor(last.manifest.checksum, parts).to_bytes()
            self._chain.attach(version, file)
            size = total_size(parts) + len(file)
        self._anchor_due = False
        return size

    def close(self) -> None:
        """Frees the baseline. What was published stays in the store."""
        self._closed, self._last = True, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        version = None if self._last is None else self._last.manifest.version
        return f"Publisher({self._chain.name!r}, version={version})"

    def _publish_delta(
        self, last: _Published, tree: Tree, notes: dict[str, Any]
    ) -> tuple[Manifest, int] | None:
        """Returns None if the number is taken, by an attempt that failed and yet landed."""
        schema, version = last.manifest.schema, last.manifest.version + 1
        tree = tree.aligned(schema, f"version {last.manifest.version}")
        with Spool(tree.scratch_bytes // 4) as spool:
            encoder = Encoder(
                lambda batch: last.baseline.load(batch.indices, batch.layout),
                last.sums,
                tree,
                spool,
            )
            parts = self._write_parts(version, encoder.tiles(), tree)
            written = self._commit(
                replace(
                    last.manifest,
                    version=version,
                    attempt=uuid.uuid4().hex,
                    parent=last.manifest.checksum,
                    base=last.manifest.digest,
                    digest=combine(schema, encoder.sums),
                    changed=encoder.changed,
                    metadata=notes,
                    parts=parts,
                )
            )
            self._last = None  # Until the baseline has followed, an interruption must forget it.
            if written is not None:
                self._follow(last.baseline, encoder, tree)
                self._last = _Published(
                    written[0], _without_leaves(tree), last.baseline, encoder.sums
                )
        return written

    def _follow(self, baseline: Baseline, encoder: Encoder, tree: Tree) -> None:
        if not self._warm:  # So that a batch that first changes much later compiles nothing then.
            for batch in tree.batches:
                baseline.add(batch.indices, Patch.empty(batch))
            self._warm = True
        for load in encoder.patches:
            patch = load()
            baseline.add(patch.batch.indices, patch)
        for batch in encoder.resent:
            baseline.store(batch.indices, batch.layout, tree.fetch(batch))
            sums = leaf_sums(baseline.load(batch.indices, batch.layout), batch.layout)
            if (sums != encoder.sums[list(batch.indices)]).any():
                raise InputError(
                    "The weights changed while publish() read them, or export is not "
                    "deterministic. The version is committed; the next one will be whole weights."
                )

    def _publish_anchor(self, tree: Tree, notes: dict[str, Any]) -> tuple[Manifest, int]:
        assert self._epoch is not None
        baseline = make_baseline(self._baseline_kind)
        for batch in tree.batches:
            baseline.store(batch.indices, batch.layout, tree.fetch(batch))
        sums, parts, written = _baseline_sums(baseline, tree), None, None
        while written is None:  # A publisher that is being replaced may commit once more.
            head = self._chain.head()
            version = 0 if head is None else head + 1
            if parts is None:
                parts = self._write_parts(version, _whole_tiles(baseline, tree), tree)
            written = self._commit(
                Manifest(
                    version=version,
                    epoch=self._epoch,
                    attempt=uuid.uuid4().hex,
                    parent=None if head is None else self._chain.manifest_checksum(head),
                    base=None,
                    digest=combine(tree.schema, sums),
                    changed=tree.schema.elements,
                    metadata=notes,
                    schema=tree.schema,
                    parts=parts,
                )
            )
            if written is None and self._chain.head() == head:
                raise StoreError(
                    f"{self._chain.name} refuses to create version {version}, yet does not list "
                    "it. Remove whatever has that name under versions/."
                )
        self._last = _Published(written[0], _without_leaves(tree), baseline, sums)
        self._anchor_due = False
        return written

    def _write_parts(self, version: int, tiles: Iterator[Tile], tree: Tree) -> tuple[Part, ...]:
        return self._chain.write_parts(
            version, tiles, min(max(tree.scratch_bytes // 8, 2**20), 2**26)
        )

    def _commit(self, manifest: Manifest) -> tuple[Manifest, int] | None:
        """The manifest and its version's size, or None if its number is taken."""
        file = manifest.to_bytes()
        self._check_epoch()
        if not self._chain.commit(manifest.version, file):
            self._check_epoch()
            return None
        size = total_size(manifest.parts) + len(file)
        return replace(manifest, checksum=container.checksum(file)), size

    def _anchor_if_due(self, version: int) -> int:
        self._anchor_due |= self._anchor_every is not None and version % self._anchor_every == 0
        if self._anchor_due:
            try:
                return self.anchor()
            except StoreError as error:  # The version itself is committed, so publish() succeeded.
                logger.warning("Version %d has no anchor, so the next will: %s", version, error)
        return 0

    def _check_open(self) -> None:
        if self._closed:
            raise InputError(f"{self!r} is closed. Make a new one.")

    def _check_epoch(self, committed: int | None = None) -> None:
        assert self._epoch is not None
        try:
            superseded = self._chain.is_superseded(self._epoch)
        except StoreError:
            if committed is None:
                raise
            return  # The version is durable, and the next publish() checks again.
        if superseded:
            when = "" if committed is None else f" as this one committed version {committed}"
            raise SupersededError(
                f"{self._chain.name} was cleared, or taken over by a newer publisher{when}. "
                "Stop this trainer, or give it a store of its own."
            )


def _baseline_sums(baseline: Baseline, tree: Tree) -> np.ndarray:
    return tree_sums(tree, lambda batch: baseline.load(batch.indices, batch.layout))


def _whole_tiles(baseline: Baseline, tree: Tree) -> Iterator[Tile]:
    for batch in tree.batches:
        words = baseline.load(batch.indices, batch.layout)
        yield from whole.cut(batch, dict(zip(batch.indices, words, strict=True)))


def _without_leaves(tree: Tree) -> Tree:
    return Tree(tree.paths, tree.layouts, ())
