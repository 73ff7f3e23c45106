import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from PIL import Image

import jaxrefit as jr
from jaxrefit import multimodal as mm
from tests import support
from tests.multimodal.media import GRID, QWEN, VIDEO, reference_patches, rgb

IMAGES = [rgb(30, 50), rgb(1, 1), rgb(90, 20)]
FLOAT = dataclasses.replace(GRID, dynamic_resolution_resize_mode="torch_bicubic_antialias")


def test_patches_are_resized_normalized_and_row_major():
    found = mm.preprocess_images(IMAGES, GRID)
    sizes = [[32, 56], [8, 8], [96, 16]]
    assert (found.imgs_sizes.tolist(), found.imgs_sizes.dtype) == (sizes, np.int32)
    assert found.num_tokens == (28, 1, 24)
    expected = []
    for image, size in zip(IMAGES, sizes, strict=True):
        pixels = np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling.BICUBIC))
        expected.append(reference_patches((pixels.transpose(2, 0, 1) / 255 - 0.5) / 0.25, 4))
    np.testing.assert_allclose(found.imgs, np.concatenate(expected)[None], atol=1e-6)
    assert found.padded.shape == (1, 256, 48) and not np.asarray(found.padded)[0, 212:].any()


@pytest.mark.parametrize(
    ("model", "mean", "std"),
    [("radio", 0.4578275, 0.26130258), ("qwen-vl", 0.5, 0.5), ("kimi-vit", 0.5, 0.5)],
)
def test_default_statistics(model, mean, std):
    config = mm.ImageProcessingConfig(2, vision_model_type=model)
    green = mm.prepare_images(np.full((2, 2), 255, np.uint8), config).pixel_values[0, 1]
    np.testing.assert_allclose(green, (1 - mean) / std, rtol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.float32, "torch.bfloat16"])
def test_every_route_to_patches_gives_the_same_bits(dtype):
    config = dataclasses.replace(GRID, pixel_mean=None, pixel_std=None)
    direct = mm.preprocess_images(IMAGES, config, dtype=dtype, workers=1)
    assert direct.padded.dtype == mm.resolve_dtype(dtype)
    floats, levels = (mm.prepare_images(IMAGES, config, normalize=n) for n in (True, False))
    assert levels.pixel_values.nbytes * 4 == floats.pixel_values.nbytes
    for pixels in (
        floats.pixel_values,
        floats.pixel_values.astype(np.float64),
        np.asfortranarray(levels.pixel_values),
        jnp.asarray(levels.pixel_values),
    ):
        found = mm.patchify(pixels, levels.imgs_sizes, config, dtype=dtype)
        support.assert_same_bits(found.padded, direct.padded)
        assert found.num_tokens == direct.num_tokens


def test_float_resizing_is_unclipped_and_agrees_with_jax():
    image = 255 * (rgb(30, 50) > 127).astype(np.uint8)
    found = mm.preprocess_images(image, FLOAT).imgs[0]
    resized = jax.image.resize(image.astype(np.float32), (32, 56, 3), "cubic", antialias=True)
    expected = (np.asarray(resized).transpose(2, 0, 1) / 255 - 0.5) / 0.25
    np.testing.assert_allclose(found, reference_patches(expected, 4), atol=2e-4)
    assert found.max() > 2.1


def test_qwens_patches_go_by_merge_block_and_hold_two_frames():
    qwen = mm.build_image_preprocessing_config(QWEN, pixel_mean=0, pixel_std=1 / 255)
    frames = np.random.default_rng(0).integers(0, 256, (3, 3, 56, 84), np.uint8)
    video = mm.VideoProcessingConfig(qwen, temporal_patch_size=2)
    found = mm.patchify(frames, [[56, 84]] * 3, video, num_frames=[3])
    order = [0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10, 11, 12, 13, 18, 19, 14, 15, 20, 21, 16, 17, 22, 23]
    cut = [reference_patches(frame, 14)[order].reshape(24, 3, -1) for frame in frames]
    expected = np.concatenate([np.stack(pair, 2) for pair in (cut[:2], [cut[2]] * 2)])
    np.testing.assert_allclose(found.imgs[0], expected.reshape(48, 1176), atol=1e-4)
    assert found.num_tokens == (12,)


