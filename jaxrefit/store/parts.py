"""Tiles to the parts of a store and back, several at a time, in bounded memory.

The bytes are touched only on the threads that make the requests. A part is written from its tiles'
own buffers, and a large one in a directory is read where it lies.
"""

import contextlib
import functools
import logging
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self, TypeVar

import numpy as np
import xxhash

from jaxrefit.core import boxes
from jaxrefit.core.errors import CorruptError, RefitError, StoreError
from jaxrefit.core.progress import progress
from jaxrefit.core.schema import Schema
from jaxrefit.core.spool import Spool
from jaxrefit.core.threads import in_parallel
from jaxrefit.store.backends import MAX_READ_BYTES, READS_AT_ONCE, Store
from jaxrefit.store.pins import PinnedFile
from jaxrefit.store.protocol import Buffer
from jaxrefit.store.records import Part, Parts
from jaxrefit.store.relay import Relay
from jaxrefit.wire import container, index
from jaxrefit.wire.index import Row
from jaxrefit.wire.tiles import Region, Tile

logger = logging.getLogger(__name__)

T = TypeVar("T")

# For each leaf's number, the boxes of its words that one process holds. None selects everything.
Needs = Mapping[int, frozenset[boxes.Box]] | None

_LARGEST_PART = 2**26
_SMALLEST_PINNED = 2**18  # A smaller part is not worth a file descriptor.


