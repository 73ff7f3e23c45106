"""The *items* of a state: what a checkpoint stores, each under a key, once markers are read.

This module also checks them before a save, and offers those steps under Megatron's names. Each
result of those keeps the input's nesting. A dict omits the entries that went elsewhere, and a list
or a tuple keeps its length, with None in their places. Modules and other nodes become dicts.
"""

import copy
import dataclasses
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import xxhash

from jaxrefit.arrays import transfers
from jaxrefit.arrays.jax_compat import PyTree
from jaxrefit.arrays.shares import all_processes
from jaxrefit.arrays.transfers import spans_processes
from jaxrefit.checkpoint.digests import box_digest
from jaxrefit.checkpoint.manifest import Kind, encode_value
from jaxrefit.checkpoint.markers import (
    LocalNonpersistentObject,
    ShardedObject,
    ShardedTensor,
    ShardedTensorFactory,
    build_abstract_parts,
    build_parts,
)
from jaxrefit.checkpoint.state import (
    ARRAYS,
    DROP,
    Leaf,
    Outline,
    check_dtype,
    check_values,
    describe,
    key_data,
    key_of,
    path_of,
)
from jaxrefit.core.boxes import whole
from jaxrefit.core.dtypes import Shape
from jaxrefit.core.errors import InputError, check_flag, listed
from jaxrefit.core.group import Group

logger = logging.getLogger(__name__)


class Stack(NamedTuple):
    position: int
    length: int
    axis: int


@dataclass(frozen=True, eq=False)
class Item:
    """A leaf, or a part of a factory.

    Attributes:
        label: Where it is in the state, for messages.
        data: Its value, out of any marker.
        marked: Its value, as the preprocessing functions return it.
        aliases: The other keys of a tied leaf.
    """

    kind: Kind
    key: str
    label: str
    data: Any
    marked: Any = None
    aliases: tuple[str, ...] = ()
    stack: Stack | None = None
    allow_shape_mismatch: bool = False

    @property
    def stored_shape(self) -> Shape:
        shape = tuple(self.data.shape)
        if self.stack is None:
            return shape
        return (*shape[: self.stack.axis], self.stack.length, *shape[self.stack.axis :])

    @property
    def is_empty(self) -> bool:
        return self.kind is Kind.ARRAY and 0 in self.data.shape


@dataclass(frozen=True, eq=False)
class Parts:
    """A factory, and the items that its ``build_fn`` makes."""

    factory: ShardedTensorFactory
    label: str
    outline: Outline
    items: list[Item]


class Items:
    """The items of a state to be saved, or with ``abstract``, of a target to be loaded."""

    def __init__(self, state: Any, *, abstract: bool) -> None:
        self.outline = Outline(state)
        self.nodes = [_node(leaf, abstract) for leaf in self.outline.leaves]

    def __iter__(self) -> Iterator[Item]:
        """Every item but the non-persistent ones."""
        for node in self.nodes:
            if isinstance(node, Parts):
                yield from node.items
            elif node.kind is not Kind.LOCAL:
                yield node

    def map(self, function: Callable[[Item], Any], *, keep_empty: bool) -> Any:
        """``Outline.map`` over items, with each factory's parts in its place."""

        def visit(index: int) -> Any:
            node = self.nodes[index]
            if isinstance(node, Item):
                return function(node)
            values = [function(item) for item in node.items]
            if all(value is DROP for value in values):
                return DROP
            return node.outline.map(values.__getitem__, keep_empty=keep_empty)

        tree = self.outline.map(visit, keep_empty=keep_empty)
        return None if tree is DROP else tree


def _node(leaf: Leaf, abstract: bool) -> Item | Parts:
    marker, label = leaf.value, key_of(leaf.path)
    if isinstance(marker, LocalNonpersistentObject):
        return Item(Kind.LOCAL, label, label, marker.obj)
    paths = [leaf.path, *leaf.aliases]
    if not isinstance(marker, ShardedTensor | ShardedTensorFactory | ShardedObject):
        kind = Kind.ARRAY if isinstance(marker, ARRAYS) else Kind.VALUE
        return Item(kind, label, label, marker, marker, tuple(map(key_of, leaf.aliases)))
    if marker.key is not None:
        paths = [path_of(marker.key)]
    key, aliases = key_of(paths[0]), tuple(map(key_of, paths[1:]))
    if isinstance(marker, ShardedObject):
        return Item(Kind.OBJECT, key, label, marker.data, marker, aliases)
    if isinstance(marker, ShardedTensor):
        stack = None
        if marker.stack is not None:
            axis = marker.stack_axis % (len(marker.data.shape) + 1)
            stack = Stack(*map(int, (*marker.stack, axis)))
        loose = marker.allow_shape_mismatch
        return Item(Kind.ARRAY, key, label, marker.data, marker, aliases, stack, loose)

    outline = Outline((build_abstract_parts if abstract else build_parts)(marker, label))
    items = []
    for part in outline.leaves:
        name = key_of(leaf.path + part.path)
        if not isinstance(part.value, ARRAYS):
            found = type(part.value).__name__
            raise InputError(f"{name}: expected only arrays from build_fn, found {found}.")
        key, *others = (key_of(path + part.path) for path in paths)
        marked = part.value if marker.key is None else ShardedTensor(part.value, key=key)
        items.append(Item(Kind.ARRAY, key, name, part.value, marked, tuple(others)))
    if not items:
        raise InputError(f"{label}: expected arrays from build_fn, found none.")
    return Parts(marker, label, outline, items)