def test_a_fixed_size_may_leave_a_margin():
    config = mm.ImageProcessingConfig(4, img_h=10, img_w=13)
    pixels = mm.prepare_images(IMAGES[0], config)
    assert pixels.pixel_values.shape == (1, 3, 10, 13) and pixels.num_tokens == (6,)
    found = mm.preprocess_images(IMAGES[0], config).imgs[0]
    np.testing.assert_array_equal(found, reference_patches(pixels.pixel_values[0], 4))


def test_new_sizes_compile_only_new_buckets():
    config = mm.ImageProcessingConfig(3, dynamic_resolution_max_patches=1024)
    with support.compilations() as compiled:
        found = [mm.preprocess_images(rgb(n, 2 * n), config) for n in range(1, 100)]
        assert len({patches.imgs.shape for patches in found}) > 40
    assert {patches.padded.shape[1] for patches in found} == {256, 512, 1024}
    assert len(compiled) == 3


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("spec", [(None, ("x", "y")), (None, "y", "x")], ids=["rows", "both"])
def test_patches_land_on_a_mesh(axis_type, spec):
    placement = support.sharding((2, 4), *spec, axis_type=axis_type)
    expected = mm.preprocess_images(IMAGES, GRID).padded
    pixels = mm.prepare_images(IMAGES, GRID)
    with jax.set_mesh(support.mesh((4,))):
        on_mesh = mm.preprocess_images(IMAGES, GRID, sharding=placement)
        floats = mm.patchify(pixels.pixel_values, pixels.imgs_sizes, GRID, sharding=placement)
    for found in (on_mesh.padded, floats.padded):
        assert found.sharding == placement
        support.assert_same_bits(found, expected)


def test_each_shard_holds_whole_tokens():
    found = mm.preprocess_images(IMAGES, GRID, sharding=support.mesh((3,)))
    assert [shard.data.shape for shard in found.padded.addressable_shards] == [(1, 88, 48)] * 3


def test_chosen_buckets_and_no_images():
    assert mm.preprocess_images(IMAGES, GRID, buckets=[512, 256, 208]).padded.shape[1] == 256
    empty = mm.preprocess_images([], GRID)
    assert empty.imgs.shape == (1, 0, 48) and not np.asarray(empty.padded).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"buckets": [64]}, "holds 212 patches"),
        ({"buckets": [254]}, "multiples of 4"),
        ({"buckets": 256}, "a list"),
        ({"dtype": "int8"}, "floating"),
        ({"sharding": "data"}, "sharding"),
        ({"workers": 0}, "workers"),
        ({"config": QWEN}, "config: expected ImageProcessingConfig"),
        ({"config": dataclasses.replace(GRID, use_tiling=True)}, "use_tiling"),
        ({"config": dataclasses.replace(GRID, pixel_std=0)}, "pixel_std"),
        ({"config": dataclasses.replace(GRID, dynamic_resolution_resize_mode="cv2")}, "cv2"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(jr.RefitError, match=message):
        mm.preprocess_images(IMAGES, **{"config": GRID, **options})


def test_float_resizing_cannot_stay_uint8():
    with pytest.raises(jr.RefitError, match="normalize"):
        mm.prepare_images(IMAGES, FLOAT, normalize=False)


@pytest.mark.parametrize(
    ("shape", "dtype", "sizes", "frames", "message"),
    [
        ((1, 8, 8, 3), np.uint8, [[8, 8]], None, r"\[N, 3, H, W\]"),
        ((1, 3, 8, 8), np.int32, [[8, 8]], None, "int32"),
        ((1, 3, 8, 8), np.uint8, [[8, 16]], None, "within"),
        ((1, 3, 8, 8), np.uint8, [[8, 4]], None, "multiples of 8"),
        ((1, 3, 8, 8), np.uint8, [[8, -8]], None, "positive"),
        ((2, 3, 16, 8), np.uint8, [[8, 8], [16, 8]], [2], "frame before it"),
    ],
)
def test_pixels_that_do_not_fit_their_sizes_are_refused(shape, dtype, sizes, frames, message):
    with pytest.raises(jr.RefitError, match=message):
        mm.patchify(np.zeros(shape, dtype), sizes, VIDEO, num_frames=frames)
