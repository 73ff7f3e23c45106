"""A server's start-up checkpoint, which settles the names, shapes and dtypes that it is sent."""

import functools
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import jax
import numpy as np
import xxhash

from jaxrefit.arrays.transfers import to_host
from jaxrefit.arrays.tree import Tree
from jaxrefit.core.dtypes import host_words
from jaxrefit.core.errors import MismatchError
from jaxrefit.core.patterns import Patterns, chosen, patterns_of
from jaxrefit.core.progress import progress
from jaxrefit.files.access import Location, read_json, resolve
from jaxrefit.hf import directory as hf_directory
from jaxrefit.hf.quantized import check_scale_format
from jaxrefit.hf.ties import leaves_for_files, served_ties, tie_error

_ADVICE = (
    "export= and dtype= can convert the weights, and frozen= names the checkpoint's tensors that "
    "they lack. For a quantized checkpoint, end export= with quantize_like(checkpoint)."
)
# What a model directory holds beside its weights: configs, tokenizers, templates and code.
_SIDE_FILES = (".jinja", ".json", ".model", ".py", ".tiktoken", ".txt")


class Model:
    """A Hugging Face directory.

    Attributes:
        tensors: The shape and dtype of each name in its files.
        frozen: The names that keep their values, and that the weights may lack.
    """

    def __init__(self, directory: str | os.PathLike[str], frozen: Patterns | None) -> None:
        self.directory = resolve(directory)
        with hf_directory.Reader(self.directory) as reader:
            self.tensors = reader.tensors
        config = self.directory / hf_directory.CONFIG
        self._config = read_json(config) if config.exists() else None
        patterns = [] if frozen is None else patterns_of(frozen, "frozen")
        self.frozen = set(chosen(patterns, self.tensors))
        self._same_bits = functools.cache(functools.partial(_same_in_files, self.directory))

    def side_files(self) -> list[Location]:
        """The files that a copy of the model needs beside its weights."""
        files = [
            x for x in self.directory.iterdir() if x.name.endswith(_SIDE_FILES) and x.is_file()
        ]
        return sorted((x for x in files if not x.name.endswith(".index.json")), key=str)

    def arrays(self, tree: Tree) -> Iterator[tuple[str, np.ndarray]]:
        """The values in ``tree`` of each tensor that is not frozen, a batch at a time."""
        given = {".".join(path) for paths in tree.paths for path in paths}
        ties = served_ties(self._config, given, self.tensors, self._same_bits)
        sources = leaves_for_files(
            tree.schema, self.tensors, ties, self.frozen, str(self.directory), _ADVICE
        )
        check_distinct(tree)
        names_of_leaf = defaultdict(list)
        for name, leaves in sources.items():
            for leaf in leaves:
                names_of_leaf[leaf].append(name)
        sent: dict[str, str | None] = {}
        for leaf, array in host_leaves(tree):
            for name in names_of_leaf[leaf]:
                checksum = checksum_of(array) if len(sources[name]) > 1 else None
                if name not in sent:
                    check_scale_format(self._config, name, array)
                    sent[name] = checksum
                    yield name, array
                elif sent[name] != checksum:
                    raise tie_error(name, ties, str(self.directory))


class ServerCopy:
    """The bytes that a server holds: its checkpoint's, with every version since applied.

    Attributes:
        elements: Each tensor as a 1-D array of integers of its elements' size, to write to.
    """

    def __init__(self, model: Model) -> None:
        self.tensors = model.tensors
        self.elements: dict[str, np.ndarray] = {}
        self.read(model.directory)

    def read(self, directory: Location) -> None:
        """Replaces every tensor by the one in a Hugging Face directory."""
        with hf_directory.Reader(directory) as reader:
            if reader.tensors != self.tensors:
                raise MismatchError(f"{directory} does not hold the checkpoint's tensors.")
            for name in progress(self.tensors, "reading the checkpoint"):
                self.elements[name] = integers_of(reader.read(name))

    def tensor(self, name: str) -> np.ndarray:
        shape, dtype = self.tensors[name]
        return self.elements[name].view(dtype).reshape(shape)

    def checksums(self) -> dict[str, str]:
        return {name: checksum_of(array) for name, array in self.elements.items()}

    def digest(self, checksums: dict[str, str]) -> str:
        """The digest of these tensors when they have ``checksums``."""
        rows = [
            [name, info.shape, info.dtype.name, checksums[name]]
            for name, info in sorted(self.tensors.items())
        ]
        return xxhash.xxh3_128_hexdigest(json.dumps(rows, separators=(",", ":")).encode())


def check_distinct(tree: Tree) -> None:
    """The key ``"a.b"`` and the keys ``a``, ``b`` are two paths, but one name in a file."""
    names = sorted(".".join(path) for paths in tree.paths for path in paths)
    for first, second in pairwise(names):
        if first == second:
            raise MismatchError(f"Two leaves would be named {first!r} in a file. Rename one.")


def host_leaves(tree: Tree) -> Iterator[tuple[int, np.ndarray]]:
    """Each leaf's index and its values in NumPy, which may share memory with the leaf."""
    for index, spec in enumerate(tree.specs):
        if not spec.nbytes:
            yield index, np.zeros(spec.shape, spec.dtype)
    for batch in progress(tree.batches, "exporting"):
        for index, leaf in zip(batch.indices, tree.fetch(batch), strict=True):
            dtype = batch.spec.dtype
            with np.errstate(over="ignore", invalid="ignore"):  # As on a device.
                served: Any = leaf if leaf.dtype == dtype else leaf.astype(dtype)
            yield index, to_host(served) if isinstance(served, jax.Array) else served


def integers_of(array: np.ndarray) -> np.ndarray:
    """One unsigned integer for each element, in row-major order, so that bits are compared."""
    return np.ascontiguousarray(array).reshape(-1).view(f"u{array.itemsize}")


def raw_bytes(array: np.ndarray) -> np.ndarray:
    """An array's bytes in row-major order, as a view where one is possible."""
    return host_words(array).reshape(-1).view(np.uint8)


def checksum_of(array: np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(raw_bytes(array).data)


def _same_in_files(directory: Location, first: str, second: str) -> bool:
    with hf_directory.Reader(directory) as files:
        is_alike = files.tensors[first] == files.tensors[second]
        return is_alike and checksum_of(files.view(first)) == checksum_of(files.view(second))
