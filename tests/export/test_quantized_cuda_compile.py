"""XLA's CUDA compiler builds `quantize_like` for eight H100s, at the shapes of a 70B decoder."""

import json
import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from benchmarks.decoders import DECODERS
from jaxrefit import export as ex
from jaxrefit.files import safetensors_io
from tests.delta.device_programs import COLLECTIVES
from tests.delta.test_cuda_compile import h100s
from tests.export.checkpoints import BF16, E4M3, FP8, NVFP4, compressed_tensors

pytestmark = pytest.mark.cuda

SETTINGS = {
    "fp8": FP8 | {"weight_block_size": [128, 128]},
    "fp8-ue8m0": FP8 | {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"},
    "int4": compressed_tensors("pack-quantized", group_size=128),
    "nvfp4": NVFP4,
    "mxfp4": {"quant_method": "mxfp4"},
}
WIDTH, HIDDEN = DECODERS["70B"].width, DECODERS["70B"].hidden


def stored(kind, shape):
    """The shape and dtype of each tensor of the weight `p.weight`."""
    rows, columns = shape[-2:]
    if kind.startswith("fp8"):
        return {"": (shape, E4M3), "_scale_inv": ((rows // 128, columns // 128), np.float32)}
    if kind == "mxfp4":
        blocks = (shape[0], columns, rows // 32)
        return {"_blocks": ((*blocks, 16), np.uint8), "_scales": (blocks, np.uint8)}
    if kind == "int4":
        return {
            "_packed": ((rows, columns // 8), np.int32),
            "_scale": ((rows, columns // 128), BF16),
            "_shape": ((2,), np.int64),
        }
    return {
        "_packed": ((rows, columns // 2), np.uint8),
        "_scale": ((rows, columns // 16), E4M3),
        "_global_scale": ((1,), np.float32),
    }


def compiled(directory, kind, shape, axis, dtype):
    """The program for one weight, with the checkpoint's scales as arguments, as a publish has."""
    tensors = {f"p.weight{end}": np.zeros(*info) for end, info in stored(kind, shape).items()}
    safetensors_io.write(directory / "model.safetensors", tensors, {})
    (directory / "config.json").write_text(json.dumps({"quantization_config": SETTINGS[kind]}))
    spec = [None] * len(shape)
    spec[axis] = "x"
    sharding = NamedSharding(h100s(), PartitionSpec(*spec))
    weight = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
    transform = ex.quantize_like(directory)

    def codes_and_scales(weight):
        tensors = transform({"p.weight": weight})
        return [x for name, x in tensors.items() if not name.endswith("_shape")]

    traced = jax.make_jaxpr(codes_and_scales)(weight)
    program = jax.jit(lambda weight, held: jax.core.eval_jaxpr(traced.jaxpr, held, weight))
    held = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in traced.consts]
    return program.trace(weight, held).lower().compile()


@pytest.mark.parametrize(("axis", "dtype"), [(-2, np.float32), (-1, BF16)])
@pytest.mark.parametrize("kind", SETTINGS)
def test_no_weight_is_gathered_and_scratch_is_small(tmp_path, kind, axis, dtype):
    shape = (8, WIDTH, HIDDEN // 8) if kind == "mxfp4" else (HIDDEN, WIDTH)
    program = compiled(tmp_path, kind, shape, axis, dtype)
    scratch = program.memory_analysis().temp_size_in_bytes / (math.prod(shape) / 8)
    lines = [x for x in program.as_text().splitlines() if COLLECTIVES.search(x.partition("%")[2])]
    print(f"{kind}: {scratch:.2f} bytes of scratch for each weight, {len(lines)} collective lines")
    for line in lines:  # NVFP4's global scale covers all shards, which agree on one number.
        assert kind == "nvfp4" and re.search(r"= \(?f32\[(1,1|1|)\]", line), line
    assert scratch < (3.5 if kind == "mxfp4" else 1)  # gpt-oss's files need a transpose.


def test_blocks_that_span_shards_do_need_a_collective(tmp_path):
    program = compiled(tmp_path, "fp8", (512, WIDTH), 0, np.float32)
    assert COLLECTIVES.search(program.as_text())