def common_of(items: Items) -> Any:
    return items.map(lambda item: item.data if item.kind is Kind.VALUE else DROP, keep_empty=True)


def validate(
    items: Items, group: Group, hook: Callable[[PyTree], PyTree] | None = None
) -> dict[str, list[Item]]:
    """Checks a state on all processes, and returns its items by key, a stack's in their order."""
    if hook is not None and not callable(hook):
        raise InputError(f"Expected a function of the plain values, found {hook!r:.80}.")
    by_key = _by_key(items)
    compared = common_of(items)
    if hook is not None:
        compared = hook(copy.deepcopy(compared))
    if not group.alone:
        _compare_arrays(by_key, group)
        common = {key_of(leaf.path): _text(leaf.value) for leaf in Outline(compared).leaves}
        differing = _differences("plain values", common, group)
        if differing:
            logger.warning(
                "These values differ between processes, and those of process 0 are stored. "
                "A ShardedObject keeps one for each process:%s",
                listed(list(differing)),
            )
    return by_key


def encoded(item: Item) -> Any:
    """A plain value or a ``ShardedObject``'s data, as the manifest holds it."""
    if item.kind is Kind.VALUE:
        return encode_value(item.data, item.label)
    outline = Outline(item.data)
    return encode_value(outline.map(lambda index: outline.leaves[index].value), item.label)


def _text(value: Any) -> str:
    return hex(value) if type(value) is int else repr(value)  # repr refuses a very long int.


