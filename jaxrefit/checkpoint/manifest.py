"""``jaxrefit.json``: all that a checkpoint holds besides the arrays' data."""

import base64
import enum
import json
import re
import struct
from dataclasses import dataclass
from numbers import Integral
from typing import Annotated, Any

import msgspec
import numpy as np
import xxhash

from jaxrefit.arrays import transfers
from jaxrefit.arrays.sharding import ShardedSpec, jax_holds
from jaxrefit.arrays.transfers import spans_processes
from jaxrefit.checkpoint.state import (
    ARRAYS,
    check_dtype,
    check_values,
    key_data,
    prng_name,
    restore_type,
)
from jaxrefit.core import dtypes
from jaxrefit.core.dtypes import Shape
from jaxrefit.core.errors import (
    CorruptError,
    InputError,
    shown,
)
from jaxrefit.files.access import read_limited, reporting
from jaxrefit.files.buckets import Location

FILE = "jaxrefit.json"
FORMAT = "jaxrefit.checkpoint/1"
MAX_BYTES = 2**28
FOLDER = re.compile("save-[0-9a-f]{12}")
_AS_BYTES = ("float8_e4m3", "uint2", "uint4")  # TensorStore lacks these dtypes.
_SPARE_BYTES = 2**20  # For the checksum and the index, which are added after the size is checked.

_Shape = tuple[Annotated[int, msgspec.Meta(ge=0)], ...]


class Kind(enum.Enum):
    """Each value is how a message names the kind."""

    ARRAY = "an array"
    VALUE = "a plain value"
    OBJECT = "a ShardedObject"
    LOCAL = "a LocalNonpersistentObject"


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """A stored array.

    Attributes:
        dtype: As JAX prints it, such as ``bfloat16`` or ``key<fry>``.
        digest: ``digests.box_digest`` of the whole stored array, in hex.
        numpy: Whether it was a NumPy array.
        weak: Whether it was weakly typed, which decides the dtype of what is computed from it.
        prng: For PRNG keys, their implementation's name.
        key_shape: For PRNG keys, the axes that their uint32 data has after ``shape``.
    """

    shape: _Shape
    dtype: str
    digest: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]
    numpy: bool = False
    weak: bool = False
    prng: str | None = None
    key_shape: _Shape = ()

    def __post_init__(self) -> None:
        if not self.prng and self.dtype not in dtypes.DTYPES:
            raise ValueError(f"the dtype {self.dtype!r} is unknown")

    @property
    def raw_shape(self) -> Shape:
        return self.shape + self.key_shape

    @property
    def raw_dtype(self) -> np.dtype:
        return dtypes.DTYPES["uint32" if self.prng else self.dtype]

    @property
    def stored_dtype(self) -> np.dtype:
        return np.dtype(np.uint8) if self.dtype in _AS_BYTES else self.raw_dtype

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.raw_shape, dtype=object)) * self.raw_dtype.itemsize


class Index(msgspec.Struct, frozen=True):
    """Where the arrays of one save are, so that replacing the manifest replaces them too.

    Attributes:
        folder: The folder under ``state`` that has this save's data files.
        ocdbt: The bytes of the OCDBT manifest that leads to them.
    """

    folder: Annotated[str, msgspec.Meta(pattern=f"^{FOLDER.pattern}$")]
    ocdbt: bytes


