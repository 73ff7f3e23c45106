"""Loads a checkpoint on any mesh."""

import contextlib
import os
from pathlib import Path
from typing import Any

import jax

from jaxrefit.checkpoint import (
    arrays,
    directory,
    factories,
    manifest,
    processes,
    strictness,
    values,
)
from jaxrefit.checkpoint.items import Item, Items, Kind, Parts
from jaxrefit.checkpoint.matching import Matching, as_saved
from jaxrefit.checkpoint.outline import Outline
from jaxrefit.checkpoint.reading import Reading, Request
from jaxrefit.checkpoint.strictness import StrictHandling
from jaxrefit.core.errors import MismatchError


def load_checkpoint(
    path: str | os.PathLike[str],
    target: Any = None,
    *,
    strict: StrictHandling | str | bool = "raise_all",
) -> Any:
    """Returns the saved state, with every array checked against its digest.

    Args:
        path: One checkpoint's directory, such as a step of a ``Checkpointer``.
        target: A state like the saved one, of arrays or ``jax.ShapeDtypeStruct``s, which gives the
            result its structure and its shardings, on any mesh. It is not changed: modules come
            back as new modules. Without one, the result is dicts, lists and tuples, with its arrays
            on the default device.
        strict: What to do about keys that only one side has; see ``StrictHandling``. No mode
            excuses a wrong shape, a wrong dtype or damage.

    If the target has arrays that span processes, all processes make this call.
    """
    mode = strictness.parse(strict)
    if target is None:
        state = _load_as_saved(directory.locate(path))
        keys = strictness.judge(mode, path, set(), set())
        return state if keys is None else (state, *keys)

    items = Items(target, abstract=True)
    together = any(map(_spans_processes, items))
    with processes.agreed() if together else contextlib.nullcontext():
        source = directory.locate(path)
        contents = manifest.read(source)
        matching = Matching(source, contents, items)
        keys = strictness.judge(mode, source, matching.missing, matching.unexpected)
        matching.check()
        for node in items.nodes:
            _check_kept(source, node, matching.found)
        requests = [found for found in matching.found.values() if isinstance(found, Request)]
        reading = Reading(source, contents.arrays, requests)
        reading.read()
    loaded = reading.results(together=together)
    found = {item: _resolved(value, loaded) for item, value in matching.found.items()}
    del reading, loaded
    state = items.outline.rebuild([_value(node, found) for node in items.nodes])
    return state if keys is None else (state, *keys)


def _load_as_saved(source: Path) -> Any:
    contents = manifest.read(source)
    outline = Outline(values.decode(contents.tree))
    found = [leaf.value and as_saved(source, contents, leaf.value) for leaf in outline.leaves]
    reading = Reading(source, contents.arrays, [x for x in found if isinstance(x, Request)])
    reading.read()
    loaded = reading.results(together=False)
    return outline.rebuild([_resolved(value, loaded) for value in found])


def _resolved(value: Any, loaded: dict[Request, Any]) -> Any:
    return loaded[value] if isinstance(value, Request) else value


def _spans_processes(item: Item) -> bool:
    if item.kind is not Kind.ARRAY:
        return False
    sharding = arrays.placement_of(item.data, item.label).sharding
    return sharding is not None and not sharding.is_fully_addressable


def _check_kept(source: Path, node: Item | Parts, found: dict[Item, Any]) -> None:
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
    """It takes parts out of ``found``, so that each is freed once it is merged."""
    if isinstance(node, Item):
        return found.get(node, node.data)
    present = [item in found for item in node.items]
    if not any(present):
        return node.factory.data
    own = [] if all(present) else Outline(factories.build(node.factory, node.label)).leaves
    kept = {leaf.path: leaf.value for leaf in own}
    parts = [
        found.pop(item) if item in found else kept[leaf.path]
        for item, leaf in zip(node.items, node.outline.leaves, strict=True)
    ]
    return factories.merge(node.factory, node.outline.rebuild(parts), node.label)
