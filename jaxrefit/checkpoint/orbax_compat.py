"""All that jaxrefit knows of Orbax's metadata files, which Orbax does not document.

It writes them, so that plain Orbax can read a checkpoint of jaxrefit's, and reads them, to load a
checkpoint of plain Orbax's. tests/checkpoint/test_orbax.py checks both against the installed Orbax.

Orbax's public ``metadata`` is not enough to read the arrays: it reports PRNG keys as plain uint32,
and does not say which TensorStore driver holds them, or whether a missing chunk means zeros.
"""

import contextlib
import json
import logging
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import jax
import msgspec

from jaxrefit.checkpoint import manifest, storage
from jaxrefit.checkpoint.manifest import Entry, Manifest, Reference, encode_value
from jaxrefit.checkpoint.state import Outline, key_of
from jaxrefit.checkpoint.storage import ArrayStore, ZarrArray
from jaxrefit.core.errors import CorruptError, InputError
from jaxrefit.files.access import read_json, read_limited, reporting
from jaxrefit.files.buckets import Location

logger = logging.getLogger(__name__)

FORMAT = "orbax"
ITEM = "state"  # Orbax calls each tree of a checkpoint an item. jaxrefit writes this one.
COMMIT_FILE = "commit_success.txt"
_STEP_FILE, _TREE_FILE = "_CHECKPOINT_METADATA", "_METADATA"
NAMES = (COMMIT_FILE, _STEP_FILE, "orbax.checkpoint", ITEM)  # What jaxrefit's checkpoints have.

_HANDLER = "orbax.checkpoint.experimental.v1._src.handlers.pytree_handler.PyTreeHandler"
_UNFINISHED = ".orbax-checkpoint-tmp"
_SEQUENCE_KEY, _DICT_KEY = 1, 2
_EMPTY_NODES: dict[str, Any] = {
    "None": lambda: None,
    "Dict": dict,
    "List": list,
    "Tuple": tuple,
    "NamedTuple": tuple,
}

T = TypeVar("T")


class _Step(msgspec.Struct):
    item_handlers: dict[str, Any] | str | None = None
    commit_timestamp_nsecs: int | None = None
    custom_metadata: Any = None


class _Key(msgspec.Struct):
    key: str | int
    key_type: int


class _Value(msgspec.Struct):
    value_type: str
    skip_deserialize: bool = False


class _Leaf(msgspec.Struct):
    key_metadata: list[_Key]
    value_metadata: _Value


class _Tree(msgspec.Struct):
    tree_metadata: dict[str, _Leaf]
    use_ocdbt: bool | None = None
    use_zarr3: bool = False
    store_array_data_equal_to_fill_value: bool = False


class _ArrayDetails(msgspec.Struct):
    param_name: str
    ext_metadata: dict[str, Any] | None = None


class _ProcessArrays(msgspec.Struct):
    array_metadatas: list[dict[str, _ArrayDetails]]


@dataclass(frozen=True)
class _StoredArray:
    """A leaf of the tree that ``_read_tree`` returns."""

    array: ZarrArray
    entry: Entry


def files_for(names: Iterable[str], index: bytes) -> dict[str, bytes]:
    """The files with which Orbax reads a flat dict of the Zarr arrays ``names``."""
    leaves = {repr((name,)): _Leaf([_Key(name, _DICT_KEY)], _Value("np.ndarray")) for name in names}
    now = time.time_ns()
    step = {
        "item_handlers": {ITEM: _HANDLER},
        "init_timestamp_nsecs": now,
        "commit_timestamp_nsecs": now,
        "custom_metadata": {"format": manifest.FORMAT},
    }
    return {
        f"{ITEM}/{storage.INDEX_FILE}": index,
        f"{ITEM}/{_TREE_FILE}": msgspec.json.encode(_Tree(leaves, True, True, True)),
        _STEP_FILE: json.dumps(step).encode(),
        "orbax.checkpoint": b"",
        COMMIT_FILE: b"Checkpoint commit was successful.",
    }


