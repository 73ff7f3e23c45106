"""Weights in NumPy arrays of our own, which updates write to in place."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from jaxrefit.core import boxes
from jaxrefit.core.boxes import Box
from jaxrefit.core.dtypes import host_values, host_words, words_per_element
from jaxrefit.core.schema import Schema
from jaxrefit.replica.memory import HostMemory, group_pieces
from jaxrefit.replica.partition import Partition
from jaxrefit.replica.whole import WholeLeaves
from jaxrefit.store.records import check_allocatable
from jaxrefit.wire.tables import Table

_BLOCK_BYTES = 2**25
_DENSEST_RECORD = 1 / 16  # Past this share of a buffer, copying it whole is as quick as patching.

Allocator = Callable[[int], np.ndarray]  # Gives so many bytes of zeros, as uint8.


@dataclass(eq=False)
class Buffer:
    """The memory of one box of one leaf.

    Attributes:
        words: C-contiguous, in the box's shape.
        values: The same memory in the leaf's dtype.
        written: The flat indices of the words that were written since ``record_writes``. None means
            that any word may have been.
    """

    words: np.ndarray
    values: np.ndarray
    written: list[np.ndarray] | None = None


class HostShards:
    """The ``Shards`` of one process of a ``Partition``.

    Args:
        allocator: Is called once, for the memory of all the buffers. None takes private memory.

    Attributes:
        buffers: By leaf and box.
        nbytes: Their size.
    """

    def __init__(self, partition: Partition, allocator: Allocator | None = None) -> None:
        self.layout = layout = partition.layout
        self.grid = partition.grid
        self.nbytes = layout.nbytes
        check_allocatable(layout.schema, self.nbytes)
        self.buffers = _allocate(layout.schema, partition.frames, allocator)
        self._buffer_of = [self.buffers[shard.leaf, shard.frame] for shard in layout.shards]
        addresses = [boxes.address_of(buffer.words) for buffer in self._buffer_of]
        self._memory = HostMemory(layout, np.array(addresses, np.int64), self.buffers)
        self.read_box = self._memory.read_box
        self.check = self._memory.check

        self.sums = np.zeros((len(layout.shards), 2), np.uint32)
        self.is_blank = True
        self._may_be_served = False  # Once this is true, a failed update must change no word.
        self._is_staged_in_place = False
        self._is_recording = False

    @classmethod
    def alone(cls, schema: Schema) -> "HostShards":
        """Room for all the weights, in one process."""
        check_allocatable(schema)
        return cls(Partition(schema, [{}], 0))

    def fill(self, leaves: Iterable[tuple[int, np.ndarray]]) -> None:
        """Copies this process's boxes out of whole leaves, which are given with their numbers."""
        for leaf, array in leaves:
            for frame in {self.layout.shards[n].frame for n in self.layout.shards_of(leaf)}:
                self.buffers[leaf, frame].words[...] = host_words(array)[boxes.slices(frame)]
        self.is_blank = False
        self.recount()

    def note_served(self) -> None:
        """The caller now has the arrays, which must survive any update that fails."""
        self._may_be_served = True

    def record_writes(self) -> None:
        """Starts each buffer's list of ``written`` words afresh."""
        self._is_recording = True
        for buffer in self.buffers.values():
            buffer.written = []

    def recount(self) -> None:
        if not self.is_blank:
            sums = self._memory.sums(np.arange(len(self.sums)))
            for shard in np.flatnonzero((sums != self.sums).any(axis=1)).tolist():
                self._buffer_of[shard].written = None
            self.sums = sums

    def stage(self, whole: WholeLeaves) -> np.ndarray:
        # With no version to protect, an anchor is written as it is checked, and so decoded once.
        self._is_staged_in_place = whole.is_anchor and (self.is_blank or not self._may_be_served)
        if not self._is_staged_in_place:
            return whole.sums()
        self.is_blank = True
        self._overwrite(whole, whole.shards)
        return self._memory.sums(np.arange(len(self.sums)))

    def put(self, whole: WholeLeaves, sums: np.ndarray) -> None:
        if not self._is_staged_in_place:
            # A shard that stays as it is keeps its record of written words.
            differs = (sums != self.sums).any(axis=1)
            self._overwrite(whole, whole.shards[differs[whole.shards]])

    def add(self, tables: Sequence[Table]) -> None:
        self._memory.add(tables)
        if self._is_recording:
            self._record(tables)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        self.is_blank = True  # If the writes are cut short, the words are of no version.
        yield
        self.is_blank = False
        self._may_be_served = True

    def _overwrite(self, whole: WholeLeaves, shards: np.ndarray) -> None:
        frames = {}
        for shard in shards.tolist():
            self._buffer_of[shard].written = None
            frames[shard] = self._buffer_of[shard].words
        whole.decode_into(frames, shows_progress=True)

    def _record(self, tables: Sequence[Table]) -> None:
        touched = set()
        for table in tables:
            runs = zip(
                table.shards.tolist(), table.starts.tolist(), table.ends.tolist(), strict=True
            )
            for shard, start, end in runs:
                buffer = self._buffer_of[shard]
                if buffer.written is not None:
                    buffer.written.append(table.indices[start:end])
                    touched.add(buffer)
        for buffer in touched:
            if sum(map(len, buffer.written or ())) > _DENSEST_RECORD * buffer.words.size:
                buffer.written = None


def _allocate(
    schema: Schema, frames: Sequence[tuple[int, Box]], allocator: Allocator | None
) -> dict[tuple[int, Box], Buffer]:
    """Small buffers share blocks of huge pages, in which scattered words are quicker to reach."""
    sizes = []
    for leaf, box in frames:
        sizes.append(math.prod(boxes.shape_of(box)) * schema.leaves[leaf].word_dtype.itemsize)
    padded = np.array([size + -size % 64 for size in sizes], np.int64)

    buffers = {}
    groups = [slice(None)] if allocator else group_pieces(padded, _BLOCK_BYTES)
    for some in groups:
        nbytes = int(padded[some].sum())
        block = allocator(nbytes) if allocator else boxes.host_zeros((nbytes,), np.dtype(np.uint8))
        for (leaf, box), size, step in zip(frames[some], sizes[some], padded[some], strict=True):
            info = schema.leaves[leaf]
            words = block[:size].view(info.word_dtype).reshape(boxes.shape_of(box))
            block = block[step:]
            shape = (*words.shape[:-1], words.shape[-1] // words_per_element(info.dtype))
            values = host_values(words, shape if info.shape else (), info.dtype)
            buffers[leaf, box] = Buffer(words, values)
    return buffers
