"""Plain safetensors files, read and written one tensor at a time.

The safetensors library's NumPy reader fails on fp8, and its writer needs every tensor in memory at
once and stores a transposed view in memory order. So the format is handled here.
"""

import contextlib
import json
import math
import mmap
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from jaxrefit.core.boxes import Box, slices
from jaxrefit.core.dtypes import DTYPES, Shape, host_words
from jaxrefit.core.errors import CorruptError, InputError, StoreError
from jaxrefit.files.access import parse_object
from jaxrefit.files.buckets import BucketPath, PathLike

MAX_HEADER_BYTES = 100_000_000  # The safetensors library refuses more.
_METADATA = "__metadata__"
_NAMES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_DTYPES = {code: DTYPES[name] for code, name in _NAMES.items()}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_PACKED = _DTYPES["F4"]  # Two to a byte, the first in the low half.


class TensorInfo(NamedTuple):
    shape: Shape
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        """The size in a file."""
        size = math.prod(self.shape)
        return (size + 1) // 2 if self.dtype == _PACKED else size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class _LocalFile:
    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self.size = os.fstat(self._file.fileno()).st_size

    def view(self, start: int, stop: int) -> np.ndarray:
        skip = start % mmap.ALLOCATIONGRANULARITY
        length, descriptor = skip + stop - start, self._file.fileno()
        pages = mmap.mmap(descriptor, length, access=mmap.ACCESS_READ, offset=start - skip)
        return np.frombuffer(pages, np.uint8, offset=skip)

    def close(self) -> None:
        self._file.close()


class _BucketFile:
    """Every range comes from the version that was opened, as it does from an open local file."""

    def __init__(self, path: BucketPath) -> None:
        self._path = path
        self.size, self._version = path.stat()

    def view(self, start: int, stop: int) -> np.ndarray:
        return np.frombuffer(self._path.read_range(start, stop, self._version), np.uint8)

    def close(self) -> None:
        pass


