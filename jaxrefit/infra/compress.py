"""Swaps the weights of a model for compressed ones, and back."""

from collections.abc import Callable, Sequence
from typing import Any

from flax import nnx

from jaxrefit.core.errors import InputError
from jaxrefit.core.progress import progress
from jaxrefit.infra.compressed import CompressedWeight
from jaxrefit.infra.kinds import Layer, known_sites
from jaxrefit.infra.surgery import Pattern, replace_everywhere, select


def replace_weights(
    model: nnx.Module,
    layers: Sequence[Layer],
    convert: Callable[[Layer], Any],
    description: str,
    verbose: bool,
) -> None:
    """A tied weight is converted once, and for all its uses."""
    replacements = {}
    for layer in progress(layers, description, verbose=verbose):
        if id(layer.weight) not in replacements:
            replacements[id(layer.weight)] = convert(layer)
    replace_everywhere(model, replacements)


def decompress(
    model: nnx.Module, kind: type[CompressedWeight], pattern: Pattern | None, argument: str
) -> None:
    found = [
        site
        for site in known_sites(model)
        if any(isinstance(value, kind) for value in vars(site.module).values())
    ]
    if not found:
        raise InputError(f"model: expected a layer with a {kind.__name__}, found none.")
    chosen = found if pattern is None else select(found, pattern, argument)

    def dense(layer: Layer) -> nnx.Variable:
        assert isinstance(layer.weight, CompressedWeight)
        return layer.weight.as_variable(layer.weight.get_value())

    replace_weights(model, [Layer.at(site) for site in chosen], dense, "restoring", True)
