"""The file that holds a delta, a manifest or a part: safetensors, with an index and a checksum.

The header is written here and not by the safetensors library, since readers rely on the order of
the three tensors, and since that saves a copy of the data.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import xxhash

from jaxrefit.core.errors import CorruptError, InputError
from jaxrefit.wire import zstd

FORMAT_VERSION = 1
MAX_INDEX_BYTES = 2**26
_MAX_HEADER_BYTES = 1024
_CHECKSUM_BYTES = 16
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


@dataclass(frozen=True)
class Container:
    index: Any
    data: np.ndarray


class Json(bytes):
    """The text of a value. As a field of an index, it is not encoded again."""


def to_json(value: Any) -> Json:
    if isinstance(value, Json):
        return value
    return Json(_ENCODER.encode(value).encode())


def write(kind: str, index: dict[str, Any], data: Sequence[np.ndarray] = ()) -> bytes:
    return b"".join(pieces(kind, index, data))


def pieces(
    kind: str, index: dict[str, Any], data: Sequence[np.ndarray] = ()
) -> list[bytes | memoryview]:
    """A container that is not yet joined: its head, views of the data, and its checksum."""
    text = _encode_index(kind, index)
    if len(text) > MAX_INDEX_BYTES:
        raise InputError(
            f"A {kind}'s index may take {MAX_INDEX_BYTES} bytes, and this one needs {len(text)}. "
            "Send fewer leaves at a time."
        )
    packed = zstd.compress_text(text)
    header = _ENCODER.encode(_header(kind, len(packed), sum(map(len, data))))
    header += " " * (-len(header) % 8)
    head = len(header).to_bytes(8, "little") + header.encode() + packed
    body: list[bytes | memoryview] = [head, *(array.data for array in data)]
    return [*body, _checksum_of(body)]


def read(kind: str, file: bytes | memoryview, name: str) -> Container:
    """Checks all of a container's bytes, and opens it. ``name`` is what errors call it."""
    view = memoryview(file)
    body, stated = view[:-_CHECKSUM_BYTES], view[-_CHECKSUM_BYTES:].hex()
    if (found := _checksum_of([body]).hex()) != stated:
        raise CorruptError(
            f"{name} is damaged, cut short or not a jaxrefit {kind}: its {len(view)} bytes have "
            f"checksum {found}, but end in {stated or 'nothing'}. Fetch or write it again."
        )
    index, head_size = read_head(kind, body, len(view), name)
    return Container(index, np.frombuffer(body[head_size:], np.uint8))


def read_head(kind: str, start: bytes | memoryview, size: int, name: str) -> tuple[Any, int]:
    """The index, and where the data begins, from the checked ``start`` of ``size`` bytes."""
    body = memoryview(start)
    header_end = 8 + int.from_bytes(body[:8], "little")
    try:
        header = json.loads(bytes(body[8 : min(header_end, _MAX_HEADER_BYTES)]))
        if (label := header["__metadata__"]["format"]) != _label(kind):
            raise CorruptError(
                f"{name}: expected the format {_label(kind)}, found {label!r:.60}. "
                "If a newer jaxrefit wrote it, upgrade this one."
            )
        index_end = header_end + header["index"]["shape"][0]
        expected = _header(kind, index_end - header_end, data_size(size, index_end))
        if header != expected or not header_end < index_end <= len(body):
            raise ValueError("its tensors are not those of a container")
        text = zstd.decompress(body[header_end:index_end], range(1, MAX_INDEX_BYTES + 1), name)
        return _decode_index(kind, text), index_end
    except CorruptError:
        raise
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise CorruptError(f"{name} is not a sound jaxrefit {kind}: {error!r}.") from None


def data_size(size: int, head_size: int) -> int:
    return size - head_size - _CHECKSUM_BYTES


def checksum(file: bytes | memoryview) -> str:
    """The checksum that a container ends in, which also identifies it."""
    return file[-_CHECKSUM_BYTES:].hex()


def _checksum_of(body: Sequence[bytes | memoryview]) -> bytes:
    checksum = xxhash.xxh3_128()
    for piece in body:
        checksum.update(piece)  # It releases the GIL.
    return checksum.digest()


def _encode_index(kind: str, index: dict[str, Any]) -> bytes:
    # A part's index is thousands of numbers, for which msgspec is several times as quick. The other
    # kinds hold users' text, whose lone surrogates only `json` takes.
    if kind == "part":
        return msgspec.json.encode(index)
    fields = [b"%s:%s" % (to_json(name), to_json(value)) for name, value in index.items()]
    return b"{%s}" % b",".join(fields)


def _decode_index(kind: str, text: bytes) -> Any:
    return msgspec.json.decode(text) if kind == "part" else json.loads(text)


def _label(kind: str) -> str:
    return f"jaxrefit.{kind}/{FORMAT_VERSION}"


def _header(kind: str, index_size: int, data_size: int) -> dict[str, Any]:
    header: dict[str, Any] = {"__metadata__": {"format": _label(kind)}}
    offset = 0
    for name, size in (("index", index_size), ("data", data_size), ("checksum", _CHECKSUM_BYTES)):
        header[name] = {"dtype": "U8", "shape": [size], "data_offsets": [offset, offset + size]}
        offset += size
    return header
