"""Opens, lists and verifies a checkpoint, and reads arrays that match their digests."""

import dataclasses
import logging
import math
import reprlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np
import xxhash

from jaxrefit.arrays import transfers
from jaxrefit.arrays.sharding import Array, ShardedSpec
from jaxrefit.checkpoint import directory, manifest, orbax_compat, storage
from jaxrefit.checkpoint.digests import MODULUS, shard_digests
from jaxrefit.checkpoint.manifest import Entry, Manifest, decode_value
from jaxrefit.checkpoint.state import fill_array, restore_type
from jaxrefit.checkpoint.storage import ArrayStore, ZarrArray
from jaxrefit.core.boxes import Box, copy_bits, overlap, slices, whole
from jaxrefit.core.dtypes import host_words
from jaxrefit.core.errors import (
    CorruptError,
    InputError,
    MismatchError,
    RefitError,
    StoreError,
    listed,
)
from jaxrefit.core.group import Group
from jaxrefit.core.progress import progress
from jaxrefit.core.reports import Table, Tabular
from jaxrefit.files.buckets import Location, PathLike

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS = 30

T = TypeVar("T")


@dataclass(frozen=True)
class Source:
    """An open checkpoint. One that plain Orbax wrote has no digests."""

    path: Location
    manifest: Manifest
    arrays: Mapping[str, ZarrArray]
    has_digests: bool


def read_consistently(
    locate: Callable[[], Location],
    read: Callable[[Source, Group], T],
    new_group: Callable[[], Group] = Group,
) -> T:
    """Calls ``read`` on the checkpoint that ``locate`` gives, again if it is replaced meanwhile.

    A save deletes the data of the checkpoint that it replaces, which to a reader looks like damage.
    """
    for _ in range(_MAX_ATTEMPTS):
        group, path, data = new_group(), None, None
        try:
            with group.call():
                path = locate()
                data = manifest.read_bytes(path) if directory.has_manifest(path) else None
                source = _open(path, data)
                checksum = xxhash.xxh3_128_hexdigest(data or b"")
                if len(set(group.gather("manifest", checksum))) > 1:
                    raise CorruptError(f"{path}: the processes see different checkpoints there.")
                return read(source, group)
        except (CorruptError, InputError, MismatchError, StoreError):
            group = new_group()
            with group.call():
                replaced = group.gather("retry", _has_changed(path, data), after_long_work=True)
            if not any(replaced):
                raise
    raise StoreError(
        f"{path} was replaced {_MAX_ATTEMPTS} times while it was being read. Save it less often, "
        "or save numbered steps with a Checkpointer."
    )


def _open(path: Location, data: bytes | None) -> Source:
    if data is None:
        return Source(path, *orbax_compat.read_manifest(path), has_digests=False)
    found = manifest.parse(data, path)
    store = ArrayStore(path / orbax_compat.ITEM, found.index.ocdbt if found.index else None)
    arrays = {key: ZarrArray(store, storage.zarr_name(key)) for key in found.arrays}
    return Source(path, found, arrays, has_digests=True)


def _has_changed(path: Location | None, data: bytes | None) -> bool:
    """Whether the checkpoint whose manifest was ``data`` has since been replaced or deleted."""
    if path is None:
        return False
    try:
        if directory.has_manifest(path):
            return manifest.read_bytes(path) != data
        return data is not None or directory.find_any(path) is None
    except RefitError:
        return False


def warn_if_unverified(source: Source) -> None:
    if not source.has_digests:
        logger.warning(
            "%s is a plain Orbax checkpoint. It has no digests, so damage to its arrays may go "
            "unnoticed.",
            source.path,
        )


@dataclass(frozen=True, eq=False)
class Request:
    """The array under ``key``, or its slice ``index`` along ``axis``, fitted to ``spec``."""

    key: str
    spec: ShardedSpec
    axis: int | None = None
    index: int | None = None


def read_arrays(source: Source, requests: Sequence[Request], group: Group) -> dict[Request, Array]:
    """The arrays that ``requests`` ask for, verified.

    Of an array that spans processes, each reads its own shards, and they add up their digests. Any
    other array is read whole, as is one that is sliced or cropped: only the whole has a digest.
    """
    entries = source.manifest.arrays
    by_key: dict[str, list[Request]] = defaultdict(list)
    for request in requests:
        by_key[request.key].append(request)
    unchanged = {
        key: first
        for key, (first, *others) in by_key.items()
        if not others and first.axis is None and first.spec.shape == entries[key].shape
    }
    spanning = {key: x for key, x in unchanged.items() if x.spec.spans and entries[key].nbytes}
    others = [key for key in by_key if key not in spanning]

    arrays: dict[Request, Array] = {}
    found = _read_whole(source, others)
    for key, values in progress(found, "loading", verbose=bool(others), total=len(others)):
        for request in by_key[key]:
            spec = _raw_spec(request, entries[key])
            arrays[request] = (
                _adopt(values, spec) if key in unchanged else _fit(values, request, spec)
            )
    arrays |= _read_own_shards(source, spanning, group)
    return {
        request: restore_type(array, prng=entries[request.key].prng, weak=entries[request.key].weak)
        for request, array in arrays.items()
    }


