"""Transforms from floats under Hugging Face names to the tensors of a quantized checkpoint."""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import lax

from jaxrefit.arrays.weights import flatten
from jaxrefit.checkpoint.hf_names import can_cast
from jaxrefit.core.dtypes import DTYPES, Shape
from jaxrefit.core.errors import MismatchError, check_count, listed, one_sided
from jaxrefit.core.patterns import Patterns, chosen, patterns_of
from jaxrefit.core.progress import progress
from jaxrefit.export.mapping import Transform, converted, label
from jaxrefit.export.names import Named, nested
from jaxrefit.export.trees import choose_matrices
from jaxrefit.files.access import resolve
from jaxrefit.files.buckets import PathLike
from jaxrefit.hf.dequantized import DequantizingReader
from jaxrefit.hf.quantized import is_calibration
from jaxrefit.hf.ties import tied_heads, twins_of
from jaxrefit.infra import elements
from jaxrefit.infra.placement import Placement, compute
from jaxrefit.infra.quantization import check_finite
from jaxrefit.infra.quantizers import Quantizer, Scales, for_checkpoint
from jaxrefit.infra.rounding import HELD
from jaxrefit.infra.surgery import Pattern, compile_patterns

# The projections of a Hugging Face model and its packed experts, less what fp8 checkpoints keep in
# floats: the head, the routers, a vision tower and the narrow gates of linear attention.
_PROJECTION = re.compile(
    r"(?!.*embed|.*\b(lm_head|gate|shared_expert_gate|router|in_proj_(a|b|ba)|visual|vision_\w+)\.)"
    r"(.*\.)?(weight|experts\.\w+_proj)"
)


def quantize_like(checkpoint: PathLike, *, frozen: Patterns | None = None) -> Transform:
    """Gives the names, shapes and dtypes of a quantized Hugging Face checkpoint, from floats.

    It takes the tensors that ``checkpoint.list_hf(checkpoint, dequantize=True)`` lists. What the
    checkpoint leaves unquantized is only cast. A block keeps the checkpoint's scale for as long as
    its weights fit it, so weights that have not moved come back with the checkpoint's bits. Those
    scales are read now, and stay in host memory.

    Args:
        checkpoint: A directory or a bucket's URL. It holds block-wise fp8, gpt-oss's MXFP4, or the
            NVFP4 or int4 of ``compressed-tensors``. Another scheme is an error.
        frozen: Patterns for tensors that the weights lack, such as a vision tower's. The result
            lacks them too, so give the same patterns to ``Feed`` or ``save_version``.
    """
    patterns = [] if frozen is None else patterns_of(frozen, "frozen")
    with DequantizingReader(resolve(checkpoint)) as files:
        return _Checkpoint(files, set(chosen(patterns, {**files.stored, **files.tensors})))


