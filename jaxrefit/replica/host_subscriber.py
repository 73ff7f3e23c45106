"""The subscriber for programs without JAX, which keeps the weights in NumPy arrays of its own."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from jaxrefit.core.boxes import Box, box_of, whole
from jaxrefit.core.dtypes import Shape, host_values, words_per_element
from jaxrefit.core.errors import (
    InputError,
    MismatchError,
    PartialWriteError,
    check_count,
    one_sided,
    shown,
)
from jaxrefit.core.gathering import AllGather, GatheringGroup
from jaxrefit.core.schema import Schema
from jaxrefit.replica.follower import Follower
from jaxrefit.store.backends import StoreLocation
from jaxrefit.store.parts import Needs
from jaxrefit.store.records import Manifest, check_allocatable
from jaxrefit.wire.host import HostWeights
from jaxrefit.wire.partition import Buffer, Partition
from jaxrefit.wire.tiles import Tile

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
        if verify_every is not None:
            verify_every = check_count("verify_every", verify_every, 1)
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
        super().__init__(url, storage_options=storage_options, relay=relay, name=name, group=group)
        self._rank = 0 if group is None else group.rank
        self._initial, self._boxes, self._verify_every = initial, boxes, verify_every
        self._replica: HostReplica | None = None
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
        replica = self._pull(version, self._open)
        changed_leaves = replica.note_returned()
        self._changed = frozenset(x for x in replica.held if replica.leaves[x] in changed_leaves)
        tensors: dict[str, Any] = {}
        for name, buffers in replica.held.items():
            arrays = [replica.view(buffer) for buffer in buffers]
            for array in arrays:
                array.flags.writeable = False
            tensors[name] = arrays if name in replica.listed else arrays[0]
        return tensors

    def close(self) -> None:
        """Ends its use. The arrays that it returned stay valid."""
        super().close()
        self._replica = self._initial = None

    def _open(self, target: Manifest) -> "HostReplica":
        if self._replica is None or self._replica.weights.schema != target.schema:
            self._replica = self._new_replica(target)
        return self._replica

    def _new_replica(self, target: Manifest) -> "HostReplica":
        """Works out with the other ranks who holds what, and starts from the initial tensors."""
        schema, where = target.schema, f"version {target.version} in {self._chain.name}"
        check_allocatable(schema, 0)
        leaves = self._leaves_by_name(schema, where)
        indices = self._indices(schema, leaves, where)
        own = {
            name: [_word_box(name, x, schema, leaves[name]) for x in _as_list(index)]
            for name, index in indices.items()
        }
        rows = [(leaves[x], [(r.start, r.stop) for r in box]) for x in own for box in own[x]]
        wanted = [_boxes_by_leaf(rows) for rows in self._group.run_on_leader("boxes", rows, list)]
        weights = HostWeights(schema, Partition(schema, wanted, self._rank), self._group)
        check_allocatable(schema, weights.nbytes)

        initial, self._initial = self._initial_tensors(schema, leaves), None
        if self._group.run_on_leader("initial", initial is not None, all):
            weights.fill(_fitting(initial or (), schema, leaves))
        held = {x: [weights.partition.buffers[leaves[x], box] for box in own[x]] for x in own}
        listed = {name for name, index in indices.items() if isinstance(index, list)}
        return HostReplica(weights, leaves, held, listed, self._verify_every, self._forget_version)

    # A server's integration overrides the next three, to go by the names of its own checkpoint.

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

    def _forget_version(self) -> None:
        self._manifest = None


class HostReplica:
    """The weights of one schema, as the ``Replica`` that a pull updates.

    Attributes:
        leaves: The number of the leaf that each name stands for.
        held: The buffers that were asked for under each name.
        listed: The names for which a list of boxes was asked.
    """

    def __init__(
        self,
        weights: HostWeights,
        leaves: dict[str, int],
        held: dict[str, list[Buffer]],
        listed: set[str],
        verify_every: int | None,
        on_partial_write: Callable[[], None],
    ) -> None:
        self.weights, self.leaves, self.held, self.listed = weights, leaves, held, listed
        self._verify_every, self._on_partial_write = verify_every, on_partial_write
        self._unverified = 0
        self._returned_sums: np.ndarray | None = None  # The blocks' sums after the last pull.
        self.needs: Needs = None
        if not weights.partition.is_alone:
            blocks = enumerate(weights.partition.blocks)
            self.needs = {leaf: frozenset(x.buffer.box for x in own) for leaf, own in blocks}

    def digest(self) -> str | None:
        return self.weights.digest

    def apply(self, tiles: Sequence[Tile], digest: str, *, anchor: bool) -> None:
        self.weights.apply(tiles, digest, anchor=anchor)
        self._unverified = 0 if anchor else self._unverified + 1

    def recount(self) -> None:
        self.weights.recount()

    def finish(self, digest: str) -> None:
        if self._verify_every is None or self._unverified < self._verify_every:
            return
        self.weights.recount()
        if self.weights.digest != digest:
            raise MismatchError(
                f"A full check of the weights found the digest {self.weights.digest} and not "
                f"{digest}: something else wrote to them. Pull again to load an anchor."
            )
        self._unverified = 0

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        before = self.weights.digest
        try:
            yield
        except BaseException as error:
            if self._returned_sums is None or self.weights.digest == before:
                raise
            self._on_partial_write()
            if not isinstance(error, Exception):
                raise
            raise PartialWriteError(
                f"The arrays of the last pull no longer hold its version, after this: {error}\n"
                "Do not serve them. Pull again, perhaps an earlier version, to repair them."
            ) from error

    def note_returned(self) -> set[int]:
        """Ends a pull that succeeded, and returns the leaves that differ from the last one's."""
        weights, before = self.weights, self._returned_sums
        weights.is_verified, self._returned_sums = True, weights.block_sums.copy()
        if before is None:
            return set(self.leaves.values())
        differs = (weights.block_sums != before).any(axis=1)
        asked = {buffer for buffers in self.held.values() for buffer in buffers}
        blocks = (block for own in weights.partition.blocks for block in own)
        return {x.buffer.leaf for x in blocks if differs[x.number] and x.buffer in asked}

    def view(self, buffer: Buffer) -> np.ndarray:
        """A buffer in its leaf's dtype."""
        leaf = self.weights.schema.leaves[buffer.leaf]
        *leading, columns = buffer.shape
        shape = (*leading, columns // words_per_element(leaf.dtype)) if leaf.shape else ()
        return host_values(buffer.words, shape, leaf.dtype)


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