class Reader:
    """An open file, whose header has been checked against its size.

    Attributes:
        tensors: The shape and dtype of each tensor, in the order of their data.
        metadata: The header's strings.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = path if isinstance(path, BucketPath) else Path(path)
        with self._reading("it"):
            self._file = (
                _LocalFile(self.path) if isinstance(self.path, Path) else _BucketFile(self.path)
            )
        try:
            self._parse()
        except StoreError:
            raise
        except (LookupError, OSError, TypeError, ValueError) as error:
            self.close()
            reason = f"{error} is absent" if isinstance(error, KeyError) else error
            raise CorruptError(
                f"{path} is not a sound safetensors file: {reason}. Copy or download it again."
            ) from None

    def _parse(self) -> None:
        size = self._file.size
        length = int.from_bytes(self._file.view(0, 8).tobytes(), "little") if size >= 8 else 0
        if not 2 <= length <= min(size - 8, MAX_HEADER_BYTES):
            raise ValueError(f"it has {size} bytes, and claims a header of {length}")
        header = parse_object(self._file.view(8, 8 + length).tobytes().decode())
        self.metadata: dict[str, str] = header.pop(_METADATA, None) or {}
        if not _is_text(self.metadata):
            raise ValueError("its metadata holds more than strings")
        self.tensors: dict[str, TensorInfo] = {}
        self._starts: dict[str, int] = {}
        position = 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            info = _described(name, entry)
            if entry["data_offsets"] != [position, position + info.nbytes]:
                raise ValueError(
                    f"{name}: expected {info} at bytes {[position, position + info.nbytes]}, "
                    f"found {entry['data_offsets']}"
                )
            self.tensors[name], self._starts[name] = info, 8 + length + position
            position += info.nbytes
        if 8 + length + position != size:
            raise ValueError(f"expected {8 + length + position} bytes, found {size}")

    def view(self, name: str) -> np.ndarray:
        """A read-only map of a tensor, so that a slice of it reads only its own pages.

        Copy it before giving it to JAX, whose CPU backend may keep a NumPy array's memory. From a
        bucket, each call downloads the tensor.
        """
        return self._view(name, self.tensors[name], self._starts[name])

    def view_box(self, name: str, box: Box) -> np.ndarray:
        """``view`` of a part of a tensor. From a bucket, it downloads only that part's rows."""
        shape, dtype = self.tensors[name]
        if not box or not box[0] or dtype == _PACKED:
            return self.view(name)[slices(box)]
        first, stop = box[0][0], box[0][-1] + 1
        start = self._starts[name] + first * TensorInfo(shape[1:], dtype).nbytes
        rows = self._view(name, TensorInfo((stop - first, *shape[1:]), dtype), start)
        return rows[slices((range(0, stop - first, box[0].step), *box[1:]))]

    def _view(self, name: str, info: TensorInfo, start: int) -> np.ndarray:
        if not info.nbytes:
            return np.zeros(info.shape, info.dtype)
        with self._reading(name):
            data = self._file.view(start, start + info.nbytes)
        if info.dtype == _PACKED:
            data = np.stack([data & 15, data >> 4], axis=-1)
        return data.view(info.dtype).reshape(info.shape)

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise StoreError(f"{self.path}: cannot read {what}: {reason}.") from error

    def read(self, name: str) -> np.ndarray:
        """A tensor, in memory of its own."""
        return self.view(name).copy()

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def chunks(
    tensors: Mapping[str, Any],
    metadata: Mapping[str, str] | None = None,
    fetch: Callable[[str], Any] | None = None,
) -> Iterator[memoryview]:
    """The bytes of a file: its header, then one tensor at a time. Bad input raises at the call.

    ``tensors`` holds arrays, or with ``fetch``, which supplies each array when its turn comes,
    anything with a shape and a dtype. Wide dtypes go first, so that every tensor is aligned.
    """
    infos = {name: checked_info(name, tensor) for name, tensor in tensors.items()}
    order = sorted(infos, key=lambda name: -infos[name].dtype.itemsize)
    if metadata is not None and not _is_text(metadata):
        raise InputError(f"metadata: expected a mapping of strings to strings, found {metadata!r}.")
    header: dict[str, Any] = {_METADATA: dict(metadata)} if metadata else {}
    position = 0
    for name in order:
        info = infos[name]
        offsets = [position, position := position + info.nbytes]
        header[name] = {"dtype": _CODES[info.dtype], "shape": info.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise InputError(
            f"A safetensors header may take {MAX_HEADER_BYTES} bytes, and this one needs "
            f"{len(text)}. Put fewer tensors in a file."
        )

    def generate() -> Iterator[memoryview]:
        yield memoryview(len(text).to_bytes(8, "little") + text)
        for name in order:
            yield _data(name, infos[name], np.asarray(fetch(name) if fetch else tensors[name]))

    return generate()


def write(
    path: PathLike,
    tensors: Mapping[str, Any],
    metadata: Mapping[str, str] | None = None,
    fetch: Callable[[str], Any] | None = None,
) -> None:
    """Writes ``chunks`` to a new file, durably. A failure leaves no file."""
    pieces = chunks(tensors, metadata, fetch)
    if isinstance(path, BucketPath):
        path.write_chunks(pieces, sum(checked_info(*item).nbytes for item in tensors.items()))
        return
    try:
        with Path(path).open("xb") as file:
            try:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            except BaseException:
                Path(path).unlink()
                raise
    except OSError as error:
        raise StoreError(f"{path}: cannot write it: {error.strerror or error}.") from error


def checked_info(name: str, tensor: Any) -> TensorInfo:
    """The shape and dtype of a tensor that a file can hold under ``name``."""
    if not isinstance(name, str) or name == _METADATA:
        raise InputError(f"Expected a tensor's name, found {name!r}.")
    if tensor.dtype not in _CODES:
        raise InputError(f"{name}: safetensors has no type for {tensor.dtype}. Convert it first.")
    info = TensorInfo(tuple(map(int, tensor.shape)), np.dtype(tensor.dtype))
    if info.dtype == _PACKED and math.prod(info.shape) % 2:
        raise InputError(f"{name}: expected an even number of 4-bit elements, found {info}.")
    return info


def _data(name: str, info: TensorInfo, array: np.ndarray) -> memoryview:
    if (found := TensorInfo(array.shape, array.dtype)) != info:
        raise InputError(f"{name}: expected {info}, as the header says, found {found}.")
    data = host_words(array).reshape(-1).view(np.uint8)
    return (data[::2] | data[1::2] << 4 if info.dtype == _PACKED else data).data


def _described(name: str, entry: Any) -> TensorInfo:
    shape, code = entry["shape"], entry["dtype"]
    if code not in _DTYPES:
        raise ValueError(f"{name}: expected one of the dtypes {', '.join(_DTYPES)}, found {code!r}")
    if (
        not isinstance(shape, list)
        or len(shape) > 64
        or any(type(n) is not int or n < 0 for n in shape)
        or math.prod(n for n in shape if n) >= 2**60  # NumPy refuses these even when empty.
    ):
        raise ValueError(f"{name}: expected a shape, found {shape!r}")
    return checked_info(name, TensorInfo(tuple(shape), _DTYPES[code]))


def _is_text(mapping: Any) -> bool:
    return isinstance(mapping, Mapping) and all(
        isinstance(text, str) for item in mapping.items() for text in item
    )
