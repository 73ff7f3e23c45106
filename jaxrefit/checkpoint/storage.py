"""The arrays' data, which lies as Zarr arrays in an OCDBT database, and the *index* to it.

Orbax writes the arrays, to a folder that nothing leads to yet. The index is the database's own
manifest, which ``jaxrefit.json`` holds, so that one commit replaces both. Orbax cannot open a
database from such an index, nor one on S3, so TensorStore reads the arrays directly. They also
reach the host that way, where they are verified before any device gets them.
"""

import contextlib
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
from jaxrefit.files.access import flush, on_a_disk, read_limited
from jaxrefit.files.buckets import BucketPath, Location

if TYPE_CHECKING:
    from jaxrefit.checkpoint.writing import PendingArrays

INDEX_FILE = "manifest.ocdbt"
MAX_INDEX_BYTES = 2**24
BATCH_BYTES = 2**29  # How much is read or compressed at once, unless one array is larger.
_SMALL_BATCH_BYTES = 2**25

# As in Orbax, chunks that lie near each other in a file are read with one request.
_JOINED_READS = {
    "experimental_read_coalescing_threshold_bytes": 10**6,
    "experimental_read_coalescing_merged_bytes": 2**26,
    "experimental_read_coalescing_interval": "1ms",
}
_CACHE: dict[str, Any] = {"cache_pool": {"total_bytes_limit": 2**27}}
# As in Orbax, the arrays' metadata lies in a single node, which one request reads.
_ONE_NODE = {"config": {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 10**8}}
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
        self._directory = directory
        self._index = index
        self._use_ocdbt = use_ocdbt
        driver = "zarr3" if use_zarr3 else "zarr"
        self._spec = {"driver": driver, "fill_missing_data_reads": is_sparse}
        self._files: dict[str, Any] | None = None  # What `_kvstore` was opened with.
        self._kvstore: Any = None

    def open(self, name: str, **constraints: Any) -> Any:
        """A future of the array's ``TensorStore``."""
        import tensorstore as ts

        kvstore = self.kvstore / f"{name}/" if name else self.kvstore  # A bare leaf has no name.
        return ts.open(
            self._spec, kvstore=kvstore, open=True, read=True, recheck_cached=False, **constraints
        )

    @property
    def kvstore(self) -> Any:
        """The store of the arrays' keys, which is opened again when a bucket's token changes."""
        import tensorstore as ts

        files = _files_spec(self._directory)
        if files != self._files:
            if self._use_ocdbt:
                index = self._index or read_limited(self._directory / INDEX_FILE, MAX_INDEX_BYTES)
                options = _JOINED_READS if isinstance(self._directory, BucketPath) else {}
                self._kvstore, _ = _open_database(files, _context(), index, _CACHE | options)
            else:
                self._kvstore = ts.KvStore.open(files, context=_context()).result()
            self._files = files
        return self._kvstore


class ZarrArray(NamedTuple):
    store: ArrayStore
    name: str


_Wanted = Mapping[str, tuple[ZarrArray, Entry, Sequence[Box]]]


def _open_database(
    files: dict[str, Any], context: Any, index: bytes | None, options: Mapping[str, Any]
) -> tuple[Any, Any]:
    """An OCDBT database, and the store in memory that holds its manifest.

    So writing to it only adds files, which no reader sees until that manifest has been stored.
    """
    import tensorstore as ts

    in_memory = {"driver": "memory", "path": f"{uuid.uuid4().hex}/"}
    memory = ts.KvStore.open(in_memory, context=context).result()
    if index is not None:
        memory[INDEX_FILE] = index
    spec = {"driver": "ocdbt", "base": files, "manifest": in_memory, **options}
    return ts.KvStore.open(spec, context=context).result(), memory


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
    nodes = f"{folder}/index-{uuid.uuid4().hex[:12]}/"
    kinds = ("value_data", "btree_node_data", "version_tree_node_data")
    options = _ONE_NODE | {f"{kind}_prefix": nodes for kind in kinds}
    with writing(), on_a_disk(directory / nodes) as scratch:
        # TensorStore only ever reads a bucket, so the new nodes go to a local folder.
        layers = [{"base": _files_spec(directory)}, {"prefix": nodes, "base": _files_spec(scratch)}]
        files = {"driver": "kvstack", "layers": layers}
        context = _context()  # Only databases of one context can be merged.
        merged, memory = _open_database(files, context, None, options)
        with ts.Transaction(atomic=True) as transaction:
            copies = []
            for place, index in databases:
                path = f"{place}/".removeprefix(f"{directory}/")
                part, _ = _open_database(files | {"path": path}, context, index, _CACHE)
                copies.append(part.experimental_copy_range_to(merged.with_transaction(transaction)))
            for copied in copies:
                copied.result()
        flush(directory / folder)  # The folder of the nodes is a new name in it.
        return memory[INDEX_FILE]


def read(path: Location, wanted: _Wanted) -> Iterator[tuple[str, dict[Box, np.ndarray]]]:
    """Starts to read boxes of some arrays, and yields those of each as they arrive, unverified."""
    unread = dict(wanted)
    files = _files_spec(path)
    try:
        for key, found in _read(path, wanted):
            del unread[key]
            yield key, found
    except StoreError:
        if _files_spec(path) == files:
            raise
        yield from _read(path, unread)  # The bucket's token ran out meanwhile.


def _read(path: Location, wanted: _Wanted) -> Iterator[tuple[str, dict[Box, np.ndarray]]]:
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


def batches(
    items: Mapping[str, T], size_of: Callable[[T], int], *, at_least: int = 1
) -> list[dict[str, T]]:
    """``items`` in order, in groups of at most ``BATCH_BYTES``.

    ``at_least`` asks for that many groups, as far as each can have ``_SMALL_BATCH_BYTES``.
    """
    sizes = [size_of(item) for item in items.values()]
    limit = min(max(sum(sizes) // at_least, _SMALL_BATCH_BYTES), BATCH_BYTES)
    groups: list[dict[str, T]] = []
    total = math.inf
    for (key, item), size in zip(items.items(), sizes, strict=True):
        if total + size > limit:
            groups.append({})
            total = 0
        groups[-1][key] = item
        total += size
    return groups


@contextlib.contextmanager
def reading(path: Location, key: str | None = None) -> Iterator[None]:
    """Turns TensorStore's errors into jaxrefit's, unchained because they may show a token."""
    where = "" if key is None else f" at {key}"
    try:
        yield
    except RefitError:
        raise
    except (IndexError, OSError, RuntimeError, ValueError) as error:
        if str(error).startswith(_STORE_FAULTS):
            raise StoreError(f"{path} could not be read{where}: {_reason(error)}") from None
        raise CorruptError(
            f"{path} is damaged or unreadable{where}: {_reason(error)}\n"
            "Copy the checkpoint again, or load an earlier one."
        ) from None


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
    message = re.split(r" \[(?:source locations|tensorstore_spec|os_error_code)", str(error))[0]
    return re.sub(r'Bearer [^"]+', "Bearer ...", message)
