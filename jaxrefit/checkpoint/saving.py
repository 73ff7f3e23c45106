"""Saves a checkpoint, which is whole or absent whatever happens."""

import functools
import uuid
from collections.abc import Callable
from typing import Any

import jax
import msgspec
import numpy as np

from jaxrefit.arrays import transfers
from jaxrefit.arrays.jax_compat import PyTree
from jaxrefit.arrays.sharding import Array, ShardedSpec
from jaxrefit.arrays.shares import all_processes
from jaxrefit.arrays.transfers import own_settings, spans_processes
from jaxrefit.checkpoint import commit, directory, storage
from jaxrefit.checkpoint.digests import MODULUS
from jaxrefit.checkpoint.items import Item, Items, encoded, validate
from jaxrefit.checkpoint.manifest import Entry, Index, Kind, Manifest, Reference, encode_value
from jaxrefit.checkpoint.orbax_compat import ITEM
from jaxrefit.checkpoint.state import key_data, prng_name
from jaxrefit.core.boxes import Box
from jaxrefit.core.dtypes import host_words
from jaxrefit.core.errors import InputError, StoreError, check_flag
from jaxrefit.core.group import DEFAULT_TIMEOUT, Group, deserialize_error
from jaxrefit.core.threads import Job
from jaxrefit.files.access import resolve
from jaxrefit.files.buckets import Location, PathLike

_SMALL_SHARD_BYTES = 2**20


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
        self._path = path
        self._group = group
        self._overwrite = check_flag("overwrite", overwrite)
        storage.check_path(path)
        self._folder = group.run_on_leader("path", str(path), self._name_folder)
        items = Items(state, abstract=False)
        by_key = validate(items, group)
        self._manifest = _manifest(items, by_key, group, self._folder)
        stored = {key: entry for key, entry in self._manifest.arrays.items() if entry.nbytes}
        self._arrays = None
        self._orbax_files: dict[str, bytes] = {}
        if not stored:
            return
        from jaxrefit.checkpoint import writing

        if group.is_leader:
            with storage.writing():  # On a thread, since the caller's may run an event loop.
                self._orbax_files = Job(lambda: writing.metadata_files(stored)).result()
        arrays = {}
        with own_settings(), jax.enable_x64(True):
            for key, entry in stored.items():
                if writing.is_primary() or any(spans_processes(x.data) for x in by_key[key]):
                    array = _to_store(by_key[key], entry, group, detach)
                    if writing.is_primary() or _has_first_replica(array):
                        arrays[key] = array
        if arrays:
            self._arrays = writing.PendingArrays(arrays, path / ITEM / self._folder)

    def write(
        self, first: Callable[[], None] = lambda: None, then: Callable[[], None] = lambda: None
    ) -> None:
        """Every process writes its shards, and process 0 commits them.

        That process also calls ``first`` before anything is written, and ``then`` after the commit.
        """
        group = self._group
        update = commit.Update(self._path, self._folder, overwrite=self._overwrite)

        def begin(_: list[None]) -> None:
            first()
            update.begin()

        with group.call(), update:
            group.run_on_leader("begin", None, begin, after_long_work=True)
            # A failure travels as a value, so that nobody is still writing when its files go.
            written = self._write_shards()
            group.run_on_leader(
                "commit",
                written,
                functools.partial(self._commit, update, then),
                after_long_work=True,
            )

    def _name_folder(self, paths: list[str]) -> str:
        if len(set(paths)) > 1:
            raise InputError(f"Expected one path on every process, found {sorted(set(paths))}.")
        directory.check_free(self._path, self._overwrite)
        return f"save-{uuid.uuid4().hex[:12]}"

    def _write_shards(self) -> dict[str, Any]:
        if self._arrays is None:
            return {"digests": {}}
        try:
            if not self._group.is_leader:
                commit.check_shared(self._path)
            index, digests = storage.write(self._path / ITEM, self._folder, self._arrays)
        except StoreError as error:
            return {"error": self._group.describe(error)}
        return {"index": index.hex(), "digests": digests}

    def _commit(
        self, update: commit.Update, then: Callable[[], None], written: list[dict[str, Any]]
    ) -> None:
        index = None
        orbax_files = {}
        item = self._path / ITEM
        try:
            for result in written:
                if "error" in result:
                    raise deserialize_error(result["error"])
            parts = [(item, bytes.fromhex(x["index"])) for x in written if "index" in x]
            if parts:
                index = Index(self._folder, storage.merge_indexes(item, self._folder, parts))
                orbax_files = {f"{ITEM}/{storage.INDEX_FILE}": index.ocdbt, **self._orbax_files}
        except StoreError as error:
            raise update.failure(error) from None
        entries = {}
        for key, entry in self._manifest.arrays.items():
            digest = sum(result["digests"].get(key, 0) for result in written) % MODULUS
            entries[key] = msgspec.structs.replace(entry, digest=f"{digest:016x}")
        manifest = msgspec.structs.replace(self._manifest, arrays=entries, index=index)
        update.commit(manifest.to_bytes(), orbax_files)
        then()