def _read_whole(source: Source, keys: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Whole arrays on the host, verified."""
    entries, boxes = source.manifest.arrays, {}
    for key in keys:
        if entries[key].nbytes:
            boxes[key] = [whole(entries[key].raw_shape)]
        else:
            yield key, np.zeros(entries[key].raw_shape, entries[key].raw_dtype)
    for key, found in _read_boxes(source, boxes):
        if source.has_digests:
            _check_digests(source, shard_digests({key: found}), {})
        (values,) = found.values()
        yield key, values.view(entries[key].raw_dtype)


def have_same_bits(source: Source, keys: Iterable[str]) -> bool:
    """Whether some arrays of one shape and dtype are equal. It reads each of them."""
    found = _read_whole(source, keys)
    return len({xxhash.xxh3_128_digest(host_words(values).data) for _, values in found}) == 1


def _read_own_shards(
    source: Source, requests: Mapping[str, Request], group: Group
) -> dict[Request, Array]:
    """Arrays that span processes. Every replica counts, so that each process's read is verified."""
    specs = {key: _raw_spec(x, source.manifest.arrays[key]) for key, x in requests.items()}
    counts: dict[str, dict[Box, int]] = {}
    replicas: dict[str, int] = {}
    for key, spec in specs.items():
        assert spec.sharding is not None
        holders = transfers.holders(spec.sharding, spec.shape)
        counts[key] = {box: len(devices) for box, devices in holders.items()}
        held = spec.sharding.num_devices * math.prod(spec.local_shape)
        replicas[key] = held // math.prod(spec.shape)

    arrays: dict[Request, Array] = {}
    digests: dict[str, int] = {}
    found = _read_boxes(source, counts)
    for key, shards in progress(found, "loading", verbose=bool(counts), total=len(counts)):
        if source.has_digests:
            digests |= shard_digests({key: shards}, counts)
        typed = {box: shard.view(specs[key].dtype) for box, shard in shards.items()}
        array = transfers.assemble(specs[key], typed.__getitem__)
        arrays[requests[key]] = jax.block_until_ready(array)

    def add_up(everyone: list[dict[str, int]]) -> dict[str, int]:
        totals: dict[str, int] = defaultdict(int)
        for theirs in everyone:
            for key, digest in theirs.items():
                totals[key] += digest
        return totals

    totals = group.run_on_leader("digests", digests, add_up, after_long_work=True)
    _check_digests(source, {key: totals[key] for key in digests}, replicas)
    return arrays


def _read_boxes(
    source: Source, boxes: Mapping[str, Collection[Box]]
) -> Iterator[tuple[str, dict[Box, np.ndarray]]]:
    def size_of(wanted: tuple[ZarrArray, Entry, list[Box]]) -> int:
        _, entry, parts = wanted
        return sum(math.prod(map(len, box)) for box in parts) * entry.raw_dtype.itemsize

    entries = source.manifest.arrays
    wanted = {key: (source.arrays[key], entries[key], list(boxes[key])) for key in boxes}
    for batch in storage.batches(wanted, size_of):
        yield from storage.read(source.path, batch)


def _raw_spec(request: Request, entry: Entry) -> ShardedSpec:
    """The spec of the plain numbers that are read. It differs from the request's for PRNG keys."""
    shape = request.spec.shape + entry.key_shape
    return dataclasses.replace(request.spec, shape=shape, dtype=entry.raw_dtype)


def _adopt(values: np.ndarray, spec: ShardedSpec) -> Array:
    """An array that may keep the memory of ``values``, and so needs no copy on CPU."""
    return jax.block_until_ready(transfers.assemble(spec, lambda box: values[slices(box)]))


def _fit(values: np.ndarray, request: Request, spec: ShardedSpec) -> Array:
    """A copy of ``values`` or of one slice of them, cropped or padded with zeros."""
    if request.axis is not None:
        values = np.moveaxis(values, request.axis, 0)[request.index, ...]

    def fill(box: Box, shard: np.ndarray) -> None:
        shared = overlap(whole(values.shape), box)
        if shared:
            copy_bits(shard[shared[1]], values[shared[0]])

    return fill_array(spec, fill)


def _check_digests(source: Source, totals: Mapping[str, int], replicas: Mapping[str, int]) -> None:
    """``replicas`` says how many times a total counts each shard, where that is not once."""
    entries = source.manifest.arrays
    damaged = [
        key
        for key, total in totals.items()
        if (total - int(entries[key].digest, 16) * replicas.get(key, 1)) % MODULUS
    ]
    if damaged:
        raise CorruptError(
            f"{source.path} is damaged. These arrays do not match their digests:{listed(damaged)}\n"
            "Copy the checkpoint again, or load an earlier one."
        )


@dataclass(frozen=True)
class StoredArray:
    """``nbytes`` is the size before compression, and ``aliases`` are a tied leaf's other keys."""

    key: str
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    digest: str
    aliases: tuple[str, ...]


@dataclass(frozen=True)
class Contents(Tabular):
    """What a checkpoint holds. JSON can hold ``dataclasses.asdict`` of it.

    Attributes:
        path: The directory that was read.
        format: ``jaxrefit.checkpoint/1``, or ``orbax`` if plain Orbax wrote it. Then each digest is
            empty.
        arrays: For each, its ``key``, ``shape``, ``dtype``, ``nbytes`` and ``digest``, and as
            ``aliases`` the other keys of a tied leaf.
        values: The ``repr`` of each plain value, shortened if it is long.
        objects: For each ``ShardedObject``, the number of processes that saved it.
        nbytes: The size of all the arrays, before compression.
    """

    path: str
    format: str
    arrays: tuple[StoredArray, ...]
    values: dict[str, str]
    objects: dict[str, int]
    nbytes: int

    def _table(self) -> Table:
        rows = [
            (" = ".join((a.key, *a.aliases)), f"{a.dtype}{list(a.shape)}", f"{a.nbytes:,}")
            for a in self.arrays
        ]
        rows += [(key, text, "") for key, text in self.values.items()]
        rows += [(key, f"ShardedObject x {count}", "") for key, count in self.objects.items()]
        arrays = "1 array" if len(self.arrays) == 1 else f"{len(self.arrays):,} arrays"
        total = ("total", arrays, f"{self.nbytes:,}")
        return Table([*rows, total], ("key", "holds", "bytes"))


def list_checkpoint(path: PathLike) -> Contents:
    """The contents of a checkpoint, from its metadata alone. It reads no array.

    >>> import tempfile
    >>> from jaxrefit import save_checkpoint
    >>> with tempfile.TemporaryDirectory() as path:
    ...     save_checkpoint(path, {"step": 3, "w": np.ones(2)})
    ...     contents = list_checkpoint(path)
    >>> contents.values, [(array.key, array.shape) for array in contents.arrays]
    ({'step': '3'}, [('w', (2,))])
    """
    return read_consistently(lambda: directory.locate(path), lambda source, _: _contents(source))


def verify_checkpoint(path: PathLike) -> Contents:
    """Checks every array against its digest, on the host and a batch at a time, and lists them.

    A plain Orbax checkpoint has no digests. Its arrays are only read, with a warning.

    >>> import tempfile
    >>> from jaxrefit import save_checkpoint
    >>> with tempfile.TemporaryDirectory() as path:
    ...     save_checkpoint(path, {"w": np.ones(2)})
    ...     verify_checkpoint(path).nbytes
    16
    """

    def verify(source: Source, group: Group) -> Contents:
        warn_if_unverified(source)
        keys = source.manifest.arrays
        for _ in progress(_read_whole(source, keys), "verifying", total=len(keys)):
            pass
        item = source.path / orbax_compat.ITEM
        with storage.reading(source.path):  # Only plain Orbax needs this copy of the index.
            if source.manifest.index is not None and (item / storage.INDEX_FILE).is_file():
                ArrayStore(item).kvstore.list().result()
        return _contents(source)

    return read_consistently(lambda: directory.locate(path), verify)


def _contents(source: Source) -> Contents:
    found = source.manifest
    tied: dict[str, list[str]] = defaultdict(list)
    if source.has_digests:  # The aliases of a plain Orbax checkpoint are only other spellings.
        for alias, key in found.aliases.items():
            tied[key].append(alias)
    arrays = tuple(
        StoredArray(key, entry.shape, entry.dtype, entry.nbytes, entry.digest, tuple(tied[key]))
        for key, entry in found.arrays.items()
    )
    return Contents(
        path=str(source.path),
        format=manifest.FORMAT if source.has_digests else orbax_compat.FORMAT,
        arrays=arrays,
        values={key: _shown(decode_value(value)) for key, value in found.values.items()},
        objects={key: len(each) for key, each in found.objects.items()},
        nbytes=sum(array.nbytes for array in arrays),
    )


def _shown(value: object) -> str:
    if type(value) is int and value.bit_length() > 4096:  # Python refuses to print some of these.
        return f"an int of {value.bit_length()} bits"
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 80
    return shortener.repr(value)
