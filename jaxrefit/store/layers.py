"""How the changes of a version are spread over a model's layers, scanned ones included."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxrefit.core import dtypes
from jaxrefit.core.errors import InputError
from jaxrefit.core.paths import Path, format_path
from jaxrefit.core.schema import LeafInfo
from jaxrefit.store.records import Manifest
from jaxrefit.store.survey import History
from jaxrefit.wire import fast
from jaxrefit.wire.codecs import words_by_leaf
from jaxrefit.wire.tiles import Tile

_STACK_NAME = re.compile(r"(.*_)?(layers|blocks)|h", re.IGNORECASE)


class Changed(NamedTuple):
    """The changed elements of a leaf, or of one layer of a scanned leaf, and all its elements."""

    path: Path
    changed: int
    total: int
    is_estimate: bool = False


@dataclass(frozen=True)
class LayerRow:
    """A row ``is_estimate`` if a ``compact`` tile spans it and other layers of a scanned leaf."""

    name: str
    changed: int
    total: int
    density: float
    is_estimate: bool


class _Stack(NamedTuple):
    """How a leaf holds layers: along ``axis``, under the first ``depth`` keys of its path."""

    depth: int
    axis: int


def leaf_changes(history: History, manifest: Manifest, scan_axis: int | None) -> list[Changed]:
    """The changes to each leaf, or to each layer of a scanned one. One sent whole counts in full.

    Args:
        scan_axis: The axis along which layers are stacked. None finds it from the shapes.
    """
    leaves = manifest.schema.leaves
    stacks = _find_stacks(leaves, scan_axis)
    lengths = [leaf.shape[stacks[n].axis] if n in stacks else 1 for n, leaf in enumerate(leaves)]
    words = [np.zeros(length, np.int64) for length in lengths]
    are_estimates = [np.zeros(length, bool) for length in lengths]
    if not manifest.is_whole:
        with history.download(manifest) as download:
            for tile in download.read(manifest.parts):
                _count(tile, leaves[tile.region.leaves[0]].dtype, stacks, words, are_estimates)

    rows = []
    for n, leaf in enumerate(leaves):
        keys = _keys(leaf.paths[0])
        total = math.prod(leaf.shape) // lengths[n]
        for layer, count in enumerate(words[n].tolist()):
            changed = total if manifest.is_whole else count // dtypes.words_per_element(leaf.dtype)
            path = keys
            if n in stacks:
                path = (*keys[: stacks[n].depth], str(layer), *keys[stacks[n].depth :])
            rows.append(Changed(path, changed, total, bool(are_estimates[n][layer])))
    return rows


def layer_rows(leaves: Iterable[Changed], *, by_leaf: bool) -> list[LayerRow]:
    """Adds up the leaves of each layer: up to a path's first number, or else the leaf's parent."""
    layers: dict[Path, list[Changed]] = defaultdict(list)
    for leaf in leaves:
        keys = _keys(leaf.path)
        if not by_leaf:
            numbered = (n + 1 for n, key in enumerate(keys) if _is_numbered(key))
            keys = keys[: next(numbered, max(len(keys) - 1, 1))]
        layers[keys].append(leaf)
    rows = []
    for keys in sorted(layers, key=_in_counting_order):
        changed = sum(leaf.changed for leaf in layers[keys])
        total = sum(leaf.total for leaf in layers[keys])
        is_estimate = any(leaf.is_estimate for leaf in layers[keys])
        density = changed / max(total, 1)
        rows.append(LayerRow(format_path(keys), changed, total, density, is_estimate))
    return rows


def _find_stacks(leaves: Sequence[LeafInfo], scan_axis: int | None) -> dict[int, _Stack]:
    """The leaves under a key such as ``layers`` that no number follows, by their own numbers."""
    groups: dict[Path, list[int]] = defaultdict(list)
    for n, leaf in enumerate(leaves):
        keys = _keys(leaf.paths[0])
        depth = next((at for at, key in enumerate(keys, 1) if _STACK_NAME.fullmatch(key)), 0)
        if depth and not any(map(_is_numbered, keys[: depth + 1])):
            groups[keys[:depth]].append(n)

    stacks: dict[int, _Stack] = {}
    for prefix, members in groups.items():
        shapes = [leaves[n].shape for n in members]
        # MaxText stacks its layers on the second axis, and most others on the first.
        for axis in (0, 1) if scan_axis is None else (scan_axis,):
            lengths = {shape[axis] if axis < len(shape) else 0 for shape in shapes}
            if len(lengths) == 1 and lengths != {0}:
                stacks |= dict.fromkeys(members, _Stack(len(prefix), axis))
                break
    if scan_axis is not None and not stacks:
        raise InputError(
            f"--scan-axis: expected leaves under a key such as 'layers' with one length on axis "
            f"{scan_axis}, found none. Name another axis, or leave the option out."
        )
    return stacks


def _count(
    tile: Tile,
    dtype: np.dtype,
    stacks: dict[int, _Stack],
    words: list[np.ndarray],
    are_estimates: list[np.ndarray],
) -> None:
    """Adds the words that a tile writes in each layer of its leaves."""
    region = tile.region
    counts = words_by_leaf(tile, dtype).tolist()
    positions = None
    if tile.codec == "fast" and not stacks.keys().isdisjoint(region.leaves):
        positions = fast.decode([tile], dtypes.word_dtype(dtype)).positions
    ends = np.cumsum(counts)
    for leaf, count, end in zip(region.leaves, counts, ends, strict=True):
        if leaf not in stacks:
            words[leaf] += count
            continue
        axis = stacks[leaf].axis
        length = region.shape[axis]
        # The last axis counts words, of which an element may have several.
        width = dtypes.words_per_element(dtype) if axis == len(region.shape) - 1 else 1
        layers = (region.start[axis] + np.arange(length)) // width
        if positions is None:  # A compact tile's positions are known only beside its base.
            shares = np.diff(np.arange(length + 1) * count // length)
            are_estimates[leaf][layers] |= not tile.is_whole and layers[0] != layers[-1]
        else:
            stride = math.prod(region.shape[axis + 1 :])
            shares = np.bincount(positions[end - count : end] // stride % length, minlength=length)
        np.add.at(words[leaf], layers, shares)


def _keys(path: Path) -> Path:
    return tuple(".".join(path).split("."))


def _is_numbered(key: str) -> bool:
    return key.rpartition("_")[2].isdecimal()


def _in_counting_order(keys: Path) -> list[tuple[str, int, str]]:
    stems = [key.rstrip("0123456789") for key in keys]
    return [(stem, len(key), key) for stem, key in zip(stems, keys, strict=True)]
