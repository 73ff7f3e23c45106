"""Each format against an independent library: torchao, compressed-tensors or transformers."""

import ml_dtypes
import numpy as np
import pytest

import jaxrefit as jr
from jaxrefit import export as ex
from tests.export.checkpoints import (
    BF16,
    KINDS,
    SIDE,
    decoded,
    dequantized,
    write_checkpoint,
    write_files,
)
from tests.infra.zoo import linear, normal, relative_error
from tests.support import assert_same_bits

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore")]

# (outputs, inputs). In bfloat16 many weights lie exactly between two levels.
WEIGHT = (normal(64, 256) * 2 ** (2 * normal(64, 1, seed=1))).astype(BF16).astype(np.float32)


def to_torch(array):
    import torch

    array = np.array(array, order="C")
    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


def to_numpy(tensor):
    import torch

    name = str(tensor.dtype).removeprefix("torch.")
    return (
        tensor.detach().contiguous().view(torch.uint8).numpy().view(getattr(ml_dtypes, name, name))
    )


@pytest.mark.parametrize("method", ["mxfp4", "mxfp8"])
def test_torchao_gives_the_same_mx_codes_scales_and_values(method):
    import torch
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

    kernel = jr.quantize_linear_layers(linear(WEIGHT.T), method=method).kernel
    element = torch.float4_e2m1fn_x2 if method == "mxfp4" else torch.float8_e4m3fn
    scales, codes = to_mx(to_torch(WEIGHT), element, 32)
    assert_same_bits(kernel.stored[...].T, codes.view(torch.uint8).numpy())
    assert_same_bits(kernel.block32_scales[...].T, scales.view(torch.uint8).numpy())
    assert_same_bits(kernel[...].T, to_dtype(codes, scales, element, 32, torch.float32).numpy())


def test_torchao_gives_the_same_nvfp4_codes_scales_and_values():
    import torch
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    kernel = jr.quantize_linear_layers(linear(WEIGHT.T), method="nvfp4").kernel
    global_scale = kernel.nvfp4_global_scale[...].item()
    assert 0.5 < global_scale * abs(WEIGHT).max() / (6 * 448) <= 1
    theirs = NVFP4Tensor.to_nvfp4(to_torch(WEIGHT), per_tensor_scale=torch.tensor(1 / global_scale))
    assert_same_bits(kernel.block16_scales[...].T, theirs.scale.view(torch.uint8).numpy())
    assert_same_bits(kernel.stored[...].T, theirs.qdata.view(torch.uint8).numpy())
    # torchao multiplies by the global scale's reciprocal, which may round the last bit otherwise.
    np.testing.assert_allclose(kernel[...].T, theirs.dequantize(torch.float32).numpy(), rtol=3e-7)


def their_codec(kind):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    settings = KINDS[kind][0]
    scheme = QuantizationScheme(**settings["config_groups"]["g"])
    return BaseCompressor.get_value_from_registry(settings["format"]), scheme


def their_values(kind, name, tensors):
    """The weight, as the library that owns the format decodes it."""
    import torch
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    own = {k.removeprefix(name): to_torch(x) for k, x in tensors.items() if k.startswith(name)}
    if kind == "mxfp4":
        return convert_moe_packed_tensors(own["_blocks"], own["_scales"], dtype=torch.float32)
    if kind.startswith("fp8"):
        return Fp8Dequantize(None)._dequantize_one(own[""], own["_scale_inv"], torch.float32)
    codec, scheme = their_codec(kind)
    return codec.decompress({f"weight{k}": x for k, x in own.items()}, scheme)["weight"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_and_an_export_decode_to_the_same_values(tmp_path, kind):
    name = "experts.down_proj" if kind == "mxfp4" else "proj.weight"
    shape = (2, 64, 24) if kind == "mxfp4" else (3 * SIDE, 4 * SIDE)
    tensors = write_checkpoint(tmp_path, kind, {name: shape})
    floats = dequantized(tmp_path)
    exported = ex.quantize_like(tmp_path)(floats | {name: normal(*shape) / 50})
    served = decoded(tmp_path / "served", exported, like=tmp_path)
    for stored, ours in [(tensors, floats), (exported, served)]:
        theirs = to_numpy(their_values(kind, name, stored))
        np.testing.assert_array_equal(ours[name].astype(theirs.dtype), theirs)


@pytest.mark.parametrize("preset", ["W4A16", "NVFP4A16"])
def test_a_model_that_compressed_tensors_made_keeps_its_bits_and_loads_after_a_step(
    tmp_path, preset
):
    import torch
    import transformers
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config).to(torch.bfloat16).requires_grad_(False)
    settings = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, settings)
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            options = layer.quantization_scheme.weights
            global_scale = None
            if preset == "NVFP4A16":
                global_scale = generate_gparam(layer.weight.min(), layer.weight.max())
                layer.weight_global_scale.data = global_scale
            groups = layer.weight.unflatten(-1, (-1, options.group_size))
            scales, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), options, global_scale)
            layer.weight_scale.data = scales.to(layer.weight_scale.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(base := tmp_path / "base")
    compressor.update_config(base)

    from safetensors.torch import load_file

    tensors = {name: to_numpy(x) for name, x in load_file(base / "model.safetensors").items()}
    floats = dequantized(base)
    quantize = ex.quantize_like(base)
    assert_same_bits(quantize({name: x.astype(BF16) for name, x in floats.items()}), tensors)

    floats = {name: x + normal(*x.shape) / 100 for name, x in floats.items()}
    jr.Publisher(tmp_path / "store", export=quantize).publish(floats)
    ex.save_version(tmp_path / "store", tmp_path / "out", like=base)
    options = transformers.CompressedTensorsConfig(run_compressed=False)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", quantization_config=options
    ).state_dict()
    for name, ours in dequantized(tmp_path / "out").items():
        np.testing.assert_array_equal(ours.astype(BF16), to_numpy(loaded[name]))
        assert relative_error(ours, floats[name]) < 0.13


def test_transformers_loads_an_exported_gpt_oss(tmp_path):
    import torch
    import transformers

    from tests.export.checkpoints import random_tensors

    sizes = {"hidden_size": 64, "intermediate_size": 32, "head_dim": 8, "vocab_size": 8}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.GptOssConfig(**sizes, **counts, num_local_experts=4)
    torch.manual_seed(0)
    model = transformers.GptOssForCausalLM(config).to(torch.bfloat16)
    floats = {name: to_numpy(x) for name, x in model.state_dict().items()}
    tensors = dict(floats)
    for name in [x for x in floats if x.endswith("_proj")]:
        tensors |= random_tensors("mxfp4", name, tensors.pop(name).shape, np.random.default_rng(0))
    write_files(tmp_path / "base", tensors, {"quant_method": "mxfp4"}, **config.to_dict())

    jr.Publisher(tmp_path / "store", export=ex.quantize_like(tmp_path / "base")).publish(floats)
    ex.save_version(tmp_path / "store", tmp_path / "out", like=tmp_path / "base")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", quantization_config=transformers.Mxfp4Config(dequantize=True)
    ).state_dict()
    for name, ours in dequantized(tmp_path / "out").items():
        np.testing.assert_array_equal(ours, loaded[name].float().numpy())
        assert np.allclose(ours, np.float32(floats[name]), atol=0.02)
