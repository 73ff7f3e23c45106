"""Quantization and LoRA folding for plain trees, which have no layers to say what a leaf is.

The name of a leaf tells instead: Linen's ``kernel`` has its inputs first, and the ``weight`` of
Equinox and of PyTorch has its outputs first.
"""

import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
from flax import nnx
from flax.core.meta import AxisMetadata

from jaxrefit.arrays.jax_compat import PyTree
from jaxrefit.arrays.weights import Flat, flatten, to_path
from jaxrefit.core.dtypes import Shape
from jaxrefit.core.errors import InputError, MismatchError
from jaxrefit.infra.compressed import is_float_matrix, is_spared
from jaxrefit.infra.lora import algebra
from jaxrefit.infra.lora.scales import scales_by_path
from jaxrefit.infra.placement import compute, sharding_of
from jaxrefit.infra.quantization import QuantizedArray
from jaxrefit.infra.surgery import Pattern, Site, select

_LINEAR = re.compile(r"(.*\.)?kernel|(?!.*embed)(.*\.)?weight")
_FACTOR = re.compile(
    r"(?P<weight>.+)_lora(?P<node>\.lora)?_a|(?P<layer>(.*?\.)??)(?P<lora>lora\.)?lora_a"
)
_WEIGHT_NAMES = ("kernel", "weight", "embedding", "w", "input_embedding")


def quantize_tree(tree: PyTree, method: str, block_size: int, pattern: Pattern | None) -> PyTree:
    flat = flatten(tree)
    leaves = list(flat.leaves)
    for n, name in choose_matrices(flat, pattern, _LINEAR.fullmatch, "a `kernel` or a `weight`"):
        shape, key = leaves[n].shape, name.rpartition(".")[2]
        inputs = range(1 - len(shape), 0) if key == "weight" else range(-len(shape), -1)
        axis = -1 if key.endswith("embedding") else max(reversed(inputs), key=shape.__getitem__)
        # The axes before a kernel's blocks are taken to count layers or experts.
        matrix_axes = tuple(range(axis if key == "kernel" else -len(shape), 0))
        leaves[n] = QuantizedArray.of(name, leaves[n], method, axis, block_size, matrix_axes)
    return flat.rebuild(leaves)