def part_size(nbytes: int) -> int:
    """The size of a part, for a writer of ``nbytes`` of weights."""
    return min(max(nbytes // 128, 2**20), _LARGEST_PART)


def bytes_under_way(nbytes: int) -> int:
    """Room for 4 parts, and up to 16 once a model is large enough for its parts to stop growing."""
    return min(max(nbytes // 32, 4 * part_size(nbytes)), 16 * part_size(nbytes))


def download_memory(nbytes: int, processes: int) -> int:
    """How much of a download each of so many processes keeps in memory."""
    return min(nbytes // 64 // max(processes, 1), 2**29)


class Upload:
    """One attempt to write parts. If its block fails, it deletes them.

    So the block must end before a record that names the parts is written.

    Args:
        nbytes: The size of this process's share of the weights.
        relay: Gets a copy of the parts, up to ``relay_room`` bytes.
    """

    def __init__(
        self,
        store: Store,
        version: int,
        nbytes: int,
        relay: Relay | None = None,
        relay_room: int = 0,
    ) -> None:
        self._store, self._nbytes = store, nbytes
        self._relay, self._relay_room = relay, relay_room
        self._prefix = f"{version:012d}-{uuid.uuid4().hex}"
        self._written: list[str] = []

    def write(self, tiles: Iterable[Tile], meanwhile: Callable[[], None]) -> Parts:
        """Uploads tiles as they come. ``meanwhile`` runs while the last parts are under way."""
        only_part = []

        def uploads() -> Iterator[tuple[int, Callable[[], Part]]]:
            total = 0
            for number, (group, is_last) in enumerate(_groups(tiles, part_size(self._nbytes))):
                size = sum(tile.size for tile in group)
                total += size
                upload = functools.partial(self._upload, number, group, total < self._relay_room)
                if number == 0 and is_last and self._store.backend.is_local:
                    only_part.append(upload())  # A thread would only add to the time.
                else:
                    yield size, upload
            meanwhile()

        return (*in_parallel(uploads(), bytes_under_way(self._nbytes)), *only_part)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):  # After Ctrl-C, nobody wants to wait for the store.
            try:
                self._store.delete(self._written)
            except StoreError as failure:
                logger.warning("The parts of a failed upload were not removed: %s", failure)

    def _upload(self, number: int, tiles: list[Tile], relayed: bool) -> Part:
        head, *_ = pieces = index.tile_pieces("part", {}, tiles)
        part = Part(
            name=f"{self._prefix}-{number:05d}.safetensors",
            size=sum(map(len, pieces)),
            checksum=container.checksum(pieces[-1]),
            head_size=len(head),
            head_checksum=xxhash.xxh3_64_hexdigest(head),
        )
        if not self._store.commit(part.key, pieces):
            raise StoreError(f"{self._store.describe(part.key)} holds another writer's data.")
        self._written.append(part.key)
        if relayed and self._relay is not None:
            self._relay.put_part(part, pieces, self._relay_room)
        return part


def _groups(tiles: Iterable[Tile], limit: int) -> Iterator[tuple[list[Tile], bool]]:
    """The tiles of each part, and whether it is the last."""
    group: list[Tile] = []
    size = 0
    for tile in tiles:
        if group and size + tile.size > limit:
            yield group, False
            group, size = [], 0
        group.append(tile)
        size += tile.size
    if group:
        yield group, True


_Rows = list[tuple[int, Row]]  # Tiles without their bytes, each with its offset in the part.


class _Source(NamedTuple):
    """A part, and where its bytes may come from and stay."""

    part: Part
    relay: Relay | None
    pinned: PinnedFile | None


class Download:
    """Fetches and checks the tiles that touch ``needs``, and holds them until it is closed.

    It keeps ``memory`` bytes of them in memory. The others stay in the store if that is a
    directory, and otherwise wait in a temporary file.

    Attributes:
        traffic: The bytes of parts that have come from the ``"store"`` and from the ``"relay"``.
    """

    def __init__(
        self,
        store: Store,
        schema: Schema,
        memory: int,
        needs: Needs = None,
        relay: Relay | None = None,
    ) -> None:
        self._store, self._relay, self.schema, self.needs = store, relay, schema, needs
        self._spool: Spool | None = Spool(memory)
        self._lock = threading.Lock()
        self.held: dict[Part, list[Tile]] = {}
        self.traffic: Counter[str] = Counter()

    def read(self, parts: Sequence[Part]) -> list[Tile]:
        """The tiles of some parts. It raises where ``fetch`` would return a failure."""
        failure = self.fetch(parts)
        if failure is not None:
            raise failure[1]
        return self.tiles(parts)

    def tiles(self, parts: Sequence[Part]) -> list[Tile]:
        return [tile for part in parts for tile in self.held[part]]

    def fetch(
        self, parts: Sequence[Part], anchor: Collection[Part] = (), *, check_anchor: bool = True
    ) -> tuple[Part, RefitError] | None:
        """Fetches the parts that it does not hold yet. Returns the first that fails, if any does.

        Args:
            anchor: Those of the parts that hold whole weights, which are never on the relay.
            check_anchor: False leaves an anchor in a directory unread, for a caller that will check
                every tile before it writes anything. That saves a pass over the model.
        """
        sources = [self._source(part, part in anchor) for part in parts if part not in self.held]
        requests: list[tuple[Part, int, Callable[[], list[Tile]]]] = []
        by_rows = []
        for source in sources:
            is_left = source.pinned is not None and source.part in anchor and not check_anchor
            if self.needs is None and source.part.size <= MAX_READ_BYTES and not is_left:
                read = functools.partial(self._read_whole, source)
                requests.append((source.part, source.part.size, read))
            else:
                by_rows.append((source, is_left))

        found: dict[Part, list[Tile]] = {source.part: [] for source in sources}
        heads = [
            (x.part, x.part.head_size, functools.partial(self._read_head, x)) for x, _ in by_rows
        ]
        for (source, is_left), rows in zip(by_rows, self._run(heads), strict=True):
            if isinstance(rows, RefitError):
                return source.part, rows
            if is_left:
                found[source.part] = self._hold(source, rows, None)
                self.traffic["store"] += sum(row.size for _, row in rows)
                continue
            for run in _runs(rows, part_size(self.schema.nbytes)):
                size = sum(row.size for _, row in run)
                requests.append((source.part, size, functools.partial(self._read_run, source, run)))

        results = progress(
            self._run(requests), "fetching an anchor", verbose=bool(anchor), total=len(requests)
        )
        unfinished = Counter(part for part, _, _ in requests)
        failure = None
        for (part, _, _), tiles in zip(requests, results, strict=True):
            if isinstance(tiles, RefitError):
                failure = part, tiles
                break
            found[part] += tiles
            unfinished[part] -= 1
        self.held |= {part: tiles for part, tiles in found.items() if not unfinished[part]}
        return failure

    def close(self) -> None:
        with self._lock:
            if self._spool is not None:
                self._spool.close()
            self._spool, self.held = None, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _source(self, part: Part, is_anchor: bool) -> _Source:
        if self._relay is not None and not is_anchor:
            return _Source(part, self._relay, None)
        pinned = self._store.backend.pin(part.key) if part.size >= _SMALLEST_PINNED else None
        return _Source(part, None, pinned if pinned and pinned.size == part.size else None)

    def _run(
        self, requests: Sequence[tuple[Part, int, Callable[[], T]]]
    ) -> Iterator[T | RefitError]:
        def attempt(request: Callable[[], T]) -> T | RefitError:
            try:
                return request()
            except (CorruptError, StoreError) as error:
                return error

        if len(requests) == 1:  # A thread would only add to the time.
            return iter([attempt(requests[0][2])])
        tasks = ((size, functools.partial(attempt, request)) for _, size, request in requests)
        return in_parallel(tasks, bytes_under_way(self.schema.nbytes), most=READS_AT_ONCE)

    def _read_whole(self, source: _Source) -> list[Tile]:
        part, name = source.part, self._store.describe(source.part.key)

        def check(data: Buffer) -> tuple[Buffer, _Rows]:
            file = container.read("part", data, name)
            if container.checksum(data) != part.checksum:
                raise CorruptError(f"{name} is sound, but is not the part that its manifest names.")
            return file.data.data, self._rows(file.index, len(file.data), len(data), name)

        data, rows = self._get(source, None, check)
        return self._hold(source, rows, data, rows[0][0] if rows else 0)

    def _read_head(self, source: _Source) -> _Rows:
        part, name = source.part, self._store.describe(source.part.key)

        def check(head: Buffer) -> _Rows:
            self._require_checksum(part, head, part.head_checksum)
            fields, head_size = container.read_head("part", head, part.size, name)
            return self._rows(fields, container.data_size(part.size, head_size), part.size, name)

        rows = self._get(source, (0, part.head_size), check)
        return [(offset, row) for offset, row in rows if self._is_needed(row.region)]

    def _read_run(self, source: _Source, run: _Rows) -> list[Tile]:
        start, end = run[0][0], run[-1][0] + run[-1][1].size

        def check(data: Buffer) -> Buffer:
            for offset, row in run:
                tile = memoryview(data)[offset - start :][: row.size]
                self._require_checksum(source.part, tile, row.checksum)
            return data

        return self._hold(source, run, self._get(source, (start, end), check), start)

    def _get(
        self, source: _Source, span: tuple[int, int] | None, check: Callable[[Buffer], T]
    ) -> T:
        """Checked bytes of a part: from the relay if that has them right, else from the store."""
        part = source.part
        data: Buffer | None
        if source.relay is not None:
            data = source.relay.read_part(part, *(span or (0, part.size)))
            if data is not None:
                self._count("relay", len(data))
                with contextlib.suppress(CorruptError):
                    return check(data)
                source.relay.complain(f"holds wrong bytes for {part.key}")
        store = self._store
        data = store.read(part.key) if span is None else store.read_range(part.key, *span)
        if data is None:
            raise store.missing(part.key)
        self._count("store", len(data))
        return check(data)

    def _rows(self, fields: object, data_size: int, size: int, name: str) -> _Rows:
        head_size = container.data_size(size, 0) - data_size
        with index.parsing(name):
            return index.read_rows(fields, self.schema, data_size, head_size)

    def _hold(
        self, source: _Source, rows: _Rows, data: Buffer | None, start: int = 0
    ) -> list[Tile]:
        """Tiles that load from the pinned file, or from ``data``, which begins at ``start``."""
        with self._lock:
            spool = self._spool
            if spool is None:  # Ctrl-C left this request running.
                raise StoreError("The download was abandoned.")
            if data is not None:
                array = np.frombuffer(data, np.uint8)
                fits = spool.reserve(array.size)
                if fits or source.pinned is None:
                    tiles = []
                    for offset, row in rows:
                        own = array[offset - start : offset - start + row.size]
                        tiles.append(Tile(*row, own.view if fits else spool.keep(own)))
                    return tiles
        assert source.pinned is not None
        load = functools.partial(_load_pinned, source.pinned)
        return [Tile(*row, functools.partial(load, at, row.size)) for at, row in rows]

    def _count(self, origin: str, size: int) -> None:
        with self._lock:
            self.traffic[origin] += size

    def _is_needed(self, region: Region) -> bool:
        if self.needs is None:
            return True
        box, held = region.box, {self.needs[leaf] for leaf in region.leaves}
        return any(boxes.intersects(box, other) for others in held for other in others)

    def _require_checksum(self, part: Part, data: Buffer, checksum: str) -> None:
        if xxhash.xxh3_64_hexdigest(data) != checksum:
            raise CorruptError(
                f"{self._store.describe(part.key)} is damaged, or is not the part that its "
                "manifest names. Fetch or write it again."
            )


def _load_pinned(file: PinnedFile, offset: int, size: int) -> np.ndarray:
    return np.frombuffer(file.read(offset, size), np.uint8)


def _runs(rows: _Rows, limit: int) -> list[_Rows]:
    """Groups tiles that lie side by side, up to ``limit`` bytes for one request."""
    runs: list[_Rows] = []
    end = -1
    for offset, row in rows:
        if offset != end or offset + row.size - runs[-1][0][0] > limit:
            runs.append([])
        runs[-1].append((offset, row))
        end = offset + row.size
    return runs
