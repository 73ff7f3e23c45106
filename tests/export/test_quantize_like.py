import gc

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from obstore.store import MemoryStore

import jaxrefit as jr
from jaxrefit import export as ex
from jaxrefit.hf.directory import Reader
from jaxrefit.sync.runner import Runner
from tests.export.checkpoints import (
    BF16,
    FP8,
    INT4,
    KINDS,
    compressed_tensors,
    decoded,
    dequantized,
    large,
    write_checkpoint,
    write_files,
)
from tests.infra.zoo import normal, relative_error, spec_of
from tests.support import abstract, assert_same_bits, sharding

Q, K = "attn.q_proj.weight", "attn.k_proj.weight"


def read(directory):
    with Reader(directory) as files:
        return {name: files.read(name) for name in files.tensors}


@pytest.mark.parametrize("kind", KINDS)
def test_unmoved_weights_keep_their_bits_and_others_get_scales_that_fit(tmp_path, kind):
    tensors = write_checkpoint(tmp_path, kind)
    floats = dequantized(tmp_path)
    transform = ex.quantize_like(tmp_path)
    shapes = transform(abstract(floats))
    assert {k: (x.shape, x.dtype) for k, x in shapes.items()} == {
        k: (x.shape, x.dtype) for k, x in tensors.items()
    }
    assert_same_bits(transform(floats), tensors)
    rounded = {name: x.astype(BF16).astype(np.float32) for name, x in floats.items()}
    assert_same_bits(transform(rounded), tensors)

    for size in (1e-3, 50):
        others = {name: size * normal(*x.shape) for name, x in floats.items()}
        found = transform(others)
        served = decoded(tmp_path / "served", found, like=tmp_path)
        for name, x in others.items():
            assert relative_error(served[name], x) < (0.04 if "fp8" in kind else 0.16)
        if "8m0" in kind:
            assert (np.frexp(np.float32(found[f"{Q}_scale_inv"]))[0] == 0.5).all()


@pytest.mark.parametrize("kind", ["int4", *large("fp8", "nvfp4", "mxfp4")])
def test_a_sharded_trainer_publishes_the_checkpoints_own_tensors(tmp_path, kind):
    tensors = write_checkpoint(tmp_path, kind)
    axis_type = AxisType.Auto if kind == "fp8" else AxisType.Explicit
    floats = jax.device_put(dequantized(tmp_path), sharding((2,), None, "x", axis_type=axis_type))
    store = MemoryStore()
    publisher = jr.Publisher(store, export=ex.quantize_like(tmp_path), dtype="bfloat16")
    publisher.publish(floats)
    assert publisher.publish(floats).changed == 0
    ex.save_version(store, tmp_path / "out", like=tmp_path)
    assert_same_bits(read(tmp_path / "out"), tensors)
    if kind == "mxfp4":  # Its files have the inputs on another axis.
        shapes = ex.quantize_like(tmp_path)(abstract(floats, sharding((2,), None, "x")))
        assert spec_of(shapes["mlp.experts.down_proj_blocks"]) == (None, None, "x", None)


@pytest.mark.large
@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_a_publish_holds_one_batch_beside_its_baseline(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("JAXREFIT_KERNELS", "accelerator")  # The CPU's loops take 256 MiB at once.
    write_checkpoint(tmp_path, kind, {f"{n}.mlp.proj.weight": (512, 1024) for n in range(32)})
    floats = jax.device_put(dequantized(tmp_path))
    held = []

    def live_bytes():
        # JAX lists a buffer again for each handle that has been taken to it.
        buffers = [shard.data for x in jax.live_arrays() for shard in x.addressable_shards]
        return sum({x.unsafe_buffer_pointer(): x.nbytes for x in buffers}.values())

    def run(*arguments, real=Runner.run):
        values = real(*arguments)
        held.append((live_bytes() - before, sum(value.array.nbytes for value in values)))
        return values

    monkeypatch.setattr(Runner, "run", run)
    gc.collect()  # An earlier test's arrays must not go in the middle of this one.
    before = live_bytes()
    publisher = jr.Publisher(MemoryStore(), export=ex.quantize_like(tmp_path), baseline="device")
    publisher.publish(floats)
    report = publisher.publish(floats)
    peak, batch = np.max(held, axis=0)
    peak -= report.dense_bytes  # The baseline.
    print(f"{kind}: at most {peak:,} bytes, for batches of {batch:,} of {report.dense_bytes:,}")
    assert 0.5 * batch <= peak <= 1.25 * batch < report.dense_bytes / 3


def test_a_global_scale_holds_while_weights_fit_and_then_moves_with_its_siblings(tmp_path):
    tensors = write_checkpoint(tmp_path, "nvfp4")
    floats = dequantized(tmp_path)
    transform = ex.quantize_like(tmp_path)
    old = tensors[f"{Q}_global_scale"]
    for factor, expected in [(1.1, old), (3, old / 4)]:
        floats[Q][5, 5] = factor * 6 * 448 / old[0]
        found = transform(floats)
        assert found[f"{Q}_global_scale"] == found[f"{K}_global_scale"] == expected
        served = decoded(tmp_path / "served", found, like=tmp_path)
        assert served[Q][5, 5] == pytest.approx(floats[Q][5, 5], rel=0.1)
        assert relative_error(served[K], floats[K]) < 1e-4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq"}, "quant_method='gptq'"),
        ({"quant_method": "fp8"}, "weight_block_size=None"),
        (FP8 | {"scale_fmt": "ue4m3"}, "scale_fmt='ue4m3'"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype='fp4'"),
        (FP8 | {"weight_block_size": [8, 8]}, r"scale_inv: .*\[5, 8\], found float32\[3, 4\]"),
        (compressed_tensors("marlin-24"), "format='marlin-24'"),
        (compressed_tensors("pack-quantized", symmetric=False), "symmetric=False"),
        (compressed_tensors("pack-quantized", actorder="group"), "actorder='group'"),
        (INT4 | {"transform_config": {"r": 1}}, "transform_config="),
        (INT4, "no tensor is stored that way"),
        (None, "expected a quantization_config"),
    ],
)
def test_another_scheme_is_refused_by_name(tmp_path, settings, message):
    write_files(tmp_path, write_checkpoint(tmp_path, "fp8"), settings)
    with pytest.raises(jr.RefitError, match=message):
        ex.quantize_like(tmp_path)


