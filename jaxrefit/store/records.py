"""The records of a store, and the keys that they live under. docs/format.md defines them."""

import functools
import json
import math
import os
import re
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, Self

import msgspec

from jaxrefit.core.errors import CorruptError, InputError
from jaxrefit.core.group import Codec
from jaxrefit.core.schema import Schema
from jaxrefit.wire import container
from jaxrefit.wire.index import Count, parsing, schema_from_json, schema_to_json

HINT_KEY = "mark.safetensors"
MAX_METADATA_BYTES = 2**16

_PART_NAME = re.compile(r"[0-9a-z][0-9a-z-]{0,242}\.safetensors")
_LAST_VERSION = 10**12 - 2  # Keys have twelve digits.


def numbered_key(folder: str, number: int) -> str:
    return f"{folder}/{number:012d}.safetensors"


class Part(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """An object of tiles. Its *head*, the header and the index, can be read and checked alone."""

    name: str
    size: Count
    checksum: str
    head_size: Count
    head_checksum: str

    def __post_init__(self) -> None:
        if not _PART_NAME.fullmatch(self.name):
            raise ValueError(f"a part has the name {self.name!a:.80}")
        if not 0 < self.head_size < min(self.size, 2 * container.MAX_INDEX_BYTES):
            raise ValueError(f"a part of {self.size} bytes has a head of {self.head_size}")

    @property
    def key(self) -> str:
        return f"parts/{self.name}"


Parts = tuple[Part, ...]


class Manifest(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """One version. Its parts hold a delta from the digest ``base``, or whole weights.

    Attributes:
        epoch: The number that its publisher claimed.
        attempt: Random, so that a publisher can tell its own write from any other.
        parent: The checksum of the previous version's manifest.
        lora_scales: The scales of the trainer's adapters. It is stored only if there are any.
        non_finite: The elements that are NaN or infinite, or None if its publisher did not count.
    """

    version: Count
    epoch: Count
    attempt: str
    parent: str | None
    base: str | None
    digest: str
    changed: Count
    metadata: dict[str, Any]
    schema: Schema = msgspec.field(name="leaves")
    parts: Parts
    lora_scales: dict[str, float] = {}
    non_finite: Count | None = None

    def __post_init__(self) -> None:
        _check_distinct(self.parts)

    @classmethod
    def from_bytes(cls, file: bytes, name: str) -> Self:
        index = container.read("version", file, name).index
        with parsing(name):
            index["leaves"] = _shared_schema(index["leaves"])
            manifest = msgspec.convert(index, cls)
            check_metadata(manifest.metadata)
        manifest.__dict__["file"] = file
        return manifest

    @functools.cached_property
    def file(self) -> bytes:
        """Its bytes in the store."""
        stored = self.__struct_encode_fields__
        index = dict(zip(stored, msgspec.structs.astuple(self), strict=True))
        index |= {"leaves": schema_to_json(self.schema), "parts": msgspec.to_builtins(self.parts)}
        if not self.lora_scales:
            del index["lora_scales"]
        if self.non_finite is None:
            del index["non_finite"]
        return container.write("version", index)

    @property
    def checksum(self) -> str:
        """Identifies the version among those of all runs, which its number does not."""
        return container.checksum(self.file)

    @property
    def is_whole(self) -> bool:
        return self.base is None

    def follows(self, parent: "Manifest") -> bool:
        """Whether this version was published directly after ``parent``, in the same run."""
        if (self.version, self.parent) != (parent.version + 1, parent.checksum):
            return False
        return self.is_whole or (self.base, self.schema) == (parent.digest, parent.schema)


class Anchor(msgspec.Struct, frozen=True, omit_defaults=True):
    """Whole weights for the version whose manifest has the checksum ``manifest``.

    Attributes:
        is_periodic: Whether ``anchor_every`` alone asked for it. Only those are thinned out.
    """

    manifest: str
    parts: Parts
    is_periodic: bool = msgspec.field(default=False, name="periodic")

    def __post_init__(self) -> None:
        _check_distinct(self.parts)

    @classmethod
    def from_bytes(cls, file: bytes, name: str) -> Self:
        with parsing(name):
            return msgspec.convert(container.read("anchor", file, name).index, cls)

    @property
    def file(self) -> bytes:
        return container.write("anchor", msgspec.to_builtins(self))


class HeadHint(msgspec.Struct, frozen=True):
    """Where the versions began and ended when it was written. It is stored as the *mark*."""

    version: Count
    oldest: Count

    def __post_init__(self) -> None:
        if not self.oldest <= self.version <= _LAST_VERSION:
            raise ValueError("its versions are out of order, or too large")

    @classmethod
    def from_bytes(cls, file: bytes, name: str) -> Self:
        with parsing(name):
            return msgspec.convert(container.read("mark", file, name).index, cls)

    @property
    def file(self) -> bytes:
        return container.write("mark", msgspec.to_builtins(self))


def total_size(parts: Iterable[Part]) -> int:
    return sum(part.size for part in parts)


def check_allocatable(schema: Schema, nbytes: int | None = None) -> None:
    """For a reader with no model of its own to compare a schema with, before it allocates.

    ``nbytes`` is how much of the weights it will hold, which is by default all of them.
    """
    paths = [path for leaf in schema.leaves for path in leaf.paths]
    # NumPy and XLA multiply the other lengths even if one is 0.
    is_absurd = any(math.prod(filter(None, leaf.shape)) >= 2**56 for leaf in schema.leaves)
    if is_absurd or len(set(paths)) < len(paths):
        raise CorruptError(
            "A manifest has a path twice, or a shape that no publisher takes. "
            "It was not written by jaxrefit."
        )
    nbytes = schema.nbytes if nbytes is None else nbytes
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if nbytes > memory:
        raise InputError(
            f"The weights take {nbytes:,} bytes, and this machine has {memory:,} of memory. "
            "Use a larger one."
        )


def check_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns ``metadata`` as plain JSON values, and refuses what JSON would alter."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            for key in value:
                if not isinstance(key, str):
                    raise TypeError(f"the key {key!r} is not a string")
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return value.item() if getattr(value, "shape", None) == () else value

    try:
        if not isinstance(metadata, Mapping | None):
            raise TypeError(f"it is a {type(metadata).__name__}")
        text = json.dumps(plain(metadata or {}), allow_nan=False)
    except (RecursionError, TypeError, ValueError) as error:
        raise InputError(f"metadata: expected a mapping that JSON can hold, but {error}.") from None
    if len(text) > MAX_METADATA_BYTES:
        raise InputError(
            f"metadata: expected at most {MAX_METADATA_BYTES} bytes of JSON, found {len(text)}. "
            "Store the rest elsewhere."
        )
    return json.loads(text)


# How a manifest, or None, travels between the processes of a group.
MANIFEST_CODEC: Codec[Any] = (
    lambda manifest: manifest and manifest.file.hex(),
    lambda text: text and Manifest.from_bytes(bytes.fromhex(text), "The leader's manifest"),
)


def _check_distinct(parts: Parts) -> None:
    if len({part.name for part in parts}) < len(parts):
        raise ValueError("a part is named twice")


_recent_schemas: deque[tuple[Any, Schema]] = deque(maxlen=2)


def _shared_schema(rows: Any) -> Schema:
    """Every manifest of a run lists the same leaves, so they are checked and held only once."""
    for known_rows, schema in _recent_schemas.copy():
        if rows == known_rows:
            return schema
    schema = schema_from_json(rows)
    _recent_schemas.append((rows, schema))
    return schema
