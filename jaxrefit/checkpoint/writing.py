"""Has Orbax write a save's arrays and its own metadata. Importing this module imports Orbax.

It uses Orbax's public handlers, which wait for no other process and delete nothing. Orbax's
``Checkpointer``s do both: they go on waiting for a dead process, and an overwrite deletes first.
"""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath  # type: ignore[import-untyped]

from jaxrefit.arrays.sharding import Array
from jaxrefit.arrays.transfers import own_settings
from jaxrefit.checkpoint import manifest, orbax_compat, storage
from jaxrefit.checkpoint.digests import shard_digests
from jaxrefit.checkpoint.orbax_compat import ITEM
from jaxrefit.core.boxes import Box, box_of, whole
from jaxrefit.core.progress import progress
from jaxrefit.core.threads import Job, in_parallel
from jaxrefit.files.access import flush, on_a_disk
from jaxrefit.files.buckets import Location

_CHUNK_BYTES = 2**25  # Large shards are cut up, so that they are compressed in parallel.
_BUCKET_FILE_BYTES = 2**24  # Small files are uploaded in parallel.
_BATCHES_AT_ONCE = 2  # One is compressed while the one before is written.


class _Gate:
    """Orbax's ``PathAwaitingCreation``. A handler writes nothing until it has been opened."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self.opened: Future[Any] = Future()

    def __truediv__(self, name: str) -> "_Gate":
        return self

    async def await_creation(self) -> Any:
        return await asyncio.wrap_future(self.opened)


class _Batch(NamedTuple):
    """Some arrays, which get a database of their own in the folder ``gate.path``."""

    keys: list[str]
    gate: _Gate
    futures: list[Any]


class PendingArrays:
    """Arrays that Orbax has copied to the host, and that it writes when ``write`` is called.

    Attributes:
        shards: For each key, the host copies that this process writes.
        databases: Where Orbax puts the OCDBT databases of this process.
    """

    def __init__(self, arrays: Mapping[str, Array], folder: Location) -> None:
        self.shards: dict[str, dict[Box, np.ndarray]] = {}
        self.databases: list[Location] = []
        self._folder = folder
        self._batches: list[_Batch] = []
        self._context = ts.Context(
            {"file_io_sync": isinstance(folder, Path)},  # What is to be uploaded needs no sync.
            parent=ocp.type_handlers.get_ts_context(use_ocdbt=True),
        )
        # Batches for a bucket take turns, or all would compress at once while the network idles.
        self._compressing = threading.Semaphore(_BATCHES_AT_ONCE if isinstance(folder, Path) else 1)
        self._copy(arrays)

    def _copy(self, arrays: Mapping[str, Array]) -> None:
        # Only the first replica is written, so that the digest is of the very bytes that are.
        handlers = {
            np.ndarray: ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False),
            jax.Array: ocp.type_handlers.ArrayHandler(
                use_replica_parallel=False, enable_write_sharding_file=False
            ),
        }
        # Compressing overlaps with writing or uploading only if there are several batches.
        fewest_batches = 4 if isinstance(self._folder, Path) else 8
        work = []
        for kind, handler in handlers.items():
            own = {key: array for key, array in arrays.items() if isinstance(array, kind)}
            batches = storage.batches(own, _own_bytes, at_least=fewest_batches)
            work += [(handler, batch) for batch in batches]
        for handler, batch in progress(work, "copying to the host"):
            # Orbax's threads take after this one, so they do not keep a program from ending.
            Job(functools.partial(self._add, handler, batch), daemon=True).result()

    @own_settings()
    def _add(self, handler: Any, batch: Mapping[str, Array]) -> None:
        gate = _Gate(self._folder / str(len(self._batches)))
        weakref.finalize(self, gate.opened.cancel)  # This ends the threads that wait for it.
        infos = [self._describe(key, gate) for key in batch]
        options = [ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES)] * len(batch)
        futures = asyncio.run(handler.serialize(list(batch.values()), infos, options))
        self._batches.append(_Batch(list(batch), gate, futures))
        self.databases.append(gate.path / f"ocdbt.process_{ocp.multihost.process_index()}")
        self.shards |= {key: _own_shards(array) for key, array in batch.items()}

    def _describe(self, key: str, gate: _Gate) -> Any:
        info = ocp.type_handlers.ParamInfo(
            name=storage.zarr_name(key),
            parent_dir=gate,
            is_ocdbt_checkpoint=True,
            use_zarr3=True,
            ocdbt_target_data_file_size=None if isinstance(gate.path, Path) else _BUCKET_FILE_BYTES,
            ts_context=self._context,
        )
        return info.replace(compression_spec=dataclasses.replace(info.compression_spec, level=1))

    def write(self) -> dict[str, int]:
        """Writes the arrays durably, and returns this process's part of each digest."""
        digests: dict[str, int] = {}
        with _without_tracebacks(self._folder.name):
            tasks = [(0, functools.partial(self._write, batch)) for batch in self._batches]
            written = in_parallel(tasks, 0, most=_BATCHES_AT_ONCE)
            for part in progress(written, "saving", total=len(tasks)):
                digests |= part
        for folder in (self._folder, self._folder.parent, self._folder.parent.parent):
            flush(folder)
        return digests

    def _write(self, batch: _Batch) -> dict[str, int]:
        # Orbax cannot write to S3, and would reach Cloud Storage through clients of its own.
        with on_a_disk(batch.gate.path) as destination, self._compressing:
            batch.gate.opened.set_result(destination)
            digests = shard_digests({key: self.shards[key] for key in batch.keys})
            for future in batch.futures:
                future.result()
        return digests