class _Checkpoint:
    """The transform of ``quantize_like``.

    Attributes:
        _floats: The tensors that it takes.
        _held: The checkpoint's scales for each of them that is quantized.
        _constants: The scales of activations, which follow from no weight.
    """

    def __init__(self, files: DequantizingReader, frozen: set[str]) -> None:
        self._where = f"quantize_like({files.directory})"
        self._config = files.config
        self._stored = files.stored
        self._weights = files.quantized
        self._frozen = frozen | {name for name, x in self._weights.items() if x.codes in frozen}
        self._floats = {name: x for name, x in files.tensors.items() if name not in self._frozen}
        self._held: dict[str, Scales] = {}
        self._constants: dict[str, Any] = {}
        for name in progress([x for x in self._floats if x in self._weights], "reading scales"):
            self._held[name] = Scales(*files.scales(name))
        for name in self._stored:
            if is_calibration(name) and name not in frozen:
                self._constants[name] = files.read(name)

    def __call__(self, weights: Any) -> dict[str, Any]:
        given = Named(weights, self._where).leaves
        floats = self._matched(given)
        global_scales = self._global_scales(floats)
        tensors = {name: given.get(name, value) for name, value in self._constants.items()}
        for name, leaf in floats.items():
            if name in self._held:
                tensors |= self._quantized(name, leaf, global_scales.get(name))
            else:
                tensors[name] = converted(leaf, self._floats[name].dtype)
        if all(len(paths[0]) == 1 for paths in flatten(weights).paths):
            return tensors
        return nested({tuple(name.split(".")): leaf for name, leaf in tensors.items()})

    def _matched(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The leaf for each tensor that is taken. Either of a tied pair serves for both."""
        twins = twins_of(tied_heads(self._config, given, self._floats))
        floats = {}
        problems = []
        for name, info in self._floats.items():
            source = name if name in given else twins.get(name, name)
            if source not in given:
                continue
            leaf = floats[name] = given[source]
            where = label(self._where, name, leaf)
            is_castable = leaf.dtype == info.dtype or can_cast(leaf.dtype, info.dtype)
            if tuple(leaf.shape) != info.shape or not is_castable:
                problems.append(f"{where} and dtype {leaf.dtype}: expected {info}")
        known = {*self._floats, *self._frozen, *self._constants}
        known |= {x for x in given.keys() & twins.keys() if floats.get(twins[x]) is given[x]}
        extra = {x for x in given.keys() - known if x.rpartition(".")[2] not in HELD}
        absent = self._floats.keys() - floats.keys()
        if absent or extra or problems:
            advice = "Give them Hugging Face's names and shapes. frozen= names what they lack."
            if any(weight.scales in extra for weight in self._weights.values()):
                advice = "They are quantized already. Load them with load_hf(dequantize=True)."
            raise MismatchError(
                f"{self._where}: the weights do not match the checkpoint:"
                + one_sided(absent, "in the checkpoint, but not in the weights", extra)
                + one_sided(extra, "in the weights, but not in the checkpoint")
                + listed(problems)
                + f"\n{advice}"
            )
        return floats

    def _global_scales(self, floats: Mapping[str, Any]) -> dict[str, Any]:
        """Siblings that share a global scale go on sharing it, since servers fuse q, k and v."""
        groups = defaultdict(list)
        for name, held in self._held.items():
            if held.matrices is not None:
                block = name.rsplit(".", 2)[0]
                groups[block, held.matrices.item()].append(name)
        scales: dict[str, Any] = {}
        for names in groups.values():
            held = Scales(None, self._held[names[0]].matrices)
            sharding = Placement.of(floats[names[0]]).derive((1, 1), [None, None]).sharding
            quantizer = for_checkpoint(self._weights[names[0]])
            arrays = [held, *(floats[name] for name in names)]
            shared = compute(_shared_scale, arrays, sharding, quantizer=quantizer)
            scales |= dict.fromkeys(names, shared)
        return scales

    def _quantized(self, name: str, leaf: Any, global_scale: Any) -> dict[str, Any]:
        weight = self._weights[name]
        quantizer = for_checkpoint(weight)
        axes = [0, 2, 1] if weight.is_transposed else [*range(leaf.ndim)]
        place = Placement.of(leaf)
        codes_axes = [*axes, None] if weight.is_transposed else axes
        codes_at = place.derive(self._stored[weight.codes].shape, codes_axes)
        scales_at = place.derive(self._stored[weight.scales].shape, axes)
        codes, scales = compute(
            _as_stored,
            [leaf, self._held[name], global_scale],
            (codes_at.sharding, scales_at.sharding),
            quantizer=quantizer,
            is_transposed=weight.is_transposed,
        )
        check_finite(name, quantizer, scales)
        tensors = {weight.codes: codes, weight.scales: scales}
        if weight.shape_tensor is not None:
            dtype = self._stored[weight.shape_tensor].dtype
            tensors[weight.shape_tensor] = _shape_tensor(weight.shape, dtype)
        if weight.global_scale is not None:
            shape = self._stored[weight.global_scale].shape
            sharding = place.derive(shape, [None] * len(shape)).sharding
            tensors[weight.global_scale] = compute(
                jnp.reshape, [global_scale], sharding, shape=shape
            )
        return tensors


def _shape_tensor(shape: Shape, dtype: np.dtype) -> jax.Array:
    """With x64 off, jit cuts an int64 constant to 32 bits, but not the result of a program."""
    with jax.enable_x64(True):
        return compute(_array_of, [], None, values=shape, dtype=dtype)


def _array_of(*, values: Shape, dtype: np.dtype) -> jax.Array:
    return jnp.stack([jnp.full((), value, dtype) for value in values])


def _shared_scale(held: Scales, *weights: jax.Array, quantizer: Quantizer) -> jax.Array:
    return functools.reduce(jnp.minimum, (quantizer.global_scale(x, held) for x in weights))


def _as_stored(
    weight: jax.Array,
    held: Scales | None = None,
    global_scale: jax.Array | None = None,
    *,
    quantizer: Quantizer,
    is_transposed: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """The codes and the blocks' scales, as the files have them."""
    codes, (scales, _) = quantizer.quantize(weight, held, global_scale)
    if quantizer.element == "e4m3":
        return lax.bitcast_convert_type(codes, jnp.float8_e4m3fn), scales
    if quantizer.element == "int4":
        return lax.bitcast_convert_type(elements.pack(codes, -1, np.uint32), np.int32), scales
    if not is_transposed:
        return elements.pack(codes, -1), scales
    return elements.pack(codes, -2).mT.reshape(*scales.mT.shape, -1), scales.mT


def fp8_blocks(*, block_size: int = 128, quantization_pattern: Pattern | None = None) -> Transform:
    """Makes a new block-wise fp8 checkpoint's tensors. To follow one, use ``quantize_like``.

    It takes tensors that have Hugging Face names. Each ``weight`` becomes ``float8_e4m3fn``. It
    gains a float32 ``weight_scale_inv``, with one number for each square block, by which that block
    is multiplied.

    >>> tensors = fp8_blocks()({"q_proj": {"weight": np.ones((256, 128))}})
    >>> tensors["q_proj"]["weight"].dtype, tensors["q_proj"]["weight_scale_inv"].shape
    (dtype(float8_e4m3fn), (2, 1))

    Args:
        block_size: The side of a block. The last block of an axis may be short.
        quantization_pattern: Chooses tensors by name. None takes every projection and expert. It
            leaves the embeddings, ``lm_head``, the routers, a vision tower, and ``in_proj_a``,
            ``in_proj_b`` and ``in_proj_ba`` of linear attention.
    """
    side = check_count("block_size", block_size, 1)
    if quantization_pattern is not None:
        compile_patterns(quantization_pattern, "quantization_pattern")
    quantizer = Quantizer(
        element="e4m3", rule="nonzero", scale_dtype=DTYPES["float32"], block=(side, side)
    )

    def transform(weights: Any) -> dict[str, Any]:
        flat = flatten(weights)
        result: dict[tuple[str, ...], Any] = {}
        for paths, leaf in zip(flat.paths, flat.leaves, strict=True):
            result |= dict.fromkeys(paths, leaf)
        ranks = {".".join(path): np.ndim(leaf) for path, leaf in result.items()}

        def is_projection(name: str) -> bool:
            rank = 2 if name.endswith("weight") else 3  # A convolution's `weight` has more axes.
            return bool(_PROJECTION.fullmatch(name)) and ranks[name] == rank

        usual = "a projection under Hugging Face names"
        for n, name in choose_matrices(flat, quantization_pattern, is_projection, usual):
            weight = flat.leaves[n]
            place = Placement.of(weight)
            scales_at = place.derive(quantizer.scales_shape(weight.shape), range(weight.ndim))
            shardings = place.sharding, scales_at.sharding
            codes, scales = compute(_as_stored, [weight], shardings, quantizer=quantizer)
            check_finite(name, quantizer, scales)
            for *parent, key in flat.paths[n]:
                result[*parent, key] = codes
                result[*parent, f"{key}_scale_inv"] = scales
        return traverse_util.unflatten_dict(result)

    return transform
