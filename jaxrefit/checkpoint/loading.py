"""Loads a checkpoint on any mesh. Mismatches with the target are found before an array is read."""

import enum
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrefit.arrays.jax_compat import PyTree
from jaxrefit.arrays.sharding import ShardedSpec, jax_holds
from jaxrefit.arrays.shares import all_processes
from jaxrefit.checkpoint import directory
from jaxrefit.checkpoint.items import Item, Items, Parts
from jaxrefit.checkpoint.manifest import Entry, Kind, Reference, decode_value
from jaxrefit.checkpoint.markers import build_parts, merge_parts
from jaxrefit.checkpoint.reading import (
    Request,
    Source,
    have_same_bits,
    read_arrays,
    read_consistently,
    warn_if_unverified,
)
from jaxrefit.checkpoint.state import Outline, spec_of
from jaxrefit.core.errors import MismatchError, check_choice, listed, one_sided
from jaxrefit.core.group import DEFAULT_TIMEOUT, Group, check_timeout
from jaxrefit.files.buckets import Location, PathLike

logger = logging.getLogger(__name__)

_NUMBERS = {bool: jnp.bool_, int: jnp.integer, float: jnp.floating}

_Keys = tuple[set[str], set[str]]  # The missing keys, and the unexpected ones.


class StrictHandling(enum.StrEnum):
    """*Unexpected* keys are only in the target, and *missing* keys only in the checkpoint.

    A mode that ends in ``UNEXPECTED`` ignores missing keys. The two that begin with ``RETURN`` make
    a load return ``(state, missing, unexpected)``.
    """

    RAISE_ALL = "raise_all"
    RAISE_UNEXPECTED = "raise_unexpected"
    ASSUME_OK_UNEXPECTED = "assume_ok_unexpected"
    LOG_ALL = "log_all"
    LOG_UNEXPECTED = "log_unexpected"
    RETURN_ALL = "return_all"
    RETURN_UNEXPECTED = "return_unexpected"
    IGNORE_ALL = "ignore_all"


def load_checkpoint(
    path: PathLike,
    target: PyTree = None,
    *,
    strict: StrictHandling | str | bool = "raise_all",
    peer_timeout: float = DEFAULT_TIMEOUT,
) -> PyTree:
    """Returns the saved state, with every array checked against its digest.

    A checkpoint that plain Orbax wrote loads too, with a warning that it has no digests. If the
    checkpoint is replaced during the load, the result is the old state or the new one.

    Args:
        path: One checkpoint's directory, such as a step of a ``Checkpointer``. It may be a ``gs://``
            or ``s3://`` URL.
        target: A state like the saved one, of arrays or ``jax.ShapeDtypeStruct``s, which gives the
            result its structure and its shardings, on any mesh. It is not changed: modules come
            back as new modules. Without one, the result is dicts, lists and tuples, with its arrays
            on the default device.
        strict: What to do about keys that only one side has; see ``StrictHandling``. No mode
            excuses a wrong shape, a wrong dtype or damage.
        peer_timeout: If the target has arrays that span processes, all processes make this call,
            within this many seconds of each other.

    >>> import tempfile
    >>> from jaxrefit import save_checkpoint
    >>> with tempfile.TemporaryDirectory() as path:
    ...     save_checkpoint(path, {"step": 3, "w": jnp.ones(2)})
    ...     load_checkpoint(path, {"step": 0, "w": jax.ShapeDtypeStruct((2,), jnp.float32)})
    {'step': 3, 'w': Array([1., 1.], dtype=float32)}
    """
    return load(lambda: directory.locate(path), target, strict, peer_timeout)


def load(
    locate: Callable[[], Location],
    target: PyTree,
    strict: StrictHandling | str | bool,
    timeout: float,
) -> PyTree:
    """``load_checkpoint`` of what ``locate`` gives. It is asked again if that is replaced."""
    mode, timeout = _parse_strict(strict), check_timeout(timeout)
    if target is None:
        state = read_consistently(locate, _read_as_saved)
        return (state, set(), set()) if mode.startswith("return") else state

    items = Items(target, abstract=True)
    arrays = (item for item in items if item.kind is Kind.ARRAY)
    spans = any(spec_of(item.data, item.label).spans for item in arrays)

    def read(source: Source, group: Group) -> tuple[dict[Item, Any], _Keys | None]:
        matching = _Matching(source, items)
        keys = _check_keys(mode, source.path, matching.missing, matching.unexpected)
        matching.check()
        for node in items.nodes:
            _check_kept(source.path, node, matching.found)
        values = _read_requests(source, list(matching.found.values()), group)
        return dict(zip(matching.found, values, strict=True)), keys

    new_group = functools.partial(all_processes, "load", timeout) if spans else Group
    found, keys = read_consistently(locate, read, new_group)
    state = items.outline.rebuild([_value(node, found) for node in items.nodes])
    return state if keys is None else (state, *keys)


