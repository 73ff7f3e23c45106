"""A sender's baseline of named tensors, which moves only when a sync has succeeded."""

import difflib
import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from jaxrefit.arrays.programs import values_program
from jaxrefit.arrays.sharding import Array, ShardedSpec, concrete_spec
from jaxrefit.arrays.tree import Tree
from jaxrefit.core.boxes import ravel, unravel
from jaxrefit.core.dtypes import host_values
from jaxrefit.core.errors import InputError, MismatchError, RefitError, check_choice, check_count
from jaxrefit.core.mapped import MappedFiles
from jaxrefit.core.schema import LeafInfo
from jaxrefit.delta.baseline import BASELINES, WordCopy
from jaxrefit.delta.diff import select
from jaxrefit.delta.nemo.payload import (
    NamedTensor,
    PreparedTensorPayload,
    SparseOperation,
    encode_sparse_infos,
    integer_dtype_for_element_size,
    payload_dtype,
    sparse_operation,
)
from jaxrefit.delta.selection import Findings
from jaxrefit.wire.tables import Table

# Each field with its default. Those of NeMo RL's transport are accepted, and have no effect here.
_UNUSED = object()
_FIELDS: dict[str, Any] = {
    "delta_compression": None,
    "baseline": None,
    "verify_samples_per_payload": 0,
    **dict.fromkeys(("storage", "tuning", "request_timeout_s"), _UNUSED),
}
_COMPRESSION_FIELDS: dict[str, Any] = {
    "encoding": "xor",
    "sparse_bucket_size_bytes": 512 * 2**20,
    **dict.fromkeys(("export_chunk_bytes", "zstd_threads"), _UNUSED),
}
_BASELINE_FIELDS: dict[str, Any] = {"in_memory": False, "mmap_dir": None}


@dataclass(frozen=True, kw_only=True)
class _Settings:
    """The tracker's settings, read from a config of NeMo RL's shape."""

    encoding: SparseOperation
    bucket_bytes: int
    samples: int
    baseline: str
    mmap_dir: str | None

    @classmethod
    def read(cls, config: object, baseline: str | None) -> Self:
        top = _section(config, "config", _FIELDS)
        compression = _section(top["delta_compression"], "delta_compression", _COMPRESSION_FIELDS)
        in_memory, directory = _section(top["baseline"], "baseline", _BASELINE_FIELDS).values()
        if not isinstance(in_memory, bool):
            raise InputError(f"baseline.in_memory: expected true or false, found {in_memory!r}.")
        if not isinstance(directory, str | os.PathLike | None):
            raise InputError(f"baseline.mmap_dir: expected a path or None, found {directory!r}.")
        if baseline is None:
            baseline = "host" if in_memory else "mmap"
        check_choice("baseline", baseline, BASELINES)
        bucket_bytes = compression["sparse_bucket_size_bytes"]
        return cls(
            encoding=sparse_operation(compression["encoding"]),
            bucket_bytes=check_count("delta_compression.sparse_bucket_size_bytes", bucket_bytes, 1),
            samples=check_count("verify_samples_per_payload", top["verify_samples_per_payload"], 0),
            baseline=baseline,
            mmap_dir=None if directory is None else os.path.expanduser(directory),  # noqa: PTH111
        )


def _section(section: Any, where: str, fields: dict[str, Any]) -> dict[str, Any]:
    """The values of ``fields`` in a mapping or in an object's attributes."""
    if isinstance(section, Mapping):
        for key in section:
            if key not in fields:
                near = difflib.get_close_matches(str(key), fields, 1)
                hint = f" Did you mean {near[0]!r}?" if near else ""
                raise InputError(
                    f"{where}: expected keys among {list(fields)}, found {key!r}.{hint}"
                )
        return {key: section.get(key, default) for key, default in fields.items()}
    if section is not None and not any(hasattr(section, key) for key in fields):
        raise InputError(
            f"{where}: expected a mapping or an object with some of {list(fields)}, "
            f"found {section!r}."
        )
    return {key: getattr(section, key, default) for key, default in fields.items()}


