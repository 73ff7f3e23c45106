import ml_dtypes
import numpy as np
import pytest

from jaxrefit.hf.scales import find_scales

FP8 = ml_dtypes.float8_e4m3fn
ORDINARY = ["norm.scale", "logit_scale", "a.layer_scale", "a.p.bias", "b.q_scale", "b.input_scale"]


@pytest.mark.parametrize(
    ("codes", "dtype", "scales"),
    [
        ("a.p.weight", FP8, ["a.p.weight_scale_inv", "a.p.input_scale", "a.k_scale"]),
        ("a.p.weight", FP8, ["a.p.scale", "a.p.v_scale"]),
        ("a.p.weight_packed", np.uint8, ["a.p.weight_global_scale", "a.p.input_global_scale"]),
        ("a.p.qweight", np.int32, ["a.p.scales"]),
        ("a.p.weight", np.uint32, ["a.p.scales", "a.p.biases"]),
        ("a.p.weight", np.uint8, ["a.p.weight.absmax", "a.p.weight.nested_quant_map", "a.p.SCB"]),
        ("a.p.w.qvalue", ml_dtypes.int4, ["a.p.w.scale", "a.p.w.zero_point", "a.p.w.scale.0"]),
        ("a.experts.up_proj", FP8, ["a.experts.up_proj_scale_inv"]),
        ("a.experts.up_proj_blocks", np.uint8, ["a.experts.up_proj_scales"]),
        ("a.p.kernel", np.float32, ["a.p.block64_scales", "a.p.fp8_amax", "a.p.weight_scale"]),
        ("norm.token_ids", np.int32, []),
    ],
)
def test_scales_are_found_and_ordinary_weights_are_not(codes, dtype, scales):
    names = [codes, *scales, *ORDINARY]
    dtypes = [np.dtype(dtype), *[np.dtype(np.float32)] * (len(names) - 1)]
    found = find_scales(names, dtypes)
    assert [name for name, is_scale in zip(names, found, strict=True) if is_scale] == scales