def is_primary() -> bool:
    """Whether this process writes NumPy arrays and all shapes. Orbax may number it its own way."""
    return ocp.multihost.process_index() == 0


def _own_bytes(array: Array) -> int:
    if isinstance(array, np.ndarray):
        return array.nbytes
    return sum(shard.data.nbytes for shard in array.addressable_shards if shard.replica_id == 0)


def _own_shards(array: Array) -> dict[Box, np.ndarray]:
    """The host copies that Orbax has just made, which JAX has cached."""
    if isinstance(array, np.ndarray):
        return {whole(array.shape): array}
    first = [shard for shard in array.addressable_shards if shard.replica_id == 0]
    return {box_of(shard.index, array.shape): np.asarray(shard.data) for shard in first}


@contextlib.contextmanager
def _without_tracebacks(folder: str) -> Iterator[None]:
    """Each of Orbax's threads logs the error that it then raises. One report is enough."""

    def is_news(record: logging.LogRecord) -> bool:
        return not (record.exc_info and folder in str(record.exc_info[1]))

    logging.getLogger("absl").addFilter(is_news)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(is_news)


class _WrittenElsewhere(ocp.type_handlers.ArrayHandler):
    """Has an array listed as NumPy's, which Orbax restores with or without a sharding."""

    def typestr(self) -> str:
        return "np.ndarray"

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        return []


def metadata_files(keys: Iterable[str]) -> dict[str, bytes]:
    """The files, all but the index, that make these arrays a finished checkpoint for Orbax."""
    handler = ocp.PyTreeCheckpointHandler(
        use_zarr3=True,
        multiprocessing_options=ocp.options.MultiprocessingOptions(ocp.multihost.process_index()),
        type_handler_registry=ocp.type_handlers.create_type_handler_registry(
            (jax.Array, _WrittenElsewhere()), (np.ndarray, _WrittenElsewhere())
        ),
    )
    records = ocp.metadata.metadata_store(enable_write=True, blocking_write=True)
    finishing = ocp.path.atomicity.CommitFileTemporaryPath
    with tempfile.TemporaryDirectory() as scratch:
        root = epath.Path(scratch) / "checkpoint"
        step = finishing.from_final(root, checkpoint_metadata_store=records)
        item = finishing.from_final(root / ITEM)
        for folder in (step, item):
            asyncio.run(folder.create())
        handler.save(root / ITEM, {storage.zarr_name(key): np.empty(1) for key in keys})
        records.update(
            root / orbax_compat.STEP_FILE,
            item_handlers={ITEM: handler.typestr()},
            custom_metadata={"format": manifest.FORMAT},
        )
        for folder in (item, step):
            asyncio.run(folder.finalize())
        return {name: (root / name).read_bytes() for name in orbax_compat.METADATA_FILES}