class DeltaCompressionTracker:
    """Makes sparse payloads for a transport of your own. ``Publisher`` is the whole solution.

    Its methods may be called from several threads.

    Args:
        config: A nested mapping, or an object with the same attributes. See docs/tracker.md.
        baseline: ``"device"``, ``"host"`` or ``"mmap"``. It overrides ``baseline.in_memory``.

    Attributes:
        encoding: The operation of the payloads' values.
        overwrite_names: Tensors that use ``"overwrite"`` whatever ``encoding`` is.
        verification_samples: How many of a payload's changes a receiver should spot-check.
        sparse_bucket_size_bytes: For callers that batch payloads. The tracker splits nothing.
        baseline: A read-only mapping from each name to the tensor that receivers hold.

    >>> tracker = DeltaCompressionTracker(baseline="host")
    >>> tracker.snapshot_baseline([("w", np.zeros(4, np.float32))])
    >>> _, changed, total = tracker.prepare_sparse_delta_payload([("w", np.eye(4, dtype="f")[0])])
    >>> changed, total
    (1, 4)
    >>> tracker.on_sync_succeeded()
    >>> tracker.baseline["w"].tolist()
    [1.0, 0.0, 0.0, 0.0]
    """

    def __init__(
        self, config: Mapping[str, Any] | object = None, *, baseline: str | None = None
    ) -> None:
        settings = _Settings.read(config, baseline)
        self.encoding: SparseOperation = settings.encoding
        self.overwrite_names: frozenset[str] = frozenset()
        self.verification_samples = settings.samples
        self.sparse_bucket_size_bytes = settings.bucket_bytes

        self._memory, self._files = settings.baseline, MappedFiles(settings.mmap_dir)
        self._copies: dict[str, WordCopy] = {}
        self._pending: dict[str, list[Table]] = {}
        self._lock = threading.RLock()
        self._committer = ThreadPoolExecutor(1, thread_name_prefix="jaxrefit-commit")
        self._commits: list[Future[None]] = []

    @property
    def baseline(self) -> Mapping[str, Array]:
        return _BaselineView(self)

    def snapshot_baseline(self, tensors: Iterable[NamedTensor]) -> None:
        """Copies tensors into the baseline, and drops what was pending for their names."""
        for name, tensor, _ in _checked(tensors):
            with self._lock:
                self._wait_for_commits()
                self._pending.pop(name, None)
                tree = Tree.of_leaf(name, tensor)
                copy = self._copies.pop(name, None)
                if copy is not None and copy.tree.is_like(tree):
                    for batch in tree.batches:
                        copy.store(batch, tree)
                else:
                    copy = WordCopy(self._memory, tree, self._files)
                self._copies[name] = copy

    def prepare_sparse_delta_payload(self, tensors: Iterable[NamedTensor]) -> PreparedTensorPayload:
        """Compares tensors with the baseline: ``(payload, changed elements, total elements)``.

        The new bits become *pending*, in place of any that were pending for the same names.
        """
        infos, pending, total = [], {}, 0
        with self._lock:
            self._wait_for_commits()
            for name, tensor, spec in _checked(tensors):
                self._check_against_baseline(name, spec)
                total += tensor.size
                tables = pending[name] = self._diff(name, tensor)
                if tables:
                    overwrite = name in self.overwrite_names
                    operation = sparse_operation("overwrite" if overwrite else self.encoding)
                    changes = _locations_and_values(tables, self._copies[name], operation)
                    infos.append((name, spec.abstract(), *changes, operation))
            payload = encode_sparse_infos(infos)
            changed = _add_samples(payload[2], self.verification_samples)
            self._pending.update(pending)
        return payload, changed, total

    def on_sync_succeeded(self) -> None:
        """Moves the baseline to the pending bits, in the background.

        The next call that reads the baseline waits for that, and raises its error if it has one.
        """
        with self._lock:
            pending, self._pending = self._pending, {}
            if any(pending.values()):
                self._commits.append(self._committer.submit(self._commit, pending))

    def on_sync_failed(self) -> None:
        """Drops the pending bits, so that the next payload carries both steps."""
        with self._lock:
            self._pending = {}

    def _diff(self, name: str, tensor: Array) -> list[Table]:
        tree = Tree.of_leaf(name, tensor)
        copy = self._copies[name]
        copy.follow_specs(tree)
        findings = Findings(len(copy.layout.shards))
        none_whole = np.zeros(1, bool)
        found = list(select(tree.bundles, copy, tree, copy.layout, none_whole, findings))
        return [selected.table for selected in found if selected.table.shards.size]

    def _check_against_baseline(self, name: str, spec: ShardedSpec) -> None:
        if name not in self._copies:
            raise MismatchError(f"{name!r} has no baseline. Give it to snapshot_baseline first.")
        specs = self._copies[name].tree.specs[0], spec
        expected, found = (LeafInfo((), x.shape, x.dtype) for x in specs)
        if expected != found:
            raise MismatchError(
                f"{name!r}: expected {expected.describe()}, as in the baseline, found "
                f"{found.describe()}. Send it whole, and give it to snapshot_baseline."
            )

    def _commit(self, pending: dict[str, list[Table]]) -> None:
        # A name has a baseline again only once it has moved, so a failure leaves none half-way.
        copies = {name: self._copies.pop(name) for name in pending}
        for name, copy in copies.items():
            if pending[name]:
                copy.add(pending[name])
            self._copies[name] = copy

    def _wait_for_commits(self) -> None:
        while self._commits:
            error = self._commits[0].exception()
            del self._commits[0]
            if error is not None:
                raise RefitError(
                    f"The baseline could not follow the last sync: {error!r}. "
                    "Give the synced tensors to snapshot_baseline again."
                ) from error


