"""Finds the layer for each adapter in a PEFT directory."""

import dataclasses
import difflib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from flax import nnx

from jaxrefit.core.errors import MismatchError
from jaxrefit.infra.layers import (
    Layer,
    check_unwrapped,
    known_weights,
)
from jaxrefit.infra.lora.adapter import Adapter, Seed, Settings
from jaxrefit.infra.lora.peft_format import (
    BASE,
    LINEAR,
    LowRank,
    PeftConfig,
    Rename,
    Tensors,
    as_head,
    from_tensors,
    join_matrices,
    join_outputs,
    names_of,
    numbered,
    packed_with,
    to_factors,
)
from jaxrefit.infra.lora.peft_fused import (
    Cut,
    cut_columns,
    joined_columns,
    nesting_order,
)
from jaxrefit.infra.lora.peft_whole import (
    Parameter,
    changed_base,
    parameters_of,
)
from jaxrefit.infra.surgery import Site


class Packing(NamedTuple):
    """How a file holds packed experts.

    Attributes:
        interleaved: Whether weights that share a parameter take turns in its outputs.
        as_transformers: Whether a module's parameters are nested in the order of transformers.
            In version 1 they are in the order of the model's own weights.
    """

    interleaved: bool
    as_transformers: bool


class Loader:
    """``_modules`` holds the file's adapters that have no layer yet."""

    def __init__(
        self,
        config: PeftConfig,
        modules: dict[str, Tensors],
        rename: Rename | None,
        tied_head: str | bool | None,
        dtype: np.dtype,
        seed: Seed,
        packing: Packing,
    ) -> None:
        self._packing = packing
        self._config, self._modules, self._rename = config, modules, rename
        self._tied_head, self._dtype, self._seed = tied_head, dtype, seed
        self._packed: dict[str, LowRank] = {}  # Several of our weights may share one of these.

    def load(self, model: nnx.Module, more: Sequence[Layer] = ()) -> list[tuple[Layer, Adapter]]:
        """``more`` are weights of ``model`` to consider beside those of a registered type."""
        weights = [*known_weights(model), *((x.site, x.attribute) for x in more)]
        unique = {(id(site.module), attribute): (site, attribute) for site, attribute in weights}
        loaded, known = [], []
        in_order = list(unique.values())
        if self._packing.as_transformers:  # Parameters of one shape are told apart by this alone.
            in_order.sort(key=self._nesting_order)
        for site, attribute in in_order:
            for name in names_of(site, attribute, self._rename):
                first = [numbered(x, 0) for x in ([name] if isinstance(name, str) else name.names)]
                known += first
                if any(map(self._has, first)):
                    layer = Layer.at(site, attribute)
                    loaded.append((layer, self._adapter(layer, name)))
                    break
        if self._modules:
            name = min(self._modules)
            raise MismatchError(
                f"No layer takes the adapter of {name}, one of {len(self._modules)} left. "
                f"The nearest names are {difflib.get_close_matches(name, known, 3, 0)}. Map the "
                "model's paths with rename=. A tied head can only share its embedding's adapter."
            )
        check_unwrapped(model, [layer.site for layer, _ in loaded])
        return loaded

    def _nesting_order(self, weight: tuple[Site, str]) -> int:
        site, attribute = weight
        name = names_of(site, attribute, self._rename)[0]
        return nesting_order(name) if isinstance(name, str) else 0

    def _has(self, name: str) -> bool:
        return name in self._packed or bool(self._keys(name))

    def _keys(self, name: str) -> list[str]:
        """Where the file may hold an adapter. That of a parameter is under its module's name."""
        if not (self._config.targets_parameter(name) or name.endswith(".weight")):
            return [name] if name in self._modules else []
        wrappers = (name.rpartition(".")[0] + ".base_layer" * depth for depth in range(8, -1, -1))
        return [key for key in wrappers if key in self._modules]

    def _adapter(self, layer: Layer, name: str | Cut) -> Adapter:
        widths = self._widths(name) if isinstance(name, Cut) and "b" not in layer.roles else []
        table = self._modules.get(name) if layer.is_embedding and isinstance(name, str) else None
        stack = [self._one_layer(layer, name, n) for n in range(math.prod(layer.stack))]
        found = [one for one in stack if one is not None]
        if len(found) < len(stack) or len({one.settings for one in found}) > 1:
            raise MismatchError(
                f"{layer.site.name}: expected an adapter of one rank and alpha for each of its "
                f"{len(stack)} stacked layers, under a name from rename= with * for the number."
            )
        settings = found[0].settings
        if table is not None and self._tied_head is not False:
            settings = dataclasses.replace(
                settings, lookup_only=not self._take_head(layer, table, settings)
            )
        adapter = Adapter(layer, settings, to_factors(layer, found, self._dtype), self._seed)
        if widths and any(width and width * len(widths) != layer.size("o") for width in widths):
            adapter.peft_widths = tuple(widths)
        adapter.eval()
        return adapter

    def _widths(self, cut: Cut, n: int = 0) -> list[int | None]:
        """The outputs of each module's adapter in the file, or None where it has none."""
        widths = []
        for name in cut.names:
            factor = self._modules.get(numbered(name, n), {}).get(LINEAR[1])
            widths.append(len(factor) if factor is not None and factor.ndim == 2 else None)
        return widths

    def _one_layer(self, layer: Layer, name: str | Cut, n: int) -> LowRank | None:
        if isinstance(name, Cut):
            if not any(self._has(numbered(part, n)) for part in name.names):
                return None
            columns = cut_columns(layer, name, self._widths(name, n))
            parts = [
                self._take(numbered(part, n), layer, n, 1, own)
                for part, own in zip(name.names, columns, strict=True)
            ]
            return join_matrices(parts) if "b" in layer.roles else join_outputs(parts, columns)
        joined = packed_with(layer, name, self._rename)
        key = numbered(name, n)
        outputs = sum(x.size("o") for x in joined)
        whole = self._packed.get(key) if "*" in name or not n else None
        whole = whole or self._take(key, layer, n, layer.size("b"), slice(0, outputs))
        if whole is None or len(joined) == 1:
            return whole
        self._packed[key] = whole
        columns = joined_columns(joined, self._packing.interleaved)
        return whole.outputs(columns[[x.attribute for x in joined].index(layer.attribute)])

    def _take(self, name: str, layer: Layer, n: int, matrices: int, rows: slice) -> LowRank | None:
        """Removes a module's adapter from the file's. ``rows`` are the outputs that it has."""
        keys, shape = self._keys(name), (rows.stop - rows.start, layer.size("i"))
        if not keys:
            return None

        def fits(key: str) -> bool:  # The file does not say which parameter a wrapper is for.
            a, b = (self._modules[key].get(suffix, np.zeros(0)).shape for suffix in LINEAR)
            return (*b[:1], *a[1:]) == shape

        key = next(filter(fits, keys), keys[0])
        if (
            matrices > 1
            and self._config.may_swap_experts
            and (shape[0] == shape[1] or not fits(key))
        ):
            raise MismatchError(
                f"{name}: PEFT before 0.19 may have stored this adapter with its inputs and "
                "outputs swapped. Merge it in that release, and load the merged weights."
            )
        tensors = self._modules.pop(key)
        settings = self._config.settings(name if self._config.targets_parameter(name) else key)
        adapter = from_tensors(key, tensors, settings, layer, matrices, shape[0])
        _check_base(key, tensors, layer, n, slice(None) if layer.is_embedding else rows)
        return adapter

    def _take_head(self, layer: Layer, embedding: Tensors, settings: Settings) -> bool:
        """Removes the head's adapter from the file's, if it is the embedding's, transposed."""
        name = self._tied_head
        if not isinstance(name, str) or name not in self._modules:
            return False
        head, twin = self._modules[name], as_head(embedding)
        if self._config.settings(name) != settings or head.keys() - set(BASE) != twin.keys():
            return False
        if not all(np.array_equal(head[key], twin[key]) for key in twin):
            return False
        _check_base(name, self._modules.pop(name), layer, 0, slice(None))
        return True


def _check_base(name: str, tensors: Tensors, layer: Layer, n: int, rows: slice) -> None:
    """PEFT would load a stored copy of a base weight over the model's own."""
    for suffix in set(BASE) & set(tensors):
        ours: Parameter | None = Parameter.of_layer(layer)
        if suffix == BASE[1]:
            ours = parameters_of(layer.site, stacked=False).get("bias")
        if ours is None or not ours.holds(tensors[suffix], n, rows):
            raise changed_base(f"{name}.{suffix}", layer.site)
