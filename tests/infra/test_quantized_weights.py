import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from scipy.stats import norm

import jaxrefit as jr
from jaxrefit.infra.elements import NF4_LEVELS
from tests.compiling import cheaply
from tests.infra.zoo import arrays, linear, normal, relative_error
from tests.support import assert_same_bits

METHODS = ["int8", "int4", "nf4", "fp8", "mxfp4", "mxfp8", "nvfp4"]


def decode_by_the_docs(kernel, method, rows, block):
    """The layout of docs/format.md, one element at a time."""
    codes = np.asarray(getattr(kernel, f"{method}_codes")[...])
    scales = np.asarray(getattr(kernel, f"block{block}_scales")[...])
    if method.startswith("mx"):
        scales = scales.view(ml_dtypes.float8_e8m0fnu)
    if method == "nvfp4":
        inverse = 1 / np.asarray(kernel.nvfp4_global_scale[...])
        scales = scales.view(ml_dtypes.float8_e4m3fn) * inverse
    scales = scales.astype(np.float32)
    result = np.zeros((rows, codes.shape[1]), np.float32)
    for i, j in np.ndindex(result.shape):
        if method in ("int8", "fp8", "mxfp8"):
            level = codes[i, j].view(np.int8 if method == "int8" else ml_dtypes.float8_e4m3fn)
        else:
            nibble = int(codes[i // 2, j]) >> 4 * (i % 2) & 15
            level = nibble - 8 if method == "int4" else NF4_LEVELS[nibble]
            if method.endswith("fp4"):
                level = np.uint8(nibble).view(ml_dtypes.float4_e2m1fn)
        result[i, j] = np.float32(level) * scales[i // block, j]
    return result


@pytest.mark.parametrize(
    ("method", "error", "share"),
    [("int8", 0.01, 0.57), ("fp8", 0.04, 0.57), ("int4", 0.13, 0.32), ("nf4", 0.11, 0.32)],
)
@cheaply()
def test_the_error_and_the_bytes_on_a_normal_kernel(method, error, share):
    kernel, x = normal(512, 512), normal(64, 512, seed=1)
    model = jr.quantize_linear_layers(linear(kernel), method=method, block_size=64)
    assert error / 2 < relative_error(model(x), x @ kernel) < error
    stored = sum(array.nbytes for array in arrays(model).values())
    assert stored == jr.storage_report(model).stored_bytes <= share * 2 * kernel.size
    assert not arrays(model, nnx.Param)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("rows", "block"), [(13, 5), (1, 256)])
def test_any_size_is_stored_as_documented_and_comes_back(method, rows, block):
    kernel = normal(rows, 3)
    model = jr.quantize_linear_layers(linear(kernel), method=method, block_size=block)
    expected = decode_by_the_docs(model.kernel, method, rows, min(block, rows))
    assert relative_error(expected, kernel) < (0.2 if method == "mxfp4" else 0.12)
    np.testing.assert_array_equal(jr.dequantize_linear_layers(model).kernel[...], expected)


def test_the_nf4_levels_are_quantiles_of_the_normal_distribution():
    edge = 1 - (1 / 30 + 1 / 32) / 2
    levels = [*-norm.ppf(np.linspace(edge, 0.5, 8)), *norm.ppf(np.linspace(0.5, edge, 9))[1:]]
    np.testing.assert_allclose(NF4_LEVELS, np.divide(levels, levels[-1]), atol=1e-6)


@pytest.mark.parametrize(("method", "block"), [("mxfp4", 32), ("mxfp8", 32), ("nvfp4", 16)])
def test_a_format_has_its_own_block_size_unless_one_is_given(method, block):
    model = jax.eval_shape(lambda: linear(normal(512, 2)))
    for options, size in [({}, block), ({"block_size": 256}, 256)]:
        quantized = jr.quantize_linear_layers(model, method=method, **options)
        assert arrays(quantized)[f"kernel.block{size}_scales"].shape == (512 // size, 2)


def test_mxfp4_rounds_ties_to_even_and_clips_as_the_specification_says():
    values = np.float32([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7.9, -0.1, -7])
    model = jr.quantize_linear_layers(linear(values[:, None] / 8), method="mxfp4")
    assert model.kernel.mxfp4_codes[:, 0].tolist() == [0x20, 0x42, 0x64, 0x76, 0xF8]
    assert model.kernel.block10_scales[...].tolist() == [[127 - 3]]
    assert_same_bits(model.kernel[:, 0] * 8, np.float32([0, 1, 1, 2, 2, 4, 4, 6, -0.0, -6]))


def test_nvfp4s_codes_rarely_flip_when_weights_leave_the_grid_of_bfloat16():
    start = normal(256, 64).astype(ml_dtypes.bfloat16).astype(np.float32)
    step = 1e-6 * normal(256, 64, seed=1)
    up, down = (jr.quantize_linear_layers(linear(start + x), method="nvfp4") for x in (step, -step))
    assert (up.kernel.nvfp4_codes[...] != down.kernel.nvfp4_codes[...]).sum() <= 2


def test_nvfp4s_global_scale_holds_still_when_the_largest_weight_moves():
    kernel = normal(32, 4)
    found = []
    for largest in (6.0, 7.0, 12.0):
        kernel[0, 0] = largest
        found.append(jr.quantize_linear_layers(linear(kernel), method="nvfp4").kernel)
    scales = [x.nvfp4_global_scale[...].item() for x in found]
    assert scales == [n * float(np.float32(2**0.5)) for n in (256, 256, 128)]
    assert_same_bits(
        found[2][16:], found[0][16:]
    )  # Even that move changes no other block's values.


@pytest.mark.parametrize("method", METHODS)
def test_zeros_and_outliers_quantize_and_nan_names_its_layer(method):
    kernel = normal(13, 3)
    kernel[:5], kernel[6, 1], kernel[10:, 0] = 0, 1e4, 1e-44

    def quantized(kernel):
        model = nnx.Dict(block=nnx.Dict(proj=linear(kernel)))
        return jr.quantize_linear_layers(model, method=method, block_size=5).block.proj.kernel[...]

    found = np.asarray(quantized(kernel))
    assert np.isfinite(found).all() and not found[:5].any()
    assert found[6, 1] == pytest.approx(1e4, rel=0.2 if method.startswith(("mx", "nv")) else 0.004)
    assert relative_error(found[10:], kernel[10:]) < 0.2  # The outlier spoils only its block.
    for bad in (np.nan, -np.inf):
        kernel[12, 2] = bad
        with pytest.raises(jr.RefitError, match=r"block\.proj\.kernel: expected finite weights"):
            quantized(kernel)


def test_the_largest_float16_stays_finite():
    model = jr.quantize_linear_layers(linear(np.float16([[65504], [-65504]])), method="nf4")
    assert_same_bits(model.kernel[...], np.float16([[65504], [-65504]]))


@cheaply()
def test_a_tied_weight_stays_one_weight():
    model = nnx.Dict(
        embed=nnx.Embed(
            13, 3, embedding_init=lambda *_: jnp.asarray(normal(13, 3)), rngs=nnx.Rngs(0)
        ),
        head=linear(normal(13, 3)),
    )
    model.head.kernel = model.embed.embedding
    model.others = nnx.data([model.embed.embedding])
    model.holder = nnx.Object()  # Not a module.
    model.holder.table = model.embed.embedding
    quantized = jr.quantize_linear_layers(model, block_size=5)
    assert quantized.holder.table is quantized.head.kernel
    assert quantized.head.kernel is quantized.embed.embedding is quantized.others[0]
    plain = jr.dequantize_linear_layers(quantized)
    assert plain.head.kernel is plain.embed.embedding is plain.others[0]
    assert_same_bits(plain.embed(jnp.arange(13)), quantized.embed(jnp.arange(13)))


def test_the_default_is_int8_and_none_turns_it_off():
    model = linear(normal(1, 3))
    assert jr.quantize_linear_layers(model).kernel.format == "int8"
    assert jr.quantize_linear_layers(model, method=jr.QuantizationMethod.FP8).kernel.format == "fp8"
    for method in (None, "none"):
        result = jr.quantize_linear_layers(model, method=method)
        assert result is not model and result.kernel[...] is model.kernel[...]


def test_misuse_is_an_error():
    model = linear(normal(1, 3))
    quantized = jr.quantize_linear_layers(model)
    for call, message in [
        (lambda: jr.quantize_linear_layers(model, method="int3"), "one of .*'nf4'.*found 'int3'"),
        (lambda: jr.quantize_linear_layers(model, block_size=0), "block_size: expected"),
        (lambda: jr.quantize_linear_layers(quantized), "kernel: .* already int8"),
        (lambda: jr.dequantize_linear_layers(model), "QuantizedWeight, found none"),
        (lambda: jr.storage_report(model), "found none"),
        (lambda: quantized.kernel.__setitem__(..., 0), "cannot be assigned to"),
    ]:
        with pytest.raises(jr.RefitError, match=message):
            call()


def test_a_report_is_a_table_whose_names_stay_text():
    model = jax.eval_shape(lambda: nnx.Dict({"<b>": linear(np.ones((64, 2), np.float32))}))
    report = jr.storage_report(jr.quantize_linear_layers(model, method="int4"))
    assert str(report).splitlines()[1].split() == ["<b>.kernel", "int4", "512", "68", "13.3%"]
    assert "&lt;b&gt;.kernel" in report._repr_html_()