class _BaselineView(Mapping[str, Array]):
    def __init__(self, tracker: DeltaCompressionTracker) -> None:
        self._tracker = tracker

    def __getitem__(self, name: str) -> Array:
        with self._tracker._lock:
            copy = self._copies()[name]
            (spec,) = copy.tree.specs
            if not spec.nbytes:
                return np.zeros(spec.shape, spec.dtype)
            value: Array
            if self._tracker._memory == "device" and not spec.on_host:
                (value,) = jax.block_until_ready(
                    values_program(spec)(copy.load(*copy.tree.batches))
                )
            else:
                value = host_values(copy.words(0).copy(), spec.shape, spec.dtype)
        if isinstance(value, np.ndarray):
            value.flags.writeable = False  # It is a copy, so a write would be lost.
        return value

    def __contains__(self, name: object) -> bool:
        return name in self._copies()

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._copies()))

    def __len__(self) -> int:
        return len(self._copies())

    def _copies(self) -> dict[str, WordCopy]:
        with self._tracker._lock:
            self._tracker._wait_for_commits()
            return self._tracker._copies


def _checked(tensors: Iterable[NamedTensor]) -> Iterator[tuple[str, Array, ShardedSpec]]:
    """Checks tensors as they come, so that a generator need not hold them all."""
    seen = set()
    for pair in tensors.items() if isinstance(tensors, Mapping) else tensors:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise InputError(f"tensors: expected (name, array) pairs, found {pair!r:.80}.")
        name, tensor = pair
        if name in seen:
            raise InputError(f"tensors: expected each name once, found {name!r} twice.")
        seen.add(name)
        payload_dtype(tensor, repr(name))
        tensor = np.asarray(tensor) if isinstance(tensor, np.generic) else tensor
        yield name, tensor, concrete_spec(tensor, (name,))


def _locations_and_values(
    tables: list[Table], baseline: WordCopy, operation: SparseOperation
) -> tuple[np.ndarray, np.ndarray]:
    (spec,) = baseline.tree.specs
    positions_by_run = []
    diffs_by_run = []
    for table in tables:
        for shard, start, end in zip(table.shards, table.starts, table.ends, strict=True):
            in_shard = unravel(table.indices[start:end].astype(np.int64), spec.shard_shape)
            in_leaf = [x + origin for x, origin in zip(in_shard, spec.origins[shard], strict=True)]
            positions_by_run.append(ravel(in_leaf, spec.word_shape))
            diffs_by_run.append(table.diffs[start:end])
    positions = np.concatenate(positions_by_run)
    order = np.argsort(positions, kind="stable")
    positions = positions[order]

    old = baseline.words(0).take(positions)
    new = old + np.concatenate(diffs_by_run)[order]
    words = old ^ new if operation == "xor" else new
    width = spec.words_per_element
    integer = integer_dtype_for_element_size(spec.dtype.itemsize)
    return positions[::width] // width, words.view(integer)


def _add_samples(items: list[dict[str, Any]], wanted: int) -> int:
    """Spreads samples evenly over the items' changes, and returns how many changes there are."""
    ends = np.cumsum([0, *(item["value_end"] - item["value_start"] for item in items)])[1:]
    total = int(ends[-1]) if items else 0
    count = min(wanted, total)
    samples = [(2 * i + 1) * total // (2 * count) for i in range(count)]
    for number, hits in Counter(np.searchsorted(ends, samples, side="right").tolist()).items():
        items[number]["verification_samples"] = hits
    return total
