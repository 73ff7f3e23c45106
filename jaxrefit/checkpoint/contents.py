"""Lists and verifies a checkpoint without loading it."""

import os
import reprlib
from dataclasses import dataclass

from jaxrefit.checkpoint import directory, manifest, reading, values
from jaxrefit.core.progress import progress
from jaxrefit.core.tables import Table, Tabular


@dataclass(frozen=True)
class StoredArray:
    """``nbytes`` is the size before compression, and ``aliases`` are a tied leaf's other keys."""

    key: str
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    digest: str
    aliases: tuple[str, ...]


@dataclass(frozen=True)
class Contents(Tabular):
    """What a checkpoint holds. JSON can hold ``dataclasses.asdict`` of it.

    Attributes:
        path: The directory that was read.
        format: ``jaxrefit.checkpoint/1``.
        arrays: For each, its ``key``, ``shape``, ``dtype``, ``nbytes`` and ``digest``, and as
            ``aliases`` the other keys of a tied leaf.
        values: The ``repr`` of each plain value, shortened if it is long.
        objects: For each ``ShardedObject``, the number of processes that saved it.
        nbytes: The size of all the arrays, before compression.
    """

    path: str
    format: str
    arrays: tuple[StoredArray, ...]
    values: dict[str, str]
    objects: dict[str, int]
    nbytes: int

    def _table(self) -> Table:
        rows = [
            (" = ".join((a.key, *a.aliases)), f"{a.dtype}{list(a.shape)}", f"{a.nbytes:,}")
            for a in self.arrays
        ]
        rows += [(key, text, "") for key, text in self.values.items()]
        rows += [(key, f"ShardedObject x {count}", "") for key, count in self.objects.items()]
        arrays = "1 array" if len(self.arrays) == 1 else f"{len(self.arrays):,} arrays"
        total = ("total", arrays, f"{self.nbytes:,}")
        return Table([*rows, total], ("key", "holds", "bytes"))


def list_checkpoint(path: str | os.PathLike[str]) -> Contents:
    """The contents of a checkpoint, from its manifest alone. It reads no array."""
    source = directory.locate(path)
    found = manifest.read(source)
    aliases: dict[str, tuple[str, ...]] = {}
    for alias, key in found.aliases.items():
        aliases[key] = (*aliases.get(key, ()), alias)
    arrays = tuple(
        StoredArray(key, e.shape, e.dtype, e.nbytes, e.digest, aliases.get(key, ()))
        for key, e in found.arrays.items()
    )
    return Contents(
        path=str(source),
        format=manifest.FORMAT,
        arrays=arrays,
        values={key: _shown(values.decode(value)) for key, value in found.values.items()},
        objects={key: len(each) for key, each in found.objects.items()},
        nbytes=sum(array.nbytes for array in arrays),
    )


def verify_checkpoint(path: str | os.PathLike[str]) -> Contents:
    """Checks every array against its digest, on the host and a batch at a time, and lists them."""
    source = directory.locate(path)
    entries = manifest.read(source).arrays
    for _ in zip(progress(entries, "verifying"), reading.verified(source, entries), strict=True):
        pass
    return list_checkpoint(path)


def _shown(value: object) -> str:
    if type(value) is int and value.bit_length() > 4096:  # Python refuses to print some of these.
        return f"an int of {value.bit_length()} bits"
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 80
    return shortener.repr(value)