def test_weights_must_match_the_checkpoint_but_for_frozen_and_tied_ones(tmp_path):
    table = normal(4, 4).astype(BF16)
    tensors = write_checkpoint(tmp_path, "fp8") | {"model.embed_tokens.weight": table}
    write_files(tmp_path, tensors, FP8, tie_word_embeddings=True)
    floats = dequantized(tmp_path)
    transform = ex.quantize_like(tmp_path)
    head = {"lm_head.weight": floats["model.embed_tokens.weight"]}
    assert transform(floats | head).keys() == tensors.keys()
    without_k = {name: x for name, x in floats.items() if name != K}
    for weights, message in [
        (without_k, "k_proj.weight: in the checkpoint, but not"),
        (floats | {"lm_head.weight": normal(4, 4)}, "lm_head.weight: in the weights, but not"),
        (floats | {Q: floats[Q].T}, r"\(64, 40\) .*expected float32\[40, 64\]"),
        (floats | {Q: tensors[Q]}, "dtype float8_e4m3fn"),
        (tensors, r"quantized already\. Load them with load_hf\(dequantize=True\)"),
        (floats | {Q: floats[Q] * np.nan}, "q_proj.weight: expected finite"),
    ]:
        with pytest.raises(jr.RefitError, match=message):
            transform(weights)
    found = ex.quantize_like(tmp_path, frozen="*.k_proj.*")(without_k)
    assert tensors.keys() - found.keys() == {K, f"{K}_scale_inv"}


def test_no_directory_is_written_that_contradicts_its_config(tmp_path):
    base, out, store = tmp_path / "base", tmp_path / "out", MemoryStore()
    write_checkpoint(base, "fp8-ue8m0")
    floats = {name: normal(*x.shape).astype(BF16) for name, x in dequantized(base).items()}
    fp8_blocks = ex.fp8_blocks(block_size=16)
    jr.Publisher(store).publish(floats)
    with pytest.raises(jr.MismatchError, match="scale_fmt ue8m0"):
        ex.save_version(store, out, like=base, export=fp8_blocks)
    tensors = fp8_blocks(floats)
    sound = FP8 | {"modules_to_not_convert": ["in_proj_a"]}
    for weights, settings, message in [
        (tensors, sound | {"scale_fmt": "ue8m0"}, "scale_fmt ue8m0"),
        (tensors, sound | {"weight_block_size": [8, 8]}, "by the quantization_config, expected"),
        (tensors, FP8 | {"ignored_layers": ["*.k_proj"]}, r"leaves out '\*\.k_proj'"),
        (tensors, FP8, "in_proj_a.weight is bfloat16"),
        (floats, sound, "no tensor is stored that way"),
    ]:
        with pytest.raises(jr.MismatchError, match=message):
            jr.checkpoint.save_hf(out, weights, config={"quantization_config": settings})
    assert not list(out.iterdir())
    with pytest.raises(jr.MismatchError, match="scale_fmt ue8m0"):  # The config that lies there.
        jr.checkpoint.save_hf(base, tensors, overwrite=True)
    jr.checkpoint.save_hf(out, tensors, config={"quantization_config": sound})


@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_load_hf_dequantizes_parts_of_tensors_onto_a_mesh_in_the_leafs_dtype(tmp_path, kind):
    write_checkpoint(tmp_path, kind)
    floats = dequantized(tmp_path)
    name = max(floats, key=lambda name: floats[name].size)
    expected = floats[name][..., 1::2].mT.astype(BF16)
    target = abstract({"w": expected}, sharding((2,), None, "x"))
    names = {"w": jr.checkpoint.HFTensor(name, transpose=True, tensor_index=np.s_[..., 1::2])}
    found = jr.checkpoint.load_hf(tmp_path, target, names=names, ignore="", dequantize=True)
    assert_same_bits(found, {"w": expected})
    assert found["w"].sharding == target["w"].sharding
    with pytest.raises(jr.MismatchError, match="dequantize=True"):
        jr.checkpoint.load_hf(tmp_path, target, names=names, ignore="", cast=True)


def test_fp8_blocks_leaves_what_fp8_checkpoints_keep_in_floats():
    kept = ["linear_attn.in_proj_a", "linear_attn.in_proj_b", "model.visual.blocks.0.attn.qkv"]
    floats = {f"{name}.weight": normal(4, 4) for name in [*kept, "linear_attn.in_proj_z"]}
    added = ex.fp8_blocks()(abstract(floats)).keys() - floats.keys()
    assert added == {"linear_attn.in_proj_z.weight_scale_inv"}
