"""The sending end of a refit."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from typing import Any, NamedTuple, Self

import jax
import msgspec
import numpy as np
from jax.typing import DTypeLike

from jaxrefit.arrays.shares import (
    group_for_weights,
    owned_share,
    placement,
    processes_of,
)
from jaxrefit.arrays.tree import Tree
from jaxrefit.core.clock import Clock
from jaxrefit.core.errors import (
    CorruptError,
    InputError,
    MismatchError,
    StoreError,
    check_choice,
    check_count,
)
from jaxrefit.core.group import DEFAULT_TIMEOUT, Group
from jaxrefit.core.schema import Schema
from jaxrefit.core.threads import Job, Worker
from jaxrefit.delta import warming
from jaxrefit.delta.baseline import BASELINES, Baseline
from jaxrefit.delta.diff import Diff
from jaxrefit.infra.lora.scales import ScaleCheck, holds_adapters, lora_scales
from jaxrefit.store.backends import Store, StoreLocation
from jaxrefit.store.chain import Chain
from jaxrefit.store.parts import Upload
from jaxrefit.store.records import MANIFEST_CODEC, Manifest, Parts, check_metadata, total_size
from jaxrefit.store.relay import Relay
from jaxrefit.store.watching import seconds_to_wait
from jaxrefit.store.writer import ChainWriter
from jaxrefit.sync import agreement
from jaxrefit.sync.exporter import Exporter
from jaxrefit.sync.fleet import Fleet
from jaxrefit.sync.report import STAGES, PublishReport
from jaxrefit.wire.codecs import SPARSE_CODECS
from jaxrefit.wire.digest import combine
from jaxrefit.wire.tiles import Tile

logger = logging.getLogger(__name__)

PyTree = Any  # A pytree of JAX or NumPy arrays, an nnx.State or an nnx.Module.

# On CPU, checking a delta against the trainer's own digest takes another pass over the weights. So
# it is done for the first few deltas, and then for one in so many.
_FIRST_CHECKED_DELTAS = 2
_CHECK_EVERY = 16


class _Published(NamedTuple):
    """The last committed version, and this process's baseline of it."""

    manifest: Manifest
    placement: str
    baseline: Baseline


class _Draft(NamedTuple):
    """Weights that have been read: ``baseline`` as it is, or as ``delta`` will leave it."""

    placement: str
    metadata: dict[str, Any]
    lora_scales: dict[str, float]
    clock: Clock
    schema: Schema
    baseline: Baseline
    delta: Diff | None


