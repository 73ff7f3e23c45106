"""The files from which each kind of server takes a version: vLLM's patches and slime's deltas.

To add a server, write a ``FeedFormat`` and put it in ``FORMATS``.
"""

import errno
import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Protocol

import msgspec
import numpy as np
import zstandard

from jaxrefit.core.errors import CorruptError
from jaxrefit.export.formats.model import ServerCopy, checksum_of, integers_of, raw_bytes
from jaxrefit.files import safetensors_io
from jaxrefit.files.access import flush, read_json, write_durably
from jaxrefit.files.safetensors_io import TensorInfo
from jaxrefit.hf import directory as hf_directory
from jaxrefit.wire.zstd import decompress

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]

_INT32_ELEMENTS = 2**31


class Change(NamedTuple):
    """One tensor that changed: how many of its elements did, and what a format stores for them."""

    name: str
    info: TensorInfo
    checksum: str
    changed: int
    arrays: tuple[np.ndarray, ...]


class FeedFormat(Protocol):
    """How one kind of server wants its versions.

    Attributes:
        pattern: Matches the name of a version, and captures its number.
        has_base_version: Whether the server's checkpoint may have a number other than 0.
        has_full_versions: Whether a version may be a whole Hugging Face directory.
    """

    pattern: re.Pattern[str]
    has_base_version: bool
    has_full_versions: bool

    def name(self, version: int) -> str:
        """The name of a version's file or directory."""

    def encode(self, old: np.ndarray, new: np.ndarray) -> tuple[int, tuple[np.ndarray, ...]]:
        """``Change.changed`` and ``Change.arrays``, from a tensor's elements as integers."""

    def write(self, path: Path, version: int, changes: Sequence[Change]) -> None:
        """Writes a version durably, under a path that no server reads."""

    def commit(self, staged: Path, path: Path) -> None:
        """Gives a version its name in one step, or raises ``FileExistsError``."""

    def is_full(self, path: Path) -> bool:
        """Whether the server would take a version for a whole checkpoint."""

    def apply(self, path: Path, version: int, server: ServerCopy) -> None:
        """Does what the server does with a version. After an error, the copy is of no use."""


class _PatchEntry(msgspec.Struct):
    name: str
    shape: tuple[Count, ...]
    group: Count
    count: Count


class VllmPatches:
    """vLLM's ``sparse_disk/1``: one file, with the indices and the values that changed."""

    pattern = re.compile(r"patch-([0-9]{12,})\.safetensors")
    has_base_version, has_full_versions = True, False
    _LABEL = "sparse_disk/1"

    def name(self, version: int) -> str:
        return f"patch-{version:012d}.safetensors"

    def encode(self, old: np.ndarray, new: np.ndarray) -> tuple[int, tuple[np.ndarray, ...]]:
        indices = np.flatnonzero(old != new)
        index_dtype = np.int64 if new.size > _INT32_ELEMENTS else np.int32
        return indices.size, (indices.astype(index_dtype), new[indices])

    def write(self, path: Path, version: int, changes: Sequence[Change]) -> None:
        by_dtype = defaultdict(list)
        for change in changes:
            by_dtype[change.info.dtype].append(change)
        entries: list[_PatchEntry] = []
        tensors: dict[str, np.ndarray] = {}
        for group, (dtype, members) in enumerate(by_dtype.items()):
            entries += [_PatchEntry(x.name, x.info.shape, group, x.changed) for x in members]
            # If one tensor's indices are int64, joining makes the whole group's so.
            indices, values = map(np.concatenate, zip(*(x.arrays for x in members), strict=True))
            tensors |= {f"{group}.indices": indices, f"{group}.values": values.view(dtype)}
        patches = json.dumps(msgspec.to_builtins(entries))
        safetensors_io.write(path, tensors, {"format": self._LABEL, "patches": patches})

    def commit(self, staged: Path, path: Path) -> None:
        os.link(staged, path)  # A rename would replace another writer's file.

    def is_full(self, path: Path) -> bool:
        return False

    def apply(self, path: Path, version: int, server: ServerCopy) -> None:
        with safetensors_io.Reader(path) as file:
            entries = self._entries(file)
            ends: dict[int, int] = defaultdict(int)
            for entry in entries:
                run = slice(ends[entry.group], ends[entry.group] + entry.count)
                ends[entry.group] = run.stop
                indices = file.view(f"{entry.group}.indices")[run]
                values = file.view(f"{entry.group}.values")[run]
                if server.tensors.get(entry.name) != (entry.shape, values.dtype):
                    raise CorruptError(f"{path}: {entry.name!r:.200} is not as in the checkpoint.")
                if not _are_rising(indices, server.elements[entry.name].size):
                    raise CorruptError(f"{path}: {entry.name} has indices out of order or range.")
                server.elements[entry.name][indices] = integers_of(values)

    def _entries(self, file: safetensors_io.Reader) -> list[_PatchEntry]:
        if file.metadata.get("format") != self._LABEL:
            raise CorruptError(f"{file.path} is not in the format {self._LABEL}.")
        try:
            entries = msgspec.json.decode(file.metadata.get("patches", ""), type=list[_PatchEntry])
        except (ValueError, RecursionError) as error:
            raise CorruptError(f"{file.path} has a malformed list of patches: {error}.") from None
        sizes: dict[int, int] = defaultdict(int)
        for entry in entries:
            sizes[entry.group] += entry.count
        shapes = {f"{g}.{kind}": (n,) for g, n in sizes.items() for kind in ("indices", "values")}
        if shapes != {name: info.shape for name, info in file.tensors.items()}:
            raise CorruptError(f"{file.path}: its counts do not add up to its tensors.")
        if len({entry.name for entry in entries}) < len(entries):
            raise CorruptError(f"{file.path} patches a tensor twice.")
        return entries