def dequantize_tree(tree: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(tree, lambda x: isinstance(x, QuantizedArray))
    if not any(isinstance(leaf, QuantizedArray) for leaf in leaves):
        raise InputError(
            "dequantize: expected a tree from export.quantize, found nothing quantized."
        )
    dense = [x.get_value() if isinstance(x, QuantizedArray) else x for x in leaves]
    return jax.tree.unflatten(structure, dense)


def choose_matrices(
    flat: Flat, pattern: Pattern | None, is_usual: Callable[[str], object], usual: str
) -> list[tuple[int, str]]:
    """The number and the name of each chosen matrix. A pattern may match it or its layer."""
    matrices = []
    for n, (leaf, (path, *_)) in enumerate(zip(flat.leaves, flat.paths, strict=True)):
        keys = tuple(".".join(path).split("."))
        is_weight = not (is_spared(keys) or "lora_" in keys[-1] or keys[-1].endswith("_scale_inv"))
        if is_weight and is_float_matrix(leaf) and leaf.dtype.itemsize > 1:
            matrices.append(Site([keys, keys[:-1]], (n, ".".join(keys))))
    if pattern is not None and matrices:
        return [site.module for site in select(matrices, pattern, "quantization_pattern")]
    if chosen := [site.module for site in matrices if is_usual(site.module[1])]:
        return chosen
    raise InputError(
        f"Expected a floating-point matrix to quantize that is {usual}, found none. "
        "Choose others with quantization_pattern."
    )


def fold_tree(tree: PyTree, alpha: float | None, axes: Mapping[str, str]) -> PyTree:
    flat, scales = flatten(tree), {k.replace('"', ""): x for k, x in scales_by_path(tree)}
    leaves, removed = list(flat.leaves), set()
    numbers = {".".join(paths[0]): n for n, paths in enumerate(flat.paths)}
    unused = set(axes)
    for name_a in numbers:
        if not (match := _FACTOR.fullmatch(name_a)):
            continue
        name_b = f"{name_a[:-1]}b"
        names = (
            [match["weight"]] if match["weight"] else [match["layer"] + x for x in _WEIGHT_NAMES]
        )
        name = next((x for x in names if x in numbers), None)
        if name is None or name_b not in numbers:
            raise InputError(
                f"{name_a}: expected {name_b} and a weight of floats ({', '.join(names)}) "
                "beside it. Fold before you quantize, or give export.fold_lora the module."
            )
        if f"{name_a.removesuffix('lora_a')}magnitude_offset" in numbers:
            raise InputError(f"{name_a}: to fold DoRA, give export.fold_lora the module.")
        weight, a, b = (flat.leaves[numbers[x]] for x in (name, name_a, name_b))
        pattern = next((x for x in axes if re.search(x, name)), None)
        unused.discard(pattern)
        roles, rank, transposed = _geometry(name, weight, a, b, axes.get(pattern or ""))
        scale = _scale(name, alpha, rank, scales.get(name_b))
        options: dict[str, Any] = {
            "roles": roles,
            "rank": rank,
            "transposed": transposed,
            "scale": scale,
        }
        leaves[numbers[name]] = compute(_folded, [weight, a, b], sharding_of(weight), **options)
        has_node = match["node"] or match["lora"]
        removed |= {name_a, name_b, *([name_a.rpartition(".")[0]] if has_node else [])}
    if not removed:
        raise InputError(
            "Expected adapters in the tree, found none. They are `lora_a` and `lora_b` beside a "
            "weight, or `<weight>_lora_a` and `<weight>_lora_b`."
        )
    if unused:
        raise InputError(f"axes: {min(unused)!r} applies to no weight that has an adapter.")
    return _without(flat.rebuild(leaves), removed, "")


def _scale(name: str, alpha: float | None, rank: int, known: float | None) -> float:
    """An adapter's scale, from the user's ``alpha`` or from the ``known`` one of its tree."""
    if known is None:
        if alpha is None:
            raise InputError(
                f"lora_alpha: expected the trainer's alpha for {name}, found None. A tree of "
                "arrays does not hold the scale of its adapters, which is lora_alpha / rank."
            )
        return alpha / rank
    if alpha is not None and not math.isclose(alpha / rank, known):
        raise InputError(
            f"lora_alpha: expected None or {known * rank:g}, which gives the scale that {name} was "
            f"trained with, found {alpha:g}."
        )
    return known


def _geometry(name: str, weight: Any, a: Any, b: Any, roles: str | None) -> tuple[str, int, bool]:
    """The roles of a weight's axes, the rank, and whether the factors are PyTorch's way round."""
    shape, is_torch = weight.shape, name.rpartition(".")[2] == "weight"
    if roles is not None or is_torch:
        options = [roles or "oi"]
    else:
        options = ["i" * i + "o" * (n - i) for n in range(2, len(shape) + 1) for i in range(1, n)]
    for option in options:
        if len(option) > len(shape) or min(a.ndim, b.ndim) < 2:
            continue
        rank, swapped = a.shape[-2], tuple((*x.shape[:-2], *x.shape[:-3:-1]) for x in (a, b))
        if option == "oi" and swapped == _factor_shapes(shape, option, rank):
            return option, rank, True
        if roles is None and is_torch and shape[-1] == shape[-2]:
            break  # The update could be `a @ b` or its transpose.
        rank, count = a.shape[-1], len(shape) - len(option) + option.count("b")
        whole_a, whole_b = _factor_shapes(shape, option, rank)
        flat_a = (*whole_a[:count], math.prod(whole_a[count:-1]), rank)
        flat_b = (*whole_b[: count + 1], math.prod(whole_b[count + 1 :]))
        if a.shape in (whole_a, flat_a) and b.shape in (whole_b, flat_b):
            return option, rank, False
    raise MismatchError(
        f"{name}: its shape {shape} does not tell how factors of shape {a.shape} and {b.shape} fit "
        "it. If they are (inputs, rank) and (rank, outputs), name its axes, as in "
        "axes={'q_einsum': 'oio'}."
    )


def _factor_shapes(shape: Shape, roles: str, rank: int) -> tuple[Shape, Shape]:
    """The shapes of ``a`` and ``b``, for a weight whose axes for ``scan`` lead."""
    stack, own = shape[: -len(roles)], shape[-len(roles) :]
    batch, inputs, outputs = (
        [n for n, letter in zip(own, roles, strict=True) if letter == role] for role in "bio"
    )
    return (*stack, *batch, *inputs, rank), (*stack, *batch, rank, *outputs)


def _folded(
    weight: jax.Array,
    a: jax.Array,
    b: jax.Array,
    *,
    roles: str,
    rank: int,
    transposed: bool,
    scale: float,
) -> jax.Array:
    a, b = (a.mT, b.mT) if transposed else (a, b)
    shape_a, shape_b = _factor_shapes(weight.shape, roles, rank)
    factors = algebra.Factors(a.reshape(shape_a), b.reshape(shape_b), None)
    return algebra.folded(weight, factors, roles=roles, scale=scale)


def _without(node: Any, removed: Collection[str], prefix: str) -> Any:
    """A tree less some dotted paths. Where a field cannot be dropped, as in Equinox, it is None."""
    children, structure = jax.tree.flatten_with_path(node, lambda x: x is not node)
    if isinstance(node, nnx.Variable | AxisMetadata) or any(not keys for keys, _ in children):
        return node
    kept = {}
    for keys, child in children:
        name = prefix + ".".join(to_path(keys))
        kept[keys] = None if name in removed else _without(child, removed, f"{name}.")
    if not isinstance(node, Mapping):
        return jax.tree.unflatten(structure, list(kept.values()))
    items = {k[0].key: x for k, x in kept.items() if prefix + ".".join(to_path(k)) not in removed}
    return type(node)(items)  # type: ignore[call-arg]