class Manifest(msgspec.Struct, frozen=True):
    """``tree``, ``values`` and ``objects`` are as ``encode_value`` gives them.

    Attributes:
        objects: For each ``ShardedObject``, the data of each process.
        aliases: For each further key of a tied leaf, the key that it is stored under.
        index: Without one, the arrays are those that ``state/manifest.ocdbt`` leads to.
        save: Differs for every save, so that a bucket never gives two manifests one version.
    """

    tree: Any
    arrays: dict[str, Entry]
    values: dict[str, Any]
    objects: dict[str, list[Any]]
    aliases: dict[str, str]
    index: Index | None = None
    save: str = ""

    def kinds(self) -> dict[str, Kind]:
        return (
            dict.fromkeys(self.arrays, Kind.ARRAY)
            | dict.fromkeys(self.values, Kind.VALUE)
            | dict.fromkeys(self.objects, Kind.OBJECT)
        )

    def to_bytes(self) -> bytes:
        # The json module writes and parses the text, since msgspec refuses a lone surrogate.
        content = {"format": FORMAT, **msgspec.structs.asdict(self)}
        content["arrays"] = msgspec.to_builtins(self.arrays)
        content["index"] = msgspec.to_builtins(self.index)
        body = json.dumps(content, separators=(",", ":")).encode()[1:]
        if len(body) > MAX_BYTES + (_SPARE_BYTES // 2 if self.index else 0):
            raise InputError(
                f"A checkpoint's plain values and ShardedObjects may take {MAX_BYTES} bytes, and "
                f"these need {len(body)}. Store large data as arrays."
            )
        return _checksum_field(body) + body


def read_bytes(directory: Location) -> bytes:
    """The manifest's file, which is refused unread if it is larger than a manifest can be."""
    with reporting(directory / FILE):
        return read_limited(directory / FILE, MAX_BYTES + _SPARE_BYTES)


def parse(data: bytes, directory: Location) -> Manifest:
    file, start = directory / FILE, len(_checksum_field(b""))
    if data[:start] != _checksum_field(data[start:]):
        raise CorruptError(
            f"{file} is damaged or cut short: it does not match its checksum. "
            "Copy the checkpoint again, or load an earlier one."
        )
    try:
        content = json.loads(data)
        if content.get("format") == FORMAT:
            return msgspec.convert(content, Manifest)
    except (RecursionError, ValueError) as error:
        raise CorruptError(f"{file} is not a sound manifest: {error}.") from None
    raise CorruptError(
        f"{file}: expected the format {FORMAT}, found {shown(content.get('format'))}. "
        "If a newer jaxrefit wrote it, upgrade this one."
    )


def _checksum_field(body: bytes) -> bytes:
    return f'{{"checksum":"{xxhash.xxh3_128_hexdigest(body)}",'.encode()


@dataclass(frozen=True)
class Reference:
    """A place in the saved tree: what is under ``key``, or slice ``index`` of it along ``axis``."""

    key: str
    axis: int | None = None
    index: int | None = None


def encode_value(value: Any, label: str) -> Any:
    """A plain value or a container as JSON, exactly and with no pickle."""
    kind = type(value)
    if value is None or kind in (bool, str) or (kind is int and abs(value) < 2**53):
        return value
    if kind is int:
        return {"int": hex(value)}
    if kind is float:  # JSON has no NaN, let alone its payload.
        return {"float": struct.pack(">d", value).hex()}
    if kind is complex:
        return {"complex": [encode_value(value.real, label), encode_value(value.imag, label)]}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is Reference:
        return {"key": [value.key] if value.axis is None else [value.key, value.axis, value.index]}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return encode_value(dict(zip(value._fields, value, strict=True)), label)
    if kind in (list, tuple):
        return {kind.__name__: [encode_value(item, label) for item in value]}
    if kind is dict:
        return {
            "dict": [
                [encode_value(_plain(k), label), encode_value(v, label)] for k, v in value.items()
            ]
        }
    if isinstance(value, np.generic) and value.dtype in dtypes.DTYPE_NAMES:
        return {"scalar": _packed(np.asarray(value))}
    if isinstance(value, ARRAYS):
        return _encode_array(value, label)
    raise InputError(
        f"{label}: expected an array, a number, a string, bytes or None, found {kind.__name__}. "
        "Convert it, or wrap it in LocalNonpersistentObject to leave it out."
    )


def decode_value(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    ((tag, body),) = data.items()
    match tag:
        case "int":
            return int(body, 16)
        case "float":
            return struct.unpack(">d", bytes.fromhex(body))[0]
        case "complex":
            return complex(*map(decode_value, body))
        case "bytes":
            return base64.b64decode(body)
        case "key":
            return Reference(*body)
        case "list":
            return [decode_value(item) for item in body]
        case "tuple":
            return tuple(map(decode_value, body))
        case "dict":
            return {decode_value(key): decode_value(value) for key, value in body}
        case "scalar":
            return _unpacked(*body)[()]
        case "numpy":
            return _unpacked(*body)
        case "jax":
            values = _unpacked(*body[1:])
            spec = ShardedSpec(values.shape, values.dtype, on_host=not jax_holds(values.dtype))
            placed = transfers.assemble(spec, lambda box: values)
            return restore_type(placed, prng=body[0], weak=False)
    raise ValueError(f"{tag!r} is no kind of value")


def _encode_array(array: Any, label: str) -> Any:
    """An array inside a ``ShardedObject``."""
    check_values(array, label)
    check_dtype(array, label)
    if spans_processes(array):
        raise InputError(f"{label}: expected this process's own data, found an array of several.")
    if isinstance(array, np.ndarray):
        return {"numpy": _packed(array)}
    return {"jax": [prng_name(array), *_packed(transfers.to_host(key_data(array)))]}


def _plain(key: Any) -> Any:
    """A dict's key, which may be a string enum or a NumPy integer."""
    if isinstance(key, tuple):
        return tuple(map(_plain, key))
    if isinstance(key, Integral) and not isinstance(key, bool):
        return int(key)
    return str.__str__(key) if isinstance(key, str) else key


def _packed(array: np.ndarray) -> list[Any]:
    return [
        dtypes.DTYPE_NAMES[array.dtype],
        array.shape,
        base64.b64encode(array.tobytes()).decode(),
    ]


def _unpacked(dtype: str, shape: list[int], text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtypes.DTYPES[dtype]).reshape(shape).copy()
