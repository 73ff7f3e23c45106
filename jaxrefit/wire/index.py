"""Schemas and tiles as the JSON of an index. Every size is checked before it is used."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from jaxrefit.core import dtypes
from jaxrefit.core.dtypes import Shape
from jaxrefit.core.errors import CorruptError
from jaxrefit.core.schema import MAX_AXES, LeafInfo, Schema
from jaxrefit.wire import container
from jaxrefit.wire.codecs import check_tile
from jaxrefit.wire.tiles import Region, Tile

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]

_Counts = tuple[Count, ...]
_StoredLeaves = list[tuple[tuple[tuple[str, ...], ...], _Counts, str]]  # Paths, shape, dtype.
# Codec, leaves, start, shape, count, size, checksum.
_StoredTiles = list[tuple[str, _Counts, _Counts, _Counts, Count, Count, str]]


class Row(NamedTuple):
    """A tile without its bytes."""

    codec: str
    region: Region
    words: int
    size: int
    checksum: str


@contextlib.contextmanager
def parsing(name: str) -> Iterator[None]:
    """Turns whatever a malformed index provokes into an error that names its container."""
    try:
        yield
    except CorruptError:
        raise
    except (ArithmeticError, LookupError, TypeError, ValueError, msgspec.MsgspecError) as error:
        raise CorruptError(
            f"{name} has a malformed index: {error!r:.200}. "
            "If a newer jaxrefit wrote it, upgrade this one."
        ) from None


def typed(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {value!r:.40}")
    return value


@functools.lru_cache(maxsize=2)  # Every manifest of a run lists the same leaves.
def schema_to_json(schema: Schema) -> container.Json:
    rows = [(leaf.paths, leaf.shape, dtypes.DTYPE_NAMES[leaf.dtype]) for leaf in schema.leaves]
    return container.to_json(rows)


def schema_from_json(rows: Any) -> Schema:
    leaves = []
    for paths, shape, dtype in msgspec.convert(rows, _StoredLeaves):
        if not paths or len(shape) > MAX_AXES:
            raise ValueError(f"a leaf has no path, or over {MAX_AXES} axes")
        leaves.append(LeafInfo(paths, shape, dtypes.DTYPES[dtype]))
    return Schema(tuple(leaves))


def write_tiles(kind: str, fields: dict[str, Any], tiles: Sequence[Tile]) -> bytes:
    """A container of tiles, with ``fields`` beside them in its index."""
    return b"".join(tile_pieces(kind, fields, tiles))


def tile_pieces(
    kind: str, fields: dict[str, Any], tiles: Sequence[Tile]
) -> list[bytes | memoryview]:
    """``write_tiles``, as ``container.pieces``."""
    rows = [
        [t.codec, t.region.leaves, t.region.start, t.region.shape, t.words, t.size, t.checksum]
        for t in tiles
    ]
    return container.pieces(kind, {**fields, "tiles": rows}, [tile.load() for tile in tiles])


def read_tiles(file: container.Container, schema: Schema) -> list[Tile]:
    """A container's tiles, each checked to lie inside its leaves."""
    return [
        Tile(*row, file.data[offset : offset + row.size].view)
        for offset, row in read_rows(file.index, schema, len(file.data))
    ]


def read_rows(
    index: Any, schema: Schema, data_size: int, data_start: int = 0
) -> list[tuple[int, Row]]:
    """What an index says of each tile, and where its bytes start."""
    rows = []
    offset = 0
    stored = msgspec.convert(index["tiles"], _StoredTiles)
    last_leaves = None
    for codec, leaves, start, shape, count, size, checksum in stored:
        if leaves != last_leaves:  # The tiles of the same leaves lie side by side.
            leaf_shape, dtype = _kind_of(schema, leaves)
            last_leaves = leaves
        for first, length, end in zip(start, shape, leaf_shape, strict=True):
            if first + length > end:
                raise ValueError("a tile lies outside its leaves")
        region = Region(last_leaves, start, shape)
        check_tile(codec, region, count, size, dtype)
        rows.append((data_start + offset, Row(codec, region, count, size, checksum)))
        offset += size
    if offset != data_size:
        raise ValueError(f"its tiles take {offset} bytes, but its data has {data_size}")
    return rows


def _kind_of(schema: Schema, leaves: tuple[int, ...]) -> tuple[Shape, np.dtype]:
    """The shape in words, and the dtype, that all of a tile's leaves must have."""
    if len({schema.kinds[leaf] for leaf in leaves}) > 1:
        raise ValueError("a tile's leaves differ in shape or dtype")
    if len(set(leaves)) != len(leaves):
        raise ValueError("a tile names a leaf twice")
    first = schema.leaves[leaves[0]]
    return first.word_shape, first.dtype