def _are_rising(indices: np.ndarray, size: int) -> bool:
    if indices.dtype not in (np.int32, np.int64):
        return False
    return not indices.size or bool(
        indices[0] >= 0 and int(indices[-1]) < size and (indices[1:] > indices[:-1]).all()
    )


class SlimeDeltas:
    """slime's disk delta: a directory, with the compressed XOR of each tensor that changed."""

    pattern = re.compile(r"weight_v([0-9]{6,})")
    has_base_version, has_full_versions = False, True
    _FILE = "model-00000-of-00001.safetensors"

    def name(self, version: int) -> str:
        return f"weight_v{version:06d}"

    def encode(self, old: np.ndarray, new: np.ndarray) -> tuple[int, tuple[np.ndarray, ...]]:
        flipped = old ^ new
        frame = zstandard.ZstdCompressor(level=1).compress(raw_bytes(flipped).data)
        # The frame is copied, since its buffer may keep the size that the worst case would need.
        return int(np.count_nonzero(flipped)), (np.frombuffer(frame, np.uint8).copy(),)

    def write(self, path: Path, version: int, changes: Sequence[Change]) -> None:
        path.mkdir()
        frames = {change.name: change.arrays[0] for change in changes}
        if frames:
            checksums = {change.name: change.checksum for change in changes}
            safetensors_io.write(path / self._FILE, frames, checksums)
        index = json.dumps(self._index(version, list(frames)), indent=2)
        write_durably(path / hf_directory.INDEX, f"{index}\n".encode())
        flush(path)

    def commit(self, staged: Path, path: Path) -> None:
        try:
            staged.rename(path)
        except OSError as error:
            if error.errno == errno.ENOTEMPTY:
                raise FileExistsError(error.errno, error.strerror, str(path)) from None
            raise

    def is_full(self, path: Path) -> bool:
        index = path / hf_directory.INDEX
        metadata = read_json(index).get("metadata") if index.exists() else None
        return not (isinstance(metadata, dict) and "delta_encoding" in metadata)

    def apply(self, path: Path, version: int, server: ServerCopy) -> None:
        names: list[str] = []
        for shard in sorted(path.glob("*.safetensors")):
            with safetensors_io.Reader(shard) as file:
                for name in file.tensors:
                    where = f"{shard}: {name:.200}"
                    if name not in server.tensors:
                        raise CorruptError(f"{where} is not in the checkpoint.")
                    held = raw_bytes(server.elements[name])
                    flipped = decompress(raw_bytes(file.view(name)).data, [held.size], where)
                    held ^= np.frombuffer(flipped, np.uint8)
                    if checksum_of(held) != file.metadata.get(name):
                        raise CorruptError(f"{where} does not match its checksum once applied.")
                names += file.tensors
        if read_json(path / hf_directory.INDEX) != self._index(version, names):
            raise CorruptError(
                f"{path}: its index does not describe its files as version {version}."
            )

    def _index(self, version: int, names: list[str]) -> dict[str, Any]:
        metadata = {
            "version": f"{version:06d}",
            "base_version": f"{version - 1:06d}",
            "delta_encoding": "xor",
            "compression_format": "zstd",
            "checksum_format": "xxh3-128",
        }
        return {"metadata": metadata, "weight_map": dict.fromkeys(names, self._FILE)}


FORMATS: dict[str, FeedFormat] = {"vllm": VllmPatches(), "slime": SlimeDeltas()}
