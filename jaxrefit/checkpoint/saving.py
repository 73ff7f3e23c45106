"""Saves a checkpoint, which is whole or absent whatever happens."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import msgspec
import numpy as np

from jaxrefit.arrays.jax_compat import PyTree
from jaxrefit.arrays.sharding import Array
from jaxrefit.arrays.shares import all_processes
from jaxrefit.arrays.transfers import own_settings, spans_processes
from jaxrefit.checkpoint import directory, orbax_compat, storage
from jaxrefit.checkpoint.items import Item, Items, encoded, validate
from jaxrefit.checkpoint.manifest import Entry, Index, Kind, Manifest, Reference, encode_value
from jaxrefit.checkpoint.state import key_data, prng_name
from jaxrefit.checkpoint.storage import HostArray
from jaxrefit.core.boxes import Box, box_of, whole
from jaxrefit.core.dtypes import host_words
from jaxrefit.core.errors import InputError, StoreError, check_flag
from jaxrefit.core.group import DEFAULT_TIMEOUT, Group, deserialize_error
from jaxrefit.core.progress import progress
from jaxrefit.files.access import resolve
from jaxrefit.files.buckets import Location, PathLike


def save_checkpoint(
    path: PathLike, state: PyTree, *, overwrite: bool = False, peer_timeout: float = DEFAULT_TIMEOUT
) -> None:
    """Saves a state as a checkpoint, and returns once it is durable.

    A save that fails or is killed leaves an earlier checkpoint at ``path`` as it was.

    Args:
        path: A directory, or a ``gs://`` or ``s3://`` URL.
        state: A pytree of arrays, plain values, markers, NNX modules and optimizers.
        overwrite: Allows replacing the checkpoint that is there. Other files in it stay.
        peer_timeout: On several processes, all make this call with a path that they share, within
            this many seconds of each other. The writing itself may take any time.

    >>> import tempfile
    >>> from jaxrefit import load_checkpoint
    >>> with tempfile.TemporaryDirectory() as path:
    ...     save_checkpoint(path, {"step": 3, "w": np.ones(2)})
    ...     load_checkpoint(path)
    {'step': 3, 'w': array([1., 1.])}
    """
    group = all_processes("save", peer_timeout)
    with group.call():
        save = Save(resolve(path), state, group, overwrite=overwrite, detach=False)
    save.write()


class Save:
    """A state that has been checked and copied to the host, for ``write`` to store.

    Make it inside ``group.call()``. With ``detach``, it shares no memory with the state, so the
    caller may go on while another thread writes.
    """

    def __init__(
        self, path: Location, state: PyTree, group: Group, *, overwrite: bool, detach: bool
    ) -> None:
        self._path, self._group = path, group
        self._overwrite = check_flag("overwrite", overwrite)
        storage.check_path(path)
        group.run_on_leader("path", str(path), self._check_path)
        items = Items(state, abstract=False)
        by_key = validate(items, group)
        self._manifest = _manifest(items, by_key, group)
        with own_settings(), jax.enable_x64(True):
            stored = {key: entry for key, entry in self._manifest.arrays.items() if entry.nbytes}
            self._arrays = _copy_to_host(stored, by_key, detach)

    def write(
        self, first: Callable[[], None] = lambda: None, then: Callable[[], None] = lambda: None
    ) -> None:
        """Every process writes its shards, and process 0 commits them.

        That process also calls ``first`` before anything is written, and ``then`` after the commit.
        """
        group, update = self._group, directory.Update(self._path, overwrite=self._overwrite)

        def begin(_: list[None]) -> str:
            first()
            return update.begin()

        with group.call(), update:
            folder = group.run_on_leader("begin", None, begin, after_long_work=True)
            # A failure travels as a value, so that nobody is still writing when its files go.
            written = self._write_shards(folder)
            group.run_on_leader(
                "commit",
                written,
                functools.partial(self._commit, update, then),
                after_long_work=True,
            )

    def _check_path(self, paths: list[str]) -> None:
        if len(set(paths)) > 1:
            raise InputError(f"Expected one path on every process, found {sorted(set(paths))}.")
        directory.check_free(self._path, self._overwrite)

    def _write_shards(self, folder: str) -> dict[str, Any]:
        is_leader = self._group.is_leader
        try:
            if not is_leader:
                directory.check_shared(self._path)
            root = self._path / orbax_compat.ITEM
            index, digests = storage.write(root, folder, self._arrays, create=is_leader)
        except StoreError as error:
            return {"error": self._group.describe(error)}
        return {"index": index and index.hex(), "digests": digests}

    def _commit(
        self, update: directory.Update, then: Callable[[], None], written: list[dict[str, Any]]
    ) -> None:
        index, orbax_files = None, {}
        try:
            for result in written:
                if "error" in result:
                    raise deserialize_error(result["error"])
            if self._arrays:
                parts = [bytes.fromhex(result["index"]) for result in written if result["index"]]
                merged = storage.merge_indexes(self._path / orbax_compat.ITEM, update.folder, parts)
                index = Index(update.folder, merged)
                orbax_files = orbax_compat.files_for(map(storage.zarr_name, self._arrays), merged)
        except StoreError as error:
            raise StoreError(f"{self._path} was not saved. {error}") from None
        entries = {}
        for key, entry in self._manifest.arrays.items():
            digest = sum(result["digests"].get(key, 0) for result in written) % storage.MODULUS
            entries[key] = msgspec.structs.replace(entry, digest=f"{digest:016x}")
        manifest = msgspec.structs.replace(self._manifest, arrays=entries, index=index)
        update.commit(manifest.to_bytes(), orbax_files)
        then()


def _manifest(items: Items, by_key: dict[str, list[Item]], group: Group) -> Manifest:
    """The manifest, with no digests yet. Only that of process 0 has the ``ShardedObject``s."""

    def of_kind(kind: Kind) -> dict[str, Item]:
        return {key: first for key, (first, *_) in by_key.items() if first.kind is kind}

    manifest = Manifest(
        tree=encode_value(items.map(_reference, keep_empty=True), "The state"),
        arrays={key: _entry(item) for key, item in of_kind(Kind.ARRAY).items()},
        values={key: encoded(item) for key, item in of_kind(Kind.VALUE).items()},
        objects={},
        aliases={alias: item.key for item in items for alias in item.aliases},
    )

    def add_objects(everyone: list[dict[str, Any]]) -> None:
        manifest.objects.update({key: [theirs[key] for theirs in everyone] for key in everyone[0]})
        manifest.to_bytes()  # This refuses one that is too large, before anything is written.

    own = {key: encoded(item) for key, item in of_kind(Kind.OBJECT).items()}
    group.run_on_leader("objects", own, add_objects)
    return manifest


def _reference(item: Item) -> Reference | None:
    if item.kind is Kind.LOCAL:
        return None
    if item.stack is None:
        return Reference(item.key)
    return Reference(item.key, item.stack.axis, item.stack.position)


def _entry(item: Item) -> Entry:
    data = item.data
    return Entry(
        item.stored_shape,
        str(data.dtype),
        digest="0" * 16,
        numpy=isinstance(data, np.ndarray),
        weak=getattr(data, "weak_type", False),
        prng=prng_name(data),
        key_shape=tuple(key_data(data).shape[data.ndim :]),
    )


def _copy_to_host(
    entries: dict[str, Entry], by_key: dict[str, list[Item]], detach: bool
) -> dict[str, HostArray]:
    """The shards that this process writes. All the transfers start before any is waited for."""
    leaves = {item: key_data(item.data) for key in entries for item in by_key[key]}
    shards = {item: _start_copies(leaf) for item, leaf in leaves.items()}
    arrays = {}
    for key, entry in progress(entries.items(), "copying to the host"):
        copies, shapes = {}, []
        for item in by_key[key]:
            leaf, stack = leaves[item], item.stack
            is_numpy = isinstance(leaf, np.ndarray)
            shape = list(leaf.shape if is_numpy else leaf.sharding.shard_shape(leaf.shape))
            if stack:
                shape.insert(stack.axis, 1)
            shapes.append(shape)
            for box, shard in shards.pop(item).items():
                if stack:
                    position = range(stack.position, stack.position + 1)
                    box = (*box[: stack.axis], position, *box[stack.axis :])
                copies[box] = _host_values(shard, entry, detach).reshape(shape)
        grain = tuple(math.gcd(*lengths) for lengths in zip(*shapes, strict=True))
        arrays[key] = HostArray(entry.raw_shape, entry.stored_dtype, grain, copies)
    return arrays


def _start_copies(array: Array) -> dict[Box, Array]:
    """The first replica of each shard. Process 0 writes an array that every process has whole."""
    if not spans_processes(array) and jax.process_index() > 0:
        return {}
    if isinstance(array, np.ndarray):
        return {whole(array.shape): array}
    first = [shard for shard in array.addressable_shards if shard.replica_id == 0]
    # These are new objects for the same buffers, so no host copy stays cached in the caller's.
    twins = jax.device_put([x.data for x in first], [x.data.sharding for x in first])
    for twin in twins:
        twin.copy_to_host_async()
    return {box_of(x.index, array.shape): twin for x, twin in zip(first, twins, strict=True)}


def _host_values(shard: Array, entry: Entry, detach: bool) -> np.ndarray:
    values = np.asarray(shard)
    if entry.stored_dtype != values.dtype:
        return host_words(values).copy()
    is_view = (
        isinstance(shard, np.ndarray)
        or any(device.platform == "cpu" for device in shard.devices())
        or shard.sharding.memory_kind != "device"
    )
    return values.copy() if detach and is_view else values
