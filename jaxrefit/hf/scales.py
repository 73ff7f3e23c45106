"""Finds the scales of quantized weights, which ``dtype=`` must not round.

They are told by their names, so that a module, its state and a plain dict give the same answer.
A name such as ``scale`` also belongs to ordinary weights, so it counts only beside the codes of a
quantized weight.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

# jaxrefit's own names, those of fp8 and compressed-tensors checkpoints, and those of Flax's fp8.
_ALWAYS = re.compile(
    r"block\d+_scales|nvfp4_global_scale|held_(block|global)_scales|fp8_amax|"
    r"weight_(scale|scale_inv|scale_2|global_scale)|\w+_amax_history"
)
# As in GPTQ, AWQ, MLX, bitsandbytes, Qwix, AQT and the input scales of fp8 checkpoints.
_BESIDE_CODES = re.compile(
    r"(?:(?P<weight>\w+?)_)?"
    r"(?:scales?|scale_inv|scale_ub|global_scale|zero_point|biases|absmax|quant_map|SCB)"
)
_ACTIVATIONS = {"input", "output", "activation", "act", "weight", "nested", None}
_CODES = {"weight", "qweight", "weight_packed", "kernel", "embedding", "qvalue"}
# An attention layer keeps these one level above its quantized projections.
_KV_CACHE = re.compile(r"(q|k|v|kv|prob)_scale")


def find_scales(names: Sequence[str], dtypes: Sequence[np.dtype | None]) -> list[bool]:
    """For each dotted name of a tree, whether that leaf is quantization state.

    >>> names = ["proj.weight", "proj.scale", "norm.scale"]
    >>> find_scales(names, [np.dtype(np.int8), np.dtype(np.float32), np.dtype(np.float32)])
    [False, True, False]
    """
    codes: dict[str, set[str]] = defaultdict(set)  # The quantized children of each parent.
    for name, dtype in zip(names, dtypes, strict=True):
        if _holds_codes(dtype):
            parent, _, key = name.rpartition(".")
            codes[parent].add(key)
    quantized_layers = {parent for parent, keys in codes.items() if keys & _CODES}
    above_layers = {layer.rpartition(".")[0] for layer in quantized_layers}

    def is_scale(name: str) -> bool:
        parent, _, key = name.rpartition(".")
        if key.isdigit():  # AQT keeps a list of scales.
            parent, _, key = parent.rpartition(".")
        if _ALWAYS.fullmatch(key):
            return True
        if _KV_CACHE.fullmatch(key) and (parent in above_layers or parent in quantized_layers):
            return True
        match = _BESIDE_CODES.fullmatch(key)
        if match is None:
            return False
        weight, siblings = match["weight"], codes.get(parent, set())
        if weight in siblings or f"{weight}_blocks" in siblings:
            return True
        # bitsandbytes names its state under the weight itself: `proj.weight.absmax`.
        layer = parent.removesuffix(".weight")
        return weight in _ACTIVATIONS and layer in quantized_layers

    return [is_scale(name) for name in names]


def _holds_codes(dtype: np.dtype | None) -> bool:
    """Integers, into which several codes may be packed, and the types of one byte."""
    return isinstance(dtype, np.dtype) and (
        dtype.kind in "iu" or (dtype.itemsize == 1 and dtype.kind != "b")
    )
