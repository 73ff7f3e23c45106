"""The layout of Orbax's directories, and plain Orbax checkpoints as jaxrefit's manifests.

Orbax's own functions for these questions would reach a bucket through another client, and cannot
reach S3. tests/checkpoint/test_orbax.py checks this module against the installed Orbax.
"""

import contextlib
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from jaxrefit.checkpoint import manifest, storage
from jaxrefit.checkpoint.manifest import Entry, Manifest, Reference, encode_value
from jaxrefit.checkpoint.state import Outline, key_of
from jaxrefit.checkpoint.storage import ZarrArray
from jaxrefit.core.errors import CorruptError, InputError
from jaxrefit.files.access import MAX_JSON_BYTES, read_json, read_limited, reporting
from jaxrefit.files.buckets import Location

logger = logging.getLogger(__name__)

FORMAT = "orbax"
ITEM = "state"  # Orbax calls each tree of a checkpoint an item. jaxrefit writes this one.
COMMIT_FILE = "commit_success.txt"
STEP_FILE = "_CHECKPOINT_METADATA"
TREE_FILE = "_METADATA"
# What a checkpoint of jaxrefit's has for Orbax's sake, with those that mark it finished at the end.
METADATA_FILES = (f"{ITEM}/{TREE_FILE}", STEP_FILE, f"{ITEM}/{COMMIT_FILE}", COMMIT_FILE)
FILES = (f"{ITEM}/{storage.INDEX_FILE}", *METADATA_FILES, "orbax.checkpoint")

_UNFINISHED = ".orbax-checkpoint-tmp"

T = TypeVar("T")


class _Step(msgspec.Struct):
    item_handlers: dict[str, Any] | str | None = None
    commit_timestamp_nsecs: int | None = None
    custom_metadata: Any = None


class _ArrayDetails(msgspec.Struct):
    param_name: str
    ext_metadata: dict[str, Any] | None = None


class _ProcessArrays(msgspec.Struct):
    array_metadatas: list[dict[str, _ArrayDetails]]


@dataclass(frozen=True)
class StoredArray:
    """A leaf of the tree of a plain Orbax checkpoint."""

    array: ZarrArray
    entry: Entry


def is_finished(path: Location) -> bool:
    """Whether ``path`` has the files of a finished checkpoint of Orbax's, or of one item of one."""
    if _UNFINISHED in path.name or _UNFINISHED in path.parent.name:
        return False
    if (path / COMMIT_FILE).is_file():
        return True
    is_tree = (path / TREE_FILE).is_file()
    parent = _step_of(path.parent) if is_tree else None
    if parent is not None:  # An item is finished when its step is.
        return is_finished(path.parent)
    step = _step_of(path)
    if step is not None:
        return step.commit_timestamp_nsecs is not None
    # Early releases kept no record, and on a disk they committed by a rename.
    return is_tree or (isinstance(path, Path) and (path / "default" / TREE_FILE).is_file())


def is_from_jaxrefit(path: Location) -> bool:
    """Tells a checkpoint that has lost its ``jaxrefit.json`` from one that never had one."""
    step = _step_of(path)
    if step is None or not isinstance(step.item_handlers, dict) or [*step.item_handlers] != [ITEM]:
        return False
    if step.custom_metadata == {"format": manifest.FORMAT}:
        return True
    # Without that mark, the name of its temporary directory or its escaped keys give it away.
    with contextlib.suppress(CorruptError, FileNotFoundError):
        if re.search(rb"\.tmp-[0-9a-f]{12}/checkpoint$", read_limited(path / COMMIT_FILE, 2**16)):
            return True
        return b"%22" in read_limited(path / ITEM / TREE_FILE, MAX_JSON_BYTES)
    return False