def _manifest(items: Items, by_key: dict[str, list[Item]], group: Group, save: str) -> Manifest:
    """The manifest, with no digests yet. Only that of process 0 has the ``ShardedObject``s."""

    def of_kind(kind: Kind) -> dict[str, Item]:
        return {key: first for key, (first, *_) in by_key.items() if first.kind is kind}

    manifest = Manifest(
        tree=encode_value(items.map(_reference, keep_empty=True), "The state"),
        arrays={key: _entry(item) for key, item in of_kind(Kind.ARRAY).items()},
        values={key: encoded(item) for key, item in of_kind(Kind.VALUE).items()},
        objects={},
        aliases={alias: item.key for item in items for alias in item.aliases},
        save=save,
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


def _to_store(items: list[Item], entry: Entry, group: Group, detach: bool) -> Array:
    """The array that Orbax is given for a leaf, or for the slices of a stack.

    Only process 0 writes a NumPy array, so that is also the form of one that every process has.
    """
    leaves = [key_data(item.data) for item in items]
    first = leaves[0]
    stack = items[0].stack
    # A bool may hold any byte in memory, but TensorStore reads only 0 and 1.
    as_words = entry.stored_dtype != first.dtype or first.dtype == np.bool_
    is_global = isinstance(first, jax.Array) and (group.alone or spans_processes(first))
    if is_global and stack is None and not as_words:
        if _has_small_local_shards(first):
            return transfers.to_host(first)
        return _twin(first, detach)

    def joined(pieces: list[np.ndarray]) -> np.ndarray:
        values = np.asarray(pieces[0]) if stack is None else np.stack(pieces, stack.axis)
        if as_words:
            values = host_words(values).view(entry.stored_dtype).reshape(values.shape)
        return values.copy() if detach and stack is None else values

    if not all(_are_scattered_alike(leaf, first) for leaf in leaves):
        return joined([transfers.gather_to_host(leaf, group) for leaf in leaves])

    # Each process joins its own shards. The result stays in host memory, and takes none on devices.
    shards = [transfers.shards_of(leaf) for leaf in leaves]
    axes = [*first.sharding.spec, *[None] * (first.ndim - len(first.sharding.spec))]
    if stack is not None:
        axes.insert(stack.axis, None)

    def shard_at(box: Box) -> np.ndarray:
        if stack is not None:
            box = (*box[: stack.axis], *box[stack.axis + 1 :])
        return joined([transfers.host_view(own[box]) for own in shards])

    sharding = jax.NamedSharding(first.sharding.mesh, jax.P(*axes), memory_kind="pinned_host")
    return transfers.assemble(ShardedSpec(entry.raw_shape, entry.stored_dtype, sharding), shard_at)


def _has_small_local_shards(array: jax.Array) -> bool:
    """Orbax has a fixed cost for each shard, so it is quicker to join such shards first."""
    if spans_processes(array) or array.is_fully_replicated:
        return False
    return array.addressable_data(0).nbytes < _SMALL_SHARD_BYTES


def _are_scattered_alike(leaf: Any, first: Any) -> bool:
    if not spans_processes(leaf) or leaf.is_fully_replicated:
        return False
    return isinstance(leaf.sharding, jax.NamedSharding) and leaf.sharding == first.sharding


def _twin(array: jax.Array, detach: bool) -> jax.Array:
    """A new object for the same buffers, so that no host copy stays cached in the caller's.

    A buffer that lies in host memory gets no host copy, so with ``detach`` it is copied here.
    """
    shards = array.addressable_shards
    buffers = [shard.data for shard in shards]
    is_on_cpu = any(shard.device.platform == "cpu" for shard in shards)
    if detach and (is_on_cpu or array.sharding.memory_kind != "device"):
        first = {n: shard.data for n, shard in enumerate(shards) if shard.replica_id == 0}
        places = {n: buffer.sharding for n, buffer in first.items()}
        for n, copy in jax.device_put(first, places, may_alias=False).items():
            buffers[n] = copy
    return jax.make_array_from_single_device_arrays(
        array.shape, array.sharding, buffers, dtype=array.dtype
    )


def _has_first_replica(array: Array) -> bool:
    return isinstance(array, jax.Array) and any(x.replica_id == 0 for x in array.addressable_shards)
