"""The arrays' data, which TensorStore keeps as Zarr arrays in an OCDBT database, and their digests.

That is Orbax's format, but Orbax's own ``save`` cannot keep jaxrefit's promises, whatever its
options. It goes on waiting for a dead process after its timeout. A process hears of another's
failed write only when that timeout ends, which also bounds a healthy write. Its overwrite deletes
the old checkpoint first, and a full disk prints a traceback from each of its threads. Its ``load``
puts arrays on their devices, from which they would have to come back to be verified.
"""

import contextlib
import functools
import math
import os
import re
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import numpy as np

from jaxrefit.checkpoint.manifest import Entry
from jaxrefit.core import dtypes
from jaxrefit.core.boxes import Box, host_zeros, slices
from jaxrefit.core.dtypes import Shape
from jaxrefit.core.errors import CorruptError, InputError, RefitError, StoreError
from jaxrefit.core.progress import progress
from jaxrefit.core.threads import in_parallel
from jaxrefit.files.access import read_limited
from jaxrefit.files.buckets import BucketPath, Location

INDEX_FILE = "manifest.ocdbt"
MAX_INDEX_BYTES = 2**24
BATCH_BYTES = 2**29  # How much is read or compressed at once, unless one array is larger.
MODULUS = 2**64  # Of digests.

_CHUNK_BYTES = 2**25
_BUCKET_FILE_BYTES = 2**26  # Small files are uploaded in parallel.
_MAX_SIDE, _MAX_BLOCK = 2**16, 2**24  # They bound the digest's cached weights, and its scratch.
_THREADED_BYTES = 2**22
# The statuses with which TensorStore reports a fault of the store, and not of the data.
_STORE_FAULTS = (
    "UNAVAILABLE",
    "ABORTED",
    "DEADLINE_EXCEEDED",
    "PERMISSION_DENIED",
    "UNAUTHENTICATED",
)

T = TypeVar("T")


@dataclass(frozen=True)
class HostArray:
    """An array that is about to be written.

    Attributes:
        grain: A shape that divides every shard of every process. No chunk crosses a multiple of it.
        shards: The shards that this process writes.
    """

    shape: Shape
    dtype: np.dtype
    grain: Shape
    shards: dict[Box, np.ndarray]

    @property
    def nbytes(self) -> int:
        return sum(shard.nbytes for shard in self.shards.values())


class ArrayStore:
    """A directory of Zarr arrays, for reading.

    Args:
        index: The bytes of its OCDBT manifest. The default is the directory's own file.
        use_ocdbt: False if each chunk is a file of its own.
        is_sparse: Whether a chunk of zeros may be absent. Otherwise that is damage.
    """

    def __init__(
        self,
        directory: Location,
        index: bytes | None = None,
        *,
        use_ocdbt: bool = True,
        use_zarr3: bool = True,
        is_sparse: bool = False,
    ) -> None:
        self._directory, self._index, self._use_ocdbt = directory, index, use_ocdbt
        driver = "zarr3" if use_zarr3 else "zarr"
        self._spec = {"driver": driver, "fill_missing_data_reads": is_sparse}

    def open(self, name: str, **constraints: Any) -> Any:
        """A future of the array's ``TensorStore``."""
        import tensorstore as ts

        kvstore = self.kvstore / f"{name}/"
        return ts.open(
            self._spec, kvstore=kvstore, open=True, read=True, recheck_cached=False, **constraints
        )

    @functools.cached_property
    def kvstore(self) -> Any:
        import tensorstore as ts

        if not self._use_ocdbt:
            return ts.KvStore.open(_files_spec(self._directory), context=_context()).result()
        index = self._index or read_limited(self._directory / INDEX_FILE, MAX_INDEX_BYTES)
        return _Database(self._directory, _context(), index).kvstore


class ZarrArray(NamedTuple):
    store: ArrayStore
    name: str


class _Database:
    """An OCDBT database whose files are in ``directory``, and whose manifest is in memory.

    So writing to it only adds files under ``folder``, and no reader sees them until its ``index``
    has been stored.
    """

    def __init__(
        self, directory: Location, context: Any, index: bytes | None = None, folder: str = ""
    ) -> None:
        import tensorstore as ts

        memory = {"driver": "memory", "path": f"{uuid.uuid4().hex}/"}
        self._memory = ts.KvStore.open(memory, context=context).result()
        if index is not None:
            self._memory[INDEX_FILE] = index
        spec: dict[str, Any] = {
            "driver": "ocdbt",
            "base": _files_spec(directory),
            "manifest": memory,
        }
        if folder:
            kinds = ("value_data", "btree_node_data", "version_tree_node_data")
            spec |= {f"{kind}_prefix": f"{folder}/" for kind in kinds}
            # As in Orbax, the arrays' metadata lies in a single node, which one request reads.
            spec["config"] = {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 10**8}
            if isinstance(directory, BucketPath):
                spec["target_data_file_size"] = _BUCKET_FILE_BYTES
        else:
            spec["cache_pool"] = {"total_bytes_limit": 2**27}
        self.kvstore = ts.KvStore.open(spec, context=context).result()

    @property
    def index(self) -> bytes | None:
        """None if nothing has been written."""
        return self._memory.read(INDEX_FILE).result().value or None