def is_finished(path: Location) -> bool:
    """Whether ``path`` has the files of a finished checkpoint of Orbax's, or of one item of one."""
    if _UNFINISHED in path.name or _UNFINISHED in path.parent.name:
        return False
    if (path / COMMIT_FILE).is_file():
        return True
    is_tree = (path / _TREE_FILE).is_file()
    parent = _step_of(path.parent) if is_tree else None
    if parent is not None:  # An item is finished when its step is.
        return is_finished(path.parent)
    step = _step_of(path)
    if step is not None:
        return step.commit_timestamp_nsecs is not None
    # Early releases kept no record, and on a disk they committed by a rename.
    return is_tree or (isinstance(path, Path) and (path / "default" / _TREE_FILE).is_file())


def is_from_jaxrefit(path: Location) -> bool:
    """Tells a checkpoint that has lost its ``jaxrefit.json`` from one that never had one."""
    step = _step_of(path)
    if step is None or step.item_handlers != {ITEM: _HANDLER}:
        return False
    if step.custom_metadata == {"format": manifest.FORMAT}:
        return True
    # Release 0.1.0 left no mark, but its temporary directory and its escaped keys give it away.
    with contextlib.suppress(CorruptError, FileNotFoundError):
        if re.search(rb"\.tmp-[0-9a-f]{12}/checkpoint$", read_limited(path / COMMIT_FILE, 2**16)):
            return True
        return any("%22" in name for name in _read(path / ITEM / _TREE_FILE, _Tree).tree_metadata)
    return False


def read_manifest(path: Location) -> tuple[Manifest, dict[str, ZarrArray]]:
    """The manifest that jaxrefit would have written for a plain Orbax checkpoint, less digests."""
    with reporting(path):
        if is_from_jaxrefit(path):
            raise CorruptError(
                f"{path} is damaged: it has no {manifest.FILE} in it. "
                "Copy the checkpoint again, or load an earlier one."
            )
        items = {"": _read_tree(path)} if (path / _TREE_FILE).is_file() else _read_items(path)
    # A single item is the state itself, but a target may also have it under its name.
    item = next(iter(items)) if len(items) == 1 else ""
    outline = Outline(items[item] if len(items) == 1 else items)
    keys = [key_of(leaf.path) for leaf in outline.leaves]
    entries, arrays, values = {}, {}, {}
    spellings: dict[str, str] = {}
    for key, leaf in zip(keys, outline.leaves, strict=True):
        if isinstance(leaf.value, _StoredArray):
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
    step = _step_of(path)
    if step is not None and isinstance(step.item_handlers, dict):
        handlers = {name: str(handler) for name, handler in step.item_handlers.items()}
    else:
        handlers = {entry.name: "" for entry in path.iterdir() if entry.is_dir()}
    items, unread = {}, []
    for name, handler in sorted(handlers.items()):
        if "/" in name or name == "..":
            raise CorruptError(
                f"{path / _STEP_FILE}: expected the name of an item, found {name!r}."
            )
        texts = [path / name / file for file in ("metadata", "data.json")]
        if name == "metrics":  # These are the manager's own, for choosing the best step.
            continue
        if (path / name / _TREE_FILE).is_file() or re.search("PyTree|Standard", handler):
            items[name] = _read_tree(path / name)
        elif "Json" in handler and any(file.is_file() for file in texts):
            items[name] = read_json(next(file for file in texts if file.is_file()))
        else:
            unread.append(name)
    if not items:
        raise InputError(
            f"{path}: expected an Orbax checkpoint with a pytree in it, found "
            f"{f'only the items {unread}' if unread else f'no {_TREE_FILE}'}. Read it with Orbax."
        )
    if unread:
        logger.warning("%s: the items %s are left out. Only Orbax can read them.", path, unread)
    return items