def read_manifest(path: Location) -> tuple[Manifest, dict[str, ZarrArray]]:
    """The manifest that jaxrefit would have written for a plain Orbax checkpoint, less digests."""
    with reporting(path):
        if is_from_jaxrefit(path):
            raise CorruptError(
                f"{path} is damaged: it has no {manifest.FILE} in it. "
                "Copy the checkpoint again, or load an earlier one."
            )
        items = _read_items(path)
    # A single item is the state itself, but a target may also have it under its name.
    item = next(iter(items)) if len(items) == 1 else ""
    outline = Outline(items[item] if len(items) == 1 else items)
    keys = [key_of(leaf.path) for leaf in outline.leaves]
    entries, arrays, values = {}, {}, {}
    spellings: dict[str, str] = {}
    for key, leaf in zip(keys, outline.leaves, strict=True):
        if isinstance(leaf.value, StoredArray):
            entries[key], arrays[key] = leaf.value.entry, leaf.value.array
        else:
            values[key] = encode_value(leaf.value, key)
        for spelling in _spellings(leaf.path, item):
            spellings.setdefault(key_of(spelling), key)
    aliases = {alias: spellings[alias] for alias in spellings.keys() - set(keys)}
    tree = encode_value(outline.map(lambda index: Reference(keys[index])), "The state")
    return Manifest(tree, entries, values, {}, aliases), arrays


def _spellings(path: tuple[str, ...], item: str) -> Iterator[tuple[str, ...]]:
    """The paths that a leaf may have in a target.

    Orbax gives what an NNX variable or a Linen box holds the key ``value``, and jaxrefit gives it
    none. That key is the last, or for a quantized weight the last but one.
    """
    places = [n for n in (len(path) - 1, len(path) - 2) if n >= 0 and path[n] == "value"]
    for spelling in [path, *(path[:n] + path[n + 1 :] for n in places[:1])]:
        yield spelling
        if item:
            yield (item, *spelling)


def _read_items(path: Location) -> dict[str, Any]:
    """The trees by the names of their items. An item's own directory gives the name ``""``."""
    from jaxrefit.checkpoint.orbax_items import read_tree

    if (path / TREE_FILE).is_file():
        return {"": read_tree(path)}
    step = _step_of(path)
    if step is not None and isinstance(step.item_handlers, dict):
        handlers = {name: str(handler) for name, handler in step.item_handlers.items()}
    else:
        handlers = {entry.name: "" for entry in path.iterdir() if entry.is_dir()}
    items, unread = {}, []
    for name, handler in sorted(handlers.items()):
        if "/" in name or name == "..":
            raise CorruptError(f"{path / STEP_FILE}: expected the name of an item, found {name!r}.")
        texts = [path / name / file for file in ("metadata", "data.json")]
        if name == "metrics":  # These are the manager's own, for choosing the best step.
            continue
        if (path / name / TREE_FILE).is_file() or re.search("PyTree|Standard", handler):
            items[name] = read_tree(path / name)
        elif "Json" in handler and any(file.is_file() for file in texts):
            items[name] = read_json(next(file for file in texts if file.is_file()))
        else:
            unread.append(name)
    if not items:
        raise InputError(
            f"{path}: expected an Orbax checkpoint with a pytree in it, found "
            f"{f'only the items {unread}' if unread else f'no {TREE_FILE}'}. Read it with Orbax."
        )
    if unread:
        logger.warning("%s: the items %s are left out. Only Orbax can read them.", path, unread)
    return items


def prng_names(directory: Location) -> dict[str, str]:
    """The implementation of each array of PRNG keys, which Orbax stores as their data."""
    file = directory / "array_metadatas" / "process_0"
    rows = _read(file, _ProcessArrays).array_metadatas if file.is_file() else []
    return {
        details.param_name: details.ext_metadata["random_key_impl"]
        for row in rows
        for details in row.values()
        if details.ext_metadata and "random_key_impl" in details.ext_metadata
    }


def _step_of(path: Location) -> _Step | None:
    with contextlib.suppress(CorruptError):  # The other files still tell what is there.
        if (path / STEP_FILE).is_file():
            return _read(path / STEP_FILE, _Step)
    return None


def _read(file: Location, record: type[T]) -> T:
    try:
        return msgspec.convert(read_json(file), record)
    except msgspec.ValidationError as error:
        raise CorruptError(
            f"{file} is damaged, or from a release of Orbax that jaxrefit does not know: {error}."
        ) from None
