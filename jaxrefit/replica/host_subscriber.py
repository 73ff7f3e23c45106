"""The subscriber for programs without JAX, which keeps the weights in NumPy arrays of its own."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from jaxrefit.core.boxes import Box, box_of, whole
from jaxrefit.core.dtypes import Shape, words_per_element
from jaxrefit.core.errors import (
    InputError,
    MismatchError,
    PartialWriteError,
    one_sided,
    shown,
)
from jaxrefit.core.gathering import AllGather, GatheringGroup
from jaxrefit.core.schema import Schema
from jaxrefit.replica.follower import Follower
from jaxrefit.replica.host import Buffer, HostShards
from jaxrefit.replica.partition import Partition
from jaxrefit.replica.replica import Replica
from jaxrefit.store.backends import StoreLocation
from jaxrefit.store.records import Manifest, check_allocatable

logger = logging.getLogger(__name__)

Slices = slice | EllipsisType | tuple[slice | EllipsisType, ...]  # As from `np.s_`.
Index = Slices | list[Slices]
Boxes = Mapping[str, Index] | Callable[[str, Shape], Index | None]
Tensors = Mapping[str, np.ndarray] | Iterable[tuple[str, np.ndarray]]


class HostSubscriber(Follower):
    """Brings NumPy arrays to a version that a ``Publisher`` wrote, bit for bit, without JAX.

    It needs no template, and holds one copy of the weights, which each ``pull`` updates in place.
    Use it from one thread at a time.

    Args:
        url: The publisher's store: a path, a URL or an obstore store. It need not exist yet.
        storage_options: Passed to obstore for an ``s3://``, ``gs://`` or ``az://`` URL.
        initial: Tensors that are already at hand, such as a checkpoint's, as a mapping or as
            ``(name, array)`` pairs. The first pull copies them. If they are a version of the store,
            it then downloads only deltas.
        boxes: The parts that this rank needs: a mapping from a name to an index such as
            ``np.s_[:, 64:]`` or to a list of indices, or a function of a name and a shape that
            gives one, or None. ``pull`` returns just those parts. It needs ``all_gather``.
        all_gather: A function that takes this rank's bytes and returns a list of every rank's. The
            digest covers whole tensors, so the ranks verify it together, and a part that no rank
            asks for is kept by one of them. Each rank makes its subscriber at the same time, and
            makes the same calls of ``pull``, ``wait`` and ``ready``.
        verify_every: Reads the weights in full, to check them, after this many deltas. Between
            those checks their digest is updated from the changes alone. None never does.
        relay: The publisher's relay, as for a ``Subscriber``.
        name: This server's name in ``Publisher.servers``. It needs ``relay``.

    >>> import tempfile
    >>> import jaxrefit as jr
    >>> with tempfile.TemporaryDirectory() as url, jr.Publisher(url) as publisher:
    ...     subscriber = jr.HostSubscriber(url)
    ...     for bias in (0, 1):
    ...         weights = {"layer": {"w": np.ones(2, np.int8), "b": np.int8([bias, 5])}}
    ...         report = publisher.publish(weights)
    ...         tensors = subscriber.pull()
    >>> subscriber.version, sorted(subscriber.changed), tensors["layer.b"].tolist()
    (1, ['layer.b'], [1, 5])
    """

    def __init__(
        self,
        url: StoreLocation,
        storage_options: Mapping[str, Any] | None = None,
        *,
        initial: Tensors | None = None,
        boxes: Boxes | None = None,
        all_gather: AllGather | None = None,
        verify_every: int | None = 50,
        relay: str | None = None,
        name: str | None = None,
    ) -> None:
        if isinstance(initial, str | np.ndarray) or not isinstance(initial, Iterable | None):
            raise InputError(f"initial: expected tensors by name, found {shown(initial)}.")
        if not (boxes is None or isinstance(boxes, Mapping) or callable(boxes)):
            raise InputError(f"boxes: expected a mapping or a function, found {shown(boxes)}.")
        if not (callable(all_gather) or (all_gather is None and boxes is None)):
            raise InputError(
                "all_gather: expected a function, with which the ranks that hold boxes verify the "
                f"weights together, found {shown(all_gather)}."
            )
        group = None if all_gather is None else GatheringGroup(all_gather)
        super().__init__(
            url,
            verify_every=verify_every,
            storage_options=storage_options,
            relay=relay,
            name=name,
            group=group,
        )
        self._initial = initial
        self._boxes = boxes
        self._held: _Held | None = None
        self._changed: frozenset[str] = frozenset()

    @property
    def changed(self) -> frozenset[str]:
        """The names whose bits differ between the last two pulls. After the first, it has all."""
        return self._changed

    def pull(self, version: int | None = None) -> dict[str, Any]:
        """Brings the weights to a version by the cheapest way: nothing, deltas, or an anchor first.

        Each delta or anchor is downloaded and checked against its digest before it is written.

        Args:
            version: The version to reach, which may be an earlier one. None is the newest.

        Returns:
            A read-only array for each dotted name, or a list of them where ``boxes`` gave a list.
            A tied leaf stands under each of its names. The next pull writes to the same memory, so
            copy what you need to keep.

        Raises:
            RefitError: The arrays are as they were, unless it is a ``PartialWriteError``.
        """
        return self._pull(version, self._open, self._tensors)

    def close(self) -> None:
        """Ends its use. The arrays that it returned stay valid."""
        super().close()
        self._held = self._initial = None

    @contextlib.contextmanager
    def _open(self, target: Manifest) -> Iterator[Replica[HostShards]]:
        if self._held is None or self._held.shards.layout.schema != target.schema:
            self._held = self._allocate(target)
        held = self._held
        replica = Replica(held.shards, self._group)
        before = replica.digest
        try:
            yield replica
        except BaseException as error:
            is_intact = replica.digest == before and (before is None or not held.shards.is_blank)
            if held.returned_sums is None or is_intact:
                raise
            self._manifest = None
            if not isinstance(error, Exception):
                raise
            raise PartialWriteError(
                f"The arrays of the last pull no longer hold its version, after this: {error}\n"
                "Do not serve them. Pull again, perhaps an earlier version, to repair them."
            ) from error

    def _tensors(self, replica: Replica[HostShards]) -> dict[str, Any]:
        """Ends a pull that succeeded."""
        held = self._held
        assert held is not None
        self._changed = held.changed_names()
        held.returned_sums = held.shards.sums.copy()
        held.leaf_sums = replica.leaf_sums
        held.shards.note_served()
        tensors: dict[str, Any] = {}
        for name, buffers in held.buffers.items():
            arrays = [_read_only(buffer.values) for buffer in buffers]
            tensors[name] = arrays if name in held.listed else arrays[0]
        return tensors

    def _allocate(self, target: Manifest) -> "_Held":
        """Works out with the other ranks who holds what, and starts from the initial tensors."""
        schema = target.schema
        where = f"version {target.version} in {self._chain.name}"
        check_allocatable(schema, 0)
        leaves = self._leaves_by_name(schema, where)
        indices = self._indices(schema, leaves, where)
        frames: dict[str, list[tuple[int, Box]]] = {}
        for name, index in indices.items():
            leaf = leaves[name]
            frames[name] = [(leaf, _word_box(name, x, schema, leaf)) for x in _as_list(index)]

        own = [_to_json(*frame) for some in frames.values() for frame in some]
        wanted = [_boxes_by_leaf(rows) for rows in self._group.gather("boxes", own)]
        shards = self._make_shards(Partition(schema, wanted, self._group.me))
        initial = self._initial_tensors(schema, leaves)
        self._initial = None
        if self._group.run_on_leader("initial", initial is not None, all):
            shards.fill(_fitting(initial or (), schema, leaves))
        listed = {name for name, index in indices.items() if isinstance(index, list)}
        return _Held(shards, frames, listed)

    # A server's integration overrides the next four, to use its own memory and its own names.

    def _make_shards(self, partition: Partition) -> HostShards:
        return HostShards(partition)

    def _leaves_by_name(self, schema: Schema, where: str) -> dict[str, int]:
        leaves: dict[str, int] = {}
        for number, leaf in enumerate(schema.leaves):
            for name in map(".".join, leaf.paths):
                if leaves.setdefault(name, number) != number:
                    raise MismatchError(f"Two leaves of {where} are named {name!r}. Rename one.")
        return leaves

    def _indices(self, schema: Schema, leaves: dict[str, int], where: str) -> dict[str, Index]:
        if self._boxes is None:
            return dict.fromkeys(leaves, ...)
        if isinstance(self._boxes, Mapping):
            unknown = {str(name) for name in self._boxes if name not in leaves}
            if unknown:
                problems = one_sided(unknown, "no such tensor", leaves)
                raise MismatchError(f"boxes: expected names of {where}:{problems}")
            indices: Mapping[str, Index | None] = self._boxes
        else:
            indices = {x: self._boxes(x, schema.leaves[leaf].shape) for x, leaf in leaves.items()}
        return {name: index for name, index in indices.items() if index is not None}

    def _initial_tensors(self, schema: Schema, leaves: dict[str, int]) -> Tensors | None:
        return self._initial


class ManifestSubscriber(HostSubscriber):
    """For the commands that need what a version records beside its weights."""

    def pull_with_manifest(self, version: int | None) -> tuple[dict[str, Any], Manifest]:
        tensors = self.pull(version)
        assert self._manifest is not None
        return tensors, self._manifest


class _Held:
    """The weights of one schema, under the names that a pull returns them by.

    Attributes:
        buffers: Those that were asked for under each name.
        listed: The names for which a list of boxes was asked.
        returned_sums: The shards' sums after the last pull that succeeded.
        leaf_sums: Those of the whole leaves.
    """

    def __init__(
        self, shards: HostShards, frames: dict[str, list[tuple[int, Box]]], listed: set[str]
    ) -> None:
        self.shards = shards
        self.listed = listed
        self.returned_sums: np.ndarray | None = None
        self.leaf_sums = np.zeros((0, 2), np.uint32)
        self.buffers: dict[str, list[Buffer]] = {}
        self._names: dict[int, list[str]] = {}
        for name, own in frames.items():
            self.buffers[name] = [shards.buffers[frame] for frame in own]
            for leaf in {leaf for leaf, _ in own}:
                self._names.setdefault(leaf, []).append(name)
        asked = {frame for own in frames.values() for frame in own}
        self._is_asked = np.array([(x.leaf, x.frame) in asked for x in shards.layout.shards], bool)

    def changed_names(self) -> frozenset[str]:
        """The names whose bits differ from those that the last pull returned."""
        if self.returned_sums is None:
            return frozenset(self.buffers)
        differs = (self.shards.sums != self.returned_sums).any(axis=1) & self._is_asked
        leaves = self.shards.layout.leaves[differs].tolist()
        return frozenset(name for leaf in leaves for name in self._names[leaf])


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.setflags(write=False)
    return view


def _to_json(leaf: int, box: Box) -> tuple[int, list[tuple[int, int]]]:
    return leaf, [(axis.start, axis.stop) for axis in box]


def _as_list(index: Index) -> list[Slices]:
    return index if isinstance(index, list) else [index]


def _word_box(name: str, index: Slices, schema: Schema, leaf: int) -> Box:
    """The box of words that an index of elements selects."""
    _, shape, dtype = schema.leaves[leaf]
    entries: list[Any] = list(index) if isinstance(index, tuple) else [index]
    at = next((n for n, entry in enumerate(entries) if entry is ...), len(entries))
    del entries[at : at + 1]
    entries[at:at] = [slice(None)] * (len(shape) - len(entries))
    if len(entries) != len(shape) or not all(map(_is_slice_within, entries, shape)):
        raise InputError(
            f"boxes: {name}: expected slices with no step, within the shape {shape}, found "
            f"{shown(index)}."
        )
    *leading, last = box_of(tuple(entries), shape) or whole((1,))  # A scalar has one column.
    width = words_per_element(dtype)
    return (*leading, range(last.start * width, last.stop * width))


def _is_slice_within(entry: object, length: int) -> bool:
    if not isinstance(entry, slice) or entry.step not in (None, 1):
        return False
    ends = [end for end in (entry.start, entry.stop) if end is not None]
    if not all(isinstance(end, int | np.integer) and abs(int(end)) <= length for end in ends):
        return False
    start, stop, _ = entry.indices(length)
    return start <= stop


def _boxes_by_leaf(rows: Iterable[tuple[int, Sequence[Sequence[int]]]]) -> dict[int, list[Box]]:
    boxes: dict[int, list[Box]] = {}
    for leaf, axes in rows:
        boxes.setdefault(leaf, []).append(tuple(range(*axis) for axis in axes))
    return boxes


def _fitting(
    tensors: Tensors, schema: Schema, leaves: Mapping[str, int]
) -> Iterator[tuple[int, np.ndarray]]:
    """The initial tensors that are leaves of the schema, with their numbers."""
    missing = set(range(len(schema.leaves)))
    for pair in tensors.items() if isinstance(tensors, Mapping) else tensors:
        if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[1], np.ndarray)):
            raise InputError(f"initial: expected names with NumPy arrays, found {shown(pair)}.")
        leaf, array = leaves.get(pair[0], -1), pair[1]
        if leaf in missing and schema.leaves[leaf][1:] == (array.shape, array.dtype):
            missing.remove(leaf)
            yield leaf, array
    if missing:
        first = schema.leaves[min(missing)]
        logger.warning(
            "The initial tensors lack %d of the store's, such as %s as %s, so an anchor is needed.",
            len(missing),
            ".".join(first.paths[0]),
            first.describe(),
        )
