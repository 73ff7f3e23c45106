"""Quantized Hugging Face directories with random codes and scales, written with NumPy alone."""

import json
import math

import ml_dtypes
import numpy as np
import pytest

import jaxrefit as jr
from jaxrefit.files import safetensors_io

BF16 = ml_dtypes.bfloat16
E4M3 = ml_dtypes.float8_e4m3fn
E8M0 = ml_dtypes.float8_e8m0fnu
SIDE = 16  # Of fp8's blocks.

FP8 = {"quant_method": "fp8", "weight_block_size": [SIDE, SIDE]}


def compressed_tensors(layout, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "symmetric": True, **weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"g": group}}


INT4 = compressed_tensors("pack-quantized", type="int", strategy="group", group_size=16)
NVFP4 = compressed_tensors(
    "nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16
)
# The config of each kind of checkpoint, and the dtype of its scales.
KINDS = {
    "fp8": (FP8, np.float32),
    "fp8-bfloat16": (FP8, BF16),
    "fp8-ue8m0": (FP8 | {"scale_fmt": "ue8m0"}, np.float32),
    "fp8-e8m0": (FP8 | {"scale_fmt": "ue8m0"}, E8M0),
    "mxfp4": ({"quant_method": "mxfp4"}, np.uint8),
    "nvfp4": (NVFP4, E4M3),
    "int4": (INT4, BF16),
    "int4-float16": (INT4, np.float16),
}


def large(*cases):
    return [pytest.param(case, marks=pytest.mark.large) for case in cases]


def random_tensors(kind, name, shape, rng):
    """Those of one weight. Its first row of blocks has only the smallest codes, or zeros."""
    dtype = KINDS[kind][1]
    if kind.startswith("fp8"):
        bits = rng.integers(0, 256, shape, np.uint8)
        bits[bits & 127 == 127] = 128  # NaN becomes -0.
        bits[..., :SIDE, :] &= 0x83
        counts = (*shape[:-2], *(math.ceil(n / SIDE) for n in shape[-2:]))
        exponents = rng.uniform(-14, -10, counts)
        scales = 2 ** (exponents.round() if "8m0" in kind else exponents)
        return {name: bits.view(E4M3), f"{name}_scale_inv": scales.astype(dtype)}
    if kind == "mxfp4":
        experts, inputs, outputs = shape
        blocks = rng.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        scales = rng.integers(118, 124, blocks.shape[:-1], np.uint8)
        blocks[:, 0] &= 0x99
        blocks[:, 1] = scales[:, 1] = 0
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}
    rows, columns = shape
    pairs = rng.integers(0, 256, (rows, columns // 2), np.uint8)
    if kind == "nvfp4":
        pairs[0] &= 0x99
        return {
            f"{name}_packed": pairs,
            f"{name}_scale": rng.integers(1, 127, (rows, columns // 16), np.uint8).view(E4M3),
            f"{name}_global_scale": np.float32([12345.678]),
            name.replace("weight", "input_global_scale"): np.float32([rng.uniform()]),
        }
    pairs[0] = pairs[0] & 0x11 | 0x88
    return {
        f"{name}_packed": pairs.view(np.int32),
        f"{name}_scale": rng.uniform(1e-3, 1e-2, (rows, columns // 16)).astype(dtype),
        f"{name}_shape": np.int64(shape),
    }


def write_files(directory, tensors, settings, **config):
    directory.mkdir(exist_ok=True)
    (directory / "model.safetensors").unlink(missing_ok=True)
    safetensors_io.write(directory / "model.safetensors", tensors, {"format": "pt"})
    (directory / "config.json").write_text(json.dumps({"quantization_config": settings, **config}))


def write_checkpoint(directory, kind, shapes=None):
    """Returns its tensors. ``shapes`` are those of the quantized weights."""
    if shapes is None and kind == "mxfp4":
        shapes = {"mlp.experts.down_proj": (2, 64, 24)}
    shapes = shapes or {"attn.q_proj.weight": (40, 64), "attn.k_proj.weight": (40, 64)}
    rng = np.random.default_rng(0)
    tensors = {"attn.in_proj_a.weight": rng.normal(size=(4, 64)).astype(BF16)}
    for name, shape in shapes.items():
        tensors |= random_tensors(kind, name, shape, rng)
    write_files(directory, tensors, KINDS[kind][0] | {"modules_to_not_convert": ["in_proj_a"]})
    return tensors


def dequantized(directory):
    floats = jr.checkpoint.load_hf(directory, dequantize=True)
    return {name: np.array(x, np.float32) for name, x in floats.items()}


def decoded(directory, tensors, like):
    """The floats that these tensors stand for, under the config of ``like``."""
    settings = json.loads((like / "config.json").read_text())["quantization_config"]
    write_files(directory, {name: np.asarray(x) for name, x in tensors.items()}, settings)
    return dequantized(directory)