def _read_as_saved(source: Source, group: Group) -> PyTree:
    outline = Outline(decode_value(source.manifest.tree))
    found = [leaf.value and _as_saved(source, leaf.value) for leaf in outline.leaves]
    return outline.rebuild(_read_requests(source, found, group))


def _read_requests(source: Source, values: list[Any], group: Group) -> list[Any]:
    """``values``, with its array in the place of each ``Request``."""
    warn_if_unverified(source)
    arrays = read_arrays(source, [x for x in values if isinstance(x, Request)], group)
    return [arrays[x] if isinstance(x, Request) else x for x in values]


def _check_kept(source: Location, node: Item | Parts, found: dict[Item, Any]) -> None:
    """Refuses a leaf that the checkpoint lacks and that has no value of its own to keep."""
    items, data = (
        (node.items, node.factory.data) if isinstance(node, Parts) else ([node], node.data)
    )
    absent = [item for item in items if item not in found and item.kind is not Kind.LOCAL]
    if not absent:
        return
    for leaf in Outline(data).leaves:
        deleted = isinstance(leaf.value, jax.Array) and leaf.value.is_deleted()
        if deleted or isinstance(leaf.value, jax.ShapeDtypeStruct):
            raise MismatchError(
                f"{absent[0].key} is in the target, but not in {source}, and the target has "
                f"{'a deleted array' if deleted else 'only its shape'}. "
                "Give it a value to keep, or leave it out."
            )


def _value(node: Item | Parts, found: dict[Item, Any]) -> Any:
    """A leaf of the result. Parts are taken out of ``found``, so that each is freed once merged."""
    if isinstance(node, Item):
        return found.get(node, node.data)
    present = [item in found for item in node.items]
    if not any(present):
        return node.factory.data
    own = [] if all(present) else Outline(build_parts(node.factory, node.label)).leaves
    kept = {leaf.path: leaf.value for leaf in own}
    parts = [
        found.pop(item) if item in found else kept[leaf.path]
        for item, leaf in zip(node.items, node.outline.leaves, strict=True)
    ]
    return merge_parts(node.factory, node.outline.rebuild(parts), node.label)


def _parse_strict(strict: StrictHandling | str | bool) -> StrictHandling:
    if isinstance(strict, bool):
        return StrictHandling.RAISE_ALL if strict else StrictHandling.LOG_ALL
    check_choice("strict", strict, [mode.value for mode in StrictHandling])
    return StrictHandling(strict)


def _check_keys(
    mode: StrictHandling, source: object, missing: set[str], unexpected: set[str]
) -> _Keys | None:
    """Raises or logs as ``mode`` says, and returns the keys that the load should return."""
    near, missing = missing, missing if mode.endswith("_all") else set()
    if mode.startswith("return"):
        return missing, unexpected
    if (missing or unexpected) and mode is not StrictHandling.IGNORE_ALL:
        message = (
            f"{source} does not have the keys of the target:"
            + one_sided(unexpected, "unexpected: in the target, but not in the checkpoint", near)
            + one_sided(missing, "missing: in the checkpoint, but not in the target")
        )
        if not mode.startswith("log"):
            raise MismatchError(
                f"{message}\nA marker's key= follows a leaf that has moved, "
                "and strict= allows a partial load."
            )
        logger.warning("%s", message)
    return None


