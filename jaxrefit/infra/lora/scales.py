"""The scales of adapters, which a trainer and a server must share but no array holds.

A model has them in its adapters' settings, and a state in the metadata of each ``lora_b``. A plain
dict of arrays has none.
"""

import collections
import functools
import logging
import math
from collections.abc import Iterator, Mapping

import jax
from flax import nnx

from jaxrefit.arrays.jax_compat import PyTree
from jaxrefit.arrays.weights import to_path
from jaxrefit.core.errors import MismatchError
from jaxrefit.core.paths import Path, format_path
from jaxrefit.core.schema import Schema
from jaxrefit.infra.lora import qwix
from jaxrefit.infra.lora.adapter import SCALE_KEY, Adapter
from jaxrefit.infra.surgery import sites

logger = logging.getLogger(__name__)

_USUAL = "*"


def lora_scales(weights: PyTree) -> dict[str, float]:
    """What a publisher stores: the usual scale under ``"*"``, and any other under its path."""
    scales = dict(scales_by_path(weights))
    if not scales:
        return {}
    ((usual, _),) = collections.Counter(scales.values()).most_common(1)
    return {_USUAL: usual} | {path: x for path, x in scales.items() if x != usual}


@functools.lru_cache(maxsize=8)  # Every publish and pull asks about the same leaves.
def holds_adapters(schema: Schema) -> bool:
    return any("lora_b" in key for leaf in schema.leaves for key in leaf.paths[0])


class ScaleCheck:
    """Compares a server's scales with a trainer's. It logs once if a side does not know its own."""

    def __init__(self) -> None:
        self._has_warned = False

    def compare(self, published: Mapping[str, float], weights: PyTree, schema: Schema) -> None:
        """Refuses a server's ``weights`` if their adapters have other scales than the trainer's.

        ``schema`` has the leaves that are sent.
        """
        if not (published or holds_adapters(schema)):
            return
        own = dict(scales_by_path(weights))
        if own and not published:
            self.warn("The trainer's adapters")
        if not own and published and holds_adapters(schema):
            self.warn("The server's adapters")
        for path, found in own.items():
            expected = published.get(path, published.get(_USUAL, found))
            if not math.isclose(expected, found, rel_tol=1e-9):
                raise MismatchError(
                    f"{path}: expected an adapter with the trainer's scale, {expected:g}, found "
                    f"{found:g}. Give the server the trainer's lora_alpha and use_rslora."
                )

    def warn(self, whose: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s carry no scale, so nothing checks that both sides have the same lora_alpha. "
                "To have it checked, pass the whole model. For the adapters of "
                "apply_lora_to_layers, nnx.state(model, nnx.LoRAParam) will also do.",
                whose,
            )


def _of_model(model: nnx.Module) -> Iterator[tuple[Path, float]]:
    everything = sites(model)
    for site in everything:
        if isinstance(site.module, Adapter):
            yield (*site.paths[0], "lora_b"), site.module.settings.scale
    for adapter in qwix.find_adapters(everything):
        if adapter.alpha is not None:
            yield (*adapter.site.paths[0], f"{adapter.weight}_lora_b"), adapter.alpha / adapter.rank


def scales_by_path(weights: PyTree) -> Iterator[tuple[str, float]]:
    """The path of each ``lora_b`` whose scale is known, with that scale."""
    nodes = jax.tree.leaves_with_path(weights, lambda x: isinstance(x, nnx.Module | nnx.Variable))
    for keys, node in nodes:
        if isinstance(node, nnx.Module):
            for path, scale in _of_model(node):
                yield format_path(to_path(keys) + path), scale
        elif isinstance(node, nnx.LoRAParam) and SCALE_KEY in node.get_metadata():
            yield format_path(to_path(keys)), node.get_metadata()[SCALE_KEY]