def _by_key(items: Items) -> dict[str, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        if item.kind is Kind.ARRAY:
            check_values(item.data, item.label)
            check_dtype(item.data, item.label)
        else:
            encoded(item)
        groups[item.key].append(item)
    for key, group in groups.items():
        if all(item.stack for item in group):
            _check_stack(key, group)
        elif len(group) > 1:
            raise InputError(
                f"{key}: expected one leaf under this key, found {group[0].label} and "
                f"{group[1].label}. Give each its own key (0 and '0' are one), or a stack=(i, n)."
            )
    for item in items:
        if taken := groups.keys() & set(item.aliases):
            raise InputError(
                f"{min(taken)}: expected one leaf under this key, found {item.label}, which is "
                f"tied there, and {groups[min(taken)][0].label}. Give each its own key."
            )
    return dict(groups)


def _check_stack(key: str, group: list[Item]) -> None:
    """Checks that slices fill their stack, and puts them in order."""
    stacks = {item: item.stack for item in group if item.stack}
    kinds = {
        f"{describe(item.data)} as one of {stack.length} on axis {stack.axis}": item.label
        for item, stack in stacks.items()
    }
    if len(kinds) > 1:
        found = [f"{label}: {kind}" for kind, label in kinds.items()]
        raise InputError(f"{key}: expected slices that agree, found:{listed(found)}")
    group.sort(key=lambda item: stacks[item].position)
    positions, length = [stacks[item].position for item in group], stacks[group[0]].length
    if len(positions) != length or len(set(positions)) != length:
        raise InputError(
            f"{key}: expected each of {length} slices exactly once, found slices {positions}."
        )


def _compare_arrays(by_key: dict[str, list[Item]], group: Group) -> None:
    schema, digests = {}, {}
    for key, items in by_key.items():
        first = items[0]
        if first.kind is Kind.OBJECT:
            schema[key] = first.kind.value
        elif first.kind is Kind.ARRAY:
            local = [item.data for item in items if not spans_processes(item.data)]
            where = "in the process" if local else "across processes"
            schema[key] = f"{first.data.dtype}{list(first.stored_shape)} {where}"
            hosts = (transfers.to_host(key_data(array)) for array in local)
            digests[key] = [box_digest(whole(host.shape), host) for host in hosts]
    differing = _differences("keys", schema, group)
    if differing:
        lines = [f"{key}: {_disagreement(found)}" for key, found in differing.items()]
        raise InputError(
            f"Expected the same keys, shapes and dtypes on every process:{listed(lines)}"
        )
    differing = _differences("local arrays", digests, group)
    if differing:
        raise InputError(
            "These arrays are local to each process, and differ between them. Wrap each in a "
            f"ShardedObject, or make it one array across processes:{listed(list(differing))}"
        )


def _differences(what: str, rows: dict[str, Any], group: Group) -> dict[str, list[Any]]:
    """The keys whose JSON values are not the same everywhere, with each process's, or None."""
    fingerprint = xxhash.xxh3_128_hexdigest(json.dumps(rows, sort_keys=True).encode())
    if group.run_on_leader(what, fingerprint, lambda found: len(set(found)) == 1):
        return {}

    def compare(everyone: list[dict[str, Any]]) -> dict[str, list[Any]]:
        keys = sorted(set().union(*everyone))
        columns = {key: [theirs.get(key) for theirs in everyone] for key in keys}
        return {key: found for key, found in columns.items() if found.count(found[0]) < len(found)}

    return group.run_on_leader(what, rows, compare)


def _disagreement(found: list[Any]) -> str:
    other = next(index for index, theirs in enumerate(found) if theirs != found[0])
    return ", but ".join(f"process {i} has {found[i] or 'nothing'}" for i in (0, other))


def save_preprocess(
    sharded_state_dict: PyTree,
    validate_access_integrity: bool = True,
    preprocess_common_before_consistancy_check: Callable[[PyTree], PyTree] | None = None,
) -> tuple[PyTree, PyTree]:
    """Splits a state into ``(sharded, common)``.

    Factories are expanded and non-persistent values dropped. ``sharded`` has the arrays that have
    elements, marked or not, and the ``ShardedObject``s. ``common`` has the rest.

    Args:
        sharded_state_dict: A state, as for ``save_checkpoint``. It is not changed.
        validate_access_integrity: Whether to make the checks of a save, on all processes.
        preprocess_common_before_consistancy_check: Given a copy of ``common``, returns what of it
            should be equal on all processes. It changes nothing that is returned or stored.

    >>> import numpy as np
    >>> save_preprocess({"pair": [np.ones(2), 3], "name": "run"})
    ({'pair': [array([1., 1.]), None]}, {'pair': [None, 3], 'name': 'run'})
    """
    if check_flag("validate_access_integrity", validate_access_integrity):
        group = all_processes("preprocess")
        with group.call():
            items = Items(sharded_state_dict, abstract=False)
            validate(items, group, preprocess_common_before_consistancy_check)
    else:
        items = Items(sharded_state_dict, abstract=False)
    return _of_kinds(items, Kind.ARRAY, Kind.OBJECT), common_of(items)


def load_preprocess(sharded_state_dict: PyTree) -> tuple[PyTree, PyTree, PyTree]:
    """Splits a target into ``(sharded, nonpersistent, factories)``.

    ``sharded`` is the target with each factory's parts as ``ShapeDtypeStruct``s, and without
    non-persistent values and zero-size arrays. ``nonpersistent`` has those values, unwrapped.
    ``factories`` has each factory at its place, with ``data=None``.
    """
    items = Items(sharded_state_dict, abstract=True)

    def local(item: Item) -> Any:
        return item.data if item.kind is Kind.LOCAL else DROP

    def factory(index: int) -> Any:
        node = items.nodes[index]
        return dataclasses.replace(node.factory, data=None) if isinstance(node, Parts) else DROP

    factories = items.outline.map(factory, keep_empty=False)
    return (
        _of_kinds(items, Kind.ARRAY, Kind.OBJECT, Kind.VALUE),
        items.map(local, keep_empty=False),
        None if factories is DROP else factories,
    )


def filter_out_empty_flatten_tensor(sharded_state_dict: PyTree) -> PyTree:
    """The tree without its zero-size arrays, marked or not."""
    outline = Outline(sharded_state_dict)

    def kept(index: int) -> Any:
        leaf = outline.leaves[index].value
        data = leaf.data if isinstance(leaf, ShardedTensor) else leaf
        return DROP if isinstance(data, ARRAYS) and 0 in data.shape else leaf

    tree = outline.map(kept)
    return None if tree is DROP else tree


def _of_kinds(items: Items, *kinds: Kind) -> Any:
    return items.map(
        lambda item: item.marked if item.kind in kinds and not item.is_empty else DROP,
        keep_empty=Kind.VALUE in kinds,
    )
