"""The arrays' data, which lies as Zarr arrays in an OCDBT database, and the *index* to it.

Orbax writes the arrays, to a folder that nothing leads to yet. The index is the database's own
manifest, which ``jaxrefit.json`` holds, so that one commit replaces both. Orbax cannot open a
database from such an index, nor one on S3, so TensorStore reads the arrays directly. They also
reach the host that way, where they are verified before any device gets them.
"""

import contextlib
import functools
import math
import re
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from urllib.parse import quote

import numpy as np

from jaxrefit.checkpoint.manifest import Entry
from jaxrefit.core.boxes import Box, host_zeros, slices
from jaxrefit.core.errors import CorruptError, InputError, RefitError, StoreError
from jaxrefit.files.access import read_limited
from jaxrefit.files.buckets import BucketPath, Location

if TYPE_CHECKING:
    from jaxrefit.checkpoint.writing import PendingArrays

INDEX_FILE = "manifest.ocdbt"
MAX_INDEX_BYTES = 2**24
BATCH_BYTES = 2**29  # How much is read or compressed at once, unless one array is larger.

# As in Orbax, chunks that lie near each other in a file are read with one request.
_JOINED_READS = {
    "experimental_read_coalescing_threshold_bytes": 10**6,
    "experimental_read_coalescing_merged_bytes": 2**26,
    "experimental_read_coalescing_interval": "1ms",
}
# The statuses with which TensorStore reports a fault of the store, and not of the data.
_STORE_FAULTS = (
    "UNAVAILABLE",
    "ABORTED",
    "DEADLINE_EXCEEDED",
    "PERMISSION_DENIED",
    "UNAUTHENTICATED",
)

T = TypeVar("T")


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

        kvstore = self.kvstore / f"{name}/" if name else self.kvstore  # A bare leaf has no name.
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
        else:
            spec["cache_pool"] = {"total_bytes_limit": 2**27}
            if isinstance(directory, BucketPath):
                spec |= _JOINED_READS
        self.kvstore = ts.KvStore.open(spec, context=context).result()

    @property
    def index(self) -> bytes:
        return self._memory.read(INDEX_FILE).result().value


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
    directory: Location, folder: str, arrays: "PendingArrays"
) -> tuple[bytes, dict[str, int]]:
    """Writes this process's shards durably. Returns their index, and their part of each digest."""
    with writing():
        digests = arrays.write()
        indexes = [read_limited(x / INDEX_FILE, MAX_INDEX_BYTES) for x in arrays.databases]
    databases = list(zip(arrays.databases, indexes, strict=True))
    return merge_indexes(directory, folder, databases), digests


def merge_indexes(
    directory: Location, folder: str, databases: Sequence[tuple[Location, bytes]]
) -> bytes:
    """One index, for ``directory``, of some databases at or below it. No data is copied."""
    import tensorstore as ts

    if len(databases) == 1 and databases[0][0] == directory:
        return databases[0][1]
    with writing():
        context = _context()  # Only databases of one context can be merged.
        merged = _Database(directory, context, folder=folder)
        with ts.Transaction(atomic=True) as transaction:
            target = merged.kvstore.with_transaction(transaction)
            parts = [_Database(place, context, index).kvstore for place, index in databases]
            for copied in [part.experimental_copy_range_to(target) for part in parts]:
                copied.result()
        return merged.index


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
def writing() -> Iterator[None]:
    try:
        yield
    except RefitError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise StoreError(f"The arrays could not be written: {_reason(error)}") from None


def _reason(error: BaseException) -> str:
    """The message, without the specs and source lines that TensorStore appends."""
    return re.split(r" \[(?:source locations|tensorstore_spec|os_error_code)", str(error))[0]