def _files_spec(directory: Location) -> dict[str, Any]:
    check_path(directory)
    if isinstance(directory, BucketPath):
        return directory.bucket.tensorstore_spec() | {"path": directory.prefix}
    # A data file has a new name and is never read before it is whole, so it needs no lock.
    return {"driver": "file", "path": f"{directory}/", "file_io_locking": {"mode": "non_atomic"}}


def _context() -> Any:
    import tensorstore as ts

    return ts.Context({"file_io_concurrency": {"limit": 32}})


def check_path(directory: Location) -> None:
    """TensorStore takes a backslash for a slash, and so would use another directory."""
    if re.search(r"[\\\ud800-\udfff]", str(directory)):
        raise InputError(
            f"Expected a checkpoint's path in UTF-8 and with no backslash, found "
            f"{str(directory)!r}. Rename that directory."
        )


def zarr_name(key: str) -> str:
    return quote(key, safe="")


def write(
    directory: Location, folder: str, arrays: Mapping[str, HostArray], *, create: bool
) -> tuple[bytes | None, dict[str, int]]:
    """Writes this process's shards durably. Returns their index, and their part of each digest.

    Exactly one process must ``create`` the arrays, which stores their shapes and dtypes.
    """
    import tensorstore as ts

    mode: dict[str, Any] = {"create": True} if create else {"open": True, "assume_metadata": True}
    own = {key: array for key, array in arrays.items() if create or array.shards}
    digests: dict[str, int] = {}
    commits: deque[Any] = deque()
    with _writing():
        context = _context()
        database = _Database(directory, context, folder=folder)
        try:
            for batch in progress(batches(own, lambda array: array.nbytes), "saving"):
                transaction = ts.Transaction(atomic=True)
                kvstore = database.kvstore.with_transaction(transaction)
                opening = [
                    ts.open(_zarr_spec(array), kvstore=kvstore / f"{zarr_name(key)}/", **mode)
                    for key, array in batch.items()
                ]
                copies = [
                    stored.result()[slices(box)].write(
                        shard, can_reference_source_data_indefinitely=True
                    )
                    for stored, array in zip(opening, batch.values(), strict=True)
                    for box, shard in array.shards.items()
                ]
                for copied in copies:
                    copied.result()
                commits.append(transaction.commit_async())
                digests |= shard_digests({key: array.shards for key, array in batch.items()})
                if len(commits) > 1:  # One batch is compressed while the one before is written.
                    commits.popleft().result()
            while commits:
                commits.popleft().result()
        except Exception:
            for commit in commits:  # The caller is about to delete what these write.
                commit.exception()
            raise
        return database.index, digests


def merge_indexes(directory: Location, folder: str, indexes: Sequence[bytes]) -> bytes:
    """One index of what several processes have written. No data is copied."""
    import tensorstore as ts

    if len(indexes) == 1:
        return indexes[0]
    with _writing():
        context = _context()  # Only databases of one context can be merged.
        merged = _Database(directory, context, folder=folder)
        with ts.Transaction(atomic=True) as transaction:
            target = merged.kvstore.with_transaction(transaction)
            parts = [_Database(directory, context, index).kvstore for index in indexes]
            for copied in [part.experimental_copy_range_to(target) for part in parts]:
                copied.result()
        assert merged.index is not None
        return merged.index


def _zarr_spec(array: HostArray) -> dict[str, Any]:
    grid = {"name": "regular", "configuration": {"chunk_shape": _chunk_shape(array)}}
    codecs = [{"name": "bytes"}, {"name": "zstd", "configuration": {"level": 1}}]
    return {
        "driver": "zarr3",
        "dtype": array.dtype.name,
        "metadata": {"shape": array.shape, "chunk_grid": grid, "codecs": codecs},
        "store_data_equal_to_fill_value": True,  # So that a missing chunk is known to be damage.
    }


def _chunk_shape(array: HostArray) -> list[int]:
    """The grain, cut along its leading axes so that large shards are compressed in parallel."""
    chunk = list(array.grain)
    for axis, length in enumerate(array.shape):
        is_unsharded = chunk[axis] == length  # Then chunks need not divide it.
        while math.prod(chunk) * array.dtype.itemsize > _CHUNK_BYTES and chunk[axis] > 1:
            if chunk[axis] % 2 and not is_unsharded:
                break
            chunk[axis] = (chunk[axis] + 1) // 2
    return chunk


