"""Weights that are one here and several in PyTorch, or several here and one in PyTorch."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from flax import nnx

from jaxrefit.core.errors import InputError, MismatchError
from jaxrefit.infra.layers import Layer
from jaxrefit.infra.surgery import sites

_GPT_OSS = re.compile(r"gpt[-_]?oss", re.IGNORECASE)
# Every class of experts in transformers defines its parameters in this order.
_PARAMETER_ORDER = ("gate_up_proj", "gate_proj", "up_proj", "down_proj", "w1", "v1", "w2")


class Cut(NamedTuple):
    """The modules of PyTorch that one weight is cut into.

    Attributes:
        names: Their names, in the order of the weight's experts or outputs.
        widths: The outputs of each, or None if ``rename`` did not give them.
    """

    names: tuple[str, ...]
    widths: tuple[int, ...] | None


def nesting_order(name: str) -> int:
    """A sort key for the parameters of one module. PEFT wraps the first of them innermost."""
    key = name.rpartition(".")[2]
    return _PARAMETER_ORDER.index(key) if key in _PARAMETER_ORDER else len(_PARAMETER_ORDER)


def is_gpt_oss(model: nnx.Module, base_names: Iterable[object]) -> bool:
    """Whether the base's name, or a class of ``model``, is that of gpt-oss.

    It is the one model in transformers whose ``gate_up_proj`` interleaves its two halves.
    """
    classes = {type(site.module).__name__ for site in sites(model)}
    return any(_GPT_OSS.search(str(name)) for name in [*base_names, *classes])


def side_by_side(widths: Sequence[int]) -> list[slice]:
    """The outputs of a joined weight that each of its parts takes."""
    stops = itertools.accumulate(widths)
    return [slice(stop - width, stop) for stop, width in zip(stops, widths, strict=True)]


def joined_columns(layers: Sequence[Layer], interleaved: bool) -> list[slice]:
    """The outputs of PyTorch's parameter that each of these expert weights takes."""
    widths = [layer.size("o") for layer in layers]
    if not interleaved:
        return side_by_side(widths)
    if len(set(widths)) > 1:
        names = " and ".join(layer.name for layer in layers)
        raise InputError(
            f"{names}: expected equally many outputs to interleave, found {widths}. "
            "Pass interleaved=False."
        )
    return [slice(n, sum(widths), len(layers)) for n in range(len(layers))]


def cut_columns(layer: Layer, cut: Cut, known: Sequence[int | None] = ()) -> list[slice]:
    """The outputs of ``layer`` that each module of ``cut`` has.

    ``known`` has the width of each module's adapter, or None where a module has no adapter.
    """
    outputs = layer.size("o")
    count = len(cut.names)
    if "b" in layer.roles:
        if count != layer.size("b") or cut.widths is not None:
            raise InputError(
                f"rename: for {layer.name}, expected a list with a name for each of its "
                f"{layer.size('b')} matrices, found {count}{' with widths' if cut.widths else ''}."
            )
        return [slice(0, outputs)] * count
    if cut.widths is not None:
        if sum(cut.widths) != outputs:
            raise InputError(
                f"rename: for {layer.name}, expected widths that add up to its {outputs} outputs, "
                f"found {list(cut.widths)}."
            )
        return side_by_side(cut.widths)
    if outputs % count == 0 and set(known) <= {None, outputs // count}:
        return side_by_side([outputs // count] * count)
    if not any(known):
        raise InputError(
            f"rename: for {layer.name}, expected a number of names that divides its {outputs} "
            f"outputs, found {count}. For unequal parts, return a mapping from names to widths."
        )
    return side_by_side(_completed(layer, cut, known))


def _completed(layer: Layer, cut: Cut, known: Sequence[int | None]) -> list[int]:
    """Neighbours without adapters share the outputs that are left, since no update is theirs."""
    widths = [width or 0 for width in known]
    absent = [n for n, width in enumerate(known) if width is None]
    left = layer.size("o") - sum(widths)
    found = dict(zip(cut.names, known, strict=True))
    if left < len(absent) or (left and not absent):
        raise MismatchError(
            f"{layer.name}: expected adapters that fit its {layer.size('o')} outputs, found the "
            f"widths {found}. The adapter is for another model."
        )
    if absent and absent[-1] - absent[0] >= len(absent):
        raise MismatchError(
            f"{layer.name}: the adapters' widths {found} do not tell where each lies among its "
            f"{layer.size('o')} outputs. Have rename= return a mapping from names to widths."
        )
    if absent:
        for n, share in zip(absent, np.array_split(range(left), len(absent)), strict=True):
            widths[n] = len(share)
    return widths
