"""Gives an optimizer's moments the markers of their weights."""

import dataclasses
import functools
from typing import Any

from jaxrefit.checkpoint.arrays import ARRAYS
from jaxrefit.checkpoint.keys import key_of, path_of
from jaxrefit.checkpoint.markers import MARKERS, LocalNonpersistentObject
from jaxrefit.checkpoint.outline import Outline
from jaxrefit.core.errors import InputError
from jaxrefit.core.paths import Path


def mark_like(
    opt_state: Any, params: Any, *, prefix: str = "optimizer", root: str | None = None
) -> Any:
    """Copies the markers of ``params`` onto each subtree of ``opt_state`` that mirrors it.

    A subtree mirrors ``params`` if all its leaves are at paths of ``params``. A leaf of another
    shape than its weight, such as a factored moment, stays unmarked.

    Args:
        opt_state: An Optax state or an ``nnx.Optimizer``. It is not changed.
        params: The weights that it was made for, with their markers.
        prefix: Where ``opt_state`` is in the saved state. An explicit key becomes
            ``{prefix}.{subtree path}.{key}``.
        root: Where ``params`` is in the saved state. It is cut from the start of explicit keys,
            which then also name the moments of a checkpoint that was saved without markers.
    """
    start, cut = path_of(prefix), () if root is None else path_of(root)
    weights = {
        path: leaf.value for leaf in Outline(params).leaves for path in (leaf.path, *leaf.aliases)
    }
    outline = Outline(opt_state)
    moments = [leaf for leaf in outline.leaves if isinstance(leaf.value, ARRAYS)]

    @functools.cache
    def mirrors(subtree: Path) -> bool:
        depth = len(subtree)
        return all(m.path[depth:] in weights for m in moments if m.path[:depth] == subtree)

    def depth_of(path: Path) -> int | None:
        return next(
            (n for n in range(len(path) + 1) if path[n:] in weights and mirrors(path[:n])), None
        )

    depths = {leaf.path: depth_of(leaf.path) for leaf in moments}
    if any(leaf.value.size > 1 for leaf in moments) and set(depths.values()) == {None}:
        raise InputError(
            f"opt_state: expected a subtree that mirrors params, found leaves such as "
            f"{key_of(moments[-1].path)}. Pass the tree that the optimizer was made for."
        )

    def marked(path: Path, moment: Any) -> Any:
        if (depth := depths.get(path)) is None:
            return moment
        marker = weights[path[depth:]]
        if not isinstance(marker, MARKERS):
            return moment
        if isinstance(marker, LocalNonpersistentObject):
            return LocalNonpersistentObject(moment)
        if getattr(marker.data, "shape", None) != moment.shape:
            return moment
        if marker.key is None:
            return dataclasses.replace(marker, data=moment)
        own = path_of(marker.key)
        own = own[len(cut) :] if own[: len(cut)] == cut else own
        return dataclasses.replace(marker, data=moment, key=key_of(start + path[:depth] + own))

    return outline.rebuild([marked(leaf.path, leaf.value) for leaf in outline.leaves])