def _read_tree(directory: Location) -> Any:
    """An item's tree, with a ``_StoredArray`` for each array."""
    tree = _read(directory / _TREE_FILE, _Tree)
    use_ocdbt = tree.use_ocdbt
    store = ArrayStore(
        directory,
        use_ocdbt=(directory / storage.INDEX_FILE).is_file() if use_ocdbt is None else use_ocdbt,
        use_zarr3=tree.use_zarr3,
        is_sparse=not tree.store_array_data_equal_to_fill_value,
    )
    leaves = {
        ".".join(str(key.key) for key in leaf.key_metadata): leaf
        for leaf in tree.tree_metadata.values()
    }
    if len(leaves) < len(tree.tree_metadata):
        raise CorruptError(
            f"{directory}: two of its leaves have one dotted path, so Orbax stored only one."
        )
    values: dict[str, Any] = {}
    opening, strings = {}, None
    for name, leaf in leaves.items():
        kind = leaf.value_metadata.value_type
        if kind in _EMPTY_NODES:
            values[name] = _EMPTY_NODES[kind]()
        elif leaf.value_metadata.skip_deserialize:
            raise InputError(
                f"{directory}: {name} is kept in the msgpack file of an early Orbax. Restore the "
                "checkpoint with Orbax, and save it again."
            )
        elif kind == "string":
            strings = strings or read_json(directory / "_strings.json")
            if name not in strings:
                raise CorruptError(f"{directory / '_strings.json'}: expected {name}, found none.")
            values[name] = strings[name]
        else:
            with storage.reading(directory, name):
                opening[name] = store.open(name)
    prngs = _prng_names(directory)
    for name, future in opening.items():
        with storage.reading(directory, name):
            array, kind = future.result(), leaves[name].value_metadata.value_type
            if kind == "scalar":
                values[name] = array.read().result().item()
            else:
                entry = _entry(array, prngs.get(name), is_numpy=kind == "np.ndarray")
                values[name] = _StoredArray(ZarrArray(store, name), entry)
    return _nested([(leaf.key_metadata, values[name]) for name, leaf in leaves.items()])


def _entry(array: Any, prng: str | None, *, is_numpy: bool) -> Entry:
    shape, dtype = tuple(array.shape), array.dtype.numpy_dtype
    if prng is None:
        return Entry(shape, dtype.name, digest="", numpy=is_numpy)
    data = jax.ShapeDtypeStruct(shape, dtype)
    keys = jax.eval_shape(lambda data: jax.random.wrap_key_data(data, impl=prng), data)
    return Entry(keys.shape, str(keys.dtype), digest="", prng=prng, key_shape=shape[keys.ndim :])


def _prng_names(directory: Location) -> dict[str, str]:
    """The implementation of each array of PRNG keys, which Orbax stores as their data."""
    file = directory / "array_metadatas" / "process_0"
    rows = _read(file, _ProcessArrays).array_metadatas if file.is_file() else []
    return {
        details.param_name: details.ext_metadata["random_key_impl"]
        for row in rows
        for details in row.values()
        if details.ext_metadata and "random_key_impl" in details.ext_metadata
    }


def _nested(leaves: list[tuple[list[_Key], Any]]) -> Any:
    """The dicts and lists that have these values at these keys."""
    if len(leaves) == 1 and not leaves[0][0]:
        return leaves[0][1]
    children: dict[str, list[tuple[list[_Key], Any]]] = {}
    for keys, value in leaves:
        if not keys:
            raise CorruptError(f"Orbax's {_TREE_FILE} describes a leaf that also has children.")
        children.setdefault(str(keys[0].key), []).append((keys[1:], value))
    nodes = {name: _nested(below) for name, below in children.items()}
    positions = [str(position) for position in range(len(nodes))]
    if leaves and leaves[0][0][0].key_type == _SEQUENCE_KEY and nodes.keys() == set(positions):
        return [nodes[position] for position in positions]
    return nodes


def _step_of(path: Location) -> _Step | None:
    with contextlib.suppress(CorruptError):  # The other files still tell what is there.
        if (path / _STEP_FILE).is_file():
            return _read(path / _STEP_FILE, _Step)
    return None


def _read(file: Location, record: type[T]) -> T:
    try:
        return msgspec.convert(read_json(file), record)
    except msgspec.ValidationError as error:
        raise CorruptError(
            f"{file} is damaged, or from a release of Orbax that jaxrefit does not know: {error}."
        ) from None
