"""Recognizing the blocks of a model, and the MLP and the attention of a block."""

import re
from collections.abc import Sequence
from typing import Any

from flax import nnx

from jaxrefit.infra.compressed import CompressedWeight
from jaxrefit.infra.layers import plain_class
from jaxrefit.infra.quantization.overwrite import OverWriteWithGradient
from jaxrefit.infra.remat.policies import part_named
from jaxrefit.infra.surgery import Site, sites

# The key of an item in a list, of `block3`, or of blocks that are stacked for scan.
_BLOCK_KEY = re.compile(r".*\d|(.*_)?(layer|block)s?")


def outermost(candidates: Sequence[Site]) -> list[Site]:
    """The candidates that can be reached without passing through another."""
    taken = {path for site in candidates for path in site.paths}
    return [
        site
        for site in candidates
        if any(taken.isdisjoint(path[:n] for n in range(len(path))) for path in site.paths)
    ]


def find_blocks(candidates: Sequence[Site]) -> list[Site]:
    """The repeated blocks; or else the largest submodules; or else the model."""
    inner = [site for site in candidates if site.paths[0] and _has_layers(site.module)]
    blocks = [site for site in inner if _BLOCK_KEY.fullmatch(site.paths[0][-1])]
    # To wrap a `Sequential` of blocks as one would bring all their activations back at once.
    parents = {site.paths[0][:-2] for site in blocks}
    blocks = [
        site
        for site in blocks
        if not (isinstance(site.module, nnx.Sequential) and site.paths[0] in parents)
    ]
    return outermost(blocks or inner or candidates)


def find_parts(layer: nnx.Module) -> list[tuple[str, Any]]:
    """Each MLP and attention module of ``layer``, which may be one itself, with its kind."""
    named = []
    for site in sites(layer):
        names = (*site.paths[0][-1:], plain_class(type(site.module)).__name__)
        if len(site.paths[0]) > 1 and site.paths[0][-1].isdigit():  # As in `mlps.0`.
            names = (*names, site.paths[0][-2])
        kind = next(filter(None, map(part_named, names)), None)
        if kind and callable(site.module) and _has_layers(site.module):
            named.append((kind, site))

    def holds_other_kind(kind: str, site: Site) -> bool:  # As an `AttentionBlock` holds an MLP.
        path = site.paths[0]
        return any(k != kind and other.paths[0][: len(path)] == path for k, other in named)

    kinds = {id(site.module): kind for kind, site in named if not holds_other_kind(kind, site)}
    parts = outermost([site for _, site in named if id(site.module) in kinds])
    return [(kinds[id(site.module)], site.module) for site in parts]


def _has_layers(module: nnx.Module) -> bool:
    """False for a lone projection or norm, which saves little but its input anyway.

    No other surgery changes the answer, so the order of the two does not matter.
    """
    nodes = list(nnx.iter_graph(module, graph=True))
    compressed = {path for path, node in nodes if isinstance(node, CompressedWeight)}
    weights = [
        (path, node)
        for path, node in nodes
        if isinstance(node, nnx.Param | CompressedWeight)
        and not isinstance(node, nnx.LoRAParam | OverWriteWithGradient)
        and path[:-1] not in compressed
    ]
    matrices = sum(path != ("bias",) and getattr(node, "ndim", 0) > 1 for path, node in weights)
    return matrices > 1 or any(len(path) > 1 for path, _ in weights)
