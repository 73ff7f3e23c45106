"""The steps before a save and a load, under Megatron's names. None of them changes its input.

Each result keeps the input's nesting. A dict omits the entries that went elsewhere, and a list or
a tuple keeps its length, with None in their places. Modules and other nodes become dicts.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxrefit.checkpoint import processes
from jaxrefit.checkpoint.arrays import ARRAYS
from jaxrefit.checkpoint.items import Item, Items, Kind, Parts
from jaxrefit.checkpoint.markers import ShardedTensor
from jaxrefit.checkpoint.outline import DROP, Outline
from jaxrefit.checkpoint.validation import common_of, validate
from jaxrefit.core.errors import check_flag


def save_preprocess(
    sharded_state_dict: Any,
    validate_access_integrity: bool = True,
    preprocess_common_before_consistancy_check: Callable[[Any], Any] | None = None,
) -> tuple[Any, Any]:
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
        with processes.agreed():
            items = Items(sharded_state_dict, abstract=False)
        validate(items, preprocess_common_before_consistancy_check)
    else:
        items = Items(sharded_state_dict, abstract=False)
    return _of_kinds(items, Kind.ARRAY, Kind.OBJECT), common_of(items)


def load_preprocess(sharded_state_dict: Any) -> tuple[Any, Any, Any]:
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


def filter_out_empty_flatten_tensor(sharded_state_dict: Any) -> Any:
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