def read(
    path: Location, wanted: Mapping[str, tuple[ZarrArray, Entry, Sequence[Box]]]
) -> Iterator[tuple[str, dict[Box, np.ndarray]]]:
    """Starts to read boxes of some arrays, and yields those of each as they arrive, unverified."""
    import tensorstore as ts

    with reading(path):
        opening = {
            key: store.open(name, shape=entry.raw_shape, dtype=entry.stored_dtype)
            for key, ((store, name), entry, _) in wanted.items()
        }
    started: deque[Any] = deque()
    for key, (_, entry, boxes) in wanted.items():
        with reading(path, key):
            array = opening[key].result()
            found = {box: host_zeros(tuple(map(len, box)), entry.stored_dtype) for box in boxes}
            copies = [ts.array(x, copy=False).write(array[slices(box)]) for box, x in found.items()]
        started.append((key, found, copies))
    while started:
        key, found, copies = started.popleft()
        with reading(path, key):
            for copied in copies:
                copied.result()
        yield key, found


def batches(items: Mapping[str, T], size_of: Callable[[T], int]) -> list[dict[str, T]]:
    """``items`` in order, in groups of at most ``BATCH_BYTES``."""
    groups: list[dict[str, T]] = []
    total = math.inf
    for key, item in items.items():
        if total + size_of(item) > BATCH_BYTES:
            groups.append({})
            total = 0
        groups[-1][key] = item
        total += size_of(item)
    return groups


@contextlib.contextmanager
def reading(path: Location, key: str | None = None) -> Iterator[None]:
    """Turns TensorStore's errors into jaxrefit's."""
    where = "" if key is None else f" at {key}"
    try:
        yield
    except RefitError:
        raise
    except (IndexError, OSError, RuntimeError, ValueError) as error:
        if str(error).startswith(_STORE_FAULTS):
            raise StoreError(f"{path} could not be read{where}: {_reason(error)}") from error
        raise CorruptError(
            f"{path} is damaged or unreadable{where}: {_reason(error)}\n"
            "Copy the checkpoint again, or load an earlier one."
        ) from error


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except RefitError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise StoreError(f"The arrays could not be written: {_reason(error)}") from None


def _reason(error: BaseException) -> str:
    """The message, without the specs and source lines that TensorStore appends."""
    return re.split(r" \[(?:source locations|tensorstore_spec|os_error_code)", str(error))[0]


def shard_digests(
    arrays: Mapping[str, Mapping[Box, np.ndarray]],
    counts: Mapping[str, Mapping[Box, int]] | None = None,
) -> dict[str, int]:
    """For each key, the sum of its shards' digests, each taken once or ``counts`` times."""
    shards = [(key, box, data) for key, held in arrays.items() for box, data in held.items()]
    is_large = sum(data.nbytes for *_, data in shards) >= _THREADED_BYTES
    threads = min(len(shards), os.cpu_count() or 1, 16) if is_large else 1

    def digest_every(first: int) -> list[tuple[str, int]]:
        return [
            (key, box_digest(box, data) * (counts[key][box] if counts else 1))
            for key, box, data in shards[first::threads]
        ]

    tasks = [(0, functools.partial(digest_every, first)) for first in range(threads)]
    totals = dict.fromkeys(arrays, 0)
    for results in in_parallel(tasks, 0) if threads > 1 else [digest_every(0)]:
        for key, digest in results:
            totals[key] = (totals[key] + digest) % MODULUS
    return totals


def box_digest(box: Box, values: np.ndarray) -> int:
    """The share of an array's digest that ``values``, which lie at ``box``, make up.

    The digest is a weighted sum of words, so shards add up to the same on any mesh. It is computed
    on the host, where a checkpoint's bytes pass anyway: compiling ``jaxrefit.digest`` for each
    sharding would take as long as a whole load.
    """
    if not values.size:
        return 0
    starts = [r.start for r in box] or [0]
    starts[-1] *= dtypes.words_per_element(values.dtype)
    return _word_sum(dtypes.host_words(values), starts) % MODULUS


def _word_sum(words: np.ndarray, starts: list[int]) -> int:
    if words.size > _MAX_BLOCK or max(words.shape) > _MAX_SIDE:
        axis = int(np.argmax(words.shape))
        half = words.shape[axis] // 2
        first, second = np.split(words, [half], axis)
        later = [start + half * (a == axis) for a, start in enumerate(starts)]
        return _word_sum(first, starts) + _word_sum(second, later)
    for axis in reversed(range(words.ndim)):
        words = np.einsum("...i,i->...", words, _weights(axis, starts[axis], words.shape[-1]))
    return int(words)


@functools.lru_cache(maxsize=128)
def _weights(axis: int, start: int, length: int) -> np.ndarray:
    """SplitMix64 of each index, made odd, so that a change to one word always changes the sum."""
    x = np.arange(length, dtype=np.uint64) + np.uint64((axis << 56) + start + 1)
    x = x * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return (x ^ (x >> 31)) | 1