class _Matching:
    """What each item of a target gets.

    Attributes:
        found: For each item that the checkpoint has, its value or the ``Request`` for it.
        missing: The keys that only the checkpoint has.
        unexpected: The keys that only the target has.
    """

    def __init__(self, source: Source, items: Items) -> None:
        manifest = source.manifest
        self._source, self._manifest, self._kinds = source, manifest, manifest.kinds()
        self._problems: list[str] = []
        self.found: dict[Item, Any] = {}
        self.missing, self.unexpected = set(self._kinds), set[str]()
        if not source.has_digests:  # Orbax stores None for nodes with no leaves, as Optax has.
            self.missing -= {key for key, value in manifest.values.items() if value is None}
        for item in items:
            names = (manifest.aliases.get(name, name) for name in (item.key, *item.aliases))
            keys = list(dict.fromkeys(name for name in names if name in self._kinds))
            self.missing.difference_update(keys)
            if not keys:
                self.unexpected.add(item.key)
            elif len(keys) > 1 and not self._are_equal(keys):
                tied = " and ".join(keys)
                self._problems.append(f"{tied}: tied in the target, but differ in the checkpoint")
            else:
                self.found[item] = self._match(item, keys[0])

    def check(self) -> None:
        if self._problems:
            raise MismatchError(
                f"{self._source.path} does not fit the target:{listed(self._problems)}"
            )

    def _are_equal(self, keys: list[str]) -> bool:
        tables = (self._manifest.arrays, self._manifest.values, self._manifest.objects)
        if any(table.get(key) != table.get(keys[0]) for table in tables for key in keys):
            return False
        needs_reading = keys[0] in self._manifest.arrays and not self._source.has_digests
        return not needs_reading or have_same_bits(self._source, keys)

    def _match(self, item: Item, key: str) -> Any:
        kind = self._kinds[key]
        where = key if key == item.label else f"{key} (at {item.label})"
        if kind is Kind.ARRAY:
            entry = self._manifest.arrays[key]
            stored = f"{entry.dtype}{list(entry.shape)}"
            if item.kind is Kind.ARRAY and _fits(item, entry):
                position = (item.stack.axis, item.stack.position) if item.stack else ()
                return Request(key, spec_of(item.data, item.label), *position)
            if item.kind is Kind.VALUE and not entry.shape and _is_like(item.data, entry.raw_dtype):
                return _as_saved(self._source, Reference(key))
        else:
            value = _as_saved(self._source, Reference(key))
            stored = f"{kind.value} ({type(value).__name__})"
            if item.kind is kind:
                return _shaped_like(item.data, value) if kind is Kind.OBJECT else value
            is_scalar = item.kind is Kind.ARRAY and not item.stored_shape
            if kind is Kind.VALUE and is_scalar and _is_like(value, item.data.dtype):
                return value
        wanted = item.kind.value
        if item.kind is Kind.ARRAY:
            wanted = f"{item.data.dtype}{list(item.stored_shape)}"
        self._problems.append(f"{where}: the target has {wanted}, but the checkpoint has {stored}")
        return None


def _as_saved(source: Source, reference: Reference) -> Any:
    """A value, or the ``Request`` for an array, where no target says how it should be."""
    manifest, key, axis = source.manifest, reference.key, reference.axis
    if key in manifest.values:
        return decode_value(manifest.values[key])
    if key in manifest.objects:
        if (count := len(manifest.objects[key])) != jax.process_count():
            raise MismatchError(
                f"{source.path}: {key} is a ShardedObject of {count} processes, but this run has "
                f"{jax.process_count()}. Leave it out of the target, and relax strict=."
            )
        return decode_value(manifest.objects[key][jax.process_index()])
    entry = manifest.arrays[key]
    shape = tuple(n for a, n in enumerate(entry.shape) if a != axis)
    on_host = entry.numpy or not jax_holds(entry.raw_dtype)
    return Request(key, ShardedSpec(shape, entry.raw_dtype, on_host=on_host), axis, reference.index)


def _fits(item: Item, entry: Entry) -> bool:
    shape = item.stored_shape
    if str(item.data.dtype) != entry.dtype or len(shape) != len(entry.shape):
        return False
    if item.allow_shape_mismatch:
        return item.stack is None or entry.shape[item.stack.axis] == item.stack.length
    return shape == entry.shape


def _is_like(number: Any, dtype: Any) -> bool:
    """A step counter is a Python number until a jitted function has returned it as an array."""
    if isinstance(number, np.generic):
        return bool(number.dtype == dtype)
    return type(number) in _NUMBERS and jnp.issubdtype(dtype, _NUMBERS[type(number)])


def _shaped_like(template: Any, data: Any) -> Any:
    """A ``ShardedObject``'s data in the target's node types, if it has the target's paths."""
    outline, saved = Outline(template), {leaf.path: leaf.value for leaf in Outline(data).leaves}
    if saved and {leaf.path for leaf in outline.leaves} == saved.keys():
        return outline.rebuild([saved[leaf.path] for leaf in outline.leaves])
    return data