class Publisher:
    """Writes each new state of some weights to a store, as the bits that changed.

    The first ``publish`` writes whole weights after the store's newest version, and takes the
    store over from any earlier publisher. Use a publisher from one thread at a time.

    If the weights span processes, each of those makes a publisher, and the same calls on it. Each
    sends its own shards, and all get the same report or fail together.

    Args:
        url: A path, a ``file://``, ``s3://``, ``gs://`` or ``az://`` URL, or an obstore store.
        dtype: Narrows wider floating leaves to this, after ``export``. It may also map regular
            expressions to dtypes: the first one found in a leaf's dotted path decides, and a
            value of None keeps the leaf as it is.
        export: A jittable function from the trainer's weights to the served ones. As with
            ``jax.jit``, whatever it closes over is frozen at the first call. ``jaxrefit.export``
            has ready ones, such as ``fold_lora()``.
        codec: ``"fast"``, or ``"compact"`` for as little as a third of the bytes, in more time.
            Subscribers read either.
        baseline: Where the last published weights are kept: ``"device"``, ``"host"``, or
            ``"mmap"`` for unlinked files in the temporary directory.
        anchor_every: Also writes whole weights for each version that is a multiple of this, as a
            short way in for late subscribers. None never does.
        keep: How many anchors to keep, with the deltas after them. Older versions and the parts of
            failed attempts are deleted. None keeps every version, and thins out the older anchors
            of ``anchor_every``.
        storage_options: Passed to obstore for an ``s3://``, ``gs://`` or ``az://`` URL.
        peer_timeout: How many seconds one process may lag behind the others within a call.
        relay: The URL of a Redis or Valkey server. Each version is announced there, and recent
            deltas are left there, so subscribers need not poll the store. It may fail at any time.

    >>> import tempfile
    >>> import jax.numpy as jnp
    >>> weights = {"w": jnp.zeros((256, 256), jnp.bfloat16)}
    >>> with tempfile.TemporaryDirectory() as url, Publisher(url) as publisher:
    ...     first = publisher.publish(weights)
    ...     second = publisher.publish({"w": weights["w"].at[3, 7].set(1)}, metadata={"step": 1})
    >>> first.kind, second.kind, second.version, second.changed
    ('anchor', 'delta', 1, 1)
    """

    def __init__(
        self,
        url: StoreLocation,
        *,
        dtype: DTypeLike | Mapping[str, DTypeLike | None] | None = None,
        export: Callable[[PyTree], PyTree] | None = None,
        codec: str = "fast",
        baseline: str = "device",
        anchor_every: int | None = 50,
        keep: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        peer_timeout: float = DEFAULT_TIMEOUT,
        relay: str | None = None,
    ) -> None:
        check_choice("codec", codec, SPARSE_CODECS)
        check_choice("baseline", baseline, BASELINES)
        if anchor_every is not None:
            anchor_every = check_count("anchor_every", anchor_every, 1)
        if keep is not None:
            keep = check_count("keep", keep, 1)
        self._export = Exporter(export, dtype)
        self._codec = codec
        self._baseline_kind = baseline
        self._deltas = 0  # How many it has made.
        self._chain = Chain(Store(url, storage_options))
        self._relay = None if relay is None else Relay(relay)
        self._writer = ChainWriter(self._chain, self._relay, anchor_every, keep)
        self._group = Group("publish", peer_timeout)
        self._last: _Published | None = None  # None makes the next version whole weights.
        self._fleet = Fleet(self._chain, self._relay)
        self._anchor_reason = agreement.FIRST  # Why `_last` is None, or last was.
        self._scale_check = ScaleCheck()
        self._worker = Worker("jaxrefit-publish")
        self._pending: Job[PublishReport] | None = None
        self._closed = False

    def publish(
        self, weights: PyTree, *, metadata: Mapping[str, Any] | None = None
    ) -> PublishReport:
        """Commits the next version, and returns when it is durable.

        The weights may be donated or mutated as soon as this returns. If it fails, the baseline
        stays where it was, so the next call carries both steps.

        Args:
            weights: A pytree of JAX or NumPy arrays, an ``nnx.State`` or an ``nnx.Module``.
            metadata: A JSON mapping of at most 64 KiB, for ``Subscriber.metadata``. Of several
                processes, the first one's is stored. They must all give the same ``"step"``, so
                that no version mixes the shards of two steps.
        """
        return self._send(self._read(weights, metadata, detach=False))

    def publish_async(
        self, weights: PyTree, *, metadata: Mapping[str, Any] | None = None
    ) -> futures.Future[PublishReport]:
        """``publish``, but it returns once it has read the weights, and uploads in the background.

        The weights may be donated or mutated as soon as this returns. The next call on this
        publisher first waits for the upload. If that failed and nobody has asked the future, the
        call raises the upload's error instead of doing its own work.
        """
        draft = self._read(weights, metadata, detach=True)
        self._pending = self._worker.start(functools.partial(self._send_in_background, draft))
        return self._pending

    def warm_up(self, weights: PyTree) -> None:
        """Compiles now what publishing such weights will need, so that no step stalls on it.

        Nothing is published, and the store is not touched. If the weights span processes, each of
        those must call it.
        """
        self._wait_for_upload()
        self._check_open()
        processes = processes_of(weights)
        tree = self._export(weights, may_span=bool(processes))
        share = owned_share(tree, processes)
        warming.compile_selecting(share, self._baseline_kind)
        warming.compile_loops(share, [self._codec])

    def anchor(self) -> int:
        """Attaches whole weights to the last version, now.

        Returns:
            The bytes written, which is 0 if that version already has them.
        """
        self._wait_for_upload()
        self._group.begin()
        with self._group.reporting(), self._chain.store.one_call():
            self._check_ready()
            return self._attach_anchor(is_asked_for=True)

    def servers(self) -> dict[str, int]:
        """The version that each live server serves, by name. Any process may ask.

        A server is a subscriber with ``relay=`` and ``name=``. It appears with its first pull, and
        drops out when it is closed, when a pull leaves its weights unfit to serve, or a few
        seconds after it dies.

        Raises:
            StoreError: If the relay is down.
        """
        self._check_open()
        return self._fleet.versions()

    def wait_for_servers(
        self, count: int, version: int | None = None, timeout: float | None = None
    ) -> dict[str, int] | None:
        """Blocks until ``count`` servers serve ``version`` or a later one. Any process may ask.

        A relay that is down is logged and waited out.

        Args:
            count: How many servers must be that fresh.
            version: None is the last version published, once a ``publish_async`` has finished.
            timeout: The most seconds to wait. None waits for good.

        Returns:
            Those servers, as in ``servers``, or None if the time runs out first.

        Raises:
            StoreError: If the relay refuses the request, as it does for a wrong password.
        """
        count = check_count("count", count, 1)
        version = None if version is None else check_count("version", version, 0)
        seconds = seconds_to_wait(timeout)
        self._fleet.require_relay()
        deadline = time.monotonic() + seconds
        if version is None:
            if not self._wait_for_upload(None if seconds == math.inf else seconds):
                return None
            self._check_ready()
        return self._fleet.wait(count, version, deadline, self._check_open)

    def close(self) -> None:
        """Waits for an upload, and frees the baseline. What was published stays in the store."""
        self._wait_for_upload()
        self._worker.close()
        self._writer.close()
        if self._relay is not None:
            self._relay.close()
        self._closed, self._last = True, None
        self._raise_unseen()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and self._pending is not None:
            self._pending.seen = True  # It is logged, and must not hide the caller's error.
        self.close()

    def __repr__(self) -> str:
        version = None if self._last is None else self._last.manifest.version
        return f"Publisher({self._chain.name!r}, version={version})"

    def _read(self, weights: PyTree, metadata: Mapping[str, Any] | None, *, detach: bool) -> _Draft:
        """The stages that read the weights. With ``detach``, ``_send`` does not need them again."""
        self._wait_for_upload()
        clock = Clock("publish", jax.profiler.TraceAnnotation)
        group = group_for_weights(self._group, weights)
        if group is not self._group:
            self._group = group
            self._forget_baseline(agreement.MOVED)
        group.begin()
        with group.reporting():
            with clock.timing("prepare"):
                self._check_ready()
                metadata = check_metadata(metadata)

                # 1. Export: from the trainer's weights to the served ones.
                tree = self._served_tree(weights)
                scales = self._scales_of(weights, tree)

                # 2. Agree with the other processes on the step, and on the base of the delta.
                where = placement(tree, group.processes)
                last = self._agree_on_base(where, metadata.get("step"))
                share = owned_share(tree, group.processes)
            draft = functools.partial(_Draft, where, metadata, scales, clock)
            if last is None:
                with clock.timing("baseline"):
                    return draft(tree.schema, Baseline(self._baseline_kind, share), None)

            # 3. Select the changes since the baseline, and start to pack them.
            with clock.timing("diff"), contextlib.ExitStack() as on_error:
                delta = last.baseline.diff(share, self._codec, detach=detach)
                on_error.enter_context(delta)
                self._settle(delta, group.total("count", delta.counts), detach)
                on_error.pop_all()
            return draft(last.manifest.schema, last.baseline, delta)

    def _served_tree(self, weights: PyTree) -> Tree:
        tree = self._export(weights, may_span=not self._group.alone)
        if not tree.paths:
            raise InputError("weights: expected at least one array, found none.")
        last = self._last
        if last is None or tree.is_like(last.baseline.tree):
            return tree
        return tree.aligned(last.manifest.schema, f"version {last.manifest.version}")

    def _scales_of(self, weights: PyTree, tree: Tree) -> dict[str, float]:
        # Finding them walks the whole model, so it is done only where there may be some.
        has_adapters = holds_adapters(tree.schema)
        if not (has_adapters or self._export.has_function):
            return {}
        scales = lora_scales(weights)
        if has_adapters and not scales:
            self._scale_check.warn("The published adapters")
        return scales

    def _agree_on_base(self, where: str, step: Any) -> _Published | None:
        """The last version, if every process has a baseline of it."""
        # A baseline holds its own process's shards alone, and is of no use once the shards move.
        if self._last is not None and self._last.placement != where:
            self._forget_baseline(agreement.MOVED)
        base = None if self._last is None else self._last.manifest.checksum
        reason = agreement.reason_for_anchor(
            self._group, placement=where, step=step, base=base, own_reason=self._anchor_reason
        )
        if reason is not None:
            self._last = None
            self._anchor_reason = reason
        return self._last

    def _forget_baseline(self, reason: str) -> None:
        """Makes the next version whole weights."""
        if self._last is not None:
            self._anchor_reason = reason
            self._last = None

    def _settle(self, delta: Diff, all_counts: np.ndarray, detach: bool) -> None:
        is_due = self._deltas < _FIRST_CHECKED_DELTAS or self._deltas % _CHECK_EVERY == 0
        try:
            delta.settle(all_counts, reads_in_full=is_due, detach=detach)
        except MismatchError:
            self._forget_baseline(agreement.UNSOUND)  # The baseline itself may be what is wrong.
            self._deltas = 0
            raise
        self._deltas += 1

    def _send(self, draft: _Draft) -> PublishReport:
        """The stages that write to the store. ``publish_async`` runs them in the background."""
        clock = draft.clock
        manifest = None
        with self._group.reporting(), self._chain.store.one_call():
            if draft.delta is not None:
                with draft.delta:
                    # 4. Upload the delta, and commit it.
                    manifest = self._write_version(draft, draft.delta)
                    # 5. Move the baseline. Until that is done, an interruption must forget it.
                    self._forget_baseline(agreement.INTERRUPTED if manifest else agreement.NO_BASE)
                    with clock.timing("baseline"):
                        draft.baseline.advance(draft.delta)

            # 6. Write whole weights instead, if there is no delta or the store cannot take one.
            if manifest is None:
                manifest = self._write_version(draft, None)
                assert manifest is not None
            self._last = _Published(manifest, draft.placement, draft.baseline)

            # 7. Attach an anchor if one is due, and remove old versions.
            with clock.timing("finish"):
                anchor_bytes = self._finish(manifest)

        size = total_size(manifest.parts) + len(manifest.file)
        stages: dict[str, Any] = {f"{stage}_seconds": clock.seconds[stage] for stage in STAGES}
        return PublishReport(
            version=manifest.version,
            kind="anchor" if manifest.is_whole else "delta",
            changed=manifest.changed,
            total=draft.schema.elements,
            wire_bytes=0 if manifest.is_whole else size,
            anchor_bytes=size if manifest.is_whole else anchor_bytes,
            dense_bytes=draft.schema.nbytes,
            seconds=clock.elapsed,
            non_finite=manifest.non_finite or 0,
            anchor_reason=self._anchor_reason if manifest.is_whole else None,
            **stages,
        )

    def _finish(self, manifest: Manifest) -> int:
        """Returns the bytes of the anchor that was due, if one was."""
        if not self._group.run_on_leader("finish", None, lambda _: self._writer.finish()):
            return 0
        try:
            with self._group.reporting():
                return self._attach_anchor(is_asked_for=False)
        except StoreError as error:  # The version is committed, so the call succeeded.
            logger.warning(
                "Version %d has no anchor. The next version will get one instead. %s",
                manifest.version,
                error,
            )
            return 0

    def _send_in_background(self, draft: _Draft) -> PublishReport:
        try:
            return self._send(draft)
        except Exception as error:  # It is logged as well, since there may be no next call.
            logger.error("publish_async failed: %s", error)
            raise

    def _write_version(self, draft: _Draft, delta: Diff | None) -> Manifest | None:
        """Uploads a delta, or the whole baseline, and commits it. See ``ChainWriter.commit``."""
        baseline = draft.baseline
        content = baseline if delta is None else delta
        with draft.clock.timing("commit"):
            version = self._begin(whole=delta is None)
        with draft.clock.timing("upload"):
            parts = self._upload(version, content.tiles(), baseline, relayed=delta is not None)
        with draft.clock.timing("commit"):
            digest = combine(draft.schema, self._group.total("sums", content.sums))

        def commit(counts: list[list[int]]) -> Manifest | None:
            changed, non_finite = map(sum, zip(*counts, strict=True))
            base = None if delta is None or self._last is None else self._last.manifest.digest
            return self._writer.commit(
                version,
                base=base,
                digest=digest,
                changed=draft.schema.elements if delta is None else changed,
                metadata=draft.metadata,
                lora_scales=draft.lora_scales,
                non_finite=non_finite,
                schema=draft.schema,
                parts=parts,
            )

        if delta is None:
            own_counts = [0, int(baseline.non_finite.sum())]
        else:
            own_counts = [delta.changed, int(delta.non_finite(baseline.non_finite).sum())]
        with draft.clock.timing("commit"):
            manifest = self._group.run_on_leader("commit", own_counts, commit, MANIFEST_CODEC)
        if manifest is not None:
            self._fleet.note_published(manifest)
        return manifest

    def _begin(self, *, whole: bool) -> int:
        """Returns the number of the version to write."""

        def begin(_: list[Any]) -> tuple[int, int | None, str]:
            version = self._writer.begin(whole=whole)
            return version, self._writer.epoch, self._writer.epoch_checksum

        version, epoch, claim = self._group.run_on_leader("begin", None, begin)
        if whole and not self._group.is_leader and self._chain.epoch_checksum(epoch or 0) != claim:
            raise InputError(
                f"{self._chain.name} lacks what the first process has just written. "
                "Give every process the same bucket, or a directory that they all share."
            )
        return version

    def _attach_anchor(self, *, is_asked_for: bool) -> int:
        group, last = self._group, self._last
        if last is None:
            raise InputError("There is no published version to anchor. Call publish() first.")
        version = last.manifest.version

        def begin(versions: list[int]) -> bool:
            group.same("The last published version", versions)
            return self._writer.begin_anchor(last.manifest, is_asked_for=is_asked_for)

        if not group.run_on_leader("anchor", version, begin):
            return 0
        if not last.baseline.is_sound():
            self._forget_baseline(agreement.UNSOUND)
            raise CorruptError(
                f"The baseline no longer equals version {version}: its memory was damaged. "
                "The next publish() writes whole weights."
            )
        parts = self._upload(version, last.baseline.tiles(), last.baseline, relayed=False)
        return group.run_on_leader("attach", None, lambda _: self._writer.attach(parts))

    def _upload(
        self, version: int, tiles: Iterable[Tile], baseline: Baseline, *, relayed: bool
    ) -> Parts:
        """Returns the parts of all processes to the leader. If one fails, all delete their own."""
        group, everyones = self._group, list[Any]()
        relay = self._relay if relayed else None
        room = 0 if relay is None else relay.room(max(len(group.processes), 1))
        with Upload(self._chain.store, version, baseline.tree.nbytes, relay, room) as upload:
            own = upload.write(tiles, self._writer.check if group.is_leader else lambda: None)
            group.run_on_leader("upload", msgspec.to_builtins(own), everyones.extend)
        return msgspec.convert([row for rows in everyones for row in rows], Parts)

    def _wait_for_upload(self, timeout: float | None = None) -> bool:
        return self._pending is None or self._pending.wait(timeout)

    def _check_open(self) -> None:
        if self._closed:
            raise InputError(f"{self!r} is closed. Make a new one.")

    def _check_ready(self) -> None:
        self._check_open()
        self._raise_unseen()

    def _raise_unseen(self) -> None:
        job, self._pending = self._pending, None
        error = None if job is None or job.seen else job.exception()
        if error is not None:
            error.add_note("This is the error of the last publish_async. This call wrote nothing.")
            raise error
